//! Brings a node to a config.
//!
//! [`assess`] reads the node and has [`plan`], [`units`] and [`users`] decide without touching it.
//! [`enact`] carries that out, the files through the [`journal`], and [`run`] moves between
//! generations. [`state`] is what is remembered, [`root`] the only way to the disk, and [`system`]
//! the only way to all else.

mod accounts;
mod assess;
mod claim;
mod enact;
mod goal;
mod health;
mod images;
mod item;
mod journal;
mod links;
mod plan;
mod root;
mod run;
mod secrets;
mod state;
mod survey;
mod sysctls;
mod system;
mod units;
mod users;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::Digest;
use serde::Deserialize;

use crate::config::{Config, UnitState};
use crate::{Health, Report, Status, kubernetes};
use assess::Direction;
pub use claim::{KeptClaim, Swap};
use goal::Goal;
pub use goal::Layers;
use root::Root;
use run::Run;
pub use secrets::{Secrets, SecretsNeeded};
pub use state::{Generation, Origin};
use state::{State, StateDirectory};
use system::{Local, Patience, System};

/// Written from the node's user data.
pub const IDENTITY: &str = "/etc/kbuild/identity.json";
const WATCH_INTERVAL: Duration = Duration::from_millis(200);
const WATCH_RETRIES: u32 = 100;
const WATCH_RETRY_INTERVAL: Duration = Duration::from_secs(3);

pub struct Node {
    path: PathBuf,
    root: Root,
    system: Box<dyn System>,
}

#[derive(Default)]
pub struct ApplyOptions {
    pub origin: Origin,
    /// Recorded with the generation, and not looked into.
    pub inputs: serde_json::Value,
    /// Values that the node may lack. It keeps only those that the layers refer to.
    pub secrets: Secrets,
    /// The fingerprint of the plan that was reviewed.
    pub expect: Option<Digest>,
    pub retry: bool,
    pub confirm_within: Option<Duration>,
}

impl Node {
    pub fn open(path: &Path) -> Result<Self> {
        let opened = Root::open(path);
        Ok(Self {
            root: opened.with_context(|| format!("cannot open the root {}", path.display()))?,
            system: Box::new(Local::new(path)),
            path: path.into(),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What [`Self::apply`] would do. Writes nothing.
    pub fn plan(&self, layers: &Layers, origin: &Origin) -> Result<Report> {
        let goal = Goal::new(layers.clone(), None)?;
        let run = Run::begin(self)?;
        self.check_cluster(&run.state, origin)?;
        let plan = run.assess(&goal, &run.stored_secrets(&goal), Direction::Forward)?;
        let inputs = || {
            let bytes = run.directory.verified(&run.state.current()?.inputs?)?;
            serde_json::from_slice(&bytes).ok()
        };
        Ok(Report {
            recorded_inputs: inputs().unwrap_or_default(),
            ..plan.report
        })
    }

    /// On an error the node is as it was, unless the error says otherwise. The error is
    /// [`SecretsNeeded`] only if nothing else stands in the way.
    pub fn apply(&self, layers: &Layers, options: &ApplyOptions) -> Result<Report> {
        let goal = Goal::new(layers.clone(), None)?;
        let assess = |run: &Run| run.assess(&goal, &run.stored_secrets(&goal), Direction::Forward);
        loop {
            let mut run = Run::begin(self)?;
            self.check_cluster(&run.state, &options.origin)?;
            let as_reviewed = assess(&run);
            if let Some(expected) = options.expect {
                ensure!(
                    (as_reviewed.as_ref()).map_or(true, |plan| plan.report.fingerprint == expected),
                    "the host has changed since the plan was made; run kbuild plan again"
                );
            }
            let was_interrupted = run.is_unsettled();
            let mut plan = match was_interrupted {
                true => run.recover().and_then(|()| assess(&run))?,
                false => as_reviewed?,
            };
            plan.report.was_interrupted |= was_interrupted;
            if let Some(failure) = (plan.report.failed_before.as_ref()).filter(|_| !options.retry) {
                let why = &failure.why;
                bail!("this config failed here before; change it, or give --retry. Then, {why}");
            }
            if !run.directory.exists() && !plan.report.is_idle() {
                // There was nothing to lock, so look again once there is.
                run.directory.prepare()?;
                continue;
            }
            let applied = run.advance(&goal, plan, options);
            if applied.as_ref().is_err_and(|e| !e.is::<SecretsNeeded>()) {
                drop(run);
                // What cannot be settled now is left to the watchdog, or to the next run.
                let _ = Run::begin(self).and_then(|mut run| run.recover());
            }
            return applied.map(without_texts);
        }
    }

    pub fn confirm(&self, generation: u64) -> Result<()> {
        let mut run = Run::begin(self)?;
        run.recover()?;
        if run.state.current().map(|record| record.generation.number) != Some(generation) {
            match &run.state.failure {
                Some(failure) => bail!("generation {generation} was undone: {}", failure.why),
                None => bail!("generation {generation} is not the one in force"),
            }
        }
        if run.state.pending.take().is_some() {
            run.save(run.state.clone())?;
        }
        run.release_watchdog()
    }

    /// Goes to the generation before the current one, which must be `from` if that is given.
    /// With `why`, the one that is left counts as failed.
    pub fn rollback(
        &self,
        origin: &Origin,
        from: Option<u64>,
        why: Option<&str>,
        dry_run: bool,
    ) -> Result<Report> {
        let mut run = Run::begin(self)?;
        self.check_cluster(&run.state, origin)?;
        let number = |state: &State| state.current().map(|record| record.generation.number);
        if let Some(from) = from.filter(|from| number(&run.state) != Some(*from)) {
            bail!("generation {from} is no longer the one in force; look at kbuild status");
        }
        let mut report = if dry_run {
            let (goal, next) = run.way_back()?;
            let plan = run.assess(&goal, &run.stored_secrets(&goal), Direction::Back)?;
            Report {
                generation: number(&next),
                ..plan.report
            }
        } else {
            run.settle_files()?;
            without_texts(run.go_back(why, None)?)
        };
        report.is_new_generation = true;
        Ok(report)
    }

    /// Undoes a generation that is still pending, and writes what is missing of the current one.
    /// It waits for no unit, since they wait for it.
    pub fn boot(&self) -> Result<Option<Report>> {
        let mut run = Run::begin(self)?;
        run.patience = Patience::Queue;
        run.settle_files()?;
        let report = match run.state.pending {
            Some(_) => run.go_back(Some(run::REBOOTED), None)?,
            None if run.state.current().is_none() && !run.is_unsettled() => return Ok(None),
            None => run.stay()?,
        };
        Ok(Some(without_texts(report)))
    }

    /// Returns when no generation is pending, having undone one that was not confirmed in time.
    pub fn watch(&self) -> Result<()> {
        let look = || {
            let mut run = Run::begin(self)?;
            run.recover()?;
            run.release_watchdog()?;
            anyhow::Ok(run.state.pending.is_some())
        };
        let mut failures = 0;
        loop {
            match look() {
                Ok(false) => return Ok(()),
                Ok(true) => self.system.sleep(WATCH_INTERVAL),
                Err(error) if failures == WATCH_RETRIES => return Err(error),
                Err(_) => {
                    failures += 1;
                    self.system.sleep(WATCH_RETRY_INTERVAL);
                }
            }
        }
    }

    pub fn status(&self) -> Result<Status> {
        let run = Run::begin(self)?;
        let goal = Goal::of(run.state.current(), &run.directory)?;
        let plan = run.assess(&goal, &run.stored_secrets(&goal), Direction::Stay)?;
        let mut health = Vec::new();
        if self.system.is_managed() {
            let units = goal.merged.units.iter();
            let enabled = units.filter(|(_, state)| **state == UnitState::Enabled);
            let enabled = enabled.filter(|(name, _)| !name.is_template());
            health.extend(enabled.map(|(name, _)| Health {
                name: name.to_string(),
                problem: match plan.found_units.get(name) {
                    Some(unit) => unit.problem(),
                    None => Some("cannot be asked about".into()),
                },
            }));
            health.extend(health::try_once(run.system, &goal.merged.checks));
        }
        let certificates = kubernetes::certificate_expiry(&self.path).unwrap_or_else(|error| {
            let why = format!("cannot be read: {error:#}");
            health.push(health::problem("certificates", why));
            Default::default()
        });
        let records = run.state.generations.iter();
        let generations: Vec<_> = records.map(|record| record.generation.clone()).collect();
        let current = generations.last().cloned();
        let report = without_texts(plan.report);
        Ok(Status {
            pending: run
                .state
                .pending
                .as_ref()
                .and(current.as_ref())
                .map(|g| g.number),
            current,
            generations,
            was_interrupted: run.is_unsettled(),
            drift: report.changes,
            unit_drift: report.units,
            user_drift: report.users,
            last_error: run.state.failure.clone(),
            health: run.masked(health),
            root_hash: self.root_hash(),
            has_slots: self.has_slots(),
            superseded_certificates: (!certificates.is_empty())
                .then(|| kubernetes::superseded_certificates(&self.path)),
            certificates,
        })
    }

    pub(crate) fn root_hash(&self) -> Option<String> {
        let line = String::from_utf8(self.root.read_through_links("/proc/cmdline").ok()??).ok()?;
        let mut words = line.split_whitespace();
        words.find_map(|word| Some(word.strip_prefix("roothash=")?.to_owned()))
    }

    /// The config with this ID, if the node has a sound copy.
    pub fn stored_config(&self, id: &Digest) -> Result<Option<Config>> {
        let tarball = StateDirectory::lock(&self.root)?.verified(id);
        tarball.map(Config::parse).transpose()
    }

    fn check_cluster(&self, state: &State, origin: &Origin) -> Result<()> {
        #[derive(Deserialize)]
        struct Identity {
            cluster: String,
        }
        let Some(ours) = &origin.cluster else {
            return Ok(());
        };
        let identity = || -> Result<Option<Identity>> {
            let bytes = self.root.read_through_links(IDENTITY)?;
            Ok(bytes.as_deref().map(serde_json::from_slice).transpose()?)
        };
        let identity = identity().with_context(|| format!("cannot read {IDENTITY}"))?;
        let applied = state
            .current()
            .and_then(|g| g.generation.origin.cluster.clone());
        for (theirs, witness, file) in [
            (identity.map(|i| i.cluster), "its identity", IDENTITY),
            (applied, "its generation", "/var/lib/kbuild/state.json"),
        ] {
            if let Some(theirs) = theirs.filter(|theirs| theirs != ours) {
                bail!(
                    "by {witness}, this host belongs to cluster {theirs:?}, not {ours:?}; check \
                     its address in the spec, or, to move it, change the name in its {file}"
                );
            }
        }
        Ok(())
    }
}

fn without_texts(mut report: Report) -> Report {
    for change in &mut report.changes {
        change.old_text = None;
    }
    report
}

#[cfg(test)]
mod tests;
