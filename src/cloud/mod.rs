//! All the infrastructure that a spec with `[cloud]` needs, as plain values.
//!
//! [`keys`] are what the spec takes, [`derive`] makes the model from them, and [`names`] and [`tags`]
//! follow kOps' rules, so that the autoscaler and the cloud controllers know what they find.

pub mod aws;
pub mod derive;
pub mod keys;
pub mod names;
pub mod tags;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use serde::Serialize;

use crate::cluster::{
    Cidr, Cluster, Count, DnsName, DnsSettings, Endpoint, Invalid, Name, Platform, choice,
};
use crate::provider::Settings;

/// Of the endpoint that a spec with a control plane in the cloud gets by default.
pub const API_PORT: u16 = 443;
/// For clients, peers and metrics of both etcds.
pub const ETCD_PORTS: RangeInclusive<u16> = 2379..=2384;
pub const KUBELET_PORT: u16 = 10250;
const NODE_PORTS: RangeInclusive<u16> = 30000..=32767;

pub type Tags = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cloud {
    pub platform: Platform,
    /// What the cloud knows the cluster by. Every other name is made from it.
    pub name: DnsName,
    /// Empty only on a platform that has zones alone.
    pub region: String,
    /// Those that the spec lists, then those of its subnets and groups.
    pub zones: Vec<String>,
    pub tags: Tags,
    pub network: Network,
    pub subnets: BTreeMap<String, Subnet>,
    pub access: Access,
    /// Whose ports are opened, where `kubernetes.pod_network` is not kbuild's own.
    pub cni: Option<Cni>,
    pub load_balancer: Option<LoadBalancer>,
    /// Where nodes call the API. There exactly when a group runs the control plane.
    pub internal_endpoint: Option<Endpoint>,
    /// Whether an external cloud controller initialises the Nodes.
    pub controller: bool,
    /// The platform's own keys of `[cloud.PLATFORM]`.
    pub settings: Settings,
    /// By pool.
    pub groups: BTreeMap<Name, Group>,
    /// Whether clusters live in its network. It then has no Kubernetes itself.
    #[serde(skip)]
    pub is_hub: bool,
    /// In a trial there is no cloud to ask.
    #[serde(skip)]
    pub is_trial: bool,
}

impl Cloud {
    pub fn is_whole(&self) -> bool {
        self.platform.is_rendered_whole()
    }

    pub fn has(&self, kind: GroupKind) -> bool {
        self.groups.values().any(|group| group.kind == kind)
    }

    pub fn seats(&self) -> impl Iterator<Item = (&Group, &Seat)> {
        (self.groups.values()).flat_map(|group| group.seats.iter().map(move |seat| (group, seat)))
    }

    pub fn volumes(&self) -> impl Iterator<Item = &Volume> {
        self.seats().flat_map(|(_, seat)| &seat.volumes)
    }

    /// Whether Events have an etcd of their own.
    pub fn has_events_etcd(&self) -> bool {
        self.volumes().any(|volume| volume.etcd == Etcd::Events)
    }
}

/// `[dns]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Dns {
    pub zone: Option<DnsName>,
    /// The platform's name for it, where several zones have the same DNS name.
    pub zone_id: Option<String>,
    pub private: bool,
    #[serde(skip)]
    pub settings: DnsSettings,
}

impl Dns {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Network {
    /// Of one that exists already.
    pub id: Option<String>,
    pub range: Cidr,
    pub extra_ranges: Vec<Cidr>,
    pub ipv6: bool,
}

impl Network {
    pub fn ranges(&self) -> impl Iterator<Item = Cidr> {
        std::iter::once(self.range).chain(self.extra_ranges.iter().copied())
    }
}

choice! {
    SubnetKind, "a type of subnet", {
        Public = "public",
        Private = "private",
        /// Public, and only for load balancers, gateways and bastions.
        Utility = "utility",
        /// Private, with IPv4 addresses too in a cluster on IPv6.
        DualStack = "dual-stack",
    }
}

impl SubnetKind {
    pub fn is_public(self) -> bool {
        matches!(self, Self::Public | Self::Utility)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Subnet {
    pub name: String,
    pub kind: SubnetKind,
    /// Absent where subnets span the region.
    pub zone: Option<String>,
    /// Absent if it has only IPv6, or exists already and the spec does not say.
    pub cidr: Option<Cidr>,
    pub ipv6: Option<Ipv6Range>,
    /// Of one that exists already.
    pub id: Option<String>,
    /// Its table, for the keys that only some platforms take.
    pub settings: Settings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Ipv6Range {
    Given(Cidr),
    /// The /64 with this number in the range that the cloud gives the network.
    Nth(u8),
}

/// Who may connect. Each is a range, or on AWS the ID of a prefix list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Access {
    pub ssh: Vec<String>,
    pub api: Vec<String>,
    pub node_ports: Vec<String>,
}

choice! {
    Cni, "a pod network", {
        Calico = "calico",
        Cilium = "cilium",
        Other = "other",
    }
}

/// In front of the API servers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct LoadBalancer {
    pub is_classic: bool,
    pub is_public: bool,
    /// Whether nodes call the API through it too.
    pub is_for_nodes: bool,
    /// Its table, for the keys that only some platforms take.
    pub settings: Settings,
}

choice! {
    GroupKind, "a kind of group", {
        ControlPlane = "control-plane",
        /// Runs API servers, and neither etcd nor the controllers.
        ApiServer = "apiserver",
        Etcd = "etcd",
        Node = "node",
        Bastion = "bastion",
        Plain = "plain",
    }
}

impl GroupKind {
    pub fn serves_api(self) -> bool {
        matches!(self, Self::ControlPlane | Self::ApiServer)
    }

    pub fn is_kubernetes(self) -> bool {
        !matches!(self, Self::Bastion | Self::Plain)
    }
}

/// A pool whose machines the cloud keeps running.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Group {
    pub pool: Name,
    pub kind: GroupKind,
    pub count: Count,
    /// Keys of [`Cloud::subnets`]; never empty.
    pub subnets: Vec<String>,
    /// Never empty.
    pub zones: Vec<String>,
    pub public_ip: bool,
    /// Of the root disk.
    pub disk_gib: i64,
    /// One for each machine, if they run etcd.
    pub seats: Vec<Seat>,
    /// `[pools.NAME.PLATFORM]` over `[cloud.PLATFORM]`.
    pub settings: Settings,
}

impl Group {
    /// The scaling groups that it is made of: one for each seat, or else one.
    pub fn parts(&self) -> Vec<Part<'_>> {
        let of = |seat| Part { group: self, seat };
        match &self.seats[..] {
            [] => vec![of(None)],
            seats => seats.iter().map(Some).map(of).collect(),
        }
    }
}

/// What has one launch template.
#[derive(Clone, Copy, Debug)]
pub struct Part<'a> {
    pub group: &'a Group,
    pub seat: Option<&'a Seat>,
}

impl<'a> Part<'a> {
    pub fn name(self) -> &'a Name {
        self.seat.map_or(&self.group.pool, |seat| &seat.name)
    }

    pub fn count(self) -> Count {
        self.seat
            .map_or(self.group.count, |_| Count { min: 1, max: 1 })
    }

    pub fn subnets(self) -> &'a [String] {
        (self.seat).map_or(&self.group.subnets, |it| std::slice::from_ref(&it.subnet))
    }
}

/// The place of one etcd member. Its machines come and go, and its address and volumes stay.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Seat {
    pub name: Name,
    pub zone: String,
    pub subnet: String,
    pub address: IpAddr,
    /// That of [`Etcd::Main`] comes first.
    pub volumes: Vec<Volume>,
}

choice! {
    Etcd, "an etcd", {
        Main = "main",
        Events = "events",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Volume {
    pub etcd: Etcd,
    /// Only its name and tags tell of this.
    pub member: String,
    pub name: String,
    pub zone: String,
    pub gib: i64,
    /// Absent where the platform has no choice, or chooses.
    pub disk_type: Option<String>,
    pub iops: Option<i64>,
    pub throughput: Option<i64>,
    pub encrypted: bool,
    pub key: Option<String>,
    /// On a platform whose tags are words, each stands for `KEY=VALUE` or `KEY:VALUE`.
    pub tags: Tags,
}

impl Etcd {
    pub fn mount_point(self) -> &'static str {
        match self {
            Self::Main => "/var/lib/etcd",
            Self::Events => "/var/lib/etcd-events",
        }
    }
}

impl Cluster {
    pub fn group(&self, pool: &str) -> Option<&Group> {
        self.cloud.as_ref()?.groups.get(pool)
    }
}

/// What the API servers give to Services.
pub fn node_ports(cluster: &Cluster) -> Result<RangeInclusive<u16>, Invalid> {
    let mut pools = cluster.pools.values();
    let flag = pools.find_map(|pool| pool.config.apiserver.get("service-node-port-range"));
    let Some(text) = flag.map(|flag| flag.value.to_string()) else {
        return Ok(NODE_PORTS);
    };
    let number = |text: &str| text.trim().parse::<u16>().ok();
    let parse = || match text.split_once('+') {
        Some((first, more)) => Some(number(first)?..=number(first)?.checked_add(number(more)?)?),
        None => {
            let (first, last) = text.split_once('-').unwrap_or((&text, &text));
            Some(number(first)?..=number(last)?)
        }
    };
    (parse().filter(|range| !range.is_empty() && *range.start() > 0))
        .ok_or_else(|| Invalid::not(&text, "a range of node ports", "write \"30000-32767\""))
}
