//! Changes to the running example. Each leaves it converged.

use std::collections::BTreeMap;

use serde_json::json;

use super::{Cluster, append, eventually, pod_spec, ready_nodes};
use crate::trial::Trial;

const HOSTS: [&str; 3] = ["cp-1", "w-1", "w-2"];

/// Runs `plan` or `reapply`, and gives `HOST=ACTION` for each host.
#[track_caller]
pub fn actions(trial: &Trial, command: &str) -> String {
    let result = trial.cli(&format!("{command} --json --yes")).ok().json();
    let hosts = result["hosts"].as_array().unwrap().iter();
    let mut pairs: Vec<_> = hosts
        .map(|host| format!("{}={}", host["name"], host["action"]))
        .collect();
    pairs.sort();
    pairs.join(" ").replace('"', "")
}

/// Each running service, with an ID that changes when it restarts.
pub fn starts(trial: &Trial, host: &str) -> BTreeMap<String, String> {
    let show = "systemctl show --state=running -p Id,InvocationID 'kube*' 'kbuild-[cn]*' 'etcd*' 'co*.service' ssh.service";
    let text = trial.ssh(host, show).ok().text();
    let unit = |block: &str| {
        let value = |key| {
            block
                .lines()
                .find_map(|line| line.strip_prefix(key))
                .unwrap()
                .to_owned()
        };
        (value("Id="), value("InvocationID="))
    };
    text.split("\n\n")
        .map(unit)
        .filter(|(name, _)| !name.starts_with("kubepods"))
        .collect()
}

/// What restarts during `change`, as `HOST/UNIT`.
fn restarted(trial: &Trial, change: impl FnOnce()) -> Vec<String> {
    let before = HOSTS.map(|host| starts(trial, host));
    change();
    let mut restarted = Vec::new();
    for (host, before) in HOSTS.iter().zip(before) {
        let after = starts(trial, host);
        assert!(before.contains_key("kubelet.service"), "{before:?}");
        let units = before
            .keys()
            .filter(|unit| before.get(*unit) != after.get(*unit));
        restarted.extend(units.map(|unit| format!("{host}/{unit}")));
    }
    restarted
}

/// Runs `check` with `text` added to the spec.
fn with(trial: &Trial, text: &str, check: impl FnOnce()) {
    let spec = trial.project.read("kbuild.toml");
    append(&trial.project, text);
    check();
    trial.project.write("kbuild.toml", spec);
}

pub fn a_kubelet_flag_restarts_only_that_pools_kubelets(trial: &Trial) {
    append(&trial.project, "kubelet.max-pods = 200");
    let plan = trial.cli("plan --out reviewed.plan").ok().text();
    assert!(
        plan.contains("kubelet restarts: pools.workers.kubelet.max-pods 110 → 200"),
        "{plan}"
    );
    let apply = || {
        assert_eq!(
            actions(trial, "reapply reviewed.plan"),
            "cp-1=none w-1=restart w-2=restart"
        )
    };
    assert_eq!(
        restarted(trial, apply),
        ["w-1/kubelet.service", "w-2/kubelet.service"]
    );
    let capacity = "wait node/w-2 --for=jsonpath={.status.capacity.pods}=200";
    eventually("the new capacity", || trial.kubectl(capacity));
}

pub fn a_label_or_taint_restarts_nothing(trial: &Trial) {
    trial.project.edit(
        "tier = \"general\"",
        "\"node-role.kubernetes.io/batch\" = \"\"",
    );
    trial.project.edit("dedicated=batch", "dedicated=jobs");
    let apply = || assert_eq!(actions(trial, "reapply"), "cp-1=none w-1=write w-2=write");
    assert_eq!(restarted(trial, apply), [""; 0]);
    let node = trial.kubectl("get node w-1 -o json").ok().json();
    let labels = &node["metadata"]["labels"];
    assert!(
        labels["tier"].is_null() && labels["node-role.kubernetes.io/batch"] == "",
        "{labels}"
    );
    assert_eq!(
        node["spec"]["taints"],
        json!([{"key": "dedicated", "value": "jobs", "effect": "NoSchedule"}])
    );
}

pub fn an_edit_by_hand_is_drift_and_is_put_right(trial: &Trial) {
    trial.ssh("w-2", "echo edited >/etc/motd").ok();
    let plan = trial.cli("plan --exit-code").exits(3).text();
    assert!(
        plan.contains("drift") && plan.contains("/etc/motd"),
        "{plan}"
    );
    assert!(trial.cli("status").ok().text().contains("2 of 3 converged"));
    assert_eq!(actions(trial, "reapply"), "cp-1=none w-1=none w-2=write");
    assert_eq!(trial.ssh("w-2", "cat /etc/motd").ok().text(), "hello\n");
}

pub fn a_broken_sshd_or_kubelet_is_undone(trial: &Trial) {
    let sshd = |text| format!("files.\"/etc/ssh/sshd_config.d/00.conf\" = {{ text = \"{text}\" }}");
    for (change, why) in [
        (sshd("DenyUsers root"), "ssh"),
        (sshd("NoSuchOption yes"), "ssh.service"),
        ("kubelet.no-such-flag = 1".into(), "no-such-flag"),
    ] {
        let second = starts(trial, "w-2");
        with(trial, &change, || {
            drop(trial.cli("reapply --yes").exits(1).says(&["w-1", why]))
        });
        assert_eq!(
            starts(trial, "w-2"),
            second,
            "the rollout went past its canary"
        );
        trial.cli("wait").ok();
        assert_eq!(actions(trial, "plan"), "cp-1=none w-1=none w-2=none");
    }
    assert_eq!(ready_nodes(trial), HOSTS);
}

pub fn manifests_are_applied_and_rolled_back(trial: &Trial) {
    trial.project.write(
        "team.yaml",
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: team, namespace: default}\n",
    );
    with(trial, "[kubernetes]\nmanifests = [\"team.yaml\"]", || {
        assert_eq!(actions(trial, "reapply"), "cp-1=write w-1=none w-2=none");
        trial.kubectl("get configmap team").ok();
    });
    assert_eq!(actions(trial, "rollback"), "cp-1=write w-1=none w-2=none");
    eventually("pruning", || {
        trial.kubectl("wait --for=delete configmap/team --timeout=20s")
    });
    assert_eq!(actions(trial, "plan"), "cp-1=none w-1=none w-2=none");
}

pub fn a_drain_honours_the_pods_budget(trial: &Trial) {
    trial.kubectl("delete pod client server").ok();
    let labels = json!({"app": "guarded"});
    let objects = json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "guarded"}, "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod_spec("guarded", "w-1")},
        }},
        {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "keep-one"},
         "spec": {"minAvailable": 1, "selector": {"matchLabels": labels}}},
    ]});
    trial.project.write("guarded.json", objects.to_string());
    trial.kubectl("apply -f guarded.json").ok();
    eventually("the pod", || {
        trial.kubectl("rollout status deployment/guarded --timeout=50s")
    });
    let pods = || trial.kubectl("get pods -l app=guarded -o name").ok().text();
    let first = pods();

    append(
        &trial.project,
        "drain_timeout = \"8s\"\nfiles.\"/etc/disruptive\" = { text = \"x\", drain = true }",
    );
    trial.cli("reapply --yes").exits(1).says(&["keep-one"]);
    assert_eq!(
        (pods(), ready_nodes(trial)),
        (first.clone(), HOSTS.map(String::from).into())
    );
    trial.ssh("w-1", "test ! -e /etc/disruptive").ok();

    trial.kubectl("delete poddisruptionbudget keep-one").ok();
    trial.project.edit("\"8s\"", "\"5m\"");
    trial.cli("reapply --yes").ok();
    assert!(!pods().contains(&first));
    assert_eq!(ready_nodes(trial), HOSTS, "a node stayed cordoned");
}
