//! Files as Windows, git and a failed export leave them.

use std::fs;

use super::PLAIN;
use crate::artifacts::files_under;
use crate::support::{KBUILD, Project, run};

const CONFLICT: &str = "<<<<<<< HEAD\na\n=======\nb\n>>>>>>> theirs\n";

#[test]
fn a_checkout_on_windows_builds_the_same_artifacts_and_opens_the_same_secrets() {
    let project = Project::new(
        "cluster = { name = 'demo', kubernetes = '1.34', environment = 'shared.toml', recipes = ['site'] }\n\
         [pools.c]\nrole = 'control-plane'\ninventory = 'hosts.csv'\nuser_data.cloud_init = ['part']\n\
         files.'/etc/a' = { source = 'template', template = true }\n",
    );
    let shared =
        "environment.name = 'prod'\nnetwork.nodes = '192.0.2.0/24'\nmetal.gateway = '192.0.2.1'\n";
    project.write("shared.toml", shared);
    project.write(
        "recipes/site.toml",
        "config.files.'/etc/b'.text = '''\none\ntwo\n'''\n",
    );
    project.write(
        "hosts.csv",
        "name,mac,address\nc,52:54:00:00:00:10,192.0.2.10\n",
    );
    project.write("part", "#!/bin/sh\ndate\n");
    project.write(
        "template",
        "{% for it in pool.hosts %}\n{{ it.name }}{% endfor %}\n",
    );
    project.write(
        "kbuild.machines",
        "version = 1\n[machines.c]\nduty = 'serving'\n",
    );
    let build = || {
        project
            .kbuild(&["build", "--json", "cert/", "cloud-init/", "config/c/"])
            .ok()
    };
    build();
    let before = build().json();
    let key = (
        "../key.txt".to_owned(),
        fs::read(project.outside("key.txt")).unwrap(),
    );
    for (name, bytes) in files_under(&project.dir).into_iter().chain([key]) {
        let text = String::from_utf8(bytes).unwrap().replace('\n', "\r\n");
        project.write(&name, format!("\u{feff}{text}"));
    }
    assert_eq!(build().json(), before);
    project.edit(
        "cluster = { ",
        "cluster = { extra_names = ['api.example.com'], ",
    );
    assert_ne!(build().json(), before);
}

#[test]
fn what_cannot_have_been_meant_is_named_with_its_file() {
    let (file, unit) = (
        "files.'/opt/a'.source = 'it'",
        "units.'a.service'.source = 'it'",
    );
    let (part, ignition) = (
        "user_data.cloud_init = ['it']",
        "user_data.ignition = ['it']",
    );
    let (hosts, manifest) = ("inventory = 'it'", "[kubernetes]\nmanifests = ['it']");
    let image = "[images.a]\nfiles.'/opt/a'.source = 'it'";
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
    #[rustfmt::skip]
    let rows: [(&str, &str, i32, &str); _] = [
        (file, CONFLICT, 0, "'it' has a merge conflict at line 1"),
        (file, "#!/bin/sh\r\ndate\r\n", 0, "CRLF"),
        (image, "\u{feff}#!/bin/sh\n", 0, "byte order mark"),
        (image, pointer, 0, "git lfs pull"),
        (unit, "[\0U\0n\0i\0t\0]\0", 2, "UTF-16"),
        (unit, "[Install]\rWantedBy=a.target\r", 0, "CR alone"),
        (unit, "", 0, "masks the unit"),
        (part, &format!("#cloud-config\nb: c\n{CONFLICT}"), 2, "resolve the merge conflict"),
        (part, "```yaml\n#cloud-config\n```\n", 2, "code fence"),
        (part, "#cloud-config\ntimezone:\u{a0}UTC\n", 2, "no-break space"),
        (ignition, "// ours\n{}", 2, "`//` comment"),
        (hosts, &format!("name,mac,address\n{CONFLICT}"), 2, "a merge conflict starts here"),
        (hosts, "name,mac,address\n", 0, "lists no host"),
        (manifest, &format!("kind: A\n{CONFLICT}"), 0, "resolve the merge conflict"),
        (manifest, "a:\n\tb: c\n", 0, "not tabs"),
        (manifest, "kind: ConfigMap\n", 0, "it, document 1: `apiVersion` is missing"),
        (manifest, "", 0, "holds no object"),
    ];
    for (key, text, status, words) in rows {
        let project = Project::new(&format!("cluster.kubernetes = '1.34'\n{PLAIN}{key}"));
        project.write("it", text);
        project.kbuild(&["validate"]).exits(status).says(&[words]);
    }
}

#[test]
fn a_merge_conflict_stops_each_file_that_holds_trust_or_state() {
    for (name, command) in [
        ("kbuild.known_hosts", "plan"),
        ("kbuild.lock", "lock --offline"),
        ("kbuild.published", "images --ids-only --offline"),
        ("kbuild.machines", "hosts"),
        ("kbuild.secrets/index.toml", "secret list"),
        ("../home/.kube/config", "import --live"),
    ] {
        let project = Project::new(&format!(
            "{PLAIN}hosts.a = '127.0.0.1'\n[ssh]\nport = 1\n[images.a]"
        ));
        project.write(name, format!("a: b\n{CONFLICT}"));
        let ran = run(project.command(KBUILD).args(command.split(' ')));
        assert_ne!(ran.code, Some(0), "{name}");
        ran.says(&[name.rsplit('/').next().unwrap(), "merge conflict"]);
    }
}

#[test]
fn import_names_an_empty_export_and_a_list_of_hardware_and_quotes_no_password() {
    let project = Project::empty();
    project.write("cluster.yaml", include_str!("../import/vsphere.yaml"));
    project.write("empty.json", "\n");
    let hardware = "\u{feff}hostname,bmc_password,mac,ip_address\r\na,hunter2,CC:48:3A:00:00:01,192.0.2.11\r\n";
    project.write("hardware.csv", hardware);
    let alone = project.kbuild(&["import", "cluster.yaml"]).ok();
    let all = project
        .kbuild(&["import", "cluster.yaml", "empty.json", "hardware.csv"])
        .ok();
    assert_eq!(all.text(), alone.text());
    assert!(!all.stderr.contains("hunter2"));
    all.says(&[
        "empty.json: the file is empty",
        "warning: hardware.csv:1",
        "`inventory`",
    ]);
}
