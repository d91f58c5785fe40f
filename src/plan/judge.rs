//! From goals and a survey to a plan.

use std::collections::BTreeSet;
use std::sync::Arc;

use kbuild_agent::{Change, ChangeKind, Report, UnitAction};

use super::causes::{self, few};
use super::diff::{Differ, SIZE_LIMIT};
use super::{
    Action, Answer, Goal, HostPlan, NodeState, Nodes, Plan, Stack, Survey, issuer, members,
    node_patch, strays,
};
use crate::cluster::Cluster;
use crate::node::Entry;
use crate::puppet::service;

impl Plan {
    pub fn new(cluster: &Cluster, goals: &[Goal], survey: &Survey) -> Self {
        let mut differ = Differ::default();
        let hosts = goals.iter().map(|goal| judge(goal, survey, &mut differ));
        let mut hosts: Vec<_> = hosts.collect();
        members::add_causes(cluster, &survey.membership, &mut hosts);
        let mut warnings = warnings(goals, &hosts, survey);
        warnings.extend(members::warning(&survey.membership));
        warnings.extend(super::logins::warning(cluster, goals, survey));
        warnings.extend(issuer::overtakes(cluster, goals, survey));
        Self {
            warnings,
            removed: strays::find(cluster, survey),
            hosts,
            ..Self::default()
        }
    }
}

fn judge(goal: &Goal, survey: &Survey, differ: &mut Differ) -> HostPlan {
    let failed = |action, why: &str| HostPlan {
        action,
        causes: vec![why.to_owned()],
        error: Some(why.to_owned()),
        ..HostPlan::idle(goal.pool, goal.name)
    };
    let reached = match survey.hosts.get(&goal.host.name) {
        Some(Answer::Reached(reached)) => reached,
        Some(Answer::Failed(why)) => return failed(Action::Write, why),
        Some(Answer::Unreachable(why)) => return failed(Action::Unreachable, why),
        None => return failed(Action::Unreachable, "it gave no answer"),
    };
    let report = match &reached.report {
        Ok(report) => report,
        Err(why) => return failed(Action::Write, why),
    };
    if (report.config, report.host_config) != (goal.config(), goal.host_config()) {
        return failed(Action::Write, "the agent's answer is about another config");
    }
    if goal.pool.puppet.is_some() && report.skipped.iter().any(|it| service::is_named(it)) {
        return failed(Action::Write, service::NEEDS_SYSTEMD);
    }
    let mut plan = from_report(goal, report, differ);
    let current = reached.status.current.as_ref();
    let behind = current.and_then(|current| survey.checkout.staleness(&current.origin));
    plan.stale = behind.or(plan.stale);
    let node = survey.node(&goal.host.name);
    plan.drains &= survey.may_run_pods(&goal.host.name);
    match node.filter(|_| goal.pool.has_nodes()) {
        Some(node) => add_node_patch(&mut plan, goal, node),
        None if current.is_none() => add_first_labels(&mut plan, goal),
        None => {}
    }
    plan
}

pub(super) fn from_report(goal: &Stack, report: &Report, differ: &mut Differ) -> HostPlan {
    let idle = HostPlan {
        fingerprint: Some(report.fingerprint),
        ..HostPlan::idle(goal.pool, goal.name)
    };
    if report.is_idle() {
        return idle;
    }
    let acting = |actions: &'static [UnitAction]| {
        (report.units.iter()).filter(move |unit| actions.contains(&unit.action))
    };
    let restarts = acting(&[UnitAction::Start, UnitAction::Restart]);
    let restarts: Vec<_> = restarts.map(|change| change.unit.to_string()).collect();
    let is_gentle = restarts.is_empty() && acting(&[UnitAction::Stop]).next().is_none();
    let diffs = report.changes.iter();
    let without_text = |change: &Change| Change {
        old_text: None,
        ..change.clone()
    };
    HostPlan {
        action: if is_gentle {
            Action::Write
        } else {
            Action::Restart
        },
        causes: causes::of(goal, report),
        drains: report.needs_drain && goal.pool.has_nodes(),
        restarts,
        changes: report.changes.iter().map(without_text).collect(),
        diffs: diffs
            .filter_map(|change| diff(goal, change, differ))
            .collect(),
        failed_before: (report.failed_before.as_ref()).map(|failure| failure.why.clone()),
        stale: issuer::voids_tokens(goal, report).or_else(|| members::leaves_data(goal, report)),
        needs_apply: true,
        ..idle
    }
}

pub(super) fn add_uncordon(plan: &mut HostPlan, node: &NodeState) {
    if node.is_cordoned_by_kbuild() {
        plan.add_cause("uncordon: a rollout left it cordoned");
    }
}

pub(super) fn add_node_patch(plan: &mut HostPlan, goal: &Stack, node: &NodeState) {
    add_uncordon(plan, node);
    plan.node_patch = node_patch(goal.pool, node);
    if let Some(patch) = &plan.node_patch {
        plan.action = plan.action.max(Action::Write);
        plan.causes.extend(patch.causes.iter().cloned());
    }
}

/// A new host's Node gets them once it has registered, so there is no patch yet.
pub(super) fn add_first_labels(plan: &mut HostPlan, goal: &Goal) {
    if plan.needs_apply && goal.pool.has_nodes() {
        let patch = node_patch(goal.pool, &NodeState::default());
        plan.causes
            .extend(patch.into_iter().flat_map(|patch| patch.causes));
    }
}

fn diff(goal: &Stack, change: &Change, differ: &mut Differ) -> Option<Arc<str>> {
    let old = change.old_text.as_deref();
    let new = match change.kind {
        ChangeKind::Restore => return None,
        ChangeKind::Remove => None,
        // The whole text of all that a role brings would bury what the user wrote.
        ChangeKind::Add if goal.entry(&change.path)?.origin.is_empty() => return None,
        ChangeKind::Add => Some(masked_text(goal.entry(&change.path)?)?),
        // Without the old text, a diff would pass every line off as new.
        ChangeKind::Change | ChangeKind::TakeOver => {
            Some(old.and(masked_text(goal.entry(&change.path)?))?)
        }
    };
    // A value that is moving from a file's text into a secret is still in the old text.
    let body = goal
        .entry(&change.path)
        .and_then(|entry| entry.content.body());
    if old.is_some() && body.is_some_and(|body| !body.secrets.is_empty()) {
        return None;
    }
    differ.diff(&change.path, old, new.as_deref())
}

/// A file's text, with each secret's name in place of its value. A file that has no secret and is
/// yet hidden from other users may hold one in its text, and is not shown.
pub(super) fn masked_text(entry: &Entry) -> Option<String> {
    let body = entry.content.body()?;
    let is_hidden = entry.mode.bits() & 0o004 == 0 && body.secrets.is_empty();
    if is_hidden || body.bytes.len() > SIZE_LIMIT {
        return None;
    }
    if body.bytes.is_empty() && !body.secrets.is_empty() {
        return None;
    }
    let (mut text, mut start) = (Vec::new(), 0);
    for (offset, name) in &body.secrets {
        text.extend(body.bytes.get(start..*offset)?);
        text.extend(format!("(secret {})", name.for_user().unwrap_or(name.as_str())).bytes());
        start = *offset;
    }
    text.extend(body.bytes.get(start..)?);
    String::from_utf8(text).ok()
}

fn warnings(goals: &[Goal], hosts: &[HostPlan], survey: &Survey) -> Vec<String> {
    let mut warnings = obstacles(goals);
    let has_nodes = goals.iter().any(|goal| goal.pool.has_nodes());
    match &survey.nodes {
        Nodes::Unknown(why) if has_nodes => warnings.push(format!(
            "labels, taints and Nodes were not compared, since no API server answered: {why}"
        )),
        Nodes::Listed(nodes) => {
            let absent = goals.iter().zip(hosts).filter(|(goal, plan)| {
                let is_absent = !nodes.contains_key(plan.name.as_str());
                is_absent && goal.pool.has_nodes() && plan.action == Action::None
            });
            let absent: Vec<_> = absent.map(|(_, plan)| plan.name.as_str()).collect();
            if !absent.is_empty() {
                let absent = few(&absent);
                warnings.push(format!(
                    "no Node has registered for {absent}; see `kbuild status`"
                ));
            }
        }
        _ => {}
    }
    let skipped = survey.hosts.values().filter_map(|answer| match answer {
        Answer::Reached(reached) => reached.report.as_ref().ok().filter(|one| !one.is_idle()),
        _ => None,
    });
    let skipped = skipped
        .flat_map(|report| &report.skipped)
        .map(String::as_str);
    let skipped = Vec::from_iter(BTreeSet::from_iter(skipped));
    if !skipped.is_empty() {
        warnings.push(format!("hosts without systemd skip: {}", few(&skipped)));
    }
    warnings
}

pub(super) fn obstacles(goals: &[Goal]) -> Vec<String> {
    Vec::from_iter(BTreeSet::from_iter(
        goals.iter().filter_map(|goal| goal.obstacle()),
    ))
}
