//! Seats a pulling pool's nodes in the rollout machine, again for those that came late, and ends with
//! the promotion.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use time::OffsetDateTime;

use super::course::Course;
use super::drive::{Reach, Seat, Seating};
use super::steps::Steps;
use super::tally::Tally;
use super::{Fleet, Unfinished, Watcher};
use crate::plan::rollout::{Condition, Cordon, Group, Member};
use crate::plan::{HostPlan, Plan, Selection, Survey};
use crate::pull::Depth;

/// How often a pool is searched for nodes that came during its rollout.
const LATE_ROUNDS: usize = 3;

impl Fleet<'_> {
    pub(super) fn conclude(
        &self,
        course: &Course,
        survey: &Survey,
        steps: &Steps,
        watcher: &mut dyn Watcher,
        tally: &mut Tally,
    ) {
        let pool = course.goal.name;
        let unfinished = match self.finish(course, survey, steps, watcher, tally) {
            Ok(true) => return,
            Ok(false) => match tally.held_back.remove(pool) {
                Some(why) => Unfinished::failed(
                    pool,
                    format!("new nodes keep taking its stable config, since {why}"),
                ),
                None => Unfinished::waiting(pool),
            },
            Err(error) => Unfinished::failed(pool, format!("{error:#}")),
        };
        tally.unfinished.push(unfinished.for_pool());
    }

    /// Takes along the nodes that came meanwhile, which would otherwise all change at once, and then
    /// promotes the release. False if the rollout did not get that far.
    fn finish(
        &self,
        course: &Course,
        first: &Survey,
        steps: &Steps,
        watcher: &mut dyn Watcher,
        tally: &mut Tally,
    ) -> Result<bool> {
        let (goals, pool) = (std::slice::from_ref(course.goal), course.goal.name);
        let may_go_on = |tally: &Tally| !tally.is_stopped && !tally.held_back.contains_key(pool);
        for _ in 0..LATE_ROUNDS {
            if !may_go_on(tally) {
                break;
            }
            let (mut survey, mut plan) = (Survey::default(), Plan::default());
            self.survey_pools(goals, Depth::Contents, &mut survey);
            survey.pools[pool]
                .as_ref()
                .map_err(|why| anyhow!("{why}"))?;
            plan.add_pools(
                goals,
                &survey,
                &Selection::default(),
                OffsetDateTime::now_utc(),
            )?;
            plan.hosts.retain(HostPlan::is_pending);
            let mut seating = Seating::default();
            self.seat_pulled(course, &survey, &plan, tally, &mut seating);
            if seating.1.iter().all(|seat| seat.target.is_none()) {
                break;
            }
            self.roll(seating, steps, watcher, tally);
        }
        if may_go_on(tally) {
            self.promote(course, first, &tally.gone.remove(pool).unwrap_or_default())?;
        }
        Ok(may_go_on(tally))
    }

    /// A node that an earlier round was through with is only counted.
    pub(super) fn seat_pulled<'a>(
        &'a self,
        course: &'a Course<'a>,
        survey: &'a Survey,
        plan: &'a Plan,
        tally: &Tally,
        (groups, seats): &mut Seating<'a>,
    ) {
        let pool = course.goal.pool;
        let Some(found) = survey.pool(&pool.name) else {
            return;
        };
        let plans = plan.hosts.iter().filter(|host| host.pool == pool.name);
        let plans = BTreeMap::from_iter(plans.map(|host| (&host.name, host)));
        let (group, first, now) = (groups.len(), seats.len(), OffsetDateTime::now_utc());
        // A canary that is gone costs time, so the one that spoke last goes first.
        let mut nodes = Vec::from_iter(&found.nodes);
        nodes.retain(|(name, _)| {
            tally
                .gone
                .get(&pool.name)
                .is_none_or(|gone| !gone.contains(*name))
        });
        nodes.sort_by_key(|(_, status)| Reverse(status.at));
        for (name, status) in nodes {
            let is_seen = tally.seen.contains(&(pool.name.clone(), name.clone()));
            let plan = plans.get(name).copied().filter(|_| !is_seen);
            let (member, target) = self.pulled_member(group, course, survey, status, plan);
            let target = target.map(Reach::Pulled);
            seats.push(Seat {
                pool,
                name,
                member,
                target,
            });
        }
        let mute = found
            .silent
            .iter()
            .filter(|name| survey.has_live_node(name, now));
        seats.extend(mute.map(|name| Seat {
            pool,
            name,
            member: Member {
                group,
                is_etcd: false,
                condition: Condition::Unreachable,
                cordon: Cordon::None,
                is_pending: false,
                work: None,
            },
            target: None,
        }));
        groups.push(Group {
            stage: pool.role.into(),
            max_unavailable: pool.max_unavailable.of(seats.len() - first),
            pulls: true,
        });
    }
}
