//! Each field that has a key reaches it.

use super::{AWS, assert_carries, assert_within, spec_and_losses, with};
use crate::support::{assert_holds, edited};

#[test]
fn a_groups_machines() {
    let group = "rootVolumeSize: 50
rootVolumeType: io2
rootVolumeIops: 400
volumes: [{device: /dev/xvdd, size: 30, encrypted: false, deleteOnTermination: false}]
associatePublicIp: false
maxPrice: '0.10'
mixedInstancesPolicy: {instances: [m7g.large, m6g.large], onDemandAboveBase: 0, spotAllocationStrategy: capacity-optimized}
suspendProcesses: [AZRebalance]
maxInstanceLifetime: 47h60m0s
iam: {profile: 'arn:aws:iam::123456789012:instance-profile/web'}
securityGroupOverride: sg-0a
externalLoadBalancers: [{loadBalancerName: old}]
rollingUpdate: {maxUnavailable: 25%, maxSurge: 2}
nodeLabels: {tier: web}
taints: ['team=web:NoSchedule']";
    assert_carries(
        &with("kubelet: {nodeLabels: {site: one}}", group),
        "[pools.web]
        labels = { tier = 'web', site = 'one' }
        taints = ['team=web:NoSchedule']
        max_unavailable = '25%'
        max_surge = 2
        [pools.web.aws]
        disk_gib = 50
        disk_type = 'io2'
        disk_iops = 400
        volumes = [{ device = '/dev/xvdd', disk_gib = 30, disk_encrypted = false, keep = true }]
        public_ip = false
        spot_max_price = '0.10'
        mixed_instances.instance_types = ['m7g.large', 'm6g.large']
        mixed_instances.spot_strategy = 'capacity-optimized'
        suspended_processes = ['AZRebalance']
        max_lifetime_hours = 48
        instance_profile = 'arn:aws:iam::123456789012:instance-profile/web'
        security_group = 'sg-0a'
        load_balancers = ['old']",
    );
    assert_carries(
        &with(
            "warmPool: {minSize: 1, maxSize: 4}",
            "warmPool: {maxSize: 2}",
        ),
        "pools.web.aws.warm_pool = { min = 1, max = 2 }",
    );
}

#[test]
fn a_private_control_plane_gets_a_classic_balancer_and_a_bastion_its_own() {
    let utility =
        "  subnets:\n  - {name: edge, zone: eu-west-1a, type: Utility, cidr: 10.8.0.0/22}\n";
    let bastion = "---\napiVersion: kops.k8s.io/v1alpha2\nkind: InstanceGroup\nmetadata: {name: jump}\n\
        spec: {role: Bastion, image: ami-0123456789abcdef0, subnets: [edge], nodeLabels: {a: b}}\n";
    let input = with(
        "topology: {bastion: {bastionPublicName: jump.example.org}}",
        "",
    )
    .replace("type: Public", "type: Private, egress: tgw-0a")
    .replacen("  subnets:\n", utility, 1);
    assert_carries(
        &(input + bastion),
        "[cloud]
        topology = 'private'
        subnets.edge.type = 'utility'
        subnets.eu-west-1a.egress = 'tgw-0a'
        load_balancer = { class = 'classic', cross_zone = false, idle_timeout_seconds = 300 }
        aws.bastion_load_balancer.dns_name = 'jump.example.org'
        [pools.jump]
        role = 'bastion'
        count = 1
        aws.instance_type = 't3.micro'",
    );
}

#[test]
fn roles_and_the_issuer() {
    let policy = r#"[{"Effect": "Allow", "Action": "*", "Resource": "arn:aws:secretsmanager:*:*:secret:shop/${aws:userid}"}]"#;
    let cluster = format!(
        "additionalPolicies: {{node: '{policy}'}}
externalPolicies: {{master: ['arn:aws:iam::aws:policy/ReadOnlyAccess']}}
serviceAccountIssuerDiscovery: {{discoveryStore: 's3://id.example.org/shop', enableAWSOIDCProvider: true, additionalAudiences: [sts.amazonaws.com]}}
iam:
  allowContainerRegistry: true
  serviceAccountExternalPermissions: [{{name: cart, namespace: 'shop-*', aws: {{inlinePolicy: '{policy}'}}}}]"
    );
    assert_carries(
        &with(&cluster, ""),
        &format!(
            "pools.web.aws.policy = '{policy}'
            cloud.aws.rights = ['ecr']
            pools.control-a.aws.policy_arns = ['arn:aws:iam::aws:policy/ReadOnlyAccess']
            cloud.aws.oidc_audiences = ['sts.amazonaws.com']
            cloud.aws.service_accounts = [{{ name = 'cart', namespace = 'shop-*', policy = '{policy}' }}]
            [kubernetes.service_accounts]
            discovery_store = 's3://id.example.org/shop?region=eu-west-1'
            issuer = 'https://id.example.org.s3.eu-west-1.amazonaws.com/shop'"
        ),
    );
}

#[test]
fn flags_files_and_hooks_reach_the_machines_that_kops_gives_them() {
    let cluster = "kubelet: {maxPods: 50, featureGates: {A: 'true'}}
masterKubelet: {maxPods: 20}
kubeAPIServer: {oidcIssuerURL: 'https://id.example.org', oidcClientID: k8s, auditLogMaxAge: 7, eventTTL: 2h}
kubeControllerManager: {terminatedPodGCThreshold: 100}
sysctlParameters: ['vm.swappiness = 1']
fileAssets: [{name: motd, path: /etc/motd, roles: [Node], content: aGk=, isBase64: true}]";
    let group = "kubelet: {featureGates: {B: 'false'}}
hooks: [{name: tune, before: [kubelet.service], manifest: 'ExecStart=/bin/true'}]
additionalUserData: [{name: a, type: text/x-shellscript, content: 'echo ${HOME}'}]";
    assert_carries(
        &with(cluster, group),
        r##"cluster.kubelet = { max-pods = 50, feature-gates = ['A=true'] }
        cluster.sysctls.'vm.swappiness' = 1
        kubernetes.oidc = { issuer = 'https://id.example.org', client_id = 'k8s' }
        roles.worker.files.'/etc/motd' = { text = 'hi', mode = '0440' }
        [roles.control-plane]
        kubelet.max-pods = 20
        apiserver = { audit-log-maxage = 7, event-ttl = '2h' }
        controller_manager.terminated-pod-gc-threshold = 100
        [pools.web]
        kubelet.feature-gates = ['A=true', 'B=false']
        user_data.cloud_init = [{ text = "#!/bin/sh\necho ${HOME}" }]
        units.'tune.service'.text = "[Unit]\nDescription=tune\nBefore=kubelet.service\n\n[Service]\nExecStart=/bin/true\n\n[Install]\nWantedBy=multi-user.target\n"
        "##,
    );
}

#[test]
fn nodes_get_the_labels_and_taints_that_kops_adds() {
    let input = with("containerd: {nvidiaGPU: {enabled: true}}", "")
        .replace("1.34.1", "1.23.9")
        .replace("m7g.large", "g5.xlarge");
    let expected = "web.labels = { 'kubernetes.io/role' = 'node', 'kops.k8s.io/gpu' = '1' }
        web.taints = ['nvidia.com/gpu:NoSchedule']
        control-a.taints = ['node-role.kubernetes.io/master:NoSchedule']";
    let (spec, losses) = spec_and_losses(&input);
    assert_within(&toml::from_str(expected).unwrap(), &spec["pools"], "");
    assert_holds(&losses, &["containerd.nvidiaGPU"]);
}

#[test]
fn ranges_follow_from_the_one_that_is_not_masqueraded() {
    for (range, expected) in [
        (
            "172.16.0.0/12",
            "network = { pods = '172.24.0.0/13', services = '100.64.0.0/13' }",
        ),
        ("10.8.0.0/16", "network.pods = '100.96.0.0/11'"),
        (
            "::/0",
            "network.services = 'fd00:5e4f:ce::/108'\ncloud.ipv6 = true",
        ),
    ] {
        assert_carries(
            &with(&format!("nonMasqueradeCIDR: '{range}'"), ""),
            expected,
        );
    }
}

#[test]
fn a_members_disk_is_its_own_and_a_third_etcd_is_a_loss() {
    let more = "instanceGroup: control-a, volumeSize: 40, encryptedVolume: true}
  - {name: events, etcdMembers: [{name: a, instanceGroup: control-a, volumeType: gp2}]}
  - {name: cilium, etcdMembers: [{name: a, instanceGroup: control-a}]}";
    let (spec, losses) = spec_and_losses(&edited(AWS, "instanceGroup: control-a}", more));
    assert_holds(&losses, &["etcdClusters[2]"]);
    let expected = "main.disk_gib = 40\nevents = { disk_type = 'gp2', disk_encrypted = false }";
    assert_within(
        &toml::from_str(expected).unwrap(),
        &spec["cloud"]["etcd"],
        "",
    );
    assert!(
        spec["cloud"]["etcd"]["main"]
            .get("disk_encrypted")
            .is_none()
    );
}

#[test]
fn the_termination_handler_has_its_role_without_a_queue_too() {
    for (handler, has_role) in [
        ("enableSQSTerminationDraining: false", true),
        ("enabled: false", false),
    ] {
        let cluster = format!(
            "nodeTerminationHandler: {{{handler}}}
iam: {{useServiceAccountExternalPermissions: true}}
serviceAccountIssuerDiscovery: {{discoveryStore: 's3://oidc/shop', enableAWSOIDCProvider: true}}"
        );
        let accounts = &spec_and_losses(&with(&cluster, "")).0["cloud"]["aws"]["service_accounts"];
        let is_listed = accounts.to_string().contains("node-termination-handler");
        assert_eq!(is_listed, has_role, "{handler}");
    }
}

#[test]
fn kops_names_for_an_images_owner_become_the_specs() {
    for (given, expected) in [
        ("debian11/debian-11-amd64", "debian/debian-11-amd64"),
        ("amazon.com/amzn2-ami", "137112412989/amzn2-ami"),
        ("redhat/RHEL-9", "309956199498/RHEL-9"),
        ("ubuntu/images/noble", "ubuntu/images/noble"),
    ] {
        let (spec, _) = spec_and_losses(&edited(AWS, "ami-0123456789abcdef1", given));
        assert_eq!(spec["pools"]["web"]["aws"]["image"], expected);
    }
}
