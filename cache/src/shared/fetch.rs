//! Brings objects into the local store, with one request for all that lie close together.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;
use kbuild_store::{Blob, Task, Unit};

use super::catalog::{Catalog, Placement};
use super::pack::{self, Span};
use super::{Shared, transfer};

/// Bytes that nobody wants, but that cost less than another request.
const GAP: u64 = 256 << 10;

type Job<'a> = Vec<(Blob, &'a Placement)>;

impl Shared<'_> {
    /// Gives those of `wanted` that are still absent: the cache lacks them, or has them damaged.
    pub fn fetch(&self, catalog: &mut Catalog, label: &str, wanted: &[Blob]) -> Result<Vec<Blob>> {
        let store = self.graph.store();
        let mut absent = BTreeSet::from_iter(wanted.iter().copied());
        let mut failed = BTreeSet::<Placement>::new();
        let mut is_refreshed = false;
        loop {
            absent.retain(|blob| !store.contains(*blob));
            let untried = absent.iter().filter_map(|&blob| {
                let mut placements = catalog.index.placements(blob);
                Some((blob, placements.find(|spans| !failed.contains(*spans))?))
            });
            let untried: Job = untried.collect();
            if untried.is_empty() {
                return Ok(absent.into_iter().collect());
            }
            let size = untried.iter().map(|(blob, _)| blob.size).sum();
            let task = self.graph.progress().task(label, size, Unit::Bytes);
            match transfer(&jobs(untried), |job| self.receive(job, &*task)) {
                Ok(lists) if lists.iter().all(Vec::is_empty) => continue,
                Ok(lists) => failed.extend(lists.into_iter().flatten()),
                Err(error) if is_refreshed || error.is::<kbuild_store::Error>() => {
                    return Err(error);
                }
                Err(_) => {}
            }
            // A collection may have moved the objects, and reading past a cut pack's end is an error.
            if !std::mem::replace(&mut is_refreshed, true) {
                *catalog = self.catalog()?;
                let packs = self.listed_packs()?;
                catalog.index.keep_packs(|pack| packs.contains(&pack));
            }
        }
    }

    /// Gives the placements that did not hold their objects.
    fn receive(&self, job: &Job, task: &dyn Task) -> Result<Vec<Placement>> {
        let spans: Vec<_> = job.iter().flat_map(|(_, spans)| *spans).copied().collect();
        let mut reader = SpanReader::new(self, &spans);
        let mut failed = Vec::new();
        for (blob, spans) in job {
            let mut object = self.graph.store().writer()?;
            for span in *spans {
                if let Some(bytes) = reader.next()?.and_then(|stored| span.unpack(stored)) {
                    object.append(&bytes)?;
                }
                task.advance(span.length.into());
            }
            if object.blob() == *blob {
                object.finish()?;
                continue;
            }
            for span in *spans {
                self.note_damage(span.pack.digest)?;
            }
            failed.push((*spans).clone());
        }
        Ok(failed)
    }
}

/// Reads spans in order, as they are stored.
pub(super) struct SpanReader<'a> {
    shared: &'a Shared<'a>,
    ahead: &'a [Span],
    /// How many of those ahead the last request covered, and what it gave.
    covered: usize,
    start: u64,
    bytes: Vec<u8>,
}

impl<'a> SpanReader<'a> {
    pub fn new(shared: &'a Shared<'a>, spans: &'a [Span]) -> Self {
        Self {
            shared,
            ahead: spans,
            covered: 0,
            start: 0,
            bytes: Vec::new(),
        }
    }

    /// `None` if the pack is gone or cut.
    pub fn next(&mut self) -> Result<Option<&[u8]>> {
        let Some((span, rest)) = self.ahead.split_first() else {
            return Ok(None);
        };
        if self.covered == 0 {
            let pairs = self.ahead.windows(2);
            let more = pairs.take_while(|pair| follows(&pair[0], &pair[1])).count();
            let range = span.range().start..self.ahead[more].range().end;
            (self.covered, self.start) = (more + 1, range.start);
            let key = pack::key(span.pack.digest);
            self.bytes = (self.shared.bucket.get_range(&key, range)?).unwrap_or_default();
        }
        (self.ahead, self.covered) = (rest, self.covered - 1);
        let Range { start, end } = span.range();
        let within = (start - self.start) as usize..(end - self.start) as usize;
        Ok(self.bytes.get(within))
    }
}

fn follows(earlier: &Span, later: &Span) -> bool {
    let gap = later.range().start.checked_sub(earlier.range().end);
    earlier.pack == later.pack
        && gap.is_some_and(|gap| gap <= GAP)
        && later.range().end <= pack::SIZE + pack::CHUNK
}

/// One for each run of objects that start close together.
fn jobs(mut objects: Job) -> Vec<Job> {
    objects.sort_by_key(|(_, spans)| spans.first().copied());
    let runs = objects.chunk_by(|(_, earlier), (_, later)| {
        (earlier.last().zip(later.first())).is_some_and(|(earlier, later)| follows(earlier, later))
    });
    runs.map(<[_]>::to_vec).collect()
}
