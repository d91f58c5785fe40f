//! What is named before anything changes.

use serde_json::json;

use super::site::{CAPI_SPEC, MC_SPEC, Site};
use crate::api_server::{ApiServer, GUEST_TOKEN};
use crate::support::{assert_holds, eventually};

fn edit_crd(api: &ApiServer, name: &str, path: &str, value: serde_json::Value) {
    let crd = format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}");
    let patch = json!([{"op": "add", "path": path, "value": value}]);
    assert_eq!(
        api.server.send("PATCH", &crd, "json-patch+json", &patch).0,
        200
    );
}

pub fn missing_crds_are_named(api: &ApiServer) {
    let site = Site::new(api, "bare", CAPI_SPEC);
    let kinds = [
        "CRD for Cluster in",
        "CRD for MachineSet in",
        "CRD for DockerMachineTemplate in",
    ];
    site.changes_nothing("machines apply").exits(1).says(&kinds);
    site.run("machines wait --timeout 1s").exits(1).says(&kinds);
    assert_holds(&site.run("plan").ok().says(&kinds).text(), &["replace"]);
    site.changes_nothing("machines destroy --yes").ok();
    api.install("");
}

pub fn denied_rights_are_named(api: &ApiServer) {
    let site = Site::new(api, "rights", MC_SPEC);
    let as_guest = |words: &str| site.changes_nothing(&format!("{words} --kubeconfig guest"));
    site.write_kubeconfig("guest", json!({}), json!({"token": GUEST_TOKEN}));
    let lists = [
        "cannot list resource \"machinedeployments\"",
        "cannot list resource \"machines\"",
    ];
    as_guest("machines apply").exits(1).says(&lists);
    as_guest("machines wait").exits(1).says(&lists);

    site.apply("");
    site.admit_guest(&["get", "list"]);
    as_guest("machines apply").ok();
    let spec = site.project.read("kbuild.toml").replace("cx22", "cx42");
    site.project.write(
        "kbuild.toml",
        spec.replace("[pools.batch]", "[pools.later]"),
    );
    as_guest("plan --exit-code").exits(3);
    let refused = as_guest("machines apply --yes").exits(1);
    refused.says(&[
        "nothing was changed",
        "rights/web",
        "rights/later",
        "cannot patch",
        "cannot delete",
    ]);
    as_guest("machines destroy --yes")
        .exits(1)
        .says(&["cannot delete"]);

    let (group, metadata) = ("rbac.authorization.k8s.io", json!({"name": "reader"}));
    let rule = json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]});
    let version = format!("{group}/v1");
    api.apply(&json!({"apiVersion": version, "kind": "ClusterRole", "metadata": metadata, "rules": [rule]}));
    api.apply(&json!({
        "apiVersion": version, "kind": "ClusterRoleBinding", "metadata": metadata,
        "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": "reader"},
        "subjects": [{"apiGroup": group, "kind": "User", "name": "guest"}],
    }));
    site.project.edit("\"rights\"", "\"nowhere\"");
    eventually("the guest's rights", || as_guest("plan").code == Some(0));
    let refused = as_guest("machines apply").exits(1);
    refused.says(&[
        "namespace nowhere is missing, and cannot be made",
        "nowhere/web: this user may not create",
    ]);
}

pub fn what_the_server_would_refuse_is_named(api: &ApiServer) {
    let site = Site::new(api, "strict", CAPI_SPEC);
    let crd = "dockermachinetemplates.infrastructure.cluster.x-k8s.io";
    let image = "/spec/versions/1/schema/openAPIV3Schema/properties/spec/properties/template/properties/spec/properties/customImage";
    edit_crd(api, crd, &format!("{image}/pattern"), json!("main|batch"));
    eventually("the schema", || {
        site.run("machines apply --dry-run").code == Some(1)
    });
    let parts = [
        "nothing was changed",
        "DockerMachineTemplate strict/demo-web-",
        "customImage",
    ];
    site.changes_nothing("machines apply").exits(1).says(&parts);
    api.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "strict"}}));
    site.changes_nothing("machines apply").exits(1).says(&parts);
}

pub fn another_clusters_object_is_refused(api: &ApiServer) {
    let site = Site::applied(api, "taken", MC_SPEC);
    site.project.edit("\"demo\"", "\"second\"");
    site.changes_nothing("machines apply --force --yes")
        .exits(1)
        .says(&["belongs to the cluster demo"]);
    site.changes_nothing("machines destroy --yes").ok();

    // One that is no cluster's is taken over, and what it held is not shown.
    site.delete("MachineDeployment", "batch");
    site.delete("MachineDeployment", "web");
    let mut old = site.object("MachineDeployment", "web");
    old["spec"]["template"]["spec"]["providerSpec"]["value"]["cloudProviderSpec"]["token"] =
        json!("hunter2");
    api.apply(&old);
    site.project.edit(
        "image = \"web-1\"",
        "image = \"web-1\", token.secret = { name = \"a\", key = \"b\" }",
    );
    for words in [
        "plan",
        "plan --json",
        "machines apply --json",
        "machines apply",
        "machines apply --force",
    ] {
        let ran = site.run(words);
        let all = ran.text() + &ran.stderr;
        assert!(all.contains("token") && !all.contains("hunter2"), "{all}");
    }
    assert_eq!(
        site.get("MachineDeployment", "web")["metadata"]["labels"]["kbuild/cluster"],
        "second"
    );
}

pub fn an_unserved_version_is_named(api: &ApiServer) {
    let site = Site::new(api, "older", CAPI_SPEC);
    edit_crd(
        api,
        "machinedeployments.cluster.x-k8s.io",
        "/spec/versions/1/served",
        json!(false),
    );
    let words = "MachineDeployment is served as cluster.x-k8s.io/v1beta1, but not as cluster.x-k8s.io/v1beta2";
    eventually(words, || {
        site.run("machines apply --dry-run").stderr.contains(words)
    });
    for verb in ["apply", "destroy"] {
        site.changes_nothing(&format!("machines {verb} --yes"))
            .exits(1)
            .says(&[words]);
    }
}
