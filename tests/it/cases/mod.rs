//! Faults that people have reported against related tools, and files as people really save them.

pub mod files;
mod keys;
mod nodes;
mod saved;
mod store;

use serde_json::Value;

use crate::support::{Project, run};

/// It ends in the pool's table.
const PLAIN: &str = "cluster.name = 'demo'\n[pools.web]\nrole = 'plain'\n";

/// Each document, as an independent reader of YAML 1.1 takes it.
fn as_yaml_1_1(project: &Project, text: &[u8]) -> Vec<Value> {
    project.write("read.yaml", text);
    let script =
        "import json, yaml; print(json.dumps(list(yaml.safe_load_all(open('read.yaml')))))";
    let read = run(project.command("/usr/bin/python3").args(["-c", script]));
    serde_json::from_value(read.ok().json()).unwrap()
}
