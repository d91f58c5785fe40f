//! Parts of user data that are the user's own.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{as_cloud_init_reads, assert_ignition_accepts};
use crate::support::Project;

const LISTED: &str = "cluster.name = 'demo'\nssh.user = 'ops'\n\
                      [pools.web]\nrole = 'plain'\nhosts = { h = '192.0.2.1' }\n";
const PULLING: &str = "cluster.name = 'demo'\npull.url = 's3://fleet'\n\
                       [pools.web]\nrole = 'plain'\ncount = 1\n";

fn column(list: &Value, key: &str) -> Value {
    Value::from_iter(list.as_array().unwrap().iter().map(|it| it[key].clone()))
}

#[test]
#[ignore = "needs tests/run"]
fn cloud_init_keeps_kbuilds_lists_and_every_part() {
    let keys = "user_data.cloud_init = ['a', 'b', 'empty', 'script']";
    let project = Project::new(&format!("{LISTED}{keys}"));
    let first = "\u{feff}#cloud-config\r\nmerge_how: dict(replace)+list()+str()\r\n\
                 users: [{name: ann}]\r\nwrite_files: [{path: /a, content: Grüße 🔑}]\r\n";
    project.write("a", first);
    let second = "#cloud-config\nwrite_files:\n- path: /b\n  content: !!binary /w==\ntimezone: UTC";
    project.write("b", second);
    project.write("empty", "#cloud-config\n---\n");
    project.write("script", "#!/bin/sh\n");
    let show = || project.kbuild(&["show", "cloud-init/web/h"]).ok();
    // Its boundary too is only text to a part.
    let script = format!("#!/bin/sh\ncat <<'END'\n{}END", show().text());
    project.write("script", &script);

    let read = as_cloud_init_reads(&project, &show().stdout);
    assert_eq!(read["scripts"], json!({ "part-003": script }));
    let config = &read["config"];
    assert_eq!(column(&config["users"], "name"), json!(["ops", "ann"]));
    let paths = json!(["/etc/kbuild/identity.json", "/a", "/b"]);
    assert_eq!(column(&config["write_files"], "path"), paths);
    assert_eq!(config["write_files"][1]["content"], "Grüße 🔑");
    assert_eq!([&config["hostname"], &config["timezone"]], ["h", "UTC"]);
}

#[test]
#[ignore = "needs tests/run"]
fn ignition_gets_each_part_as_a_config_to_merge() {
    let project = Project::new(&format!("{LISTED}user_data.ignition = ['a']"));
    let part = json!({"ignition": {"version": "3.1.0"}, "passwd": {"users": [{"name": "ann"}]}});
    project.write("a", format!("\u{feff}{part:#}\r\n"));
    let shown = project.kbuild(&["show", "ignition/web"]).ok();
    assert_ignition_accepts(&project, &shown.stdout);
    let source = shown.json()["ignition"]["config"]["merge"][0]["source"].take();
    let merged = BASE64_STANDARD.decode(source.as_str().unwrap().split_once(',').unwrap().1);
    assert_eq!(merged.unwrap(), part.to_string().as_bytes());
}

#[test]
fn a_part_may_be_written_in_the_spec() {
    let project = Project::new(&format!("{LISTED}user_data.cloud_init = ['a']"));
    project.write("a", "#!/bin/sh\ndate\n");
    let show = || project.kbuild(&["show", "cloud-init/web/h"]);
    let from_file = show().ok().stdout;
    project.edit("'a'", r##"{ text = "#!/bin/sh\ndate\n" }"##);
    assert_eq!(show().ok().stdout, from_file);
    project.edit("#!/bin/sh", "");
    show()
        .exits(2)
        .says(&["kbuild.toml:6", "\"part 1\" is of no kind"]);
}

#[test]
fn a_bad_part_is_refused_with_its_file_and_cause() {
    let ignition = |rest: &str| format!(r#"{{"ignition": {{"version": "3.3.0"}}, {rest}}}"#);
    let stolen = ignition(r#""storage": {"files": [{"path": "/etc/kbuild/pool.key"}]}"#);
    #[rustfmt::skip]
    let cases = [
        ("cloud_init", "runcmd: []", "no kind that cloud-init knows"),
        ("cloud_init", "#\0c\0", "not UTF-8"),
        ("cloud_init", "#cloud-config\na: 1\nb: [", "line 3"),
        ("cloud_init", "#cloud-config\nusers: default", "are lists"),
        ("cloud_init", "#cloud-config\nwrite_files:\n", "no value"),
        ("cloud_init", "#cloud-config\nwrite_files: [{path: etc//kbuild/a}]", "is kbuild's"),
        ("ignition", "variant: flatcar", "butane"),
        ("ignition", r#"{"ignition": {"version": "3.4.0"}}"#, "version 3.4.0"),
        ("ignition", &ignition(r#""storag": {}"#), "storag"),
        ("ignition", &stolen, "is kbuild's"),
    ];
    for (key, text, cause) in cases {
        let project = Project::new(&format!("{LISTED}user_data.{key} = ['part']"));
        project.write("part", text);
        let refused = project.kbuild(&["validate"]).exits(2);
        refused.says(&["kbuild.toml:6", "\"part\"", cause]);
    }
}

#[test]
fn validate_holds_user_data_to_the_platforms_limit_to_the_byte() {
    let keys = "aws.region = 'eu-west-1'\nuser_data.cloud_init = ['a']";
    let project = Project::new(&format!("{LISTED}{keys}"));
    let pad = |bytes: usize| project.write("a", format!("#!{}", "x".repeat(bytes)));
    pad(0);
    let shown = project.kbuild(&["show", "cloud-init/web/h"]).ok();
    pad(16_384 - shown.stdout.len());
    project.kbuild(&["validate"]).ok();
    pad(16_385 - shown.stdout.len());
    (project.kbuild(&["validate"]).exits(2)).says(&["16385 bytes, and aws allows 16384"]);
    project.edit("aws.region = 'eu-west-1'", "hetzner = {}");
    project.kbuild(&["validate"]).ok();
}

#[test]
fn validate_allows_for_keys_and_long_credentials_are_caught_later() {
    let keys = "store_credentials = 'store'\nuser_data.limit = 9999";
    let project = Project::new(&format!("{PULLING}{keys}"));
    let set = |bytes: usize| {
        project.write("value", format!("A={}", "x".repeat(bytes)));
        (project.kbuild(&["secret", "set", "store", "--from-file", "value"])).ok();
    };
    let show = || project.kbuild(&["show", "--reveal", "ignition/web"]);
    set(500);
    let too_little = format!("= {}", show().ok().stdout.len() - 1);
    set(10_000);
    assert!(show().exits(1).says(&["allows 9999"]).stdout.is_empty());
    project.edit("= 9999", &too_little);
    (project.kbuild(&["validate"]).exits(2)).says(&["`user_data.limit` allows"]);
}

#[test]
fn a_pool_with_none_of_the_keys_only_gets_a_warning() {
    let key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4f";
    let keys = json!(Vec::from_iter((0..200).map(|n| format!("{key} {n}"))));
    let spec = format!("ssh.authorized_keys = {keys}\n{PULLING}aws.region = 'eu-west-1'");
    let project = Project::new(&spec);
    project.kbuild(&["validate"]).ok().says(&["may come to"]);
    let shown = project.kbuild(&["show", "--reveal", "cloud-init/web"]).ok();
    assert!(shown.says(&["web has", "aws allows"]).stdout.len() > 16_384);
}
