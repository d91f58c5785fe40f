//! CloudStack. Paths start at the spec of a CloudStackCluster, or of a machine.

use super::check::Findings;
use super::forms::{PATH, WORD};
use crate::cluster::Platform;
use crate::provider::Kind::{Choice, Flag, List, Map, Table, Text};
use crate::provider::{Key, Kind, Provider, Settings, key};

#[rustfmt::skip]
pub const PROVIDER: Provider = Provider {
    platform: Platform::Cloudstack,
    cluster: &[
        key("failure_domains", "failureDomains", List(&Table(FAILURE_DOMAIN))),
    ],
    machine: &[
        key("instance_type", "offering.name", Text),
        key("instance_type_id", "offering.id", Text),
        key("data_disk", "diskOffering", Table(DATA_DISK)),
        key("symlinks", "", Map(&PATH, &PATH)),
        key("affinity", "affinity", Choice(&["no", "pro", "anti", "soft-pro", "soft-anti"])),
        key("affinity_group_ids", "affinityGroupIDs", Kind::TEXTS),
        key("details", "details", Kind::TEXT_MAP),
        key("ssh_key", "sshKey", Text),
        key("uncompressed_user_data", "uncompressedUserData", Flag),
    ],
};

const EXAMPLE: &str = r#"[{ name = "a", zone = "zone1", network = "net1" }]"#;

#[rustfmt::skip]
const FAILURE_DOMAIN: &[Key] = &[
    key("name", "name", Kind::OBJECT_NAME).required("\"a\""),
    key("zone", "zone.name", Text),
    key("zone_id", "zone.id", Text),
    key("network", "zone.network.name", Text),
    key("network_id", "zone.network.id", Text),
    key("domain", "domain", Text),
    key("account", "account", Text),
    key("project", "project", Text),
    key("credentials_secret", "acsEndpoint.name", Kind::OBJECT_NAME).or("\"global\""),
];

const DATA_DISK: &[Key] = &[
    key("offering", "name", Text),
    key("offering_id", "id", Text),
    key("size_gib", "customSizeInGB", Kind::POSITIVE),
    key("mount_path", "mountPath", PATH).required("\"/var/data\""),
    key("device", "device", PATH).or("\"/dev/vdb\""),
    key("filesystem", "filesystem", WORD).or("\"ext4\""),
    key("label", "label", WORD).or("\"data_disk\""),
];

pub(super) fn check(found: &mut Findings, site: &Settings) {
    let at = ["machines", "cloudstack", "failure_domains"];
    let domains = site.tables("failure_domains");
    if domains.is_empty() && found.has_control_plane {
        found.missing(&at[..2], "failure_domains", EXAMPLE);
    }
    for domain in &domains {
        found.name_or_id(&at, domain, "zone");
        found.name_or_id(&at, domain, "network");
    }
    found.failure_domains(&at, &domains);
    for (pool, managed) in found.cluster.managed_pools() {
        let (at, machine) = (
            ["pools", pool.name.as_str(), "cloudstack"],
            &managed.machine,
        );
        found.name_or_id(&at, machine, "instance_type");
        if let Some(disk) = machine.table("data_disk") {
            found.name_or_id(&[&at[..], &["data_disk"]].concat(), &disk, "offering");
        }
        let at = [&at[..], &["affinity"]].concat();
        found.at_most_one(&at, machine, ["affinity", "affinity_group_ids"]);
    }
}
