//! `kbuild render policy`, judged by MinIO.

use std::process::Command;

use kbuild_agent::pull::Layout;
use kbuild_cache::bucket::Polled;
use kbuild_store::Digest;

use super::SPEC;
use crate::servers::{self, Kind, Server};
use crate::support::{Project, run};

pub const USER: &str = "workers";
pub const PASSWORD: &str = "password-of-the-workers";

/// Gives the MinIO at `endpoint` a user who has the policy of `workers`, and nothing else.
pub fn add_user(project: &Project, endpoint: &str, mc: impl Fn() -> Command) {
    let policy = project.kbuild(&["render", "policy", "workers"]).ok();
    std::fs::write(project.outside("policy.json"), policy.stdout).unwrap();
    let login = format!("://{}:{}@", servers::USER, servers::SECRET);
    for line in [
        "admin policy create it pool ../policy.json".to_owned(),
        format!("admin user add it {USER} {PASSWORD}"),
        format!("admin policy attach it pool --user {USER}"),
    ] {
        let alias = endpoint.replace("://", &login);
        run(mc().env("MC_HOST_it", alias).args(line.split(' '))).ok();
    }
}

#[test]
fn only_pools_that_pull_have_a_policy() {
    let project = Project::new(SPEC);
    let all = project.kbuild(&["render", "policy"]).ok().json();
    let own = project.kbuild(&["render", "policy", "workers"]).ok().json();
    assert_eq!(all, serde_json::json!({ "workers": own }));
    (project.kbuild(&["render", "policy", "control"]).exits(2)).says(&["`workers`"]);
    project.edit("s3://", "gs://");
    let member = "serviceAccount:a@example.com";
    let gcs = project.kbuild(&["render", "policy", "workers", "--member", member]);
    assert_eq!(gcs.ok().json()["bindings"][1]["members"][0], member);
}

#[test]
#[ignore = "needs tests/run"]
fn a_node_may_read_its_config_and_write_its_status_and_do_nothing_else() {
    let server = Server::start(Kind::S3);
    let project = Project::new(&SPEC.replace("s3://example-fleet/kbuild", &server.url));
    add_user(&project, &server.endpoint, || project.command("mc"));
    let mut options = server.options();
    (options.environment).insert("AWS_ACCESS_KEY_ID".into(), USER.into());
    (options.environment).insert("AWS_SECRET_ACCESS_KEY".into(), PASSWORD.into());
    let (admin, node) = (server.bucket(), server.open(&options));

    let keys = |cluster, pool| {
        let layout = Layout::new(cluster, pool);
        let object = layout.object(&Digest::of(b""));
        [layout.pointer(), object, layout.status("w-1")]
    };
    let own = keys("autoscaled", "workers");
    let foreign = [keys("autoscaled", "workers-2"), keys("other", "workers")].concat();
    let others = ["claim", "completed-spec.json", "kbuild-version.txt"];
    let others = others.map(|name| format!("clusters/autoscaled/{name}"));
    let others = [&others[..], &["packs/a".into()]].concat();
    for key in own.iter().chain(&foreign).chain(&others) {
        admin.put(key, b"1".into()).unwrap();
        let rights = [
            node.get(key, 1).is_ok(),
            node.put(key, b"2".into()).is_ok(),
            node.delete(key).is_ok(),
            node.list(key.rsplit_once('/').unwrap().0).is_ok(),
        ];
        let expected = [own[..2].contains(key), *key == own[2], false, false];
        assert_eq!(rights, expected, "{key}");
    }
    let known = node.get(&own[0], 1).unwrap().unwrap().version;
    assert_eq!(node.poll(&own[0], &known, 1).unwrap(), Polled::Unchanged);
}
