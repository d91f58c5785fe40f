//! A kubeadm or etcdadm config: how nodes register, users, and the files and commands that are left.

use serde_json::{Value, json};

use super::{Group, infrastructure};
use crate::cluster::{Platform, Role};
use crate::import::Node;
use crate::provider::capi::{POOL, from_base64};
use crate::render::capi::bootstrap::{KUBELET_PATCH, PATCHES, SUDO};
use crate::render::capi::infrastructure::Habits;
use crate::render::capi::user_data::RAW_BRACE;
use crate::render::objects::HASH_LENGTH;

/// A file whose content stands in the config.
pub(super) struct File {
    pub node: Node,
    pub path: String,
    pub text: String,
}

impl Group {
    pub(super) fn files(&self) -> Vec<File> {
        let file = |node: Node| {
            let (path, content) = (node.get("path"), node.get("content"));
            let text = match node.get("encoding").peek() {
                None => content.peek()?.to_owned(),
                Some("base64") => String::from_utf8_lossy(&from_base64(content.peek()?)?).into(),
                Some(_) => return None,
            };
            let path = path.peek()?.to_owned();
            Some(File { node, path, text })
        };
        let items = self.config.get("files").items();
        items.into_iter().filter_map(file).collect()
    }

    pub(super) fn file(&self, path: &str) -> Option<File> {
        self.files().into_iter().find(|file| file.path == path)
    }

    /// `when` is `pre` or `post`.
    pub(super) fn commands(&self, when: &str) -> Node {
        let tool = if self.role == Role::Etcd {
            "Etcdadm"
        } else {
            "Kubeadm"
        };
        self.config.get(&format!("{when}{tool}Commands"))
    }

    pub(super) fn skip_command(&self, command: &str) {
        let all = self.commands("pre").items();
        all.iter()
            .find(|it| it.peek() == Some(command))
            .inspect(|it| it.skip());
    }
}

pub(super) fn read(group: &Group) {
    let (config, settings) = (&group.config, group.settings());
    config.get("format").default_is("cloud-config");
    (config.get("format"))
        .advise("kbuild renders cloud-config; give the pool an image that reads it");
    // v1beta2 has dropped it.
    config.get("useExperimentalRetryJoin").skip();
    if group.role.is_node() {
        registration(group);
    }
    infrastructure::skip_preparation(group);
    let users = config.get("users");
    settings.set(
        "users",
        Value::from_iter(users.list().iter().map(user)),
        &users,
    );
    if config.at("ntp.enabled").default_is("true") {
        let servers = config.at("ntp.servers");
        let addresses = Value::from_iter(servers.list().iter().filter_map(unquoted));
        settings.set("ntp_servers", addresses, &servers);
    }

    for file in config.get("files").items() {
        file.get("contentFormat").default_is("Raw");
        // `machines apply` would remove such a Secret, since the new spec does not render it.
        if (file.at("contentFrom.secret.name").peek()).is_some_and(is_kbuilds_secret) {
            file.lose("its content is in a Secret of kbuild's; declare the file in the pool again");
        }
    }
    let open = group.files();
    let has_credential = |file: &&File| crate::credentials::is_in(&file.text);
    for file in open.iter().filter(has_credential) {
        (file.node).credential("put it in a Secret, and name that in `bootstrap_files`");
    }
    for file in config.get("files").items() {
        let is_open = open
            .iter()
            .any(|it| file.get("path").peek() == Some(&it.path));
        if !is_open && !file.get("content").is_empty() {
            file.lose(
                "it is packed, and so may hide a credential; add it to `bootstrap_files` by hand",
            );
        }
    }
    settings.take("bootstrap_files", &config.get("files"), POOL);
    settings.take("pre_commands", &group.commands("pre"), POOL);
    settings.take("post_commands", &group.commands("post"), POOL);
}

fn is_kbuilds_secret(name: &str) -> bool {
    name.rsplit_once('-').is_some_and(|(stem, hash)| {
        let is_hash = hash.len() == HASH_LENGTH && hash.bytes().all(|b| b.is_ascii_hexdigit());
        is_hash && (stem.ends_with("-files") || stem.ends_with("-long"))
    })
}

fn user(node: &Node) -> Value {
    let name = unquoted(&node.get("name"));
    let is_root = name.as_deref() == Some("root");
    let sudo = match unquoted(&node.get("sudo")) {
        None => (!is_root).then_some(json!(false)),
        Some(rule) if rule == SUDO => is_root.then_some(json!(true)),
        Some(rule) => Some(json!(rule)),
    };
    // With no password, there is none to lock.
    node.get("lockPassword").skip();
    node.get("passwd").credential("sign in with an ssh key");
    let keys = node.get("sshAuthorizedKeys").list();
    let keys = Vec::from_iter(keys.iter().filter_map(unquoted));
    json!({"name": name, "authorized_keys": (!keys.is_empty()).then_some(keys), "sudo": sudo})
}

/// A field that is pasted into YAML, as cloud-init will read it.
fn unquoted(node: &Node) -> Option<String> {
    let text = node.text()?;
    let text = text.trim();
    Some(serde_json::from_str(text).unwrap_or_else(|_| text.to_owned()))
}

/// A flag of v1beta2's list or of v1beta1's map.
pub(super) struct Flag {
    pub name: String,
    pub value: String,
    /// Whether cloud-init fills in some of it.
    pub is_jinja: bool,
    pub node: Node,
}

pub(super) fn flags(given: &Node, platform: Platform) -> Vec<Flag> {
    let named = |item: Node| Some((item.get("name").text()?, item.get("value")));
    let all = match given.is_list() {
        true => given.items().into_iter().filter_map(named).collect(),
        false => given.map(),
    };
    let flag = |(name, node): (String, Node)| {
        let is_escaped = node.peek().is_some_and(|it| it.contains(RAW_BRACE));
        let text = if is_escaped {
            node.verbatim()
        } else {
            node.text()
        };
        let text = text.unwrap_or_default();
        let is_marked = ["{{", "{%"].iter().any(|mark| text.contains(mark));
        Flag {
            name,
            is_jinja: is_marked && !is_escaped && platform != Platform::Docker,
            value: text.replace(RAW_BRACE, "{"),
            node,
        }
    };
    all.into_iter().map(flag).collect()
}

impl Flag {
    pub fn is_among(&self, usual: &[(&str, &str)]) -> bool {
        usual.contains(&(&self.name, &self.value))
    }
}

/// A field of the join configuration. The first machine's is the init configuration's.
pub(super) fn joining(group: &Group, path: &str) -> Node {
    let [init, join] =
        ["init", "join"].map(|it| group.config.at(&format!("{it}Configuration.{path}")));
    if !join.exists() {
        return init;
    }
    match init.same_as(&join) || group.role == Role::Worker {
        true => init.skip(),
        false => {
            init.lose("kbuild gives the first machine what `joinConfiguration` gives the others")
        }
    }
    join
}

fn registration(group: &Group) {
    let (pool, settings, habits) = (&group.pool, group.settings(), Habits::of(group.platform));
    let field = |name: &str| joining(group, &format!("nodeRegistration.{name}"));
    let name = field("name");
    if !name.default_is(habits.node_name.unwrap_or_default()) {
        settings.text("node_name", &name);
    }
    settings.text("cri_socket", &field("criSocket"));
    settings.texts("ignore_preflight_errors", &field("ignorePreflightErrors"));
    field("imagePullPolicy").default_is("IfNotPresent");
    let taints = field("taints");
    pool.taints(&taints);
    if group.role == Role::ControlPlane && taints.is_list() && taints.items().is_empty() {
        (pool.root().table("machines")).set("schedule_on_control_plane", true, &taints);
    }
    for flag in flags(&field("kubeletExtraArgs"), group.platform) {
        let Flag {
            name, value, node, ..
        } = &flag;
        if flag.is_among(habits.kubelet) {
        } else if flag.is_jinja {
            settings
                .table("kubelet_jinja")
                .set(name, value.as_str(), node);
        } else if name == "node-labels" {
            for label in value.split(',').filter(|it| !it.is_empty()) {
                let (key, value) = label.split_once('=').unwrap_or((label, ""));
                pool.label(key, value, node);
            }
        } else {
            pool.component_flag("kubelet", name, value.as_str(), node);
        }
    }
    let patches = joining(group, "patches.directory");
    if let Some(file) = (group.file(KUBELET_PATCH)).filter(|_| patches.default_is(PATCHES)) {
        settings.set("kubelet_config", file.text, &file.node);
        file.node.skip();
    }
}
