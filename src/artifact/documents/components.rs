//! The software in an image, in terms that all the documents share.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kbuild_images::containers::Reference;
use kbuild_images::debian::clauses;
use kbuild_images::install::{Download, Programs};
use kbuild_images::inventory::{Facts, Inventory};

use super::Subject;
use super::purl::purl;
use crate::lock::{LockedContainer, LockedPackage, Origin};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Package,
    Program,
    Download,
    Container,
}

pub enum Hash {
    Sha256(String),
    Blake3(String),
}

pub struct Component {
    /// Unique in the image, and the same from one version to the next: `package/bash`.
    pub key: String,
    pub kind: Kind,
    pub name: String,
    pub version: Option<String>,
    pub purl: String,
    pub hash: Hash,
    /// The file that was hashed, below the root of its archive.
    pub file: Option<String>,
    /// A Debian package's.
    pub facts: Facts,
    /// Keys of other components.
    pub needs: BTreeSet<String>,
}

impl Component {
    fn new(key: String, kind: Kind, name: &str, purl: String, hash: Hash) -> Self {
        Self {
            key,
            kind,
            name: name.to_owned(),
            version: None,
            purl,
            hash,
            file: None,
            facts: Facts::default(),
            needs: BTreeSet::new(),
        }
    }

    /// The maintainer's name, and any address.
    pub fn supplier(&self) -> Option<(&str, Option<&str>)> {
        let text = self.facts.maintainer.lines().next()?;
        let (name, rest) = text.split_once('<').unwrap_or((text, ""));
        let address = rest.split_once('>').map(|(address, _)| address);
        let name = Some(name.trim()).filter(|name| !name.is_empty())?;
        Some((name, address.filter(|address| address.contains('@'))))
    }

    pub fn homepage(&self) -> Option<String> {
        let url = reqwest::Url::parse(&self.facts.homepage).ok()?;
        let is_public = url.domain().is_some_and(|domain| domain.contains('.'));
        (is_public && url.scheme().starts_with("http")).then(|| url.into())
    }
}

pub fn of(subject: &Subject) -> Result<Vec<Component>> {
    let Subject { image, lock, .. } = *subject;
    let packages = lock.packages(&image.name)?;
    let providers = providers(packages)?;
    let mut all = Vec::new();
    for locked in packages {
        all.push(Component {
            needs: needs(locked, &providers)?,
            ..package(locked, &subject.disk.inventory)
        });
    }
    let products = crate::lock::Product::of(image);
    let seen = lock.seen_by(&image.name);
    all.extend(seen.programs(products, image.arch).iter().map(programs));
    all.extend(downloads(&crate::image::url_files(image)?));
    all.extend(lock.containers(&image.name)?.iter().map(container));
    // The lock knows the agent by its hash alone.
    let agent = lock.agent(image.arch)?.digest;
    let (name, version) = ("kbuild-agent", agent.short());
    let purl = purl(
        "generic/kbuild-agent",
        &version,
        &[("arch", image.arch.name())],
    );
    let hash = Hash::Blake3(agent.to_string());
    all.push(Component {
        version: Some(version),
        ..Component::new("agent".into(), Kind::Program, name, purl, hash)
    });
    Ok(all)
}

fn package(locked: &LockedPackage, inventory: &Inventory) -> Component {
    let LockedPackage { name, version, .. } = locked;
    let mut facts = inventory.packages.get(name).cloned().unwrap_or_default();
    let upstream = match facts.source_version.as_str() {
        "" => facts.source.clone(),
        version => format!("{}@{version}", facts.source),
    };
    // A package states these only where they are not its own.
    for (fact, own) in [
        (&mut facts.source, name),
        (&mut facts.source_version, version),
    ] {
        if fact.is_empty() {
            fact.clone_from(own);
        }
    }
    let vendor = match &locked.origin {
        Origin::Repository(repository) => repository,
        Origin::Debian | Origin::DebianSecurity => "debian",
    };
    let distro = format!("debian-{}", inventory.release);
    let qualifiers = [
        ("arch", locked.arch.as_str()),
        ("distro", distro.trim_end_matches('-')),
        ("upstream", &upstream),
    ];
    let purl = purl(&format!("deb/{vendor}/{name}"), version, &qualifiers);
    let hash = Hash::Sha256(locked.sha256.to_string());
    Component {
        version: Some(version.clone()),
        file: Some(locked.path.clone()),
        facts,
        ..Component::new(format!("package/{name}"), Kind::Package, name, purl, hash)
    }
}

/// Named by its Go module, under which its vulnerabilities are filed.
fn programs(download: &Programs) -> Component {
    let module = match download.product.as_str() {
        "coredns" => "github.com/coredns/coredns",
        "crictl" => "sigs.k8s.io/cri-tools",
        _ => "k8s.io/kubernetes",
    };
    let (version, file) = (format!("v{}", download.version), &download.file_name);
    let purl = purl(
        &format!("golang/{module}"),
        &version,
        &[("file_name", file)],
    );
    let key = format!("programs/{}", download.names.join(","));
    let hash = Hash::Sha256(download.sha256.clone());
    Component {
        version: Some(version),
        file: Some(file.clone()),
        ..Component::new(key, Kind::Program, module, purl, hash)
    }
}

/// Recipes and the spec may each name a file for one path, and all of those are fetched.
fn downloads(files: &[(String, Download)]) -> Vec<Component> {
    let (mut all, mut by_path) = (Vec::new(), BTreeMap::<_, BTreeSet<_>>::new());
    for (path, file) in files.iter().rev() {
        let (hashes, hash) = (by_path.entry(path).or_default(), file.sha256.to_string());
        if !hashes.insert(hash.clone()) {
            continue;
        }
        let key = match hashes.len() {
            1 => format!("download{path}"),
            _ => format!("download{path}#{hash}"),
        };
        let name = path.rsplit('/').next().unwrap_or(path);
        let (checksum, url) = (format!("sha256:{hash}"), file.url.to_string());
        let qualifiers = [("checksum", &*checksum), ("download_url", &*url)];
        let purl = purl(&format!("generic/{name}"), "", &qualifiers);
        all.push(Component::new(
            key,
            Kind::Download,
            path,
            purl,
            Hash::Sha256(hash),
        ));
    }
    all.reverse();
    all
}

fn container((reference, pin): (&Reference, &LockedContainer)) -> Component {
    let name = format!("{}/{}", reference.host, reference.repository);
    let hash = pin.image.root.sha256.to_string();
    let (digest, tag) = (format!("sha256:{hash}"), reference.tag.as_deref());
    let last = name.rsplit('/').next().unwrap_or(&name);
    let qualifiers = [("repository_url", &*name), ("tag", tag.unwrap_or_default())];
    let purl = purl(&format!("oci/{last}"), &digest, &qualifiers);
    let key = format!("container/{reference}");
    Component {
        version: Some(tag.unwrap_or(&digest).to_owned()),
        ..Component::new(key, Kind::Container, &name, purl, Hash::Sha256(hash))
    }
}

/// For each real or virtual name, the package that stands for it.
fn providers(packages: &[LockedPackage]) -> Result<BTreeMap<&str, &str>> {
    let names = packages.iter().map(|package| package.name.as_str());
    let mut providers = BTreeMap::from_iter(names.map(|name| (name, name)));
    for package in packages {
        for clause in clauses(&package.provides) {
            for provided in clause? {
                providers.entry(provided.name).or_insert(&package.name);
            }
        }
    }
    Ok(providers)
}

/// Of each clause, the first alternative that the image has.
fn needs(package: &LockedPackage, providers: &BTreeMap<&str, &str>) -> Result<BTreeSet<String>> {
    let mut keys = BTreeSet::new();
    for clause in clauses(&package.pre_depends).chain(clauses(&package.depends)) {
        let found = clause?.iter().find_map(|one| providers.get(one.name));
        let other = found.filter(|name| **name != package.name);
        keys.extend(other.map(|name| format!("package/{name}")));
    }
    Ok(keys)
}
