//! The settings of EKS Anywhere that the corpus lacks.

use kbuild::import::Severity;
use kbuild::render::yaml;
use serde_json::{Value, json};

use super::{VSPHERE, documents, imported, notes, objects, spec_of, with_spec};
use crate::support::{assert_holds, edited};

/// [`VSPHERE`]'s Cluster on another provider, with one machine config for both pools.
fn on(provider: &str, datacenter: &str, machine: &str) -> String {
    let cluster = VSPHERE.split("---\n").next().unwrap();
    let cluster = cluster
        .replace("VSphere", provider)
        .replace("large", "small");
    let object = |kind: &str, name: &str, spec: &str| {
        format!(
            "---\napiVersion: anywhere.eks.amazonaws.com/v1alpha1\nkind: {provider}{kind}\nmetadata: {{name: {name}}}\nspec: {spec}\n"
        )
    };
    cluster
        + &object("DatacenterConfig", "north", datacenter)
        + &object("MachineConfig", "small", machine)
}

/// The spec of a config that loses nothing, and that renders.
#[track_caller]
fn whole(config: &str) -> Value {
    let outcome = imported(config);
    assert!(!objects(&outcome).is_empty());
    assert_eq!(notes(&outcome, Severity::Loss), "");
    toml::from_str(&outcome.spec.unwrap()).unwrap()
}

#[test]
fn cluster_settings_are_carried_over() {
    let config = with_spec(
        "proxyConfiguration: {httpProxy: 'proxy:3128', noProxy: [.corp]}\n\
         registryMirrorConfiguration: {endpoint: mirror, insecureSkipVerify: yes, ociNamespaces: [{registry: docker.io, namespace: hub}]}\n\
         podIamConfig: {serviceAccountIssuer: 'https://issuer'}\n\
         machineHealthCheck: {nodeStartupTimeout: 10m0s, unhealthyMachineTimeout: 7m}\n\
         etcdEncryption: [{resources: [secrets], providers: [{kms: {name: k, socketListenAddress: 'unix:///k.sock'}}]}]",
    );
    let config = edited(
        &config,
        "    pods:",
        "    nodes: {cidrMaskSize: 25}\n    dns: {resolvConf: {path: /etc/r}}\n    pods:",
    );
    let more = "count: 3\n    skipLoadBalancerDeployment: true\n    taints: []\n    apiServerExtraArgs: {v: '4'}";
    let config = edited(&config, "count: 3", more);
    let more = "count: 4\n      kubernetesVersion: 1.29\n      machineHealthCheck: {maxUnhealthy: 2}\n      \
        upgradeRolloutStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 2}}\n      \
        kubeletConfiguration: {kind: KubeletConfiguration, maxPods: 20}";
    let spec = whole(&edited(&config, "count: 4", more));
    let expected = json!({
        "/kubernetes/proxy": {"http": "http://proxy:3128", "no_proxy": [".corp", "vcenter.example.com"]},
        "/kubernetes/registry_mirrors": {"docker.io": ["https://mirror:443/v2/hub"], "mirror:443": ["https://mirror:443"]},
        "/machines/mirror_insecure": true,
        "/machines/kube_vip": false,
        "/machines/schedule_on_control_plane": true,
        "/machines/apiserver_volumes/1/name": "kms-plugin",
        "/pools/control-plane/apiserver": {
            "v": 4,
            "feature-gates": ["KMSv1=true"],
            "service-account-issuer": "https://issuer",
            "encryption-provider-config": "/etc/kubernetes/enc/encryption-config.yaml",
        },
        "/pools/control-plane/controller_manager": {"node-cidr-mask-size": 25},
        "/pools/control-plane/machines/health_check": {"unhealthy_timeout": "7m"},
        "/pools/web/kubelet": {"resolv-conf": "/etc/r"},
        "/pools/web/machines": {
            "kubernetes": "1.29.0",
            "max_surge": 0,
            "max_unavailable": 2,
            "health_check": {"unhealthy_timeout": "7m", "max_unhealthy": 2},
            "kubelet_config": "kind: KubeletConfiguration\nmaxPods: 20\n",
        },
    });
    assert_at(&spec, &expected);
    let file = &spec["pools"]["control-plane"]["machines"]["bootstrap_files"][0]["content"];
    let providers = &documents(file.as_str().unwrap())[0]["resources"][0]["providers"];
    assert_eq!(
        (&providers[0]["kms"]["endpoint"], &providers[1]),
        (&json!("unix:///k.sock"), &json!({"identity": {}}))
    );
}

#[track_caller]
fn assert_at(spec: &Value, expected: &Value) {
    for (pointer, value) in expected.as_object().unwrap() {
        assert_eq!(spec.pointer(pointer), Some(value), "{pointer} in {spec:#}");
    }
}

#[test]
fn a_nutanix_group_is_split_over_its_failure_domains() {
    let domain = |name| {
        format!(
            "{{name: {name}, cluster: {{type: name, name: c{name}}}, subnets: [{{type: name, name: s}}], workerMachineGroups: [web]}}"
        )
    };
    let datacenter = format!(
        "{{endpoint: prism, port: 9441, failureDomains: [{}, {}]}}",
        domain("a"),
        domain("b")
    );
    let machine = "{memorySize: 1.5Gi, systemDiskSize: 100G, image: {type: name, name: i}, cluster: {type: name, name: c}, \
        subnet: {type: name, name: s}, gpus: [{type: deviceID, deviceID: 7}, {type: name, name: A40}], \
        additionalCategories: [{key: k, value: a}, {key: k, value: b}]}";
    let config = on("Nutanix", &datacenter, machine);
    let config = edited(
        &config,
        "count: 4\n      autoscalingConfiguration: {minCount: 2, maxCount: 9}",
        "count: 5",
    );
    let expected = json!({
        "/machines/nutanix/port": 9441,
        "/machines/nutanix/memory_mib": 1536,
        "/machines/nutanix/disk_gib": 94,
        "/machines/nutanix/gpus": [7, "A40"],
        "/machines/nutanix/categories": {"k": ["a", "b"]},
        "/pools/web-a/count": 3,
        "/pools/web-b/count": 2,
        "/pools/web-b/machines/failure_domain": "b",
        "/pools/web-b/nutanix/cluster": "cb",
    });
    assert_at(&whole(&config), &expected);
}

#[test]
fn a_workflow_keeps_its_own_marks_and_gives_up_its_image() {
    let machine = "{hardwareSelector: {type: a}, osFamily: ubuntu, templateRef: {kind: TinkerbellTemplateConfig, name: t}}";
    let environment = json!({
        "IMG_URL": "https://images/u.gz",
        "DEST_DISK": "{{ index .Hardware.Disks 0 }}",
        "CMD_LINE": "echo ${HOME} {{ printf \"%s\" .device_1 }}",
        "UID": 0,
    });
    let template = json!({
        "apiVersion": "anywhere.eks.amazonaws.com/v1alpha1",
        "kind": "TinkerbellTemplateConfig",
        "metadata": {"name": "t"},
        "spec": {"template": {"version": 0.1, "tasks": [{"worker": "{{.device_1}}", "actions": [{"environment": environment}]}]}},
    });
    let config = on(
        "Tinkerbell",
        "{tinkerbellIP: 10.0.0.2, isoBoot: true}",
        machine,
    );
    let spec = whole(&format!("{config}---\n{}", yaml::document(&template)));
    let shared = &spec["machines"]["tinkerbell"];
    assert_eq!(
        spec["pools"]["web"]["tinkerbell"]["image"],
        "https://images/u.gz"
    );
    assert_eq!(shared["iso_url"], "http://10.0.0.2:7171/iso/hook.iso");
    let parts = [
        "IMG_URL: \"@IMAGE@\"",
        "UID: \"0\"",
        "version: \"0.1\"",
        "'echo ${HOME} {{ printf \"%s\" .device_1 }}'",
    ];
    assert_holds(shared["workflow"].as_str().unwrap(), &parts);
}

#[test]
fn a_pool_on_the_bundles_own_image_gets_one_of_kbuilds() {
    let vsphere = on(
        "VSphere",
        "{server: v, datacenter: d, network: n}",
        "{datastore: s}",
    );
    let tinkerbell = on(
        "Tinkerbell",
        "{tinkerbellIP: 10.0.0.2}",
        "{osFamily: bottlerocket}",
    );
    for config in [vsphere, tinkerbell] {
        let outcome = imported(config);
        assert_holds(
            &notes(&outcome, Severity::Loss),
            &["no image is named", "Bottlerocket"],
        );
        assert_holds(
            &outcome.spec.unwrap(),
            &["recipes = [\"kubeadm\", ", "image = \"node\""],
        );
    }
}

#[test]
fn a_mangled_ssh_key_is_pointed_out() {
    let outcome = imported(edited(VSPHERE, "ssh-ed25519 ", "ssh-ed25519 x"));
    let place = "in.yaml:51: VSphereMachineConfig/small spec.users[0].sshAuthorizedKeys[0]";
    assert_holds(
        &notes(&outcome, Severity::Remark),
        &[&format!("{place}: this is no ssh public key")],
    );
}

#[test]
fn groups_keep_the_names_of_their_objects() {
    let names = |config: String| {
        let groups = objects(&imported(config))
            .into_iter()
            .filter(|it| it["kind"] == "MachineDeployment");
        Vec::from_iter(groups.map(|it| it["metadata"]["name"].clone()))
    };
    assert_eq!(
        names(edited(VSPHERE, "name: web\n      ", "")),
        ["shop-md-0"]
    );
    assert_eq!(
        names(edited(VSPHERE, "name: web", "name: web.eu")),
        ["shop-web.eu"]
    );
    assert_eq!(
        names(edited(VSPHERE, "name: web", "name: control-plane")),
        ["shop-control-plane"]
    );
}

#[test]
fn its_cluster_api_objects_give_what_the_config_leaves_open() {
    let made = edited(VSPHERE, "\"1.30\"", "1.30.7");
    let made = yaml::documents(&objects(&imported(made))).replace("v1.30.7", "v1.30.7-eks-1-30-9");
    let config = VSPHERE.replace("  template: ubuntu-1.30\n", "");
    let spec = spec_of(format!("{config}---\n{made}"));
    assert_holds(
        &spec,
        &[
            "kubernetes = \"1.30.7\"",
            "\"1.30.7-eks-1-30-9\"",
            "image = \"ubuntu-1.30\"",
        ],
    );
}

#[test]
fn encrypted_secrets_stay_readable_where_kms_v1_is_off_by_default() {
    let config = with_spec(
        "etcdEncryption: [{resources: [secrets], providers: [{kms: {name: k, socketListenAddress: 'unix:///k'}}]}]",
    );
    let gates = |config: String| {
        whole(&config)["pools"]["control-plane"]["apiserver"]["feature-gates"].clone()
    };
    assert_eq!(gates(edited(&config, "\"1.30\"", "1.28")), Value::Null);
    assert_eq!(
        gates(edited(&config, "\"1.30\"", "1.29")),
        json!(["KMSv1=true"])
    );
    let own = "count: 3\n    apiServerExtraArgs: {feature-gates: A=false}";
    assert_eq!(
        gates(edited(&config, "count: 3", own)),
        json!(["A=false", "KMSv1=true"])
    );
}

#[test]
fn stock_images_are_made_to_use_the_mirror() {
    let config = with_spec("registryMirrorConfiguration: {endpoint: m, insecureSkipVerify: true}");
    let spec = whole(&config);
    let mirrors = &spec["kubernetes"]["registry_mirrors"];
    assert_eq!(mirrors["m:443"], json!(["https://m:443"]));

    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("config.toml");
    let command = spec["machines"]["pre_commands"][0].as_str().unwrap();
    let command = command.replace("/etc/containerd/config.toml", file.to_str().unwrap());
    let command = command.replace("systemctl", "echo");
    std::fs::write(&file, "version = 2").unwrap();
    for said in ["restart containerd\n", ""] {
        let mut shell = std::process::Command::new("sh");
        let output = shell.args(["-c", &command]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), said);
    }
    let after: Value = toml::from_str(&std::fs::read_to_string(file).unwrap()).unwrap();
    let registry = &after["plugins"]["io.containerd.grpc.v1.cri"]["registry"];
    assert_eq!(registry["config_path"], "/etc/containerd/certs.d");

    let own_image = spec_of(config.replace("  template: ubuntu-1.30\n", ""));
    assert!(!own_image.contains("pre_commands"), "{own_image}");
}

#[test]
fn an_unchecked_vcenter_is_unchecked_by_the_cloud_controller_too() {
    let is_unchecked = |config: &str| {
        let all = yaml::documents(&objects(&imported(config)));
        all.contains("insecureFlag: true")
    };
    assert!(!is_unchecked(VSPHERE));
    assert!(is_unchecked(&edited(
        VSPHERE,
        "insecure: false",
        "insecure: true"
    )));
}

const METAL: &str = "{osFamily: ubuntu, osImageURL: 'https://images/u.gz'}";

#[test]
fn a_control_plane_with_no_workers_does_their_work() {
    let alone = |config: String| {
        let mut all = documents(&config);
        all[0]["spec"]["workerNodeGroupConfigurations"].take();
        imported(yaml::documents(&all)).spec.unwrap()
    };
    let metal = |site| alone(on("Tinkerbell", site, METAL));
    let untainted = "schedule_on_control_plane = true";
    assert_holds(&alone(on("Docker", "{}", "{}")), &[untainted]);
    assert_holds(
        &metal("{tinkerbellIP: 10.0.0.2}"),
        &[untainted, "services = true"],
    );
    let spec = metal("{tinkerbellIP: 10.0.0.2, skipLoadBalancerDeployment: true}");
    assert!(!spec.contains("services = true"), "{spec}");
}

#[test]
fn what_the_usual_workflow_lacks_is_named() {
    let said = |config: String, severity| notes(&imported(config), severity);
    let netboot = on("Tinkerbell", "{tinkerbellIP: 10.0.0.2}", METAL);
    assert_holds(&said(netboot.clone(), Severity::Remark), &["by DHCP"]);
    let iso = edited(&netboot, "10.0.0.2}", "10.0.0.2, isoBoot: true}");
    assert_holds(&said(iso, Severity::Loss), &["by DHCP"]);
    let proxy = "  proxyConfiguration: {httpProxy: 'p:1'}\n  datacenterRef:";
    let proxied = edited(&netboot, "  datacenterRef:", proxy);
    assert_holds(&said(proxied, Severity::Loss), &["without the proxy"]);
}

#[test]
fn an_error_asks_for_a_change_to_the_input() {
    let machine = "{computeOffering: {name: m}, template: {name: t}}";
    for (zone, words) in [
        (
            "{zone: {name: z, network: {name: n}}}",
            "`name` is missing; add it to the input",
        ),
        (
            "{name: a, zone: {network: {name: n}}}",
            "the spec's machines.cloudstack.failure_domains needs `zone`",
        ),
    ] {
        let config = on(
            "CloudStack",
            &format!("{{availabilityZones: [{zone}]}}"),
            machine,
        );
        assert_holds(&notes(&imported(config), Severity::Error), &[words]);
    }
}

#[test]
fn an_invisible_character_is_named_though_the_parser_trips_later() {
    let config = edited(VSPHERE, "apiVersion: ", "apiVersion:\u{a0}");
    assert_holds(
        &notes(&imported(config), Severity::Error),
        &["in.yaml:1:", "invisible character"],
    );
}
