//! A default that the schema gives is the reader's: writing it out changes nothing.

use std::collections::BTreeSet;

use kbuild::spec::schema::{Document, Key, Need, Shape, When};
use kbuild::spec::{self, Folder};
use serde_json::Value;

use super::{assert_none, visit};
use crate::support::Project;

/// Between them they have each table that has a default, and leave the defaults out.
const SPECS: [&str; 2] = [
    r#"
    cluster = { name = "a", kubernetes = "1.34" }
    network.nodes = "192.0.2.0/24"
    kubernetes = {}
    ssh = {}
    sources = {}
    ignition = {}
    pull.url = "s3://bucket"
    dns.zone = "example.com"
    metal = {}
    repositories.own = { url = "https://example.com", suite = "trixie", key = "puppet/site.pp" }
    providers.http.url = "https://example.com"
    providers.oci.repository = "example.com/nodes"
    images.node = { recipes = ["kubernetes"], files."/etc/a".text = "" }

    [pools.control]
    role = "control-plane"
    image = "node"
    hosts.a = { address = "192.0.2.1", mac = ["52:54:00:00:00:01", "52:54:00:00:00:02"] }
    files."/etc/b".text = ""
    units."a.service" = { text = "", drop_ins.a.text = "" }
    users.a = {}
    checks.a.command = ["true"]
    puppet.source = "puppet"

    [pools.stock]
    role = "plain"
    count = 1
    bootstrap.mirrors = ["https://example.com"]
    "#,
    r#"
    cluster = { name = "a", kubernetes = "1.34" }
    pull.url = "s3://bucket"
    cloud = { platform = "aws", region = "eu-west-1", zones = ["eu-west-1a"], load_balancer = {} }
    images.node.recipes = ["kubernetes", "aws"]
    pools.control = { role = "control-plane", image = "node", count = 1, aws.instance_type = "t3.large" }
    "#,
];

/// The keys with defaults that `value`'s tables lack, each with a pointer to its table.
fn left_out<'k>(shape: &'k Shape, value: &Value, pointer: &str) -> Vec<(String, &'k Key)> {
    let (mut all, Some(entries)) = (Vec::new(), value.as_object()) else {
        return Vec::new();
    };
    let within = |shape: &'k Shape, name: &str| {
        let pointer = format!("{pointer}/{}", name.replace('/', "~1"));
        left_out(shape, &entries[name], &pointer)
    };
    for shape in shape.alternatives() {
        match shape {
            Shape::Map(_, entry) => all.extend(entries.keys().flat_map(|it| within(entry, it))),
            Shape::Table(keys) => {
                for key in keys.iter().filter(|key| key.when == When::Always) {
                    if entries.contains_key(key.name) {
                        all.extend(within(&key.shape, key.name));
                    } else if matches!(key.need, Need::Default(_)) {
                        all.push((pointer.to_owned(), key));
                    }
                }
            }
            _ => {}
        }
    }
    all
}

#[test]
fn writing_a_default_out_changes_nothing() {
    let project = Project::empty();
    project.write("puppet/site.pp", "");
    project.write("puppet/manifests/site.pp", "");
    let files = Folder::new(&project.dir).unwrap();
    let read = |spec: &Value| {
        let text = toml::to_string(spec).unwrap();
        spec::parse("kbuild.toml", text.as_bytes(), &files)
    };
    let shape = Shape::Table(Document::Spec.keys());
    let (mut tried, mut faults) = (BTreeSet::new(), Vec::new());
    for spec in SPECS.map(|it| toml::from_str::<Value>(it).unwrap()) {
        let terse = read(&spec);
        assert!(terse.value.is_some(), "{:#?}", terse.diagnostics);
        for (table, key) in left_out(&shape, &spec, "") {
            let (mut spec, Need::Default(json)) = (spec.clone(), key.need) else {
                continue;
            };
            spec.pointer_mut(&table).unwrap()[key.name] = serde_json::from_str(json).unwrap();
            // Some keys are not for every pool.
            if let Some(cluster) = read(&spec).value {
                tried.insert((key.name, key.about, json));
                if Some(cluster) != terse.value {
                    faults.push(format!("{table}/{} = {json} is not the default", key.name));
                }
            }
        }
    }
    // Providers' defaults are taken from the tables that the reader uses.
    visit(&shape, &[], &mut |path| {
        let key = path.last().unwrap();
        if let Need::Default(json) = key.need
            && path.iter().all(|it| it.when == When::Always)
            && !tried.contains(&(key.name, key.about, json))
        {
            faults.push(format!("no spec here takes {} = {json}", key.name));
        }
    });
    assert_none(faults);
}
