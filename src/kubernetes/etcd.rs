//! etcd, on its own pool or on the control plane.

use super::service::{RENEW_FIRST, Service};
use super::{Member, add_check, certificate, has_etcd_pool, key, trusted, url_host};
use crate::cluster::{Cluster, Component, Host, Probe};
use crate::node::Bundle;

pub const CLIENT_PORT: u16 = 2379;
const PEER_PORT: u16 = 2380;
const METRICS_URL: &str = "http://127.0.0.1:2381";
/// etcd reads it only when a member first starts, so a change restarts nothing.
pub const MEMBERS_ENV: &str = "/etc/kubernetes/etcd-members.env";
/// The CAs whose clients etcd serves.
pub const CLIENT_CAS: &str = "/etc/kubernetes/etcd-client-cas.pem";

pub fn members(cluster: &Cluster) -> impl Iterator<Item = &Host> {
    let has_pool = has_etcd_pool(cluster);
    (cluster.pools.values())
        .filter(move |pool| Component::Etcd.runs_on(pool.role, has_pool))
        .flat_map(|pool| pool.hosts.values())
}

pub fn add(member: &Member, bundle: &mut Bundle) {
    let own = |port| format!("https://${{NODE_URL_HOST}}:{port}");
    let clients = format!("https://127.0.0.1:{CLIENT_PORT},{}", own(CLIENT_PORT));
    Service::new("etcd")
        .with(&[
            &format!("EnvironmentFile={MEMBERS_ENV}"),
            RENEW_FIRST,
            "User=etcd",
            "StateDirectory=etcd",
            "StateDirectoryMode=0700",
            "LimitNOFILE=65536",
        ])
        .host_flag("name", "${NODE_NAME}")
        .host_flag("listen-client-urls", &clients)
        .host_flag("advertise-client-urls", &own(CLIENT_PORT))
        .host_flag("listen-peer-urls", &own(PEER_PORT))
        .host_flag("initial-advertise-peer-urls", &own(PEER_PORT))
        .host_flag("initial-cluster", "${MEMBERS}")
        .flag_from(
            "initial-cluster-token",
            &member.cluster.name,
            "cluster.name",
        )
        .flag("data-dir", "/var/lib/etcd")
        .flag("listen-metrics-urls", METRICS_URL)
        .flag("cert-file", certificate("etcd-server"))
        .flag("key-file", key("etcd-server"))
        .flag("client-cert-auth", true)
        .flag("trusted-ca-file", CLIENT_CAS)
        .flag("peer-cert-file", certificate("etcd-peer"))
        .flag("peer-key-file", key("etcd-peer"))
        .flag("peer-client-cert-auth", true)
        .flag("peer-trusted-ca-file", trusted("etcd-ca"))
        .user_flags(member, "etcd", &member.config.etcd)
        .add_to(bundle);

    let peer = |host: &Host| {
        format!(
            "{}=https://{}:{PEER_PORT}",
            host.name,
            url_host(&host.address)
        )
    };
    let peers = members(member.cluster)
        .map(peer)
        .collect::<Vec<_>>()
        .join(",");
    (bundle.file(MEMBERS_ENV, format!("MEMBERS={peers}\n"))).input("members", peers, "pools");
    add_check(
        bundle,
        "etcd",
        Probe::Http(format!("{METRICS_URL}/health?exclude=NOSPACE")),
    );
}
