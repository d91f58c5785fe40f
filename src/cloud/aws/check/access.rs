//! Balancers, names in DNS, and IAM.

use kbuild_cache::bucket::aws::Partition;

use super::Found;
use crate::cloud::aws::roles::{self, Profile, Role};
use crate::cloud::aws::{self, nodes_balancer, routing};
use crate::cloud::{Cloud, GroupKind, LoadBalancer};
use crate::cluster::{BucketUrl, Cluster, Invalid, is_within};
use crate::{issuer, kubernetes};

/// Of all a role's inline policies together.
const MOST_POLICY_BYTES: usize = 10_240;
/// AWS's policies for machines that let them read every parameter of the account.
const PARAMETER_READERS: [&str; 2] = ["AmazonSSMManagedInstanceCore", "AmazonEC2RoleforSSM"];

pub(super) fn check(found: &mut Found, cluster: &Cluster, cloud: &Cloud) {
    if let Some(endpoint) = &cloud.internal_endpoint {
        api(found, cluster, cloud, endpoint.port);
    }
    bastion(found, cluster, cloud);
    store(found, cluster, cloud);
    parameter_readers(found, cloud);
    machines_roles(found, cluster, cloud);
    service_accounts(found, cluster, cloud);
    found.refuse_if(
        cloud.settings.is_on("key_pair") && aws::key_pair(cluster, cloud).is_none(),
        &["cloud", "aws", "key_pair"],
        "there is no RSA or Ed25519 key to make it of",
        "add one to `ssh.authorized_keys`",
    );
    found.refuse_if(
        cloud.settings.is_on("rebalance_events") && !cloud.settings.is_on("interruption_queue"),
        &["cloud", "aws", "rebalance_events"],
        "there is no queue to send them to",
        "set `interruption_queue = true`",
    );
}

fn api(found: &mut Found, cluster: &Cluster, cloud: &Cloud, port: u16) {
    for (pool, _) in aws::groups(cluster, cloud).filter(|(_, it)| it.kind.serves_api()) {
        found.refuse_if(
            kubernetes::api_port(cluster, &pool.config) != port,
            &["pools", &pool.name, "apiserver", "secure-port"],
            &format!("nodes and balancers call the API servers on port {port}"),
            "give the port in `cluster.endpoint` alone",
        );
    }
    found.warn_if(
        cloud.has(GroupKind::ApiServer) && nodes_balancer(cloud).is_none(),
        &["cloud", "load_balancer"],
        "nodes reach only the API servers that run etcd",
        "set `internal_api = true` under `[cloud.load_balancer]`",
    );
    let is_open = cloud.access.api.iter().any(|it| it == "0.0.0.0/0");
    let nodes = cloud.groups.values().filter(|it| it.kind.is_kubernetes());
    let mut subnets = nodes.flat_map(|it| &it.subnets);
    let are_known = subnets.all(|it| routing::is_behind_gateway(cloud, it));
    found.warn_if(
        nodes_balancer(cloud).is_some_and(|it| it.is_public) && !is_open && !are_known,
        &["cloud", "load_balancer"],
        "nodes call a public balancer from public addresses, which `api_access` must list",
        "list those that are not of kbuild's NAT gateways, or set `scheme = \"internal\"`",
    );
    if let Some(balancer) = &cloud.load_balancer {
        balancer_keys(found, balancer, port);
        balancer_subnets(found, cloud, balancer);
    }
}

fn balancer_keys(found: &mut Found, balancer: &LoadBalancer, port: u16) {
    let (at, keys) = (|key| ["cloud", "load_balancer", key], &balancer.settings);
    found.refuse_if(
        balancer.is_classic && keys.has("certificate"),
        &at("certificate"),
        "a classic balancer cannot both end TLS and pass it on to one port",
        "set `class = \"network\"`",
    );
    for key in ["certificate_port", "tls_policy"] {
        let is_idle = keys.has(key) && !keys.has("certificate");
        found.refuse_if(is_idle, &at(key), "there is no `certificate`", "remove it");
    }
    found.refuse_if(
        aws::certificate_port(balancer, port) == Some(port),
        &at("certificate_port"),
        "the endpoint's port must pass client certificates on to the API servers",
        "choose another, here or in `cluster.endpoint`",
    );
    found.warn_if(
        !balancer.is_classic && keys.has("idle_timeout_seconds"),
        &at("idle_timeout_seconds"),
        "only a classic balancer takes it",
        "remove it",
    );
    let interval = keys.table("access_log");
    let interval = interval.and_then(|it| it.number("interval_minutes"));
    found.refuse_if(
        interval.is_some_and(|it| it != 5 && it != 60),
        &["cloud", "load_balancer", "access_log", "interval_minutes"],
        "AWS has no such interval",
        "use 5 or 60",
    );
}

fn balancer_subnets(found: &mut Found, cloud: &Cloud, balancer: &LoadBalancer) {
    let at = ["cloud", "load_balancer", "subnets"];
    let known = Vec::from_iter(cloud.subnets.keys().map(String::as_str));
    for entry in balancer.settings.tables("subnets") {
        if let Some(name) = entry.text("name").filter(|it| !known.contains(it)) {
            let invalid = Invalid::unknown(name, "a subnet of this cluster", &known);
            return found.refuse_if(true, &at, &invalid.cause, &invalid.remedy);
        }
    }
    let subnets = aws::api_subnets(cloud, balancer);
    let remedy = "add a utility subnet, or set `scheme = \"internal\"`";
    let cause = "no subnet suits the balancer";
    found.refuse_if(subnets.is_empty(), &at, cause, remedy);
    for (index, (subnet, entry)) in subnets.iter().enumerate() {
        let address = entry.text("address").and_then(|it| it.parse().ok());
        let is_network = !balancer.is_classic;
        let faults = [
            (
                subnets[..index].iter().any(|it| it.0.zone == subnet.zone),
                "is the second in its zone",
                "keep one",
            ),
            (
                subnet.is_ipv6_only() || (balancer.is_public && !subnet.kind.is_public()),
                "is private, or has no IPv4 range",
                "name a utility subnet",
            ),
            (
                entry.has("elastic_ip") && !(is_network && balancer.is_public),
                "has `elastic_ip`, which is for a public network balancer",
                "remove that",
            ),
            (
                address.is_some() && (balancer.is_classic || balancer.is_public),
                "has `address`, which is for an internal network balancer",
                "remove that",
            ),
            (
                (address.zip(subnet.cidr)).is_some_and(|(it, range)| !range.contains(it)),
                "does not hold its `address`",
                "choose one inside it",
            ),
        ];
        for (is_so, cause, remedy) in faults {
            let cause = format!("the subnet {} {cause}", subnet.name);
            found.refuse_if(is_so, &at, &cause, remedy);
        }
    }
    let servers = cloud.groups.values().filter(|it| it.kind.serves_api());
    for zone in servers.flat_map(|it| &it.zones) {
        let is_served = subnets.iter().any(|it| it.0.zone.as_ref() == Some(zone));
        let cause = format!("the balancer has no subnet in {zone}, and sends nothing there");
        found.warn_if(!is_served && !subnets.is_empty(), &at, &cause, "add one");
    }
}

fn bastion(found: &mut Found, cluster: &Cluster, cloud: &Cloud) {
    let Some(keys) = cloud.settings.table("bastion_load_balancer") else {
        return;
    };
    let at = ["cloud", "aws", "bastion_load_balancer"];
    let has_none = !cloud.has(GroupKind::Bastion);
    found.refuse_if(has_none, &at, "no group is a bastion", "remove it");
    found.refuse_if(
        aws::balancer_subnets(cloud, keys.text("scheme") == Some("public")).is_empty(),
        &at,
        "no subnet suits the balancer",
        "add a utility subnet, or set `scheme = \"internal\"`",
    );
    let zone = cluster.dns.zone.as_ref().unwrap_or(&cloud.name);
    found.refuse_if(
        (keys.text("dns_name")).is_some_and(|it| !is_within(&it.to_lowercase(), zone)),
        &[&at[..], &["dns_name"]].concat(),
        &format!("this name is not in the zone {zone}"),
        "correct it, or `dns.zone`",
    );
}

fn store(found: &mut Found, cluster: &Cluster, cloud: &Cloud) {
    let is_unplaced = cluster.pull.as_ref().is_some_and(|pull| {
        let url = BucketUrl::parse(&pull.url).filter(|it| it.scheme == "s3");
        url.is_some_and(|it| it.region.is_none() && !it.has_endpoint)
            && pull.region.is_none()
            && pull.endpoint.is_none()
    });
    let partition = Partition::of(&cloud.region);
    found.refuse_if(
        is_unplaced && !partition.is_usual(),
        &["pull", "url"],
        &format!(
            "with no region, machines look for this bucket outside {}",
            partition.name
        ),
        &format!("add `region = \"{}\"`, or the bucket's own", cloud.region),
    );
}

fn parameter_readers(found: &mut Found, cloud: &Cloud) {
    for group in cloud.groups.values() {
        let arns = group.settings.texts("policy_arns").into_iter();
        let mut names = arns.filter_map(|arn| arn.rsplit('/').next());
        if let Some(name) = names.find(|it| PARAMETER_READERS.contains(it)) {
            found.warn_if(
                true,
                &["pools", &group.pool, "aws", "policy_arns"],
                &format!(
                    "{name} lets these machines read the pool keys of the account's other clusters"
                ),
                "use AmazonSSMManagedEC2InstanceDefaultPolicy, which reads no parameter",
            );
        }
    }
}

fn fitting(found: &mut Found, at: &[&str], name: &str, role: &Role) {
    let size = |all: &[_]| roles::document(all).to_string().len();
    let size = size(&role.statements) + size(&role.additional);
    found.refuse_if(
        size > MOST_POLICY_BYTES,
        at,
        &format!(
            "the role {name} would have {size} bytes of policy, and IAM takes {MOST_POLICY_BYTES}"
        ),
        "move `policy` to `policy_arns`, or give some pools an `instance_profile`",
    );
}

fn machines_roles(found: &mut Found, cluster: &Cluster, cloud: &Cloud) {
    let all = match roles::of_machines(cluster, cloud) {
        Ok(all) => all,
        Err(error) => {
            return found.refuse_if(true, &["pull", "url"], &error.to_string(), "change it");
        }
    };
    for (profile, role) in &all {
        let mut groups = cloud.groups.values();
        let (Profile::Made(name), Some(first)) = (
            profile,
            groups.find(|it| Profile::of(cloud, it) == *profile),
        ) else {
            continue;
        };
        fitting(found, &["pools", &first.pool, "aws", "policy"], name, role);
        for other in groups.filter(|it| Profile::of(cloud, it) == *profile) {
            for key in ["rights", "policy", "policy_arns"] {
                found.warn_if(
                    other.settings.get(key) != first.settings.get(key),
                    &["pools", &other.pool, "aws", key],
                    &format!(
                        "this pool shares the role {name} with {}, so each has the `{key}` of both",
                        first.pool
                    ),
                    "give both the same, or one an `instance_profile`",
                );
            }
        }
    }
}

fn service_accounts(found: &mut Found, cluster: &Cluster, cloud: &Cloud) {
    let (at, accounts) = (
        ["cloud", "aws", "service_accounts"],
        roles::of_service_accounts(cloud),
    );
    let has_provider = roles::has_oidc_provider(cloud);
    let asker = match accounts.is_empty() {
        true => "oidc_provider",
        false => "service_accounts",
    };
    found.refuse_if(
        has_provider && issuer::public(cluster).is_none(),
        &["cloud", "aws", asker],
        "IAM has no issuer to check the cluster's tokens with",
        "set `discovery_store` under `[kubernetes.service_accounts]`",
    );
    for (index, account) in accounts.iter().enumerate() {
        let (name, role) = (&account.role_name, &account.role);
        let is_twice = accounts[..index].iter().any(|it| it.role_name == *name);
        let cause = format!("two accounts would have the role {name}");
        found.refuse_if(is_twice, &at, &cause, "keep one");
        fitting(found, &at, name, role);
    }
}
