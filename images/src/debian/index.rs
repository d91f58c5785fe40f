//! A `Packages` index. Debian's has 70,000 stanzas of which an image uses a few hundred, so fields
//! are borrowed as text and parsed only for the packages that come into question.

use anyhow::{Context, Result, ensure};
use kbuild_store::download::Checksum;

use super::relation::is_word;
use super::{Stanza, stanzas};
use crate::Arch;

/// A field that is absent is empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Package<'a> {
    pub name: &'a str,
    pub version: &'a str,
    pub arch: &'a str,
    pub essential: bool,
    pub priority: &'a str,
    pub multi_arch: &'a str,
    pub provides: &'a str,
    pub pre_depends: &'a str,
    pub depends: &'a str,
    pub conflicts: &'a str,
    pub breaks: &'a str,
    pub filename: &'a str,
    pub size: &'a str,
    pub sha256: &'a str,
}

impl<'a> Package<'a> {
    fn of(stanza: &Stanza<'a>) -> Self {
        let mut package = Self::default();
        let mut essential = "";
        for &(name, value) in &stanza.fields {
            let mut folded = [0; 12];
            let Some(folded) = folded.get_mut(..name.len()) else {
                continue;
            };
            folded.copy_from_slice(name.as_bytes());
            folded.make_ascii_lowercase();
            *match &*folded {
                b"package" => &mut package.name,
                b"version" => &mut package.version,
                b"architecture" => &mut package.arch,
                b"essential" => &mut essential,
                b"priority" => &mut package.priority,
                b"multi-arch" => &mut package.multi_arch,
                b"provides" => &mut package.provides,
                b"pre-depends" => &mut package.pre_depends,
                b"depends" => &mut package.depends,
                b"conflicts" => &mut package.conflicts,
                b"breaks" => &mut package.breaks,
                b"filename" => &mut package.filename,
                b"size" => &mut package.size,
                b"sha256" => &mut package.sha256,
                _ => continue,
            } = value;
        }
        package.essential = essential.eq_ignore_ascii_case("yes");
        package
    }

    /// What its file must be. Fails unless the stanza says where that is, inside the repository.
    pub fn checksum(&self) -> Result<Checksum> {
        let check = || {
            ensure!(
                is_word(self.name) && is_word(self.version),
                "its name or version has characters that Debian does not allow"
            );
            let path = self.filename;
            ensure!(
                !path.is_empty() && !path.split('/').any(|name| name == ".."),
                "its Filename {path:?} is not inside the repository"
            );
            Ok(Checksum {
                sha256: self.sha256.parse().context("it has no valid SHA256")?,
                size: self.size.parse().context("it has no valid Size")?,
            })
        };
        check().with_context(|| format!("the index entry of {:?} is unusable", self.name))
    }
}

/// The packages that `arch` can install; a flat repository lists others too.
pub fn parse_index(text: &str, arch: Arch) -> impl Iterator<Item = Package<'_>> {
    stanzas(text)
        .map(|stanza| Package::of(&stanza))
        .filter(move |package| package.arch == arch.name() || package.arch == "all")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_needs_a_strong_hash_and_a_path_inside_the_repository() {
        let good = format!(
            "package: a\nVersion: 1\nArchitecture: all\nFilename: ./a.deb\nSize: 5\nSHA256: {}\n",
            "ab".repeat(32)
        );
        let checksum = |text: &str| parse_index(text, Arch::Amd64).next().map(|p| p.checksum());
        assert_eq!(checksum(&good).unwrap().unwrap().size, 5);
        assert!(checksum(&good.replace("all", "arm64")).is_none());
        for (old, new) in [("./", "x/../../"), ("SHA256", "MD5sum"), (": 5", ": -5")] {
            assert!(checksum(&good.replace(old, new)).unwrap().is_err(), "{new}");
        }
    }
}
