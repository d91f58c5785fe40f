//! Ranges and subnets, and how the API is reached.

use super::groups::tags;
use super::{Config, Role, carry};
use crate::cluster::{Cidr, Name, Platform, is_within};
use crate::import::{Draft, Node, Severity, Stop};

const USUAL_PODS: &str = "100.96.0.0/11";
/// kOps takes pods' IPv6 addresses from each machine, and so has no range for them.
const IPV6_PODS: &str = "fd00:100:96::/48";

pub struct Subnet {
    pub name: String,
    pub node: Node,
    /// As the spec writes it.
    pub kind: &'static str,
    pub table: Draft,
}

pub fn subnets(config: &Config) -> Result<Vec<Subnet>, Stop> {
    let (list, mut subnets) = (config.spec.get("subnets"), Vec::<Subnet>::new());
    for node in list.list() {
        let name = node.get("name").required_text()?;
        let key = Name::like(&name, 63).map_or(name.clone(), |it| it.to_string());
        if subnets.iter().any(|it| it.table.name() == key) {
            return Err(node.fail("an earlier subnet has this name", "rename one"));
        }
        let kind = node.get("type");
        let kind = match kind.text().map(|it| it.to_lowercase()).as_deref() {
            None | Some("public") => "public",
            Some("private") => "private",
            Some("utility") => "utility",
            Some("dualstack") => "dual-stack",
            _ => {
                let remedy = "write Public, Private, Utility or DualStack";
                return Err(kind.fail("this is no type of subnet", remedy));
            }
        };
        let table = config.cloud().table("subnets").table(&key);
        table.keep(&node);
        locate(config, &node, &table);
        carry(&table, config.keys.subnet, &node, "cidr=cidr");
        table.text("id", &node.get("id"));
        carry(&table, config.keys.subnet, &node, "ipv6_cidr=ipv6CIDR");
        if config.platform() == Platform::Gce {
            carry(&table, config.keys.subnet, &node, "egress=egress");
        }
        subnets.push(Subnet {
            name,
            node,
            kind,
            table,
        });
    }
    match subnets.is_empty() {
        true => Err(list.fail("the cluster has no subnet", "list them")),
        false => Ok(subnets),
    }
}

fn locate(config: &Config, subnet: &Node, table: &Draft) {
    let (zone, region) = (subnet.get("zone"), subnet.get("region"));
    let (in_zone, mut in_region) = (zone.text(), region.text());
    match config.platform() {
        Platform::Aws => in_region = in_zone.as_deref().and_then(aws_region).or(in_region),
        Platform::Gce | Platform::Azure => {
            let of_zone = || Some(in_zone.as_ref()?.rsplit_once('-')?.0.to_owned());
            in_region = in_region.or_else(of_zone);
        }
        _ => {}
    }
    table.table("zone").trace(&zone);
    match config.platform() {
        Platform::Gce | Platform::Azure => config.cloud().push("zones", in_zone, &zone),
        Platform::Openstack if in_zone.is_some() => {
            config.cloud().push("zones", in_zone.clone(), &zone);
            table.set("zone", in_zone, &zone);
        }
        Platform::Digitalocean => table.set("zone", in_zone.or(in_region.clone()), &zone),
        _ => table.set("zone", in_zone, &zone),
    }
    config.cloud().table("region").trace(&region);
    match (&*config.region(), in_region) {
        ("", name) => config.cloud().set("region", name, &region.or(zone)),
        (first, Some(name)) if name != first => {
            let cause = format!("an earlier subnet is in {first}");
            region
                .or(zone)
                .refuse(cause, "keep a cluster in one region");
        }
        _ => {}
    }
}

/// Up to the end of its first number, which also suits Local Zones.
fn aws_region(zone: &str) -> Option<String> {
    let rest =
        zone[zone.find(|c: char| c.is_ascii_digit())?..].trim_start_matches(char::is_numeric);
    zone.strip_suffix(rest).map(str::to_lowercase)
}

pub fn import(config: &Config) {
    let (given, cloud) = (&config.spec, config.cloud());
    let is_public = config.subnets.iter().all(|it| it.kind == "public");
    let topology = if is_public { "public" } else { "private" };
    cloud.set("topology", topology, given);
    for subnet in config.subnets.iter().filter(|it| it.kind != topology) {
        subnet.table.set("type", subnet.kind, &subnet.node);
    }
    // kOps itself goes by the subnets' types.
    given.at("topology.masters").skip();
    given.at("topology.nodes").skip();
    cloud.text("network", &given.get("networkID"));
    tags(&cloud, &given.get("cloudLabels"));
    cloud.texts("ssh_access", &given.get("sshAccess"));
    cloud.texts("api_access", &given.get("kubernetesApiAccess"));
    cloud.texts("node_port_access", &given.get("nodePortAccess"));
    let machines = machine_ranges(config);
    kubernetes_ranges(config, &machines);
    stand_in_addresses(config, &machines);
    names(config);
    load_balancer(config);
}

fn range(node: &Node) -> Option<Cidr> {
    (node.text()?.parse::<Cidr>())
        .map_err(|it| node.refuse(it.cause, it.remedy))
        .ok()
}

/// The network's own range comes first.
fn machine_ranges(config: &Config) -> Vec<Cidr> {
    let (field, more) = (
        config.spec.get("networkCIDR"),
        config.spec.get("additionalNetworkCIDRs"),
    );
    let (given, is_shared) = (range(&field), config.cloud().has("network"));
    let is_aws = config.platform() == Platform::Aws;
    let mut ranges = Vec::from_iter(
        given.or("172.20.0.0/16"
            .parse()
            .ok()
            .filter(|_| is_aws && !is_shared)),
    );
    ranges.extend(more.list().iter().filter_map(range));
    for (subnet, place) in config.subnets.iter().zip(1..) {
        let (mut cidr, node) = (range(&subnet.node.get("cidr")), &subnet.node);
        if cidr.is_none()
            && given.is_none()
            && config.platform() == Platform::Gce
            && !subnet.table.has("id")
        {
            cidr = format!("10.{}.{}.0/20", place / 16, place % 16 * 16)
                .parse()
                .ok();
            subnet
                .table
                .set("cidr", cidr.map(|it| it.to_string()), node);
        }
        // Only on AWS must the input name the ranges that hold its subnets.
        let is_outside = |cidr: &Cidr| !ranges.iter().any(|it| it.overlaps(*cidr));
        let outside = cidr.filter(|it| is_outside(it) && (!is_aws || is_shared && given.is_none()));
        ranges.extend(outside);
    }
    if is_shared && given.is_none() && (is_aws || ranges.is_empty()) {
        field.note(
            Severity::Loss,
            "kOps asks the cloud for the network's range, so the spec has a stand-in",
            "write the real one as `network.nodes`",
        );
    }
    if ranges.is_empty() {
        ranges.extend("10.0.0.0/16".parse::<Cidr>());
    }
    let mut texts = ranges.iter().map(Cidr::to_string);
    config
        .root
        .table("network")
        .set("nodes", texts.next(), &field);
    config
        .cloud()
        .set("extra_ranges", Vec::from_iter(texts), &more);
    ranges
}

fn kubernetes_ranges(config: &Config, machines: &[Cidr]) {
    let (given, network) = (&config.spec, config.root.table("network"));
    let (outer, pods) = (given.get("nonMasqueradeCIDR"), given.get("podCIDR"));
    let whole = range(&outer);
    let is_ipv6 = whole.is_some_and(|it| !it.is_ipv4());
    if is_ipv6 || config.subnets.iter().any(|it| it.table.has("ipv6_cidr")) {
        config.cloud().set("ipv6", true, &outer);
    }
    let services = given.get("serviceClusterIPRange");
    let usual = if is_ipv6 {
        "fd00:5e4f:ce::/108"
    } else {
        "100.64.0.0/13"
    };
    network.set(
        "services",
        services.text().unwrap_or(usual.into()),
        &services,
    );

    let upper_half = |it: Cidr| it.net().subnets(it.net().prefix_len() + 1).ok()?.nth(1);
    let cut = (whole.filter(|_| !is_ipv6).and_then(upper_half))
        .and_then(|it| it.to_string().parse().ok());
    let (wanted, from) = (range(&pods).or(cut), pods.or(outer));
    let is_apart = |it: &Cidr| !machines.iter().any(|other| other.overlaps(*it));
    let text = match wanted.filter(is_apart) {
        Some(range) => range.to_string(),
        None if is_ipv6 => IPV6_PODS.into(),
        None => USUAL_PODS.into(),
    };
    if wanted.map_or(is_ipv6, |it| !is_apart(&it)) {
        from.remark(
            "pods have addresses of the cloud's network, and `network.pods` must be a range apart",
            "it can stay as it is if your pod network ignores it",
        );
    }
    network.set("pods", text, &from);
    config
        .root
        .table("cluster")
        .text("domain", &given.get("clusterDNSDomain"));
}

/// A member of etcd has a fixed address, and only the cloud knows the range of a shared subnet.
fn stand_in_addresses(config: &Config, machines: &[Cidr]) {
    let members = config
        .groups
        .iter()
        .filter(|it| it.role == Role::ControlPlane);
    for (group, number) in members.zip(10..) {
        let mut subnets = group.subnets.iter().map(|it| &config.subnets[*it]);
        let Some(subnet) = subnets.find(|it| it.table.has("id") && !it.table.has("cidr")) else {
            continue;
        };
        let field = subnet.node.get("cidr");
        field.note(
            Severity::Loss,
            format!(
                "without this range, the address of {} is a stand-in",
                group.pool.name()
            ),
            "give the subnet its `cidr` in the spec, and remove the pool's `fixed_addresses`",
        );
        let address = machines.first().and_then(|it| it.nth(number));
        (group.machine).push("fixed_addresses", address.map(|it| it.to_string()), &field);
    }
}

fn names(config: &Config) {
    let (given, cluster, name) = (&config.spec, config.root.table("cluster"), &config.name);
    let outer = given.get("masterPublicName");
    if !outer.default_is(&format!("api.{name}")) {
        cluster.set(
            "endpoint",
            outer.text().map(|it| format!("https://{it}")),
            &outer,
        );
    }
    let inner = given.get("masterInternalName");
    inner.default_is(&format!("api.internal.{name}"));
    inner.lose(
        "nodes call `api.internal.` and the cluster's name; add others to `cluster.extra_names`",
    );
    cluster.texts("extra_names", &given.get("additionalSans"));

    let (kind, zone) = (given.at("topology.dns.type"), given.get("dnsZone"));
    let (dns, how) = (
        config.root.table("dns"),
        kind.text().unwrap_or_default().to_lowercase(),
    );
    if !["", "public", "private", "none"].contains(&&*how) {
        return kind.refuse("this is no type of DNS", "write Public, Private or None");
    }
    if how == "none" || name.ends_with(".k8s.local") {
        zone.skip();
        return kind.remark(
            "kbuild finds the API by name, and without `[dns]` that resolves only inside the network",
            "from outside, set `cluster.endpoint` to an address that you can reach",
        );
    }
    let text = zone.text();
    let (known, id) = match text.as_deref() {
        Some(text) if text.contains('.') => (Some(text.trim_end_matches('.')), None),
        other => (None, other),
    };
    let parent = name
        .split_once('.')
        .map(|it| it.1)
        .filter(|it| it.contains('.'));
    let chosen = known.or(parent).unwrap_or(name).to_lowercase();
    if !is_within(&name.to_lowercase(), &chosen) {
        let cause = "the API's names are not in this zone, so they get a private one of their own";
        return zone.note(
            Severity::Loss,
            cause,
            "name the zone that holds them as `dns.zone`",
        );
    }
    if known.is_none() && config.is_whole() {
        let cause =
            format!("kOps asks the cloud for the zone's name, which is taken to be {chosen}");
        zone.remark(cause, "check `dns.zone`");
    }
    dns.set("zone", chosen, &zone);
    dns.set("zone_id", id, &zone);
    dns.set("private", (how == "private").then_some(true), &kind);
}

fn load_balancer(config: &Config) {
    let api = config.spec.get("api");
    let (given, table) = (
        api.get("loadBalancer"),
        config.cloud().table("load_balancer"),
    );
    let has_own = config.groups.iter().any(|it| it.role == Role::ApiServer);
    let serving = if has_own {
        Role::ApiServer
    } else {
        Role::ControlPlane
    };
    let servers = config.groups.iter().filter(|it| it.role == serving);
    let is_hidden = servers
        .flat_map(|it| &it.subnets)
        .any(|it| config.subnets[*it].kind == "private");
    let is_implied =
        is_hidden && !api.get("dns").exists() && config.platform() != Platform::Openstack;
    if !given.exists() && !is_implied {
        return;
    }
    table.keep(&given);
    let keys = config.keys.load_balancer;
    if config.platform() == Platform::Aws {
        table.set("class", "classic", &given);
    }
    given.get("useForInternalApi").default_is("false");
    table.take("scheme", &given.get("type"), keys);
    carry(
        &table,
        keys,
        &given,
        "class=class internal_api=useForInternalApi",
    );
}
