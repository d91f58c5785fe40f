//! A pool's config as the files and commands of kubeadm's bootstrap provider.
//!
//! The provider pastes paths and contents into YAML unquoted, and cloud-init reads the result as a
//! Jinja template. So whatever either might change travels in base64, under a plain name.

mod commands;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use kbuild_store::Digest;
use serde_json::{Value, json};

use crate::artifact::{self, IDENTITY_PATH};
use crate::cluster::{Body, Mode, Owner, Pool, Pull};
use crate::node::{self, Bundle, Entry};
use crate::render::objects::{HASH_LENGTH, Hidden, Inputs, Object};

/// Where files wait that a command must put in place.
pub const STAGING: &str = "/run/kbuild-files";

// The schema allows 200 and 1,000. The rest is for the platform's own.
const MOST_FILES: usize = 170;
const MOST_COMMANDS: usize = 900;
/// The schema's, for a file's content and for a command.
const LONGEST_TEXT: usize = 10240;
const LONGEST_PATH: usize = 512;
/// All user data has to fit in a Secret of 1 MiB, in base64 and indented.
const MOST_BYTES: usize = 512 << 10;

/// Jinja's marks, and the word that the Tinkerbell provider replaces.
const REWRITTEN: [&str; 4] = ["{{", "{%", "{#", "PROVIDER_ID"];
/// Links on most systems. The provider's files are written through a link, and not in its place.
const USUAL_LINKS: [&str; 3] = ["/etc/localtime", "/etc/os-release", "/etc/resolv.conf"];

#[derive(Debug, Default)]
pub struct Delivery {
    pub files: Vec<Value>,
    /// To run before kubeadm.
    pub commands: Vec<String>,
    /// Holds the files that are secret or large.
    pub secret: Option<Object>,
}

pub fn of(inputs: &Inputs, pool: &Pool) -> Result<Delivery> {
    let cluster = inputs.cluster;
    let mut parcel = Parcel::default();
    match cluster.pull.as_ref().filter(|_| pool.pulling.is_some()) {
        Some(pull) => parcel.add_pulling(inputs, pool, pull)?,
        None => parcel.add_config(&node::bundle(cluster, pool, &pool.config)?)?,
    }
    parcel.check().with_context(|| {
        format!(
            "the config of pool {} does not fit in kubeadm's user data; move files into a kbuild \
             image, or give the pool one and the spec a `[pull]` table",
            pool.name
        )
    })?;
    Ok(parcel.finish(inputs, pool))
}

#[derive(Default)]
struct Parcel {
    files: Vec<Value>,
    commands: Vec<String>,
    hidden: BTreeMap<String, Hidden>,
    /// Less the values of secrets, which take the age key to read.
    size: usize,
}

impl Parcel {
    fn add_pulling(&mut self, inputs: &Inputs, pool: &Pool, pull: &Pull) -> Result<()> {
        let identity = artifact::identity(&inputs.cluster.name, &pool.name, None)?;
        self.add_file(
            IDENTITY_PATH,
            Mode::default(),
            &Body::new(identity.as_bytes()),
        )?;
        // A machine keeps the store that it booted with, so another store takes new machines.
        let store = serde_json::to_vec(&(&pull.url, &pull.endpoint, &pull.region))?;
        for (path, mode) in artifact::pull_paths(inputs.cluster, pool) {
            let file = Hidden::PullFile(pool.name.clone(), path);
            self.add_hidden(path, Mode::from_bits(mode), file, &store);
        }
        self.commands = commands::to_pull();
        Ok(())
    }

    fn add_config(&mut self, bundle: &Bundle) -> Result<()> {
        let mut staged = BTreeMap::new();
        for (path, entry) in &bundle.entries {
            let Some(body) = entry.content.body() else {
                continue;
            };
            if can_go_straight(path, entry, bundle) {
                self.add_file(path, entry.mode, body)?;
            } else {
                let waiting = format!("{STAGING}/{}", short_hash(path.as_bytes()));
                self.add_file(&waiting, Mode::from_bits(0o600), body)?;
                staged.insert(path.as_str(), waiting);
            }
        }
        self.commands = commands::to_set_up(bundle, &staged);
        Ok(())
    }

    fn add_file(&mut self, path: &str, mode: Mode, body: &Body) -> Result<()> {
        self.size += body.bytes.len();
        let file = inline(path, mode.bits(), &body.bytes);
        let length = file["content"].as_str().map_or(0, str::len);
        if body.secrets.is_empty() && length <= LONGEST_TEXT {
            self.files.push(file);
        } else {
            let revision = serde_json::to_vec(&(Digest::of(&body.bytes), &body.secrets))?;
            self.add_hidden(path, mode, Hidden::File(body.clone()), &revision);
        }
        Ok(())
    }

    /// The key changes with `revision`, and so does the name of each template that has the file.
    fn add_hidden(&mut self, path: &str, mode: Mode, value: Hidden, revision: &[u8]) {
        let name = path.rsplit('/').next().unwrap_or_default();
        let name = &name[..name.floor_char_boundary(100)];
        let key = format!("{}-{name}", short_hash(revision));
        let mut file = file(path, mode);
        file["encoding"] = json!("base64");
        file["contentFrom"]["secret"]["key"] = json!(key);
        self.files.push(file);
        self.hidden.insert(key, Hidden::Base64(Box::new(value)));
    }

    fn check(&self) -> Result<()> {
        let longest = self.commands.iter().map(String::len).max().unwrap_or(0);
        for (found, most, what) in [
            (self.files.len(), MOST_FILES, "files"),
            (self.size, MOST_BYTES, "bytes of files"),
            (self.commands.len(), MOST_COMMANDS, "commands"),
            (longest, LONGEST_TEXT, "bytes in one command"),
        ] {
            ensure!(found <= most, "it takes {found} {what}, and {most} fit");
        }
        Ok(())
    }

    fn finish(mut self, inputs: &Inputs, pool: &Pool) -> Delivery {
        let secret = (!self.hidden.is_empty()).then(|| {
            // Its name follows its keys, so that an older template still finds its own.
            let keys = short_hash(
                json!(Vec::from_iter(self.hidden.keys()))
                    .to_string()
                    .as_bytes(),
            );
            let body = json!({
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": {
                    "annotations": { "kbuild/files": keys },
                    "labels": { "clusterctl.cluster.x-k8s.io/move": "" },
                },
                "type": "Opaque",
            });
            let stem = format!("{}-{}-files", inputs.cluster.name, pool.name);
            let mut secret = inputs.template(&stem, pool, body);
            for source in self
                .files
                .iter_mut()
                .filter_map(|it| it.get_mut("contentFrom"))
            {
                source["secret"]["name"] = json!(secret.name());
            }
            secret.hidden = self.hidden;
            secret
        });
        Delivery {
            files: self.files,
            commands: self.commands,
            secret,
        }
    }
}

/// Root's file with just these bytes, at a path that needs no quotes.
pub fn inline(path: &str, mode: u32, bytes: &[u8]) -> Value {
    let mut file = file(path, Mode::from_bits(mode));
    match str::from_utf8(bytes) {
        // The schema refuses empty text.
        Ok("") => {}
        Ok(text) if survives_as_text(text) => file["content"] = json!(text),
        _ => {
            file["content"] = json!(artifact::in_base64(bytes));
            file["encoding"] = json!("base64");
        }
    }
    file
}

fn file(path: &str, mode: Mode) -> Value {
    json!({ "path": path, "owner": "root:root", "permissions": mode.to_string() })
}

fn short_hash(bytes: &[u8]) -> String {
    Digest::of(bytes).to_string()[..HASH_LENGTH].to_owned()
}

/// cloud-init writes files before any user is made, and a user gets no home that is there already.
fn can_go_straight(path: &str, entry: &Entry, bundle: &Bundle) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/._-".contains(c);
    let mut homes = bundle.users.values().filter_map(|it| it.home.as_deref());
    let is_in = |dir: &str| path.strip_prefix(dir).is_some_and(|it| it.starts_with('/'));
    path.chars().all(is_plain)
        && path.len() <= LONGEST_PATH
        && !is_rewritten(path)
        && !USUAL_LINKS.contains(&path)
        && !is_in("/home")
        && !homes.any(is_in)
        && entry.owner == Owner::default()
        // It sets the owner last, which clears setuid.
        && entry.mode.bits() <= 0o777
}

fn is_rewritten(text: &str) -> bool {
    REWRITTEN.iter().any(|mark| text.contains(mark))
}

/// In a YAML block, whose indentation is that of its first line, and which ends in one newline.
fn survives_as_text(text: &str) -> bool {
    let is_visible = |c: char| c.is_ascii_graphic();
    text.starts_with(is_visible)
        && (text.strip_suffix('\n')).is_some_and(|lines| lines.ends_with(is_visible))
        && text.chars().all(|c| is_visible(c) || " \t\n".contains(c))
        && !is_rewritten(text)
}
