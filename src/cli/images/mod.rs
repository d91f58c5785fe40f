//! `kbuild images`.

mod build;
mod check;
mod export;
pub(super) mod known;
mod offer;
mod prune;
mod publish;
mod record;
mod report;
mod sign;
mod sites;

use anyhow::{Result, bail};
use kbuild_formats::Format;

use super::project::Project;
use super::{Context, Exit, output};
use crate::cache::Want;
use crate::cluster::{Cluster, Invalid};
use crate::publish::record::Record;
pub(super) use build::{Builder, BuiltImage, build, pin};
use known::Known;
pub(super) use offer::offer;
use publish::Publisher;
pub(super) use sign::{KEY_VARIABLE as SECURE_BOOT_KEY_VARIABLE, Signing};

/// Build the node images, and print each pool's image ID
#[derive(clap::Args)]
pub struct Args {
    /// The images to build [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Work out the IDs, and write no disk file
    #[arg(long)]
    ids_only: bool,
    /// The format of each image's file [default: raw]
    #[arg(long, value_parser = export::parser(), ignore_case = true, conflicts_with = "ids_only")]
    format: Option<Format>,
    /// Build each image again from nothing, and name the first file that differs
    #[arg(long, conflicts_with = "prune")]
    check: bool,
    /// Sign the images that have `secure_boot`, with the key in $KBUILD_SECURE_BOOT_KEY_FILE
    #[arg(long, conflicts_with = "prune")]
    sign: bool,
    /// Upload each image to the platforms that lack it, and record its IDs
    #[arg(long)]
    publish: bool,
    /// Note the ID of an image that you uploaded yourself, as in hetzner=12345
    #[arg(long, value_name = "TARGET=ID")]
    record: Vec<String>,
    /// Delete the published images that no pool, machine or rollback uses
    #[arg(long, conflicts_with_all = ["names", "ids_only", "format", "publish", "record"])]
    prune: bool,
    #[command(flatten)]
    pruning: prune::Args,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    if args.prune {
        return prune::run(context, &project, &args.pruning);
    }
    let (cluster, graph) = (&project.cluster, context.graph()?);
    let names = select(cluster, &args.names)?;
    let by_hand = record::parse(cluster, &names, &args.record)?;
    let record = Record::read(&project.dir)?;
    if args.publish {
        sites::check_reach(context, &project, "--publish")?;
    }
    let signing = Signing::new(context, &project, &graph);
    if args.sign {
        signing.require(&names)?;
    }
    if args.check {
        check::run(context, &project, &graph, &names)?;
    }
    if args.ids_only && !args.publish && !args.sign && by_hand.is_empty() {
        let images = known::find(context, &project, &graph, &record, &names)?;
        return report::print(context, cluster, &record, &images);
    }

    let want = if args.ids_only { Want::Id } else { Want::File };
    let build = |want| match args.sign {
        true => signing.build(&names, want),
        false => build(context, &project, &graph, &names, want),
    };
    let images = match args.format {
        None | Some(Format::Raw) => build(want)?,
        Some(format) => export::all(&graph, cluster, format, build)?,
    };
    record::add_by_hand(&project, &images, &by_hand)?;
    let publisher = Publisher {
        context,
        project: &project,
        graph: &graph,
        signing: &signing,
    };
    let mut failures = Vec::new();
    for image in images.iter().filter(|_| args.publish) {
        failures.extend(publisher.publish(image).unwrap_or_else(|error| vec![error]));
    }
    let images = Vec::from_iter(images.iter().map(Known::from));
    let printed = report::print(context, cluster, &Record::read(&project.dir)?, &images);
    end_with(failures).and(printed)
}

/// Tells of each failure.
fn end_with(failures: Vec<anyhow::Error>) -> Result<()> {
    (failures.iter()).for_each(|error| output::error(&format!("{error:#}")));
    if !failures.is_empty() {
        bail!(Exit::Failed);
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
