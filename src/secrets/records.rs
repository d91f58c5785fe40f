//! What kbuild notes about the secrets. Each note is the public half of a secret with no value, so it
//! travels with the folder, and a kbuild that does not know it leaves it alone.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::format::RESTORE;
use super::{Entry, Name, NewSecret, Secret, Secrets, Version};

/// A kbuild that knows only 1 would take the newer keys for Secrets off the API servers.
const VERSION: u32 = 2;

#[derive(Serialize, Deserialize)]
struct Record<T> {
    version: u32,
    content: T,
}

impl NewSecret {
    pub fn record(name: Name, content: &impl Serialize) -> Result<Self> {
        let version = VERSION;
        Ok(Self {
            name,
            public: serde_json::to_string_pretty(&Record { version, content })? + "\n",
            value: Secret::new(""),
        })
    }
}

fn exposed_name() -> Name {
    Name::of_parts(&["record", "exposed"])
}

impl Secrets {
    /// The default, if there is none of that name.
    pub fn record<T: DeserializeOwned + Default>(&self, name: &Name) -> Result<T> {
        let Some(entry) = self.get(name) else {
            return Ok(T::default());
        };
        let path = self.path(name);
        let damaged = || format!("{} is damaged; {RESTORE}", path.display());
        let Record { version, content } =
            serde_json::from_str(&entry.current().public).with_context(damaged)?;
        ensure!(
            (1..=VERSION).contains(&version),
            "{} has a record of version {version}, and this kbuild knows only up to {VERSION}; upgrade kbuild",
            path.display()
        );
        serde_json::from_value(content).with_context(damaged)
    }

    /// Those with a generation that somebody who is no longer a recipient could open.
    pub fn exposed(&self) -> Result<BTreeSet<&Name>> {
        let versions: BTreeSet<Version> = self.record(&exposed_name())?;
        let is_exposed = |entry: &Entry| entry.versions().any(|it| versions.contains(it));
        let entries = self.entries.iter();
        Ok(BTreeSet::from_iter(entries.filter_map(|(name, entry)| {
            is_exposed(entry).then_some(name)
        })))
    }

    /// Whether anybody was ever removed.
    pub(super) fn has_exposed(&self) -> bool {
        self.get(&exposed_name()).is_some()
    }

    /// The record of what is exposed, with `more`, unless that is nothing new.
    pub(super) fn exposing<'a>(
        &self,
        more: impl Iterator<Item = (&'a Name, &'a Entry)>,
    ) -> Result<Option<NewSecret>> {
        let mut versions: BTreeSet<Version> = self.record(&exposed_name())?;
        let known = versions.len();
        let more = more.filter(|(name, _)| !name.as_str().starts_with("record/"));
        versions.extend(more.flat_map(|(_, entry)| entry.versions().cloned()));
        let record = (versions.len() > known).then(|| NewSecret::record(exposed_name(), &versions));
        record.transpose()
    }
}
