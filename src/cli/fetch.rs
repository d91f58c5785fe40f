//! `kbuild fetch`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use indicatif::HumanBytes;
use serde_json::json;

use super::project::Project;
use super::{Context, output};
use crate::lock;

/// Download every locked input, so that later commands work with --offline
#[derive(clap::Args)]
pub struct Args {}

pub fn run(context: &Context, _: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let (cluster, graph) = (&project.cluster, context.graph()?);
    let lock = super::lock::settle(context, &project, &graph)?;
    let mut packages = BTreeMap::new();
    for image in cluster.images.keys() {
        packages.extend(lock.packages(image)?.iter().map(|p| (p.sha256, p)));
    }
    let packages: Vec<_> = packages.into_values().collect();
    let arches: BTreeSet<_> = cluster.images.values().map(|image| image.arch).collect();
    let programs: usize = arches.iter().map(|&arch| lock.programs(arch).len()).sum();
    let offline = context.globals.offline;
    let size: u64 = graph.repairing(|| {
        let mut blobs = lock::fetch_packages(&graph, cluster, &packages, offline)?;
        for &arch in &arches {
            blobs.extend(lock::fetch_programs(&graph, &lock, arch, offline)?);
            blobs.push(lock::fetch_agent(
                &graph,
                &project.dir,
                cluster,
                &lock,
                arch,
            )?);
        }
        // Damage that came to light only offline could not be mended.
        for &blob in &blobs {
            graph.store().open_object(blob)?;
        }
        Ok(blobs.iter().map(|blob| blob.size).sum())
    })?;
    let (packages, agents) = (packages.len(), arches.len());
    if context.globals.json {
        return output::json(
            &json!({ "packages": packages, "programs": programs, "agents": agents, "size": size }),
        );
    }
    let (count, size) = (packages + programs + agents, HumanBytes(size));
    output::line(&format!("The store has all {count} inputs ({size})"))
}
