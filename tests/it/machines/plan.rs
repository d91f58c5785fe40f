//! What plans say of a controller's machines.

use serde_json::Value;

use super::site::{CAPI_SPEC, MC_SPEC, Site};
use crate::api_server::ApiServer;
use crate::support::{Project, assert_holds, commit};

/// "NAME POOL ACTION".
fn rows(plan: &Value) -> Vec<String> {
    let line = |it: &Value| {
        ["name", "pool", "action"]
            .map(|key| it[key].as_str().unwrap())
            .join(" ")
    };
    plan["hosts"].as_array().unwrap().iter().map(line).collect()
}

pub fn it_shows_what_is_replaced(api: &ApiServer) {
    let site = Site::applied(api, "planned", CAPI_SPEC);
    site.add_set("demo-web", "web");
    site.add_machine(("MachineSet", "web"), "web-1");
    site.run("plan --exit-code").ok();

    site.project.edit("count = 1", "count = 4");
    site.project.edit("web:1", "web:2");
    site.project.edit("main:1", "main:2");
    let mut plan = Value::Null;
    let writes = api.writes_during(|| plan = site.run("plan --exit-code --json").exits(3).json());
    assert_eq!(writes, [""; 0]);
    assert_eq!(
        rows(&plan),
        ["main main replace", "batch batch none", "web-1 web replace"]
    );
    let cause = "DockerMachineTemplate: customImage example.com/web:1 → example.com/web:2";
    assert_eq!(plan["hosts"][2]["causes"], serde_json::json!([cause]));
    let text = site.run("plan --format markdown").ok().text();
    assert_holds(
        &text,
        &["web-1 (pool web): replace", cause, "spec.replicas 1 → 4"],
    );
}

fn committed(spec: &str) -> Project {
    let project = Project::new(&spec.replace("NAMESPACE", "default"));
    commit(&project, ".");
    project
}

#[test]
#[ignore = "needs tests/run"]
fn against_a_commit_it_needs_no_server_and_builds_no_image() {
    let image = "[images.node]\nbase = \"debian:trixie\"\nrecipes = [\"kubeadm\"]\npackages = []\n\
                 [providers.oci]\nrepository = \"example.com/node\"\nformat = \"oci\"";
    let spec = CAPI_SPEC.replace(
        "docker.image = \"example.com/web:1\"",
        "image = \"node\"\ndocker = {}",
    );
    let project = committed(&(spec + image));
    let plan = |code| {
        project
            .kbuild(&["plan", "--against=HEAD", "--exit-code", "--json"])
            .exits(code)
            .json()
    };
    plan(0);
    project.edit("count = 1", "count = 4");
    assert_eq!(
        rows(&plan(3)),
        ["main main none", "batch batch none", "web web none"]
    );
    project.edit("packages = []", "packages = [\"jq\"]");
    assert_eq!(
        rows(&plan(3)),
        ["main main none", "batch batch none", "web web replace"]
    );
    assert!(!project.path("kbuild.lock").exists());

    let project = committed(MC_SPEC);
    project.edit("cx22", "cx42");
    project.edit("[pools.batch]", "[pools.later]");
    let text = project.kbuild(&["plan", "--against=HEAD"]).ok().text();
    let parts = [
        "web (pool web): replace",
        "cx22 → cx42",
        "default/later is new",
        "delete MachineDeployment default/batch",
    ];
    assert_holds(&text, &parts);

    // The count stays as it is when an autoscaler takes it over.
    project.edit("count = 2", "count = { min = 1, max = 4 }");
    let text = project.kbuild(&["plan", "--against=HEAD"]).ok().text();
    assert!(
        text.contains("max-size") && !text.contains("replicas"),
        "{text}"
    );
}

#[test]
fn the_commands_for_hosts_leave_machines_alone_and_say_so() {
    let project = Project::new(&MC_SPEC.replace("NAMESPACE", "default"));
    project
        .kbuild(&["reapply"])
        .ok()
        .says(&["batch, web", "`kbuild machines apply`"]);
    project
        .kbuild(&["hosts"])
        .ok()
        .says(&["A controller runs batch, web"]);
    let refused = project.kbuild(&["kubeconfig"]).exits(2);
    refused.says(&["holds none of its keys"]);
    for verb in ["plan", "status", "wait"] {
        project
            .kbuild(&[verb])
            .exits(1)
            .says(&["there is no kubeconfig"]);
    }
    for verb in ["plan", "status"] {
        project
            .kbuild(&[verb, "--offline"])
            .ok()
            .says(&["managed pools are left out"]);
    }
}
