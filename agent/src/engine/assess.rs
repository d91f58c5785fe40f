//! Looks at the node, and works out all that a goal calls for. Writes nothing.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use kbuild_store::Digest;

use super::accounts::{Accounts, Owners};
use super::goal::Goal;
use super::item::{Ids, Item, Place};
use super::plan::{self, Plan};
use super::run::Run;
use super::secrets::Secrets;
use super::survey::{self, Contents, Site, Survey};
use super::system::Units;
use super::units::{HeldUnits, Situation};
use super::users::{self, UserPlan};
use super::{health, links};
use crate::config::{Layer, UnitState};
use crate::{Change, ChangeKind, Report};

const MAX_TEXT_BYTES: u64 = 256 << 10;
const MAX_TOTAL_TEXT_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// To layers that someone has asked for. Anything amiss is a reason to refuse.
    Forward,
    /// To the generation in force. The files are put right whatever else is amiss.
    Stay,
    /// Likewise, to an earlier generation.
    Back,
}

pub struct Assessment {
    pub report: Report,
    pub files: Plan,
    pub contents: Contents,
    pub users: UserPlan,
    pub found_units: Units,
    pub held_units: HeldUnits,
}

impl Run<'_> {
    pub fn assess(&self, goal: &Goal, secrets: &Secrets, to: Direction) -> Result<Assessment> {
        let (root, state) = (self.directory.root, &self.state);
        let is_managed = self.system.is_managed();
        let is_lenient = to != Direction::Forward;
        let mut layer = goal.merged.clone();
        let links = links::add(&mut layer, &self.directory, &state.ledger)?;
        let accounts = Accounts::read(root, &layer)?;
        let users = match is_managed.then(|| users::plan(&layer.users, &state.users, &accounts)) {
            Some(Err(error)) if !is_lenient => return Err(error),
            Some(Ok(plan)) => plan,
            _ => UserPlan {
                ledger: state.users.clone(),
                ..UserPlan::default()
            },
        };
        let owners = Owners {
            accounts: &accounts,
            layer: &layer,
            own: root.own_ids,
            unmade: if is_managed {
                Ids::UNMADE
            } else {
                root.own_ids
            },
            is_lenient,
        };
        let mut survey = survey::survey(&self.directory, &state.ledger, &owners, secrets)?;
        let files = plan::plan(&survey, to == Direction::Back)?;

        let owed = state.owed.clone().unwrap_or_default().units;
        let situation = Situation {
            wanted: &layer.units,
            held: &state.units,
            files: &files,
            owed: &owed,
        };
        let found_units = match is_managed.then(|| self.system.units(&situation.names())) {
            Some(Err(error)) if !is_lenient => return Err(error),
            found => found.and_then(Result::ok).unwrap_or_default(),
        };
        let units = situation.plan(&found_units);

        let (config, host_config) = goal.ids();
        let current = state.current();
        let is_new_generation = to == Direction::Forward
            && current.map_or(!layer.is_empty(), |current| !goal.is(current));
        let number = current.map(|current| current.generation.number);
        let steps = users.steps.iter().chain(&users.removals);
        let mut report = Report {
            generation: is_new_generation.then(|| state.next_number()).or(number),
            is_new_generation,
            was_interrupted: self.is_unsettled() || state.pending.is_some(),
            changes: self.described(&files, &survey),
            users: steps.map(ToString::to_string).collect(),
            needs_drain: files.effects.values().any(|effects| effects.drain),
            failed_before: (state.failure.clone()).filter(|failed| {
                is_new_generation && (failed.config, failed.host_config) == goal.ids()
            }),
            ..Report::idle(config, host_config)
        };
        let link_of = |change: &Change| links.get(change.path.as_str()).cloned();
        for change in &mut report.changes {
            change.unit = link_of(change);
        }
        (report.units, report.skipped) = match is_managed {
            true => (units.changes, units.skipped),
            false => (Vec::new(), skipped(&layer, &files)),
        };
        // Units are left out: they follow from the rest, or are down for reasons that come and go.
        let reviewed = (goal.ids(), number, &report.changes, &report.users);
        report.fingerprint = Digest::of(&serde_json::to_vec(&reviewed)?);
        Ok(Assessment {
            report,
            contents: std::mem::take(&mut survey.contents),
            files,
            users,
            found_units,
            held_units: units.held,
        })
    }

    fn described(&self, files: &Plan, survey: &Survey) -> Vec<Change> {
        let sites = survey.sites.iter();
        let sites: BTreeMap<_, _> = sites.map(|(at, s)| (s.name.as_str(), (at, s))).collect();
        let mut room = MAX_TOTAL_TEXT_BYTES;
        let mut changes = files.changes.clone();
        for change in &mut changes {
            if change.kind == ChangeKind::Remove || change.details.iter().any(|d| d == "content") {
                let site = sites.get(change.path.as_str());
                let text = site.and_then(|(path, site)| self.public_text(path, site));
                change.old_text = text.filter(|text| text.len() <= room);
                room -= change.old_text.as_ref().map_or(0, String::len);
            }
        }
        changes
    }

    /// The file's text, if any user of the node could read it and no secret has been in it.
    fn public_text(&self, path: &Path, site: &Site) -> Option<String> {
        let root = self.directory.root;
        let is_public = |item: &Item| match item {
            Item::File { mode, content, .. } => {
                mode.bits() & 0o004 != 0 && content.size <= MAX_TEXT_BYTES
            }
            Item::Symlink { .. } => true,
        };
        let is_open = |directory: &Path| {
            let metadata = root.directory(directory).and_then(|file| file.metadata());
            directory.parent().is_none() || metadata.is_ok_and(|found| found.mode() & 0o001 != 0)
        };
        let Place::Item(found) = &site.found else {
            return None;
        };
        let applied = site.owned.as_ref().map(|owned| &owned.applied);
        let mut versions = [Some(found), site.wanted.as_ref(), applied]
            .into_iter()
            .flatten();
        if site.is_secret || !versions.all(is_public) || !path.ancestors().skip(1).all(is_open) {
            return None;
        }
        let text = String::from_utf8(root.read(path).ok()??).ok();
        text.filter(|text| !text.contains('\0'))
    }
}

fn skipped(layer: &Layer, files: &Plan) -> Vec<String> {
    let mut all = std::collections::BTreeSet::new();
    for effects in files.effects.values() {
        all.extend(effects.restart.iter().map(|unit| format!("restart {unit}")));
        all.extend(effects.reload.iter().map(|unit| format!("reload {unit}")));
    }
    let enabled = (layer.units.iter()).filter(|(_, state)| **state == UnitState::Enabled);
    all.extend(enabled.map(|(unit, _)| format!("start {unit}")));
    all.extend(layer.users.keys().map(|name| format!("user {name}")));
    all.extend(layer.checks.keys().map(|name| health::check_name(name)));
    all.into_iter().collect()
}
