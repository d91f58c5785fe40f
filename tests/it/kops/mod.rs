//! `kbuild import` of kOps' documents.

mod clouds;
mod fields;
mod golden;
mod hcl;

use kbuild::cluster::Cluster;
use kbuild::import::{self, Severity, Source};
use kbuild::render::terraform::{self, Inputs};
use serde_json::Value;

use crate::import::{imported, notes};
use crate::support::{Project, assert_holds, edited};

/// A cluster of which everything can be carried over. It ends in the spec of the group `web`.
const AWS: &str = include_str!("aws.yaml");
const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIBhuFRPqVLUpH2HXYoMqcWDJYE3ltJYcxaAzXJSM9nWu me@example.org";

/// [`AWS`], with more lines in the Cluster's spec and in that of `web`.
fn with(cluster: &str, group: &str) -> String {
    let indented = |text: &str| String::from_iter(text.lines().map(|it| format!("  {it}\n")));
    edited(AWS, "spec:\n", &format!("spec:\n{}", indented(cluster))) + &indented(group)
}

/// The spec as values, and its losses.
#[track_caller]
fn spec_and_losses(input: &str) -> (Value, String) {
    let outcome = imported(input);
    let spec =
        (outcome.spec.as_ref()).unwrap_or_else(|| panic!("{}", notes(&outcome, Severity::Error)));
    rendered(outcome.cluster.as_ref().unwrap());
    (
        toml::from_str(spec).unwrap(),
        notes(&outcome, Severity::Loss),
    )
}

/// Nothing is lost, and the spec has all that `expected` has.
#[track_caller]
fn assert_carries(input: &str, expected: &str) {
    let (spec, losses) = spec_and_losses(input);
    assert_eq!(losses, "");
    assert_within(&toml::from_str(expected).unwrap(), &spec, "");
}

#[track_caller]
fn assert_within(part: &Value, whole: &Value, path: &str) {
    match part.as_object().filter(|it| !it.is_empty()) {
        Some(table) => {
            for (key, value) in table {
                assert!(whole.get(key).is_some(), "no {path}.{key} in {whole}");
                assert_within(value, &whole[key], &format!("{path}.{key}"));
            }
        }
        None => assert_eq!(whole, part, "at {path}"),
    }
}

/// With a stand-in for the user data, which takes keys and an agent.
fn rendered(cluster: &Cluster) -> String {
    let mut inputs = Inputs::default();
    for (name, pool) in &cluster.pools {
        let stock = pool.placement.as_ref().and_then(|it| it.stock.as_deref());
        inputs
            .images
            .insert(name.clone(), stock.unwrap().to_owned());
        inputs
            .user_data
            .insert(name.clone(), "#cloud-config\n".into());
    }
    let stack = terraform::whole(cluster, cluster.cloud.as_ref().unwrap(), &inputs);
    stack.unwrap().text().unwrap()
}

#[test]
fn the_command_prints_a_spec_that_validates() {
    let project = Project::empty();
    project.write("cluster.yaml", AWS);
    project.write("id.pub", format!("\u{feff}{KEY}\r\n"));
    let spec = project
        .kbuild(&["import", "--strict", "cluster.yaml", "id.pub"])
        .ok()
        .text();
    assert_eq!(spec, include_str!("aws.toml"));
    project.write("kbuild.toml", spec);
    project.kbuild(&["validate"]).ok();
}

#[test]
fn the_key_may_be_a_credential_object_and_never_a_private_one() {
    let head =
        "---\napiVersion: kops.k8s.io/v1alpha2\nkind: SSHCredential\nmetadata: {name: admin}";
    let input = format!("{AWS}{head}\nspec:\n  publicKey: |\n    {KEY}\n");
    assert_carries(&input, &format!("ssh.authorized_keys = ['{KEY}']"));

    let remarks = |input| notes(&imported(input), Severity::Remark);
    assert!(remarks(AWS).contains("no ssh public key") && !remarks(&input).contains("ssh"));

    let private =
        "-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2\n-----END OPENSSH PRIVATE KEY-----\n";
    let outcome = import::run(
        &[Source::new("in.yaml", AWS), Source::new("id", private)],
        None,
    );
    let said = notes(&outcome, Severity::Error);
    assert_holds(&said, &["id:1", "private key", "`.pub`"]);
    assert!(!said.contains("hunter2"));
}

#[test]
fn of_several_clusters_one_is_taken_with_its_own_groups() {
    let other = AWS
        .replace("shop.", "blog.")
        .replace("maxSize: 6", "maxSize: 9");
    let sources = [Source::new("in.yaml", format!("{AWS}---\n{other}"))];
    assert_holds(
        &notes(&import::run(&sources, None), Severity::Error),
        &["2 clusters", "--cluster"],
    );
    for (name, most) in [
        ("shop.example.org", "max = 6"),
        ("blog.example.org", "max = 9"),
    ] {
        let outcome = import::run(&sources, Some(name));
        assert_eq!(notes(&outcome, Severity::Loss), "");
        assert_holds(&outcome.spec.unwrap(), &[name, most]);
    }
}

#[test]
fn a_fault_is_named_at_its_field() {
    let (cluster, groups) = AWS.split_once("---\n").unwrap();
    let cases = [
        (
            "cloudProvider: aws",
            "cloudProvider: alicloud",
            "in.yaml:8",
            "no such cloud",
        ),
        (
            "v1alpha2",
            "v1alpha1",
            "apiVersion",
            "only kops.k8s.io/v1alpha2",
        ),
        (
            "1.34.1",
            "https://ci.example/v1.34.1",
            "kubernetesVersion",
            "not a URL",
        ),
        (
            "1.34.1",
            "'{{ .version }}'",
            "kubernetesVersion",
            "template",
        ),
        ("role: Node", "role: Worker", "web spec.role", "no role"),
        (
            "[eu-west-1a]",
            "[eu-west-1c]",
            "spec.subnets[0]",
            "not a subnet",
        ),
        (
            "[eu-west-1a]",
            "[eu-west-1a, eu-west-1b]",
            "control-a spec.subnets",
            "one zone",
        ),
        (
            "Group: control-a",
            "Group: web",
            "instanceGroup",
            "role Master",
        ),
        (
            "zone: eu-west-1b",
            "zone: us-east-1b",
            "subnets[1].zone",
            "one region",
        ),
        ("10.8.64.0/19", "10.8.64.0", "subnets[1].cidr", "10.8.64.0"),
        ("type: Public", "type: Open", "subnets[0].type", "no type"),
        ("minSize: 1", "minSize: 7", "maxSize", "below `minSize`"),
        ("minSize: 1", "taints: [gpu]", "taints[0]", "not a taint"),
        (
            "minSize: 1",
            "maxInstanceLifetime: 2d",
            "maxInstanceLifetime",
            "no duration",
        ),
        (groups, "", "Cluster/shop", "give the InstanceGroups"),
        (cluster, "", "InstanceGroup/control-a", "no Cluster"),
    ];
    for (old, new, place, cause) in cases {
        let outcome = imported(edited(AWS, old, new));
        assert_holds(&notes(&outcome, Severity::Error), &[place, cause]);
        assert!(outcome.spec.is_none());
    }
}

#[test]
fn what_is_left_behind_is_named_and_no_secret_is_printed() {
    let cluster = "certManager: {enabled: true}
gossipConfig: {secret: hunter2}
egressProxy: {httpProxy: {host: proxy.example.org, port: 3128, user: me, password: hunter2}}
fileAssets: [{name: login, content: 'password: hunter2'}]
kubeAPIServer: {insecurePort: 8080, laterField: 1}
cloudConfig: {vSpherePassword: hunter2}
laterField: {a: 1}";
    let group = "instanceMetadata: {httpTokens: optional}
suspendProcesses: [Launch]
maxInstanceLifetime: 2h
cloudLabels: {KubernetesCluster: other, team: web}
hooks: [{execContainer: {image: a, environment: {API_TOKEN: hunter2}}}]";
    let (spec, losses) = spec_and_losses(&with(cluster, group));
    let paths = "certManager gossipConfig.secret httpProxy.password fileAssets[0] insecurePort \
        kubeAPIServer.laterField spec.laterField cloudConfig httpTokens suspendProcesses[0] \
        maxInstanceLifetime cloudLabels.KubernetesCluster API_TOKEN";
    assert_holds(&losses, &Vec::from_iter(paths.split(' ')));
    assert!(!format!("{spec}{losses}").contains("hunter2"));
    assert_eq!(
        spec["pools"]["web"]["aws"]["tags"],
        serde_json::json!({ "team": "web" })
    );
}

#[test]
fn what_only_kops_could_look_up_gets_a_stand_in_and_a_warning() {
    let input = with("networkID: vpc-0a", "")
        .replace("s3://shop-state", "memfs://tests")
        .replace("cidr: 10.8.32.0/19", "id: subnet-0a")
        .replace("  image: ami-0123456789abcdef1\n", "");
    let (spec, losses) = spec_and_losses(&input);
    assert_holds(
        &losses,
        &["spec.configBase", "subnets[0].cidr", "web spec.image"],
    );
    assert_eq!(losses.matches("stand-in").count(), 3, "{losses}");
    assert_eq!(
        spec["pull"]["url"],
        "s3://YOUR-BUCKET/kbuild/shop.example.org"
    );
}
