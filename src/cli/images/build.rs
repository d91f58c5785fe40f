//! Builds the spec's images, for every command that needs one.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result};
use kbuild_images::image::{self, Downloads, Image as Disk};
use kbuild_store::{Built, Digest, Graph, Unit};

use crate::artifact::Subject;
use crate::cache::{Supply, Want, pins};
use crate::cli::Context;
use crate::cli::project::Project;
use crate::cluster::{Cluster, Image};
use crate::lock::{self, Lock};

pub struct BuiltImage {
    pub name: String,
    pub id: Digest,
    /// If it has been signed, its ID before that.
    pub unsigned_id: Option<Digest>,
    /// The disk file, if one was asked for.
    pub path: Option<PathBuf>,
    pub size: u64,
    pub cached: bool,
    /// The key of the step that built it.
    pub key: Digest,
    pub disk: Disk,
    /// The lock that it was built from.
    pub lock: Arc<Lock>,
}

impl BuiltImage {
    /// Its ID before any signing.
    pub fn hash(&self) -> Digest {
        self.unsigned_id.unwrap_or(self.id)
    }

    pub fn subject<'a>(&'a self, cluster: &'a Cluster) -> Subject<'a> {
        Subject {
            cluster,
            image: &cluster.images[self.name.as_str()],
            lock: &self.lock,
            key: self.key,
            disk: &self.disk,
        }
    }
}

/// Builds the images `names`, locking and downloading as far as they need it.
pub fn build(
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
    let lock = Arc::new(crate::cli::lock::settle(context, project, &supply)?);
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
            let path = (want == Want::File).then(|| disk_file(graph, &image.name, &built.value));
            Ok((key, path.transpose()?, built))
        });
        let (key, path, built) =
            built.with_context(|| format!("cannot build image/{}", image.name))?;
        warn_of_scripts(context, image, &built.value.uncovered);
        keys.push((image.name.as_str(), key));
        all.push(BuiltImage {
            name: image.name.to_string(),
            id: built.value.id,
            unsigned_id: None,
            path,
            size: built.value.disk.size(),
            cached: built.cached,
            key,
            disk: built.value,
            lock: lock.clone(),
        });
    }
    pin(project, graph, &lock, &keys);
    Ok(all)
}

/// Keeps the lock's inputs and these images, given by their steps' keys, from `cache gc`.
pub fn pin(project: &Project, graph: &Graph, lock: &Lock, keys: &[(&str, Digest)]) {
    let topic = if project.places.is_trial() {
        pins::TRIAL
    } else {
        pins::SPEC
    };
    let noted = pins::change_in_store(graph.store().root(), |store| {
        pins::note_images(store, topic, &project.cluster, lock, keys)
    });
    // A store that is read-only cannot be collected either.
    if let Err(error) = noted {
        graph
            .progress()
            .detail(&format!("cannot pin the images: {error:#}"));
    }
}

pub struct Builder<'a> {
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
            let products = lock::Product::of(image);
            supply.inputs(&lock.inputs_of(&image.name, products)?)?;
            lock::fetch_agent(graph, dir, cluster, lock, image.arch)?;
            let packages: Vec<_> = lock.packages(&image.name)?.iter().collect();
            let seen = lock.seen_by(&image.name);
            let (debs, programs) = rayon::join(
                || lock::fetch_packages(graph, cluster, &packages, offline),
                || match request.programs[..] {
                    [] => Ok(Vec::new()),
                    _ => lock::fetch_programs(graph, &seen, products, image.arch, offline),
                },
            );
            let names = packages.iter().map(|package| package.name.as_str());
            Ok(Downloads {
                debs: names.zip(debs?).collect(),
                programs: programs?,
                files: lock::fetch_files(graph, image, lock, offline)?,
            })
        })?;
        Ok((key, built))
    }
}

pub(super) fn disk_file(graph: &Graph, image: &str, built: &Disk) -> Result<PathBuf> {
    let (store, name) = (graph.store(), image::file_name(built.id));
    if let Some(path) = store.find_file(&name, built.disk.size()) {
        return Ok(path);
    }
    let label = format!("Writing the disk of image/{image}");
    let _task = graph.progress().task(&label, 0, Unit::Items);
    let disk = built.disk.open(store)?;
    Ok(store.make_file(&name, |file, path| disk.write_to(file, path))?)
}

fn warn_of_scripts(context: &Context, image: &Image, packages: &[String]) {
    if !packages.is_empty() {
        context.progress().warn(&format!(
            "image/{0}: no recipe covers the install scripts of {1}. Their files are in place, but \
             what the scripts would set up is not; list them in images.{0}.run_scripts to run the scripts \
             in a sandbox, or say what they do in a `[scripts.PACKAGE]` table of a recipe in images.{0}.recipes",
            image.name,
            packages.join(", "),
        ));
    }
}
