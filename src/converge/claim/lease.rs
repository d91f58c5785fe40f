//! For how long this run may still act, by its own clock.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use kbuild_cache::bucket::{Bucket, Listed, Object, Version};

use crate::remote::Permit;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Lost {
    #[error("{0} took the cluster over, so this run changes nothing more")]
    Overtaken(String),
    #[error("this run cannot renew its claim on the cluster, so it changes nothing more: {0}")]
    Lapsed(String),
}

/// By two clocks: one stands still while a laptop sleeps, and the other can be set back.
#[derive(Clone, Copy)]
pub struct Moment(Instant, SystemTime);

impl Moment {
    pub fn now() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    fn elapsed(self) -> Duration {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Store,
    Host,
}

pub struct Lease {
    life: Duration,
    state: Mutex<State>,
}

struct State {
    /// For each keeper, when the last write that it took was sent.
    written: Vec<(Place, Moment)>,
    successor: Option<String>,
    trouble: Option<String>,
}

impl Lease {
    pub fn new(life: Duration, written: Vec<(Place, Moment)>) -> Self {
        let state = State {
            written,
            successor: None,
            trouble: None,
        };
        Self {
            life,
            state: state.into(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn renewed(&self, keeper: usize, sent: Moment) {
        self.state().written[keeper].1 = sent;
    }

    pub fn troubled(&self, why: String) {
        self.state().trouble = Some(why);
    }

    pub fn overtaken(&self, by: String) {
        self.state().successor = Some(by);
    }

    /// The store must be renewed, since some runs ask no host, and so must half of the hosts.
    fn time_left(&self) -> Result<Duration, Lost> {
        let state = self.state();
        if let Some(successor) = &state.successor {
            return Err(Lost::Overtaken(successor.clone()));
        }
        let age = |place| {
            let written = state.written.iter().filter(|(it, _)| *it == place);
            let mut ages = Vec::from_iter(written.map(|(_, sent)| sent.elapsed()));
            ages.sort();
            ages.get(ages.len().saturating_sub(1) / 2).copied()
        };
        let oldest = age(Place::Store).max(age(Place::Host));
        Ok(self.life.saturating_sub(oldest.unwrap_or_default()))
    }
}

impl Permit for Lease {
    /// A claim that has run out is whole again once it is renewed, as then nobody has taken it.
    fn check(&self) -> Result<Duration> {
        let pause = Duration::from_millis(50);
        // Counting pauses leaves out the time for which this process is stopped.
        for _ in 0..self.life.as_millis() / pause.as_millis() {
            match self.time_left()? {
                left if left > self.life / 4 => return Ok(left),
                _ => std::thread::sleep(pause),
            }
        }
        let trouble = self.state().trouble.clone();
        Err(Lost::Lapsed(trouble.unwrap_or_else(|| "there is no answer".into())).into())
    }
}

/// A store that is written only while the lease lasts.
pub struct Guarded(pub Arc<dyn Bucket>, pub Arc<dyn Permit>);

impl Bucket for Guarded {
    fn get(&self, key: &str, limit: u64) -> Result<Option<Object>> {
        self.0.get(key, limit)
    }

    fn get_all(&self, keys: &[String], limit: u64) -> Vec<Result<Option<Object>>> {
        self.0.get_all(keys, limit)
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        self.0.get_range(key, range)
    }

    fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        self.0.list(folder)
    }

    fn put(&self, key: &str, bytes: Vec<u8>) -> Result<()> {
        self.1.check()?;
        self.0.put(key, bytes)
    }

    fn media_type(&self, key: &str) -> Result<Option<String>> {
        self.0.media_type(key)
    }

    fn put_document(&self, key: &str, bytes: Vec<u8>, media_type: &'static str) -> Result<()> {
        self.1.check()?;
        self.0.put_document(key, bytes, media_type)
    }

    fn put_if(&self, key: &str, bytes: Vec<u8>, old: Option<&Version>) -> Result<Option<Version>> {
        self.1.check()?;
        self.0.put_if(key, bytes, old)
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.1.check()?;
        self.0.delete(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_lasts_while_the_store_and_half_of_the_hosts_are_renewed() {
        let hour = Duration::from_secs(3600);
        // As after a laptop's sleep, only the time of day has moved.
        let (old, new) = (
            Moment(Instant::now(), SystemTime::now() - hour),
            Moment::now(),
        );
        let lasts = |store: &[Moment], hosts: &[Moment]| {
            let store = store.iter().map(|sent| (Place::Store, *sent));
            let written = store.chain(hosts.iter().map(|sent| (Place::Host, *sent)));
            !Lease::new(hour / 2, written.collect())
                .time_left()
                .unwrap()
                .is_zero()
        };
        assert!(lasts(&[new], &[]) && lasts(&[], &[old, new]) && lasts(&[new], &[new, old, new]));
        assert!(!lasts(&[old], &[new]) && !lasts(&[new], &[old]) && !lasts(&[], &[old, new, old]));
    }
}
