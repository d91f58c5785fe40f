//! What locking and building need.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use indicatif::HumanBytes;
use kbuild_images::sandbox;
use kbuild_images::tree::Tree;
use kbuild_store::{Graph, Store};
use rustix::fs::statvfs;

use super::finding::writable;
use super::{Examination, Finding, own_arch};
use crate::cli::context::store_root;
use crate::cluster::{Arch, Image, KubernetesSource};
use crate::lock::{self, Lock};
use crate::tool::Uninstalled;

/// A few images with Kubernetes, their downloads and their disk files.
const ENOUGH_ROOM: u64 = 2 << 30;
const ELSEWHERE: &str = "or name another folder in KBUILD_STORE";

impl Examination<'_> {
    pub(super) fn building(&self) -> Vec<Finding> {
        let (dir, cluster) = (&self.project.dir, &self.project.cluster);
        let (mut findings, store) = store();
        let folder = (self.scratch()).map(|_| std::env::temp_dir().display().to_string());
        let needed_for = "plan, reapply, and all else that uses ssh or git";
        findings
            .push(Finding::new("temporary folder", needed_for, folder).needed(self.has_hosts()));

        let read = self.has_spec.then(|| lock::read(dir));
        let lock = read.unwrap_or(Ok(None)).unwrap_or_else(|error| {
            findings.push(Finding::new("lock", "every build", Err(error)).needed(true));
            None
        });
        let lock = lock.unwrap_or_default();
        findings.extend(self.agents(&lock, store.as_ref()));
        findings.extend(self.sandbox());

        let takes_conda = (cluster.sources.kubernetes).contains(&KubernetesSource::CondaForge);
        if !self.has_spec || (takes_conda && !lock::products(cluster).is_empty()) {
            let client = lock::conda_client().map(|it| it.display().to_string());
            let is_needed = lock.needs_conda(cluster, store.as_ref()) && self.has_no_cache();
            let needed_for = "lock, fetch and images, with Kubernetes from conda-forge";
            findings.push(Finding::new("conda", needed_for, client).needed(is_needed));
        }
        if !cluster.images.is_empty() {
            let usable = lock::check_mirrors(cluster).map(|()| "the settings are usable".into());
            let finding = Finding::new("Debian mirrors", "lock, fetch and images", usable);
            findings.push(finding.needed(true));
        }
        let needed_for = "downloads, object stores and clouds";
        findings.push(Finding::new("CA certificates", needed_for, https()));
        findings
    }

    pub(super) fn scratch(&self) -> Result<&Graph> {
        self.scratch.as_ref().with_context(|| {
            let folder = std::env::temp_dir();
            format!("cannot write in {}; set TMPDIR", folder.display())
        })
    }

    /// A cache may hold what this machine cannot get or build, and it is not asked.
    fn has_no_cache(&self) -> bool {
        self.has_spec && self.project.cluster.cache.url.is_none()
    }

    fn agents(&self, lock: &Lock, store: Option<&Store>) -> Vec<Finding> {
        let (dir, cluster) = (&self.project.dir, &self.project.cluster);
        let mut built_for = lock::stock_arches(cluster);
        built_for.extend(cluster.images.values().map(|image| image.arch));
        // Only a host itself can say which processor it has.
        let has_own_systems = cluster.hosts().any(|(pool, _)| pool.image.is_none());
        let guessed = BTreeSet::from_iter(has_own_systems.then(own_arch));
        let check = |&arch: &Arch| {
            let found = lock::locate_agent(store, dir, cluster, lock, arch);
            let is_shared = lock.agent(arch).is_ok() && !self.has_no_cache();
            let needed_for = "lock and images, and reapply to a host that has no agent";
            Finding::new(format!("agent {arch}"), needed_for, found)
                .needed(self.has_spec && built_for.contains(&arch) && !is_shared)
        };
        built_for.union(&guessed).map(check).collect()
    }

    fn sandbox(&self) -> Option<Finding> {
        let is_sandboxed = |image: &&Image| {
            let added = crate::image::additions(image).unwrap_or_default();
            !(added.run_scripts.is_empty() && added.commands.is_empty())
        };
        let images = Vec::from_iter(self.project.cluster.images.values().filter(is_sandboxed));
        let attempt = || {
            (images.iter()).try_for_each(|image| sandbox::check_arch(image.arch))?;
            sandbox::run(self.scratch()?, &Tree::default(), &[], &[])?;
            Ok("its namespaces can be made".to_owned())
        };
        let needed_for = "images that have `run_scripts` or `commands`";
        (!self.has_spec || !images.is_empty())
            .then(|| Finding::new("sandbox", needed_for, attempt()).needed(self.has_no_cache()))
    }
}

/// Also gives the store, if there is one already.
fn store() -> (Vec<Finding>, Option<Store>) {
    let mut store = None;
    let mut findings = Vec::new();
    let found = store_root().and_then(|root| {
        let root = std::path::absolute(root)?;
        findings.push(room(writable(&root, ELSEWHERE)?));
        // Opening would write this file.
        if !fs::metadata(root.join("format")).is_ok_and(|it| it.len() > 0) {
            return Ok(format!("{} will be made on first use", root.display()));
        }
        // A run under sudo leaves folders that are root's.
        let inside = fs_err::read_dir(&root)?.flatten().map(|entry| entry.path());
        let mut inside = inside.filter(|it| it.is_dir() && !it.ends_with("lost+found"));
        inside.try_for_each(|folder| writable(&folder, ELSEWHERE).map(drop))?;
        store = Some(Store::open(&root)?);
        Ok(root.display().to_string())
    });
    findings.insert(0, Finding::new("store", "every build", found).needed(true));
    (findings, store)
}

fn room(folder: &Path) -> Finding {
    let free = statvfs(folder).map(|it| it.f_bavail.saturating_mul(it.f_frsize));
    let judge = || {
        let free = free.context("cannot tell how much there is")?;
        let (has, wants) = (HumanBytes(free), HumanBytes(ENOUGH_ROOM));
        ensure!(
            free >= ENOUGH_ROOM,
            "the store has {has}, where {wants} is advised; run `kbuild cache gc`, {ELSEWHERE}"
        );
        Ok(format!("{has} for the store"))
    };
    Finding::new("free space", "every build", judge()).needed(free == Ok(0))
}

/// Making a client loads the system's certificates, and connects to nothing.
fn https() -> Result<String> {
    let client = reqwest::blocking::Client::builder().build();
    client.map_err(|error| Uninstalled {
        message: format!(
            "{}; install the package ca-certificates, or set SSL_CERT_FILE",
            anyhow::Error::from(error).root_cause()
        ),
        packages: vec!["ca-certificates"],
    })?;
    Ok("the system's can be loaded".into())
}
