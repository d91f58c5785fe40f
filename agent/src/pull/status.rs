//! What a node that pulls says of itself.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use kbuild_cache::keys::{PublicKey, SigningKey};
use kbuild_store::Digest;
use serde::{Deserialize, Serialize};

use super::{Layout, signed};
use crate::kubernetes::EtcdView;
use crate::slots::Slots;
use crate::{Status, versioned};

const STATUS: &str = "node status";

/// A node writes its status when that changes, and else at its first poll after this long.
pub const HEARTBEAT: Duration = Duration::from_secs(300);

/// Readers ignore keys that they do not know.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub cluster: String,
    pub pool: String,
    pub name: String,
    pub addresses: Vec<IpAddr>,
    /// The public key of its ssh server, as `TYPE BASE64`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_key: Option<String>,
    /// Of the last pointer that it accepted. A new one is worth a write only if it gives this node
    /// another release or attempt.
    pub serial: Option<u64>,
    /// It is about to change, and writes again afterwards.
    pub is_applying: bool,
    /// The release whose layers are in force.
    pub release: Option<Digest>,
    /// The last release that it refused or undid, until it takes that one or gets a new generation.
    pub failed: Option<FailedRelease>,
    /// What keeps it from following the pointer just now. It tries again by itself.
    pub problem: Option<String>,
    /// On a seat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub etcd: Option<EtcdView>,
    /// Once it has been given a release that names an image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slots: Option<Slots>,
    /// Without `generations`, and with long lists cut short.
    pub agent: Status,
    /// Seconds since 1970, by the node's clock.
    pub at: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FailedRelease {
    pub release: Digest,
    /// The pointer's, at the time.
    pub attempt: u64,
    pub why: String,
}

impl NodeStatus {
    pub const MAX_BYTES: u64 = 1 << 20;

    /// `key` is [`super::PoolKey::status_key`].
    pub fn sign(&self, key: &SigningKey) -> Result<Vec<u8>> {
        let body = signed::with_version("the status", self, Self::MAX_BYTES)?;
        Ok(signed::join(body, key, STATUS))
    }

    /// Refuses one that is unsigned, or that lies under another node's name.
    pub fn verify(bytes: &[u8], key: PublicKey, layout: &Layout, node: &str) -> Result<Self> {
        let (body, signature) = signed::split("the status", bytes)?;
        ensure!(
            signature.is_by(&[key], STATUS, body),
            "the status is not signed with the pool's key"
        );
        let status: Self = versioned::parse("the status", body, signed::VERSION)?;
        let (cluster, pool, name) = (&status.cluster, &status.pool, &status.name);
        ensure!(
            (cluster, pool) == (&layout.cluster, &layout.pool) && name == node,
            "the status is of node {name:?} in pool {pool:?} of cluster {cluster:?}"
        );
        Ok(status)
    }
}
