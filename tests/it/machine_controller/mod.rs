//! machine-controller's objects, from a spec and back.

mod checks;
mod render;

use kbuild::cluster::Cluster;
use serde_json::Value;

use crate::generated::{objects, parse};

const HEAD: &str = r#"
[cluster]
name = "demo"
kubernetes = "1.34.2"

[machines]
controller = "machine-controller"
"#;

/// With these, a pool may have `image = "node"`.
const OWN_IMAGE: &str = r#"
[pull]
url = "s3://fleet/demo"

[network]
nodes = "192.0.2.0/24"

[images.node]
recipes = ["kubernetes", "aws", "azure", "gce", "hetzner", "nutanix", "openstack", "vsphere"]

[pools.control]
role = "control-plane"
image = "node"
hosts = { cp-1 = "192.0.2.10" }
"#;

/// The least that each platform takes, but for an image.
#[rustfmt::skip]
const LEAST: [(&str, &str); 10] = [
    ("aws", r#"instance_type = "t3.medium", disk_gib = 50, region = "eu-west-1", zone = "eu-west-1a", vpc = "vpc-1", security_groups = ["sg-1"], instance_profile = "nodes""#),
    ("azure", r#"location = "westeurope", resource_group = "demo", instance_type = "Standard_D2s_v5", network = "demo", subnet = "nodes""#),
    ("digitalocean", r#"region = "fra1", instance_type = "s-2vcpu-4gb""#),
    ("equinixmetal", r#"metro = "am", instance_type = "c3.small.x86""#),
    ("gce", r#"zone = "europe-west3-a", instance_type = "e2-standard-2""#),
    ("hetzner", r#"instance_type = "cx22""#),
    ("nutanix", r#"cpus = 2, memory_mib = 4096, subnet = "nodes""#),
    ("openstack", r#"instance_type = "m1.medium""#),
    ("packet", r#"facilities = ["ams1"], instance_type = "c3.small.x86""#),
    ("vsphere", r#"datastore = "fast""#),
];

/// A spec that ends in the pool `workers`, whose platform has the least in `[machines.PLATFORM]`.
fn spec(platform: &str, pool: &str) -> String {
    let least = LEAST.iter().find(|it| it.0 == platform).unwrap().1;
    let own = if pool.contains("image = \"node\"") {
        OWN_IMAGE
    } else {
        ""
    };
    let count = if pool.contains("count =") {
        ""
    } else {
        "count = 1"
    };
    let table = match pool.contains(&format!("{platform}.")) {
        true => String::new(),
        false => format!("{platform} = {{}}"),
    };
    format!(
        "{HEAD}{platform} = {{ {least} }}\n{own}\n[pools.workers]\nrole = \"worker\"\n{count}\n{table}\n{pool}\n"
    )
}

fn cluster(text: &str) -> Cluster {
    let checked = parse(text);
    (checked.value).unwrap_or_else(|| panic!("{text}\n{:#?}", checked.diagnostics))
}

fn bodies(cluster: &Cluster) -> Vec<Value> {
    objects(cluster).into_iter().map(|it| it.body).collect()
}

fn config(group: &Value) -> &Value {
    &group["spec"]["template"]["spec"]["providerSpec"]["value"]
}
