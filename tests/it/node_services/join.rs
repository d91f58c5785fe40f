//! Machines that no spec lists, with the files that kbuild gives them and the control plane.

use std::fs;
use std::path::Path;

use kbuild::cluster::Cluster;
use kbuild::node::{Layer, host_layer, joining_layer, pool_layer};
use kbuild::secrets::Secrets;
use kbuild_agent::kubernetes::CONTROL_HEALTH;
use serde_json::{Value, json};

use super::server::{HEALTHY, Host, Process, Server, health, shell};
use crate::support::{Ran, eventually, run};

const SPEC: &str = r#"
cluster = { name = "demo", kubernetes = "1.34", endpoint = "https://192.0.2.254:6443" }
network.nodes = "192.0.2.0/24"
pull.url = "/srv/store"
images.node.recipes = ["kubernetes"]

[pools.control]
role = "control-plane"
image = "node"
hosts = { web-0 = "192.0.2.10" }

[pools.web]
role = "worker"
image = "node"
count = { min = 0, max = 3 }
names = ["web-*"]
addresses = ["192.0.2.0/25"]
labels = { "node-role.kubernetes.io/web" = "", tier = "front" }
taints = ["dedicated=web:NoSchedule"]

[pools.other]
role = "worker"
image = "node"
count = { min = 0, max = 3 }
names = ["other-*"]
"#;

struct Spec {
    cluster: Cluster,
    secrets: Secrets,
    /// Every token is made of it and the secret's name.
    seed: &'static str,
}

impl Spec {
    fn new(text: &str, seed: &'static str) -> Self {
        let checked = kbuild::spec::parse("spec", text.as_bytes(), &|_: &Path| unreachable!());
        Self {
            cluster: (checked.value).unwrap_or_else(|| panic!("{:?}", checked.diagnostics)),
            secrets: Secrets::read(Path::new("/nonexistent"), "demo").unwrap(),
            seed,
        }
    }

    /// Writes the files that have to do with joining.
    fn deliver(&self, layer: &Layer, host: &Host) {
        let entries = layer.bundle.entries.iter();
        for (path, entry) in entries.filter(|it| it.0.contains("join") || it.0.contains("addons")) {
            let body = entry.content.body().unwrap();
            let mut text = String::from_utf8(body.bytes.to_vec()).unwrap();
            for (at, name) in &body.secrets {
                let token = kbuild_store::Digest::of(format!("{}{name}", self.seed).as_bytes());
                text.insert_str(*at, &token.to_string()[..16]);
            }
            host.write(&path[1..], text);
        }
    }

    fn control(&self, host: &Host) -> Process {
        let (cluster, pool) = (&self.cluster, &self.cluster.pools["control"]);
        let below = pool_layer(cluster, pool, &self.secrets).unwrap();
        let own = host_layer(cluster, pool, &pool.hosts["web-0"], &below, &self.secrets);
        self.deliver(&below, host);
        self.deliver(&own.unwrap(), host);
        Process::start(&mut host.agent("control"))
    }

    fn machine(&self, server: &Server, pool: &str) -> Host {
        let (cluster, pool, host) = (&self.cluster, &self.cluster.pools[pool], server.blank());
        let below = pool_layer(cluster, pool, &self.secrets).unwrap();
        let layer = joining_layer(cluster, pool, &below, &self.secrets).unwrap();
        self.deliver(&layer, &host);
        host.write("etc/kubernetes/pki/ca.crt", server.read("ca.crt"));
        host
    }
}

fn join(host: &Host, name: &str, address: &str) -> Ran {
    run(&mut host.agent(&format!("join --name {name} --address {address}")))
}

/// What the API server answers the machine's token.
fn status_with_token(host: &Host, path: &str) -> String {
    let token = host.read("etc/kubernetes/join-token");
    host.write("header", format!("Authorization: Bearer {token}"));
    let script = format!(
        "cd {}; curl -s --noproxy '*' -m 20 -o /dev/null -w '%{{http_code}}' -H @header \
         --cacert etc/kubernetes/pki/ca.crt https://127.0.0.1:6443{path}",
        host.root.display()
    );
    shell(&script).text()
}

#[test]
#[ignore = "needs tests/run"]
fn a_machine_joins_only_under_a_free_name_and_address_of_its_pool() {
    let (mut server, spec) = (Server::start(), Spec::new(SPEC, "first"));
    let [control, second] = [(); 2].map(|()| server.control_plane());
    let settings = "etc/kubernetes/node.json";
    second.write(settings, second.read(settings).replace("10246", "10245"));
    let daemons = [spec.control(&control), spec.control(&second)];
    let machine = |server: &Server| spec.machine(server, "web");
    let node = |server: &Server, name: &str| server.get(&format!("/api/v1/nodes/{name}"));

    // It finds the address that fits, though it reaches the API server from another.
    shell("ip link add eth0 type veth peer eth1; ip address add 192.0.2.1/32 dev eth0").ok();
    let first = machine(&server);
    run(&mut first.agent("join --name web-1")).ok();
    let environment = "NODE_NAME=web-1\nNODE_IP=192.0.2.1\nNODE_URL_HOST=192.0.2.1\n";
    assert_eq!(first.read("etc/kubernetes/host.env"), environment);
    let joined = node(&server, "web-1").unwrap();
    assert_eq!(
        joined["metadata"]["labels"]["node-role.kubernetes.io/web"],
        ""
    );
    assert_eq!(joined["spec"]["taints"][0]["key"], "dedicated");
    run(&mut first.agent("certs renew --force")).ok();

    // The token never expires, and opens nothing else.
    let secrets = "/api/v1/namespaces/kube-system/secrets";
    eventually("the addons", || health(CONTROL_HEALTH) == HEALTHY);
    let tokens = server.get(secrets).unwrap()["items"].take();
    let expiries = tokens
        .as_array()
        .unwrap()
        .iter()
        .map(|it| &it["data"]["expiration"]);
    assert_eq!(Vec::from_iter(expiries), [&Value::Null; 2]);
    assert_eq!(status_with_token(&first, secrets), "403");

    let by_hand = json!({ "metadata": { "name": "web-own" } });
    assert_eq!(server.request("POST", "/api/v1/nodes", &by_hand).0, 201);
    for (pool, name, address, why) in [
        ("web", "db-1", "192.0.2.2", "does not fit pools.web.names"),
        (
            "web",
            "web-2",
            "192.0.2.200",
            "does not fit pools.web.addresses",
        ),
        (
            "web",
            "web-0",
            "192.0.2.2",
            "web-0 belongs to a listed host",
        ),
        (
            "web",
            "web-2",
            "192.0.2.10",
            "192.0.2.10 belongs to a listed host",
        ),
        (
            "web",
            "web-1",
            "192.0.2.1",
            "another machine is the node web-1",
        ),
        (
            "web",
            "web-own",
            "192.0.2.2",
            "another machine is the node web-own",
        ),
        (
            "other",
            "web-2",
            "192.0.2.2",
            "does not fit pools.other.names",
        ),
        ("other", "other-1", "192.0.2.254", "or to the API server"),
    ] {
        let host = spec.machine(&server, pool);
        join(&host, name, address).exits(1).says(&[why]);
        assert!(!host.root.join("etc/kubernetes/host.env").exists());
    }
    assert_eq!(node(&server, "web-2"), None);

    let rivals = [(); 3].map(|()| machine(&server));
    let won = std::thread::scope(|scope| {
        let runs = (rivals.each_ref()).map(|it| scope.spawn(|| join(it, "web-2", "192.0.2.2")));
        runs.map(|run| run.join().unwrap().code)
    });
    assert_eq!(won.iter().filter(|code| **code == Some(0)).count(), 1);

    join(&machine(&server), "web-3", "192.0.2.3").ok();
    let late = machine(&server);
    let refused = join(&late, "web-4", "192.0.2.4");
    refused.exits(1).says(&["pools.web.count.max is 3"]);
    run(&mut server.kubectl("delete node web-3")).ok();
    join(&late, "web-3", "192.0.2.4").ok();

    // A machine whose Node was deleted while it was off is its pool's again.
    run(&mut server.kubectl("delete node web-1")).ok();
    join(&first, "web-1", "192.0.2.1").ok().says(&["joined"]);

    // New labels reach the Nodes and leave others' alone, and a new token replaces the old.
    run(&mut server.kubectl("label node web-1 team=blue")).ok();
    run(&mut server.kubectl("taint node web-1 own:NoSchedule")).ok();
    drop(daemons);
    let edited = (SPEC.replace("tier = \"front\"", "zone = \"a\"")).replace("dedicated=web", "new");
    let rotated = Spec::new(&edited, "second");
    let _daemon = rotated.control(&control);
    let labels = || node(&server, "web-1").unwrap()["metadata"]["labels"].take();
    eventually("the new label", || labels()["zone"] == "a");
    assert_eq!(
        (&labels()["tier"], &labels()["team"]),
        (&Value::Null, &json!("blue"))
    );
    let taints = node(&server, "web-1").unwrap()["spec"]["taints"].to_string();
    assert!(taints.contains("own") && taints.contains("new") && !taints.contains("dedicated"));
    join(&rotated.machine(&server, "other"), "other-1", "192.0.2.201").ok();
    eventually("the old token's end", || {
        status_with_token(&first, secrets) == "401"
    });

    // After a new image has emptied /etc, a node starts with no word from the API server.
    server.stop_api();
    let certificate = "etc/kubernetes/pki/kubelet-client.crt";
    let held = first.read(certificate);
    for file in [certificate, "etc/kubernetes/host.env", settings] {
        fs::remove_file(first.root.join(file)).unwrap();
    }
    join(&first, "web-1", "192.0.2.1").ok();
    assert_eq!(first.read(certificate), held);
    assert_eq!(first.read("etc/kubernetes/host.env"), environment);
}

mod full {
    use super::*;
    use crate::cloud_nodes::mocks;

    #[test]
    #[ignore = "needs tests/run"]
    fn a_groups_node_has_its_provider_id_and_role_and_passes_to_a_repaired_machine() {
        let cloud = "cloud = { platform = 'gce', region = 'europe-west1', zones = ['europe-west1-b'], \
                     controller = true, gce.project = 'acme-prod' }\n\
                     providers.gce = { project = 'acme-prod', bucket = 'images' }";
        let text = SPEC.replace(
            "[pools.web]",
            "[pools.web]\ngce.instance_type = 'e2-medium'",
        );
        let (server, spec) = (
            Server::start(),
            Spec::new(&format!("{cloud}{text}"), "first"),
        );
        let (control, metadata) = (server.control_plane(), mocks::gce_metadata());
        let _daemon = spec.control(&control);
        let start = |identify: &str, address: &str| {
            let machine = spec.machine(&server, "web");
            let mut agent = machine.agent(&format!("cloud identify {identify}"));
            run(agent.env("GCE_METADATA_HOST", metadata.address.to_string())).ok();
            run(&mut machine.agent(&format!("join {address}")))
        };
        let path = "/api/v1/nodes/web-x7k2";
        start("gce --controller", "--address 192.0.2.1").ok();
        let node = server.get(path).unwrap();
        assert_eq!(
            node["spec"]["providerID"],
            "gce://acme-prod/europe-west1-b/web-x7k2"
        );
        assert_eq!(
            node["metadata"]["labels"]["node-role.kubernetes.io/node"],
            ""
        );
        let waits = |node: &Value| {
            node["spec"]["taints"]
                .to_string()
                .contains("/uninitialized")
        };
        assert!(waits(&node), "{node}");

        start("gce", "--address 192.0.2.2").exits(1);
        let ready = json!({ "type": "Ready", "status": "Unknown", "lastTransitionTime": "2020-01-01T00:00:00Z" });
        let silent = json!({ "status": { "conditions": [ready] } });
        assert_eq!(
            server
                .send(
                    "PATCH",
                    &format!("{path}/status"),
                    "merge-patch+json",
                    &silent
                )
                .0,
            200
        );
        start("gce", "--address 192.0.2.2").ok();
        let new = server.get(path).unwrap();
        assert!(new["metadata"]["uid"] != node["metadata"]["uid"] && !waits(&new));

        // In a cloud that the agent cannot ask, the controller finds the ID.
        start("--controller", "--name web-2 --address 192.0.2.3").ok();
        let other = server.get("/api/v1/nodes/web-2").unwrap();
        assert!(other["spec"]["providerID"].is_null() && waits(&other));
    }
}
