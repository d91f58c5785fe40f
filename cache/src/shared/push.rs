//! Sends a cache what it lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::Result;
use kbuild_store::{Blob, Digest, Error, Unit};
use rayon::prelude::*;
use serde::Serialize;

use super::catalog::{Catalog, Index, Placement};
use super::lease::{self, Lease};
use super::{Shared, Signed, pack, stored, transfer};

/// More than this many are merged, so that a reader's requests stay few.
const MOST_INDEXES: usize = 16;
const MOST_SIGNATURES: usize = 8;
/// A result's age is that of its last push, to this precision.
const REFRESH: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Pushed {
    pub objects: usize,
    pub results: usize,
    pub sent_bytes: u64,
}

/// While this lives, no collection runs.
pub struct Push<'a> {
    shared: &'a Shared<'a>,
    lease: Lease,
    catalog: Catalog,
    packs: BTreeSet<Blob>,
    added: Index,
    pushed: Pushed,
}

impl Shared<'_> {
    pub fn push(&self) -> Result<Push<'_>> {
        Ok(Push {
            shared: self,
            lease: Lease::take(self, lease::PUSH)?,
            catalog: self.catalog()?,
            packs: self.listed_packs()?,
            added: Index::default(),
            pushed: Pushed::default(),
        })
    }
}

impl Push<'_> {
    /// What the cache has, less what this machine has found damaged so far.
    pub fn catalog(&mut self) -> Result<&Catalog> {
        let (damaged, packs) = (self.shared.noted_damage()?, &mut self.packs);
        packs.retain(|pack| !damaged.contains(&pack.digest));
        self.catalog.index.keep_packs(|pack| packs.contains(&pack));
        Ok(&self.catalog)
    }

    pub fn add_inputs(&mut self, inputs: Vec<(String, Blob)>) -> Result<()> {
        let objects: Vec<_> = inputs.iter().map(|(_, blob)| *blob).collect();
        self.add_objects("Pushing inputs", &objects)?;
        for (name, blob) in inputs {
            self.added.inputs.entry(name).or_default().insert(blob);
        }
        Ok(())
    }

    /// Those that the cache lacks must be in the store.
    pub fn add_objects(&mut self, label: &str, objects: &[Blob]) -> Result<()> {
        let (shared, store) = (self.shared, self.shared.graph.store());
        self.catalog()?;
        let lacking = objects.iter().filter(|blob| !self.catalog.has(**blob));
        let lacking: BTreeSet<Blob> = lacking.copied().collect();
        if lacking.is_empty() {
            return Ok(());
        }
        (lacking.par_iter()).try_for_each(|blob| store.open_object(*blob).map(drop))?;
        let chunks = lacking.iter().flat_map(|&blob| {
            let starts = (0..blob.size).step_by(pack::CHUNK as usize);
            starts.map(move |start| (blob, start, (blob.size - start).min(pack::CHUNK)))
        });
        let chunks: Vec<_> = chunks.collect();
        let size = lacking.iter().map(|blob| blob.size).sum();
        let task = shared.graph.progress().task(label, size, Unit::Bytes);
        let packs = &self.packs;
        let sent = transfer(&pack::divide(&chunks, |chunk| chunk.2), |chunks| {
            let (bytes, pack, spans) = pack::assemble(chunks.iter().map(|&(blob, at, length)| {
                let mut chunk = vec![0; length as usize];
                (store.open_unverified(blob)?.read_exact_at(&mut chunk, at))
                    .map_err(Error::at(store.root()))?;
                Ok((pack::compress(chunk)?, length as u32))
            }))?;
            // A push that was cut short may have left this very pack.
            let is_new = !packs.contains(&pack);
            if is_new {
                shared.write_pack(pack, bytes)?;
            }
            task.advance(chunks.iter().map(|chunk| chunk.2).sum());
            Ok((pack, is_new, spans))
        })?;

        let mut placed = BTreeMap::from_iter(lacking.iter().map(|b| (*b, Placement::new())));
        let spans = sent.iter().flat_map(|(_, _, spans)| spans);
        for ((blob, ..), span) in chunks.iter().zip(spans) {
            placed.entry(*blob).or_default().push(*span);
        }
        for (pack, is_new, _) in sent {
            self.packs.insert(pack);
            self.pushed.sent_bytes += if is_new { pack.size } else { 0 };
        }
        self.pushed.objects += placed.len();
        for (blob, spans) in placed {
            for index in [&mut self.added, &mut self.catalog.index] {
                (index.objects.entry(blob.digest).or_default()).insert(spans.clone());
            }
        }
        Ok(())
    }

    /// Makes all that was added findable, then `results`, whose objects must have been added, and
    /// then runs `pin`.
    pub fn finish(
        mut self,
        results: Vec<(Digest, Signed)>,
        pin: impl FnOnce() -> Result<()>,
    ) -> Result<Pushed> {
        self.lease.check()?;
        if self.catalog.sources.len() >= MOST_INDEXES || !self.catalog.damaged.is_empty() {
            // Read again, since this push's own copy leaves out what it merely suspects.
            let mut whole = self.shared.catalog()?;
            whole.index.merge(std::mem::take(&mut self.added));
            self.shared.write_index(&whole.index, &whole.sources)?;
        } else if self.added != Index::default() {
            self.shared.write_index(&self.added, &[])?;
        }
        for (key, signed) in results {
            self.write_result(key, signed)?;
        }
        pin()?;
        self.lease.check()?;
        Ok(self.pushed)
    }

    fn write_result(&mut self, key: Digest, mut signed: Signed) -> Result<()> {
        match stored::unless_damaged(self.shared.result(key))?.flatten() {
            Some((old, pushed)) if old.record == signed.record => {
                let is_recent = pushed.elapsed().unwrap_or_default() < REFRESH;
                let mut others = old.signatures;
                if is_recent && signed.signatures.iter().all(|own| others.contains(own)) {
                    return Ok(());
                }
                others.retain(|other| !signed.signatures.contains(other));
                signed.signatures.extend(others);
                signed.signatures.truncate(MOST_SIGNATURES);
            }
            Some(_) => self.shared.graph.progress().warn(&format!(
                "the cache has another result for step {}; replacing it",
                key.short()
            )),
            None => {}
        }
        let bytes = stored::encode(&signed)?;
        self.pushed.results += 1;
        self.pushed.sent_bytes += bytes.len() as u64;
        self.lease.check()?;
        self.shared.bucket.put(&format!("results/{key}"), bytes)
    }
}
