//! Most cases are one edit to `demo.toml`.

mod accepted;
mod additions;
mod layers;
mod machines;
mod platforms;
mod providers;
mod pulling;
mod recipes;
mod refused;

use std::path::Path;
use std::sync::Arc;

use super::{Checked, Diagnostic, parse};
use crate::cluster::{Cluster, Config, Entry, Invalid};

const DEMO: &str = include_str!("demo.toml");

/// Every file but `missing` is there, and holds its own name.
fn check(spec: impl AsRef<[u8]>) -> Checked<Cluster> {
    let files = |path: &Path| match path.to_str().unwrap() {
        "missing" => Err(Invalid::new("no such file", "make it")),
        name if name.starts_with("recipes/") => Err(Invalid::new("no such file", "make it")),
        name => Ok(Arc::from(name.as_bytes())),
    };
    parse("kbuild.toml", spec.as_ref(), &files)
}

#[track_caller]
fn valid(spec: &str) -> Cluster {
    let Checked { value, diagnostics } = check(spec);
    assert!(diagnostics.is_empty(), "{spec}\n{diagnostics:#?}");
    value.unwrap()
}

#[track_caller]
fn only_error(spec: impl AsRef<[u8]>) -> Diagnostic {
    let Checked {
        value,
        mut diagnostics,
    } = check(spec);
    assert!(
        value.is_none() && diagnostics.len() == 1,
        "{diagnostics:#?}"
    );
    diagnostics.remove(0)
}

#[track_caller]
fn edited(old: &str, new: &str) -> String {
    assert!(DEMO.contains(old), "no {old:?}");
    DEMO.replacen(old, new, 1)
}

/// With more lines in the workers' pool.
fn with(lines: &str) -> String {
    format!("{DEMO}{lines}\n")
}

fn bytes(entry: &Entry) -> &[u8] {
    &entry.content.body().unwrap().bytes
}

fn text<'a>(config: &'a Config, path: &str) -> &'a str {
    str::from_utf8(bytes(&config.files[path])).unwrap()
}

fn ssh_key(kind: &str, fields: &[&[u8]]) -> String {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let mut blob = Vec::new();
    for field in [kind.as_bytes()].iter().chain(fields) {
        blob.extend((field.len() as u32).to_be_bytes());
        blob.extend(*field);
    }
    format!("{kind} {}", BASE64_STANDARD.encode(blob))
}
