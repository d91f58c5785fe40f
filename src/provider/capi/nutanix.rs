//! Nutanix. Paths start at the spec of a NutanixCluster, or of a machine.
//!
//! A cluster, subnet, project or image is given by its name or its UUID, which code tells apart.

use kbuild_publish::Api;

use super::check::{Findings, published_to};
use super::forms::{SCRIPT, WORD, host_and_port};
use crate::cluster::{Cluster, Platform};
use crate::provider::Kind::{Any, Choice, Flag, List, Map, Number, Table, Text};
use crate::provider::{Key, Kind, Provider, Settings, key};

pub const USUAL_PORT: u16 = 9440;
const ONE_OR_MORE: Kind = Any(&[Text, Kind::TEXTS]);

#[rustfmt::skip]
pub const PROVIDER: Provider = Provider {
    platform: Platform::Nutanix,
    cluster: &[
        key("server", "prismCentral.address", Text),
        key("port", "prismCentral.port", Number(1, 65535)),
        key("insecure", "prismCentral.insecure", Flag),
        key("ca", "prismCentral.additionalTrustBundle.data", SCRIPT),
        key("credentials_secret", "prismCentral.credentialRef.name", Kind::OBJECT_NAME),
        key("failure_domains", "", List(&Table(FAILURE_DOMAIN))),
        key("cloud_controller", "", Any(&[Flag, Table(CLOUD_CONTROLLER)])),
    ],
    machine: &[
        key("cpus", "vcpuSockets", Kind::POSITIVE).or("2"),
        key("cpu_cores", "vcpusPerSocket", Kind::POSITIVE).or("1"),
        key("memory_mib", "", Kind::POSITIVE).or("4096"),
        key("disk_gib", "", Kind::POSITIVE).or("40"),
        key("cluster", "", Text),
        key("subnet", "", ONE_OR_MORE),
        key("project", "", Text),
        key("categories", "", Map(&Text, &ONE_OR_MORE)),
        key("gpus", "", List(&Any(&[Text, Kind::NATURAL]))),
        key("boot_type", "bootType", Choice(&["legacy", "uefi"])),
    ],
};

pub const CLOUD_CONTROLLER: &[Key] = &[
    key("image", "", WORD),
    key("credentials_secret", "", Kind::OBJECT_NAME),
    key("ignored_addresses", "", Kind::TEXTS),
];

const FAILURE_DOMAIN: &[Key] = &[
    key("name", "name", Kind::OBJECT_NAME).required("\"a\""),
    key("cluster", "", Text).required("\"prism-cluster\""),
    key("subnet", "", ONE_OR_MORE).required("\"nodes\""),
    key("control_plane", "controlPlane", Flag).or("true"),
];

/// Prism Central, as `[machines.nutanix]` or else `[providers.nutanix]` names it.
pub fn server<'a>(cluster: &'a Cluster, site: &'a Settings) -> Option<(&'a str, u16)> {
    let (host, port) = match (
        site.text("server"),
        published_to(cluster, Platform::Nutanix),
    ) {
        (Some(host), _) => (host, None),
        (None, Some(Api::Nutanix(published))) => host_and_port(published.endpoint.as_ref()?),
        _ => return None,
    };
    let own = site.number("port").and_then(|port| port.try_into().ok());
    Some((host, own.or(port).unwrap_or(USUAL_PORT)))
}

pub fn subnets(settings: &Settings) -> Vec<&str> {
    (settings.text("subnet")).map_or_else(|| settings.texts("subnet"), |one| vec![one])
}

pub(super) fn check(found: &mut Findings, site: &Settings) {
    let at = ["machines", "nutanix", "failure_domains"];
    if found.has_control_plane && server(found.cluster, site).is_none() {
        found.missing(&at[..2], "server", "\"prism.example.com\"");
    }
    let domains = site.tables("failure_domains");
    found.failure_domains(&at, &domains);
    if domains.iter().any(|domain| subnets(domain).is_empty()) {
        found.missing(&at, "subnet", "\"nodes\"");
    }
    for (pool, managed) in found.cluster.managed_pools() {
        let (at, machine) = (["pools", pool.name.as_str(), "nutanix"], &managed.machine);
        let is_placed = !domains.is_empty() || managed.settings.has("failure_domain");
        if !is_placed && !machine.has("cluster") {
            found.missing(&at, "cluster", "\"prism-cluster\"");
        }
        if !is_placed && subnets(machine).is_empty() {
            found.missing(&at, "subnet", "\"nodes\"");
        }
        found.distinct(&at, "subnet", subnets(machine));
        if pool.image.is_some() && machine.text("boot_type") == Some("legacy") {
            let at = [&at[..], &["boot_type"]].concat();
            found.error(&at, "kbuild's images boot by UEFI only", "take it out");
        }
    }
}
