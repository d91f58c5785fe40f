//! The keys of a layer of config.

use crate::cluster::Component;
use crate::spec::schema::Shape::{Anything, Flag, Integer, Number, Removable, Text};
use crate::spec::schema::shape::{either, key, list, map, section, table, texts};
use crate::spec::schema::{Key, Shape};

const TITLE: &str = "Config";
pub const PATH: &str = "\"/PATH\"";
pub const TEXT: &str =
    "The content. A line end in a multi-line string is LF, however the file was saved";
pub const SOURCE: &str = "A file [in the repository](spec.md#files), which is copied byte for byte";

/// For `[environment]`, `[cluster]`, a role and a pool.
pub fn with_recipes() -> Vec<Key> {
    let about = "[Your own recipes](recipes.md), whose config lies under this. A host and a recipe have no such key";
    let recipes = section(TITLE, [key("recipes", texts(), about)]);
    [with_parameters(), recipes].concat()
}

/// For a host.
pub fn with_parameters() -> Vec<Key> {
    let values = map("RECIPE", map("NAME", Anything));
    let about =
        "Values for the parameters of [your own recipes](recipes.md). A recipe has no such key";
    let parameters = section(TITLE, [key("parameters", values, about)]);
    [config(), parameters].concat()
}

#[rustfmt::skip]
pub fn config() -> Vec<Key> {
    let user = table([
        key("uid", Integer(0, 4_294_967_294), "Its number"),
        key("groups", texts(), "Its groups, beside the one of its own name"),
        key("home", Text, "Its home directory"),
        key("shell", Text, "Its login shell"),
        key("system", Flag, "Whether it is a system account").or("false"),
    ]);
    let check = table([
        key("http", Text, "A URL on loopback that has to answer"),
        key("command", texts(), "In place of `http`: a program and its arguments, which has to succeed"),
        key("timeout", Text, "How long it is given to pass, up to `\"1h\"`").or("\"60s\""),
    ]);
    let module = table([key("options", Text, "Its options, as modprobe takes them")]);
    let keys = [
        key("files", entries(PATH, file()), "Files, links and directories that are [kept in place](config.md)"),
        key("units", entries("\"NAME.service\"", unit()), "systemd units of any type. One restarts when its file or a drop-in changes"),
        key("sysctls", entries("\"NAME\"", either([Text, Integer(i64::MIN, i64::MAX)])), "Kernel settings: each a whole number, or a line of text"),
        key("modules", either([texts(), entries("NAME", module)]), "Kernel modules to load"),
        key("users", entries("NAME", user), "Accounts. Each has a group of that name"),
        key("checks", entries("NAME", check), "Health checks. A change that breaks one is undone"),
        key("vars", entries("NAME", Anything), "Values for [templates](config.md#templates)"),
    ];
    section(TITLE, keys.into_iter().chain(Component::ALL.map(flags)))
}

/// Text such as `"0644"`, or a number that TOML writes in octal.
pub fn mode() -> Key {
    let about = "Octal: `\"644\"`, `\"4750\"` or `0o644`. A decimal number such as `644` or `420` is refused";
    key("mode", either([Text, Integer(0, 0o7777)]), about)
}

pub fn owner() -> Key {
    key("owner", Text, "`\"USER:GROUP\"`, by name or number")
}

fn entries(name: &'static str, entry: Shape) -> Shape {
    map(name, Removable(Box::new(entry)))
}

#[rustfmt::skip]
fn content() -> Vec<Key> {
    vec![
        key("text", Text, TEXT),
        key("source", Text, SOURCE),
        key("template", Flag, "Whether the `text` or `source` is a [template](config.md#templates)").or("false"),
        key("drain", Flag, "Whether a change disrupts pods, so that the node is drained first").or("false"),
    ]
}

#[rustfmt::skip]
fn file() -> Shape {
    table([content(), vec![
        key("secret", Text, "The content is the [secret](config.md#secrets) of this name"),
        key("link", Text, "It is a symbolic link to this target"),
        key("directory", Flag, "With `true`, it is a directory"),
        mode().usually("`\"0644\"`; `\"0600\"` if it holds a secret; `\"0755\"` for a directory"),
        owner().or("\"root:root\""),
        key("restart", either([Text, texts()]), "Units to restart when it changes").usually("for sshd's config, `ssh.service`"),
        key("reload", either([Text, texts()]), "Units to reload when it changes"),
    ]].concat())
}

#[rustfmt::skip]
fn unit() -> Shape {
    table([content(), vec![
        key("enable", Flag, "Whether it is enabled and started").usually("if the file given here has an `[Install]` section"),
        key("mask", Flag, "With `true`, it is stopped and cannot start"),
        key("drop_ins", entries("NAME", table(content())), "Drop-ins, each written as `NAME.conf`"),
    ]].concat())
}

fn flags(component: Component) -> Key {
    let about = match component {
        Component::Kubelet => {
            "The kubelet's [flags](kubernetes.md#flags), without the leading dashes"
        }
        Component::KubeProxy => "kube-proxy's flags, without the leading dashes",
        Component::Apiserver => "The API server's flags, without the leading dashes",
        Component::ControllerManager => {
            "The controller manager's flags, without the leading dashes"
        }
        Component::Scheduler => "The scheduler's flags, without the leading dashes",
        Component::Etcd => "etcd's flags, without the leading dashes",
    };
    let value = either([Text, Number, Flag, list(either([Text, Number, Flag]))]);
    key(component.name(), entries("FLAG", value), about)
}
