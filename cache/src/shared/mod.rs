//! The cache that machines share.
//!
//! ```text
//! packs/DIGEST     objects, in chunks, about 32 MiB to a pack
//! index/DIGEST     where one push put its objects, and which of them are inputs
//! results/KEY      a step's signed record, with its value
//! pins/CLUSTER/…   what a cluster still points at
//! locks/…          the pushes, or the one collection, under way
//! ```
//!
//! A push writes in that order, so one that is cut short leaves nothing that points at what is
//! absent. Only a result's signature is trusted: all else merely says where to look, and what is
//! found there is checked against a digest.

mod catalog;
mod collect;
mod fetch;
mod lease;
mod pack;
mod pins;
mod push;
mod result;
mod stored;
#[cfg(test)]
mod tests;
mod verify;

use std::sync::Arc;

use anyhow::Result;
use kbuild_store::{Digest, Graph, map_in_order};

use crate::bucket::Bucket;
pub use catalog::Catalog;
pub use pins::Pins;
pub use push::{Push, Pushed};
pub use result::{Signed, Trust};
pub use stored::Damaged;
pub use verify::Verified;

#[derive(Clone)]
pub struct Shared<'a> {
    bucket: Arc<dyn Bucket>,
    graph: &'a Graph,
}

impl<'a> Shared<'a> {
    pub fn new(bucket: Arc<dyn Bucket>, graph: &'a Graph) -> Self {
        Self { bucket, graph }
    }

    pub fn bucket(&self) -> &dyn Bucket {
        &*self.bucket
    }

    /// What in `folder` is named by a digest. Anything else there is not ours.
    fn listed(&self, folder: &str) -> Result<Vec<(Digest, crate::bucket::Listed)>> {
        let named = self.bucket.list(folder)?.into_iter().filter_map(|listed| {
            let name = listed.key.strip_prefix(folder)?.strip_prefix('/')?;
            Some((name.parse().ok()?, listed))
        });
        Ok(named.collect())
    }
}

/// On threads of its own: transfers mostly wait, so their number is not that of the cores.
fn transfer<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    const CONNECTIONS: usize = 6;
    let threads = rayon::ThreadPoolBuilder::new().num_threads(items.len().clamp(1, CONNECTIONS));
    threads.build()?.install(|| map_in_order(items, &work))
}
