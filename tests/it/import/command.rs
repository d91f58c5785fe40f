//! What the command prints, and how it exits.

use std::fs::File;

use super::{VSPHERE, with_spec};
use crate::support::{KBUILD, Project, edited, run};

const SPEC: &str = r#"[cluster]
name = "shop"
kubernetes = "1.30"
endpoint = "https://10.0.0.10:6443"

[network]
pods = "192.168.0.0/16"

[ssh]
user = "ops"
authorized_keys = [
    "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4f",
]

[kubernetes]
pod_network = false

[machines]
controller = "capi"
namespace = "eksa-system"

[machines.vsphere]
server = "vcenter.example.com"
thumbprint = "AB:CD"
datacenter = "dc1"
datastore = "ssd"
network = "/dc1/network/nodes"
memory_mib = 8192
disk_gib = 25

[pools.control-plane]
role = "control-plane"
count = 3

[pools.control-plane.vsphere]
image = "ubuntu-1.30"
cpus = 2

[pools.web]
role = "worker"
count = { min = 2, max = 9, start = 4 }
labels = { tier = "web" }
taints = ["team=web:NoSchedule"]

[pools.web.vsphere]
image = "ubuntu-1.30"
cpus = 8
"#;

fn project(config: &str) -> Project {
    let project = Project::empty();
    project.write("in.yaml", config);
    project
}

#[test]
fn the_spec_is_tidy_and_valid() {
    let project = project(VSPHERE);
    let ran = project.kbuild(&["import", "in.yaml", "--strict"]).ok();
    let ran =
        ran.says(&["note: in.yaml:6: Cluster/shop spec.kubernetesVersion: Kubernetes 1.30 is old"]);
    assert_eq!(ran.text(), SPEC);
    project.write("kbuild.toml", ran.text());
    assert_eq!(project.kbuild(&["validate"]).ok().stderr, "");
}

#[test]
fn files_and_standard_input_add_up() {
    let (first, rest) = VSPHERE.split_once("---\n").unwrap();
    let project = project(first);
    project.write("rest.yaml", rest);
    let mut command = project.command(KBUILD);
    command
        .args(["import", "-", "in.yaml"])
        .stdin(File::open(project.path("rest.yaml")).unwrap());
    assert_eq!(run(&mut command).ok().text(), SPEC);
    let alone = project.kbuild(&["import", "in.yaml"]).exits(2);
    alone.says(&["in.yaml:27: Cluster/shop spec.datacenterRef: there is no VSphereDatacenterConfig named \"north\""]);
}

#[test]
fn a_loss_is_listed_and_fails_a_strict_import() {
    let project = project(&with_spec("gitOpsRef: {kind: FluxConfig, name: flux}"));
    let warning =
        "warning: in.yaml:27: Cluster/shop spec.gitOpsRef: not carried over; leave Flux running";
    assert_eq!(
        project
            .kbuild(&["import", "in.yaml"])
            .ok()
            .says(&[warning])
            .text(),
        SPEC
    );
    let strict = project.kbuild(&["import", "in.yaml", "--strict"]).exits(1);
    assert_eq!(strict.says(&[warning, "1 field cannot"]).text(), "");

    let json = project.kbuild(&["import", "in.yaml", "--json"]).ok().json();
    assert_eq!(
        (&json["cluster"], &json["spec"]),
        (&"shop".into(), &SPEC.into())
    );
    let loss = json["notes"].as_array().unwrap().last().unwrap();
    assert_eq!(
        (&loss["severity"], &loss["line"]),
        (&"loss".into(), &27.into())
    );
    assert_eq!(loss["path"], "spec.gitOpsRef");
    let strict = project
        .kbuild(&["import", "in.yaml", "--json", "--strict"])
        .exits(1);
    assert!(strict.json()["spec"].is_null());
}

#[test]
fn one_of_several_clusters_must_be_chosen() {
    let project = project(VSPHERE);
    let other = edited(
        VSPHERE.split("---\n").next().unwrap(),
        "name: shop",
        "name: blog",
    );
    project.write("other.yaml", other);
    let import =
        |more: &[&str]| project.kbuild(&[&["import", "in.yaml", "other.yaml"], more].concat());
    import(&[])
        .exits(2)
        .says(&["there are 2 clusters", "`blog` or `shop`"]);
    import(&["--cluster", "shed"])
        .exits(2)
        .says(&["no cluster is named \"shed\""]);
    assert_eq!(import(&["--cluster", "shop", "--strict"]).ok().text(), SPEC);
}

#[test]
fn wrong_calls_exit_with_2() {
    let project = project("apiVersion: v1\nkind: Service\n");
    let calls: [(&[&str], &str); 7] = [
        (&[], "FILE"),
        (&["none.yaml"], "cannot read none.yaml"),
        (&["."], "cannot read ."),
        (&["-"], "standard input: there is no object"),
        (&["in.yaml"], "no cluster can be made from `Service`"),
        (&["in.yaml", "--context", "a"], "--context"),
        (&["--live", "--offline"], "--offline forbids"),
    ];
    for (args, message) in calls {
        let ran = project.kbuild(&[&["import"], args].concat());
        assert_eq!(ran.exits(2).says(&[message]).text(), "");
    }
}
