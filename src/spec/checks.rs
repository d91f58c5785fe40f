//! The rules that span tables. Each runs on what was valid, and keeps quiet where a value that was
//! refused might have satisfied it.

use std::collections::HashMap;
use std::net::IpAddr;

use super::hosts::{HostKeys, Spot};
use super::images::needs_version;
use super::pools::PoolKeys;
use super::reader::{At, Findings};
use super::settings::{KubernetesKeys, Ranges};
use crate::cluster::{Address, Cidr, Endpoint, Invalid, Role};

const API_PORT: u16 = 6443;
const SSH_PORT: u16 = 22;

fn hosts_of<'p, 'd>(
    pools: &'p [PoolKeys<'d>],
    test: impl Fn(Role) -> bool,
) -> Vec<&'p HostKeys<'d>> {
    pools
        .iter()
        .filter(|pool| pool.is(&test))
        .flat_map(|pool| &pool.hosts)
        .collect()
}

/// The `role` key of the first pool that passes `test`.
fn first_role<'p, 'd>(
    pools: &'p [PoolKeys<'d>],
    test: impl Fn(Role) -> bool,
) -> Option<&'p At<'d, Role>> {
    pools
        .iter()
        .filter_map(|pool| pool.role.as_ref())
        .find(|role| test(role.value))
}

fn are_roles_known(pools: &[PoolKeys]) -> bool {
    pools.iter().all(|pool| pool.role.is_some())
}

fn has_server_group(pools: &[PoolKeys]) -> bool {
    (pools.iter()).any(|pool| pool.is_group && pool.is(|role| role == Role::ControlPlane))
}

/// Each host is listed once, at an address that suits its role.
pub fn hosts(pools: &[PoolKeys], ranges: &Ranges, findings: &Findings) {
    for pool in pools {
        if let Some(pulling) = pool.pulling.as_ref().filter(|_| !pool.is_foreign) {
            pulling.check(pool.role.as_ref().map(|role| role.value), ranges);
        }
    }
    let (mut names, mut addresses) = (HashMap::new(), HashMap::new());
    let (mut macs, mut bmcs) = (HashMap::new(), HashMap::new());
    for (pool, keys) in pools
        .iter()
        .flat_map(|pool| pool.hosts.iter().map(move |keys| (pool, keys)))
    {
        let Some(host) = &keys.host else { continue };
        let (name, address) = (&host.name, &host.address);
        if let Some(first) = names.insert(name, &keys.name) {
            let cause = format!("the host {name} is listed twice, also as {first}");
            let remedy = "give each host one pool, and a name of its own";
            keys.name.refuse(findings, cause, remedy);
        }
        let refuse = |cause, remedy: &str| keys.address.refuse(findings, cause, remedy);
        let port = host.port.unwrap_or(SSH_PORT);
        // A machine that kbuild installs takes its address whole.
        let is_whole = !host.metal.macs.is_empty();
        let (whole, by_port) = addresses.entry(address).or_insert((None, HashMap::new()));
        let sharing = by_port.values().next().copied().filter(|_| is_whole);
        if let Some(first) = whole.or(sharing) {
            let cause = format!("{address} is listed twice, also for {first}");
            refuse(cause, "give each machine its own address");
        } else if let Some(first) = by_port.insert(port, &keys.address) {
            let cause = format!("{address} is listed twice, also for {first}");
            refuse(cause, "give each host its own address, or its own ssh port");
        }
        *whole = whole.or(is_whole.then_some(&keys.address));
        for mac in &host.metal.macs {
            if let Some(first) = macs.insert(mac, &keys.mac) {
                let cause = format!("the MAC {mac} is listed twice, also for {first}");
                keys.mac.refuse(findings, cause, "correct one of the two");
            }
        }
        let bmc = host.metal.bmc.as_ref();
        if let Some((bmc, first)) = bmc.zip(bmc.and_then(|it| bmcs.insert(it, &keys.bmc))) {
            let cause = format!("the BMC {bmc} is listed twice, also for {first}");
            let remedy = "correct one, or give each system's URL, up to /redfish/v1/Systems/ID";
            keys.bmc.refuse(findings, cause, remedy);
        }
        match (address.ip(), &ranges.nodes) {
            (None, _) if pool.is(Role::is_kubernetes) => {
                let cause =
                    format!("{address} is a DNS name, but a Kubernetes host needs an IP address");
                refuse(cause, "give the address at which the other nodes reach it");
            }
            // A bastion is reached from outside, and a loopback address is a forwarded port.
            (Some(ip), _) if ip.is_loopback() || pool.is(|role| role == Role::Bastion) => {}
            (Some(ip), Some(nodes)) if !nodes.value.contains(ip) => {
                let cause = format!("{ip} is outside the node range {}", nodes.value);
                refuse(
                    cause,
                    &format!("correct the address, or widen {}", nodes.place),
                );
            }
            _ => {}
        }
    }
}

/// The roles add up to a cluster.
pub fn roles(pools: &[PoolKeys], keys: &KubernetesKeys) {
    let Some(first) = first_role(pools, Role::is_kubernetes) else {
        return;
    };
    let what = format!("the role {}", first.value);
    if !keys.has_version {
        first
            .place
            .refuse_for_want_of("cluster.kubernetes", needs_version(&what));
    }
    // Such pools may belong to a cluster that something else made. Their controller has its own rules.
    let are_foreign = |pool: &PoolKeys| pool.is_foreign || !pool.is(Role::is_kubernetes);
    if !are_roles_known(pools) || pools.iter().all(are_foreign) {
        return;
    }
    let Some(control) = first_role(pools, |role| role == Role::ControlPlane) else {
        let remedy = "add a pool with `role = \"control-plane\"`, or use `role = \"plain\"`";
        return first
            .place
            .refuse(format!("{what} needs a control plane"), remedy);
    };
    let etcd = first_role(pools, |role| role == Role::Etcd).unwrap_or(control);
    let count = |wanted: &At<Role>| -> usize {
        let pools = pools.iter().filter(|it| it.is(|role| role == wanted.value));
        let machines = |pool: &PoolKeys| match pool.is_group {
            true => pool.most_machines(),
            false => pool.in_service(),
        };
        pools.map(machines).sum()
    };
    let members = count(etcd);
    // Some of a cloud's control-plane pools may run no etcd, so it counts for itself.
    if members > 0 && !has_server_group(pools) && members.is_multiple_of(2) {
        let cause = format!(
            "{members} etcd members survive no more failures than {}",
            members - 1
        );
        etcd.place
            .warn(cause, format!("use an odd number of {} hosts", etcd.value));
    }
    let empty = [control, etcd].into_iter().find(|role| count(role) == 0);
    let has_machines = |pool: &PoolKeys| pool.is(Role::is_kubernetes) && pool.most_machines() > 0;
    if let Some(role) = empty.filter(|_| pools.iter().any(has_machines)) {
        let cause = format!("the cluster cannot start without any {} host", role.value);
        role.place.warn(cause, "add one to `hosts`");
    }
}

/// The endpoint as given, or else that of the only control-plane host.
pub fn endpoint(pools: &[PoolKeys], keys: &KubernetesKeys) -> Option<Endpoint> {
    if keys.has_endpoint {
        return keys
            .endpoint
            .as_ref()
            .map(|endpoint| endpoint.value.clone());
    }
    if keys.has_floating_address {
        return Some(Endpoint {
            host: Address::Ip(keys.floating_address?),
            port: API_PORT,
        });
    }
    let control = hosts_of(pools, |role| role == Role::ControlPlane);
    if let [only] = control[..] {
        let host = only.host.as_ref()?.address.clone();
        return Some(Endpoint {
            host,
            port: API_PORT,
        });
    }
    let has_control = first_role(pools, |role| role == Role::ControlPlane).is_some();
    if has_control && !has_server_group(pools) && !hosts_of(pools, Role::is_kubernetes).is_empty() {
        let invalid = Invalid::new(
            format!(
                "`endpoint` is missing, and there are {} control-plane hosts, not one",
                control.len()
            ),
            format!(
                "add `endpoint = \"https://ADDRESS:{API_PORT}\"`, where all nodes reach the API, or a `floating_address`"
            ),
        );
        keys.place.refuse_for_want_of("cluster.endpoint", invalid);
    }
    None
}

/// The ranges are apart from each other and from the hosts, and are large enough.
pub fn ranges(pools: &[PoolKeys], keys: &KubernetesKeys, ranges: &Ranges, findings: &Findings) {
    // Without Kubernetes the default ranges are not in use, and must get in nobody's way.
    let is_used = |range: &&At<Cidr>| keys.has_version || !range.place.is_default();
    let (pods, services) = (
        ranges.pods.as_ref().filter(is_used),
        ranges.services.as_ref().filter(is_used),
    );
    let nodes = ranges.nodes.as_ref();
    for (one, other) in [(pods, nodes), (services, nodes), (services, pods)] {
        if let Some((one, other)) = one
            .zip(other)
            .filter(|(one, other)| one.value.overlaps(other.value))
        {
            let (one, other) = if one.place.is_default() {
                (other, one)
            } else {
                (one, other)
            };
            let cause = format!("{} overlaps {}", one.value, describe(other));
            one.place
                .refuse(cause, "choose ranges that share no address");
        }
    }
    let keep_out = |ip: IpAddr, spot: &Spot| {
        let is_told = nodes.is_some_and(|nodes| nodes.value.contains(ip));
        if let Some(range) = pods
            .into_iter()
            .chain(services)
            .find(|range| range.value.contains(ip) && !is_told)
        {
            spot.refuse(
                findings,
                format!("{ip} is inside {}", describe(range)),
                "choose a range that holds no machine",
            );
        }
    };
    for keys in hosts_of(pools, Role::is_kubernetes) {
        let ip = keys.host.as_ref().and_then(|it| it.address.ip());
        ip.inspect(|ip| keep_out(*ip, &keys.address));
    }
    if let Some(endpoint) = &keys.endpoint {
        endpoint
            .value
            .host
            .ip()
            .inspect(|ip| keep_out(*ip, &Spot::Key(endpoint.place.clone())));
    }
    if let Some(pods) = pods {
        let with_nodes = pools.iter().filter(|pool| pool.is(Role::is_node));
        pod_capacity(pods, with_nodes.map(PoolKeys::most_machines).sum());
    }
    if let Some(At { value, place }) = services {
        if value.nth(15).is_none() {
            place.refuse(
                format!("{value} is too small for a cluster's Services"),
                "give it 16 addresses or more",
            );
        }
        if let Some(pods) = pods.filter(|pods| pods.value.is_ipv4() != value.is_ipv4()) {
            let cause = format!("{value} is of another IP version than {}", describe(pods));
            place.refuse(cause, "make both IPv4, or both IPv6");
        }
    }
}

fn describe(At { value, place }: &At<Cidr>) -> String {
    if place.is_default() {
        format!("{value}, the default of `{}`", place.key())
    } else {
        format!("{value} of {place}")
    }
}

fn pod_capacity(At { value, place }: &At<Cidr>, nodes: usize) {
    let per_node: u32 = if value.is_ipv4() { 24 } else { 64 };
    let longest = per_node.saturating_sub(nodes.next_power_of_two().ilog2());
    if u32::from(value.net().prefix_len()) > longest {
        let cause =
            format!("{value} is too small for {nodes} nodes, which take a /{per_node} each");
        place.refuse(
            cause,
            format!("set `network.pods` to a /{longest} or a wider range"),
        );
    }
}
