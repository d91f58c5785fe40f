//! What each pool starts its machines from.

use std::collections::BTreeMap;

use anyhow::{Context, Error, Result, anyhow};
use kbuild_publish::Label;
use kbuild_store::Digest;

use super::record::{Edition, Record};
use crate::cluster::{Cluster, Placement, Pool, Target};

/// Some of the spec's images as they are now, by name.
pub type Editions<'a> = BTreeMap<&'a str, Edition>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PoolImage<'a> {
    /// The pool is on no platform, so the disk itself is its image.
    Disk(Digest),
    Published(&'a str),
    Stock(&'a str),
    Unpublished(Digest, &'a Target),
}

impl PoolImage<'_> {
    pub fn id(&self) -> String {
        match self {
            Self::Disk(hash) | Self::Unpublished(hash, _) => hash.to_string(),
            Self::Published(id) | Self::Stock(id) => (*id).to_owned(),
        }
    }
}

/// The pools that have a stock image, or one of `editions`.
pub fn of_pools<'a>(
    cluster: &'a Cluster,
    record: &'a Record,
    editions: &Editions,
) -> Vec<(&'a Pool, PoolImage<'a>)> {
    let image_of = |pool: &'a Pool| {
        let placement = pool.placement.as_ref();
        if let Some(stock) = placement.and_then(|it| it.stock.as_ref()) {
            return Some(PoolImage::Stock(stock));
        }
        let edition = *editions.get(pool.image.as_deref()?)?;
        let Some(target) = placement.map(|it| &it.target) else {
            return Some(PoolImage::Disk(edition.hash));
        };
        let site = cluster.sites.get(target);
        Some(
            match site.and_then(|site| record.find(target, site, edition)) {
                Some(entry) => PoolImage::Published(&entry.id),
                None => PoolImage::Unpublished(edition.hash, target),
            },
        )
    };
    (cluster.pools.values())
        .filter_map(|pool| Some((pool, image_of(pool)?)))
        .collect()
}

/// The ID of the pool's own image on its platform, and the name that it has there.
pub fn published<'a>(
    cluster: &Cluster,
    record: &'a Record,
    editions: &Editions,
    pool: &Pool,
) -> Result<(&'a str, String)> {
    let own = pool.image.as_deref().zip(pool.placement.as_ref());
    let (image, Placement { target, .. }) = own.context("the pool has no image on a platform")?;
    let found = (cluster.sites.get(target).zip(editions.get(image)))
        .and_then(|(site, edition)| Some((site, record.find(target, site, *edition)?)));
    let (site, entry) = found.ok_or_else(|| unpublished(pool, image, target))?;
    let label = Label {
        owner: site.owner.to_string(),
        hash: entry.signed.unwrap_or(entry.hash),
    };
    Ok((
        &entry.id,
        if entry.manual {
            entry.id.clone()
        } else {
            label.name()
        },
    ))
}

pub fn unpublished(pool: &Pool, image: &str, target: &Target) -> Error {
    anyhow!(
        "pool {} has no image ID: image/{image} as it stands is not on {target}; {}",
        pool.name,
        target.how_to_publish(image)
    )
}

/// The image's ID at each of its targets that has one.
pub fn of_image<'a>(
    cluster: &Cluster,
    record: &'a Record,
    name: &str,
    edition: Edition,
) -> BTreeMap<String, &'a str> {
    let found = cluster.sites_of(name).filter_map(|(target, site)| {
        let entry = record.find(target, site, edition)?;
        Some((target.to_string(), entry.id.as_str()))
    });
    found.collect()
}
