//! `kbuild fetch`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use indicatif::HumanBytes;
use kbuild_store::atomic;
use kbuild_store::download::Sha256;
use serde::Serialize;
use serde_json::json;

use super::project::Project;
use super::{Context, Exit, output};
use crate::cache::Supply;
use crate::cluster::Bootstrap;
use crate::lock::{self, Input, Lock, Product};

/// Download every locked input, for later runs with --offline
#[derive(clap::Args)]
pub struct Args {
    /// Only write the agents that stock images fetch to this folder, for your mirrors
    #[arg(long, value_name = "DIR")]
    agents: Option<PathBuf>,
}

#[derive(Serialize)]
pub(super) struct Fetched {
    packages: usize,
    programs: usize,
    agents: usize,
    /// Those named by URL, and the parts of container images.
    files: usize,
    size: u64,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    if args.agents.is_some() && project.cluster.stock_pools().next().is_none() {
        let message = "no pool has `bootstrap`, so no machine fetches an agent";
        return Err(Exit::WrongCall(message.to_owned()).into());
    }
    let graph = context.graph()?;
    let supply = context.supply(&project, &graph)?;
    let lock = super::lock::settle(context, &project, &supply)?;
    if let Some(folder) = &args.agents {
        return graph.repairing(|| write_agents(context, &project, &supply, &lock, folder));
    }
    let fetched = graph.repairing(|| all(context, &project, &supply, &lock))?;
    super::images::pin(&project, &graph, &lock, &[]);
    if context.globals.json {
        return output::json(&fetched);
    }
    let count = fetched.packages + fetched.programs + fetched.agents + fetched.files;
    let size = HumanBytes(fetched.size);
    output::line(&format!("The store has all {count} inputs ({size})"))
}

fn write_agents(
    context: &Context,
    project: &Project,
    supply: &Supply,
    lock: &Lock,
    folder: &Path,
) -> Result<()> {
    let (cluster, graph) = (&project.cluster, supply.graph());
    fs_err::create_dir_all(folder)?;
    let (mut rows, mut paths) = (Vec::new(), Vec::new());
    for arch in lock::stock_arches(cluster) {
        supply.inputs(&[Input::Agent(lock.agent(arch)?)])?;
        let blob = lock::fetch_agent(graph, &project.dir, cluster, lock, arch)?;
        let bytes = graph.store().read(blob)?;
        let sha256 = Sha256::of(&bytes);
        let path = folder.join(Bootstrap::file_name(sha256));
        atomic::write(&path, &bytes, 0o644)?;
        let path = path.display().to_string();
        rows.push(json!({ "arch": arch, "path": path, "sha256": sha256 }));
        paths.push(path);
    }
    match context.globals.json {
        true => output::json(&json!({ "agents": rows })),
        false => output::line(&paths.join("\n")),
    }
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
    let mut arches = lock::stock_arches(cluster);
    arches.extend(cluster.images.values().map(|image| image.arch));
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
    let (mut files, mut lagging) = (BTreeMap::new(), Vec::new());
    for image in cluster.images.values() {
        if image.kubernetes.is_some() {
            let (seen, own) = (lock.seen_by(&image.name), [Product::Kubernetes]);
            lagging.extend(lock::fetch_programs(
                graph, &seen, &own, image.arch, offline,
            )?);
        }
        files.extend(lock::fetch_files(graph, image, lock, offline)?);
    }
    lagging.sort_by_key(|blob| blob.digest);
    lagging.dedup();
    lagging.retain(|blob| !blobs.contains(blob));
    blobs.extend(files.values().chain(&lagging));
    // Damage that came to light only offline could not be mended.
    for &blob in &blobs {
        graph.store().open_object(blob)?;
    }
    Ok(Fetched {
        packages: packages.len(),
        programs: arches
            .iter()
            .map(|&arch| lock.programs(&Product::ALL, arch).len())
            .sum::<usize>()
            + lagging.len(),
        agents: arches.len(),
        files: files.len(),
        size: blobs.iter().map(|blob| blob.size).sum(),
    })
}
