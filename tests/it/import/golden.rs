//! EKS Anywhere's own test cases: imported and rendered again, each agrees with its golden output.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use kbuild::import::Severity;
use serde_json::{Value, json};

use super::{documents, imported, notes, objects};
use crate::api_server::corpus;

/// Where kbuild renders another value, and why. `*` stands between the parts that a path must hold.
#[rustfmt::skip]
const DIFFERENT: Excuses = &[
    ("spec.version", "the patch version is the bundle's, and not in the config"),
    ("kube-vip.image", "the bundle's too"),
    ("nutanix*kubeconfig.hostPath.type", "kube-vip must not make an empty admin.conf"),
    ("cloudstack*etcdadmBuiltin", "it is off there only to get round an old bug"),
    ("tinkerbell-cert-san*templateOverride", "an empty workflow gives way to the usual one"),
];

/// What only the golden output has, and why.
#[rustfmt::skip]
const UNSAID: Excuses = &[
    // The bundle chooses these.
    (".imageRepository", "EKS Distro's"),
    (".imageTag", "EKS Distro's"),
    (".customImage", "EKS Distro's"),
    ("cloudInitConfig", "EKS Distro's"),
    // EKS Anywhere's own choices, which no config shows.
    ("audit-", "its audit policy"),
    ("cipher-suites", "its hardening"),
    ("cipherSuites", "its hardening"),
    ("Args.profiling", "its hardening"),
    ("Commands.", "its scripts"),
    ("tinkerbell*labels.pool", "its own label"),
    ("tinkerbell*nodeDeletionTimeoutSeconds", "its own pace"),
    ("tinkerbell*DirAvailable", "kubeadm's bootstrap provider passes over that check"),
    ("tinkerbell-aws-iam*feature-gates", "for Kubernetes 1.21 alone"),
    ("nutanix*certSANs", "loopback names, and the endpoint, which kubeadm adds"),
    ("enable-hostpath-provisioner", "meant for tests"),
    ("docker*cgroup-driver", "it depends on the image"),
    // The same, said another way or not at all.
    ("criSocket", "kubeadm's default"),
    ("Args.anonymous-auth", "kubeadm's default"),
    ("Args.read-only-port", "kubeadm's default"),
    ("taints.node-role.kubernetes.io/control-plane", "kubeadm's default"),
    ("KubeadmControlPlane*rollout.strategy", "Cluster API's default"),
    ("config_append.toml", "mirrors are in hosts.toml"),
    ("extraArgs.cloud-provider", "gone from the API server, and of no effect with no cloud controller"),
];

/// Three cases have it as their endpoint. That is their fault, so they are compared with another.
const NO_ADDRESS: &str = "0.0.0.0";

/// The same two, where the golden output itself was imported.
#[rustfmt::skip]
const OBJECTS_DIFFERENT: Excuses = &[
    ("nutanix*kube-vip.image", "the golden output has none"),
    ("nutanix*kubeconfig.hostPath.type", "kube-vip must not make an empty admin.conf"),
];

#[rustfmt::skip]
const OBJECTS_UNSAID: Excuses = &[
    ("cloudstack*preEtcdadmCommands*sfdisk", "kbuild writes its own command for the data disk"),
    ("tinkerbell*metadata.labels.pool", "a group's own labels are kbuild's"),
];

/// What kbuild renders from neither.
#[rustfmt::skip]
const NEVER_SAID: Excuses = &[
    ("TinkerbellCluster*imageLookup", "EKS Distro's"),
    ("kube-vip.yaml.content", "options that are off or usual"),
    ("annotations.*cloudstack.anywhere", "for its own reverse mapping"),
    ("nutanix*eviction-hard", "meant for Docker"),
    ("nutanix*providerID", "the controller sets it"),
    ("extraOpts", "they only put off work in mkfs"),
    ("Secret/", "credentials are never rendered"),
    ("ConfigMap/", "add-ons are packed another way"),
    ("ClusterResourceSet/", "add-ons are packed another way"),
    (".format", "Cluster API's default"),
    ("registryMirror.endpoint", "mirrors are in hosts.toml"),
    ("useExperimentalRetryJoin", "gone in v1beta2"),
    ("managedExternalEtcdRef", "only EKS Anywhere's build has it, so it is an extension"),
];

type Excuses = &'static [(&'static str, &'static str)];
type Leaves = BTreeMap<String, Value>;

/// Moves what v1beta2 keeps elsewhere. Maps of arguments are dealt with in [`flatten`].
fn to_v1beta2(object: &mut Value) {
    let moves = [
        (
            "/spec/machineTemplate",
            "infrastructureRef",
            "spec/machineTemplate/spec/infrastructureRef",
        ),
        ("/spec", "rolloutStrategy", "spec/rollout/strategy"),
        ("/spec", "strategy", "spec/rollout/strategy"),
    ];
    for (from, key, to) in moves {
        if let Some(value) = object
            .pointer_mut(from)
            .and_then(|it| it.as_object_mut()?.remove(key))
        {
            *to.split('/').fold(&mut *object, |at, part| &mut at[part]) = value;
        }
    }
}

/// Templates' names differ by design, so each stands in place of the reference to it.
fn leaves(objects: &[Value]) -> Leaves {
    let is_template = |it: &&Value| it["kind"].as_str().unwrap().ends_with("Template");
    let templates: Vec<_> = objects.iter().filter(is_template).collect();
    let mut leaves = Leaves::new();
    for object in objects.iter().filter(|it| !is_template(it)) {
        let name = [&object["kind"], &object["metadata"]["name"]].map(|it| it.as_str().unwrap());
        flatten(&name.join("/"), object, &templates, &mut leaves);
    }
    leaves
}

fn flatten(path: &str, value: &Value, templates: &[&Value], leaves: &mut Leaves) {
    let mut below =
        |key: &str, value: &Value| flatten(&format!("{path}.{key}"), value, templates, leaves);
    match value {
        Value::Object(entries) => {
            let is_meant = |it: &&&Value| {
                it["kind"] == value["kind"] && it["metadata"]["name"] == value["name"]
            };
            if let Some(template) = templates.iter().find(is_meant) {
                below("kind", &template["kind"]);
                below("annotations", &template["metadata"]["annotations"]);
                return below("template", &template["spec"]["template"]["spec"]);
            }
            for (key, item) in entries {
                match (key.as_str(), item.as_str()) {
                    ("apiVersion", Some(version)) => {
                        below("apiGroup", &json!(version.split('/').next()))
                    }
                    // v1beta2's references stay within a namespace.
                    ("namespace", _) if path.ends_with("Ref") => {}
                    _ => below(key, item),
                }
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                let name = ["name", "path", "key"]
                    .iter()
                    .find_map(|key| item[key].as_str());
                match (name, item.as_str()) {
                    (Some(name), _) if path.ends_with("Args") => below(name, &item["value"]),
                    (Some(name), _) => below(name, item),
                    // An ssh key is the same with any comment.
                    (_, Some(key)) if path.ends_with("Keys") => below(
                        &index.to_string(),
                        &json!(key.split(' ').take(2).collect::<String>()),
                    ),
                    (_, Some(text)) => below(text, &json!(true)),
                    _ => below(&index.to_string(), item),
                }
            }
        }
        Value::String(text) if text.contains('\n') => match serde_saphyr::from_str(text) {
            Ok(parsed @ Value::Object(_)) => below("yaml", &parsed),
            _ => drop(leaves.insert(path.to_owned(), value.clone())),
        },
        _ => drop(leaves.insert(path.to_owned(), value.clone())),
    }
}

/// Go's zero values say no more than a missing field.
fn is_zero(value: &Value) -> bool {
    [json!(null), json!(""), json!(0), json!(false)].contains(value)
}

#[derive(Default)]
struct Tally {
    different: Excuses,
    unsaid: Vec<(&'static str, &'static str)>,
    agreed: usize,
    faults: Vec<String>,
    excuses_used: BTreeSet<&'static str>,
}

impl Tally {
    fn compare(&mut self, case: &str, golden: &Leaves, ours: &Leaves) {
        for (path, wanted) in golden {
            let (got, place) = (ours.get(path), format!("{case}: {path}"));
            let excuses = match got {
                Some(got) if got == wanted => {
                    self.agreed += 1;
                    continue;
                }
                _ if is_zero(wanted) && got.is_none_or(is_zero) => continue,
                Some(_) => self.different,
                None => &self.unsaid,
            };
            match excuses
                .iter()
                .find(|(parts, _)| parts.split('*').all(|part| place.contains(part)))
            {
                Some((parts, _)) => drop(self.excuses_used.insert(parts)),
                None => self.faults.push(format!(
                    "{} is {wanted}, and ours {got:?}",
                    place.replace('\n', " ")
                )),
            }
        }
    }
}

/// Each case's name, config and golden output.
fn cases() -> Vec<(String, String, String)> {
    let folders = corpus()
        .into_iter()
        .flat_map(|it| fs::read_dir(it.join("eksa")).unwrap());
    let case = |folder: fs::DirEntry| {
        let read = |name| fs::read_to_string(folder.path().join(name)).ok();
        let golden = [read("expected_cp.yaml"), read("expected_md.yaml")]
            .into_iter()
            .flatten();
        let golden = golden
            .collect::<Vec<_>>()
            .join("\n---\n")
            .replace("<no value>", "unnamed")
            .replace("<placeholder>", "unnamed");
        (
            folder.file_name().into_string().unwrap(),
            read("cluster.yaml").unwrap(),
            golden,
        )
    };
    folders.flatten().map(case).collect()
}

fn golden_leaves(text: &str) -> Leaves {
    let mut golden = documents(text);
    golden.retain(Value::is_object);
    golden.iter_mut().for_each(to_v1beta2);
    leaves(&golden)
}

/// `input` picks the config or the golden output. Gives how many fields agree.
fn compare_all(
    input: fn([String; 2]) -> String,
    different: Excuses,
    unsaid: Excuses,
) -> Option<usize> {
    corpus()?;
    let mut tally = Tally {
        different,
        unsaid: [unsaid, NEVER_SAID].concat(),
        ..Tally::default()
    };
    for (name, config, golden) in cases() {
        if config.contains(NO_ADDRESS) {
            let errors = notes(
                &imported(input([config.clone(), golden.clone()])),
                Severity::Error,
            );
            assert!(errors.contains("ndpoint"), "{name}: {errors}");
        }
        let [config, golden] = [config, golden].map(|text| text.replace(NO_ADDRESS, "192.0.2.1"));
        let (before, wanted) = (tally.agreed, golden_leaves(&golden));
        tally.compare(
            &name,
            &wanted,
            &leaves(&objects(&imported(input([config, golden])))),
        );
        assert!(tally.agreed - before >= 25, "{name}");
    }
    eprintln!("{} fields agree", tally.agreed);
    assert!(tally.faults.is_empty(), "{}", tally.faults.join("\n"));
    for (parts, _) in different.iter().chain(&tally.unsaid) {
        assert!(
            tally.excuses_used.contains(parts),
            "{parts} excuses nothing"
        );
    }
    Some(tally.agreed)
}

#[test]
fn configs_render_as_eks_anywhere_renders_them() {
    let agreed = compare_all(|[config, _]| config, DIFFERENT, UNSAID);
    assert!(agreed.is_none_or(|count| count >= 1600), "{agreed:?}");
}

#[test]
fn its_objects_render_as_they_were() {
    let agreed = compare_all(|[_, golden]| golden, OBJECTS_DIFFERENT, OBJECTS_UNSAID);
    assert!(agreed.is_none_or(|count| count >= 4000), "{agreed:?}");
}
