//! Nodes in namespaces of their own, each in its own subnet, with the API server's as the router.

use kbuild_agent::kubernetes::NETWORK_HEALTH;
use serde_json::{Value, json};

use super::server::{HEALTHY, Host, Namespace, Process, Server, health, shell};
use crate::support::{eventually, run};

struct Node {
    number: u8,
    address: String,
    host: Host,
    namespace: Namespace,
}

impl Node {
    fn new(server: &Server, number: u8, is_ipv6: bool) -> Self {
        let (v4, v6) = (format!("172.16.{number}"), format!("2001:db8:{number}:"));
        let namespace = Namespace::create();
        shell(&format!(
            "ip link add to{number} mtu 1400 type veth peer name eth0 mtu 1400 netns {}
             ip address add {v4}.1/24 dev to{number}; ip address add {v6}:1/64 dev to{number} nodad
             ip link set to{number} up; {FORWARD}",
            namespace.pid()
        ))
        .ok();
        let script = format!(
            "ip address add {v4}.2/24 dev eth0; ip address add {v6}:2/64 dev eth0 nodad; ip link set eth0 up
             ip route add default via {v4}.1; ip route add default via {v6}:1
             {FORWARD}; iptables -P FORWARD DROP; ip6tables -P FORWARD DROP"
        );
        namespace.shell(&script).ok();
        let address = if is_ipv6 {
            format!("{v6}:2")
        } else {
            format!("{v4}.2")
        };
        let host = server.worker(&format!("w-{number}"), &address);
        Self {
            number,
            address,
            host,
            namespace,
        }
    }

    fn register(&self, server: &Server) {
        let number = self.number;
        let node = json!({
            "metadata": { "name": format!("w-{number}") },
            "spec": { "podCIDRs": [format!("10.244.{number}.0/24"), format!("fd00:10:0:{number}::/64")] },
            "status": { "addresses": [{ "type": "InternalIP", "address": self.address }] },
        });
        assert_eq!(server.request("POST", "/api/v1/nodes", &node).0, 201);
    }

    fn daemon(&self) -> Process {
        let _inside = self.namespace.enter();
        Process::start(&mut self.host.agent("network"))
    }

    fn says(&self, part: &str) {
        let _inside = self.namespace.enter();
        eventually(part, || health(NETWORK_HEALTH).contains(part));
    }

    /// Wired as the CNI config says. Its addresses end in 2.
    fn pod(&self, expected_mtu: u32) -> Namespace {
        let config: Value =
            serde_json::from_str(&self.host.read("etc/cni/net.d/90-kbuild.conflist")).unwrap();
        let bridge = &config["plugins"][0];
        assert_eq!(bridge["mtu"], expected_mtu);
        let prefix = |index: usize, end| {
            bridge["ipam"]["ranges"][index][0]["subnet"]
                .as_str()
                .unwrap()
                .strip_suffix(end)
                .unwrap()
        };
        let (v4, v6, pod) = (prefix(0, "0/24"), prefix(1, "/64"), Namespace::create());
        let script = format!(
            "ip link add cni0 mtu {expected_mtu} type veth peer name eth0 mtu {expected_mtu} netns {}
             ip address add {v4}1/24 dev cni0; ip address add {v6}1/64 dev cni0 nodad; ip link set cni0 up",
            pod.pid()
        );
        self.namespace.shell(&script).ok();
        pod.shell(&format!(
            "ip address add {v4}2/24 dev eth0; ip address add {v6}2/64 dev eth0 nodad; ip link set eth0 up
             ip route add default via {v4}1; ip route add default via {v6}1"
        ))
        .ok();
        pod
    }
}

const FORWARD: &str = "sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1";

/// With packets that fill `mtu` and may not be split.
fn reaches(from: &Namespace, mtu: u32, addresses: &[&str]) {
    for address in addresses {
        let size = mtu - if address.contains(':') { 48 } else { 28 };
        eventually(address, || {
            from.shell(&format!("ping -c1 -W1 -M do -s {size} {address}"))
                .code
                == Some(0)
        });
    }
}

fn allow_listing_nodes(server: &Server) {
    run(&mut server.kubectl("create clusterrole mesh --verb=list,watch --resource=nodes")).ok();
    run(&mut server
        .kubectl("create clusterrolebinding mesh --clusterrole=mesh --group=system:nodes"))
    .ok();
}

/// The second node's pod, and the router, which has no route to pods and so needs masquerading.
const TARGETS: [&str; 4] = [
    "10.244.2.2",
    "fd00:10:0:2::2",
    "172.16.2.1",
    "2001:db8:2::1",
];

#[test]
#[ignore = "needs tests/run"]
fn pods_reach_each_other_across_subnets() {
    let mut server = Server::without_api();
    let [one, two] = [1, 2].map(|number| Node::new(&server, number, false));
    let (daemon, _other) = (one.daemon(), two.daemon());
    server.start_api();
    eventually("a refusal", || daemon.output().contains("403"));
    allow_listing_nodes(&server);
    one.says("not registered");
    for node in [&one, &two] {
        node.register(&server);
        node.says(HEALTHY);
    }
    let (pod, _peer) = (one.pod(1350), two.pod(1350));
    reaches(&pod, 1350, &TARGETS);
    reaches(&one.namespace, 1350, &TARGETS[..2]);

    // A restart changes nothing: it runs no command that writes.
    drop(daemon);
    for tool in ["ip", "bridge", "iptables-restore", "ip6tables-restore"] {
        let spy = format!(
            "#!/bin/sh\n[ \"$1\" = -json ] || echo \"$0\" >>\"${{0%/*}}/../writes\"\nPATH=${{PATH#*:}} exec {tool} \"$@\"\n"
        );
        one.host.write(&format!("spies/{tool}"), spy);
    }
    one.host.write("writes", "");
    let spies = one.host.root.join("spies").display().to_string();
    shell(&format!("chmod +x {spies}/*")).ok();
    let path = format!("{spies}:{}", std::env::var("PATH").unwrap());
    let inside = one.namespace.enter();
    let _daemon = Process::start(one.host.agent("network").env("PATH", path));
    drop(inside);
    one.says(HEALTHY);
    assert_eq!(one.host.read("writes"), "");

    // It repairs with the API away, and follows it again when it is back.
    server.stop_api();
    let damage =
        "ip link delete kbuild-vxlan; iptables -F; iptables -t nat -F; ip6tables -t nat -F";
    one.namespace.shell(damage).ok();
    reaches(&pod, 1350, &TARGETS);
    assert_ne!(one.host.read("writes"), "");
    server.start_api();
    assert_eq!(
        server
            .request("DELETE", "/api/v1/nodes/w-2", &Value::Null)
            .0,
        200
    );
    let entries = "d='dev kbuild-vxlan'; ip route show $d; ip -6 route show $d | grep via || true
                   ip neighbour show $d nud permanent; bridge fdb show $d";
    eventually("the routes to go", || {
        one.namespace.shell(entries).ok().stdout.is_empty()
    });
}

#[test]
#[ignore = "needs tests/run"]
fn the_mesh_runs_over_ipv6() {
    let server = Server::start();
    allow_listing_nodes(&server);
    let nodes = [1, 2].map(|number| Node::new(&server, number, true));
    let _daemons = nodes.each_ref().map(Node::daemon);
    let pods = nodes.each_ref().map(|node| {
        node.register(&server);
        node.says(HEALTHY);
        node.pod(1330)
    });
    reaches(&pods[0], 1330, &TARGETS);
}
