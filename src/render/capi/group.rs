//! What a control plane, a MachineDeployment and an etcd cluster have in common.

use serde_json::{Map, Value, json};

use super::Scope;
use crate::cluster::{Cluster, Label, Managed, Pool, Role};
use crate::provider::Settings;
use crate::provider::capi::seconds;

pub const MIN_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size";
pub const MAX_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";
pub const DEPLOYMENT_LABEL: &str = "cluster.x-k8s.io/deployment-name";
pub const SKIP_DNS: &str = "controlplane.cluster.x-k8s.io/skip-coredns";
pub const SKIP_KUBE_PROXY: &str = "controlplane.cluster.x-k8s.io/skip-kube-proxy";

/// Each key, and its field under a machine's `deletion`.
pub const DELETION: [(&str, &str); 3] = [
    ("drain_timeout", "nodeDrainTimeoutSeconds"),
    ("volume_detach_timeout", "nodeVolumeDetachTimeoutSeconds"),
    ("node_deletion_timeout", "nodeDeletionTimeoutSeconds"),
];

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

pub(super) fn in_seconds(settings: &Settings, key: &str) -> Option<u64> {
    seconds(settings.text(key)?).ok()
}

pub(super) fn deletion(scope: &Scope) -> Value {
    let field = |(key, field)| (field, json!(in_seconds(&scope.managed.settings, key)));
    Value::from_iter(DELETION.map(field))
}

/// The labels and annotations of each Machine.
pub(super) fn machine_metadata(scope: &Scope) -> Value {
    let settings = &scope.managed.settings;
    let given = settings.pairs("machine_labels").into_iter();
    let synced = (scope.pool.labels.iter()).filter(|(label, _)| !label.kubelet_may_set());
    let labels = given.chain(synced.map(|(label, value)| (label.as_str(), value.as_str())));
    let labels = Map::from_iter(labels.map(|(name, value)| (name.to_owned(), json!(value))));
    json!({"labels": labels, "annotations": settings.get("machine_annotations")})
}
