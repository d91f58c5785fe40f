//! Which agent to bring to a host that has none that fits.

use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail};
use kbuild_store::Store;
use kbuild_store::download::Sha256;

use super::Places;
use crate::cluster::{Arch, Cluster};
use crate::lock;

pub struct Agent {
    /// Where it is from, to follow "the agent" in a message.
    pub origin: String,
    pub bytes: Vec<u8>,
    /// The hash that a host can check with its own tools, before it runs the file.
    pub sha256: String,
}

/// Reads each architecture's agent once, and only if some host needs it.
pub struct Agents<'a> {
    cluster: &'a Cluster,
    places: &'a Places,
    amd64: OnceLock<Result<Agent>>,
    arm64: OnceLock<Result<Agent>>,
}

impl<'a> Agents<'a> {
    pub fn new(cluster: &'a Cluster, places: &'a Places) -> Self {
        Self {
            cluster,
            places,
            amd64: OnceLock::new(),
            arm64: OnceLock::new(),
        }
    }

    /// `machine` is what `uname -sm` prints.
    pub fn for_machine(&self, machine: &str) -> Result<&Agent> {
        let (arch, slot) = match machine {
            "Linux x86_64" => (Arch::Amd64, &self.amd64),
            "Linux aarch64" => (Arch::Arm64, &self.arm64),
            _ => bail!("the host is {machine:?}, and the agent runs on Linux, amd64 or arm64"),
        };
        let chosen = slot.get_or_init(|| choose(self.cluster, self.places, arch));
        chosen.as_ref().map_err(|error| anyhow!("{error:#}"))
    }
}

fn choose(cluster: &Cluster, places: &Places, arch: Arch) -> Result<Agent> {
    // The store is only one of the places where a pinned agent may be.
    let store = places.store.as_ref().and_then(|at| Store::open(at).ok());
    let (origin, bytes) = lock::agent_for_host(store.as_ref(), &places.dir, cluster, arch)
        .context("the host needs an agent")?;
    Ok(Agent {
        origin,
        sha256: Sha256::of(&bytes).to_string(),
        bytes,
    })
}
