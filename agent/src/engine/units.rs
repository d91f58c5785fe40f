//! From what changes and how the units are, to what systemd must be told. Pure.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::links::UNIT_DIRECTORY;
use super::plan::Plan;
use super::system::{Activity, Unit, Units};
use crate::config::{UnitName, UnitState};
use crate::{ChangeKind, UnitAction, UnitChange};

/// A unit that the generation in force names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HeldUnit {
    state: UnitState,
    /// It ran before kbuild named it, as sshd does, so letting go of it must not stop it.
    was_running: bool,
}

pub type HeldUnits = BTreeMap<UnitName, HeldUnit>;
pub type Actions = BTreeMap<UnitName, UnitAction>;

pub struct Situation<'a> {
    pub wanted: &'a BTreeMap<UnitName, UnitState>,
    pub held: &'a HeldUnits,
    pub files: &'a Plan,
    /// What an earlier run decided on, and may not have done.
    pub owed: &'a Actions,
}

#[derive(Default)]
pub struct UnitPlan {
    pub changes: Vec<UnitChange>,
    pub held: HeldUnits,
    pub skipped: Vec<String>,
}

/// What the changed paths ask of one unit.
#[derive(Default)]
struct Call {
    action: Option<UnitAction>,
    paths: Vec<String>,
}

impl Situation<'_> {
    /// All the units that matter.
    pub fn names(&self) -> BTreeSet<UnitName> {
        let named = self.wanted.keys().chain(self.held.keys());
        let named = named.chain(self.owed.keys()).cloned();
        let all = named.chain(self.calls().into_keys());
        // A template never runs; its instances do.
        all.filter(|name| !name.is_template()).collect()
    }

    fn calls(&self) -> BTreeMap<UnitName, Call> {
        let mut calls = BTreeMap::<_, Call>::new();
        for (path, effects) in &self.files.effects {
            let named = effects.restart.union(&effects.reload);
            for name in named {
                let action = match effects.restart.contains(name) {
                    true => UnitAction::Restart,
                    false => UnitAction::Reload,
                };
                let known = self.wanted.keys();
                let instances = known.filter(|unit| unit.template().as_ref() == Some(name));
                for unit in instances.chain([name]) {
                    let call = calls.entry(unit.clone()).or_default();
                    call.action = call.action.max(Some(action));
                    call.paths.push(path.to_string());
                }
            }
        }
        calls
    }

    pub fn plan(&self, found: &Units) -> UnitPlan {
        let mut plan = UnitPlan::default();
        let mut calls = self.calls();
        for name in self.names() {
            let unit = found.get(&name).cloned().unwrap_or_default();
            let Call { action, paths } = calls.remove(&name).unwrap_or_default();
            let (wanted, held) = (self.wanted.get(&name), self.held.get(&name));
            if let Some(&state) = wanted {
                let is_new = self.owed.get(&name) != Some(&UnitAction::Stop);
                let was_running = held.map_or(is_new && unit.is_up(), |held| held.was_running);
                let held = HeldUnit { state, was_running };
                plan.held.insert(name.clone(), held);
            }
            match (self.decide(&name, &unit, action), action, &unit.activity) {
                (Some(action), ..) => plan.changes.push(UnitChange {
                    is_drift: paths.is_empty() && wanted == held.map(|held| &held.state),
                    unit: name,
                    action,
                    paths,
                }),
                (None, Some(action), Activity::Unusable(why)) if wanted.is_none() => {
                    plan.skipped.push(format!("{action} {name}: it {why}"));
                }
                _ => {}
            }
        }
        plan
    }

    fn decide(&self, name: &UnitName, unit: &Unit, call: Option<UnitAction>) -> Option<UnitAction> {
        use UnitAction::{Restart, Start, Stop};

        let has_failed = matches!(unit.activity, Activity::Failed(_));
        let stop = (unit.is_up() || has_failed).then_some(Stop);
        let owed = self.owed.get(name).copied();
        let call = call.max(
            owed.filter(|owed| *owed != Stop)
                .map(|owed| owed.min(Restart)),
        );
        let if_up = call.filter(|_| unit.is_up());
        match (self.wanted.get(name), self.held.get(name)) {
            (Some(UnitState::Masked), _) => stop,
            (Some(UnitState::Present), _) => if_up,
            (Some(UnitState::Enabled), held) => match unit.activity {
                Activity::Running | Activity::Changing => call,
                Activity::Finished if held.is_some_and(|h| h.state == UnitState::Enabled) => {
                    call.map(|_| Restart)
                }
                _ => Some(Start),
            },
            (None, _) if owed == Some(Stop) || self.loses_its_file(name) => stop,
            (None, Some(held)) if held.state == UnitState::Enabled && !held.was_running => stop,
            (None, Some(held)) if held.state == UnitState::Masked => {
                held.was_running.then_some(Start)
            }
            (None, _) if unit.is_up() => if_up,
            (None, _) if matches!(unit.activity, Activity::Unusable(_)) => None,
            // A unit that is not kbuild's stays stopped, unless kbuild may have brought it down.
            (None, held) => {
                let is_job = unit.is_oneshot && held.is_none();
                call.filter(|_| has_failed || is_job || owed.is_some())
                    .map(|_| Restart)
            }
        }
    }

    /// Whether a unit that only the config brought goes with it.
    fn loses_its_file(&self, name: &UnitName) -> bool {
        let is_theirs = self.held.get(name).is_none_or(|held| held.was_running);
        let path = format!("{UNIT_DIRECTORY}/{name}");
        let mut changes = self.files.changes.iter();
        !is_theirs && changes.any(|change| change.kind == ChangeKind::Remove && change.path == path)
    }
}

/// systemd orders only the jobs that it has been given, and takes them one at a time.
pub fn in_start_order(units: &Units) -> Vec<&UnitName> {
    let mut waiting: Vec<_> = units.iter().collect();
    waiting.sort_by_key(|(_, unit)| !unit.is_early);
    let mut order = Vec::new();
    while !waiting.is_empty() {
        let is_free = |unit: &Unit| {
            waiting
                .iter()
                .all(|(n, _)| !unit.after.contains(n.as_str()))
        };
        let next = waiting.iter().position(|(_, unit)| is_free(unit));
        order.push(waiting.remove(next.unwrap_or(0)).0);
    }
    order
}
