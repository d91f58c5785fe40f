//! Carries a plan out: describes the hosts to the rollout machine, and runs its steps on threads.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use anyhow::anyhow;

use super::api::{Api, cordon_of};
use super::course::Course;
use super::pulled::PulledTarget;
use super::replace::Retiree;
use super::steps::{Steps, Target};
use super::survey::status_in;
use super::tally::{Tally, Unfinished};
use super::vault::Vault;
use super::{Comparison, Errand, Fleet, origin};
use crate::cluster::{Name, Pool};
use crate::plan::rollout::{
    Command, Condition, Cordon, Event, Group, Member, Outcome, Rollout, Stage, Step, Work,
};
use crate::plan::{Goal, HostPlan, Plan, Survey};

/// How old the list of Nodes may be when another is taken out.
const FRESH: Duration = Duration::from_secs(2);

/// Follows a rollout, to show it.
pub trait Watcher {
    /// Once for each pool with `hosts` to work on, before any step.
    fn pool(&mut self, pool: &Name, hosts: usize);
    fn step(&mut self, pool: &Name, host: &Name, step: Step);
    fn outcome(&mut self, pool: &Name, host: &Name, outcome: &Outcome);
    /// What is done outside any step.
    fn note(&mut self, _line: &str) {}
}

/// A host of a pool that has selected ones. Only those have a target.
pub struct Seat<'a> {
    pub pool: &'a Pool,
    pub name: &'a Name,
    pub member: Member,
    pub target: Option<Reach<'a>>,
}

pub type Seating<'a> = (Vec<Group>, Vec<Seat<'a>>);

pub enum Reach<'a> {
    Pushed(Box<Target<'a>>),
    Pulled(PulledTarget<'a>),
    Replaced(Retiree<'a>),
}

impl Fleet<'_> {
    /// Hosts that the plan gives an error for are skipped, and are not among those returned.
    pub fn carry_out(
        &self,
        errand: Errand,
        comparison: &Comparison,
        watcher: &mut dyn Watcher,
    ) -> Vec<Unfinished> {
        let Comparison {
            goals,
            survey,
            plan,
            ..
        } = comparison;
        let checkout =
            origin::of_checkout(&self.places.dir, self.cluster, survey.checkout.ca.clone());
        let (key, mut courses) = (OnceLock::new(), Vec::new());
        for goal in comparison.pools_with_work() {
            let key = key.get_or_init(|| self.deploy_key()).as_ref();
            let key = key.map_err(|error| anyhow!("{error:#}"));
            let begun = key.and_then(|key| self.begin(errand, goal, comparison, key, &checkout));
            match begun.and_then(|course| self.open_up(&course, comparison).map(|()| course)) {
                Ok(course) => courses.push(course),
                Err(error) => return Unfinished::all_for(plan, goal.name, format!("{error:#}")),
            }
        }
        courses.sort_by_key(|course| Stage::from(course.goal.pool.role));
        let changing = goals
            .iter()
            .zip(&plan.hosts)
            .filter(|(_, plan)| plan.needs_apply && plan.error.is_none());
        let layers = changing.flat_map(|(goal, _)| goal.layers());
        let steps = Steps {
            fleet: self,
            errand,
            checkout,
            vault: Vault::new(self.places.access(self.cluster), layers, self.progress),
        };
        let mut tally = Tally::default();
        let mut seating = self.seat(errand, goals, survey, plan);
        if let Err(unfinished) = self.change_members(comparison, &mut seating.1, &steps, watcher) {
            return unfinished;
        }
        for course in &courses {
            self.seat_pulled(course, survey, plan, &tally, &mut seating);
        }
        if plan.takes_workers_first(survey) {
            seating.0.iter_mut().for_each(Group::put_workers_ahead);
        }
        self.roll(seating, &steps, watcher, &mut tally);
        let is_whole = |course: &&Course| comparison.selection.holds_pool(course.goal.name);
        for course in courses.iter().filter(is_whole) {
            self.conclude(course, survey, &steps, watcher, &mut tally);
        }
        self.replace(comparison, &steps, watcher, &mut tally);
        tally.unfinished
    }

    pub(super) fn roll(
        &self,
        (groups, seats): Seating,
        steps: &Steps,
        watcher: &mut dyn Watcher,
        tally: &mut Tally,
    ) {
        let members = seats.iter().map(|seat| seat.member).collect();
        let rollout = Rollout::new(groups, members, self.parallelism);
        self.play(rollout, &seats, steps, watcher, tally);
    }

    pub(super) fn play(
        &self,
        mut rollout: Rollout,
        seats: &[Seat],
        steps: &Steps,
        watcher: &mut dyn Watcher,
        tally: &mut Tally,
    ) {
        let mut counts = BTreeMap::new();
        for (seat, outcome) in seats.iter().zip(rollout.outcomes()) {
            if *outcome == Outcome::Waiting {
                *counts.entry(&seat.pool.name).or_default() += 1;
            }
        }
        counts
            .into_iter()
            .for_each(|(pool, hosts)| watcher.pool(pool, hosts));
        self.run(&mut rollout, seats, steps, watcher);
        tally.record(&rollout, seats);
    }

    fn seat<'a>(
        &'a self,
        errand: Errand,
        goals: &'a [Goal],
        survey: &'a Survey,
        plan: &'a Plan,
    ) -> Seating<'a> {
        let selected = goals.iter().zip(&plan.hosts);
        let selected = BTreeMap::from_iter(selected.map(|pair| (&pair.0.host.name, pair)));
        let pools = self.cluster.pools.values();
        let pools = pools.filter(|pool| pool.hosts.keys().any(|name| selected.contains_key(name)));
        let (mut groups, mut seats) = (Vec::new(), Vec::new());
        for (group, pool) in pools.enumerate() {
            let max_unavailable = pool.max_unavailable.of(pool.hosts.len());
            groups.push(Group {
                stage: pool.role.into(),
                max_unavailable,
                pulls: false,
            });
            for host in pool.hosts.values() {
                let status = survey.hosts.get(&host.name).and_then(status_in);
                let chosen = selected
                    .get(&host.name)
                    .filter(|(_, plan)| plan.error.is_none());
                let mut member = Member {
                    group,
                    is_etcd: self.gateway.is_etcd(host),
                    condition: self.condition(pool, host, survey),
                    cordon: survey.node(&host.name).map_or(Cordon::None, cordon_of),
                    is_pending: chosen.is_some_and(|(_, plan)| plan.ends_trial(survey))
                        || (errand != Errand::RollBack
                            && status.is_some_and(|status| status.pending.is_some())),
                    work: None,
                };
                let target = chosen.zip(status).map(|(&(goal, plan), status)| {
                    member.work = Some(work(errand, goal, plan, &member, survey));
                    Reach::Pushed(Box::new(Target {
                        goal,
                        plan,
                        status,
                        member,
                        applied: OnceLock::new(),
                        is_on_trial: false.into(),
                    }))
                });
                seats.push(Seat {
                    pool,
                    name: &host.name,
                    member,
                    target,
                });
            }
        }
        (groups, seats)
    }

    fn run(&self, rollout: &mut Rollout, seats: &[Seat], steps: &Steps, watcher: &mut dyn Watcher) {
        let (sender, events) = mpsc::channel();
        std::thread::scope(|scope| {
            let (mut under_way, mut next, mut listed_at) = (0, None, None::<Instant>);
            loop {
                if next.is_none()
                    && rollout.wants_news()
                    && listed_at.is_none_or(|at| at.elapsed() > FRESH)
                {
                    self.news(seats)
                        .into_iter()
                        .for_each(|event| _ = rollout.handle(event));
                    listed_at = Some(Instant::now());
                }
                let commands = next.map_or_else(|| rollout.start(), |next| vec![next]);
                for command in commands {
                    let (seat, sender) = (&seats[command.member], sender.clone());
                    watcher.step(&seat.pool.name, seat.name, command.step);
                    under_way += 1;
                    scope
                        .spawn(move || sender.send((seat, command, perform(steps, seat, command))));
                }
                let Some((seat, command, event)) =
                    (under_way > 0).then(|| events.recv().ok()).flatten()
                else {
                    return;
                };
                under_way -= 1;
                next = rollout.handle(event);
                if next.is_none() {
                    let outcome = &rollout.outcomes()[command.member];
                    watcher.outcome(&seat.pool.name, seat.name, outcome);
                }
            }
        });
    }

    /// Which of the workers and control-plane hosts that were serving are Ready now.
    fn news(&self, seats: &[Seat]) -> Vec<Event> {
        let is_watched = |seat: &Seat| {
            seat.member.condition == Condition::Serving && self.has_readiness(seat.pool)
        };
        let nodes = seats
            .iter()
            .any(is_watched)
            .then(|| Api(&self.gateway).nodes().ok());
        let Some(nodes) = nodes.flatten() else {
            return Vec::new();
        };
        let watched = seats
            .iter()
            .enumerate()
            .filter(|(_, seat)| is_watched(seat));
        let seen = |(member, seat): (usize, &Seat)| {
            let node = nodes.get(seat.name.as_str());
            Event::Seen {
                member,
                // The Node of a pool that pulls goes when its machine does.
                is_down: node.map_or(seat.pool.pulling.is_none(), |node| !node.is_ready),
            }
        };
        watched.map(seen).collect()
    }
}

/// Always gives an event, since the rollout would wait for ever without one.
fn perform(steps: &Steps, seat: &Seat, command: Command) -> Event {
    let run = || {
        seat.target.as_ref().map(|target| match target {
            Reach::Pushed(target) => steps.run(target, command),
            Reach::Pulled(target) => target.run(command),
            Reach::Replaced(target) => target.run(command),
        })
    };
    let event = catch_unwind(AssertUnwindSafe(run)).ok().flatten();
    event.unwrap_or_else(|| Event::Failed {
        member: command.member,
        why: "kbuild has a bug; please report it".into(),
    })
}

fn work(errand: Errand, goal: &Goal, plan: &HostPlan, member: &Member, survey: &Survey) -> Work {
    let node = survey.node(&goal.host.name);
    let has_marks = !goal.pool.labels.is_empty() || !goal.pool.taints.is_empty();
    Work {
        restarts_etcd: member.is_etcd && plan.restarts("etcd.service"),
        relabels: errand != Errand::RollBack
            && goal.pool.has_nodes()
            && (plan.node_patch.is_some() || (node.is_none() && has_marks)),
        ..Work::of(plan, member.condition, node)
    }
}
