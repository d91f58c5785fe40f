//! `kbuild diff`.

use serde_json::json;

use crate::images::EXAMPLE;
use crate::support::{Project, commit};

const SPEC: &str = r#"cluster.name = "demo"
[pools.web]
role = "plain"
hosts = { web-1 = "192.0.2.1" }
files."/etc/motd" = { text = "one\ntwo\n" }
files."/etc/old" = { source = "blob" }
"#;

fn project() -> Project {
    let project = Project::new(SPEC);
    project.write("blob", [0, 1, 2]);
    project
}

fn change_config(project: &Project) {
    project.edit("two\\n\"", "three\\u001b\\n\", mode = \"0640\"");
    project.edit(
        "\"/etc/old\" = { source = \"blob\" }",
        "\"/etc/new\" = { text = \"new\\n\" }",
    );
}

#[test]
fn configs_are_compared_by_name_id_or_file() {
    let project = project();
    let built = project.kbuild(&["build", "config/", "--json"]).ok().json();
    let id = built["artifacts"][0]["id"].as_str().unwrap();
    project.write(
        "old.tar",
        project.kbuild(&["show", "config/web"]).ok().stdout,
    );
    let same = project.kbuild(&["diff", id, "config/web"]);
    assert_eq!(same.ok().says(&["are the same"]).text(), "");

    change_config(&project);
    let text = project
        .kbuild(&["diff", &id[..12], "config/web"])
        .ok()
        .text();
    for part in [
        "--- /etc/motd\n+++ /etc/motd\n@@ -1,2 +1,2 @@\n one\n-two\n+three\u{fffd}\n",
        "--- /dev/null\n+++ /etc/new\n",
        "\n- /etc/old\n",
        "\n+entries /etc/motd {",
        "\"0640\"",
    ] {
        assert!(text.contains(part), "{text}");
    }
    assert_eq!(
        project
            .kbuild(&["diff", "old.tar", "config/web"])
            .ok()
            .text(),
        text
    );

    let found = project
        .kbuild(&["diff", "old.tar", "config/web", "--json"])
        .ok()
        .json();
    assert_eq!(
        (&found["a"]["id"], &found["same"]),
        (&json!(id), &json!(false))
    );
    let removed = json!({"path": "/etc/old", "change": "removed", "details": [], "diff": null});
    assert_eq!(found["files"][2], removed);
}

#[test]
fn a_secret_shows_as_its_name() {
    let project = project();
    project.write(
        "old.tar",
        project.kbuild(&["show", "config/web"]).ok().stdout,
    );
    project.edit("source = \"blob\"", "secret = \"token\"");
    project.edit("/etc/old", "/etc/token");
    let text = project
        .kbuild(&["diff", "old.tar", "config/web"])
        .ok()
        .text();
    assert!(
        text.contains("+<secret ") && text.contains("token@"),
        "{text}"
    );
}

#[test]
fn texts_get_a_unified_diff_and_wrong_operands_a_reason() {
    let project = project();
    let text = project
        .kbuild(&["diff", "cloud-init/web", "cloud-init/web/web-1"])
        .ok()
        .text();
    assert!(
        text.starts_with("--- cloud-init/web\n+++ cloud-init/web/web-1\n@@"),
        "{text}"
    );
    for (operands, reason) in [
        (&["config/web"][..], "NAME@HEAD"),
        (&["config/web", "config/wbe"], "config/web"),
        (&["config/web", "cloud-init/web"], "not of one kind"),
        (&["abcdef", "config/web"], "no artifact in the store"),
        (&["blob", "config/web"], "neither a config tarball nor text"),
    ] {
        project
            .kbuild(&[&["diff"], operands].concat())
            .exits(2)
            .says(&[reason]);
    }
    project.write(
        "cut.tar",
        &project.kbuild(&["show", "config/web"]).ok().stdout[..600],
    );
    project
        .kbuild(&["diff", "cut.tar", "config/web"])
        .exits(1)
        .says(&["cut.tar", "cut short"]);
}

#[test]
#[ignore = "needs tests/run"]
fn a_commit_is_compared_with_the_working_tree() {
    let project = project();
    commit(&project, ".");
    change_config(&project);
    project.write("blob", "no longer as committed");
    let text = project.kbuild(&["diff", "config/web@HEAD"]).ok().text();
    assert!(
        text.contains("-two\n+three") && text.contains("\n- /etc/old\n"),
        "{text}"
    );
    project
        .kbuild(&["diff", "config/web@nowhere"])
        .exits(2)
        .says(&["not a commit"]);
}

#[test]
#[ignore = "needs tests/run"]
fn images_are_compared_by_package_setting_and_file() {
    let project = EXAMPLE.warm_checkout();
    commit(&project, ".");
    project.edit("[\"nfs-common\"]", "[\"hello\"]\nkernel_args = [\"nosmt\"]");
    project.edit(
        "Built by kbuild\\n\"",
        "Ours\\n\", mode = \"0600\", owner = \"daemon:daemon\"",
    );
    commit(&project, ".");
    let stale = project.kbuild(&["diff", "image/node@HEAD"]);
    stale.exits(1).says(&["kbuild.lock in HEAD does not fit"]);

    let text = project.kbuild(&["diff", "image/node@HEAD~"]).ok().text();
    for part in [
        "~ kernel_args ",
        " nosmt\n",
        "\n+ package hello 2.",
        "\n- package nfs-common 1:",
        "\n+ /usr/bin/hello\n",
        "\n- /usr/sbin/mount.nfs\n",
        "\n~ /etc/issue: content, mode 0644 → 0600, owner 0:0 → 1:1\n",
    ] {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
    assert!(!text.contains("kube"), "{text}");
    let found = project
        .kbuild(&["diff", &EXAMPLE.id()[..12], "image/node", "--json"])
        .ok()
        .json();
    assert_eq!(
        (&found["kind"], &found["a"]["id"]),
        (&json!("image"), &json!(EXAMPLE.id()))
    );
    let mut packages = found["packages"].as_array().unwrap().iter();
    assert!(packages.any(|package| package["name"] == "hello" && package["from"].is_null()));
}
