//! Brings a node to a config.
//!
//! [`survey`] reads the node, [`plan`] decides without touching it, and [`journal`] carries the
//! plan out, all or nothing. [`state`] is what is remembered between runs, and [`root`] the only
//! way to the disk.

mod accounts;
mod item;
mod journal;
mod plan;
mod root;
mod state;
mod survey;

use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail};
use kbuild_store::{Blob, Digest};
use serde::Deserialize;

use crate::config::Config;
use crate::{Report, Status};
use journal::Journal;
use plan::Plan;
use root::Root;
pub use state::{Generation, Origin};
use state::{State, StateDirectory};
use survey::UnknownOwners;

/// Written from the node's user data.
const IDENTITY: &str = "/etc/kbuild/identity.json";

pub struct Node {
    root: Root,
}

impl Node {
    pub fn open(root: &Path) -> Result<Self> {
        let opened = Root::open(root);
        let root = opened.with_context(|| format!("cannot open the root {}", root.display()))?;
        Ok(Self { root })
    }

    /// What [`Self::apply`] would do. Writes nothing.
    pub fn plan(&self, config: &Config, origin: &Origin) -> Result<Report> {
        let run = Run::begin(&self.root)?;
        self.check_cluster(&run.state, origin)?;
        Ok(run.plan(config, UnknownOwners::Refuse)?.1)
    }

    /// On failure the node is as it was, unless the error says otherwise.
    pub fn apply(&self, config: &Config, origin: &Origin) -> Result<Report> {
        loop {
            let run = Run::begin(&self.root)?;
            self.check_cluster(&run.state, origin)?;
            run.recover()?;
            let (plan, report) = run.plan(config, UnknownOwners::Refuse)?;
            if run.directory.exists() || report.is_idle() {
                return run.carry_out(config, origin, plan, report);
            }
            // There was nothing to lock, so look again once there is.
            run.directory.prepare()?;
        }
    }

    /// Settles a run that was cut short, and writes what is missing of the current generation.
    pub fn boot(&self) -> Result<Option<Report>> {
        let run = Run::begin(&self.root)?;
        run.recover()?;
        let Some(current) = run.state.current() else {
            return Ok(None);
        };
        let config = run.directory.config(current)?;
        let (plan, report) = run.plan(&config, UnknownOwners::AsBefore)?;
        run.carry_out(&config, &current.origin, plan, report)
            .map(Some)
    }

    pub fn status(&self) -> Result<Status> {
        let run = Run::begin(&self.root)?;
        let mut drift = Vec::new();
        if let Some(current) = run.state.current() {
            let config = run.directory.config(current)?;
            drift = run.plan(&config, UnknownOwners::AsBefore)?.1.changes;
        }
        Ok(Status {
            current: run.state.current().cloned(),
            was_interrupted: run.unsettled.is_some(),
            generations: run.state.generations,
            drift,
            ..Status::default()
        })
    }

    /// The config with this ID, if the node has a sound copy.
    pub fn stored_config(&self, id: &Digest) -> Result<Option<Config>> {
        let tarball = StateDirectory::lock(&self.root)?.tarball(id);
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
        let applied = state.current().and_then(|g| g.origin.cluster.clone());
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

/// The node, locked, with its state as it was found.
struct Run<'a> {
    directory: StateDirectory<'a>,
    state: State,
    unsettled: Option<Journal>,
}

impl<'a> Run<'a> {
    fn begin(root: &'a Root) -> Result<Self> {
        let directory = StateDirectory::lock(root)?;
        Ok(Self {
            state: directory.state()?,
            unsettled: Journal::load(&directory)?,
            directory,
        })
    }

    fn recover(&self) -> Result<()> {
        let settle = |journal: &Journal| journal.settle(&self.directory, &self.state);
        (self.unsettled.iter().try_for_each(settle))
            .context("an earlier run was cut short, and cannot be settled")
    }

    fn plan(&self, config: &Config, unknown_owners: UnknownOwners) -> Result<(Plan, Report)> {
        let survey = survey::survey(&self.directory, &self.state.ledger, config, unknown_owners)?;
        let mut plan = plan::plan(&survey)?;
        let current = self.state.current();
        let is_new_generation = match current {
            Some(current) => current.config != config.id(),
            None => !config.layer().is_empty(),
        };
        let new_number = is_new_generation.then(|| self.state.next_number());
        let report = Report {
            generation: new_number.or(current.map(|current| current.number)),
            is_new_generation,
            was_interrupted: self.unsettled.is_some(),
            changes: std::mem::take(&mut plan.changes),
            ..Report::idle(config.id(), None)
        };
        Ok((plan, report))
    }

    fn carry_out(
        &self,
        config: &Config,
        origin: &Origin,
        plan: Plan,
        report: Report,
    ) -> Result<Report> {
        if report.changes.is_empty() && !report.is_new_generation {
            if report.generation.is_some() {
                self.keep_config(config)?;
            }
            return Ok(report);
        }
        let mut next = self.state.clone();
        next.serial = next.serial.wrapping_add(1);
        next.ledger = plan.ledger;
        if report.is_new_generation {
            next.begin(self.new_generation(config, origin));
        }
        let journal = Journal::new(next.serial, plan.steps, plan.unneeded);
        let outcome = (self.directory.prepare())
            .and_then(|()| self.keep_config(config))
            .and_then(|()| self.keep_originals(&plan.originals))
            .and_then(|()| journal.run(&self.directory, config, &next));

        // A commit can fail and still have happened, so the disk decides.
        let state = self.directory.state()?;
        let settled = journal.settle(&self.directory, &state);
        match (outcome, settled) {
            (Err(error), Ok(())) if !journal.is_committed(&state) => Err(match state.current() {
                Some(old) => anyhow!("{error:#}; the host stays at generation {}", old.number),
                None => anyhow!("{error:#}; the host's files stay as they were"),
            }),
            (Err(error), Err(second)) => Err(anyhow!(
                "{error:#}; then {second:#}; the next run or boot settles what is left"
            )),
            (Ok(()), Err(error)) => {
                Err(error.context("the config is applied, but the next run must tidy up"))
            }
            (_, Ok(())) => Ok(report),
        }
    }

    fn new_generation(&self, config: &Config, origin: &Origin) -> Generation {
        let mut origin = origin.clone();
        // A config applied by hand does not take the node out of its cluster.
        if let (None, Some(current)) = (&origin.cluster, self.state.current()) {
            origin.cluster.clone_from(&current.origin.cluster);
            origin.pool.clone_from(&current.origin.pool);
        }
        Generation {
            number: self.state.next_number(),
            config: config.id(),
            host_config: None,
            applied_at: (SystemTime::UNIX_EPOCH.elapsed()).map_or(0, |time| time.as_secs()),
            origin,
        }
    }

    fn keep_config(&self, config: &Config) -> Result<()> {
        if self.directory.tarball(&config.id()).is_some() {
            return Ok(());
        }
        self.directory.prepare()?;
        let mut tarball = config.tarball();
        self.directory.keep(Blob::of(tarball), &mut tarball)
    }

    fn keep_originals(&self, originals: &[(std::path::PathBuf, Blob)]) -> Result<()> {
        originals.iter().try_for_each(|(path, content)| {
            let copy = || {
                let mut file = self.directory.root.open_file(path)?;
                self.directory.keep(*content, &mut file)
            };
            copy().with_context(|| format!("cannot keep a copy of {}", path.display()))
        })
    }
}

#[cfg(test)]
mod tests;
