//! Carries out an assessment: users, then files, then units.
//!
//! What systemd must be told is committed together with the files, as [`Owed`], and struck off
//! only when it has been told. So a crash in between loses no restart.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow};
use kbuild_store::Blob;

use super::accounts::Accounts;
use super::assess::Assessment;
use super::goal::Goal;
use super::health::{self, Checks, Watch};
use super::journal::Journal;
use super::run::Run;
use super::state::{Owed, State};
use super::system::Patience;
use super::users::UserStep;
use super::{sysctls, units};
use crate::config::{UnitName, UnitState};
use crate::{Health, UnitAction};

impl Run<'_> {
    /// Whether the files' owners may have changed, so that the assessment is out of date.
    pub fn make_users(&mut self, assessment: &Assessment) -> Result<bool> {
        if assessment.users.steps.is_empty() {
            return Ok(false);
        }
        let mut next = self.state.clone();
        next.users = assessment.users.ledger.clone();
        next.owed.get_or_insert_default();
        self.save(next)?;
        self.take_user_steps(&assessment.users.steps).map(|()| true)
    }

    fn take_user_steps(&self, steps: &[UserStep]) -> Result<()> {
        steps.iter().try_for_each(|step| {
            (self.system.change_users(step)).with_context(|| format!("cannot {step}"))
        })
    }

    /// Writes the files and commits `next`, all or nothing.
    pub fn write(&mut self, goal: &Goal, assessment: &Assessment, mut next: State) -> Result<()> {
        let files = &assessment.files;
        next.serial = next.serial.wrapping_add(1);
        next.ledger = files.ledger.clone();
        if self.system.is_managed() {
            self.note_what_is_owed(goal, assessment, &mut next);
        }
        let journal = Journal::new(next.serial, files.steps.clone(), files.unneeded.clone());
        let outcome = (self.directory.prepare())
            .and_then(|()| self.keep_configs(goal))
            .and_then(|()| self.keep_originals(&files.originals))
            .and_then(|()| journal.run(&self.directory, &assessment.contents, &next));

        // A commit can fail and still have happened, so the disk decides.
        self.state = self.directory.state()?;
        let settled = journal.settle(&self.directory, &self.state);
        match (outcome, settled) {
            (Err(error), Ok(())) if !journal.is_committed(&self.state) => Err(self.stays(error)),
            (Err(error), Err(second)) => Err(anyhow!(
                "{error:#}; then {second:#}; the next run or boot settles what is left"
            )),
            (Ok(()), Err(error)) => {
                Err(error.context("the config is applied, but the next run must tidy up"))
            }
            (_, Ok(())) => Ok(()),
        }
    }

    /// `error`, for one that has left the files alone.
    pub fn stays(&self, error: anyhow::Error) -> anyhow::Error {
        match self.state.current().map(|old| old.generation.number) {
            Some(number) => anyhow!("{error:#}; the host stays at generation {number}"),
            None => anyhow!("{error:#}; the host's files stay as they were"),
        }
    }

    fn note_what_is_owed(&self, goal: &Goal, assessment: &Assessment, next: &mut State) {
        next.units = assessment.held_units.clone();
        next.users = assessment.users.ledger.clone();
        let owed = next.owed.get_or_insert_default();
        let changes = assessment.report.units.iter();
        owed.units = changes.map(|c| (c.unit.clone(), c.action)).collect();
        owed.reloads_unit_files |= (assessment.files.effects.keys()).any(|path| {
            path.as_str().starts_with("/etc/systemd/") || path.as_str().contains("/systemd/system/")
        });
        let keys = sysctls::keys(&goal.merged);
        for (key, value) in next.sysctls.extract_if(.., |key, _| !keys.contains(key)) {
            owed.sysctls.extend(value.map(|value| (key, value)));
        }
        for key in keys {
            let original = || {
                owed.sysctls
                    .remove(&key)
                    .or_else(|| self.system.sysctl(&key))
            };
            next.sysctls.entry(key.clone()).or_insert_with(original);
        }
    }

    pub fn keep_configs(&self, goal: &Goal) -> Result<()> {
        for config in goal.configs() {
            if self.directory.verified(&config.id()).is_none() {
                self.directory.prepare()?;
                self.directory.keep_bytes(&config.id(), config.tarball())?;
            }
        }
        Ok(())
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

    /// Does what is owed, and says what is unwell afterwards. One of the `vital` ends the waiting.
    pub fn activate(
        &mut self,
        goal: &Goal,
        assessment: &Assessment,
        checks: Checks,
        vital: &BTreeSet<String>,
    ) -> Vec<Health> {
        let Some(owed) = self.state.owed.clone().filter(|_| self.system.is_managed()) else {
            return Vec::new();
        };
        let mut problems = self.tell_systemd(&owed);
        let mut users = || {
            self.take_user_steps(&assessment.users.removals)?;
            if !self.state.users.is_empty() {
                let found = Accounts::read(self.directory.root, &goal.merged)?;
                self.state.users.settle(&goal.merged.users, &found);
            }
            anyhow::Ok(())
        };
        problems.extend(
            users()
                .err()
                .map(|e| health::problem("users", format!("fail: {e:#}"))),
        );

        if self.patience == Patience::Wait && !problems.iter().any(|p| vital.contains(&p.name)) {
            let is_touched = |name: &&UnitName| {
                (owed.units.get(*name)).is_some_and(|action| *action != UnitAction::Stop)
            };
            let was_well = |name: &&UnitName| {
                goal.merged.units.get(*name) == Some(&UnitState::Enabled)
                    && (assessment.found_units.get(*name)).is_some_and(|u| u.problem().is_none())
            };
            let others = goal.merged.units.keys().filter(|name| !is_touched(name));
            let watch = Watch {
                system: self.system,
                touched: owed.units.keys().filter(is_touched).cloned().collect(),
                bystanders: others.filter(was_well).cloned().collect(),
                checks,
                vital,
            };
            problems.extend(watch.problems());
        }
        self.masked(problems)
    }

    fn tell_systemd(&self, owed: &Owed) -> Vec<Health> {
        let system = self.system;
        let named = |actions: &[UnitAction]| -> BTreeSet<UnitName> {
            let units = owed.units.iter().filter(|(_, a)| actions.contains(a));
            units.map(|(unit, _)| unit.clone()).collect()
        };
        let mut problems = Vec::new();
        let mut note = |name: &str, verb: &str, done: Result<()>| {
            let why = |error| health::problem(name, format!("cannot {verb}: {error:#}"));
            problems.extend(done.err().map(why));
        };
        // Before the reload, systemd still knows how to stop a unit whose file has gone.
        for unit in &named(&[UnitAction::Stop]) {
            let stopped = system.command(UnitAction::Stop, &[unit], self.patience);
            note(unit.as_str(), "be stopped", stopped);
        }
        for (key, value) in &owed.sysctls {
            // The setting may have gone with its device, or be one that cannot be lowered.
            if system.sysctl(key).is_some_and(|now| now != *value) {
                note(key, "be set back", system.set_sysctl(key, value));
            }
        }
        if owed.reloads_unit_files {
            note("systemd", "reload its files", system.reload_unit_files());
        }
        let starting = named(&[UnitAction::Start, UnitAction::Restart]);
        if !starting.is_empty() {
            let found = system.units(&starting).ok();
            let order = found.as_ref().map(units::in_start_order);
            let order = order.unwrap_or_else(|| starting.iter().collect());
            // One refusal fails the call for all, so it is repeated for each to find whose it is.
            if (system.command(UnitAction::Restart, &order, self.patience)).is_err() {
                for unit in order {
                    let queued = system.command(UnitAction::Restart, &[unit], self.patience);
                    note(unit.as_str(), "be started", queued);
                }
            }
        }
        for unit in &named(&[UnitAction::Reload]) {
            let reloaded = system.command(UnitAction::Reload, &[unit], self.patience);
            let explain = |error| anyhow!("{error:#}\n{}", system.last_lines(unit).trim());
            note(unit.as_str(), "be reloaded", reloaded.map_err(explain));
        }
        problems
    }
}
