//! The subnets, seats and tags that follow from a `[cloud]`.

use std::collections::BTreeSet;

use kbuild::cloud::{Cloud, GroupKind, Ipv6Range, node_ports, tags};

use super::{AWS, valid};
use crate::support::edited;

fn subnets(cloud: &Cloud) -> Vec<String> {
    let all = cloud.subnets.values();
    (all.map(|it| format!("{} {} {}", it.name, it.kind, it.cidr.unwrap()))).collect()
}

fn seats(cloud: &Cloud) -> Vec<String> {
    let all = cloud.seats().map(|(_, seat)| seat);
    (all.map(|it| format!("{} {} {}", it.name, it.zone, it.address))).collect()
}

#[test]
fn subnets_are_cut_as_tarmak_cuts_them_and_a_new_zone_moves_none() {
    let two = edited(AWS, ", \"eu-west-1c\"", "");
    let expected = [
        "eu-west-1a private 10.99.32.0/19",
        "eu-west-1b private 10.99.64.0/19",
        "utility-eu-west-1a utility 10.99.0.0/22",
        "utility-eu-west-1b utility 10.99.4.0/22",
    ];
    assert_eq!(subnets(&valid(&two).1), expected);
    let three = subnets(&valid(AWS).1);
    assert!(expected.iter().all(|it| three.contains(&it.to_string())));

    let (_, public) = valid(&format!("{two}topology = 'Public'"));
    let expected = [
        "eu-west-1a public 10.99.32.0/19",
        "eu-west-1b public 10.99.64.0/19",
    ];
    assert_eq!(subnets(&public), expected);
    assert!(public.groups["workers"].public_ip && !valid(&two).1.groups["workers"].public_ip);
}

#[test]
fn a_subnet_with_no_range_gets_one_that_is_free() {
    let given = "topology = 'public'\nsubnets.a = { zone = 'eu-west-1a' }\n\
                 subnets.b = { zone = 'eu-west-1b', cidr = '10.99.32.0/24' }";
    let (cluster, cloud) = valid(&format!("{AWS}{given}"));
    let expected = ["a public 10.99.64.0/19", "b public 10.99.32.0/24"];
    assert_eq!(subnets(&cloud), expected);
    let admitted = &cluster.pools["workers"].pulling.as_ref().unwrap().addresses;
    let admitted = Vec::from_iter(admitted.iter().map(ToString::to_string));
    assert_eq!(admitted, ["10.99.32.0/24", "10.99.64.0/19"]);
}

/// They are stored in etcd and in the cloud.
#[test]
fn the_addresses_of_seats_are_pinned() {
    let expected = [
        "control-1 eu-west-1a 10.99.50.136",
        "control-2 eu-west-1b 10.99.91.125",
        "control-3 eu-west-1c 10.99.112.55",
    ];
    assert_eq!(seats(&valid(AWS).1), expected);
}

#[test]
fn seats_in_the_smallest_subnet_each_get_a_usable_address() {
    for number in 0..40 {
        let spec = edited(AWS, "\"demo\"", &format!("\"demo-{number}\""));
        let spec = edited(&spec, "count = 3", "count = 5");
        let subnet = "subnets.a = { zone = 'eu-west-1a', cidr = '10.99.0.16/28', type = 'public' }";
        let (_, cloud) = valid(&format!("{spec}{subnet}"));
        let all = BTreeSet::from_iter(cloud.seats().map(|(_, seat)| seat.address));
        assert_eq!(all.len(), 5);
        assert!(*all.first().unwrap() >= "10.99.0.24".parse::<std::net::IpAddr>().unwrap());
        assert!(*all.last().unwrap() <= "10.99.0.29".parse::<std::net::IpAddr>().unwrap());
    }
}

#[test]
fn etcd_pools_take_the_seats_from_the_control_plane() {
    let etcd = "load_balancer.internal_api = true\netcd.events = { disk_gib = 30 }\n\
                [pools.store]\nrole = 'etcd'\ncount = 1\nbootstrap = {}\n\
                aws = { image = 'ami-01234567', fixed_addresses = ['10.99.32.4'] }";
    let (_, cloud) = valid(&format!("{AWS}{etcd}"));
    assert_eq!(seats(&cloud), ["store eu-west-1a 10.99.32.4"]);
    assert_eq!(cloud.groups["control"].kind, GroupKind::ControlPlane);
    let volumes = Vec::from_iter(cloud.volumes().map(|it| (&*it.name, it.gib)));
    let expected = [
        ("store.etcd-main.demo.internal", 20),
        ("store.etcd-events.demo.internal", 30),
    ];
    assert_eq!(volumes, expected);
}

#[test]
fn the_endpoints_follow_the_zone_and_the_port() {
    let endpoints = |spec: &str| {
        let (cluster, cloud) = valid(spec);
        let outer = cluster.kubernetes.unwrap().endpoint.unwrap();
        format!("{outer} {}", cloud.internal_endpoint.unwrap())
    };
    assert_eq!(
        endpoints(&format!("{AWS}[dns]\nzone = 'Example.COM.'")),
        "https://api.demo.example.com:443 https://api.internal.demo.example.com:443"
    );
    let own = edited(
        AWS,
        "[network]",
        "endpoint = 'https://k.example.com:6443'\n[network]",
    );
    assert_eq!(
        endpoints(&own),
        "https://k.example.com:6443 https://api.internal.demo.internal:6443"
    );
}

#[test]
fn with_ipv6_each_subnet_gets_a_range_of_its_own() {
    let (_, cloud) = valid(&format!("{AWS}ipv6 = true"));
    let ranges = Vec::from_iter(cloud.subnets.values().map(|it| it.ipv6.unwrap()));
    assert_eq!(ranges, [0, 2, 4, 1, 3, 5].map(Ipv6Range::Nth));
}

#[test]
fn the_node_port_range_is_the_api_servers() {
    let range = |text: &str| {
        let flag = format!("apiserver.service-node-port-range = '{text}'\n[network]");
        node_ports(&valid(&edited(AWS, "[network]", &flag)).0).unwrap()
    };
    assert_eq!(node_ports(&valid(AWS).0).unwrap(), 30000..=32767);
    assert_eq!(range("28000-32767"), 28000..=32767);
    assert_eq!(range("20000+10"), 20000..=20010);
}

#[test]
fn the_autoscaler_is_told_of_every_label_and_taint() {
    let marks =
        "role = \"worker\"\nlabels.tier = 'gpu'\ntaints = ['a=b:NoSchedule', 'c:NoExecute']";
    let (cluster, cloud) = valid(&edited(AWS, "role = \"worker\"", marks));
    let part = cloud.groups["workers"].parts()[0];
    let tags = tags::scaling_group(&cloud, &cluster.pools["workers"], part);
    let of = |key| &tags[&format!("k8s.io/cluster-autoscaler/node-template/{key}")];
    let expected = ["gpu", "b:NoSchedule", ":NoExecute"];
    assert_eq!(["label/tier", "taint/a", "taint/c"].map(of), expected);
}
