//! What the lock holds for pools on stock images.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use kbuild_images::Arch;
use kbuild_images::debian::Program;
use kbuild_store::Graph;
use kbuild_store::download::Sha256;

use super::{Lock, agent};
use crate::cluster::{Cluster, Pins};

pub fn arches(cluster: &Cluster) -> BTreeSet<Arch> {
    cluster.stock_pools().map(|(_, own)| own.arch).collect()
}

/// A stock image can check a SHA-256, but no BLAKE3.
pub(super) fn hash_agents(
    graph: &Graph,
    dir: &Path,
    cluster: &Cluster,
    lock: &mut Lock,
) -> Result<()> {
    let needed = arches(cluster);
    let mut agents = lock.agents.clone();
    for (&arch, pinned) in &mut agents {
        if !needed.contains(&arch) {
            pinned.sha256 = None;
        } else if pinned.sha256.is_none() {
            let blob = agent::fetch(graph, dir, cluster, lock, arch)?;
            let bytes = graph.store().read(blob)?;
            if !Program::parse(&bytes)?.is_static() {
                graph.progress().warn(&format!(
                    "the agent for {arch} is not static, so a stock image with an older glibc \
                     cannot run it; name the one from kbuild's release archive in [sources] agent"
                ));
            }
            pinned.sha256 = Some(Sha256::of(&bytes));
        }
    }
    lock.agents = agents;
    Ok(())
}

impl Lock {
    /// Gives each pool with `bootstrap` its pins, if this lock has those that the spec asks for.
    pub fn pin_pools(&self, cluster: &mut Cluster) {
        let pools = cluster.stock_pools();
        let pins = Vec::from_iter(pools.map(|(_, own)| self.pins(cluster, own.arch)));
        let pools = cluster.pools.values_mut();
        for (own, pins) in pools.filter_map(|it| it.bootstrap.as_mut()).zip(pins) {
            own.pins = pins;
        }
    }

    fn pins(&self, cluster: &Cluster, arch: Arch) -> Option<Pins> {
        let pinned = self.agents.get(&arch);
        let pinned = pinned.filter(|pinned| agent::is_current(pinned, cluster, arch))?;
        Some(Pins {
            agent: pinned.sha256?,
        })
    }
}
