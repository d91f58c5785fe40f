//! What the agent remembers, under `/var/lib/kbuild`.
//!
//! ```text
//! state.json       the generations and the ledger; replacing this file commits a run
//! journal.json     there only while a run is under way
//! objects/DIGEST   config tarballs, inputs, secret values, and copies of files taken over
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

use super::item::{Item, Rights};
use super::root::{Root, if_present};
use super::units::{Actions, HeldUnits};
use super::users::UserLedger;
use crate::config::{Config, Effects, Mode, NodePath, RESERVED_PREFIX, is_default};
use crate::{Failure, versioned};

pub const VERSION: u32 = 1;
const DIRECTORY: &str = "/var/lib/kbuild";
const STATE: &str = "state.json";
const OBJECTS: &str = "objects";
const KEPT_GENERATIONS: usize = 10;
const LOCK_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct State {
    version: u32,
    /// Counts the runs that were committed.
    pub serial: u64,
    /// The highest number that a generation has had. None is used twice.
    last_number: u64,
    /// The last one is in force. One that is undone leaves the list.
    pub generations: Vec<Record>,
    pub pending: Option<Pending>,
    pub owed: Option<Owed>,
    pub failure: Option<Failure>,
    pub ledger: Ledger,
    pub units: HeldUnits,
    pub users: UserLedger,
    /// What each sysctl was before a config set it, if it existed.
    pub sysctls: BTreeMap<String, Option<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    pub generation: Generation,
    /// A third layer, of one-way changes that outlived their generation.
    pub kept: Option<Digest>,
    pub inputs: Option<Digest>,
    pub secrets: BTreeSet<Digest>,
}

/// The generation in force may yet be undone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pending {
    /// For the confirmation. `None` until the generation has proved healthy.
    pub deadline: Option<Deadline>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deadline {
    pub boot_id: String,
    pub uptime: Duration,
}

/// What is still to be done for the running system to match the files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Owed {
    pub reloads_unit_files: bool,
    pub units: Actions,
    /// The values to set back.
    pub sysctls: BTreeMap<String, String>,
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
    /// When the run of kbuild began, in milliseconds since 1970: the same on all that it changed.
    pub run: Option<u64>,
}

impl Origin {
    /// Whoever runs this program, as `user@machine`.
    pub fn local_user() -> String {
        let named = |variable| std::env::var(variable).ok().filter(|name| !name.is_empty());
        let user = ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(named);
        let user = user.unwrap_or_else(|| match rustix::process::getuid().as_raw() {
            0 => "root".into(),
            uid => format!("uid {uid}"),
        });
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
    /// Those that a config names, whoever made them.
    pub owned_directories: BTreeMap<PathBuf, OwnedDirectory>,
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
    #[serde(default, skip_serializing_if = "is_default")]
    pub effects: Effects,
    /// It has or had a secret in it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_secret: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OwnedDirectory {
    pub name: NodePath,
    pub applied: Rights,
    pub original: Option<Rights>,
    pub effects: Effects,
}

impl State {
    pub fn current(&self) -> Option<&Record> {
        self.generations.last()
    }

    pub fn next_number(&self) -> u64 {
        self.last_number.saturating_add(1)
    }

    /// A pending generation is replaced, so that going back always leads to a confirmed one.
    pub fn begin(&mut self, record: Record) {
        if self.pending.take().is_some() {
            self.generations.pop();
        }
        self.failure = None;
        self.last_number = record.generation.number;
        self.generations.push(record);
        let excess = self.generations.len().saturating_sub(KEPT_GENERATIONS);
        self.generations.drain(..excess);
    }
}

/// The state as it was last committed, without waiting for a run to end.
pub fn glance(root: &Root) -> Result<State> {
    let path = format!("{DIRECTORY}/{STATE}");
    let bytes = root.read_through_links(&path);
    match bytes.with_context(|| format!("cannot read {path}"))? {
        Some(bytes) => versioned::parse(&path, &bytes, VERSION),
        None => Ok(State::default()),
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
            ..State::default()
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

    pub fn keep_bytes(&self, name: &Digest, mut bytes: &[u8]) -> Result<()> {
        self.write(&self.object(name), Blob::of(bytes), &mut bytes)
    }

    pub fn read(&self, name: &Digest) -> Option<Vec<u8>> {
        self.root.read(&self.object(name)).ok()?
    }

    /// An object that is named by its content, unless it is missing or damaged.
    pub fn verified(&self, id: &Digest) -> Option<Vec<u8>> {
        self.read(id).filter(|bytes| Digest::of(bytes) == *id)
    }

    pub fn config(&self, id: &Digest, number: u64) -> Result<Config> {
        Config::parse(self.verified(id).with_context(|| {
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
            .chain(state.generations.iter().flat_map(|record| {
                let Generation {
                    config,
                    host_config,
                    ..
                } = record.generation;
                let named = [Some(config), host_config, record.kept, record.inputs];
                named
                    .into_iter()
                    .flatten()
                    .chain(record.secrets.iter().copied())
            }))
            .map(|digest| self.object(&digest))
            .collect();
        let objects = self.root.list(&self.path.join(OBJECTS))?;
        for path in objects.iter().filter(|path| !needed.contains(*path)) {
            self.root.remove(path)?;
        }
        Ok(self.root.remove(&self.staging_path())?)
    }
}
