//! From a pool's goal and what the store holds, to a plan for its pointer and for each node.

use std::collections::BTreeMap;

use anyhow::Result;
use kbuild_agent::Report;
use kbuild_agent::pull::NodeStatus;
use kbuild_store::Digest;
use time::OffsetDateTime;

use super::{PoolGoal, PoolSurvey, has_drift};
use crate::cluster::Name;
use crate::plan::against::report;
use crate::plan::causes::few;
use crate::plan::diff::Differ;
use crate::plan::judge::{add_uncordon, from_report};
use crate::plan::{Action, HostPlan, NoImage, Nodes, Plan, Selection, Survey};

const OUTSIDE: &str = "it has no config or no Node, and takes what is stable; see `kbuild status`";
pub(super) const SILENT: &str =
    "its kubelet runs, but it has stopped writing its status; see kbuild-pull.service there";

impl Plan {
    /// Adds one of `pools` for each goal, in their order, and their selected nodes to `hosts`.
    pub fn add_pools(
        &mut self,
        goals: &[PoolGoal],
        survey: &Survey,
        selection: &Selection,
        now: OffsetDateTime,
    ) -> Result<()> {
        for goal in goals {
            self.warnings.extend(goal.obstacle());
            let skew = goal.skew(survey);
            (self.warnings).extend(skew.map(|why| format!("pool {}: {why}", goal.name)));
            let found = match survey.pools.get(goal.name) {
                Some(Ok(found)) => found,
                other => {
                    let why = other.and_then(|found| found.clone().err());
                    let why = why.unwrap_or_else(|| "the store was not read".into());
                    self.pools
                        .push(failed(goal, goal.name, Action::Unreachable, why));
                    continue;
                }
            };
            self.warnings.extend(goal.image_warnings(found));
            let mut judge = Judge {
                goal,
                found,
                survey,
                wanted: goal.release_in(found),
                ways: BTreeMap::new(),
            };
            let pool = judge.pool(selection.holds_pool(goal.name))?;
            let is_refused = pool.error.is_some();
            if found.nodes.is_empty() && !found.silent.is_empty() && judge.wanted.is_none() {
                self.warnings.push(format!(
                    "every node of pool {} is silent, so its new config gets no canary",
                    goal.name
                ));
            }
            self.pools.push(pool);
            if is_refused {
                continue;
            }
            let is_selected = |name: &Name| selection.holds(goal.name, name);
            let mut left_out: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
            for (name, status) in found.nodes.iter().filter(|(name, _)| is_selected(name)) {
                match found.is_outside(goal.pool, status, survey) {
                    true => left_out.entry(OUTSIDE).or_default().push(name),
                    false => self.hosts.push(judge.node(name, status)?),
                }
            }
            let mute = (found.silent.iter())
                .filter(|name| is_selected(name) && survey.has_live_node(name, now));
            (self.hosts)
                .extend(mute.map(|name| failed(goal, name, Action::Unreachable, SILENT.into())));
            for (name, why) in &found.untrusted {
                left_out.entry(why).or_default().push(name);
            }
            self.warnings.extend(left_out.iter().map(|(why, names)| {
                format!("left out of pool {}: {}: {why}", goal.name, few(names))
            }));
        }
        Ok(())
    }
}

fn failed(goal: &PoolGoal, name: &Name, action: Action, why: String) -> HostPlan {
    HostPlan {
        action,
        causes: vec![why.clone()],
        error: Some(why),
        ..HostPlan::idle(goal.pool, name)
    }
}

struct Judge<'a> {
    goal: &'a PoolGoal<'a>,
    found: &'a PoolSurvey,
    survey: &'a Survey,
    wanted: Option<Digest>,
    /// The way to the goal from each release, since thousands of nodes share a few.
    ways: BTreeMap<Option<Digest>, HostPlan>,
}

impl Judge<'_> {
    /// From a release that cannot be read, everything counts as changed.
    fn way_from(&mut self, release: Option<Digest>) -> Result<HostPlan> {
        if let Some(way) = self.ways.get(&release) {
            return Ok(way.clone());
        }
        let stored = release.and_then(|release| self.found.releases.get(&release));
        let old = stored.and_then(|stored| self.goal.stack_of(stored));
        let mut report = report(old.as_ref(), self.goal)?;
        if let Some(stored) = stored.filter(|_| self.goal.way_back.is_none()) {
            report.recorded_inputs = stored.inputs.clone();
        }
        let mut way = from_report(self.goal, &report, &mut Differ::default());
        way.drains &= release.is_some();
        if self.goal.way_back.is_some() {
            let back = format!("go back to config {}", self.goal.config().short());
            let changes = report.changes.iter().map(ToString::to_string);
            let units = report.units.iter().map(ToString::to_string);
            way.causes = std::iter::once(back).chain(changes).chain(units).collect();
        }
        self.ways.insert(release, way.clone());
        Ok(way)
    }

    fn pool(&mut self, is_whole: bool) -> Result<HostPlan> {
        let (goal, found) = (self.goal, self.found);
        let pointer = found.pointer.as_ref();
        let vouchers = pointer.map(|one| &one.voucher).zip(goal.voucher.as_ref());
        if vouchers.is_some_and(|(theirs, ours)| theirs.generation > ours.generation) {
            let why =
                "this checkout's deploy key is revoked; get kbuild.secrets from version control";
            return Ok(failed(goal, goal.name, Action::Write, why.into()));
        }
        let mut plan = HostPlan::idle(goal.pool, goal.name);
        if let Some(NoImage::TooLarge(why)) = &goal.image.lack {
            plan.refuse(why.clone());
            return Ok(plan);
        }
        if is_whole {
            let image = goal.image_cause(found);
            let (config, given) = (goal.config().short(), goal.release_to_give(found));
            if found.layers_of(found.stable()) != Some(goal.ids()) {
                plan = self.way_from(found.stable())?;
                plan.add_cause(format!("give new nodes config {config}"));
                image.into_iter().for_each(|cause| plan.add_cause(cause));
            } else if let Some(cause) = image {
                plan.add_cause(cause);
            } else if given.is_none() || given != found.stable() {
                plan.add_cause(format!("release config {config} anew"));
            } else if pointer.is_some_and(|one| one.candidate.is_some() || !one.admitted.is_empty())
            {
                plan.add_cause("give up an unfinished rollout");
            }
            if pointer.is_some_and(|one| Some(&one.voucher) != goal.voucher.as_ref()) {
                plan.add_cause("sign its pointer with the new deploy key");
            }
            let stored = self.wanted.and_then(|wanted| found.releases.get(&wanted));
            if stored.is_some_and(|stored| stored.is_broken) {
                plan.add_cause("upload what is missing or damaged in the store");
            }
        }
        let foreign = found.foreign.as_ref().map(|why| {
            format!("{why}; if it is this cluster's, get its kbuild.secrets from version control")
        });
        let mut in_use = found.in_use();
        plan.stale =
            foreign.or_else(|| in_use.find_map(|one| self.survey.checkout.staleness(&one.origin)));
        let failure = pointer.and_then(|one| one.failed.as_ref());
        let failure = failure.filter(|(release, _)| Some(*release) == self.wanted);
        plan.failed_before = failure.map(|(_, why)| why.clone());
        let state = pointer.map(|one| (one.stable, one.candidate));
        let mut reviewed = serde_json::to_vec(&(goal.ids(), state))?;
        if let Some(image) = goal.image.id() {
            reviewed.extend(serde_json::to_vec(image)?);
        }
        plan.fingerprint = Some(Digest::of(&reviewed));
        Ok(plan)
    }

    fn node(&mut self, name: &Name, status: &NodeStatus) -> Result<HostPlan> {
        let (goal, found) = (self.goal, self.found);
        let given = found.pointer.as_ref().and_then(|one| one.release_for(name));
        let mut plan = HostPlan::idle(goal.pool, name);
        let holds_goal = found.held(status) == Some(goal.ids());
        if !holds_goal {
            plan = HostPlan {
                name: name.clone(),
                failed_before: failure(goal, self.wanted, status),
                ..self.way_from(status.release)?
            };
        }
        let has_drift = has_drift(status) && (goal.way_back.is_none() || !holds_goal);
        if has_drift {
            add_drift(&mut plan, goal, status);
        }
        goal.add_reboot(&mut plan, status, self.survey);
        if plan.switch.is_some() && plan.failed_before.is_none() {
            plan.failed_before = failure(goal, self.wanted, status);
        }
        if !holds_goal || has_drift || !goal.is(given, found) {
            plan.needs_apply = true;
            if plan.action == Action::None {
                plan.add_cause(format!("record config {}", goal.config().short()));
            }
        }
        let node = self.survey.node(name).filter(|_| goal.pool.has_nodes());
        // With no API to ask, it may well run pods.
        plan.drains &= node.is_some() || !matches!(self.survey.nodes, Nodes::Listed(_));
        if let Some(node) = node {
            add_uncordon(&mut plan, node);
        }
        Ok(plan)
    }
}

fn add_drift(plan: &mut HostPlan, goal: &PoolGoal, NodeStatus { agent, .. }: &NodeStatus) {
    let mut entries = agent
        .drift
        .iter()
        .filter_map(|change| goal.entry(&change.path));
    let report = Report {
        changes: agent.drift.clone(),
        units: agent.unit_drift.clone(),
        users: agent.user_drift.clone(),
        needs_drain: entries.any(|entry| entry.drain),
        ..Report::idle(goal.config(), goal.host_config())
    };
    let drift = from_report(goal, &report, &mut Differ::default());
    plan.action = plan.action.max(drift.action);
    plan.drains |= drift.drains;
    plan.causes.extend(drift.causes);
    plan.restarts.extend(drift.restarts);
    plan.changes.extend(drift.changes);
}

/// Why the goal, which is the release `wanted` if there is one, failed on a node.
pub(super) fn failure(
    goal: &PoolGoal,
    wanted: Option<Digest>,
    status: &NodeStatus,
) -> Option<String> {
    let refused = (status.failed.as_ref()).filter(|failed| Some(failed.release) == wanted);
    let undone = (status.agent.last_error.as_ref())
        .filter(|one| (one.config, one.host_config) == goal.ids());
    (refused.map(|one| one.why.clone())).or(undone.map(|one| one.why.clone()))
}
