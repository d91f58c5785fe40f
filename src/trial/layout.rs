//! The trial's network, worked out from the spec's addresses.
//!
//! A spec does not say where its subnets end, so each /24 or /64 that holds a host is one, and the
//! trial routes between them. Hosts that go by a DNS name get an address in [`FOR_NAMES`].

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use ipnet::{IpNet, Ipv4Net};
use kbuild_store::Digest;
use serde::{Deserialize, Serialize};

use super::Member;
use crate::cluster::{Address, Cluster, Pull, Role};
use crate::kubernetes::{api_port, seats};

/// Reserved for benchmarks, so no spec should use it.
const FOR_NAMES: IpNet = IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 16));

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// Each subnet, with the trial's own address in it.
    pub(super) gateways: Vec<IpNet>,
    pub(super) hosts: BTreeMap<String, IpAddr>,
    pub(super) names: BTreeMap<String, IpAddr>,
    pub(super) balancer: Option<Balancer>,
    pub(super) store: Option<Store>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Store {
    pub address: IpAddr,
    /// Whether the user runs it.
    pub is_own: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Balancer {
    pub listen: SocketAddr,
    pub backends: Vec<SocketAddr>,
}

impl Layout {
    /// `former` are hosts that the trial had before. One that has left the spec keeps its place,
    /// unless its address is needed.
    pub fn of(
        cluster: &Cluster,
        members: &[Member],
        former: impl Iterator<Item = (String, IpAddr)>,
    ) -> Result<Self> {
        let mut layout = Self::default();
        let mut owners = BTreeMap::new();
        // Also those that do not count, so that the network stays as it is when one is brought in.
        for (_, host, _) in cluster.listed() {
            let name = host.name.as_str();
            let ip = match &host.address {
                Address::Ip(ip) => *ip,
                Address::Dns(dns) => layout.name(dns.as_str()),
            };
            ensure!(
                !ip.is_loopback() && host.address.to_string() != "localhost",
                "host {name} is at {}, which is this machine; a trial needs an address of its own for each host",
                host.address
            );
            if let Some(other) = owners.insert(ip, name) {
                bail!(
                    "hosts {other} and {name} share {}; a trial needs an address of its own for each host",
                    host.address
                );
            }
            layout.hosts.insert(name.to_owned(), ip);
        }
        // Also the vacant ones, so that the network stays as it is while their machines change.
        let seats = Vec::from_iter(cluster.cloud.iter().flat_map(|cloud| cloud.seats()));
        for (_, seat) in &seats {
            if let Some(other) = owners.insert(seat.address, &seat.name) {
                bail!("host {other} has the address of seat {}", seat.name);
            }
            layout.hosts.insert(seat.name.to_string(), seat.address);
        }
        ensure!(
            !members.is_empty(),
            "the spec lists no host, so there is nothing to try; give a pool `hosts`, or a `count` above 0"
        );
        let kubernetes = cluster.kubernetes.as_ref();
        let endpoint = kubernetes.and_then(|kubernetes| kubernetes.endpoint.as_ref());
        let floating = kubernetes.and_then(|kubernetes| kubernetes.floating_address);
        if let Some(ip) = floating {
            // The nodes hold it, so it gets no balancer.
            owners.insert(ip, "the floating address");
            if let Some(Address::Dns(dns)) = endpoint.map(|it| &it.host) {
                layout.names.insert(dns.to_string(), ip);
            }
        }
        let endpoint_ip = endpoint.map(|endpoint| match &endpoint.host {
            Address::Ip(ip) => *ip,
            Address::Dns(dns) => layout.name(dns.as_str()),
        });
        for (name, ip) in former {
            if !owners.contains_key(&ip) && Some(ip) != endpoint_ip {
                layout.hosts.entry(name).or_insert(ip);
            }
        }

        let store_host = cluster.pull.as_ref().and_then(host_of);
        let mut taken = BTreeSet::from_iter(owners.keys().copied().chain(endpoint_ip));
        taken.extend(store_host.as_ref().and_then(Address::ip));
        let pulling = Vec::from_iter(members.iter().filter(|one| one.host.is_none()));
        for member in pulling.iter().filter(|one| one.seat.is_none()) {
            layout.place(member, &taken)?;
        }
        taken.extend(layout.hosts.values());
        let mut subnets = BTreeSet::from_iter(layout.hosts.values().map(|ip| subnet_of(*ip)));
        subnets.extend(floating.map(|ip| shared_subnet(cluster, ip)));
        // An installed machine takes its subnet from the spec.
        let emptied = members.iter().filter(|one| one.is_empty);
        subnets.extend(emptied.filter_map(|one| Some(one.host?.metal.subnet?.net().trunc())));
        let is_inner = |net: &IpNet| subnets.iter().any(|o| o != net && o.contains(net));
        for net in subnets.iter().filter(|net| !is_inner(net)) {
            let named = cluster
                .listed()
                .filter_map(|(_, host, _)| host.metal.gateway);
            let free = named.filter(|ip| net.contains(ip)).chain(net.hosts());
            let mut free = free.filter(|ip| *ip != net.network());
            let free = free.find(|ip| !taken.contains(ip));
            let free = free.with_context(|| format!("{net} has no address left for a gateway"))?;
            layout.gateways.push(IpNet::new(free, net.prefix_len())?);
        }

        if let Some((endpoint, mut ip)) = endpoint.zip(endpoint_ip)
            && !owners.contains_key(&ip)
        {
            let servers = members.iter();
            let servers =
                servers.filter(|one| one.pool.role == Role::ControlPlane && one.seat.is_none());
            let seated = seats.iter().filter(|(group, _)| group.kind.serves_api());
            let seated = seated.filter_map(|(group, seat)| {
                let port = api_port(cluster, &cluster.pools.get(&group.pool)?.config);
                Some(SocketAddr::new(seat.address, port))
            });
            let servers = Vec::from_iter(seated.chain(servers.filter_map(
                |Member {
                     name, pool, host, ..
                 }| {
                    let own = host.and_then(|host| host.config.as_deref());
                    let port = api_port(cluster, own.unwrap_or(&pool.config));
                    Some(SocketAddr::new(*layout.hosts.get(name)?, port))
                },
            )));
            // A name must lead to an address of the family that the nodes have.
            if let (Address::Dns(dns), Some(first)) = (&endpoint.host, servers.first()) {
                ip = layout.gateway(first.ip())?.addr();
                layout.names.insert(dns.to_string(), ip);
            }
            layout.balancer = Some(Balancer {
                listen: (ip, endpoint.port).into(),
                backends: servers,
            });
        }
        let balanced = layout.balancer.as_ref().map(|it| it.listen.ip());
        if let Some((inner, ip)) = seats::internal_endpoint(cluster).zip(balanced.or(endpoint_ip)) {
            layout.names.insert(inner.host.to_string(), ip);
        }

        if let Some((pull, host)) = cluster.pull.as_ref().zip(store_host) {
            let client = pulling.first().copied().or(members.first());
            let client = client.and_then(|one| layout.hosts.get(&one.name));
            let client = seats.first().map(|(_, seat)| &seat.address).or(client);
            let near = layout.gateway(*client.context("a host has no address")?)?;
            let address = match host {
                Address::Ip(ip) => ip,
                Address::Dns(dns) => *layout.names.entry(dns.to_string()).or_insert(near.addr()),
            };
            let is_own = pull.trial_folder.is_none();
            let is_on_a_host = owners.contains_key(&address);
            layout.store = (!is_on_a_host).then_some(Store { address, is_own });
        }
        Ok(layout)
    }

    /// Gives a machine that pulls an address in its pool's ranges, unless it has one.
    fn place(&mut self, member: &Member, fixed: &BTreeSet<IpAddr>) -> Result<()> {
        let ranges = member.pool.pulling.iter().flat_map(|it| &it.addresses);
        let mut ranges = Vec::from_iter(ranges.map(|range| range.net()));
        if ranges.is_empty() {
            ranges.push(FOR_NAMES);
        }
        let former = self.hosts.remove(&member.name).into_iter();
        let former = former.filter(|ip| ranges.iter().any(|range| range.contains(ip)));
        // Taking a gateway's address would move it, and so restart every host there.
        let is_free = |ip: &IpAddr| {
            let net = subnet_of(*ip);
            let is_widened = net != FOR_NAMES && ![24, 64].contains(&net.prefix_len());
            !fixed.contains(ip)
                && !self.hosts.values().any(|other| other == ip)
                && !is_widened
                && net
                    .hosts()
                    .find(|it| *it != net.network() && !fixed.contains(it))
                    != Some(*ip)
        };
        let free = former
            .chain(ranges.iter().flat_map(IpNet::hosts))
            .find(is_free);
        let pool = &member.pool.name;
        let free = free.with_context(|| format!("pools.{pool}.addresses has no address left"))?;
        self.hosts.insert(member.name.clone(), free);
        Ok(())
    }

    /// The trial's own address in the subnet of `ip`.
    pub(super) fn gateway(&self, ip: IpAddr) -> Result<IpNet> {
        let found = self.gateways.iter().find(|net| net.contains(&ip));
        Ok(*found.with_context(|| format!("no subnet of the trial holds {ip}"))?)
    }

    /// By hash, so that a name keeps its address when others come and go.
    fn name(&mut self, name: &str) -> IpAddr {
        let mut digest = Digest::of(name.as_bytes());
        loop {
            if let Some(ip) = self.names.get(name) {
                return *ip;
            }
            let &[third, fourth, ..] = digest.as_bytes();
            let ip = IpAddr::from([198, 18, third.clamp(1, 254), fourth]);
            if !self.names.values().any(|other| *other == ip) {
                self.names.insert(name.to_owned(), ip);
            }
            digest = Digest::of(digest.as_bytes());
        }
    }
}

fn host_of(pull: &Pull) -> Option<Address> {
    let url = reqwest::Url::parse(pull.endpoint.as_ref()?).ok()?;
    url.host_str()?.trim_matches(['[', ']']).parse().ok()
}

/// Widened as far as it takes for `ip` to be neither its first nor its last address.
fn subnet_of(ip: IpAddr) -> IpNet {
    if FOR_NAMES.contains(&ip) {
        return FOR_NAMES;
    }
    let mut net = IpNet::new_assert(ip, if ip.is_ipv4() { 24 } else { 64 }).trunc();
    while let Some(wider) = net.supernet()
        && [net.network(), net.broadcast()].contains(&ip)
    {
        net = wider;
    }
    net
}

/// The subnet of the `floating` address, which must hold the whole control plane.
fn shared_subnet(cluster: &Cluster, floating: IpAddr) -> IpNet {
    let mut net = subnet_of(floating);
    let holders = (cluster.hosts()).filter(|(pool, _)| pool.role == Role::ControlPlane);
    for ip in holders.filter_map(|(_, host)| host.address.ip()) {
        while let Some(wider) = net.supernet().filter(|_| !net.contains(&ip)) {
            net = wider;
        }
    }
    net
}

/// An interface name within the kernel's 15 characters.
fn interface(kind: char, of: &str) -> String {
    format!("{kind}{}", Digest::of(of.as_bytes()).short())
}

pub(super) fn bridge(gateway: IpNet) -> String {
    interface('b', &gateway.trunc().to_string())
}

/// The bridge's end of a host's cable.
pub(super) fn port(host: &str) -> String {
    interface('h', host)
}

pub(super) fn nth_port(host: &str, index: usize) -> String {
    match index {
        0 => port(host),
        _ => port(&format!("{host}/{index}")),
    }
}

/// The same at each boot, so that neighbours' caches stay right.
pub(super) fn mac(of: &str) -> String {
    let &[a, b, c, d, e, ..] = Digest::of(of.as_bytes()).as_bytes();
    format!("02:{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(spec: &str, former: &[(&str, &str)]) -> Result<Layout> {
        let no_files = |_: &std::path::Path| unreachable!();
        let checked = crate::spec::parse("spec", spec.as_bytes(), &no_files);
        let (cluster, former) = (checked.value.unwrap(), former.iter());
        let mut members = Member::all(&cluster, &Default::default());
        Member::fill(&cluster, &mut members)?;
        Layout::of(
            &cluster,
            &members,
            former.map(|(name, ip)| (name.to_string(), ip.parse().unwrap())),
        )
    }

    fn plain(hosts: &str) -> String {
        format!("cluster.name = 'a'\n[pools.p]\nrole = 'plain'\nhosts = {{ {hosts} }}")
    }

    fn gateways(hosts: &str) -> String {
        format!("{:?}", layout(&plain(hosts), &[]).unwrap().gateways)
    }

    #[test]
    fn each_subnet_gets_a_gateway_that_is_no_hosts_address() {
        assert_eq!(
            gateways("a = '192.0.2.1', b = '198.51.100.7', c = '2001:db8::1', d = 'd.example'"),
            "[192.0.2.2/24, 198.18.0.1/16, 198.51.100.1/24, 2001:db8::2/64]"
        );
        assert_eq!(gateways("a = '10.0.1.0', b = '10.0.0.9'"), "[10.0.0.1/23]");
    }

    #[test]
    fn only_an_endpoint_that_is_no_host_is_balanced() {
        let with = |endpoint: &str| {
            let spec = format!(
                "cluster = {{ name = 'a', kubernetes = '1.34', endpoint = 'https://{endpoint}' }}
                 [pools.p]
                 role = 'control-plane'
                 hosts = {{ a = '192.0.2.10' }}"
            );
            layout(&spec, &[]).unwrap()
        };
        assert_eq!(with("192.0.2.10:6443").balancer, None);
        let by_ip = with("192.0.2.1:6443");
        assert_eq!(by_ip.gateways[0].to_string(), "192.0.2.2/24");
        let backends = by_ip.balancer.unwrap().backends;
        assert_eq!(backends, ["192.0.2.10:6443".parse().unwrap()]);
        let by_name = with("api.example");
        let listen = by_name.balancer.unwrap().listen;
        assert_eq!(listen, (by_name.names["api.example"], 443).into());
    }

    #[test]
    fn a_floating_address_is_left_to_a_control_plane_in_one_subnet() {
        let spec = "cluster = { name = 'a', kubernetes = '1.34', floating_address = '10.0.0.1' }
             images.i = { base = 'debian:trixie', recipes = ['kubernetes'] }
             pools.p = { role = 'control-plane', image = 'i', hosts.a = '10.0.1.9' }";
        let layout = layout(spec, &[]).unwrap();
        assert_eq!(layout.balancer, None);
        assert_eq!(format!("{:?}", layout.gateways), "[10.0.0.2/23]");
    }

    #[test]
    fn a_host_that_left_the_spec_stays_until_its_address_is_needed() {
        let former = [("a", "10.0.0.9"), ("b", "10.0.0.2"), ("c", "10.0.0.3")];
        let hosts = layout(&plain("a = '10.0.0.2'"), &former).unwrap().hosts;
        assert_eq!(format!("{hosts:?}"), r#"{"a": 10.0.0.2, "c": 10.0.0.3}"#);
    }

    #[test]
    fn machines_that_pull_keep_their_addresses_and_leave_the_others_theirs() {
        let spec = plain("a = '10.0.0.1'")
            + "\n[pools.w]\nrole = 'plain'\ncount = { min = 3, max = 3 }
               addresses = ['10.0.0.0/29']
               [pull]\nurl = 's3://b'\nendpoint = 'http://10.0.0.4'";
        let placed = layout(&spec, &[("w-2", "10.0.0.3"), ("w-3", "10.9.0.3")]).unwrap();
        let expected = r#"{"a": 10.0.0.1, "w-1": 10.0.0.5, "w-2": 10.0.0.3, "w-3": 10.0.0.6}"#;
        assert_eq!(format!("{:?}", placed.hosts), expected);
        assert_eq!(format!("{:?}", placed.gateways), "[10.0.0.2/24]");
        let error = layout(&spec.replace("= 3", "= 4"), &[]).unwrap_err();
        assert!(error.to_string().contains("no address left"));
    }

    #[test]
    fn hosts_need_addresses_of_their_own() {
        for (hosts, cause) in [("a = '127.0.0.1'", "this machine"), ("", "no host")] {
            let error = layout(&plain(hosts), &[]).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
