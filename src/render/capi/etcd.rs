//! etcd apart from the control plane: a pool that etcdadm runs, or one that exists.

use anyhow::Result;
use serde_json::{Value, json};

use super::bootstrap::Bootstrap;
use super::{Scope, infrastructure, tidy};
use crate::cluster::Role;
use crate::provider::Settings;
use crate::render::objects::{Object, Part};

/// v1beta2 takes no empty list. The controller puts the etcd pool's addresses in its place.
pub const ETCD_PLACEHOLDER: &str = "https://placeholder:2379";

/// Each field of kubeadm's `etcd.external`, and where Cluster API writes that file.
pub const FILES: [(&str, &str); 3] = [
    ("caFile", "/etc/kubernetes/pki/etcd/ca.crt"),
    ("certFile", "/etc/kubernetes/pki/apiserver-etcd-client.crt"),
    ("keyFile", "/etc/kubernetes/pki/apiserver-etcd-client.key"),
];

/// The EtcdadmCluster comes last.
pub(super) fn objects(scope: &Scope) -> Result<Vec<Object>> {
    let machine = infrastructure::machine_template(scope)?;
    let (start, mut objects) = Bootstrap::of(scope).finish(scope)?;
    let etcdadm = scope.shared.table("etcdadm");
    let mut config = etcdadm.as_ref().map_or(json!({}), Settings::fields);
    let installs = etcdadm.is_some_and(|it| !it.texts("install_commands").is_empty());
    config["etcdadmBuiltin"] = json!(!installs);
    let ciphers = scope.pool.config.etcd.get("cipher-suites");
    config["cipherSuites"] = json!(ciphers.map(|it| it.value.to_string()));
    for (ours, kubeadms) in [
        ("files", "files"),
        ("users", "users"),
        ("ntp", "ntp"),
        ("preEtcdadmCommands", "preKubeadmCommands"),
        ("postEtcdadmCommands", "postKubeadmCommands"),
    ] {
        config[ours] = start[kubeadms].clone();
    }
    let body = tidy(json!({
        "apiVersion": "etcdcluster.cluster.x-k8s.io/v1beta1",
        "kind": "EtcdadmCluster",
        "metadata": {"annotations": scope.managed.settings.get("annotations")},
        "spec": {
            "replicas": scope.managed.start,
            "etcdadmConfigSpec": config,
            "infrastructureTemplate": {
                "apiVersion": machine.body["apiVersion"],
                "kind": machine.kind(),
                "name": machine.name(),
            },
        },
    }));
    let group = scope.own_object(&scope.group_name(), Part::group(scope.managed), body);
    objects.extend([machine, group]);
    Ok(objects)
}

/// kubeadm's `etcd.external`, unless etcd runs on the control plane.
pub(super) fn external(main: &Scope) -> Option<Value> {
    let mut endpoints = main.shared.texts("etcd_endpoints");
    if (main.inputs.cluster.managed_pools()).any(|(pool, _)| pool.role == Role::Etcd) {
        endpoints = vec![ETCD_PLACEHOLDER];
    }
    let mut external = Value::from_iter(FILES);
    external["endpoints"] = json!(endpoints);
    (!endpoints.is_empty()).then_some(external)
}
