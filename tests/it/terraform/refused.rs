//! Mistakes in the keys for AWS.

use super::{PUBLIC, SHARED};
use crate::cloud::refused::assert_refused;
use crate::cloud::{AWS, check};
use crate::support::edited;

fn with_pool_keys(image: &str, keys: &str) -> String {
    edited(
        AWS,
        &format!("{image}\" }}"),
        &format!("{image}\", {keys} }}"),
    )
}

#[test]
fn mistakes_in_a_pools_table() {
    let big = format!(
        r#"policy = '{{"Effect":"Allow","Action":"s3:*","Resource":"{}"}}'"#,
        "x".repeat(10_000)
    );
    let many = Vec::from_iter((0..45).map(|it| format!("k{it} = 'v'"))).join(", ");
    let many = format!("tags = {{ {many} }}");
    #[rustfmt::skip]
    let workers = [
        ("instance_type = 'medium'", "not an instance type"),
        ("instance_type = 'm7g.large'", "cannot run this pool's amd64"),
        ("disk_type = 'io1', disk_iops = 6401", "at most 6400 IOPS"),
        ("disk_type = 'st1'", "no machine boots"),
        ("disk_encrypted = false, disk_key = 'k'", "not encrypted"),
        ("volumes = [{ device = '/dev/xvda', disk_gib = 9 }]", "not a device"),
        ("volumes = [{ device = '/dev/sdf', disk_gib = 9 }, { device = '/dev/xvdf', disk_gib = 9 }]", "another volume's"),
        ("spot_max_price = '$1'", "not a spot price"),
        ("spot = true, warm_pool = {}", "on-demand machines"),
        ("warm_pool = { min = 3, max = 2 }", "above `max`"),
        ("mixed_instances = { instance_types = ['m5.large'], cpus = { min = 2 } }", "not both"),
        ("mixed_instances = { instance_types = ['m5.large', 'm5.large'] }", "listed twice"),
        ("mixed_instances = { spot_pools = 2, spot_strategy = 'capacity-optimized' }", "lowest-price"),
        ("mixed_instances = { on_demand_base = 6 }", "largest count"),
        ("suspended_processes = ['Launch']", "not a value"),
        ("security_group = 'default'", "not the ID"),
        ("instance_profile = 'arn:aws:iam::1:role/x'", "not an instance profile"),
        ("policy = '{'", "not JSON"),
        ("policy = '[{\"Effect\": \"Allow\"}]'", "not whole"),
        ("policy_arns = ['ReadOnly']", "not an ARN"),
        ("ingress = [{ ports = '9-1', from = [] }]", "not a range of ports"),
        ("tags = { 'aws:x' = 'y' }", "for itself"),
        (&big, "IAM takes 10240"),
        (&many, "AWS takes 50"),
    ];
    for (keys, cause) in workers {
        assert_refused(&with_pool_keys("def1", keys), keys, cause);
    }
    for (keys, cause) in [
        ("mixed_instances = {}", "network interface"),
        ("capacity_rebalance = true", "network interface"),
        (
            "volumes = [{ device = '/dev/sdu', disk_gib = 9 }]",
            "etcd's",
        ),
    ] {
        assert_refused(&with_pool_keys("def0", keys), keys, cause);
    }
}

#[test]
fn mistakes_in_the_network_and_the_balancer() {
    #[rustfmt::skip]
    let cases = [
        ("network = 'default'", "not the ID"),
        ("extra_ranges = ['100.64.0.0/10']", "a VPC cannot have"),
        ("tags = { team = 'a&b' }", "IAM takes no such tag"),
        ("tags = { name = 'a' }", "refuses to have both"),
        ("subnets.a = { zone = 'eu-west-1a' }", "needs a public subnet"),
        ("subnets.a = { zone = 'eu-west-1a', egress = 'igw-1' }", "not a way out"),
        ("subnets.a = { zone = 'eu-west-1a', egress = 'external', routes = { '10.1.0.0/16' = 'pcx-1' } }", "not kbuild's"),
        ("subnets.a = { zone = 'eu-west-1a', egress = 'nat-1', routes = { '10.99.0.0/24' = 'pcx-1' } }", "in the network itself"),
        ("subnets = { a = { zone = 'eu-west-1a', egress = 'nat-1' }, b = { zone = 'eu-west-1a', egress = 'nat-2' } }", "different way out"),
        ("load_balancer = { subnets = [{ name = 'nowhere' }] }", "not a subnet"),
        ("load_balancer = { class = 'classic', certificate = 'arn:aws:acm:r:1:c' }", "cannot both"),
        ("load_balancer = { certificate = 'arn:aws:acm:r:1:c', certificate_port = 443 }", "client certificates"),
        ("load_balancer = { tls_policy = 'x' }", "no `certificate`"),
        ("load_balancer = { access_log = { bucket = 'b', interval_minutes = 6 } }", "no such interval"),
    ];
    for (line, cause) in cases {
        assert_refused(&format!("{AWS}{line}"), line, cause);
    }
    let name = format!("name = '{0}.{0}'", "n".repeat(60));
    assert_refused(&format!("{AWS}{name}"), &name, "too long for AWS");
    for (subnets, cause) in [
        (
            "{ name = 'inner' }, { name = 'theirs' }",
            "second in its zone",
        ),
        (
            "{ name = 'inner', elastic_ip = 'eipalloc-1' }",
            "public network",
        ),
    ] {
        let keys = format!("subnets = [{subnets}], class =");
        assert_refused(&edited(SHARED, "class =", &keys), &keys, cause);
    }
    let elsewhere = edited(SHARED, "door.guest.internal", "door.example.com");
    assert_refused(&elsewhere, "door.example.com", "not in the zone");
}

#[test]
fn mistakes_in_the_platforms_own_table() {
    #[rustfmt::skip]
    let cases = [
        ("key_pair = true", "no RSA or Ed25519 key"),
        ("bastion_load_balancer = {}", "no group is a bastion"),
        ("rebalance_events = true", "no queue"),
        ("service_accounts = [{ namespace = 'a', name = 'b' }]", "no issuer"),
    ];
    for (keys, cause) in cases {
        assert_refused(&with_pool_keys("t3.medium", keys), keys, cause);
    }
    let wild = edited(PUBLIC, "\"reader\"", "\"read*\"");
    assert_refused(&wild, "read*", "not the name");
}

#[test]
fn a_pool_is_warned_of_rights_that_it_would_share() {
    let spec = edited(PUBLIC, "spot = true", "spot = true\nrights = ['ecr']");
    let checked = check(&spec);
    let [found] = &checked.diagnostics[..] else {
        panic!("{:#?}", checked.diagnostics);
    };
    assert!(checked.value.is_some() && found.cause.contains("shares the role nodes."));
}

#[test]
fn a_rule_that_reaches_further_than_it_seems_is_warned_of() {
    let open = |ports| format!("ingress = [{{ ports = '{ports}', from = ['0.0.0.0/0'] }}]");
    let more = "[pools.more]\nrole = 'worker'\ncount = 1\nbootstrap = {}\naws.image = 'ami-0123456789abcdef1'";
    let balancer = "load_balancer = { internal_api = true }";
    #[rustfmt::skip]
    let cases = [
        (with_pool_keys("t3.medium", "security_group = 'sg-1'"), Some("open to this pool")),
        (with_pool_keys("def0", &open("2000-2379")), Some("opens etcd's ports")),
        (with_pool_keys("def0", &open("2385-9000")), None),
        (with_pool_keys("def1", &open("2000-3000")), None),
        (with_pool_keys("def1", &open("80-81")) + more, Some("is opened too")),
        (format!("{AWS}{balancer}"), None),
        (format!("{AWS}{balancer}\ntopology = 'public'"), Some("from public addresses")),
    ];
    for (spec, cause) in cases {
        let checked = check(&spec);
        let is_it = match (&checked.diagnostics[..], cause) {
            ([found], Some(cause)) => found.cause.contains(cause),
            (all, cause) => all.is_empty() && cause.is_none(),
        };
        assert!(
            is_it && checked.value.is_some(),
            "{spec}\n{:#?}",
            checked.diagnostics
        );
    }
}
