//! Whether the controllers and their webhooks run.

use anyhow::Result;
use serde_json::Value;

use super::resource::{Resource, items, text};
use super::survey::Site;
use crate::cluster::Controller;

const PROVIDER_LABEL: &str = "cluster.x-k8s.io/provider";
const KUBEADM_PROVIDERS: [&str; 3] = ["cluster-api", "bootstrap-kubeadm", "control-plane-kubeadm"];

/// One line for each that is not ready.
pub fn waiting_for(site: Site) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    match site.machines.controller {
        Controller::MachineController => {
            let pods = Resource::new("v1", "Pod", "pods");
            for app in ["machine-controller-webhook", "machine-controller"] {
                let label = format!("app={app}");
                let mut found = site.server.list(&pods, Some("kube-system"), &label)?;
                found.retain(|pod| {
                    let has_ended =
                        ["Failed", "Succeeded"].contains(&text(&pod["status"]["phase"]));
                    !has_ended && pod["metadata"]["deletionTimestamp"].is_null()
                });
                let absent = format!("kube-system has no pod with {label}");
                lines.extend(unready(&found, "Ready", absent).map(|why| format!("{app}: {why}")));
            }
        }
        // Each provider serves its own webhook. clusterctl labels its Deployment, but not its pods.
        Controller::Capi => {
            let deployments = Resource::new("apps/v1", "Deployment", "deployments");
            let all = site.server.list(&deployments, None, PROVIDER_LABEL)?;
            let platforms = site.machines.platforms.keys();
            let platforms = platforms.map(|platform| format!("infrastructure-{platform}"));
            for name in KUBEADM_PROVIDERS
                .map(String::from)
                .into_iter()
                .chain(platforms)
            {
                let mut found = all.clone();
                found.retain(|it| it["metadata"]["labels"][PROVIDER_LABEL] == name);
                let absent = format!("there is no Deployment with {PROVIDER_LABEL}={name}");
                let why = unready(&found, "Available", absent);
                lines.extend(why.map(|why| format!("the provider {name}: {why}")));
            }
        }
    }
    Ok(lines)
}

fn unready(all: &[Value], condition: &str, absent: String) -> Option<String> {
    let holds = |it: &Value| it["type"] == condition && it["status"] == "True";
    let first = (all.iter()).find(|it| !items(&it["status"]["conditions"]).iter().any(holds));
    let line = first.map(|it| format!("{} is not {condition}", super::live::Id::of(it)));
    line.or(all.is_empty().then_some(absent))
}
