//! The agent as an input. Two builds of one source differ, so the lock pins one build for each
//! architecture, and `kbuild.vendor/` carries it to other machines.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kbuild_images::Arch;
use kbuild_images::debian::{Program, Version};
use kbuild_store::{Blob, Graph, Store, atomic};

use super::Lock;
use super::model::LockedAgent;
use crate::cluster::Cluster;

const VENDOR: &str = "kbuild.vendor";
const PREFIX: &str = "kbuild-agent-";
/// That of a stock image is not known.
const ANY_LIBC: &str = "999";
/// That of Debian 13, for an image that is not locked yet.
const BASE_LIBC: &str = "2.41";
const ZSTD_LEVEL: i32 = 3;

/// Whether the spec names no agent, or the one from which `pinned` was taken.
pub fn is_current(pinned: &LockedAgent, cluster: &Cluster, arch: Arch) -> bool {
    let named = cluster.sources.agent.get(&arch);
    named.is_none() || named == pinned.source.as_ref()
}

/// Takes the agent that the spec names, or else the one beside kbuild, into the store.
pub fn pin(
    graph: &Graph,
    dir: &Path,
    cluster: &Cluster,
    lock: &Lock,
    arch: Arch,
) -> Result<LockedAgent> {
    let (_, bytes) = to_pin(dir, cluster, lock, arch)?;
    let source = cluster.sources.agent.get(&arch).cloned();
    let Blob { digest, size } = graph.store().put(&bytes)?;
    Ok(LockedAgent {
        blake3: digest,
        size,
        sha256: None,
        source,
    })
}

fn to_pin(dir: &Path, cluster: &Cluster, lock: &Lock, arch: Arch) -> Result<(PathBuf, Vec<u8>)> {
    let images = lock
        .images
        .values()
        .filter(|image| image.request.arch == arch);
    let libcs = images
        .flat_map(|image| &image.packages)
        .filter(|p| p.name == "libc6");
    let oldest_libc = libcs.map(|libc| Version(&libc.version)).min();
    let has_image = cluster.images.values().any(|image| image.arch == arch);
    let unknown = if has_image { BASE_LIBC } else { ANY_LIBC };
    let libc = oldest_libc.map_or(unknown, |version| version.0);
    first_that_fits(dir, cluster, arch, |bytes| {
        (Program::parse(bytes).and_then(|program| program.check_runs_on(arch, libc)))
            .with_context(|| format!("cannot be the agent of {arch} images"))
    })
}

/// Says where a build would get its agent, and writes nothing.
pub fn locate(
    store: Option<&Store>,
    dir: &Path,
    cluster: &Cluster,
    lock: &Lock,
    arch: Arch,
) -> Result<String> {
    let Some(pinned) = (lock.agents.get(&arch)).filter(|it| is_current(it, cluster, arch)) else {
        return Ok(to_pin(dir, cluster, lock, arch)?.0.display().to_string());
    };
    if !store.is_some_and(|store| store.contains(pinned.blob())) {
        find(dir, cluster, arch, pinned.blob())?;
    }
    Ok("the one that kbuild.lock pins is here".into())
}

/// Puts the agent that `lock` pins for `arch` into the store.
pub fn fetch(
    graph: &Graph,
    dir: &Path,
    cluster: &Cluster,
    lock: &Lock,
    arch: Arch,
) -> Result<Blob> {
    let blob = lock.agent(arch)?;
    if graph.store().contains(blob) {
        return Ok(blob);
    }
    Ok(graph.store().put(&find(dir, cluster, arch, blob)?)?)
}

/// The agent to bring to a host that has none, and where it is from: the pinned one, so that
/// everybody brings the same, or else the one that a lock would pin.
pub fn for_host(
    store: Option<&Store>,
    dir: &Path,
    cluster: &Cluster,
    arch: Arch,
) -> Result<(String, Vec<u8>)> {
    let pinned = super::file::read(dir)?.and_then(|mut lock| lock.agents.remove(&arch));
    if let Some(pinned) = pinned.filter(|pinned| is_current(pinned, cluster, arch)) {
        let blob = pinned.blob();
        let stored = store.and_then(|store| store.read(blob).ok());
        let bytes = stored.map_or_else(|| find(dir, cluster, arch, blob), Ok)?;
        return Ok(("that kbuild.lock pins".into(), bytes));
    }
    let (path, bytes) = first_that_fits(dir, cluster, arch, |bytes| {
        let fits = Program::parse(bytes).is_ok_and(|program| program.arch == arch);
        ensure!(fits, "is not a program for {arch}");
        Ok(())
    })?;
    Ok((path.display().to_string(), bytes))
}

/// The agent that the spec names, or else one beside kbuild. An error of `check` reads on from a path.
fn first_that_fits(
    dir: &Path,
    cluster: &Cluster,
    arch: Arch,
    check: impl Fn(&[u8]) -> Result<()>,
) -> Result<(PathBuf, Vec<u8>)> {
    let mut remedy = format!("name a kbuild-agent built for Linux on {arch} in [sources] agent");
    let paths = match cluster.sources.agent.get(&arch) {
        Some(named) => vec![dir.join(named)],
        None => {
            remedy = format!(
                "put {PREFIX}{arch} from kbuild's release archive beside kbuild (in kbuild's source, \
                 `scripts/release --agent {arch}` builds it), or {remedy}"
            );
            beside_kbuild(arch)?
        }
    };
    let mut causes = String::new();
    for path in paths {
        let bytes = fs::read(&path).context("cannot be read");
        match bytes.and_then(|bytes| check(&bytes).map(|()| bytes)) {
            Ok(bytes) => return Ok((path, bytes)),
            Err(cause) => causes += &format!("{} {cause:#}\n", path.display()),
        }
    }
    bail!("{causes}{remedy}")
}

/// Reads a pinned agent from wherever it is outside the store.
fn find(dir: &Path, cluster: &Cluster, arch: Arch, blob: Blob) -> Result<Vec<u8>> {
    let named = cluster.sources.agent.get(&arch).map(|path| dir.join(path));
    let vendored = vendor_path(dir, arch, blob);
    for path in named
        .into_iter()
        .chain([vendored.clone()])
        .chain(beside_kbuild(arch).unwrap_or_default())
    {
        let read = || {
            let file = std::io::BufReader::new(fs::File::open(&path)?);
            let source = kbuild_images::compression::decoder(&path.to_string_lossy(), file)?;
            let mut bytes = Vec::new();
            source.take(blob.size).read_to_end(&mut bytes)?;
            anyhow::Ok(bytes)
        };
        if let Some(bytes) = read().ok().filter(|bytes| Blob::of(bytes) == blob) {
            return Ok(bytes);
        }
    }
    bail!(
        "the agent that kbuild.lock pins for {arch} is not here: {} is {}; \
         restore it from version control, or pin this machine's with `kbuild lock --update agent`",
        vendored.display(),
        if vendored.exists() {
            "damaged"
        } else {
            "missing"
        }
    )
}

/// Copies an agent from the store to `kbuild.vendor/`.
pub fn vendor(graph: &Graph, dir: &Path, arch: Arch, blob: Blob) -> Result<()> {
    let packed = zstd::bulk::compress(&graph.store().read(blob)?, ZSTD_LEVEL)?;
    fs_err::create_dir_all(dir.join(VENDOR))?;
    Ok(atomic::write(
        &vendor_path(dir, arch, blob),
        &packed,
        0o644,
    )?)
}

/// Removes the vendored agents that `lock` does not pin. One that stays does no harm.
pub fn tidy(dir: &Path, lock: &Lock) {
    let pinned = lock.agents.iter();
    let kept: Vec<_> = pinned
        .map(|(&arch, a)| vendor_path(dir, arch, a.blob()))
        .collect();
    for entry in fs::read_dir(dir.join(VENDOR))
        .into_iter()
        .flatten()
        .flatten()
    {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(PREFIX) && name.ends_with(".zst") && !kept.contains(&entry.path()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn vendor_path(dir: &Path, arch: Arch, blob: Blob) -> PathBuf {
    let name = format!("{PREFIX}{arch}-{}.zst", blob.digest.short());
    dir.join(VENDOR).join(name)
}

/// The one that was installed with kbuild, then the one that a release has for `arch`.
fn beside_kbuild(arch: Arch) -> Result<Vec<PathBuf>> {
    let kbuild = std::env::current_exe().and_then(fs::canonicalize);
    let kbuild = kbuild.context("cannot tell where kbuild is installed")?;
    let names = ["kbuild-agent".to_owned(), format!("{PREFIX}{arch}")];
    Ok(names.map(|name| kbuild.with_file_name(name)).into())
}
