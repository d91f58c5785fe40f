//! Scaling groups, their launch templates, and tags.

use super::Found;
use crate::cloud::aws::{self, Disk, forms, is_spot};
use crate::cloud::derive::check_ebs;
use crate::cloud::{Cloud, Group, tags};
use crate::cluster::{Arch, Cluster, Pool};
use crate::provider::Settings;

const MOST_TAGS: usize = 50;
/// An instance gets these when it is detached from its group.
const DETACHMENT_TAGS: usize = 2;
const LONGEST_TAG: (usize, usize) = (128, 256);
const MOST_INSTANCE_TYPES: usize = 40;

pub(super) fn check(found: &mut Found, cluster: &Cluster, cloud: &Cloud) {
    let key = tags::cluster_key(cloud);
    if key.len() > LONGEST_TAG.0 {
        let cause = format!("the tag {key} is too long for AWS");
        let remedy = "give the cloud a shorter `name`";
        return found.refuse_if(true, &["cloud", "name"], &cause, remedy);
    }
    let all = tags::owned(cloud, &cloud.name);
    for (key, value) in &cloud.tags {
        tag(found, &["cloud", "tags", key], key, value);
        // These also go on roles, balancers and queues, which are stricter than EC2.
        let is_allowed = |c: char| c.is_alphanumeric() || " _.:/=+-@".contains(c);
        found.refuse_if(
            !key.chars().chain(value.chars()).all(is_allowed),
            &["cloud", "tags", key],
            "IAM takes no such tag",
            "use letters, digits, spaces and `_.:/=+-@`",
        );
        let is_twin = |it: &&String| *it != key && it.eq_ignore_ascii_case(key);
        if let Some(twin) = all.keys().find(is_twin) {
            let cause = format!("IAM takes this for the tag {twin}, and refuses to have both");
            found.refuse_if(true, &["cloud", "tags", key], &cause, "rename it");
        }
    }
    for (pool, group) in aws::groups(cluster, cloud) {
        group_tags(found, cloud, pool, group);
        instance_types(found, cluster, pool, group);
        disks(found, group);
        capacity(found, group);
        if let Some(mixed) = group.settings.table("mixed_instances") {
            mixed_instances(found, group, &mixed);
        }
        found.warn_if(
            group.kind.is_kubernetes() && group.settings.number("metadata_hop_limit") > Some(1),
            &at(group, "metadata_hop_limit"),
            "with some pod networks, pods can then take the machine's role and its pool's key",
            "remove it, and give their service accounts roles",
        );
        found.warn_if(
            group.settings.has("instance_profile")
                && (group.settings.has("policy") || group.settings.has("policy_arns")),
            &at(group, "instance_profile"),
            "kbuild adds no policy to a role that it does not make",
            "remove `policy` and `policy_arns`",
        );
    }
}

fn at<'a>(group: &'a Group, key: &'a str) -> [&'a str; 4] {
    ["pools", &group.pool, "aws", key]
}

fn tag(found: &mut Found, at: &[&str], key: &str, value: &str) {
    let (keys, values) = LONGEST_TAG;
    found.refuse_if(
        key.chars().count() > keys || value.chars().count() > values,
        at,
        &format!("the tag {key} is too long for AWS"),
        &format!("keep its key to {keys} characters, and its value to {values}"),
    );
    let is_reserved = key.to_lowercase().starts_with("aws:");
    let cause = "AWS keeps tags that start with `aws:` for itself";
    found.refuse_if(is_reserved, at, cause, "rename it");
}

fn group_tags(found: &mut Found, cloud: &Cloud, pool: &Pool, group: &Group) {
    let Some(part) = group.parts().first().copied() else {
        return;
    };
    let all = aws::group_tags(cloud, pool, part);
    for (key, value) in all.iter().filter(|it| !cloud.tags.contains_key(it.0)) {
        match group.settings.pairs("tags").iter().any(|it| it.0 == key) {
            true => tag(found, &at(group, "tags"), key, value),
            false => tag(found, &["pools", &pool.name, "labels"], key, value),
        }
    }
    found.refuse_if(
        all.len() > MOST_TAGS,
        &at(group, "tags"),
        &format!(
            "with its labels and taints the group has {} tags, and AWS takes {MOST_TAGS}",
            all.len()
        ),
        "use fewer",
    );
    found.warn_if(
        all.len() <= MOST_TAGS && all.len() + DETACHMENT_TAGS > MOST_TAGS,
        &at(group, "tags"),
        &format!(
            "its machines have {} of AWS's {MOST_TAGS} tags, and replacing one adds {DETACHMENT_TAGS}",
            all.len()
        ),
        "use fewer",
    );
}

fn instance_types(found: &mut Found, cluster: &Cluster, pool: &Pool, group: &Group) {
    let (keys, mixed) = (&group.settings, group.settings.table("mixed_instances"));
    let own = keys.text("instance_type").unwrap_or_default();
    let others = mixed.iter().flat_map(|it| it.texts("instance_types"));
    let image = pool.image.as_ref().and_then(|it| cluster.images.get(it));
    let arch = (image.map(|it| it.arch)).or(pool.bootstrap.as_ref().map(|it| it.arch));
    let others = others.map(|it| ("mixed_instances", it));
    for (key, name) in [("instance_type", own)].into_iter().chain(others) {
        if let Some(arch) = arch.filter(|it| (*it == Arch::Arm64) != forms::is_arm(name)) {
            let cause = format!("{name} cannot run this pool's {arch} programs");
            let remedy = "choose another type, or set the image's or `bootstrap`'s `arch`";
            found.refuse_if(true, &at(group, key), &cause, remedy);
        }
    }
    let generation = own.strip_prefix('t').unwrap_or_default();
    found.warn_if(
        keys.has("cpu_credits") && !generation.starts_with(|c: char| c.is_ascii_digit()),
        &at(group, "cpu_credits"),
        &format!("{own} has no credits, and AWS may refuse to start it"),
        "remove it",
    );
}

fn disks(found: &mut Found, group: &Group) {
    let mut check = |keys: &Settings, place: Option<&str>| {
        let disk = Disk::of(group, keys);
        if let Err((key, it)) = check_ebs(disk.kind, disk.gib, disk.iops, disk.throughput) {
            let at = at(group, place.unwrap_or(key));
            found.refuse_if(true, &at, &it.cause, &it.remedy);
        }
        found.refuse_if(
            disk.key.is_some() && !disk.is_encrypted,
            &at(group, place.unwrap_or("disk_key")),
            "the volume has a key, and is not encrypted",
            "remove one of the two",
        );
    };
    check(&group.settings, None);
    let volumes = group.settings.tables("volumes");
    volumes.iter().for_each(|it| check(it, Some("volumes")));
    found.refuse_if(
        matches!(group.settings.text("disk_type"), Some("st1" | "sc1")),
        &at(group, "disk_type"),
        "no machine boots from such a volume",
        "use gp3",
    );
    let devices = Vec::from_iter(volumes.iter().filter_map(|it| it.text("device")));
    // `/dev/sdf` and `/dev/xvdf` are one device.
    let letters = |it: &str| it.replace("/dev/sd", "").replace("/dev/xvd", "");
    for (index, device) in devices.iter().enumerate() {
        let own = letters(device);
        let is_etcds = !group.seats.is_empty() && own.len() == 1 && own.as_str() >= "u";
        found.refuse_if(
            is_etcds || devices[..index].iter().any(|it| letters(it) == own),
            &at(group, "volumes"),
            &format!("{device} is another volume's, or kept for etcd's"),
            "choose another from /dev/xvdb to /dev/xvdt",
        );
    }
}

fn ordered(found: &mut Found, at: &[&str], range: Option<Settings>) {
    let ends = range.and_then(|it| it.number("min").zip(it.number("max")));
    let is_upset = ends.is_some_and(|(min, max)| min > max);
    found.refuse_if(is_upset, at, "`min` is above `max`", "lower it");
}

fn capacity(found: &mut Found, group: &Group) {
    let (keys, has_seats) = (&group.settings, !group.seats.is_empty());
    let is_set = |key| keys.get(key).is_some_and(|it| it != false);
    for key in ["mixed_instances", "warm_pool", "capacity_rebalance"] {
        found.refuse_if(
            has_seats && is_set(key),
            &at(group, key),
            "a machine that runs etcd has a network interface of its own, which rules this out",
            "set it on other pools only",
        );
    }
    for (key, is_so) in [
        ("spot", is_spot(group)),
        ("max_lifetime_hours", is_set("max_lifetime_hours")),
    ] {
        let cause = "AWS may then end all of etcd's members at once";
        found.warn_if(has_seats && is_so, &at(group, key), cause, "remove it");
    }
    found.refuse_if(
        is_set("warm_pool") && (is_spot(group) || is_set("mixed_instances")),
        &at(group, "warm_pool"),
        "a warm pool holds on-demand machines of one type",
        "remove it, or `spot` and `mixed_instances`",
    );
    ordered(found, &at(group, "warm_pool"), keys.table("warm_pool"));
}

fn mixed_instances(found: &mut Found, group: &Group, mixed: &Settings) {
    let at = at(group, "mixed_instances");
    let (types, by_size) = (
        mixed.texts("instance_types"),
        mixed.has("cpus") || mixed.has("memory_mib"),
    );
    ordered(found, &at, mixed.table("cpus"));
    ordered(found, &at, mixed.table("memory_mib"));
    let is_ranked = |key| {
        mixed
            .text(key)
            .is_some_and(|it| it.ends_with("prioritized"))
    };
    let spot_strategy = mixed.text("spot_strategy");
    let faults = [
        (
            by_size && !types.is_empty(),
            "types are chosen by name or by size, not both",
            "remove `instance_types`, or `cpus` and `memory_mib`",
        ),
        (
            by_size && (is_ranked("on_demand_strategy") || is_ranked("spot_strategy")),
            "types that are chosen by size have no order",
            "use a strategy that is not prioritized",
        ),
        (
            mixed.has("spot_pools") && spot_strategy.is_some_and(|it| it != "lowest-price"),
            "`spot_pools` is for the strategy lowest-price",
            "remove one of the two",
        ),
        (
            types.len() > MOST_INSTANCE_TYPES
                || (types.iter().enumerate()).any(|(index, it)| types[..index].contains(it)),
            "a type is listed twice, or there are too many",
            "list up to 40, each once",
        ),
        (
            mixed.number("on_demand_base") > Some(group.count.max.into()),
            "`on_demand_base` is above the pool's largest count",
            "lower it",
        ),
    ];
    for (is_so, cause, remedy) in faults {
        found.refuse_if(is_so, &at, cause, remedy);
    }
}
