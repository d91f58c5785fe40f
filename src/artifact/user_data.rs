//! What a machine is told at its first boot: who it is, who may log in, and where it pulls from.
//!
//! No config goes here. In most clouds new user data means a new machine, so these bytes must stay
//! the same when config changes, and from one kbuild to the next.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use serde_json::{Value, json};

use super::{bootstrap, multipart};
use crate::cluster::{Cluster, Format, Host, IgnitionVersion, OwnUserData, Pool};
use crate::render::yaml::quoted;

pub const IDENTITY_PATH: &str = "/etc/kbuild/identity.json";
const IDENTITY_FORMAT: u32 = 1;
const SUDO_RULE: &str = "ALL=(ALL) NOPASSWD:ALL";

pub(super) struct File {
    pub path: &'static str,
    pub mode: u32,
    pub text: String,
}

pub(super) struct UserData<'a> {
    cluster: &'a str,
    pool: &'a str,
    host: Option<&'a str>,
    user: &'a str,
    /// Sorted and without repeats, which Ignition refuses.
    keys: BTreeSet<&'a str>,
    more_files: Vec<File>,
    own: &'a OwnUserData,
    is_stock: bool,
}

impl<'a> UserData<'a> {
    pub fn new(
        cluster: &'a Cluster,
        pool: &'a Pool,
        host: Option<&'a Host>,
        more_files: Vec<File>,
    ) -> Self {
        let keys = cluster.ssh.authorized_keys.iter();
        Self {
            cluster: &cluster.name,
            pool: &pool.name,
            host: host.map(|host| host.name.as_str()),
            user: &cluster.ssh.user,
            keys: keys.map(|key| key.as_str()).collect(),
            more_files,
            own: &pool.user_data,
            is_stock: pool.bootstrap.is_some(),
        }
    }

    pub fn bytes(&self, format: Format, version: IgnitionVersion) -> Result<Vec<u8>> {
        match format {
            Format::CloudInit => self.cloud_init(),
            Format::Ignition => self.ignition(version),
        }
    }

    fn cloud_init(&self) -> Result<Vec<u8>> {
        let mut lines = vec!["#cloud-config".to_owned()];
        if let Some(host) = self.host {
            lines.push(format!("hostname: {}", quoted(host)));
        }
        lines.push(format!("disable_root: {}", !self.is_root()));
        lines.push(format!("users:\n  - name: {}", quoted(self.user)));
        if !self.is_root() {
            lines.push("    shell: \"/bin/bash\"".into());
            lines.push(format!("    sudo: {}", quoted(SUDO_RULE)));
        }
        if !self.keys.is_empty() {
            lines.push("    ssh_authorized_keys:".into());
            let keys = self.keys.iter();
            lines.extend(keys.map(|key| format!("      - {}", quoted(key))));
        }
        lines.push(format!("write_files:\n  - path: {}", quoted(IDENTITY_PATH)));
        lines.push("    permissions: \"0644\"".into());
        lines.push(format!("    content: {}", quoted(&self.identity()?)));
        let mut write = |path: &str, mode: u32, text: &str| {
            lines.push(format!("  - path: {}", quoted(path)));
            lines.push(format!("    permissions: \"{mode:04o}\""));
            lines.push(format!("    content: {}", quoted(text)));
        };
        for (name, text) in bootstrap::units().iter().filter(|_| self.is_stock) {
            write(&format!("/etc/systemd/system/{name}"), 0o644, text);
        }
        for File { path, mode, text } in &self.more_files {
            write(path, *mode, text);
        }
        let start = self.is_stock.then_some(bootstrap::START);
        let config = lines.join("\n") + "\n";
        Ok(match &self.own.cloud_init[..] {
            [] if start.is_none() => config.into_bytes(),
            parts => multipart::of(parts, &config, start).into_bytes(),
        })
    }

    fn ignition(&self, version: IgnitionVersion) -> Result<Vec<u8>> {
        let mut user = json!({ "name": self.user });
        if !self.keys.is_empty() {
            user["sshAuthorizedKeys"] = json!(self.keys);
        }
        let mut files = vec![ignition_file(IDENTITY_PATH, 0o644, &self.identity()?)];
        let more = self.more_files.iter();
        files.extend(more.map(|file| ignition_file(file.path, file.mode, &file.text)));
        if let Some(host) = self.host {
            files.push(ignition_file("/etc/hostname", 0o644, &format!("{host}\n")));
        }
        if !self.is_root() {
            let rule = format!("{} {SUDO_RULE}\n", self.user);
            files.push(ignition_file("/etc/sudoers.d/kbuild", 0o440, &rule));
        }
        let mut document = json!({
            "ignition": { "version": format!("{version}.0") },
            "passwd": { "users": [user] },
            "storage": { "files": files },
        });
        if self.is_stock {
            let units = bootstrap::units().map(|(name, text)| match name {
                bootstrap::PULL_UNIT => json!({ "contents": text, "enabled": true, "name": name }),
                _ => json!({ "contents": text, "name": name }),
            });
            document["systemd"] = json!({ "units": units });
        }
        if !self.own.ignition.is_empty() {
            let parts = self.own.ignition.iter();
            let sources = parts.map(|part| json!({ "source": data_url(&part.text) }));
            document["ignition"]["config"] = json!({ "merge": Value::from_iter(sources) });
        }
        // The crate judges the text but does not write it: it would add a null for each field it
        // knows, and so tie these bytes to its own version.
        let text = serde_json::to_string_pretty(&document)? + "\n";
        let (_, unknown) = ignition_config::Config::parse_str(&text)?;
        ensure!(unknown.is_empty(), "Ignition {version}: {unknown:?}");
        Ok(text.into_bytes())
    }

    fn is_root(&self) -> bool {
        self.user == "root"
    }

    fn identity(&self) -> Result<String> {
        identity(self.cluster, self.pool, self.host)
    }
}

/// `cloud-init/POOL/HOST`, for a spare too.
pub fn listed_cloud_init(cluster: &Cluster, pool: &Pool, host: &Host) -> Result<Vec<u8>> {
    UserData::new(cluster, pool, Some(host), Vec::new()).cloud_init()
}

/// The one that a group's machines boot with.
pub fn launch_format(pool: &Pool) -> Format {
    let stock = pool.placement.as_ref().and_then(|it| it.stock.as_deref());
    let is_flatcar = stock.is_some_and(|it| it.to_lowercase().contains("flatcar"));
    match is_flatcar || !pool.user_data.ignition.is_empty() {
        true => Format::Ignition,
        false => Format::CloudInit,
    }
}

/// The text at [`IDENTITY_PATH`].
pub fn identity(cluster: &str, pool: &str, host: Option<&str>) -> Result<String> {
    #[derive(Serialize)]
    struct Identity<'a> {
        format: u32,
        cluster: &'a str,
        pool: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        host: Option<&'a str>,
    }

    let identity = Identity {
        format: IDENTITY_FORMAT,
        cluster,
        pool,
        host,
    };
    Ok(serde_json::to_string(&identity)? + "\n")
}

fn data_url(text: &str) -> String {
    format!("data:;base64,{}", BASE64_STANDARD.encode(text))
}

fn ignition_file(path: &str, mode: u32, text: &str) -> Value {
    let source = data_url(text);
    json!({ "contents": { "source": source }, "mode": mode, "overwrite": true, "path": path })
}

#[cfg(test)]
mod tests {
    use kbuild_store::Digest;

    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        let data = UserData {
            cluster: "demo",
            pool: "no",
            host: Some("010"),
            user: "ops",
            keys: ["ssh-ed25519 AAAA \"é\u{2028}🔑"].into(),
            more_files: Vec::new(),
            own: &OwnUserData::default(),
            is_stock: false,
        };
        let expected = r#"#cloud-config
hostname: "010"
disable_root: true
users:
  - name: "ops"
    shell: "/bin/bash"
    sudo: "ALL=(ALL) NOPASSWD:ALL"
    ssh_authorized_keys:
      - "ssh-ed25519 AAAA \"\u00e9\u2028\U0001f511"
write_files:
  - path: "/etc/kbuild/identity.json"
    permissions: "0644"
    content: "{\"format\":1,\"cluster\":\"demo\",\"pool\":\"no\",\"host\":\"010\"}\n"
"#;
        assert_eq!(data.cloud_init().unwrap(), expected.as_bytes());
        let ignition = data.ignition(IgnitionVersion::V3_3).unwrap();
        assert_eq!(Digest::of(&ignition).short(), "3af0c51ec0d0");
        for version in ["3.0", "3.1", "3.2", "3.4", "3.5", "3.6"] {
            let other = data.ignition(version.parse().unwrap()).unwrap();
            let other = String::from_utf8(other).unwrap();
            assert_eq!(other.replace(version, "3.3").as_bytes(), ignition);
        }
    }
}
