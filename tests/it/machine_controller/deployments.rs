//! Importing MachineDeployments.

use kbuild::provider::machine_controller::{ROUTE, is_credential};
use serde_json::{Value, json};

use super::{config, differences, every_platform, imported, refusal};
use crate::generated::SSH_KEY;
use crate::support::assert_holds;

const CONFIG: &str = "/spec/template/spec/providerSpec/value";

/// With all that the server, the webhooks and the controllers add to what KubeOne sent.
fn live() -> Value {
    let labels = json!({ "workerset": "shop-pool1", "tier": "web" });
    let cloud = json!({
        "accessKeyId": "", "secretAccessKey": "", "assumeRoleARN": "", "assumeRoleExternalID": "",
        "region": { "value": "eu-west-3" }, "availabilityZone": "eu-west-3a", "vpcId": "vpc-1", "subnetId": "subnet-1",
        "securityGroupIDs": ["sg-1"], "instanceProfile": "host", "instanceType": "t3.medium", "ami": "",
        "diskSize": 50, "diskType": "gp2", "ebsVolumeEncrypted": null, "assignPublicIP": true,
        "tags": { "kubernetes.io/cluster/shop": "shared" },
    });
    let config = json!({
        "caPublicKey": "", "cloudProvider": "aws", "cloudProviderSpec": cloud,
        "network": { "cidr": "", "gateway": "", "dns": { "servers": null }, "ipFamily": "IPv4+IPv6" },
        "operatingSystem": "ubuntu", "operatingSystemSpec": { "distUpgradeOnBoot": false },
        "sshPublicKeys": [format!("{SSH_KEY}\n")],
    });
    json!({
        "apiVersion": "cluster.k8s.io/v1alpha1",
        "kind": "MachineDeployment",
        "metadata": {
            "name": "shop-pool1", "namespace": "kube-system", "uid": "1", "resourceVersion": "7", "generation": 3,
            "creationTimestamp": "2026-01-01T00:00:00Z", "finalizers": ["foregroundDeletion"],
            "managedFields": [{ "manager": "kubeone", "fieldsV1": { "f:spec": {} } }],
            "annotations": {
                "cluster.k8s.io/cluster-api-autoscaler-node-group-min-size": "1",
                "cluster.k8s.io/cluster-api-autoscaler-node-group-max-size": "9",
                "k8c.io/operating-system-profile": "osp-ubuntu",
                "kubectl.kubernetes.io/last-applied-configuration": "{\"token\":\"hunter2\"}",
                "machinedeployment.clusters.k8s.io/revision": "3",
                "v1.kubelet-config.machine-controller.kubermatic.io/MaxPods": "64",
            },
        },
        "spec": {
            "replicas": 4, "minReadySeconds": 0, "progressDeadlineSeconds": 600, "revisionHistoryLimit": 1,
            "selector": { "matchLabels": { "workerset": "shop-pool1" } },
            "strategy": { "type": "RollingUpdate", "rollingUpdate": { "maxSurge": 0, "maxUnavailable": 1 } },
            "template": {
                "metadata": { "creationTimestamp": null, "namespace": "kube-system", "labels": labels },
                "spec": {
                    "metadata": { "creationTimestamp": null, "labels": labels },
                    "providerSpec": { "value": config },
                    "versions": { "kubelet": "1.33.4" },
                },
            },
        },
        "status": { "replicas": 4, "observedGeneration": 3 },
    })
}

#[test]
fn a_live_object_loses_nothing_and_keeps_its_template() {
    let mut live = live();
    let set = json!({
        "apiVersion": "cluster.k8s.io/v1alpha1", "kind": "MachineSet",
        "metadata": { "name": "shop-pool1-5d", "ownerReferences": [{ "name": "shop-pool1" }] }, "spec": { "replicas": 4 },
    });
    let imported = imported(&[&json!({ "kind": "List", "items": [live, set] }).to_string()]);
    assert_eq!(imported.notes, "");
    assert_holds(
        &imported.spec,
        &[
            "name = \"shop\"",
            "[pools.shop-pool1]",
            "min = 1, max = 9, start = 4",
        ],
    );
    for noise in ["selector", "revision", "600", "cluster_tag", "hunter2"] {
        assert!(!imported.spec.contains(noise), "{}", imported.spec);
    }
    live.pointer_mut(CONFIG).unwrap()["cloudProviderSpec"]["region"] = json!("eu-west-3");
    let [before, after] = [&live, &imported.objects[0]].map(|it| &it["spec"]);
    assert_eq!(
        differences(before, after),
        ["/progressDeadlineSeconds", "/revisionHistoryLimit"]
    );
}

#[test]
fn no_credential_is_copied_or_shown() {
    for (mut object, provider) in every_platform().into_iter().zip(ROUTE.providers) {
        let paths = Vec::from_iter(
            provider
                .machine
                .iter()
                .filter(|it| is_credential(it))
                .map(|it| it.path),
        );
        let reference = json!({ "namespace": "kube-system", "name": "cloud", "key": "a" });
        for value in [
            json!("hunter2"),
            json!({ "value": "hunter2" }),
            json!({ "value": "hunter2", "secretKeyRef": reference }),
        ] {
            let given = object.pointer_mut(CONFIG).unwrap();
            paths
                .iter()
                .for_each(|path| given["cloudProviderSpec"][path] = value.clone());
            given["overwriteCloudConfig"] = json!("[Global]\napplication-key = hunter2\n");
            given["operatingSystemSpec"] = json!({ "rhelActivationKey": "hunter2" });

            let imported = imported(&[&object.to_string()]);
            assert_holds(&imported.notes, &paths);
            assert_holds(
                &imported.notes,
                &["overwriteCloudConfig", "rhelActivationKey"],
            );
            let kept = &config(&imported.objects[0])["cloudProviderSpec"][paths[0]];
            assert_eq!(kept.get("secretKeyRef"), value.get("secretKeyRef"));
            let said = imported.spec + &imported.notes;
            assert!(!said.contains("hunter2"), "{said}");
        }
    }
}

#[test]
fn faults_and_losses_are_named() {
    let with = |pointer: &str, key: &str, value: Value| {
        let mut object = live();
        object.pointer_mut(pointer).unwrap()[key] = value;
        object.to_string()
    };
    let cloud = &format!("{CONFIG}/cloudProviderSpec");
    for (text, words) in [
        (
            with(CONFIG, "cloudProvider", json!("linode")),
            "no provider for linode",
        ),
        (
            with(CONFIG, "operatingSystem", json!("<< OS_NAME >>")),
            "<< OS_NAME >>",
        ),
        (
            with(cloud, "instanceType", json!("<< TYPE >>")),
            "<< TYPE >>",
        ),
        (
            with(cloud, "diskType", json!("gp9")),
            "cloudProviderSpec.diskType",
        ),
        (with("/spec", "replicas", json!(-1)), "negative"),
        (
            with("/spec/template/spec", "versions", json!({})),
            "versions.kubelet",
        ),
    ] {
        assert_holds(&refusal(&[&text]), &[words]);
    }
    let profile = "k8c.io/operating-system-profile";
    for (text, words) in [
        (
            with(cloud, "subnetId", json!("<< SUBNET >>")),
            "subnetId: left out",
        ),
        (
            with(cloud, "subnetIds", json!("a")),
            "if `subnetId` is meant",
        ),
        (
            with("/spec/template/spec/versions", "kubelet", json!("v1.33.4")),
            "replace the machines",
        ),
        (
            with(
                "/metadata/annotations",
                profile,
                json!("kbuild-writes-the-user-data"),
            ),
            "runs a kbuild image",
        ),
    ] {
        assert_holds(
            &imported(&[&text.replace("\"subnetId\":\"subnet-1\",", "")]).notes,
            &[words],
        );
    }
    let taints = ["b", "a"].map(|key| json!({ "key": key, "effect": "NoSchedule" }));
    let unsorted = with("/spec/template/spec", "taints", json!(taints));
    assert_holds(&imported(&[&unsorted]).notes, &["order of their keys"]);
    let elsewhere = with("/metadata", "namespace", json!("other"));
    assert_holds(
        &imported(&[&live().to_string(), &elsewhere]).notes,
        &["a spec of its own"],
    );
}
