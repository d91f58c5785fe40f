//! Images with a Kubernetes version of their own, which is pinned beside their packages.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::Result;
use kbuild_store::Graph;

use super::model::LockedImage;
use super::programs::Wish;
use super::{Lock, LockedProduct, Options, Product};
use crate::cluster::{Cluster, Image};

impl Lock {
    /// The lock as that image sees it: with its own Kubernetes in place of the cluster's.
    pub fn seen_by(&self, image: &str) -> Cow<'_, Self> {
        let mut seen = Cow::Borrowed(self);
        if let Some(own) = self.own_kubernetes(image) {
            (seen.to_mut().programs).insert(Product::Kubernetes, own.clone());
        }
        seen
    }

    pub(super) fn own_kubernetes(&self, image: &str) -> Option<&LockedProduct> {
        self.images.get(image)?.kubernetes.as_ref()
    }
}

fn wish<'a>(cluster: &'a Cluster, image: &Image) -> Option<Wish<'a>> {
    Some(Wish {
        cluster,
        own_version: Some(image.kubernetes?),
        arches: BTreeMap::from([(Product::Kubernetes, [image.arch].into())]),
    })
}

fn holding(pin: Option<&LockedProduct>) -> Lock {
    Lock {
        programs: BTreeMap::from_iter(pin.map(|pin| (Product::Kubernetes, pin.clone()))),
        ..Lock::default()
    }
}

pub(super) fn is_pinned(cluster: &Cluster, image: &Image, locked: &LockedImage) -> bool {
    let pin = locked.kubernetes.as_ref();
    wish(cluster, image).map_or(pin.is_none(), |wish| wish.mismatch(&holding(pin)).is_none())
}

/// An image that begins to lag keeps the cluster's pin, and so stays the same image.
pub(super) fn pin(
    graph: &Graph,
    cluster: &Cluster,
    image: &Image,
    old: &Lock,
    options: &Options,
) -> Result<Option<LockedProduct>> {
    let Some(wish) = wish(cluster, image) else {
        return Ok(None);
    };
    let earlier = [
        old.own_kubernetes(&image.name),
        old.programs.get(&Product::Kubernetes),
    ];
    let fits = |pin: &&LockedProduct| wish.allows(Product::Kubernetes, &pin.version);
    let earlier = holding(earlier.into_iter().flatten().find(fits));
    let mut chosen = wish.choose(graph, &earlier, options.update.as_deref(), options.offline)?;
    Ok(chosen.remove(&Product::Kubernetes))
}
