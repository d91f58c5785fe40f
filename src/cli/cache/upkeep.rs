//! `kbuild cache verify` and `kbuild cache gc`.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail};
use indicatif::HumanBytes;
use kbuild_cache::shared::Pins;
use kbuild_store::{Graph, Limits, Swept};

use crate::cache::{local, pins};
use crate::cli::project::Project;
use crate::cli::{Context, Exit, output};
use crate::cluster::{Name, Size};
use crate::lock;
use crate::words::count;

/// Read all of the store, or of the cache, and check it against its hashes
#[derive(clap::Args)]
pub struct Verify {
    /// The shared cache, in place of the local store
    #[arg(long)]
    remote: bool,
}

/// Remove what has gone unused, but nothing that a pool, a node or a rollback points at
#[derive(clap::Args)]
pub struct Gc {
    /// Remove what has gone unused for this long, such as 30d or 12h [default: 30d, unless --max-size is given]
    #[arg(long, value_name = "AGE", value_parser = age)]
    max_age: Option<Duration>,
    /// Keep what was used last, up to this size, such as 5GiB
    #[arg(long, value_name = "SIZE")]
    max_size: Option<Size>,
    /// The shared cache, in place of the local store
    #[arg(long)]
    remote: bool,
    /// Stop keeping what this cluster points at
    #[arg(long, value_name = "CLUSTER")]
    forget: Vec<Name>,
    /// Show what would be removed, and remove nothing
    #[arg(long)]
    dry_run: bool,
}

const DAY: u64 = 86_400;
const DEFAULT_AGE: Duration = Duration::from_secs(30 * DAY);

pub fn age(text: &str) -> Result<Duration, &'static str> {
    let units = [("s", 1), ("m", 60), ("h", 3600), ("d", DAY), ("w", 7 * DAY)];
    let seconds = units.into_iter().find_map(|(unit, factor)| {
        let count: u64 = text.strip_suffix(unit)?.parse().ok()?;
        count.checked_mul(factor)
    });
    (seconds.map(Duration::from_secs)).ok_or("write a whole number of s, m, h, d or w, as in 30d")
}

pub fn verify(context: &Context, args: &Verify) -> Result<()> {
    let graph = context.graph()?;
    let verified = match args.remote {
        false => local::verify(&graph)?,
        true => {
            let project = Project::load(context)?;
            let trust = context.trust_for(&project)?;
            super::on_cache(context, &project, &graph, "verify", |at| at.verify(trust))?
        }
    };
    if context.globals.json {
        output::json(&verified)?;
    } else {
        for (state, names) in [
            ("damaged", &verified.damaged),
            ("untrusted", &verified.untrusted),
        ] {
            (names.iter()).try_for_each(|name| output::line(&format!("{state}  {name}")))?;
        }
        output::line(&format!(
            "Checked {} ({}): {} damaged",
            count(verified.checked, "object"),
            HumanBytes(verified.checked_bytes),
            verified.damaged.len()
        ))?;
    }
    if verified.damaged.is_empty() {
        return Ok(());
    }
    output::note(match args.remote {
        true => {
            "`kbuild cache push` from here mends what this spec needs, and `gc` removes the rest in time."
        }
        false => "They have been removed, and the next build makes them again.",
    });
    bail!(Exit::Failed)
}

pub fn gc(context: &Context, args: &Gc) -> Result<()> {
    let limits = Limits {
        max_age: (args.max_age).or(args.max_size.is_none().then_some(DEFAULT_AGE)),
        max_size: args.max_size.map(Size::bytes),
    };
    let forgotten = Vec::from_iter(args.forget.iter().map(Name::to_string));
    let project = match args.remote {
        true => Some(Project::load(context)?),
        false => Project::load_if_any(context)?,
    };
    let graph = context.graph()?;
    let mut pinned = BTreeSet::new();
    if let Some(project) = &project
        && !args.forget.contains(&project.cluster.name)
    {
        pinned = pinned_here(project, &graph)?;
    }
    let swept = match project.filter(|_| args.remote) {
        Some(project) => super::on_cache(context, &project, &graph, "collect", |shared| {
            shared.collect(limits, pinned, &forgotten, args.dry_run)
        })?,
        None => sweep(&graph, limits, pinned, &forgotten, args.dry_run)?,
    };

    if limits.max_size.is_some_and(|max| swept.kept_bytes > max) {
        output::warning(
            "what clusters still point at takes more than --max-size; \
             give up a cluster that is gone with --forget",
        );
    }
    if context.globals.json {
        return output::json(&swept);
    }
    output::line(&format!(
        "{} {} ({}), leaving {}",
        if args.dry_run {
            "Would remove"
        } else {
            "Removed"
        },
        count(swept.removed as usize, "object"),
        HumanBytes(swept.freed_bytes),
        HumanBytes(swept.kept_bytes)
    ))
}

/// What this checkout points at, and the images that this machine has seen its nodes run.
fn pinned_here(project: &Project, graph: &Graph) -> Result<BTreeSet<String>> {
    let (cluster, lock) = (
        &project.cluster,
        lock::read(&project.dir)?.unwrap_or_default(),
    );
    let store = pins::in_store(graph.store().root())?;
    let nodes = Pins::read(&*store, &cluster.name, pins::NODES).unwrap_or_default();
    // An image that is not locked yet has nothing to keep.
    let requests = (cluster.images.values()).flat_map(|image| crate::image::request(image, &lock));
    let keys = requests.map(|request| Ok(request.key()?.to_string()));
    let names = lock.inputs()?.into_keys().chain(nodes.into_names());
    keys.chain(names.map(Ok)).collect()
}

fn sweep(
    graph: &Graph,
    limits: Limits,
    mut pinned: BTreeSet<String>,
    forgotten: &[String],
    is_dry_run: bool,
) -> Result<Swept> {
    let store = graph.store();
    store.alone(|| output::note("Waiting for other runs to finish with the store"))?;
    let pins = pins::in_store(store.root())?;
    pinned.extend(Pins::names(&*pins, forgotten)?);
    let swept = store.sweep(&local::kept_for(store, &pinned)?, limits, is_dry_run)?;
    // Last, so that a run cut short can be asked for again in the same words.
    for cluster in forgotten.iter().filter(|_| !is_dry_run) {
        Pins::forget(&*pins, cluster)?;
    }
    Ok(swept)
}
