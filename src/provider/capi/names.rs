//! What a pool's group is called, and which of its labels reach the Nodes.

use crate::cluster::{Cluster, Label, Managed, Pool, Role};

pub fn group_name(cluster: &Cluster, pool: &Pool, managed: &Managed) -> String {
    let usual = || usual_name(cluster.name.as_str(), pool.name.as_str(), pool.role);
    managed.object_name.clone().unwrap_or_else(usual)
}

pub fn usual_name(cluster: &str, pool: &str, role: Role) -> String {
    match role {
        Role::ControlPlane => cluster.to_owned(),
        Role::Etcd => format!("{cluster}-etcd"),
        _ => format!("{cluster}-{pool}"),
    }
}

/// Whether Cluster API copies it from a Machine to its Node.
pub fn is_synced_label(label: &Label) -> bool {
    let prefix = format!(".{}", label.split('/').next().unwrap_or_default());
    prefix == ".node-role.kubernetes.io" || prefix.ends_with(".node-restriction.kubernetes.io")
}
