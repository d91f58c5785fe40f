//! The files beside the spec.

use super::fill::{self, Disk};
use super::*;

const POOLS: &str = r#"publish = ["http"]
[providers.http]
url = "https://images.example.com"
[pools.rack]
role = "plain"
image = "node"
inventory = "hosts.csv"
"#;

pub const KUBERNETES: &str = r#"
[images.node]
recipes = ["kubernetes"]
[pools.control]
role = "control-plane"
image = "node"
"#;

/// The secrets that are there, which no later run may make again.
pub fn secrets(project: &Project) -> Snapshot {
    let mut found = snapshot(&project.path("kbuild.secrets"));
    found.retain(|name, _| name.contains('/') && name.ends_with(".toml"));
    found
}

#[track_caller]
pub fn assert_kept(before: &Snapshot, after: &Snapshot) {
    for (name, content) in before {
        assert_eq!(after.get(name), Some(content), "{name}");
    }
}

/// Runs `line` in copies of `start` whose disk is too small.
fn fill_under(start: &Project, line: &str) {
    let mut outcomes = Vec::new();
    fill::at_each_level(&[], |room| {
        let project = twin_of(start);
        let disk = Disk::under(&project.dir);
        let before = snapshot(&project.dir);
        let ran = disk.run_with(room, command(&project, line));
        assert_no_litter(&project.dir);
        if ran.code != Some(0) {
            assert!(ran.stderr.contains("/project/kbuild."), "{}", ran.stderr);
            assert_kept(&before, &snapshot(&project.dir));
            let issued = secrets(&project);
            kbuild(&project, line).ok();
            if line.starts_with("build") {
                assert_kept(&issued, &secrets(&project));
            }
        }
        assert_ne!(snapshot(&project.dir), before);
        outcomes.push(names(&project.dir));
        ran
    });
    assert!(outcomes.iter().all(|names| *names == outcomes[0]));
}

#[test]
#[ignore = "needs tests/run"]
fn the_disk_fills_under_the_lock_a_secret_and_the_records() {
    let project = tiny::checkout();
    project.write("kbuild.toml", [tiny::SPEC, POOLS].concat());
    project.write(
        "hosts.csv",
        "name,mac,address,spare\na,525400000001,127.0.0.2,yes\n",
    );
    for line in [
        "images --ids-only --record http=first",
        "secret set token --from-file own.asc",
        "machines install a --yes",
    ] {
        kbuild(&project, line).ok();
    }
    project.write("agent", tiny::agent(1));
    for line in [
        "lock --update agent",
        "secret set token --from-file agent",
        "images --ids-only --record http=second",
        "machines install a --overwrite --yes",
    ] {
        fill_under(&project, line);
    }
}

#[test]
fn an_unfinished_file_goes_unless_its_writer_lives() {
    let project = Project::new("cluster.name = 'a'");
    let live = atomic::Staged::new(&project.path("bundle.tar"), 0o644).unwrap();
    project.write(&format!("{}dead", atomic::LOCKED), "half");
    kbuild(&project, "lock").ok();
    live.replace().unwrap();
    assert_eq!(
        names(&project.dir),
        ["bundle.tar", "kbuild.lock", "kbuild.toml"]
    );
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn the_disk_fills_while_certificates_are_first_issued() {
        let cluster =
            "cluster = { name = 'a', kubernetes = '1.34', endpoint = 'https://127.0.0.2:6443' }";
        let spec = format!("{cluster}{KUBERNETES}hosts.cp = '127.0.0.2'");
        fill_under(&Project::new(&spec), "build cert/");
    }
}
