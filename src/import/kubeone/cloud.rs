//! `cloudProviderSpec`, as a pool's platform table.

use serde_json::Value;

use super::group::Group;
use super::optional;
use crate::cluster::Platform;
use crate::import::{Draft, Node};
use crate::provider::machine_controller::{ROUTE, cluster_tag, image_field, is_credential};
use crate::provider::{Key, Kind, Need};

/// Of each pair of these a pool needs one, so a template mark in them cannot just be left out.
const ALTERNATIVES: [&str; 4] = ["datastore", "datastore_cluster", "metro", "facilities"];

pub fn import(group: &Group, table: &Draft) {
    let keys = ROUTE
        .provider(group.platform)
        .map_or(&[][..], |it| it.machine);
    table.keep(&group.config.get("cloudProviderSpec"));
    if let Some(name) = image_field(group.platform) {
        image(&field(group, name), group.platform, table);
    }
    for key in keys.iter().filter(|key| !key.path.is_empty()) {
        let node = match field(group, key.path) {
            // Packet's token has two names.
            node if key.path == "apiKey" => node.or(field(group, "token")),
            node => node,
        };
        value(key, &node, table);
    }
}

fn field(group: &Group, path: &str) -> Node {
    let own = group.config.get("cloudProviderSpec");
    let Some(filler) = &group.filler else {
        return own.at(path);
    };
    let top = path.split('.').next().unwrap_or(path);
    if own.get(top).exists() {
        filler.get(top).skip();
        return own.at(path);
    }
    filler.at(path)
}

/// Any value may be written as `{value: …}`. A reference beside it wins.
fn unwrapped(node: &Node) -> Node {
    let is_reference = ["secretKeyRef", "configMapKeyRef"]
        .iter()
        .any(|it| !node.get(it).is_empty());
    match node.get("value") {
        value if value.exists() && !is_reference => value,
        _ => node.clone(),
    }
}

fn image(node: &Node, platform: Platform, table: &Draft) {
    let node = unwrapped(node);
    if node.is_map() {
        return node.lose("kbuild takes no reference here, so write the image's name or ID");
    }
    if matches!(
        platform,
        Platform::Nutanix | Platform::Openstack | Platform::Vsphere
    ) {
        return table.text("image", &node);
    }
    node.drop_marks();
    table.set("image", optional(&node), &node);
}

fn value(key: &Key, node: &Node, table: &Draft) {
    let mut node = node.clone();
    if is_credential(key) {
        let remedy = format!(
            "put it in a Secret and add `{}.secret = {{ name = \"…\", key = \"…\" }}`, \
             unless machine-controller has it in its environment",
            key.name
        );
        match node.is_map() {
            true => ["value", "configMapKeyRef"]
                .iter()
                .for_each(|it| node.get(it).credential(&*remedy)),
            false => node.credential(remedy),
        }
    } else if matches!(key.kind, Kind::Any(_)) {
        node = unwrapped(&node);
    }
    let is_needed = matches!(key.need, Need::Required(_)) || ALTERNATIVES.contains(&key.name);
    if !is_needed && !node.get("secretKeyRef").exists() && !node.get("configMapKeyRef").exists() {
        node.drop_marks();
    }
    table.take(key.name, &node, std::slice::from_ref(key));
}

/// kbuild adds the cluster's tag by itself, unless it is told not to.
pub fn settle_cluster_tag(aws: &Draft, from: &Node) {
    let cluster = aws.root().table("cluster").get("name").unwrap_or_default();
    let tag = cluster_tag(cluster.as_str().unwrap_or_default());
    match aws.table("tags").get(&tag) {
        None => aws.set("cluster_tag", false, from),
        Some(value) if value == "shared" => aws.table("tags").remove(&tag),
        Some(_) => {}
    }
    if aws
        .get("tags")
        .as_ref()
        .and_then(Value::as_object)
        .is_some_and(|it| it.is_empty())
    {
        aws.remove("tags");
    }
}
