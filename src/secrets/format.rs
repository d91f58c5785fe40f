//! The two kinds of file in the folder, as TOML.
//!
//! Unknown keys are refused, since rewriting a file would drop them. A new key needs a new format.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Name, Version};
use crate::document;

pub(super) const FORMAT: u32 = 1;
pub(super) const RESTORE: &str = "restore it from version control or a backup";

/// `index.toml`. It does not list hosts' secrets, so branches that add hosts merge cleanly.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Index {
    pub format: u32,
    pub cluster: String,
    pub recipients: BTreeSet<String>,
    /// Secrets that cannot be made again, so that their loss is noticed.
    pub irreplaceable: BTreeSet<Name>,
}

/// One secret. All its generations are trusted, and the current one is in use.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub(super) format: u32,
    /// The fingerprint of the recipients that this file is sealed to.
    pub(super) sealed_to: String,
    pub(super) current: Version,
    pub(super) generations: Vec<Generation>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Generation {
    pub version: Version,
    /// The certificate or public key that goes with the value, as PEM.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub public: String,
    pub(super) sealed: String,
}

impl Entry {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let entry: Self = parse(text)?;
        let current = entry.generations.iter();
        ensure!(
            current.filter(|one| one.version == entry.current).count() == 1,
            "`current` must name exactly one generation; {RESTORE}"
        );
        Ok(entry)
    }

    pub fn current(&self) -> &Generation {
        self.generations
            .iter()
            .find(|generation| generation.version == self.current)
            .expect("checked on parsing")
    }

    /// Oldest first.
    pub fn versions(&self) -> impl Iterator<Item = &Version> {
        self.generations.iter().map(|one| &one.version)
    }

    /// Every generation's public half, the current one first.
    pub fn bundle(&self) -> String {
        let others = self.generations.iter();
        std::iter::once(self.current())
            .chain(others.filter(|generation| generation.version != self.current))
            .map(|generation| generation.public.as_str())
            .collect()
    }
}

pub(super) fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }

    if let Some(excess) = document::toml_excess(text) {
        return Err(anyhow!("{}; {RESTORE}", excess.cause));
    }
    if let Some(line) = document::conflict(text) {
        return Err(anyhow!(
            "line {line} starts a merge conflict; resolve it (of a secret, keep one side's whole file)"
        ));
    }
    let Header { format } = parse_toml(text)?;
    ensure!(
        format == FORMAT,
        "it has format {format}, and this kbuild knows only {FORMAT}; upgrade kbuild"
    );
    parse_toml(text)
}

fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let start = error.span().map_or(0, |span| span.start);
        let breaks = text.bytes().take(start).filter(|&byte| byte == b'\n');
        let (line, cause) = (breaks.count() + 1, error.message());
        anyhow!("line {line} is damaged ({cause}); {RESTORE}")
    })
}

pub(super) fn render(file: &impl Serialize) -> Result<String> {
    toml::to_string_pretty(file).context("cannot write TOML")
}
