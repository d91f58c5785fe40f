//! `kbuild build`

use std::collections::BTreeSet;

use anyhow::{Context as _, Result};
use indicatif::HumanBytes;
use kbuild_store::{Digest, Graph};
use serde::Serialize;
use time::OffsetDateTime;

use super::project::Project;
use super::{Context, Exit, images, output};
use crate::artifact::{self, Artifact, Catalogue, Document, Rendered, Source};
use crate::cache::Want;

/// Build the artifacts, and list their names and hashes
///
/// Artifacts are all that is made from the spec: images, configs, user data, certificates and SBOMs.
/// `kbuild show` prints one.
#[derive(clap::Args)]
pub struct Args {
    /// Only those whose names start so, such as config/, cert/etcd or cloud-init/workers [default: all]
    #[arg(value_name = "PREFIX")]
    prefixes: Vec<String>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    id: Digest,
    size: u64,
    cached: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unset_secrets: Vec<String>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let mut project = Project::load(context)?;
    super::lock::pin_pools(context, &mut project, |all| {
        (all.select(&args.prefixes)).is_ok_and(|some| some.iter().any(|one| one.needs_pins()))
    })?;
    let catalogue = Catalogue::of(&project.cluster)?;
    let selected = catalogue.select(&args.prefixes).map_err(wrong_call)?;
    let graph = context.graph()?;

    // These come first: they take no time, and a missing key should not wait for an image.
    let rendered = render(context, &project, &catalogue, &selected)?;
    let kept = artifact::keep(&graph, &rendered)?.into_iter();
    let mut rows = Vec::from_iter(kept.zip(&rendered).map(|(kept, one)| Row {
        name: kept.name.to_owned(),
        id: kept.blob.digest,
        size: kept.blob.size,
        cached: kept.cached,
        unset_secrets: unset_secrets(one).map(String::from).collect(),
    }));

    let names = Vec::from_iter(selected.iter().filter_map(|one| one.image()));
    for image in images::build(context, &project, &graph, &names, Want::Id)? {
        for one in selected
            .iter()
            .filter(|one| one.image() == Some(&*image.name))
        {
            let (id, size, cached) = match one.source {
                Source::Document(_, document) => {
                    let built = document.build(&graph, &image.subject(&project.cluster))?;
                    (built.value.digest, built.value.size, built.cached)
                }
                _ => (image.id, image.size, image.cached),
            };
            rows.push(Row {
                name: one.name.clone(),
                id,
                size,
                cached,
                unset_secrets: Vec::new(),
            });
        }
    }
    rows.sort_by(|a, b| a.name.cmp(&b.name));

    if context.globals.json {
        return output::json(&serde_json::json!({ "artifacts": rows }));
    }
    let header = ["ARTIFACT", "ID", "SIZE", "STATE"].map(String::from);
    let lines = rows.into_iter().map(|row| {
        let state = if row.cached { "cached" } else { "built" };
        let state = match &row.unset_secrets[..] {
            [] => state.to_owned(),
            names => format!("{state}; secret not set: {}", names.join(", ")),
        };
        let size = HumanBytes(row.size).to_string();
        [row.name, row.id.short(), size, state]
    });
    output::table(&Vec::from_iter(std::iter::once(header).chain(lines)))
}

pub(super) fn wrong_call(error: artifact::NoMatch) -> Exit {
    Exit::WrongCall(error.to_string())
}

/// [`Catalogue::render`], with the secrets beside the spec and this user's key.
pub(super) fn render<'a>(
    context: &Context,
    project: &Project,
    catalogue: &Catalogue,
    selected: &[&'a Artifact],
) -> Result<Vec<Rendered<'a>>> {
    let now = OffsetDateTime::now_utc();
    let rendered = catalogue.render(selected, project.access(), now, context.progress())?;
    for name in BTreeSet::from_iter(rendered.iter().flat_map(unset_secrets)) {
        output::warning(&format!(
            "the secret {name} is not set, so config that refers to it cannot be applied; \
             run `kbuild secret set {name}`"
        ));
    }
    Ok(rendered)
}

/// An SBOM or the provenance of `image`, which is built if need be.
pub(super) fn describe(
    context: &Context,
    project: &Project,
    graph: &Graph,
    image: &str,
    document: Document,
) -> Result<Vec<u8>> {
    let built = images::build(context, project, graph, &[image], Want::Id)?.pop();
    let built = built.context("no image was built")?;
    document.bytes(graph, &built.subject(&project.cluster))
}

fn unset_secrets<'a>(rendered: &'a Rendered) -> impl Iterator<Item = &'a str> {
    rendered.unset.iter().filter_map(|name| name.for_user())
}
