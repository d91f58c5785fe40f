//! The tables that a spec has once: `[cluster]`, `[network]`, `[sources]`, `[ssh]` and the like.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use kbuild_cache::bucket::Location;
use kbuild_cache::keys::PublicKey;

use super::reader::{At, Field, Place, Table};
use super::values;
use crate::cluster::{
    Account, Address, Arch, Cache, CacheKey, CacheUrl, Cidr, DnsName, Endpoint, Ignition,
    Kubernetes, KubernetesSource, KubernetesVersion, Name, Options, Secrets, Sources, Ssh,
};

pub fn name(cluster: &mut Table) -> Option<Name> {
    let name: At<&str> = cluster.required("name", "\"demo\"")?;
    name.place.check(Name::for_cluster(name.value))
}

/// What `[cluster]` says of Kubernetes. A `has_` field is true even if the value was refused.
pub struct KubernetesKeys<'d> {
    pub place: Place<'d>,
    pub has_version: bool,
    pub has_endpoint: bool,
    pub endpoint: Option<At<'d, Endpoint>>,
    pub has_floating_address: bool,
    pub floating_address: Option<IpAddr>,
    pub version: Option<KubernetesVersion>,
    domain: Option<DnsName>,
    extra_names: Vec<Address>,
}

impl<'d> KubernetesKeys<'d> {
    pub fn read(cluster: &mut Table<'d>) -> Self {
        Self {
            place: cluster.place.clone(),
            has_version: cluster.has("kubernetes"),
            has_endpoint: cluster.has("endpoint"),
            version: cluster.optional("kubernetes"),
            endpoint: cluster.optional("endpoint"),
            has_floating_address: cluster.has("floating_address"),
            floating_address: cluster.optional("floating_address"),
            domain: cluster
                .or_parse("domain", "cluster.local")
                .map(|domain| domain.value),
            extra_names: cluster.or_default("extra_names"),
        }
    }

    pub fn finish(
        self,
        endpoint: Option<Endpoint>,
        ranges: &Ranges,
        options: Options,
    ) -> Option<Kubernetes> {
        Some(Kubernetes {
            version: self.version?,
            endpoint,
            floating_address: self.floating_address,
            pods: ranges.pods.as_ref()?.value,
            services: ranges.services.as_ref()?.value,
            domain: self.domain?,
            extra_names: self.extra_names.into_iter().collect(),
            options,
        })
    }
}

/// `pods` and `services` have defaults, so they are absent only if they were refused.
pub struct Ranges<'d> {
    /// True even if the value was refused.
    pub has_nodes: bool,
    pub nodes: Option<At<'d, Cidr>>,
    pub pods: Option<At<'d, Cidr>>,
    pub services: Option<At<'d, Cidr>>,
}

pub const DEFAULT_PODS: &str = "10.244.0.0/16";
pub const DEFAULT_SERVICES: &str = "10.96.0.0/12";

pub fn ranges<'d>(network: &mut Table<'d>, usual_nodes: Option<&str>) -> Ranges<'d> {
    Ranges {
        has_nodes: network.has("nodes") || usual_nodes.is_some(),
        nodes: match usual_nodes {
            Some(usual) => network.or_parse("nodes", usual),
            None => network.optional("nodes"),
        },
        pods: network.or_parse("pods", DEFAULT_PODS),
        services: network.or_parse("services", DEFAULT_SERVICES),
    }
}

pub fn sources(table: &mut Table) -> Sources {
    let usual_order = vec![KubernetesSource::Release, KubernetesSource::CondaForge];
    Sources {
        debian: table.optional("debian"),
        debian_security: table.optional("debian_security"),
        agent: table.field("agent").and_then(agent).unwrap_or_default(),
        kubernetes: table
            .field("kubernetes")
            .and_then(source_order)
            .unwrap_or(usual_order),
    }
}

fn agent(field: Field) -> Option<BTreeMap<Arch, PathBuf>> {
    if !field.value.is_table() {
        let path: PathBuf = field.read()?;
        return Some(Arch::ALL.map(|arch| (arch, path.clone())).into());
    }
    field.table(|table| {
        let path = |arch: Arch| Some((arch, table.optional(arch.name())?));
        Arch::ALL.into_iter().filter_map(path).collect()
    })
}

fn source_order(field: Field) -> Option<Vec<KubernetesSource>> {
    if field.value.as_array().is_some_and(|items| items.is_empty()) {
        field
            .place
            .refuse("the list is empty", "name `release`, `conda-forge` or both");
    }
    field.read().map(without_repeats)
}

/// Keeps the first of equal items.
pub fn without_repeats<T: Ord + Clone>(mut items: Vec<T>) -> Vec<T> {
    let mut seen = BTreeSet::new();
    items.retain(|item| seen.insert(item.clone()));
    items
}

pub fn ssh(table: &mut Table) -> Ssh {
    Ssh {
        user: table.or("user", Account::root()),
        port: table.field("port").and_then(values::port),
        identity: table.optional("identity"),
        bastion: table.optional("bastion"),
        authorized_keys: without_repeats(table.or_default("authorized_keys")),
    }
}

/// Why no store's client could use `url`.
pub fn flaw_of(url: &CacheUrl) -> Option<String> {
    let error = Location::parse(url, Path::new("/")).err()?;
    Some(format!("this URL names no store: {error}"))
}

/// Specs with a URL or key that is of no use have been valid, so those get only a warning.
pub fn cache(table: &mut Table) -> Cache {
    let url = table.optional("url").map(|At { value, place }| {
        if let Some(cause) = flaw_of(&value) {
            place.warn(cause, "correct it, or builds go without the cache");
        }
        value
    });
    let keys: Vec<At<CacheKey>> = table.or_default("trusted_keys");
    for key in (keys.iter()).filter(|key| key.value.parse::<PublicKey>().is_err()) {
        key.place.warn(
            "this is not a signing key's public half, so it vouches for nothing",
            "paste the \"kbuild-ed25519:…\" line that `kbuild cache keygen` printed",
        );
    }
    Cache {
        url,
        trusted_keys: without_repeats(keys.into_iter().map(|key| key.value).collect()),
    }
}

pub fn secrets(table: &mut Table) -> Secrets {
    Secrets {
        recipients: without_repeats(table.or_default("recipients")),
    }
}

pub fn ignition(table: &mut Table) -> Ignition {
    Ignition {
        version: table.or_default("version"),
    }
}
