//! What `[cloud]` takes on GCE.

use super::{GROUP, Keys, LOAD_BALANCER, SUBNET, VOLUME, WITH_REGION, joined, key};
use crate::cloud::{Cloud, GroupKind};
use crate::cluster::{Cluster, Invalid, Platform};
use crate::provider::{Kind, Objection};

const PROJECT: Kind = Kind::Form(|text| {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.:".contains(c);
    match !text.is_empty() && text.chars().all(is_allowed) {
        true => Ok(()),
        false => Err(Invalid::not(text, "a project's ID", "write \"my-project\"")),
    }
});

/// IAM gives one account one role under no more conditions, and each pool takes one.
const POOLS_PER_ACCOUNT: usize = 20;

const ACCELERATOR: Kind = Kind::Table(&[
    key("type", Kind::Text).required("\"nvidia-l4\""),
    key("count", Kind::Number(1, 16)).or("1"),
]);

#[rustfmt::skip]
pub const KEYS: Keys = Keys {
    platform: Platform::Gce,
    cloud: WITH_REGION,
    subnet: joined!(SUBNET, &[key("egress", Kind::Choice(&["external"]))]),
    load_balancer: LOAD_BALANCER,
    volume: joined!(VOLUME, &[
        key("disk_type", Kind::Text),
        key("disk_iops", Kind::POSITIVE),
        key("disk_throughput", Kind::POSITIVE),
        key("disk_key", Kind::Text),
    ]),
    own: &[key("project", PROJECT).required("\"my-project\"")],
    group: joined!(GROUP, &[
        key("instance_type", Kind::Text).required("\"e2-standard-2\""),
        key("disk_type", Kind::Text).or("\"pd-balanced\""),
        key("spot", Kind::Flag),
        key("accelerators", Kind::List(&ACCELERATOR)),
        key("service_account", Kind::Text),
        key("roles", Kind::TEXTS),
        key("network_tags", Kind::List(&super::NAME)),
    ]),
    check,
};

fn check(cluster: &Cluster, cloud: &Cloud) -> Vec<Objection> {
    let mut all = Vec::new();
    labels(&["cloud", "tags"], cloud.tags.iter(), &mut all);
    for (pool, group) in &cloud.groups {
        let at = |key| ["pools", pool, "gce", key];
        labels(&at("tags"), group.settings.pairs("tags"), &mut all);
        if !pool.starts_with(|c: char| c.is_ascii_lowercase()) {
            let cause = "on GCE a machine's name starts with a letter";
            all.push(Objection::error(&["pools", pool], cause, "rename the pool"));
        }
        if group.settings.is_on("spot") && !group.seats.is_empty() {
            let cause = "GCE may end all of etcd's members at once";
            all.push(Objection::warning(&at("spot"), cause, "remove it"));
        }
        let placement = cluster.pools[pool].placement.as_ref();
        let stock = placement.and_then(|it| it.stock.as_deref());
        if stock.is_some_and(|it| it.contains("debian-cloud/")) {
            let cause = "Google's Debian images have no cloud-init, so these machines would ignore their user data";
            let remedy = "use Ubuntu, Flatcar, or a Debian image that has it";
            all.push(Objection::warning(&at("image"), cause, remedy));
        }
        if group.settings.has("service_account") && group.settings.has("roles") {
            let cause = "kbuild gives no role to an account that it does not make";
            all.push(Objection::error(&at("roles"), cause, "remove one of them"));
        }
    }
    let workers = cloud
        .groups
        .values()
        .filter(|it| it.kind == GroupKind::Node);
    let mut sharers = workers.filter(|it| !it.settings.has("service_account"));
    if let Some(group) = sharers.nth(POOLS_PER_ACCOUNT) {
        let cause = format!(
            "workers share a service account, which IAM gives the rights of only {POOLS_PER_ACCOUNT} pools"
        );
        let remedy = "give some pools a `service_account`";
        all.push(Objection::warning(&["pools", &group.pool], &cause, remedy));
    }
    if !cloud.name.starts_with(|c: char| c.is_ascii_lowercase()) {
        let cause = "on GCE a network's name starts with a letter";
        let remedy = "set `name` under `[cloud]` to one that does";
        all.push(Objection::error(&["cloud", "name"], cause, remedy));
    }
    let is_balanced = (cloud.load_balancer.as_ref()).is_some_and(|it| it.is_for_nodes);
    if cloud.has(GroupKind::ApiServer) && !is_balanced {
        all.push(Objection::warning(
            &["cloud", "load_balancer"],
            "nodes reach only the API servers that have seats",
            "set `internal_api = true` under `[cloud.load_balancer]`",
        ));
    }
    if cluster.dns.zone.is_some() && cluster.dns.zone_id.is_none() {
        all.push(Objection::warning(
            &["dns", "zone"],
            "Cloud DNS finds a zone by its own name, for which kbuild takes this one with hyphens",
            "give that name as `zone_id`",
        ));
    }
    all
}

fn labels(
    at: &[&str],
    pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    all: &mut Vec<Objection>,
) {
    let is_allowed = |c: char| (c.is_alphanumeric() && !c.is_uppercase()) || "-_".contains(c);
    let is_word = |text: &str| text.chars().count() <= 63 && text.chars().all(is_allowed);
    for (key, value) in pairs {
        let key = key.as_ref();
        if !(is_word(key) && key.starts_with(char::is_alphabetic) && is_word(value.as_ref())) {
            all.push(Objection::error(
                &[at, &[key]].concat(),
                "GCE takes no such label",
                "use up to 63 lower-case letters, digits, `-` and `_`, and start the key with a letter",
            ));
        }
    }
}
