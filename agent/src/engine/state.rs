//! What the agent remembers, under `/var/lib/kbuild`.
//!
//! ```text
//! state.json       the generations and the ledger; replacing this file commits a run
//! journal.json     there only while a run is under way
//! objects/DIGEST   config tarballs, and copies of the files that were taken over
//! ```
//!
//! The directory itself is the lock, so taking it writes nothing. Other names in it are left alone.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, TryLockError};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::{Blob, Digest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::item::Item;
use super::root::{Root, if_present};
use crate::config::{Config, Mode, NodePath, RESERVED_PREFIX};
use crate::versioned;

pub const VERSION: u32 = 1;
const DIRECTORY: &str = "/var/lib/kbuild";
const STATE: &str = "state.json";
const OBJECTS: &str = "objects";
const KEPT_GENERATIONS: usize = 10;
const LOCK_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct State {
    version: u32,
    /// Counts the runs that were committed.
    pub serial: u64,
    /// The number of the generation that is in force.
    current: Option<u64>,
    pub generations: Vec<Generation>,
    pub ledger: Ledger,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generation {
    pub number: u64,
    /// The pool's layer.
    pub config: Digest,
    pub host_config: Option<Digest>,
    /// Seconds since 1970, by the node's clock.
    pub applied_at: u64,
    #[serde(flatten)]
    pub origin: Origin,
}

/// Where a config came from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub cluster: Option<String>,
    pub pool: Option<String>,
    pub applied_by: Option<String>,
    pub commit: Option<String>,
    /// The checkout differed from that commit.
    #[serde(default)]
    pub is_dirty: bool,
    /// The fingerprint of the cluster's CA.
    pub ca: Option<String>,
}

impl Origin {
    /// Whoever runs this program, as `user@machine`.
    pub fn local_user() -> String {
        let named = |variable| std::env::var(variable).ok().filter(|name| !name.is_empty());
        let user = ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(named);
        let user = user.unwrap_or_else(|| rustix::process::getuid().as_raw().to_string());
        let machine = rustix::system::uname();
        format!("{user}@{}", machine.nodename().to_string_lossy())
    }
}

/// What is kbuild's on this node, by resolved path: two names for one file are one entry.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ledger {
    pub owned: BTreeMap<PathBuf, Owned>,
    /// Made by the agent, and removed when nothing is left in them.
    pub directories: BTreeSet<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Owned {
    /// The path as the config gives it.
    pub name: NodePath,
    pub applied: Item,
    /// What was there before kbuild.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub original: Option<Item>,
}

impl State {
    pub fn current(&self) -> Option<&Generation> {
        let mut generations = self.generations.iter();
        generations.find(|generation| Some(generation.number) == self.current)
    }

    pub fn next_number(&self) -> u64 {
        let last = self.generations.last().map_or(0, |last| last.number);
        last.saturating_add(1)
    }

    pub fn begin(&mut self, generation: Generation) {
        self.current = Some(generation.number);
        self.generations.push(generation);
        let excess = self.generations.len().saturating_sub(KEPT_GENERATIONS);
        self.generations.drain(..excess);
    }
}

pub struct StateDirectory<'a> {
    pub root: &'a Root,
    pub path: PathBuf,
    missing: Vec<PathBuf>,
    /// `None` if there is no directory yet.
    lock: Option<File>,
}

impl<'a> StateDirectory<'a> {
    /// Waits for any other run to end. Writes nothing.
    pub fn lock(root: &'a Root) -> Result<Self> {
        let cannot = || format!("cannot open {DIRECTORY}, which only its owner may read");
        let at = root.locate(Path::new(DIRECTORY)).with_context(cannot)?;
        ensure!(at.obstacle.is_none(), "{DIRECTORY} is not a directory");
        let lock = if_present(root.directory(&at.path)).with_context(cannot)?;
        let deadline = Instant::now() + LOCK_PATIENCE;
        while let Some(Err(error)) = lock.as_ref().map(File::try_lock) {
            match error {
                TryLockError::Error(error) => bail!("cannot lock {DIRECTORY}: {error}"),
                _ if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(20)),
                _ => bail!("another kbuild-agent holds {DIRECTORY}; try again when it has ended"),
            }
        }
        Ok(Self {
            root,
            path: at.path,
            missing: at.missing,
            lock,
        })
    }

    pub fn exists(&self) -> bool {
        self.lock.is_some()
    }

    pub fn prepare(&self) -> Result<()> {
        let parents = self.missing.iter().filter(|path| **path != self.path);
        let objects = self.path.join(OBJECTS);
        let own = [(&self.path, 0o700), (&objects, 0o700)];
        for (path, mode) in parents.map(|path| (path, 0o755)).chain(own) {
            (self.root.make_directory(path, mode))
                .and_then(|()| self.root.sync(path.parent().unwrap_or(path)))
                .with_context(|| format!("cannot make {}", path.display()))?;
        }
        Ok(())
    }

    pub fn state(&self) -> Result<State> {
        Ok(self.load(STATE)?.unwrap_or_else(|| State {
            version: VERSION,
            serial: 0,
            current: None,
            generations: Vec::new(),
            ledger: Ledger::default(),
        }))
    }

    pub fn commit(&self, state: &State) -> Result<()> {
        self.save(STATE, state)
    }

    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.path.join(name);
        let what = path.display().to_string();
        // What another run makes just now is not under our lock.
        let bytes = self.exists().then(|| self.root.read(&path)).transpose();
        let bytes = bytes.with_context(|| format!("cannot read {what}"))?;
        let parse = |bytes: Vec<u8>| versioned::parse(&what, &bytes, VERSION);
        bytes.flatten().map(parse).transpose()
    }

    pub fn save(&self, name: &str, document: &impl Serialize) -> Result<()> {
        let bytes = serde_json::to_vec(document)?;
        self.write(&self.path.join(name), Blob::of(&bytes), &mut &*bytes)
    }

    pub fn object(&self, digest: &Digest) -> PathBuf {
        self.path.join(OBJECTS).join(digest.to_string())
    }

    pub fn keep(&self, content: Blob, bytes: &mut dyn Read) -> Result<()> {
        self.write(&self.object(&content.digest), content, bytes)
    }

    /// The stored tarball, unless it is missing or damaged.
    pub fn tarball(&self, id: &Digest) -> Option<Vec<u8>> {
        let bytes = self.root.read(&self.object(id)).ok()??;
        (Digest::of(&bytes) == *id).then_some(bytes)
    }

    pub fn config(&self, generation: &Generation) -> Result<Config> {
        let number = generation.number;
        Config::parse(self.tarball(&generation.config).with_context(|| {
            format!("the config of generation {number} is missing or damaged; run kbuild reapply")
        })?)
    }

    fn write(&self, path: &Path, content: Blob, bytes: &mut dyn Read) -> Result<()> {
        let item = Item::file(content, Mode::from_bits(0o600), self.root.own_ids);
        let staged = self.staging_path();
        (self.root.remove(&staged))
            .and_then(|()| self.root.create(&staged, &item, bytes))
            .and_then(|()| self.root.rename(&staged, path))
            .and_then(|()| self.root.sync(path.parent().unwrap_or(path)))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn staging_path(&self) -> PathBuf {
        self.path.join(format!("{RESERVED_PREFIX}new"))
    }

    /// Removes the objects that `state` does not need, and any half-written file.
    pub fn collect_garbage(&self, state: &State) -> Result<()> {
        let originals = state.ledger.owned.values();
        let needed: BTreeSet<PathBuf> = originals
            .filter_map(|owned| owned.original.as_ref()?.digest())
            .chain(state.generations.iter().map(|generation| generation.config))
            .map(|digest| self.object(&digest))
            .collect();
        let objects = self.root.list(&self.path.join(OBJECTS))?;
        for path in objects.iter().filter(|path| !needed.contains(*path)) {
            self.root.remove(path)?;
        }
        Ok(self.root.remove(&self.staging_path())?)
    }
}
