//! The user data of pools that pull, and the secrets in it.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use kbuild::pull::keys;
use kbuild::secrets::Secrets;
use kbuild_agent::pull::{PoolKey, Settings};
use serde_json::Value;

use super::SPEC;
use crate::artifacts::{changed, files_under};
use crate::support::{Project, run};

const BUILD: [&str; 4] = ["build", "--json", "cloud-init/workers", "ignition/workers"];

fn with_credentials() -> Project {
    Project::new(&format!("{SPEC}store_credentials = 'store'\n"))
}

fn set_credentials(project: &Project, text: &str) {
    fs::write(project.outside("value"), text).unwrap();
    (project.kbuild(&["secret", "set", "store", "--from-file", "../value"])).ok();
}

fn revealed(project: &Project, kind: &str) -> String {
    let name = format!("{kind}/workers");
    project.kbuild(&["show", "--reveal", &name]).ok().text()
}

fn ids(project: &Project) -> [Value; 2] {
    let built = project.kbuild(&BUILD).ok().json();
    [0, 1].map(|index| built["artifacts"][index]["id"].clone())
}

fn secrets(project: &Project) -> Secrets {
    Secrets::read(&project.path("kbuild.secrets"), "autoscaled").unwrap()
}

/// The mode and text of a file that Ignition would write.
fn file(ignition: &str, name: &str) -> (u64, String) {
    let document: Value = serde_json::from_str(ignition).unwrap();
    let mut files = document["storage"]["files"].as_array().unwrap().iter();
    let path = format!("/etc/kbuild/{name}");
    let file = files.find(|file| file["path"] == path).unwrap();
    let source = file["contents"]["source"].as_str().unwrap();
    let bytes = BASE64_STANDARD.decode(source.split_once(',').unwrap().1);
    let text = String::from_utf8(bytes.unwrap()).unwrap();
    (file["mode"].as_u64().unwrap(), text)
}

#[test]
fn secrets_are_printed_only_when_asked_for_and_kept_nowhere_in_clear() {
    let project = with_credentials();
    let refused = project.kbuild(&["show", "cloud-init/workers"]).exits(2);
    assert!(refused.says(&["--reveal"]).stdout.is_empty());
    let built = project.kbuild(&BUILD).ok().says(&["secret set store"]);
    assert_eq!(built.json()["artifacts"][0]["unset_secrets"][0], "store");
    let show = ["show", "--reveal", "ignition/workers"];
    project.kbuild(&show).exits(1).says(&["store is not set"]);
    set_credentials(&project, "A=1\nhunter2\n");
    let refused = project.kbuild(&show).exits(1).says(&["line 2"]);
    assert!(!refused.stderr.contains("hunter2"));
    set_credentials(
        &project,
        "\u{feff}# ours\r\nexport A='1'\r\n\r\nB = \"hunter2=\"\r\n",
    );
    (project.kbuild(&["secret", "remove", "store"]).exits(1)).says(&["store_credentials"]);

    let ignition = revealed(&project, "ignition");
    let expected = (0o600, "A=1\nB=hunter2=\n".to_owned());
    assert_eq!(file(&ignition, "store.env"), expected);
    let (mode, key) = file(&ignition, "pool.key");
    let status_key = PoolKey::parse(&key).unwrap().status_key().unwrap();
    let kept = keys::status_key(&secrets(&project), "workers").unwrap();
    assert_eq!((mode, kept), (0o600, Some(status_key.public())));
    let settings = Settings::parse(file(&ignition, "pull.json").1.as_bytes()).unwrap();
    assert_eq!(settings.url, "s3://example-fleet/kbuild");
    let voucher = keys::voucher(&secrets(&project)).unwrap().unwrap();
    assert!(voucher.is_by(settings.root_key));
    assert!(revealed(&project, "cloud-init").contains(key.trim()));

    project.kbuild(&BUILD).ok();
    let hidden = ["hunter2", key.trim(), &BASE64_STANDARD.encode(&key)];
    let all = [project.outside("store"), project.dir.clone()].map(|dir| files_under(&dir));
    for (name, bytes) in all.iter().flatten() {
        let text = String::from_utf8_lossy(bytes);
        assert!(!hidden.iter().any(|one| text.contains(one)), "{name}");
    }
}

#[test]
fn user_data_follows_its_secrets_but_not_the_config_and_its_id_needs_no_key() {
    let project = with_credentials();
    set_credentials(&project, "A=1");
    let (first, text) = (ids(&project), revealed(&project, "cloud-init"));
    project.edit("hello", "goodbye");
    project.edit("max = 20", "max = 30");
    assert_eq!(revealed(&project, "cloud-init"), text);

    fs::rename(project.outside("key.txt"), project.outside("away")).unwrap();
    assert_eq!(ids(&project), first);
    let show = ["show", "--reveal", "cloud-init/workers"];
    project.kbuild(&show).exits(1).says(&["KBUILD_KEY_FILE"]);
    set_credentials(&project, "A=2");
    assert!(ids(&project).iter().all(|id| !first.contains(id)));
}

#[test]
fn a_cluster_that_starts_to_pull_keeps_its_secrets_and_only_a_deploy_key_is_made_again() {
    let project = Project::new(&SPEC[..SPEC.find("[pools.workers]").unwrap()]);
    project.kbuild(&["build", "cert/"]).ok();
    let folder = project.path("kbuild.secrets");
    let before = files_under(&folder);
    project.write("kbuild.toml", SPEC);
    let text = revealed(&project, "cloud-init");
    let new = "index join-token/workers pull/deploy pull/pool/workers pull/root";
    let new = Vec::from_iter(new.split(' ').map(|name| format!("{name}.toml")));
    assert_eq!(changed(&before, &files_under(&folder)), new);

    let old = keys::voucher(&secrets(&project)).unwrap().unwrap();
    fs::remove_file(folder.join("pull/deploy.toml")).unwrap();
    project.kbuild(&["build", "cloud-init/"]).ok();
    let renewed = keys::voucher(&secrets(&project)).unwrap().unwrap();
    assert!(renewed.generation > old.generation && renewed.deploy_key != old.deploy_key);
    assert_eq!(revealed(&project, "cloud-init"), text);

    fs::remove_file(folder.join("pull/root.toml")).unwrap();
    (project.kbuild(&BUILD).exits(1)).says(&["root.toml is missing"]);
}

#[test]
#[ignore = "needs tests/run"]
fn cloud_init_and_ignition_accept_it_and_agree() {
    let project = with_credentials();
    set_credentials(&project, "A=\"é\\ #: \n");
    let ignition = revealed(&project, "ignition");
    project.write("ignition", &ignition);
    project.write("yaml", revealed(&project, "cloud-init"));
    let tool = |name: &str, args: &[&str]| run(project.command(name).args(args)).ok();
    tool("cloud-init", &["schema", "--config-file", "yaml"]);
    let verdict = tool("ignition-validate", &["ignition"]);
    assert_eq!(verdict.text() + &verdict.stderr, "");
    let script = "import json, yaml; print(json.dumps(yaml.safe_load(open('yaml'))))";
    let read = tool("/usr/bin/python3", &["-c", script]).json();
    let files = read["write_files"].as_array().unwrap();
    assert_eq!(files.len(), 4);
    for one in files {
        let name = one["path"].as_str().unwrap().rsplit('/').next().unwrap();
        let (mode, text) = file(&ignition, name);
        assert_eq!(one["permissions"], format!("{mode:04o}"));
        assert_eq!(one["content"], text);
    }
}
