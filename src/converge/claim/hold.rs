//! The claim at one keeper: taking it, renewing it and letting it go.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail};
use kbuild_cache::bucket::Version;
use kbuild_store::Progress;

use super::holder;
use super::keepers::Keeper;
use super::lease::{Lease, Moment, Place};
use super::record::{Record, Verdict};
use crate::words::printable;

const WATCHING: Duration = Duration::from_millis(500);
const RENEWALS_IN_A_LIFE: u32 = 10;
const MOST_ATTEMPTS: usize = 3;

pub enum Miss {
    /// This run must not go on.
    Refused(Error),
    /// The keeper cannot be used.
    Trouble(Error),
}

pub struct Hold<'a> {
    keeper: Box<dyn Keeper + 'a>,
    pub place: Place,
    pub record: Record,
    pub written: Moment,
    /// `None` once another run has the claim.
    version: Option<Version>,
}

impl<'a> Hold<'a> {
    /// Waits only for as long as the holder may be dead.
    pub fn take(
        mut keeper: Box<dyn Keeper + 'a>,
        place: Place,
        mut record: Record,
        progress: &dyn Progress,
    ) -> Result<Self, Miss> {
        let (mut is_watching, mut attempts) = (false, 0);
        while attempts < MOST_ATTEMPTS {
            let found = keeper.read().map_err(Miss::Trouble)?;
            if let Some(found) = &found {
                let theirs = Record::parse(&found.text, record.seconds).map_err(Miss::Refused)?;
                let who = printable(&theirs.holder);
                // A claim that only now proves to be new has just lost this run a race.
                let is_new = found.is_new || attempts > 0;
                match theirs.judge(is_new, found.age, holder::is_dead(&theirs)) {
                    Verdict::Take => record.owes_fence = theirs.owes_fence || !theirs.has_ended,
                    Verdict::Watch => {
                        if !std::mem::replace(&mut is_watching, true) {
                            let left = theirs.life().saturating_sub(found.age).as_secs() + 1;
                            progress.warn(&format!(
                                "{who} has a claim on the cluster; unless it is renewed, \
                                 it expires within {left} seconds"
                            ));
                        }
                        std::thread::sleep(WATCHING);
                        continue;
                    }
                    Verdict::Held => {
                        return Err(Miss::Refused(anyhow!(
                            "{who} holds the cluster, so nothing was changed; \
                             run this again when that has ended"
                        )));
                    }
                    Verdict::Overlapped => {
                        return Err(Miss::Refused(anyhow!(
                            "{who} held the cluster while this run was looking at it, \
                             so nothing was changed; run this again"
                        )));
                    }
                }
            }
            let (old, written) = (found.map(|found| found.version), Moment::now());
            let taken = write(&mut *keeper, old.as_ref(), &record).map_err(Miss::Trouble)?;
            if taken.is_some() {
                return Ok(Self {
                    keeper,
                    place,
                    record,
                    written,
                    version: taken,
                });
            }
            attempts += 1;
        }
        Err(Miss::Trouble(anyhow!("it refuses every write")))
    }

    /// Renews the claim until `stop` hangs up, and then lets it go.
    pub fn keep(mut self, index: usize, lease: &Lease, fenced: &AtomicBool, stop: &Receiver<()>) {
        let pause = self.record.life() / RENEWALS_IN_A_LIFE;
        while stop.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            let sent = Moment::now();
            match self.rewrite() {
                Ok(None) => lease.renewed(index, sent),
                Ok(Some(successor)) => return lease.overtaken(successor),
                Err(error) => lease.troubled(format!("{error:#}")),
            }
        }
        self.record.owes_fence &= !fenced.load(Ordering::SeqCst);
    }

    /// Names the run that has the claim, if this one no longer does.
    fn rewrite(&mut self) -> Result<Option<String>> {
        let mut old = self.version.clone();
        for _ in 0..MOST_ATTEMPTS {
            self.record.renewals += 1;
            if let Some(version) = write(&mut *self.keeper, old.as_ref(), &self.record)? {
                self.version = Some(version);
                return Ok(None);
            }
            // The reply to an earlier renewal may have been lost, or the host may have restarted.
            let found = self.keeper.read()?;
            if let Some(found) = &found {
                let theirs = Record::parse(&found.text, self.record.seconds);
                if !(theirs.as_ref()).is_ok_and(|theirs| theirs.run == self.record.run) {
                    self.version = None;
                    let who = theirs.map_or("a newer kbuild".into(), |theirs| theirs.holder);
                    return Ok(Some(printable(&who).to_string()));
                }
            }
            old = found.map(|found| found.version);
        }
        bail!("it refuses every write")
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.record.has_ended = true;
        if self.version.is_some() {
            // If this fails, the claim expires.
            let _ = self.rewrite();
        }
    }
}

fn write(
    keeper: &mut dyn Keeper,
    old: Option<&Version>,
    record: &Record,
) -> Result<Option<Version>> {
    keeper.replace(old, serde_json::to_string(record)?)
}
