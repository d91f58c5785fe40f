//! The TOML files that kbuild writes beside the spec and people commit, read as version control and
//! editors leave them.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::document;

const MAX_BYTES: u64 = 64 << 20;

pub struct Committed {
    pub name: &'static str,
    /// Those that this kbuild reads.
    pub versions: RangeInclusive<u32>,
    /// A comment line.
    pub header: &'static str,
    /// The remedy for a file that cannot be read.
    pub restore: &'static str,
    /// What to run once a merge conflict is resolved.
    pub refresh: &'static str,
}

pub trait Versioned: Serialize + DeserializeOwned {
    fn version(&self) -> u32;
}

/// What every version of every format has.
#[derive(Deserialize)]
struct Head {
    version: u32,
}

/// Waits until no other run is changing `dir`, and keeps them waiting while the result lives. A file
/// that gets replaced cannot carry a lock, so its folder does.
pub fn take_turn(dir: &Path) -> Result<File> {
    let turn = File::open(dir).and_then(|folder| folder.lock().map(|()| folder));
    turn.with_context(|| format!("cannot lock {}", dir.display()))
}

impl Committed {
    /// The file's bytes, if it is there.
    pub fn bytes(&self, dir: &Path) -> Result<Option<Vec<u8>>> {
        match document::read_regular(&dir.join(self.name), MAX_BYTES) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => bail!("cannot read {}: {error}; {}", self.name, self.restore),
        }
    }

    /// An empty record, if the file is not there.
    pub fn read<T: Versioned + Default>(&self, dir: &Path) -> Result<T> {
        (self.bytes(dir)?).map_or_else(|| Ok(T::default()), |bytes| self.parse(&bytes))
    }

    /// Changes the file as it is now, one run at a time. Writes only if `change` succeeds in one.
    pub fn update<T: Versioned + Default + Clone + PartialEq, R>(
        &self,
        dir: &Path,
        change: impl FnOnce(&mut T) -> Result<R>,
    ) -> Result<R> {
        let _turn = take_turn(dir)?;
        let old: T = self.read(dir)?;
        let mut new = old.clone();
        let outcome = change(&mut new)?;
        if new != old {
            self.write(dir, &self.render(&new)?)?;
        }
        Ok(outcome)
    }

    pub fn write(&self, dir: &Path, text: &str) -> Result<()> {
        let path = dir.join(self.name);
        Ok(kbuild_store::atomic::write(&path, text.as_bytes(), 0o644)?)
    }

    pub fn render(&self, stored: &impl Versioned) -> Result<String> {
        let body = toml::to_string_pretty(stored)?;
        Ok(format!("{}\n{body}", self.header))
    }

    pub fn parse<T: Versioned>(&self, bytes: &[u8]) -> Result<T> {
        let Self { name, restore, .. } = self;
        let Ok(text) = str::from_utf8(bytes) else {
            bail!("{name} is not UTF-8 text; {restore}");
        };
        let text = text.trim_start_matches('\u{feff}');
        if text.trim().is_empty() {
            bail!("{name} is empty; {restore}");
        }
        let markers = ["<<<<<<<", "=======", ">>>>>>>"];
        let is_marker = |line: &str| markers.iter().any(|marker| line.starts_with(marker));
        if let Some(index) = text.lines().position(is_marker) {
            bail!(
                "{name}:{}: a merge conflict is unresolved; take the side that is deployed \
                 (`git checkout --ours {name}`, or --theirs), then run `{}`",
                index + 1,
                self.refresh
            );
        }
        if let Some(excess) = document::toml_excess(text) {
            bail!("{name}: {}; {restore}", excess.cause);
        }
        match self.decode::<T>(text) {
            Ok(stored) if self.versions.contains(&stored.version()) => Ok(stored),
            other => match self.decode::<Head>(text)?.version {
                version if self.versions.contains(&version) => other,
                version => bail!(
                    "{name} has version {version}, and this kbuild reads up to version {}; upgrade kbuild",
                    self.versions.end()
                ),
            },
        }
    }

    fn decode<T: DeserializeOwned>(&self, text: &str) -> Result<T> {
        toml::from_str(text).map_err(|error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            let line = before.filter(|&byte| byte == b'\n').count() + 1;
            let cause = error.message().trim_end();
            anyhow!("{}:{line}: {cause}; {}", self.name, self.restore)
        })
    }
}
