//! The keys of a pool and its hosts.

use super::{PORT, cloud, config, images, machines, providers};
use crate::cluster::{BondMode, Platform, Role, Update};
use crate::spec::schema::Shape::{Anything, Flag, Integer, Text};
use crate::spec::schema::shape::{either, key, list, map, section, table, texts, word};
use crate::spec::schema::{Key, Shape};

const NODES: Shape = Integer(0, 100_000);

#[rustfmt::skip]
pub fn pool() -> Shape {
    let count = table([
        key("min", NODES, "The fewest machines").required(),
        key("max", NODES, "The most machines. Above `min`, an autoscaler chooses").required(),
        key("start", NODES, "Only in a managed pool: how many there are at first").usually("`min`"),
    ]);
    let count_or_percent = |least| either([Integer(least, u32::MAX.into()), Text]);
    let keys = [
        key("role", word(Role::NAMES), "What its machines run. The first three are the Kubernetes roles, and `\"plain\"` takes config only").required(),
        key("image", Text, "One of the spec's images. Leave it out for hosts that run a system of their own"),
        key("hosts", map("NAME", either([Text, host()])), "Its machines: each an address, or a table"),
        key("inventory", Text, "A [CSV file](inventory.md#a-csv-file) of more hosts"),
        key("metal", metal(), "Its physical machines' settings, over those of `[metal]`"),
        key("count", either([NODES, count]),
            "In place of `hosts`, for machines that come and go. The pool then [pulls](pull.md), is [managed](spec.md#machines), or is a [cloud's group](cloud.md)"),
        key("names", texts(), "With `count`: patterns, with `*` and `?`, of which a node's name must fit one").or("[\"*\"]"),
        key("addresses", texts(), "With `count`: the ranges that a node's addresses must be in").usually("`network.nodes`, or a group's subnets"),
        key("store_credentials", Text, "With `count`: the name of a secret that holds `KEY=VALUE` lines for reaching the store"),
        key("labels", map("\"NAME\"", Text), "Node labels. Quote a key that holds `.` or `/`"),
        key("taints", texts(), "Each `\"KEY=VALUE:EFFECT\"` or `\"KEY:EFFECT\"`, with `NoSchedule`, `PreferNoSchedule` or `NoExecute`"),
        key("max_unavailable", count_or_percent(1), "How many hosts may be changed at once: a count, or a percentage such as `\"25%\"` (rounded down, at least 1)").or("1"),
        key("update", word(Update::NAMES),
            "How machines come by a [new image](updates.md). A pool with a `count` can [take it in place](pull-images.md) too; listed hosts are never replaced")
            .usually("`\"in-place\"` for listed hosts, else `\"replace\"`"),
        key("drain_timeout", Text, "How long pods are given to leave a node").or("\"10m\""),
        key("max_surge", count_or_percent(0),
            "In a cloud's group: how many spare machines may run while it is [replaced](scaling-groups.md): a count, or a percentage (rounded up)")
            .usually("1; for the control plane and etcd, always 0"),
        key("start_timeout", Text, "In a cloud's group: how long a successor is given to serve").or("\"15m\""),
        key("bootstrap", bootstrap(),
            "With `count` and no `image`: where machines on a [stock image](stock-images.md) fetch the agent. In a cloud's group, `{}` takes it from the store"),
        key("user_data", user_data(), "[Your own parts](user-data.md) of its user data"),
        key("puppet", puppet(), "[Puppet code](puppet.md) that its hosts apply"),
        key("machines", machines::of_pool(), "A [managed pool's](spec.md#machines) settings"),
    ];
    let own = section("`[pools.NAME]`", keys.into_iter().chain(Platform::ALL.map(platform)));
    table([own, config::with_recipes()].concat())
}

fn platform(platform: Platform) -> Key {
    let about = match platform.keeps_images() {
        true => "Puts the pool on this [platform](publish.md). A pool is on one at most",
        false => {
            "Puts the pool on this platform, which is for a managed pool or a cloud's group alone"
        }
    };
    let keys = [
        providers::placement(platform),
        cloud::group(platform),
        machines::machine(platform),
    ];
    key(platform.name(), table(keys.concat()), about)
}

#[rustfmt::skip]
fn host() -> Shape {
    let own = section("A host", [
        key("address", Text, "IPv4 or IPv6. A `plain` or `bastion` host may have a DNS name instead").required(),
        key("port", PORT, "Its ssh port").usually("`ssh.port`"),
        key("mac", either([Text, texts()]), "The interface of [a machine that kbuild can install](inventory.md). Several form a bond"),
        key("disk", Text, "[Which disk](installer.md#choosing-the-disk) takes the image").usually("`metal.disk`"),
        key("bmc", Text, "Its [Redfish](redfish.md) controller: an address, or a URL"),
        key("spare", Flag, "Whether it is left alone, with no config or certificates, until it is brought in").or("false"),
        key("metal", metal(), "Its settings, over those of its pool"),
    ]);
    table([own, config::with_parameters()].concat())
}

#[rustfmt::skip]
pub fn metal() -> Shape {
    table(section("`[metal]`", [
        key("subnet", Text, "The range that the machine reaches with no router").usually("`network.nodes`"),
        key("gateway", Text, "Its default route. A Kubernetes node needs one"),
        key("name_servers", texts(), "The IP addresses of its name servers"),
        key("search", texts(), "Domains to search"),
        key("vlan", Integer(0, 4094), "The tag of the network that its address is on; 0 is none"),
        key("bond", word(BondMode::NAMES), "How several interfaces are bonded").or("\"active-backup\""),
        key("mtu", Integer(1280, 65_535), "The largest packet").usually("the interface's own"),
        key("disk", Text, "[Which disk](installer.md#choosing-the-disk) takes the image, in machines that name none"),
        key("bmc_credentials", Text, "The name of a [secret](secrets.md) that holds `USER:PASSWORD`"),
        key("bmc_certificates", Text, "A PEM file of the controllers' own certificates, or of their authorities").usually("this machine's authorities"),
    ]))
}

#[rustfmt::skip]
fn bootstrap() -> Shape {
    table([
        key("mirrors", texts(), "`http://` or `https://` folders that hold the agent, tried in order").usually("required, but for a cloud's group"),
        key("arch", images::arch(), "The machines' processor").or("\"amd64\""),
        key("proxy", Text, "An HTTP proxy, with no password, for the mirrors, apt, the pool's store and its checks"),
        key("no_proxy", texts(), "Names and addresses that are reached directly"),
        key("attempts", Integer(1, 100), "How often all mirrors are tried").or("12"),
    ])
}

#[rustfmt::skip]
fn user_data() -> Shape {
    let parts = || list(either([Text, table([key("text", Text, "The part's content").required()])]));
    table([
        key("cloud_init", parts(), "Parts for cloud-init: each a file, or a table"),
        key("ignition", parts(), "Parts for Ignition: each a file, or a table"),
        key("limit", Integer(1, i64::MAX), "The most bytes that its [user data](user-data.md#size) may have").usually("the platform's"),
    ])
}

#[rustfmt::skip]
fn puppet() -> Shape {
    table([
        key("source", Text, "The folder of the code, inside the repository").required(),
        key("classes", texts(), "The hiera key `classes`, in the pool's level"),
        key("variables", map("\"KEY\"", Anything), "Any other hiera data for the pool"),
        key("facts", map("NAME", Text), "Facts, each one line of text"),
        key("timeout", Text, "How long a run may take, up to `\"55m\"`").or("\"15m\""),
        key("drain", Flag, "Whether a run disrupts pods, so that the node is drained first").or("false"),
    ])
}
