//! The completed spec and kbuild's version, in the cluster's store.

use serde_json::{Value, json};

use crate::support::Project;

const RECORD: &str = "../fleet/clusters/demo/completed-spec.json";

fn project(more: &str) -> Project {
    let project = Project::empty();
    let url = project.outside("fleet");
    let spec = format!(
        "cluster.name = 'demo'\npull.url = {url:?}\n[pools.web]\nrole = 'plain'\ncount = 1\n{more}"
    );
    project.write("kbuild.toml", spec);
    project
}

#[test]
fn it_has_the_defaults_and_no_secret() {
    let project = project(
        "files.'/etc/a' = { secret = 'a' }\nfiles.'/etc/b' = { text = 'hunter2' }\n\
         checks.up.command = ['/bin/up', '--password', 'hunter2']\n\
         puppet = { source = 'p', variables.a = 'hunter2', facts.b = 'hunter2' }\n\
         [sources]\ndebian = 'https://me:hunter2@mirror.example/debian'\n\
         [images.node]\ncommands = ['echo hunter2']",
    );
    project.write("p/hieradata/common.yaml", "a: hunter2");
    project.write("../value", "hunter2");
    (project.kbuild(&["secret", "set", "a", "--from-file", "../value"])).ok();
    project.kbuild(&["reapply"]).ok();
    let text = project.read(RECORD);
    assert!(!text.contains("hunter2"), "{text}");
    let record: Value = serde_json::from_str(&text).unwrap();
    for (pointer, value) in [
        ("/format", json!(1)),
        ("/spec/pull/interval", json!("60s")),
        (
            "/spec/sources/debian",
            json!("https://mirror.example/debian"),
        ),
        ("/spec/images/node/slot_size", json!("2GiB")),
        ("/spec/images/node/base", json!("debian:trixie")),
        ("/spec/pools/web/puppet/timeout", json!("900s")),
        ("/spec/pools/web/count", json!({ "min": 1, "max": 1 })),
        ("/spec/pools/web/config/files/~1etc~1a/mode", json!("0600")),
        (
            "/spec/pools/web/config/files/~1etc~1a/secrets",
            json!(["a"]),
        ),
    ] {
        assert_eq!(record.pointer(pointer), Some(&value), "{pointer}");
    }
    let version = project.read("../fleet/clusters/demo/kbuild-version.txt");
    assert_eq!(
        project.kbuild(&["--version"]).text(),
        format!("kbuild {version}")
    );
}

#[test]
fn only_a_whole_run_writes_it_and_never_over_a_newer_format() {
    let project = project("");
    project.kbuild(&["reapply", "--pool", "web"]).ok();
    project.kbuild(&["plan", "--exit-code"]).ok();
    assert!(!project.path(RECORD).exists());
    project.kbuild(&["reapply"]).ok();
    project.edit("count = 1", "count = 7");
    project.kbuild(&["reapply"]).ok();
    assert!(project.read(RECORD).contains("\"max\": 7"));
    project.write(RECORD, "{\"format\": 2}");
    project.kbuild(&["reapply"]).ok().says(&["newer format"]);
    assert_eq!(project.read(RECORD), "{\"format\": 2}");
}

#[test]
fn no_command_or_file_is_in_it_however_its_password_is_written() {
    let project = project(
        "checks.db.command = ['/bin/mysqladmin', '-phunter2', 'ping']\n\
         checks.up.http = 'http://127.0.0.1/up?key=hunter2'\n\
         [machines]\ncontroller = 'capi'\n\
         [pools.control]\nrole = 'control-plane'\ncount = 1\ndocker.image = 'example.com/a:1'\n\
         [pools.control.machines]\npre_commands = ['curl -u me:hunter2 mirror.example']\n\
         bootstrap_files = [{ path = '/etc/join', content = 'hunter2' }]",
    );
    let cluster = "cluster = { name = 'demo', kubernetes = '1.34.1', endpoint = 'https://a:1' }\n\
                   kubernetes.pod_network = false";
    project.edit("cluster.name = 'demo'", cluster);
    project.kbuild(&["reapply"]).ok();
    let text = project.read(RECORD);
    assert!(!text.contains("hunter2"), "{text}");
    assert!(text.contains("/etc/join") && text.contains("http://127.0.0.1/up"));
}
