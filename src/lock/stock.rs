//! What the lock holds for pools on stock images.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use kbuild_images::Arch;
use kbuild_images::debian::Program;
use kbuild_images::install::{self, Programs};
use kbuild_store::Graph;
use kbuild_store::download::Sha256;

use super::programs::is_release_of;
use super::{Input, Lock, Product, agent};
use crate::cluster::{Cluster, PinnedProgram, Pool};
use crate::kubernetes::stock_programs;

/// The first two are the same as for images, so both run one version.
const PRODUCTS: [Product; 3] = [Product::Kubernetes, Product::Coredns, Product::Etcd];

pub(super) fn products(pool: &Pool) -> impl Iterator<Item = Product> {
    PRODUCTS.into_iter().filter(|product| match product {
        Product::Etcd => pool.is_pulling_server(),
        _ => pool.has_nodes(),
    })
}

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
        let pins = Vec::from_iter(pools.map(|(pool, own)| {
            let pinned = self.agents.get(&own.arch);
            let pinned = pinned.filter(|pinned| agent::is_current(pinned, cluster, own.arch));
            let agent = pinned.and_then(|pinned| pinned.sha256);
            (
                agent,
                agent.and_then(|_| self.programs_of(cluster, pool, own.arch)),
            )
        }));
        let pools = cluster.pools.values_mut();
        for (own, pins) in pools.filter_map(|it| it.bootstrap.as_mut()).zip(pins) {
            (own.agent, own.programs) = pins;
        }
    }

    fn programs_of(
        &self,
        cluster: &Cluster,
        pool: &Pool,
        arch: Arch,
    ) -> Option<Vec<PinnedProgram>> {
        let mut programs = Vec::new();
        if let Some(kubernetes) = cluster.kubernetes.as_ref().filter(|_| pool.has_nodes()) {
            let locked = self.programs.get(&Product::Kubernetes)?;
            if !is_release_of(kubernetes.version, &locked.version) {
                return None;
            }
        }
        for name in stock_programs(cluster, pool) {
            let download = self.download_of(arch, name)?;
            programs.push(PinnedProgram {
                name,
                file: format!("{name}-{:.16}", download.sha256),
                version: download.version,
            });
        }
        Some(programs)
    }

    fn download_of(&self, arch: Arch, program: &str) -> Option<Programs> {
        let mut all = self.programs(&PRODUCTS, arch).into_iter();
        all.find(|it| it.names.iter().any(|name| name == program))
    }

    /// The bytes of a program that a stock pool runs. Downloads no other.
    pub fn read_program(
        &self,
        graph: &Graph,
        arch: Arch,
        name: &str,
        offline: bool,
        ask_cache: &dyn Fn(&[Input]) -> Result<()>,
    ) -> Result<Vec<u8>> {
        let lacks = || format!("kbuild.lock has no {name} for {arch}; run `kbuild lock`");
        let download = self.download_of(arch, name).with_context(lacks)?;
        let mut only = self.clone();
        let files = (only.programs.values_mut()).flat_map(|it| it.files.values_mut());
        files.for_each(|files| files.retain(|it| it.sha256.to_string() == download.sha256));
        let inputs = only.program_checksums(&PRODUCTS, arch);
        ask_cache(&Vec::from_iter(inputs.map(Input::Download)))?;
        let blobs = super::fetch_programs(graph, &only, &PRODUCTS, arch, offline)?;
        let blob = *blobs.first().with_context(lacks)?;
        install::read_program(graph, &download, blob, name)
    }
}
