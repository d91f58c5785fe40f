//! Carries a plan out: describes the hosts to the rollout machine, and runs its steps on threads.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use super::api::{Api, cordon_of};
use super::steps::{Steps, Target};
use super::survey::status_in;
use super::vault::Vault;
use super::{Comparison, Errand, Fleet, origin};
use crate::cluster::{Host, Name, Pool};
use crate::plan::rollout::{
    Command, Condition, Cordon, Event, Group, Impact, Member, Outcome, Rollout, Step, Work,
};
use crate::plan::{Action, Goal, HostPlan, Plan, Survey, some_of};

/// How old the list of Nodes may be when another is taken out.
const FRESH: Duration = Duration::from_secs(2);

/// Follows a rollout, to show it.
pub trait Watcher {
    /// Once for each pool with `hosts` to work on, before any step.
    fn pool(&mut self, pool: &Name, hosts: usize);
    fn step(&mut self, pool: &Name, host: &Name, step: Step);
    fn outcome(&mut self, pool: &Name, host: &Name, outcome: &Outcome);
}

/// A host of a pool that has selected ones. Only those have a target.
struct Seat<'a> {
    pool: &'a Pool,
    host: &'a Host,
    member: Member,
    target: Option<Target<'a>>,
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
        } = comparison;
        let (groups, seats) = self.seat(errand, goals, survey, plan);
        let members = seats.iter().map(|seat| seat.member).collect();
        let mut rollout = Rollout::new(groups, members, self.parallelism);
        let mut counts = BTreeMap::new();
        for (seat, outcome) in seats.iter().zip(rollout.outcomes()) {
            if *outcome == Outcome::Waiting {
                *counts.entry(&seat.pool.name).or_default() += 1;
            }
        }
        counts
            .into_iter()
            .for_each(|(pool, hosts)| watcher.pool(pool, hosts));

        let targets = seats.iter().filter_map(|seat| seat.target.as_ref());
        let changing = targets.filter(|target| target.plan.needs_apply);
        let layers = changing.flat_map(|target| target.goal.layers());
        let steps = Steps {
            fleet: self,
            errand,
            checkout: origin::of_checkout(&self.places.dir, survey.checkout.ca.clone()),
            vault: Vault::new(self.places.access(self.cluster), layers, self.progress),
        };
        self.run(&mut rollout, &seats, &steps, watcher);
        let outcomes = seats.iter().zip(rollout.outcomes());
        outcomes
            .filter_map(|(seat, outcome)| Unfinished::of(seat, outcome, &seats))
            .collect()
    }

    fn seat<'a>(
        &'a self,
        errand: Errand,
        goals: &'a [Goal],
        survey: &'a Survey,
        plan: &'a Plan,
    ) -> (Vec<Group>, Vec<Seat<'a>>) {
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
                    is_pending: errand != Errand::RollBack
                        && status.is_some_and(|status| status.pending.is_some()),
                    work: None,
                };
                let target = chosen.zip(status).map(|(&(goal, plan), status)| {
                    member.work = Some(work(errand, goal, plan, &member, survey));
                    Target {
                        goal,
                        plan,
                        status,
                        member,
                        applied: OnceLock::new(),
                    }
                });
                seats.push(Seat {
                    pool,
                    host,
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
                    watcher.step(&seat.pool.name, &seat.host.name, command.step);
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
                    watcher.outcome(&seat.pool.name, &seat.host.name, outcome);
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
            let node = nodes.get(seat.host.name.as_str());
            Event::Seen {
                member,
                is_down: !node.is_some_and(|node| node.is_ready),
            }
        };
        watched.map(seen).collect()
    }
}

/// Always gives an event, since the rollout would wait for ever without one.
fn perform(steps: &Steps, seat: &Seat, command: Command) -> Event {
    let run = || {
        seat.target
            .as_ref()
            .map(|target| steps.run(target, command))
    };
    let event = catch_unwind(AssertUnwindSafe(run)).ok().flatten();
    event.unwrap_or_else(|| Event::Failed {
        member: command.member,
        why: "kbuild has a bug; please report it".into(),
    })
}

fn work(errand: Errand, goal: &Goal, plan: &HostPlan, member: &Member, survey: &Survey) -> Work {
    let node = survey.node(&goal.host.name);
    let is_new = member.condition == Condition::New;
    let has_marks = !goal.pool.labels.is_empty() || !goal.pool.taints.is_empty();
    Work {
        impact: match plan.needs_apply {
            false => Impact::None,
            true if plan.action == Action::Restart || plan.drains => Impact::Disruptive,
            true => Impact::Quiet,
        },
        // Pods cannot end on a Node that is not Ready. One that cannot be seen may well have some.
        drains: plan.drains
            && !is_new
            && node.map_or(member.condition == Condition::Serving, |node| node.is_ready),
        restarts_etcd: member.is_etcd && plan.restarts.iter().any(|unit| unit == "etcd.service"),
        relabels: errand != Errand::RollBack
            && goal.pool.has_nodes()
            && (plan.node_patch.is_some() || (node.is_none() && has_marks)),
    }
}

/// A selected host that the plan was not carried out on.
pub struct Unfinished {
    pub host: Name,
    pub why: String,
    /// Nothing is wrong with it; the rollout did not get through to it.
    pub is_waiting: bool,
}

impl Unfinished {
    pub(super) fn failed(host: &Name, why: String) -> Self {
        Self {
            host: host.clone(),
            why,
            is_waiting: false,
        }
    }

    pub(super) fn waiting(host: &Name) -> Self {
        let why = "the rollout stopped before it was through with this host".into();
        Self {
            is_waiting: true,
            ..Self::failed(host, why)
        }
    }

    fn of(seat: &Seat, outcome: &Outcome, seats: &[Seat]) -> Option<Self> {
        let why = match outcome {
            Outcome::Untouched | Outcome::Done | Outcome::Unreachable => return None,
            Outcome::Failed(why) => why.clone(),
            Outcome::Waiting => return Some(Self::waiting(&seat.host.name)),
            Outcome::NoRoom { out } => {
                let names = some_of(out.iter().map(|&id| seats[id].host.name.as_str()), 10);
                let pool = &seat.pool.name;
                format!(
                    "not changed, since pool {pool} has too many hosts unavailable ({names}); \
                     bring them back, or raise pools.{pool}.max_unavailable"
                )
            }
        };
        Some(Self::failed(&seat.host.name, why))
    }
}
