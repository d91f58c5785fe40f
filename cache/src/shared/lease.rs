//! Keeps pushes and collections apart, with no conditional write.
//!
//! Each writes its lock and then lists the others, so of two that start together at least one sees
//! the other. Any number of pushes may run at once. Ages go by the store's own clock.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use kbuild_store::Unit;

use super::Shared;
use crate::bucket::Bucket;

const RENEWAL: Duration = Duration::from_secs(10);
/// A holder stops acting well before others take it for dead.
const HOLDS_FOR: Duration = Duration::from_secs(60);
const EXPIRY: Duration = Duration::from_secs(120);
const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);

pub const PUSH: &str = "locks/push-";
pub const COLLECTION: &str = "locks/gc-";

pub struct Lease {
    bucket: Arc<dyn Bucket>,
    key: String,
    /// By the wall clock, which unlike the monotonic one runs on while the machine sleeps.
    renewed: Arc<Mutex<SystemTime>>,
    renewer: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Lease {
    /// `kind` is [`PUSH`] or [`COLLECTION`].
    pub fn take(shared: &Shared, kind: &str) -> Result<Self> {
        let (started, mut task, mut held) = (Instant::now(), None, None);
        loop {
            let lease = held.take().map_or_else(|| Self::write(shared, kind), Ok)?;
            let others = lease.others()?;
            let has = |kind: &str| others.iter().any(|key| key.starts_with(kind));
            let obstacle = match (has(COLLECTION), kind == COLLECTION && has(PUSH)) {
                (false, false) => return Ok(lease),
                (true, _) => {
                    drop(lease);
                    "`cache gc`"
                }
                // Its lock stays, so that new pushes cannot hold it up for ever.
                (false, true) => {
                    held = Some(lease);
                    "push"
                }
            };
            ensure!(
                started.elapsed() < LONGEST_WAIT,
                "another {obstacle} is still running on it; try again later"
            );
            let label = format!("Waiting for another {obstacle} to end");
            task.get_or_insert_with(|| shared.graph.progress().task(&label, 0, Unit::Items));
            let pause = (started.elapsed() / 4).clamp(Duration::from_millis(100), RENEWAL);
            std::thread::sleep(pause.mul_f32(0.5 + fastrand::f32()));
        }
    }

    /// Call this before each write that counts on the lease.
    pub fn check(&self) -> Result<()> {
        ensure!(
            is_fresh(&self.renewed),
            "this run was paused or cut off for so long that its lock ran out; run it again"
        );
        Ok(())
    }

    fn write(shared: &Shared, kind: &str) -> Result<Self> {
        let key = format!("{kind}{:016x}", fastrand::u64(..));
        let renewed = Arc::new(Mutex::new(SystemTime::now()));
        shared.bucket.put(&key, key.clone().into())?;
        let (stop, stopped) = mpsc::channel();
        let (bucket, own, last) = (shared.bucket.clone(), key.clone(), renewed.clone());
        let renewer = std::thread::spawn(move || {
            while stopped.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout) {
                let now = SystemTime::now();
                // Once it has run out, others may have acted, and renewing would hide that.
                if bucket.put(&own, format!("{now:?}").into()).is_ok() && is_fresh(&last) {
                    *last.lock().expect("nothing panics here") = now;
                }
            }
        });
        Ok(Self {
            bucket: shared.bucket.clone(),
            key,
            renewed,
            renewer: Some((stop, renewer)),
        })
    }

    /// The keys of the other live locks.
    fn others(&self) -> Result<Vec<String>> {
        let locks = self.bucket.list("locks")?;
        let own = locks.iter().find(|lock| lock.key == self.key);
        let now = own
            .context("it does not list what was just written")?
            .modified;
        let mut live = Vec::new();
        for lock in locks.into_iter().filter(|lock| lock.key != self.key) {
            if now.duration_since(lock.modified).unwrap_or_default() < EXPIRY {
                live.push(lock.key);
            } else if [PUSH, COLLECTION].iter().any(|k| lock.key.starts_with(k)) {
                // One that stays does no harm.
                let _ = self.bucket.delete(&lock.key);
            }
        }
        Ok(live)
    }
}

fn is_fresh(renewed: &Mutex<SystemTime>) -> bool {
    let renewed = *renewed.lock().expect("nothing panics here");
    renewed.elapsed().unwrap_or_default() < HOLDS_FOR
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((stop, renewer)) = self.renewer.take() {
            drop(stop);
            let _ = renewer.join();
        }
        // If this fails, the lock expires.
        let _ = self.bucket.delete(&self.key);
    }
}
