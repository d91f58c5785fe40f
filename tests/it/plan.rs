//! `plan`, `status` and `wait`, against real git and real ssh servers.

use std::os::unix::fs::symlink;

use serde_json::json;

use crate::reapply::sshd::{self, PORT, Sshd};
use crate::support::{Project, assert_holds, commit, run};

const SPEC: &str = r#"[cluster]
name = "demo"
[ssh]
identity = "id"
[pools.web]
role = "plain"
files."/etc/motd" = { source = "motd" }
"#;

fn project(hosts: &[std::net::Ipv4Addr]) -> Project {
    let host = |(n, address)| format!("hosts.h{n} = \"{address}\"\n");
    let hosts: String = hosts.iter().enumerate().map(host).collect();
    let project = Project::new(&format!("{SPEC}{hosts}"));
    project.edit("[ssh]", &format!("[ssh]\nport = {PORT}"));
    project.write("motd", "hello\n");
    project
}

/// One host that answers, and one that does not.
pub fn lab() -> (Project, Sshd) {
    let keys = Project::empty();
    let host = Sshd::start(&sshd::keygen(&keys.path("id")));
    let project = project(&[host.address, sshd::unused_address()]);
    std::fs::copy(keys.path("id"), project.path("id")).unwrap();
    (project, host)
}

#[test]
fn a_name_that_the_spec_lacks_is_a_wrong_call() {
    let project = project(&[sshd::unused_address()]);
    for command in ["plan", "status", "wait"] {
        let ran = project.kbuild(&[command, "--pool", "wev"]);
        ran.exits(2).says(&["did you mean \"web\"?"]);
    }
    project.kbuild(&["wait", "--timeout", "soon"]).exits(2);
    project
        .kbuild(&["plan", "--against", "HEAD", "--out", "f"])
        .exits(2);
}

#[test]
#[ignore = "needs tests/run"]
fn a_commit_is_compared_with_no_key_and_no_host() {
    let mut project = project(&[sshd::unused_address()]);
    let against = |project: &Project, reference: &str| {
        project.kbuild(&["plan", "--exit-code", &format!("--against={reference}")])
    };
    against(&project, "HEAD").exits(2).says(&["git"]);

    // The spec is below the top, and reaches its source through `..` and a link.
    project.edit("\"motd\"", "\"../link\"");
    symlink("motd", project.path("link")).unwrap();
    let spec = project.read("kbuild.toml") + "files.\"/etc/db\" = { secret = \"db\" }\n";
    commit(&project, ".");
    project.write("prod é/kbuild.toml", spec);
    project.dir = project.path("prod é");
    let first = against(&project, "HEAD")
        .exits(3)
        .says(&["everything is new"]);
    assert_holds(
        &first.text(),
        &["new in pools.web", "secret db: not set yet"],
    );

    let set = |value: &str| {
        let script = "printf %s \"$1\" | \"$0\" secret set db && mv \"$KBUILD_KEY_FILE\" ~/key";
        let _ = std::fs::rename(project.outside("home/key"), project.outside("key.txt"));
        run(project
            .command("sh")
            .args(["-c", script, crate::support::KBUILD, value]))
        .ok();
    };
    set("hunter2");
    commit(&project, "..");
    against(&project, "HEAD").ok();
    for unknown in ["mian", "--all"] {
        against(&project, unknown)
            .exits(2)
            .says(&["is not a commit"]);
    }

    project.write("../motd", "howdy\n");
    set("hunter3");
    let plan = against(&project, "HEAD").exits(3).text();
    let said = [
        "h0 (pool web): write",
        "-hello",
        "+howdy",
        "secret db has a new value",
    ];
    assert_holds(&plan, &said);
    assert!(!plan.contains("hunter") && !project.outside("key.txt").exists());
    let json = project
        .kbuild(&["plan", "--against", "HEAD", "--json"])
        .ok()
        .json();
    assert_eq!(json["hosts"][0]["action"], "write");

    project.edit("role", "rôle");
    commit(&project, "..");
    project.edit("rôle", "role");
    against(&project, "HEAD")
        .exits(1)
        .says(&["HEAD:kbuild.toml"]);
}

#[test]
#[ignore = "needs tests/run"]
fn status_and_wait_follow_a_host_through_change_and_drift() {
    let (project, host) = lab();
    let kbuild = |args: &[&str]| project.kbuild(&[args, &["--host", "h0"]].concat());
    let wait = || kbuild(&["wait", "--timeout", "1s"]);
    wait()
        .exits(1)
        .says(&["still waiting for 1 host", "h0: no config has been applied"]);
    kbuild(&["reapply"]).ok();
    assert_eq!(wait().ok().text(), "1 host converged.\n");

    let status = project
        .kbuild(&["status", "--json"])
        .exits(1)
        .says(&["h1: "])
        .json();
    let [good, silent] = [&status["hosts"][0], &status["hosts"][1]];
    assert_eq!(
        (&good["converged"], &good["actual"]),
        (&json!(true), &good["wanted"])
    );
    assert_eq!(good["generation"]["number"], 1);
    assert_eq!(
        (&silent["reached"], &silent["converged"]),
        (&json!(false), &json!(false))
    );
    project
        .kbuild(&["wait", "--timeout", "1s"])
        .exits(1)
        .says(&["h1: no answer"]);

    host.sh("echo mine >/etc/motd");
    let status = kbuild(&["status"]).ok().text();
    assert_holds(
        &status,
        &["1 drifted", "h0: drift: /etc/motd", "0 of 1 converged"],
    );
    wait().exits(1).says(&["h0: drift: /etc/motd"]);
    let plan = kbuild(&["plan", "--exit-code"]).exits(3).text();
    assert_holds(&plan, &["drift on the host", "-mine", "+hello"]);
}

#[test]
#[ignore = "needs tests/run"]
fn a_cause_gives_the_old_value_and_a_saved_plan_is_applied_or_refused() {
    let (project, host) = lab();
    project.edit("hosts.h0", "sysctls.\"vm.swappiness\" = 10\nhosts.h0");
    project.kbuild(&["reapply", "--host", "h0"]).ok();
    project.edit("= 10", "= 1");
    let ran = project.kbuild(&["plan", "--out", "saved"]);
    ran.exits(1).says(&["there is no plan for h1"]);
    assert!(!project.path("saved").exists());

    let save = || {
        project
            .kbuild(&["plan", "--host", "h0", "--out", "saved"])
            .ok()
            .text()
    };
    assert_holds(&save(), &["pools.web.sysctls.\"vm.swappiness\" 10 → 1"]);
    host.sh("echo mine >/etc/motd");
    let ran = project.kbuild(&["reapply", "saved"]);
    ran.exits(1)
        .says(&["out of date", "h0: not reviewed: change /etc/motd"]);
    assert_eq!(host.read("/etc/motd"), "mine\n");
    save();
    project.kbuild(&["reapply", "saved"]).ok();
    assert_eq!(
        host.read("/etc/sysctl.d/90-kbuild.conf"),
        "vm.swappiness = 1\n"
    );
}
