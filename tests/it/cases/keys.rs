//! The spec's keys: none is dropped, and their order means nothing.

use std::path::Path;
use std::sync::Arc;

use kbuild::cluster::Invalid;
use kbuild::spec;
use serde_json::Value;

use super::PLAIN;
use crate::generated::toml;
use crate::support::Project;

/// The JSON pointer of each table, at any depth.
fn tables(value: &Value, at: &str, found: &mut Vec<String>) {
    match value {
        Value::Object(entries) => {
            found.push(at.to_owned());
            for (key, inner) in entries {
                tables(inner, &format!("{at}/{}", key.replace('/', "~1")), found);
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                tables(item, &format!("{at}/{index}"), found);
            }
        }
        _ => {}
    }
}

/// <https://github.com/kubernetes/kops/issues/123>
#[test]
fn an_unknown_key_is_refused_at_its_line_or_counts_at_every_depth() {
    let manifest = "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}";
    let files = |path: &Path| match path.starts_with("recipes") {
        true => Err(Invalid::new("there is no such file", "")),
        false => Ok(Arc::from(manifest.as_bytes())),
    };
    let mut tried = 0;
    for text in [
        include_str!("../../../examples/demo/kbuild.toml"),
        include_str!("../../../examples/autoscaled/kbuild.toml"),
        include_str!("../../../examples/aws/kbuild.toml"),
        include_str!("../../../examples/gce/kbuild.toml"),
        include_str!("../kops/aws.toml"),
    ] {
        let clean = spec::parse("spec", text.as_bytes(), &files).value.unwrap();
        let (whole, mut all) = (::toml::from_str(text).unwrap(), Vec::new());
        tables(&whole, "", &mut all);
        for pointer in all {
            let mut edited: Value = whole.clone();
            edited.pointer_mut(&pointer).unwrap()["tiants"] = "x".into();
            let text = toml(&edited);
            let line = text.lines().position(|it| it.contains("tiants")).unwrap() + 1;
            let checked = spec::parse("spec", text.as_bytes(), &files);
            let json = |it| serde_json::to_string(it).unwrap();
            match &checked.value {
                // A table whose keys the user chooses.
                Some(cluster) => assert_ne!(json(cluster), json(&clean), "{pointer}"),
                None => {
                    let found = &checked.diagnostics;
                    assert!(
                        found.iter().any(|it| it.line == line),
                        "{pointer}: {found:#?}"
                    );
                }
            }
            tried += 1;
        }
    }
    assert!(tried > 50);
}

/// <https://github.com/kubernetes/kops/issues/3450>
#[test]
fn the_order_of_labels_and_pools_changes_no_artifact() {
    let ids = |pools: [&str; 2], labels: &str| {
        let pools = pools.join("\n").replace("LABELS", labels);
        let project = Project::new(&format!(
            "cluster = {{ name = 'a', kubernetes = '1.34' }}\nimages.node.recipes = ['kubernetes']\n{pools}"
        ));
        let build = ["build", "--json", "config/", "cloud-init/", "ignition/"];
        project.kbuild(&build).ok().json()
    };
    let control = "pools.c = { role = 'control-plane', image = 'node', hosts.c = '192.0.2.1' }";
    let workers =
        "pools.w = { role = 'worker', image = 'node', hosts.w = '192.0.2.2', labels = { LABELS } }";
    assert_eq!(
        ids([control, workers], "a = '1', b = '2'"),
        ids([workers, control], "b = '2', a = '1'")
    );
}

/// <https://github.com/aws/eks-anywhere/issues/3466>
#[test]
fn ranges_may_touch_but_not_overlap() {
    let network = "network = { nodes = '10.20.0.0/16', pods = '10.20.128.0/17' }";
    let project = Project::new(&format!("{network}\ncluster.kubernetes = '1.34'\n{PLAIN}"));
    (project.kbuild(&["validate"]).exits(2)).says(&["10.20.128.0/17 overlaps 10.20.0.0/16"]);
    project.edit("10.20.128.0/17", "10.21.0.0/16");
    project.kbuild(&["validate"]).ok();
}
