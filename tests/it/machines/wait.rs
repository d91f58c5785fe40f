//! Waiting for a controller's machines.

use std::process::Command;

use serde_json::json;

use super::site::{CAPI_SPEC, MC_SPEC, Site};
use crate::api_server::ApiServer;
use crate::node_services::server::Process;
use crate::support::{KBUILD, assert_holds, eventually};

const GROUP: &str = "MachineDeployment";

pub fn in_background(site: &Site, words: &str) -> Command {
    let mut command = site.project.command(KBUILD);
    command
        .env("KUBECONFIG", site.api.kubeconfig())
        .args(words.split(' '));
    command
}

#[track_caller]
pub fn until_it_says(process: &Process, words: &str) {
    eventually(words, || process.output().contains(words));
}

fn add_pod(api: &ApiServer, app: &str, ready: &str) {
    let metadata = json!({"name": app, "namespace": "kube-system", "labels": {"app": app}});
    let spec = json!({"containers": [{"name": "a", "image": "a"}]});
    let pod =
        api.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}));
    let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": ready}]});
    api.patch(
        &(ApiServer::path_of(&pod) + "/status"),
        &json!({"status": status}),
    );
}

pub fn it_names_what_is_left(api: &ApiServer) {
    let site = Site::applied(api, "waiting", MC_SPEC);
    add_pod(api, "machine-controller", "False");
    site.report(GROUP, "web", 1);
    site.add_set("web", "slow");
    site.add_machine(("MachineSet", "slow"), "slow-1");
    site.patch(
        "Machine",
        "slow-1",
        json!({"status": {"errorMessage": "out of quota"}}),
    );
    site.changes_nothing("machines wait --timeout 1s")
        .exits(1)
        .says(&[
            "after 1s, still waiting for",
            "no pod with app=machine-controller-webhook",
            "Pod kube-system/machine-controller is not Ready",
            "waiting/batch): the controller has not seen",
            "waiting/web): 1 of 2 machines are ready",
            "Machine slow-1: out of quota",
        ]);
    assert_holds(
        &site.run("status").ok().text(),
        &["Pool web", "1 of 2 machines are ready"],
    );

    add_pod(api, "machine-controller", "True");
    add_pod(api, "machine-controller-webhook", "True");
    site.run("machines wait --for controller").ok();
    site.report(GROUP, "web", 2);
    site.run("wait --pool web").ok();
    site.report(GROUP, "batch", 2);
    let done = site.run("machines wait --json").ok().json();
    assert_eq!(
        (&done["converged"], &done["machines"][1]["ready"]),
        (&json!(true), &json!(2))
    );
}

pub fn it_waits_for_cluster_apis_providers(api: &ApiServer) {
    let site = Site::new(api, "providers", CAPI_SPEC);
    let waiting = Process::start(&mut in_background(&site, "machines wait"));
    until_it_says(&waiting, "it has not been applied");
    site.apply("");
    for name in [
        "cluster-api",
        "bootstrap-kubeadm",
        "control-plane-kubeadm",
        "infrastructure-docker",
    ] {
        until_it_says(
            &waiting,
            &format!("the provider {name}: there is no Deployment"),
        );
        let labels = json!({"cluster.x-k8s.io/provider": name});
        let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "a", "image": "a"}]}});
        let deployment = api.apply(&json!({
            "apiVersion": "apps/v1", "kind": "Deployment",
            "metadata": {"name": name, "namespace": "providers", "labels": labels},
            "spec": {"selector": {"matchLabels": labels}, "template": pod},
        }));
        if name == "cluster-api" {
            until_it_says(
                &waiting,
                "Deployment providers/cluster-api is not Available",
            );
        }
        let status = json!({"status": {"conditions": [{"type": "Available", "status": "True"}]}});
        api.patch(&(ApiServer::path_of(&deployment) + "/status"), &status);
    }
    site.report("KubeadmControlPlane", "demo", 3);
    site.report(GROUP, "demo-batch", 1);
    let rolling =
        json!({"observedGeneration": 1, "replicas": 3, "upToDateReplicas": 1, "readyReplicas": 3});
    site.patch(GROUP, "demo-web/status", json!({"status": rolling}));
    until_it_says(&waiting, "1 of 2 machines are up to date");
    until_it_says(&waiting, "it has 3 machines, and should have 2");
    site.report(GROUP, "demo-web", 2);
    until_it_says(&waiting, "6 machines ready, in 3 pools.");
}

pub fn it_outlasts_a_restart(api: &mut ApiServer) {
    let site = Site::applied(api, "restart", MC_SPEC);
    site.report(GROUP, "web", 2);
    let mut command = in_background(&site, "machines wait --for machines --pool web");
    let Site { project, .. } = site;
    api.server.stop_api();
    let waiting = Process::start(&mut command);
    until_it_says(&waiting, "cannot reach https://127.0.0.1:6443");
    let unreached = api.kbuild(&project, &["plan", "--json"]).exits(1).json();
    assert_eq!(unreached["hosts"][0]["action"], "unreachable");
    api.server.start_api();
    until_it_says(&waiting, "2 machines ready");
}
