//! The places that keep a claim. Each replaces it only if it is as the writer last saw it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use kbuild_agent::protocol::{Request, Response};
use kbuild_agent::{KeptClaim, Origin, Swap};
use kbuild_cache::bucket::{Bucket, Version};

use crate::cluster::Host;
use crate::converge::exchange::MISFIT;
use crate::remote::{Remote, Session};

const MAX_BYTES: u64 = 64 << 10;

pub struct Found {
    pub text: String,
    pub version: Version,
    /// It was written after this run began to look at the cluster.
    pub is_new: bool,
    /// At least. No two machines' clocks are compared to learn it.
    pub age: Duration,
}

pub trait Keeper: Send {
    fn read(&mut self) -> Result<Option<Found>>;

    /// `None` if the claim was not `old`.
    fn replace(&mut self, old: Option<&Version>, new: String) -> Result<Option<Version>>;
}

pub struct InStore {
    bucket: Arc<dyn Bucket>,
    key: String,
    /// What the first read found, and when.
    first: Option<(Option<Version>, Instant)>,
}

impl InStore {
    pub fn new(bucket: Arc<dyn Bucket>, cluster: &str) -> Self {
        Self {
            bucket,
            key: format!("clusters/{cluster}/claim"),
            first: None,
        }
    }
}

impl Keeper for InStore {
    fn read(&mut self) -> Result<Option<Found>> {
        let asked = Instant::now();
        let object = self.bucket.get(&self.key, MAX_BYTES)?;
        let version = object.as_ref().map(|object| object.version.clone());
        let (first, seen) = (self.first).get_or_insert_with(|| (version.clone(), Instant::now()));
        let is_new = *first != version;
        Ok(object.map(|object| Found {
            text: String::from_utf8_lossy(&object.bytes).into_owned(),
            version: object.version,
            is_new,
            age: match is_new {
                true => Duration::ZERO,
                false => asked.saturating_duration_since(*seen),
            },
        }))
    }

    fn replace(&mut self, old: Option<&Version>, new: String) -> Result<Option<Version>> {
        self.bucket.put_if(&self.key, new.into(), old)
    }
}

pub struct OnHost<'a> {
    pub remote: &'a Remote<'a>,
    pub host: &'a Host,
    pub origin: Origin,
    /// When this run began to look at the cluster.
    pub began: Instant,
    pub session: Option<Session>,
}

impl OnHost<'_> {
    /// Also gives how long after the run's beginning it asked.
    fn ask(&mut self, swap: Option<Swap>) -> Result<(Option<KeptClaim>, Duration)> {
        let mut session = match self.session.take() {
            Some(session) => session,
            None => self.remote.connect_for_claims(self.host)?,
        };
        let (origin, asked) = (self.origin.clone(), self.began.elapsed());
        let Response::Claim { claim } = session.ask(&Request::Claim { origin, swap }, &[])? else {
            bail!(MISFIT);
        };
        self.session = Some(session);
        Ok((claim, asked))
    }
}

impl Keeper for OnHost<'_> {
    fn read(&mut self) -> Result<Option<Found>> {
        let (claim, asked) = self.ask(None)?;
        Ok(claim.map(|KeptClaim { text, age }| Found {
            version: Version(text.clone()),
            is_new: age < asked,
            text,
            age,
        }))
    }

    fn replace(&mut self, old: Option<&Version>, new: String) -> Result<Option<Version>> {
        let swap = Swap {
            old: old.map(|version| version.0.clone()),
            new: new.clone(),
        };
        let (claim, _) = self.ask(Some(swap))?;
        Ok(claim
            .filter(|claim| claim.text == new)
            .map(|_| Version(new)))
    }
}
