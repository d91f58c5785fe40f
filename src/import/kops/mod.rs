//! kOps' Cluster and InstanceGroups, as a spec with `[cloud]`.
//!
//! Where a field is left out, kOps' default is written, since kbuild's own is often another.

mod addons;
mod aws;
mod components;
mod etcd;
mod flags;
mod groups;
mod network;
mod stores;
mod system;

use serde_json::Value;

use super::input::{KOPS_CLUSTER, PUBLIC_KEYS};
use super::{Draft, Importer, Node, Stop};
use crate::cloud::keys::{self, Keys};
use crate::cluster::{Name, Platform, one_of};
use crate::provider::Key;
use groups::{Group, Role};
use network::Subnet;

pub const IMPORTER: Importer = Importer { clusters, import };

const API_VERSION: &str = "kops.k8s.io/v1alpha2";

struct Config {
    /// The whole DNS name.
    name: String,
    /// The Cluster's.
    spec: Node,
    keys: &'static Keys,
    subnets: Vec<Subnet>,
    groups: Vec<Group>,
    root: Draft,
}

fn is_a(kind: &str, document: &Node) -> bool {
    document.kind() == kind && ["kops.k8s.io", "kops"].contains(&document.group())
}

fn clusters(documents: &[Node]) -> Vec<String> {
    let all = documents.iter().filter(|it| is_a("Cluster", it));
    let names = Vec::from_iter(all.map(|it| it.name().to_owned()));
    // Groups alone are taken too, so that the error says what is missing.
    match names.is_empty() && documents.iter().any(|it| is_a("InstanceGroup", it)) {
        true => vec![String::new()],
        false => names,
    }
}

fn import(documents: &[Node], name: &str, spec: &Draft) -> Result<(), Stop> {
    let all = Vec::from_iter(documents.iter().filter(|it| is_a("Cluster", it)));
    let named = |name| all.iter().copied().find(|it| it.name() == name);
    let Some(cluster) = named(name).or_else(|| named("")) else {
        let remedy = "give all that `kops get all NAME -o yaml` prints";
        return Err(documents[0].fail("there are InstanceGroups, but no Cluster", remedy));
    };
    check_version(cluster)?;
    let title = cluster.at("metadata.name");
    let name = match name {
        "" => title.required_text()?,
        _ => title.text().unwrap_or_else(|| name.to_owned()),
    };
    let owned = |kind| {
        let of_kind = documents.iter().filter(|it| is_a(kind, it));
        Vec::from_iter(of_kind.filter(|it| belongs(it, &name, all.len() == 1)))
    };
    let given = cluster.get("spec");
    let mut config = Config {
        keys: platform(&given.get("cloudProvider"), spec)?,
        name: name.clone(),
        spec: given,
        subnets: Vec::new(),
        groups: Vec::new(),
        root: spec.clone(),
    };
    spec.table("cloud").set("name", &*name, &title);
    version(&config)?;
    config.subnets = network::subnets(&config)?;
    config.groups = groups::read(&config, &owned("InstanceGroup"))?;
    network::import(&config);
    short_name(&config, &title);
    etcd::import(&config);
    stores::import(&config);
    components::import(&config, spec);
    system::import(&config);
    addons::import(&config, spec);
    own_keys(&config);
    for credential in owned("SSHCredential") {
        spec.ssh_key(&credential.at("spec.publicKey"));
    }
    let has_key = spec.has("ssh") || documents.iter().any(|it| it.kind() == PUBLIC_KEYS);
    if !has_key && !config.spec.get("sshKeyName").exists() {
        let remedy = "to log in to the machines, give your `.pub` file too";
        cluster.remark("the input has no ssh public key", remedy);
    }
    for other in documents.iter().filter(|it| is_a("Keyset", it)) {
        other.credential("kbuild makes keys of its own");
    }
    Ok(())
}

fn check_version(document: &Node) -> Result<(), Stop> {
    if document.api_version().ends_with("/v1alpha2") {
        return Ok(());
    }
    let remedy = "print it with `kops get all -o yaml`, which converts it";
    Err((document.get("apiVersion")).fail(format!("only {API_VERSION} is read"), remedy))
}

/// One without the label is the only cluster's.
fn belongs(document: &Node, cluster: &str, is_alone: bool) -> bool {
    let label = document.at("metadata.labels").get(KOPS_CLUSTER);
    let is_its = label.peek().map_or(is_alone, |it| it == cluster);
    if is_its {
        label.skip();
    } else if is_alone || !label.exists() {
        document.lose(format!(
            "if it is this cluster's, label it `{KOPS_CLUSTER}: {cluster}`"
        ));
    }
    is_its
}

fn platform(provider: &Node, spec: &Draft) -> Result<&'static Keys, Stop> {
    let text = provider.required_text()?;
    let mut all = keys::ALL.into_iter();
    let Some(keys) = all.find(|it| it.platform.name().eq_ignore_ascii_case(&text)) else {
        let known = one_of(&keys::ALL.map(|it| it.platform.name()));
        return Err(provider.fail("kbuild renders no such cloud", format!("use {known}")));
    };
    (spec.table("cloud")).set("platform", keys.platform.name(), provider);
    if !matches!(keys.platform, Platform::Aws | Platform::Gce) {
        provider.remark(
            "on this cloud, `render terraform` makes etcd's volumes and nothing else",
            "make the network and the machines with modules of your own, from `render tfvars`",
        );
    }
    Ok(keys)
}

fn version(config: &Config) -> Result<(), Stop> {
    let version = config.spec.get("kubernetesVersion");
    if version.required_text()?.contains("://") {
        let cause = "kbuild takes a release of Kubernetes, not a URL";
        return Err(version.fail(cause, "write its version, such as 1.34.2"));
    }
    config.root.kubernetes(&version);
    Ok(())
}

/// What stands before the DNS zone. The cloud goes on knowing the cluster by its whole name.
fn short_name(config: &Config, from: &Node) {
    let zone = config.root.table("dns").get("zone");
    let zone = zone.as_ref().and_then(Value::as_str).unwrap_or_default();
    let whole = config.name.to_lowercase();
    let before = whole.strip_suffix(&format!(".{zone}"));
    let short = before.or(whole.split('.').next()).unwrap_or_default();
    let name = Name::like(short, Name::CLUSTER_LIMIT).map(|it| it.to_string());
    config.root.table("cluster").set("name", name, from);
}

fn own_keys(config: &Config) {
    let (own, settings) = (config.own(), config.spec.get("cloudConfig"));
    if config.platform() != Platform::Aws {
        // kOps writes it for every cloud, and it is about ECR.
        config.spec.at("iam.allowContainerRegistry").skip();
    }
    match config.platform() {
        Platform::Aws => aws::import(config),
        Platform::Gce => {
            let project = config.spec.get("project");
            own.table("project").trace(&project);
            own.text("project", &project);
            own.text("service_account", &settings.get("gceServiceAccount"));
            settings.get("multizone").skip();
        }
        Platform::Azure => own.text("resource_group", &settings.at("azure.resourceGroupName")),
        Platform::Openstack => {
            let zone = settings.at("openstack.blockStorage.override-volume-az");
            own.text("volume_zone", &zone);
        }
        _ => {}
    }
}

/// Offers each `KEY=FIELD` of `list` that `keys` has. The others stay unread, and so are reported.
fn carry(table: &Draft, keys: &[Key], node: &Node, list: &str) {
    for (name, path) in list.split_whitespace().filter_map(|it| it.split_once('=')) {
        if let Some(key) = keys.iter().find(|key| key.name == name) {
            let field = node.at(path);
            table.offer(name, field.value(&key.kind), &field);
        }
    }
}

impl Config {
    fn platform(&self) -> Platform {
        self.keys.platform
    }

    fn is_whole(&self) -> bool {
        self.platform().is_rendered_whole()
    }

    fn cloud(&self) -> Draft {
        self.root.table("cloud")
    }

    /// `[cloud.PLATFORM]`.
    fn own(&self) -> Draft {
        self.cloud().table(self.platform().name())
    }

    fn region(&self) -> String {
        let region = self.cloud().get("region").unwrap_or_default();
        region.as_str().unwrap_or_default().to_owned()
    }

    fn nodes(&self) -> impl Iterator<Item = &Group> {
        self.groups.iter().filter(|group| group.is_node())
    }

    /// The fewest tables of config that reach just these groups.
    fn layers(&self, is_reached: impl Fn(&Group) -> bool) -> Vec<Draft> {
        if self.groups.iter().all(&is_reached) {
            return vec![self.root.table("cluster")];
        }
        let mut layers = Vec::new();
        for role in ["control-plane", "worker", "bastion"] {
            let groups = self.groups.iter().filter(|it| it.role.of_pool() == role);
            let reached = Vec::from_iter(groups.clone().filter(|it| is_reached(it)));
            match !reached.is_empty() && reached.len() == groups.count() {
                true => layers.push(self.root.table("roles").table(role)),
                false => layers.extend(reached.iter().map(|it| it.pool.clone())),
            }
        }
        layers
    }
}
