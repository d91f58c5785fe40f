//! `kbuild fetch`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use indicatif::HumanBytes;
use serde::Serialize;

use super::project::Project;
use super::{Context, output};
use crate::cache::Supply;
use crate::lock::{self, Lock, Product};

/// Download every locked input, so that later commands work with --offline
#[derive(clap::Args)]
pub struct Args {}

#[derive(Serialize)]
pub(super) struct Fetched {
    packages: usize,
    programs: usize,
    agents: usize,
    /// Those named by URL, and the parts of container images.
    files: usize,
    size: u64,
}

pub fn run(context: &Context, _: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let graph = context.graph()?;
    let supply = context.supply(&project, &graph)?;
    let lock = super::lock::settle(context, &project, &supply)?;
    let fetched = graph.repairing(|| all(context, &project, &supply, &lock))?;
    super::images::pin(&project, &graph, &lock, &[])?;
    if context.globals.json {
        return output::json(&fetched);
    }
    let count = fetched.packages + fetched.programs + fetched.agents + fetched.files;
    let size = HumanBytes(fetched.size);
    output::line(&format!("The store has all {count} inputs ({size})"))
}

pub(super) fn all(
    context: &Context,
    project: &Project,
    supply: &Supply,
    lock: &Lock,
) -> Result<Fetched> {
    let (cluster, graph) = (&project.cluster, supply.graph());
    supply.inputs(&Vec::from_iter(lock.inputs()?.into_values()))?;
    let mut packages = BTreeMap::new();
    for image in cluster.images.keys() {
        packages.extend(lock.packages(image)?.iter().map(|p| (p.sha256, p)));
    }
    let packages: Vec<_> = packages.into_values().collect();
    let arches: BTreeSet<_> = cluster.images.values().map(|image| image.arch).collect();
    let offline = context.globals.offline;
    let mut blobs = lock::fetch_packages(graph, cluster, &packages, offline)?;
    for &arch in &arches {
        blobs.extend(lock::fetch_programs(
            graph,
            lock,
            &Product::ALL,
            arch,
            offline,
        )?);
        blobs.push(lock::fetch_agent(graph, &project.dir, cluster, lock, arch)?);
    }
    let mut files = BTreeMap::new();
    for image in cluster.images.values() {
        files.extend(lock::fetch_files(graph, image, lock, offline)?);
    }
    blobs.extend(files.values());
    // Damage that came to light only offline could not be mended.
    for &blob in &blobs {
        graph.store().open_object(blob)?;
    }
    Ok(Fetched {
        packages: packages.len(),
        programs: arches
            .iter()
            .map(|&arch| lock.programs(&Product::ALL, arch).len())
            .sum(),
        agents: arches.len(),
        files: files.len(),
        size: blobs.iter().map(|blob| blob.size).sum(),
    })
}
