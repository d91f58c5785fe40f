//! The agent's Kubernetes services, against a real API server, controller manager and etcd.

mod addons;
mod certs;
mod join;
mod network;
pub mod server;

use kbuild_agent::kubernetes::{Answer, Call, answer};

use server::Server;

use crate::support::eventually;

#[test]
#[ignore = "needs tests/run"]
fn calls_reach_the_hosts_own_servers() {
    let mut server = Server::start();
    let host = server.control_plane();
    let call = |method: &str, path: &str, body: &str| Call::Api {
        method: method.into(),
        path: path.into(),
        content_type: Some("application/json".into()),
        body: body.into(),
    };
    let create = call("POST", "/api/v1/nodes", r#"{"metadata": {"name": "a"}}"#);
    let ask = |call: &Call| answer(&host.root, call).unwrap();
    assert!(matches!(ask(&create), Answer::Api { status: 201, body } if body.contains("uid")));
    assert!(matches!(ask(&create), Answer::Api { status: 409, .. }));
    assert!(answer(&host.root, &call("GET", "version", "")).is_err());
    assert!(answer(&server.worker("a", "192.0.2.1").root, &create).is_err());

    let Answer::Etcd(etcd) = ask(&Call::Etcd) else {
        panic!("{:?}", ask(&Call::Etcd))
    };
    assert_eq!(etcd.problem, None);
    assert_eq!(etcd.members[0].name, "default");
    assert_eq!(etcd.members[0].peer_urls, ["http://localhost:2380"]);

    // The same server is refused by a host that trusts another CA.
    let stranger = server.control_plane();
    stranger.write("etc/kubernetes/pki/ca.crt", server.read("etcd-ca.crt"));
    let refused = answer(&stranger.root, &create).unwrap();
    assert!(matches!(refused, Answer::Unreachable(cause) if cause.contains("certificate")));

    server.stop_api();
    eventually("the API to be called unreachable", || {
        matches!(ask(&create), Answer::Unreachable(_))
    });
}
