//! `[pools.NAME.puppet]`: its tarball, its plan, and the script that applies it.

mod node;

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::plan::lab;
use crate::support::{AGENT, Project, Ran, assert_holds, commit, run, shell};

const SPEC: &str = r#"[cluster]
name = "demo"
[pools.web]
role = "plain"
hosts.one = "192.0.2.1"
puppet.source = "puppet"
"#;

const FILES: [(&str, &str); 4] = [
    ("puppet/manifests/site.pp", "include web\n"),
    ("puppet/modules/web/manifests/init.pp", "class web {}\n"),
    ("puppet/modules/web/files/.tool", "#!/bin/sh\n"),
    ("shared/base/manifests/init.pp", "class base {}\n"),
];

fn project(files: impl IntoIterator<Item = (&'static str, &'static str)>) -> Project {
    let project = Project::new(SPEC);
    for (path, text) in files {
        project.write(path, text);
    }
    let script = "chmod u+x puppet/modules/web/files/.tool
                  ln -s ../../shared/base puppet/modules/base
                  ln -s .tool puppet/modules/web/files/linked";
    shell(&project, script).ok();
    project
}

fn tarball(project: &Project) -> Vec<u8> {
    project.kbuild(&["show", "puppet/web"]).ok().stdout
}

fn tar(project: &Project, arguments: &str) -> String {
    project.write("out.tar.gz", tarball(project));
    let script = format!("tar -zf out.tar.gz {arguments}");
    shell(project, &script).ok().text()
}

#[test]
fn the_tarball_follows_from_paths_contents_and_execute_bits_alone() {
    let (first, second) = (project(FILES), project(FILES.into_iter().rev()));
    second.write("puppet/modules/web/.git/config", "a token");
    let script = "chmod -R go= puppet; mkdir puppet/empty; chown -R 7:7 puppet || :
                  find puppet -exec touch -d 2001-02-03 {} +";
    shell(&second, script).ok();
    assert_eq!(tarball(&first), tarball(&second));
    assert_eq!(
        tar(&first, "-tv --numeric-owner | awk '{print $1, $2, $6}'"),
        "-rw-r--r-- 0/0 hiera.yaml\n\
         -rw-r--r-- 0/0 kbuild-facts\n\
         -rw-r--r-- 0/0 manifests/site.pp\n\
         -rw-r--r-- 0/0 modules/base/manifests/init.pp\n\
         -rwxr-xr-x 0/0 modules/web/files/.tool\n\
         -rw-r--r-- 0/0 modules/web/files/linked\n\
         -rw-r--r-- 0/0 modules/web/manifests/init.pp\n"
    );

    second.edit("puppet.source", "puppet.timeout = '1m'\npuppet.source");
    assert_eq!(tarball(&first), tarball(&second));
    shell(&second, "chmod u-x puppet/modules/web/files/.tool").ok();
    assert_ne!(tarball(&first), tarball(&second));
}

#[test]
fn the_spec_fills_the_generated_levels_and_facts() {
    let project = Project::new(include_str!("../../../examples/demo/kbuild.toml"));
    let manual = include_str!("../../../docs/puppet.md");
    let example = manual.split("```toml\n").nth(1).unwrap();
    let example = example.split("```").next().unwrap();
    let control = "[pools.control.puppet]\nsource = 'puppet'\nvariables.word = 'no'\n";
    let spec = project.read("kbuild.toml") + example + control;
    project.write("kbuild.toml", spec);
    project.write("puppet/data/common.yaml", "{}");
    let member = |pool: &str, path: &str| {
        let name = format!("puppet/{pool}");
        project.write("out.tar.gz", project.kbuild(&["show", &name]).ok().stdout);
        shell(&project, &format!("tar -xzOf out.tar.gz {path}")).ok()
    };
    let level = |pool, name: &str| member(pool, &format!("hieradata/{name}.yaml")).json();
    assert_eq!(
        level("control", "tarmak"),
        json!({ "tarmak::kubernetes_version": "1.34" })
    );
    assert_eq!(
        level("control", "instance_pools/control_variables"),
        json!({ "word": "no" })
    );
    assert_eq!(
        level("workers", "instance_pools/workers_classes"),
        json!({ "classes": ["site::monitoring"] })
    );
    let facts = |pool| member(pool, "kbuild-facts").text();
    assert_holds(&facts("control"), &["tarmak_role=master\n"]);
    assert_holds(&facts("workers"), &["tarmak_environment=prod\n"]);
    assert_holds(&member("control", "hiera.yaml").text(), &["datadir: data"]);
    assert_holds(&member("control", "manifests/site.pp").text(), &["classes"]);
}

#[test]
fn a_plan_against_a_commit_names_the_files_that_changed() {
    let project = project(FILES);
    // A host with config of its own has the same Puppet.
    let two = "hosts.two = { address = '192.0.2.2', files.'/etc/a'.text = 'a' }\nhosts.one";
    project.edit("hosts.one", two);
    commit(&project, ".");
    let plan = || project.kbuild(&["plan", "--against", "HEAD", "--exit-code", "--json"]);
    plan().ok();

    project.write("shared/base/manifests/init.pp", "class base { }\n");
    project.write("puppet/hieradata/common.yaml", "a: 1\n");
    let hosts = plan().exits(3).json()["hosts"].clone();
    assert_eq!(hosts[0]["action"], "restart");
    assert_eq!(hosts[0]["causes"], hosts[1]["causes"]);
    let causes = hosts[0]["causes"].to_string();
    let changed = [
        "puppet/modules/base/manifests/init.pp",
        "puppet/hieradata/common.yaml (unset) → ",
    ];
    assert_holds(&causes, &changed);
    assert!(!causes.contains("site.pp"), "{causes}");
    let diff = project.kbuild(&["diff", "puppet/web@HEAD"]).ok().text();
    assert_holds(&diff, &["-class base {}\n+class base { }\n", "+a: 1\n"]);
}

#[test]
fn bad_folders_and_keys_are_refused() {
    let project = project(FILES);
    let refused = |why| {
        drop(
            project
                .kbuild(&["validate"])
                .exits(2)
                .says(&[why, "toml:6"]),
        )
    };
    for (keys, why) in [
        ("source = 'gone'", "cannot be read"),
        ("source = '../home'", "outside the repository"),
        ("source = '/etc'", "is absolute"),
        ("source = '.'", "would be sent"),
        ("source = 'shared'", "has no manifests"),
        ("source = 'puppet', timeout = '1h'", "up to \"55m\""),
        ("source = 'puppet', classes = ['a-b']", "a class's name"),
        ("source = 'puppet', facts.Up = 'a'", "a fact's name"),
        ("source = 'puppet', facts.a = \"a\\nb\"", "one line"),
    ] {
        let keys = format!("puppet = {{ {keys} }}");
        project.write(
            "kbuild.toml",
            SPEC.replace("puppet.source = \"puppet\"", &keys),
        );
        refused(why);
    }
    project.write("kbuild.toml", SPEC);
    for (target, why) in [
        ("../../home", "outside the repository"),
        (".", "in a circle"),
        ("gone", "cannot be read"),
    ] {
        symlink(target, project.path("puppet/link")).unwrap();
        refused(why);
        fs::remove_file(project.path("puppet/link")).unwrap();
    }
    project.write("puppet/hiera.yaml", "version: 5\n");
    project.write("kbuild.toml", format!("{SPEC}puppet.classes = ['web']\n"));
    (project.kbuild(&["validate"]).ok()).says(&["no level for `classes`"]);
    let key = "-----BEGIN RSA PRIVATE KEY-----\n";
    project.write("puppet/keys/eyaml.pem", key);
    project.write("puppet/modules/web/spec/test.pem", key);
    let warned = project.kbuild(&["validate"]).ok().says(&["keys/eyaml.pem"]);
    assert!(!warned.stderr.contains("test.pem"));
    project.write("puppet/hieradata/tarmak.yaml", "{}");
    refused("kbuild generates");
}

#[test]
#[ignore = "needs tests/run"]
fn a_host_without_systemd_is_refused_and_never_converged() {
    let (project, _host) = lab();
    project.edit("hosts.h0", "puppet.source = 'puppet'\nhosts.h0");
    project.write("puppet/manifests/site.pp", "");
    let reapply = project.kbuild(&["reapply", "--yes", "--host", "h0"]);
    reapply.exits(1).says(&["no systemd"]);
    let status = project.kbuild(&["status", "--json", "--host", "h0"]).json();
    assert_eq!(status["hosts"][0]["converged"], false);
}

/// The node's script, with a stand-in for Puppet that runs the manifest as shell.
struct Script(Project);

impl Script {
    /// Writes the config under `root`, and gives the tarball's ID.
    fn deliver(&self, manifest: &str) -> String {
        let project = &self.0;
        project.write("puppet/manifests/site.pp", manifest);
        project.write("c.tar", project.kbuild(&["show", "config/web"]).ok().stdout);
        let apply = ["apply", "--root", "root", "c.tar"];
        run(project.command(AGENT).args(apply)).ok();
        let manifest: Value = shell(project, "tar -xOf c.tar manifest.json").ok().json();
        let id = &manifest["checks"]["puppet-succeeded"]["probe"]["command"][3];
        id.as_str().unwrap().to_owned()
    }

    fn run(&self, verb: &str, id: &str, seconds: u32) -> Ran {
        let script = "PATH=$PWD/bin:$PATH sh $PWD/root/var/lib/kbuild-puppet/run";
        shell(&self.0, &format!("{script} {verb} {id} stamp {seconds}"))
    }
}

#[test]
fn the_script_reads_exit_statuses_and_runs_once_for_each_tarball() {
    let script = Script(project(FILES));
    let project = &script.0;
    let stand_in = "#!/bin/sh\nfor last; do :; done\necho >>runs\n. \"$last/site.pp\"\n";
    project.write("bin/puppet", stand_in);
    shell(project, "chmod +x bin/puppet; mkdir root").ok();

    let mut good = String::new();
    for status in [0, 2] {
        good = script.deliver(&format!("exit {status}"));
        script.run("result", &good, 0).exits(1);
        for verb in ["apply", "apply", "result"] {
            script.run(verb, &good, 600).ok();
        }
    }
    assert_eq!(project.read("runs"), "\n\n");

    for status in [1, 4, 6] {
        let id = script.deliver(&format!("echo Notice: a; echo Error: b; exit {status}"));
        let said = script.run("apply", &id, 600).exits(status).text();
        assert_holds(&said, &[&format!("exit status {status}"), "Error: b"]);
        assert!(!said.contains("Notice"), "{said}");
        assert_eq!(script.run("result", &id, 0).exits(1).text(), said);
    }
    // A failed run may have undone what the last good one did.
    script.run("result", &good, 0).exits(1);
    let said = script.run("apply", &good, 600).exits(1).text();
    assert_holds(&said, &["is not the tarball"]);

    let id = script.deliver("sleep 600");
    let said = script.run("apply", &id, 1).exits(124).text();
    assert_holds(&said, &["did not end within 1 s"]);
}
