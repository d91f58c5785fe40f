//! machine-controller's objects, from a spec and back.

mod checks;
mod corpus;
mod deployments;
mod kubeone;
mod render;
mod round_trip;

use kbuild::cluster::Cluster;
use kbuild::import::{self, Outcome, Source};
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

/// A MachineDeployment for each platform.
pub fn every_platform() -> Vec<Value> {
    let least = LEAST
        .iter()
        .map(|(platform, _)| spec(platform, &stock_image(platform)));
    least.flat_map(|text| bodies(&cluster(&text))).collect()
}

/// The line that names one, on a platform that has no default.
fn stock_image(platform: &str) -> String {
    match platform {
        "nutanix" | "openstack" | "vsphere" => format!("{platform}.image = \"stock\""),
        _ => String::new(),
    }
}

struct Imported {
    spec: String,
    objects: Vec<Value>,
    /// A line for each.
    notes: String,
}

fn run_import(files: &[&str]) -> (Outcome, String) {
    let source = |(n, text): (usize, &&str)| Source::new(format!("file-{n}"), *text);
    let outcome = import::run(&Vec::from_iter(files.iter().enumerate().map(source)), None);
    let notes = outcome
        .notes
        .iter()
        .map(|note| format!("{note}\n"))
        .collect();
    (outcome, notes)
}

fn imported(files: &[&str]) -> Imported {
    let (outcome, notes) = run_import(files);
    let spec = outcome
        .spec
        .unwrap_or_else(|| panic!("{notes}\n{}", files.concat()));
    let managed = Some(cluster(&spec)).filter(|it| it.machines.is_some());
    let objects = managed.as_ref().map(bodies).unwrap_or_default();
    Imported {
        spec,
        objects,
        notes,
    }
}

fn refusal(files: &[&str]) -> String {
    let (outcome, notes) = run_import(files);
    assert_eq!(outcome.spec, None, "{notes}");
    notes
}

/// Each value by its path, but for those that Go reads as no value.
fn leaves(value: &Value) -> std::collections::BTreeMap<String, Value> {
    let inside: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(name, it)| (name.clone(), it)).collect(),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .map(|(n, it)| (n.to_string(), it))
            .collect(),
        _ if value.is_null() || value == "" => Vec::new(),
        _ => return [(String::new(), value.clone())].into(),
    };
    let below = |(name, value): (String, &Value)| {
        (leaves(value).into_iter()).map(move |(path, leaf)| (format!("/{name}{path}"), leaf))
    };
    inside.into_iter().flat_map(below).collect()
}

/// The paths at which two objects differ, but for kbuild's own labels.
fn differences(one: &Value, other: &Value) -> Vec<String> {
    let (one, other) = (leaves(one), leaves(other));
    let paths = std::collections::BTreeSet::from_iter(one.keys().chain(other.keys()));
    let differs = |path: &&String| {
        one.get(*path) != other.get(*path) && !path.starts_with("/metadata/labels/kbuild/")
    };
    paths.into_iter().filter(differs).cloned().collect()
}
