//! The Cluster API route.

mod import;
mod oracles;
mod properties;
mod render;
mod rules;

use std::path::Path;
use std::sync::Arc;

use kbuild::cluster::{Cluster, Invalid};
use kbuild::render::objects::Object;
use kbuild::spec::{self, Checked};
use serde_json::{Value, json};

use crate::generated;

const PLATFORMS: [&str; 5] = ["cloudstack", "docker", "nutanix", "tinkerbell", "vsphere"];

/// The files beside `everything.toml`.
#[rustfmt::skip]
const FILES: [(&str, &str); 3] = [
    ("network.yaml", "\u{feff}{apiVersion: v1, kind: ConfigMap, metadata: {name: network}}\n"),
    ("login.yaml", "apiVersion: v1\nkind: \"Secret\"\nmetadata: {name: login}\nstringData: {word: hunter2}\n"),
    ("ca.pem", "-----BEGIN CERTIFICATE-----\nBBBB\n-----END CERTIFICATE-----\n"),
];

fn provider_table(size: &str, platform: &str) -> Value {
    let all: Value = toml::from_str(include_str!("providers.toml")).unwrap();
    all[size][platform].clone()
}

/// A control plane `main` and workers `web`, with nothing that can be left out.
fn least(platform: &str) -> Value {
    let pool =
        |role| json!({"role": role, "count": 3, platform: {"image": "https://example.com/a.gz"}});
    json!({
        "cluster": {"name": "shop", "kubernetes": "1.34.3", "endpoint": "https://192.0.2.10:6443"},
        "kubernetes": {"pod_network": false},
        "machines": {"controller": "capi", platform: provider_table("least", platform)},
        "pools": {"main": pool("control-plane"), "web": pool("worker")},
    })
}

fn everything(platform: &str) -> Value {
    let text = include_str!("everything.toml").replace("PLATFORM", platform);
    let mut spec: Value = toml::from_str(&text).unwrap();
    spec["machines"][platform] = provider_table("least", platform);
    merge(
        &mut spec["machines"][platform],
        &provider_table("most", platform),
    );
    spec
}

/// As a JSON merge patch: null takes a key out.
fn merge(into: &mut Value, patch: &Value) {
    let (Some(table), Some(patch)) = (into.as_object_mut(), patch.as_object()) else {
        return *into = patch.clone();
    };
    for (key, value) in patch {
        match value {
            Value::Null => drop(table.remove(key)),
            _ => merge(table.entry(key).or_insert(Value::Null), value),
        }
    }
}

fn with(mut spec: Value, patch: &Value) -> Value {
    merge(&mut spec, patch);
    spec
}

fn parse(spec: &Value) -> Checked<Cluster> {
    let files = |path: &Path| {
        let file = FILES.iter().find(|(name, _)| Path::new(name) == path);
        let bytes = file.map(|(_, text)| Arc::<[u8]>::from(text.as_bytes()));
        bytes.ok_or_else(|| Invalid::new("there is no such file", "name another"))
    };
    spec::parse(spec::FILE_NAME, generated::toml(spec).as_bytes(), &files)
}

#[track_caller]
fn objects(spec: &Value) -> Vec<Object> {
    let Checked { value, diagnostics } = parse(spec);
    generated::objects(&value.unwrap_or_else(|| panic!("{diagnostics:#?}")))
}

/// The one whose kind ends so, of `pool` or else of the whole cluster.
#[track_caller]
fn body<'a>(objects: &'a [Object], kind: &str, pool: &str) -> &'a Value {
    let is_it =
        |it: &&Object| it.kind().ends_with(kind) && it.pool.as_deref().unwrap_or("") == pool;
    let found = objects.iter().find(is_it);
    &found.unwrap_or_else(|| panic!("no {kind}")).body
}

#[track_caller]
fn named<'a>(objects: &'a [Object], kind: &str, name: &str) -> &'a Object {
    let found = objects
        .iter()
        .find(|it| it.kind() == kind && it.name() == name);
    found.unwrap_or_else(|| panic!("no {kind} {name}"))
}

/// The item of `list` whose `key` is `value`, or null.
fn item<'a>(list: &'a Value, key: &str, value: &str) -> &'a Value {
    let mut items = list.as_array().into_iter().flatten();
    items.find(|it| it[key] == value).unwrap_or(&Value::Null)
}

fn yaml(text: &Value) -> Value {
    serde_saphyr::from_str(text.as_str().unwrap()).unwrap()
}
