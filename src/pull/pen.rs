//! The one writer of a pool's pointer during a run.
//!
//! Each write is conditional on the one before, so once another run has written, this one cannot.
//! Moves that come while a write is under way share the next.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow};
use kbuild_agent::pull::{Pointer, Voucher};
use kbuild_cache::bucket::Version;
use kbuild_cache::keys::SigningKey;

use super::moves::Move;
use super::shelf::Shelf;
use crate::plan::PoolSurvey;

/// Cloud Storage takes one write a second to one object.
const SPACING: Duration = Duration::from_secs(1);
/// For the moves of nodes that start together.
const GATHERING: Duration = Duration::from_millis(20);

pub struct Pen<'a> {
    pub shelf: Shelf,
    key: &'a SigningKey,
    voucher: Voucher,
    waiting: Mutex<Vec<Move>>,
    /// After a failed write, why: what is in the store is then not known.
    written: Mutex<Result<Written, String>>,
}

#[derive(Clone)]
pub struct Written {
    pub pointer: Pointer,
    pub version: Option<Version>,
    at: Option<Instant>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<'a> Pen<'a> {
    /// A pointer that `found` does not believe is replaced.
    pub fn new(shelf: Shelf, key: &'a SigningKey, voucher: Voucher, found: &PoolSurvey) -> Self {
        let empty = || Pointer::new(voucher.clone(), &shelf.layout.pool);
        let written = Written {
            pointer: found.pointer.clone().unwrap_or_else(empty),
            version: found.version.clone(),
            at: None,
        };
        Self {
            shelf,
            key,
            voucher,
            waiting: Mutex::default(),
            written: Mutex::new(Ok(written)),
        }
    }

    pub fn written(&self) -> Result<Written> {
        lock(&self.written).clone().map_err(|why| anyhow!(why))
    }

    /// Returns once the store has them. Writes nothing if they change nothing.
    pub fn make(&self, moves: impl IntoIterator<Item = Move>) -> Result<()> {
        lock(&self.waiting).extend(moves);
        std::thread::sleep(GATHERING);
        self.flush(false)
    }

    /// Writes the pointer as it is, so that no run that read it earlier can.
    pub fn fence(&self) -> Result<()> {
        self.flush(true)
    }

    fn flush(&self, always: bool) -> Result<()> {
        let mut guard = lock(&self.written);
        let written = guard.as_mut().map_err(|why| anyhow!(why.clone()))?;
        if !always && lock(&self.waiting).is_empty() {
            return Ok(());
        }
        let spacing = SPACING.min(self.shelf.interval / 10);
        std::thread::sleep(
            written
                .at
                .map_or(Duration::ZERO, |at| spacing.saturating_sub(at.elapsed())),
        );
        let mut next = written.pointer.clone();
        next.voucher = self.voucher.clone();
        lock(&self.waiting)
            .drain(..)
            .for_each(|one| one.apply(&mut next));
        if !always && next == written.pointer {
            return Ok(());
        }
        let result = self.write(next, written.version.as_ref());
        *guard = result.map_err(|error| format!("cannot move the pool's pointer: {error:#}"));
        guard.as_ref().map(drop).map_err(|why| anyhow!(why.clone()))
    }

    fn write(&self, mut pointer: Pointer, over: Option<&Version>) -> Result<Written> {
        pointer.advance(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        let (bucket, key) = (&self.shelf.bucket, self.shelf.layout.pointer());
        let version = bucket.put_if(&key, pointer.sign(self.key)?, over)?;
        Ok(Written {
            version: Some(
                version
                    .context("another run has moved it; when that one has ended, run this again")?,
            ),
            pointer,
            at: Some(Instant::now()),
        })
    }
}

#[cfg(test)]
mod tests {
    use kbuild_agent::pull::Layout;
    use kbuild_cache::bucket::{self, Location, Options};
    use kbuild_store::Digest;

    use super::*;
    use crate::pull::moves::tests::{empty, give, key};

    fn pen<'a>(folder: &tempfile::TempDir, key: &'a SigningKey) -> Pen<'a> {
        let location = Location::Folder(folder.path().into());
        let shelf = Shelf {
            bucket: bucket::open(&location, &Options::from_environment()).unwrap(),
            layout: Layout::new("demo", "web"),
            interval: Duration::from_secs(2),
        };
        let found = shelf.read_pointer(Some(key.public())).unwrap();
        Pen::new(shelf, key, empty().voucher, &found)
    }

    #[test]
    fn many_nodes_share_few_writes_and_none_is_lost() {
        let (folder, key, release) = (tempfile::tempdir().unwrap(), key(), Digest::of(b""));
        let first = pen(&folder, &key);
        // Past the clock, the serial counts writes.
        let start = u64::MAX / 2;
        lock(&first.written).as_mut().unwrap().pointer.serial = start;
        std::thread::scope(|scope| {
            for node in (0..200).map(|number| format!("n-{number}")) {
                let first = &first;
                scope.spawn(move || first.make([give(&node, release)]).unwrap());
            }
        });
        let stored = pen(&folder, &key).written().unwrap().pointer;
        assert_eq!(stored.admitted[&release].len(), 200);
        assert!(stored.serial - start < 50, "{}", stored.serial - start);
    }

    #[test]
    fn a_fence_stops_a_run_that_read_the_pointer_or_its_absence_earlier() {
        let (folder, key) = (tempfile::tempdir().unwrap(), key());
        for _ in ["absent", "there"] {
            let paused = pen(&folder, &key);
            pen(&folder, &key).fence().unwrap();
            let error = paused.make([give("x", Digest::of(b""))]).unwrap_err();
            assert!(error.to_string().contains("another run has moved it"));
            assert!(paused.fence().is_err());
            assert!(
                pen(&folder, &key)
                    .written()
                    .unwrap()
                    .pointer
                    .admitted
                    .is_empty()
            );
        }
    }
}
