//! What a lock holds.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use kbuild_images::Arch;
use kbuild_images::debian::{Package, Timestamp};
use kbuild_images::install::AccountIds;
use kbuild_store::download::{Checksum, Sha256};
use kbuild_store::{Blob, Digest};
use serde::{Deserialize, Serialize};

use super::{Change, LockedContainers, LockedProduct, Product};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lock {
    pub accounts: AccountIds,
    pub(super) agents: BTreeMap<Arch, LockedAgent>,
    pub(super) programs: BTreeMap<Product, LockedProduct>,
    pub(super) images: BTreeMap<String, LockedImage>,
    /// How this run changed the file.
    pub changes: Vec<Change>,
}

impl Lock {
    /// An image's packages, sorted by name.
    pub fn packages(&self, image: &str) -> Result<&[LockedPackage]> {
        Ok(&self.image(image)?.packages)
    }

    pub fn containers(&self, image: &str) -> Result<&LockedContainers> {
        Ok(&self.image(image)?.containers)
    }

    pub(super) fn image(&self, name: &str) -> Result<&LockedImage> {
        (self.images.get(name)).with_context(|| format!("kbuild.lock has no image {name}"))
    }

    /// The pinned agent, which need not be in the store yet.
    pub fn agent(&self, arch: Arch) -> Result<Blob> {
        let locked = self.agents.get(&arch);
        let locked = locked.with_context(|| format!("kbuild.lock has no agent for {arch}"))?;
        Ok(locked.blob())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct LockedAgent {
    pub blake3: Digest,
    pub size: u64,
    /// Where a pool on a stock image fetches it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<Sha256>,
    /// `[sources] agent` as it was written when this was pinned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<PathBuf>,
}

impl LockedAgent {
    pub fn blob(&self) -> Blob {
        Blob {
            digest: self.blake3,
            size: self.size,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct LockedImage {
    pub request: Request,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub files: super::files::Sizes,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub containers: LockedContainers,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubernetes: Option<LockedProduct>,
    #[serde(default)]
    pub packages: Vec<LockedPackage>,
}

/// All that an image's packages were chosen for. While it stays the same, so do they.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Request {
    pub base: String,
    pub arch: Arch,
    pub packages: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub components: BTreeSet<String>,
    /// A hash of each repository's definition.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub repositories: BTreeMap<String, String>,
}

/// A package, with its relations: they let it stay locked after the index has dropped it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LockedPackage {
    pub name: String,
    pub version: String,
    /// The image's architecture, or `all`.
    pub arch: String,
    pub origin: Origin,
    /// The date of the index that listed it, by which Debian's snapshot archive finds it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seen: Option<Timestamp>,
    /// Below the origin's root.
    pub path: String,
    pub size: u64,
    pub sha256: Sha256,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub essential: bool,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub multi_arch: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub provides: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub pre_depends: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub depends: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub conflicts: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub breaks: String,
}

impl LockedPackage {
    pub(super) fn new(package: &Package, origin: Origin, seen: Option<Timestamp>) -> Result<Self> {
        let Checksum { sha256, size } = package.checksum()?;
        Ok(Self {
            name: package.name.into(),
            version: package.version.into(),
            arch: package.arch.into(),
            origin,
            seen,
            path: package.filename.into(),
            size,
            sha256,
            essential: package.essential,
            multi_arch: package.multi_arch.into(),
            provides: package.provides.into(),
            pre_depends: package.pre_depends.into(),
            depends: package.depends.into(),
            conflicts: package.conflicts.into(),
            breaks: package.breaks.into(),
        })
    }

    /// As much of it as the solver reads.
    pub(super) fn relations(&self) -> Package<'_> {
        Package {
            name: &self.name,
            version: &self.version,
            essential: self.essential,
            multi_arch: &self.multi_arch,
            provides: &self.provides,
            pre_depends: &self.pre_depends,
            depends: &self.depends,
            conflicts: &self.conflicts,
            breaks: &self.breaks,
            ..Package::default()
        }
    }

    pub fn checksum(&self) -> Checksum {
        Checksum {
            sha256: self.sha256,
            size: self.size,
        }
    }
}

/// The archive that a package is in, whichever mirror serves it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Origin {
    Debian,
    DebianSecurity,
    /// One of the spec's `[repositories]`.
    Repository(String),
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Debian => f.write_str("debian"),
            Self::DebianSecurity => f.write_str("debian-security"),
            Self::Repository(name) => write!(f, "repositories.{name}"),
        }
    }
}

impl From<Origin> for String {
    fn from(origin: Origin) -> Self {
        origin.to_string()
    }
}

impl TryFrom<String> for Origin {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match (text.as_str(), text.strip_prefix("repositories.")) {
            ("debian", _) => Ok(Self::Debian),
            ("debian-security", _) => Ok(Self::DebianSecurity),
            (_, Some(name)) => Ok(Self::Repository(name.to_owned())),
            _ => Err("an origin is debian, debian-security or repositories.NAME"),
        }
    }
}
