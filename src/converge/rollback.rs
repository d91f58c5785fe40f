//! The plan for going back a generation.

use std::collections::BTreeSet;

use anyhow::Result;
use kbuild_agent::{Report, Status, UnitAction};

use super::survey::status_in;
use super::{Comparison, Fleet};
use crate::plan::{Action, Answer, Goal, HostPlan, Plan, Selection};

impl<'a> Fleet<'a> {
    /// Where only some of a pool's selected hosts hold this checkout's config, a rollout or a
    /// rollback was cut short, and only those go back. Otherwise all do.
    pub fn compare_with_previous(&self, selection: &Selection) -> Result<Comparison<'a>> {
        let secrets = self.secrets()?;
        let goals = Goal::all(self.cluster, &secrets, selection)?;
        let survey = self.survey_rollback(&goals, &secrets)?;
        let holds_goal = |goal: &Goal| {
            let status = survey.hosts.get(&goal.host.name).and_then(status_in);
            let current = status.and_then(|status| status.current.as_ref());
            current.is_some_and(|held| {
                (held.config, held.host_config) == (goal.config(), goal.host_config())
            })
        };
        let holders = goals.iter().filter(|goal| holds_goal(goal));
        let narrowed = BTreeSet::from_iter(holders.map(|goal| &goal.pool.name));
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
                Answer::Reached(_) if narrowed.contains(&goal.pool.name) && !holds_goal(goal) => {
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
        drains: report.needs_drain && goal.pool.role.is_node(),
        restarts: units().map(|change| change.unit.to_string()).collect(),
        changes,
        needs_apply: true,
        ..HostPlan::idle(goal.pool, goal.host)
    }
}
