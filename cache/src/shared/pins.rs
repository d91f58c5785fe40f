//! What must outlive any collection. A store keeps pins as a cache does.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::stored;
use crate::bucket::Bucket;

/// The present one, and the one that a rollback returns to.
const DEPTH: usize = 2;

/// For each holder, such as an image or a node, the names of the results and inputs that it needs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pins(BTreeMap<String, Vec<String>>);

impl Pins {
    /// The latest first.
    pub fn of(&self, holder: &str) -> &[String] {
        self.0.get(holder).map_or(&[], Vec::as_slice)
    }

    pub fn into_names(self) -> impl Iterator<Item = String> {
        self.0.into_values().flatten()
    }

    pub fn set(&mut self, holder: &str, names: Vec<String>) {
        self.0.insert(holder.to_owned(), names);
    }

    /// Moves `holder` on to `name`, and remembers where it was.
    pub fn advance(&mut self, holder: &str, name: &str) {
        let names = self.0.entry(holder.to_owned()).or_default();
        names.retain(|other| other != name);
        names.insert(0, name.to_owned());
        names.truncate(DEPTH);
    }

    pub fn keep_holders(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.0.retain(|holder, _| is_kept(holder));
    }

    pub fn read(bucket: &dyn Bucket, cluster: &str, topic: &str) -> Result<Self> {
        Self::at(bucket, &format!("pins/{cluster}/{topic}"))
    }

    /// Writes only if `change` makes one, or the pins were damaged.
    pub fn update(
        bucket: &dyn Bucket,
        cluster: &str,
        topic: &str,
        change: impl FnOnce(&mut Self),
    ) -> Result<()> {
        let old = stored::unless_damaged(Self::read(bucket, cluster, topic))?;
        let mut new = old.clone().unwrap_or_default();
        change(&mut new);
        if old.as_ref() == Some(&new) {
            return Ok(());
        }
        bucket.put(&format!("pins/{cluster}/{topic}"), stored::encode(&new)?)
    }

    /// All that any cluster has pinned, but for the clusters in `forgotten`.
    pub fn names(bucket: &dyn Bucket, forgotten: &[String]) -> Result<BTreeSet<String>> {
        let (mut names, mut clusters) = (BTreeSet::new(), BTreeSet::new());
        for listed in bucket.list("pins")? {
            let cluster = listed.key.split('/').nth(1).unwrap_or_default();
            clusters.insert(cluster.to_owned());
            if !forgotten.iter().any(|name| name == cluster) {
                let pins = Self::at(bucket, &listed.key).with_context(|| {
                    format!(
                        "cannot tell what cluster {cluster} needs (its next push or reapply \
                         mends that, and `--forget {cluster}` gives it up)"
                    )
                })?;
                names.extend(pins.into_names());
            }
        }
        if let Some(unknown) = forgotten.iter().find(|name| !clusters.contains(*name)) {
            let known = Vec::from_iter(clusters).join(", ");
            bail!("cluster {unknown} has no pins to forget; those that have are: [{known}]");
        }
        Ok(names)
    }

    pub fn forget(bucket: &dyn Bucket, cluster: &str) -> Result<()> {
        let listed = bucket.list(&format!("pins/{cluster}"))?;
        listed.iter().try_for_each(|one| bucket.delete(&one.key))
    }

    fn at(bucket: &dyn Bucket, key: &str) -> Result<Self> {
        let found = bucket.get(key, stored::LIMIT)?;
        found.map_or_else(|| Ok(Self::default()), |o| stored::decode(key, &o.bytes))
    }
}
