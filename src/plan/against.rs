//! Compares two versions of a project, as if every host held exactly the older one.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kbuild_agent::{Change, ChangeKind, Report, UnitAction, UnitChange};
use serde::Serialize;
use serde_json::Value;
use time::OffsetDateTime;

use super::causes::transition;
use super::diff::Differ;
use super::file::bare;
use super::goal::secrets_of;
use super::judge::{add_first_labels, add_node_patch, from_report, masked_text, obstacles};
use super::nodes::node_of;
use super::{Goal, HostPlan, Other, Plan, PoolGoal, Selection, Stack, strays};
use crate::cluster::{Cluster, Image, Pool};
use crate::dns::{self, wanted::Wanted};
use crate::lock::{self, Lock};
use crate::machines::stand_in;
use crate::node::{Entry, UnitState};
use crate::secrets::Secrets;

#[derive(Clone, Copy)]
pub struct Version<'a> {
    pub cluster: &'a Cluster,
    pub secrets: &'a Secrets,
    pub lock: Option<&'a Lock>,
}

/// With no `old`, everything is new.
pub fn compare(
    old: Option<Version>,
    new: Version,
    selection: &Selection,
    now: OffsetDateTime,
) -> Result<Plan> {
    let goals = Goal::all(new.cluster, new.secrets, selection, now)?;
    // Not narrowed by pool, since a host may have come from another.
    let same_hosts = Selection {
        pools: Vec::new(),
        ..selection.clone()
    };
    let before = old.map(|old| Goal::all(old.cluster, old.secrets, &same_hosts, now));
    let before = before.transpose()?.unwrap_or_default();
    let before: BTreeMap<_, _> = before.iter().map(|goal| (&goal.host.name, goal)).collect();

    let mut plan = Plan {
        warnings: obstacles(&goals),
        ..Plan::default()
    };
    let mut differ = Differ::default();
    for goal in &goals {
        let old = before.get(&goal.host.name).copied();
        plan.hosts.push(host(old, goal, &mut differ)?);
    }
    let before = old.map(|old| PoolGoal::all(old.cluster, old.secrets, selection, now));
    let before = before.transpose()?.unwrap_or_default();
    for goal in PoolGoal::all(new.cluster, new.secrets, selection, now)? {
        let old = before.iter().find(|old| old.name == goal.name);
        plan.warnings.extend(goal.obstacle());
        plan.pools
            .push(pulling_pool(old.map(|old| &old.stack), &goal, &mut differ)?);
    }
    if let Some(old) = old {
        let listed: BTreeSet<_> = new.cluster.hosts().map(|(_, host)| &host.name).collect();
        let gone = selection.hosts(old.cluster).into_iter();
        let gone = gone.filter(|(_, host)| !listed.contains(&host.name));
        let gone = gone.map(|(pool, host)| strays::host(old.cluster, new.cluster, pool, host));
        plan.removed = gone.collect();
    }
    plan.others = pools(old.map(|old| old.cluster), new.cluster, selection)?;
    plan.others.extend(images(old, new, selection)?);
    if new.cluster.dns.settings.updates.is_some() && selection.is_everything() {
        let old = old.filter(|old| old.cluster.dns.settings.updates.is_some());
        let old = old.map(|old| Wanted::of(old.cluster)).transpose()?;
        let changes = dns::changes::between(old.as_ref(), &Wanted::of(new.cluster)?);
        plan.others.push(Other {
            name: dns::PLAN_NAME.into(),
            causes: changes.iter().map(|it| it.describe()).collect(),
        });
    }
    if selection.holds_issuer(new.cluster) {
        plan.add_publication(&super::issuer::against(old, new)?);
    }
    // With one lock alone, every image would seem to differ.
    let is_locked = new.lock.is_some() && old.is_some_and(|old| old.lock.is_some());
    let objects = |it: Version| stand_in::objects(it.cluster, it.lock.filter(|_| is_locked));
    let before = old.map(objects).transpose()?.unwrap_or_default();
    plan.add_machine_edits(new.cluster, selection, &before, &objects(new)?);
    plan.others.retain(|other| !other.causes.is_empty());
    Ok(plan)
}

fn host(old: Option<&Goal>, new: &Goal, differ: &mut Differ) -> Result<HostPlan> {
    let mut plan = from_report(new, &report(old.map(|old| &old.stack), new)?, differ);
    let pool = &new.pool.name;
    let Some(old) = old else {
        plan.action = plan.action.max(super::Action::Write);
        plan.drains = false;
        plan.causes.insert(0, format!("new in pools.{pool}"));
        add_first_labels(&mut plan, new);
        return Ok(plan);
    };
    let place = |goal: &Goal| match goal.host.port {
        Some(port) => format!("{} port {port}", goal.host.address),
        None => goal.host.address.to_string(),
    };
    let moves = [
        (
            "pool".to_owned(),
            old.pool.name.to_string(),
            pool.to_string(),
        ),
        (
            format!("pools.{pool}.hosts.{}", new.host.name),
            place(old),
            place(new),
        ),
    ];
    for (key, from, to) in moves.into_iter().filter(|(_, from, to)| from != to) {
        plan.action = plan.action.max(super::Action::Write);
        plan.causes.insert(0, format!("{key} {from} → {to}"));
    }
    if new.pool.has_nodes() {
        add_node_patch(&mut plan, new, &node_of(old.pool));
    }
    Ok(plan)
}

fn pulling_pool(old: Option<&Stack>, new: &Stack, differ: &mut Differ) -> Result<HostPlan> {
    let mut plan = from_report(new, &report(old, new)?, differ);
    plan.drains &= old.is_some();
    if new.pool.has_nodes() {
        let node = old.map(|old| node_of(old.pool)).unwrap_or_default();
        add_node_patch(&mut plan, new, &node);
    }
    Ok(plan)
}

/// What the agent of a host that holds `old` would say of `new`.
pub(super) fn report(old: Option<&Stack>, new: &Stack) -> Result<Report> {
    let mut report = Report::idle(new.config(), new.host_config());
    if old.is_some_and(|old| old.ids() == new.ids()) {
        return Ok(report);
    }
    report.is_new_generation = old.is_some();
    report.recorded_inputs = old.map(Stack::inputs).unwrap_or_default();

    let mut acts: BTreeMap<&str, (UnitAction, Vec<String>)> = BTreeMap::new();
    let entries = old.map(Stack::entries).unwrap_or_default();
    for (path, from, to) in pairs(entries, new.entries()) {
        let is_renewed = |name| old.is_some_and(|old| old.version(name) != new.version(name));
        let has_new_secret = to.is_some_and(|entry| secrets_of(entry).any(is_renewed));
        let (Some(change), Some(entry)) = (change(path, from, to, has_new_secret), to.or(from))
        else {
            continue;
        };
        report.changes.push(change);
        report.needs_drain |= entry.drain;
        let reloads = entry.reload.iter().map(|unit| (unit, UnitAction::Reload));
        let restarts = entry.restart.iter().map(|unit| (unit, UnitAction::Restart));
        for (unit, action) in reloads.chain(restarts) {
            let (strongest, paths) = acts.entry(unit).or_insert((action, Vec::new()));
            *strongest = action.max(*strongest);
            paths.push(path.to_owned());
        }
    }
    let units = old.map(Stack::units);
    for (unit, from, to) in pairs(units.unwrap_or_default(), new.units()) {
        let action = match (from, to) {
            _ if from == to => continue,
            (_, Some(UnitState::Enabled)) => UnitAction::Start,
            (Some(UnitState::Enabled), _) | (_, None | Some(UnitState::Masked)) => UnitAction::Stop,
            (_, Some(UnitState::Present)) => continue,
        };
        acts.entry(unit).or_insert((action, Vec::new())).0 = action;
    }
    for (unit, (action, paths)) in acts {
        report.units.push(UnitChange {
            unit: unit.to_owned().try_into()?,
            action,
            paths,
            is_drift: false,
        });
    }
    let users = old.map(Stack::users);
    for (user, from, to) in pairs(users.unwrap_or_default(), new.users()) {
        report
            .users
            .extend(verb(from, to).map(|verb| format!("{verb} user {user}")));
    }
    Ok(report)
}

fn change(
    path: &str,
    old: Option<&Entry>,
    new: Option<&Entry>,
    has_new_secret: bool,
) -> Option<Change> {
    let mut details = Vec::new();
    let kind = match (old, new) {
        (Some(old), Some(new)) => {
            if old.content != new.content || has_new_secret {
                details.push("content".to_owned());
            }
            if old.mode != new.mode {
                let (from, to) = (old.mode.bits(), new.mode.bits());
                details.push(format!("mode {from:04o} → {to:04o}"));
            }
            if old.owner != new.owner {
                let owner = |entry: &Entry| format!("{}:{}", entry.owner.user, entry.owner.group);
                details.push(format!("owner {} → {}", owner(old), owner(new)));
            }
            details.first().map(|_| ChangeKind::Change)?
        }
        (None, _) => ChangeKind::Add,
        (_, None) => ChangeKind::Remove,
    };
    let shown = old.filter(|old| secrets_of(old).next().is_none());
    Some(Change {
        path: path.to_owned(),
        kind,
        details,
        is_drift: false,
        old_text: shown.and_then(masked_text),
        unit: None,
    })
}

fn pools(old: Option<&Cluster>, new: &Cluster, selection: &Selection) -> Result<Vec<Other>> {
    let old = old.into_iter().flat_map(|old| &old.pools).collect();
    let mut others = Vec::new();
    for (name, from, to) in pairs(old, new.pools.iter().collect()) {
        // Labels, taints and what a controller is told are among each host's causes.
        let settings = |pool: &Pool| Pool {
            labels: BTreeMap::new(),
            taints: BTreeSet::new(),
            managed: None,
            placement: pool.placement.clone().filter(|_| pool.managed.is_none()),
            ..bare(pool)
        };
        if selection.holds_pool(name) {
            let key = format!("pools.{name}");
            others.push(Other {
                name: format!("pool/{name}"),
                causes: fields(&key, from.map(settings), to.map(settings))?,
            });
        }
    }
    Ok(others)
}

fn images(old: Option<Version>, new: Version, selection: &Selection) -> Result<Vec<Other>> {
    let hosts = selection.hosts(new.cluster);
    let pools = (hosts.iter().map(|(pool, _)| *pool)).chain(selection.pulling_pools(new.cluster));
    let in_use: BTreeSet<_> = pools.flat_map(|pool| &pool.image).collect();
    let locks = old.and_then(|old| old.lock).zip(new.lock);
    let pins = locks
        .map(|(old, new)| lock::between(old, new))
        .unwrap_or_default();

    let before = old.iter().flat_map(|old| &old.cluster.images).collect();
    let mut others = Vec::new();
    for (name, from, to) in pairs(before, new.cluster.images.iter().collect()) {
        if !selection.is_everything() && !in_use.contains(name) {
            continue;
        }
        let (key, name) = (format!("images.{name}"), format!("image/{name}"));
        let settings = |image: &Image| Image {
            files: BTreeMap::new(),
            url_files: BTreeMap::new(),
            ..image.clone()
        };
        let mut causes = fields(&key, from.map(settings), to.map(settings))?;
        if let Some((from, to)) = from.zip(to) {
            for (path, from, to) in pairs(from.files.iter().collect(), to.files.iter().collect()) {
                let held = |file: &crate::cluster::File| {
                    (file.content.clone(), file.mode, file.owner.clone())
                };
                let verb = verb(from.map(held), to.map(held));
                causes.extend(verb.map(|verb| format!("{verb} {key}.files.\"{path}\"")));
            }
            let fetched = pairs(
                from.url_files.iter().collect(),
                to.url_files.iter().collect(),
            );
            for (path, from, to) in fetched {
                let held = |file: &crate::cluster::UrlFile| {
                    (file.download.sha256, file.mode, file.owner.clone())
                };
                let verb = verb(from.map(held), to.map(held));
                causes.extend(verb.map(|verb| format!("{verb} {key}.files.\"{path}\"")));
            }
            let is_agent = |pin: &lock::Change| pin.input == "agent" && pin.name == to.arch.name();
            let is_program = |pin: &lock::Change| {
                let is_own =
                    to.kubernetes.is_some() && pin.input == lock::Product::Kubernetes.name();
                (lock::Product::of(to).iter()).any(|it| it.name() == pin.input)
                    && !is_own
                    && pin.name == to.arch.name()
            };
            for pin in pins
                .iter()
                .filter(|pin| pin.input == name || is_agent(pin) || is_program(pin))
            {
                let input = if pin.input == name {
                    &pin.name
                } else {
                    &pin.input
                };
                let change = transition(pin.from.as_deref(), pin.to.as_deref());
                causes.push(format!("kbuild.lock: {input} {change}"));
            }
        }
        others.push(Other { name, causes });
    }
    Ok(others)
}

/// Each field of a table that differs. Of a list, only what came and went is named.
fn fields<T: Serialize>(key: &str, old: Option<T>, new: Option<T>) -> Result<Vec<String>> {
    let (old, new) = match (old, new) {
        (Some(old), Some(new)) => (serde_json::to_value(old)?, serde_json::to_value(new)?),
        (None, _) => return Ok(vec![format!("{key} is new")]),
        (_, None) => return Ok(vec![format!("{key} has left the spec")]),
    };
    let mut causes = Vec::new();
    // A table that is not there is left out, on either side.
    let names = [&old, &new].into_iter().filter_map(Value::as_object);
    for field in BTreeSet::from_iter(names.flat_map(|table| table.keys())) {
        let (from, to) = (&old[field], &new[field]);
        if from == to {
            continue;
        }
        let mut news = Vec::new();
        if let (Value::Array(from), Value::Array(to)) = (from, to) {
            for (these, others, word) in [(to, from, "added"), (from, to, "removed")] {
                let only = these.iter().filter(|item| !others.contains(item));
                news.extend(only.filter_map(text).map(|item| format!("{item} {word}")));
            }
        }
        if news.is_empty() {
            news.push(transition(text(from).as_deref(), text(to).as_deref()));
        }
        causes.push(format!("{key}.{field} {}", news.join(", ")));
    }
    Ok(causes)
}

fn text(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        Value::Object(parts) => Some(Vec::from_iter(parts.values().filter_map(text)).join(" ")),
        other => Some(other.to_string()),
    }
}

fn verb<T: PartialEq>(old: Option<T>, new: Option<T>) -> Option<&'static str> {
    match (&old, &new) {
        _ if old == new => None,
        (None, _) => Some("add"),
        (_, None) => Some("remove"),
        _ => Some("change"),
    }
}

/// Every key of either map, with its value in each.
fn pairs<K: Ord + Copy, V: Copy>(
    old: BTreeMap<K, V>,
    new: BTreeMap<K, V>,
) -> impl Iterator<Item = (K, Option<V>, Option<V>)> {
    let keys: BTreeSet<K> = old.keys().chain(new.keys()).copied().collect();
    (keys.into_iter()).map(move |key| (key, old.get(&key).copied(), new.get(&key).copied()))
}
