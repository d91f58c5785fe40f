//! What every machine's user data holds: files, commands, users, and how its kubelet registers.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use kbuild_store::Digest;
use serde_json::{Value, json};

use super::user_data::{literal, scalar};
use super::{Scope, config, infrastructure, runtime};
use crate::cluster::{Body, Flags};
use crate::render::objects::{Hidden, Object};

pub const SUDO: &str = "ALL=(ALL) NOPASSWD:ALL";
pub const PATCHES: &str = "/etc/kubernetes/patches";
pub const KUBELET_PATCH: &str = "/etc/kubernetes/patches/kubeletconfiguration0+strategic.yaml";

/// The CRDs' limits.
const CONTENT_LIMIT: usize = 10240;
const MOST_FILES: usize = 200;

/// kbuild's own part, to which [`Self::finish`] adds the user's.
#[derive(Default)]
pub(super) struct Bootstrap {
    pub files: Vec<Value>,
    pub before: Vec<String>,
    pub after: Vec<String>,
    pub disk_setup: Value,
    pub mounts: Value,
}

impl Bootstrap {
    pub fn of(scope: &Scope) -> Self {
        let mut start = Self::default();
        infrastructure::prepare(scope, &mut start);
        if scope.pool.role.is_node() {
            runtime::add(scope, &mut start);
            if let Some(patch) = scope.managed.settings.text("kubelet_config") {
                start.file(KUBELET_PATCH, patch);
            }
        }
        start
    }

    pub fn file(&mut self, path: &str, content: impl AsRef<[u8]>) {
        self.files
            .push(config::inline(path, 0o644, content.as_ref()));
    }

    /// A kubeadm config's spec, and the Secrets that it reads.
    pub fn finish(mut self, scope: &Scope) -> Result<(Value, Vec<Object>)> {
        let settings = &scope.managed.settings;
        let delivery = config::of(scope.inputs, scope.pool)?;
        let given = settings.tables("bootstrap_files");
        for mut file in (delivery.files.into_iter()).chain(given.iter().map(|it| it.fields())) {
            if file["content"] == "" {
                file["content"] = Value::Null;
            }
            self.files.retain(|other| other["path"] != file["path"]);
            self.files.push(file);
        }
        ensure!(
            self.files.len() <= MOST_FILES,
            "pool {} has {} files, and Cluster API takes {MOST_FILES}; put some in its image",
            scope.pool.name,
            self.files.len()
        );
        let secrets = Vec::from_iter(
            delivery
                .secret
                .into_iter()
                .chain(self.move_long_files(scope)),
        );

        let commands = |key| settings.texts(key).into_iter().map(str::to_owned);
        self.before.extend(delivery.commands);
        self.before.extend(commands("pre_commands"));
        self.after.extend(commands("post_commands"));
        let servers = Vec::from_iter(settings.texts("ntp_servers").into_iter().map(ntp_server));
        let spec = json!({
            "files": self.files,
            "preKubeadmCommands": self.before,
            "postKubeadmCommands": self.after,
            "users": users(scope),
            "ntp": (!servers.is_empty()).then(|| json!({"enabled": true, "servers": servers})),
            "diskSetup": self.disk_setup,
            "mounts": self.mounts,
        });
        Ok((spec, secrets))
    }

    /// Into a Secret whose name follows their content.
    fn move_long_files(&mut self, scope: &Scope) -> Option<Object> {
        let is_long = |file: &Value| file["content"].as_str().map(str::len) > Some(CONTENT_LIMIT);
        let long = Vec::from_iter(self.files.iter_mut().filter(|file| is_long(file)));
        let digest = Digest::of(json!(long).to_string().as_bytes()).to_string();
        let body = scope.labelled(json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"annotations": {"kbuild/content": digest}},
        }));
        let stem = format!("{}-{}-long", scope.cluster_name(), scope.pool.name);
        let mut secret = scope.inputs.template(&stem, scope.pool, body);
        for (index, file) in long.into_iter().enumerate() {
            let (key, content) = (format!("file-{index}"), file["content"].take());
            file["contentFrom"] = json!({"secret": {"name": secret.name(), "key": key}});
            let body = Body::new(content.as_str().unwrap_or_default().as_bytes());
            secret.hidden.insert(key, Hidden::File(body));
        }
        (!secret.hidden.is_empty()).then_some(secret)
    }
}

/// YAML 1.1 reads some IPv6 addresses as numbers or tables.
fn ntp_server(address: &str) -> String {
    match address.contains(':') {
        true => scalar(address),
        false => address.to_owned(),
    }
}

fn users(scope: &Scope) -> Vec<Value> {
    let user = |name: &str, keys: Vec<&str>, sudo: Option<&str>| {
        let keys = Vec::from_iter(keys.into_iter().map(scalar));
        json!({"name": scalar(name), "sshAuthorizedKeys": keys, "sudo": sudo.map(scalar)})
    };
    let usual_sudo = |name: &str| (name != "root").then_some(SUDO);
    let (ssh, given) = (
        &scope.inputs.cluster.ssh,
        scope.managed.settings.tables("users"),
    );
    let is_given = (given.iter()).any(|user| user.text("name") == Some(ssh.user.as_str()));
    let mut all = Vec::new();
    if !ssh.authorized_keys.is_empty() && !is_given {
        let keys = ssh.authorized_keys.iter().map(|key| key.as_str());
        all.push(user(&ssh.user, keys.collect(), usual_sudo(&ssh.user)));
    }
    for one in &given {
        let name = one.text("name").unwrap_or_default();
        let sudo = match one.get("sudo") {
            None => usual_sudo(name),
            Some(Value::Bool(true)) => Some(SUDO),
            Some(rule) => rule.as_str(),
        };
        all.push(user(name, one.texts("authorized_keys"), sudo));
    }
    all
}

/// What kubeadm's init and join configurations share.
pub(super) fn node(scope: &Scope) -> Value {
    let (pool, settings) = (scope.pool, &scope.managed.settings);
    let habits = infrastructure::Habits::of(scope.managed.platform);
    let mut flags = Arguments::from(habits.kubelet);
    let labels = (pool.labels.iter()).filter(|(label, _)| label.kubelet_may_set());
    let labels = Vec::from_iter(labels.map(|(label, value)| format!("{label}={value}")));
    if !labels.is_empty() {
        flags.set("node-labels", labels.join(","));
    }
    flags.add_users(scope, &pool.config.kubelet);
    for (name, template) in settings.pairs("kubelet_jinja") {
        flags.set(name, template);
    }
    let taints = pool.taints.iter().map(|taint| {
        let value = Some(&taint.value).filter(|value| !value.is_empty());
        json!({"key": taint.key, "value": value, "effect": taint.effect.name()})
    });
    json!({
        "nodeRegistration": {
            "name": settings.text("node_name").or(habits.node_name),
            "criSocket": settings.get("cri_socket"),
            "ignorePreflightErrors": settings.get("ignore_preflight_errors"),
            "kubeletExtraArgs": flags.list(),
            "taints": Vec::from_iter(taints),
        },
        "patches": {"directory": settings.has("kubelet_config").then_some(PATCHES)},
    })
}

/// A component's flags. The last to set one wins.
#[derive(Default)]
pub(super) struct Arguments(BTreeMap<String, String>);

impl Arguments {
    pub fn from(pairs: &[(&str, &str)]) -> Self {
        let owned = |(name, value): &(&str, &str)| (name.to_string(), value.to_string());
        Self(pairs.iter().map(owned).collect())
    }

    pub fn set(&mut self, name: &str, value: impl Into<String>) {
        self.0.insert(name.to_owned(), value.into());
    }

    pub fn add_users(&mut self, scope: &Scope, flags: &Flags) {
        for (name, flag) in flags {
            let value = flag.value.to_string();
            self.set(name, literal(&value, scope.managed.platform));
        }
    }

    pub fn values(&self) -> impl Iterator<Item = &str> {
        self.0.values().map(String::as_str)
    }

    pub fn list(&self) -> Value {
        let pair = |(name, value)| json!({"name": name, "value": value});
        self.0.iter().map(pair).collect()
    }
}
