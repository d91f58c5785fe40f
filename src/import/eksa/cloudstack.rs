//! CloudStackDatacenterConfig and CloudStackMachineConfig.

use serde_json::json;

use super::Config;
use crate::import::{Draft, Node};
use crate::provider::capi::cloudstack::PROVIDER;

pub fn site(config: &Config) {
    let given = config.datacenter.get("spec");
    let (zones, old_zones) = (
        given.get("availabilityZones").list(),
        given.get("zones").list(),
    );
    for zone in &zones {
        add_domain(config, zone.get("name").text(), zone, &zone.get("zone"));
    }
    for (index, zone) in old_zones.iter().enumerate().filter(|_| zones.is_empty()) {
        add_domain(config, Some(format!("default-az-{index}")), &given, zone);
    }
    given
        .get("zones")
        .advise("`availabilityZones` replaces these, so move them there");
}

fn add_domain(config: &Config, name: Option<String>, account: &Node, zone: &Node) {
    // The Secret has it too, and the provider reads it there.
    account.get("managementApiEndpoint").skip();
    let domain = json!({
        "name": name,
        "zone": zone.get("name").text(),
        "zone_id": zone.get("id").text(),
        "network": zone.at("network.name").text(),
        "network_id": zone.at("network.id").text(),
        "domain": account.get("domain").text(),
        "account": account.get("account").text(),
        "credentials_secret": account.get("credentialsRef").text(),
    });
    config.site().push("failure_domains", domain, zone);
}

pub fn machine(table: &Draft, given: &Node) {
    let template = given.get("template");
    table.set(
        "image",
        template.get("id").text().or(template.get("name").text()),
        &template,
    );
    given.get("affinity").default_is("no");
    table.lift(given, PROVIDER.machine);
    let fields = [
        ("instance_type", "computeOffering.name"),
        ("instance_type_id", "computeOffering.id"),
        ("details", "userCustomDetails"),
        ("symlinks", "symlinks"),
    ];
    for (key, path) in fields {
        table.take(key, &given.at(path), PROVIDER.machine);
    }
}
