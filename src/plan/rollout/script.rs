//! Lays a rollout's work out as phases, each of which ends before the next begins.
//!
//! In each stage, new hosts come first; then in each pool those that are down, and then those that
//! serve. New and down hosts may need one another to become healthy, so they are waited for late:
//! before the next serving host is touched, or at the end.

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::{Command, Condition, Cordon, Group, Impact, Member, Stage, Step, Work};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    AllAtOnce,
    /// A canary, and then up to `max_unavailable` at a time.
    Rolling,
    /// A canary, and then this many at a time. Each serves until its successor does.
    Surging(usize),
}

pub struct Phase {
    pub pace: Pace,
    pub jobs: VecDeque<Job>,
}

/// Steps for one member. The first is the one under way.
pub struct Job {
    pub member: usize,
    pub steps: VecDeque<Step>,
    pub impact: Impact,
    /// It takes out a host that was available.
    pub needs_room: bool,
    /// No later phase has more for this member.
    pub is_last: bool,
    pub holds_cordon: bool,
    pub has_failed: bool,
}

impl Job {
    pub fn new(member: usize, steps: impl IntoIterator<Item = Step>) -> Self {
        Self {
            member,
            steps: steps.into_iter().collect(),
            impact: Impact::None,
            needs_room: false,
            is_last: false,
            holds_cordon: false,
            has_failed: false,
        }
    }

    pub fn watch(member: usize) -> Self {
        Self {
            is_last: true,
            ..Self::new(member, [Step::AwaitHealth])
        }
    }

    pub fn command(&self) -> Option<Command> {
        let member = self.member;
        self.steps.front().map(|&step| Command { member, step })
    }
}

#[derive(Clone, Copy)]
struct Due<'a> {
    id: usize,
    member: &'a Member,
    work: Work,
}

impl Due<'_> {
    fn cordons(&self) -> bool {
        self.work.drains && self.member.cordon != Cordon::Theirs
    }

    fn change(&self) -> Job {
        let Work {
            impact,
            drains,
            restarts_etcd,
            ..
        } = self.work;
        let counts = restarts_etcd && self.member.condition != Condition::New;
        let steps = steps([
            // Once so as not to drain in vain, and again because a drain takes long.
            (counts && drains, Step::CountQuorum),
            (self.cordons(), Step::Cordon),
            (drains, Step::Drain),
            (counts, Step::CountQuorum),
            (
                impact != Impact::None || self.member.is_pending,
                Step::Apply,
            ),
        ]);
        Job {
            impact,
            ..Job::new(self.id, steps)
        }
    }

    fn relabel(&self) -> Job {
        Job::new(self.id, steps([(self.work.relabels, Step::Relabel)]))
    }

    fn finish(&self) -> Job {
        let uncordons = self.cordons() || self.member.cordon == Cordon::Ours;
        let steps = steps([(true, Step::AwaitHealth), (uncordons, Step::Uncordon)]);
        Job {
            is_last: true,
            ..Job::new(self.id, steps)
        }
    }

    fn whole(&self) -> Job {
        let mut job = self.change();
        job.steps.extend(self.relabel().steps);
        job.steps.extend(self.finish().steps);
        Job {
            needs_room: job.impact == Impact::Disruptive && !self.member.was_left_midway(),
            holds_cordon: self.member.cordon == Cordon::Ours,
            is_last: true,
            ..job
        }
    }
}

pub fn steps<const N: usize>(all: [(bool, Step); N]) -> impl Iterator<Item = Step> {
    all.into_iter()
        .filter_map(|(is_wanted, step)| is_wanted.then_some(step))
}

#[derive(Default)]
struct Script<'a> {
    phases: VecDeque<Phase>,
    unsettled: Vec<Due<'a>>,
}

impl<'a> Script<'a> {
    fn push(&mut self, pace: Pace, hosts: &[Due<'a>], job: impl Fn(&Due<'a>) -> Job) {
        let jobs = hosts.iter().map(job).filter(|job| !job.steps.is_empty());
        let jobs = jobs.collect();
        self.phases.push_back(Phase { pace, jobs });
    }

    fn begin(&mut self, pace: Pace, hosts: Vec<Due<'a>>) {
        self.push(pace, &hosts, Due::change);
        self.unsettled.extend(hosts);
    }

    fn settle(&mut self) {
        let hosts = std::mem::take(&mut self.unsettled);
        self.push(Pace::AllAtOnce, &hosts, Due::relabel);
        self.push(Pace::AllAtOnce, &hosts, Due::finish);
    }
}

pub fn phases(groups: &[Group], members: &[Member]) -> VecDeque<Phase> {
    let due = members.iter().enumerate().filter_map(|(id, member)| {
        let work = member.due()?;
        Some(Due { id, member, work })
    });
    let mut due = Vec::from_iter(due);
    // What was left midway frees room. Then the greatest change makes the best canary.
    due.sort_by_key(|due| Reverse((due.member.was_left_midway(), due.work.impact)));
    let pick = |condition, is_in: &dyn Fn(usize) -> bool| {
        let fits = |due: &&Due| due.member.condition == condition && is_in(due.member.group);
        Vec::from_iter(due.iter().filter(fits).copied())
    };
    let mut script = Script::default();
    for stage in [
        Stage::WorkersAhead,
        Stage::Etcd,
        Stage::ControlPlane,
        Stage::Workers,
        Stage::Others,
    ] {
        let in_stage = |group: usize| groups[group].stage == stage;
        let new = pick(Condition::New, &in_stage);
        match stage {
            // Outside Kubernetes a new host needs no other, so its end is not put off.
            // It may well be in use, though, so restarts go at the pool's pace.
            Stage::Others => {
                let (loud, quiet): (Vec<_>, Vec<_>) = new
                    .iter()
                    .partition(|due| due.work.impact == Impact::Disruptive);
                script.push(Pace::AllAtOnce, &quiet, Due::whole);
                for pool in loud.chunk_by(|a, b| a.member.group == b.member.group) {
                    script.push(Pace::Rolling, pool, Due::whole);
                }
            }
            _ => script.begin(Pace::AllAtOnce, new),
        }
        for group in (0..groups.len()).filter(|&group| in_stage(group)) {
            script.begin(
                Pace::Rolling,
                pick(Condition::Down, &|other| other == group),
            );
            let serving = pick(Condition::Serving, &|other| other == group);
            if !serving.is_empty() {
                script.settle();
                script.push(Pace::Rolling, &serving, Due::whole);
            }
        }
    }
    script.settle();
    script.phases
}

/// What puts a member back in service after `failed`. It stays cordoned unless it is healthy.
pub fn recovery(member: &Member, job: &Job, failed: Step) -> VecDeque<Step> {
    let was_changed = job.impact != Impact::None;
    let (reverts, waits, uncordons) = match failed {
        // A cordon whose answer was lost may have been made.
        Step::Cordon => (false, false, true),
        Step::CountQuorum | Step::Drain | Step::Detach | Step::AwaitSuccessor | Step::Terminate => {
            (false, false, job.holds_cordon)
        }
        Step::Apply | Step::Relabel => (false, job.holds_cordon, job.holds_cordon),
        Step::AwaitHealth if was_changed && member.condition == Condition::Serving => {
            (true, true, job.holds_cordon)
        }
        Step::AwaitHealth | Step::Revert | Step::Uncordon => (false, false, false),
    };
    steps([
        (reverts, Step::Revert),
        (waits, Step::AwaitHealth),
        (uncordons, Step::Uncordon),
    ])
    .collect()
}
