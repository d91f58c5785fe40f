//! From the keys as they are written to the model, or to what is wrong with them.

mod groups;
mod hub;
mod seats;
mod subnets;
mod volumes;

use std::collections::BTreeMap;

pub use volumes::{Fault, check_ebs, floors};

use super::{
    API_PORT, Access, Cloud, Etcd, Group, GroupKind, LoadBalancer, Network, keys, node_ports, tags,
};
use crate::cluster::{Address, Cidr, Cluster, DnsName, Endpoint, Name, Platform, is_within};
use crate::provider::{Objection, Settings};

/// The spec's tables, each checked against its [`keys`].
pub struct Written {
    pub platform: Platform,
    pub cloud: Settings,
    pub own: Settings,
    pub subnets: Vec<(String, Settings)>,
    pub load_balancer: Option<Settings>,
    pub etcds: BTreeMap<Etcd, WrittenEtcd>,
    pub groups: BTreeMap<Name, Settings>,
}

#[derive(Default)]
pub struct WrittenEtcd {
    pub disk: Settings,
    /// By seat: the member's name, and its disk over the etcd's.
    pub machines: BTreeMap<String, (Option<String>, Settings)>,
}

/// Each step takes it that those before it found nothing wrong.
type Step<T = ()> = Result<T, Vec<Objection>>;

fn refusal(key: &[&str], cause: impl Into<String>, remedy: impl Into<String>) -> Vec<Objection> {
    vec![Objection::error(key, cause, remedy)]
}

/// Does every item, so that all their mistakes show at once.
fn each<T>(steps: impl IntoIterator<Item = Step<T>>) -> Step<Vec<T>> {
    let (mut values, mut objections) = (Vec::new(), Vec::new());
    for step in steps {
        match step {
            Ok(value) => values.push(value),
            Err(more) => objections.extend(more),
        }
    }
    objections.is_empty().then_some(values).ok_or(objections)
}

/// Gives the cluster its cloud, and what follows from it: the endpoint, and its groups' addresses and labels.
/// Config is not merged yet.
pub fn add(cluster: &mut Cluster, written: &Written) -> Step {
    let mut cloud = frame(cluster, written)?;
    match cluster.hub() {
        Some(hub) => hub::take_network(&mut cloud, hub, written)?,
        None => subnets::add(&mut cloud, written)?,
    }
    groups::add(&mut cloud, cluster, written)?;
    seats::add(&mut cloud)?;
    volumes::add(&mut cloud, written)?;
    if let Some(kubernetes) = cluster.kubernetes.as_mut()
        && cloud.has(GroupKind::ControlPlane)
    {
        let at = |prefix: &str, port| -> Step<Endpoint> {
            let host = Address::Dns(name(&format!("{prefix}.{}", cloud.name))?);
            Ok(Endpoint { host, port })
        };
        let outer = (kubernetes.endpoint).get_or_insert(at("api", API_PORT)?);
        cloud.internal_endpoint = Some(at("api.internal", outer.port)?);
    }
    for (name, group) in &cloud.groups {
        let pool = cluster.pools.get_mut(name);
        let pulling = pool.and_then(|pool| pool.pulling.as_mut());
        if let Some(pulling) = pulling.filter(|it| it.addresses.is_empty()) {
            pulling.addresses = groups::addresses(&cloud, group);
        }
    }
    for pool in cluster.pools.values_mut() {
        // Nodes really have what the autoscaler is told of them.
        let labels = tags::node_labels(&cloud, pool).into_iter();
        let labels = labels.filter_map(|(key, it)| Some((key.parse().ok()?, it.parse().ok()?)));
        pool.labels.extend(labels);
    }
    cluster.cloud = Some(cloud);
    Ok(())
}

fn name(text: &str) -> Step<DnsName> {
    text.parse().map_err(|_| {
        let cause = format!("{text} is too long for DNS");
        refusal(&["cloud", "name"], cause, "give the cloud a shorter `name`")
    })
}

/// AWS, Azure and GCE write regions and zones in lower case, and the first two take any.
fn place_name(platform: Platform, text: &str) -> String {
    match platform {
        Platform::Openstack => text.to_owned(),
        _ => text.to_lowercase(),
    }
}

fn ranges(settings: &Settings, key: &str) -> Vec<Cidr> {
    let texts = settings.texts(key).into_iter();
    texts.filter_map(|text| text.parse().ok()).collect()
}

/// All but subnets, groups and the endpoint.
fn frame(cluster: &Cluster, written: &Written) -> Step<Cloud> {
    let (platform, keys) = (written.platform, &written.cloud);
    let zone = cluster.dns.zone.as_deref();
    let usual = format!("{}.{}", cluster.name, zone.unwrap_or("internal"));
    let name = name(keys.text("name").unwrap_or(&usual))?;
    let range = (cluster.network.nodes.filter(|range| range.is_ipv4())).ok_or_else(|| {
        let remedy = "give an IPv4 range, and set `ipv6 = true` under `[cloud]`";
        let cause = "a cloud's network has an IPv4 range, and chooses its IPv6 range itself";
        refusal(&["network", "nodes"], cause, remedy)
    })?;
    let sources = |key| {
        let mut all = Vec::new();
        for text in keys.texts(key) {
            let source = (text.parse::<Cidr>()).map_or(text.to_owned(), |it| it.to_string());
            if !all.contains(&source) {
                all.push(source);
            }
        }
        all
    };
    let has_ipv6_pods = (cluster.kubernetes.as_ref()).is_some_and(|it| !it.pods.is_ipv4());
    let tags = keys.pairs("tags").into_iter();
    Ok(Cloud {
        platform,
        name,
        region: place_name(platform, keys.text("region").unwrap_or_default()),
        zones: Vec::new(),
        tags: tags.map(|(key, it)| (key.into(), it.into())).collect(),
        network: Network {
            id: keys.text("network").map(str::to_owned),
            range,
            extra_ranges: ranges(keys, "extra_ranges"),
            ipv6: keys.is_on("ipv6") || has_ipv6_pods,
        },
        subnets: BTreeMap::new(),
        access: Access {
            ssh: sources("ssh_access"),
            api: sources("api_access"),
            node_ports: sources("node_port_access"),
        },
        cni: keys.text("cni").and_then(|text| text.parse().ok()),
        load_balancer: written.load_balancer.as_ref().map(|it| LoadBalancer {
            is_classic: it.knows("class") && it.text("class") == Some("classic"),
            is_public: it.text("scheme") == Some("public"),
            is_for_nodes: it.is_on("internal_api")
                || (it.text("scheme") == Some("internal") && !it.has("internal_api")),
            settings: it.clone(),
        }),
        internal_endpoint: None,
        controller: keys.is_on("controller"),
        settings: written.own.clone(),
        groups: BTreeMap::new(),
        is_hub: cluster.is_hub(),
        is_trial: false,
    })
}

/// The rules that take a spec which is whole, and valid in every other way.
pub fn check(cluster: &Cluster, cloud: &Cloud) -> Vec<Objection> {
    let mut all = Vec::new();
    if let Err(invalid) = node_ports(cluster) {
        let key = ["cluster", "apiserver", "service-node-port-range"];
        all.push(Objection::error(&key, invalid.cause, invalid.remedy));
    }
    let Access {
        ssh,
        api,
        node_ports,
    } = &cloud.access;
    for (key, sources) in [
        ("ssh_access", ssh),
        ("api_access", api),
        ("node_port_access", node_ports),
    ] {
        if cloud.platform != Platform::Aws && sources.iter().any(|it| keys::is_prefix_list(it)) {
            let cause = "only AWS has prefix lists";
            all.push(Objection::error(&["cloud", key], cause, "list the ranges"));
        }
    }
    let of_groups = cloud.groups.iter().flat_map(|(pool, group)| {
        let keys = group.settings.pairs("tags").into_iter();
        keys.map(move |(key, _)| vec!["pools", pool, cloud.platform.name(), "tags", key])
    });
    let of_cloud = cloud.tags.keys().map(|key| vec!["cloud", "tags", key]);
    for at in of_cloud.chain(of_groups) {
        if at
            .last()
            .is_some_and(|it| tags::is_reserved(&cloud.name, it))
        {
            let cause = "this tag says whose a thing is, and kbuild sets it";
            all.push(Objection::error(&at, cause, "remove it"));
        }
    }
    let members = cloud.seats().count();
    if let Some((group, _)) = cloud.seats().last().filter(|_| members.is_multiple_of(2)) {
        let cause = format!(
            "{members} etcd members survive no more failures than {}",
            members - 1
        );
        let at = ["pools", &group.pool, "count"];
        all.push(Objection::warning(&at, cause, "use an odd number"));
    }
    all.extend(endpoints(cluster, cloud));
    all.extend(shared_identities(cloud));
    let own = keys::of(cloud.platform).map(|keys| (keys.check)(cluster, cloud));
    all.extend(own.into_iter().flatten());
    all
}

/// A server's identity must read its pool's key, which opens the CAs' keys.
fn shared_identities(cloud: &Cloud) -> Vec<Objection> {
    let key = match cloud.platform {
        Platform::Aws => "instance_profile",
        Platform::Gce => "service_account",
        _ => return Vec::new(),
    };
    let (servers, others): (Vec<&Group>, Vec<&Group>) =
        (cloud.groups.values()).partition(|it| it.kind.serves_api() || it.kind == GroupKind::Etcd);
    let shared = others.into_iter().filter_map(|group| {
        let own = group.settings.text(key)?;
        let server = (servers.iter()).find(|it| it.settings.text(key) == Some(own))?;
        Some(Objection::warning(
            &["pools", &group.pool, cloud.platform.name(), key],
            format!(
                "the pool {} runs as {own} too, so these machines can read its key, and with that the CAs' keys",
                server.pool
            ),
            "give control-plane and etcd pools one of their own",
        ))
    });
    shared.collect()
}

fn endpoints(cluster: &Cluster, cloud: &Cloud) -> Option<Objection> {
    let Some(inner) = &cloud.internal_endpoint else {
        let cause = "no group runs the control plane, so it would balance nothing";
        return (cloud.load_balancer.as_ref())
            .map(|_| Objection::error(&["cloud", "load_balancer"], cause, "remove it"));
    };
    let is_balanced = (cloud.load_balancer.as_ref()).is_some_and(|it| it.is_for_nodes);
    if cloud.is_whole() && cloud.has(GroupKind::Etcd) && !is_balanced {
        return Some(Objection::error(
            &["cloud", "load_balancer"],
            "with etcd in pools of its own, the API servers have no fixed address for nodes to call",
            "set `internal_api = true` under `[cloud.load_balancer]`",
        ));
    }
    let zone = cluster.dns.zone.as_ref().filter(|_| cloud.is_whole())?;
    (!is_within(&inner.host.to_string(), zone)).then(|| {
        Objection::error(
            &["dns", "zone"],
            format!("the API's name {} is not in this zone", inner.host),
            format!("make `cloud.name` end in {zone}, or name the zone that holds it"),
        )
    })
}
