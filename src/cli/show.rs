//! `kbuild show`

use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::Result;
use time::OffsetDateTime;

use super::build::{describe, render, wrong_call};
use super::project::Project;
use super::{Context, Exit, images, output};
use crate::artifact::{Catalogue, Source};
use crate::cache::Want;
use crate::node::{self, Claim, Explained};

/// Print one artifact, building it if need be
#[derive(clap::Args)]
pub struct Args {
    /// The artifact, such as cert/ca, sbom/node or cloud-init/workers; `kbuild build` lists them
    name: String,
    /// For config/POOL or config/POOL/HOST, say which layer set each value, and what it overrode
    #[arg(long)]
    explain: bool,
    /// Print user data that holds a pool's key
    #[arg(long, conflicts_with = "explain")]
    reveal: bool,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let mut project = Project::load(context)?;
    let needs_pins = |all: &Catalogue| all.find(&args.name).is_ok_and(|one| one.needs_pins());
    if args.name.starts_with("config") {
        super::lock::pin_pools(context, &mut project, needs_pins)?;
    } else if needs_pins(&Catalogue::of(&project.cluster)?) {
        super::lock::pin_agents(context, &mut project)?;
    }
    let catalogue = Catalogue::of(&project.cluster)?;
    let artifact = catalogue.find(&args.name).map_err(wrong_call)?;
    if args.explain {
        let Source::Config(pool, host) = artifact.source else {
            let message = "--explain is for config/POOL and config/POOL/HOST";
            return Err(Exit::WrongCall(message.to_owned()).into());
        };
        return explain(context, &node::explain(&project.cluster, pool, host)?);
    }
    if catalogue.holds_secret(artifact) {
        if !args.reveal {
            let name = &artifact.name;
            let message = format!("{name} holds its pool's key; to print it, add --reveal");
            return Err(Exit::WrongCall(message).into());
        }
        let (access, now) = (project.access(), OffsetDateTime::now_utc());
        return output::bytes(&catalogue.reveal(artifact, access, now, context.progress())?);
    }
    if artifact.is_binary() && output::is_terminal() {
        let name = &artifact.name;
        let message = format!("{name} is not text; send it to a file: kbuild show {name} > FILE");
        return Err(Exit::WrongCall(message).into());
    }
    if let Source::Image(name) = artifact.source {
        let built = images::build(context, &project, &context.graph()?, &[name], Want::File)?;
        let mut paths = built.iter().filter_map(|image| image.path.as_deref());
        return paths.try_for_each(stream);
    }
    if let Source::Document(image, document) = artifact.source {
        let graph = context.graph()?;
        return output::bytes(&describe(context, &project, &graph, image, document)?);
    }
    let rendered = render(context, &project, &catalogue, &[artifact])?;
    rendered
        .iter()
        .try_for_each(|one| output::bytes(&one.bytes))
}

fn explain(context: &Context, settings: &[Explained]) -> Result<()> {
    if context.globals.json {
        return output::json(&serde_json::json!({ "settings": settings }));
    }
    let row = |setting: &str, claim: &Claim| {
        let place = match (&claim.key, &claim.file, claim.line) {
            (Some(key), Some(file), Some(line)) => format!("{key} ({file}:{line})"),
            _ => String::new(),
        };
        let value = claim.value.as_deref().unwrap_or("(removed)");
        [setting, value, &claim.layer, &place].map(String::from)
    };
    let mut rows = vec![["SETTING", "VALUE", "LAYER", "KEY"].map(String::from)];
    for one in settings {
        rows.push(row(&one.setting, &one.last));
        rows.extend(one.overrides.iter().map(|claim| row("  overrides", claim)));
    }
    output::table(&rows)
}

fn stream(path: &Path) -> Result<()> {
    let mut reader = BufReader::with_capacity(1 << 20, fs_err::File::open(path)?);
    loop {
        let chunk = reader.fill_buf()?;
        let length = chunk.len();
        if length == 0 || output::is_closed() {
            return Ok(());
        }
        output::bytes(chunk)?;
        reader.consume(length);
    }
}
