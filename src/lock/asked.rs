//! What the spec asks of the lock, and whether a lock gives it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kbuild_images::Arch;
use kbuild_store::Digest;

use super::containers;
use super::model::{LockedImage, Request};
use super::programs::{Product, Wish};
use super::resolve;
use super::{ImageNeeds, Lock, Needs, agent, files, lagging, mirrors, stock};
use crate::cluster::Cluster;

/// Why `lock` does not fit the spec, if it does not.
pub fn mismatch(cluster: &Cluster, needs: &Needs, lock: &Lock) -> Result<Option<String>> {
    Ok(Asked::new(cluster, needs)?.mismatch(lock))
}

/// All that the spec asks of the lock.
pub(super) struct Asked<'a> {
    cluster: &'a Cluster,
    pub requests: Vec<(&'a str, Request)>,
    pub programs: Wish<'a>,
}

impl<'a> Asked<'a> {
    pub fn new(cluster: &'a Cluster, needs: &'a Needs) -> Result<Self> {
        let requests = needs.images.iter();
        let requests = requests.map(|(name, image)| Ok((name.as_str(), request(cluster, image)?)));
        let mut arches: BTreeMap<Product, BTreeSet<Arch>> = BTreeMap::new();
        for (name, image) in &needs.images {
            let lags =
                (cluster.images.get(name.as_str())).is_some_and(|it| it.kubernetes.is_some());
            for &product in image
                .products
                .iter()
                .filter(|it| !lags || **it != Product::Kubernetes)
            {
                arches.entry(product).or_default().insert(image.arch);
            }
        }
        for (pool, own) in cluster.stock_pools() {
            for product in stock::products(pool) {
                arches.entry(product).or_default().insert(own.arch);
            }
        }
        Ok(Self {
            cluster,
            requests: requests.collect::<Result<_>>()?,
            programs: Wish {
                cluster,
                own_version: None,
                arches,
            },
        })
    }

    pub fn arches(&self) -> BTreeSet<Arch> {
        let of_images = self.requests.iter().map(|(_, r)| r.arch);
        of_images.chain(stock::arches(self.cluster)).collect()
    }

    pub fn mismatch(&self, lock: &Lock) -> Option<String> {
        for (name, request) in &self.requests {
            let has_additions = |old: &LockedImage| {
                let image = self.cluster.images.get(*name);
                image.is_some_and(|image| {
                    files::are_pinned(image, &old.files).unwrap_or(false)
                        && containers::are_pinned(image, &old.containers).unwrap_or(false)
                })
            };
            let has_version = |old: &LockedImage| {
                let image = self.cluster.images.get(*name);
                image.is_some_and(|image| lagging::is_pinned(self.cluster, image, old))
            };
            let reason = match lock.images.get(*name) {
                None => "is not in it",
                Some(old) if old.request != *request => "asks for other packages or repositories",
                Some(old) if resolve::within(old, request).is_none() => "lacks packages in it",
                Some(old) if !has_additions(old) => "asks for other URL files or container images",
                Some(old) if !has_version(old) => {
                    "asks for another version or source of kubernetes"
                }
                Some(_) => continue,
            };
            return Some(format!("image {name} {reason}"));
        }
        if lock.images.len() != self.requests.len() {
            return Some("it has an image that the spec has not".to_owned());
        }
        let is_pinned = |arch: &Arch| {
            let is_fetched = stock::arches(self.cluster).contains(arch);
            let pinned = (lock.agents.get(arch)).filter(|it| !is_fetched || it.sha256.is_some());
            pinned.is_some_and(|pinned| agent::is_current(pinned, self.cluster, *arch))
        };
        let unpinned = self.arches().into_iter().find(|arch| !is_pinned(arch));
        unpinned
            .map(|arch| format!("the spec's agent for {arch} is not in it"))
            .or_else(|| self.programs.mismatch(lock))
    }
}

fn request(cluster: &Cluster, image: &ImageNeeds) -> Result<Request> {
    let definition = |name: &String| {
        // The root prints without credentials, so new ones leave the lock alone.
        let (repository, root) = mirrors::repository(cluster, name)?;
        let components: BTreeSet<_> = repository.components.iter().collect();
        let json = serde_json::to_vec(&(root.to_string(), &repository.suite, components))?;
        Ok((name.clone(), Digest::of(&json).short()))
    };
    Ok(Request {
        base: image.base.clone(),
        arch: image.arch,
        packages: image.packages.iter().cloned().collect(),
        components: image.components.clone(),
        repositories: image
            .repositories
            .iter()
            .map(definition)
            .collect::<Result<_>>()?,
    })
}
