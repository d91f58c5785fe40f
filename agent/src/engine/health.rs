//! Whether units and checks are well: at one moment, or as they come up after a change.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::system::{Activity, System, Unit};
use crate::Health;
use crate::config::{Check, UnitName};

/// How long a unit must stay up to count as started.
const SETTLING: Duration = Duration::from_millis(1500);
const START_LIMIT: Duration = Duration::from_secs(300);
/// How long a unit that was not touched may be down because others were.
const BYSTANDER_LIMIT: Duration = Duration::from_secs(30);
const SINGLE_TRY_LIMIT: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_millis(200);

pub type Checks = BTreeMap<String, Check>;

pub fn check_name(name: &str) -> String {
    format!("check {name}")
}

pub fn try_once(system: &dyn System, checks: &Checks) -> Vec<Health> {
    let one = |(name, check): (&String, &Check)| {
        let limit = Duration::from_secs(check.timeout_seconds).min(SINGLE_TRY_LIMIT);
        let error = system.probe(&check.probe, limit).err();
        Health {
            name: check_name(name),
            problem: error.map(|error| format!("fails: {error:#}")),
        }
    };
    checks.iter().map(one).collect()
}

pub struct Watch<'a> {
    pub system: &'a dyn System,
    /// Just started, restarted or reloaded.
    pub touched: BTreeSet<UnitName>,
    /// Not touched, and well before.
    pub bystanders: BTreeSet<UnitName>,
    pub checks: Checks,
    /// The first problem of one of these ends the watch.
    pub vital: &'a BTreeSet<String>,
}

impl Watch<'_> {
    /// Waits until each unit and check has come up or failed, and gives those that failed.
    pub fn problems(mut self) -> Vec<Health> {
        let system = self.system;
        let started = system.uptime();
        let since = |then: Duration| system.uptime().saturating_sub(then);
        let mut all_up_at = None;
        let mut problems = Vec::new();
        loop {
            let units = match system.units(&(&self.touched | &self.bystanders)) {
                Ok(units) => units,
                Err(error) => return vec![problem("systemd", format!("fails: {error:#}"))],
            };
            let (mut is_starting, mut is_waiting) = (false, false);
            for (name, unit) in &units {
                let failure = if !self.touched.contains(name) {
                    let trouble = unit.problem();
                    is_waiting |= trouble.is_some();
                    // One that depends on a touched unit cannot recover before that is up.
                    trouble.filter(|_| all_up_at.is_some_and(|at| since(at) > BYSTANDER_LIMIT))
                } else if unit.activity == Activity::Changing && unit.restarts == 0 {
                    is_starting = true;
                    unit.problem().filter(|_| since(started) > START_LIMIT)
                } else {
                    let is_settled = all_up_at.is_some_and(|at| since(at) >= SETTLING);
                    is_waiting |= may_crash(name, unit) && !is_settled;
                    start_failure(unit)
                };
                if let Some(failure) = failure {
                    let lines = system.last_lines(name);
                    let why = format!("{failure}\n{}", lines.trim());
                    problems.push(problem(name.as_str(), why.trim_end().into()));
                    self.touched.remove(name);
                    self.bystanders.remove(name);
                }
            }
            let is_lost = |all: &[Health]| all.iter().any(|one| self.vital.contains(&one.name));
            // Until then, a check could be answered by a process that is about to go.
            if !is_starting && !is_lost(&problems) {
                let up_at = *all_up_at.get_or_insert_with(|| system.uptime());
                self.checks.retain(|name, check| {
                    let limit = Duration::from_secs(check.timeout_seconds);
                    let Err(error) = system.probe(&check.probe, limit) else {
                        return false;
                    };
                    let has_time = since(up_at) < limit;
                    let why = format!("does not pass in {} s: {error:#}", limit.as_secs());
                    problems.extend((!has_time).then(|| problem(&check_name(name), why)));
                    has_time
                });
            }
            if is_lost(&problems) || !is_starting && !is_waiting && self.checks.is_empty() {
                return problems;
            }
            system.sleep(INTERVAL);
        }
    }
}

fn may_crash(name: &UnitName, unit: &Unit) -> bool {
    name.as_str().ends_with(".service") && !unit.is_oneshot && unit.is_up()
}

fn start_failure(unit: &Unit) -> Option<String> {
    match unit.activity {
        Activity::Running | Activity::Changing if unit.restarts > 0 => Some("crashed".into()),
        // systemd forgets a job that went well, if nothing refers to its unit.
        Activity::Stopped if unit.is_oneshot => None,
        _ => unit.problem(),
    }
}

pub fn problem(name: &str, why: String) -> Health {
    Health {
        name: name.into(),
        problem: Some(why),
    }
}
