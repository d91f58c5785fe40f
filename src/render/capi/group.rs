//! What a control plane, a MachineDeployment and an etcd cluster have in common.

use serde_json::{Map, Value, json};

use super::Scope;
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
