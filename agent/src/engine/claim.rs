//! Keeps the text that says which run of kbuild holds the cluster, and replaces it only on condition.
//!
//! It has a lock of its own, so that it can be renewed while the node is being changed.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kbuild_store::Blob;
use serde::{Deserialize, Serialize};

use super::item::Item;
use super::{Node, Origin, state};
use crate::config::Mode;
use crate::versioned;

const DIRECTORY: &str = "/run/kbuild";
const VERSION: u32 = 1;
const MAX_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Swap {
    /// `None` if there must be no claim yet.
    pub old: Option<String>,
    pub new: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeptClaim {
    /// Not looked into.
    pub text: String,
    /// Since it was written.
    pub age: Duration,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    text: String,
    uptime: Duration,
}

impl Node {
    /// The claim, after `swap` if that found what it expects.
    pub fn claim(&self, origin: &Origin, swap: Option<&Swap>) -> Result<Option<KeptClaim>> {
        self.check_cluster(&state::glance(&self.root)?, origin)?;
        let kept = || {
            let at = self.root.locate(Path::new(DIRECTORY))?;
            let path = at.path.join("claim.json");
            let Some(swap) = swap else {
                return self.read_claim(&path);
            };
            ensure!(swap.new.len() <= MAX_BYTES, "it is too large");
            for missing in &at.missing {
                self.root.make_directory(missing, 0o755)?;
            }
            // Anyone who could open the directory could hold its lock.
            self.root.make_directory(&at.path, 0o700)?;
            let lock = self.root.directory(&at.path)?;
            lock.lock()?;
            if self.read_claim(&path)?.map(|kept| kept.text) == swap.old {
                self.write_claim(&path, &swap.new)?;
            }
            self.read_claim(&path)
        };
        kept().with_context(|| format!("cannot keep the cluster's claim in {DIRECTORY}"))
    }

    fn read_claim(&self, path: &Path) -> Result<Option<KeptClaim>> {
        let Some(bytes) = self.root.read(path)? else {
            return Ok(None);
        };
        let Stored { text, uptime, .. } = versioned::parse("claim.json", &bytes, VERSION)?;
        // Where /run outlasts a reboot, the claim is at least as old as this boot.
        let now = self.system.uptime();
        let age = now.checked_sub(uptime).unwrap_or(now);
        Ok(Some(KeptClaim { text, age }))
    }

    fn write_claim(&self, path: &Path, text: &str) -> Result<()> {
        let bytes = serde_json::to_vec(&Stored {
            version: VERSION,
            text: text.into(),
            uptime: self.system.uptime(),
        })?;
        let item = Item::file(Blob::of(&bytes), Mode::from_bits(0o600), self.root.own_ids);
        let staged = path.with_extension("new");
        self.root.remove(&staged)?;
        self.root.create(&staged, &item, &mut &*bytes)?;
        Ok(self.root.rename(&staged, path)?)
    }
}
