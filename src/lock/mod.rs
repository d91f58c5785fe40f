//! `kbuild.lock`: which version of each input the images are made of, and getting those inputs.

mod file;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail};
use kbuild_images::Arch;
use kbuild_store::{Blob, Graph};

use crate::cluster::Cluster;
pub use file::{Lock, LockedPackage, Origin};

/// What the spec and its recipes ask of the lock.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    pub images: BTreeMap<String, ImageNeeds>,
}

#[derive(Clone, Debug)]
pub struct ImageNeeds {
    /// Such as `debian:trixie`.
    pub base: String,
    pub arch: Arch,
    /// `NAME` or `NAME=VERSION`, in any order. Debian's essential packages are implied.
    pub packages: Vec<String>,
    /// Names of the spec's `[repositories]`.
    pub repositories: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub offline: bool,
    pub locked: bool,
    /// What to move to its newest version. An empty list means everything.
    pub update: Option<Vec<String>>,
}

/// The lock in `dir`, first changed as far as `needs` and `options` call for.
pub fn settle(_: &Graph, _dir: &Path, _: &Cluster, _: &Needs, _: &Options) -> Result<Lock> {
    bail!("locking is not built yet")
}

/// One object for each of `packages`, in their order.
pub fn fetch_packages(
    _: &Graph,
    _: &Cluster,
    _packages: &[&LockedPackage],
    _offline: bool,
) -> Result<Vec<Blob>> {
    bail!("fetching is not built yet")
}

/// Puts the agent that `lock` pins for `arch` into the store.
pub fn fetch_agent(
    _: &Graph,
    _dir: &Path,
    _: &Cluster,
    _: &Lock,
    _: Arch,
    _offline: bool,
) -> Result<Blob> {
    bail!("fetching is not built yet")
}
