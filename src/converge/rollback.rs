//! The plan for going back a generation.

use std::collections::BTreeSet;

use anyhow::Result;
use kbuild_agent::slots::Previous;
use kbuild_agent::{Report, Status, UnitAction};
use time::OffsetDateTime;

use super::survey::status_in;
use super::{Comparison, Fleet, Unfinished};
use crate::cluster::Name;
use crate::issuer::Publication;
use crate::plan::{
    Action, Answer, Goal, HostPlan, Plan, PoolGoal, PoolSurvey, Reached, Selection, Survey, Switch,
    rollback_caution,
};
use crate::pull::{Depth, way_back};

impl<'a> Fleet<'a> {
    /// Undoes the last change among the selected hosts, and leaves those that it did not reach.
    pub fn compare_with_previous(
        &self,
        selection: &Selection,
        force: bool,
    ) -> Result<Comparison<'a>> {
        let secrets = self.secrets()?;
        let now = OffsetDateTime::now_utc();
        let goals = Goal::all(self.cluster, &secrets, selection, now)?;
        let mut survey = self.survey_rollback(&goals, &secrets)?;
        let pools = PoolGoal::all(self.cluster, &secrets, selection, now)?;
        self.survey_pools(&pools, Depth::Contents, &mut survey);
        selection.check_nodes(self.cluster, &survey)?;
        let statuses = goals.iter().filter_map(|goal| {
            let status = survey.hosts.get(&goal.host.name).and_then(status_in)?;
            Some((&goal.host.name, &goal.pool.name, status))
        });
        let statuses = Vec::from_iter(statuses);
        let previous = |host: &Name| survey.slots.get(host)?.as_ref().ok()?.previous.as_ref();
        let host_runs = statuses.iter().filter_map(|(host, _, status)| {
            run(status).max(previous(host).map(|previous| previous.run))
        });
        let pool_runs = survey.pools.values().flatten().filter_map(pool_run);
        let latest = host_runs.chain(pool_runs).max();
        let mut changed = latest.map(|latest| changed_last(&statuses, latest));
        // Also the hosts that an earlier, unfinished run took between the same two images.
        let step = |(host, pool, status): &(&Name, &Name, &Status)| {
            let previous = previous(host)?;
            let roots = (previous.image.root_hash.clone(), status.root_hash.clone());
            Some((((*pool).clone(), roots), previous.run))
        };
        let last_steps = statuses.iter().filter_map(step);
        let last_steps = last_steps.filter(|(_, run)| Some(*run) == latest);
        let last_steps = BTreeSet::from_iter(last_steps.map(|(step, _)| step));
        if let Some(changed) = &mut changed {
            let moved = (statuses.iter())
                .filter(|host| step(host).is_some_and(|(step, _)| last_steps.contains(&step)));
            changed.extend(moved.map(|(host, ..)| *host));
        }
        let hosts = goals.iter().map(|goal| {
            let idle = HostPlan::idle(goal.pool, goal.name);
            let failed = |action, why: &String| HostPlan {
                action,
                causes: vec![why.clone()],
                error: Some(why.clone()),
                ..idle.clone()
            };
            match &survey.hosts[&goal.host.name] {
                Answer::Unreachable(why) => failed(Action::Unreachable, why),
                Answer::Failed(why) => failed(Action::Write, why),
                Answer::Reached(_)
                    if changed
                        .as_ref()
                        .is_some_and(|changed| !changed.contains(&goal.host.name)) =>
                {
                    idle
                }
                Answer::Reached(reached) => match (previous(goal.name), &reached.report) {
                    (Some(previous), _) => to_previous_image(goal, &survey, reached, previous),
                    (None, Ok(report)) => going_back(goal, &reached.status, report),
                    (None, Err(why)) => failed(Action::Write, why),
                },
            }
        });
        let mut plan = Plan {
            hosts: hosts.collect(),
            ..Plan::default()
        };
        let mut going = Vec::new();
        let mut staying = Vec::new();
        for goal in pools {
            let idle = HostPlan::idle(goal.pool, goal.name);
            match pool_going_back(&goal, &survey, latest) {
                Ok(Some(back)) => going.push(back),
                Ok(None) => staying.push((goal, idle)),
                Err(why) => staying.push((
                    goal,
                    HostPlan {
                        action: Action::Write,
                        error: Some(why),
                        ..idle
                    },
                )),
            }
        }
        plan.add_pools(&going, &survey, selection, OffsetDateTime::now_utc())?;
        plan.check_way_back(self.cluster, &survey, force);
        for (goal, pool) in staying {
            going.push(goal);
            plan.pools.push(pool);
        }
        Ok(Comparison {
            goals,
            pools: going,
            selection: selection.clone(),
            survey,
            plan,
            publication: Publication::default(),
        })
    }
}

impl Comparison<'_> {
    /// Empty if the rollback may start. Otherwise it has all that was to go back.
    pub fn refusals_to_go_back(&self) -> Vec<Unfinished> {
        let Plan { hosts, pools, .. } = &self.plan;
        if hosts.iter().all(|host| host.refusal.is_none()) {
            return Vec::new();
        }
        let held = |one: &HostPlan| match &one.refusal {
            Some(why) => Some(Unfinished::failed(&one.name, why.clone())),
            None => one.is_pending().then(|| Unfinished::waiting(&one.name)),
        };
        let pools = pools.iter().filter_map(held).map(Unfinished::for_pool);
        hosts.iter().filter_map(held).chain(pools).collect()
    }
}

/// The run of kbuild that made a generation. Its agent may be too old to say.
type Run = Option<u64>;

fn run(status: &Status) -> Option<Run> {
    Some(status.current.as_ref()?.origin.run)
}

/// The run that made the release which a rollback would leave.
fn pool_run(found: &PoolSurvey) -> Option<Run> {
    let pointer = found.pointer.as_ref()?;
    let left = way_back(pointer).map(|(_, left)| left).or(pointer.stable)?;
    Some(found.releases.get(&left)?.release.origin.run)
}

/// `None` for a pool that the `latest` run did not change.
fn pool_going_back<'a>(
    goal: &PoolGoal<'a>,
    survey: &Survey,
    latest: Option<Run>,
) -> Result<Option<PoolGoal<'a>>, String> {
    let found = survey.pools[goal.name].as_ref()?;
    if let Some(why) = &found.foreign {
        return Err(why.clone());
    }
    if pool_run(found) != latest && pool_run(found).is_some() {
        return Ok(None);
    }
    let Some((release, _)) = found.pointer.as_ref().and_then(way_back) else {
        return match (found.stable(), latest) {
            (None, Some(_)) => Ok(None),
            _ => Err("it has no earlier release".into()),
        };
    };
    let back = goal.back_to(release, found);
    Ok(Some(back.ok_or(
        "its earlier release is missing or damaged in the store; reapply that commit",
    )?))
}

/// The hosts that the latest run changed, and those of their pools that an earlier, unfinished run
/// took through the same change.
fn changed_last<'a>(hosts: &[(&'a Name, &Name, &Status)], latest: Run) -> BTreeSet<&'a Name> {
    let step = |status: &Status| match &status.generations[..] {
        [.., from, to] if from.config != to.config => Some((from.config, to.config)),
        _ => None,
    };
    let in_latest = hosts
        .iter()
        .filter(|(_, _, status)| run(status) == Some(latest));
    let steps =
        BTreeSet::from_iter(in_latest.filter_map(|(_, pool, status)| Some((*pool, step(status)?))));
    let changed = hosts.iter().filter(|(_, pool, status)| {
        run(status) == Some(latest)
            || step(status).is_some_and(|step| steps.contains(&(*pool, step)))
    });
    changed.map(|(host, ..)| *host).collect()
}

fn to_previous_image(
    goal: &Goal,
    survey: &Survey,
    reached: &Reached,
    previous: &Previous,
) -> HostPlan {
    let current = reached.status.current.as_ref().map(|it| it.number);
    let mut plan = match &reached.report {
        Ok(report) if previous.generation.is_some() && previous.generation != current => {
            going_back(goal, &reached.status, report)
        }
        _ => HostPlan::idle(goal.pool, goal.name),
    };
    let switch = Switch {
        to: previous.image.clone(),
        generation: previous.generation,
        kubernetes: previous.kubernetes.clone(),
    };
    let cause = format!("go back to image {}", previous.image);
    plan.reboot(goal, survey, switch, cause);
    plan
}

fn going_back(goal: &Goal, status: &Status, report: &Report) -> HostPlan {
    let from = status.current.as_ref().map_or(0, |current| current.number);
    let mut causes = vec![format!(
        "go back from generation {from} to config {}",
        report.config.short()
    )];
    causes.extend(rollback_caution(report));
    causes.extend(report.changes.iter().map(ToString::to_string));
    causes.extend(report.units.iter().map(ToString::to_string));
    let units = || {
        report
            .units
            .iter()
            .filter(|unit| unit.action != UnitAction::Reload)
    };
    let mut changes = report.changes.clone();
    changes.iter_mut().for_each(|change| change.old_text = None);
    HostPlan {
        action: units().next().map_or(Action::Write, |_| Action::Restart),
        causes,
        drains: report.needs_drain && goal.pool.has_nodes(),
        restarts: units().map(|change| change.unit.to_string()).collect(),
        changes,
        needs_apply: true,
        ..HostPlan::idle(goal.pool, goal.name)
    }
}
