//! Objects that another tool made, or has edited.

use serde_json::{Value, json};

use super::site::{CAPI_SPEC, MC_SPEC, Site};
use crate::api_server::ApiServer;
use crate::support::{assert_holds, run};

const GROUP: &str = "MachineDeployment";
const CONTROL_PLANE: &str = "KubeadmControlPlane";

/// Makes the spec's object `name` with kubectl, as `edit` leaves it and without kbuild's labels.
fn make(site: &Site, verb: &str, (kind, name): (&str, &str), edit: impl Fn(&mut Value)) {
    let route = match site.project.read("kbuild.toml").contains("\"capi\"") {
        true => "capi",
        false => "machine-controller",
    };
    let list = site.run(&format!("render {route} --json")).ok().json();
    let mut all = list["items"].as_array().unwrap().iter();
    let found = all.find(|it| it["kind"] == kind && it["metadata"]["name"] == name);
    let mut object = found.unwrap().clone();
    object["metadata"]["labels"] = json!({"made": "by-hand"});
    edit(&mut object);
    let namespace = json!({"name": site.namespace});
    (site.api).apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": namespace}));
    site.project.write("made.json", object.to_string());
    let mut kubectl = site.api.server.kubectl(&format!("{verb} -f"));
    run(kubectl.arg(site.project.path("made.json"))).ok();
}

pub fn a_field_leaves_an_object_that_kubectl_made(api: &ApiServer) {
    for (namespace, verb) in [
        ("client-side", "apply"),
        ("server-side", "apply --server-side"),
    ] {
        let site = Site::new(api, namespace, MC_SPEC);
        make(&site, verb, (GROUP, "web"), |it| {
            it["spec"]["template"]["spec"]["metadata"]["labels"]["theirs"] = json!("yes");
        });
        make(&site, verb, (GROUP, "batch"), |_| ());
        let text = site.run("machines apply").ok().text();
        assert_holds(&text, &["keeps what the spec lacks: theirs\n"]);
        site.assert_settled();

        site.project.edit(", zone = \"a\"", "");
        site.project.edit("cx22", "cx42");
        site.project.edit("{ min = 1, max = 9, start = 2 }", "2");
        site.changes_nothing("machines apply").exits(1).says(&[
            "labels.zone is managed by \"kubectl",
            "serverType is managed by \"kubectl",
            "max-size\"] is managed by \"kubectl",
        ]);
        let dry = site.changes_nothing("machines apply --force --dry-run");
        assert_holds(&dry.ok().text(), &["labels.zone a → (unset)"]);
        site.run("machines apply --force").ok();
        let web = site.get(GROUP, "web");
        assert_eq!(
            web["spec"]["template"]["spec"]["metadata"]["labels"],
            json!({"tier": "front", "workerset": "web", "theirs": "yes"})
        );
        // One rollout, not two.
        assert_eq!(web["metadata"]["generation"], 2);
        let annotations = site.get(GROUP, "batch")["metadata"]["annotations"].take();
        let mut names = annotations.as_object().unwrap().keys();
        assert!(!names.any(|name| name.contains("autoscaler")));
        site.assert_settled();

        site.project.edit("cx42", "cx52");
        assert_eq!(site.apply(""), ["update MachineDeployment web"]);
    }
}

fn cluster_config(object: &mut Value) -> &mut Value {
    &mut object["spec"]["kubeadmConfigSpec"]["clusterConfiguration"]
}

pub fn a_control_plane_is_not_left_with_two_tools_flags(api: &ApiServer) {
    let flags = "count = 3\napiserver.v = \"1\"\napiserver.event-ttl = \"2h\"";
    let etcd = "[pools.store]\nrole = \"etcd\"\ncount = 3\ndocker.image = \"example.com/etcd:1\"";
    let site = Site::new(
        api,
        "mixed",
        &(CAPI_SPEC.replace("count = 3", flags) + etcd),
    );
    let endpoints = json!(["https://192.0.2.7:2379"]);
    make(&site, "create", (CONTROL_PLANE, "demo"), |it| {
        let config = cluster_config(it);
        config["etcd"]["external"]["endpoints"] = endpoints.clone();
        config["imageRepository"] = json!("example.com/theirs");
        let flags = config["apiServer"]["extraArgs"].as_array_mut().unwrap();
        flags.push(json!({"name": "audit-policy-file", "value": "/etc/theirs"}));
    });
    site.changes_nothing("machines apply").exits(1).says(&[
        "extraArgs[audit-policy-file] is managed by \"kubectl-create\"",
        "imageRepository is managed by",
    ]);
    site.run("machines apply --force").ok();
    let config = || cluster_config(&mut site.get(CONTROL_PLANE, "demo")).take();
    assert!(!config().to_string().contains("theirs"), "{}", config());
    assert_eq!(config()["etcd"]["external"]["endpoints"], endpoints);
    site.assert_settled();

    // The server knows a flag by its name and value together.
    site.project.edit("2h", "3h");
    let refused = site.changes_nothing("machines apply").exits(1);
    refused.says(&["extraArgs[event-ttl] is managed by \"kubectl-create\""]);
    site.run("machines apply --force").ok();
    let text = config().to_string();
    assert!(
        text.contains("\"3h\"") && !text.contains("\"2h\""),
        "{text}"
    );
    assert_eq!(config()["etcd"]["external"]["endpoints"], endpoints);
    site.assert_settled();
}

pub fn a_new_selector_must_not_strand_machines(api: &ApiServer) {
    for (namespace, spec, group) in [
        ("stranded-mc", MC_SPEC, "web"),
        ("stranded-capi", CAPI_SPEC, "demo-web"),
    ] {
        let site = Site::applied(api, namespace, spec);
        site.add_set(group, "old");
        let selector = "[pools.web]\nmachines.selector = { team = \"a\" }";
        site.project.edit("[pools.web]", selector);
        let refused = site.changes_nothing("machines apply --force --yes");
        (refused.exits(1)).says(&["would no longer select MachineSet", "machines.selector"]);
        site.patch(
            "MachineSet",
            "old",
            json!({"metadata": {"labels": {"team": "a"}}}),
        );
        site.run("machines apply --yes").ok();
    }
}

pub fn a_file_that_somebody_added_later_is_not_shown(api: &ApiServer) {
    let file = "count = 3\nfiles.\"/etc/motd\".text = \"hello\"";
    let site = Site::applied(api, "edited", &CAPI_SPEC.replace("count = 3", file));
    let files = json!([{"path": "/etc/motd", "content": "hello\nsesame\n"}]);
    let patch = json!({"spec": {"kubeadmConfigSpec": {"files": files}}});
    site.patch(CONTROL_PLANE, "demo", patch);
    for words in ["plan --json", "machines apply -v", "machines apply --force"] {
        let ran = site.run(words);
        let all = ran.text() + &ran.stderr;
        assert!(
            all.contains("/etc/motd") && !all.contains("sesame"),
            "{all}"
        );
    }
}

pub fn destroy_spares_a_control_plane_that_is_not_the_specs(api: &ApiServer) {
    let site = Site::applied(api, "headless", CAPI_SPEC);
    let mut theirs = site.object(CONTROL_PLANE, "theirs");
    theirs["spec"] = site.get(CONTROL_PLANE, "demo")["spec"].take();
    api.apply(&theirs);
    site.add_machine((CONTROL_PLANE, "theirs"), "head");
    let refused = site.changes_nothing("machines destroy --yes").exits(1);
    refused.says(&["KubeadmControlPlane headless/theirs is not this spec's"]);
}

pub fn a_guessed_patch_number_downgrades_nothing(api: &ApiServer) {
    for (namespace, spec, groups) in [("guess-mc", MC_SPEC, 2), ("guess-capi", CAPI_SPEC, 3)] {
        let site = Site::applied(api, namespace, spec);
        site.project.edit("\"1.34.2\"", "\"1.34\"");
        let refused = site.changes_nothing("machines apply --force").exits(1);
        let told = refused
            .stderr
            .matches("runs Kubernetes 1.34.2, and would go to 1.34.0");
        assert_eq!(told.count(), groups, "{}", refused.stderr);

        site.project.edit("\"1.34\"", "\"1.34.0\"");
        site.run("machines apply --yes").ok();
        site.project.edit("\"1.34.0\"", "\"1.34\"");
        site.assert_settled();
    }
}
