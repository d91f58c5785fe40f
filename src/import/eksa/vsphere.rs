//! VSphereDatacenterConfig and VSphereMachineConfig.

use serde_json::{Value, json};

use super::Config;
use crate::import::{Draft, Node};
use crate::provider::capi::vsphere::PROVIDER;

/// Each size's key and field, EKS Anywhere's default, and the least that a machine gets.
const SIZES: [(&str, &str, i64, i64); 3] = [
    ("cpus", "numCPUs", 2, 2),
    ("memory_mib", "memoryMiB", 8192, 2048),
    ("disk_gib", "diskGiB", 25, 1),
];

const ETCD_MEMORY_MIB: i64 = 8192;

pub fn site(config: &Config) {
    let (given, site) = (config.datacenter.get("spec"), config.site());
    site.take("server", &given.get("server"), PROVIDER.cluster);
    // With no thumbprint, the provider checks no certificate.
    let insecure = given.get("insecure");
    match insecure.flag() {
        Some(true) => {
            given.get("thumbprint").skip();
            (site.table("cloud_controller")).set("insecure", true, &insecure);
        }
        _ => site.text("thumbprint", &given.get("thumbprint")),
    }
    let remedy =
        "keep the VSphereFailureDomain and VSphereDeploymentZone objects that EKS Anywhere made";
    given.get("failureDomains").lose(remedy);
}

pub fn machine(config: &Config, pool: &Draft, given: &Node, group: &Node) {
    let (table, site) = (pool.table("vsphere"), config.datacenter.get("spec"));
    table.text("image", &given.get("template"));
    table.take("datacenter", &site.get("datacenter"), PROVIDER.machine);
    table.lift(given, PROVIDER.machine);
    table.texts("tags", &given.get("tags"));
    for (key, field, usual, least) in SIZES {
        let node = given.get(field);
        let size = node.number().filter(|size| *size > 0).unwrap_or(usual);
        let least = match key {
            "memory_mib" if pool.get("role") == Some("etcd".into()) => ETCD_MEMORY_MIB,
            _ => least,
        };
        if size < least {
            node.remark(
                format!("such a machine is given at least {least}"),
                "the spec says so too",
            );
        }
        table.set(key, size.max(least), &node);
    }
    let network = site
        .get("network")
        .text()
        .map(|name| match site.get("datacenter").peek() {
            Some(datacenter) if !name.starts_with('/') => format!("/{datacenter}/network/{name}"),
            _ => name,
        });
    let networks = given.get("networks");
    let adapters = networks
        .texts()
        .into_iter()
        .map(|name| json!({ "name": name, "dhcp4": true }));
    table.set("networks", adapters.collect::<Value>(), &networks);
    if !table.has("networks") {
        table.table("network").trace(&site.get("network"));
        table.set("network", network, &site.get("network"));
    }
    let domains = group.get("failureDomains");
    if let Some(first) = domains.list().first().and_then(Node::text) {
        let zone = format!(
            "{}-{}-{first}",
            config.cluster.name(),
            config.datacenter.name()
        );
        pool.table("machines").set("failure_domain", zone, &domains);
    }
    domains.advise("a pool has one failure domain, so add a pool for this one");
}
