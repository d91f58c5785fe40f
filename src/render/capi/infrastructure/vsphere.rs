//! vSphere's specs.

use serde_json::{Value, json};

use crate::provider::capi::vsphere::setting;
use crate::render::capi::{Scope, tidy};

pub fn usual_secret(cluster: &str) -> String {
    format!("{cluster}-vsphere-credentials")
}

pub(super) fn cluster(main: &Scope) -> Value {
    let (site, usual) = (main.site, usual_secret(main.cluster_name()));
    let mut spec = site.fields();
    spec["server"] = json!(setting(main.inputs.cluster, site, "server"));
    spec["controlPlaneEndpoint"] = main.endpoint();
    spec["identityRef"] = match site.text("identity") {
        Some(name) => json!({"kind": "VSphereClusterIdentity", "name": name}),
        None => {
            json!({"kind": "Secret", "name": site.text("credentials_secret").unwrap_or(&usual)})
        }
    };
    spec
}

pub(super) fn machine(scope: &Scope, image: &str) -> Value {
    let (cluster, machine) = (scope.inputs.cluster, &scope.managed.machine);
    let mut spec = tidy(machine.fields());
    spec["template"] = json!(image);
    spec["server"] = json!(setting(cluster, scope.site, "server"));
    spec["thumbprint"] = json!(scope.site.get("thumbprint"));
    for (key, field) in [
        ("datacenter", "datacenter"),
        ("datastore", "datastore"),
        ("resource_pool", "resourcePool"),
    ] {
        spec[field] = json!(setting(cluster, machine, key));
    }
    let devices = &mut spec["network"]["devices"];
    if devices.is_null() {
        *devices = json!([{"networkName": setting(cluster, machine, "network")}]);
    }
    for device in devices.as_array_mut().into_iter().flatten() {
        let ways = ["dhcp4", "dhcp6", "addressesFromPools"];
        if ways.iter().all(|way| device.get(way).is_none()) {
            device["dhcp4"] = json!(true);
        }
    }
    spec
}
