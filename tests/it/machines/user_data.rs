//! The user data that kbuild gives a controller's machines.

use serde_json::json;

use super::site::Site;
use crate::api_server::ApiServer;
use crate::images::EXAMPLE;
use crate::support::assert_holds;

const MORE: &str = r#"
[machines]
controller = "machine-controller"
namespace = "own"

[pull]
url = "s3://fleet/demo"

[pools.cloud]
role = "worker"
image = "node"
count = 1
hetzner.instance_type = "cx22"
"#;
const NAME: &str = "cloud-own-bootstrap-config";

pub fn it_follows_its_groups_revision(api: &ApiServer) {
    let project = EXAMPLE.warm_checkout();
    project.write("kbuild.toml", project.read("kbuild.toml") + MORE);
    let (site, shared) = (
        Site::of(api, "own", project),
        Site::new(api, "cloud-init-settings", ""),
    );
    let stamp = || {
        shared.get("Secret", NAME)["metadata"]["annotations"]["k8c.io/machine-deployment-revision"]
            .take()
    };
    let start_set = |name: &str, revision: &str| {
        site.add_set("cloud", name);
        let annotations = json!({"machinedeployment.clusters.k8s.io/revision": revision});
        site.patch(
            "MachineSet",
            name,
            json!({"metadata": {"annotations": annotations}}),
        );
    };
    site.changes_nothing("machines apply")
        .exits(1)
        .says(&["has no image ID"]);
    site.run("images --ids-only --record hetzner=4711").ok();

    // As operating-system-manager leaves it.
    let mut old = shared.object("Secret", NAME);
    (old["immutable"], old["data"]) = (json!(true), json!({"cloud-config": "b2xk"}));
    api.validate(&old).unwrap();
    api.apply(&old);
    assert!(site.apply("").contains(&"recreate Secret cloud".into()));
    assert_eq!(stamp(), "1");
    start_set("first", "1");
    site.assert_settled();

    site.project.edit("cx22", "cx32");
    assert_eq!(
        site.apply(""),
        ["update MachineDeployment cloud", "update Secret cloud"]
    );
    assert_eq!(stamp(), "2");
    site.assert_settled();
    start_set("second", "2");
    site.assert_settled();

    // The first set is used again, under a new number.
    site.project.edit("cx32", "cx22");
    site.apply("");
    assert_eq!(stamp(), "3");
    start_set("first", "7");
    let late = site
        .run("machines wait --for machines --timeout 1s")
        .exits(1);
    assert_holds(&late.stderr, &["no user data for revision 7"]);
    assert_eq!(site.apply(""), ["update Secret cloud"]);
    assert_eq!(stamp(), "7");

    site.run("machines destroy --yes").ok();
    assert_eq!(shared.names("Secret"), [""; 0]);
}
