//! The commands on the scaling groups of a `[cloud]`, against moto.

mod fixture;
mod full;
mod simulation;

use serde_json::json;

use crate::support::Project;
use fixture::{Cloud, NEW, OLD, project, steps};

const WEB: &str = "[pools.web]\nrole = 'plain'\nimage = 'node'\ncount = { min = 1, max = 9 }\naws = {}\n\
                   files.'/etc/motd' = { text = 'one' }\n";
const GROUP: &str = "web.demo.internal";

fn web(keys: &str, size: usize) -> Cloud {
    let mut cloud = Cloud::new(&format!("{WEB}{keys}"));
    cloud.make_group(GROUP, size);
    cloud.tick();
    cloud
}

#[test]
fn keys_that_cannot_be_honoured_are_refused() {
    let validate = |keys: &str| project(&format!("{WEB}{keys}")).kbuild(&["validate"]);
    validate("max_surge = '25%'\nupdate = 'replace'\nstart_timeout = '5m'").ok();
    validate("max_surge = 0\nupdate = 'in-place'").ok();
    for (keys, words) in [
        ("update = 'replase'", "replace"),
        ("max_surge = -1", "give 0 or more"),
        ("max_surge = '101%'", "give 0 or more"),
    ] {
        validate(keys).exits(2).says(&["kbuild.toml:14", words]);
    }
    let listed = |keys: &str| {
        let spec = "cluster.name = 'a'\n[pools.a]\nrole = 'plain'\nhosts.a = '192.0.2.1'\n";
        Project::new(&format!("{spec}{keys}")).kbuild(&["validate"])
    };
    listed("max_surge = 1").exits(2).says(&["scaling group"]);
    listed("update = 'replace'")
        .exits(2)
        .says(&["cannot replace"]);
    assert!(
        !listed("update = 'in-place'")
            .ok()
            .stderr
            .contains("warning")
    );
}

#[test]
fn offline_leaves_aws_alone() {
    let project = project(WEB);
    (project.kbuild(&["plan", "--offline"]).ok()).says(&["scaling groups are left out"]);
    let delete = project.kbuild(&["machines", "delete", "i-0123abcd", "--offline", "--yes"]);
    delete.exits(2).says(&["needs AWS"]);
    (project.kbuild(&["machines", "apply"]).exits(2)).says(&["render terraform"]);
}

#[test]
#[ignore = "needs tests/run"]
fn a_new_image_replaces_each_instance_beside_a_spare_and_a_new_config_none() {
    let mut cloud = web("", 2);
    let old = cloud.running(OLD);
    assert_eq!(cloud.kbuild(&["wait"]).ok().text(), "2 hosts converged.\n");

    cloud.project.edit("'one'", "'two'");
    let changed = cloud.live(&["reapply", "--json"]).ok().json();
    assert_eq!(changed["hosts"][0]["action"], "write");
    assert_eq!(cloud.running("*"), old);

    cloud.new_template(GROUP, NEW, "");
    let causes = json!([format!("image {OLD} → {NEW}")]);
    let expected = old.iter().map(|id| (id.clone(), causes.clone()));
    assert_eq!(cloud.to_replace(), expected.collect());
    let hosts = cloud.kbuild(&["hosts", "--json"]).ok().json();
    assert_eq!(hosts["hosts"][1]["instance"]["state"], "out-of-date");
    let status = cloud.kbuild(&["status"]).ok().text();
    assert!(
        status.contains("wants 2; 0 current, 2 out-of-date"),
        "{status}"
    );

    let ran = cloud.live(&["reapply"]).ok();
    for id in &old {
        let expected = [
            "detaching",
            "waiting for its successor",
            "terminating",
            "done",
        ];
        assert_eq!(steps(&ran.stderr, id), expected);
    }
    assert_eq!(cloud.crowds, [3, 3]);
    assert_eq!((cloud.running(NEW).len(), cloud.running("*").len()), (2, 2));
    cloud.kbuild(&["plan", "--exit-code"]).ok();
    let status = cloud.kbuild(&["status", "--json"]).ok().json();
    assert_eq!(
        (&status["pools"][0]["nodes"], &status["pools"][0]["gone"]),
        (&json!(2), &json!(0))
    );
}

#[test]
#[ignore = "needs tests/run"]
fn what_kops_left_under_the_same_name_is_never_ended() {
    let mut cloud = web("", 1);
    let started = cloud.ec2(&format!("RunInstances&ImageId={OLD}&MinCount=1&MaxCount=1"));
    let stray = &fixture::texts(&started, "instanceId")[0];
    cloud.ec2(&format!(
        "CreateTags&ResourceId.1={stray}&Tag.1.Key=kops.k8s.io/detached-from-asg&Tag.1.Value={GROUP}"
    ));
    assert!(cloud.to_replace().is_empty());

    let old = cloud.running("*");
    cloud.ec2(&format!(
        "CreateLaunchTemplateVersion&LaunchTemplateName={GROUP}&LaunchTemplateData.ImageId={NEW}"
    ));
    let ran = cloud.live(&["reapply"]).exits(1);
    let said = ran.text() + &ran.stderr;
    assert!(said.contains("is not kbuild's"), "{said}");
    assert_eq!(cloud.running("*"), old);
}
