//! Taking machines and their objects away.

use serde_json::{Value, json};

use super::site::{CAPI_SPEC, MC_SPEC, Site};
use super::wait::{in_background, until_it_says};
use crate::api_server::ApiServer;
use crate::node_services::server::Process;

const GROUP: &str = "MachineDeployment";
const CONTROL_PLANE: &str = "KubeadmControlPlane";
const NONE: [&str; 0] = [];

fn populate(site: &Site, group: &str, name: &str) {
    site.add_set(group, name);
    site.add_machine(("MachineSet", name), &format!("{name}-1"));
}

pub fn destroy_leaves_other_owners_alone(api: &ApiServer) {
    let site = Site::applied(api, "shared", MC_SPEC);
    // With the same selector and labels as ours.
    site.add_foreign("theirs", "web");
    populate(&site, "theirs", "far");
    populate(&site, "web", "near");
    site.hold("Machine", "near-1", true);
    let node = |name: &str| {
        api.server
            .get(&format!("/api/v1/nodes/node-{name}"))
            .unwrap()
    };
    let theirs = || {
        [
            site.get(GROUP, "theirs"),
            site.get("MachineSet", "far"),
            site.get("Machine", "far-1"),
            node("far-1"),
        ]
    };
    let before = theirs();

    site.changes_nothing("machines destroy")
        .exits(2)
        .says(&["add --yes"]);
    let running = Process::start(&mut in_background(
        &site,
        "machines destroy --yes --no-drain",
    ));
    until_it_says(&running, "Machine shared/near-1: held by example.com/busy");
    assert_eq!(
        node("near-1")["metadata"]["annotations"]["kubermatic.io/skip-eviction"],
        "true"
    );
    site.hold("Machine", "near-1", false);
    until_it_says(&running, "Objects: 4 deleted.");
    assert_eq!(
        [GROUP, "MachineSet", "Machine"].map(|kind| site.names(kind)),
        [["theirs"], ["far"], ["far-1"]]
    );
    assert_eq!(theirs(), before);
    site.changes_nothing("machines destroy --yes").ok();
}

pub fn a_cluster_goes_in_stages(api: &ApiServer) {
    let site = Site::applied(api, "stages", CAPI_SPEC);
    site.add_foreign("theirs", "demo-web");
    let refused = site.changes_nothing("machines destroy --yes").exits(1);
    refused.says(&["stages/theirs is not this spec's"]);
    site.delete(GROUP, "theirs");

    site.add_machine((CONTROL_PLANE, "demo"), "head");
    let spec = json!({"providerID": "docker:////head"});
    site.patch("Machine", "head", json!({"spec": spec}));
    let node = api.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-head"}, "spec": spec}));
    site.changes_nothing("machines destroy --yes")
        .exits(1)
        .says(&["clusterctl move"]);
    api.server
        .request("DELETE", &ApiServer::path_of(&node), &Value::Null);

    populate(&site, "demo-web", "web");
    site.changes_nothing("machines destroy --dry-run").ok();
    let held = [
        (GROUP, "demo-web"),
        (CONTROL_PLANE, "demo"),
        ("DockerCluster", "demo"),
    ];
    held.iter()
        .for_each(|(kind, name)| site.hold(kind, name, true));
    for (index, (kind, name)) in held.iter().enumerate() {
        let late = site.run("machines destroy --yes --timeout 1s").exits(1);
        late.says(&["still waiting", &format!("{kind} stages/{name}: held by")]);
        assert!(
            held[index + 1..]
                .iter()
                .all(|(kind, name)| !site.is_deleting(kind, name))
        );
        assert_eq!(site.names("DockerMachineTemplate").len(), 3);
        // A controller ends its own machines before it lets go.
        for (kind, name) in [
            &[("Machine", "web-1"), ("MachineSet", "web")][..],
            &[("Machine", "head")],
            &[],
        ][index]
        {
            assert!(!site.is_deleting(kind, name));
            site.delete(kind, name);
        }
        site.hold(kind, name, false);
    }
    site.run("machines destroy --yes --json").ok().json();
    for kind in [
        "Cluster",
        GROUP,
        "MachineHealthCheck",
        "DockerMachineTemplate",
        "KubeadmConfigTemplate",
    ] {
        assert_eq!(site.names(kind), NONE);
    }
}

pub fn a_pool_goes_alone(api: &ApiServer) {
    let site = Site::applied(api, "alone", CAPI_SPEC);
    populate(&site, "demo-web", "web");
    populate(&site, "demo-batch", "batch");
    site.changes_nothing("machines destroy --yes --pool wbe")
        .exits(2)
        .says(&["web"]);
    site.changes_nothing("machines destroy --yes --pool main")
        .exits(1)
        .says(&["cannot do without"]);
    site.run("machines destroy --yes --pool web").ok();
    let left = [GROUP, "Machine", "Cluster"].map(|kind| site.names(kind));
    assert_eq!(left, [["demo-batch"], ["batch-1"], ["demo"]]);
    assert_eq!(site.names("DockerMachineTemplate").len(), 2);
}

pub fn a_worker_is_detached_and_deleted(api: &ApiServer) {
    for (namespace, spec, group) in [
        ("one-mc", MC_SPEC, "web"),
        ("one-capi", CAPI_SPEC, "demo-web"),
    ] {
        let site = Site::applied(api, namespace, spec);
        site.add_foreign("theirs", group);
        populate(&site, "theirs", "other");
        populate(&site, group, "mine");
        for verb in ["delete", "detach"] {
            let refuse = |name| {
                site.changes_nothing(&format!("machines {verb} {name} --yes"))
                    .exits(1)
            };
            refuse("node-other-1").says(&["is not one of cluster demo's"]);
            refuse("nobody").says(&["has no Machine or Node"]);
            site.changes_nothing(&format!("machines {verb} mine-1"))
                .exits(2);
        }
        assert_eq!(
            site.run("machines detach node-mine-1 --yes --json")
                .ok()
                .json()["machine"],
            "mine-1"
        );
        let metadata = site.get("Machine", "mine-1")["metadata"].take();
        assert!(
            metadata["ownerReferences"].is_null()
                && metadata["labels"]["machine-template-hash"].is_null()
        );
        assert_eq!(
            metadata["labels"]["cluster.x-k8s.io/cluster-name"].is_null(),
            spec == MC_SPEC
        );
        site.assert_settled();
        site.changes_nothing("machines detach mine-1 --yes").ok();
        site.run("machines delete mine-1 --yes --no-drain").ok();
        assert_eq!(site.names("Machine"), ["other-1"]);
    }
}

pub fn etcd_keeps_its_quorum(api: &ApiServer) {
    let site = Site::applied(api, "quorum", CAPI_SPEC);
    for (name, is_healthy) in [("a", "True"), ("b", "True"), ("c", "False")] {
        site.add_machine((CONTROL_PLANE, "demo"), name);
        let condition = json!({"type": "EtcdMemberHealthy", "status": is_healthy, "reason": "Seen",
            "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
        site.patch(
            "Machine",
            &format!("{name}/status"),
            json!({"status": {"conditions": [condition]}}),
        );
    }
    site.changes_nothing("machines detach c --yes")
        .exits(1)
        .says(&["cannot be detached"]);
    site.changes_nothing("machines delete a --yes")
        .exits(1)
        .says(&["would lose etcd's quorum"]);
    site.hold("Machine", "c", true);
    site.run("machines delete c --yes").ok();
    assert!(site.is_deleting("Machine", "c"));
    site.changes_nothing("machines delete a --yes")
        .exits(1)
        .says(&["quorum/c is being deleted"]);
}
