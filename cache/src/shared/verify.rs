//! Reads all of a cache, and says what is wrong with it.

use std::collections::BTreeSet;

use anyhow::Result;
use kbuild_store::{Blob, Unit};
use serde::Serialize;

use super::{Shared, Trust, pack, stored, transfer};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Verified {
    pub checked: usize,
    pub checked_bytes: u64,
    pub damaged: Vec<String>,
    /// Results that no trusted key has signed. Others may share the cache, so that is no damage.
    pub untrusted: Vec<String>,
}

impl Shared<'_> {
    pub fn verify(&self, trust: &Trust) -> Result<Verified> {
        // In the opposite order to a push, so that one under way looks whole.
        let keys = self.result_keys()?;
        let mut catalog = self.catalog()?;
        let packs = catalog.index.packs();
        let mut verified = Verified {
            checked: keys.len() + catalog.sources.len() + packs.len(),
            checked_bytes: packs.iter().map(|pack| pack.size).sum(),
            damaged: catalog.damaged.clone(),
            untrusted: Vec::new(),
        };
        let bad = self.unsound_packs(&packs)?;
        let before = catalog.index.clone();
        catalog.index.keep_packs(|pack| !bad.contains(&pack));
        // A pack whose objects have been pushed again only waits for a collection.
        let lost = before.objects.iter();
        let lost = lost.filter(|(object, _)| !catalog.index.objects.contains_key(object));
        let missed: Vec<_> = lost.flat_map(|(_, all)| all).flatten().collect();
        for pack in bad {
            if missed.iter().any(|span| span.pack == pack) {
                verified.damaged.push(pack::key(pack.digest));
            }
        }

        for key in keys {
            let name = format!("results/{key}");
            match stored::unless_damaged(self.result(key))? {
                Some(None) => {}
                Some(Some((signed, _)))
                    if signed.record.objects.iter().all(|o| catalog.has(*o)) =>
                {
                    let is_untrusted = signed.vouched(key, trust).is_none();
                    verified.untrusted.extend(is_untrusted.then_some(name));
                }
                _ => verified.damaged.push(name),
            }
        }
        Ok(verified)
    }

    /// Reads `packs` whole, and notes those that are damaged or gone.
    pub(super) fn unsound_packs(&self, packs: &BTreeSet<Blob>) -> Result<BTreeSet<Blob>> {
        if packs.is_empty() {
            return Ok(BTreeSet::new());
        }
        let size = packs.iter().map(|pack| pack.size).sum();
        let task = (self.graph.progress()).task("Reading packs", size, Unit::Bytes);
        let unsound = transfer(&Vec::from_iter(packs), |&&pack| {
            let found = self.bucket.get(&pack::key(pack.digest), stored::LIMIT)?;
            task.advance(pack.size);
            if found.is_some_and(|found| Blob::of(&found.bytes) == pack) {
                return Ok(None);
            }
            self.note_damage(pack.digest).map(|()| Some(pack))
        })?;
        Ok(unsound.into_iter().flatten().collect())
    }
}
