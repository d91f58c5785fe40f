//! How a stock image fetches its agent.

use std::fs;
use std::sync::mpsc::{Receiver, channel};

use super::{as_cloud_init_reads, assert_ignition_accepts};
use crate::servers::http::{Listener, reply};
use crate::support::{Project, Ran, run};

/// Its agent stands in for the real one, and takes any arguments.
fn project(keys: &str) -> Project {
    let project = Project::new(&format!(
        "cluster.name = 'demo'\npull.url = 's3://fleet'\nsources.agent = 'agent'\n\
         [pools.web]\nrole = 'plain'\ncount = 1\naws.region = 'eu-west-1'\n{keys}"
    ));
    fs::copy("/usr/bin/true", project.path("agent")).unwrap();
    project
}

#[test]
fn an_image_that_is_not_locked_yet_does_not_keep_the_agent_from_being_pinned() {
    let project = project("bootstrap.mirrors = ['https://files.example.com']\n[images.other]");
    project.kbuild(&["show", "--reveal", "cloud-init/web"]).ok();
    assert!(project.read("kbuild.lock").contains("sha256"));
}

/// Answers with the agent below `/good`, and with a script below `/bad`. Gives what it was asked for.
fn mirror() -> (Listener, Receiver<String>) {
    let (sender, asked) = channel();
    let listener = Listener::answering(move |request| {
        let folder = request.target.rsplit_once('/').unwrap().0;
        sender.send(folder.to_owned()).unwrap();
        match folder.rsplit('/').next().unwrap() {
            "good" => reply(200, &[], fs::read("/usr/bin/true").unwrap()),
            "bad" => reply(200, &[], "#!/bin/sh\n: >ran\n"),
            _ => reply(404, &[], ""),
        }
    });
    (listener, asked)
}

/// Writes the files of the pool's cloud-init below `root/`.
fn unpack(project: &Project) {
    let shown = project.kbuild(&["show", "--reveal", "cloud-init/web"]).ok();
    let read = as_cloud_init_reads(project, &shown.stdout);
    assert!(read["scripts"]["zz-kbuild"].is_string());
    for file in read["config"]["write_files"].as_array().unwrap() {
        let path = format!("root{}", file["path"].as_str().unwrap());
        project.write(&path, file["content"].as_str().unwrap());
    }
}

fn boot(project: &Project) -> Ran {
    let script = "set -a; . root/etc/kbuild/bootstrap.env; sh root/opt/kbuild/bootstrap >&2";
    run(project.command("sh").args(["-c", script]))
}

#[test]
#[ignore = "needs tests/run"]
fn mirrors_are_tried_in_order_and_only_the_pinned_agent_is_kept() {
    let (mirror, asked) = mirror();
    let url = mirror.url();
    let mirrors = ["none", "bad", "good", "spare"].map(|name| format!("{url}/{name}"));
    let project = project(&format!("bootstrap.mirrors = {mirrors:?}"));
    unpack(&project);
    boot(&project).ok().says(&["cannot fetch", "another SHA"]);
    boot(&project).ok();
    assert!(asked.try_iter().eq(["/none", "/bad", "/good"]));
    let installed = fs::read(project.path("root/opt/kbuild/bin/kbuild-agent")).unwrap();
    assert_eq!(installed, fs::read(project.path("agent")).unwrap());

    let written = project.kbuild(&["fetch", "--agents", "out"]).ok().text();
    let name = written.trim().strip_prefix("out/").unwrap();
    assert!(project.read("root/etc/kbuild/bootstrap.env").contains(name));
    assert_eq!(fs::read(project.path(written.trim())).unwrap(), installed);
    let ignition = project.kbuild(&["show", "--reveal", "ignition/web"]).ok();
    assert_ignition_accepts(&project, &ignition.stdout);
}

#[test]
#[ignore = "needs tests/run"]
fn it_asks_through_the_proxy_and_gives_up_having_run_nothing() {
    let (mirror, asked) = mirror();
    let proxy = mirror.url();
    let project = project(&format!(
        "bootstrap = {{ mirrors = ['http://files.test/bad'], proxy = '{proxy}', attempts = 2 }}"
    ));
    unpack(&project);
    (boot(&project).exits(1)).says(&["giving up after 2 attempts", "fetch --agents"]);
    assert!(asked.try_iter().eq(["http://files.test/bad"; 2]));
    let left = crate::artifacts::files_under(&project.path("root/opt/kbuild"));
    assert!(left.keys().eq(["bootstrap"]));
}

#[test]
fn user_data_follows_the_locked_agent_and_not_the_config() {
    let project = project("bootstrap.mirrors = ['https://files.test']\n");
    project.kbuild(&["validate"]).ok();
    project.kbuild(&["build", "config/"]).ok();
    assert!(!project.path("kbuild.lock").exists());
    (project.kbuild(&["build", "--locked"]).exits(1)).says(&["kbuild lock"]);
    let show = || project.kbuild(&["show", "--reveal", "cloud-init/web"]).ok();
    let first = show().says(&["not static"]).stdout;
    assert!(project.read("kbuild.lock").contains("\nversion = 4\n"));

    project.edit("count = 1", "count = 2\nfiles.'/etc/motd'.text = 'hi'");
    fs::copy("/usr/bin/false", project.path("agent")).unwrap();
    assert_eq!(show().stdout, first);
    project.kbuild(&["lock", "--update", "agent"]).ok();
    assert_ne!(show().stdout, first);
}

#[test]
fn a_bad_bootstrap_is_refused() {
    #[rustfmt::skip]
    let cases = [
        ("['https://a.test']", "[]", "the list is empty"),
        ("https://a", "https://ann:hunter2@a", "no user or password"),
        ("] }", "], proxy = 'http://ann:hunter2@p.test' }", "no user or password"),
        ("] }", "], no_proxy = [\"a'b\"] }", "not a destination"),
        ("] }", "], attempts = 0 }", "1 to 100"),
        ("count = 1", "hosts.h = '192.0.2.1'", "a pool that pulls"),
        ("[pools.web]", "[images.a]\n[pools.web]\nimage = 'a'", "hold the agent already"),
        ("count = 1", "count = 1\nuser_data.limit = 3000", "allows 3000"),
    ];
    for (old, new, cause) in cases {
        let project = project("bootstrap = { mirrors = ['https://a.test'] }");
        project.edit(old, new);
        let refused = project.kbuild(&["validate"]).exits(2).says(&[cause]);
        assert!(!refused.stderr.contains("hunter2"), "{}", refused.stderr);
    }
}
