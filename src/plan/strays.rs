//! What has left the spec but is still in the cluster, and how to remove it.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{EtcdMember, NodeState, Nodes, Survey};
use crate::cluster::{Cluster, Host, Idle, Pool, Role};
use crate::etcd::membership::Change;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Stray {
    pub kind: StrayKind,
    pub name: String,
    /// Steps for a person, in order.
    pub how: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum StrayKind {
    Node,
    EtcdMember,
    /// Listed by the spec that is compared with.
    Host,
}

pub(super) fn find(cluster: &Cluster, survey: &Survey) -> Vec<Stray> {
    let names = |wanted: &dyn Fn(Role) -> bool| -> BTreeSet<&str> {
        let hosts = cluster.hosts().filter(|(pool, _)| wanted(pool.role));
        hosts.map(|(_, host)| host.name.as_str()).collect()
    };
    let mut strays = Vec::new();
    if let Nodes::Listed(nodes) = &survey.nodes {
        let listed = names(&Role::is_node);
        let pulls = |node: &NodeState| {
            let pool = node.pulling_pool().and_then(|pool| cluster.pools.get(pool));
            pool.is_some_and(|pool| pool.pulling.is_some())
                || survey
                    .pools
                    .values()
                    .flatten()
                    .any(|found| found.knows(&node.name))
        };
        let gone = nodes
            .iter()
            .filter(|(name, node)| !listed.contains(name.as_str()) && !pulls(node));
        let idle = |name: &str| (cluster.pools.values()).find_map(|it| Some(it.idle.get(name)?.0));
        let gone = (gone.map(|(name, _)| name)).filter(|name| idle(name) != Some(Idle::Detached));
        strays.extend(gone.map(|name| Stray {
            kind: StrayKind::Node,
            name: name.clone(),
            how: match idle(name) {
                Some(_) => vec![format!("kbuild machines delete {name}")],
                None => node_steps(name),
            },
        }));
    }
    let etcd_role = etcd_role(cluster);
    let listed = names(&|role| role == etcd_role);
    let gone = survey.etcd_members.iter();
    let gone = gone.filter(|member| !member.name.is_empty() && !listed.contains(&*member.name));
    let is_removed = |member: &EtcdMember| {
        let mut changes = survey.membership.changes.iter();
        changes.any(|it| matches!(it, Change::Remove { name, .. } if *name == member.name))
    };
    let gone = gone.filter(|member| !is_removed(member));
    strays.extend(gone.map(|EtcdMember { name }| Stray {
        kind: StrayKind::EtcdMember,
        name: name.clone(),
        how: member_steps(name, listed.first().copied()),
    }));
    strays
}

/// A host of `old` that `new` does not list.
pub(super) fn host(old: &Cluster, new: &Cluster, pool: &Pool, host: &Host) -> Stray {
    let mut how = match pool.role.is_node() {
        true => node_steps(&host.name),
        false => vec!["turn the machine off, or clear it: it keeps its config and secrets".into()],
    };
    if pool.role == etcd_role(old) {
        let role = etcd_role(new);
        if new.hosts().any(|(pool, _)| pool.role == role) {
            how.insert(0, "kbuild reapply  # removes its etcd member".into());
        }
    }
    Stray {
        kind: StrayKind::Host,
        name: host.name.to_string(),
        how,
    }
}

/// etcd runs on the control plane unless it has hosts of its own.
fn etcd_role(cluster: &Cluster) -> Role {
    let is_etcd = |pool: &Pool| pool.role == Role::Etcd && !pool.hosts.is_empty();
    match cluster.pools.values().any(is_etcd) {
        true => Role::Etcd,
        false => Role::ControlPlane,
    }
}

fn node_steps(name: &str) -> Vec<String> {
    vec![
        format!("kubectl drain {name} --ignore-daemonsets --delete-emptydir-data"),
        "turn the machine off, or its kubelet will register again".into(),
        format!("kubectl delete node {name}"),
    ]
}

/// `other` is a member that stays.
fn member_steps(name: &str, other: Option<&str>) -> Vec<String> {
    let etcdctl = format!(
        "kbuild ssh {} -- etcdctl --endpoints https://127.0.0.1:2379 \
         --cacert /etc/kubernetes/pki/etcd-ca.crt \
         --cert /var/lib/kubernetes/pki/etcd-healthcheck-client.crt \
         --key /etc/kubernetes/pki/etcd-healthcheck-client.key",
        other.unwrap_or("HOST")
    );
    vec![
        format!("{etcdctl} member list  # note the ID of {name}"),
        format!("{etcdctl} member remove ID"),
    ]
}
