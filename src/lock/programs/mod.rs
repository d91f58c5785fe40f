//! Kubernetes, CoreDNS, crictl and etcd: inputs that come from their release sites or from conda-forge.
//!
//! A product has one source and one version, whatever the images and their architectures. Only
//! an image that lags has a Kubernetes of its own.

mod choose;
mod conda;
mod release;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use kbuild_images::Arch;
use kbuild_images::install::Programs;
use kbuild_store::download::{Checksum, Downloader, Sha256, Unavailable, Wanted};
use kbuild_store::{Blob, Graph, Store};
use serde::{Deserialize, Deserializer, Serialize, de};

use super::Lock;
use crate::cluster::{Cluster, Image, KubernetesSource as Source, KubernetesVersion};
pub(super) use choose::Wish;
use conda::Conda;
pub use conda::client as conda_client;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Product {
    Kubernetes,
    Coredns,
    /// The part of Kubernetes that a node needs when kubeadm runs the rest as pods.
    Kubeadm,
    Crictl,
    /// For stock images. kbuild's own have Debian's.
    Etcd,
}

impl Product {
    pub const ALL: [Self; 5] = [
        Self::Kubernetes,
        Self::Coredns,
        Self::Kubeadm,
        Self::Crictl,
        Self::Etcd,
    ];

    /// Those that `image` holds.
    pub fn of(image: &Image) -> &'static [Self] {
        if image.has_kubernetes() {
            &[Self::Kubernetes, Self::Coredns]
        } else if image.has_kubeadm() {
            &[Self::Kubeadm, Self::Crictl]
        } else {
            &[]
        }
    }

    /// Whether its version is one of Kubernetes'.
    fn is_kubernetes(self) -> bool {
        matches!(self, Self::Kubernetes | Self::Kubeadm)
    }

    /// Whether an image goes without it when no source has it.
    fn is_optional(self) -> bool {
        self == Self::Crictl
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Kubernetes => "kubernetes",
            Self::Coredns => "coredns",
            Self::Kubeadm => "kubeadm",
            Self::Crictl => "crictl",
            Self::Etcd => "etcd",
        }
    }

    /// Its conda packages, and the programs that images take from each.
    fn parts(self) -> &'static [(&'static str, &'static [&'static str])] {
        match self {
            Self::Kubernetes => &[
                (
                    "kubernetes-server",
                    &[
                        "kube-apiserver",
                        "kube-controller-manager",
                        "kube-scheduler",
                    ],
                ),
                ("kubernetes-node", &["kube-proxy", "kubelet"]),
                ("kubernetes-client", &["kubectl"]),
            ],
            Self::Coredns => &[("coredns", &["coredns"])],
            Self::Kubeadm => &[
                ("kubernetes-node", &["kubeadm", "kubelet"]),
                ("kubernetes-client", &["kubectl"]),
            ],
            Self::Crictl => &[("cri-tools", &["crictl"])],
            Self::Etcd => &[("etcd", &["etcd", "etcdctl"])],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LockedProduct {
    #[serde(deserialize_with = "source_by_name")]
    pub source: Source,
    pub version: String,
    pub(super) files: BTreeMap<Arch, Vec<LockedFile>>,
}

fn source_by_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Source, D::Error> {
    let name = String::deserialize(deserializer)?;
    name.parse().map_err(de::Error::custom)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct LockedFile {
    /// Below the root of the release site or the channel.
    path: String,
    size: u64,
    pub sha256: Sha256,
    programs: Vec<String>,
}

impl LockedFile {
    fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    fn checksum(&self) -> Checksum {
        Checksum {
            sha256: self.sha256,
            size: self.size,
        }
    }
}

/// This source cannot serve, but the next one may.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Unserved(String);

fn is_unserved(error: &anyhow::Error) -> bool {
    error.is::<Unserved>() || error.is::<Unavailable>()
}

/// Those that the cluster's images hold, or that its stock images fetch.
pub fn products(cluster: &Cluster) -> BTreeSet<Product> {
    let held = cluster.images.values().flat_map(Product::of).copied();
    let fetched = (cluster.stock_pools()).flat_map(|(pool, _)| super::stock::products(pool));
    held.chain(fetched).collect()
}

impl Lock {
    /// Whether a build would stop without a conda client. This writes nothing.
    pub fn needs_conda(&self, cluster: &Cluster, store: Option<&Store>) -> bool {
        let sources = &cluster.sources.kubernetes;
        let is_stored = |file: &LockedFile| {
            let record =
                (store.zip(file.checksum().key().ok())).and_then(|(it, key)| it.record(key));
            (store.zip(record))
                .is_some_and(|(it, record)| record.objects.iter().all(|&one| it.contains(one)))
        };
        let is_to_fetch = |locked: &LockedProduct| {
            locked.source == Source::CondaForge && !locked.files.values().flatten().all(is_stored)
        };
        products(cluster).into_iter().any(|product| {
            match (self.programs.get(&product)).filter(|it| sources.contains(&it.source)) {
                Some(locked) => is_to_fetch(locked),
                None => !product.is_optional() && !sources.contains(&Source::Release),
            }
        })
    }

    /// The downloads that hold `products` for `arch`.
    pub fn programs(&self, products: &[Product], arch: Arch) -> Vec<Programs> {
        let describe = |(product, locked, file): (Product, &LockedProduct, &LockedFile)| Programs {
            product: product.name().to_owned(),
            version: locked.version.clone(),
            file_name: file.name().to_owned(),
            sha256: file.sha256.to_string(),
            names: file.programs.clone(),
        };
        self.program_files(products, arch).map(describe).collect()
    }

    /// Of the Kubernetes in `image`, with its patch number.
    pub fn kubernetes_version(&self, image: &Image) -> Option<&str> {
        let product = Product::of(image).iter().find(|it| it.is_kubernetes())?;
        let own = self.own_kubernetes(&image.name);
        Some(&own.or(self.programs.get(product))?.version)
    }

    pub(super) fn program_checksums(
        &self,
        products: &[Product],
        arch: Arch,
    ) -> impl Iterator<Item = Checksum> {
        (self.program_files(products, arch)).map(|(_, _, file)| file.checksum())
    }

    fn program_files(
        &self,
        products: &[Product],
        arch: Arch,
    ) -> impl Iterator<Item = (Product, &LockedProduct, &LockedFile)> {
        let held = (self.programs.iter()).filter(|(product, _)| products.contains(product));
        held.flat_map(move |(&product, locked)| {
            let files = locked.files.get(&arch).into_iter().flatten();
            files.map(move |file| (product, locked, file))
        })
    }
}

/// One object for each of [`Lock::programs`], in their order.
pub fn fetch(
    graph: &Graph,
    lock: &Lock,
    products: &[Product],
    arch: Arch,
    offline: bool,
) -> Result<Vec<Blob>> {
    let downloader = Downloader::new(graph, offline);
    let mut conda = Conda::new(graph);
    let mut wanted = Vec::new();
    let mut from_conda = Vec::new();
    for (product, locked, file) in lock.program_files(products, arch) {
        let mut addresses = Vec::new();
        match locked.source {
            Source::Release => addresses.push(release::site(product)?.join(&file.path)),
            Source::CondaForge if offline || downloader.lookup(file.checksum())?.is_some() => {}
            Source::CondaForge => from_conda.push(file),
        }
        wanted.push(Wanted {
            name: file.name().to_owned(),
            checksum: file.checksum(),
            addresses,
        });
    }
    let fetched = (conda.fetch(&downloader, arch, &from_conda))
        .and_then(|()| downloader.fetch_all("program", &wanted));
    match fetched {
        Err(error) if is_unserved(&error) => {
            let locked = products.iter().filter(|it| lock.programs.contains_key(it));
            bail!(
                "cannot get the programs that kbuild.lock pins: {error}\n\
                 try again, or choose anew with `kbuild lock --update {}`",
                Vec::from_iter(locked.map(|it| it.name())).join(" ")
            )
        }
        fetched => fetched,
    }
}

pub(super) fn is_release_of(asked: KubernetesVersion, version: &str) -> bool {
    version.parse().is_ok_and(|found: KubernetesVersion| {
        let patch = asked.patch.or(found.patch);
        patch.is_some() && found == KubernetesVersion { patch, ..asked }
    })
}
