//! Which source and version of each product the lock is to hold.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use kbuild_images::Arch;
use kbuild_images::debian::Version;
use kbuild_store::Graph;
use kbuild_store::download::Downloader;

use super::{Conda, Lock, LockedProduct, Product, Unserved, is_release_of, is_unserved, release};
use crate::cluster::{Cluster, KubernetesSource as Source, KubernetesVersion};

/// What the spec asks of the products.
pub struct Wish<'a> {
    pub cluster: &'a Cluster,
    /// An image's, in place of `cluster.kubernetes`.
    pub own_version: Option<KubernetesVersion>,
    /// Of the images that hold each.
    pub arches: BTreeMap<Product, BTreeSet<Arch>>,
}

impl Wish<'_> {
    /// Why `lock` does not fit, if it does not.
    pub fn mismatch(&self, lock: &Lock) -> Option<String> {
        let fits = |product: &Product| match lock.programs.get(product) {
            Some(locked) => self.is_met_by(*product, locked),
            None => !self.arches.contains_key(product) || product.is_optional(),
        };
        let unfit = Product::ALL.into_iter().find(|product| !fits(product))?;
        let name = unfit.name();
        Some(format!(
            "the spec asks for another version, source or architecture of {name}"
        ))
    }

    /// What the lock is to hold. `update` is as in [`crate::lock::Options`].
    pub fn choose(
        &self,
        graph: &Graph,
        old: &Lock,
        update: Option<&[String]>,
        offline: bool,
    ) -> Result<BTreeMap<Product, LockedProduct>> {
        let mut chosen = BTreeMap::new();
        let mut sources = Sources {
            graph,
            downloader: Downloader::new(graph, offline),
            conda: Conda::new(graph),
        };
        for (&product, arches) in &self.arches {
            let name = product.name();
            let is_named = |n: &String| n == name || product.is_kubernetes() && n == "kubernetes";
            let renews = update.is_some_and(|n| n.is_empty() || n.iter().any(is_named));
            let is_new_kubeadm =
                chosen.get(&Product::Kubeadm) != old.programs.get(&Product::Kubeadm);
            let mut old = old.programs.get(&product).cloned();
            let was_locked = old.is_some();
            // Otherwise any change of the lock could add it to an image.
            if product.is_optional() && !was_locked && (offline || !renews && !is_new_kubeadm) {
                continue;
            }
            old.take_if(|old| !self.allows(product, &old.version));
            if let Some(old) = &mut old {
                old.files.retain(|arch, _| arches.contains(arch));
            }
            let kept = old.clone().filter(|old| self.is_met_by(product, old));
            let locked = match kept {
                Some(kept) if !renews => kept,
                Some(kept) if offline => keep(graph, name, kept, "--offline was given"),
                None if offline => bail!(
                    "{name} is not locked as the spec asks, and --offline forbids looking for it; \
                     run `kbuild lock` without --offline first"
                ),
                kept => match (self.find(&mut sources, product, old.as_ref(), renews), kept) {
                    (Ok(found), Some(kept)) if Version(&found.version) < Version(&kept.version) => {
                        let reason = format!("{} has only {}", found.source, found.version);
                        keep(graph, name, kept, &reason)
                    }
                    (Err(error), None) if product.is_optional() && error.is::<Unserved>() => {
                        graph
                            .progress()
                            .warn(&format!("images go without {name}, as {error}"));
                        continue;
                    }
                    (found, _) => found?,
                },
            };
            chosen.insert(product, locked);
        }
        Ok(chosen)
    }

    fn asked(&self) -> Option<KubernetesVersion> {
        (self.own_version).or(self.cluster.kubernetes.as_ref().map(|k| k.version))
    }

    pub fn allows(&self, product: Product, version: &str) -> bool {
        let asked = self.asked();
        match product {
            Product::Coredns | Product::Etcd => true,
            Product::Crictl => asked.is_some_and(|it| is_release_of(series_of(it), version)),
            _ => asked.is_some_and(|asked| is_release_of(asked, version)),
        }
    }

    fn is_met_by(&self, product: Product, locked: &LockedProduct) -> bool {
        self.allows(product, &locked.version)
            && self.cluster.sources.kubernetes.contains(&locked.source)
            && locked
                .files
                .keys()
                .eq(self.arches.get(&product).into_iter().flatten())
    }

    /// Asks the sources in turn. Unless it `renews`, what still fits of `old` stays.
    fn find(
        &self,
        sources: &mut Sources,
        product: Product,
        old: Option<&LockedProduct>,
        renews: bool,
    ) -> Result<LockedProduct> {
        let name = product.name();
        let asked = self
            .asked()
            .context("the spec has no `cluster.kubernetes`")?;
        let staying = old.filter(|_| !renews);
        let mut order = self.cluster.sources.kubernetes.clone();
        // conda-forge has no crictl, and an etcd that is no longer kept up.
        let is_release_only = matches!(product, Product::Crictl | Product::Etcd);
        order.retain(|source| !is_release_only || *source == Source::Release);
        order.sort_by_key(|source| staying.is_none_or(|old| old.source != *source));
        let mut causes = Vec::new();
        for source in order {
            // The sources have few versions of CoreDNS in common.
            let version = staying.filter(|old| product.is_kubernetes() || old.source == source);
            let query = Query {
                product,
                source,
                asked,
                version: version.map(|old| old.version.clone()),
                old: old.filter(|old| old.source == source),
                renews,
            };
            match sources.pin(query, &self.arches[&product]) {
                Ok(locked) => {
                    for cause in causes {
                        let warning = format!("taking {name} from {source}, and not from {cause}");
                        sources.graph.progress().warn(&warning);
                    }
                    return Ok(locked);
                }
                Err(error) if is_unserved(&error) => causes.push(format!("{source}: {error}")),
                Err(error) => return Err(error.context(format!("cannot lock {name}"))),
            }
        }
        let remedy = match staying {
            Some(old) => format!(
                "to leave {}, run `kbuild lock --update {name}`",
                old.version
            ),
            None if product.is_optional() => format!(
                "to add it, have \"release\" in `sources.kubernetes` and run `kbuild lock --update {name}`"
            ),
            None if is_release_only => "it comes from \"release\" in `sources.kubernetes`".into(),
            None if self.own_version.is_some() => {
                format!("check the image's `kubernetes` ({asked}) and `sources.kubernetes`")
            }
            None => format!("check `cluster.kubernetes` ({asked}) and `sources.kubernetes`"),
        };
        causes.push(remedy);
        bail!(Unserved(format!(
            "no source has {name}:\n{}",
            causes.join("\n")
        )))
    }
}

fn series_of(version: KubernetesVersion) -> KubernetesVersion {
    KubernetesVersion {
        patch: None,
        ..version
    }
}

fn keep(graph: &Graph, name: &str, kept: LockedProduct, reason: &str) -> LockedProduct {
    let warning = format!("keeping {name} {}: {reason}", kept.version);
    graph.progress().warn(&warning);
    kept
}

struct Query<'a> {
    product: Product,
    source: Source,
    asked: KubernetesVersion,
    /// When absent, the newest that goes with `asked`.
    version: Option<String>,
    old: Option<&'a LockedProduct>,
    renews: bool,
}

struct Sources<'a> {
    graph: &'a Graph,
    downloader: Downloader<'a>,
    conda: Conda<'a>,
}

impl Sources<'_> {
    fn pin(&mut self, query: Query, arches: &BTreeSet<Arch>) -> Result<LockedProduct> {
        let Query {
            product,
            source,
            asked,
            ..
        } = query;
        let mut version = match (query.version, source) {
            (None, Source::Release) => Some(release::newest(&self.downloader, product, asked)?),
            (version, _) => version,
        };
        let mut files = BTreeMap::new();
        for &arch in arches {
            // A release never changes, but conda-forge builds a version again.
            let is_final = source == Source::Release || !query.renews;
            let old = query
                .old
                .filter(|old| is_final && Some(&old.version) == version.as_ref());
            let found = match (old.and_then(|old| old.files.get(&arch)), source, &version) {
                (Some(known), ..) => known.clone(),
                (None, Source::Release, Some(version)) => {
                    release::pin(&self.downloader, product, version, arch)?
                }
                (None, ..) => {
                    let series = product.is_kubernetes().then(|| asked.to_string());
                    let like = version.as_deref().or(series.as_deref());
                    let (found, files) = self.conda.pin(product, like, arch)?;
                    version = Some(found);
                    files
                }
            };
            files.insert(arch, found);
        }
        let version = version.unwrap_or_default();
        ensure!(
            !product.is_kubernetes() || is_release_of(asked, &version),
            Unserved(format!(
                "it offers {version:?}, which is no release of {asked}"
            ))
        );
        Ok(LockedProduct {
            source,
            version,
            files,
        })
    }
}
