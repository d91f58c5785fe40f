//! An image's file in another format than raw, as a step of the build graph.
//!
//! The file is a whole file of the store and no object, so that it can be sparse and a cache never
//! carries it. The step's output says what the file must be.

mod container;

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use kbuild_formats::{About, Disk, Format};
use kbuild_images::Arch;
use kbuild_images::image::Image;
use kbuild_store::{
    Blob, Built, Digest, Error, Graph, Output, Pieces, PiecesReader, Step, Store, Unit,
};
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

const EXPORT: Step = Step {
    kind: "export",
    version: 1,
};

/// A disk, read from its pieces in the store.
pub struct StoredDisk<'a> {
    pieces: &'a Pieces,
    reader: PiecesReader<'a>,
}

impl<'a> StoredDisk<'a> {
    /// Verifies the pieces' objects.
    pub fn open(store: &'a Store, pieces: &'a Pieces) -> Result<Self> {
        let reader = pieces.open(store)?;
        Ok(Self { pieces, reader })
    }
}

impl Disk for StoredDisk<'_> {
    fn size(&self) -> u64 {
        self.pieces.size()
    }

    /// All the pieces, zeros included: an encrypted EBS volume reads what was never written as
    /// noise, so only what nothing reads may be left out.
    fn extents(&self) -> Vec<Range<u64>> {
        let mut extents: Vec<Range<u64>> = Vec::new();
        for piece in self.pieces.pieces() {
            match extents.last_mut() {
                Some(last) if last.end == piece.at => last.end += piece.length,
                _ => extents.push(piece.at..piece.at + piece.length),
            }
        }
        extents
    }

    fn read_at(&self, at: u64, buffer: &mut [u8]) -> Result<()> {
        Ok(self.reader.read_at(at, buffer)?)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Exported {
    /// Among the store's whole files. It starts with the image's ID, by which pins keep it.
    pub name: String,
    pub size: u64,
    fingerprint: Digest,
    /// Of a container image: the programs that Cluster API would miss in it.
    pub lacks: BTreeSet<String>,
}

impl Output for Exported {
    fn objects(&self) -> Vec<Blob> {
        Vec::new()
    }
}

impl Exported {
    /// Every export that the store has a record of, by its step's key.
    pub fn all(store: &Store) -> Result<impl Iterator<Item = (Digest, Self)>> {
        Ok(store.outputs(EXPORT)?)
    }

    /// The file, if it is there and nobody has written to it.
    pub fn find(&self, store: &Store) -> Option<PathBuf> {
        store.find_file(&self.name, self.size)
    }

    /// Reads the file through.
    pub fn is_sound(&self, path: &Path) -> Result<bool> {
        Ok(fingerprint(path).map_err(Error::at(path))? == self.fingerprint)
    }
}

/// Finds or makes the file of the image that messages call `name`. Its objects must be in the store.
pub fn export(
    graph: &Graph,
    name: &str,
    image: &Image,
    arch: Arch,
    format: Format,
) -> Result<Built<Exported>> {
    // Uploads to several regions ask for one file at once. A thread of the pool must not wait,
    // since the writer needs it.
    static WRITER: Mutex<()> = Mutex::new(());
    let _turn = (rayon::current_thread_index().is_none())
        .then(|| WRITER.lock().unwrap_or_else(PoisonError::into_inner));

    let store = graph.store();
    let additions = (format == Format::Oci).then(container::inputs);
    let inputs = (kbuild_formats::VERSION, format, image.id, arch, additions);
    let key = EXPORT.key(&inputs)?;
    match graph.lookup::<Exported>(EXPORT, &inputs)? {
        Some(found) if found.value.find(store).is_some() => return Ok(found),
        _ => store.remove_record(key),
    }
    graph.run(EXPORT, &inputs, || {
        let label = format!("Writing image/{name} as {}", format.name());
        let _task = graph.progress().task(&label, 0, Unit::Items);
        // The key keeps another version of a writer from replacing a file that is in use.
        let name = format!("{}-{}.{}", image.id, key.short(), format.extension());
        let mut lacks = BTreeSet::new();
        let path = make_file(store, &name, |file| {
            if format == Format::Oci {
                lacks = container::write(store, image, arch, file)?;
                return Ok(());
            }
            let about = About {
                id: *image.id.as_bytes(),
                arch: arch.name(),
            };
            kbuild_formats::write(format, &StoredDisk::open(store, &image.disk)?, about, file)
        })?;
        Ok(Exported {
            name,
            size: fs_err::metadata(&path)?.len(),
            fingerprint: fingerprint(&path).map_err(Error::at(&path))?,
            lacks,
        })
    })
}

/// [`Store::make_file`], for a writer whose errors are of any kind.
fn make_file(store: &Store, name: &str, fill: impl FnOnce(&File) -> Result<()>) -> Result<PathBuf> {
    let mut other = None;
    let made = store.make_file(name, |file, path| {
        let cause = |error: anyhow::Error| {
            error.downcast::<io::Error>().unwrap_or_else(|error| {
                other = Some(error);
                io::ErrorKind::Other.into()
            })
        };
        fill(file).map_err(cause).map_err(Error::at(path))
    });
    made.map_err(|error| other.unwrap_or_else(|| error.into()))
}

/// A hash of a file that costs nothing for its holes, and does not depend on where they are.
fn fingerprint(path: &Path) -> io::Result<Digest> {
    const CHUNK: u64 = 1 << 20;
    let file = File::open(path)?;
    let (size, mut at) = (file.metadata()?.len(), 0);
    let (zeros, mut hashes) = (vec![0; CHUNK as usize], Vec::new());
    while at < size {
        at = match rustix::fs::seek(&file, SeekFrom::Data(at)) {
            Err(Errno::NXIO) => break,
            found => found? / CHUNK * CHUNK,
        };
        let mut chunk = vec![0; CHUNK.min(size - at) as usize];
        file.read_exact_at(&mut chunk, at)?;
        if !zeros.starts_with(&chunk) {
            hashes.extend(at.to_le_bytes());
            hashes.extend(Digest::of(&chunk).as_bytes());
        }
        at += CHUNK;
    }
    Ok(Digest::of(&hashes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disks_extents_are_its_pieces_even_where_they_hold_zeros() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let [data, zeros] = [1, 0].map(|byte| store.put(&[byte; 512]).unwrap());
        let mut pieces = Pieces::default();
        pieces.push_object(data);
        pieces.push_object(zeros);
        pieces.pad_to(4096);
        pieces.push_object(zeros);
        pieces.pad_to(8192);
        let disk = StoredDisk::open(&store, &pieces).unwrap();
        assert_eq!(disk.extents(), [0..1024, 4096..4608]);
        assert_eq!(disk.size(), 8192);
    }

    #[test]
    fn a_failed_write_names_its_cause_and_leaves_no_file() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let full = io::Error::from(io::ErrorKind::StorageFull);
        for (error, told) in [
            (
                anyhow::Error::from(full).context("adding"),
                "free some space",
            ),
            (anyhow::anyhow!("too large"), "too large"),
        ] {
            let error = make_file(&store, "file", |_| Err(error)).unwrap_err();
            assert!(error.to_string().contains(told), "{error}");
            assert!(store.file_names("").unwrap().is_empty());
        }
    }
}
