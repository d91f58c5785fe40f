//! vSphere. Paths start at the spec of a VSphereCluster, or of a machine.

use kbuild_publish::Api;

use super::check::{Findings, published_to};
use super::forms::{ADDRESS, HARDWARE_VERSION, WORD, host_and_port};
use crate::cluster::{Cluster, Platform};
use crate::provider::Kind::{Any, Choice, Flag, List, Number, Table, Text};
use crate::provider::{Key, Kind, Provider, Settings, key};

#[rustfmt::skip]
pub const PROVIDER: Provider = Provider {
    platform: Platform::Vsphere,
    cluster: &[
        key("server", "server", Text),
        key("thumbprint", "thumbprint", Text),
        key("credentials_secret", "", Kind::OBJECT_NAME),
        key("identity", "", Kind::OBJECT_NAME),
        key("failure_domain_labels", "failureDomainSelector.matchLabels", Kind::LABELS),
        key("cloud_controller", "", Any(&[Flag, Table(CLOUD_CONTROLLER)])),
    ],
    machine: &[
        key("datacenter", "datacenter", Text),
        key("datastore", "datastore", Text),
        key("storage_policy", "storagePolicyName", Text),
        key("folder", "folder", Text),
        key("resource_pool", "resourcePool", Text),
        key("network", "", Text),
        key("networks", "network.devices", List(&Table(DEVICE))),
        key("cpus", "numCPUs", Number(2, 4096)),
        key("cores_per_socket", "numCoresPerSocket", Kind::POSITIVE),
        key("memory_mib", "memoryMiB", Kind::POSITIVE),
        key("disk_gib", "diskGiB", Kind::POSITIVE),
        key("extra_disks_gib", "additionalDisksGiB", List(&Kind::POSITIVE)),
        key("data_disks", "dataDisks", List(&Table(DATA_DISK))),
        key("clone_mode", "cloneMode", Choice(&["fullClone", "linkedClone"])),
        key("snapshot", "snapshot", Text),
        key("tags", "tagIDs", Kind::TEXTS),
        key("os", "os", Choice(&["Linux", "Windows"])),
        key("hardware_version", "hardwareVersion", HARDWARE_VERSION),
        key("power_off_mode", "powerOffMode", Choice(&["hard", "soft", "trySoft"])),
        key("vmx", "customVMXKeys", Kind::TEXT_MAP),
        key("pci_devices", "pciDevices", List(&Table(PCI_DEVICE))),
    ],
};

pub const CLOUD_CONTROLLER: &[Key] = &[
    key("image", "", WORD),
    key("insecure", "", Flag),
    key("credentials_secret", "", Kind::OBJECT_NAME),
];

const DEVICE: &[Key] = &[
    key("name", "networkName", Text).required("\"VM Network\""),
    key("dhcp4", "dhcp4", Flag),
    key("dhcp6", "dhcp6", Flag),
    key("address_pools", "addressesFromPools", List(&Table(IP_POOL))),
    key("gateway4", "gateway4", ADDRESS),
    key("gateway6", "gateway6", ADDRESS),
    key("nameservers", "nameservers", List(&ADDRESS)),
    key("search_domains", "searchDomains", List(&WORD)),
    key("mtu", "mtu", Number(68, 65535)),
];

#[rustfmt::skip]
const IP_POOL: &[Key] = &[
    key("name", "name", Kind::OBJECT_NAME).required("\"nodes\""),
    key("kind", "kind", WORD).or("\"InClusterIPPool\""),
    key("group", "apiGroup", Kind::OBJECT_NAME).or("\"ipam.cluster.x-k8s.io\""),
];

#[rustfmt::skip]
const DATA_DISK: &[Key] = &[
    key("name", "name", Text).required("\"data\""),
    key("size_gib", "sizeGiB", Kind::POSITIVE).required("100"),
    key("provisioning", "provisioningMode", Choice(&["Thin", "Thick", "EagerlyZeroed"])),
];

const PCI_DEVICE: &[Key] = &[
    key("device_id", "deviceId", Kind::NATURAL),
    key("vendor_id", "vendorId", Kind::NATURAL),
    key("vgpu_profile", "vGPUProfile", Text),
    key("label", "customLabel", Text),
];

/// One of the keys that `[providers.vsphere]` has too, and so stands in for.
pub fn setting<'a>(cluster: &'a Cluster, settings: &'a Settings, name: &str) -> Option<&'a str> {
    settings.text(name).or_else(|| {
        let Api::Vsphere(site) = published_to(cluster, Platform::Vsphere)? else {
            return None;
        };
        match name {
            "server" => Some(host_and_port(site.endpoint.as_ref()?).0),
            "datacenter" => site.datacenter.as_deref(),
            "datastore" if !settings.has("storage_policy") => site.datastore.as_deref(),
            "resource_pool" => site.resource_pool.as_deref(),
            "network" => site.network.as_deref(),
            _ => None,
        }
    })
}

pub(super) fn check(found: &mut Findings, site: &Settings) {
    let cluster = found.cluster;
    if setting(cluster, site, "server").is_none() {
        found.missing(
            &["machines", "vsphere"],
            "server",
            "\"vcenter.example.com\"",
        );
    }
    let at = ["machines", "vsphere", "identity"];
    found.at_most_one(&at, site, ["credentials_secret", "identity"]);
    for (pool, managed) in cluster.managed_pools() {
        let (at, machine) = (["pools", pool.name.as_str(), "vsphere"], &managed.machine);
        if setting(cluster, machine, "datacenter").is_none() {
            found.missing(&at, "datacenter", "\"dc1\"");
        }
        if machine.tables("networks").is_empty() && setting(cluster, machine, "network").is_none() {
            found.missing(&at, "network", "\"VM Network\"");
        }
        let is_whole = |device: &Settings| {
            let has_profile = device.has("vgpu_profile");
            device.has("device_id") != has_profile && device.has("vendor_id") != has_profile
        };
        if !machine.tables("pci_devices").iter().all(is_whole) {
            let cause = "a device has either `device_id` and `vendor_id`, or `vgpu_profile`";
            let at = [&at[..], &["pci_devices"]].concat();
            found.error(&at, cause, "give each one of the two");
        }
    }
}
