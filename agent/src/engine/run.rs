//! Moves a node between generations.
//!
//! A new generation is committed as pending, and stops being so when it has proved healthy and, if
//! that was asked for, is confirmed. Whoever takes the lock and finds it overdue goes back: the
//! watchdog, a boot, or the next run. Going back is a commit like any other.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use kbuild_store::Digest;

use super::assess::{Assessment, Direction};
use super::goal::Goal;
use super::health::{self, Checks};
use super::journal::Journal;
use super::secrets::{self, Secrets, SecretsNeeded};
use super::state::{Deadline, Pending, Record, State, StateDirectory};
use super::system::{Activity, Patience, System};
use super::{ApplyOptions, Generation, Node, Origin};
use crate::config::{Config, UnitState};
use crate::report::now;
use crate::{Failure, Health, Outcome, Report};

/// The node, locked, with its state.
pub struct Run<'a> {
    pub directory: StateDirectory<'a>,
    pub system: &'a dyn System,
    pub state: State,
    pub patience: Patience,
    journal: Option<Journal>,
}

impl<'a> Run<'a> {
    pub fn begin(node: &'a Node) -> Result<Self> {
        let directory = StateDirectory::lock(&node.root)?;
        Ok(Self {
            state: directory.state()?,
            journal: Journal::load(&directory)?,
            system: &*node.system,
            patience: Patience::Wait,
            directory,
        })
    }

    pub fn save(&mut self, next: State) -> Result<()> {
        self.directory.commit(&next)?;
        self.state = next;
        Ok(())
    }

    pub fn is_unsettled(&self) -> bool {
        self.journal.is_some() || self.state.owed.is_some() || self.overdue().is_some()
    }

    /// Why the pending generation must go, if it must.
    fn overdue(&self) -> Option<&'static str> {
        match &self.state.pending.as_ref()?.deadline {
            // The run that is to prove it healthy would hold the lock.
            None => Some("the run was cut short before the config had proved healthy"),
            Some(deadline) if deadline.boot_id != self.system.boot_id() => Some(REBOOTED),
            Some(deadline) => (self.system.uptime() > deadline.uptime).then_some(
                "it was not confirmed in time: kbuild was stopped, or could no longer reach the host",
            ),
        }
    }

    pub fn settle_files(&mut self) -> Result<()> {
        let settle = |journal: Journal| journal.settle(&self.directory, &self.state);
        (self.journal.take().map_or(Ok(()), settle))
            .context("an earlier run was cut short, and cannot be settled")
    }

    /// Finishes or undoes whatever earlier runs left.
    pub fn recover(&mut self) -> Result<()> {
        self.settle_files()?;
        if let Some(why) = self.overdue() {
            self.go_back(Some(why), Some(&BTreeSet::new()))?;
        } else if self.state.owed.is_some() {
            self.stay()?;
        }
        Ok(())
    }

    /// The values that the node holds, of those that `goal` refers to.
    pub fn stored_secrets(&self, goal: &Goal) -> Secrets {
        let wanted = goal.merged.secrets().into_iter();
        let read = |secret| self.directory.read(&secrets::object(secret));
        wanted.filter_map(|s| Some((s.clone(), read(s)?))).collect()
    }

    pub fn masked(&self, mut all: Vec<Health>) -> Vec<Health> {
        if all.iter().any(|health| health.problem.is_some()) {
            let records = self.state.generations.iter();
            let objects: BTreeSet<_> = records.flat_map(|record| &record.secrets).collect();
            let values = objects.into_iter().filter_map(|id| self.directory.read(id));
            let values: Vec<_> = values.collect();
            for problem in all.iter_mut().filter_map(|health| health.problem.as_mut()) {
                *problem = secrets::mask(problem, &values);
            }
        }
        all
    }

    pub fn advance(
        &mut self,
        goal: &Goal,
        plan: Assessment,
        options: &ApplyOptions,
    ) -> Result<Report> {
        let mut secrets = self.stored_secrets(goal);
        let mut wanted = goal.merged.secrets();
        wanted.retain(|secret| !secrets.contains_key(*secret));
        let brought = wanted
            .iter()
            .filter_map(|s| options.secrets.get_key_value(*s));
        let brought: Secrets = brought
            .map(|(s, value)| (s.clone(), value.clone()))
            .collect();
        secrets.extend(brought.clone());
        require(goal, &secrets)?;

        let is_new = plan.report.is_new_generation;
        let has_work = is_new || has_work(&plan.report) || !brought.is_empty();
        if !has_work {
            if self.state.current().is_some() {
                self.keep_configs(goal)?;
            }
            return self.conclude(plan.report, options);
        }
        let vital = match is_new && self.system.is_managed() {
            true => self.vital(goal, &plan),
            false => BTreeSet::new(),
        };
        let is_guarded = is_new && (self.system.is_managed() || options.confirm_within.is_some());
        if is_guarded {
            self.system.start_watchdog()?;
        }
        (self.directory.prepare()).map_err(|error| self.stays(error))?;
        let first = plan.report.clone();
        let made = self.make_users(&plan);
        let plan = match made.map_err(|error| self.stays(error))? || !brought.is_empty() {
            true => self.assess(goal, &secrets, Direction::Forward)?,
            false => plan,
        };
        for (secret, value) in &brought {
            self.directory.keep_bytes(&secrets::object(secret), value)?;
        }
        let mut next = self.state.clone();
        if is_new {
            let mut record = self.record(goal, &options.origin);
            record.inputs = self.keep_inputs(options)?;
            next.begin(record);
            next.pending = is_guarded.then_some(Pending { deadline: None });
        }
        self.write(goal, &plan, next)?;

        let unhealthy = self.activate(goal, &plan, goal.merged.checks.clone(), &vital);
        let mut report = as_begun(plan.report, first);
        let Some(fatal) = unhealthy.iter().find(|one| vital.contains(&one.name)) else {
            report.unhealthy = unhealthy;
            return self.conclude(report, options);
        };
        let why = fatal.to_string();
        let back = self.go_back(Some(&why), Some(&vital));
        let back = back.with_context(|| format!("{why}\nand going back failed"))?;
        (report.generation, report.unhealthy) = (back.generation, back.unhealthy);
        report.outcome = Outcome::WentBack { why };
        Ok(report)
    }

    /// The units and checks whose failure is the new generation's fault.
    fn vital(&self, goal: &Goal, plan: &Assessment) -> BTreeSet<String> {
        // A damaged copy of the old generation must not keep a new one out.
        let old = Goal::of(self.state.current(), &self.directory).map(|old| old.merged);
        let mut old = old.unwrap_or_default();
        old.checks
            .retain(|name, _| goal.merged.checks.contains_key(name));
        let checks = health::try_once(self.system, &old.checks).into_iter();
        let checks = checks.filter(|check| check.problem.is_none());
        let units = plan.found_units.iter().filter(|(name, unit)| {
            let was_enabled = old.units.get(*name) == Some(&UnitState::Enabled);
            let has_failed = matches!(unit.activity, Activity::Failed(_)) || unit.is_flapping;
            !(has_failed || was_enabled && unit.problem().is_some())
        });
        let units = units.map(|(name, _)| name.to_string());
        let always = ["systemd".into(), "users".into()];
        checks
            .map(|check| check.name)
            .chain(units)
            .chain(always)
            .collect()
    }

    /// The generation is healthy enough to stay, once it is confirmed if that is asked for.
    fn conclude(&mut self, mut report: Report, options: &ApplyOptions) -> Result<Report> {
        let mut next = self.state.clone();
        next.owed = None;
        report.outcome = Outcome::Done;
        match (&mut next.pending, options.confirm_within) {
            (Some(pending), Some(time)) => {
                pending.deadline = Some(Deadline {
                    boot_id: self.system.boot_id(),
                    uptime: self.system.uptime().saturating_add(time),
                });
                let seconds = time.as_secs();
                report.outcome = Outcome::Pending { seconds };
            }
            (pending, _) => *pending = None,
        }
        if let Some(current) = next.generations.last_mut() {
            current.inputs = self.keep_inputs(options)?.or(current.inputs);
        }
        if next != self.state {
            self.save(next)?;
        }
        self.release_watchdog()?;
        Ok(report)
    }

    pub fn release_watchdog(&self) -> Result<()> {
        match self.state.pending {
            Some(_) => Ok(()),
            None => self.system.release_watchdog(),
        }
    }

    fn keep_inputs(&self, options: &ApplyOptions) -> Result<Option<Digest>> {
        if options.inputs.is_null() {
            return Ok(None);
        }
        let bytes = serde_json::to_vec(&options.inputs)?;
        let id = Digest::of(&bytes);
        if self.directory.verified(&id).is_none() {
            self.directory.keep_bytes(&id, &bytes)?;
        }
        Ok(Some(id))
    }

    fn record(&self, goal: &Goal, origin: &Origin) -> Record {
        let mut origin = origin.clone();
        // A config applied by hand does not take the node out of its cluster.
        if let (None, Some(current)) = (&origin.cluster, self.state.current()) {
            let Origin {
                cluster, pool, ca, ..
            } = current.generation.origin.clone();
            origin = Origin {
                cluster,
                pool,
                ca,
                ..origin
            };
        }
        let (config, host_config) = goal.ids();
        Record {
            generation: Generation {
                number: self.state.next_number(),
                config,
                host_config,
                applied_at: now(),
                origin,
            },
            kept: None,
            inputs: None,
            secrets: goal
                .merged
                .secrets()
                .into_iter()
                .map(secrets::object)
                .collect(),
        }
    }

    /// Where going back leads, and the state that says so.
    pub fn way_back(&self) -> Result<(Goal, State)> {
        let mut next = self.state.clone();
        let left = next
            .generations
            .pop()
            .context("no config has been applied here")?;
        ensure!(
            next.pending.take().is_some() || next.current().is_some(),
            "generation {} is the oldest that this host has",
            left.generation.number
        );
        let later = Goal::of(Some(&left), &self.directory)?.merged;
        let goal = Goal::of(next.current(), &self.directory)?.keeping_one_way(&later)?;
        if next.current().is_none() && goal.kept.is_some() {
            next.begin(self.record(&goal, &left.generation.origin));
        }
        if let Some(record) = next.generations.last_mut() {
            record.kept = goal.kept.as_ref().map(Config::id);
            record
                .secrets
                .extend(goal.merged.secrets().into_iter().map(secrets::object));
        }
        Ok((goal, next))
    }

    /// With `why`, the generation that is left counts as failed. `awaited` narrows the checks.
    pub fn go_back(
        &mut self,
        why: Option<&str>,
        awaited: Option<&BTreeSet<String>>,
    ) -> Result<Report> {
        let (goal, mut next) = self.way_back()?;
        if let (Some(why), Some(left)) = (why, self.state.current()) {
            next.failure = Some(Failure {
                config: left.generation.config,
                host_config: left.generation.host_config,
                at: now(),
                why: why.into(),
            });
        }
        let mut checks = goal.merged.checks.clone();
        checks.retain(|name, _| awaited.is_none_or(|all| all.contains(&health::check_name(name))));
        self.restore(&goal, next, Direction::Back, checks)
    }

    /// Puts the generation in force right.
    pub fn stay(&mut self) -> Result<Report> {
        let goal = Goal::of(self.state.current(), &self.directory)?;
        self.restore(&goal, self.state.clone(), Direction::Stay, Checks::new())
    }

    fn restore(
        &mut self,
        goal: &Goal,
        next: State,
        to: Direction,
        checks: Checks,
    ) -> Result<Report> {
        let secrets = self.stored_secrets(goal);
        require(goal, &secrets)?;
        let mut plan = self.assess(goal, &secrets, to)?;
        let first = plan.report.clone();
        let mut unhealthy = Vec::new();
        if next != self.state || next.owed.is_some() || has_work(&plan.report) {
            match self.make_users(&plan) {
                Ok(false) => {}
                Ok(true) => plan = self.assess(goal, &secrets, to)?,
                Err(error) => unhealthy.push(health::problem("users", format!("fail: {error:#}"))),
            }
            self.write(goal, &plan, next)?;
            unhealthy.extend(self.activate(goal, &plan, checks, &BTreeSet::new()));
            if self.state.owed.take().is_some() {
                self.save(self.state.clone())?;
            }
        }
        self.release_watchdog()?;
        Ok(Report {
            generation: self.state.current().map(|record| record.generation.number),
            outcome: Outcome::Done,
            unhealthy,
            ..as_begun(plan.report, first)
        })
    }
}

pub const REBOOTED: &str = "the host rebooted before it was confirmed";

/// A second look, once users are made, no longer sees the node as the run found it.
fn as_begun(second: Report, first: Report) -> Report {
    Report {
        users: first.users,
        was_interrupted: first.was_interrupted,
        fingerprint: first.fingerprint,
        ..second
    }
}

fn has_work(report: &Report) -> bool {
    !(report.changes.is_empty() && report.units.is_empty() && report.users.is_empty())
}

fn require(goal: &Goal, secrets: &Secrets) -> Result<()> {
    let wanted = goal.merged.secrets().into_iter();
    let lacking: Vec<_> = wanted
        .filter(|s| !secrets.contains_key(*s))
        .cloned()
        .collect();
    ensure!(lacking.is_empty(), SecretsNeeded(lacking));
    Ok(())
}
