//! The completed spec: defaults filled in and layers merged, as JSON under the spec's own names.
//!
//! It is a stored format, so it is written out here and does not follow the model's types. Files and
//! commands are named by their hashes, and secrets by their names.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::Result;
use kbuild_store::Digest;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cloud::{Cloud, Ipv6Range, Seat};
use crate::cluster::{
    Cluster, Config, Content, Entry, FlagValue, Flags, Host, Image, MaxUnavailable, Options, Pool,
    Probe, Site, UnitChoice, Updates,
};
use crate::credentials;
use crate::provider::Settings;
use crate::puppet::Puppet;

const FORMAT: u32 = 1;
const WITHHELD: &str = "(withheld)";

pub fn bytes(cluster: &Cluster) -> Result<Vec<u8>> {
    let mut spec = spec(cluster);
    withhold("", &mut spec);
    let whole = json!({ "format": FORMAT, "spec": spec });
    Ok((serde_json::to_string_pretty(&whole)? + "\n").into_bytes())
}

/// Whether a later kbuild wrote `bytes`.
pub fn is_newer(bytes: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Head {
        format: u32,
    }
    serde_json::from_slice::<Head>(bytes).is_ok_and(|head| head.format > FORMAT)
}

/// Users do write passwords into flags, commands and URLs.
fn withhold(name: &str, value: &mut Value) {
    match value {
        Value::String(text) => {
            *text = credentials::without_logins(text);
            if credentials::is_credential(name, text) || credentials::is_in(text) {
                *text = WITHHELD.into();
            }
        }
        Value::Array(items) => {
            // A list of words may have a flag in one item, and its value in the next.
            let mut flag = None;
            for item in items {
                let word = item.as_str().filter(|it| it.starts_with("--"));
                let before = std::mem::replace(&mut flag, word.map(String::from));
                withhold(before.as_deref().unwrap_or(name), item);
            }
        }
        Value::Object(entries) => (entries.iter_mut()).for_each(|(name, it)| withhold(name, it)),
        _ => {}
    }
}

fn table<K: Display, V>(entries: &BTreeMap<K, V>, value: impl Fn(&V) -> Value) -> Value {
    let entries = entries.iter();
    entries
        .map(|(key, it)| (key.to_string(), value(it)))
        .collect()
}

fn texts(items: impl IntoIterator<Item = impl Display>) -> Value {
    items.into_iter().map(|item| item.to_string()).collect()
}

fn text(item: Option<impl Display>) -> Value {
    item.map(|item| item.to_string()).into()
}

fn hash(bytes: &[u8]) -> Value {
    json!({ "blake3": Digest::of(bytes), "size": bytes.len() })
}

/// A controller's keys. No look tells a password in a script or a file, so free text is hashed.
fn settings(settings: &Settings) -> Value {
    fn hash_free_text(name: &str, value: &mut Value) {
        let is_code = name == "content" || name.ends_with("commands");
        match value {
            Value::String(text) if is_code || text.contains(char::is_whitespace) => {
                *value = hash(text.as_bytes());
            }
            Value::Array(items) => items.iter_mut().for_each(|it| hash_free_text(name, it)),
            Value::Object(all) => (all.iter_mut()).for_each(|(name, it)| hash_free_text(name, it)),
            _ => {}
        }
    }
    let mut all = json!(settings);
    hash_free_text("", &mut all);
    all
}

fn probe(probe: &Probe) -> Value {
    match probe {
        Probe::Http(url) => json!({ "http": url.split('?').next() }),
        Probe::Command(words) => json!({ "command": hash(words.join("\0").as_bytes()) }),
    }
}

fn spec(cluster: &Cluster) -> Value {
    let kubernetes = cluster.kubernetes.as_ref();
    json!({
        "cluster": {
            "name": cluster.name,
            "kubernetes": text(kubernetes.map(|it| &it.version)),
            "endpoint": text(kubernetes.and_then(|it| it.endpoint.as_ref())),
            "floating_address": kubernetes.and_then(|it| it.floating_address),
            "domain": kubernetes.map(|it| &it.domain),
            "extra_names": texts(kubernetes.iter().flat_map(|it| &it.extra_names)),
        },
        "network": {
            "nodes": text(cluster.network.nodes),
            "pods": text(kubernetes.map(|it| it.pods)),
            "services": text(kubernetes.map(|it| it.services)),
        },
        "kubernetes": kubernetes.map(|it| options(&it.options)),
        "sources": {
            "debian": cluster.sources.debian,
            "debian_security": cluster.sources.debian_security,
            "agent": table(&cluster.sources.agent, |path| json!(path)),
            "kubernetes": cluster.sources.kubernetes,
        },
        "repositories": table(&cluster.repositories, |it| json!({
            "url": it.url, "suite": it.suite, "components": it.components, "key": hash(&it.key),
        })),
        "ssh": {
            "user": cluster.ssh.user,
            "port": cluster.ssh.port,
            "identity": cluster.ssh.identity,
            "bastion": cluster.ssh.bastion,
            "authorized_keys": cluster.ssh.authorized_keys,
        },
        "cache": { "url": cluster.cache.url, "trusted_keys": cluster.cache.trusted_keys },
        "pull": cluster.pull.as_ref().map(|it| json!({
            "url": it.url,
            "endpoint": it.endpoint,
            "region": it.region,
            "interval": it.interval.to_string(),
        })),
        "machines": cluster.machines.as_ref().map(|it| json!({
            "controller": it.controller,
            "namespace": it.namespace,
            "context": it.context,
            "settings": settings(&it.settings),
            "platforms": table(&it.platforms, settings),
        })),
        "cloud": cluster.cloud.as_ref().map(cloud),
        "dns": dns(&cluster.dns),
        "environment": cluster.environment.as_ref().map(|it| json!({
            "name": it.name,
            "hub": cluster.hub().or(it.is_hub.then_some(cluster)).map(|hub| &hub.name),
        })),
        "terraform": {
            "state": text(cluster.terraform.state.as_ref()),
            "existing_buckets": cluster.terraform.existing_buckets,
            "allowed_accounts": cluster.terraform.allowed_accounts,
        },
        "secrets": { "recipients": cluster.secrets.recipients },
        "ignition": { "version": cluster.ignition.version },
        "providers": table(&cluster.sites, site),
        "images": table(&cluster.images, image),
        "pools": table(&cluster.pools, pool),
    })
}

fn cloud(cloud: &Cloud) -> Value {
    let seat = |seat: &Seat| {
        let volumes = seat.volumes.iter().map(|it| {
            let disk = json!({
                "member": it.member,
                "name": it.name,
                "disk_gib": it.gib,
                "disk_type": it.disk_type,
                "disk_iops": it.iops,
                "disk_throughput": it.throughput,
                "disk_encrypted": it.encrypted,
                "disk_key": it.key,
            });
            (it.etcd.name(), disk)
        });
        let etcd = Value::from_iter(volumes);
        let facts = json!({ "subnet": seat.subnet, "zone": seat.zone, "address": seat.address, "etcd": etcd });
        (seat.name.to_string(), facts)
    };
    json!({
        "platform": cloud.platform,
        "name": cloud.name,
        "region": cloud.region,
        "zones": cloud.zones,
        "tags": cloud.tags,
        "network": cloud.network.id,
        "extra_ranges": texts(&cloud.network.extra_ranges),
        "ipv6": cloud.network.ipv6,
        "ssh_access": cloud.access.ssh,
        "api_access": cloud.access.api,
        "node_port_access": cloud.access.node_ports,
        "cni": cloud.cni,
        "controller": cloud.controller,
        "internal_endpoint": text(cloud.internal_endpoint.as_ref()),
        "load_balancer": cloud.load_balancer.as_ref().map(|it| settings(&it.settings)),
        "settings": settings(&cloud.settings),
        "subnets": table(&cloud.subnets, |it| json!({
            "type": it.kind,
            "zone": it.zone,
            "cidr": text(it.cidr),
            "ipv6_cidr": it.ipv6.map(|range| match range {
                Ipv6Range::Given(cidr) => cidr.to_string(),
                Ipv6Range::Nth(number) => format!("/64#{number:x}"),
            }),
            "id": it.id,
            "settings": settings(&it.settings),
        })),
        "groups": table(&cloud.groups, |it| json!({
            "subnets": it.subnets,
            "zones": it.zones,
            "public_ip": it.public_ip,
            "disk_gib": it.disk_gib,
            "seats": Value::from_iter(it.seats.iter().map(seat)),
            "settings": settings(&it.settings),
        })),
    })
}

fn dns(dns: &crate::cloud::Dns) -> Value {
    let own = &dns.settings;
    let (updates, server, key) = match &own.updates {
        Some(Updates::Rfc2136 { server, key }) => (Some("rfc2136"), Some(server), Some(key)),
        Some(Updates::Route53) => (Some("route53"), None, None),
        None => (None, None, None),
    };
    json!({
        "zone": dns.zone, "zone_id": dns.zone_id, "private": dns.private,
        "domain": own.domain, "ttl": own.ttl, "api_addresses": own.api_addresses,
        "name_servers": own.name_servers,
        "updates": updates, "server": text(server), "key": key,
    })
}

fn options(options: &Options) -> Value {
    let oidc = options.oidc.as_ref().map(|oidc| {
        let keys = (oidc.flags.iter()).map(|(_, key, value)| (*key, json!(value)));
        Value::from_iter(keys.chain([("ca", json!(oidc.ca.as_deref().map(hash)))]))
    });
    let manifests = options.manifests.iter();
    let manifests = manifests.map(|it| json!({ "path": it.path, "content": hash(&it.bytes) }));
    let proxy = &options.proxy;
    json!({
        "pod_network": options.pod_network,
        "kube_proxy": options.kube_proxy,
        "dns": options.dns,
        "manifests": Value::from_iter(manifests),
        "registry_mirrors": options.registry_mirrors,
        "proxy": { "http": proxy.http, "https": proxy.https, "no_proxy": proxy.no_proxy },
        "oidc": oidc,
        "service_accounts": options.service_accounts.as_ref().map(|it| json!({
            "issuer": it.issuer,
            "accepted_issuers": it.accepted_issuers,
            "discovery_store": it.discovery_store,
        })),
    })
}

fn site(site: &Site) -> Value {
    // The settings stand below their platform's name.
    let api = json!(site.api);
    let settings = api.as_object().and_then(|api| api.values().next());
    json!({ "owner": site.owner, "images": site.images, "settings": settings })
}

fn image(image: &Image) -> Value {
    let mut all = json!({
        "base": image.base,
        "arch": image.arch.name(),
        "recipes": image.recipes,
        "packages": texts(&image.packages),
        "repositories": image.repositories,
        "files": table(&image.files, |it| json!({
            "content": hash(&it.content), "mode": it.mode.to_string(), "owner": it.owner.to_string(),
        })),
        "url_files": table(&image.url_files, |it| json!({
            "sha256": it.download.sha256.to_string(),
            "mode": it.mode.to_string(),
            "owner": it.owner.to_string(),
        })),
        "run_scripts": image.additions.run_scripts,
        "commands": Value::from_iter(image.additions.commands.iter().map(|it| hash(it.as_bytes()))),
        "containers": texts(image.additions.containers.iter().map(|it| &it.name)),
        "kernel_args": image.kernel_args,
        "slot_size": image.slot_size.to_string(),
        "disk_size": text(image.disk_size),
        "secure_boot": image.secure_boot.as_ref().map(|it| json!({ "certificate": hash(it.der()) })),
    });
    if let Some(version) = image.kubernetes {
        all["kubernetes"] = json!(version.to_string());
    }
    all
}

fn host(host: &Host) -> Value {
    let mut all = json!({
        "address": host.address.to_string(),
        "port": host.port,
        "config": host.config.as_deref().map(config),
    });
    let metal = &host.metal;
    if !metal.is_empty() {
        all["mac"] = json!(metal.macs);
        all["disk"] = json!(metal.disk);
        all["bmc"] = json!(metal.bmc);
        all["spare"] = json!(metal.spare);
        all["metal"] = json!({
            "subnet": text(metal.subnet),
            "gateway": metal.gateway,
            "name_servers": metal.name_servers,
            "search": metal.search,
            "vlan": metal.vlan,
            "mtu": metal.mtu,
            "bond": metal.bond,
            "bmc_credentials": metal.bmc_credentials,
            "bmc_certificates": metal.bmc_certificates.as_deref().map(hash),
        });
    }
    all
}

fn pool(pool: &Pool) -> Value {
    let (pulling, managed) = (pool.pulling.as_ref(), pool.managed.as_ref());
    let count = pool.count();
    let max_unavailable = match pool.max_unavailable {
        MaxUnavailable::Count(count) => json!(count),
        MaxUnavailable::Percent(percent) => json!(format!("{percent}%")),
    };
    let mut all = json!({
        "role": pool.role,
        "image": pool.image,
        "hosts": table(&pool.hosts, host),
        "count": count.map(|it| json!({ "min": it.min, "max": it.max })),
        "names": pulling.map(|it| &it.names),
        "addresses": pulling.map(|it| texts(&it.addresses)),
        "store_credentials": pulling.and_then(|it| it.store_credentials.as_ref()),
        "platform": pool.placement.as_ref().map(|it| json!({
            "provider": it.target.to_string(), "image": it.stock,
        })),
        "machines": managed.map(|it| json!({
            "platform": it.platform,
            "name": it.object_name,
            "kubernetes": it.kubernetes,
            "start": it.start,
            "settings": settings(&it.settings),
            "machine": settings(&it.machine),
        })),
        "user_data": pool.user_data,
        "bootstrap": pool.bootstrap.as_ref().map(|it| json!({
            "arch": it.arch.name(),
            "mirrors": it.mirrors,
            "proxy": it.proxy,
            "no_proxy": it.no_proxy,
            "attempts": it.attempts,
        })),
        "labels": pool.labels,
        "taints": texts(&pool.taints),
        "max_unavailable": max_unavailable,
        "drain_timeout": pool.drain_timeout.to_string(),
        "puppet": pool.puppet.as_ref().map(puppet),
        "config": config(&pool.config),
    });
    if pool.pulls_images() {
        all["update"] = json!("in-place");
    }
    if let Some(replacing) = pool.replacing {
        all["max_surge"] = json!(replacing.max_surge);
        all["start_timeout"] = json!(replacing.start_timeout.to_string());
    }
    all
}

/// Variables and facts may hold passwords, under any name.
fn puppet(puppet: &Puppet) -> Value {
    let files = table(&puppet.files, |it| {
        json!([hash(&it.bytes), it.is_executable])
    });
    json!({
        "source": puppet.source,
        "files": hash(files.to_string().as_bytes()),
        "classes": puppet.classes,
        "variables": hash(json!(puppet.variables).to_string().as_bytes()),
        "facts": hash(json!(puppet.facts).to_string().as_bytes()),
        "timeout": puppet.timeout.to_string(),
        "drain": puppet.drain,
    })
}

fn config(config: &Config) -> Value {
    let flags = |flags: &Flags| {
        table(flags, |flag| match &flag.value {
            FlagValue::One(text) => json!(text),
            FlagValue::List(items) => json!(items),
        })
    };
    let unit = |choice| match choice {
        UnitChoice::AsInstalled => "as-installed",
        UnitChoice::Enabled => "enabled",
        UnitChoice::NotEnabled => "not-enabled",
        UnitChoice::Masked => "masked",
    };
    json!({
        "files": table(&config.files, |it| entry(it)),
        "units": table(&config.units, |it| json!(unit(it.value))),
        "sysctls": table(&config.sysctls, |it| json!(it.value)),
        "modules": table(&config.modules, |it| json!(it.value)),
        "users": table(&config.users, |it| json!({
            "uid": it.value.uid,
            "groups": it.value.groups,
            "home": it.value.home,
            "shell": it.value.shell,
            "system": it.value.system,
        })),
        "checks": table(&config.checks, |it| json!({
            "probe": probe(&it.value.probe), "timeout": it.value.timeout.to_string(),
        })),
        "kubelet": flags(&config.kubelet),
        "kube_proxy": flags(&config.kube_proxy),
        "apiserver": flags(&config.apiserver),
        "controller_manager": flags(&config.controller_manager),
        "scheduler": flags(&config.scheduler),
        "etcd": flags(&config.etcd),
    })
}

fn entry(entry: &Entry) -> Value {
    let mut all = match &entry.content {
        Content::File(body) => {
            let names = body.secrets.iter().map(|(_, name)| name);
            let names = names.map(|name| name.for_user().unwrap_or(name.as_str()));
            json!({ "content": hash(&body.bytes), "secrets": texts(names) })
        }
        Content::Directory => json!({ "directory": true }),
        Content::Link(target) => json!({ "link": target }),
    };
    all["mode"] = entry.mode.to_string().into();
    all["owner"] = entry.owner.to_string().into();
    all["restart"] = texts(&entry.restart);
    all["reload"] = texts(&entry.reload);
    all["drain"] = entry.drain.into();
    all
}
