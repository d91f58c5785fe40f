//! The order of a rollout, what stops it, and what a host is left with.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use super::sshd::Sshd;
use super::{MOTD, actions, each, kbuild, lab, write_spec};
use crate::support::{KBUILD, Project, Ran, run};

/// `N` hosts that hold `hello` in /etc/motd.
pub fn running<const N: usize>(config: &str) -> (Project, [Sshd; N]) {
    let (project, hosts) = lab();
    let addresses = hosts.each_ref().map(|host| host.address);
    write_spec(&project, "", &addresses, &format!("{MOTD}{config}"));
    kbuild(&project, &["reapply"]).ok();
    (project, hosts)
}

pub fn motds<const N: usize>(hosts: &[Sshd; N]) -> [String; N] {
    hosts
        .each_ref()
        .map(|host| host.read("/etc/motd").trim().to_owned())
}

fn status(host: &Sshd) -> Value {
    host.sh("/var/cache/kbuild/agent-* status --json").json()
}

/// `reapply`, whose ssh connection is cut as the agent reports a change, after running `then`.
fn reapply_cut_short(project: &Project, then: &str) -> Ran {
    let path = std::env::var("PATH").unwrap();
    let ssh = format!(
        "#!/bin/bash\nPATH=${{PATH#*:}} kbuild=$PPID\n\
         exec ssh \"$@\" > >(sed -u '/\"kind\":\"pending\"/Q9' || {{ {then}; kill $$; }})\n"
    );
    let bin = project.outside("bin");
    fs::create_dir_all(&bin).unwrap();
    fs::write(bin.join("ssh"), ssh).unwrap();
    fs::set_permissions(bin.join("ssh"), fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:{path}", bin.display());
    let mut shell = project.command("sh");
    run(shell
        .env("PATH", path)
        .args(["-c", "\"$0\" reapply; exit $?", KBUILD]))
}

#[test]
#[ignore = "needs tests/run"]
fn a_canary_goes_alone_stops_the_rest_and_a_second_run_goes_on() {
    let (project, hosts) = running::<3>("max_unavailable = 2\n");
    project.edit(
        "hello\\n\" }",
        "new\\n\" }\nfiles.\"/srv/a\" = { text = \"a\" }",
    );
    hosts[0].sh("mount -t tmpfs -o size=4k none /srv; echo x >/srv/x");
    let stopped = kbuild(&project, &["reapply"]).exits(1);
    stopped.says(&["h0: ", "No space left", "Still to do: h1, h2"]);
    assert_eq!(motds(&hosts), ["hello"; 3]);

    hosts[0].sh("rm /srv/x");
    let done = kbuild(&project, &["reapply", "--retry"]).ok();
    let at = |text| done.stderr.find(text).unwrap();
    assert!(at("web [1/3] h0: done") < at("h1: applying"));
    assert!(at("h2: applying") < at("[2/3]"));
    assert_eq!(motds(&hosts), ["new"; 3]);
}

#[test]
#[ignore = "needs tests/run"]
fn rollback_undoes_a_partial_rollout_only_where_it_got_to() {
    let (project, hosts) = running::<2>("");
    project.edit("hello", "second");
    kbuild(&project, &["reapply"]).ok();
    project.edit("second", "third");
    let logins = hosts[0].logins();
    kbuild(&project, &["reapply", "--host", "h1"]).ok();
    // The other host only keeps the claim.
    assert_eq!(
        (motds(&hosts), hosts[0].logins()),
        (["second", "third"].map(String::from), logins + 1)
    );

    assert_eq!(actions(&project, "rollback"), ["none", "write"]);
    assert_eq!(motds(&hosts), ["second"; 2]);
    kbuild(&project, &["rollback", "--host", "h0"]).ok();
    assert_eq!(motds(&hosts), ["hello", "second"]);
    kbuild(&project, &["rollback", "--pool", "wbe"]).exits(2);
}

#[test]
#[ignore = "needs tests/run"]
fn a_config_that_locks_ssh_out_is_undone_at_once() {
    let (project, hosts) = running::<2>("");
    project.edit(
        "hello\\n\" }",
        "new\\n\" }\nfiles.\"/etc/ssh/authorized_keys\" = { text = \"\" }",
    );
    let stopped = kbuild(&project, &["reapply"]).exits(1);
    stopped.says(&[
        "a new ssh connection failed",
        "Permission denied",
        "it went back",
    ]);
    assert_eq!(motds(&hosts), ["hello"; 2]);
    assert_eq!(actions(&project, "plan"), ["write"; 2]);
    kbuild(&project, &["reapply"])
        .exits(1)
        .says(&["failed here before", "--retry"]);
    assert_eq!(
        status(&hosts[1])["generations"].as_array().unwrap().len(),
        1
    );
}

#[test]
#[ignore = "needs tests/run"]
fn a_dropped_connection_leaves_the_last_good_generation() {
    let (project, hosts) = running::<1>("");
    project.edit("hello", "new");
    let dropped = reapply_cut_short(&project, ":").exits(1);
    dropped.says(&["the connection was lost", "it went back"]);
    assert_eq!(motds(&hosts), ["hello"]);
}

#[test]
#[ignore = "needs tests/run"]
fn a_change_that_a_killed_run_left_pending_is_confirmed_by_the_next() {
    let (project, hosts) = running::<2>("");
    project.edit("hello", "new");
    reapply_cut_short(&project, "kill -9 $kbuild").exits(137);
    assert_eq!(motds(&hosts), ["new", "hello"]);
    assert_eq!(status(&hosts[0])["pending"], 2);
    kbuild(&project, &["reapply"]).ok();
    assert_eq!(motds(&hosts), ["new"; 2]);
    assert_eq!(status(&hosts[0])["pending"], Value::Null);
}

#[test]
#[ignore = "needs tests/run"]
fn a_checkout_that_lacks_a_hosts_commit_is_refused_unless_forced() {
    let (project, hosts) = running::<1>("");
    let git = |script: &str| {
        let script = format!(
            "git() {{ command git -c user.name=a -c user.email=a@example.org \"$@\"; }}; {script}"
        );
        run(project.command("sh").args(["-ec", &script])).ok()
    };
    git("git init -q; git add kbuild.toml; git commit -qm a");
    project.edit("hello", "new");
    git("git commit -qam b");
    kbuild(&project, &["reapply"]).ok();
    git("git checkout -q HEAD~");
    let refused = kbuild(&project, &["reapply", "--json"]).exits(1);
    assert!(each(&refused.says(&["lacks commit", "--force"]), "error")[0].is_string());
    assert_eq!(motds(&hosts), ["new"]);
    kbuild(&project, &["reapply", "--force"]).ok();
    assert_eq!(motds(&hosts), ["hello"]);
}

#[test]
#[ignore = "needs tests/run"]
fn lost_secrets_are_not_made_anew_while_a_host_trusts_the_old_ca() {
    let (project, [plain, control]) = lab();
    // The image would have brought this account.
    control
        .sh("echo etcd:x:900:900::/:/bin/false >>/etc/passwd; echo etcd:x:900: >>/etc/group")
        .ok();
    let cluster = format!(
        "[images.node]\nbase = \"debian:trixie\"\nrecipes = [\"kubernetes\"]\n\
         [pools.control]\nrole = \"control-plane\"\nimage = \"node\"\nhosts.cp = \"{}\"\n",
        control.address
    );
    write_spec(&project, "", &[plain.address], &format!("{MOTD}{cluster}"));
    project.edit(
        "[ssh]",
        "kubernetes = \"1.34\"\nendpoint = \"https://api.demo.invalid:6443\"\n[ssh]",
    );
    kbuild(&project, &["build", "cert/"]).ok();
    kbuild(&project, &["reapply", "--pool", "web"]).ok();
    fs::remove_dir_all(project.path("kbuild.secrets")).unwrap();
    for call in [&["reapply"][..], &["reapply", "--pool", "control"]] {
        kbuild(&project, call)
            .exits(1)
            .says(&["holds no CA", "--force"]);
        assert!(!project.path("kbuild.secrets").exists());
    }
    assert!(!control.path("/etc/kubernetes/node.json").exists());
}

#[test]
#[ignore = "needs tests/run"]
fn a_secret_goes_only_to_its_host_and_only_once() {
    const VALUE: &str = "correct-horse-battery";
    let (project, [web, db]) = lab();
    let config = format!(
        "{MOTD}[pools.zdb]\nrole = \"plain\"\nhosts.db = \"{}\"\n\
         files.\"/etc/token\" = {{ secret = \"token\" }}\n",
        db.address
    );
    write_spec(&project, "", &[web.address], &config);
    kbuild(&project, &["reapply"])
        .exits(1)
        .says(&["kbuild secret set token"]);
    let set = format!("printf {VALUE} | \"$0\" secret set token");
    run(project.command("sh").args(["-c", &set, KBUILD])).ok();
    let done = kbuild(&project, &["reapply", "-vvv"]).ok();
    assert!(!done.stderr.contains(VALUE) && !done.text().contains(VALUE));
    assert_eq!(db.read("/etc/token"), VALUE);
    let holders = |host: &Sshd| {
        host.sh(&format!("grep -rl {VALUE} /var/lib/kbuild /run /tmp || :"))
            .text()
    };
    assert!(holders(&web).is_empty() && !holders(&db).is_empty());

    db.sh("echo edited >/etc/token");
    let mut keyless = project.command(KBUILD);
    run(keyless
        .env("KBUILD_KEY_FILE", project.path("absent"))
        .arg("reapply"))
    .ok();
    assert_eq!(db.read("/etc/token"), VALUE);
}

#[test]
#[ignore = "needs tests/run"]
fn a_saved_plan_is_applied_only_while_it_is_true() {
    let (project, hosts) = running::<1>("");
    project.edit("hello", "new");
    kbuild(&project, &["plan", "--out", "saved"]).ok();
    project.edit("new", "newer");
    kbuild(&project, &["reapply", "saved"])
        .exits(1)
        .says(&["out of date"]);
    project.edit("newer", "new");
    kbuild(&project, &["reapply", "saved"]).ok();
    assert_eq!(motds(&hosts), ["new"]);
    kbuild(&project, &["reapply", "kbuild.toml"])
        .exits(2)
        .says(&["not a saved plan"]);
}
