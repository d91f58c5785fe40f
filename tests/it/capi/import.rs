//! From Cluster API's objects to a spec.

use kbuild::import::{self, Outcome, Severity, Source};
use kbuild::render::objects::Object;
use kbuild::render::yaml;
use serde_json::{Value, json};

use super::{PLATFORMS, body, everything, least, named, objects, with};
use crate::generated;

/// As `render capi` prints them, with no Secret.
fn printed(objects: Vec<Object>) -> Vec<Value> {
    let open = objects.into_iter().filter(|it| it.kind() != "Secret");
    open.map(|object| object.body).collect()
}

fn imported(text: &str) -> Outcome {
    import::run(&[Source::new("in.yaml", text)], None)
}

fn notes(outcome: &Outcome, severity: Severity) -> Vec<String> {
    let chosen = outcome.notes.iter().filter(|it| it.severity == severity);
    chosen.map(ToString::to_string).collect()
}

#[track_caller]
fn rendered(outcome: &Outcome) -> Vec<Object> {
    let cluster = outcome.cluster.as_ref();
    generated::objects(cluster.unwrap_or_else(|| panic!("{:#?}", notes(outcome, Severity::Error))))
}

fn difference(path: &str, old: &Value, new: &Value) -> Option<String> {
    let inner = match (old, new) {
        (Value::Object(a), Value::Object(b)) => (a.keys().chain(b.keys()))
            .find_map(|key| difference(&format!("{path}.{key}"), &old[key], &new[key])),
        (Value::Array(a), Value::Array(b)) => (a.iter().zip(b).enumerate())
            .find_map(|(at, (a, b))| difference(&format!("{path}[{at}]"), a, b)),
        _ => None,
    };
    inner.or_else(|| (old != new).then(|| format!("{path} was {old}, and is {new}")))
}

/// Gives the imported spec.
#[track_caller]
pub fn assert_stable(spec: &Value) -> String {
    let first = printed(objects(spec));
    let outcome = imported(&yaml::documents(&first));
    let second = printed(rendered(&outcome));
    assert_eq!(notes(&outcome, Severity::Loss), [""; 0]);
    // A name follows what is in `spec`, which says more.
    let specs = |all: &[Value]| Value::from_iter(all.iter().map(|it| it["spec"].clone()));
    let found = difference("spec", &specs(&first), &specs(&second));
    let found = found.or_else(|| difference("", &json!(first), &json!(second)));
    assert_eq!(found, None);
    outcome.spec.unwrap()
}

#[test]
fn every_feature_comes_back_as_its_key() {
    for platform in PLATFORMS {
        let spec = with(
            everything(platform),
            &json!({"kubernetes": {"manifests": null}}),
        );
        let text = assert_stable(&spec);
        let again: Value = toml::from_str(&text).unwrap();
        for pointer in [
            "/kubernetes/registry_mirrors",
            "/kubernetes/oidc/groups_prefix",
            "/kubernetes/proxy/https",
            "/machines/aws_iam",
            "/machines/audit_policy",
            "/pools/web/count",
            "/pools/web/labels",
            "/pools/web/machines/health_check",
        ] {
            assert_eq!(again.pointer(pointer), spec.pointer(pointer), "{text}");
        }
        assert_stable(&with(
            spec,
            &json!({"pools": {"main": null, "store": null}}),
        ));
    }
}

#[test]
fn defaults_are_not_written_out() {
    assert_stable(&least("docker"));
    for platform in ["cloudstack", "nutanix", "tinkerbell", "vsphere"] {
        let text = assert_stable(&least(platform));
        assert_eq!(
            toml::from_str::<Value>(&text).unwrap(),
            least(platform),
            "{text}"
        );
    }
}

#[test]
fn what_only_a_secret_of_kbuilds_holds_is_named_and_not_referred_to() {
    let patch = json!({"machines": {"kubelet_config": "# long\n".repeat(3000)}});
    let all = printed(objects(&with(everything("docker"), &patch)));
    let outcome = imported(&yaml::documents(&all));
    let losses = notes(&outcome, Severity::Loss).concat();
    assert!(losses.contains("declare the file") && losses.contains("kubernetes.manifests"));
    assert!(!outcome.spec.unwrap().contains("-long-"));
}

#[test]
fn an_etcd_disk_is_formatted_once() {
    let command = "echo type=83 | sfdisk /dev/vdb && mkfs -t ext4 /dev/vdb1";
    let patch = json!({"pools": {"store": {"machines": {"pre_commands": [command]}}}});
    let all = printed(objects(&with(everything("cloudstack"), &patch)));
    let again = rendered(&imported(&yaml::documents(&all)));
    let config = body(&again, "EtcdadmCluster", "store").to_string();
    assert_eq!(config.matches("mkfs").count(), 1, "{config}");
}

const FOREIGN: &str = include_str!("v1beta1.yaml");

#[test]
fn anothers_v1beta1_objects_keep_their_names_and_lose_their_credentials() {
    let outcome = imported(FOREIGN);
    let all = rendered(&outcome);
    named(&all, "VSphereCluster", "old-infra");
    named(&all, "MachineHealthCheck", "watch");
    let main = &named(&all, "KubeadmControlPlane", "old-cp").body["spec"];
    assert_eq!(
        main["machineTemplate"]["spec"]["deletion"]["nodeDrainTimeoutSeconds"],
        600
    );
    let group = &named(&all, "MachineDeployment", "old-md-0").body["spec"];
    // With another selector, it would lose the machines that it has.
    let selector = json!({"cluster.x-k8s.io/cluster-name": "old", "pool": "md-0"});
    assert_eq!(group["selector"]["matchLabels"], selector);
    assert_eq!(group["rollout"]["strategy"]["rollingUpdate"]["maxSurge"], 2);
    let machine = &body(&all, "MachineTemplate", "md-0")["spec"]["template"]["spec"];
    assert_eq!(machine["template"], "ubuntu-2204");

    let (spec, losses) = (
        outcome.spec.as_ref().unwrap(),
        notes(&outcome, Severity::Loss),
    );
    assert!(
        spec.contains("{{ ds.meta_data.hostname }}") && spec.contains("/etc/motd"),
        "{spec}"
    );
    assert!(!format!("{spec}{losses:?}").contains("hunter2") && !spec.contains("login.conf"));
    let paths = ["files[1]", "users[0].passwd", "spec.verbosity"];
    assert_eq!(losses.len(), paths.len(), "{losses:#?}");
    assert!(
        paths.iter().all(|path| losses.concat().contains(path)),
        "{losses:#?}"
    );
}

#[test]
#[rustfmt::skip]
fn what_kbuild_cannot_take_over_is_named() {
    for (old, new, cause) in [
        ("  controlPlaneRef:", "  topology: {class: quick}\n  controlPlaneRef:", "ClusterClass"),
        ("{kind: KubeadmControlPlane,", "{kind: TalosControlPlane,", "only kubeadm's"),
        ("metadata: {name: old-cp}", "metadata: {name: other}", "KubeadmControlPlane old-cp is not among the input"),
        ("VSphereMachineTemplate", "AWSMachineTemplate", "no such provider"),
        ("template: ubuntu-2204", "template: '${VSPHERE_TEMPLATE}'", "never filled in"),
    ] {
        assert!(FOREIGN.contains(old), "{old}");
        let errors = notes(&imported(&FOREIGN.replace(old, new)), Severity::Error);
        assert!(errors.concat().contains(cause), "{errors:#?}");
    }
}

mod full {
    use serde_json::{Value, json};

    use super::{FOREIGN, imported, printed, rendered};
    use crate::api_server::ApiServer;
    use crate::support::Project;

    #[test]
    #[ignore = "needs tests/run"]
    fn a_running_cluster_is_taken_over_and_not_doubled() {
        let Some(api) = ApiServer::start() else {
            return;
        };
        for object in printed(rendered(&imported(FOREIGN))) {
            // As another tool would have made it: its own names for templates, and no label of kbuild's.
            let text = object.to_string().replace("old-control-plane-", "theirs-");
            let mut object: Value = serde_json::from_str(&text).unwrap();
            object["metadata"]["labels"] = json!({});
            api.validate(&object).unwrap();
            api.apply(&object);
        }
        let groups = || {
            let lists = [
                "cluster.x-k8s.io/v1beta2/clusters",
                "cluster.x-k8s.io/v1beta2/machinedeployments",
                "cluster.x-k8s.io/v1beta2/machinehealthchecks",
                "controlplane.cluster.x-k8s.io/v1beta2/kubeadmcontrolplanes",
                "infrastructure.cluster.x-k8s.io/v1beta2/vsphereclusters",
            ];
            lists.map(|list| {
                let items = api.server.get(&format!("/apis/{list}")).unwrap()["items"].take();
                assert_eq!(items.as_array().unwrap().len(), 1, "{list}");
                items[0]["metadata"].clone()
            })
        };
        let before = groups();

        let project = Project::empty();
        let spec = api.kbuild(&project, &["import", "--live", "--strict"]).ok();
        project.write("kbuild.toml", spec.text());
        let apply = || {
            drop(
                api.kbuild(&project, &["machines", "apply", "--force", "--yes"])
                    .ok(),
            )
        };
        apply();
        for (old, new) in before.iter().zip(groups()) {
            assert_eq!(new["uid"], old["uid"]);
            assert_eq!(new["labels"]["kbuild/cluster"], "old");
        }
        assert_eq!(api.writes_during(apply), [""; 0]);
    }
}
