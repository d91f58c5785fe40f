//! Unified diffs of text, and of the files and manifest of config tarballs.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use kbuild_agent::config::{Config, Kind};
use serde_json::Value;
use similar::TextDiff;

use super::{Change, FileChange, differing};
use crate::cluster::holds_private_key;

const MAX_SHOWN_BYTES: usize = 4 << 20;
/// Past this, a diff is still right, but no longer the shortest.
const PATIENCE: Duration = Duration::from_secs(1);

pub fn of_configs(old: &Config, new: &Config) -> Result<Vec<FileChange>> {
    Ok(of_files(&documents(old)?, &documents(new)?))
}

pub fn of_files(
    old: &BTreeMap<String, Vec<u8>>,
    new: &BTreeMap<String, Vec<u8>>,
) -> Vec<FileChange> {
    let changes = differing(old, new).map(|(path, old, new)| {
        change(
            path,
            [old, new].map(|side| side.map(|bytes| (path, &bytes[..]))),
        )
    });
    changes.collect()
}

/// Each side is a heading and its bytes, or `None` for no file.
pub fn change(path: &str, [old, new]: [Option<(&str, &[u8])>; 2]) -> FileChange {
    let [from, to] = [old, new].map(|side| {
        let (heading, bytes) = side.unwrap_or(("/dev/null", b""));
        let text = str::from_utf8(bytes).ok()?;
        let is_unfit =
            text.len() > MAX_SHOWN_BYTES || text.contains('\0') || holds_private_key(text);
        (!is_unfit).then_some((heading, text))
    });
    let diff = from.zip(to).map(|(from, to)| unified(from, to));
    FileChange {
        path: path.to_owned(),
        change: Change::of(old, new),
        details: Vec::from_iter(old.and(new).map(|_| "content".to_owned())),
        diff: diff.filter(|diff| !diff.is_empty()),
    }
}

/// Each side is a heading and its text.
pub fn unified((a, from): (&str, &str), (b, to): (&str, &str)) -> String {
    let diff = TextDiff::configure().timeout(PATIENCE).diff_lines(from, to);
    diff.unified_diff().header(a, b).to_string()
}

/// Each file with its secrets' names in their places, and the manifest.
fn documents(config: &Config) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut documents = BTreeMap::from([("manifest".to_owned(), manifest(config)?.into_bytes())]);
    for (path, entry) in &config.layer().entries {
        if let Kind::File {
            content, secrets, ..
        } = &entry.kind
        {
            let (mut bytes, mut start) = (Vec::new(), 0);
            for splice in secrets {
                let end = usize::try_from(splice.at)?;
                bytes.extend(content.get(start..end).unwrap_or_default());
                bytes.extend(format!("<secret {}>", splice.secret).bytes());
                start = end;
            }
            bytes.extend(content.get(start..).unwrap_or_default());
            documents.insert(path.to_string(), bytes);
        }
    }
    Ok(documents)
}

/// One line for each entry, unit, user and check, less what the files' own diffs show.
fn manifest(config: &Config) -> Result<String> {
    let mut archive = tar::Archive::new(config.tarball());
    let first = archive.entries()?.next().context("it has no manifest")??;
    let sections: BTreeMap<String, Value> = serde_json::from_reader(first)?;
    let mut text = String::new();
    for (section, items) in sections {
        let Value::Object(items) = items else {
            continue;
        };
        for (name, mut item) in items {
            if let Value::Object(fields) = &mut item {
                fields.retain(|key, _| !["digest", "size", "secrets"].contains(&key.as_str()));
            }
            writeln!(text, "{section} {name} {item}")?;
        }
    }
    Ok(text)
}
