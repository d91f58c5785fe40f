//! The MachineDeployments that a spec gives.

use base64::prelude::{BASE64_STANDARD, Engine};
use kbuild::provider::machine_controller::ROUTE;
use kbuild::provider::{Key, Kind};
use kbuild::render::objects::{Hidden, Inputs, Object, Part};
use serde_json::{Value, json};

use super::{bodies, cluster, config, spec};
use crate::generated::SSH_KEY;
use crate::images::EXAMPLE;
use crate::support::Project;

#[test]
fn a_pool_on_a_stock_image_is_one_machine_deployment() {
    let pool = format!(
        r#"
count = {{ min = 1, max = 5, start = 2 }}
labels = {{ tier = "batch" }}
taints = ["dedicated=batch:NoSchedule", "spot:NoExecute"]
kubelet.container-log-max-size = "50Mi"
kubelet.kube-reserved = ["cpu=200m", "memory=1Gi"]
machines.os_options.upgrade_on_boot = true
machines.node_annotations.owner = "no"
aws.image = "ami-1"
aws.spot = true
aws.secret_access_key.secret = {{ name = "aws", key = "secret" }}
aws.subnet.config_map = {{ name = "net", key = "subnet", namespace = "infra" }}

[ssh]
authorized_keys = ["{SSH_KEY}"]"#
    );
    let project = Project::new(&spec("aws", &pool));
    let ran = project.kbuild(&["render", "machine-controller"]).ok();
    let rendered: Vec<Value> = serde_saphyr::from_multiple(&ran.text()).unwrap();

    let kubelet = "v1.kubelet-config.machine-controller.kubermatic.io";
    let (size, reserved) = (
        format!("{kubelet}/ContainerLogMaxSize"),
        format!("{kubelet}/KubeReserved"),
    );
    let labels = json!({ "tier": "batch", "workerset": "workers" });
    let cloud = json!({
        "ami": "ami-1", "region": "eu-west-1", "availabilityZone": "eu-west-1a", "vpcId": "vpc-1",
        "instanceType": "t3.medium", "diskSize": 50, "securityGroupIDs": ["sg-1"], "instanceProfile": "nodes",
        "isSpotInstance": true, "spotInstanceConfig": {},
        "tags": { "kubernetes.io/cluster/demo": "shared" },
        "secretAccessKey": { "secretKeyRef": { "namespace": "kube-system", "name": "aws", "key": "secret" } },
        "subnetId": { "configMapKeyRef": { "namespace": "infra", "name": "net", "key": "subnet" } },
    });
    let machine = json!({
        "metadata": { "labels": labels, "annotations": { "owner": "no" } },
        "taints": [
            { "key": "dedicated", "value": "batch", "effect": "NoSchedule" },
            { "key": "spot", "effect": "NoExecute" },
        ],
        "versions": { "kubelet": "1.34.2" },
        "providerSpec": { "value": {
            "cloudProvider": "aws", "cloudProviderSpec": cloud, "sshPublicKeys": [SSH_KEY],
            "operatingSystem": "ubuntu", "operatingSystemSpec": { "distUpgradeOnBoot": true },
        } },
    });
    let expected = json!({
        "apiVersion": "cluster.k8s.io/v1alpha1",
        "kind": "MachineDeployment",
        "metadata": {
            "name": "workers",
            "namespace": "kube-system",
            "labels": { "kbuild/cluster": "demo", "kbuild/pool": "workers" },
            "annotations": {
                "cluster.k8s.io/cluster-api-autoscaler-node-group-min-size": "1",
                "cluster.k8s.io/cluster-api-autoscaler-node-group-max-size": "5",
                &size: "50Mi", &reserved: "cpu=200m,memory=1Gi",
            },
        },
        "spec": {
            "replicas": 2,
            "minReadySeconds": 0,
            "selector": { "matchLabels": { "workerset": "workers" } },
            "strategy": { "type": "RollingUpdate", "rollingUpdate": { "maxSurge": 1, "maxUnavailable": 0 } },
            "template": {
                "metadata": {
                    "namespace": "kube-system",
                    "labels": labels,
                    "annotations": { &size: "50Mi", &reserved: "cpu=200m,memory=1Gi" },
                },
                "spec": machine,
            },
        },
    });
    assert_eq!(rendered, [expected]);
}

#[test]
fn a_static_address_is_freed_before_the_next_machine_starts() {
    let pool = r#"
vsphere.image = "flatcar"
machines.os = "flatcar"
machines.ip_family = "IPv4"
machines.static_network = { address = "192.0.2.21/24", gateway = "192.0.2.1", dns = ["192.0.2.53"] }"#;
    let group = &bodies(&cluster(&spec("vsphere", pool)))[0];
    let network = json!({
        "cidr": "192.0.2.21/24", "gateway": "192.0.2.1", "dns": { "servers": ["192.0.2.53"] }, "ipFamily": "IPv4",
    });
    assert_eq!(config(group)["network"], network);
    let pace = &group["spec"]["strategy"]["rollingUpdate"];
    assert_eq!(*pace, json!({ "maxSurge": 0, "maxUnavailable": 1 }));
}

fn on_own_image(platform: &str, pool: &str, id: &str) -> anyhow::Result<Vec<Object>> {
    let account = match platform {
        "gce" => "[providers.gce]\nproject = \"images\"\nbucket = \"uploads\"",
        "azure" => "[providers.azure]\nresource_group = \"images\"",
        _ => "",
    };
    let cluster = cluster(&spec(
        platform,
        &format!("image = \"node\"\n{pool}\n{account}"),
    ));
    let mut inputs = Inputs::of_spec(&cluster).unwrap();
    inputs.images.insert("workers", Some(id.to_owned()));
    inputs
        .image_names
        .insert("workers", "kbuild-demo-0f".to_owned());
    inputs.objects()
}

#[test]
fn each_platform_gets_its_image_in_the_form_that_the_controller_takes() {
    let (path, uuid) = (
        "projects/images/global/images/kbuild-demo-0f",
        "5f0c6a1e-3b7d-4c2a",
    );
    let resource = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/images/i";
    for (platform, id, field, expected, os) in [
        ("aws", "ami-1", "ami", "ami-1", "amzn2"),
        ("azure", resource, "imageID", resource, "ubuntu"),
        ("gce", path, "customImage", "kbuild-demo-0f", "ubuntu"),
        ("hetzner", "123", "image", "123", "ubuntu"),
        ("nutanix", uuid, "imageName", "kbuild-demo-0f", "ubuntu"),
        ("openstack", uuid, "image", "kbuild-demo-0f", "ubuntu"),
        (
            "vsphere",
            "/dc/vm/t",
            "templateVMName",
            "/dc/vm/t",
            "ubuntu",
        ),
    ] {
        let objects = on_own_image(platform, "", id).unwrap();
        let config = config(&objects[0].body);
        assert_eq!(config["cloudProviderSpec"][field], expected, "{platform}");
        assert_eq!(config["operatingSystem"], os, "{platform}");
    }
    let refusal = on_own_image("gce", "gce.project = \"apps\"", path).unwrap_err();
    assert!(
        refusal
            .to_string()
            .contains("cannot take its image from images"),
        "{refusal}"
    );
}

#[test]
fn kbuild_supplies_the_user_data_of_its_own_images() {
    let objects = on_own_image("hetzner", "machines.name = \"old.name\"", "123").unwrap();
    let [group, secret] = &objects[..] else {
        panic!("{objects:#?}");
    };
    let profile = &group.body["metadata"]["annotations"]["k8c.io/operating-system-profile"];
    assert_eq!(profile, "kbuild-writes-the-user-data");
    assert_eq!(secret.part, Part::UserData);
    assert_eq!(secret.name(), "old.name-kube-system-bootstrap-config");
    let metadata = &secret.body["metadata"];
    assert_eq!(metadata["namespace"], "cloud-init-settings");
    assert_eq!(
        metadata["annotations"]["k8c.io/machine-deployment-revision"],
        "1"
    );
    assert_eq!(
        secret.hidden["cloud-config"],
        Hidden::CloudInit("workers".parse().unwrap())
    );
}

#[test]
#[ignore = "needs tests/run"]
fn a_published_image_and_its_user_data_reach_the_controller() {
    let project = EXAMPLE.warm_checkout();
    let more = r#"
[machines]
controller = "machine-controller"

[pull]
url = "s3://fleet/demo"

[pools.cloud]
role = "worker"
image = "node"
count = { min = 1, max = 3 }
hetzner.instance_type = "cx22"
"#;
    project.write("kbuild.toml", project.read("kbuild.toml") + more);
    let render = |more: &[&str]| {
        project.kbuild(&[&["render", "machine-controller", "--json"], more].concat())
    };
    render(&[]).exits(1).says(&["--record hetzner="]);
    project
        .kbuild(&["images", "--ids-only", "--record", "hetzner=4711"])
        .ok();

    let public = render(&[]).ok().json();
    assert_eq!(public["items"].as_array().unwrap().len(), 1);
    assert_eq!(
        config(&public["items"][0])["cloudProviderSpec"]["image"],
        "4711"
    );
    let secret = render(&["--reveal"]).ok().json()["items"][1].take();
    let user_data = BASE64_STANDARD.decode(secret["data"]["cloud-config"].as_str().unwrap());
    let shown = project
        .kbuild(&["show", "--reveal", "cloud-init/cloud"])
        .ok();
    assert_eq!(String::from_utf8(user_data.unwrap()).unwrap(), shown.text());
}

#[test]
fn what_the_agent_changes_in_place_replaces_no_machine() {
    let config = format!(
        "labels.tier = \"batch\"\ntaints = [\"a:NoSchedule\"]\nkubelet.max-pods = 9\n\
         files.\"/etc/motd\".text = \"hello\"\n[ssh]\nauthorized_keys = [\"{SSH_KEY}\"]"
    );
    let [before, after] = ["", &config].map(|pool| on_own_image("hetzner", pool, "123").unwrap());
    assert_eq!(before, after);
}

#[test]
fn the_manual_names_every_key() {
    fn names(keys: &[Key], kinds: &[Kind], found: &mut Vec<&'static str>) {
        found.extend(keys.iter().map(|key| key.name));
        for kind in keys.iter().map(|key| &key.kind).chain(kinds) {
            match kind {
                Kind::Table(keys) => names(keys, &[], found),
                Kind::Any(kinds) => names(&[], kinds, found),
                Kind::List(kind) => names(&[], &[**kind], found),
                _ => {}
            }
        }
    }
    let manual = include_str!("../../../docs/machine-controller.md");
    let section = |title: &str| {
        let mut sections = manual.split("\n#");
        let is_it = |text: &&str| text.lines().next().is_some_and(|it| it.contains(title));
        sections
            .find(is_it)
            .unwrap_or_else(|| panic!("no section for {title}"))
    };
    let platforms = ROUTE
        .providers
        .iter()
        .map(|it| (format!("`{}`", it.platform), it.machine));
    for (title, keys) in platforms.chain([("`[pools.NAME.machines]`".to_owned(), ROUTE.pool)]) {
        let (text, mut found) = (
            [section(&title), section("References")].concat(),
            Vec::new(),
        );
        names(keys, &[], &mut found);
        found.retain(|name| !text.contains(&format!("`{name}`")));
        assert!(found.is_empty(), "{title} lacks {found:?}");
    }
}
