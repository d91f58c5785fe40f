//! Importing KubeOne's manifests.

use serde_json::{Value, json};

use super::{cluster, config, differences, imported, refusal};
use crate::generated::SSH_KEY;
use crate::support::assert_holds;

/// KubeOne's own rule, for a manifest with the usual logging and no static network.
pub fn as_kubeone_makes_it(manifest: &Value, worker: &Value) -> Value {
    let (name, mut config) = (&worker["name"], worker["providerSpec"].clone());
    let [mut labels, taints, annotations, of_machine, of_node] = [
        "labels",
        "taints",
        "annotations",
        "machineObjectAnnotations",
        "nodeAnnotations",
    ]
    .map(|field| config[field].take());
    labels["workerset"] = name.clone();
    let cloud = manifest["cloudProvider"].as_object().unwrap();
    let provider = cloud.iter().find(|it| it.1.is_object()).unwrap().0;
    config["cloudProvider"] = json!(provider);
    if provider == "aws" {
        let tag = format!(
            "kubernetes.io/cluster/{}",
            manifest["name"].as_str().unwrap()
        );
        config["cloudProviderSpec"]["tags"][tag] = json!("shared");
    }
    json!({
        "apiVersion": "cluster.k8s.io/v1alpha1",
        "kind": "MachineDeployment",
        "metadata": { "name": name, "namespace": "kube-system", "annotations": annotations },
        "spec": {
            "replicas": worker["replicas"],
            "minReadySeconds": 0,
            "selector": { "matchLabels": { "workerset": name } },
            "strategy": { "type": "RollingUpdate", "rollingUpdate": { "maxSurge": 1, "maxUnavailable": 0 } },
            "template": {
                "metadata": { "namespace": "kube-system", "labels": labels, "annotations": of_machine },
                "spec": {
                    "metadata": { "labels": labels, "annotations": of_node },
                    "taints": taints,
                    "versions": { "kubelet": manifest["versions"]["kubernetes"] },
                    "providerSpec": { "value": config },
                },
            },
        },
    })
}

const HEAD: &str =
    "apiVersion: kubeone.k8c.io/v1beta2\nkind: KubeOneCluster\nversions: {kubernetes: 1.33.4}\n";

#[test]
fn a_pool_on_any_platform_is_as_kubeone_makes_it() {
    let versions = [
        "kubeone.io/v1beta1",
        "kubeone.k8c.io/v1beta2",
        "kubeone.k8c.io/v1beta3",
    ];
    for (object, version) in super::every_platform().iter().zip(versions.iter().cycle()) {
        let config = config(object);
        let bound = "cluster.k8s.io/cluster-api-autoscaler-node-group";
        let max = if version.ends_with('2') { "2" } else { "7" };
        let worker = json!({ "name": "pool.one", "replicas": 2, "providerSpec": {
            "cloudProviderSpec": config["cloudProviderSpec"],
            "operatingSystem": "ubuntu",
            "sshPublicKeys": [SSH_KEY],
            "labels": { "tier": "web" },
            "taints": [{ "key": "a", "value": "b", "effect": "NoSchedule" }],
            "annotations": { format!("{bound}-min-size"): "2", format!("{bound}-max-size"): max },
            "machineObjectAnnotations": { "of": "machine" },
            "nodeAnnotations": { "of": "node" },
        } });
        let manifest = json!({
            "apiVersion": version, "kind": "KubeOneCluster", "name": "Shop",
            "versions": { "kubernetes": "1.33.4" },
            "cloudProvider": { config["cloudProvider"].as_str().unwrap(): {} },
            "dynamicWorkers": [worker],
        });
        let imported = imported(&[&manifest.to_string()]);
        let found = differences(
            &as_kubeone_makes_it(&manifest, &worker),
            &imported.objects[0],
        );
        assert_eq!(found, [""; 0], "{}", imported.spec);
    }
}

#[test]
fn logging_and_static_networks_reach_the_pools() {
    let manifest = format!(
        "{HEAD}name: shop
cloudProvider: {{vsphere: {{}}}}
loggingConfig: {{containerLogMaxSize: 50Mi, containerLogMaxFiles: 5}}
dynamicWorkers:
- name: fixed
  replicas: 1
  providerSpec:
    operatingSystem: flatcar
    cloudProviderSpec: &cloud {{templateVMName: flatcar, datastore: fast, password: hunter2}}
    network: {{cidr: 192.0.2.21/24, gateway: 192.0.2.1, dns: {{servers: [192.0.2.53]}}}}
- name: two-families
  replicas: 1
  providerSpec: {{operatingSystem: flatcar, cloudProviderSpec: *cloud, network: {{ipFamily: IPv4+IPv6}}}}
"
    );
    let imported = imported(&[&manifest]);
    let logging =
        json!({ "v1.kubelet-config.machine-controller.kubermatic.io/ContainerLogMaxSize": "50Mi" });
    for object in &imported.objects {
        assert_eq!(object["metadata"]["annotations"], logging);
        assert_eq!(
            object["spec"]["template"]["metadata"]["annotations"],
            logging
        );
        assert_eq!(
            object["spec"]["strategy"]["rollingUpdate"],
            json!({ "maxSurge": 0, "maxUnavailable": 1 })
        );
    }
    assert_eq!(
        config(&imported.objects[0])["network"]["cidr"],
        "192.0.2.21/24"
    );
    assert_eq!(
        imported.notes.matches("password: a credential").count(),
        2,
        "{}",
        imported.notes
    );
}

fn terraform() -> String {
    let output =
        |value: Value| json!({ "sensitive": false, "type": ["object", {}], "value": value });
    let pool = |size: &str| {
        json!({ "replicas": 3, "providerSpec": {
            "annotations": { "k8c.io/operating-system-profile": "" },
            "operatingSystem": "ubuntu",
            "cloudProviderSpec": { "serverType": size, "location": "nbg1", "image": "ubuntu-24.04", "networks": ["42"] },
        } })
    };
    let ssh = json!({ "ssh_user": "ops", "ssh_port": 22, "ssh_private_key_file": "", "ssh_agent_socket": "env:SSH_AUTH_SOCK", "bastion": "203.0.113.1", "bastion_port": 2222 });
    let (mut control, mut storage) = (ssh.clone(), ssh);
    control["cluster_name"] = json!("shop");
    control["cloud_provider"] = json!("hetzner");
    control["hostnames"] = json!(["a.internal", "b.internal", "c.internal"]);
    control["private_address"] = json!(["192.0.2.1", "192.0.2.2", "192.0.2.3"]);
    storage["private_address"] = json!(["192.0.2.9"]);
    storage["labels"] = json!({ "disk": "big" });
    storage["kubelet"] =
        json!({ "system_reserved": "cpu=200m,memory=1Gi", "kube_reserved": "", "max_pods": 50 });
    json!({
        "kubeone_api": output(json!({ "endpoint": "api.example.com", "apiserver_alternative_names": ["k.example.com"] })),
        "kubeone_hosts": output(json!({ "control_plane": control })),
        "kubeone_static_workers": output(json!({ "storage": storage, "spare": { "private_address": [], "ssh_user": "x" } })),
        "kubeone_workers": output(json!({ "both": pool("cx22"), "only-here": pool("cx32") })),
        "database_password": { "sensitive": true, "type": "string", "value": "hunter2" },
    })
    .to_string()
}

#[test]
fn terraforms_output_is_merged_as_kubeone_does_it() {
    let manifest = format!(
        "{HEAD}name: overridden
apiEndpoint: {{host: overridden.example.com, port: 8443}}
dynamicWorkers:
- name: both
  replicas: 1
  providerSpec: {{operatingSystem: ubuntu, cloudProviderSpec: {{serverType: cx52}}}}
"
    );
    let imported = imported(&[&terraform(), &manifest]);
    let lost = imported
        .notes
        .lines()
        .filter(|it| !it.contains("the host is named"));
    assert_eq!(Vec::from_iter(lost), [""; 0]);
    let sizes = imported.objects.iter().map(|it| {
        let cloud = &config(it)["cloudProviderSpec"];
        json!([
            it["metadata"]["name"],
            it["spec"]["replicas"],
            cloud["serverType"],
            cloud["image"]
        ])
    });
    let expected = json!([
        ["both", 1, "cx52", "ubuntu-24.04"],
        ["only-here", 3, "cx32", "ubuntu-24.04"]
    ]);
    assert_eq!(Value::from_iter(sizes), expected);

    let cluster = cluster(&imported.spec);
    let hosts = cluster
        .hosts()
        .map(|(pool, host)| format!("{} {} {}", pool.name, host.name, host.address));
    let expected = [
        "control-plane a 192.0.2.1",
        "control-plane b 192.0.2.2",
        "control-plane c 192.0.2.3",
        "storage worker-1 192.0.2.9",
    ];
    assert_eq!(Vec::from_iter(hosts), expected);
    assert!(cluster.pools.values().all(|pool| pool.image.is_none()));
    assert_holds(
        &imported.spec,
        &[
            "name = \"shop\"",
            "https://api.example.com:8443",
            "k.example.com",
            "bastion = \"ops@203.0.113.1:2222\"",
            "node-role.kubernetes.io/control-plane:NoSchedule",
            "disk = \"big\"",
            "max-pods = 50",
            "cpu=200m,memory=1Gi",
        ],
    );
    assert_holds(
        &refusal(&[&terraform()]),
        &["give KubeOne's manifest as well"],
    );
}

#[test]
fn cluster_settings_are_carried_over_or_named() {
    let manifest = format!(
        "{HEAD}name: shop
cloudProvider: {{none: {{}}, cloudConfig: 'password = hunter2'}}
controlPlane:
  hosts:
  - {{publicAddress: 203.0.113.1, privateAddress: 192.0.2.1, sshPort: 2222, taints: []}}
staticWorkers:
  hosts:
  - {{privateAddress: 192.0.2.2, labels: {{a: b}}, kubelet: {{evictionHard: {{memory.available: 1Gi}}}}}}
  - {{privateAddress: 192.0.2.3, sshUsername: other}}
kubeletConfig: {{maxPods: 99}}
clusterNetwork:
  podSubnet: 172.25.0.0/16
  nodePortRange: 20000-32767
  cni: {{cilium: {{kubeProxyReplacement: strict}}}}
proxy: {{https: 'http://me:hunter2@proxy:3128', noProxy: 'a.example, b.example'}}
containerRuntime:
  containerd:
    registries:
      docker.io: {{mirrors: [mirror.example.com], auth: {{password: hunter2}}}}
controlPlaneComponents:
  apiServer: {{flags: {{profiling: 'false'}}, featureGates: {{A: true, B: false}}}}
features:
  alwaysPullImages: {{enable: true}}
  staticAuditLog: {{enable: true, config: {{policyFilePath: audit.yaml}}}}
  podNodeSelector: {{enable: false, config: {{configFilePath: unused}}}}
  encryptionProviders: {{enable: true, customEncryptionConfiguration: hunter2}}
  openidConnect: {{enable: true, config: {{issuerUrl: 'https://login.example.com', requiredClaim: a=b}}}}
helmReleases: [{{chart: a, auth: {{password: hunter2}}}}]
"
    );
    let imported = imported(&[&manifest]);
    assert_holds(
        &imported.spec,
        &[
            "https://203.0.113.1:6443",
            "port = 2222",
            "[pools.static-workers-2]",
            "memory.available<1Gi",
            "max-pods = 99",
            "172.25.0.0/16",
            "20000-32767",
            "pod_network = false",
            "kube_proxy = false",
            "http://proxy:3128",
            "\"b.example\"",
            "https://mirror.example.com",
            "profiling = false",
            "\"A=true\", \"B=false\"",
            "AlwaysPullImages",
            "client_id = \"kubernetes\"",
            "oidc-required-claim = \"a=b\"",
        ],
    );
    assert_holds(
        &imported.notes,
        &[
            "cloudProvider.cloudConfig",
            "hosts[0].privateAddress",
            "hosts[1].sshUsername",
            "cni.cilium",
            "proxy.https",
            ".auth: a credential",
            "staticAuditLog",
            "customEncryptionConfiguration",
            "helmReleases",
        ],
    );
    let said = imported.spec + &imported.notes;
    for absent in ["hunter2", "podNodeSelector", "NoSchedule", "[machines]"] {
        assert!(!said.contains(absent), "{said}");
    }
}

#[test]
fn a_running_machine_deployment_wins_over_the_manifests_pool() {
    let mut running = super::every_platform().remove(5);
    running["metadata"]["labels"].take();
    running["spec"]["replicas"] = json!(8);
    let manifest = format!(
        "{HEAD}name: shop\ncloudProvider: {{hetzner: {{}}}}\nloggingConfig: {{containerLogMaxFiles: 9}}\n\
         dynamicWorkers: [{{name: workers, replicas: 1, providerSpec: {{cloudProviderSpec: {{}}}}}}]"
    );
    let imported = imported(&[&manifest, &running.to_string()]);
    assert_eq!(imported.objects.len(), 1);
    assert_eq!(differences(&running, &imported.objects[0]), [""; 0]);
    assert_holds(&imported.notes, &["is taken instead"]);
}

#[test]
fn what_kubeone_refuses_is_refused() {
    let pool = |fields: &str| {
        format!("{HEAD}cloudProvider: {{hetzner: {{}}}}\ndynamicWorkers: [{{{fields}}}]")
    };
    let whole = "name: a, replicas: 1, providerSpec: {cloudProviderSpec: {serverType: cx22}}";
    assert_holds(
        &imported(&[&pool(whole)]).notes,
        &["KubeOneCluster name: nothing names the cluster"],
    );
    for (text, words) in [
        (
            pool(&whole.replace("name: a", "name: ''")),
            "dynamicWorkers[0].name",
        ),
        (
            pool(&whole.replace("replicas: 1,", "")),
            "dynamicWorkers[0].replicas",
        ),
        (
            pool(&whole.replace("replicas: 1", "replicas: -1")),
            "negative",
        ),
        (
            pool("name: a, replicas: 1"),
            "providerSpec.cloudProviderSpec",
        ),
        (pool(&format!("{whole}}}, {{{whole}")), "an earlier pool"),
        (pool(whole).replace("hetzner: {}", ""), "no platform"),
        (
            pool(whole).replace("kubeone.k8c.io/v1beta2", "kubeone.io/v1alpha1"),
            "kubeone config migrate",
        ),
        (
            pool(whole).replace("1.33.4", "'<< VERSION >>'"),
            "<< VERSION >>",
        ),
    ] {
        assert_holds(&refusal(&[&text]), &[words]);
    }
}

#[test]
fn static_workers_need_to_know_their_control_plane() {
    let workers =
        format!("{HEAD}name: shop\nstaticWorkers: {{hosts: [{{privateAddress: 192.0.2.2}}]}}\n");
    assert_holds(&refusal(&[&workers]), &["no control-plane host"]);
    let imported = imported(&[&(workers + "apiEndpoint: {host: '2001:db8::1'}")]);
    assert_holds(&imported.spec, &["https://[2001:db8::1]:6443", "192.0.2.2"]);
    assert_holds(&imported.notes, &["no control-plane host"]);
}

#[test]
fn a_host_with_no_ip_address_is_left_out() {
    let hosts = "[{publicAddress: cp.example.com, hostname: one}, {publicAddress: 192.0.2.2}]";
    let some = imported(&[&format!("{HEAD}controlPlane: {{hosts: {hosts}}}")]);
    assert_holds(&some.spec, &["https://cp.example.com:6443", "192.0.2.2"]);
    let loss = "file-0:4: KubeOneCluster controlPlane.hosts[0].publicAddress: the host is left out";
    assert_holds(&some.notes, &[loss]);
    let hosts = hosts.replace("192.0.2.2", "two.example.com");
    imported(&[&format!("{HEAD}controlPlane: {{hosts: {hosts}}}")]);
}

#[test]
fn notes_name_the_clouds_own_fields_and_the_missing_output() {
    let cloud = "cloudProvider: {hetzner: {networkID: n}, external: true}";
    let notes = imported(&[&format!("{HEAD}{cloud}")]).notes;
    let parts = [
        "cloudProvider.external: not",
        "cloudProvider.hetzner.networkID: not",
        "no control-plane host",
    ];
    assert_holds(&notes, &parts);
}
