//! What Kubermatic's machine-controller takes, and what it and kbuild must call things alike.

mod check;
mod clouds;
mod pool;
mod values;

pub use values::is_credential;

use super::{Route, Settings};
use crate::cluster::{Managed, Platform, Pool};

pub static ROUTE: Route = Route {
    namespace: "kube-system",
    cluster: &[],
    pool: pool::KEYS,
    providers: clouds::PROVIDERS,
    check: check::objections,
};

pub const API_VERSION: &str = "cluster.k8s.io/v1alpha1";

/// The label by which a group selects its machines, unless the pool has a `selector`.
pub const GROUP_LABEL: &str = "workerset";

pub const MIN_SIZE: &str = "cluster.k8s.io/cluster-api-autoscaler-node-group-min-size";
pub const MAX_SIZE: &str = "cluster.k8s.io/cluster-api-autoscaler-node-group-max-size";

/// The annotation that tells operating-system-manager how to write a group's user data.
pub const PROFILE: &str = "k8c.io/operating-system-profile";

/// With no profile named, operating-system-manager would choose one, and put its own user data in
/// place of ours. With one that does not exist, it leaves the group alone.
pub const NO_PROFILE: &str = "kbuild-writes-the-user-data";

/// The controller keeps this annotation on a MachineDeployment, and raises it with each new template.
pub const REVISION: &str = "machinedeployment.clusters.k8s.io/revision";
/// A machine is started only while its user data has its group's [`REVISION`] in this annotation.
pub const USER_DATA_REVISION: &str = "k8c.io/machine-deployment-revision";
pub const USER_DATA_NAMESPACE: &str = "cloud-init-settings";

/// The kubelet's flags that can reach a stock image, each with the end of its annotation.
const KUBELET_FLAGS: [(&str, &str); 9] = [
    ("container-log-max-files", "ContainerLogMaxFiles"),
    ("container-log-max-size", "ContainerLogMaxSize"),
    ("eviction-hard", "EvictionHard"),
    ("image-gc-high-threshold", "ImageGCHighThresholdPercent"),
    ("image-gc-low-threshold", "ImageGCLowThresholdPercent"),
    ("kube-reserved", "KubeReserved"),
    ("max-pods", "MaxPods"),
    ("minimum-image-ttl-duration", "ImageMinimumGCAge"),
    ("system-reserved", "SystemReserved"),
];

/// Each flag that can reach a stock image, with its annotation.
pub fn kubelet_annotations() -> impl Iterator<Item = (&'static str, String)> {
    let prefix = "v1.kubelet-config.machine-controller.kubermatic.io";
    (KUBELET_FLAGS.into_iter()).map(move |(flag, name)| (flag, format!("{prefix}/{name}")))
}

/// The field of `cloudProviderSpec` that names the image, on a platform that takes one.
pub fn image_field(platform: Platform) -> Option<&'static str> {
    match platform {
        Platform::Aws => Some("ami"),
        Platform::Azure => Some("imageID"),
        Platform::Gce => Some("customImage"),
        Platform::Hetzner | Platform::Openstack => Some("image"),
        Platform::Nutanix => Some("imageName"),
        Platform::Vsphere => Some("templateVMName"),
        _ => None,
    }
}

/// The name of a pool's MachineDeployment.
pub fn group_name<'a>(pool: &'a Pool, managed: &'a Managed) -> &'a str {
    managed.object_name.as_deref().unwrap_or(&pool.name)
}

/// The tag by which AWS's cloud controller knows a cluster's machines.
pub fn cluster_tag(cluster: &str) -> String {
    format!("kubernetes.io/cluster/{cluster}")
}

/// What a group is said to run. For a kbuild image that only steers the controller: it must pass
/// user data to cloud-init, and on AWS size `/dev/xvda`, which it does for `amzn2` but not `ubuntu`.
pub fn operating_system<'a>(pool: &Pool, managed: &'a Managed) -> &'a str {
    match (&pool.image, managed.platform) {
        (Some(_), Platform::Aws) => "amzn2",
        (Some(_), _) => "ubuntu",
        (None, _) => managed.settings.text("os").unwrap_or("ubuntu"),
    }
}

/// `max_surge` and `max_unavailable` where the spec gives none. An address that is fixed has to be
/// freed before the next machine starts.
pub fn usual_pace(has_static_network: bool) -> (i64, i64) {
    if has_static_network { (0, 1) } else { (1, 0) }
}

fn is_off(settings: &Settings, key: &str) -> bool {
    settings.get(key).and_then(serde_json::Value::as_bool) == Some(false)
}
