//! `kbuild doctor`, held against the commands that it speaks for.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::SPEC;
use crate::images::EXAMPLE;
use crate::support::{KBUILD, Project, assert_holds, run};

const NAME: &str = "[cluster]\nname = 'demo'\nkubernetes = '1.34'\n";

/// With nothing on PATH but the project's `bin`.
fn bare(project: &Project) -> Command {
    let mut command = project.command(KBUILD);
    command.env("PATH", project.outside("bin"));
    command
}

fn install(project: &Project, name: &str, mode: u32) {
    let file = project.outside("bin").join(name);
    fs::create_dir_all(project.outside("bin")).unwrap();
    fs::write(&file, "#!/bin/sh\n").unwrap();
    chmod(&file, mode);
}

fn chmod(file: &Path, mode: u32) {
    fs::set_permissions(file, fs::Permissions::from_mode(mode)).unwrap();
}

struct Report(Vec<Value>);

/// Also asserts that exactly the checks in `missing` are, and that the exit status agrees.
#[track_caller]
fn examine(command: &mut Command, missing: &[&str]) -> Report {
    let ran = run(command.args(["doctor", "--json"])).exits(i32::from(!missing.is_empty()));
    assert_eq!(ran.json()["ok"], missing.is_empty());
    let checks = ran.json()["checks"].as_array().unwrap().clone();
    let found = checks.iter().filter(|it| it["status"] == "missing");
    assert_eq!(
        Vec::from_iter(found.map(|it| it["name"].as_str().unwrap())),
        missing
    );
    Report(checks)
}

impl Report {
    fn get(&self, name: &str) -> Option<&Value> {
        self.0.iter().find(|it| it["name"] == name)
    }

    #[track_caller]
    fn has(&self, name: &str, status: &str, detail: &str) -> &Self {
        let check = self.get(name).expect(name);
        assert_eq!(check["status"], status, "{check}");
        assert_holds(check["detail"].as_str().unwrap(), &[detail]);
        self
    }
}

#[test]
fn a_program_is_missing_only_for_a_spec_that_needs_it() {
    let project = Project::empty();
    let report = examine(&mut bare(&project), &[]);
    (report.has("ssh", "warning", "openssh-client"))
        .has("conda", "warning", "micromamba")
        .has("store", "ok", "first use");
    assert_eq!(report.get("git").unwrap()["packages"], json!(["git"]));
    let text = run(bare(&project).arg("doctor")).ok().text();
    assert_holds(
        &text,
        &[
            "apt install ",
            " openssh-client",
            "for plan, reapply",
            "no spec",
        ],
    );
    assert!(!project.outside("store").exists() && !project.outside("key.txt").exists());

    project.write("kbuild.toml", NAME);
    assert!(examine(&mut bare(&project), &[]).get("ssh").is_none());
    project.write("kbuild.toml", SPEC);
    install(&project, "ssh", 0o644);
    examine(&mut bare(&project), &["ssh"]);
    let text = run(bare(&project).arg("doctor")).exits(1).text();
    assert_holds(&text, &["lacks 1 thing that kbuild.toml needs"]);
    install(&project, "ssh", 0o755);
    examine(&mut bare(&project), &[]).has("ssh", "ok", "bin/ssh");

    project.edit("[dns]", "[ssh]\nidentity = 'id'\n[dns]");
    examine(&mut bare(&project), &["ssh identity"]);
    project.edit("name", "nam");
    project.kbuild(&["doctor"]).exits(2);
}

#[test]
fn the_key_must_open_the_secrets_once_there_are_any() {
    let (project, stranger) = (Project::new(NAME), Project::new(NAME));
    examine(&mut bare(&project), &[]).has("age key", "ok", "will be made");
    let nowhere = examine(bare(&project).env("KBUILD_KEY_FILE", "gone/key"), &[]);
    nowhere.has("age key", "ok", "will be made");
    symlink("nothing", project.path("gone")).unwrap();
    let nowhere = examine(bare(&project).env("KBUILD_KEY_FILE", "gone/key"), &[]);
    nowhere.has("age key", "warning", "is no folder");
    for one in [&project, &stranger] {
        one.kbuild(&["secret", "set", "a", "--from-file", "kbuild.toml"])
            .ok();
    }
    let report = examine(&mut bare(&project), &[]);
    assert!(
        report
            .has("age key", "ok", "opens")
            .get("key's mode")
            .is_none()
    );

    let key = project.outside("key.txt");
    chmod(&key, 0o644);
    examine(&mut bare(&project), &[]).has("key's mode", "warning", "mode 644");
    fs::copy(stranger.outside("key.txt"), &key).unwrap();
    let report = examine(&mut bare(&project), &["age key"]);
    report.has("age key", "missing", "not encrypted to the key");
    assert!(!json!(report.0).to_string().contains("AGE-SECRET-KEY"));
    fs::remove_file(&key).unwrap();
    examine(&mut bare(&project), &["age key"]).has("age key", "missing", "no key file");
    fs::remove_file(project.path("kbuild.secrets/index.toml")).unwrap();
    examine(&mut bare(&project), &["secrets"]);
}

#[test]
fn a_signing_key_is_judged_as_push_would() {
    let project = Project::new(&format!("{NAME}[cache]\nurl = 'cache'\n"));
    examine(&mut bare(&project), &[]).has("signing key", "warning", "cache keygen");
    let with_key = |missing| {
        examine(
            bare(&project).env("KBUILD_SIGNING_KEY_FILE", "key"),
            missing,
        )
    };
    with_key(&["signing key"]);
    let public = project.kbuild(&["cache", "keygen", "key"]).ok().text();
    with_key(&[]).has("signing key", "warning", "cache.trusted_keys");
    project.edit("url", &format!("trusted_keys = ['{}']\nurl", public.trim()));
    with_key(&[]).has("signing key", "ok", public.trim());
}

#[test]
fn an_image_needs_an_agent_a_mirror_and_perhaps_conda() {
    let sources = "[sources]\nkubernetes = ['conda-forge']\nagent = 'agent'\n";
    let project = Project::new(&format!(
        "{NAME}{sources}[images.node]\nrecipes = ['kubernetes']\n"
    ));
    let report = examine(&mut bare(&project), &["agent amd64", "conda"]);
    report.has("agent amd64", "missing", "cannot be read");
    project.edit("'conda-forge'", "'conda-forge', 'release'");
    examine(&mut bare(&project), &["agent amd64"]).has("conda", "warning", "no conda client");
    install(&project, "mamba", 0o755);
    project.write("agent", "#!/bin/sh\n");
    let mut command = bare(&project);
    let report = examine(
        command.env("KBUILD_DEBIAN_MIRROR", "ftp:x"),
        &["agent amd64", "Debian mirrors"],
    );
    (report.has("conda", "ok", "bin/mamba")).has("agent amd64", "missing", "cannot be the agent");
    project.write("kbuild.lock", "damaged");
    examine(&mut bare(&project), &["lock", "agent amd64"]);
}

#[test]
#[ignore = "needs tests/run"]
fn what_the_lock_pins_needs_no_conda_once_the_store_has_it() {
    let (cold, warm) = (EXAMPLE.checkout(), EXAMPLE.warm_checkout());
    examine(&mut bare(&cold), &["conda", "ssh"]).has("agent amd64", "ok", "pins");
    run(bare(&cold).arg("fetch"))
        .exits(1)
        .says(&["no conda client"]);
    examine(&mut bare(&warm), &["ssh"]).has("conda", "warning", "no conda client");
    run(bare(&warm).arg("fetch")).ok();
}

#[test]
fn a_store_that_cannot_be_used_is_missing() {
    let project = Project::empty();
    let store = project.outside("store");
    symlink("nowhere", &store).unwrap();
    examine(&mut bare(&project), &["store"]).has("store", "missing", "KBUILD_STORE");
    fs::remove_file(&store).unwrap();
    fs::create_dir(&store).unwrap();
    fs::write(store.join("format"), "kbuild store 99\n").unwrap();
    examine(&mut bare(&project), &["store"]).has("store", "missing", "kbuild store 99");
}

/// kbuild, after `setup` has run as root in new user and mount namespaces.
fn after(project: &Project, setup: &str) -> Command {
    let mut command = project.command("unshare");
    let script = format!("{setup}; exec \"$0\" \"$@\"");
    command.args(["--map-root-user", "--mount", "sh", "-ec", &script]);
    command.arg(project.installed_kbuild());
    command
}

#[test]
#[ignore = "needs tests/run"]
fn what_the_kernel_and_the_system_lack_is_found() {
    let image = "[images.node]\ncommands = ['true']\n[pools.a]\nrole = 'plain'\nimage = 'node'\nhosts.a = '127.0.0.1'\n";
    let project = Project::new(&format!("{NAME}{image}"));
    let report = examine(&mut project.command(KBUILD), &[]);
    for name in [
        "sandbox",
        "agent amd64",
        "CA certificates",
        "trial's programs",
        "trial's network",
        "QEMU amd64",
        "firmware amd64",
    ] {
        report.has(name, "ok", "");
    }

    // These limits and mounts hold in the test's own namespaces alone.
    let setup = "for it in user net; do echo 0 >/proc/sys/user/max_${it}_namespaces; done
                 mount -t tmpfs none /usr/share; mount -t tmpfs none /etc/ssl
                 mkdir $KBUILD_STORE; mount -t tmpfs -o size=4k none $KBUILD_STORE; echo >$KBUILD_STORE/a";
    let report = examine(&mut after(&project, setup), &["free space", "sandbox"]);
    (report.has("sandbox", "missing", "user.max_user_namespaces"))
        .has("trial's network", "warning", "make namespaces")
        .has("CA certificates", "warning", "ca-certificates");
    assert_eq!(
        report.get("firmware amd64").unwrap()["packages"],
        json!(["ovmf"])
    );

    let setup = "mount -t tmpfs -o ro none $KBUILD_STORE";
    examine(&mut after(&project, setup), &["store"]).has("store", "missing", "Read-only");
}

#[test]
#[ignore = "needs tests/run"]
fn it_changes_nothing_of_a_project_in_use() {
    let project = Project::new(SPEC);
    project.kbuild(&["build", "cert/"]).ok();
    project.kbuild(&["cache", "verify"]).ok();
    fs::create_dir(project.outside("tmp")).unwrap();
    let listing = || {
        let mut find = project.command("find");
        run(find.args(["..", "-name", "tmp", "-o", "-printf", "%p %C@\\n"]))
            .ok()
            .text()
    };
    let before = listing();
    examine(
        project
            .command(KBUILD)
            .env("TMPDIR", project.outside("tmp")),
        &[],
    );
    assert_eq!(listing(), before);
}
