//! MachineHealthChecks, by which machines that stay unwell are replaced.

use serde_json::{Value, json};

use super::group::{DEPLOYMENT_LABEL, in_seconds};
use super::{CORE, Scope};
use crate::cluster::{Platform, Role};
use crate::provider::capi::{HEALTH_CHECK, feature};
use crate::render::objects::{Object, Part};

pub const CONTROL_PLANE_LABEL: &str = "cluster.x-k8s.io/control-plane";

/// What a check is like where the spec is silent.
pub struct Usual {
    pub name: String,
    pub startup_seconds: u64,
    pub max_unhealthy: Value,
}

impl Usual {
    pub fn of(group: &str, role: Role, platform: Platform) -> Self {
        let (suffix, most) = match role {
            Role::ControlPlane => ("kcp", "100%"),
            _ => ("worker", "40%"),
        };
        let is_metal = platform == Platform::Tinkerbell;
        Self {
            name: format!("{group}-{suffix}-unhealthy"),
            startup_seconds: if is_metal { 1200 } else { 600 },
            max_unhealthy: json!(most),
        }
    }
}

pub(super) fn check(scope: &Scope) -> Option<Object> {
    let settings = feature(&scope.managed.settings, "health_check", HEALTH_CHECK)?;
    let (group, role) = (scope.group_name(), scope.pool.role);
    let usual = Usual::of(&group, role, scope.managed.platform);
    let selector = match role {
        Role::ControlPlane => json!({CONTROL_PLANE_LABEL: ""}),
        Role::Worker => json!({DEPLOYMENT_LABEL: group}),
        _ => return None,
    };
    let timeout = in_seconds(&settings, "unhealthy_timeout");
    let conditions = ["Unknown", "False"]
        .map(|status| json!({"type": "Ready", "status": status, "timeoutSeconds": timeout}));
    let startup = in_seconds(&settings, "startup_timeout").unwrap_or(usual.startup_seconds);
    let most = (settings.get("max_unhealthy")).unwrap_or(&usual.max_unhealthy);
    let body = json!({
        "apiVersion": CORE,
        "kind": "MachineHealthCheck",
        "spec": {
            "clusterName": scope.cluster_name(),
            "selector": {"matchLabels": selector},
            "checks": {"nodeStartupTimeoutSeconds": startup, "unhealthyNodeConditions": conditions},
            "remediation": {"triggerIf": {"unhealthyLessThanOrEqualTo": most}},
        },
    });
    let name = settings.text("name").unwrap_or(&usual.name);
    Some(scope.own_object(name, Part::Other, body))
}
