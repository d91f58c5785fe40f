//! Lists the objects that describe a running cluster's machines. It never asks for a Secret.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Source, eksa};
use crate::machines::resource::{items, text};
use crate::machines::server::Server;

/// Each API group, and how the names of its kinds of interest end.
const KINDS: [(&str, &[&str]); 8] = [
    (eksa::GROUP, &["Cluster", "Config"]),
    ("cluster.k8s.io", &["MachineDeployment"]),
    (
        "cluster.x-k8s.io",
        &[
            "Cluster",
            "MachineDeployment",
            "MachineHealthCheck",
            "MachinePool",
        ],
    ),
    ("controlplane.cluster.x-k8s.io", &["ControlPlane"]),
    ("bootstrap.cluster.x-k8s.io", &["KubeadmConfigTemplate"]),
    (
        "infrastructure.cluster.x-k8s.io",
        &["Cluster", "MachineTemplate"],
    ),
    ("etcdcluster.cluster.x-k8s.io", &["EtcdadmCluster"]),
    ("addons.cluster.x-k8s.io", &["ClusterResourceSet"]),
];

/// One source for each namespace. `context` is the kubeconfig's, where the user named one.
pub fn sources(
    server: &Server,
    namespace: Option<&str>,
    context: Option<&str>,
) -> Result<Vec<Source>> {
    let mut objects = list(server, namespace)?;
    let is_config =
        |it: &&Value| it["kind"] == "Cluster" && text(&it["apiVersion"]).starts_with(eksa::GROUP);
    let configs: Vec<_> = objects
        .iter()
        .filter(is_config)
        .map(|it| name(it).to_owned())
        .collect();
    if !configs.is_empty() && namespace.is_some_and(|it| it != eksa::NAMESPACE) {
        // EKS Anywhere keeps what it makes from a config in a namespace of its own.
        let is_made = |it: &Value| {
            it["kind"] != "Cluster" && configs.iter().any(|own| name(it).starts_with(own))
        };
        objects.extend(
            list(server, Some(eksa::NAMESPACE))?
                .into_iter()
                .filter(is_made),
        );
    }
    let within = namespace
        .map(|it| format!(" in the namespace {it}"))
        .unwrap_or_default();
    ensure!(
        !objects.is_empty(),
        "{} has no objects of Cluster API, machine-controller or EKS Anywhere{within}; \
         name the cluster that runs the controller, with --kubeconfig or --context",
        server.name
    );
    objects.extend(config_maps(server, &objects)?);
    let mut namespaces = BTreeMap::<_, Vec<_>>::new();
    for mut object in objects {
        if let Some(metadata) = object["metadata"].as_object_mut() {
            metadata.remove("managedFields");
        }
        let namespace = text(&object["metadata"]["namespace"]).to_owned();
        namespaces.entry(namespace).or_default().push(object);
    }
    let source = |(namespace, objects)| Source {
        is_live: true,
        context: context.map(str::to_owned),
        ..Source::new(
            format!("namespace {namespace}"),
            Value::Array(objects).to_string(),
        )
    };
    Ok(namespaces.into_iter().map(source).collect())
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// Each kind at the version that the server prefers.
fn list(server: &Server, namespace: Option<&str>) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for (group, ends) in KINDS {
        let mut seen = BTreeSet::new();
        for resource in server.group(group)? {
            let kind = &resource.kind;
            if ends.iter().any(|end| kind.ends_with(end)) && seen.insert(kind.clone()) {
                let listed = server.list(&resource, namespace, "");
                objects.extend(listed.with_context(|| match namespace {
                    Some(namespace) => format!("cannot list {kind} in the namespace {namespace}"),
                    None => format!("cannot list {kind} in all namespaces (--namespace names one)"),
                })?);
            }
        }
    }
    Ok(objects)
}

/// Those that ClusterResourceSets name.
fn config_maps(server: &Server, objects: &[Value]) -> Result<Vec<Value>> {
    let mut found = Vec::new();
    for set in objects
        .iter()
        .filter(|it| it["kind"] == "ClusterResourceSet")
    {
        let namespace = text(&set["metadata"]["namespace"]);
        for named in items(&set["spec"]["resources"])
            .iter()
            .filter(|it| it["kind"] == "ConfigMap")
        {
            found.extend(server.find(
                &server.resource("v1", "ConfigMap")?,
                namespace,
                text(&named["name"]),
            )?);
        }
    }
    Ok(found)
}
