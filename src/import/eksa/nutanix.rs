//! NutanixDatacenterConfig and NutanixMachineConfig.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::Config;
use crate::import::{Draft, Node};
use crate::provider::capi::nutanix::{PROVIDER, USUAL_PORT};

pub(super) fn site(config: &Config) {
    let (given, site) = (config.datacenter.get("spec"), config.site());
    given.get("port").default_is(&USUAL_PORT.to_string());
    given.get("insecure").default_is("false");
    let fields = [
        ("server", "endpoint"),
        ("port", "port"),
        ("insecure", "insecure"),
        ("ca", "additionalTrustBundle"),
    ];
    for (key, field) in fields {
        site.take(key, &given.get(field), PROVIDER.cluster);
    }
    // EKS Anywhere copies that Secret to the one whose name is kbuild's default.
    given.get("credentialRef").skip();
    site.table("cloud_controller")
        .texts("ignored_addresses", &given.get("ccmExcludeNodeIPs"));
    for domain in given.get("failureDomains").list() {
        let table = json!({
            "name": domain.get("name").text(),
            "cluster": identifier(&domain.get("cluster")),
            "subnet": subnets(&domain.get("subnets")),
        });
        site.push("failure_domains", table, &domain);
    }
}

/// The failure domains over which a worker group is spread, each with its name.
pub(super) fn domains_of(config: &Config, group: &str) -> Vec<(String, Node)> {
    let domains = config
        .datacenter
        .at("spec.failureDomains")
        .items()
        .into_iter();
    let has_group = |domain: &Node| {
        domain
            .get("workerMachineGroups")
            .texts()
            .iter()
            .any(|it| it == group)
    };
    (domains
        .filter(has_group)
        .filter_map(|it| Some((it.get("name").text()?, it))))
    .collect()
}

pub fn place(pool: &Draft, domain: &Node) {
    pool.table("machines")
        .text("failure_domain", &domain.get("name"));
    pool.table("nutanix")
        .set("cluster", identifier(&domain.get("cluster")), domain);
    pool.table("nutanix")
        .set("subnet", subnets(&domain.get("subnets")), domain);
}

pub fn subnets(list: &Node) -> Value {
    one_or_more(list.list().iter().filter_map(identifier).collect())
}

fn one_or_more(texts: Vec<String>) -> Value {
    match &texts[..] {
        [one] => json!(one),
        _ => json!(texts),
    }
}

/// A name or a UUID, whichever `type` chooses.
pub fn identifier(node: &Node) -> Option<String> {
    let (name, uuid) = (node.get("name").text(), node.get("uuid").text());
    match node.get("type").text().as_deref() {
        Some("uuid") => uuid,
        _ => name.or(uuid),
    }
}

pub fn machine(table: &Draft, given: &Node) {
    table.lift(given, PROVIDER.machine);
    for key in ["image", "cluster", "subnet", "project"] {
        table.set(key, identifier(&given.get(key)), &given.get(key));
    }
    for (key, field, unit) in [
        ("memory_mib", "memorySize", 1 << 20),
        ("disk_gib", "systemDiskSize", 1 << 30),
    ] {
        table.set(key, given.get(field).quantity(unit), &given.get(field));
    }
    let (listed, mut categories) = (
        given.get("additionalCategories"),
        BTreeMap::<_, Vec<_>>::new(),
    );
    for item in listed.list() {
        if let Some((key, value)) = item.get("key").text().zip(item.get("value").text()) {
            categories.entry(key).or_default().push(value);
        }
    }
    let categories = categories
        .into_iter()
        .map(|(key, values)| (key, one_or_more(values)));
    table.set("categories", categories.collect::<Value>(), &listed);
    let gpu = |item: &Node| {
        let (name, id) = (item.get("name").text(), item.get("deviceID").number());
        match item.get("type").text().as_deref() {
            Some("deviceID") => json!(id),
            _ => name.map_or(json!(id), Value::from),
        }
    };
    table.set(
        "gpus",
        given.get("gpus").list().iter().map(gpu).collect::<Value>(),
        &given.get("gpus"),
    );
}
