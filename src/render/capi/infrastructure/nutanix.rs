//! Nutanix's specs.

use serde_json::{Value, json};

use crate::provider::Settings;
use crate::provider::capi::is_uuid;
use crate::provider::capi::nutanix::{server, subnets};
use crate::render::capi::Scope;

pub fn usual_secret(cluster: &str) -> String {
    format!("capx-{cluster}")
}

pub(super) fn cluster(main: &Scope) -> Value {
    let domains = main.site.tables("failure_domains");
    let domains = domains.iter().map(|domain| {
        let mut fields = domain.fields();
        fields["cluster"] = json!(domain.text("cluster").map(identifier));
        fields["subnets"] = subnet_list(domain);
        fields
    });
    json!({
        "controlPlaneEndpoint": main.endpoint(),
        "prismCentral": prism_central(main),
        "failureDomains": Vec::from_iter(domains),
    })
}

pub(in crate::render::capi) fn prism_central(main: &Scope) -> Value {
    let (site, usual) = (main.site, usual_secret(main.cluster_name()));
    let (address, port) = server(main.inputs.cluster, site).unzip();
    let secret = site.text("credentials_secret").unwrap_or(&usual);
    json!({
        "address": address,
        "port": port,
        "insecure": site.is_on("insecure"),
        "additionalTrustBundle": site.get("ca").map(|ca| json!({"kind": "String", "data": ca})),
        "credentialRef": {"kind": "Secret", "name": secret},
    })
}

pub(super) fn machine(scope: &Scope, image: &str) -> Value {
    let machine = &scope.managed.machine;
    let mut spec = machine.fields();
    spec["image"] = identifier(image);
    spec["memorySize"] = json!(machine.number("memory_mib").map(quantity));
    spec["systemDiskSize"] = json!(machine.number("disk_gib").map(|gib| quantity(gib * 1024)));
    spec["subnet"] = subnet_list(machine);
    for key in ["cluster", "project"] {
        spec[key] = json!(machine.text(key).map(identifier));
    }
    if scope.pool.image.is_some() {
        spec["bootType"] = json!("uefi");
    }
    let categories = machine.get("categories").and_then(Value::as_object);
    let categories = categories.into_iter().flatten().flat_map(|(key, given)| {
        let values = given
            .as_array()
            .map_or(std::slice::from_ref(given), Vec::as_slice);
        (values.iter()).map(move |value| json!({"key": key, "value": value}))
    });
    spec["additionalCategories"] = categories.collect();
    let gpus = machine.get("gpus").and_then(Value::as_array);
    let gpus = gpus.into_iter().flatten().map(|gpu| {
        let way = if gpu.is_number() { "deviceID" } else { "name" };
        json!({"type": way, way: gpu})
    });
    spec["gpus"] = gpus.collect();
    spec
}

fn identifier(text: &str) -> Value {
    let way = if is_uuid(text) { "uuid" } else { "name" };
    json!({"type": way, way: text})
}

fn subnet_list(settings: &Settings) -> Value {
    subnets(settings).into_iter().map(identifier).collect()
}

/// As Kubernetes would write it back.
fn quantity(mib: i64) -> String {
    let units = [("Ti", 1 << 20), ("Gi", 1 << 10)];
    let whole = units.into_iter().find(|(_, size)| mib % size == 0);
    let (unit, size) = whole.unwrap_or(("Mi", 1));
    format!("{}{unit}", mib / size)
}
