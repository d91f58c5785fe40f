//! What a node remembers between polls, and what it does next because of that.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kbuild_store::Digest;
use serde::{Deserialize, Serialize};

use super::switch::Switch;
use super::{FailedRelease, Pointer, signed};
use crate::kubernetes::under;
use crate::slots::ImageId;
use crate::{Status, versioned};

const DIRECTORY: &str = "/var/lib/kbuild-pull";
const LONGEST_WAIT_SECONDS: u64 = 900;

type LayerIds = (Digest, Option<Digest>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    /// The last one that was accepted. No later one may be older.
    pub pointer: Option<Pointer>,
    held: Option<Held>,
    pub failed: Option<FailedRelease>,
    /// When it last failed, in seconds since 1970, and how often in a row.
    failed_at: u64,
    failures: u32,
    /// The last new layers that were begun, and the pointer's attempt then.
    begun: Option<(LayerIds, u64)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub switch: Option<Switch>,
    /// Its pool takes images in place, so its status tells of its slots.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub follows_images: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Held {
    release: Digest,
    attempt: u64,
    /// An empty config on a new node makes none.
    generation: Option<u64>,
}

impl Memory {
    /// The release that is in force, unless someone has since applied or undone a config by hand.
    pub fn release(&self, node: &Status) -> Option<Digest> {
        let generation = node.current.as_ref().map(|current| current.number);
        let held = self.held.as_ref()?;
        (held.generation == generation).then_some(held.release)
    }

    /// Whether to apply `wanted` now, which `pointer` gives this node.
    pub fn is_due(&self, wanted: Digest, pointer: &Pointer, node: &Status, now: u64) -> bool {
        if self.has_failed((wanted, pointer.attempt)) {
            let wait = (1 << self.failures.min(10)).min(LONGEST_WAIT_SECONDS);
            return keeps_trying(pointer, wanted, node) && now.abs_diff(self.failed_at) >= wait;
        }
        self.release(node) != Some(wanted)
            || self.held.as_ref().map(|held| held.attempt) != Some(pointer.attempt)
    }

    fn has_failed(&self, given: (Digest, u64)) -> bool {
        (self.failed.as_ref()).is_some_and(|failed| (failed.release, failed.attempt) == given)
    }

    pub fn is_new(&self, node: &Status) -> bool {
        self.held.is_none() && node.current.is_none()
    }

    /// Whether a release that is due, and names the image `to`, is worth a reboot. Only where a
    /// rollout can have foreseen that, and drained the node.
    pub fn may_switch(&self, given: (Digest, u64), to: &ImageId, node: &Status) -> bool {
        let is_held = (self.held.as_ref()).is_some_and(|held| held.release == given.0);
        // Its status has told only of its root so far.
        let is_unforeseen = !self.follows_images
            && !self.is_new(node)
            && node.root_hash.as_ref() == Some(&to.root_hash);
        // A new machine keeps trying its config, but on the image that it has.
        !is_held && !is_unforeseen && !self.has_failed(given)
    }

    /// Says whether `layers` may be applied even if they failed here before. Save it first: a
    /// config that takes the machine down must not get a second try after the reboot.
    pub fn begin(&mut self, layers: LayerIds, attempt: u64, node: &Status) -> bool {
        let is_asked = (self.begun).is_some_and(|(ids, then)| ids == layers && then != attempt);
        let current = node.current.as_ref();
        if current.map(|current| (current.config, current.host_config)) != Some(layers) {
            self.begun = Some((layers, attempt));
        }
        is_asked
    }

    pub fn hold(&mut self, release: Digest, attempt: u64, generation: Option<u64>) {
        let is_new = self.held.as_ref().map(|held| held.generation) != Some(generation);
        self.failed
            .take_if(|failed| is_new || failed.release == release);
        self.failures = 0;
        self.held = Some(Held {
            release,
            attempt,
            generation,
        });
    }

    pub fn fail(&mut self, failed: FailedRelease, now: u64) {
        self.failed = Some(failed);
        (self.failed_at, self.failures) = (now, self.failures.saturating_add(1));
    }

    /// Keeps the wait near half a minute. New members of etcd need one another to start, and with
    /// long pauses their tries might never meet.
    pub fn stay_eager(&mut self) {
        self.failures = self.failures.min(5);
    }
}

/// A new machine has nothing to lose and nobody to ask, and what other nodes run most likely failed
/// on it for a passing cause, such as an API server that was away.
pub fn keeps_trying(pointer: &Pointer, wanted: Digest, node: &Status) -> bool {
    node.current.is_none() && pointer.stable == Some(wanted)
}

/// Keeps any other `kbuild-agent pull` waiting until it is dropped.
pub struct MemoryFile {
    path: PathBuf,
    _lock: File,
}

impl MemoryFile {
    pub fn lock(root: &Path) -> Result<Self> {
        let directory = under(root, DIRECTORY);
        fs_err::create_dir_all(&directory)?;
        let path = directory.join("memory.json");
        // Not the directory, which any user could open and lock.
        let mut options = File::options();
        std::os::unix::fs::OpenOptionsExt::mode(options.create(true).append(true), 0o600);
        let lock = (options.open(directory.join("lock")))
            .and_then(|lock| lock.lock().map(|()| lock))
            .with_context(|| format!("cannot lock {}", directory.display()))?;
        Ok(Self { path, _lock: lock })
    }

    pub fn load(&self) -> Result<Memory> {
        match fs_err::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Memory::default()),
            bytes => versioned::parse(&self.path.to_string_lossy(), &bytes?, signed::VERSION),
        }
    }

    pub fn save(&self, memory: &Memory) -> Result<()> {
        let bytes = signed::with_version("the memory", memory, u64::MAX)?;
        Ok(kbuild_store::atomic::write(&self.path, &bytes, 0o600)?)
    }
}
