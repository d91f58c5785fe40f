//! Which release each node of a pool should hold, and who may say so.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use kbuild_cache::keys::{PublicKey, Signature, SigningKey};
use kbuild_store::Digest;
use serde::{Deserialize, Serialize};

use super::{Layout, signed};
use crate::versioned;

const VOUCHER: &str = "voucher 1";
const POINTER: &str = "pointer";

/// The root key's word that a deploy key may sign a cluster's pointers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Voucher {
    pub cluster: String,
    pub deploy_key: PublicKey,
    /// A node that has seen a higher one takes this voucher as revoked.
    pub generation: u64,
    signature: Signature,
}

impl Voucher {
    /// The same arguments give the same voucher.
    pub fn issue(root: &SigningKey, cluster: &str, deploy_key: PublicKey, generation: u64) -> Self {
        Self {
            signature: root.sign(VOUCHER, &claim(cluster, deploy_key, generation)),
            cluster: cluster.into(),
            deploy_key,
            generation,
        }
    }

    pub fn is_by(&self, root: PublicKey) -> bool {
        let claim = claim(&self.cluster, self.deploy_key, self.generation);
        self.signature.is_by(&[root], VOUCHER, &claim)
    }
}

fn claim(cluster: &str, deploy_key: PublicKey, generation: u64) -> Vec<u8> {
    format!("{generation} {deploy_key} {cluster}").into()
}

/// Readers ignore keys that they do not know: one that a node must heed needs a new version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pointer {
    /// Names the cluster.
    pub voucher: Voucher,
    pub pool: String,
    /// Rises with every write.
    pub serial: u64,
    /// The release for every node that is not admitted. Without one, those nodes wait.
    pub stable: Option<Digest>,
    /// The release that is being rolled out.
    pub candidate: Option<Digest>,
    /// The nodes that take another release than the stable one: the candidate, or one that it
    /// replaced half way. No node is in two.
    pub admitted: BTreeMap<Digest, BTreeSet<String>>,
    /// The release at which a rollout stopped, and why. Nodes ignore it.
    pub failed: Option<(Digest, String)>,
    /// Releases that were stable before, the latest last.
    pub earlier: Vec<Digest>,
    /// When it rises, nodes try once more a release that failed on them.
    pub attempt: u64,
}

impl Pointer {
    pub const MAX_BYTES: u64 = 8 << 20;

    /// Points at nothing.
    pub fn new(voucher: Voucher, pool: &str) -> Self {
        Self {
            voucher,
            pool: pool.into(),
            serial: 0,
            stable: None,
            candidate: None,
            admitted: BTreeMap::new(),
            failed: None,
            earlier: Vec::new(),
            attempt: 0,
        }
    }

    /// Call it before each write, with seconds since 1970. By the time, the serial also rises past
    /// that of a pointer that was lost with its store.
    pub fn advance(&mut self, now: u64) {
        self.serial = self.serial.saturating_add(1).max(now);
    }

    pub fn release_for(&self, node: &str) -> Option<Digest> {
        let own = self.admitted.iter().find(|(_, nodes)| nodes.contains(node));
        own.map(|(release, _)| *release).or(self.stable)
    }

    pub fn sign(&self, deploy: &SigningKey) -> Result<Vec<u8>> {
        ensure!(
            deploy.public() == self.voucher.deploy_key,
            "the voucher is for another deploy key"
        );
        let body = signed::with_version("the pointer", self, Self::MAX_BYTES)?;
        Ok(signed::join(body, deploy, POINTER))
    }

    /// Refuses one that is unsigned, or of another root key, cluster or pool.
    pub fn verify(bytes: &[u8], root: PublicKey, layout: &Layout) -> Result<Self> {
        let (body, signature) = signed::split("the pointer", bytes)?;
        let pointer: Self = versioned::parse("the pointer", body, signed::VERSION)?;
        let Self { voucher, pool, .. } = &pointer;
        ensure!(
            voucher.is_by(root),
            "the pointer's deploy key is not vouched for by the root key {root}"
        );
        ensure!(
            signature.is_by(&[voucher.deploy_key], POINTER, body),
            "the pointer does not match its signature"
        );
        ensure!(
            (&voucher.cluster, pool) == (&layout.cluster, &layout.pool),
            "the pointer is for pool {pool:?} of cluster {:?}",
            voucher.cluster
        );
        Ok(pointer)
    }

    /// Refuses to go back from `seen`. A newer voucher wins whatever the serial, so that a stolen
    /// deploy key cannot lock its successor out with a high one.
    pub fn check_follows(&self, seen: &Self) -> Result<()> {
        let (generation, highest) = (self.voucher.generation, seen.voucher.generation);
        ensure!(
            generation >= highest,
            "the pointer's deploy key is revoked: it is number {generation}, and there is a number {highest}"
        );
        ensure!(
            generation > highest || self.serial > seen.serial || self == seen,
            "the pointer is older than one seen before: its serial is {}, after {}",
            self.serial,
            seen.serial
        );
        Ok(())
    }
}
