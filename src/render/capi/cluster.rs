//! The Cluster, which ties the others together.

use serde_json::json;

use super::{CORE, Scope, control_plane, reference, tidy};
use crate::cluster::Platform;
use crate::render::objects::{Extension, Object};

pub(super) fn object(main: &Scope, infrastructure: &Object, etcd: Option<&Object>) -> Object {
    let kubernetes = main.kubernetes;
    // Docker's provider makes a load balancer, and says where that is.
    let endpoint = (main.managed.platform != Platform::Docker).then(|| main.endpoint());
    let spec = tidy(json!({
        "clusterNetwork": {
            "pods": {"cidrBlocks": [kubernetes.pods.to_string()]},
            "services": {"cidrBlocks": [kubernetes.services.to_string()]},
            "serviceDomain": kubernetes.domain,
        },
        "controlPlaneEndpoint": endpoint,
        "controlPlaneRef": {
            "apiGroup": control_plane::GROUP,
            "kind": control_plane::KIND,
            "name": main.group_name(),
        },
        "infrastructureRef": reference(infrastructure),
    }));
    let body = json!({"apiVersion": CORE, "kind": "Cluster", "spec": spec});
    let mut cluster = main.object(main.cluster_name(), body);
    cluster.extensions.extend(etcd.map(|etcd| Extension {
        field: "managedExternalEtcdRef",
        value: reference(etcd),
        warning: "only EKS Anywhere's build of Cluster API runs an etcd pool, and any other leaves \
                  the control plane without etcd; there, use `machines.etcd_endpoints`",
    }));
    cluster
}
