//! What a spec for machine-controller may say.

use kbuild::provider::machine_controller::{ROUTE, is_credential};
use kbuild::spec::Severity::{self, Error, Warning};

use super::{HEAD, LEAST, every_platform, spec, stock_image};
use crate::generated::parse;
use crate::support::Project;

fn finds(text: &str, severity: Severity, words: &str) {
    let found = parse(text).diagnostics;
    let is_it = found
        .iter()
        .any(|it| it.severity == severity && it.cause.contains(words));
    assert!(is_it, "no {words:?} in\n{text}\n{found:#?}");
}

#[test]
fn the_least_of_each_platform_is_valid() {
    for (platform, _) in LEAST {
        let image = stock_image(platform);
        let checked = parse(&spec(platform, &image));
        assert!(checked.diagnostics.is_empty(), "{:#?}", checked.diagnostics);
        if !image.is_empty() {
            finds(&spec(platform, ""), Error, "needs an image");
        }
    }
    let providers = every_platform()
        .into_iter()
        .map(|it| super::config(&it)["cloudProvider"].clone());
    assert_eq!(Vec::from_iter(providers), LEAST.map(|it| it.0));
}

#[test]
fn what_the_controller_would_refuse_is_refused_in_the_spec() {
    #[rustfmt::skip]
    let cases = [
        ("aws", "aws.disk_type = \"gp9\"", "gp9"),
        ("aws", "aws.disk_gib = 0", "out of range"),
        ("aws", "aws.spot_max_price = \"$1\"", "not a price"),
        ("aws", "aws.subnet = {}", "one source"),
        ("aws", "aws.security_groups = [{}]", "one source"),
        ("aws", "machines.max_surge = \"0%\"", "both 0"),
        ("aws", "labels.workerset = \"other\"", "finds its machines"),
        ("aws", "machines = { selector.a = \"b\", machine_labels.a = \"c\" }", "another value"),
        ("aws", "machines.annotations.\"cluster.k8s.io/cluster-api-autoscaler-node-group-max-size\" = \"9\"", "`count`"),
        ("aws", "machines.annotations.\"k8c.io/operating-system-profile\" = \"mine\"", "key of its own"),
        ("aws", "machines.static_network.address = \"192.0.2.21\"", "address in a network"),
        ("aws", "machines.cloud_config = '{\"aadClientSecret\": \"x\"}'", "holds a credential"),
        ("aws", "kubelet.max-pods = \"many\"", "whole number"),
        ("azure", "azure.vtpm = true", "trusted launch"),
        ("azure", "azure.data_disk_type = \"UltraSSD_LRS\"\nazure.availability_set = \"a\"", "availability set"),
        ("azure", "azure.public_ip_sku = \"Basic\"\nmachines.ip_family = \"IPv4+IPv6\"", "one IP family"),
        ("digitalocean", "machines.os = \"flatcar\"", "no image of flatcar"),
        ("digitalocean", "digitalocean.image = \"mine\"", "image of yours"),
        ("gce", "gce.image = \"projects/p/global/images/i\"", "before every image"),
        ("gce", "machines.ip_family = \"IPv6\"", "IPv6 alone"),
        ("hetzner", "hetzner.location = \"fsn1\"\nhetzner.datacenter = \"fsn1-dc14\"", "exclude each other"),
        ("hetzner", "hetzner.public_ip = false\nhetzner.public_ipv6 = false", "no address"),
        ("nutanix", "nutanix.proxy = \"http://me:x@proxy\"", "holds a login"),
        ("openstack", "openstack.tags.machine-uid = \"1\"", "for itself"),
        ("openstack", "openstack.ready_check_period = \"5\"", "length of time"),
        ("packet", "packet.facilities = []", "both missing"),
        ("vsphere", "vsphere.datastore_cluster = \"all\"", "exclude each other"),
        ("vsphere", "vsphere.network = \"a\"\nvsphere.networks = [\"b\"]", "exclude each other"),
        ("vsphere", "vsphere.anti_affinity = true", "vSphere cluster"),
        ("vsphere", "vsphere.tags = [{ category_id = \"c\" }]", "neither `id` nor `name`"),
    ];
    for (platform, pool, words) in cases {
        finds(&spec(platform, pool), Error, words);
    }
    let bare = spec("aws", "aws.security_groups = []");
    finds(&bare, Warning, "no `security_groups`");
}

#[test]
fn config_that_cannot_reach_a_machine_is_named() {
    for own in [
        "files.\"/etc/motd\".text = \"hi\"",
        "sysctls.\"vm.swappiness\" = 1",
        "kubelet.v = 4",
    ] {
        let text = spec("hetzner", own);
        finds(&text, Error, "cannot reach pool workers");
        let inherited = spec("hetzner", &format!("[roles.worker]\n{own}"));
        finds(&inherited, Warning, "cannot reach pool workers");
        assert!(parse(&inherited).value.is_some());
    }
    let fixed = "machines.static_network.address = \"192.0.2.21/24\"";
    let many = spec("hetzner", &format!("count = 2\n{fixed}"));
    finds(&many, Warning, "the same address");
    finds(&many, Warning, "no static network on ubuntu");

    let own = |more: &str| spec("hetzner", &format!("image = \"node\"\n{more}"));
    finds(&own(fixed), Error, "whose user data kbuild writes");
    finds(
        &own("machines.os = \"rhel\""),
        Warning,
        "whose user data kbuild writes",
    );
}

#[test]
fn an_image_that_nutanix_would_start_by_bios_is_warned_of() {
    let own = spec("nutanix", "image = \"node\"");
    finds(&own, Warning, "cannot ask Nutanix for UEFI");
}

#[test]
fn an_image_for_cluster_api_is_refused() {
    let pool = "image = \"node\"\n[images.capi]\nrecipes = [\"kubeadm\"]";
    let text =
        spec("hetzner", pool).replace("image = \"node\"\n[images", "image = \"capi\"\n[images");
    finds(&text, Error, "image capi");
}

#[test]
fn a_credential_in_the_spec_is_refused_and_not_shown() {
    let mut text = HEAD.to_owned();
    let mut count = 0;
    for provider in ROUTE.providers {
        text += &format!("[machines.{}]\n", provider.platform);
        for key in provider.machine.iter().filter(|key| is_credential(key)) {
            text += &format!("{} = \"hunter2\"\n\n\n", key.name);
            count += 1;
        }
    }
    let found = parse(&text).diagnostics;
    let refusals = found
        .iter()
        .filter(|it| it.cause.contains("a credential does not belong"));
    assert_eq!((refusals.count(), count), (19, 19));
    let ran = Project::new(&text).kbuild(&["validate"]).exits(2);
    assert!(!ran.stderr.contains("hunter2"), "{}", ran.stderr);
}
