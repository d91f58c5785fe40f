//! Cordons, drains and lists against a real API server. No kubelet or controller runs, so the test
//! writes what they would.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Result, bail};
use kbuild_agent::kubernetes::Call;
use serde_json::{Value, json};

use super::api::{Api, Transport, cordon_of, persist};
use super::drain::drain;
use crate::plan::rollout::Cordon;

const ADDRESS: &str = "127.78.0.1";
const PODS: &str = "/api/v1/namespaces/default/pods";
const BUDGETS: &str = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";

struct Server {
    client: reqwest::blocking::Client,
    children: [Child; 2],
    _dir: tempfile::TempDir,
}

impl Server {
    fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        std::fs::write(dir.path().join("key"), key.serialize_pem()).unwrap();
        std::fs::write(dir.path().join("public"), key.public_key_pem()).unwrap();
        std::fs::write(dir.path().join("tokens"), "test,admin,1,system:masters\n").unwrap();
        let etcd = format!("http://{ADDRESS}:2379");
        let lines = [
            format!(
                "etcd --unsafe-no-fsync --listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls=http://{ADDRESS}:2380"
            ),
            format!(
                "kube-apiserver --etcd-servers={etcd} --bind-address={ADDRESS} --cert-dir=. \
                 --advertise-address=192.0.2.1 --token-auth-file=tokens \
                 --service-account-issuer=test --service-account-key-file=public \
                 --service-account-signing-key-file=key --disable-admission-plugins=ServiceAccount"
            ),
        ];
        let children = lines.map(|line| {
            let mut words = line.split_whitespace();
            let mut command = Command::new(words.next().unwrap());
            command.args(words).current_dir(dir.path());
            command.stderr(Stdio::null()).spawn().unwrap()
        });
        let client = reqwest::blocking::Client::builder().no_proxy();
        let client = client.danger_accept_invalid_certs(true).build().unwrap();
        let server = Self {
            client,
            children,
            _dir: dir,
        };
        let is_up = || {
            Api(&server)
                .list(
                    "/api/v1/namespaces",
                    "&fieldSelector=metadata.name%3Ddefault",
                )?
                .pop()
                .ok_or(anyhow::anyhow!("no namespace"))
        };
        persist(Duration::from_secs(120), is_up).unwrap();
        server
    }

    #[track_caller]
    fn put(&self, method: &str, path: &str, body: Value) {
        let kind = if method == "PATCH" {
            "merge-patch+json"
        } else {
            "json"
        };
        let reply = Api(self).write(method, path, kind, &body).unwrap();
        assert!(reply.is_success(), "{}", reply.refusal());
    }

    fn run_pod(&self, node: &str, metadata: Value) {
        let status = format!("{PODS}/{}/status", metadata["name"].as_str().unwrap());
        let containers = json!([{ "name": "a", "image": "a" }]);
        let spec = json!({ "nodeName": node, "terminationGracePeriodSeconds": 0, "containers": containers });
        self.put("POST", PODS, json!({ "metadata": metadata, "spec": spec }));
        let conditions = json!([{ "type": "Ready", "status": "True" }]);
        self.put(
            "PATCH",
            &status,
            json!({ "status": { "phase": "Running", "conditions": conditions } }),
        );
    }

    fn pods(&self) -> Vec<Value> {
        let pods = Api(self).list(PODS, "").unwrap();
        pods.iter()
            .map(|pod| pod["metadata"]["name"].clone())
            .collect()
    }
}

impl Transport for Server {
    fn send(&self, call: &Call) -> Result<(u16, String)> {
        let Call::Api {
            method,
            path,
            content_type,
            body,
        } = call
        else {
            bail!("not an API call");
        };
        // Small pages, so that every list has several.
        let url = format!(
            "https://{ADDRESS}:6443{}",
            path.replace("limit=500", "limit=2")
        );
        let request = self
            .client
            .request(method.parse()?, url)
            .bearer_auth("test");
        let request = request.header("content-type", content_type.as_deref().unwrap_or_default());
        let response = request.body(body.clone()).send()?;
        Ok((response.status().as_u16(), response.text()?))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        for child in &mut self.children {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_drain_honours_budgets_and_only_our_own_cordon_is_lifted() {
    let server = Server::start();
    let api = Api(&server);
    for (name, is_cordoned) in [("a", false), ("b", true), ("c", false)] {
        let node =
            json!({ "metadata": { "name": name }, "spec": { "unschedulable": is_cordoned } });
        server.put("POST", "/api/v1/nodes", node);
    }
    let cordons = |is_wanted| {
        ["a", "b"]
            .iter()
            .for_each(|name| api.set_cordon(name, is_wanted).unwrap());
        let nodes = api.nodes().unwrap();
        Vec::from_iter(
            nodes
                .values()
                .map(|node| (node.is_unschedulable, cordon_of(node))),
        )
    };
    let (theirs, none) = ((true, Cordon::Theirs), (false, Cordon::None));
    assert_eq!(cordons(true), [(true, Cordon::Ours), theirs, none]);
    assert_eq!(cordons(false), [none, theirs, none]);

    let owner = json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1", "controller": true });
    server.run_pod("a", json!({ "name": "daemon", "ownerReferences": [owner] }));
    server.run_pod(
        "a",
        json!({ "name": "mirror", "annotations": { "kubernetes.io/config.mirror": "1" } }),
    );
    server.run_pod("a", json!({ "name": "free" }));
    server.run_pod("a", json!({ "name": "guarded", "labels": { "app": "db" } }));
    server.run_pod("c", json!({ "name": "elsewhere" }));
    let spec = json!({ "minAvailable": 1, "selector": { "matchLabels": { "app": "db" } } });
    server.put(
        "POST",
        BUDGETS,
        json!({ "metadata": { "name": "keep-db" }, "spec": spec }),
    );
    let allow = |spare: u32| {
        let status = json!({
            "observedGeneration": 1, "disruptionsAllowed": spare, "desiredHealthy": 1,
            "currentHealthy": 1 + spare, "expectedPods": 1 + spare,
        });
        server.put(
            "PATCH",
            &format!("{BUDGETS}/keep-db/status"),
            json!({ "status": status }),
        );
    };
    allow(0);
    let why = format!("{:#}", drain(api, "a", Duration::ZERO).unwrap_err());
    assert!(
        why.contains("default/guarded") && why.contains("keep-db"),
        "{why}"
    );
    assert_eq!(server.pods(), ["daemon", "elsewhere", "guarded", "mirror"]);
    allow(1);
    drain(api, "a", Duration::from_secs(60)).unwrap();
    assert_eq!(server.pods(), ["daemon", "elsewhere", "mirror"]);
}
