//! `kbuild init`.

use std::fs;
use std::path::Path;

use kbuild::cluster::Cluster;
use kbuild::spec::{self, Folder};

use crate::support::{KBUILD, Project, Ran, run};

/// Its comment would break out of a string that was not escaped.
const KEY: &str = r#"ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB Zoë's "]\ # '''"#;

fn with_own_key() -> Project {
    let project = Project::empty();
    fs::create_dir(project.outside("home/.ssh")).unwrap();
    fs::write(
        project.outside("home/.ssh/id_ed25519.pub"),
        format!("\u{feff}{KEY}\r\n"),
    )
    .unwrap();
    project
}

fn init(project: &Project, args: &str) -> Ran {
    run(project
        .command(KBUILD)
        .arg("init")
        .args(args.split_whitespace()))
}

fn read(dir: &Path) -> Cluster {
    let bytes = fs::read(dir.join("kbuild.toml")).unwrap();
    let checked = spec::parse("kbuild.toml", &bytes, &Folder::new(dir).unwrap());
    assert!(checked.diagnostics.is_empty(), "{:#?}", checked.diagnostics);
    checked.value.unwrap()
}

fn hosts(cluster: &Cluster) -> Vec<String> {
    cluster
        .hosts()
        .map(|(pool, host)| format!("{} {} {}", pool.role, host.name, host.address))
        .collect()
}

#[test]
fn with_nothing_given_it_writes_a_valid_spec_once() {
    let project = with_own_key();
    let ran = init(&project, "").ok().says(&["id_ed25519.pub"]);
    assert!(ran.text().ends_with("kbuild images\n"));
    let cluster = read(&project.dir);
    assert_eq!(
        (cluster.name.as_str(), cluster.hosts().count()),
        ("project", 0)
    );
    assert_eq!(cluster.ssh.authorized_keys[0].as_str(), KEY);
    let text = project.read("kbuild.toml");
    assert!(text.contains("kubernetes = [\"release\", \"conda-forge\"]"));

    init(&project, "--yes --name other")
        .exits(2)
        .says(&["already exists"]);
    assert_eq!(project.read("kbuild.toml"), text);
}

#[test]
fn the_commented_examples_are_valid() {
    let project = Project::empty();
    init(&project, "").ok().says(&["no ssh key"]);
    let text = project.read("kbuild.toml");
    let lines = text.lines().map(|line| {
        line.strip_prefix("# ")
            .filter(|rest| rest.contains(" = "))
            .unwrap_or(line)
    });
    project.write("kbuild.toml", lines.collect::<Vec<_>>().join("\n"));
    assert_eq!(read(&project.dir).hosts().count(), 2);
}

#[test]
fn flags_fill_the_spec_and_the_ranges_avoid_the_hosts() {
    let project = with_own_key();
    let flags = "--name lab --kubernetes 1.30 --control-plane c=10.100.0.1 --worker a=10.100.0.2 b=10.244.0.3";
    init(
        &project,
        &format!("{flags} --arch arm64 --ssh-user ops --no-ssh-key"),
    )
    .ok();
    let cluster = read(&project.dir);
    assert_eq!(
        hosts(&cluster),
        [
            "control-plane c 10.100.0.1",
            "worker a 10.100.0.2",
            "worker b 10.244.0.3"
        ]
    );
    assert_eq!(cluster.kubernetes.unwrap().version.to_string(), "1.30");
    assert_eq!(
        (cluster.ssh.user.as_str(), cluster.ssh.authorized_keys.len()),
        ("ops", 0)
    );
    assert_eq!(cluster.images["node"].arch.name(), "arm64");
}

#[test]
fn a_spec_elsewhere_is_named_after_its_folder() {
    let project = Project::empty();
    let args = [
        "init",
        "--json",
        "-f",
        "My Lab/kbuild.toml",
        "--no-kubernetes",
        "--plain",
        "db=db.example.com",
    ];
    assert_eq!(
        project.kbuild(&args).ok().json()["next"],
        "kbuild images -f 'My Lab/kbuild.toml'"
    );
    let cluster = read(&project.path("My Lab"));
    assert_eq!(hosts(&cluster), ["plain db db.example.com"]);
    assert_eq!(
        (cluster.name.as_str(), cluster.kubernetes),
        ("my-lab", None)
    );
}

#[test]
fn bad_values_write_nothing() {
    let project = Project::empty();
    project.write("id", "-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2\n");
    for (args, words) in [
        ("--name My_Lab", "my-lab"),
        ("--worker a", "NAME=ADDRESS"),
        ("--worker a=192.0.2.1", "--control-plane"),
        ("--control-plane a=192.0.2.1,b=192.0.2.2", "--endpoint"),
        (
            "--control-plane a=192.0.2.1 --worker b=192.0.2.1",
            "listed twice",
        ),
        (
            "--control-plane a=192.0.2.1 --nodes 198.51.100.0/24",
            "outside the node range",
        ),
        ("--ssh-key id", "private key"),
    ] {
        let ran = init(&project, args).exits(2).says(&[words]);
        assert!(!ran.stderr.contains("hunter2") && !project.path("kbuild.toml").exists());
    }
}

#[test]
#[ignore = "needs tests/run"]
fn on_a_terminal_it_asks_until_the_answers_fit() {
    let project = with_own_key();
    project.write(
        "answers",
        "My Lab\nlab\n\nc=2001:db8::1\nw-1=2001:db8::2, w-2=2001:db8::3\n\n",
    );
    let mut script = project.command("script");
    script.args([
        "--quiet",
        "--return",
        "--command",
        "\"$KBUILD\" init",
        "/dev/null",
    ]);
    let answers = fs::File::open(project.path("answers")).unwrap();
    let screen = run(script.env("KBUILD", KBUILD).stdin(answers)).ok().text();
    for part in [
        "Cluster name [project]",
        "not a valid name",
        "id_ed25519.pub]",
        "kbuild images",
    ] {
        assert!(screen.contains(part), "{screen}");
    }
    let cluster = read(&project.dir);
    assert_eq!((cluster.name.as_str(), cluster.hosts().count()), ("lab", 3));
    assert_eq!(cluster.ssh.authorized_keys[0].as_str(), KEY);
}
