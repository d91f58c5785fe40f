//! Words for why something changes: a spec key, an input, a secret's name, or drift.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use kbuild_agent::{Change, ChangeKind, Report, UnitAction, UnitChange};

use super::Stack;
use super::goal::{Record, RecordedFile, secrets_of};
use crate::node::Entry;
use crate::pki::Reason;
use crate::secrets::Name;
use crate::words::some_of;

const LONGEST_VALUE: usize = 120;

/// Units first, each with what it acts for, and then the changes that no unit acts on.
pub(super) fn of(goal: &Stack, report: &Report) -> Vec<String> {
    let record = Record::parse(&report.recorded_inputs);
    let whys = report.changes.iter().map(|change| {
        let reasons = reasons(goal, record.as_ref(), change);
        (change.path.as_str(), (change, reasons))
    });
    let whys: BTreeMap<_, _> = whys.collect();

    let mut causes = Vec::new();
    if report.was_interrupted {
        causes.push("settle an earlier run that was cut short or never confirmed".into());
    }
    let mut told = BTreeSet::new();
    for unit in &report.units {
        let (subject, before) = (subject(unit), causes.len());
        for (change, reasons) in unit.paths.iter().filter_map(|path| whys.get(path.as_str())) {
            // A unit that starts has no past to explain, and its files are listed below.
            if unit.action == UnitAction::Start && change.kind == ChangeKind::Add {
                continue;
            }
            told.insert(&change.path);
            if reasons.is_empty() {
                causes.push(format!("{subject}: {change}"));
            }
            causes.extend(reasons.iter().map(|why| format!("{subject}: {why}")));
        }
        if causes.len() == before {
            causes.push(match (unit.is_drift, unit.action) {
                (true, _) => format!("{subject}: drift on the host"),
                (false, UnitAction::Stop) => format!("{subject}: no longer enabled in the spec"),
                (false, _) => subject,
            });
        }
    }
    let has_acted = |unit| report.units.iter().any(|acting| &acting.unit == unit);
    for (change, reasons) in whys.values() {
        if told.contains(&change.path) || change.unit.as_ref().is_some_and(has_acted) {
            continue;
        }
        if reasons.is_empty() {
            causes.push(change.to_string());
        }
        causes.extend(reasons.iter().map(|why| format!("{change}: {why}")));
    }
    causes.extend(report.users.iter().cloned());
    if report.is_new_generation && causes.is_empty() {
        let config = report.config.short();
        causes.push(format!("record config {config}, which changes no file"));
    }
    let mut seen = HashSet::new();
    causes.retain(|cause| seen.insert(cause.clone()));
    causes
}

/// "110 → 200".
pub(super) fn transition(old: Option<&str>, new: Option<&str>) -> String {
    let shown = |value: Option<&str>| match value {
        None => "(unset)".to_owned(),
        Some("") => "\"\"".to_owned(),
        Some(value) => {
            let line = value.lines().next().unwrap_or_default();
            let start: String = line.chars().take(LONGEST_VALUE).collect();
            let cut = if start == value { "" } else { "…" };
            format!("{start}{cut}")
        }
    };
    format!("{} → {}", shown(old), shown(new))
}

fn subject(change: &UnitChange) -> String {
    let unit = change.unit.to_string();
    let name = unit.strip_suffix(".service").unwrap_or(&unit);
    format!("{name} {}s", change.action)
}

/// Empty where the change itself says all that is known, as drift does.
fn reasons(goal: &Stack, record: Option<&Record>, change: &Change) -> Vec<String> {
    if change.is_drift {
        return Vec::new();
    }
    let old = record.and_then(|record| record.files.get(&change.path));
    let Some(entry) = goal.entry(&change.path) else {
        return vec![match old.filter(|old| !old.origin.is_empty()) {
            Some(old) => format!("{} has left the spec", old.origin),
            None => format!("no longer in pools.{}", goal.pool.name),
        }];
    };
    let mut reasons = old.map_or_else(Vec::new, |old| changed_inputs(old, entry));
    // A certificate holds no secret, but has the name of one as its origin.
    if let Ok(name) = entry.origin.parse::<Name>() {
        let is_anew = change.kind == ChangeKind::Change && change.details == ["content"];
        let label = label(goal, &name);
        reasons.push(match due(goal, &name) {
            Some(reason) => format!("{label}: {reason}"),
            None if is_anew => format!("{label} was issued anew"),
            None => label,
        });
        return reasons;
    }
    reasons.extend(secrets_of(entry).filter_map(|name| secret(goal, name, old)));
    let is_new = old.is_none_or(|old| old.origin != entry.origin);
    let has_only_content = change.details.iter().all(|detail| detail == "content");
    let is_unexplained = reasons.is_empty() || is_new || !has_only_content;
    if is_unexplained && !entry.origin.is_empty() {
        reasons.insert(0, entry.origin.clone());
    }
    reasons
}

fn changed_inputs(old: &RecordedFile, entry: &Entry) -> Vec<String> {
    let names: BTreeSet<_> = old.inputs.keys().chain(entry.inputs.keys()).collect();
    let change = |name: &String| {
        let (old, new) = (old.inputs.get(name), entry.inputs.get(name));
        let [from, to] = [old, new].map(|input| input.map(|input| input.value.as_str()));
        let mut keys = new.into_iter().chain(old).map(|input| &input.key);
        let key = keys.find(|key| !key.is_empty()).unwrap_or(name);
        (from != to).then(|| format!("{key} {}", transition(from, to)))
    };
    names.into_iter().filter_map(change).collect()
}

/// The host's name is left out, so that hosts share the cause.
fn label(goal: &Stack, name: &Name) -> String {
    let own = name.as_str().strip_suffix(&format!("/{}", goal.name));
    match (name.for_user(), own) {
        (Some(name), _) => format!("secret {name}"),
        (None, Some(kind)) if kind.contains('/') => format!("this host's {kind}"),
        (None, _) => name.to_string(),
    }
}

fn due<'a>(goal: &'a Stack, name: &Name) -> Option<&'a Reason> {
    goal.due.get(name).filter(|due| due.calls_for_issuing())
}

fn secret(goal: &Stack, name: &Name, old: Option<&RecordedFile>) -> Option<String> {
    let label = label(goal, name);
    if let Some(reason) = due(goal, name) {
        return Some(format!("{label}: {reason}"));
    }
    if goal.layers().any(|layer| layer.unset.contains(name)) {
        return Some(format!("{label}: not set yet"));
    }
    let before = old?.secrets.get(name);
    let news = match (before, name.for_user()) {
        (None, _) => "is new here",
        (Some(_), Some(_)) => "has a new value",
        (Some(_), None) => "was issued anew",
    };
    (before != goal.version(name)).then(|| format!("{label} {news}"))
}

/// "a, b and 3 more".
pub(super) fn few(names: &[&str]) -> String {
    some_of(names.iter().copied(), 5)
}
