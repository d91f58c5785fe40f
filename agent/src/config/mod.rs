//! The config tarball: what a node should hold.
//!
//! A plain tar file of `manifest.json`, then each file at `files/` plus its path, in order of
//! path. Its ID is the BLAKE3 hash of those bytes.
//!
//! ```json
//! {"version": 1, "entries": {"/etc/motd": {"type": "file", "digest": "…", "size": 6, "mode": "0644"}}}
//! ```
//!
//! The manifest grows by new entry types and new keys. A key that is at its default is left out,
//! so a config that does not use it keeps its ID; and every type here refuses unknown keys, so an
//! older agent never applies half of what was meant.

mod names;
mod tarball;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use kbuild_store::{Blob, Digest};
use serde::{Deserialize, Serialize};

pub use names::{Account, Mode, NodePath, RESERVED_PREFIX};

const VERSION: u32 = 1;
const MAX_ENTRIES: usize = 65_536;
pub const MAX_TARBALL_BYTES: u64 = 256 << 20;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest {
    version: u32,
    entries: BTreeMap<NodePath, Entry>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub(crate) enum Entry {
    File(FileEntry),
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct FileEntry {
    pub digest: Digest,
    pub size: u64,
    pub mode: Mode,
    #[serde(default, skip_serializing_if = "Account::is_root")]
    pub owner: Account,
    #[serde(default, skip_serializing_if = "Account::is_root")]
    pub group: Account,
}

/// A file to put in a config.
pub struct File {
    pub path: NodePath,
    pub content: Arc<[u8]>,
    pub mode: Mode,
    pub owner: Account,
    pub group: Account,
}

/// A tarball that has been checked: it holds exactly the files that its manifest lists.
#[derive(Debug)]
pub struct Config {
    blob: Blob,
    tarball: Vec<u8>,
    manifest: Manifest,
    contents: tarball::Contents,
}

impl Config {
    /// The same files give the same bytes, in whatever order they come.
    pub fn pack(files: impl IntoIterator<Item = File>) -> Result<Vec<u8>> {
        let mut entries = BTreeMap::new();
        let mut contents = BTreeMap::new();
        for file in files {
            let Blob { digest, size } = Blob::of(&file.content);
            let entry = Entry::File(FileEntry {
                digest,
                size,
                mode: file.mode,
                owner: file.owner,
                group: file.group,
            });
            let earlier = entries.insert(file.path.clone(), entry);
            ensure!(earlier.is_none(), "{} is declared twice", file.path);
            contents.insert(file.path, file.content);
        }
        let manifest = Manifest {
            version: VERSION,
            entries,
        };
        manifest.check()?;
        let tarball = tarball::write(&manifest, &contents)?;
        check_size(tarball.len() as u64)?;
        Ok(tarball)
    }

    pub fn parse(tarball: Vec<u8>) -> Result<Self> {
        check_size(tarball.len() as u64)?;
        let (manifest, contents) = tarball::read(&tarball)?;
        Ok(Self {
            blob: Blob::of(&tarball),
            tarball,
            manifest,
            contents,
        })
    }

    pub fn id(&self) -> Digest {
        self.blob.digest
    }

    pub fn tarball(&self) -> &[u8] {
        &self.tarball
    }

    pub(crate) fn entries(&self) -> &BTreeMap<NodePath, Entry> {
        &self.manifest.entries
    }

    pub(crate) fn content(&self, digest: &Digest) -> Option<&[u8]> {
        self.tarball.get(self.contents.get(digest)?.clone())
    }
}

impl Manifest {
    fn check(&self) -> Result<()> {
        ensure!(
            self.entries.len() <= MAX_ENTRIES,
            "a config holds at most {MAX_ENTRIES} files; put the bulk in the image"
        );
        for path in self.entries.keys() {
            if let Some(parent) = path.parents().find(|p| self.entries.contains_key(*p)) {
                bail!("{parent} is a file, but {path} needs it to be a directory");
            }
        }
        Ok(())
    }
}

pub(crate) fn check_size(size: u64) -> Result<()> {
    ensure!(
        size <= MAX_TARBALL_BYTES,
        "a config holds at most {} MiB; put large files in the image",
        MAX_TARBALL_BYTES >> 20
    );
    Ok(())
}

#[cfg(test)]
pub(crate) mod tests;
