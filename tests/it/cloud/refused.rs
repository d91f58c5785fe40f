//! Mistakes in a `[cloud]`.

use super::{AWS, check};
use crate::support::{Project, edited};

/// The spec has one mistake, which is shown at a line that holds `place`.
#[track_caller]
pub fn assert_refused(spec: &str, place: &str, cause: &str) {
    let checked = check(spec);
    let [found] = &checked.diagnostics[..] else {
        panic!("{spec}\n{:#?}", checked.diagnostics);
    };
    let line = spec.lines().nth(found.line - 1).unwrap();
    let is_it = checked.value.is_none() && line.contains(place) && found.cause.contains(cause);
    assert!(is_it, "{line}\n{found:#?}");
}

#[test]
fn mistakes_in_the_clouds_own_tables() {
    #[rustfmt::skip]
    let cases = [
        ("subnets.a = { zone = 'eu-west-1d' }", "not one of the cluster's zones"),
        ("subnets.a = { zone = 'us-east-1a' }", "not a zone of eu-west-1"),
        ("subnets.a = { cidr = '10.99.0.0/24' }", "`zone` is missing"),
        ("subnets.a = { zone = 'eu-west-1a', cidr = '10.1.0.0/24' }", "outside the network"),
        ("subnets.a = { zone = 'eu-west-1a', cidr = '10.99.0.0/29' }", "too small"),
        ("subnets.a = { zone = 'eu-west-1a', id = 'subnet-01234567' }", "in a network that exists"),
        ("subnets.a = { zone = 'eu-west-1a', ipv6_cidr = '/56#1' }", "IPv6 range"),
        ("extra_ranges = ['10.99.1.0/24']", "overlaps 10.99.0.0/16"),
        ("ssh_access = ['anywhere']", "not an address range"),
        ("tags = { KubernetesCluster = 'other' }", "says whose a thing is"),
        ("tags = { 'kubernetes.io/cluster/demo.internal' = 'shared' }", "says whose a thing is"),
        ("etcd.main = { disk_type = 'io1', disk_iops = 1001 }", "at most 1000 IOPS"),
        ("etcd.main = { disk_type = 'io2', disk_iops = 10001 }", "at most 10000 IOPS"),
        ("etcd.main = { disk_gib = 8, disk_iops = 4001 }", "at most 4000 IOPS"),
        ("etcd.main = { disk_type = 'gp2', disk_iops = 100 }", "cannot be chosen"),
        ("etcd.main = { disk_throughput = 751 }", "at most 750 MiB/s"),
        ("etcd.main = { disk_type = 'st1' }", "no st1 volume has 20 GiB"),
        ("etcd.main = { disk_encrypted = false, disk_key = 'k' }", "not encrypted"),
        ("etcd.main.machines.control-2 = { disk_iops = 10001 }", "at most 10000 IOPS"),
        ("etcd.main.machines.control-4 = { member = 'a' }", "not a machine that runs etcd"),
        ("etcd.main.machines.control-1 = { member = 'control-2' }", "two machines are the member"),
        ("etcd.cilium = {}", "unknown key"),
        ("gce = {}", "unknown key"),
    ];
    for (line, cause) in cases {
        assert_refused(&format!("{AWS}{line}"), line, cause);
    }
    let overlapping = "subnets.a = { zone = 'eu-west-1a', cidr = '10.99.0.0/20' }\n\
                       subnets.b = { zone = 'eu-west-1b', cidr = '10.99.8.0/24' }";
    assert_refused(
        &format!("{AWS}{overlapping}"),
        "subnets.b",
        "overlaps the subnet a",
    );
    let outside = format!("{AWS}name = 'demo.example.org'\n[dns]\nzone = 'example.com'");
    assert_refused(&outside, "zone = ", "is not in this zone");
}

#[test]
fn mistakes_in_a_group() {
    #[rustfmt::skip]
    let cases = [
        (1, "zones = ['eu-west-1d']", "not one of the cluster's zones"),
        (1, "subnets = ['eu-west-1x']", "not a subnet of this cluster"),
        (1, "subnets = ['eu-west-1a', 'eu-west-1a']", "listed twice"),
        (1, "subnets = ['eu-west-1a', 'utility-eu-west-1b']", "is utility, and eu-west-1a is private"),
        (1, "subnets = ['eu-west-1a'], zones = ['eu-west-1b']", "no subnet in eu-west-1b"),
        (1, "api_only = true", "for a control-plane pool"),
        (1, "fixed_addresses = ['10.99.32.9']", "only machines that run etcd"),
        (0, "fixed_addresses = ['10.99.32.9']", "1 addresses for 3 machines"),
        (0, "fixed_addresses = ['10.99.32.9', '10.99.64.9', '10.99.96.1']", "cannot have 10.99.96.1"),
        (0, "zones = ['eu-west-1a'], fixed_addresses = ['10.99.32.9', '10.99.32.8', '10.99.32.9']", "given twice"),
    ];
    for (pool, keys, cause) in cases {
        let image = format!("abcdef{pool}\"");
        assert_refused(
            &edited(AWS, &image, &format!("{image}, {keys}")),
            keys,
            cause,
        );
    }
    let one = edited(AWS, "count = 3", "count = 1");
    for keys in [
        "zones = ['eu-west-1a', 'eu-west-1b']",
        "subnets = ['eu-west-1a', 'eu-west-1b']",
    ] {
        let spec = edited(&one, "abcdef0\"", &format!("abcdef0\", {keys}"));
        assert_refused(&spec, keys, "lies in one zone");
    }
}

#[test]
fn mistakes_that_span_tables() {
    let listed = "[pools.more]\nrole = 'control-plane'\nhosts = { a = '10.99.0.9', b = '10.99.0.8' }\n[cloud]";
    let etcd = "[pools.store]\nrole = 'etcd'\ncount = 1\nbootstrap = {}\naws = { image = 'ami-01234567' }\n[cloud]";
    #[rustfmt::skip]
    let cases = [
        ("count = 3", "count = { min = 1, max = 3 }", "count", "member of etcd"),
        ("\"eu-west-1\"", "\"eu-west-1a\"", "region", "not a region of aws"),
        ("\"eu-west-1c\"", "\"eu-west-2c\"", "zones", "not a zone of eu-west-1"),
        ("\"aws\"", "\"vsphere\"", "platform", "a cloud that kbuild renders"),
        ("[pools.workers]", "[pools.control-2]", "[pools.control]", "a pool's name"),
        ("[network]", "apiserver.service-node-port-range = '9-1'\n[network]", "9-1", "range of node ports"),
        ("[cloud]", listed, "[pools.more]", "this one does not"),
        ("[cloud]", etcd, "[cloud]", "no fixed address"),
    ];
    for (old, new, place, cause) in cases {
        assert_refused(&edited(AWS, old, new), place, cause);
    }
    assert_refused(&edited(AWS, "0.0/16", "0.0/23"), "zones", "has no room");
}

#[test]
fn validate_names_the_line_and_the_remedy() {
    let project = Project::new(&format!("{AWS}[cloud.etcd.main]\ndisk_iops = 99000\n"));
    let said = ["kbuild.toml:25", "at most 10000 IOPS", "raise `disk_gib`"];
    project.kbuild(&["validate"]).exits(2).says(&said);
}
