//! Renewal and rotation on running clusters.

mod full {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::time::Duration;
    use std::{fs, thread};

    use kbuild::pki::{Claims, Signer, Usage};
    use kbuild::secrets::{Access, Editor};
    use kbuild_store::Silent;
    use serde_json::{Value, json};
    use time::OffsetDateTime;

    use crate::cluster::{
        Cluster, append, eventually, example, example_with, pod_spec, ready_nodes, up,
    };
    use crate::trial::Trial;

    /// With two members, the restart of either would pause the API.
    const POOLS: &str = r#"
        [pools.etcd]
        role = "etcd"
        image = "node"
        hosts = { e-1 = "192.0.2.5", e-2 = "192.0.2.6", e-3 = "192.0.2.7" }

        [pools.control]
        role = "control-plane"
        image = "node"
        hosts = { cp-1 = "192.0.2.10", cp-2 = "192.0.2.11" }
    "#;

    fn start_workload(trial: &Trial) {
        let labels = json!({"app": "pair"});
        let mut pod = pod_spec("pair", "");
        pod["nodeSelector"] = Value::Null;
        let objects = json!({"apiVersion": "v1", "kind": "List", "items": [
            {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "pair"}, "spec": {
                "replicas": 2, "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            }},
            {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "pair"},
             "spec": {"minAvailable": 1, "selector": {"matchLabels": labels}}},
        ]});
        trial.project.write("pair.json", objects.to_string());
        eventually("the workload", || trial.kubectl("apply -f pair.json"));
        eventually("its pods", || {
            trial.kubectl("rollout status deployment/pair --timeout=50s")
        });
    }

    /// Lists the workload's pods until told to stop. Gives the number of rounds, and what went wrong.
    fn watch(trial: &Trial, stop: &AtomicBool) -> (usize, Vec<String>) {
        let (mut rounds, mut faults) = (0, Vec::new());
        while !stop.load(SeqCst) {
            let call = || trial.kubectl("get --raw /api/v1/namespaces/default/pods");
            let first = call();
            let answer = if first.code == Some(0) { first } else { call() };
            rounds += 1;
            if answer.code != Some(0) {
                faults.push(answer.stderr);
                continue;
            }
            let serves = |pod: &Value| {
                let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
                pod["metadata"]["deletionTimestamp"].is_null()
                    && conditions.any(|it| it["type"] == "Ready" && it["status"] == "True")
            };
            if !answer.json()["items"]
                .as_array()
                .unwrap()
                .iter()
                .any(serves)
            {
                faults.push("no replica was Ready".into());
            }
            thread::sleep(Duration::from_millis(500));
        }
        (rounds, faults)
    }

    fn is_token_taken(trial: &Trial, token: &str) -> bool {
        let review = json!({
            "apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview",
            "spec": {"token": token.trim()},
        });
        trial.project.write("review.json", review.to_string());
        let answer = trial.kubectl("create -f review.json -o json").ok().json();
        answer["status"]["authenticated"] == true
    }

    #[test]
    #[ignore = "needs tests/run --full"]
    fn two_control_planes_serve_through_a_whole_rotation() {
        let project = example();
        project.edit("192.0.2.10:6443", "192.0.2.100:6443");
        let spec = project.read("kbuild.toml");
        let head = &spec[..spec.find("[pools.").unwrap()];
        project.write("kbuild.toml", head.to_owned() + POOLS);
        let trial = &up(project, &[]);
        start_workload(trial);
        trial.cli("kubeconfig --out old.conf").ok();
        let (old_ca, token) = (
            trial.cli("show cert/ca"),
            trial.kubectl("create token default"),
        );
        let (old_ca, token) = (old_ca.ok().text(), token.ok().text());
        assert!(is_token_taken(trial, &token));

        let stop = AtomicBool::new(false);
        let (rotated, (rounds, faults)) = thread::scope(|scope| {
            let client = scope.spawn(|| watch(trial, &stop));
            let rotated = trial.cli("certs rotate --yes");
            stop.store(true, SeqCst);
            (rotated, client.join().unwrap())
        });
        eprintln!(
            "{}{rounds} rounds, and these faults: {faults:?}",
            rotated.stderr
        );
        rotated.ok();
        assert!(rounds > 20 && faults.is_empty());

        let new_ca = trial.cli("show cert/ca").ok().text();
        assert_ne!(new_ca, old_ca);
        let held = trial.ssh("cp-2", "cat /etc/kubernetes/pki/ca.crt");
        assert_eq!(held.ok().text(), new_ca);
        let old = "--kubeconfig old.conf --insecure-skip-tls-verify get --raw /api/v1/nodes";
        trial.kubectl(old).exits(1).says(&["logged in"]);
        assert!(!is_token_taken(trial, &token));
        let mounted =
            "exec deployment/pair -- /busybox cat /var/run/secrets/kubernetes.io/serviceaccount";
        let in_pod = |file| trial.kubectl(&format!("{mounted}/{file}")).ok().text();
        assert!(in_pod("ca.crt").contains(&new_ca) && is_token_taken(trial, &in_pod("token")));
        trial.cli("plan --exit-code").ok();
    }

    #[test]
    #[ignore = "needs tests/run --full"]
    fn every_secret_moves_to_a_new_key_and_an_older_snapshot_still_restores() {
        let project = example_with("");
        let trial = &up(project, &[]);
        // More than a page.
        let secrets = Vec::from_iter((0..12).map(|number| {
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": format!("s{number}")},
                   "immutable": number == 0, "stringData": {"a": "b"}})
        }));
        let list = json!({"apiVersion": "v1", "kind": "List", "items": secrets});
        trial.project.write("secrets.json", list.to_string());
        eventually("the Secrets", || trial.kubectl("apply -f secrets.json"));
        let counts = || {
            let script = "cd /etc/kubernetes/pki; etcdctl --endpoints https://127.0.0.1:2379 --cacert etcd-ca.crt \
                --key etcd-healthcheck-client.key --cert etcd-healthcheck-client.crt \
                get --prefix /registry/secrets/default/ | grep -ao 'secretbox:v1:key.'";
            let stored = trial.ssh("cp-1", script).ok().text();
            ["key1", "key2"].map(|key| stored.matches(key).count())
        };
        assert_eq!(counts(), [12, 0]);
        trial.cli("etcd snapshot old.db").ok();

        trial.cli("certs rotate key/encryption --yes").ok();
        assert_eq!(counts(), [0, 12]);
        trial.cli("plan --exit-code").ok();

        trial.cli("etcd restore old.db --yes").ok();
        assert_eq!(counts(), [12, 0]);
        let value = trial.kubectl("get secret s0 -o jsonpath={.data.a}");
        assert_eq!(value.ok().text(), "Yg==");
    }

    /// Gives the worker, and the secrets, the certificate that they would hold 400 days on.
    fn age_worker(trial: &Trial) {
        let (dir, key) = (
            trial.dir().join("kbuild.secrets"),
            trial.dir().join("key.txt"),
        );
        let access = Access {
            dir: &dir,
            cluster: "demo",
            recipients: &[],
            key_file: Some(&key),
        };
        let claims = Claims {
            common_name: "system:node:w-1".into(),
            organization: Some("system:nodes".into()),
            usage: Usage::Client,
            names: Default::default(),
        };
        let then = OffsetDateTime::now_utc() - time::Duration::days(400);
        let mut editor = Editor::open(access, &Silent).unwrap();
        let signer = Signer::open(&editor, &"cert/ca".parse().unwrap(), then).unwrap();
        let name = "cert/kubelet-client/w-1".parse().unwrap();
        let expired = signer.issue(&name, &claims, then).unwrap();
        let pair = [expired.public.as_bytes(), expired.value.expose()].concat();
        editor.put(expired).unwrap();
        drop(editor);
        trial.project.write("pair.pem", pair);
        let script = "cd /etc/kubernetes/pki; tee kubelet-client.crt | sed -n '/BEGIN PRIVATE/,$p' >kubelet-client.key
            sed -i '/BEGIN PRIVATE/,$d' kubelet-client.crt";
        let mut ssh = trial.command(&["kbuild", "ssh", "w-1", "--", script]);
        ssh.stdin(fs::File::open(trial.project.path("pair.pem")).unwrap());
        crate::support::run(&mut ssh).ok();
    }

    #[test]
    #[ignore = "needs tests/run --full"]
    fn a_worker_that_was_off_holds_a_stage_up_and_comes_back_with_expired_certificates() {
        let project = example();
        project.edit(", w-2 = \"192.0.2.22\"", "");
        let issuer =
            "[kubernetes.service_accounts]\ndiscovery_store = 'www'\nissuer = 'https://id.example'";
        append(&project, issuer);
        let trial = &up(project, &[]);
        let published = || {
            let keys = fs::read(trial.dir().join("discovery-store/openid/v1/jwks")).unwrap();
            serde_json::from_slice::<Value>(&keys).unwrap()["keys"].clone()
        };
        let first = published();
        let copy = |from: &str, to: &str| {
            let script = format!("cd \"$KBUILD_TRIAL\"; rm -rf {to}; cp -a {from} {to}");
            trial.run(&["sh", "-ec", &script]).ok();
        };
        copy("kbuild.secrets", "before");
        trial.cli("certs rotate sa --stage trust").ok();
        assert_eq!(published().as_array().unwrap().len(), 2);
        copy("kbuild.secrets", "after");
        copy("before", "kbuild.secrets");
        (trial.cli("reapply --yes").exits(1)).says(&["earlier stage"]);
        copy("after", "kbuild.secrets");

        trial.kbuild(&["stop", "w-1"]).ok();
        (trial.cli("certs rotate --stage promote").exits(1)).says(&["must wait", "w-1"]);
        trial.kbuild(&["start", "w-1"]).ok();
        trial.wait_for("w-1", "systemctl is-active kubelet");
        // Not sooner, since a boot puts the delivered files back.
        age_worker(trial);
        trial.ssh("w-1", "systemctl restart kubelet").ok();
        crate::trial::eventually("the worker is shut out", || ready_nodes(trial) == ["cp-1"]);
        (trial.ssh("w-1", "kbuild-agent certs renew").exits(1)).says(&["expired"]);
        let plan = trial.cli("plan --exit-code").exits(3).text();
        assert!(plan.contains("renewal, as it expired on"), "{plan}");
        trial.cli("reapply --yes").ok();
        trial.cli("wait").ok();
        assert_eq!(ready_nodes(trial), ["cp-1", "w-1"]);
        trial.ssh("w-1", "kbuild-agent certs renew --force").ok();

        trial.cli("certs rotate").ok();
        let last = published();
        assert!(last.as_array().unwrap().len() == 1 && last != first);
    }
}
