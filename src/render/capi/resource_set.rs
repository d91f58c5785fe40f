//! ClusterResourceSets, by which Cluster API applies objects inside the new cluster.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{CLUSTER_NAME_LABEL, Scope};
use crate::cluster::{Body, holds_private_key};
use crate::render::objects::{Hidden, Object};
use crate::render::yaml;

const SYSTEM: &str = "kube-system";
const RBAC: &str = "rbac.authorization.k8s.io";
/// What one ConfigMap, one Secret and one set hold.
const SIZE_LIMIT: usize = 1_000_000;
const MOST_RESOURCES: usize = 100;

/// `[kubernetes] manifests`, in their order.
pub(super) fn of_manifests(main: &Scope) -> Result<Vec<Object>> {
    let manifests = &main.kubernetes.options.manifests;
    ensure!(
        manifests.len() <= MOST_RESOURCES,
        "Cluster API takes {MOST_RESOURCES} of `kubernetes.manifests`; join some into one file"
    );
    let mut all = Vec::new();
    for (index, manifest) in manifests.iter().enumerate() {
        let bytes = &*manifest.bytes;
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        ensure!(
            bytes.len() <= SIZE_LIMIT,
            "{} has over {SIZE_LIMIT} bytes, which no ConfigMap holds; split it",
            manifest.path
        );
        let name = format!("{}-manifest-{}", main.cluster_name(), index + 1);
        let text = str::from_utf8(bytes).ok().filter(|it| !holds_secret(it));
        all.push(match text {
            Some(text) => config_map(main, &name, json!({"manifest.yaml": text})),
            None => {
                let kind = "addons.cluster.x-k8s.io/resource-set";
                let body = json!({"apiVersion": "v1", "kind": "Secret", "type": kind});
                let mut secret = main.object(&name, body);
                let content = Hidden::File(Body::new(bytes));
                secret.hidden.insert("manifest.yaml".into(), content);
                secret
            }
        });
    }
    if !all.is_empty() {
        let resources = all.iter().map(|it| (it.kind(), it.name()));
        all.push(set(main, "manifests", resources));
    }
    Ok(all)
}

fn holds_secret(manifest: &str) -> bool {
    let bare = manifest.replace([' ', '\t', '\r', '\n', '"', '\''], "");
    bare.contains("kind:Secret") || holds_private_key(manifest)
}

/// The set `CLUSTER-suffix` of `objects`, after those in the user's `secret`.
pub(super) fn of(
    main: &Scope,
    suffix: &str,
    objects: &[Value],
    secret: Option<&str>,
) -> [Object; 2] {
    let name = format!("{}-{suffix}", main.cluster_name());
    // Keys are applied in the order of their names.
    let entries = objects.iter().zip('a'..).map(|(object, letter)| {
        let kind = object["kind"].as_str().unwrap_or_default().to_lowercase();
        (format!("{letter}-{kind}.yaml"), yaml::document(object))
    });
    let resources = secret.map(|secret| ("Secret", secret)).into_iter();
    let set = set(main, suffix, resources.chain([("ConfigMap", &*name)]));
    [config_map(main, &name, entries.collect()), set]
}

fn config_map(main: &Scope, name: &str, data: Value) -> Object {
    let body = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": data});
    main.object(name, body)
}

fn set<'a>(main: &Scope, suffix: &str, all: impl Iterator<Item = (&'a str, &'a str)>) -> Object {
    let resources = all.map(|(kind, name)| json!({"kind": kind, "name": name}));
    let body = json!({
        "apiVersion": "addons.cluster.x-k8s.io/v1beta2",
        "kind": "ClusterResourceSet",
        "spec": {
            "strategy": "Reconcile",
            "clusterSelector": {"matchLabels": {CLUSTER_NAME_LABEL: main.cluster_name()}},
            "resources": Vec::from_iter(resources),
        },
    });
    main.object(&format!("{}-{suffix}", main.cluster_name()), body)
}

/// A ConfigMap of kube-system.
pub(super) fn system_config(name: &str, data: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name, "namespace": SYSTEM},
        "data": data,
    })
}

/// An API group, its resources, and what may be done to them.
pub(super) type Right<'a> = (&'a str, &'a [&'a str], &'a [&'a str]);

/// A service of kube-system that runs on each control-plane node before any network is there.
/// `rights` hold in the whole cluster, and `own_rights` in kube-system.
pub(super) fn system_service(
    name: &str,
    (rights, own_rights): (&[Right], &[Right]),
    mut container: Value,
    volumes: Value,
) -> Vec<Value> {
    let named = json!({"name": name, "namespace": SYSTEM});
    let mut all = vec![json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": named})];
    let (version, everywhere) = (format!("{RBAC}/v1"), json!({"name": name}));
    for (kind, metadata, rights) in [
        ("ClusterRole", &everywhere, rights),
        ("Role", &named, own_rights),
    ] {
        let rule = |(group, resources, verbs): &Right| json!({"apiGroups": [group], "resources": resources, "verbs": verbs});
        let rules = Vec::from_iter(rights.iter().map(rule));
        all.push(
            json!({"apiVersion": version, "kind": kind, "metadata": metadata, "rules": rules}),
        );
        all.push(json!({
            "apiVersion": version,
            "kind": format!("{kind}Binding"),
            "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": SYSTEM}],
        }));
    }
    container["name"] = json!(name);
    container["securityContext"]["allowPrivilegeEscalation"] = json!(false);
    container["securityContext"]["capabilities"]["drop"] = json!(["ALL"]);
    all.push(json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": named,
        "spec": {
            "selector": {"matchLabels": {"k8s-app": name}},
            "template": {
                "metadata": {"labels": {"k8s-app": name}},
                "spec": {
                    "serviceAccountName": name,
                    "hostNetwork": true,
                    "priorityClassName": "system-node-critical",
                    "nodeSelector": {"node-role.kubernetes.io/control-plane": ""},
                    "tolerations": [{"operator": "Exists"}],
                    "containers": [container],
                    "volumes": volumes,
                },
            },
        },
    }));
    all
}
