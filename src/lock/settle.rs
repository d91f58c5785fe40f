//! Brings the lock into line with the spec.
//!
//! The file is replaced once, at the end, so any failure leaves the old one. Runs that would
//! change it take turns; a run that finds it satisfied waits for nobody.

use std::fs::{File, TryLockError};
use std::path::Path;

use anyhow::{Context, Result, bail};
use kbuild_images::Arch;
use kbuild_images::containers::Reference;
use kbuild_images::debian::clauses;
use kbuild_images::install::AccountIds;
use kbuild_store::Graph;
use kbuild_store::download::Downloader;

use super::asked::Asked;
use super::containers::Containers;
use super::indexes::Loader;
use super::model::{LockedImage, Request};
use super::programs::Product;
use super::resolve::{self, Renew};
use super::{
    Input, Lock, LockedPackage, Needs, Options, agent, changes, file, files, lagging, stock,
};
use crate::cluster::Cluster;

/// A package that declares system accounts is one of these, or depends on one.
const ACCOUNT_MAKERS: [&str; 5] = [
    "base-passwd",
    "libsystemd-shared",
    "systemd",
    "systemd-standalone-sysusers",
    "systemd-sysusers",
];
const AGENT: &str = "agent";

/// `--update` was given a name that the lock does not have.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UnknownName(String);

/// The lock in `dir`, first changed as far as `needs` and `options` call for. `ask_cache` gets
/// the first chance to bring the packages that have to be looked into.
pub fn settle(
    graph: &Graph,
    dir: &Path,
    cluster: &Cluster,
    needs: &Needs,
    options: &Options,
    ask_cache: &dyn Fn(&[Input]) -> Result<()>,
) -> Result<Lock> {
    let job = Job {
        graph,
        dir,
        cluster,
        options,
        ask_cache,
        asked: Asked::new(cluster, needs)?,
    };
    if options.update.is_none() {
        let found = file::read(dir)?;
        let is_there = found.is_some();
        let lock = found.unwrap_or_default();
        match job.asked.mismatch(&lock) {
            None if is_there || options.locked => return Ok(lock),
            Some(_) if options.locked && !is_there => return refuse("there is none yet"),
            Some(reason) if options.locked => return refuse(&reason),
            _ => {}
        }
    }
    let _turn = take_turn(graph, dir)?;
    graph.repairing(|| job.rewrite())
}

/// The lock in `dir`, with the agents that stock images fetch pinned in it, and all else as it was.
/// It needs no network.
pub fn settle_agents(
    graph: &Graph,
    dir: &Path,
    cluster: &Cluster,
    is_locked: bool,
) -> Result<Lock> {
    let _turn = take_turn(graph, dir)?;
    let old = file::read(dir)?.unwrap_or_default();
    let (mut new, mut fresh) = (old.clone(), stock::arches(cluster));
    let is_current = |arch, pinned| agent::is_current(pinned, cluster, arch);
    fresh.retain(|arch| !(old.agents.get(arch)).is_some_and(|it| is_current(*arch, it)));
    for &arch in &fresh {
        let pinned = agent::pin(graph, dir, cluster, &old, arch)?;
        new.agents.insert(arch, pinned);
    }
    stock::hash_agents(graph, dir, cluster, &mut new)?;
    if new != old {
        if is_locked {
            return refuse("it lacks an agent that user data names");
        }
        for arch in fresh {
            agent::vendor(graph, dir, arch, new.agent(arch)?)?;
        }
        file::write(dir, &new)?;
        agent::tidy(dir, &new);
        new.changes = changes::between(&old, &new);
    }
    Ok(new)
}

fn refuse(reason: &str) -> Result<Lock> {
    bail!(
        "kbuild.lock must change ({reason}), and --locked forbids that; run `kbuild lock` and commit the result"
    )
}

/// Locks the folder, not the file, which is replaced and may not exist yet.
fn take_turn(graph: &Graph, dir: &Path) -> Result<File> {
    let folder = fs_err::File::open(dir)?.into_file();
    // Where the file system has no locks, the write is still atomic.
    if let Err(TryLockError::WouldBlock) = folder.try_lock() {
        let label = "Waiting for another kbuild to finish with kbuild.lock";
        let _task = graph.progress().task(label, 0, kbuild_store::Unit::Items);
        folder.lock()?;
    }
    Ok(folder)
}

struct Job<'a> {
    graph: &'a Graph,
    dir: &'a Path,
    cluster: &'a Cluster,
    options: &'a Options,
    ask_cache: &'a dyn Fn(&[Input]) -> Result<()>,
    asked: Asked<'a>,
}

impl Job<'_> {
    fn rewrite(&self) -> Result<Lock> {
        let found = file::read(self.dir)?;
        let old = found.clone().unwrap_or_default();
        self.check_names(&old)?;
        let mut new = Lock {
            accounts: old.accounts.clone(),
            ..Lock::default()
        };
        let downloader = Downloader::new(self.graph, self.options.offline);
        let mut loader = Loader::new(self.graph, &downloader, self.cluster);
        let (update, offline) = (self.options.update.as_deref(), self.options.offline);
        let containers = Containers {
            graph: self.graph,
            downloader: &downloader,
            offline,
        };
        for (name, request) in &self.asked.requests {
            let packages = self.choose(&mut loader, name, old.images.get(*name), request)?;
            let image = self.cluster.images.get(*name);
            let image = image.with_context(|| format!("there is no image {name}"))?;
            let locked = LockedImage {
                request: request.clone(),
                files: files::pin(&downloader, image, [&old, &new])?,
                containers: containers.pin(image, [&old, &new], update)?,
                kubernetes: lagging::pin(self.graph, self.cluster, image, &old, self.options)?,
                packages,
            };
            new.images.insert((*name).to_owned(), locked);
        }
        new.programs = self
            .asked
            .programs
            .choose(self.graph, &old, update, offline)?;
        let fresh_agents = self.pin_agents(&old, &mut new)?;
        stock::hash_agents(self.graph, self.dir, self.cluster, &mut new)?;
        if self.options.locked && new != old {
            return refuse("--update found something to change");
        }
        for (name, image) in &new.images {
            if old.images.get(name).map(|old| &old.packages) != Some(&image.packages) {
                self.pin_accounts(&downloader, name, &image.packages, &mut new.accounts)?;
            }
        }
        if self.options.locked {
            return Ok(new);
        }
        for arch in fresh_agents {
            agent::vendor(self.graph, self.dir, arch, new.agent(arch)?)?;
        }
        if found.as_ref() != Some(&new) {
            file::write(self.dir, &new)?;
            agent::tidy(self.dir, &new);
            new.changes = changes::between(&old, &new);
        }
        Ok(new)
    }

    fn choose(
        &self,
        loader: &mut Loader,
        image: &str,
        old: Option<&LockedImage>,
        request: &Request,
    ) -> Result<Vec<LockedPackage>> {
        let renew = match &self.options.update {
            Some(names) if names.is_empty() || names.iter().any(|n| n == image && n != AGENT) => {
                Renew::All
            }
            names => {
                let locked = old.iter().flat_map(|old| &old.packages).map(|p| &p.name);
                let named = locked.filter(|name| names.iter().flatten().any(|n| n == *name));
                Renew::Packages(named.map(String::as_str).collect())
            }
        };
        let unrenewed = old.filter(|_| renew.is_nothing());
        if let Some(packages) = unrenewed.and_then(|old| resolve::within(old, request)) {
            return Ok(packages);
        }
        resolve::against(&loader.load(request)?, old, request, &renew)
            .with_context(|| format!("cannot choose the packages of image {image}"))
    }

    fn pin_accounts(
        &self,
        downloader: &Downloader,
        image: &str,
        packages: &[LockedPackage],
        ids: &mut AccountIds,
    ) -> Result<()> {
        let names: Vec<_> = packages.iter().map(|package| &*package.name).collect();
        let makers: Vec<_> = packages
            .iter()
            .filter(|p| may_declare_accounts(p))
            .collect();
        let inputs = makers.iter().map(|p| Input::Download(p.checksum()));
        (self.ask_cache)(&Vec::from_iter(inputs))?;
        let blobs = super::download(downloader, self.cluster, &makers)?;
        let debs: Vec<_> = makers
            .iter()
            .map(|package| &*package.name)
            .zip(blobs)
            .collect();
        crate::image::pin_accounts(self.graph, self.cluster, image, &names, &debs, ids)
    }

    /// Gives the architectures whose agent was taken anew.
    fn pin_agents(&self, old: &Lock, new: &mut Lock) -> Result<Vec<Arch>> {
        let update = self.options.update.as_deref();
        let is_named = update.is_some_and(|names| names.iter().any(|name| name == AGENT));
        let is_renewed = is_named || update == Some(&[]);
        let mut fresh = Vec::new();
        let mut failure = None;
        for arch in self.asked.arches() {
            let kept = old.agents.get(&arch).cloned();
            let kept = kept.filter(|pinned| agent::is_current(pinned, self.cluster, arch));
            let pinned = match kept {
                Some(kept) if !is_renewed => kept,
                kept => match (
                    agent::pin(self.graph, self.dir, self.cluster, new, arch),
                    kept,
                ) {
                    (Ok(pinned), _) => {
                        fresh.push(arch);
                        pinned
                    }
                    // A colleague's machine may have pinned what this one cannot build.
                    (Err(error), Some(kept)) if !error.is::<kbuild_store::Error>() => {
                        let warning = format!("keeping the pinned agent for {arch}");
                        self.graph.progress().warn(&warning);
                        failure = Some(error);
                        kept
                    }
                    (Err(error), _) => return Err(error),
                },
            };
            new.agents.insert(arch, pinned);
        }
        match failure {
            Some(error) if is_named && fresh.is_empty() => Err(error),
            _ => Ok(fresh),
        }
    }

    fn check_names(&self, old: &Lock) -> Result<()> {
        let locked = old.images.values().flat_map(|image| &image.packages);
        let requested = self
            .asked
            .requests
            .iter()
            .flat_map(|(_, request)| &request.packages);
        let mut known: Vec<_> = locked
            .map(|p| &p.name)
            .chain(requested)
            .map(String::as_str)
            .collect();
        known.extend(
            self.asked
                .requests
                .iter()
                .map(|(image, _)| *image)
                .chain([AGENT]),
        );
        for product in self.asked.programs.arches.keys() {
            known.extend([product.name(), Product::Kubernetes.name()]);
        }
        let mut names = self.options.update.iter().flatten();
        let is_container = |name: &str| {
            let is_locked =
                |it: Reference| old.images.values().any(|i| i.containers.contains_key(&it));
            name.parse().is_ok_and(is_locked)
        };
        let Some(name) = names.find(|name| !known.contains(&name.as_str()) && !is_container(name))
        else {
            return Ok(());
        };
        let remedy = match resolve::suggestion(name, known.into_iter()) {
            Some(near) => format!("did you mean {near}?"),
            None => {
                "name a locked package or container image, an image, `kubernetes`, `coredns` or `agent`".to_owned()
            }
        };
        Err(UnknownName(format!("kbuild.lock has nothing called {name:?}; {remedy}")).into())
    }
}

fn may_declare_accounts(package: &LockedPackage) -> bool {
    let fields = [&package.pre_depends, &package.depends];
    let relations = fields
        .into_iter()
        .flat_map(|field| clauses(field))
        .flatten()
        .flatten();
    let mut names = relations
        .map(|relation| relation.name)
        .chain([&*package.name]);
    names.any(|name| ACCOUNT_MAKERS.contains(&name))
}
