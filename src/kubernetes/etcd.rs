//! etcd, on its own pool or on the control plane.

use kbuild_agent::kubernetes::Etcd;

use super::service::{RENEW_FIRST, Service};
use super::{AGENT, Member, add_check, certificate, key, seats, trusted, url_host};
use crate::cluster::{Address, Bootstrap, Cluster, Component, Flags, Host, Probe};
use crate::node::Bundle;

pub const DATA: &str = "/var/lib/etcd";
pub const CLIENT_PORT: u16 = 2379;
pub const PEER_PORT: u16 = 2380;
/// On loopback.
pub const METRICS_PORT: u16 = 2381;
/// For clients, peers and metrics.
pub const EVENTS_PORTS: [u16; 3] = [2382, 2383, 2384];
/// etcd reads it only when a member first starts, so a change restarts nothing.
pub const MEMBERS_ENV: &str = "/etc/kubernetes/etcd-members.env";
pub const EVENTS_MEMBERS_ENV: &str = "/etc/kubernetes/etcd-events-members.env";
/// The CAs whose clients etcd serves.
pub const CLIENT_CAS: &str = "/etc/kubernetes/etcd-client-cas.pem";

/// Each one's name and address: the seats, or else the listed hosts.
pub fn members(cluster: &Cluster) -> Vec<(String, Address)> {
    if let Some(main) = seats::etcds(cluster).into_iter().next() {
        let members = main.members.into_iter();
        return members.map(|(name, at)| (name, Address::Ip(at))).collect();
    }
    let has_pool = cluster.has_etcd_pool();
    let hosts = (cluster.hosts()).filter(|(pool, _)| Component::Etcd.runs_on(pool.role, has_pool));
    (hosts.map(|(_, host)| (host.name.to_string(), host.address.clone()))).collect()
}

/// The URL of `port` on each member.
pub fn urls(cluster: &Cluster, port: u16) -> Vec<String> {
    let url = |(_, address): &(_, Address)| format!("https://{}:{port}", url_host(address));
    members(cluster).iter().map(url).collect()
}

pub fn peer_url(host: &Host) -> String {
    format!("https://{}:{PEER_PORT}", url_host(&host.address))
}

pub fn add(member: &Member, bundle: &mut Bundle) {
    if member.pool.is_pulling_server() {
        let all = seats::etcds(member.cluster);
        return all.iter().for_each(|etcd| add_one(member, etcd, bundle));
    }
    let listed = Etcd {
        name: Etcd::MAIN.into(),
        data_dir: DATA.into(),
        client_port: CLIENT_PORT,
        peer_port: PEER_PORT,
        members: Default::default(),
    };
    add_one(member, &listed, bundle);
}

fn add_one(member: &Member, etcd: &Etcd, bundle: &mut Bundle) {
    let (cluster, is_seat) = (member.cluster, member.pool.is_pulling_server());
    let (unit, members_env, metrics_port, suffix) = match etcd.name == Etcd::EVENTS {
        true => (Etcd::EVENTS, EVENTS_MEMBERS_ENV, EVENTS_PORTS[2], "-events"),
        false => (Etcd::MAIN, MEMBERS_ENV, METRICS_PORT, ""),
    };
    let (name, host) = match is_seat {
        true => ("${SEAT_NAME}", "${SEAT_IP}"),
        false => ("${NODE_NAME}", "${NODE_URL_HOST}"),
    };
    let [client, peer] =
        [etcd.client_port, etcd.peer_port].map(|it| format!("https://{host}:{it}"));
    let clients = format!("https://127.0.0.1:{},{client}", etcd.client_port);
    let metrics = format!("http://127.0.0.1:{metrics_port}");
    let state_dir = etcd.data_dir.trim_start_matches("/var/lib/");
    let mut service = Service::running(unit, "/usr/bin/etcd".into()).with(&[
        &format!("EnvironmentFile={members_env}"),
        RENEW_FIRST,
        "User=etcd",
        &format!("StateDirectory={state_dir}"),
        "StateDirectoryMode=0700",
        "LimitNOFILE=65536",
    ]);
    if is_seat {
        let mut prepare = format!("{AGENT} etcd-prepare {unit}");
        if (member.pool.bootstrap.as_ref()).is_some_and(|it| it.proxy.is_some()) {
            // It needs the way to the store. In the unit's environment, etcd's peers would take it too.
            prepare = format!(
                "/bin/sh -c 'set -a; . {}; exec {prepare}'",
                Bootstrap::SETTINGS
            );
        }
        service = service.with(&[
            &format!("ExecStartPre=+{prepare}"),
            &format!("EnvironmentFile=-{}", Etcd::joining_env(unit)),
            "TimeoutStartSec=4min",
        ]);
    }
    service
        .host_flag("name", name)
        .host_flag("listen-client-urls", &clients)
        .host_flag("advertise-client-urls", &client)
        .host_flag("listen-peer-urls", &peer)
        .host_flag("initial-advertise-peer-urls", &peer)
        .host_flag("initial-cluster", "${MEMBERS}")
        .flag_from(
            "initial-cluster-token",
            format!("{}{suffix}", cluster.name),
            "cluster.name",
        )
        .flag("data-dir", &etcd.data_dir)
        .flag("listen-metrics-urls", &metrics)
        .flag("cert-file", certificate("etcd-server"))
        .flag("key-file", key("etcd-server"))
        .flag("client-cert-auth", true)
        .flag("trusted-ca-file", CLIENT_CAS)
        .flag("peer-cert-file", certificate("etcd-peer"))
        .flag("peer-key-file", key("etcd-peer"))
        .flag("peer-client-cert-auth", true)
        .flag("peer-trusted-ca-file", trusted("etcd-ca"))
        .user_flags(member, "etcd", &users_flags(member, unit))
        .add_to(bundle);

    let peers = members(cluster)
        .into_iter()
        .zip(urls(cluster, etcd.peer_port));
    let peers = Vec::from_iter(peers.map(|((name, _), url)| format!("{name}={url}"))).join(",");
    (bundle.file(members_env, format!("MEMBERS={peers}\n"))).input("members", peers, "pools");
    let health = format!("{metrics}/health?exclude=NOSPACE");
    add_check(bundle, unit, Probe::Http(health));
}

/// Two servers cannot listen at one address, so the one for Events keeps its own.
fn users_flags(member: &Member, unit: &str) -> Flags {
    let mut flags = member.config.etcd.clone();
    flags.retain(|name, _| unit == Etcd::MAIN || !name.ends_with("-urls"));
    flags
}
