//! `kbuild machines apply`

use std::sync::atomic::{AtomicBool, Ordering};

use kbuild::converge::api::Transport;
use kbuild::machines::client::{Choice, Client};
use kbuild::machines::{server, stand_in, survey, writer};
use kbuild_agent::kubernetes::Call;
use serde_json::{Value, json};

use super::site::{CAPI_SPEC, MC_SPEC, Site, actions};
use crate::api_server::ApiServer;
use crate::support::{assert_holds, eventually, run};

const GROUP: &str = "MachineDeployment";
const CONTROL_PLANE: &str = "KubeadmControlPlane";
const TEMPLATE: &str = "DockerMachineTemplate";

pub fn a_second_run_writes_nothing_and_an_image_reaches_only_its_pool(api: &ApiServer) {
    let site = Site::new(api, "twice", CAPI_SPEC);
    let dry = site.changes_nothing("machines apply --dry-run").ok();
    assert_holds(
        &dry.text(),
        &["create Namespace twice", "create Cluster twice/demo"],
    );
    dry.says(&["Server: https://127.0.0.1:6443 (context x"]);
    site.apply("");
    site.assert_settled();

    let before = site.names(TEMPLATE);
    site.project.edit("web:1", "web:2");
    let (ran, writes) = site.run_audited("machines apply --json");
    let expected = [
        "create DockerMachineTemplate web",
        "update MachineDeployment web",
        "keep DockerMachineTemplate web",
    ];
    assert_eq!(actions(&ran.says(&["add --yes"]).ok().json()), expected);
    assert_eq!(writes.len(), 2, "{writes:?}");

    site.project.edit("web:2", "web:1");
    let expected = [
        "update MachineDeployment web",
        "delete DockerMachineTemplate web",
    ];
    assert_eq!(site.apply("--yes"), expected);
    assert_eq!(site.names(TEMPLATE), before);
    site.assert_settled();
}

pub fn only_what_differs_is_sent_and_other_managers_are_named(api: &ApiServer) {
    let site = Site::applied(api, "fields", MC_SPEC);
    let labels = || site.get(GROUP, "web")["spec"]["template"]["spec"]["metadata"]["labels"].take();
    site.patch(
        GROUP,
        "web",
        json!({"metadata": {"labels": {"theirs": "yes"}}}),
    );
    site.assert_settled();

    site.project.edit(", zone = \"a\"", "");
    site.project.edit("cx22", "cx42");
    let text = site.changes_nothing("machines apply --dry-run").ok().text();
    let parts = [
        "fields/web, which replaces",
        "serverType cx22 → cx42",
        "labels.zone a → (unset)",
    ];
    assert_holds(&text, &parts);
    assert_eq!(site.apply(""), ["update MachineDeployment web"]);
    assert_eq!(labels(), json!({"tier": "front", "workerset": "web"}));
    assert_eq!(
        site.get(GROUP, "web")["metadata"]["labels"]["theirs"],
        "yes"
    );

    site.patch(GROUP, "web", json!({"spec": {"replicas": 7}}));
    site.project.edit("cx32", "cx52");
    let refused = site.changes_nothing("machines apply").exits(1);
    refused.says(&["spec.replicas is managed by \"tester\"", "--force"]);
    assert_holds(
        &site.run("machines apply --force").ok().text(),
        &["spec.replicas 7 → 2"],
    );
    assert_eq!(site.get(GROUP, "web")["spec"]["replicas"], 2);
    site.assert_settled();
}

pub fn an_autoscaler_keeps_its_count(api: &ApiServer) {
    let site = Site::applied(api, "scaled", MC_SPEC);
    let count = || site.get(GROUP, "batch")["spec"]["replicas"].take();
    // kbuild is still the count's only owner.
    site.project
        .edit("max = 9, start = 2", "max = 8, start = 3");
    assert_eq!(site.apply(""), ["update MachineDeployment batch"]);
    assert_eq!(count(), 2);

    site.patch(GROUP, "batch/scale", json!({"spec": {"replicas": 6}}));
    site.assert_settled();
    site.project.edit("batch-1", "batch-2");
    assert_eq!(site.apply("--force"), ["update MachineDeployment batch"]);
    assert_eq!(count(), 6);
}

/// Scales the group just before the first write reaches the server.
struct Overtaken<'a>(Client, &'a ApiServer, String, AtomicBool);

impl Transport for Overtaken<'_> {
    fn send(&self, call: &Call) -> anyhow::Result<(u16, String)> {
        let is_write = matches!(call, Call::Api { method, .. } if method == "PATCH");
        if is_write && !self.3.swap(true, Ordering::Relaxed) {
            self.1.patch(&self.2, &json!({"spec": {"replicas": 5}}));
        }
        self.0.send(call)
    }
}

pub fn an_autoscaler_wins_a_race(api: &ApiServer) {
    let site = Site::applied(api, "race", MC_SPEC);
    let spec = site
        .project
        .read("kbuild.toml")
        .replace("batch-1", "batch-2");
    let cluster = crate::generated::parse(&spec).value.unwrap();
    let choice = Choice {
        kubeconfig: Some(api.kubeconfig()),
        context: None,
    };
    let scale = site.path(GROUP, "batch/scale");
    let transport = Overtaken(Client::open(&choice).unwrap(), api, scale, false.into());
    let place = survey::Site {
        server: &server::Server::new(transport, String::new()),
        cluster: "demo",
        machines: cluster.machines.as_ref().unwrap(),
    };
    let batch = &stand_in::objects(&cluster, None).unwrap()[0];
    writer::Writer::new(place, true).apply(batch).unwrap();
    let spec = site.get(GROUP, "batch")["spec"].take();
    assert_eq!(spec["replicas"], 5);
    assert!(spec.to_string().contains("batch-2"));
}

pub fn what_a_webhook_rewrites_is_no_change(api: &ApiServer) {
    let site = Site::new(
        api,
        "rewritten",
        &MC_SPEC.replace("count = 2", "count = 2\ntaints = [\"a=b:NoSchedule\"]"),
    );
    let (version, name) = (
        "admissionregistration.k8s.io/v1beta1",
        json!({"name": "rewrite"}),
    );
    let patch = "[JSONPatch{op: 'add', path: '/spec/template/spec/taints/0/timeAdded', value: 'then'}, \
        JSONPatch{op: 'add', path: '/spec/template/spec/providerSpec/value/cloudProvider', value: 'renamed'}, \
        JSONPatch{op: 'add', path: '/spec/revisionHistoryLimit', value: 1}]";
    let rule = json!({"apiGroups": ["cluster.k8s.io"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["machinedeployments"]});
    api.apply(&json!({"apiVersion": version, "kind": "MutatingAdmissionPolicy", "metadata": name, "spec": {
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [{"name": "web", "expression": "request.namespace == 'rewritten' && request.name == 'web'"}],
        "reinvocationPolicy": "Never",
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": patch}}],
    }}));
    api.apply(&json!({"apiVersion": version, "kind": "MutatingAdmissionPolicyBinding", "metadata": name, "spec": {"policyName": "rewrite"}}));
    let mut probe = site.object(GROUP, "web");
    probe["spec"]["template"]["spec"] = json!({"taints": [{}], "providerSpec": {"value": {}}});
    eventually("the policy", || {
        api.validate(&probe)
            .is_ok_and(|it| it.to_string().contains("renamed"))
    });

    site.apply("");
    assert_holds(
        &site.get(GROUP, "web").to_string(),
        &["renamed", "timeAdded"],
    );
    site.patch(
        GROUP,
        "web",
        json!({"metadata": {"finalizers": ["foregroundDeletion"]}}),
    );
    site.assert_settled();

    site.project.edit("count = 2", "count = 3");
    assert!(!site.run("plan").ok().text().contains("replace"));
    let text = site.run("machines apply").ok().text();
    assert!(
        text.starts_with("update MachineDeployment rewritten/web\n  spec.replicas 2 → 3\nObjects"),
        "{text}"
    );
    // The server counts such a list as one field, and so has no record of this one.
    site.project.edit("a=b:", "a:");
    assert_holds(
        &site.run("machines apply").ok().text(),
        &["taints[a].value b → (unset)"],
    );
    site.assert_settled();
}

pub fn a_template_stays_while_anything_may_need_it(api: &ApiServer) {
    let site = Site::applied(api, "rolling", CAPI_SPEC);
    site.add_set("demo-web", "web-old");
    site.add_machine((CONTROL_PLANE, "demo"), "main-1");
    site.report(CONTROL_PLANE, "demo", 3);
    site.add_foreign("theirs", "demo-batch");
    for pool in ["main", "web", "batch"] {
        site.project
            .edit(&format!("{pool}:1"), &format!("{pool}:2"));
    }
    let reasons = [
        "MachineSet rolling/web-old still refers",
        "MachineDeployment rolling/theirs still refers",
        "machines of KubeadmControlPlane rolling/demo may still need it",
    ];
    assert_holds(&site.run("machines apply --yes").ok().text(), &reasons);
    site.assert_settled();
    assert_eq!(site.names(TEMPLATE).len(), 6);

    site.delete("MachineSet", "web-old");
    site.report(CONTROL_PLANE, "demo", 3);
    site.apply("--yes");
    let left = site.names(TEMPLATE);
    assert_eq!(left.iter().filter(|name| name.contains("batch")).count(), 2);
    assert_eq!(left.len(), 4);
}

pub fn a_dropped_pool_goes_but_never_the_control_plane(api: &ApiServer) {
    let site = Site::applied(api, "dropped", CAPI_SPEC);
    site.project
        .edit("count = 3", "count = 3\nmachines.name = \"other\"");
    site.changes_nothing("machines apply --yes")
        .exits(1)
        .says(&["a second one beside"]);

    let spec = CAPI_SPEC.replace("NAMESPACE", "dropped");
    let (main, web) = (
        spec.find("[pools.main]").unwrap(),
        spec.find("[pools.web]").unwrap(),
    );
    let batch = spec.find("[pools.batch]").unwrap();
    site.project
        .write("kbuild.toml", [&spec[..main], &spec[web..batch]].concat());
    let in_terminal = |answer: &str| {
        let script = format!(
            "echo {answer} | script -qec '{} machines apply' /dev/null",
            crate::support::KBUILD
        );
        run(site
            .project
            .command("sh")
            .env("KUBECONFIG", api.kubeconfig())
            .args(["-c", &script]))
    };
    assert_holds(
        &in_terminal("n").exits(1).text(),
        &["delete MachineDeployment dropped/demo-batch", "[y/N]"],
    );
    assert_eq!(site.names(GROUP).len(), 2);
    let text = in_terminal("y").ok().text();
    assert_holds(
        &text,
        &[
            "keep Cluster dropped/demo",
            "keep KubeadmControlPlane",
            "keep DockerCluster",
        ],
    );
    assert_eq!(site.names(GROUP), ["demo-web"]);
    assert_eq!(site.names("KubeadmConfigTemplate").len(), 1);
    assert_eq!(site.names(TEMPLATE).len(), 2);
    site.assert_settled();
}

pub fn etcd_keeps_its_endpoints_and_gets_its_extension(api: &ApiServer) {
    let etcd = "[pools.store]\nrole = \"etcd\"\ncount = 3\ndocker.image = \"example.com/etcd:1\"";
    let site = Site::new(api, "etcd", &format!("{CAPI_SPEC}{etcd}"));
    let extension = || site.get("Cluster", "demo")["spec"]["managedExternalEtcdRef"].take();
    let warnings =
        || site.run("machines apply --json --force --yes").ok().json()["warnings"].take();
    assert_eq!(warnings().as_array().unwrap().len(), 1);
    assert_eq!(extension(), Value::Null);

    let real = json!({"external": {"endpoints": ["https://192.0.2.7:2379"]}});
    site.patch(
        CONTROL_PLANE,
        "demo",
        json!({"spec": {"kubeadmConfigSpec": {"clusterConfiguration": {"etcd": real}}}}),
    );
    site.assert_settled();

    let path =
        "/spec/versions/1/schema/openAPIV3Schema/properties/spec/properties/managedExternalEtcdRef";
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let crd = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/clusters.cluster.x-k8s.io";
    let added = api.server.send(
        "PATCH",
        crd,
        "json-patch+json",
        &json!([{"op": "add", "path": path, "value": schema}]),
    );
    assert_eq!(added.0, 200);
    site.project.edit("main:1", "main:2");
    eventually("the schema", || {
        site.run("machines apply --dry-run")
            .text()
            .contains("managedExternalEtcdRef")
    });
    assert_eq!(warnings(), json!([]));
    assert_eq!(extension()["kind"], "EtcdadmCluster");
    assert!(
        site.get(CONTROL_PLANE, "demo")["spec"]
            .to_string()
            .contains("192.0.2.7")
    );
}

pub fn a_secret_is_compared_and_never_shown(api: &ApiServer) {
    let file = "files.\"/etc/word\" = { secret = \"word\" }\n";
    let site = Site::new(api, "secret", &format!("{CAPI_SPEC}{file}"));
    let set = |word: &str| {
        let script = format!("printf {word} | {} secret set word", crate::support::KBUILD);
        run(site.project.command("sh").args(["-c", &script])).ok();
    };
    set("sesame");
    site.apply("");
    site.assert_settled();
    set("barley");
    let value = || {
        let data = site.get("Secret", &site.names("Secret")[0])["data"].take();
        let value = data.as_object().unwrap().values().next().unwrap();
        value.as_str().unwrap().to_owned()
    };
    let old = value();
    let runs = ["machines apply --dry-run -v", "machines apply --json"].map(|it| site.run(it).ok());
    let new = value();
    assert_ne!(old, new);
    for all in runs.map(|ran| ran.text() + &ran.stderr) {
        assert_holds(&all, &["update", "data."]);
        assert!(
            ["sesame", "barley", &old, &new]
                .iter()
                .all(|it| !all.contains(it)),
            "{all}"
        );
    }

    std::fs::remove_file(site.project.outside("key.txt")).unwrap();
    site.changes_nothing("plan --exit-code").ok();
}
