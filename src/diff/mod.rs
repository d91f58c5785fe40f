//! What differs between two artifacts. Pure.

pub mod images;
mod texts;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Result, bail};
use kbuild_agent::config::Config;
use kbuild_images::listing::Listing;
use serde::Serialize;

pub use texts::unified;

pub enum Content {
    Image(Listing),
    Config(Config),
    /// Each member's bytes.
    Puppet(BTreeMap<String, Vec<u8>>),
    Text(String),
}

#[derive(Debug, Default, Serialize)]
pub struct Difference {
    pub settings: Vec<Transition>,
    pub packages: Vec<Transition>,
    pub files: Vec<FileChange>,
}

#[derive(Debug, Serialize)]
pub struct Transition {
    pub name: String,
    pub from: Option<String>,
    pub to: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct FileChange {
    pub path: String,
    pub change: Change,
    /// Such as `content` or `mode 0644 → 0600`.
    pub details: Vec<String>,
    /// Unified. Absent in images, and for bytes that cannot be shown.
    pub diff: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Change {
    Added,
    Removed,
    Changed,
}

/// The two artifacts are not of one kind.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unlike(String);

impl Content {
    /// `None` if the bytes are neither a config tarball nor text.
    pub fn recognise(bytes: Vec<u8>) -> Result<Option<Self>> {
        if bytes.starts_with(b"manifest.json\0") {
            return Ok(Some(Self::Config(Config::parse(bytes)?)));
        }
        let text = String::from_utf8(bytes).ok();
        Ok(text.filter(|text| !text.contains('\0')).map(Self::Text))
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Image(_) => "image",
            Self::Config(_) => "config",
            Self::Puppet(_) => "puppet",
            Self::Text(_) => "text",
        }
    }
}

/// Each side comes with what to call it.
pub fn between((a, old): (&str, &Content), (b, new): (&str, &Content)) -> Result<Difference> {
    let files = match (old, new) {
        (Content::Image(old), Content::Image(new)) => return Ok(images::between(old, new)),
        (Content::Config(old), Content::Config(new)) => texts::of_configs(old, new)?,
        (Content::Puppet(old), Content::Puppet(new)) => texts::of_files(old, new),
        (Content::Text(old), Content::Text(new)) => {
            let change =
                || texts::change(b, [Some((a, old.as_bytes())), Some((b, new.as_bytes()))]);
            Vec::from_iter((old != new).then(change))
        }
        _ => bail!(Unlike(format!(
            "{a} ({}) and {b} ({}) are not of one kind; name two images, two configs or two texts",
            old.kind(),
            new.kind()
        ))),
    };
    Ok(Difference {
        files,
        ..Difference::default()
    })
}

impl Change {
    fn of<T>(old: Option<T>, new: Option<T>) -> Self {
        match (old, new) {
            (None, _) => Self::Added,
            (_, None) => Self::Removed,
            _ => Self::Changed,
        }
    }

    fn sign(self) -> char {
        match self {
            Self::Added => '+',
            Self::Removed => '-',
            Self::Changed => '~',
        }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (what, transitions) in [("", &self.settings), ("package ", &self.packages)] {
            for Transition { name, from, to } in transitions {
                let sign = Change::of(from.as_ref(), to.as_ref()).sign();
                let values = Vec::from_iter(from.iter().chain(to).map(String::as_str));
                writeln!(f, "{sign} {what}{name} {}", values.join(" → "))?;
            }
        }
        for file in &self.files {
            let (sign, path) = (file.change.sign(), &file.path);
            match &file.diff {
                Some(diff) => f.write_str(diff)?,
                None if file.details.is_empty() => writeln!(f, "{sign} {path}")?,
                None => writeln!(f, "{sign} {path}: {}", file.details.join(", "))?,
            }
        }
        Ok(())
    }
}

/// The keys whose values differ, with the value on each side.
fn differing<'a, V: PartialEq>(
    old: &'a BTreeMap<String, V>,
    new: &'a BTreeMap<String, V>,
) -> impl Iterator<Item = (&'a str, Option<&'a V>, Option<&'a V>)> {
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let sides = keys
        .into_iter()
        .map(|key| (key.as_str(), old.get(key), new.get(key)));
    sides.filter(|(_, old, new)| old != new)
}
