//! A suite's `InRelease` file: its name, its dates, and the checksum of each index.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use kbuild_store::download::Checksum;

use super::keyring::signed_text;
use super::{Keyring, Timestamp, stanzas};
use crate::Arch;

#[derive(Debug)]
pub struct Release {
    pub date: Option<Timestamp>,
    /// Its packages are taken only when nothing else will do.
    pub not_automatic: bool,
    pub by_hash: bool,
    /// Its `Suite` and `Codename`.
    names: Vec<String>,
    valid_until: Option<Timestamp>,
    /// Packages for every architecture are in an index of their own, and only there.
    lists_all_apart: bool,
    files: BTreeMap<String, Checksum>,
}

impl Release {
    /// Reads a file that `keyring` signed and that is still valid. If `suite` is given, the file
    /// must be that suite's: one key signs many, and a mirror could swap them.
    pub fn verify(
        in_release: &[u8],
        keyring: &Keyring,
        suite: Option<&str>,
        now: Timestamp,
    ) -> Result<Self> {
        let release = Self::parse(&keyring.verify(in_release, now)?)?;
        if let Some(suite) = suite {
            // A suite such as `stable/updates` goes by either part.
            let is_it = |name: &String| name == suite || suite.split('/').any(|part| part == name);
            ensure!(
                release.names.is_empty() || release.names.iter().any(is_it),
                "it describes {:?}, not {suite:?}; check the address and the suite",
                release.names.join(", ")
            );
        }
        if let Some(until) = release.valid_until {
            ensure!(
                now <= until,
                "it expired at {until}, so it may hide newer fixes; \
                 use an up-to-date mirror, or check this machine's clock"
            );
        }
        Ok(release)
    }

    /// Reads a file without checking it, to find the keys that will.
    pub fn untrusted(in_release: &[u8]) -> Result<Self> {
        Self::parse(&signed_text(in_release)?)
    }

    fn parse(text: &str) -> Result<Self> {
        let stanza = stanzas(text).next().context("it is empty")?;
        let mut files = BTreeMap::new();
        for line in stanza.get("SHA256").lines() {
            let entry = || {
                let mut words = line.split_whitespace();
                let (sha256, size) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
                let path = words.next()?.trim_start_matches("./");
                Some((path.to_owned(), Checksum { sha256, size }))
            };
            files.extend([entry().with_context(|| format!("its line {line:?} is malformed"))?]);
        }
        ensure!(!files.is_empty(), "it lists no SHA256 checksums");
        let valid_until = Some(stanza.get("Valid-Until")).filter(|text| !text.is_empty());
        let valid_until = valid_until.map(|text| {
            Timestamp::parse(text).with_context(|| format!("its Valid-Until {text:?} is no date"))
        });
        let mut architectures = stanza.get("Architectures").split_whitespace();
        let names = ["Suite", "Codename"].map(|field| stanza.get(field).to_owned());
        Ok(Self {
            date: Timestamp::parse(stanza.get("Date")),
            not_automatic: stanza.is_yes("NotAutomatic"),
            by_hash: stanza.is_yes("Acquire-By-Hash"),
            names: names.into_iter().filter(|name| !name.is_empty()).collect(),
            valid_until: valid_until.transpose()?,
            lists_all_apart: architectures.any(|name| name == "all")
                && stanza.get("No-Support-for-Architecture-all") != "Packages",
            files,
        })
    }

    /// The folders that hold a component's indexes for `arch`, each with its final slash.
    pub fn folders(&self, component: &str, arch: Arch) -> Vec<String> {
        let all = Some("all").filter(|_| self.lists_all_apart);
        let names = [arch.name()].into_iter().chain(all);
        let folders = names.map(|name| format!("{component}/binary-{name}/"));
        folders.filter(|f| !self.indexes(f).is_empty()).collect()
    }

    /// The forms of the index in `folder` by file name, best first.
    pub fn indexes(&self, folder: &str) -> Vec<(&'static str, Checksum)> {
        let names = ["Packages.xz", "Packages.zst", "Packages.gz", "Packages"];
        let listed = |name| Some((name, *self.files.get(&format!("{folder}{name}"))?));
        names.into_iter().filter_map(listed).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_for_all_architectures_is_read_only_where_it_adds_something() {
        let entry = |arch| format!(" {} 1 main/binary-{arch}/Packages.gz\n", "00".repeat(32));
        let text = format!(
            "Architectures: all amd64\nSHA256:\n{}{}",
            entry("all"),
            entry("amd64")
        );
        let folders = |text: &str| Release::parse(text).unwrap().folders("main", Arch::Amd64);
        assert_eq!(folders(&text), ["main/binary-amd64/", "main/binary-all/"]);
        assert_eq!(folders(&text.replace(": all", ":")), ["main/binary-amd64/"]);
        let merged = format!("No-Support-for-Architecture-all: Packages\n{text}");
        assert_eq!(folders(&merged), ["main/binary-amd64/"]);
        assert!(Release::parse(&text.replace("SHA256", "MD5Sum")).is_err());
    }
}
