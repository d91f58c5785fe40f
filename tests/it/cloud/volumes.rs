//! etcd's volumes on each cloud.

use super::{AWS, block, check, rendered};
use crate::support::{Project, assert_holds, edited};
use crate::tofu::Tofu;

/// Platform, `[cloud]`'s own lines, and what the first member's volume must say.
#[rustfmt::skip]
const CLOUDS: [(&str, &str, &[&str]); 7] = [
    ("aws", "region = 'eu-west-1'\nzones = ['eu-west-1a']\naws.instance_type = 't3.medium'", &[
        r#""aws_ebs_volume" "a-etcd-main-k-example-com""#, "type = \"gp3\" iops = 3000 throughput = 125 encrypted = true",
        r#""k8s.io/etcd/main" = "a/a,control-2,control-3""#, r#""kubernetes.io/cluster/k.example.com" = "owned""#,
    ]),
    ("gce", "region = 'us-east1'\nzones = ['us-east1-b']\ngce = { project = 'p', instance_type = 'e2-medium' }", &[
        r#""google_compute_disk" "a-etcd-main-k-example-com""#, "type = \"pd-ssd\"",
        r#""k8s-io-etcd-main" = "a-2fa-2ccontrol-2d2-2ccontrol-2d3""#,
    ]),
    ("azure", "region = 'EastUS'\nzones = ['eastus-2']", &[
        r#""azurerm_managed_disk" "a-etcd-main-k-example-com""#, "location = \"eastus\" zone = \"2\"",
        r#""k8s.io_etcd_main" = "a/a,control-2,control-3""#, r#""kubernetes.io_cluster_k.example.com" = "owned""#,
    ]),
    ("digitalocean", "zones = ['nyc1']", &[
        r#""digitalocean_volume" "kops-a-etcd-main-k-example-com""#, "region = \"nyc1\"",
        r#""KubernetesCluster:k-example-com", "etcdCluster-main:a", "k8s-index:a""#,
    ]),
    ("hetzner", "zones = ['fsn1']", &[
        r#""hcloud_volume" "a-etcd-main-k-example-com""#, "location = \"fsn1\"",
        r#""kops.k8s.io/instance-group" = "control" "kops.k8s.io/volume-role" = "main""#,
    ]),
    ("openstack", "zones = ['Nova']\nopenstack.volume_zone = 'Cinder'", &[
        r#""openstack_blockstorage_volume_v3" "a-etcd-main-k-example-com""#, "availability_zone = \"Cinder\"",
        r#""k8s.io/etcd/main" = "a/a,control-2,control-3""#,
    ]),
    ("scaleway", "zones = ['fr-par-1']", &[
        r#""scaleway_block_volume" "a-etcd-main-k-example-com""#, "size_in_gb = 20",
        r#""noprefix=kops.k8s.io/etcd=main""#,
    ]),
];

fn spec(platform: &str, lines: &str) -> String {
    format!(
        "cluster = {{ name = 'k', kubernetes = '1.34' }}\npull.url = 's3://fleet'\n\
         [pools.control]\nrole = 'control-plane'\ncount = 3\nbootstrap.mirrors = ['https://files.example.com']\n{platform}.image = 'debian'\n\
         [cloud]\nplatform = '{platform}'\nname = 'k.example.com'\ntags.team = 'core'\n\
         etcd.main.machines.control-1.member = 'a'\n{lines}\n"
    )
}

#[test]
fn each_cloud_gets_a_volume_for_each_member_which_terraform_never_destroys() {
    for (platform, lines, expected) in CLOUDS {
        let text = rendered(&spec(platform, lines));
        let volume = block(&text, expected[0]);
        assert_holds(&volume, expected);
        assert_holds(&volume, &["prevent_destroy = true", "team", "core"]);
        let (kind, _) = expected[0].split_once(' ').unwrap();
        assert_eq!(text.matches(&format!("resource {kind}")).count(), 3);
    }
}

#[test]
fn each_cloud_refuses_a_volume_that_it_cannot_make() {
    let cases = [
        ("gce", "disk_gib = 9", "no gce volume has 9 GiB"),
        ("gce", "disk_iops = 3000", "follows from its size"),
        ("azure", "disk_gib = 40000", "no azure volume has 40000 GiB"),
        (
            "azure",
            "disk_type = 'gp3'",
            "not a value that this key takes",
        ),
        ("digitalocean", "disk_gib = 20000", "no digitalocean volume"),
        ("hetzner", "disk_gib = 9", "no hetzner volume"),
        ("hetzner", "disk_iops = 9", "unknown key"),
        ("scaleway", "disk_gib = 4", "no scaleway volume"),
    ];
    for (platform, key, cause) in cases {
        let (_, lines, _) = CLOUDS.iter().find(|it| it.0 == platform).unwrap();
        let checked = check(&spec(platform, &format!("{lines}\netcd.main.{key}")));
        assert!(checked.value.is_none());
        assert_holds(&checked.diagnostics[0].cause, &[cause]);
    }
}

/// A folder for each of `platforms`, as a user would render it.
fn stacks(platforms: &[&str]) -> Project {
    let all = Project::empty();
    for (platform, lines, _) in CLOUDS.iter().filter(|it| platforms.contains(&it.0)) {
        let project = Project::new(&spec(platform, lines));
        let text = project.kbuild(&["render", "terraform"]).ok().stdout;
        all.write(&format!("{platform}/main.tf"), text);
    }
    all
}

#[test]
#[ignore = "needs tests/run"]
fn the_volumes_of_the_other_clouds_are_well_formed() {
    let all = stacks(&["azure", "digitalocean", "hetzner", "openstack", "scaleway"]);
    Tofu::new(&all.dir).formatted();
}

#[test]
#[ignore = "needs tests/run"]
fn no_plan_drops_renames_or_moves_a_volume_until_it_is_out_of_the_state() {
    let folder = Project::empty();
    let tofu = Tofu::new(&folder.dir);
    // The one block that needs no provider.
    let render = |spec: &str| {
        let text = rendered(spec);
        let start = text.find("resource \"terraform_data\"").unwrap();
        let (guard, _) = text[start..].split_once("\n}\n").unwrap();
        folder.write("main.tf", format!("{guard}\n}}\n"));
    };
    let first = format!("{AWS}etcd.events = {{}}\n");
    render(&first);
    tofu.init().apply();
    render(&format!("{first}etcd.main.disk_gib = 40\n"));
    tofu.plan_is_empty();
    for (old, new) in [
        ("count = 3", "count = 1"),
        ("pools.control", "pools.masters"),
        ("[cloud]", "[cloud]\nname = 'other.internal'"),
        (
            "[cloud]",
            "[cloud]\netcd.main.machines.control-1.member = 'a'",
        ),
        ("10.99.0.0/16", "10.98.0.0/16"),
        ("etcd.events = {}", ""),
    ] {
        render(&edited(&first, old, new));
        tofu.run(&["plan"]).exits(1).says(&["prevent_destroy"]);
    }
    tofu.run(&["state", "rm", "terraform_data.etcd_volumes"])
        .ok();
    tofu.apply();
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run --full"]
    fn the_providers_accept_the_volumes() {
        let platforms = ["azure", "digitalocean", "openstack"];
        let all = stacks(&platforms);
        for platform in platforms {
            Tofu::new(all.path(platform)).validate();
        }
    }
}
