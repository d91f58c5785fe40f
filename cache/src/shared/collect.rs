//! Removes from a cache what has not been pushed for longest.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use kbuild_store::{Blob, Candidate, Digest, Limits, Swept};

use super::catalog::{Index, Placement};
use super::fetch::SpanReader;
use super::lease::{self, Lease};
use super::{Pins, Shared, pack, stored, transfer};

/// Unless a size must be met, a pack is rewritten only once less than this much of it is of use.
const LEAST_USE: f64 = 0.75;

/// A key of the cache, with its size.
type Entry = (String, u64);

/// A result, or all the inputs that are pinned.
struct Holder {
    key: Option<Entry>,
    pushed: SystemTime,
    is_pinned: bool,
    objects: Vec<Blob>,
}

impl Shared<'_> {
    /// Keeps `pinned` besides the cache's own pins, and gives up those of the `forgotten` clusters.
    pub fn collect(
        &self,
        limits: Limits,
        mut pinned: BTreeSet<String>,
        forgotten: &[String],
        is_dry_run: bool,
    ) -> Result<Swept> {
        let lease = (!is_dry_run).then(|| Lease::take(self, lease::COLLECTION));
        let lease = lease.transpose()?;
        let (catalog, packs) = (self.catalog()?, self.listed_packs()?);
        ensure!(
            catalog.is_whole(),
            "cannot tell what its packs hold, since {} is damaged; restore that, \
             or give it up with `kbuild cache push`",
            catalog.damaged.join(", ")
        );
        let (mut index, noted) = (catalog.index, self.noted_damage()?);
        index.keep_packs(|pack| packs.contains(&pack));
        // One copy of each object stays, and a second is often the repair of the first.
        let copies = index.objects.values().filter(|all| all.len() > 1);
        let rivals = BTreeSet::from_iter(copies.flatten().flatten().map(|span| span.pack));
        let unsound = self.unsound_packs(&rivals)?;
        let place = |blob: Blob| {
            let doubt = |spans: &&Placement| {
                let is_unsound = spans.iter().any(|s| unsound.contains(&s.pack));
                (
                    is_unsound,
                    spans.iter().any(|s| noted.contains(&s.pack.digest)),
                )
            };
            Some((blob, index.placements(blob).min_by_key(doubt)?))
        };

        pinned.extend(Pins::names(self.bucket(), forgotten)?);
        let (holders, mut gone) = self.holders(&index, &pinned)?;
        let candidates = holders.iter().map(|holder| Candidate {
            last_used: holder.pushed,
            blobs: (holder.objects.iter().filter_map(|blob| place(*blob)))
                .map(|(blob, spans)| Blob {
                    size: stored_size(spans),
                    ..blob
                })
                .collect(),
            is_pinned: holder.is_pinned,
        });
        let stays = limits.choose(&candidates.collect::<Vec<_>>(), SystemTime::now());
        let mut live = BTreeMap::new();
        for (holder, stays) in holders.into_iter().zip(stays) {
            match stays {
                true => live.extend(holder.objects.into_iter().filter_map(place)),
                false => gone.extend(holder.key),
            }
        }

        let mut kept = worth_keeping(&live, limits.max_size);
        let spans = live.values().copied().flatten();
        // Damage that was copied to a new pack would match that pack's name, and pass `verify`.
        let sources = BTreeSet::from_iter(spans.clone().map(|span| span.pack));
        kept.extend(self.unsound_packs(&(&sources - &kept))?);
        let moved: u64 = (spans.filter(|span| !kept.contains(&span.pack)))
            .map(|span| u64::from(span.stored))
            .sum();
        let total = |packs: &BTreeSet<Blob>| packs.iter().map(|pack| pack.size).sum::<u64>();
        let kept_bytes = total(&kept) + moved;
        let swept = Swept {
            removed: (gone.len() + packs.len() - kept.len()) as u64,
            freed_bytes: total(&packs).saturating_sub(kept_bytes)
                + gone.iter().map(|(_, size)| size).sum::<u64>(),
            kept_bytes,
        };
        let Some(lease) = lease else {
            return Ok(swept);
        };

        let mut inputs = index.inputs.clone();
        inputs.retain(|_, blobs| {
            blobs.retain(|blob| live.contains_key(blob));
            !blobs.is_empty()
        });
        let delete = |key: &String| lease.check().and_then(|()| self.bucket.delete(key));
        // From the top down, so that a collection cut short leaves no result that lacks an object.
        transfer(&gone, |(key, _)| delete(key))?;
        let (mut sources, mut present) = (catalog.sources, packs);
        let mut narrow_to = |objects| {
            let inputs = inputs.clone();
            let index = Index { objects, inputs };
            lease.check()?;
            sources = vec![self.write_index(&index, &sources)?];
            let used: BTreeSet<_> = index.packs().iter().map(|pack| pack.digest).collect();
            let unused = present.extract_if(.., |pack| !used.contains(&pack.digest));
            transfer(&Vec::from_iter(unused.map(|p| pack::key(p.digest))), delete)
        };
        // Whole packs go first, which on a full disk makes the room for rewriting the others.
        let in_place = (live.iter()).map(|(blob, spans)| (blob.digest, [spans.to_vec()].into()));
        narrow_to(in_place.collect())?;
        if moved > 0 {
            narrow_to(self.repack(live, &kept)?)?;
        }
        // Last, so that a collection cut short can be asked for again in the same words.
        for cluster in forgotten {
            Pins::forget(self.bucket(), cluster)?;
        }
        Ok(swept)
    }

    /// And the results that are damaged.
    fn holders(
        &self,
        index: &Index,
        pinned: &BTreeSet<String>,
    ) -> Result<(Vec<Holder>, Vec<Entry>)> {
        let inputs = |names: &mut dyn Iterator<Item = &String>| -> Vec<Blob> {
            let blobs = names.filter_map(|name| index.inputs.get(name)).flatten();
            blobs.copied().collect()
        };
        let listed = self.listed("results")?;
        let read = transfer(&listed, |(key, listed)| {
            let found = stored::unless_damaged(self.result(*key))?.flatten();
            Ok(found.map(|(signed, pushed)| Holder {
                key: Some((listed.key.clone(), listed.size)),
                pushed,
                is_pinned: pinned.contains(&key.to_string())
                    || signed.names.iter().any(|name| pinned.contains(name)),
                objects: (signed.record.objects.iter().copied())
                    .chain(inputs(&mut signed.inputs.iter()))
                    .collect(),
            }))
        })?;
        let damaged = (listed.into_iter().zip(&read))
            .filter(|(_, holder)| holder.is_none())
            .map(|((_, listed), _)| (listed.key, listed.size))
            .collect();
        let locked = Holder {
            key: None,
            pushed: SystemTime::now(),
            is_pinned: true,
            objects: inputs(&mut pinned.iter()),
        };
        Ok((
            read.into_iter().flatten().chain([locked]).collect(),
            damaged,
        ))
    }

    /// Copies the chunks that lie outside the `kept` packs to new ones.
    fn repack(
        &self,
        live: BTreeMap<Blob, &Placement>,
        kept: &BTreeSet<Blob>,
    ) -> Result<BTreeMap<Digest, BTreeSet<Placement>>> {
        let spans = live.values().copied().flatten().copied();
        let moving = BTreeSet::from_iter(spans.filter(|span| !kept.contains(&span.pack)));
        let moving = Vec::from_iter(moving);
        let copied = transfer(&pack::divide(&moving, |s| s.stored.into()), |spans| {
            let mut reader = SpanReader::new(self, spans);
            let (bytes, pack, spans) = pack::assemble(spans.iter().map(|span| {
                let stored = reader.next()?.context("a pack went while it was read")?;
                Ok((stored.to_vec(), span.length))
            }))?;
            self.write_pack(pack, bytes)?;
            Ok(spans)
        })?;
        let moved = BTreeMap::from_iter(moving.iter().zip(copied.into_iter().flatten()));
        let placed = live.into_iter().map(|(blob, spans)| {
            let spans = spans.iter().map(|span| *moved.get(span).unwrap_or(span));
            (blob.digest, [spans.collect()].into())
        });
        Ok(placed.collect())
    }
}

fn stored_size(spans: &Placement) -> u64 {
    spans.iter().map(|span| u64::from(span.stored)).sum()
}

/// The packs that stay as they are.
fn worth_keeping(live: &BTreeMap<Blob, &Placement>, max_size: Option<u64>) -> BTreeSet<Blob> {
    let mut used = BTreeMap::<Blob, u64>::new();
    for span in live.values().copied().flatten() {
        *used.entry(span.pack).or_default() += u64::from(span.stored);
    }
    let mut room = max_size.map_or(u64::MAX, |max| max.saturating_sub(used.values().sum()));
    used.retain(|pack, used| {
        let waste = pack.size.saturating_sub(*used);
        let stays = waste <= room && *used as f64 >= pack.size as f64 * LEAST_USE;
        room -= if stays { waste } else { 0 };
        stays
    });
    used.into_keys().collect()
}
