//! Gets package indexes, and the signatures that vouch for them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Read};
use std::rc::Rc;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use kbuild_images::Arch;
use kbuild_images::compression::decoder;
use kbuild_images::debian::{Keyring, Release, Standing, Timestamp, parse_index, trim_index};
use kbuild_store::download::{Address, Downloader, Unavailable, Wanted};
use kbuild_store::{Blob, Graph, Step};
use serde::Deserialize;

use super::Origin;
use super::mirrors::{self, Mirrors};
use super::model::Request;
use crate::cluster::Cluster;

const ARCHIVES: &str = include_str!("../../recipes/archives.toml");
const KEYRING_PACKAGE: &str = "debian-archive-keyring";
const MAX_RELEASE_BYTES: u64 = 16 << 20;
const MAX_KEYRING_PACKAGE_BYTES: u64 = 16 << 20;
/// Debian's largest is 56 MB.
const MAX_INDEX_BYTES: u64 = 512 << 20;
const DECOMPRESS: Step = Step {
    kind: "package-index",
    version: 2,
};

#[derive(Deserialize)]
struct Archive {
    components: Vec<String>,
    suites: Vec<ArchiveSuite>,
    keys: Vec<String>,
}

#[derive(Deserialize)]
struct ArchiveSuite {
    name: String,
    origin: Origin,
}

/// A `Packages` file whose signature chain holds.
pub struct Index {
    pub origin: Origin,
    pub date: Option<Timestamp>,
    pub standing: Standing,
    pub text: Rc<String>,
}

/// One suite at one address.
struct Place<'a> {
    origin: &'a Origin,
    root: Address,
    /// A flat repository's folder, if there are no components.
    suite: &'a str,
    components: &'a [String],
    arch: Arch,
}

impl Place<'_> {
    fn is_flat(&self) -> bool {
        self.components.is_empty()
    }

    fn file(&self, path: &str) -> Address {
        let dists = if self.is_flat() { "" } else { "dists" };
        self.root.join(&format!("{dists}/{}/{path}", self.suite))
    }

    fn label(&self) -> String {
        match self.origin {
            Origin::Repository(name) => format!("repository {name}"),
            _ => self.suite.to_owned(),
        }
    }
}

/// The name of a base or of a repository (only the former has a colon), and a base's added components.
type Key = (String, Arch, BTreeSet<String>);

/// Reads each suite once in a run, so that all images see the same state of it.
pub struct Loader<'a> {
    graph: &'a Graph,
    downloader: &'a Downloader<'a>,
    cluster: &'a Cluster,
    now: Timestamp,
    loaded: BTreeMap<Key, Vec<Rc<Index>>>,
    texts: RefCell<BTreeMap<Blob, Rc<String>>>,
}

impl<'a> Loader<'a> {
    pub fn new(graph: &'a Graph, downloader: &'a Downloader<'a>, cluster: &'a Cluster) -> Self {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            graph,
            downloader,
            cluster,
            now: Timestamp(since_1970.as_secs() as i64),
            loaded: BTreeMap::new(),
            texts: RefCell::default(),
        }
    }

    /// Debian's indexes, and then the repositories'.
    pub fn load(&mut self, request: &Request) -> Result<Vec<Rc<Index>>> {
        let mut all = Vec::new();
        // A user's repository is the likelier to fail, and the quicker to read.
        for name in request.repositories.keys().rev().chain([&request.base]) {
            let is_base = *name == request.base;
            let added = is_base.then(|| request.components.clone());
            let key = (name.clone(), request.arch, added.unwrap_or_default());
            if !self.loaded.contains_key(&key) {
                let indexes = if is_base {
                    self.load_base(name, request.arch, &request.components)?
                } else {
                    self.load_repository(name, request.arch)?
                };
                let indexes = indexes.into_iter().map(Rc::new).collect();
                self.loaded.insert(key.clone(), indexes);
            }
            all.splice(..0, self.loaded[&key].iter().cloned());
        }
        Ok(all)
    }

    fn load_repository(&self, name: &str, arch: Arch) -> Result<Vec<Index>> {
        let (repository, root) = mirrors::repository(self.cluster, name)?;
        let keyring = Keyring::parse(&repository.key)
            .with_context(|| format!("cannot use the key of [repositories.{name}]"))?;
        let place = Place {
            origin: &Origin::Repository(name.to_owned()),
            root,
            suite: &repository.suite,
            components: &repository.components,
            arch,
        };
        self.verified(&place, &self.in_release(&place)?, &keyring)
    }

    fn load_base(&self, base: &str, arch: Arch, added: &BTreeSet<String>) -> Result<Vec<Index>> {
        let archives: BTreeMap<String, Archive> = toml::from_str(ARCHIVES)?;
        let archive = archives.get(base);
        let archive = archive.with_context(|| format!("{base} is not a known base system"))?;
        let components = Vec::from_iter(archive.components.iter().chain(added).cloned());
        let mirrors = Mirrors::find(self.cluster)?;
        let mut keyring = None;
        let mut indexes = Vec::new();
        for ArchiveSuite { name, origin } in &archive.suites {
            let mut attempt = |root| {
                let place = Place {
                    origin,
                    root,
                    suite: name,
                    components: &components,
                    arch,
                };
                let in_release = self.in_release(&place)?;
                let keys = match &keyring {
                    Some(keys) => keys,
                    None => &*keyring.insert(self.find_keys(&place, &in_release, &archive.keys)?),
                };
                self.verified(&place, &in_release, keys)
            };
            let mut roots = mirrors.for_indexes(origin, self.now).into_iter().peekable();
            while let Some(root) = roots.next() {
                match attempt(root) {
                    Ok(found) => {
                        indexes.extend(found);
                        break;
                    }
                    Err(error) if error.is::<kbuild_store::Error>() => return Err(error),
                    Err(error) if roots.peek().is_some() => {
                        self.graph
                            .progress()
                            .warn(&format!("{error:#}\ntrying another mirror"));
                    }
                    Err(error) if error.is::<Unavailable>() => {
                        bail!("{error:#}\n{}", remedy(origin))
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(indexes)
    }

    fn in_release(&self, place: &Place) -> Result<Vec<u8>> {
        let name = format!("the InRelease file of {}", place.label());
        (self.downloader).read_latest(&name, &place.file("InRelease"), MAX_RELEASE_BYTES)
    }

    /// Follows the unchecked chain to the keyring package; only the fingerprints are trusted.
    fn find_keys(&self, place: &Place, in_release: &[u8], pinned: &[String]) -> Result<Keyring> {
        let find = || {
            let indexes = self.indexes(place, &Release::untrusted(in_release)?)?;
            let mut packages = indexes
                .iter()
                .flat_map(|i| parse_index(&i.text, place.arch));
            let package = packages.find(|package| package.name == KEYRING_PACKAGE);
            let package =
                package.context("it has no such package, so it is not Debian's archive")?;
            let checksum = package.checksum()?;
            ensure!(
                checksum.size <= MAX_KEYRING_PACKAGE_BYTES,
                "it is too large"
            );
            let blob = self.downloader.fetch(&Wanted {
                name: KEYRING_PACKAGE.to_owned(),
                checksum,
                addresses: vec![place.root.join(package.filename)],
            })?;
            Keyring::from_package(self.graph.store().open_object(blob)?, pinned)
        };
        find().with_context(|| format!("cannot get {KEYRING_PACKAGE} from {}", place.root))
    }

    fn verified(&self, place: &Place, in_release: &[u8], keyring: &Keyring) -> Result<Vec<Index>> {
        let address = place.file("InRelease");
        let suite = Some(place.suite).filter(|_| !place.is_flat());
        let release = Release::verify(in_release, keyring, suite, self.now)
            .with_context(|| format!("cannot trust {} at {address}", place.label()))?;
        let indexes = self.indexes(place, &release)?;
        self.downloader.remember(&address, in_release)?;
        Ok(indexes)
    }

    fn indexes(&self, place: &Place, release: &Release) -> Result<Vec<Index>> {
        let mut folders = Vec::from_iter(place.is_flat().then(String::new));
        for component in place.components {
            let found = release.folders(component, place.arch);
            ensure!(
                !found.is_empty(),
                "{} has no component {component:?} for {}; check `components` and the image's `arch`",
                place.label(),
                place.arch
            );
            folders.extend(found);
        }
        let read = |folder: &String| {
            Ok(Index {
                origin: place.origin.clone(),
                date: release.date,
                standing: match release.not_automatic {
                    true => Standing::NotAutomatic,
                    false => Standing::Normal,
                },
                text: self.text(self.index_file(place, release, folder)?)?,
            })
        };
        folders.iter().map(read).collect()
    }

    /// The first form of an index that can be had: archives list more forms than they serve.
    fn index_file(&self, place: &Place, release: &Release, folder: &str) -> Result<Blob> {
        let name = format!("the package index of {}", place.label());
        let mut first_failure = None;
        for (form, checksum) in release.indexes(folder) {
            ensure!(
                checksum.size <= MAX_INDEX_BYTES,
                "{name} is larger than 512 MiB"
            );
            let by_hash = format!("by-hash/SHA256/{}", checksum.sha256);
            let paths = release
                .by_hash
                .then_some(&*by_hash)
                .into_iter()
                .chain([form]);
            let wanted = Wanted {
                name: name.clone(),
                checksum,
                addresses: paths
                    .map(|path| place.file(&format!("{folder}{path}")))
                    .collect(),
            };
            let work = || self.decompress(&wanted, form);
            match self.graph.run(DECOMPRESS, &(form, checksum), work) {
                Ok(built) => return Ok(built.value),
                Err(error) if error.is::<kbuild_store::Error>() => return Err(error),
                Err(error) => first_failure = first_failure.or(Some(error)),
            }
        }
        Err(first_failure.with_context(|| format!("{name} is not listed in its InRelease file"))?)
    }

    fn decompress(&self, wanted: &Wanted, form: &str) -> Result<Blob> {
        let (store, name) = (self.graph.store(), &wanted.name);
        let packed = store.open_object(self.downloader.fetch(wanted)?)?;
        let source = decoder(form, BufReader::new(packed))?.take(MAX_INDEX_BYTES + 1);
        let (mut source, mut text) = (BufReader::with_capacity(1 << 20, source), store.writer()?);
        trim_index(&mut source, |line| Ok(text.append(line)?))
            .with_context(|| format!("cannot read {name}"))?;
        ensure!(
            source.get_ref().limit() > 0,
            "{name} is larger than 512 MiB"
        );
        Ok(text.finish()?)
    }

    /// The first suite's is wanted twice: for its keys, and once they have vouched for it.
    fn text(&self, blob: Blob) -> Result<Rc<String>> {
        if let Some(text) = self.texts.borrow().get(&blob) {
            return Ok(text.clone());
        }
        let text = String::from_utf8(self.graph.store().read(blob)?)
            .unwrap_or_else(|bad| String::from_utf8_lossy(bad.as_bytes()).into_owned());
        let mut texts = self.texts.borrow_mut();
        Ok(texts.entry(blob).or_insert(text.into()).clone())
    }
}

fn remedy(origin: &Origin) -> &'static str {
    match origin {
        Origin::DebianSecurity => {
            "try again, or name another mirror in [sources] debian_security or KBUILD_DEBIAN_SECURITY_MIRROR"
        }
        _ => "try again, or name another mirror in [sources] debian or KBUILD_DEBIAN_MIRROR",
    }
}
