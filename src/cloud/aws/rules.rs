//! Who may reach what.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use anyhow::Result;

use super::{certificate_port, has_ipv6, ingress_ports, nodes_balancer, routing};
use crate::cloud::{Cloud, Cni, ETCD_PORTS, Group, GroupKind, LoadBalancer, names, node_ports};
use crate::cluster::{Cidr, Cluster};
use crate::provider::Settings;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    /// A security group, by its name.
    Made(String),
    /// A security group, by its ID.
    Existing(String),
    /// A security group of the hub's, by its name or ID.
    OfHub(String),
    /// A range or a prefix list.
    Outside(String),
    /// A NAT gateway, by its zone.
    Gateway(String),
}

impl Party {
    fn or_given(keys: &Settings, name: String) -> Self {
        (keys.text("security_group")).map_or(Self::Made(name), |id| Self::Existing(id.into()))
    }

    pub fn of_group(cloud: &Cloud, group: &Group) -> Self {
        Self::or_given(&group.settings, names::security_group(cloud, group))
    }

    pub fn of_balancer(cloud: &Cloud, balancer: &LoadBalancer) -> Self {
        let name = names::balancer_security_group(cloud, "api");
        Self::or_given(&balancer.settings, name)
    }

    pub fn name(&self) -> &str {
        let (Self::Made(name)
        | Self::Existing(name)
        | Self::OfHub(name)
        | Self::Outside(name)
        | Self::Gateway(name)) = self;
        name
    }
}

/// A protocol, and its first and last port; for ICMP, type and code.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Traffic(pub &'static str, pub Option<(i32, i32)>);

pub const ALL: Traffic = Traffic("-1", None);
const IP_IN_IP: Traffic = Traffic("4", Some((-1, -1)));
const ICMP: Traffic = Traffic("icmp", Some((-1, -1)));
const ICMP_V6: Traffic = Traffic("icmpv6", Some((-1, -1)));
/// Without it, a path with a small MTU hangs.
const TOO_BIG: Traffic = Traffic("icmp", Some((3, 4)));

fn ports(protocol: &'static str, range: RangeInclusive<u16>) -> Traffic {
    let (first, last) = range.into_inner();
    Traffic(protocol, Some((first.into(), last.into())))
}

fn tcp(port: u16) -> Traffic {
    ports("tcp", port..=port)
}

fn outside(sources: &[impl AsRef<str>]) -> Vec<Party> {
    let one = |text: &str| (text.parse::<Cidr>()).map_or(text.to_owned(), |it| it.to_string());
    (sources.iter().map(|it| Party::Outside(one(it.as_ref())))).collect()
}

pub fn of_kind(cloud: &Cloud, is_meant: impl Fn(GroupKind) -> bool) -> Vec<Party> {
    let groups = cloud.groups.values().filter(|it| is_meant(it.kind));
    let all = BTreeSet::from_iter(groups.map(|it| Party::of_group(cloud, it)));
    all.into_iter().collect()
}

fn hubs_bastions(cluster: &Cluster) -> Vec<Party> {
    let cloud = cluster.hub().and_then(|hub| hub.cloud.as_ref());
    let all = cloud
        .into_iter()
        .flat_map(|it| of_kind(it, |kind| kind == GroupKind::Bastion));
    all.map(|it| Party::OfHub(it.name().to_owned())).collect()
}

/// Its own, and its hub's.
fn bastions(cluster: &Cluster, cloud: &Cloud) -> Vec<Party> {
    [
        of_kind(cloud, |it| it == GroupKind::Bastion),
        hubs_bastions(cluster),
    ]
    .concat()
}

/// AWS refuses a rule that it has already.
#[derive(Default)]
struct Rules(BTreeSet<(Party, Party, Traffic)>);

impl Rules {
    fn allow(&mut self, from: &[Party], to: &[Party], traffic: &[Traffic]) {
        for (from, to) in from.iter().flat_map(|a| to.iter().map(move |b| (a, b))) {
            (self.0).extend(traffic.iter().map(|it| (to.clone(), from.clone(), *it)));
        }
    }

    fn kubernetes(&mut self, cluster: &Cluster, cloud: &Cloud) -> Result<()> {
        let servers = of_kind(cloud, GroupKind::serves_api);
        let workers = of_kind(cloud, |it| it == GroupKind::Node);
        let etcd = of_kind(cloud, |it| it == GroupKind::Etcd);
        self.allow(&servers, &[&servers[..], &workers].concat(), &[ALL]);
        self.allow(&workers, &workers, &[ALL]);
        let clients = [&servers[..], &etcd].concat();
        self.allow(&clients, &etcd, &[ports("tcp", ETCD_PORTS)]);
        // These carry the API, the kubelet, BGP, and every network's VXLAN, Geneve or WireGuard.
        let mut from_workers = vec![
            ports("tcp", 1..=ETCD_PORTS.start() - 1),
            ports("tcp", ETCD_PORTS.end() + 1..=u16::MAX),
            ports("udp", 1..=u16::MAX),
        ];
        match cloud.cni {
            Some(Cni::Calico) => from_workers.push(IP_IN_IP),
            // Its health checks ping each node.
            Some(Cni::Cilium) => {
                from_workers.push(ICMP);
                from_workers.extend(has_ipv6(cloud).then_some(ICMP_V6));
            }
            _ => {}
        }
        self.allow(&workers, &servers, &from_workers);
        let range = node_ports(cluster)?;
        let both = [ports("tcp", range.clone()), ports("udp", range)];
        self.allow(&outside(&cloud.access.node_ports), &workers, &both);
        Ok(())
    }

    fn api(&mut self, cluster: &Cluster, cloud: &Cloud, port: u16) {
        let (servers, people) = (
            of_kind(cloud, GroupKind::serves_api),
            outside(&cloud.access.api),
        );
        let bastions = bastions(cluster, cloud);
        self.allow(&bastions, &servers, &[tcp(port)]);
        let Some(balancer) = &cloud.load_balancer else {
            return self.allow(&people, &servers, &[tcp(port)]);
        };
        let own = [Party::of_balancer(cloud, balancer)];
        let listeners = [Some(port), certificate_port(balancer, port)];
        let listeners = Vec::from_iter(listeners.into_iter().flatten().map(tcp));
        self.allow(&people, &own, &listeners);
        let on_ipv4 = people.into_iter().filter(|it| it.name().contains('.'));
        self.allow(&Vec::from_iter(on_ipv4), &own, &[TOO_BIG]);
        self.allow(&own, &servers, &[tcp(port)]);
        if !balancer.is_public {
            self.allow(&bastions, &own, &[tcp(port)]);
        }
        if !balancer.is_public && nodes_balancer(cloud).is_some() {
            let nodes = of_kind(cloud, GroupKind::is_kubernetes);
            self.allow(&nodes, &own, &[tcp(port)]);
        }
        // Nodes call a public balancer from outside.
        if balancer.is_public && nodes_balancer(cloud).is_some() {
            let zones = routing::unlisted_gateways(cloud).into_iter();
            let gateways = Vec::from_iter(zones.map(|it| Party::Gateway(it.into())));
            self.allow(&gateways, &own, &[tcp(port)]);
        }
    }

    /// Where there is a bastion, it is the only way in. Its balancer is in its security group.
    fn ssh(&mut self, cluster: &Cluster, cloud: &Cloud, port: u16) {
        let everybody = of_kind(cloud, |_| true);
        let bastions = bastions(cluster, cloud);
        let doors = match bastions.is_empty() {
            true => &everybody,
            false => &of_kind(cloud, |it| it == GroupKind::Bastion),
        };
        self.allow(&outside(&cloud.access.ssh), doors, &[tcp(port)]);
        self.allow(&bastions, &everybody, &[tcp(port)]);
    }

    fn own(&mut self, cloud: &Cloud, group: &Group) {
        let own = [Party::of_group(cloud, group)];
        if group.kind == GroupKind::Plain {
            self.allow(&own, &own, &[ALL]);
        }
        for rule in group.settings.tables("ingress") {
            let protocol = match rule.text("protocol") {
                Some("udp") => "udp",
                _ => "tcp",
            };
            if let Some(range) = ingress_ports(&rule) {
                let traffic = [ports(protocol, range)];
                self.allow(&outside(&rule.texts("from")), &own, &traffic);
            }
        }
    }
}

pub fn ssh_port(cluster: &Cluster) -> u16 {
    cluster.ssh.port.unwrap_or(22)
}

/// To whom, from whom, and what.
pub fn ingress(cluster: &Cluster, cloud: &Cloud) -> Result<BTreeSet<(Party, Party, Traffic)>> {
    let mut rules = Rules::default();
    rules.kubernetes(cluster, cloud)?;
    if let Some(endpoint) = &cloud.internal_endpoint {
        rules.api(cluster, cloud, endpoint.port);
    }
    rules.ssh(cluster, cloud, ssh_port(cluster));
    for group in cloud.groups.values() {
        rules.own(cloud, group);
    }
    Ok(rules.0)
}
