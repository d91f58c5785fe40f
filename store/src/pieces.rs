//! Large sparse files as lists of ranges of objects, so that images share what they have in common.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::{Blob, Digest, Error, Output, Store};

const ID_CHUNK: u64 = 1 << 20;
/// Linux's own limit. No sum of two positions overflows.
const MAX_SIZE: u64 = i64::MAX as u64;

/// `length` bytes from `offset` in `object`, placed at `at` in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    pub at: u64,
    pub object: Blob,
    pub offset: u64,
    pub length: u64,
}

impl Piece {
    fn end(&self) -> u64 {
        self.at + self.length
    }
}

/// A file, built by appending. Pieces are in order, and what lies between them is zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Pieces {
    size: u64,
    pieces: Vec<Piece>,
}

#[derive(Deserialize)]
struct Unchecked {
    size: u64,
    pieces: Vec<Piece>,
}

impl TryFrom<Unchecked> for Pieces {
    type Error = &'static str;

    fn try_from(Unchecked { size, pieces }: Unchecked) -> Result<Self, Self::Error> {
        let end = pieces.iter().try_fold(0, |end, piece| {
            let in_object = piece.offset.checked_add(piece.length)?;
            let is_sound = end <= piece.at && in_object <= piece.object.size.min(MAX_SIZE);
            (piece.at.checked_add(piece.length)).filter(|_| is_sound)
        });
        match end {
            Some(end) if end <= size && size <= MAX_SIZE => Ok(Self { size, pieces }),
            _ => Err("its pieces overlap, or leave their objects or the file"),
        }
    }
}

impl Pieces {
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    pub fn push_object(&mut self, object: Blob) {
        self.push_range(object, 0, object.size);
    }

    pub fn push_range(&mut self, object: Blob, offset: u64, length: u64) {
        assert!(offset + length <= object.size, "range leaves its object");
        let at = self.size;
        self.size += length;
        match self.pieces.last_mut() {
            _ if length == 0 => {}
            Some(last)
                if last.object == object
                    && last.end() == at
                    && last.offset + last.length == offset =>
            {
                last.length += length;
            }
            _ => self.pieces.push(Piece {
                at,
                object,
                offset,
                length,
            }),
        }
    }

    pub fn append(&mut self, other: &Pieces) {
        let start = self.size;
        for piece in &other.pieces {
            self.pad_to(start + piece.at);
            self.push_range(piece.object, piece.offset, piece.length);
        }
        self.pad_to(start + other.size);
    }

    /// Adds zeros until the file has `size` bytes.
    pub fn pad_to(&mut self, size: u64) {
        assert!(size >= self.size, "padding cannot shorten a file");
        self.size = size;
    }

    /// Adds zeros up to the next multiple of `unit`.
    pub fn align(&mut self, unit: u64) {
        self.size = self.size.next_multiple_of(unit);
    }

    /// Verifies every object, for reading the file.
    pub fn open<'a>(&'a self, store: &'a Store) -> Result<PiecesReader<'a>, Error> {
        self.objects()
            .into_par_iter()
            .try_for_each(|object| store.verify(object))?;
        Ok(PiecesReader { file: self, store })
    }

    /// Gives the [`PiecesReader::content_id`], and makes the whole file that `name` calls by it.
    /// A file takes one writer at a time, so the other cores verify and hash meanwhile.
    pub fn make_file(&self, store: &Store, name: fn(Digest) -> String) -> Result<Digest, Error> {
        let (unverified, staged) = (PiecesReader { file: self, store }, store.stage()?);
        let (written, id) = rayon::join(
            || unverified.write_to(staged.as_file(), store.root()),
            || self.open(store)?.content_id(),
        );
        let id = id?;
        written?;
        if store.find_file(&name(id), self.size).is_none() {
            store.seal(staged, &name(id))?;
        }
        Ok(id)
    }
}

impl Output for Pieces {
    fn objects(&self) -> Vec<Blob> {
        let mut objects: Vec<Blob> = self.pieces.iter().map(|piece| piece.object).collect();
        objects.sort_unstable();
        objects.dedup();
        objects
    }
}

/// Reads a file whose objects have been verified. Objects are opened as needed, because a disk
/// can have more of them than a process may have open files.
pub struct PiecesReader<'a> {
    file: &'a Pieces,
    store: &'a Store,
}

impl PiecesReader<'_> {
    pub fn size(&self) -> u64 {
        self.file.size
    }

    /// Fills `buffer` from position `at`. Past the end it reads zeros.
    pub fn read_at(&self, at: u64, buffer: &mut [u8]) -> Result<(), Error> {
        buffer.fill(0);
        let end = at + buffer.len() as u64;
        let first = self.file.pieces.partition_point(|piece| piece.end() <= at);
        for piece in self.file.pieces[first..].iter().take_while(|p| p.at < end) {
            let (from, to) = (piece.at.max(at), piece.end().min(end));
            let part = &mut buffer[(from - at) as usize..(to - at) as usize];
            let path = self.store.object_path(piece.object.digest);
            File::open(&path)
                .and_then(|object| object.read_exact_at(part, piece.offset + from - piece.at))
                .map_err(Error::at(&path))?;
        }
        Ok(())
    }

    /// A name that changes exactly when the file's bytes do, and costs nothing for its holes.
    ///
    /// It is the BLAKE3 hash of the size, then the index and BLAKE3 hash of each MiB that is not
    /// all zero. Numbers are 64-bit little-endian, and the last MiB is padded with zeros.
    pub fn content_id(&self) -> Result<Digest, Error> {
        let mut indexes: Vec<u64> = (self.file.pieces.iter())
            .flat_map(|piece| piece.at / ID_CHUNK..piece.end().div_ceil(ID_CHUNK))
            .collect();
        indexes.dedup();
        let chunks = indexes
            .into_par_iter()
            .map_init(
                || vec![0; ID_CHUNK as usize],
                |chunk, index| {
                    self.read_at(index * ID_CHUNK, chunk)?;
                    let has_data = chunk.iter().any(|&byte| byte != 0);
                    Ok(has_data.then(|| (index, Digest::of(chunk))))
                },
            )
            .collect::<Result<Vec<_>, Error>>()?;
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.file.size.to_le_bytes());
        for (index, digest) in chunks.into_iter().flatten() {
            hasher
                .update(&index.to_le_bytes())
                .update(digest.as_bytes());
        }
        Ok(hasher.finalize().into())
    }

    /// Writes the file to the empty `target`, leaving holes. `path` names it in errors.
    pub fn write_to(&self, mut target: &File, path: &Path) -> Result<(), Error> {
        let mut by_object: HashMap<Digest, Vec<&Piece>> = HashMap::new();
        for piece in &self.file.pieces {
            by_object
                .entry(piece.object.digest)
                .or_default()
                .push(piece);
        }
        target.set_len(self.file.size).map_err(Error::at(path))?;
        for (digest, pieces) in by_object {
            let source = self.store.object_path(digest);
            let mut object = File::open(&source).map_err(Error::at(&source))?;
            for piece in pieces {
                // Between files, `io::copy` lets the kernel copy or share the blocks.
                let mut copy = || {
                    object.seek(SeekFrom::Start(piece.offset))?;
                    target.seek(SeekFrom::Start(piece.at))?;
                    io::copy(&mut (&object).take(piece.length), &mut target)
                };
                if copy().map_err(Error::at(path))? != piece.length {
                    return Err(Error::Damaged(digest));
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A random file, as pieces and as bytes.
    fn random_file(store: &Store, rng: &mut fastrand::Rng) -> (Pieces, Vec<u8>) {
        let mut content = vec![0; 50_000];
        rng.fill(&mut content);
        let object = store.put(&content).unwrap();
        let (mut pieces, mut bytes) = (Pieces::default(), Vec::new());
        for _ in 0..12 {
            let (offset, length) = (rng.usize(..25_000), rng.usize(..25_000));
            pieces.push_range(object, offset as u64, length as u64);
            bytes.extend(&content[offset..offset + length]);
            if rng.bool() {
                bytes.extend(vec![0; rng.usize(..2 << 20)]);
                pieces.pad_to(bytes.len() as u64);
            }
        }
        (pieces, bytes)
    }

    #[test]
    fn pieces_read_and_write_back_as_their_bytes() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut pieces, mut bytes) = random_file(&store, &mut rng);
        let (more, more_bytes) = random_file(&store, &mut rng);
        pieces.append(&more);
        bytes.extend(more_bytes);

        let reader = pieces.open(&store).unwrap();
        for _ in 0..50 {
            let at = rng.usize(..bytes.len() - 30_000);
            let mut part = vec![1; 30_000];
            reader.read_at(at as u64, &mut part).unwrap();
            assert!(part == bytes[at..at + 30_000]);
        }
        let path = store.make_file("f", |f, p| reader.write_to(f, p)).unwrap();
        assert!(std::fs::read(path).unwrap() == bytes);
    }

    #[test]
    fn the_id_follows_the_bytes_and_not_the_pieces() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let id_of_whole = |bytes: &[u8]| {
            let mut whole = Pieces::default();
            whole.push_object(store.put(bytes).unwrap());
            whole.open(&store).unwrap().content_id().unwrap()
        };
        let (pieces, mut bytes) = random_file(&store, &mut fastrand::Rng::with_seed(2));
        let id = pieces.open(&store).unwrap().content_id().unwrap();
        assert_eq!(id_of_whole(&bytes), id);
        bytes.push(0);
        assert_ne!(id_of_whole(&bytes), id);
        bytes.pop();
        bytes[1 << 20] ^= 1;
        assert_ne!(id_of_whole(&bytes), id);
    }
}
