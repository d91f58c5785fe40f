//! `kbuild.lock`: which version of each input the images are made of, and getting those inputs.

mod agent;
mod apt_sources;
mod asked;
mod changes;
mod containers;
mod file;
mod files;
mod indexes;
mod inputs;
mod lagging;
mod mirrors;
mod model;
mod programs;
mod resolve;
mod settle;
mod stock;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use kbuild_images::Arch;
use kbuild_store::download::{Downloader, Sha256, Unavailable};
use kbuild_store::{Blob, Graph};

use crate::cluster::{Cluster, Image};
pub use agent::{fetch as fetch_agent, for_host as agent_for_host, locate as locate_agent};
pub use asked::mismatch;
pub use changes::{Change, between};
pub use containers::{LockedContainer, LockedContainers};
pub use file::{NAME as FILE_NAME, read};
pub use inputs::Input;
use mirrors::Mirrors;
pub use model::{Lock, LockedPackage, Origin};
pub use programs::{LockedProduct, Product, conda_client, fetch as fetch_programs, products};
pub use settle::{UnknownName, settle, settle_agents};
pub use stock::arches as stock_arches;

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
    /// Parts of the base's archive beside its usual ones.
    pub components: BTreeSet<String>,
    /// Names of the spec's `[repositories]`.
    pub repositories: Vec<String>,
    pub products: &'static [Product],
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub offline: bool,
    pub locked: bool,
    /// What to move to its newest version. An empty list means everything.
    pub update: Option<Vec<String>>,
}

/// Fails if the spec or the environment names a mirror of Debian in a way that cannot be used.
pub fn check_mirrors(cluster: &Cluster) -> Result<()> {
    Mirrors::find(cluster).map(drop)
}

/// One object for each of `packages`, in their order.
pub fn fetch_packages(
    graph: &Graph,
    cluster: &Cluster,
    packages: &[&LockedPackage],
    offline: bool,
) -> Result<Vec<Blob>> {
    download(&Downloader::new(graph, offline), cluster, packages)
}

/// The objects of an image's files that are named by URL, and of its container images' parts.
pub fn fetch_files(
    graph: &Graph,
    image: &Image,
    lock: &Lock,
    offline: bool,
) -> Result<BTreeMap<Sha256, Blob>> {
    let downloader = &Downloader::new(graph, offline);
    let containers = containers::Containers {
        graph,
        downloader,
        offline,
    };
    let mut blobs = files::fetch(downloader, image, lock)?;
    blobs.extend(containers.fetch(image, lock)?);
    Ok(blobs)
}

fn download(
    downloader: &Downloader,
    cluster: &Cluster,
    packages: &[&LockedPackage],
) -> Result<Vec<Blob>> {
    let mirrors = Mirrors::find(cluster)?;
    let files = packages
        .iter()
        .map(|package| mirrors.download_of(package, cluster));
    match downloader.fetch_all("package", &files.collect::<Result<Vec<_>>>()?) {
        Err(error) if error.is::<Unavailable>() => bail!(
            "{error}\ntry again, or with another mirror; if this version is gone for good, \
             run `kbuild lock --update`"
        ),
        fetched => fetched,
    }
}
