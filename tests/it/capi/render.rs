//! What the objects say.

use kbuild::provider::capi::ROUTE;
use kbuild::provider::{Key, Kind};
use kbuild::render::objects::{Hidden, Inputs, Part};
use serde_json::{Value, json};

use super::{PLATFORMS, body, everything, item, least, named, objects, parse, with, yaml};

#[test]
fn each_object_comes_after_those_that_it_refers_to() {
    for platform in PLATFORMS {
        let all = objects(&everything(platform));
        let mut references = 0;
        for (place, object) in all.iter().enumerate() {
            for pointer in [
                "/spec/infrastructureRef",
                "/spec/controlPlaneRef",
                "/spec/infrastructureTemplate",
                "/spec/machineTemplate/spec/infrastructureRef",
                "/spec/template/spec/infrastructureRef",
                "/spec/template/spec/bootstrap/configRef",
            ] {
                if let Some(to) = object.body.pointer(pointer) {
                    let [kind, name] = ["kind", "name"].map(|key| to[key].as_str().unwrap());
                    named(&all[..place], kind, name);
                    references += 1;
                }
            }
        }
        assert_eq!(references, 8, "{platform}");
    }
}

#[test]
fn a_worker_pool_has_its_bounds_labels_taints_and_check() {
    let all = objects(&everything("vsphere"));
    let group = named(&all, "MachineDeployment", "shop-web");
    assert_eq!(
        group.part,
        Part::Group {
            is_autoscaled: true
        }
    );
    let (spec, annotations) = (&group.body["spec"], &group.body["metadata"]["annotations"]);
    let bound = |end| {
        &annotations[format!("cluster.x-k8s.io/cluster-api-autoscaler-node-group-{end}-size")]
    };
    assert_eq!(
        json!([bound("min"), bound("max"), spec["replicas"]]),
        json!(["1", "9", 3])
    );
    assert_eq!(spec["template"]["spec"]["version"], "v1.33.4-custom.1");
    assert_eq!(
        spec["template"]["spec"]["deletion"]["nodeDrainTimeoutSeconds"],
        900
    );

    // A kubelet that set the second label would not start.
    let config = &body(&all, "KubeadmConfigTemplate", "web")["spec"]["template"]["spec"];
    let node = &config["joinConfiguration"]["nodeRegistration"];
    assert_eq!(
        item(&node["kubeletExtraArgs"], "name", "node-labels")["value"],
        "team=web"
    );
    let labels = &spec["template"]["metadata"]["labels"];
    assert_eq!(labels["node-role.kubernetes.io/web"], "");
    assert_eq!(
        node["taints"],
        json!([{"key": "new", "effect": "PreferNoSchedule"}, {"key": "team", "value": "web", "effect": "NoSchedule"}])
    );
    let check = &body(&all, "MachineHealthCheck", "web")["spec"];
    for (label, value) in check["selector"]["matchLabels"].as_object().unwrap() {
        assert_eq!(&labels[label], value);
    }
    assert_eq!(
        check["checks"]["unhealthyNodeConditions"][0]["timeoutSeconds"],
        90
    );
    assert_eq!(
        all.iter()
            .filter(|it| it.kind() == "MachineHealthCheck")
            .count(),
        2
    );
}

#[test]
fn the_control_plane_can_read_each_file_that_a_flag_names() {
    let all = objects(&everything("nutanix"));
    let config = &body(&all, "KubeadmControlPlane", "main")["spec"]["kubeadmConfigSpec"];
    let server = &config["clusterConfiguration"]["apiServer"];
    for flag in [
        "oidc-ca-file",
        "audit-policy-file",
        "admission-control-config-file",
        "authentication-token-webhook-config-file",
    ] {
        let path = item(&server["extraArgs"], "name", flag)["value"]
            .as_str()
            .unwrap();
        let on_host = server["extraVolumes"]
            .as_array()
            .unwrap()
            .iter()
            .find_map(|volume| {
                let rest = path.strip_prefix(volume["mountPath"].as_str()?)?;
                Some(format!("{}{rest}", volume["hostPath"].as_str()?))
            });
        assert!(
            item(&config["files"], "path", &on_host.unwrap()).is_object(),
            "{flag}"
        );
    }
    assert_eq!(server["certSANs"], json!(["192.0.2.11", "api.example.com"]));
    // kube-vip forwards nothing, so the server itself must have the endpoint's port.
    assert_eq!(
        config["initConfiguration"]["localAPIEndpoint"]["bindPort"],
        8443
    );
    assert_eq!(
        config["initConfiguration"]["skipPhases"],
        json!(["addon/kube-proxy"])
    );
    let pod = yaml(
        &item(
            &config["files"],
            "path",
            "/etc/kubernetes/manifests/kube-vip.yaml",
        )["content"],
    );
    assert_eq!(
        item(&pod["spec"]["containers"][0]["env"], "name", "address")["value"],
        "192.0.2.10"
    );
}

#[test]
fn etcd_is_a_pool_or_endpoints_or_on_the_control_plane() {
    let etcd = |spec: &Value| {
        let all = objects(spec);
        let config = &body(&all, "KubeadmControlPlane", "main")["spec"]["kubeadmConfigSpec"];
        let cluster = named(&all, "Cluster", "shop");
        assert!(cluster.body["spec"].get("managedExternalEtcdRef").is_none());
        let extensions = cluster
            .extensions
            .iter()
            .map(|it| (it.field, it.value["name"].clone()));
        (
            config["clusterConfiguration"]["etcd"].clone(),
            Vec::from_iter(extensions),
        )
    };
    let (_, extensions) = etcd(&everything("docker"));
    assert_eq!(extensions, [("managedExternalEtcdRef", json!("shop-etcd"))]);

    let endpoints = json!(["https://192.0.2.5:2379"]);
    let patch = json!({"machines": {"etcd_endpoints": endpoints}, "pools": {"main": {"count": 2}}});
    let (given, extensions) = etcd(&with(least("docker"), &patch));
    assert_eq!(
        (&given["external"]["endpoints"], extensions.len()),
        (&endpoints, 0)
    );

    let patch = json!({"pools": {"main": {"etcd": {"snapshot-count": 5}}}});
    let (local, _) = etcd(&with(least("docker"), &patch));
    assert_eq!(
        local,
        json!({"local": {"extraArgs": [{"name": "snapshot-count", "value": "5"}]}})
    );
}

#[test]
fn aws_auth_and_manifests_reach_the_cluster_through_resource_sets() {
    let all = objects(&everything("docker"));
    let auth = yaml(&named(&all, "ConfigMap", "shop-aws-iam").body["data"]["a-configmap.yaml"]);
    assert_eq!(
        auth["metadata"],
        json!({"name": "aws-auth", "namespace": "kube-system"})
    );
    assert_eq!(
        yaml(&auth["data"]["mapUsers"]),
        json!([{"userarn": "arn:aws:iam::111122223333:user/ann", "username": "no"}])
    );
    assert_eq!(
        yaml(&auth["data"]["mapRoles"])[0]["username"],
        "admin:{{SessionName}}"
    );

    assert_eq!(
        named(&all, "ClusterResourceSet", "shop-manifests").body["spec"]["resources"],
        json!([{"kind": "ConfigMap", "name": "shop-manifest-1"}, {"kind": "Secret", "name": "shop-manifest-2"}])
    );
    let network = &named(&all, "ConfigMap", "shop-manifest-1").body["data"]["manifest.yaml"];
    assert!(network.as_str().unwrap().starts_with("{apiVersion"));
    assert!(
        all.iter()
            .all(|it| !it.body.to_string().contains("hunter2"))
    );
}

#[test]
fn a_file_too_long_for_the_schema_moves_to_a_secret_that_its_content_names() {
    let render = |line: &str| {
        let patch = json!({"machines": {"kubelet_config": line.repeat(3000)}});
        let all = objects(&with(least("docker"), &patch));
        let config = body(&all, "KubeadmConfigTemplate", "web");
        let from = &config["spec"]["template"]["spec"]["files"][0]["contentFrom"]["secret"];
        let secret = named(&all, "Secret", from["name"].as_str().unwrap());
        let Hidden::File(file) = &secret.hidden[from["key"].as_str().unwrap()] else {
            panic!("{secret:?}");
        };
        assert_eq!(*file.bytes, *line.repeat(3000).as_bytes());
        config["metadata"]["name"].clone()
    };
    assert_ne!(render("# one\n"), render("# two\n"));
}

#[test]
fn a_packed_images_url_ends_in_its_packing() {
    use kbuild::render::capi::infrastructure::tinkerbell::Install;

    for (image, url, is_packed) in [
        ("https://a/1.gz", "https://a/1.gz", "true"),
        ("https://a/1.gz?key=1", "https://a/1.gz?key=1#.gz", "true"),
        ("https://a/1.xz?k#.xz", "https://a/1.xz?k#.xz", "true"),
        ("https://a/1.raw?key=1", "https://a/1.raw?key=1", "false"),
    ] {
        let install = Install {
            image,
            actions: "example.com/actions",
            disk: None,
            cloud_init: None,
        };
        let workflow = yaml(&json!(install.workflow()));
        let given = &workflow["tasks"][0]["actions"][0]["environment"];
        assert_eq!(given["IMG_URL"], url);
        assert_eq!(given["COMPRESSED"], is_packed);
    }
}

#[test]
fn a_workflow_writes_the_image_and_nothing_into_a_root_of_kbuilds() {
    let actions = |patch: Value| {
        let cluster = parse(&with(least("tinkerbell"), &patch)).value.unwrap();
        let mut inputs = Inputs::of_spec(&cluster).unwrap();
        inputs
            .images
            .insert("web", Some("https://example.com/shop/1.raw".into()));
        let all = inputs.objects().unwrap();
        let spec = &body(&all, "MachineTemplate", "web")["spec"]["template"]["spec"];
        let actions = yaml(&spec["templateOverride"])["tasks"][0]["actions"].clone();
        assert_eq!(
            actions[0]["environment"]["IMG_URL"],
            "https://example.com/shop/1.raw"
        );
        Value::from_iter(
            actions
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["name"].clone()),
        )
    };
    let stock = json!([
        "write-image",
        "name-metadata",
        "choose-datasource",
        "reboot"
    ]);
    assert_eq!(actions(json!({})), stock);
    let own = json!({
        "images": {"node": {"base": "debian:trixie", "recipes": ["kubeadm", "tinkerbell"]}},
        "providers": {"http": {"url": "https://example.com", "format": "raw"}},
        "pools": {"web": {"image": "node", "tinkerbell": {"image": null}}},
    });
    assert_eq!(actions(own), json!(["write-image", "reboot"]));
    let workflow = "tasks: [{actions: [{name: mine, environment: {IMG_URL: '@IMAGE@'}}]}]";
    assert_eq!(
        actions(json!({"machines": {"tinkerbell": {"workflow": workflow}}})),
        json!(["mine"])
    );
}

#[test]
fn vsphere_falls_back_on_where_images_are_published() {
    let patch = json!({
        "images": {"node": {"base": "debian:trixie", "publish": ["vsphere"]}},
        "providers": {"vsphere": {"endpoint": "https://vc.example.com/sdk", "datacenter": "dc2", "datastore": "ds2"}},
        "machines": {"vsphere": {"server": null, "datacenter": null, "datastore": "own"}},
    });
    let all = objects(&with(least("vsphere"), &patch));
    let spec = &body(&all, "MachineTemplate", "web")["spec"]["template"]["spec"];
    let placed = json!([spec["server"], spec["datacenter"], spec["datastore"]]);
    assert_eq!(placed, json!(["vc.example.com", "dc2", "own"]));
}

#[test]
fn workers_alone_render_nothing_of_the_cluster() {
    let patch = json!({"cluster": {"endpoint": null}, "pools": {"main": null}});
    for platform in PLATFORMS {
        let all = objects(&with(least(platform), &patch));
        assert_eq!(all.len(), 4, "{platform}");
        assert!(all.iter().all(|object| object.pool.is_some()));
    }
}

#[test]
fn the_manual_names_every_key() {
    fn unnamed(keys: &[Key], text: &str) -> Vec<&'static str> {
        let own = keys.iter().map(|key| key.name);
        let own = own.filter(|name| !text.contains(&format!("`{name}`")));
        own.chain(keys.iter().flat_map(|key| inside(&key.kind, text)))
            .collect()
    }
    fn inside(kind: &Kind, text: &str) -> Vec<&'static str> {
        match kind {
            Kind::Table(keys) => unnamed(keys, text),
            Kind::List(kind) | Kind::Map(_, kind) => inside(kind, text),
            Kind::Any(kinds) => kinds.iter().flat_map(|kind| inside(kind, text)).collect(),
            _ => Vec::new(),
        }
    }
    let manual = include_str!("../../../docs/capi.md");
    let mut missing = [ROUTE.cluster, ROUTE.pool]
        .map(|keys| unnamed(keys, manual))
        .concat();
    for provider in ROUTE.providers {
        let mut sections = manual.split("\n### ");
        let section = sections.find(|it| it.to_lowercase().starts_with(provider.platform.name()));
        missing.extend(
            [provider.cluster, provider.machine]
                .map(|it| unnamed(it, section.unwrap()))
                .concat(),
        );
    }
    assert_eq!(missing, [""; 0]);

    let example = manual
        .split("```toml\n")
        .nth(1)
        .unwrap()
        .split("```")
        .next();
    let checked = parse(&toml::from_str(example.unwrap()).unwrap());
    assert!(checked.diagnostics.is_empty(), "{:#?}", checked.diagnostics);
}
