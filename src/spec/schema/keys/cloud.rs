//! The keys of `[cloud]`, and of a group's platform table.

use super::noted::{Notes, noted, with_defaults_elsewhere};
use crate::cloud::Etcd;
use crate::cloud::keys::{ALL, Keys, of};
use crate::cluster::Platform;
use crate::provider;
use crate::spec::schema::Shape::{LooseWord, Text};
use crate::spec::schema::shape::{key, map, only, section, table};
use crate::spec::schema::{Key, Shape, When};

type Part = fn(&Keys) -> &'static [provider::Key];

#[rustfmt::skip]
pub fn cloud() -> Shape {
    let platforms = LooseWord(ALL.map(|it| it.platform.name()).into());
    let volume = everywhere("cloud.etcd.NAME", |it| it.volume, VOLUME);
    let member = key("member", Text, "Replaces the seat's name in the volume's name and tags");
    let seat = table([vec![member], volume.clone()].concat());
    let seats = key("machines", map("SEAT", seat), "One seat's volume, over the keys of this table");
    let etcd = table([volume, section("`[cloud.etcd.NAME]`", [seats])].concat());
    let etcds = table([
        key(Etcd::Main.name(), etcd.clone(), "The volumes of the cluster's etcd"),
        key(Etcd::Events.name(), etcd, "Adds a second etcd for Events, with volumes of its own"),
    ]);
    let mut keys = vec![key("platform", platforms, "Which cloud. Off AWS and GCE, kbuild renders only etcd's volumes").required()];
    keys.extend(noted(shared(|it| it.cloud), CLOUD));
    keys.extend([
        key("subnets", map("NAME", table(everywhere("cloud.subnets.NAME", |it| it.subnet, SUBNET))), "Subnets, in place of [those that kbuild would cut](cloud.md#subnets)"),
        key("load_balancer", table(everywhere("cloud.load_balancer", |it| it.load_balancer, LOAD_BALANCER)),
            "Puts a load balancer before the API servers, also if empty. Without, the API's names lead to the seats"),
        key("etcd", etcds, "[etcd's volumes](cloud.md#etcds-volumes)"),
    ]);
    for Keys { platform, own, .. } in ALL {
        let own = section(&format!("`[cloud.{platform}]`"), noted(own, OWN));
        let about = "The cluster's settings on this platform, and defaults for its groups";
        keys.extend(only(When::Cloud(*platform), [key(platform.name(), table([own, group(*platform)].concat()), about)]));
    }
    table(section("`[cloud]`", keys))
}

/// What a cloud takes in a pool's platform table.
pub fn group(platform: Platform) -> Vec<Key> {
    let Some(keys) = of(platform) else {
        return Vec::new();
    };
    let common = with_defaults_elsewhere(shared(|it| it.group), GROUP);
    let common = section("`[pools.NAME.PLATFORM]` in a cloud", common);
    let title = format!("`[pools.NAME.{platform}]` in a cloud");
    let more = with_defaults_elsewhere(&beyond_shared(keys, |it| it.group), notes(platform));
    let all = [common, section(&title, more)].concat();
    only(When::Cloud(platform), all)
}

/// The keys of one table on all platforms.
fn everywhere(table: &str, part: Part, common: &Notes) -> Vec<Key> {
    let mut all = section(&format!("`[{table}]`"), noted(shared(part), common));
    for keys in ALL {
        let platform = keys.platform;
        let more = noted(
            &beyond_shared(keys, part),
            &[common, notes(platform)].concat(),
        );
        let more = section(&format!("`[{table}]` on `{platform}`"), more);
        all.extend(only(When::Cloud(platform), more));
    }
    all
}

/// Hetzner has no key of its own.
fn shared(part: Part) -> &'static [provider::Key] {
    of(Platform::Hetzner).map(part).unwrap_or_default()
}

fn beyond_shared(keys: &Keys, part: Part) -> Vec<provider::Key> {
    let is_own = |key: &provider::Key| shared(part).iter().all(|it| it.name != key.name);
    part(keys).iter().copied().filter(is_own).collect()
}

fn notes(platform: Platform) -> &'static Notes {
    match platform {
        Platform::Aws => AWS,
        Platform::Gce => GCE,
        Platform::Azure => &[("disk_type", "`\"StandardSSD_LRS\"`", "The disk's type")],
        _ => &[("disk_type", "", "The volume's type")],
    }
}

#[rustfmt::skip]
const CLOUD: &Notes = &[
    ("name", "`cluster.name`, a dot, and `dns.zone` or `internal`", "What the cloud knows the cluster by. Changing it makes everything anew"),
    ("region", "required on AWS, GCE and Azure", "Where the cluster is, and its images are published"),
    ("zones", "those of the subnets and groups", "The zones. On Azure, write `REGION-1`. On DigitalOcean and Hetzner, the region or location"),
    ("topology", "`\"private\"`", "Whether machines have addresses on the internet. It is the default `type` of subnets"),
    ("tags", "", "For everything that takes tags or labels. Those that say whose a thing is are refused"),
    ("network", "a new one", "The ID of a network that exists. On GCE, `NAME` or `PROJECT/NAME`"),
    ("extra_ranges", "", "More IPv4 ranges, beside `network.nodes`"),
    ("ipv6", "whether `network.pods` is IPv6", "Gives the network and its subnets IPv6 too"),
    ("ssh_access", "nobody", "The ranges that may reach ssh from outside. With a bastion, it opens only that"),
    ("api_access", "nobody", "The ranges that may reach the API from outside"),
    ("node_port_access", "nobody", "The ranges that may reach node ports from outside"),
    ("cni", "kbuild's own", "The pod network whose ports are opened"),
    ("controller", "`false`", "Whether you run the [cloud controller](cloud-nodes.md). Nodes then wait for it"),
];

#[rustfmt::skip]
const SUBNET: &Notes = &[
    ("zone", "required, but where subnets span the region", "The subnet's zone"),
    ("type", "as `topology` says", "Who is in it. `\"utility\"` is public, and for load balancers, gateways and bastions"),
    ("cidr", "the zone's block, or the next that is free", "Its range. Write it out before you add or remove a subnet"),
    ("ipv6_cidr", "with `ipv6`, one for each", "A /64, or `\"/64#N\"` for the Nth, in hex, of the network's range"),
    ("id", "a new one", "A subnet that exists, in `network`. On GCE, its name"),
];

#[rustfmt::skip]
const LOAD_BALANCER: &Notes = &[
    ("scheme", "", "Whether it has an address on the internet"),
    ("internal_api", "whether it is internal", "Nodes call the API through it too. Needed where etcd has pools of its own"),
];

const VOLUME: &Notes = &[("disk_gib", "20", "The volume's size")];

#[rustfmt::skip]
const GROUP: &Notes = &[
    ("instance_type", "required on AWS and GCE", "The machines' type. It must suit the image's architecture"),
    ("subnets", "private ones if there are any, and for a bastion public ones", "The names of its subnets, which must be of one type"),
    ("zones", "every zone", "The zones that its machines are in"),
    ("public_ip", "whether its subnets are public", "Whether its machines have addresses on the internet"),
    ("disk_gib", "128 for workers, 32 for a bastion, else 64", "The root disk's size"),
    ("tags", "", "Tags or labels, over `cloud.tags`"),
    ("api_only", "`false`", "Makes it a control-plane pool that adds API servers, and runs no etcd and no controllers. It may scale"),
    ("fixed_addresses", "chosen by kbuild", "One for each [seat](cloud.md#groups)"),
];

#[rustfmt::skip]
const OWN: &Notes = &[
    ("key_pair", "made from the first RSA or Ed25519 key in `ssh.authorized_keys`", "The name of a key pair that exists, or `false` for none"),
    ("permissions_boundary", "", "A policy's ARN, for every role"),
    ("subnet_tags", "", "Gives subnets the tags by which the cloud controller finds them"),
    ("bastion_load_balancer", "", "Puts a network balancer before the bastions"),
    ("bastion_load_balancer.scheme", "", "Whether it has an address on the internet"),
    ("bastion_load_balancer.dns_name", "", "A name in the cluster's zone that leads to it"),
    ("oidc_provider", "whether there are `service_accounts`", "Registers the [issuer](issuer.md) with IAM. With `false`, roles use the provider that is there"),
    ("oidc_audiences", "", "The provider's audiences, beside `amazonaws.com`"),
    ("service_accounts", "", "[Roles for pods](aws-cluster.md#roles)"),
    ("service_accounts.namespace", "", "The service account's namespace, which may hold `*`"),
    ("service_accounts.name", "", "The service account's name"),
    ("service_accounts.rights", "", "Sets of rights that kbuild knows"),
    ("service_accounts.policy", "", "A policy document or a list of statements, as JSON text"),
    ("service_accounts.policy_arns", "", "Managed policies"),
    ("interruption_queue", "`false`", "Makes a queue, its rules and hooks for aws-node-termination-handler, which you install"),
    ("interruption_tag", "", "The tag that the handler looks for"),
    ("rebalance_events", "`false`", "Also queues rebalance recommendations"),
    ("project", "", "The project's ID"),
    ("resource_group", "`cloud.name`", "The resource group of etcd's volumes"),
    ("volume_zone", "the seat's", "The zone of etcd's volumes"),
];

#[rustfmt::skip]
const AWS: &Notes = &[
    ("egress", "a new NAT gateway", "A private subnet's way out: `nat-…`, `tgw-…` or `i-…`; an elastic IP for the new gateway; or `external`"),
    ("routes", "", "Targets by range, as in `{ \"10.1.0.0/16\" = \"pcx-…\" }`"),
    ("class", "", "The kind of balancer"),
    ("subnets", "one in each zone", "The subnets that it is in"),
    ("subnets.name", "", "The subnet's name"),
    ("subnets.elastic_ip", "", "For a public network balancer: an `eipalloc-…`"),
    ("subnets.address", "", "For an internal network balancer: its address there"),
    ("cross_zone", "", "Whether it sends connections to other zones"),
    ("idle_timeout_seconds", "300", "How long a classic balancer keeps an idle connection"),
    ("certificate", "", "The ARN of an ACM certificate, for people who log in with tokens. Not for a classic balancer"),
    ("certificate_port", "8443", "The port that has `certificate`"),
    ("tls_policy", "", "The security policy of that port"),
    ("access_log", "", "Has it log to a bucket, which must let AWS write"),
    ("access_log.bucket", "", "The bucket's name"),
    ("access_log.prefix", "", "Put before the logs' names"),
    ("access_log.interval_minutes", "", "How often a classic balancer writes a log"),
    ("security_group", "", "A security group that exists, in place of kbuild's"),
    ("extra_security_groups", "", "More security groups, which are left as they are"),
    ("disk_type", "`\"gp3\"`", "The volume's type"),
    ("disk_iops", "3000 for gp3", "The volume's operations per second"),
    ("disk_throughput", "125 for gp3", "The volume's MiB per second"),
    ("disk_encrypted", "`true`", "Whether the volume is encrypted"),
    ("disk_key", "the account's", "The KMS key that encrypts the volume"),
    ("volumes", "", "More disks. kbuild does not mount them"),
    ("volumes.device", "", "Where it is attached, such as `\"/dev/xvdd\"`"),
    ("volumes.disk_gib", "", "Its size"),
    ("volumes.disk_type|disk_iops|disk_throughput|disk_encrypted|disk_key", "", "As for the root disk"),
    ("volumes.keep", "`false`", "Whether it outlasts the machine"),
    ("rights", "", "[Sets of rights](aws-cluster.md#roles) for the machines' role"),
    ("policy", "", "More rights: a policy document or a list of statements, as JSON text"),
    ("policy_arns", "", "Managed policies for the machines' role"),
    ("instance_profile", "", "The name or ARN of an instance profile that exists, in place of kbuild's"),
    ("ebs_optimized", "", "Whether the machines have bandwidth set aside for their volumes"),
    ("spot", "`false`", "Whether the machines are spot instances"),
    ("spot_max_price", "", "Dollars an hour, such as `\"0.05\"`. It implies `spot`"),
    ("mixed_instances", "", "Mixes types of machine, and spot with on-demand. Not where etcd runs"),
    ("mixed_instances.instance_types", "`instance_type`", "The types to choose from"),
    ("mixed_instances.cpus", "", "Chooses types by their number of processors"),
    ("mixed_instances.memory_mib", "", "Chooses types by their memory"),
    ("cpus|memory_mib|warm_pool.min", "", "The least"),
    ("cpus|memory_mib|warm_pool.max", "", "The most"),
    ("mixed_instances.on_demand_base", "0", "How many machines are always on demand"),
    ("mixed_instances.on_demand_percent", "0 with `spot`, else 100", "How many of the rest are"),
    ("mixed_instances.on_demand_strategy", "`\"prioritized\"`; by size, `\"lowest-price\"`", "How on-demand types are chosen"),
    ("mixed_instances.spot_strategy", "`\"price-capacity-optimized\"`; with `spot_pools`, `\"lowest-price\"`", "How spot types are chosen"),
    ("mixed_instances.spot_pools", "", "Over how many of the cheapest spot pools machines are spread"),
    ("capacity_rebalance", "`false`", "Replaces a spot machine that is at risk"),
    ("warm_pool", "", "Keeps stopped machines ready. Not with spot or mixed instances"),
    ("cpu_credits", "", "How burstable machines pay for their bursts"),
    ("tenancy", "", "Whether the machines have hardware to themselves"),
    ("detailed_monitoring", "", "Has CloudWatch measure the machines each minute"),
    ("scale_in_protection", "", "Keeps the group from ending machines when it shrinks"),
    ("suspended_processes", "", "What the group is not to do"),
    ("max_lifetime_hours", "", "Has the group replace machines at this age"),
    ("metadata_hop_limit", "", "How many hops an answer of the metadata service may travel"),
    ("ingress", "", "More rules for its security group, and so for all pools in that"),
    ("ingress.ports", "", "A port, or a range such as `\"8200-8201\"`"),
    ("ingress.protocol", "", "The ports' protocol"),
    ("ingress.from", "", "The ranges or prefix lists that may connect"),
    ("load_balancers", "", "Names of classic balancers that its machines join"),
    ("target_groups", "", "ARNs of target groups that its machines join"),
];

#[rustfmt::skip]
const GCE: &Notes = &[
    ("egress", "Cloud NAT, if a machine there has no public address", "Says that you give the subnet a way out yourself"),
    ("disk_type", "`\"pd-ssd\"`", "The disk's type"),
    ("disk_iops", "", "A hyperdisk's operations per second"),
    ("disk_throughput", "", "A hyperdisk's MiB per second"),
    ("disk_key", "", "The KMS key that encrypts the disk"),
    ("spot", "`false`", "Whether the machines are spot instances"),
    ("accelerators", "", "GPUs for each machine"),
    ("accelerators.type", "", "Such as `\"nvidia-l4\"`"),
    ("accelerators.count", "", "How many"),
    ("service_account", "one for each role", "The email of a service account that exists. kbuild gives it no right"),
    ("roles", "", "More roles in the project, for the account that all pools of this role share"),
    ("network_tags", "", "Tags for firewall rules of your own"),
];
