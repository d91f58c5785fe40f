//! What follows from the model on AWS alone. Checking and rendering share it.

pub mod check;
pub mod forms;
pub mod roles;
pub mod routing;
pub mod rules;

use std::ops::RangeInclusive;

use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};

use super::derive::floors;
use super::{Cloud, Group, LoadBalancer, Part, Seat, Subnet, SubnetKind, Tags, names, tags};
use crate::cluster::{Cluster, Pool};
use crate::provider::Settings;

/// Of security groups and launch templates. By it a scaling group is told from kOps' of the same name.
pub const DESCRIPTION: &str = "Made by kbuild";

/// Each group, with its pool.
pub fn groups<'a>(
    cluster: &'a Cluster,
    cloud: &'a Cloud,
) -> impl Iterator<Item = (&'a Pool, &'a Group)> {
    (cloud.groups.values()).filter_map(|group| Some((cluster.pools.get(&group.pool)?, group)))
}

pub fn has_ipv6(cloud: &Cloud) -> bool {
    cloud.network.ipv6 || cloud.subnets.values().any(|it| it.ipv6.is_some())
}

impl Subnet {
    pub fn has_ipv6(&self, cloud: &Cloud) -> bool {
        self.ipv6.is_some() || (self.id.is_some() && cloud.network.ipv6)
    }

    pub fn is_ipv6_only(&self) -> bool {
        self.cidr.is_none() && self.id.is_none()
    }
}

/// The seats that run API servers.
pub fn api_seats(cloud: &Cloud) -> impl Iterator<Item = (&Group, &Seat)> {
    cloud.seats().filter(|(group, _)| group.kind.serves_api())
}

/// The balancer that nodes call the API through.
pub fn nodes_balancer(cloud: &Cloud) -> Option<&LoadBalancer> {
    cloud.load_balancer.as_ref().filter(|it| it.is_for_nodes)
}

/// Where the API's balancer shows its `certificate`. The API's own port passes TLS through, because
/// nodes and kubeconfigs log in with client certificates.
pub fn certificate_port(balancer: &LoadBalancer, api_port: u16) -> Option<u16> {
    let given = balancer.settings.number("certificate_port");
    let usual = if api_port == 8443 { 443 } else { 8443 };
    (balancer.settings.has("certificate"))
        .then(|| given.and_then(|it| it.try_into().ok()).unwrap_or(usual))
}

/// The subnet that suits a balancer best in each zone.
pub fn balancer_subnets(cloud: &Cloud, is_public: bool) -> Vec<&Subnet> {
    let liked = [
        SubnetKind::DualStack,
        SubnetKind::Private,
        SubnetKind::Utility,
        SubnetKind::Public,
    ];
    let in_zone = |zone: &String| {
        (cloud.subnets.values())
            .filter(|it| it.zone.as_ref() == Some(zone) && !it.is_ipv6_only())
            .filter(|it| it.kind.is_public() || !is_public)
            .min_by_key(|it| liked.iter().position(|kind| *kind == it.kind))
    };
    cloud.zones.iter().filter_map(in_zone).collect()
}

/// Each with its entry in the balancer's `subnets`, which is empty if that has none.
pub fn api_subnets<'a>(cloud: &'a Cloud, balancer: &LoadBalancer) -> Vec<(&'a Subnet, Settings)> {
    let given = balancer.settings.tables("subnets");
    if given.is_empty() {
        let usual = balancer_subnets(cloud, balancer.is_public).into_iter();
        return usual.map(|it| (it, Settings::default())).collect();
    }
    let find = |entry: Settings| Some((cloud.subnets.get(entry.text("name")?)?, entry));
    given.into_iter().filter_map(find).collect()
}

/// Of one of a group's `ingress` rules.
pub fn ingress_ports(rule: &Settings) -> Option<RangeInclusive<u16>> {
    let single = rule.number("ports").map(|it| it.to_string());
    forms::ports(single.as_deref().or(rule.text("ports"))?).ok()
}

pub fn is_spot(group: &Group) -> bool {
    let chosen = group.settings.get("spot").and_then(|it| it.as_bool());
    chosen.unwrap_or(group.settings.has("spot_max_price"))
}

/// A machine's root disk, or one of its `volumes`.
pub struct Disk<'a> {
    pub gib: i64,
    pub kind: &'a str,
    pub iops: Option<i64>,
    pub throughput: Option<i64>,
    pub is_encrypted: bool,
    pub key: Option<&'a str>,
}

impl<'a> Disk<'a> {
    pub fn of(group: &Group, keys: &'a Settings) -> Self {
        let kind = keys.text("disk_type").unwrap_or("gp3");
        let (least_iops, least_throughput) = floors(kind);
        Self {
            gib: keys.number("disk_gib").unwrap_or(group.disk_gib),
            kind,
            iops: keys.number("disk_iops").max(least_iops),
            throughput: keys.number("disk_throughput").max(least_throughput),
            is_encrypted: keys.get("disk_encrypted").is_none_or(|it| it == true),
            key: keys.text("disk_key"),
        }
    }
}

/// Of a scaling group, which hands them on to its machines.
pub fn group_tags(cloud: &Cloud, pool: &Pool, part: Part) -> Tags {
    let mut all = tags::scaling_group(cloud, pool, part);
    let managed = cloud.settings.text("interruption_tag");
    let managed = managed.filter(|_| cloud.settings.is_on("interruption_queue"));
    all.extend(managed.map(|key| (key.to_owned(), String::new())));
    all
}

pub fn queue_name(cloud: &Cloud) -> String {
    format!("{}-nth", names::fitted(&names::dashed(&cloud.name), 76))
}

pub enum KeyPair<'a> {
    Existing(&'a str),
    Made { name: String, key: &'a str },
}

pub fn key_pair<'a>(cluster: &'a Cluster, cloud: &'a Cloud) -> Option<KeyPair<'a>> {
    let chosen = cloud.settings.get("key_pair");
    if chosen.is_some_and(|it| it != true) {
        return cloud.settings.text("key_pair").map(KeyPair::Existing);
    }
    cluster.ssh.authorized_keys.iter().find_map(|key| {
        let mut words = key.split_whitespace();
        // EC2 imports no other type.
        words
            .next()
            .filter(|it| matches!(*it, "ssh-rsa" | "ssh-ed25519"))?;
        let sum = Md5::digest(BASE64_STANDARD.decode(words.next()?).ok()?);
        let fingerprint = Vec::from_iter(sum.iter().map(|byte| format!("{byte:02x}"))).join(":");
        let name = names::fitted(&format!("kubernetes.{}-{fingerprint}", cloud.name), 255);
        let key = key.as_str();
        Some(KeyPair::Made { name, key })
    })
}
