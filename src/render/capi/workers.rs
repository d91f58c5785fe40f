//! A worker pool's MachineDeployment and its two templates.

use anyhow::Result;
use serde_json::{Value, json};

use super::bootstrap::{self, Bootstrap};
use super::{CLUSTER_NAME_LABEL, CORE, Scope, group, infrastructure, reference, tidy};
use crate::render::objects::{Object, Part};

const BOOTSTRAP: &str = "bootstrap.cluster.x-k8s.io/v1beta2";

pub(super) fn objects(scope: &Scope) -> Result<Vec<Object>> {
    let (managed, name) = (scope.managed, scope.group_name());
    let settings = &managed.settings;
    let machine = infrastructure::machine_template(scope)?;
    let (mut config, mut objects) = Bootstrap::of(scope).finish(scope)?;
    config["joinConfiguration"] = bootstrap::node(scope);
    let config = scope.template(BOOTSTRAP, "KubeadmConfigTemplate", tidy(config));

    let mut selector = settings.pairs("selector");
    if selector.is_empty() {
        selector.push((group::DEPLOYMENT_LABEL, &name));
    }
    selector.push((CLUSTER_NAME_LABEL, scope.cluster_name()));
    let mut metadata = group::machine_metadata(scope);
    for (label, value) in &selector {
        metadata["labels"][label] = json!(value);
    }
    let mut annotations = json!(settings.get("annotations"));
    if managed.is_autoscaled() {
        annotations[group::MIN_SIZE] = json!(managed.count.min.to_string());
        annotations[group::MAX_SIZE] = json!(managed.count.max.to_string());
    }
    let body = tidy(json!({
        "apiVersion": CORE,
        "kind": "MachineDeployment",
        "metadata": {"annotations": annotations},
        "spec": {
            "clusterName": scope.cluster_name(),
            "replicas": managed.start,
            "selector": {"matchLabels": Value::from_iter(selector)},
            "rollout": {"strategy": strategy(scope)},
            "deletion": {"order": settings.get("delete_order")},
            "template": {
                "metadata": metadata,
                "spec": {
                    "clusterName": scope.cluster_name(),
                    "version": format!("v{}", scope.inputs.version(scope.pool)?),
                    "bootstrap": {"configRef": reference(&config)},
                    "infrastructureRef": reference(&machine),
                    "failureDomain": settings.get("failure_domain"),
                    "minReadySeconds": group::in_seconds(settings, "min_ready"),
                    "deletion": group::deletion(scope),
                },
            },
        },
    }));
    let group = scope.own_object(&name, Part::group(managed), body);
    objects.extend([machine, config, group]);
    Ok(objects)
}

fn strategy(scope: &Scope) -> Option<Value> {
    let settings = &scope.managed.settings;
    let (surge, unavailable) = (settings.get("max_surge"), settings.get("max_unavailable"));
    match settings.text("strategy") {
        Some("OnDelete") => Some(json!({"type": "OnDelete"})),
        None if surge.or(unavailable).is_none() => None,
        _ => Some(json!({
            "type": "RollingUpdate",
            "rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable},
        })),
    }
}
