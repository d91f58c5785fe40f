//! Getting the image of a pool that takes it in place into its store.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use kbuild_agent::pull::{Catalog, Image, Stock, Unpacked};
use kbuild_agent::slots::{Manifest, Part};
use kbuild_store::{Blob, Unit};

use super::{Fleet, Offer};
use crate::plan::{ImageGoal, NoImage, PoolGoal, PoolSurvey, Survey};
use crate::pull::{Shelf, named_releases};

impl Offer {
    pub(super) fn manifest(&self) -> Result<Manifest> {
        let mut uki = vec![0; usize::try_from(self.uki.size())?];
        self.uki.open(&self.store)?.read_at(0, &mut uki)?;
        Ok(Manifest {
            id: self.wanted.id.clone(),
            root_size: self.root.size(),
            uki: Blob::of(&uki),
        })
    }
}

/// Only those that the pointer leads to. Nodes name releases too, and those are not signed.
fn released_images(found: &PoolSurvey) -> Vec<&Image> {
    let named = found.pointer.iter().flat_map(named_releases);
    (named.filter_map(|it| found.releases.get(&it)?.release.image.as_ref())).collect()
}

impl Fleet<'_> {
    /// Gives each pool that takes images in place its own, which is built if need be.
    pub(super) fn aim_at_images(&self, goals: &mut [PoolGoal], survey: &Survey) {
        for goal in goals.iter_mut().filter(|goal| goal.pool.pulls_images()) {
            let (Some(name), Some(found)) = (&goal.stack.pool.image, survey.pool(goal.name)) else {
                continue;
            };
            let is_released = |offer: &Offer| {
                (released_images(found).iter()).any(|it| it.manifest.id == offer.wanted.id)
            };
            let offered = self.offer(name).map(|offer| {
                offer.and_then(|offer| match &offer.obstacle {
                    Some(why) if !is_released(&offer) => Err(NoImage::Unavailable(why.clone())),
                    _ => Ok(offer.wanted.clone()),
                })
            });
            goal.image = ImageGoal::new(offered, found);
        }
    }

    /// Uploads the blocks that the store lacks. With `doubts`, those that it has are read first.
    pub(super) fn upload_image(
        &self,
        goal: &PoolGoal,
        shelf: &Shelf,
        found: &PoolSurvey,
        doubts: bool,
    ) -> Result<Option<Image>> {
        let Some(id) = goal.image.id() else {
            return Ok(None);
        };
        let released = released_images(found);
        let sound = shelf.sound(released.iter().flat_map(|it| it.objects()), doubts)?;
        let is_sound = |object: &Blob| sound.contains(&object.digest);
        let is_it = |it: &&&Image| it.manifest.id == *id && it.objects().all(|it| is_sound(&it));
        if let Some(&image) = released.iter().find(is_it) {
            return Ok(Some(image.clone()));
        }
        let offer = goal.pool.image.as_ref().filter(|_| !goal.image.is_kept);
        let offer = offer.and_then(|name| self.offer(name)?.ok());
        let offer = offer.filter(|it| it.wanted.id == *id).with_context(|| {
            format!("image {id} is missing or damaged in the store, and is left out of this run")
        })?;
        if let Some(why) = &offer.obstacle {
            bail!("cannot upload image {id} again: {why}");
        }
        let (mut stock, mut seen) = (Stock::default(), BTreeSet::new());
        for image in released.iter().filter(|it| seen.insert(it.catalog.digest)) {
            if let Some(bytes) = shelf.object(&image.catalog.digest)? {
                stock.add(Catalog::parse(image, &bytes)?, is_sound);
            }
        }
        let (root, uki) = (
            offer.root.open(&offer.store)?,
            offer.uki.open(&offer.store)?,
        );
        let read = |part, at, bytes: &mut [u8]| match part {
            Part::Root => Ok(root.read_at(at, bytes)?),
            Part::Uki => Ok(uki.read_at(at, bytes)?),
        };
        let unpacked = Unpacked {
            manifest: offer.manifest()?,
            kubernetes: offer.wanted.kubernetes.clone(),
            superblock: &offer.verity_superblock,
            read: &read,
        };
        let (whole, mut sent) = (root.size() + uki.size(), 0);
        let task = self
            .progress
            .task("Uploading the image", whole, Unit::Bytes);
        let image = unpacked.pack(stock, |bytes| {
            let size = bytes.len() as u64;
            let digest = shelf.upload(bytes)?;
            task.advance(size);
            sent += size;
            Ok(Blob { digest, size })
        })?;
        (self.progress).detail(&format!(
            "pool {}'s store lacked {sent} of the image's {whole} bytes",
            goal.name
        ));
        Ok(Some(image))
    }
}
