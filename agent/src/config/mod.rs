//! The config tarball: one layer of what a node should hold.
//!
//! A plain tar file of `manifest.json`, then each file at `files/` plus its path, in order of
//! path. Its ID is the BLAKE3 hash of those bytes. It refers to secrets, and holds none.
//!
//! ```json
//! {"version": 1, "entries": {"/etc/motd": {"type": "file", "digest": "…", "size": 6, "mode": "0644"}}}
//! ```
//!
//! The manifest grows by new entry types and new keys. A key that is at its default is left out,
//! so a config that does not use it keeps its ID; and every type here refuses unknown keys, so an
//! older agent never applies half of what was meant.

mod entry;
mod names;
mod services;
mod tarball;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::Digest;
use serde::{Deserialize, Serialize};

pub use entry::{Access, Effects, Entry, Kind, Splice};
pub use names::{Account, Mode, NodePath, RESERVED_PREFIX, SecretRef, UnitName};
pub use services::{Check, Probe, UnitState, User};

const MAX_ENTRIES: usize = 65_536;
pub const MAX_TARBALL_BYTES: u64 = 256 << 20;

/// A pool's or a host's part of what a node should hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layer {
    pub entries: BTreeMap<NodePath, Entry>,
    pub units: BTreeMap<UnitName, UnitState>,
    pub users: BTreeMap<Account, User>,
    pub checks: BTreeMap<String, Check>,
    pub omit: Omit,
}

/// What a host's layer takes out of its pool's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Omit {
    #[serde(skip_serializing_if = "is_default")]
    pub entries: BTreeSet<NodePath>,
    #[serde(skip_serializing_if = "is_default")]
    pub units: BTreeSet<UnitName>,
    #[serde(skip_serializing_if = "is_default")]
    pub users: BTreeSet<Account>,
    #[serde(skip_serializing_if = "is_default")]
    pub checks: BTreeSet<String>,
}

/// A tarball that has been checked: it holds exactly the files that its manifest lists.
#[derive(Clone, Debug)]
pub struct Config {
    id: Digest,
    tarball: Vec<u8>,
    layer: Layer,
}

impl Layer {
    pub fn is_empty(&self) -> bool {
        is_default(self)
    }

    /// The tarball. Equal layers give the same bytes.
    pub fn pack(&self) -> Result<Vec<u8>> {
        self.validate()?;
        let tarball = tarball::write(self)?;
        check_size(tarball.len() as u64)?;
        Ok(tarball)
    }

    pub fn secrets(&self) -> BTreeSet<&SecretRef> {
        let splices = self.entries.values().flat_map(Entry::splices);
        splices.map(|splice| &splice.secret).collect()
    }

    /// This layer with `upper` on top, which wins by name.
    pub fn under(&self, upper: &Self) -> Result<Self> {
        fn merge<K: Ord + Clone, V: Clone>(
            lower: &BTreeMap<K, V>,
            omit: &BTreeSet<K>,
            upper: &BTreeMap<K, V>,
        ) -> BTreeMap<K, V> {
            let all = lower.iter().filter(|(k, _)| !omit.contains(k)).chain(upper);
            all.map(|(k, v)| (k.clone(), v.clone())).collect()
        }
        let merged = Self {
            entries: merge(&self.entries, &upper.omit.entries, &upper.entries),
            units: merge(&self.units, &upper.omit.units, &upper.units),
            users: merge(&self.users, &upper.omit.users, &upper.users),
            checks: merge(&self.checks, &upper.omit.checks, &upper.checks),
            omit: Omit::default(),
        };
        merged.validate()?;
        Ok(merged)
    }

    fn validate(&self) -> Result<()> {
        ensure!(
            self.entries.len() <= MAX_ENTRIES,
            "a config holds at most {MAX_ENTRIES} files; put the bulk in the image"
        );
        let is_leaf = |path: &&str| {
            (self.entries.get(*path)).is_some_and(|e| !matches!(e.kind, Kind::Directory(_)))
        };
        for (path, entry) in &self.entries {
            if let Some(parent) = path.parents().find(is_leaf) {
                bail!("{parent} is a file or a link, but {path} needs it to be a directory");
            }
            match &entry.kind {
                Kind::File {
                    content, secrets, ..
                } => {
                    let offsets = secrets.iter().map(|splice| splice.at);
                    ensure!(
                        offsets.chain([content.len() as u64]).is_sorted(),
                        "the secrets of {path} are out of order, or past its end"
                    );
                }
                Kind::Symlink { target } => ensure!(
                    (1..4096).contains(&target.len()) && !target.contains('\0'),
                    "the link {path} needs a target of 1 to 4095 bytes"
                ),
                Kind::Directory(_) => {}
            }
        }
        for name in self.users.keys().map(Account::as_str) {
            ensure!(
                !name.starts_with('-') && name.parse::<u32>().is_err(),
                "{name:?} cannot be the name of a user"
            );
        }
        for (name, check) in &self.checks {
            (check.validate()).with_context(|| format!("check {name:?} is not usable"))?;
        }
        Ok(())
    }
}

impl Config {
    pub fn parse(tarball: Vec<u8>) -> Result<Self> {
        check_size(tarball.len() as u64)?;
        let layer = tarball::read(&tarball)?;
        layer.validate()?;
        let id = Digest::of(&tarball);
        Ok(Self { id, tarball, layer })
    }

    pub fn id(&self) -> Digest {
        self.id
    }

    pub fn tarball(&self) -> &[u8] {
        &self.tarball
    }

    pub fn layer(&self) -> &Layer {
        &self.layer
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

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[cfg(test)]
pub(crate) mod tests;
