//! How each machine starts: launch templates, and the network interfaces of seats.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::{filter, iam, owned};
use crate::cloud::aws::roles::Profile;
use crate::cloud::aws::rules::Party;
use crate::cloud::aws::{self, Disk, KeyPair, forms, is_spot};
use crate::cloud::{Cloud, Cni, Group, Part, Seat, names, tags};
use crate::cluster::{Cluster, Pool};
use crate::render::hcl::{Block, Expr};
use crate::render::terraform::{Address, Inputs, Stack, data, resource, subnet_id};

const INTERFACE: &str = "aws_network_interface";
const TEMPLATE: &str = "aws_launch_template";
/// Of the images that kbuild publishes.
const ROOT_DEVICE: &str = "/dev/xvda";
/// The accounts that publish stock images, outside China and GovCloud.
const OWNERS: [(&str, &str); 3] = [
    ("debian", "136693071363"),
    ("flatcar", "075585003325"),
    ("ubuntu", "099720109477"),
];

fn seat_name(cloud: &Cloud, seat: &Seat) -> String {
    format!("{}.seat.{}", seat.name, cloud.name)
}

/// Whatever lets AWS choose an address waits for these, so that it cannot take a seat's.
pub(super) fn interfaces(cloud: &Cloud) -> Vec<Expr> {
    let of = |(_, seat)| Expr::from(&Address::of_resource(INTERFACE, &seat_name(cloud, seat)));
    cloud.seats().map(of).collect()
}

pub(super) fn public_ip(cloud: &Cloud, seat: &Seat) -> Expr {
    Address::of_resource("aws_eip", &seat_name(cloud, seat)).attribute("public_ip")
}

pub(super) fn template(cloud: &Cloud, part: Part) -> Address {
    Address::of_resource(TEMPLATE, &names::scaling_group(cloud, part))
}

fn security_groups(cloud: &Cloud, group: &Group) -> Expr {
    Party::of_group(cloud, group).with_extras(&group.settings)
}

/// One IPv6 address, if all the subnets have any.
fn ipv6_count(cloud: &Cloud, subnets: &[String]) -> Option<i32> {
    let has = |name| (cloud.subnets.get(name)).is_some_and(|it| it.has_ipv6(cloud));
    subnets.iter().all(has).then_some(1)
}

/// AWS's pod network, and Cilium in that mode, put pods' addresses on a machine's interface.
fn pods_addresses(cloud: &Cloud) -> Option<Block> {
    let theirs = ["private_ips", "ipv6_address_count"].map(Expr::code);
    matches!(cloud.cni, Some(Cni::Cilium | Cni::Other))
        .then(|| Block::new("lifecycle").set("ignore_changes", theirs))
}

pub(super) fn add_seats(stack: &mut Stack, cloud: &Cloud) {
    for (group, seat) in cloud.seats() {
        let name = seat_name(cloud, seat);
        let ipv6 = ipv6_count(cloud, std::slice::from_ref(&seat.subnet));
        let interface = stack.add(
            owned(cloud, INTERFACE, &name)
                .set("subnet_id", subnet_id(&seat.subnet))
                .set("private_ips", [seat.address])
                .maybe("ipv6_address_count", ipv6)
                .set("security_groups", security_groups(cloud, group))
                .blocks(pods_addresses(cloud)),
        );
        // AWS gives no public address to a machine whose interface was there before it.
        if group.public_ip {
            let address = owned(cloud, "aws_eip", &name).set("domain", "vpc");
            stack.add(address.set("network_interface", interface.id()));
        }
    }
}

pub(super) fn add(
    stack: &mut Stack,
    cluster: &Cluster,
    cloud: &Cloud,
    inputs: &Inputs,
) -> Result<()> {
    let key_pair = aws::key_pair(cluster, cloud).map(|pair| match pair {
        KeyPair::Existing(name) => Expr::from(name),
        KeyPair::Made { name, key } => {
            let block = resource("aws_key_pair", &name)
                .set("key_name", &name)
                .set("public_key", key)
                .set("tags", tags::owned(cloud, &cloud.name));
            stack.add(block).attribute("key_name")
        }
    });
    for (pool, group) in aws::groups(cluster, cloud) {
        let (image, root) = image(stack, pool, inputs.image(group)?);
        let user_data = user_data(inputs.user_data(group)?);
        let local = format!("user_data_{}", pool.name.replace('-', "_"));
        let user_data = stack.local(&local, user_data);
        for part in group.parts() {
            stack.add(
                machine(cloud, part)
                    .set("image_id", &image)
                    .maybe("key_name", key_pair.as_ref())
                    .set("user_data", &user_data)
                    .blocks(disks(group, &root)),
            );
        }
    }
    Ok(())
}

/// Terraform normalises the Unicode in its strings, so only ASCII can be left readable.
fn user_data(text: &str) -> Expr {
    match text.is_ascii() {
        true => Expr::call("base64encode", [text.into()]),
        false => BASE64_STANDARD.encode(text).into(),
    }
}

/// Its ID, and its root device.
fn image(stack: &mut Stack, pool: &Pool, image: &str) -> (Expr, Expr) {
    if pool.image.is_some() {
        return (image.into(), ROOT_DEVICE.into());
    }
    let found = data("aws_ami", &pool.name).set("include_deprecated", true);
    let found = if let Some(path) = image.strip_prefix("ssm:") {
        let parameter = stack.add(data("aws_ssm_parameter", &pool.name).set("name", path));
        found.block(filter("image-id", parameter.attribute("insecure_value")))
    } else if forms::id(image, &["ami"]).is_ok() {
        found.block(filter("image-id", image))
    } else {
        let (owner, name) = owner_and_name(image);
        (found.set("owners", [owner]).set("most_recent", true)).block(filter("name", name))
    };
    let found = stack.add(found);
    (found.id(), found.attribute("root_device_name"))
}

/// Anybody may publish an image of any name, so there is always an owner.
fn owner_and_name(image: &str) -> (&str, &str) {
    let (first, rest) = image.split_once('/').unwrap_or_default();
    let is_account = first.len() == 12 && first.bytes().all(|byte| byte.is_ascii_digit());
    match OWNERS.iter().find(|(alias, _)| *alias == first) {
        // Ubuntu's own names start with `ubuntu/images/`.
        Some((_, owner)) if rest.starts_with("images/") => (owner, image),
        Some((_, owner)) => (owner, rest),
        None if is_account || matches!(first, "self" | "amazon") => (first, rest),
        None => ("self", image),
    }
}

/// Labels and taints are on the group alone, so that changing them makes no new template.
/// The template itself has no tags: moto would show them as its machines', and no plan would be empty.
fn machine(cloud: &Cloud, part: Part) -> Block {
    let (group, name) = (part.group, names::scaling_group(cloud, part));
    let keys = &group.settings;
    let mut tags = tags::owned(cloud, &name);
    let own = keys.pairs("tags").into_iter();
    tags.extend(own.map(|(key, value)| (key.to_owned(), value.to_owned())));
    let profile = iam::profile_name(&Profile::of(cloud, group));
    let metadata = Block::new("metadata_options")
        .set("http_endpoint", "enabled")
        .set("http_tokens", "required")
        .maybe(
            "http_put_response_hop_limit",
            keys.number("metadata_hop_limit"),
        );
    let volume_tags = Block::new("tag_specifications").set("resource_type", "volume");
    let one = |block, attribute, key| {
        keys.get(key)
            .map(|it| Block::new(block).set(attribute, it.clone()))
    };
    resource(TEMPLATE, &name)
        .set("name", &name)
        .set("description", aws::DESCRIPTION)
        .maybe("instance_type", keys.text("instance_type"))
        .maybe("ebs_optimized", keys.get("ebs_optimized").cloned())
        .block(Block::new("iam_instance_profile").set("name", profile))
        .block(metadata)
        .block(interface(cloud, part))
        .block(volume_tags.set("tags", tags))
        .blocks(one("credit_specification", "cpu_credits", "cpu_credits"))
        .blocks(one("monitoring", "enabled", "detailed_monitoring"))
        .blocks(one("placement", "tenancy", "tenancy"))
        .blocks(spot(group))
}

fn interface(cloud: &Cloud, part: Part) -> Block {
    let block = (Block::new("network_interfaces").set("device_index", 0))
        .set("delete_on_termination", part.seat.is_none());
    match part.seat {
        // AWS takes nothing more beside an interface that exists.
        Some(seat) => {
            let interface = Address::of_resource(INTERFACE, &seat_name(cloud, seat));
            block.set("network_interface_id", interface.id())
        }
        None => (block.set("associate_public_ip_address", part.group.public_ip))
            .maybe("ipv6_address_count", ipv6_count(cloud, part.subnets()))
            .set("security_groups", security_groups(cloud, part.group)),
    }
}

/// A group of mixed instances chooses the market itself, and refuses a template that does.
fn spot(group: &Group) -> Option<Block> {
    let price = group.settings.text("spot_max_price");
    (is_spot(group) && !group.settings.has("mixed_instances")).then(|| {
        (Block::new("instance_market_options").set("market_type", "spot"))
            .blocks(price.map(|it| Block::new("spot_options").set("max_price", it)))
    })
}

fn disks(group: &Group, root: &Expr) -> Vec<Block> {
    let mapping = |device: Expr, disk: Disk, is_kept: bool| {
        let volume = Block::new("ebs")
            .set("volume_size", disk.gib)
            .set("volume_type", disk.kind)
            .maybe("iops", disk.iops)
            .maybe("throughput", disk.throughput)
            .set("encrypted", disk.is_encrypted)
            .maybe("kms_key_id", disk.key)
            .set("delete_on_termination", !is_kept);
        (Block::new("block_device_mappings").set("device_name", device)).block(volume)
    };
    let mut all = vec![mapping(
        root.clone(),
        Disk::of(group, &group.settings),
        false,
    )];
    for keys in group.settings.tables("volumes") {
        let device = keys.text("device").unwrap_or_default().into();
        all.push(mapping(device, Disk::of(group, &keys), keys.is_on("keep")));
    }
    all
}
