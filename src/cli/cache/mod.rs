//! `kbuild cache`.

mod bundle;
mod keys;
mod transfer;
mod upkeep;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use kbuild_cache::bucket::{Bucket, Location};
use kbuild_cache::shared::{Pins, Shared};
use kbuild_store::Graph;

use super::project::Project;
use super::{Context, Exit};
use crate::cache;
use crate::plan::Survey;
pub(super) use upkeep::age;

/// Share what was built, and check or clean the local store
///
/// The store is this machine's folder of downloads and built images. The cache is the one that a team
/// shares, which the spec's `[cache]` names. A bundle is one file, for a place with no network.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Keygen(keys::Keygen),
    Push(transfer::Push),
    Pull(transfer::Pull),
    Key(keys::Key),
    Verify(upkeep::Verify),
    Gc(upkeep::Gc),
    Export(bundle::Export),
    Import(bundle::Import),
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    match &args.command {
        Command::Keygen(args) => keys::keygen(context, args),
        Command::Push(args) => transfer::push(context, args),
        Command::Pull(args) => transfer::pull(context, args),
        Command::Key(_) => keys::key(context),
        Command::Verify(args) => upkeep::verify(context, args),
        Command::Gc(args) => upkeep::gc(context, args),
        Command::Export(args) => bundle::export(context, args),
        Command::Import(args) => bundle::import(context, args),
    }
}

/// The root hashes that nodes were last seen to run, and those before. Fails rather than miss one.
pub(super) fn pinned_by_nodes(context: &Context, project: &Project) -> Result<BTreeSet<String>> {
    let local = project.places.store.clone().map(Location::Folder);
    let mut roots = BTreeSet::new();
    for at in local.into_iter().chain(context.cache_location(project)?) {
        let read = |bucket: Arc<_>| Pins::read(&*bucket, &project.cluster.name, cache::pins::NODES);
        let pins = cache::open(&at).and_then(read);
        let pins = pins.with_context(|| format!("cannot read in {at} which images the nodes run"));
        roots.extend(pins?.into_names());
    }
    Ok(roots)
}

/// Notes which images the nodes run, in the store and, if `is_shared`, in the cache. A command
/// does not fail for that.
pub(super) fn pin_nodes(context: &Context, project: &Project, survey: &Survey, is_shared: bool) {
    let cluster = &project.cluster;
    if cluster.images.is_empty() || project.places.is_trial() {
        return;
    }
    let note = |bucket: &dyn Bucket| cache::pins::note_nodes(bucket, cluster, survey);
    let local = project.places.store.clone().map(|store| {
        let noted = cache::pins::change_in_store(&store, note);
        (Location::Folder(store), noted)
    });
    let shared = context.cache_location(project).ok().flatten();
    let shared = shared.filter(|_| is_shared).map(|at| {
        let noted = cache::open(&at).and_then(|bucket| note(&*bucket));
        (at, noted)
    });
    for (at, noted) in local.into_iter().chain(shared) {
        if let Err(error) = noted {
            context.progress().warn(&format!(
                "cannot note in {at} which images the nodes run, \
                 so `cache gc` may remove them: {error:#}"
            ));
        }
    }
}

fn required_location(context: &Context, project: &Project) -> Result<Location> {
    let why = match project.cluster.cache.url {
        Some(_) => "--offline forbids reaching the cache; leave it out".to_owned(),
        None => format!(
            "{} names no cache; set `url` in [cache] to a folder, or to s3://, gs://, az:// or oci://",
            project.spec_path.display()
        ),
    };
    Ok((context.cache_location(project)?).ok_or(Exit::WrongCall(why))?)
}

/// Does a job that is about the cache itself, and so fails with it.
fn on_cache<T>(
    context: &Context,
    project: &Project,
    graph: &Graph,
    doing: &str,
    job: impl FnOnce(&Shared) -> Result<T>,
) -> Result<T> {
    let location = required_location(context, project)?;
    let done = cache::open(&location).and_then(|bucket| job(&Shared::new(bucket, graph)));
    done.with_context(|| format!("cannot {doing} the cache at {location}"))
}
