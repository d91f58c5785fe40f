//! `kbuild-agent` as a program.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;

use kbuild_agent::config::{Access, Entry, Kind, Layer};
use kbuild_agent::protocol::{self, Request};

use crate::support::{AGENT, Project, Ran, eventually, run};

const NOBODY: u32 = 65534;

/// A folder with an empty `root`, and a `config.tar` of one setuid file that belongs to `owner`.
fn project(owner: &str) -> Project {
    let project = Project::empty();
    let file = Kind::File {
        content: b"\0\xff\r\n"[..].into(),
        secrets: Vec::new(),
        access: Access {
            owner: owner.parse().unwrap(),
            ..Access::root(0o4750)
        },
    };
    let mut layer = Layer::default();
    layer
        .entries
        .insert("/opt/grüße".parse().unwrap(), file.into());
    project.write("config.tar", layer.pack().unwrap());
    fs::create_dir(project.path("root")).unwrap();
    project
}

fn agent(project: &Project, args: &[&str]) -> Ran {
    run(project.command(AGENT).args(args).args(["--root", "root"]))
}

#[test]
fn applies_once_and_reports() {
    let project = project("root");
    agent(&project, &["boot"]).ok();
    let dry = agent(&project, &["apply", "--dry-run", "config.tar"]).ok();
    assert!(dry.text().starts_with("add /opt/grüße\n"));
    assert_eq!(fs::read_dir(project.path("root")).unwrap().count(), 0);

    let applied = agent(&project, &["apply", "--json", "config.tar"])
        .ok()
        .json();
    assert_eq!(applied["changes"][0]["kind"], "add");
    let again = agent(&project, &["apply", "config.tar"]).ok();
    assert_eq!(again.text(), "Nothing to do.\n");
    let status = agent(&project, &["status", "--json"]).ok().json();
    assert_eq!(status["current"]["config"], applied["config"]);

    project.write("bad.tar", "not a tarball");
    let refused = agent(&project, &["apply", "bad.tar"]).exits(1);
    refused.says(&["bad.tar is not a usable config"]);
}

#[test]
#[ignore = "needs tests/run"]
fn tar_reads_a_config() {
    let project = project("root");
    run(project.command("tar").args(["-xpf", "config.tar"])).ok();
    assert!(project.read("manifest.json").contains("\"4750\""));
    let file = project.path("files/opt/grüße");
    assert_eq!(file.metadata().unwrap().mode() & 0o7777, 0o4750);
    assert_eq!(fs::read(file).unwrap(), b"\0\xff\r\n");
}

#[test]
#[ignore = "needs tests/run"]
fn works_as_any_user_with_any_umask() {
    let project = project("root");
    fs::copy(AGENT, project.path("agent")).unwrap();
    chown(project.path("root"), Some(NOBODY), None).unwrap();
    let script = "umask 077; ./agent apply --root root - <config.tar";
    let mut command = project.command("sh");
    command.uid(NOBODY).gid(NOBODY).args(["-c", script]);
    run(&mut command).ok();
    assert_eq!(run(&mut command).ok().text(), "Nothing to do.\n");
    let mode = |path| project.path(path).metadata().unwrap().mode() & 0o7777;
    assert_eq!((mode("root/opt"), mode("root/opt/grüße")), (0o755, 0o4750));
}

#[test]
#[ignore = "needs tests/run"]
fn owners_come_from_the_root_and_a_users_symlink_is_not_followed() {
    let project = project("alice");
    project.write("root/etc/passwd", "alice:x:1234:1234::/:/bin/sh\n");
    let link = project.path("root/opt");
    std::os::unix::fs::symlink("etc", &link).unwrap();
    std::os::unix::fs::lchown(&link, Some(1234), None).unwrap();
    let refused = agent(&project, &["apply", "config.tar"]).exits(1);
    refused.says(&["/opt is another user's symlink"]);

    fs::remove_file(link).unwrap();
    agent(&project, &["apply", "config.tar"]).ok();
    let meta = project.path("root/opt/grüße").metadata().unwrap();
    assert_eq!((meta.uid(), meta.mode() & 0o7777), (1234, 0o4750));
}

/// Sends `requests` to an agent that serves `root`, hangs up, and gives its responses.
fn session(project: &Project, requests: &[(Request, &[u8])]) -> Vec<serde_json::Value> {
    let mut input = Vec::new();
    for (request, payload) in requests {
        protocol::send(&mut input, request).unwrap();
        input.extend(*payload);
    }
    project.write("requests", input);
    let mut command = project.command("sh");
    let script = r#""$0" serve --protocol 1 --root root <requests"#;
    let output = run(command.args(["-c", script, AGENT])).ok().text();
    let lines = output.lines().filter(|line| line.starts_with('{'));
    lines.map(|l| serde_json::from_str(l).unwrap()).collect()
}

#[test]
fn a_push_that_nobody_confirms_is_undone_after_the_session_has_ended() {
    let project = project("root");
    let tarball = fs::read(project.path("config.tar")).unwrap();
    let size = tarball.len() as u64;
    let push = |seconds, retry| {
        let apply = Request::Apply {
            config: kbuild_store::Digest::of(&tarball),
            host_config: None,
            origin: Default::default(),
            inputs: Default::default(),
            expect: None,
            retry,
            confirm_within: Some(seconds),
        };
        let said = session(
            &project,
            &[(Request::Config { size }, &tarball), (apply, &[])],
        );
        assert_eq!(said[1]["outcome"]["kind"], "pending", "{said:?}");
    };
    push(1, false);
    eventually("the undoing", || !project.path("root/opt").exists());
    let status = agent(&project, &["status"]).ok();
    assert!(status.text().contains("not confirmed in time"));

    push(600, true);
    let said = session(&project, &[(Request::Confirm { generation: 2 }, &[])]);
    assert_eq!(said[0]["response"], "confirmed");
    // This returns only when nothing is left to watch.
    agent(&project, &["watch"]).ok();
    assert!(project.path("root/opt/grüße").exists());
}

#[test]
fn takes_a_hosts_layer_and_rolls_back() {
    let project = project("root");
    let mut layer = Layer::default();
    layer
        .entries
        .insert("/own".parse().unwrap(), Entry::file("", 0o644));
    project.write("host.tar", layer.pack().unwrap());
    agent(&project, &["apply", "config.tar"]).ok();
    agent(&project, &["apply", "config.tar", "host.tar"]).ok();
    let back = agent(&project, &["rollback"]).ok();
    assert!(back.text().starts_with("remove /own\nAt generation 1"));
    agent(&project, &["rollback"]).exits(1).says(&["oldest"]);
}
