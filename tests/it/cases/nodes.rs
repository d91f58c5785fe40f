//! Labels, taints and ssh keys, as a kubelet and each controller are told them.

use std::collections::BTreeSet;
use std::io::Read;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::as_yaml_1_1;
use crate::support::Project;

const LOOKALIKES: [&str; 10] = [
    "off",
    "010",
    "on",
    "no",
    "y",
    "null",
    "1.30",
    "1e3",
    "0x1f",
    "2024-01-02",
];
const ALLOWED: [&str; 3] = [
    "node.kubernetes.io/tier",
    "topology.kubernetes.io/zone",
    "example.com/tier",
];
const RESERVED: [&str; 2] = ["node-role.kubernetes.io/batch", "app.kubernetes.io/part"];
const TAINTS: [&str; 3] = [
    "team:PreferNoSchedule",
    "team=ml:NoSchedule",
    "team=ml:NoExecute",
];

/// Each lookalike is a label's key and its value.
fn labels(more: &[&str]) -> BTreeSet<String> {
    let alike = LOOKALIKES.iter().map(|it| format!("{it}={it}"));
    alike
        .chain(ALLOWED.iter().chain(more).map(|it| format!("{it}=db")))
        .collect()
}

fn ssh_keys() -> [String; 2] {
    let key = |fields: &[&str]| {
        let sized = |it: &&str| [&(it.len() as u32).to_be_bytes(), it.as_bytes()].concat();
        let blob = Vec::from_iter(fields.iter().flat_map(sized));
        format!("{} {}", fields[0], BASE64_STANDARD.encode(blob))
    };
    [
        key(&[
            "sk-ecdsa-sha2-nistp256@openssh.com",
            "nistp256",
            "q",
            "ssh:",
        ]),
        key(&["ssh-rsa", "e", "n"]) + " a comment with spaces",
    ]
}

fn project(top: &str, pool: &str, reserved: &[&str]) -> Project {
    let line = |label: String| format!("labels.'{}'\n", label.replace('=', "' = '"));
    let (labels, keys) = (
        String::from_iter(labels(reserved).into_iter().map(line)),
        ssh_keys(),
    );
    Project::new(&format!(
        "cluster = {{ name = 'demo', kubernetes = '1.34.2', endpoint = 'https://192.0.2.5:6443' }}\n\
         ssh.authorized_keys = {keys:?}\n{top}\n\
         [pools.w]\nrole = 'worker'\ntaints = {TAINTS:?}\n{labels}{pool}"
    ))
}

fn set(list: &str) -> BTreeSet<String> {
    list.split(',').map(String::from).collect()
}

fn rendered(project: &Project, what: &str, kind: &str) -> Value {
    let documents = as_yaml_1_1(project, &project.kbuild(&["render", what]).ok().stdout);
    let mut documents = documents.into_iter();
    documents.find(|it| it["kind"] == kind).unwrap()["spec"]["template"].take()
}

fn taints(list: &Value) -> BTreeSet<String> {
    let text = |it: &Value| {
        let part = |key: &str| it[key].as_str().unwrap_or_default();
        format!("{}={}:{}", part("key"), part("value"), part("effect")).replace("=:", ":")
    };
    list.as_array().unwrap().iter().map(text).collect()
}

/// <https://github.com/siderolabs/talos/issues/6750>, <https://github.com/kubernetes/kops/issues/13351>
#[test]
fn a_kubelet_registers_with_every_taint_and_only_the_labels_that_it_may_set() {
    let control = "images.node.recipes = ['kubernetes']\n\
                   pools.c = { image = 'node', role = 'control-plane', hosts.c = '192.0.2.5' }";
    let project = project(control, "image = 'node'\nhosts.w = '192.0.2.6'", &RESERVED);
    let tarball = project.kbuild(&["show", "config/w"]).ok().stdout;
    let mut all = String::new();
    for entry in tar::Archive::new(&tarball[..]).entries().unwrap() {
        entry.unwrap().read_to_string(&mut all).unwrap();
        all.push('\n');
    }
    let value = |name: &str| set(all.lines().find_map(|it| it.strip_prefix(name)).unwrap());
    assert_eq!(value("LABELS="), labels(&[]));
    assert_eq!(value("TAINTS="), set(&TAINTS.join(",")));
    assert!(all.contains("--node-labels=${LABELS}"), "{all}");
}

/// <https://github.com/coreos/coreos-cloudinit/issues/316>, <https://github.com/canonical/cloud-init/issues/3680>
#[test]
#[ignore = "needs tests/run"]
fn cluster_api_gets_labels_as_text_and_every_taint_and_key() {
    let top = "machines.controller = 'capi'\nkubernetes.pod_network = false";
    let pool = "count = 1\ndocker.image = 'kindest/node'";
    let project = project(top, pool, &RESERVED[..1]);
    let config = &rendered(&project, "capi", "KubeadmConfigTemplate")["spec"];
    let node = &config["joinConfiguration"]["nodeRegistration"];
    let mut flags = node["kubeletExtraArgs"].as_array().unwrap().iter();
    let flag = flags.find(|it| it["name"] == "node-labels").unwrap();
    assert_eq!(set(flag["value"].as_str().unwrap()), labels(&[]));
    assert_eq!(taints(&node["taints"]), set(&TAINTS.join(",")));
    // The provider pastes each key into YAML as it is.
    let keys = config["users"][0]["sshAuthorizedKeys"]
        .as_array()
        .unwrap()
        .iter();
    let pasted = String::from_iter(keys.map(|it| format!("- {}\n", it.as_str().unwrap())));
    assert_eq!(
        as_yaml_1_1(&project, pasted.as_bytes()),
        [json!(ssh_keys())]
    );
    let machine = rendered(&project, "capi", "MachineDeployment");
    assert_eq!(machine["metadata"]["labels"][RESERVED[0]], "db");

    project.edit(RESERVED[0], RESERVED[1]);
    (project.kbuild(&["render", "capi"]).exits(2)).says(&[RESERVED[1]]);
}

#[test]
#[ignore = "needs tests/run"]
fn machine_controller_gets_labels_as_text_and_every_taint_and_key() {
    let top = "machines.controller = 'machine-controller'";
    let project = project(top, "count = 1\nhetzner.instance_type = 'cx22'", &RESERVED);
    let machine = &rendered(&project, "machine-controller", "MachineDeployment")["spec"];
    for label in labels(&RESERVED) {
        let (key, value) = label.split_once('=').unwrap();
        assert_eq!(machine["metadata"]["labels"][key], value);
    }
    assert_eq!(taints(&machine["taints"]), set(&TAINTS.join(",")));
    assert_eq!(
        machine["providerSpec"]["value"]["sshPublicKeys"],
        json!(ssh_keys())
    );
}
