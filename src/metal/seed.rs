//! What a machine finds on /var at its first boot: its user data, its network, and any host key.

use anyhow::{Context, Result};
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kbuild_agent::install::{Seed, SeedFile};
use serde_json::json;

use super::network;
use crate::cluster::{Cluster, Host, Pool};
use crate::{artifact, secrets};

/// cloud-init takes this before it asks any metadata service.
const NO_CLOUD: &str = "lib/cloud/seed/nocloud";
/// Where the image's `mount-state` keeps the writable folders.
const OVERLAYS: &str = "lib/overlays";
const KEY_TYPE: &str = "ssh-ed25519";

/// It holds a secret only with `key`.
pub fn of(cluster: &Cluster, pool: &Pool, host: &Host, key: Option<&HostKey>) -> Result<Seed> {
    let mut files = Vec::new();
    let mut add = |path: String, mode, text: String| files.push(SeedFile { path, mode, text });
    let instance = format!("kbuild-{}-{}", cluster.name, host.name);
    let meta = json!({ "instance-id": instance, "local-hostname": host.name });
    let user_data = artifact::listed_cloud_init(cluster, pool, host)?;
    let no_network = json!({ "config": "disabled" });
    for (name, text) in [
        ("user-data", String::from_utf8(user_data)?),
        ("meta-data", meta.to_string()),
        ("network-config", no_network.to_string()),
    ] {
        add(format!("{NO_CLOUD}/{name}"), 0o600, text);
    }
    let folder = network::FOLDER.replacen("/usr/local", "usr-local/upper", 1);
    for (name, text) in network::files(host)? {
        add(format!("{OVERLAYS}/{folder}/{name}"), 0o644, text);
    }
    // As the /etc of an earlier image, from which the first boot takes host keys over.
    if let Some(HostKey { public, private }) = key {
        let path = format!("{OVERLAYS}/etc-installer/upper/ssh/ssh_host_ed25519_key");
        add(format!("{OVERLAYS}/image"), 0o644, "installer\n".into());
        add(format!("{path}.pub"), 0o644, format!("{public}\n"));
        add(path, 0o600, private.clone());
    }
    Ok(Seed { files })
}

/// An ssh host key, in OpenSSH's formats.
pub struct HostKey {
    /// Its type and its value.
    pub public: String,
    private: String,
}

impl HostKey {
    pub fn generate() -> Result<Self> {
        let seed = secrets::random::<32>()?;
        let pair = Ed25519KeyPair::from_seed_unchecked(&seed).ok();
        let pair = pair.context("cannot make a host key")?;
        let point = pair.public_key().as_ref();
        let public = strings(&[KEY_TYPE.as_bytes(), point]);

        // Two equal check numbers, the key with no comment, and padding that counts up.
        let mut inner = [&[0; 8], &public[..]].concat();
        inner.extend(strings(&[&[&seed[..], point].concat(), b""]));
        inner.extend((1..8).take(inner.len().next_multiple_of(8) - inner.len()));
        let mut file = b"openssh-key-v1\0".to_vec();
        file.extend(strings(&[b"none", b"none", b""]));
        file.extend(1u32.to_be_bytes());
        file.extend(strings(&[&public, &inner]));
        let lines = Vec::from_iter(file.chunks(48).map(|it| BASE64_STANDARD.encode(it)));
        let (label, body) = ("OPENSSH PRIVATE KEY", lines.join("\n"));
        Ok(Self {
            public: format!("{KEY_TYPE} {}", BASE64_STANDARD.encode(public)),
            private: format!("-----BEGIN {label}-----\n{body}\n-----END {label}-----\n"),
        })
    }
}

/// Each after its length.
fn strings(all: &[&[u8]]) -> Vec<u8> {
    let framed = |it: &&[u8]| [&(it.len() as u32).to_be_bytes()[..], *it].concat();
    all.iter().flat_map(framed).collect()
}
