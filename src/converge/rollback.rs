//! The plan for going back a generation.

use std::collections::BTreeSet;

use anyhow::Result;
use kbuild_agent::{Report, Status, UnitAction};

use super::survey::status_in;
use super::{Comparison, Fleet};
use crate::cluster::Name;
use crate::plan::{Action, Answer, Goal, HostPlan, Plan, Selection};

impl<'a> Fleet<'a> {
    /// Undoes the last change among the selected hosts, and leaves those that it did not reach.
    pub fn compare_with_previous(&self, selection: &Selection) -> Result<Comparison<'a>> {
        let secrets = self.secrets()?;
        let goals = Goal::all(self.cluster, &secrets, selection)?;
        let survey = self.survey_rollback(&goals, &secrets)?;
        let statuses = goals.iter().filter_map(|goal| {
            let status = survey.hosts.get(&goal.host.name).and_then(status_in)?;
            Some((&goal.host.name, &goal.pool.name, status))
        });
        let changed = changed_last(&Vec::from_iter(statuses));
        let hosts = goals.iter().map(|goal| {
            let idle = HostPlan::idle(goal.pool, goal.host);
            let failed = |action, why: &String| HostPlan {
                action,
                causes: vec![why.clone()],
                error: Some(why.clone()),
                ..idle.clone()
            };
            match &survey.hosts[&goal.host.name] {
                Answer::Unreachable(why) => failed(Action::Unreachable, why),
                Answer::Failed(why) => failed(Action::Write, why),
                Answer::Reached(_) if !changed.is_empty() && !changed.contains(&goal.host.name) => {
                    idle
                }
                Answer::Reached(reached) => match &reached.report {
                    Ok(report) => going_back(goal, &reached.status, report),
                    Err(why) => failed(Action::Write, why),
                },
            }
        });
        let plan = Plan {
            hosts: hosts.collect(),
            ..Plan::default()
        };
        Ok(Comparison {
            goals,
            survey,
            plan,
        })
    }
}

/// The hosts that the latest run changed, and those of their pools that an earlier, unfinished run
/// took through the same change.
fn changed_last<'a>(hosts: &[(&'a Name, &Name, &Status)]) -> BTreeSet<&'a Name> {
    let run = |status: &Status| Some(status.current.as_ref()?.origin.run);
    let step = |status: &Status| match &status.generations[..] {
        [.., from, to] if from.config != to.config => Some((from.config, to.config)),
        _ => None,
    };
    let Some(latest) = hosts.iter().filter_map(|(_, _, status)| run(status)).max() else {
        return BTreeSet::new();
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

fn going_back(goal: &Goal, status: &Status, report: &Report) -> HostPlan {
    let from = status.current.as_ref().map_or(0, |current| current.number);
    let mut causes = vec![format!(
        "go back from generation {from} to config {}",
        report.config.short()
    )];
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
        ..HostPlan::idle(goal.pool, goal.host)
    }
}
