//! kube-vip, which holds the endpoint's address on one control-plane machine at a time.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::bootstrap::Bootstrap;
use super::{Scope, tidy};
use crate::cluster::{Endpoint, Platform};
use crate::provider::Settings;
use crate::provider::capi::{KUBE_VIP, feature};
use crate::render::yaml;

pub const MANIFEST: &str = "/etc/kubernetes/manifests/kube-vip.yaml";
pub const HOSTS: &str = "/etc/kubernetes/kube-vip.hosts";
const KUBECONFIG: &str = "/etc/kubernetes/admin.conf";
const USUAL_PORT: u16 = 6443;

/// Since 1.29, admin.conf has no rights until `kubeadm init` has reached the endpoint.
pub const BEFORE_INIT: &str = "[ ! -f /run/kubeadm/kubeadm.yaml ] || sed -i \
    's,path: /etc/kubernetes/admin.conf,path: /etc/kubernetes/super-admin.conf,' \
    /etc/kubernetes/manifests/kube-vip.yaml";

pub fn usual_image() -> String {
    let usual = Settings::new(KUBE_VIP, serde_json::Map::new());
    usual.text("image").unwrap_or_default().to_owned()
}

/// Gives the port that the API server must then listen on, where that is not kubeadm's.
pub(super) fn add(main: &Scope, start: &mut Bootstrap) -> Option<u16> {
    let settings = feature(main.shared, "kube_vip", KUBE_VIP)?;
    let endpoint = main.kubernetes.endpoint.as_ref();
    let endpoint = endpoint.filter(|_| main.managed.platform != Platform::Docker)?;
    start.file(MANIFEST, yaml::document(&pod(&settings, endpoint)));
    // A kubelet writes no hosts file for a node that has no address yet.
    start.file(HOSTS, "127.0.0.1 localhost kubernetes\n");
    if main.minor() >= 29 {
        start.before.push(BEFORE_INIT.to_owned());
    }
    Some(endpoint.port).filter(|port| *port != USUAL_PORT)
}

fn pod(settings: &Settings, endpoint: &Endpoint) -> Value {
    let (address, port) = (endpoint.host.to_string(), endpoint.port.to_string());
    let is_v6 = matches!(endpoint.host.ip(), Some(IpAddr::V6(_)));
    let mut variables = vec![
        ("address", address.as_str()),
        ("port", &port),
        ("vip_arp", "true"),
        ("vip_cidr", if is_v6 { "128" } else { "32" }),
        ("cp_enable", "true"),
        ("cp_namespace", "kube-system"),
        ("vip_leaderelection", "true"),
        ("vip_leaseduration", "15"),
        ("vip_renewdeadline", "10"),
        ("vip_retryperiod", "2"),
    ];
    variables.extend(settings.text("interface").map(|it| ("vip_interface", it)));
    if settings.is_on("services") {
        variables.extend([("svc_enable", "true"), ("svc_election", "true")]);
    }
    let variables = variables.iter();
    let variables = variables.map(|(name, value)| json!({"name": name, "value": value}));
    tidy(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "kube-vip", "namespace": "kube-system"},
        "spec": {
            "hostNetwork": true,
            "containers": [{
                "name": "kube-vip",
                "image": settings.get("image"),
                "args": ["manager"],
                "env": Vec::from_iter(variables),
                "securityContext": {"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}},
                "volumeMounts": [
                    {"name": "kubeconfig", "mountPath": KUBECONFIG},
                    {"name": "hosts", "mountPath": "/etc/hosts"},
                ],
            }],
            "volumes": [
                {"name": "kubeconfig", "hostPath": {"path": KUBECONFIG, "type": "File"}},
                {"name": "hosts", "hostPath": {"path": HOSTS, "type": "File"}},
            ],
        },
    }))
}
