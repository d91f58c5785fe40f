//! The cluster model: what a valid spec means, as plain values.
//!
//! Defaults are filled in and maps are sorted, so comments, key order and written-out defaults leave
//! no trace. Only [`crate::spec`] makes a [`Cluster`], and every name in one refers to something that
//! is there. Serialising a part of it leaves out each [`Origin`], so the result is fit to hash.

mod bootstrap;
mod config;
mod dns;
mod environment;
mod flags;
mod keys;
mod machines;
mod metal;
mod names;
mod network;
mod node;
mod options;
mod pace;
mod platform;
mod pull;
mod sources;
mod text;
mod user_data;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

pub use kbuild_agent::config::Probe;
pub use kbuild_images::Arch;
use serde::Serialize;

pub use bootstrap::{Bootstrap, PinnedProgram, STOCK_BIN};
pub use config::{
    Assignment, Body, Check, Config, Content, Entry, Said, Setting, UnitChoice, User,
};
pub use dns::{DnsSettings, ServerAddress, Updates, is_within};
pub use environment::{BucketUrl, Environment, Hub, Sibling, Terraform};
pub use flags::{Component, FlagValue, Flags};
pub use keys::{CacheKey, Recipient, SshKey, holds_private_key};
pub use machines::{Controller, Machines, Managed};
pub use metal::{BmcUrl, BondMode, DiskChoice, Idle, Mac, Metal};
pub use names::{File, Mode, NodePath, Origin, Owner, SecretName, Sysctl, UnitName, UrlFile, Word};
pub use network::{Address, Bastion, Cidr, DnsName, Endpoint};
pub use node::{Effect, KubernetesVersion, Label, LabelValue, Role, Taint};
pub use options::{Manifest, Oidc, Options, Proxy};
pub use pace::{MaxSurge, MaxUnavailable, Replacing, Span, Update};
pub use platform::{ForeignName, Placement, Platform, Site, Target};
pub use pull::{Count, NamePattern, Pull, Pulling, Region, StoreEndpoint};
pub use sources::{
    Base, CacheUrl, IgnitionVersion, KernelArg, KubernetesSource, MirrorUrl, Package, Size, Suite,
};
pub(crate) use text::choice;
pub use text::{Account, Invalid, Name, is_word, nearest, one_of};
pub use user_data::{Format, OwnUserData, UserPart};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cluster {
    pub name: Name,
    /// There whenever a pool has a Kubernetes role.
    pub kubernetes: Option<Kubernetes>,
    pub network: Network,
    pub sources: Sources,
    pub repositories: BTreeMap<Name, Repository>,
    pub ssh: Ssh,
    pub cache: Cache,
    /// There whenever a pool pulls.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pull: Option<Pull>,
    /// There whenever a pool is managed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machines: Option<Machines>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cloud: Option<crate::cloud::Cloud>,
    #[serde(skip_serializing_if = "crate::cloud::Dns::is_empty")]
    pub dns: crate::cloud::Dns,
    pub secrets: Secrets,
    pub ignition: Ignition,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub environment: Option<Environment>,
    #[serde(skip_serializing_if = "Terraform::is_empty")]
    pub terraform: Terraform,
    pub images: BTreeMap<Name, Image>,
    pub pools: BTreeMap<Name, Pool>,
    /// Where images are published.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sites: BTreeMap<Target, Site>,
}

impl Cluster {
    pub fn has_etcd_pool(&self) -> bool {
        self.pools.values().any(|pool| pool.role == Role::Etcd)
    }

    /// Every listed host, by pool and then by name.
    pub fn hosts(&self) -> impl Iterator<Item = (&Pool, &Host)> {
        let pools = self.pools.values();
        pools.flat_map(|pool| pool.hosts.values().map(move |host| (pool, host)))
    }

    /// Every listed machine, and why it does not count, if it does not.
    pub fn listed(&self) -> impl Iterator<Item = (&Pool, &Host, Option<Idle>)> {
        self.pools.values().flat_map(|pool| {
            let hosts = pool.hosts.values().map(move |host| (pool, host, None));
            hosts.chain((pool.idle.values()).map(move |(why, host)| (pool, host, Some(*why))))
        })
    }

    pub fn pulling_pools(&self) -> impl Iterator<Item = (&Pool, &Pulling)> {
        (self.pools.values()).filter_map(|pool| Some((pool, pool.pulling.as_ref()?)))
    }

    pub fn stock_pools(&self) -> impl Iterator<Item = (&Pool, &Bootstrap)> {
        (self.pools.values()).filter_map(|pool| Some((pool, pool.bootstrap.as_ref()?)))
    }

    pub fn managed_pools(&self) -> impl Iterator<Item = (&Pool, &Managed)> {
        (self.pools.values()).filter_map(|pool| Some((pool, pool.managed.as_ref()?)))
    }

    pub fn sites_of(&self, image: &str) -> impl Iterator<Item = (&Target, &Site)> {
        (self.sites.iter()).filter(move |(_, site)| site.images.contains(image))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Kubernetes {
    pub version: KubernetesVersion,
    /// Absent only while no pool with a Kubernetes role has a listed host.
    pub endpoint: Option<Endpoint>,
    /// One control-plane host holds it at a time. Those are all listed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub floating_address: Option<IpAddr>,
    pub pods: Cidr,
    pub services: Cidr,
    pub domain: DnsName,
    /// More names for the API server's certificate.
    pub extra_names: BTreeSet<Address>,
    pub options: Options,
}

impl Kubernetes {
    /// Whether the endpoint is the floating address, or a name, which is taken to lead there.
    pub fn endpoint_floats(&self) -> bool {
        let both = self.endpoint.as_ref().zip(self.floating_address);
        both.is_some_and(|(endpoint, floating)| endpoint.host.ip().is_none_or(|ip| ip == floating))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Network {
    pub nodes: Option<Cidr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Sources {
    pub debian: Option<MirrorUrl>,
    pub debian_security: Option<MirrorUrl>,
    /// As written, so relative to the spec's folder. A lone path stands under every architecture.
    pub agent: BTreeMap<Arch, PathBuf>,
    /// In order of preference; never empty.
    pub kubernetes: Vec<KubernetesSource>,
}

/// A signed Debian repository of the user's own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Repository {
    pub url: MirrorUrl,
    pub suite: Suite,
    /// Empty exactly when the repository is flat.
    pub components: Vec<String>,
    /// The OpenPGP key file, armoured or not.
    pub key: Arc<[u8]>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Ssh {
    pub user: Account,
    /// When absent, the user's ssh config decides.
    pub port: Option<u16>,
    /// As written: relative to the spec's folder, unless it is absolute or starts with `~/`.
    pub identity: Option<PathBuf>,
    pub bastion: Option<Bastion>,
    pub authorized_keys: Vec<SshKey>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Cache {
    pub url: Option<CacheUrl>,
    pub trusted_keys: Vec<CacheKey>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Secrets {
    pub recipients: Vec<Recipient>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Ignition {
    pub version: IgnitionVersion,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Image {
    pub name: Name,
    pub base: Base,
    /// Each after those of the user's that it needs.
    pub recipes: Vec<String>,
    /// Those of `recipes` that are the user's own.
    pub own_recipes: BTreeMap<String, Arc<crate::recipe::Recipe>>,
    /// Sorted, with each name once.
    pub packages: Vec<Package>,
    /// Keys of [`Cluster::repositories`].
    pub repositories: BTreeSet<Name>,
    pub arch: Arch,
    pub files: BTreeMap<NodePath, File>,
    /// At other paths than `files`.
    pub url_files: BTreeMap<NodePath, UrlFile>,
    #[serde(flatten)]
    pub additions: crate::recipe::Additions,
    pub kernel_args: Vec<KernelArg>,
    pub slot_size: Size,
    pub disk_size: Option<Size>,
    /// Signing is a later step, so the image's own ID does not depend on this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secure_boot: Option<crate::secure_boot::Certificate>,
    /// In place of the cluster's, for workers that lag.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubernetes: Option<KubernetesVersion>,
}

impl Image {
    pub fn has_recipe(&self, name: &str) -> bool {
        self.recipes.iter().any(|recipe| recipe == name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Pool {
    pub name: Name,
    pub role: Role,
    /// A key of [`Cluster::images`]; absent where the hosts run a system of their own.
    pub image: Option<Name>,
    pub hosts: BTreeMap<Name, Host>,
    /// Listed machines that do not count. They have no config.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub idle: BTreeMap<Name, (Idle, Host)>,
    /// There for a pool whose machines are not listed. It has no `hosts`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pulling: Option<Pulling>,
    /// There for a pool whose machines a controller runs. It has a placement, and no `hosts`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub managed: Option<Managed>,
    /// There for a pool on a platform.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placement: Option<Placement>,
    #[serde(skip_serializing_if = "OwnUserData::is_empty")]
    pub user_data: OwnUserData,
    /// There for a pool that pulls, has no image, and fetches the agent at its first boot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bootstrap: Option<Bootstrap>,
    pub labels: BTreeMap<Label, LabelValue>,
    pub taints: BTreeSet<Taint>,
    pub max_unavailable: MaxUnavailable,
    /// There for a group of the spec's cloud.
    #[serde(flatten)]
    pub replacing: Option<Replacing>,
    /// How long pods are given to leave a node.
    pub drain_timeout: Span,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub puppet: Option<crate::puppet::Puppet>,
    /// What all its hosts share, merged from every layer below the host's.
    pub config: Config,
    /// Lowest first.
    #[serde(skip)]
    pub layers: Vec<Arc<Said>>,
}

impl Pool {
    /// Absent where its hosts are listed.
    pub fn count(&self) -> Option<Count> {
        let pulling = self.pulling.as_ref().map(|it| it.count);
        pulling.or(self.managed.as_ref().map(|it| it.count))
    }

    /// Whether kbuild runs Kubernetes on its hosts. Those with neither an image nor `bootstrap` have
    /// no binaries, and under Cluster API that is kubeadm's job.
    pub fn runs_kubernetes(&self) -> bool {
        let controller = self.managed.as_ref().map(|it| it.controller);
        let has_programs = self.image.is_some() || self.bootstrap.is_some();
        self.role.is_kubernetes() && has_programs && controller != Some(Controller::Capi)
    }

    /// Whether kbuild runs an API server on each of its hosts.
    pub fn runs_control_plane(&self) -> bool {
        self.role == Role::ControlPlane && self.runs_kubernetes()
    }

    /// Whether it is a control plane or etcd whose machines set themselves up.
    pub fn is_pulling_server(&self) -> bool {
        let is_server = matches!(self.role, Role::ControlPlane | Role::Etcd);
        is_server && self.pulling.is_some() && self.runs_kubernetes()
    }

    /// Whether each of its hosts is a Node.
    pub fn has_nodes(&self) -> bool {
        self.role.is_node() && self.runs_kubernetes()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Host {
    /// Unique in the cluster.
    pub name: Name,
    /// An IP address wherever the pool has a Kubernetes role.
    pub address: Address,
    /// Its ssh port: its own, or else [`Ssh::port`].
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Metal::is_empty")]
    pub metal: Metal,
    /// The whole of its config, where that is not the pool's.
    pub config: Option<Box<Config>>,
    #[serde(skip)]
    pub layer: Option<Arc<Said>>,
}
