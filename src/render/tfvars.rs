//! Variables for Terraform modules of the user's own.

use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::cluster::Cluster;
use crate::publish::ids::{self, Editions, PoolImage};
use crate::publish::record::Record;

pub struct Variables(Map<String, Value>);

impl Variables {
    /// Fails rather than give a platform a hash for an ID.
    pub fn new(cluster: &Cluster, record: &Record, editions: &Editions) -> Result<Self> {
        let mut image_ids = Map::new();
        for (pool, image) in ids::of_pools(cluster, record, editions) {
            if let (PoolImage::Unpublished(_, target), Some(name)) = (&image, &pool.image) {
                return Err(ids::unpublished(pool, name, target));
            }
            image_ids.insert(pool.name.to_string(), image.id().into());
        }
        let images = editions.iter().map(|(name, edition)| {
            let ids = ids::of_image(cluster, record, name, *edition);
            (
                (*name).to_owned(),
                json!({ "hash": edition.hash, "ids": ids }),
            )
        });
        let all = [
            ("cluster_name", json!(cluster.name)),
            ("image_ids", image_ids.into()),
            ("images", Map::from_iter(images).into()),
        ];
        Ok(Self(Map::from_iter(
            all.map(|(key, value)| (key.to_owned(), value)),
        )))
    }

    pub fn json(&self) -> &Map<String, Value> {
        &self.0
    }

    pub fn hcl(&self) -> String {
        super::hcl::attributes(&self.0)
    }
}
