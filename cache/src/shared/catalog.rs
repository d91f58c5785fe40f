//! Where each object lies: all of a cache's indexes, taken together.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use kbuild_store::{Blob, Digest};
use serde::{Deserialize, Serialize};

use super::pack::{self, Span};
use super::{Shared, stored};

/// An object's chunks, in order.
pub(super) type Placement = Vec<Span>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Index {
    /// Two pushes at once, or a repair, place an object more than once.
    pub objects: BTreeMap<Digest, BTreeSet<Placement>>,
    /// By the names that locks know them by.
    pub inputs: BTreeMap<String, BTreeSet<Blob>>,
}

impl Index {
    pub fn merge(&mut self, other: Self) {
        for (object, placements) in other.objects {
            self.objects.entry(object).or_default().extend(placements);
        }
        for (name, blobs) in other.inputs {
            self.inputs.entry(name).or_default().extend(blobs);
        }
    }

    /// Packs' sizes are added up, and packs are read whole.
    fn is_sound(&self) -> bool {
        self.packs().iter().all(|pack| pack.size <= stored::LIMIT)
    }

    pub fn packs(&self) -> BTreeSet<Blob> {
        let spans = self.objects.values().flatten().flatten();
        spans.map(|span| span.pack).collect()
    }

    /// Forgets what lies in other packs, even in part.
    pub fn keep_packs(&mut self, is_kept: impl Fn(Blob) -> bool) {
        self.objects.retain(|_, placements| {
            placements.retain(|spans| spans.iter().all(|span| is_kept(span.pack)));
            !placements.is_empty()
        });
    }

    pub fn placements(&self, object: Blob) -> impl Iterator<Item = &Placement> {
        let all = self.objects.get(&object.digest).into_iter().flatten();
        all.filter(move |spans| pack::can_hold(spans, object.size))
    }
}

#[derive(Debug, Default)]
pub struct Catalog {
    pub(super) index: Index,
    /// The keys of the indexes that it was read from, and of the damaged ones.
    pub(super) sources: Vec<String>,
    pub(super) damaged: Vec<String>,
}

impl Catalog {
    pub fn is_whole(&self) -> bool {
        self.damaged.is_empty()
    }

    pub fn has(&self, object: Blob) -> bool {
        self.index.placements(object).next().is_some()
    }

    /// The objects that are said to be this input. The caller checks that.
    pub fn input(&self, name: &str) -> impl Iterator<Item = Blob> {
        let claimed = self.index.inputs.get(name).into_iter().flatten().copied();
        claimed.filter(|blob| self.has(*blob))
    }

    pub fn input_names(&self) -> impl Iterator<Item = &str> {
        self.index.inputs.keys().map(String::as_str)
    }
}

impl Shared<'_> {
    pub fn catalog(&self) -> Result<Catalog> {
        // An index goes only once another holds all that it did.
        for _ in 0..5 {
            if let Some(catalog) = self.read_indexes()? {
                return Ok(catalog);
            }
        }
        bail!("its indexes are listed, but cannot be found")
    }

    fn read_indexes(&self) -> Result<Option<Catalog>> {
        let listed = self.listed("index")?.into_iter();
        let keys: Vec<_> = listed.map(|(_, listed)| listed.key).collect();
        let mut catalog = Catalog::default();
        for (key, found) in keys.iter().zip(self.bucket.get_all(&keys, stored::LIMIT)) {
            let Some(found) = found? else {
                return Ok(None);
            };
            match stored::unless_damaged(stored::decode(key, &found.bytes))? {
                Some(index) if Index::is_sound(&index) => catalog.index.merge(index),
                _ => catalog.damaged.push(key.clone()),
            }
        }
        catalog.sources = keys;
        Ok(Some(catalog))
    }

    /// Writes `index`, and then deletes those that it stands in for. Gives its key.
    pub(super) fn write_index(&self, index: &Index, replaced: &[String]) -> Result<String> {
        let bytes = stored::encode(index)?;
        let key = format!("index/{}", Digest::of(&bytes));
        self.bucket.put(&key, bytes)?;
        let mut others = replaced.iter().filter(|other| **other != key);
        others.try_for_each(|other| self.bucket.delete(other))?;
        Ok(key)
    }
}
