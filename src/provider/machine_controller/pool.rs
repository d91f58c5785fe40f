//! `[pools.NAME.machines]`. Paths start at the MachineDeployment.

use super::values::{CLOUD_CONFIG, IP, IP_WITH_PREFIX, SSH_KEY};
use crate::provider::{Key, Kind, key};

macro_rules! config {
    ($field:literal) => {
        concat!("spec.template.spec.providerSpec.value.", $field)
    };
}

/// Only older controllers take the last two.
const SYSTEMS: Kind = Kind::Choice(&[
    "ubuntu",
    "flatcar",
    "rhel",
    "rockylinux",
    "amzn2",
    "centos",
    "sles",
]);
const FAMILIES: Kind = Kind::Choice(&["IPv4", "IPv6", "IPv4+IPv6", "IPv6+IPv4"]);

/// Each system reads its own and passes over the rest. RHEL's passwords, tokens and activation
/// keys have no key, since the controller takes them only in clear.
#[rustfmt::skip]
const OS_OPTIONS: Kind = Kind::Table(&[
    key("upgrade_on_boot", "distUpgradeOnBoot", Kind::Flag),
    key("disable_auto_update", "disableAutoUpdate", Kind::Flag),
    key("disable_locksmith", "disableLocksmithD", Kind::Flag),
    key("disable_update_engine", "disableUpdateEngine", Kind::Flag),
    key("provisioning", "provisioningUtility", Kind::Choice(&["ignition", "cloud-init"])),
    key("attach_subscription", "attachSubscription", Kind::Flag),
    key("use_satellite", "rhelUseSatelliteServer", Kind::Flag),
    key("satellite_server", "rhelSatelliteServer", Kind::Text),
    key("organization", "rhelOrganizationName", Kind::Text),
]);

const STATIC_NETWORK: Kind = Kind::Table(&[
    key("address", "cidr", IP_WITH_PREFIX),
    key("gateway", "gateway", IP),
    key("dns", "dns.servers", Kind::List(&IP)),
]);

#[rustfmt::skip]
pub const KEYS: &[Key] = &[
    key("os", config!("operatingSystem"), SYSTEMS),
    key("os_options", config!("operatingSystemSpec"), OS_OPTIONS),
    key("os_profile", "", Kind::OBJECT_NAME),
    key("authorized_keys", "", Kind::List(&SSH_KEY)),
    key("ssh_ca", config!("caPublicKey"), SSH_KEY),
    key("cloud_config", config!("overwriteCloudConfig"), CLOUD_CONFIG),
    key("static_network", config!("network"), STATIC_NETWORK),
    key("ip_family", config!("network.ipFamily"), FAMILIES),
    key("max_surge", "spec.strategy.rollingUpdate.maxSurge", Kind::COUNT_OR_PERCENT),
    key("max_unavailable", "spec.strategy.rollingUpdate.maxUnavailable", Kind::COUNT_OR_PERCENT),
    key("min_ready_seconds", "spec.minReadySeconds", Kind::NATURAL).or("0"),
    key("progress_deadline_seconds", "spec.progressDeadlineSeconds", Kind::POSITIVE),
    key("revision_history_limit", "spec.revisionHistoryLimit", Kind::NATURAL),
    key("paused", "", Kind::Flag),
    key("selector", "", Kind::LABELS),
    key("labels", "", Kind::LABELS),
    key("annotations", "", Kind::ANNOTATIONS),
    key("machine_labels", "", Kind::LABELS),
    key("machine_annotations", "", Kind::ANNOTATIONS),
    key("node_annotations", "spec.template.spec.metadata.annotations", Kind::ANNOTATIONS),
];
