//! `tarmak.yaml`.

use kbuild::import::{self, Outcome, Severity, Source};
use serde_json::{Value, json};

use super::{imported, notes, spec_of};
use crate::support::{Project, assert_holds, edited};

/// A single cluster in `dev`, and a hub with two in `prod`.
const CONFIG: &str = include_str!("tarmak.yaml");

fn cluster(text: &str, name: &str) -> Outcome {
    import::run(&[Source::new("in.yaml", text)], Some(name))
}

#[test]
fn the_current_cluster_keeps_its_pools_subnets_and_names() {
    let outcome = imported(CONFIG);
    let cluster = (outcome.cluster.as_ref()).unwrap_or_else(|| panic!("{:#?}", outcome.notes));
    let cloud = cluster.cloud.as_ref().unwrap();
    let pools = cloud.groups.values().map(|it| {
        let (role, size) = (
            cluster.pools[&it.pool].role,
            it.settings.text("instance_type").unwrap(),
        );
        let (count, zones) = (it.count, it.zones.len());
        format!(
            "{} {role} {}-{} {size} {}G in {zones}",
            it.pool, count.min, count.max, it.disk_gib
        )
    });
    let expected = [
        "bastion bastion 1-1 t2.nano 16G in 3",
        "etcd etcd 3-3 t2.medium 16G in 3",
        "master control-plane 1-1 m4.large 26G in 3",
        "vault plain 3-3 t2.nano 16G in 3",
        "worker worker 3-6 c5.large 66G in 1",
    ];
    assert_eq!(Vec::from_iter(pools), expected);
    assert_eq!(Vec::from_iter(cloud.volumes().map(|it| it.gib)), [5; 3]);
    let range = |name: &str| cloud.subnets[name].cidr.unwrap().to_string();
    assert_eq!(
        [range("eu-west-1b"), range("utility-eu-west-1b")],
        ["10.99.4.0/23", "10.99.0.64/26"]
    );
    assert_holds(
        outcome.spec.as_ref().unwrap(),
        &[
            "name = \"dev-cluster.tarmak.local\"",
            "s3://acme-eu-west-1-terraform-state/kbuild",
            "allowed_accounts = [\"123456789012\"]",
            "key_pair = \"admins\"",
            "spot_max_price = \"0.05\"",
            "Contact = \"ops@example.com\"",
        ],
    );
    let losses = notes(&outcome, Severity::Loss);
    assert!(
        losses.lines().count() == 1 && losses.contains("/dev/sdd empty"),
        "{losses}"
    );
    assert_holds(
        &notes(&outcome, Severity::Remark),
        &["dev-cluster is imported", "1.8 is old", "everybody"],
    );
}

#[test]
fn a_hub_and_its_clusters_become_an_environment() {
    let project = Project::empty();
    project.write("tarmak.yaml", CONFIG);
    let args = [
        "import",
        "tarmak.yaml",
        "--cluster",
        "prod-green",
        "--out",
        "prod",
    ];
    project
        .kbuild(&[&args[..], &["--strict"]].concat())
        .exits(1);
    assert!(!project.path("prod").exists());
    let ran = project
        .kbuild(&args)
        .ok()
        .says(&["the spec has 100.65.0.0/16"]);
    let files = "prod/blue/kbuild.toml\nprod/green/kbuild.toml\nprod/hub/kbuild.toml\nprod/kbuild.environment.toml\n";
    assert_eq!(ran.text(), files);
    for folder in ["prod/hub", "prod/blue", "prod/green"] {
        project.kbuild(&["-f", folder, "validate"]).ok();
    }
    let shared = project.read("prod/kbuild.environment.toml");
    assert_holds(
        &shared,
        &[
            "clusters = [\"blue\", \"green\"]",
            "198.51.100.0/24",
            "oncall@example.com",
        ],
    );
    assert_holds(&project.read("prod/hub/kbuild.toml"), &["10.98.0.0/16"]);
    assert!(!project.read("prod/blue/kbuild.toml").contains("region"));
    project.kbuild(&args).exits(2).says(&["exists"]);

    let alone = cluster(CONFIG, "prod-blue");
    assert_holds(alone.spec.as_ref().unwrap(), &["nodes = \"10.98.0.0/16\""]);
    assert_holds(&notes(&alone, Severity::Remark), &["--out DIR"]);
}

#[test]
fn what_tarmak_refuses_is_refused() {
    let own = "  kubernetes: {version: 1.13.1}\n  instancePools: [*etcd, *master]";
    let away = "  instancePools: [*etcd, {<<: *master, subnets: [zone: eu-west-1d]}]";
    #[rustfmt::skip]
    let cases = [
        ("dev-cluster", "type: worker", "type: hybrid", "no pool of type \"hybrid\""),
        ("dev-cluster", "type: worker", "type: vault", "only one vault pool"),
        ("dev-cluster", "minCount: 3\n    maxCount: 6", "minCount: 7\n    maxCount: 6", "more than `maxCount`"),
        ("dev-cluster", "minCount: 3\n    maxCount: 6", "maxCount: 0", "no count"),
        ("dev-cluster", "    maxCount: 3\n", "    maxCount: 3\n    minCount: 1\n", "does not scale"),
        ("dev-cluster", "{name: root}", "{name: boot}", "a volume named `root`"),
        ("dev-cluster", "size: 50Gi", "size: large", "a size"),
        ("dev-cluster", "provider: aws", "provider: gcp", "none named \"gcp\""),
        ("prod-green", own, away, "eu-west-1d is not among the hub's zones"),
        ("prod-green", own, "  instancePools: [*master]", "needs a pool of type \"etcd\""),
        ("prod-green", "{name: hub}", "{name: centre}", "none is named `hub`"),
        ("prod-green", "198.51.100.0/24", "x.x.x.x/32", "adminCIDRs"),
    ];
    for (name, old, new, expected) in cases {
        let outcome = cluster(&edited(CONFIG, old, new), name);
        assert!(outcome.spec.is_none(), "{new}");
        assert_holds(&notes(&outcome, Severity::Error), &[expected]);
    }
}

#[test]
fn an_existing_vpc_keeps_its_subnets() {
    let annotations = "annotations:
        tarmak.io/existing-vpc-id: vpc-0123
        tarmak.io/existing-private-subnet-ids: subnet-a1,subnet-b1,subnet-c1
        tarmak.io/existing-public-subnet-ids: subnet-a2, subnet-b2, subnet-c2";
    let outcome = imported(edited(CONFIG, "creationTimestamp: null", annotations));
    assert_holds(&notes(&outcome, Severity::Loss), &["the spec has guesses"]);
    let cloud = outcome.cluster.unwrap().cloud.unwrap();
    assert_eq!(cloud.network.id.as_deref(), Some("vpc-0123"));
    assert_eq!(
        cloud.subnets["utility-eu-west-1b"].id.as_deref(),
        Some("subnet-b2")
    );
}

#[test]
fn it_reads_alike_however_it_is_saved() {
    let spec = spec_of(CONFIG);
    let windows = format!("\u{feff}---\n{CONFIG}...\n").replace('\n', "\r\n");
    assert_eq!(spec_of(windows), spec);
    assert_eq!(
        spec_of(CONFIG.replace("instancePools", "instancepools")),
        spec
    );
}

/// Each excerpt of Tarmak's manual is put into the single cluster.
#[test]
#[ignore = "needs tests/run"]
fn the_manuals_excerpts_are_carried_over_or_named() {
    let Some(corpus) = crate::api_server::corpus() else {
        return;
    };
    #[rustfmt::skip]
    let cases = [
        ("apiserver-oidc", "", "", "client_id = \"1a2b3c4d5e6f7g8h\"", ""),
        ("feature-gates", "", "", "\"AllAlpha=true\", \"CPUManager=false\", \"CustomPodDNS=true\"", ""),
        ("elb-access-logs", "", "", "cluster-public-accesslogs", "internalELBAccessLogs"),
        ("autoscaler-overprovisioning", "", "", "", "clusterAutoscaler"),
        ("tiller", "", "", "", "tiller"),
        ("calico", "", "", "", "calico"),
        ("ebs-encrypted", "/clusters/0", "", "disk_encrypted = true", ""),
        ("pool-labels-taints", "/0", "/instancePools/4", "gpu=gtx1170:NoSchedule", ""),
        ("pool-jenkins", "/0", "/instancePools/5", "[pools.jenkins]\nrole = \"plain\"", "jenkins-certificate-arn"),
    ];
    for (name, from, to, carried, lost) in cases {
        let path = corpus.join(format!("tarmak/fragments/{name}.yaml"));
        let excerpt: Value =
            serde_saphyr::from_str(&std::fs::read_to_string(path).unwrap()).unwrap();
        let mut config: Value = serde_saphyr::from_str(CONFIG).unwrap();
        let cluster = &mut config["clusters"][0];
        if to.ends_with('5') {
            cluster["instancePools"]
                .as_array_mut()
                .unwrap()
                .push(json!({}));
        }
        for (key, value) in excerpt.pointer(from).unwrap().as_object().unwrap() {
            cluster.pointer_mut(to).unwrap()[key] = value.clone();
        }
        let outcome = imported(config.to_string());
        assert_holds(&spec_of(config.to_string()), &[carried]);
        assert_holds(&notes(&outcome, Severity::Loss), &[lost]);
    }
}
