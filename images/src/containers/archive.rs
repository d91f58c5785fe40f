//! Reads a container image from a tar file: an OCI layout, or what `docker save` writes.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::ops::ControlFlow;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kbuild_store::download::Sha256;
use kbuild_store::{Blob, Store};
use serde_json::{Value, json};
use sha2::Digest as _;

use super::manifest::{self, MANIFEST, MAX_BYTES, MAX_JSON};
use super::{Contents, Part, Reference};
use crate::Arch;
use crate::compression::decoder;
use crate::tarball::{self, Entry, Limits, Malformed};
use crate::tree::{MAX_PATH, Node, Tree};

const LIMITS: Limits = Limits {
    entries: 100_000,
    bytes: MAX_BYTES,
};
const FORMS: &str = "make it with `docker save`, `podman save` or `skopeo copy … oci-archive:FILE`";

/// An archive whose files are in the store.
pub struct Archive<'a> {
    store: &'a Store,
    /// `docker save` links to a layer that two images share.
    links: Tree,
    /// By path, each with the ending of its compression.
    files: BTreeMap<String, (Part, &'static str)>,
    objects: BTreeMap<Sha256, Blob>,
}

impl<'a> Archive<'a> {
    pub fn read(store: &'a Store, source: impl Read) -> Result<Self> {
        let mut archive = Self {
            store,
            links: Tree::default(),
            files: BTreeMap::new(),
            objects: BTreeMap::new(),
        };
        let mut source = BufReader::new(source);
        let ending = compression(source.fill_buf()?);
        let mut tar = decoder(&format!(".{ending}"), source)?;
        let walked = tarball::walk(&mut tar, LIMITS, |entry| {
            archive.keep(entry).map(ControlFlow::Continue)
        });
        walked.map_err(|error| match error.is::<Malformed>() {
            true => anyhow!("{error}; {FORMS}"),
            false => error,
        })?;
        Ok(archive)
    }

    fn keep(&mut self, entry: Entry) -> Result<()> {
        let path = String::from_utf8_lossy(&entry.path);
        let target = String::from_utf8_lossy(&entry.link).into_owned();
        let target = match entry.header.entry_type() {
            tar::EntryType::Symlink => target,
            tar::EntryType::Link => format!("/{target}"),
            tar::EntryType::Regular => {
                let real = self.links.locate(&format!("/{path}"))?;
                ensure!(real.len() <= MAX_PATH, "links make {path} too long");
                let file = self.add(entry.data)?;
                ensure!(file.0.size == entry.size, "it ends in the middle of {path}");
                self.files.insert(real, file);
                return Ok(());
            }
            _ => return Ok(()),
        };
        (self
            .links
            .insert(&format!("/{path}"), Node::symlink(target)))
        .map(drop)
    }

    /// The archive's only image, or else the one that it calls `name`.
    pub fn image(&mut self, name: &Reference, arch: Arch) -> Result<Contents> {
        let index = self.json("index.json")?;
        let root = match index["manifests"].as_array().filter(|all| !all.is_empty()) {
            Some(entries) => {
                let chosen = named(entries, name, "digest", |entry| {
                    let keys = [
                        "io.containerd.image.name",
                        "org.opencontainers.image.ref.name",
                    ];
                    Vec::from_iter(
                        keys.iter()
                            .filter_map(|key| entry["annotations"][key].as_str()),
                    )
                })?;
                self.bytes(Part::named_by(manifest::for_arch(&chosen, arch)?)?)?
            }
            None => self.docker_manifest(name)?,
        };
        let contents = Contents::read(&root, arch, |part, _| self.bytes(part))?;
        for part in contents.parts() {
            self.object(part)?;
        }
        Ok(contents)
    }

    pub fn object(&self, part: Part) -> Result<Blob> {
        let found = self.objects.get(&part.sha256).copied();
        (found.filter(|blob| blob.size == part.size)).with_context(|| {
            let hash = part.sha256;
            format!(
                "it lacks sha256:{hash}, or has it damaged; save it again, for this architecture"
            )
        })
    }

    /// Docker's older format has no manifest of the registries' kind, so one is made.
    fn docker_manifest(&mut self, name: &Reference) -> Result<Vec<u8>> {
        let listed = self.json("manifest.json")?;
        let entries = listed.as_array().filter(|all| !all.is_empty());
        let entries = entries.with_context(|| format!("it holds no container image; {FORMS}"))?;
        let entry = named(entries, name, "Config", |entry| {
            let tags = entry["RepoTags"].as_array().into_iter().flatten();
            Vec::from_iter(tags.filter_map(Value::as_str))
        })?[0];
        let file = |path: &Value| {
            let found = path.as_str().and_then(|path| self.file(path));
            found.with_context(|| format!("it lacks {path}, which its manifest.json names"))
        };
        let layer = |path| {
            let (part, ending) = file(path)?;
            let suffix = match ending {
                "gz" => "+gzip",
                "zst" => "+zstd",
                _ => "",
            };
            Ok(part.descriptor(&format!("application/vnd.oci.image.layer.v1.tar{suffix}")))
        };
        let layers = entry["Layers"].as_array().into_iter().flatten();
        let config = file(&entry["Config"])?.0;
        let bytes = serde_json::to_vec(&json!({
            "config": config.descriptor("application/vnd.oci.image.config.v1+json"),
            "layers": layers.map(layer).collect::<Result<Vec<_>>>()?,
            "mediaType": MANIFEST,
            "schemaVersion": 2,
        }))?;
        self.add(&bytes[..])?;
        Ok(bytes)
    }

    fn add(&mut self, source: impl Read) -> Result<(Part, &'static str)> {
        let (mut object, mut hasher) = (self.store.writer()?, sha2::Sha256::new());
        let mut source = BufReader::with_capacity(128 << 10, source);
        let mut start = Vec::new();
        while let chunk @ [_, ..] = source.fill_buf().context("it is damaged")? {
            start.extend(chunk.iter().take(8 - start.len()));
            hasher.update(chunk);
            object.append(chunk)?;
            let length = chunk.len();
            source.consume(length);
        }
        let (sha256, size) = (hex::encode(hasher.finalize()).parse()?, object.position());
        self.objects.insert(sha256, object.finish()?);
        Ok((Part { sha256, size }, compression(&start)))
    }

    fn file(&self, path: &str) -> Option<(Part, &'static str)> {
        let real = self.links.resolve(&format!("/{path}")).ok()?;
        self.files.get(&real).copied()
    }

    /// Null if there is no such file.
    fn json(&self, path: &str) -> Result<Value> {
        (self.file(path)).map_or(Ok(Value::Null), |(part, _)| {
            manifest::parse(&self.bytes(part)?)
        })
    }

    fn bytes(&self, part: Part) -> Result<Vec<u8>> {
        ensure!(part.size <= MAX_JSON, "its index or manifest is over 4 MiB");
        Ok(self.store.read(self.object(part)?)?)
    }
}

/// The entries called `name`, or all if they are one image. The key `identity` tells images apart.
fn named<'a>(
    entries: &'a [Value],
    name: &Reference,
    identity: &str,
    names_of: impl Fn(&'a Value) -> Vec<&'a str>,
) -> Result<Vec<&'a Value>> {
    let plain = |it: &Reference| (it.host.clone(), it.repository.clone(), it.tag.clone());
    let is_it = |other: &&str| {
        name.tag.as_deref() == Some(*other)
            || other.parse().is_ok_and(|it| plain(&it) == plain(name))
    };
    let called = Vec::from_iter(entries.iter().filter(|it| names_of(it).iter().any(is_it)));
    if !called.is_empty() {
        return Ok(called);
    }
    let differ = |entry: &Value| entry[identity] != entries[0][identity];
    let are_platforms =
        |entry: &'a Value| names_of(entry).is_empty() && entry["platform"].is_object();
    if entries.iter().any(differ) && !entries.iter().all(are_platforms) {
        let names = Vec::from_iter(entries.iter().flat_map(&names_of).take(24));
        bail!("it holds several images, called {names:?}; give one of these as `name`");
    }
    Ok(entries.iter().collect())
}

/// The ending that a file which starts so would have.
fn compression(start: &[u8]) -> &'static str {
    match start {
        [0x1f, 0x8b, ..] => "gz",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "zst",
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => "xz",
        _ => "tar",
    }
}
