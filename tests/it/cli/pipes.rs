//! Output that nobody reads, and output that cannot be written.

use std::fs::{self, File};
use std::io::PipeWriter;
use std::process::Command;

use super::SPEC;
use crate::reapply::rollout::{motds, running};
use crate::support::{AGENT, KBUILD, Project, commit, run};

fn closed() -> PipeWriter {
    std::io::pipe().unwrap().1
}

fn full() -> File {
    File::options().write(true).open("/dev/full").unwrap()
}

fn call(project: &Project, line: &str) -> Command {
    let (program, words) = line.split_once(' ').unwrap();
    let mut command = project.command(if program == "kbuild" { KBUILD } else { AGENT });
    command.args(words.split(' '));
    command
}

/// `prepare` runs before each attempt.
#[track_caller]
fn assert_ends_well(project: &Project, line: &str, status: i32, prepare: impl Fn()) {
    let call = || {
        prepare();
        call(project, line)
    };
    // The first run may have more to say than later ones.
    run(&mut call());
    let usual = run(&mut call()).exits(status);
    assert!(!usual.stdout.is_empty(), "{line} prints nothing");
    assert_eq!(
        run(call().stdout(closed())).exits(status).stderr,
        usual.stderr,
        "{line}"
    );
    run(call().stdout(closed()).stderr(closed())).exits(status);
    assert!(!run(call().stderr(full())).exits(status).stdout.is_empty());

    let lost = run(call().stdout(full())).exits(if status == 2 { 2 } else { 1 });
    let complaint = "cannot write to standard output: No space left";
    assert_eq!(
        lost.stderr.matches(complaint).count(),
        1,
        "{line}: {}",
        lost.stderr
    );
}

#[test]
fn a_closed_pipe_is_quiet_and_a_full_disk_is_not() {
    let project = Project::new(SPEC);
    project.write(
        "web.toml",
        "cluster.name = 'demo'\npools.web = { role = 'plain', hosts.a = '127.0.0.1' }",
    );
    let tarball = project
        .kbuild(&["show", "config/web", "-f", "web.toml"])
        .ok();
    project.write("web.tar", tarball.stdout);
    fs::create_dir(project.path("root")).unwrap();
    for line in [
        "kbuild --help",
        "kbuild --version",
        "kbuild cache gc --help",
        "kbuild completions bash",
        "kbuild man",
        "kbuild validate",
        "kbuild lock",
        "kbuild build cert/ca --json",
        "kbuild show cert/ca",
        "kbuild diff cert/ca cert/etcd-ca",
        "kbuild hosts --offline",
        "kbuild ssh-config",
        "kbuild certs list",
        "kbuild secret list --json",
        "kbuild cache verify",
        "kbuild render zone",
        "kbuild try status --json",
        "kbuild-agent --help",
        "kbuild-agent --root root apply web.tar",
        "kbuild-agent --root root status",
    ] {
        assert_ends_well(&project, line, 0, || {});
    }
    project.edit("name", "nam");
    assert_ends_well(&project, "kbuild validate --json", 2, || {});
}

#[test]
fn a_closed_pipe_hides_no_damage() {
    let project = Project::empty();
    let object = project.outside("store/objects").join("0".repeat(64));
    fs::create_dir_all(object.parent().unwrap()).unwrap();
    for line in ["kbuild cache verify", "kbuild cache verify --json"] {
        assert_ends_well(&project, line, 1, || fs::write(&object, "not it").unwrap());
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_closed_pipe_hides_no_change() {
    let project = Project::new(SPEC);
    commit(&project, ".");
    project.edit("hello", "goodbye");
    for format in ["--json", "--format=text", "--format=markdown"] {
        let line = format!("kbuild plan --against HEAD --exit-code {format}");
        assert_ends_well(&project, &line, 3, || {});
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_rollout_that_nobody_reads_goes_to_its_end_and_reports_its_failure() {
    let (project, hosts) = running::<2>("");
    let unread = || {
        run(call(&project, "kbuild reapply")
            .stdout(closed())
            .stderr(closed()))
    };
    project.edit("hello", "new");
    unread().ok();
    assert_eq!(motds(&hosts), ["new"; 2]);

    project.edit(
        "new\\n\" }",
        "newer\\n\" }\nfiles.\"/srv/a\" = { text = \"a\" }",
    );
    hosts[1].sh("mount -t tmpfs -o size=4k none /srv; echo x >/srv/x");
    unread().exits(1);
    assert_eq!(motds(&hosts), ["newer", "new"]);
}
