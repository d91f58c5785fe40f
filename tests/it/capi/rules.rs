//! Specs that Cluster API or its machines would refuse, and where each is told so.

use serde_json::{Value, json};

use super::{PLATFORMS, least, parse, with};

#[track_caller]
fn objects_to(platform: &str, patch: &Value, key: &str, cause: &str) {
    let found = parse(&with(least(platform), patch)).diagnostics;
    let is_told = found
        .iter()
        .any(|it| it.key == key && it.cause.contains(cause));
    assert!(is_told, "no {cause:?} at {key} in {found:#?}");
}

#[test]
fn the_least_specs_get_no_warning() {
    for platform in PLATFORMS {
        let found = parse(&least(platform)).diagnostics;
        assert!(found.is_empty(), "{found:#?}");
    }
}

#[test]
#[rustfmt::skip]
fn pools_that_make_no_cluster_are_refused() {
    let main = |patch| json!({"pools": {"main": patch}});
    let web = |patch| json!({"pools": {"web": patch}});
    for (patch, key, cause) in [
        (main(json!({"count": 2})), "pools.main.count", "quorum"),
        (main(json!({"count": 0})), "pools.main.count", "quorum"),
        (main(json!({"count": {"min": 1, "max": 3}})), "pools.main.count", "autoscaler"),
        (main(json!({"machines": {"max_surge": 2}})), "pools.main.machines.max_surge", "0 or 1"),
        (main(json!({"count": 1, "machines": {"max_surge": 0}})), "pools.main.machines.max_surge", "fewer than 3"),
        (main(json!({"role": "etcd"})), "machines", "no control plane"),
        (web(json!({"role": "control-plane"})), "pools.web", "only one"),
        (web(json!({"role": "etcd", "count": 4})), "pools.web.count", "quorum"),
        (web(json!({"role": "etcd", "etcd": {"name": "x"}})), "pools.web.etcd.name", "no flag"),
        (web(json!({"vsphere": null, "docker": {}})), "pools.web", "cannot span"),
        (web(json!({"vsphere": {"image": null}})), "pools.web", "no image"),
        (web(json!({"machines": {"name": "w.".repeat(32) + "w"}})), "pools.web.machines.name", "longer than 63"),
        (web(json!({"machines": {"max_surge": "0%"}})), "pools.web.machines.max_surge", "none can be replaced"),
        (web(json!({"labels": {"kubernetes.io/role": "web"}})), "pools.web.labels.\"kubernetes.io/role\"", "neither"),
        (web(json!({"kube_proxy": {"v": 2}})), "pools.web.kube_proxy", "no flags"),
        (web(json!({"machines": {"bootstrap_files": [{"path": "/a", "secret": "b"}]}})), "pools.web.machines.bootstrap_files", "together"),
        (json!({"pools": {"own": {"role": "etcd", "hosts": {"a": "192.0.2.4"}}}}), "pools.own", "cannot join"),
        (web(json!({"machines": {"bootstrap_files": [{"path": "/a", "content": "a!", "encoding": "base64"}]}})), "pools.web.machines.bootstrap_files", "not in base64"),
        (web(json!({"machines": {"health_check": {"startup_timeout": "29s"}}})), "pools.web.machines.health_check.startup_timeout", "too short"),
        (json!({"machines": {"renew_certificates_days": 365}}), "machines.renew_certificates_days", "365"),
        (json!({"machines": {"dns_image": {"tag": "latest"}}}), "machines.dns_image.tag", "version"),
        (json!({"machines": {"etcd_image": {"tag": "3.6.4+a"}}}), "machines.etcd_image.tag", "tag"),
        (json!({"cluster": {"endpoint": null}}), "cluster", "needs `endpoint`"),
        (json!({"kubernetes": {"pod_network": null}}), "machines.controller", "no pod network"),
        (json!({"machines": {"aws_iam": {"region": "r", "backends": ["MountedFile"]}}}), "machines.aws_iam.backends", "no mappings"),
        (json!({"machines": {"etcd_endpoints": ["https://e"]}, "pools": {"web": {"role": "etcd"}}}), "machines.etcd_endpoints", "already"),
        (json!({"machines": {"audit_policy": "BEGIN PRIVATE KEY"}}), "machines.audit_policy", "private key"),
    ] {
        objects_to("vsphere", &patch, key, cause);
    }
}

#[test]
#[rustfmt::skip]
fn each_provider_has_its_own_rules() {
    for (platform, patch, key, cause) in [
        ("vsphere", json!({"server": null}), "machines.vsphere", "needs `server`"),
        ("vsphere", json!({"network": null}), "pools.web.vsphere", "needs `network`"),
        ("vsphere", json!({"identity": "a", "credentials_secret": "b"}), "machines.vsphere.identity", "exclude"),
        ("vsphere", json!({"hardware_version": "19"}), "machines.vsphere.hardware_version", "hardware version"),
        ("vsphere", json!({"pci_devices": [{"device_id": 1}]}), "pools.web.vsphere", "either"),
        ("vsphere", json!({"pci_devices": [{"vendor_id": 1, "vgpu_profile": "p"}]}), "pools.web.vsphere", "either"),
        ("cloudstack", json!({"instance_type": null}), "pools.web.cloudstack", "`instance_type_id`"),
        ("cloudstack", json!({"failure_domains": [{"name": "a", "zone": "z"}]}), "machines.cloudstack.failure_domains", "`network_id`"),
        ("cloudstack", json!({"data_disk": {"offering": "a", "mount_path": "/a; reboot"}}), "machines.cloudstack.data_disk.mount_path", "not a path"),
        ("nutanix", json!({"subnet": null}), "pools.web.nutanix", "needs `subnet`"),
        ("nutanix", json!({"subnet": ["a", "a"]}), "pools.web.nutanix", "twice"),
        ("tinkerbell", json!({"metadata_urls": null}), "machines.tinkerbell", "needs `metadata_urls`"),
        ("tinkerbell", json!({"boot_mode": "iso"}), "pools.web.tinkerbell", "needs `iso_url`"),
    ] {
        objects_to(platform, &json!({"machines": {platform: patch}}), key, cause);
    }
    let patch = json!({"pools": {"web": {"machines": {"failure_domain": "b"}}}});
    objects_to("cloudstack", &patch, "pools.web.machines.failure_domain", "no failure domain");
}

#[test]
#[rustfmt::skip]
fn an_image_that_the_provider_cannot_start_is_refused() {
    for (platform, recipes, own, key, cause) in [
        ("nutanix", json!([]), json!({}), "pools.web.image", "needs kubeadm"),
        ("nutanix", json!(["kubeadm"]), json!({"boot_type": "legacy"}), "pools.web.nutanix.boot_type", "UEFI"),
        ("docker", json!(["kubeadm"]), json!({}), "providers.oci.format", "containers"),
        ("tinkerbell", json!(["kubeadm"]), json!({}), "pools.web.image", "user data"),
        ("tinkerbell", json!(["kubeadm"]), json!({}), "providers.http.format", "byte for byte"),
        ("tinkerbell", json!(["kubeadm"]), json!({"workflow": "name: x"}), "pools.web.tinkerbell.workflow", "does not write"),
    ] {
        let mut own = own;
        own["image"] = Value::Null;
        let patch = json!({
            "images": {"node": {"base": "debian:trixie", "recipes": recipes}},
            "providers": {
                "oci": {"repository": "example.com/nodes", "format": "qcow2"},
                "http": {"url": "https://example.com", "format": "qcow2"},
            },
            "pools": {"web": {"image": "node", platform: own}},
        });
        objects_to(platform, &patch, key, cause);
    }
}

#[test]
fn the_cloud_controller_leaves_its_port_to_one_that_already_runs() {
    for platform in ["nutanix", "vsphere"] {
        let objects = super::objects(&least(platform));
        let map = super::named(&objects, "ConfigMap", "shop-cloud-controller");
        assert!(map.body.to_string().contains("--secure-port=0"));
    }
}
