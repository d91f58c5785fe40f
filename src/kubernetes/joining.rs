//! How machines that no spec lists become Nodes: their unit, and the control plane's rules.

use anyhow::Result;
use ipnet::{IpNet, Ipv6Net};
use kbuild_agent::kubernetes::{
    ADDONS_DIR, JOIN_GROUP, JOIN_RULES_FILE, JOIN_TOKEN_FILE, JOIN_VERSION, JoinRules, PoolRules,
    Taint,
};
use kbuild_store::Digest;

use super::{AGENT, Member, cloud, etcd, seats};
use crate::cluster::{Body, Check, Cluster, Content, Pool, Probe, Pulling, Span};
use crate::node::Bundle;
use crate::pki::api_names;
use crate::pull::keys::join_token;

pub const SERVICE: &str = "kbuild-join";

/// Those whose machines ask to be Nodes, with a token.
pub fn pools(cluster: &Cluster) -> impl Iterator<Item = (&Pool, &Pulling)> {
    (cluster.pulling_pools()).filter(|(pool, _)| pool.has_nodes() && !pool.is_pulling_server())
}

/// Where the address of a pool's Node must lie.
pub fn node_addresses(member: &Member, pulling: &Pulling) -> Vec<IpNet> {
    match seats::has_unknown_addresses(member.cluster) {
        true => vec![IpNet::V6(Ipv6Net::default())],
        false => pulling.addresses.iter().map(|range| range.net()).collect(),
    }
}

/// `components` do not require it, or each change to it would restart them. They cannot start
/// without the file that it writes last, and keep trying.
pub fn add_unit(components: &[&str], is_server: bool, bundle: &mut Bundle) {
    let option = if is_server { " --server" } else { "" };
    let before = Vec::from_iter(components.iter().map(|name| format!("{name}.service"))).join(" ");
    let text = format!(
        "[Unit]\n\
         Description=Join the cluster\n\
         Wants=network-online.target\n\
         After=network-online.target\n\
         Before={before}\n\
         StartLimitIntervalSec=0\n\n\
         [Service]\n\
         Type=oneshot\n\
         RemainAfterExit=yes\n\
         Restart=on-failure\n\
         RestartSec=30\n\
         ExecStart={AGENT} join{option}\n\n\
         [Install]\n\
         WantedBy=multi-user.target\n"
    );
    bundle.unit(&format!("{SERVICE}.service"), text);
}

/// For the pool's machines.
pub fn add_token(pool: &Pool, bundle: &mut Bundle) {
    add_with_token(
        bundle,
        JOIN_TOKEN_FILE,
        &format!("{}.", token_id(pool)),
        pool,
        "",
    );
}

/// For the control plane, which applies them as addons. They have no expiry.
pub fn add_token_secrets(cluster: &Cluster, bundle: &mut Bundle) {
    for (pool, _) in pools(cluster) {
        let (id, name) = (token_id(pool), &pool.name);
        let head = format!(
            r#"{{
  "apiVersion": "v1",
  "kind": "Secret",
  "type": "bootstrap.kubernetes.io/token",
  "metadata": {{"namespace": "kube-system", "name": "bootstrap-token-{id}"}},
  "stringData": {{
    "usage-bootstrap-authentication": "true",
    "auth-extra-groups": "{JOIN_GROUP}{name}",
    "token-id": "{id}",
    "token-secret": ""#
        );
        let path = format!("{ADDONS_DIR}/000-kbuild-join-{name}.json");
        add_with_token(bundle, &path, &head, pool, "\"\n  }\n}\n");
    }
}

/// It outlasts a rotation, so that the new token overwrites the old.
fn token_id(pool: &Pool) -> String {
    let digest = Digest::of(pool.name.as_bytes()).to_string();
    digest.chars().take(6).collect()
}

fn add_with_token(bundle: &mut Bundle, path: &str, head: &str, pool: &Pool, tail: &str) {
    let body = Body {
        bytes: [head, tail].concat().into_bytes().into(),
        secrets: vec![(head.len(), join_token(pool))],
    };
    (bundle.add(path, Content::File(body))).origin(join_token(pool).to_string());
}

pub fn add_rules(member: &Member, bundle: &mut Bundle) -> Result<()> {
    let cluster = member.cluster;
    let mut rules = JoinRules {
        version: JOIN_VERSION,
        pools: (cluster.pulling_pools().filter(|(pool, _)| pool.has_nodes()))
            .map(|(pool, pulling)| (pool.name.to_string(), rules(member, pool, pulling)))
            .collect(),
        ..JoinRules::default()
    };
    if rules.pools.is_empty() {
        return Ok(());
    }
    let hosts = || cluster.listed().map(|(_, host, _)| host);
    (rules.listed_names).extend(hosts().map(|host| host.name.to_string()));
    rules.listed_names.insert("localhost".into());
    rules.listed_names.extend(cloud::reserved_names(cluster));
    let members = etcd::members(cluster)
        .into_iter()
        .map(|(_, address)| address);
    let addresses = hosts().map(|host| host.address.clone()).chain(members);
    for address in addresses.chain(api_names(cluster, member.kubernetes)?) {
        match address.ip() {
            Some(ip) => rules.listed_addresses.insert(ip),
            None => rules.listed_names.insert(address.to_string()),
        };
    }
    let entry = bundle.file(
        JOIN_RULES_FILE,
        serde_json::to_string_pretty(&rules)? + "\n",
    );
    entry.origin("pools").restart("kbuild-control.service");
    for (name, pool) in &rules.pools {
        let listed = |items: Vec<String>| items.join(", ");
        let labels = (pool.labels.iter()).map(|(key, value)| format!("{key}={value}"));
        let taints =
            (pool.taints.iter()).map(|one| format!("{}={}:{}", one.key, one.value, one.effect));
        for (key, value) in [
            ("count.max", pool.max.to_string()),
            ("names", pool.names.join(", ")),
            (
                "addresses",
                listed(pool.addresses.iter().map(ToString::to_string).collect()),
            ),
            ("labels", listed(labels.collect())),
            ("taints", listed(taints.collect())),
        ] {
            let key = format!("pools.{name}.{key}");
            entry.input(&key, value, &key);
        }
    }

    // An agent from before `join` would leave every request unanswered, and say nothing.
    let script = format!(
        "{AGENT} join --help >/dev/null 2>&1 || ! echo 'the agent in this image is too old to let \
         machines join; run kbuild lock --update agent, and use the new image' >&2"
    );
    let check = Check {
        probe: Probe::Command(vec!["/bin/sh".into(), "-c".into(), script]),
        timeout: Span::seconds(10),
    };
    bundle.checks.insert("joining".into(), check);
    Ok(())
}

/// No name fits a control plane's: they are there for its labels and taints.
fn rules(member: &Member, pool: &Pool, pulling: &Pulling) -> PoolRules {
    let names = pulling.names.iter().filter(|_| !pool.is_pulling_server());
    let mut names = Vec::from_iter(names.map(ToString::to_string));
    if let Some(pattern) = cloud::name_pattern(member.cluster, pool).filter(|_| names == ["*"]) {
        names = vec![pattern];
    }
    let labels = pool.labels.iter();
    let taints = pool.taints.iter().map(|taint| Taint {
        key: taint.key.to_string(),
        value: taint.value.to_string(),
        effect: taint.effect.to_string(),
    });
    PoolRules {
        names,
        addresses: node_addresses(member, pulling),
        max: pulling.count.max.into(),
        labels: (labels.map(|(key, value)| (key.to_string(), value.to_string()))).collect(),
        taints: taints.collect(),
    }
}
