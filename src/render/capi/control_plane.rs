//! The KubeadmControlPlane.

use anyhow::Result;
use serde_json::json;

use super::bootstrap::{self, Bootstrap};
use super::{Scope, aws_iam, components, group, infrastructure, kube_vip, reference, tidy};
use crate::render::objects::{Object, Part};

pub const GROUP: &str = "controlplane.cluster.x-k8s.io";
pub const KIND: &str = "KubeadmControlPlane";

pub(super) fn objects(scope: &Scope) -> Result<Vec<Object>> {
    let (settings, options) = (&scope.managed.settings, &scope.kubernetes.options);
    let machine = infrastructure::machine_template(scope)?;

    let mut start = Bootstrap::of(scope);
    let port = kube_vip::add(scope, &mut start);
    aws_iam::add_files(scope, &mut start);
    components::add_files(scope, &mut start);
    let (mut config, mut objects) = start.finish(scope)?;
    config["clusterConfiguration"] = components::cluster_configuration(scope);

    let mut annotations = json!(settings.get("annotations"));
    let (mut init, mut join) = (bootstrap::node(scope), bootstrap::node(scope));
    let mut skipped = Vec::new();
    for (is_wanted, phase, annotation) in [
        (options.dns, "addon/coredns", group::SKIP_DNS),
        (
            options.kube_proxy,
            "addon/kube-proxy",
            group::SKIP_KUBE_PROXY,
        ),
    ] {
        if !is_wanted {
            skipped.push(phase);
            annotations[annotation] = json!("");
        }
    }
    init["skipPhases"] = json!(skipped);
    init["localAPIEndpoint"]["bindPort"] = json!(port);
    join["controlPlane"]["localAPIEndpoint"]["bindPort"] = json!(port);
    (config["initConfiguration"], config["joinConfiguration"]) = (init, join);

    let strategy = (settings.get("max_surge"))
        .map(|surge| json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge}}));
    let mut body = tidy(json!({
        "apiVersion": format!("{GROUP}/v1beta2"),
        "kind": KIND,
        "metadata": {"annotations": annotations},
        "spec": {
            "replicas": scope.managed.start,
            "version": format!("v{}", scope.inputs.version(scope.pool)?),
            "machineTemplate": {
                "metadata": group::machine_metadata(scope),
                "spec": {
                    "infrastructureRef": reference(&machine),
                    "deletion": group::deletion(scope),
                },
            },
            "rollout": {
                "strategy": strategy,
                "before": {"certificatesExpiryDays": scope.shared.get("renew_certificates_days")},
            },
            "kubeadmConfigSpec": config,
        },
    }));
    // With no list at all, kubeadm adds its own taint.
    if scope.shared.is_on("schedule_on_control_plane") && scope.pool.taints.is_empty() {
        for step in ["initConfiguration", "joinConfiguration"] {
            body["spec"]["kubeadmConfigSpec"][step]["nodeRegistration"]["taints"] = json!([]);
        }
    }
    let group = scope.own_object(&scope.group_name(), Part::group(scope.managed), body);
    objects.extend([machine, group]);
    Ok(objects)
}
