//! The cloud controller, without which vSphere's and Nutanix's nodes never match their Machines.
//!
//! Its credentials reach the cluster from a Secret of the user's, which the set only names.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::infrastructure::nutanix::prism_central;
use super::resource_set::{self, Right, system_config, system_service};
use super::{Scope, tidy};
use crate::cluster::Platform;
use crate::provider::Settings;
use crate::provider::capi::{feature, nutanix, vsphere};
use crate::render::objects::Object;
use crate::render::yaml;

/// Ends the name of its ClusterResourceSet.
pub const SET: &str = "cloud-controller";

const VSPHERE_IMAGE: &str = "registry.k8s.io/cloud-pv-vsphere/cloud-provider-vsphere";
const NUTANIX_IMAGE: &str = "ghcr.io/nutanix-cloud-native/cloud-provider-nutanix/controller:v0.5.2";

const READ: &[&str] = &["get", "list", "watch"];
const RIGHTS: &[Right] = &[
    (
        "",
        &["nodes"],
        &["get", "list", "watch", "patch", "update", "delete"],
    ),
    (
        "",
        &["nodes/status", "services/status"],
        &["patch", "update"],
    ),
    ("", &["services", "configmaps", "secrets"], READ),
    ("", &["events"], &["create", "patch", "update"]),
];
const OWN_RIGHTS: &[Right] = &[
    (
        "",
        &["serviceaccounts"],
        &["get", "list", "watch", "create"],
    ),
    (
        "coordination.k8s.io",
        &["leases"],
        &["get", "list", "watch", "create", "update"],
    ),
];

pub fn usual_secret(cluster: &str, platform: Platform) -> String {
    match platform {
        Platform::Vsphere => format!("{cluster}-cloud-provider-vsphere-credentials"),
        _ => format!("{cluster}-nutanix-ccm-secret"),
    }
}

pub fn usual_image(platform: Platform, minor: u16) -> String {
    match platform {
        // It is released with each minor version of Kubernetes.
        Platform::Vsphere => format!("{VSPHERE_IMAGE}:v1.{}.0", minor.max(28)),
        _ => NUTANIX_IMAGE.to_owned(),
    }
}

pub(super) fn objects(main: &Scope) -> Vec<Object> {
    let platform = main.managed.platform;
    let keys = match platform {
        Platform::Vsphere => vsphere::CLOUD_CONTROLLER,
        Platform::Nutanix => nutanix::CLOUD_CONTROLLER,
        _ => return Vec::new(),
    };
    let Some(settings) = feature(main.site, "cloud_controller", keys) else {
        return Vec::new();
    };
    let config = match platform {
        Platform::Vsphere => yaml::document(&tidy(vsphere_config(main, &settings))),
        _ => format!("{:#}\n", tidy(nutanix_config(main, &settings))),
    };
    let name = format!("{platform}-cloud-controller");
    let container = json!({
        "image": settings.text("image").map_or_else(|| usual_image(platform, main.minor()), str::to_owned),
        // A cluster that is taken over may run another, which has the host's port.
        "args": [format!("--cloud-provider={platform}"), "--cloud-config=/etc/cloud/config", "--secure-port=0"],
        "env": [{"name": "POD_NAMESPACE", "value": "kube-system"}],
        "volumeMounts": [{"name": "config", "mountPath": "/etc/cloud", "readOnly": true}],
    });
    let volumes = json!([{"name": "config", "configMap": {"name": name}}]);
    let mut objects = vec![system_config(&name, json!({"config": config}))];
    objects.extend(system_service(
        &name,
        (RIGHTS, OWN_RIGHTS),
        container,
        volumes,
    ));
    let usual = usual_secret(main.cluster_name(), platform);
    let secret = settings.text("credentials_secret").unwrap_or(&usual);
    resource_set::of(main, SET, &objects, Some(secret)).into()
}

fn vsphere_config(main: &Scope, settings: &Settings) -> Value {
    let cluster = main.inputs.cluster;
    let server = vsphere::setting(cluster, main.site, "server").unwrap_or_default();
    let datacenters = (cluster.managed_pools())
        .filter_map(|(_, managed)| vsphere::setting(cluster, &managed.machine, "datacenter"));
    json!({
        "global": {
            "port": 443,
            "secretName": "cloud-provider-vsphere-credentials",
            "secretNamespace": "kube-system",
            "thumbprint": main.site.get("thumbprint"),
            "insecureFlag": settings.is_on("insecure").then_some(true),
        },
        "vcenter": {server: {"server": server, "datacenters": BTreeSet::from_iter(datacenters)}},
    })
}

fn nutanix_config(main: &Scope, settings: &Settings) -> Value {
    let mut prism = prism_central(main);
    prism["credentialRef"] =
        json!({"kind": "secret", "name": "nutanix-creds", "namespace": "kube-system"});
    // The endpoint's address moves between machines, and is none's own.
    let endpoint = main
        .kubernetes
        .endpoint
        .as_ref()
        .and_then(|at| at.host.ip());
    let given = settings
        .texts("ignored_addresses")
        .into_iter()
        .map(str::to_owned);
    let ignored = BTreeSet::from_iter(given.chain(endpoint.map(|ip| ip.to_string())));
    json!({"prismCentral": prism, "topologyDiscovery": {"type": "Prism"}, "ignoredNodeIPs": ignored})
}
