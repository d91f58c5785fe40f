//! The rules that span keys: what Cluster API's webhooks would refuse, or no machine could do.

use std::collections::BTreeSet;

use kbuild_publish::Api;
use serde_json::Value;

use super::{
    HEALTH_CHECK, cloudstack, docker, feature, from_base64, group_name, is_synced_label, nutanix,
    tinkerbell, vsphere,
};
use crate::cluster::{Cluster, Machines, Managed, Platform, Pool, Role};
use crate::provider::{Objection, Settings};

/// A group's name is a label's value on each of its machines.
const NAME_LIMIT: usize = 63;

pub struct Findings<'a> {
    pub cluster: &'a Cluster,
    /// Without one, only workers are rendered, for a Cluster that exists.
    pub has_control_plane: bool,
    list: Vec<Objection>,
}

pub fn objections(cluster: &Cluster) -> Vec<Objection> {
    let list = Vec::new();
    let has_control_plane =
        (cluster.managed_pools()).any(|(pool, _)| pool.role == Role::ControlPlane);
    let mut found = Findings {
        cluster,
        has_control_plane,
        list,
    };
    let (Some(machines), Some((_, first))) = (&cluster.machines, cluster.managed_pools().next())
    else {
        return Vec::new();
    };
    found.layout(machines, first.platform);
    if !found.list.is_empty() {
        return found.list;
    }
    found.cluster_wide(machines, first.platform);
    for (pool, managed) in cluster.managed_pools() {
        found.image(pool, managed);
        found.size(machines, pool, managed);
        found.rollout(pool, managed);
        found.bootstrap(pool, managed);
    }
    match (first.platform, machines.platforms.get(&first.platform)) {
        (Platform::Cloudstack, Some(site)) => cloudstack::check(&mut found, site),
        (Platform::Docker, _) => docker::check(&mut found),
        (Platform::Nutanix, Some(site)) => nutanix::check(&mut found, site),
        (Platform::Tinkerbell, Some(site)) => tinkerbell::check(&mut found, site),
        (Platform::Vsphere, Some(site)) => vsphere::check(&mut found, site),
        _ => {}
    }
    found.list
}

pub fn published_to(cluster: &Cluster, platform: Platform) -> Option<&Api> {
    let mut sites = cluster.sites.iter();
    let (_, site) = sites.find(|(target, _)| target.platform == platform)?;
    site.api.as_ref()
}

impl Findings<'_> {
    pub fn error(&mut self, at: &[&str], cause: impl Into<String>, remedy: impl Into<String>) {
        self.list.push(Objection::error(at, cause, remedy));
    }

    fn warn(&mut self, at: &[&str], cause: impl Into<String>, remedy: impl Into<String>) {
        self.list.push(Objection::warning(at, cause, remedy));
    }

    pub fn missing(&mut self, at: &[&str], key: &str, example: &str) {
        let cause = format!("{} needs `{key}`", at.join("."));
        self.error(at, cause, format!("add it, as in `{key} = {example}`"));
    }

    pub fn at_most_one(&mut self, at: &[&str], settings: &Settings, [a, b]: [&str; 2]) {
        let says = |key| settings.has(key) && settings.text(key) != Some("no");
        if says(a) && says(b) {
            let cause = format!("`{a}` and `{b}` exclude each other");
            self.error(at, cause, "take one of them out");
        }
    }

    pub fn name_or_id(&mut self, at: &[&str], settings: &Settings, key: &str) {
        if !settings.has(key) && !settings.has(&format!("{key}_id")) {
            let cause = format!("{} needs `{key}` or `{key}_id`", at.join("."));
            self.error(at, cause, "add the name or the ID");
        }
    }

    pub fn distinct<T: Ord + std::fmt::Display>(&mut self, at: &[&str], what: &str, all: Vec<T>) {
        let mut seen = BTreeSet::new();
        if let Some(twice) = all.iter().find(|name| !seen.insert(*name)) {
            let cause = format!("the {what} `{twice}` is there twice");
            self.error(at, cause, "rename or remove one");
        }
    }

    pub fn failure_domains(&mut self, at: &[&str], domains: &[Settings]) {
        let names = Vec::from_iter(domains.iter().filter_map(|domain| domain.text("name")));
        for (pool, managed) in self.cluster.managed_pools() {
            let chosen = managed.settings.text("failure_domain");
            if let Some(name) =
                chosen.filter(|name| self.has_control_plane && !names.contains(name))
            {
                let cause = format!("there is no failure domain `{name}`");
                let remedy = format!("add it to {}", at.join("."));
                self.error(&own_key(pool, "failure_domain"), cause, remedy);
            }
        }
        self.distinct(at, "failure domain", names);
    }

    fn layout(&mut self, machines: &Machines, platform: Platform) {
        let cluster = self.cluster;
        let (mut roles, mut names) = (Vec::new(), BTreeSet::new());
        for pool in cluster.pools.values().filter(|it| it.role.is_kubernetes()) {
            let at = ["pools", pool.name.as_str()];
            let Some(managed) = &pool.managed else {
                let cause = format!("pool {} cannot join Cluster API's cluster", pool.name);
                let remedy = format!("give it `count` and a `{platform}` table, and no hosts");
                self.error(&at, cause, remedy);
                continue;
            };
            if managed.platform != platform {
                let cause = format!(
                    "one cluster cannot span {platform} and {}",
                    managed.platform
                );
                self.error(&at, cause, "put every pool on one platform");
            }
            if pool.role != Role::Worker && roles.contains(&pool.role) {
                let cause = format!("Cluster API takes only one {} pool", pool.role);
                self.error(&at, cause, "merge them, and add up their counts");
            }
            roles.push(pool.role);
            let name = group_name(cluster, pool, managed);
            let remedy = "give it another `machines.name`, or rename the pool";
            if name.len() > NAME_LIMIT {
                let cause = format!("`{name}` is longer than {NAME_LIMIT} characters");
                self.error(&own_key(pool, "name"), cause, remedy);
            } else if !names.insert((pool.role, name.clone())) {
                let cause = format!("another pool's objects are named `{name}` too");
                self.error(&own_key(pool, "name"), cause, remedy);
            }
        }
        if roles.contains(&Role::Etcd) && !self.has_control_plane {
            let remedy = "add a pool with `role = \"control-plane\"`, `count` and a platform table";
            self.error(&["machines"], "no control plane uses the etcd pool", remedy);
        }
        if roles.contains(&Role::Etcd) && !machines.settings.texts("etcd_endpoints").is_empty() {
            let (at, remedy) = (["machines", "etcd_endpoints"], "take out one of the two");
            self.error(&at, "the cluster has an etcd pool already", remedy);
        }
    }

    fn cluster_wide(&mut self, machines: &Machines, platform: Platform) {
        let (Some(kubernetes), settings) = (&self.cluster.kubernetes, &machines.settings) else {
            return;
        };
        if !self.has_control_plane {
            let options = &kubernetes.options;
            for (is_given, at) in [
                (settings.has("aws_iam"), ["machines", "aws_iam"]),
                (options.oidc.is_some(), ["kubernetes", "oidc"]),
                (!options.manifests.is_empty(), ["kubernetes", "manifests"]),
            ] {
                if is_given {
                    let cause = "this has no effect, since the control plane is not in this spec";
                    self.warn(&at, cause, "take it out, or add a control-plane pool");
                }
            }
            return;
        }
        if kubernetes.endpoint.is_none() && platform != Platform::Docker {
            self.missing(&["cluster"], "endpoint", "\"https://10.0.0.10:6443\"");
        }
        if kubernetes.options.pod_network && kubernetes.options.manifests.is_empty() {
            self.warn(
                &["machines", "controller"],
                "kbuild brings no pod network to Cluster API's nodes, so they will not be Ready",
                "list one in `kubernetes.manifests`, or set `kubernetes.pod_network = false` and \
                 install your own",
            );
        }
        let backends = settings.table("aws_iam");
        let backends = backends.as_ref().map(|iam| iam.texts("backends"));
        if backends.is_some_and(|all| all.is_empty() || all.contains(&"MountedFile")) {
            let at = ["machines", "aws_iam", "backends"];
            let cause = "the authenticator would have no mappings to read";
            self.error(&at, cause, "use \"EKSConfigMap\", \"CRD\" or both");
        }
        for key in ["apiserver", "controller_manager", "scheduler"] {
            let key = format!("{key}_volumes");
            let volumes = settings.tables(&key);
            let names = volumes.iter().filter_map(|volume| volume.text("name"));
            self.distinct(&["machines", &key], "volume", names.collect());
        }
    }

    fn image(&mut self, pool: &Pool, managed: &Managed) {
        let (name, platform) = (pool.name.as_str(), managed.platform);
        if pool.image.is_none() {
            let has_stock = pool.placement.as_ref().is_some_and(|it| it.stock.is_some());
            let workflow =
                (platform == Platform::Tinkerbell).then(|| managed.machine.text("workflow"));
            let is_settled = workflow
                .flatten()
                .is_some_and(|it| !it.contains(tinkerbell::IMAGE_MARK));
            if !has_stock && !is_settled && platform != Platform::Docker {
                let remedy =
                    format!("give it one of kbuild's, or `{platform}.image` for a stock one");
                self.error(
                    &["pools", name],
                    format!("pool {name} has no image"),
                    remedy,
                );
            }
        } else if pool.role == Role::Etcd {
            let at = ["pools", name, "image"];
            let remedy = "add etcdadm and etcd's archive to the image, or use a stock image";
            self.warn(&at, "no built-in recipe brings etcdadm", remedy);
        }
    }

    fn size(&mut self, machines: &Machines, pool: &Pool, managed: &Managed) {
        let at = ["pools", pool.name.as_str(), "count"];
        let has_own_etcd =
            self.cluster.has_etcd_pool() || !machines.settings.texts("etcd_endpoints").is_empty();
        let runs_etcd = pool.role == Role::Etcd || !has_own_etcd;
        if pool.role == Role::Worker {
        } else if managed.is_autoscaled() {
            let cause = format!("no autoscaler may size a pool whose role is {}", pool.role);
            self.error(&at, cause, "give one number, as in `count = 3`");
        } else if managed.start == 0 || runs_etcd && managed.start.is_multiple_of(2) {
            let cause = format!("{} machines make no sound quorum", managed.start);
            self.error(&at, cause, "use 1, 3 or 5");
        }
    }

    fn rollout(&mut self, pool: &Pool, managed: &Managed) {
        let settings = &managed.settings;
        let is_zero = |value: &Value| *value == 0 || *value == "0%";
        let (at, surge) = (own_key(pool, "max_surge"), settings.get("max_surge"));
        match (pool.role, surge) {
            (Role::ControlPlane, Some(surge)) if *surge != 0 && *surge != 1 => {
                let cause = "a control plane's `max_surge` is 0 or 1";
                self.error(&at, cause, "set `machines.max_surge = 1` in its pool");
            }
            (Role::ControlPlane, Some(surge)) if *surge == 0 && managed.start < 3 => {
                let cause = "a control plane of fewer than 3 must grow before it shrinks";
                self.error(&at, cause, "set `machines.max_surge = 1` in its pool");
            }
            (Role::Worker, Some(surge))
                if is_zero(surge) && settings.get("max_unavailable").is_none_or(is_zero) =>
            {
                let cause = "with no machine more and none fewer, none can be replaced";
                self.error(&at, cause, "raise `max_surge` or `max_unavailable`");
            }
            _ => {}
        }
        let check_name = |managed: &Managed| {
            let check = feature(&managed.settings, "health_check", HEALTH_CHECK)?;
            check.text("name").map(str::to_owned)
        };
        let earlier = self.cluster.managed_pools();
        let mut earlier = earlier.take_while(|(other, _)| other.name != pool.name);
        let name = check_name(managed);
        if name.is_some() && earlier.any(|(_, other)| check_name(other) == name) {
            let cause = "another pool's health check has this name";
            self.error(&own_key(pool, "health_check"), cause, "give each its own");
        }
    }

    fn bootstrap(&mut self, pool: &Pool, managed: &Managed) {
        let name = pool.name.as_str();
        for label in pool.labels.keys() {
            if !label.kubelet_may_set() && !is_synced_label(label) {
                self.error(
                    &["pools", name, "labels", label.as_str()],
                    format!("neither a kubelet nor Cluster API may set the label `{label}`"),
                    "use a prefix of your own, or node-role.kubernetes.io/",
                );
            }
        }
        let users = managed.settings.tables("users");
        let names = users.iter().filter_map(|user| user.text("name"));
        self.distinct(&own_key(pool, "users"), "user", names.collect());
        let at = own_key(pool, "bootstrap_files");
        let files = managed.settings.tables("bootstrap_files");
        for file in &files {
            self.at_most_one(&at, file, ["content", "secret"]);
            if let Some((encoding, content)) = file.text("encoding").zip(file.text("content")) {
                let bytes = from_base64(content).filter(|_| encoding.ends_with("base64"));
                if !bytes.is_some_and(|it| encoding == "base64" || it.starts_with(b"\x1f\x8b")) {
                    let cause = format!("a file's `content` here is not in {encoding}");
                    self.error(&at, cause, "encode it, or take out `encoding`");
                }
            }
            if file.has("secret") != file.has("secret_key") {
                self.error(&at, "`secret` and `secret_key` go together", "give both");
            }
            if file
                .text("content")
                .is_some_and(crate::cluster::holds_private_key)
            {
                let remedy = "put it in a Secret, and name that with `secret`";
                self.error(&at, "a file here holds a private key", remedy);
            }
        }
        let paths = files.iter().filter_map(|file| file.text("path"));
        self.distinct(&at, "file", paths.collect());
        if !pool.config.kube_proxy.is_empty() {
            let remedy = "take them out, and edit the ConfigMap kube-proxy in the cluster";
            let cause = "kubeadm's kube-proxy takes no flags from a pool";
            self.error(&["pools", name, "kube_proxy"], cause, remedy);
        }
        let mut etcd_flags = pool.config.etcd.keys().filter(|_| pool.role == Role::Etcd);
        if let Some(flag) = etcd_flags.find(|flag| flag.as_str() != "cipher-suites") {
            let at = ["pools", name, "etcd", flag.as_str()];
            let cause = "etcdadm takes no flag but `cipher-suites`";
            self.error(&at, cause, format!("take out `{flag}`"));
        }
    }
}

fn own_key<'a>(pool: &'a Pool, key: &'a str) -> [&'a str; 4] {
    ["pools", pool.name.as_str(), "machines", key]
}
