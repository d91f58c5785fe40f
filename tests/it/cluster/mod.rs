//! Whole Kubernetes clusters under `kbuild try`.

mod changes;
mod etcd;
mod rotation;
mod secrecy;
mod upgrade;

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use crate::images::EXAMPLE;
use crate::support::{Project, Ran, test_dir};
use crate::trial::Trial;

/// The example's spec. Pods have no registry to pull from, so every node also gets busybox.
fn example() -> Project {
    let project = EXAMPLE.warm_checkout();
    project.write("busybox", fs::read(test_dir().join("busybox")).unwrap());
    let busybox = "[cluster]\nfiles.\"/opt/busybox\" = { source = \"busybox\", mode = \"0755\" }";
    project.edit("[cluster]", busybox);
    project
}

/// Adds text to the end of the spec, where the example has its workers.
fn append(project: &Project, text: &str) {
    project.write("kbuild.toml", project.read("kbuild.toml") + text + "\n");
}

/// The example's control plane, and `pools` in the place of its workers.
fn example_with(pools: &str) -> Project {
    let project = example();
    let spec = project.read("kbuild.toml");
    let head = &spec[..spec.find("[pools.workers]").unwrap()];
    project.write("kbuild.toml", format!("{head}{pools}"));
    project
}

/// Runs a command until it succeeds.
#[track_caller]
fn eventually(what: &str, mut attempt: impl FnMut() -> Ran) -> Ran {
    let mut last = None;
    crate::trial::eventually(what, || {
        let ran = last.insert(attempt());
        eprint!("{}", ran.stderr);
        ran.code == Some(0)
    });
    last.unwrap()
}

trait Cluster {
    /// `line` is split at spaces.
    fn kubectl(&self, line: &str) -> Ran;
    fn cli(&self, line: &str) -> Ran;
}

impl Cluster for Trial {
    fn kubectl(&self, line: &str) -> Ran {
        let words = ["kubectl", "--request-timeout=60s"]
            .into_iter()
            .chain(line.split(' '));
        self.run(&words.collect::<Vec<_>>())
    }

    fn cli(&self, line: &str) -> Ran {
        self.run(
            &["kbuild"]
                .into_iter()
                .chain(line.split(' '))
                .collect::<Vec<_>>(),
        )
    }
}

fn up(project: Project, args: &[&str]) -> Trial {
    let trial = Trial::new(project);
    trial.up(args).ok();
    trial
}

fn ready_nodes(trial: &Trial) -> Vec<String> {
    let table = trial.kubectl("get nodes --no-headers").ok().text();
    let rows = table
        .lines()
        .map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[1] == "Ready")
        .map(|row| row[0].to_owned())
        .collect()
}

/// A pod that logs a greeting, and serves its own `/etc` on port 8080.
fn pod_spec(name: &str, node: &str) -> Value {
    json!({
        "nodeSelector": {"kubernetes.io/hostname": node},
        "tolerations": [{"key": "dedicated", "operator": "Exists"}],
        "terminationGracePeriodSeconds": 0,
        "volumes": [{"name": "busybox", "hostPath": {"path": "/opt/busybox"}}],
        "containers": [{
            "name": name,
            "image": "localhost/kbuild/pause:1",
            "command": ["/busybox", "sh", "-c", "echo hello from $HOSTNAME; exec /busybox httpd -f -p 8080 -h /etc"],
            "volumeMounts": [{"name": "busybox", "mountPath": "/busybox"}],
        }],
    })
}

fn start_pod(trial: &Trial, name: &str, node: &str) {
    let pod = json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}}, "spec": pod_spec(name, node),
    });
    trial.project.write("pod.json", pod.to_string());
    eventually("making a pod", || trial.kubectl("apply -f pod.json"));
    let ready = format!("wait --for=condition=Ready pod/{name} --timeout=50s");
    eventually("a running pod", || trial.kubectl(&ready));
}

fn assert_pods_reach_a_service_by_name(trial: &Trial, client_node: &str, server_node: &str) {
    start_pod(trial, "server", server_node);
    start_pod(trial, "client", client_node);
    trial
        .kubectl("expose pod server --port=80 --target-port=8080")
        .ok();
    let fetch = "exec client -- /busybox timeout 10 /busybox wget -qO- http://server.default.svc.cluster.local/hostname";
    assert_eq!(
        eventually("the Service", || trial.kubectl(fetch)).text(),
        "server\n"
    );
    assert_eq!(
        trial.kubectl("logs server").ok().text(),
        "hello from server\n"
    );
}

/// As at a slow first start, the lease can be had while `/healthz` cannot.
fn the_controller_manager_outwaits_an_api_server_that_is_slow_to_be_healthy(trial: &Trial) {
    let bindings = "clusterrolebindings system:discovery system:public-info-viewer";
    let saved = trial.kubectl(&format!("get {bindings} -o json")).ok();
    trial.project.write("bindings.json", saved.text());
    let systemctl = |verb| trial.ssh("cp-1", &format!("systemctl {verb} kube-controller-manager"));
    systemctl("stop").ok();
    trial.kubectl(&format!("delete {bindings}")).ok();
    let lease = "delete --namespace=kube-system lease kube-controller-manager";
    trial.kubectl(lease).ok();
    systemctl("start --no-block").ok();
    std::thread::sleep(Duration::from_secs(15));

    trial.kubectl("create -f bindings.json").ok();
    eventually("the controller manager", || systemctl("is-active"));
    assert_eq!(systemctl("show -P NRestarts").ok().text(), "0\n");
}

/// One cluster serves all of these, since bringing it up takes longer than any of them.
#[test]
#[ignore = "needs tests/run"]
fn the_example_becomes_a_cluster_that_takes_changes_and_undoes_bad_ones() {
    let trial = up(example(), &[]);
    assert_eq!(ready_nodes(&trial), ["cp-1", "w-1", "w-2"]);
    assert_pods_reach_a_service_by_name(&trial, "w-1", "w-2");
    let verifies =
        "grep -q -- --kubelet-certificate-authority /proc/$(pidof kube-apiserver)/cmdline";
    trial.ssh("cp-1", verifies).ok();
    assert!(
        !trial
            .kubectl("config view")
            .ok()
            .text()
            .contains("insecure")
    );
    trial.cli("plan --exit-code").ok();

    changes::a_kubelet_flag_restarts_only_that_pools_kubelets(&trial);
    changes::a_label_or_taint_restarts_nothing(&trial);
    changes::an_edit_by_hand_is_drift_and_is_put_right(&trial);
    changes::a_broken_sshd_or_kubelet_is_undone(&trial);
    changes::manifests_are_applied_and_rolled_back(&trial);
    changes::a_drain_honours_the_pods_budget(&trial);
    the_controller_manager_outwaits_an_api_server_that_is_slow_to_be_healthy(&trial);
    secrecy::no_node_passes_for_another(&trial);
    secrecy::nodes_renew_their_own_certificates(&trial);
    secrecy::no_key_is_in_clear_outside_its_own_role(&trial);
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run --full"]
    fn a_real_vm_in_another_subnet_is_a_worker_like_any_other() {
        let project = example();
        project.edit("nodes = \"192.0.2.0/24\"\n", "");
        project.edit("192.0.2.22", "198.51.100.22");
        let trial = up(project, &["--vm", "w-2"]);
        assert_eq!(ready_nodes(&trial), ["cp-1", "w-1", "w-2"]);
        assert_eq!(
            trial.ssh("w-2", "systemd-detect-virt").ok().text(),
            "qemu\n"
        );
        assert_pods_reach_a_service_by_name(&trial, "w-1", "w-2");
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn two_control_planes_and_three_etcd_keep_serving_without_one_of_each() {
        let project = example();
        let spec = project
            .read("kbuild.toml")
            .replace("192.0.2.10:6443", "192.0.2.100:6443");
        let pools = r#"
        [pools.etcd]
        role = "etcd"
        image = "node"
        max_unavailable = 3
        hosts = { e-1 = "192.0.2.5", e-2 = "192.0.2.6", e-3 = "192.0.2.7" }

        [pools.control]
        role = "control-plane"
        image = "node"
        hosts = { cp-1 = "192.0.2.10", cp-2 = "192.0.2.11" }
    "#;
        project.write(
            "kbuild.toml",
            spec[..spec.find("[pools.").unwrap()].to_owned() + pools,
        );
        let trial = up(project, &[]);
        assert_eq!(ready_nodes(&trial), ["cp-1", "cp-2"]);
        trial.ssh("cp-1", "kbuild-agent certs renew --force").ok();

        let set_etcd_flag = |count: u32| {
            let spec = trial.project.read("kbuild.toml");
            let spec = spec.split("[roles.etcd]").next().unwrap();
            trial.project.write(
                "kbuild.toml",
                format!("{spec}[roles.etcd]\netcd.snapshot-count = {count}\n"),
            );
        };
        set_etcd_flag(5000);
        assert_eq!(
            changes::actions(&trial, "reapply"),
            "cp-1=none cp-2=none e-1=restart e-2=restart e-3=restart"
        );

        for host in ["cp-1", "e-1"] {
            trial.kbuild(&["stop", host]).ok();
        }
        eventually("a write", || {
            trial.kubectl("label namespace default written=yes --overwrite")
        });
        start_pod(&trial, "scheduled", "cp-2");

        // With no quorum to spare, no other member may restart; and a silent host has not converged.
        set_etcd_flag(6000);
        let before = changes::starts(&trial, "e-2");
        trial.cli("reapply --yes").exits(1).says(&["quorum"]);
        assert_eq!(changes::starts(&trial, "e-2"), before);
        trial.cli("wait --timeout 1s").exits(1).says(&["e-1"]);

        for host in ["e-1", "cp-1"] {
            trial.kbuild(&["start", host]).ok();
        }
        eventually("the rest of the rollout", || trial.cli("reapply --yes"));
        trial.cli("wait").ok();
    }

    #[test]
    #[ignore = "needs tests/run --full"]
    fn pods_keep_their_tokens_when_a_running_cluster_gets_an_issuer() {
        let project = example_with("");
        let alone = &project.read("kbuild.toml");
        let trial = up(project, &[]);
        let token = || eventually("a token", || trial.kubectl("create token default")).text();
        let is_taken = |token: &str| {
            let review = json!({
                "apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview",
                "spec": {"token": token.trim()},
            });
            trial.project.write("review.json", review.to_string());
            let answer = trial.kubectl("create -f review.json -o json").ok().json();
            answer["status"]["authenticated"] == true
        };
        let old = token();

        let table = "[kubernetes.service_accounts]\ndiscovery_store = 'www'\n\
                     issuer = 'https://id.example'";
        append(&trial.project, table);
        trial.cli("plan --exit-code").exits(3);
        trial.cli("reapply --yes").ok();
        trial.cli("wait").ok();
        trial.cli("plan --exit-code").ok();
        let new = token();
        assert!(is_taken(&old) && is_taken(&new));
        let served = |path| trial.kubectl(&format!("get --raw /{path}")).ok().json();
        let own = served(".well-known/openid-configuration");
        assert_eq!(own["issuer"], "https://id.example");
        let keys = fs::read(trial.dir().join("discovery-store/openid/v1/jwks")).unwrap();
        let keys: Value = serde_json::from_slice(&keys).unwrap();
        assert_eq!(served("openid/v1/jwks"), keys);
        // The controllers log in with tokens too.
        trial.kubectl("create namespace later").ok();
        eventually("its account", || trial.kubectl("-n later get sa default"));

        trial.project.write("kbuild.toml", alone);
        (trial.cli("reapply --yes").exits(1)).says(&["accepted_issuers"]);
        assert!(is_taken(&new));
        let back = trial.cli("rollback --yes").ok().text();
        assert!(back.contains("the issuer https://id.example"), "{back}");
        trial.cli("wait").ok();
        assert!(is_taken(&old) && !is_taken(&new));
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn with_the_users_own_network_nothing_waits_for_ready() {
        let project = example_with("");
        append(
            &project,
            r#"
        [kubernetes]
        pod_network = false
        kube_proxy = false
        dns = false
        registry_mirrors."registry.test" = ["http://127.0.0.1:1"]
        proxy = { https = "http://127.0.0.1:2" }
        oidc = { issuer = "https://127.0.0.1:3", client_id = "k8s", groups_claim = "groups" }
        "#,
        );
        let trial = up(project, &[]);
        assert!(
            trial
                .kubectl("get node cp-1")
                .ok()
                .text()
                .contains("NotReady")
        );
        trial
            .ssh(
                "cp-1",
                "test -x /opt/cni/bin/bridge && ! pidof kube-proxy coredns",
            )
            .ok();

        // Nothing listens at these addresses, so each complaint shows which was tried.
        let pod = "run pulled --image=registry.test/a --overrides={\"spec\":{\"nodeName\":\"cp-1\",\"hostNetwork\":true}}";
        eventually("making a pod", || trial.kubectl(pod));
        for (unit, address) in [
            ("containerd", "127.0.0.1:1"),
            ("kube-apiserver", "127.0.0.1:3"),
        ] {
            eventually(unit, || {
                trial.ssh(
                    "cp-1",
                    &format!("journalctl -u {unit} | grep 'dial tcp {address}'"),
                )
            });
        }
        trial
            .ssh(
                "cp-1",
                "grep -a HTTPS_PROXY=http://127.0.0.1:2 /proc/$(pidof containerd)/environ",
            )
            .ok();
    }
}
