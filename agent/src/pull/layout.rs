//! Where things lie in the store, below its URL.
//!
//! ```text
//! clusters/C/pools/P/pointer          signed; moved only by a conditional write
//! clusters/C/pools/P/objects/DIGEST   releases, layers, sealed secrets and images' packs
//! clusters/C/pools/P/status/NODE      signed; the only place that most nodes write
//! clusters/C/seats/SEAT.ETCD          written once, by the seat's first machine
//! ```

use kbuild_store::Digest;

/// The keys of one pool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub cluster: String,
    pub pool: String,
}

impl Layout {
    pub fn new(cluster: &str, pool: &str) -> Self {
        Self {
            cluster: cluster.into(),
            pool: pool.into(),
        }
    }

    /// Like all folders here, without a last `/`.
    pub fn folder(&self) -> String {
        format!("clusters/{}/pools/{}", self.cluster, self.pool)
    }

    /// The whole cluster's, since it must outlast a pool.
    pub fn seats(&self) -> String {
        format!("clusters/{}/seats", self.cluster)
    }

    pub fn pointer(&self) -> String {
        format!("{}/pointer", self.folder())
    }

    pub fn objects(&self) -> String {
        format!("{}/objects", self.folder())
    }

    /// An object is named by the hash of its bytes.
    pub fn object(&self, digest: &Digest) -> String {
        format!("{}/{digest}", self.objects())
    }

    pub fn statuses(&self) -> String {
        format!("{}/status", self.folder())
    }

    pub fn status(&self, node: &str) -> String {
        format!("{}/{node}", self.statuses())
    }
}

/// A DNS name in lower case, as Kubernetes wants of a Node. It is also fit for a key.
pub fn is_node_name(name: &str) -> bool {
    let is_label = |label: &str| {
        let is_allowed = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-';
        (1..=63).contains(&label.len())
            && label.bytes().all(is_allowed)
            && !label.starts_with('-')
            && !label.ends_with('-')
    };
    name.len() <= 253 && name.split('.').all(is_label)
}
