//! A cache in one file, for sites with no network: a plain tar of a folder cache.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io::{BufReader, BufWriter};
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::atomic::Staged;

use crate::bucket::{Bucket, Listed, Object, Version};

const FORMAT: &str = "kbuild bundle 1";
const FIRST: &str = "format";
/// Written last, so that a bundle which is cut between two entries is noticed.
const LAST: &str = "end";
const MOST_ENTRIES: usize = 1 << 20;

/// Replaces `path` with a bundle of all that is in these folders of `bucket`. Gives its size.
pub fn write(bucket: &dyn Bucket, folders: &[&str], path: &Path) -> Result<u64> {
    let staged = Staged::new(path, 0o644)?;
    (staged.file()).set_permissions(Permissions::from_mode(0o644))?;
    let mut archive = tar::Builder::new(BufWriter::new(staged.file()));
    let mut append = |key: &str, bytes: &[u8]| {
        let mut header = tar::Header::new_ustar();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, key, bytes)
    };
    append(FIRST, format!("{FORMAT}\n").as_bytes())?;
    for folder in folders {
        for listed in bucket.list(folder)? {
            let object = bucket.get(&listed.key, listed.size)?;
            append(&listed.key, &object.context("an entry went")?.bytes)?;
        }
    }
    append(LAST, b"")?;
    let file = archive
        .into_inner()?
        .into_inner()
        .map_err(|e| e.into_error())?;
    let size = file.metadata()?.len();
    staged.replace()?;
    Ok(size)
}

/// A bundle, read where it lies.
pub struct Bundle {
    file: File,
    entries: BTreeMap<String, Range<u64>>,
}

impl Bundle {
    pub fn open(path: &Path) -> Result<Self> {
        let file = fs_err::File::open(path)?.into_file();
        let size = file.metadata()?.len();
        let mut entries = BTreeMap::new();
        let mut archive = tar::Archive::new(BufReader::new(&file));
        // Raw, so that no long name is read into memory.
        let readable = archive.entries_with_seek()?.raw(true).map_while(Result::ok);
        for (count, entry) in readable.enumerate() {
            ensure!(
                count < MOST_ENTRIES,
                "it is over the limit of {MOST_ENTRIES} entries"
            );
            let start = entry.raw_file_position();
            let key = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            entries.insert(
                key,
                start.min(size)..start.saturating_add(entry.size()).min(size),
            );
        }
        let bundle = Self { file, entries };
        let marker = bundle.get_range(FIRST, 0..64)?.unwrap_or_default();
        match String::from_utf8_lossy(&marker).trim() {
            FORMAT => {}
            found if found.starts_with("kbuild bundle") => {
                bail!("it has format {found:?}, which this kbuild does not know; upgrade kbuild")
            }
            _ => bail!("it is not a bundle; give what `kbuild cache export` wrote, uncompressed"),
        }
        ensure!(
            bundle.entries.contains_key(LAST),
            "it is cut short or damaged; copy it again"
        );
        Ok(bundle)
    }
}

impl Bucket for Bundle {
    fn get(&self, key: &str, limit: u64) -> Result<Option<Object>> {
        let size = self.entries.get(key).map_or(0, |at| at.end - at.start);
        ensure!(size <= limit, "{key} is larger than {limit} bytes");
        Ok(self.get_range(key, 0..size)?.map(|bytes| Object {
            bytes,
            version: Version(String::new()),
            modified: SystemTime::UNIX_EPOCH,
        }))
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        let Some(entry) = self.entries.get(key) else {
            return Ok(None);
        };
        let [start, end] =
            [range.start, range.end].map(|at| entry.start.saturating_add(at).min(entry.end));
        let mut bytes = vec![0; end.saturating_sub(start) as usize];
        self.file.read_exact_at(&mut bytes, start)?;
        Ok(Some(bytes))
    }

    fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        let prefix = format!("{folder}/");
        let within = (self.entries.iter()).filter(|(key, _)| key.starts_with(&prefix));
        let listed = within.map(|(key, at)| Listed {
            key: key.clone(),
            size: at.end - at.start,
            modified: SystemTime::UNIX_EPOCH,
        });
        Ok(listed.collect())
    }

    fn put(&self, _: &str, _: Vec<u8>) -> Result<()> {
        bail!("a bundle is read-only")
    }

    fn put_if(&self, key: &str, bytes: Vec<u8>, _: Option<&Version>) -> Result<Option<Version>> {
        self.put(key, bytes).map(|()| None)
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.put(key, Vec::new())
    }
}
