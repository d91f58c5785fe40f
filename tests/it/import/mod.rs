//! `kbuild import`.

mod command;
mod eksa;
mod files;
mod full;
mod golden;
mod tarmak;

use kbuild::import::{self, Note, Outcome, Severity, Source};
use kbuild::render::objects::Inputs;
use serde_json::Value;

use crate::support::edited;

/// An EKS Anywhere config of which everything can be carried over.
const VSPHERE: &str = include_str!("vsphere.yaml");

pub fn imported(bytes: impl Into<Vec<u8>>) -> Outcome {
    import::run(&[Source::new("in.yaml", bytes)], None)
}

#[track_caller]
fn spec_of(bytes: impl Into<Vec<u8>>) -> String {
    let outcome = imported(bytes);
    (outcome.spec.clone()).unwrap_or_else(|| panic!("{}", notes(&outcome, Severity::Error)))
}

pub fn notes(outcome: &Outcome, severity: Severity) -> String {
    let chosen = outcome
        .notes
        .iter()
        .filter(|note| note.severity == severity);
    chosen.map(Note::to_string).collect::<Vec<_>>().join("\n")
}

/// [`VSPHERE`], with more lines in the Cluster's spec.
fn with_spec(lines: &str) -> String {
    let lines: String = lines.lines().map(|line| format!("  {line}\n")).collect();
    edited(
        VSPHERE,
        "  datacenterRef:",
        &format!("{lines}  datacenterRef:"),
    )
}

#[track_caller]
fn objects(outcome: &Outcome) -> Vec<Value> {
    let cluster = outcome.cluster.as_ref();
    let cluster = cluster.unwrap_or_else(|| panic!("{}", notes(outcome, Severity::Error)));
    let objects = Inputs::of_spec(cluster).unwrap().objects().unwrap();
    objects.into_iter().map(|object| object.body).collect()
}

fn documents(text: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(text).unwrap()
}
