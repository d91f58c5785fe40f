//! The keys, in the order of the reference. This file has the top of a spec, and its small tables.

mod capi;
mod cloud;
mod config;
mod images;
mod machine_controller;
mod machines;
mod noted;
mod pools;
mod providers;

pub use images::recipe;

use super::Shape::{Flag, Integer, Text};
use super::shape::{either, key, list, map, section, table, texts, word};
use super::{Key, Shape};
use crate::cluster::{IgnitionVersion, KubernetesSource, Role};

const PORT: Shape = Integer(1, 65_535);

pub fn spec() -> Vec<Key> {
    let cluster = [own_cluster(), shared_cluster(), config::with_recipes()].concat();
    tables(cluster)
}

#[rustfmt::skip]
pub fn environment() -> Vec<Key> {
    let own = section("`[environment]`", [
        key("name", Text, "The environment's name").required(),
        key("hub", Text, "The folder of the spec that owns the network: [the hub](environments.md#a-hub)"),
        key("clusters", texts(), "The clusters' folders. With this or `hub`, a spec that is not listed is refused"),
    ]);
    let own = table([own, config::with_recipes()].concat());
    let about = "Only in [an environment's file](environments.md), which needs it: its name, its specs, and config for them all";
    [tables(shared_cluster()), section("Tables", [key("environment", own, about)])].concat()
}

#[rustfmt::skip]
fn tables(cluster: Vec<Key>) -> Vec<Key> {
    let role = |name: &&'static str| key(name, table(config::with_recipes()), "Config for every pool of this role");
    section("Tables", [
        key("cluster", table(cluster), "The cluster's name and version, and config for all its machines").required(),
        key("network", network(), "The ranges of addresses"),
        key("images", map("NAME", images::image()), "An image that kbuild builds"),
        key("pools", map("NAME", pools::pool()), "Machines that have one role, image and config"),
        key("roles", table(Vec::from_iter(Role::NAMES.iter().map(role))), "Config by role"),
        key("kubernetes", kubernetes(), "What runs in [the cluster](kubernetes.md)"),
        key("ssh", ssh(), "How kbuild reaches hosts, and who may log in to new ones"),
        key("sources", sources(), "Where the inputs of images come from"),
        key("repositories", map("NAME", images::repository()), "A signed Debian repository of your own"),
        key("cache", cache(), "The [shared cache](cache.md)"),
        key("pull", pull(), "Where [pools that pull](pull.md) find their config"),
        key("secrets", secrets(), "Who can read the cluster's [secrets](secrets.md)"),
        key("ignition", ignition(), "User data for systems that read Ignition"),
        key("dns", dns(), "The cluster's [names in DNS](dns.md)"),
        key("metal", pools::metal(), "The network, disk and BMC settings of all [physical machines](inventory.md)"),
        key("terraform", terraform(), "Where Terraform keeps the state of [the stacks](environments.md#stacks)"),
        key("providers", providers::providers(), "Where images are [published](publish.md)"),
        key("cloud", cloud::cloud(), "The [cloud](cloud.md) in which Terraform makes the cluster"),
        key("machines", machines::machines(), "The controller that starts the machines of [managed pools](spec.md#machines)"),
    ])
}

#[rustfmt::skip]
fn own_cluster() -> Vec<Key> {
    section("`[cluster]`", [
        key("name", Text, "The cluster's name: lower-case letters, digits and inner hyphens").required(),
        key("endpoint", Text, "`\"https://HOST:PORT\"`, where the API is reached. Without a port, 443")
            .usually("`floating_address` or the only control-plane host, port 6443; in a cloud, [a name](cloud.md#the-api)"),
        key("floating_address", Text, "An address for the API that [moves to a live control-plane host](api-address.md)"),
        key("environment", Text, "The file of the [environment](environments.md) whose settings lie under this spec"),
    ])
}

/// Those that an environment may give.
#[rustfmt::skip]
fn shared_cluster() -> Vec<Key> {
    section("`[cluster]`", [
        key("kubernetes", Text, "`\"1.34\"` or `\"1.34.2\"`, in quotes. The Kubernetes roles and recipe need it"),
        key("domain", Text, "The cluster's DNS domain").or("\"cluster.local\""),
        key("extra_names", texts(), "More DNS names and IP addresses for the API server's certificate"),
    ])
}

#[rustfmt::skip]
fn network() -> Shape {
    table(section("`[network]`", [
        key("nodes", Text, "The range that hosts must be in. Bastions and loopback addresses are exempt")
            .usually("none; with `[cloud]`, `\"10.0.0.0/16\"`"),
        key("pods", Text, "The pods' range. Each node takes a /24 of it (IPv6: a /64), so the default holds 256 nodes").or("\"10.244.0.0/16\""),
        key("services", Text, "The Services' range: at least 16 addresses, of the same IP version as `pods`").or("\"10.96.0.0/12\""),
    ]))
}

#[rustfmt::skip]
fn kubernetes() -> Shape {
    let proxy = table([
        key("http", Text, "The proxy for `http://` URLs. One with a password is refused"),
        key("https", Text, "The proxy for `https://` URLs. One with a password is refused"),
        key("no_proxy", texts(), "More that is reached directly. The cluster's own ranges and names always are"),
    ]);
    let oidc = table([
        key("issuer", Text, "The provider's `https://` URL").required(),
        key("client_id", Text, "The audience that tokens must have").required(),
        key("username_claim", Text, "The claim that holds the user's name"),
        key("username_prefix", Text, "Put before users' names"),
        key("groups_claim", Text, "The claim that holds the user's groups"),
        key("groups_prefix", Text, "Put before groups' names"),
        key("ca", Text, "A file with the issuer's CA").usually("the system's"),
    ]);
    let service_accounts = table([
        key("discovery_store", Text, "Where the issuer's documents are published: an `s3://`, `gs://` or `az://` URL, or a folder that a web server serves"),
        key("issuer", Text, "The `https://` URL that new tokens name")
            .usually("the store's address; with no store, `https://kubernetes.default.svc.DOMAIN`"),
        key("accepted_issuers", texts(), "Other issuers whose tokens the API server takes, if the cluster's key signed them"),
    ]);
    table(section("`[kubernetes]`", [
        key("pod_network", Flag, "Runs kbuild's VXLAN network. With `false`, you bring your own").or("true"),
        key("kube_proxy", Flag, "Runs kube-proxy, with iptables").or("true"),
        key("dns", Flag, "Runs a CoreDNS on each node. With `false`, pods are sent to the tenth service address").or("true"),
        key("manifests", texts(), "Files that are applied to the cluster, in this order"),
        key("registry_mirrors", map("\"REGISTRY\"", texts()), "The URLs of mirrors, by registry. `\"*\"` is every registry"),
        key("proxy", proxy, "An HTTP proxy, for image pulls and the OIDC issuer"),
        key("oidc", oidc, "Turns on OIDC login"),
        key("service_accounts", service_accounts, "[The issuer of pods' tokens](issuer.md)"),
    ]))
}

#[rustfmt::skip]
fn ssh() -> Shape {
    table(section("`[ssh]`", [
        key("user", Text, "Who kbuild logs in as. Any other user than root goes through sudo").or("\"root\""),
        key("port", PORT, "For hosts with no port of their own").usually("as your ssh config says"),
        key("identity", Text, "The private key's path: relative, absolute, or from `~/`").usually("as your ssh config says"),
        key("bastion", Text, "A host to jump through: `\"[USER@]HOST[:PORT]\"`, or several with commas"),
        key("authorized_keys", texts(), "Public keys that may log in, each the line of a `.pub` file. They reach [only new machines](access.md#changing-who-may-log-in)"),
    ]))
}

#[rustfmt::skip]
fn sources() -> Shape {
    let agents = table([
        key("amd64", Text, "The path of `kbuild-agent` for amd64"),
        key("arm64", Text, "The path of `kbuild-agent` for arm64"),
    ]);
    table(section("`[sources]`", [
        key("debian", Text, "Debian's mirror: an `http://`, `https://` or `file:///` URL")
            .usually("`KBUILD_DEBIAN_MIRROR`, or this machine's apt sources"),
        key("debian_security", Text, "The mirror of Debian's security archive").usually("found as Debian's mirror is"),
        key("agent", either([Text, agents]), "The path of `kbuild-agent`, or one for each architecture").usually("the one beside kbuild"),
        key("kubernetes", list(word(KubernetesSource::NAMES)), "Where Kubernetes and CoreDNS come from, in order of preference")
            .or("[\"release\", \"conda-forge\"]"),
    ]))
}

#[rustfmt::skip]
fn cache() -> Shape {
    table(section("`[cache]`", [
        key("url", Text, "A path, or an `s3://`, `gs://`, `az://` or `oci://` URL"),
        key("trusted_keys", texts(), "Public keys that sign build results, as `kbuild cache keygen` prints them"),
    ]))
}

#[rustfmt::skip]
fn pull() -> Shape {
    table(section("`[pull]`", [
        key("url", Text, "An `s3://`, `gs://` or `az://` URL, or the absolute path of a folder that every node mounts").usually("`cache.url`"),
        key("endpoint", Text, "The URL of a look-alike's server, such as `\"https://minio.example.com:9000\"`").usually("the cloud's own"),
        key("region", Text, "The bucket's region").usually("as the environment says"),
        key("interval", Text, "How often a node looks for a change").or("\"60s\""),
    ]))
}

#[rustfmt::skip]
fn secrets() -> Shape {
    table(section("`[secrets]`", [
        key("recipients", texts(), "Who can read the cluster's secrets: `age1…`, `ssh-ed25519` or `ssh-rsa` public keys"),
    ]))
}

#[rustfmt::skip]
fn ignition() -> Shape {
    table(section("`[ignition]`", [
        key("version", word(IgnitionVersion::NAMES), "The Ignition spec to write").or("\"3.3\""),
    ]))
}

#[rustfmt::skip]
fn dns() -> Shape {
    table(section("`[dns]`", [
        key("zone", Text, "The zone, such as `\"example.com\"`").usually("required with any other key"),
        key("zone_id", Text, "Which of the cloud's zones, where several have that name. On GCE, the managed zone's name"),
        key("private", Flag, "Whether it is the cloud's private zone of that name").or("false"),
        key("domain", Text, "What the cluster's names end in: the zone, or a name below it").usually("`cluster.name`, a dot, and the zone"),
        key("ttl", Integer(0, 604_800), "How many seconds a record may be cached").usually("300"),
        key("api_addresses", texts(), "Where the API's name leads, such as to your load balancer. With `[]` that name is left to you")
            .usually("[found from the spec](dns.md)"),
        key("name_servers", texts(), "For `render zone`: the NS records, with the primary first").usually("`localhost`"),
        key("updates", word(&["rfc2136", "route53"]), "How kbuild updates the zone. Without it kbuild contacts no server"),
        key("server", Text, "The primary, as `\"HOST\"` or `\"HOST:PORT\"`").usually("required for `rfc2136`"),
        key("key", Text, "The name of the secret that holds the TSIG key").usually("required for `rfc2136`"),
    ]))
}

#[rustfmt::skip]
fn terraform() -> Shape {
    table(section("`[terraform]`", [
        key("state", Text, "`s3://BUCKET/PREFIX` or `gs://BUCKET/PREFIX`. Add `?region=` for an S3 bucket outside `cloud.region`")
            .usually("a file beside each stack"),
        key("existing_buckets", texts(), "Names of buckets that the `state` stack is not to make"),
        key("allowed_accounts", texts(), "The AWS accounts that Terraform may act in").usually("any"),
    ]))
}
