//! Each group's MachineHealthCheck, or that it has none.

use super::{Group, Source, skip_bookkeeping, time};
use crate::cluster::Role;
use crate::import::Node;
use crate::provider::capi::{HEALTH_CHECK, seconds};
use crate::render::capi::group::DEPLOYMENT_LABEL;
use crate::render::capi::health::{CONTROL_PLANE_LABEL, Usual};

pub(super) fn read(source: &Source, group: &Group) {
    let watches = |check: &&Node| {
        let labels = check.at("spec.selector.matchLabels");
        let is_selected = match group.role {
            Role::ControlPlane => labels.get(CONTROL_PLANE_LABEL).exists(),
            _ => labels.get(DEPLOYMENT_LABEL).peek() == Some(group.object.name()),
        };
        check.kind() == "MachineHealthCheck"
            && check.at("spec.clusterName").peek() == Some(source.name)
            && is_selected
    };
    match source.documents.iter().find(watches) {
        _ if group.role == Role::Etcd => {}
        Some(check) => read_check(group, check),
        None => group.settings().set("health_check", false, &group.object),
    }
}

fn read_check(group: &Group, check: &Node) {
    let (spec, table) = (check.get("spec"), group.settings().table("health_check"));
    let usual = Usual::of(group.object.name(), group.role, group.platform);
    skip_bookkeeping(check);
    spec.get("clusterName").skip();
    for (label, value) in spec.at("selector.matchLabels").entries() {
        if label.starts_with("cluster.x-k8s.io/") {
            value.skip();
        }
    }
    if check.name() != usual.name {
        table.set("name", check.name(), check);
    }

    let startup = spec.at("checks.nodeStartupTimeoutSeconds");
    // Where it is silent, Cluster API's own defaults hold, and not kbuild's.
    let given = time(&startup, &spec.get("nodeStartupTimeout")).unwrap_or("10m".into());
    if seconds(&given) != Ok(usual.startup_seconds) {
        table.set("startup_timeout", given, &startup);
    }
    let most = spec.at("remediation.triggerIf.unhealthyLessThanOrEqualTo");
    let most = most.or(spec.get("maxUnhealthy"));
    table.set("max_unhealthy", "100%", &most);
    table.take("max_unhealthy", &most, HEALTH_CHECK);
    if table.get("max_unhealthy") == Some(usual.max_unhealthy) {
        table.remove("max_unhealthy");
    }

    let conditions = spec.at("checks.unhealthyNodeConditions");
    let conditions = conditions.or(spec.get("unhealthyConditions"));
    conditions.advise("kbuild's check gives one timeout to a node that is not Ready");
    let mut first = None;
    for item in conditions.list() {
        if item.get("type").peek() == Some("Ready") {
            let timeout = time(&item.get("timeoutSeconds"), &item.get("timeout"));
            if *first.get_or_insert(timeout.clone()) == timeout {
                item.skip();
            }
        }
    }
    let timeout = first.flatten().filter(|it| it != "5m");
    table.set("unhealthy_timeout", timeout, &conditions);
    if group.settings().get("health_check") == Some(serde_json::json!({})) {
        group.settings().remove("health_check");
    }
}
