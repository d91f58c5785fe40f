//! Which addresses serve each origin on this machine. None of them goes into the lock.

use std::path::Path;

use anyhow::{Context, Result};
use kbuild_images::debian::Timestamp;
use kbuild_store::download::{Address, Wanted};

use super::apt_sources::HostMirrors;
use super::{LockedPackage, Origin};
use crate::cluster::{Cluster, Repository};

const SNAPSHOT_ARCHIVE: &str = "https://snapshot.debian.org";
const DAY: i64 = 24 * 60 * 60;

pub struct Mirrors {
    main: Choice,
    security: Choice,
    snapshot: Address,
}

enum Choice {
    /// The user's word: indexes come from nowhere else.
    Named(Address),
    /// Possibly none.
    Guessed(Vec<Address>),
}

impl Mirrors {
    pub fn find(cluster: &Cluster) -> Result<Self> {
        let sources = &cluster.sources;
        let main = setting(sources.debian.as_deref(), "KBUILD_DEBIAN_MIRROR")?;
        let security = sources.debian_security.as_deref();
        let security = setting(security, "KBUILD_DEBIAN_SECURITY_MIRROR")?;
        let snapshot = setting(None, "KBUILD_DEBIAN_SNAPSHOT")?;
        let snapshot = snapshot.map_or_else(|| SNAPSHOT_ARCHIVE.parse(), Ok)?;
        let host = || HostMirrors::read(Path::new("/etc/apt"));
        Ok(Self::choose(main, security, snapshot, host))
    }

    fn choose(
        main: Option<Address>,
        security: Option<Address>,
        snapshot: Address,
        host: impl FnOnce() -> HostMirrors,
    ) -> Self {
        let beside = |main: &Address| main.with_suffix("-security");
        let (main, implied) = match main {
            Some(main) => (Choice::Named(main.clone()), Choice::Named(beside(&main))),
            None => {
                let HostMirrors { main, mut security } = host();
                if security.is_empty() {
                    security.extend(main.iter().map(beside));
                }
                (Choice::Guessed(main), Choice::Guessed(security))
            }
        };
        Self {
            main,
            security: security.map_or(implied, Choice::Named),
            snapshot,
        }
    }

    /// Where to look for the present indexes of one of Debian's archives, in order.
    pub fn for_indexes(&self, origin: &Origin, now: Timestamp) -> Vec<Address> {
        match self.choice(origin) {
            Choice::Named(mirror) => vec![mirror.clone()],
            Choice::Guessed(mirrors) => [mirrors, &[self.snapshot_at(origin, now)][..]].concat(),
        }
    }

    pub fn download_of(&self, package: &LockedPackage, cluster: &Cluster) -> Result<Wanted> {
        let roots = match &package.origin {
            Origin::Repository(name) => vec![repository(cluster, name)?.1],
            debian => self.for_packages(debian, package.seen),
        };
        Ok(Wanted {
            name: format!("{} {}", package.name, package.version),
            checksum: package.checksum(),
            addresses: roots.iter().map(|root| root.join(&package.path)).collect(),
        })
    }

    fn for_packages(&self, origin: &Origin, seen: Option<Timestamp>) -> Vec<Address> {
        let mut roots = match self.choice(origin) {
            Choice::Named(mirror) => vec![mirror.clone()],
            Choice::Guessed(mirrors) => mirrors.clone(),
        };
        // A snapshot is taken some hours after the index that first lists a package.
        let dates = seen.into_iter().flat_map(|at| [at, Timestamp(at.0 + DAY)]);
        roots.extend(dates.map(|date| self.snapshot_at(origin, date)));
        roots
    }

    fn choice(&self, origin: &Origin) -> &Choice {
        match origin {
            Origin::DebianSecurity => &self.security,
            _ => &self.main,
        }
    }

    fn snapshot_at(&self, origin: &Origin, date: Timestamp) -> Address {
        self.snapshot.join(&format!("archive/{origin}/{date}"))
    }
}

/// One of the spec's repositories, and its root.
pub fn repository<'a>(cluster: &'a Cluster, name: &str) -> Result<(&'a Repository, Address)> {
    let mut repositories = cluster.repositories.iter();
    let found = repositories.find(|(key, _)| key.as_str() == name);
    let (_, found) = found.with_context(|| format!("the spec has no [repositories.{name}]"))?;
    let root = found.url.parse();
    Ok((
        found,
        root.with_context(|| format!("the url of [repositories.{name}]"))?,
    ))
}

pub fn setting(in_spec: Option<&str>, variable: &str) -> Result<Option<Address>> {
    let from_environment = std::env::var(variable).ok().filter(|text| !text.is_empty());
    let (text, place) = match (in_spec, &from_environment) {
        (Some(text), _) => (text, "[sources]"),
        (None, Some(text)) => (text.as_str(), variable),
        (None, None) => return Ok(None),
    };
    let address = text.parse().map(Some);
    address.with_context(|| format!("the mirror in {place} is not usable"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The places where each archive's indexes are sought, from names under one root.
    fn chosen(main: Option<&str>, security: Option<&str>, host: [&[&str]; 2]) -> [String; 2] {
        let address = |name: &str| format!("file:///{name}").parse().unwrap();
        let [in_host, security_in_host] = host.map(|names| names.iter().map(|n| address(n)));
        let host = || HostMirrors {
            main: in_host.collect(),
            security: security_in_host.collect(),
        };
        let mirrors = Mirrors::choose(main.map(address), security.map(address), address("s"), host);
        [Origin::Debian, Origin::DebianSecurity].map(|origin| {
            let roots = format!("{:?}", mirrors.for_indexes(&origin, Timestamp(0)));
            let snapshot = format!("s/archive/{origin}/19700101T000000Z");
            roots.replace("file:///", "").replace(&snapshot, "snapshot")
        })
    }

    #[test]
    fn a_named_mirror_stands_alone_and_a_guessed_one_has_the_snapshot_behind_it() {
        let host: [&[&str]; 2] = [&["h"], &["hs"]];
        assert_eq!(chosen(Some("m"), None, host), ["[m]", "[m-security]"]);
        assert_eq!(chosen(Some("m"), Some("x"), host), ["[m]", "[x]"]);
        assert_eq!(
            chosen(None, None, host),
            ["[h, snapshot]", "[hs, snapshot]"]
        );
        assert_eq!(
            chosen(None, None, [&["h"], &[]])[1],
            "[h-security, snapshot]"
        );
        assert_eq!(chosen(None, None, [&[], &[]]), ["[snapshot]", "[snapshot]"]);
    }
}
