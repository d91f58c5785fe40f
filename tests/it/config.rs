//! Secrets, explanations and recipes, through the command line.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::support::{Project, Ran, run};

const SPEC: &str = r#"[cluster]
name = "demo"
sysctls."vm.swappiness" = 10

[pools.db]
role = "plain"
sysctls."vm.swappiness" = 1
files."/etc/db.env" = { template = true, text = "PASSWORD={{ secret('db') }}\n" }
hosts.db-1 = { address = "192.0.2.1", sysctls."vm.swappiness" = 0 }

[pools.web]
role = "plain"
"#;

fn set(project: &Project, name: &str, value: &str) -> Ran {
    let input = project.outside("input");
    std::fs::write(&input, value).unwrap();
    let mut command = project.command(env!("CARGO_BIN_EXE_kbuild"));
    command.args(["secret", "set", name, "--json", "-vv"]);
    run(command.stdin(File::open(input).unwrap()))
}

fn configs(project: &Project) -> Value {
    project.kbuild(&["build", "config/", "--json"]).ok().json()["artifacts"].take()
}

#[test]
fn a_secret_changes_only_the_config_that_refers_to_it() {
    let project = Project::new(SPEC);
    (project.kbuild(&["build", "config/"]).ok()).says(&["kbuild secret set db"]);
    let unset = configs(&project);
    assert_eq!(unset[0]["unset_secrets"], json!(["db"]));

    let first = set(&project, "db", "hunter2\n").ok().json();
    let before = configs(&project);
    assert!(before[0]["id"] != unset[0]["id"] && before[0].get("unset_secrets").is_none());
    assert_eq!(before[1]["id"], unset[1]["id"]);

    project.write("value", "hunter2");
    let args = ["secret", "set", "db", "--from-file", "value", "--json"];
    let again = project.kbuild(&args).ok().json();
    assert_eq!(
        (&again["version"], &again["changed"]),
        (&first["version"], &json!(false))
    );
    assert!(
        !project
            .read("kbuild.secrets/user/db.toml")
            .contains("hunter2")
    );
    assert!(
        !project
            .kbuild(&["show", "config/db"])
            .ok()
            .text()
            .contains("hunter2")
    );

    set(&project, "db", "hunter3").ok();
    assert_ne!(configs(&project)[0]["id"], before[0]["id"]);
}

#[test]
fn secrets_are_listed_and_removed_and_never_taken_as_arguments() {
    let project = Project::new(SPEC);
    for args in [&["db", "hunter2"][..], &["db=hunter2"]] {
        let refused = project.kbuild(&[&["secret", "set"], args].concat());
        assert!(!refused.exits(2).stderr.contains("hunter2"));
    }
    set(&project, "db", "\n").exits(2).says(&["empty"]);
    set(&project, "../db", "x")
        .exits(2)
        .says(&["not a secret's name"]);
    set(&project, "db", &"x".repeat(2 << 20))
        .exits(2)
        .says(&["1 MiB"]);
    let version = set(&project, "old", "x").ok().json()["version"].take();
    assert_eq!(
        project.kbuild(&["secret", "list", "--json"]).ok().json()["secrets"],
        json!([
            { "name": "db", "version": null, "used_by": ["pools.db.files.\"/etc/db.env\""] },
            { "name": "old", "version": version, "used_by": [] },
        ])
    );
    set(&project, "db", "x").ok();
    (project.kbuild(&["secret", "remove", "db"]).exits(1)).says(&["pools.db.files"]);
    project.kbuild(&["secret", "remove", "old"]).ok();
    project.kbuild(&["secret", "remove", "old"]).exits(2);
}

#[test]
fn a_hosts_layer_is_built_after_its_certificates_also_beside_a_users_secret() {
    let project = Project::new(include_str!("../../src/spec/tests/demo.toml"));
    set(&project, "early", "x").ok();
    let layer = project.kbuild(&["show", "config/workers/w-1"]).ok().text();
    let certificate = project.kbuild(&["show", "cert/kubelet-client/w-1"]).ok();
    assert!(layer.contains(&certificate.text()));
    assert!(!layer.contains("PRIVATE KEY") && !layer.contains("\"unset\""));
}

#[test]
fn explain_names_each_layer_from_the_winner_down() {
    let project = Project::new(SPEC);
    let explained = project.kbuild(&["show", "--explain", "config/db/db-1", "--json"]);
    let claim = |value: &str, layer: &str, table: &str, line: u32| {
        let key = format!("{table}.sysctls.\"vm.swappiness\"");
        json!({ "value": value, "layer": layer, "key": key, "file": "kbuild.toml", "line": line })
    };
    let mut wanted = claim("0", "host db-1", "pools.db.hosts.db-1", 9);
    wanted["setting"] = json!("sysctls.\"vm.swappiness\"");
    wanted["overrides"] = json!([
        claim("1", "pool db", "pools.db", 7),
        claim("10", "cluster", "cluster", 3)
    ]);
    assert_eq!(explained.ok().json()["settings"][1], wanted);
    let text = project
        .kbuild(&["show", "--explain", "config/db"])
        .ok()
        .text();
    assert!(
        text.contains("overrides") && !text.contains("db-1"),
        "{text}"
    );
    project
        .kbuild(&["show", "--explain", "cloud-init/db"])
        .exits(2);
}

#[test]
fn the_manuals_recipe_reaches_a_root_and_its_mistakes_exit_with_2() {
    let mut blocks = include_str!("../../docs/recipes.md")
        .split("```toml\n")
        .skip(1);
    let mut block = || blocks.next().unwrap().split("```").next().unwrap();
    let (recipe, project) = (block(), Project::new(block()));
    project.write("recipes/ntp.toml", recipe);
    project.write(
        "config.tar",
        project.kbuild(&["show", "config/time"]).ok().stdout,
    );
    std::fs::create_dir(project.path("root")).unwrap();
    let mut agent = project.command(env!("CARGO_BIN_EXE_kbuild-agent"));
    run(agent.args(["apply", "--root", "root", "config.tar"])).ok();
    let path = "root/etc/chrony/conf.d/site.conf";
    assert_eq!(
        project.read(path),
        "server ntp.example.com iburst\nmaxdistance 3\n"
    );
    assert_eq!(
        project.path(path).metadata().unwrap().permissions().mode() & 0o777,
        0o644
    );

    project.write("recipes/ntp.toml", recipe.replace("packages", "pakages"));
    (project.kbuild(&["validate"]).exits(2)).says(&["recipes/ntp.toml:4:1", "`packages`"]);
}

#[test]
fn the_manuals_config_is_valid() {
    let spec = include_str!("../../docs/config.md")
        .split("```toml\n")
        .nth(1)
        .unwrap();
    let project = Project::new(spec.split("```").next().unwrap());
    let checked = project.kbuild(&["validate", "--json"]).ok().json();
    assert_eq!(checked["diagnostics"], json!([]));
}
