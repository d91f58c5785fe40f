//! A store in a directory, which may be on a network file system that has locks.

use std::fs::{File, Permissions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kbuild_store::{Digest, atomic};

use super::{Bucket, Listed, Object, Version, check_key};

pub struct Folder {
    root: PathBuf,
}

impl Folder {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into() }
    }

    fn path(&self, key: &str) -> Result<PathBuf> {
        check_key(key)?;
        Ok(self.root.join(key))
    }

    fn open(&self, key: &str) -> Result<Option<fs_err::File>> {
        if_present(fs_err::File::open(self.path(key)?))
    }

    /// Makes the directory that `key` goes in.
    fn directory_for(&self, key: &str) -> Result<PathBuf> {
        let directory = self.path(key)?.with_file_name("");
        fs_err::create_dir_all(&directory)?;
        Ok(directory)
    }
}

impl Bucket for Folder {
    fn get(&self, key: &str, limit: u64) -> Result<Option<Object>> {
        let Some(mut file) = self.open(key)? else {
            return Ok(None);
        };
        let (meta, mut bytes) = (file.metadata()?, Vec::new());
        // A link to a device has no length, and may have no end.
        ensure!(meta.is_file(), "{key} is not a regular file");
        ensure!(meta.len() <= limit, "{key} is larger than {limit} bytes");
        file.read_to_end(&mut bytes)?;
        Ok(Some(Object {
            version: version_of(&bytes),
            modified: meta.modified()?,
            bytes,
        }))
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        let Some(mut file) = self.open(key)? else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(range.start))?;
        (file.take(range.end.saturating_sub(range.start))).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }

    fn put(&self, key: &str, bytes: Vec<u8>) -> Result<()> {
        self.directory_for(key)?;
        Ok(atomic::write(&self.path(key)?, &bytes, 0o644)?)
    }

    fn put_file(&self, key: &str, file: fs_err::File, sent: &(dyn Fn(u64) + Sync)) -> Result<()> {
        let directory = self.directory_for(key)?;
        // One name for all, so that the next copy takes back the space of one that was killed.
        let (_held, staged) = (lock(&directory)?, directory.join(".partial"));
        copy_sparsely(file, &staged, sent).inspect_err(|_| drop(fs_err::remove_file(&staged)))?;
        fs_err::rename(&staged, self.path(key)?)?;
        Ok(fs_err::File::open(directory)?.sync_all()?)
    }

    fn put_if(
        &self,
        key: &str,
        bytes: Vec<u8>,
        expected: Option<&Version>,
    ) -> Result<Option<Version>> {
        let _held = lock(&self.directory_for(key)?)?;
        if self.get(key, u64::MAX)?.map(|found| found.version).as_ref() != expected {
            return Ok(None);
        }
        let version = version_of(&bytes);
        self.put(key, bytes).map(|()| Some(version))
    }

    fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        let (mut found, mut folders) = (Vec::new(), vec![folder.to_owned()]);
        while let Some(folder) = folders.pop() {
            let entries = if_present(fs_err::read_dir(self.path(&folder)?))?;
            for entry in entries.into_iter().flatten() {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy().into_owned();
                let key = format!("{folder}/{name}");
                match if_present(entry.metadata())? {
                    Some(_) if check_key(&name).is_err() => {}
                    Some(meta) if meta.is_dir() => folders.push(key),
                    Some(meta) => found.push(Listed {
                        key,
                        size: meta.len(),
                        modified: meta.modified()?,
                    }),
                    None => {}
                }
            }
        }
        found.sort_by(|a, b| a.key.cmp(&b.key));
        Ok(found)
    }

    fn delete(&self, key: &str) -> Result<()> {
        if_present(fs_err::remove_file(self.path(key)?)).map(drop)
    }
}

fn lock(directory: &Path) -> Result<File> {
    let path = directory.join(".lock");
    let file = File::options().append(true).create(true).open(&path);
    (file.and_then(|file| file.lock().map(|()| file)))
        .with_context(|| format!("cannot lock {}", path.display()))
}

fn copy_sparsely(mut from: fs_err::File, to: &Path, sent: &dyn Fn(u64)) -> io::Result<()> {
    let (mut to, zeros) = (fs_err::File::create(to)?, vec![0; 256 << 10]);
    let mut buffer = zeros.clone();
    to.set_len(from.metadata()?.len())?;
    while let count @ 1.. = from.read(&mut buffer)? {
        if buffer[..count] == zeros[..count] {
            to.seek(SeekFrom::Current(count as i64))?;
        } else {
            to.write_all(&buffer[..count])?;
        }
        sent(count as u64);
    }
    to.set_permissions(Permissions::from_mode(0o644))?;
    to.sync_all()
}

fn version_of(bytes: &[u8]) -> Version {
    Version(Digest::of(bytes).to_string())
}

fn if_present<T>(result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => Ok(Some(other?)),
    }
}
