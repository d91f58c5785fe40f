//! `--live`, on a real API server.

use serde_json::{Value, json};

use super::{VSPHERE, documents, imported, objects};
use crate::api_server::{ApiServer, GUEST_TOKEN};
use crate::support::{Project, assert_holds, edited};

fn namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

/// One that takes any content.
fn definition(kind: &str) -> Value {
    let (group, plural) = (
        "anywhere.eks.amazonaws.com",
        format!("{}s", kind.to_lowercase()),
    );
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": schema}],
        },
    })
}

#[test]
#[ignore = "needs tests/run"]
fn a_running_clusters_objects_are_imported_and_no_secret_is_read() {
    let Some(server) = ApiServer::start() else {
        return;
    };
    for kind in ["Cluster", "VSphereDatacenterConfig", "VSphereMachineConfig"] {
        server.apply(&definition(kind));
    }
    let project = Project::empty();
    let import = |more: &[&str]| server.kbuild(&project, &[&["import", "--live"], more].concat());
    import(&[])
        .exits(1)
        .says(&["has no objects of Cluster API"]);

    let rendered = objects(&imported(edited(VSPHERE, "\"1.30\"", "1.30.7")));
    server.apply(&namespace("eksa-system"));
    for object in &rendered {
        server.apply(object);
    }
    server.apply(&json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "shop-vsphere-credentials", "namespace": "eksa-system"},
        "stringData": {"password": "hunter2"},
    }));
    let mut spec = String::new();
    assert_eq!(
        server.writes_during(|| spec = import(&["--strict"]).ok().text()),
        [""; 0]
    );
    let again = kbuild::spec::parse(
        "kbuild.toml",
        spec.as_bytes(),
        &kbuild::spec::Folder::new(&project.dir).unwrap(),
    );
    let again = kbuild::import::Outcome {
        cluster: again.value,
        spec: None,
        notes: Vec::new(),
    };
    assert_eq!(objects(&again), rendered, "{spec}");

    for mut object in documents(VSPHERE) {
        object["metadata"]["namespace"] = "default".into();
        server.apply(&object);
    }
    let from_config = import(&["--namespace", "default", "--strict"])
        .ok()
        .says(&["namespace default: Cluster/shop"]);
    assert_holds(
        &from_config.text(),
        &["kubernetes = \"1.30.7\"", "[pools.web]"],
    );

    server.apply(&json!({
        "apiVersion": "cluster.k8s.io/v1alpha1",
        "kind": "MachineDeployment",
        "metadata": {"name": "batch", "namespace": "kube-system"},
        "spec": {"replicas": 2, "template": {"spec": {
            "versions": {"kubelet": "1.33.4"},
            "providerSpec": {"value": {
                "cloudProvider": "hetzner",
                "operatingSystem": "ubuntu",
                "cloudProviderSpec": {"serverType": "cx22", "location": "fsn1", "token": "hunter2"},
            }},
        }}},
    }));
    let workers = import(&["-n", "kube-system", "--cluster", "lab"])
        .ok()
        .says(&["credential"]);
    assert_holds(
        &workers.text(),
        &["name = \"lab\"", "[pools.batch]", "\"cx22\""],
    );
    assert!(!(workers.text() + &workers.stderr).contains("hunter2"));

    let log = std::fs::read_to_string(server.server.path("audit.log")).unwrap();
    let asked: Vec<_> = log
        .lines()
        .filter(|line| line.contains("\"kbuild/"))
        .collect();
    assert!(
        asked
            .iter()
            .any(|line| line.contains("/machinedeployments"))
    );
    assert!(!asked.iter().any(|line| line.contains("/secrets")));

    let mut kubeconfig =
        documents(&std::fs::read_to_string(server.kubeconfig()).unwrap()).remove(0);
    let context = kubeconfig["contexts"][0]["name"]
        .as_str()
        .unwrap()
        .to_owned();
    let named = import(&["--context", &context, "-n", "default"]).ok();
    assert_holds(&named.text(), &[&format!("context = {context:?}")]);
    kubeconfig["users"][0]["user"] = json!({"token": GUEST_TOKEN});
    let guest = server.server.path("guest");
    std::fs::write(&guest, kubeconfig.to_string()).unwrap();
    import(&["--kubeconfig", guest.to_str().unwrap()])
        .exits(1)
        .says(&["cannot list", "forbidden"]);
}
