//! From other tools' files to a spec, with a note on all that is left behind.
//!
//! `input` reads files into [`Node`]s, which remember being read. An [`Importer`] copies from them
//! into a [`Draft`]. `output` checks, tidies and writes that, and what nobody read is reported.

mod capi;
mod eksa;
mod input;
mod kops;
mod kubeone;
pub mod live;
mod note;
mod output;
mod tarmak;

use std::collections::{BTreeMap, BTreeSet};

pub use input::{Node, SIZE_LIMIT, Source, Stop};
pub use note::{Note, Severity};
pub use output::Draft;

use crate::cluster::{Cluster, Invalid, one_of};
use crate::spec::FILE_NAME;
use note::Notes;

pub struct Importer {
    /// The clusters that it finds, with "" for one that has no name. It marks nothing as read.
    pub clusters: fn(&[Node]) -> Vec<String>,
    pub import: fn(&[Node], &str, &Draft) -> Result<(), Stop>,
}

/// Of two that know a cluster, the first takes it: the other's objects are made from its own.
const IMPORTERS: &[Importer] = &[
    eksa::IMPORTER,
    capi::IMPORTER,
    kubeone::IMPORTER,
    kops::IMPORTER,
    tarmak::IMPORTER,
];

const WHAT_IS_READ: &str = "give an EKS Anywhere config, Cluster API objects with their Cluster, \
    a KubeOne manifest, MachineDeployments, tarmak.yaml, or kOps' Cluster with its InstanceGroups";

#[derive(Debug)]
pub struct Outcome {
    /// These two are there exactly when no note is an error.
    pub spec: Option<String>,
    pub cluster: Option<Cluster>,
    /// In the order of the input.
    pub notes: Vec<Note>,
}

/// `wanted` picks one of several clusters, or names one that has no name.
pub fn run(sources: &[Source], wanted: Option<&str>) -> Outcome {
    run_into(sources, wanted, None)
}

/// Like [`run`], and also gives the files to write, by path. For a hub or one of its clusters they are
/// the whole environment's, and the outcome's spec is the hub's.
pub fn files(sources: &[Source], wanted: Option<&str>) -> (Outcome, BTreeMap<String, String>) {
    let mut files = BTreeMap::new();
    let outcome = run_into(sources, wanted, Some(&mut files));
    match &outcome.spec {
        None => files.clear(),
        Some(spec) if files.is_empty() => _ = files.insert(FILE_NAME.to_owned(), spec.clone()),
        Some(_) => {}
    }
    (outcome, files)
}

fn run_into(
    sources: &[Source],
    wanted: Option<&str>,
    family: Option<&mut BTreeMap<String, String>>,
) -> Outcome {
    let notes = Notes::default();
    let documents = sources.iter().flat_map(|it| input::documents(it, &notes));
    let documents = input::without_repeats(documents.collect());
    let written = (!notes.has_error())
        .then(|| convert(sources, &documents, wanted, family, &notes))
        .flatten();
    let (spec, cluster) = written.filter(|_| !notes.has_error()).unzip();
    let files: Vec<_> = sources.iter().map(|source| &*source.name).collect();
    Outcome {
        spec,
        cluster,
        notes: notes.finish(&files),
    }
}

fn convert(
    sources: &[Source],
    documents: &[Node],
    wanted: Option<&str>,
    family: Option<&mut BTreeMap<String, String>>,
    notes: &Notes,
) -> Option<(String, Cluster)> {
    let current = wanted
        .is_none()
        .then(|| tarmak::current(documents))
        .flatten();
    let wanted = wanted.or(current.as_deref());
    let found: Vec<_> = (IMPORTERS.iter())
        .flat_map(|it| {
            (it.clusters)(documents)
                .into_iter()
                .map(move |name| (name, it))
        })
        .collect();
    let names: BTreeSet<_> = found.iter().map(|(name, _)| &**name).collect();
    let files: Vec<_> = sources.iter().map(|source| &*source.name).collect();
    let chosen = choose(&names, wanted, documents)
        .map_err(|invalid| notes.add(Note::new(Severity::Error, &files.join(", "), 0, invalid)))
        .ok()?;
    let (_, importer) = found.iter().find(|(name, _)| name == chosen)?;
    if let Some(files) = family
        && let Some(family) = tarmak::environment(documents, chosen).ok()?
    {
        for (_, draft) in &family.specs {
            add_public_keys(draft, documents);
        }
        let (texts, hub) = (!notes.has_error()).then(|| family.finish()).flatten()?;
        input::report_unread(documents, true);
        *files = texts;
        let path = format!("{}/{FILE_NAME}", family.specs[0].0);
        return Some((files.get(&path)?.clone(), hub));
    }
    let draft = Draft::new();
    (importer.import)(documents, wanted.unwrap_or(chosen), &draft).ok()?;
    add_public_keys(&draft, documents);
    if notes.has_error() {
        return None;
    }
    let context = sources.iter().find_map(|source| source.context.clone());
    if draft.has("machines") {
        draft
            .table("machines")
            .set("context", context, &documents[0]);
    }
    let written = output::finish(&draft, &documents[0])?;
    let named = names.iter().filter(|name| !name.is_empty());
    let has_others = named.count() > 1 || sources.iter().any(|source| source.is_live);
    input::report_unread(documents, has_others);
    Some(written)
}

fn add_public_keys(draft: &Draft, documents: &[Node]) {
    for file in documents
        .iter()
        .filter(|it| it.kind() == input::PUBLIC_KEYS)
    {
        draft.ssh_keys(&file.get("keys"));
    }
}

fn choose<'a>(
    names: &BTreeSet<&'a str>,
    wanted: Option<&str>,
    documents: &[Node],
) -> Result<&'a str, Invalid> {
    let named: Vec<_> = names.iter().copied().filter(|it| !it.is_empty()).collect();
    let remedy = || format!("give `--cluster` with {}", one_of(&named));
    match (wanted, names.first()) {
        (_, None) if documents.is_empty() => Err(Invalid::new("there is no object", WHAT_IS_READ)),
        (_, None) => {
            let kinds = documents.iter().map(Node::kind).filter(|it| !it.is_empty());
            let kinds = Vec::from_iter(kinds.collect::<BTreeSet<_>>());
            let cause = match kinds[..] {
                [] => "no object here has a `kind`".to_owned(),
                _ => format!("no cluster can be made from {}", one_of(&kinds)),
            };
            Err(Invalid::new(cause, WHAT_IS_READ))
        }
        (Some(wanted), _) => (names.get(wanted).or(names.get("")).copied())
            .ok_or_else(|| Invalid::new(format!("no cluster is named {wanted:?}"), remedy())),
        (None, _) if named.len() > 1 => Err(Invalid::new(
            format!("there are {} clusters", named.len()),
            remedy(),
        )),
        (None, Some(first)) => Ok(named.first().unwrap_or(first)),
    }
}

pub fn find(documents: &[Node], kind: &str, name: &str) -> Option<Node> {
    let is_it = |it: &&Node| it.kind() == kind && it.name() == name;
    documents.iter().find(is_it).cloned()
}
