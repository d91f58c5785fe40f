//! `kbuild images`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use kbuild_images::image::{self, Downloads, Image as Disk};
use kbuild_store::{Built, Digest, Graph, Unit};
use serde::Serialize;
use serde_json::json;

use super::project::Project;
use super::{Context, Exit, output};
use crate::cache::{Supply, Want, pins};
use crate::cluster::{Cluster, Image, Invalid};
use crate::lock::{self, Lock};

/// Build the node images, and print each pool's image ID
#[derive(clap::Args)]
pub struct Args {
    /// The images to build [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Work out the IDs, and write no disk file
    #[arg(long)]
    ids_only: bool,
}

#[derive(Serialize)]
pub(super) struct BuiltImage {
    pub name: String,
    pub id: Digest,
    /// The disk file, if one was asked for.
    pub path: Option<PathBuf>,
    pub size: u64,
    pub cached: bool,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let names = select(&project.cluster, &args.names)?;
    let want = if args.ids_only { Want::Id } else { Want::File };
    let images = build(context, &project, &context.graph()?, &names, want)?;
    let pools: BTreeMap<&str, &BuiltImage> = (project.cluster.pools.values())
        .filter_map(|pool| {
            let image = images
                .iter()
                .find(|image| Some(&*image.name) == pool.image.as_deref())?;
            Some((pool.name.as_str(), image))
        })
        .collect();
    if context.globals.json {
        let ids: BTreeMap<_, _> = pools.iter().map(|(pool, image)| (pool, image.id)).collect();
        return output::json(&json!({ "images": images, "pools": ids }));
    }
    if images.is_empty() {
        output::note("The spec has no image; add one with `[images.node]`.");
    }
    for image in &images {
        let state = if image.cached { "cached" } else { "built" };
        output::line(&format!("image/{}  {}  {state}", image.name, image.id))?;
        if let Some(path) = &image.path {
            output::line(&format!("  {}", path.display()))?;
        }
    }
    let row = |(pool, image): (&&str, &&BuiltImage)| {
        [pool.to_string(), image.name.clone(), image.id.to_string()]
    };
    if !pools.is_empty() {
        let head = ["POOL", "IMAGE", "IMAGE ID"].map(String::from);
        output::line("")?;
        output::table(
            &[head]
                .into_iter()
                .chain(pools.iter().map(row))
                .collect::<Vec<_>>(),
        )?;
    }
    Ok(())
}

/// Builds the images `names`, locking and downloading as far as they need it.
pub(super) fn build(
    context: &Context,
    project: &Project,
    graph: &Graph,
    names: &[&str],
    want: Want,
) -> Result<Vec<BuiltImage>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let supply = context.supply(project, graph)?;
    let lock = super::lock::settle(context, project, &supply)?;
    let builder = Builder {
        context,
        dir: &project.dir,
        cluster: &project.cluster,
        supply: &supply,
        lock: &lock,
    };
    let (mut all, mut keys) = (Vec::new(), Vec::new());
    let images = project.cluster.images.values();
    // One at a time: each takes all cores, and the next finds their shared packages unpacked.
    for image in images.filter(|image| names.contains(&image.name.as_str())) {
        let built = graph.repairing(|| {
            let (key, built) = builder.build(image, want)?;
            let path = (want == Want::File).then(|| disk_file(graph, image, &built.value));
            Ok((key, path.transpose()?, built))
        });
        let (key, path, built) =
            built.with_context(|| format!("cannot build image/{}", image.name))?;
        warn_of_scripts(context, image, &built.value.uncovered);
        keys.push((image.name.as_str(), key));
        all.push(BuiltImage {
            name: image.name.to_string(),
            id: built.value.id,
            path,
            size: built.value.disk.size(),
            cached: built.cached,
        });
    }
    pin(project, graph, &lock, &keys)?;
    Ok(all)
}

/// Keeps the lock's inputs and these images, given by their steps' keys, from `cache gc`.
pub(super) fn pin(
    project: &Project,
    graph: &Graph,
    lock: &Lock,
    keys: &[(&str, Digest)],
) -> Result<()> {
    let topic = if project.places.is_trial() {
        pins::TRIAL
    } else {
        pins::SPEC
    };
    let store = pins::in_store(graph.store().root())?;
    // A store that is read-only cannot be collected either.
    if let Err(error) = pins::note_images(&*store, topic, &project.cluster, lock, keys) {
        graph
            .progress()
            .detail(&format!("cannot pin the images: {error:#}"));
    }
    Ok(())
}

fn select<'a>(cluster: &'a Cluster, asked: &'a [String]) -> Result<Vec<&'a str>, Exit> {
    let known: Vec<&str> = cluster.images.keys().map(|name| name.as_str()).collect();
    if asked.is_empty() {
        return Ok(known);
    }
    let check = |name: &'a String| match name.strip_prefix("image/").unwrap_or(name) {
        name if known.contains(&name) => Ok(name),
        name => Err(Exit::WrongCall(
            Invalid::unknown(name, "among the spec's images", &known).to_string(),
        )),
    };
    asked.iter().map(check).collect()
}

pub(super) struct Builder<'a> {
    pub context: &'a Context,
    /// Where the vendored agent is.
    pub dir: &'a Path,
    pub cluster: &'a Cluster,
    pub supply: &'a Supply<'a>,
    pub lock: &'a Lock,
}

impl Builder<'_> {
    /// From the store, or else the cache, or else its inputs. Gives its step's key too.
    pub fn build(&self, image: &Image, want: Want) -> Result<(Digest, Built<Disk>)> {
        let Self {
            dir,
            cluster,
            supply,
            lock,
            ..
        } = *self;
        let (graph, offline) = (supply.graph(), self.context.globals.offline);
        let request = crate::image::request(image, lock)?;
        let key = request.key()?;
        supply.image(&request, key, Want::Id)?;
        if let Some(built) = graph.peek::<Disk>(key)? {
            let (name, size) = (image::file_name(built.value.id), built.value.disk.size());
            let has_file = || graph.store().find_file(&name, size).is_some();
            if want == Want::Id || want == Want::File && has_file() {
                return Ok((key, built));
            }
            supply.image(&request, key, want)?;
        }
        let built = image::build(graph, &request, want == Want::File, || {
            supply.inputs(&lock.inputs_of(&image.name, !request.programs.is_empty())?)?;
            lock::fetch_agent(graph, dir, cluster, lock, image.arch)?;
            let packages: Vec<_> = lock.packages(&image.name)?.iter().collect();
            let (debs, programs) = rayon::join(
                || lock::fetch_packages(graph, cluster, &packages, offline),
                || match request.programs[..] {
                    [] => Ok(Vec::new()),
                    _ => lock::fetch_programs(graph, lock, image.arch, offline),
                },
            );
            let names = packages.iter().map(|package| package.name.as_str());
            Ok(Downloads {
                debs: names.zip(debs?).collect(),
                programs: programs?,
            })
        })?;
        Ok((key, built))
    }
}

fn disk_file(graph: &Graph, image: &Image, built: &Disk) -> Result<PathBuf> {
    let (store, name) = (graph.store(), image::file_name(built.id));
    if let Some(path) = store.find_file(&name, built.disk.size()) {
        return Ok(path);
    }
    let label = format!("Writing the disk of image/{}", image.name);
    let _task = graph.progress().task(&label, 0, Unit::Items);
    let disk = built.disk.open(store)?;
    Ok(store.make_file(&name, |file, path| disk.write_to(file, path))?)
}

fn warn_of_scripts(context: &Context, image: &Image, packages: &[String]) {
    if !packages.is_empty() {
        context.progress().warn(&format!(
            "image/{0}: no recipe covers the install scripts of {1}. Their files are in place, but \
             what the scripts would set up is not; say that in a `[scripts.PACKAGE]` table of a recipe, and \
             add the recipe to images.{0}.recipes",
            image.name,
            packages.join(", "),
        ));
    }
}
