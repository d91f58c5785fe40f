//! What a KubeOne pool and a MachineDeployment have in common, though in other places.

use serde_json::{Value, json};

use super::{cloud, optional};
use crate::cluster::{Platform, SshKey, Taint};
use crate::import::{Draft, Node, Severity};
use crate::provider::Kind;
use crate::provider::machine_controller::{
    MAX_SIZE, MIN_SIZE, PROFILE, ROUTE, kubelet_annotations, usual_pace,
};

pub struct Group {
    /// The MachineDeployment's.
    pub name: String,
    pub pool_name: String,
    pub platform: Platform,
    pub whole: Node,
    pub replicas: Node,
    /// What becomes `providerSpec.value`.
    pub config: Node,
    /// Gives the fields that `cloudProviderSpec` lacks.
    pub filler: Option<Node>,
    pub annotations: Node,
    pub machine_annotations: Node,
    pub node_annotations: Node,
    pub taints: Node,
}

/// What follows from any change to a template, even one that means the same.
pub const REPLACES: &str = "expect the first `machines apply` to replace the machines";

const RHEL_CREDENTIALS: [&str; 4] = [
    "rhelSubscriptionManagerUser",
    "rhelSubscriptionManagerPassword",
    "rhsmOfflineToken",
    "rhelActivationKey",
];

impl Group {
    pub fn pool(&self, spec: &Draft) -> Draft {
        let pool = spec.pool(&self.pool_name, "worker", &self.whole);
        let settings = pool.table("machines");
        if pool.name() != self.name {
            settings.set("name", &*self.name, &self.whole);
        }
        for field in RHEL_CREDENTIALS {
            let remedy = "machine-controller takes it only in clear; if the system is RHEL, register it in an OperatingSystemProfile";
            self.config
                .get("operatingSystemSpec")
                .get(field)
                .credential(remedy);
        }
        cloud::import(self, &pool.table(self.platform.name()));
        self.config.get("operatingSystem").text();
        self.whole.drop_marks();

        self.count(&pool);
        self.system(&settings);
        self.keys(&settings);
        self.taints(&pool);
        self.annotations(&pool);
        pool
    }

    fn count(&self, pool: &Draft) {
        let bounds = [MIN_SIZE, MAX_SIZE].map(|name| self.annotations.get(name));
        let [min, max] = bounds
            .each_ref()
            .map(|it| it.value(&Kind::NATURAL)?.as_i64());
        let replicas = self.replicas.number();
        if replicas.is_some_and(|it| it < 0) {
            return self
                .replicas
                .refuse("the number of machines is negative", "give 0 or more");
        }
        if let Some((min, max)) = min.zip(max).filter(|(min, max)| min < max) {
            bounds.iter().for_each(Node::skip);
            return pool.count(
                replicas.unwrap_or(min),
                Some(min),
                Some(max),
                &self.replicas,
            );
        }
        // Equal bounds stay annotations, since `count` has no way to ask for them.
        if min != max {
            for bound in &bounds {
                bound.lose("an autoscaler needs both bounds, in order; write `count = { min = 1, max = 5 }`");
            }
        }
        pool.count(replicas.unwrap_or(1), None, None, &self.replicas);
    }

    fn system(&self, settings: &Draft) {
        self.config.get("operatingSystem").default_is("ubuntu");
        let cloud_config = self.config.get("overwriteCloudConfig");
        // An empty one is not the same as none.
        let blank = cloud_config.peek().filter(|it| it.is_empty());
        settings.offer(
            "cloud_config",
            optional(&cloud_config).or(blank.map(str::to_owned)),
            &cloud_config,
        );
        cloud_config.skip();
        for key in ROUTE.pool {
            if let Some(path) = key
                .path
                .strip_prefix("spec.template.spec.providerSpec.value.")
            {
                settings.take(key.name, &self.config.at(path), ROUTE.pool);
            }
        }
    }

    /// As they are written, line ends and all: any change would replace the machines.
    fn keys(&self, settings: &Draft) {
        let list = self.config.get("sshPublicKeys");
        let mut keys = Vec::new();
        for item in list.list() {
            match optional(&item) {
                Some(key) if key.parse::<SshKey>().is_ok() => keys.push(key),
                Some(_) => item.note(
                    Severity::Loss,
                    "not carried over, as it is no plain ssh public key",
                    "add the line of a `.pub` file to `ssh.authorized_keys`",
                ),
                None => {}
            }
        }
        settings.set("authorized_keys", keys, &list);
    }

    fn taints(&self, pool: &Draft) {
        pool.taints(&self.taints);
        let texts = pool.get("taints").unwrap_or_default();
        let texts = texts.as_array().into_iter().flatten();
        if !texts
            .filter_map(|it| it.as_str()?.parse::<Taint>().ok())
            .is_sorted()
        {
            self.taints
                .remark("kbuild writes taints in the order of their keys", REPLACES);
        }
    }

    fn annotations(&self, pool: &Draft) {
        let (settings, profile) = (pool.table("machines"), self.annotations.get(PROFILE));
        settings.take("os_profile", &profile, ROUTE.pool);
        profile.skip();
        // A flag is rendered in both places, so it stands only for an annotation that is in both.
        for (flag, name) in kubelet_annotations() {
            let both = [
                self.annotations.get(&name),
                self.machine_annotations.get(&name),
            ];
            if let Some(value) = optional(&both[0]).filter(|it| Some(&**it) == both[1].peek()) {
                pool.component_flag("kubelet", flag, value, &both[0]);
                both.iter().for_each(Node::skip);
            }
        }
        settings.take("annotations", &self.annotations, ROUTE.pool);
        settings.take("machine_annotations", &self.machine_annotations, ROUTE.pool);
        settings.take("node_annotations", &self.node_annotations, ROUTE.pool);
    }

    /// `unsaid` is what holds where the input says nothing. What the spec would choose is left out.
    pub fn set_pace(&self, pool: &Draft, unsaid: (i64, i64)) {
        let settings = pool.table("machines");
        let usual = usual_pace(settings.has("static_network"));
        for (key, unsaid, usual) in [
            ("max_surge", unsaid.0, usual.0),
            ("max_unavailable", unsaid.1, usual.1),
        ] {
            match settings.get(key) {
                Some(given) if given == json!(usual) => settings.remove(key),
                None if unsaid != usual => settings.set(key, unsaid, &self.whole),
                _ => {}
            }
        }
    }
}

/// Gives the pool a version of its own unless it is the cluster's, and says what will be rendered.
pub fn set_version(pool: &Draft, version: Option<String>, from: &Node) -> Option<String> {
    let whole = |text: &str| {
        let text = text.trim().trim_start_matches('v');
        let patch = if text.split('.').count() == 2 {
            ".0"
        } else {
            ""
        };
        format!("{text}{patch}")
    };
    let version = whole(&version?);
    let usual = pool.root().table("cluster").get("kubernetes");
    if usual.as_ref().and_then(Value::as_str).map(whole) != Some(version.clone()) {
        pool.table("machines").set("kubernetes", &*version, from);
    }
    Some(version)
}

/// Moves keys that every pool has to `[ssh]`, if they would be rendered the same from there.
pub fn share_keys(pools: &[Draft], from: &Node) {
    let of = |pool: &Draft| pool.table("machines").get("authorized_keys");
    let Some((first, Value::Array(keys))) = pools.first().and_then(|it| Some((it, of(it)?))) else {
        return;
    };
    let texts = keys.iter().filter_map(Value::as_str);
    let tidy = texts.filter(|key| key.parse::<SshKey>().is_ok_and(|it| it.as_str() == *key));
    let are_tidy = tidy.collect::<std::collections::HashSet<_>>().len() == keys.len();
    if are_tidy && pools.iter().all(|pool| of(pool) == of(first)) {
        first.root().table("ssh").set("authorized_keys", keys, from);
        pools
            .iter()
            .for_each(|pool| pool.table("machines").remove("authorized_keys"));
    }
}
