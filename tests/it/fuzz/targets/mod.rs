//! One target for each parser of bytes from outside. A target mends checksums and signs anew, so
//! that a changed input reaches the parser proper, and it asserts what must hold of all that is taken.

mod agent;
mod boot;
mod cache;
mod debian;
mod disks;
pub mod forge;
mod network;
mod packages;

use std::sync::Arc;

use anyhow::Result;
use kbuild_store::{Graph, Silent, Store};
use tempfile::TempDir;

pub struct Target {
    pub name: &'static str,
    /// Valid inputs.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Fails if the input is refused, and panics at a fault.
    pub run: fn(&[u8]) -> Result<()>,
    /// How many mutations the short round tries.
    #[allow(dead_code, reason = "libFuzzer goes by time")]
    pub rounds: usize,
}

impl Target {
    pub fn feed(&self, input: &[u8]) {
        if let Err(refusal) = (self.run)(input) {
            assert!(!format!("{refusal:#}").is_empty());
        }
    }
}

pub static ALL: &[Target] = &[
    packages::DEB,
    packages::INSTALL,
    packages::PROGRAMS,
    packages::CONTAINER,
    packages::MANIFEST,
    debian::INDEX,
    debian::RELEASE,
    debian::SIGNATURE,
    boot::ELF,
    boot::PE,
    disks::EROFS,
    disks::ESP,
    disks::GPT,
    disks::PIECES,
    disks::ETCD,
    cache::CACHE,
    cache::BUNDLE,
    agent::CONFIG,
    agent::PROTOCOL,
    agent::PULL,
    agent::CATALOG,
    network::DHCP,
    network::TFTP,
    network::HTTP,
    network::DNS,
];

/// A graph on an empty store, which lasts as long as the folder.
pub fn scratch() -> (Graph, TempDir) {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(&dir.path().join("store")).unwrap();
    (Graph::new(store, Arc::new(Silent)), dir)
}

/// An input's parts, between bytes of 2. The last may hold any.
fn parts<const N: usize>(input: &[u8]) -> [&[u8]; N] {
    let mut parts = input.splitn(N, |byte| *byte == 2);
    std::array::from_fn(|_| parts.next().unwrap_or_default())
}

fn joined(parts: &[&[u8]]) -> Vec<u8> {
    parts.join(&2)
}

#[track_caller]
fn assert_stays_inside(path: &str) {
    let is_name = |name: &str| !matches!(name, "" | "." | "..") && !name.contains('\0');
    let names = path.strip_prefix('/');
    let is_normal = names.is_some_and(|it| it.is_empty() || it.split('/').all(is_name));
    assert!(is_normal && path.len() < 4096, "{path:?}");
}
