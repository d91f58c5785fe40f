//! `kbuild validate`, and finding the spec and the files that it names.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;

use crate::support::{KBUILD, Project, run};

const DEMO: &str = include_str!("../../src/spec/tests/demo.toml");

#[test]
fn validate_finds_the_nearest_spec_and_writes_nothing() {
    let project = Project::new(DEMO);
    fs::create_dir_all(project.path("a/b")).unwrap();
    let ran = run(project
        .command(KBUILD)
        .arg("validate")
        .current_dir(project.path("a/b")))
    .ok();
    let summary = "../../kbuild.toml is valid: cluster demo has 1 image, 2 pools and 3 hosts\n";
    assert_eq!((ran.text().as_str(), ran.stderr.as_str()), (summary, ""));
    assert_eq!(fs::read_dir(&project.dir).unwrap().count(), 2);
    assert!(!project.outside("store").exists());
}

#[test]
fn no_spec_is_a_wrong_call() {
    let project = Project::empty();
    project
        .kbuild(&["validate"])
        .exits(2)
        .says(&["no kbuild.toml", "kbuild init"]);
    project
        .kbuild(&["validate", "-f", "other.toml"])
        .exits(2)
        .says(&["cannot read the spec other.toml"]);
}

#[test]
fn a_mistake_is_shown_at_its_line_and_as_json() {
    let project = Project::new(DEMO);
    project.edit("taints", "tiants");
    let ran = project.kbuild(&["validate"]).exits(2);
    let expected = r#"error: pools.workers.tiants: unknown key
  --> kbuild.toml:37:1
   |
37 | tiants = ["dedicated=batch:NoSchedule"]
   | ^^^^^^
   |
   = help: did you mean `taints`?

kbuild.toml has 1 error
"#;
    assert_eq!((ran.stderr.as_str(), ran.text().as_str()), (expected, ""));
    let diagnostic = json!({
        "severity": "error", "file": "kbuild.toml", "line": 37, "column": 1,
        "key": "pools.workers.tiants", "cause": "unknown key", "remedy": "did you mean `taints`?",
    });
    let report = project.kbuild(&["validate", "--json"]).exits(2).json();
    assert_eq!(
        report,
        json!({ "valid": false, "diagnostics": [diagnostic] })
    );
}

#[test]
fn a_warning_leaves_the_spec_valid() {
    let project = Project::new(DEMO);
    project.edit("cp-1 =", "cp-2 = '192.0.2.11', cp-1 =");
    let report = project
        .kbuild(&["validate", "--json"])
        .ok()
        .says(&["warning", "odd number"])
        .json();
    assert_eq!(
        (&report["valid"], &report["counts"]["hosts"]),
        (&json!(true), &json!(4))
    );
    assert_eq!(report["diagnostics"][0]["severity"], "warning");
}

#[test]
fn sources_stay_inside_the_repository() {
    let project = Project::empty();
    let validate = |source: &str| {
        let spec = format!("cluster.name = 'a'\nimages.a.files.'/etc/a'.source = '{source}'");
        project.write("prod/kbuild.toml", spec);
        project.kbuild(&["validate", "-f", "prod/kbuild.toml"])
    };
    project.write("prod/files/motd", "own");
    project.write("shared", "shared");
    fs::write(project.outside("secret"), "secret").unwrap();
    symlink(project.outside("secret"), project.path("prod/link")).unwrap();

    validate("files/motd").ok();
    validate("files").exits(2).says(&["not a regular file"]);
    validate("files/gone")
        .exits(2)
        .says(&["kbuild.toml:2:", "cannot be read"]);
    validate("../shared")
        .exits(2)
        .says(&["outside the repository"]);
    project.write(".git/config", "token");
    validate("../shared").ok();
    for source in [
        "link",
        "../../secret",
        "../.git/config",
        project.outside("secret").to_str().unwrap(),
    ] {
        validate(source).exits(2).says(&["outside the repository"]);
    }
}
