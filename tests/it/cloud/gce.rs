//! The Terraform for a cluster on GCE.

use super::{AWS, block, check, rendered};
use crate::support::{Project, assert_holds, edited};
use crate::tofu::Tofu;

const EXAMPLE: &str = include_str!("../../../examples/gce/kbuild.toml");

/// Between them they take every branch.
fn variants() -> [String; 4] {
    let own = "gce = { instance_type = \"e2-standard-4\"";
    let plain = edited(
        EXAMPLE,
        "load_balancer = { internal_api = true }",
        "topology = 'public'",
    );
    let plain = edited(
        &plain,
        "[dns]\nzone = \"example.com\"\nzone_id = \"example-com\"",
        "",
    );
    let plain = plain.split("[pools.bastion]").next().unwrap().to_owned();
    let shared = "network = 'host/shared'\nipv6 = true\ncni = 'calico'\ncontroller = true\n\
                  subnets.main = { id = 'nodes', cidr = '10.0.0.0/20' }\n\
                  load_balancer.scheme = 'internal'";
    let shared = edited(EXAMPLE, "load_balancer = { internal_api = true }", shared);
    let more = "spot = true, accelerators = [{ type = 'nvidia-l4' }], roles = ['roles/logging.logWriter'], \
                network_tags = ['web'], tags = { team = 'ml' }";
    let shared = edited(&shared, own, &format!("{own}, {more}"));
    let apart = "\n[cloud.etcd.events]\ndisk_type = 'hyperdisk-balanced'\ndisk_iops = 3000\ndisk_key = 'k'\n\
                 [pools.store]\nrole = 'etcd'\nimage = 'node'\ncount = 3\ngce = {}\n\
                 [pools.vault]\nrole = 'plain'\nimage = 'node'\ncount = 1\ngce.service_account = 'default'\n";
    let long = "[cloud]\ncni = 'cilium'\nname = 'a-very-very-very-very-very-very-very-long-name.of-a-cluster.example.com'";
    let apart = edited(EXAMPLE, "[cloud]", long) + apart;
    [EXAMPLE.to_owned(), plain, shared, apart]
}

#[test]
fn the_example_is_valid_with_no_warning() {
    assert!(check(EXAMPLE).diagnostics.is_empty());
}

#[test]
fn a_seat_keeps_its_address_and_its_disk() {
    let text = rendered(EXAMPLE);
    assert_holds(
        &block(
            &text,
            "\"google_compute_per_instance_config\" \"control-2-demo",
        ),
        &[
            "zone = \"europe-west1-c\"",
            "device_name = \"control-2-etcd-main-demo-example-com\"",
            "source = google_compute_disk.control-2-etcd-main-demo-example-com.id",
            "delete_rule = \"NEVER\"",
            "address = google_compute_address.seat-control-2-demo-example-com.id",
        ],
    );
    let manager = block(
        &text,
        "\"google_compute_instance_group_manager\" \"c-control-2-",
    );
    assert!(!manager.contains("target_size"), "{manager}");
}

#[test]
fn a_pool_is_shared_among_its_zones_and_left_to_the_autoscaler() {
    let text = rendered(EXAMPLE);
    for (zone, min) in [("b", 1), ("c", 1), ("d", 0)] {
        let head = format!("\"google_compute_instance_group_manager\" \"{zone}-workers-");
        let size = format!("target_size = {min}");
        assert_holds(
            &block(&text, &head),
            &[&size, "ignore_changes = [target_size]"],
        );
    }
    assert_holds(
        &block(&text, "output \"autoscaler_nodes\""),
        &["\"1:3:\"", "\"0:3:\""],
    );
}

#[test]
fn workers_never_reach_etcd_and_the_internet_reaches_only_what_is_listed() {
    let [example, _, _, apart] = variants();
    let other = edited(&example, "[cloud]", "[cloud]\ncni = 'other'");
    let rule = block(
        &rendered(&other),
        "\"google_compute_firewall\" \"node-to-master-",
    );
    assert_holds(&rule, &["[\"1-2378\"]", "[\"2385-65535\"]"]);
    assert!(!rule.contains("\"all\""));
    let text = rendered(&apart);
    assert!(text.contains("\"master-to-etcd-") && !text.contains("node-to-etcd"));
    assert!(!text.contains("0.0.0.0/0") && !text.contains("ssh-external-to-node"));
    let closed = block(
        &text,
        "\"google_compute_firewall\" \"nodeport-external-to-node-a-",
    );
    assert_holds(&closed, &["disabled = true"]);
}

#[test]
fn a_pool_may_read_its_own_key_and_config_and_nothing_of_compute() {
    let text = rendered(EXAMPLE);
    let key = block(&text, "\"google_project_iam_member\" \"key_workers\"");
    let own = "/secrets/kbuild_demo_example_com_workers/";
    assert_holds(&key, &["google_service_account.node.member", own]);
    let config = block(
        &text,
        "\"google_storage_bucket_iam_member\" \"workers_read-config\"",
    );
    assert_holds(&config, &["objectViewer", "clusters/demo/pools/workers/"]);
    assert!(!text.contains("roles/compute") && !text.contains("iam_binding"));
}

#[test]
fn every_name_fits() {
    let [.., long] = variants();
    let text = rendered(&long);
    let mut seen = 0;
    for line in text.lines() {
        let limit = match line.split_whitespace().collect::<Vec<_>>()[..] {
            // Records have names of another kind.
            ["name", "=", name] if name.starts_with('"') && !name.contains('.') => 63,
            ["account_id", ..] => 30,
            ["name_prefix", ..] => 37,
            _ => continue,
        };
        assert!(line.split('"').nth(1).unwrap().len() <= limit, "{line}");
        seen += 1;
    }
    assert!(seen > 40, "{seen}");
}

#[test]
fn a_label_that_gce_does_not_take_is_refused() {
    let spec = edited(EXAMPLE, "[cloud]", "[cloud]\ntags = { Owner = 'John Doe' }");
    assert_holds(&check(&spec).diagnostics[0].cause, &["no such label"]);
}

#[test]
fn a_pool_that_runs_as_the_control_plane_does_is_warned_of() {
    let warned = |spec: String| {
        let checked = check(&spec);
        assert!(checked.value.is_some(), "{:?}", checked.diagnostics);
        let all = checked.diagnostics.iter();
        all.filter(|it| it.cause.contains("the CAs' keys")).count()
    };
    let (for_all, account) = (
        "instance_type = \"e2-standard-2\"",
        "service_account = 'default'",
    );
    assert_eq!(
        warned(edited(EXAMPLE, for_all, &format!("{for_all}, {account}"))),
        2
    );
    assert_eq!(
        warned(edited(EXAMPLE, "gce = {}", &format!("gce.{account}"))),
        0
    );
    let profile = "instance_profile = 'all', instance_type";
    assert_eq!(warned(edited(AWS, "instance_type", profile)), 1);
}

#[test]
fn a_stock_image_that_reads_no_user_data_is_warned_of() {
    let with = |image: &str| {
        let pool = "[pools.stock]\nrole = 'worker'\ncount = 1\nbootstrap = {}";
        check(&format!("{EXAMPLE}\n{pool}\ngce.image = '{image}'\n")).diagnostics
    };
    assert_holds(&with("debian-cloud/debian-13")[0].cause, &["no cloud-init"]);
    assert!(with("ubuntu-os-cloud/ubuntu-2404-lts-amd64").is_empty());
}

#[test]
fn more_pools_than_one_account_can_serve_are_warned_of() {
    let with = |count| {
        let pools = (0..count).map(|n| {
            format!("[pools.w{n}]\nrole = 'worker'\nimage = 'node'\ncount = 1\ngce = {{}}\n")
        });
        check(&format!("{EXAMPLE}\n{}", String::from_iter(pools))).diagnostics
    };
    assert!(with(19).is_empty());
    assert_holds(&with(20)[0].cause, &["only 20 pools"]);
}

fn stacks() -> Project {
    let all = Project::empty();
    for (number, spec) in variants().iter().enumerate() {
        all.write(&format!("m{number}/main.tf"), rendered(spec));
    }
    all
}

#[test]
#[ignore = "needs tests/run"]
fn the_files_are_laid_out_as_tofu_would() {
    Tofu::new(&stacks().dir).formatted();
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run --full"]
    fn googles_provider_accepts_every_variant() {
        let all = stacks();
        for number in 0..variants().len() {
            Tofu::new(all.path(&format!("m{number}"))).validate();
        }
    }
}
