//! What each of the rollout machine's steps means for a node that pulls.
//!
//! A node writes its status before it changes anything. So one that stays silent once it is given a
//! release was not harmed by it, and is gone; but silence after that first word is a failure.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kbuild_agent::kubernetes::is_etcd_unit;
use kbuild_agent::pull::NodeStatus;
use kbuild_store::Digest;
use time::OffsetDateTime;

use super::api::{Api, cordon_of, persist};
use super::course::Course;
use super::health::{self, NodeWatch};
use super::reboot::RETURN;
use super::steps::{ASKING, STARTING};
use super::{Fleet, drain};
use crate::cluster::Name;
use crate::kubernetes::{is_servers_check, seats};
use crate::plan::rollout::{Command, Condition, Cordon, Event, Impact, Member, Step, Work};
use crate::plan::{HostPlan, NodeState, Survey};
use crate::pull::{Move, named_releases};

/// Besides a few intervals, for a node to see the pointer.
const NOTICING: Duration = Duration::from_secs(10);
/// With no node that has taken the release, more silent ones point to the store, not to scaling.
const MOST_UNANSWERED: usize = 3;

#[derive(Debug, thiserror::Error)]
#[error("it has left its pool")]
struct Gone;

pub struct PulledTarget<'a> {
    fleet: &'a Fleet<'a>,
    course: &'a Course<'a>,
    plan: &'a HostPlan,
    /// As the node was found.
    status: &'a NodeStatus,
    member: Member,
    had_node: bool,
    seat: Option<String>,
}

impl Fleet<'_> {
    /// `plan` is absent for a node that is not to be touched.
    pub(super) fn pulled_member<'a>(
        &'a self,
        group: usize,
        course: &'a Course<'a>,
        survey: &'a Survey,
        status: &'a NodeStatus,
        plan: Option<&'a HostPlan>,
    ) -> (Member, Option<PulledTarget<'a>>) {
        let (pool, found) = (
            course.goal.pool,
            survey.pool(course.goal.name).unwrap_or(course.found),
        );
        let node = survey.node(&status.name).filter(|_| pool.has_nodes());
        let is_down = match pool.runs_kubernetes() {
            true => {
                (self.has_readiness(pool) && node.is_some_and(|node| !node.is_ready))
                    || health::problems(&status.agent.health).any(|one| is_servers_check(&one.name))
            }
            false => health::problems(&status.agent.health).next().is_some(),
        };
        let condition = match found.held(status) {
            None => Condition::New,
            Some(_) if is_down => Condition::Down,
            Some(_) => Condition::Serving,
        };
        let admitted = found
            .pointer
            .as_ref()
            .and_then(|one| one.admitted.get(&course.release));
        let is_admitted = admitted.is_some_and(|nodes| nodes.contains(&status.name));
        let is_through = status.release == Some(course.release) && !status.is_applying && !is_down;
        let plan = plan.filter(|_| !found.is_outside(pool, status, survey));
        let mut seats = seats::of(self.cluster, pool).into_iter();
        let seat = seats.find_map(|(name, at)| status.addresses.contains(&at).then_some(name));
        let work = |plan: &HostPlan| Work {
            restarts_etcd: seat.is_some() && plan.restarts.iter().any(|it| is_etcd_unit(it)),
            ..Work::of(plan, condition, node)
        };
        let member = Member {
            group,
            is_etcd: seat.is_some(),
            condition,
            cordon: node.map_or(Cordon::None, cordon_of),
            is_pending: is_admitted && !is_through && plan.is_some(),
            work: plan.map(work),
        };
        let target = plan.map(|plan| PulledTarget {
            fleet: self,
            had_node: node.is_some(),
            seat,
            course,
            plan,
            status,
            member,
        });
        (member, target)
    }
}

impl PulledTarget<'_> {
    pub fn run(&self, Command { member, step }: Command) -> Event {
        let (api, name) = (self.api(), self.name());
        let cordon = |is_wanted| self.while_there(ASKING, || api.set_cordon(name, is_wanted));
        let result = match step {
            Step::Cordon => cordon(true).context("cannot cordon it"),
            Step::Uncordon => cordon(false).context("cannot uncordon it"),
            Step::Drain => drain::drain(api, name, self.course.goal.pool.drain_timeout.duration()),
            Step::Apply => self.apply(),
            Step::AwaitHealth => self.await_health(),
            Step::Revert => self.revert(),
            Step::Detach | Step::AwaitSuccessor | Step::Terminate => {
                Err(anyhow!(super::steps::IN_PLACE))
            }
            Step::CountQuorum => {
                let seat = self.seat.as_deref().unwrap_or_default();
                match self.fleet.await_quorum_around(seat, self.interval()) {
                    Ok(quorum) => return Event::Counted { member, quorum },
                    Err(error) => Err(error),
                }
            }
            // The control plane labels it.
            Step::Relabel => Ok(()),
        };
        match result {
            Ok(()) => Event::Done { member },
            Err(error) if error.is::<Gone>() => Event::Gone { member },
            Err(error) => Event::Failed {
                member,
                why: format!("{error:#}"),
            },
        }
    }

    fn api(&self) -> Api<'_> {
        Api(&self.fleet.gateway)
    }

    fn name(&self) -> &Name {
        &self.plan.name
    }

    fn interval(&self) -> Duration {
        self.course.pen.shelf.interval
    }

    fn was_serving(&self) -> bool {
        self.member.condition == Condition::Serving
    }

    fn read_status(&self) -> Result<Option<NodeStatus>> {
        self.course
            .pen
            .shelf
            .status(self.course.status_key, self.name())
    }

    fn check_health(&self, status: &NodeStatus) -> Result<()> {
        let before = health::problems(&self.status.agent.health).filter(|_| self.was_serving());
        let known = BTreeSet::from_iter(before.map(|one| one.name.as_str()));
        health::check(&status.agent.health, &known)
    }

    fn is_deleted(&self) -> bool {
        self.had_node
            && self
                .api()
                .has_node(self.name())
                .is_ok_and(|is_there| !is_there)
    }

    /// Like [`persist`], but ends as soon as the machine's Node is deleted.
    fn while_there(
        &self,
        patience: Duration,
        mut attempt: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        persist(patience, || match attempt() {
            Err(_) if self.is_deleted() => Ok(Err(Gone.into())),
            result => result.map(Ok),
        })?
    }

    /// The release that it had, if the store still does. Otherwise it takes the stable one.
    fn former_release(&self) -> Option<Digest> {
        let named = self.course.found.pointer.as_ref().map(named_releases)?;
        (self.status.release).filter(|held| *held != self.course.release && named.contains(held))
    }

    fn give(&self, release: Option<Digest>, blame: Option<String>) -> Result<()> {
        let node = self.name().to_string();
        let blame = blame.map(|why| Move::Blame {
            release: self.course.release,
            why: format!("{node}: {why}"),
        });
        self.course
            .pen
            .make(blame.into_iter().chain([Move::Give { node, release }]))
    }

    fn lacks_image(&self, status: &NodeStatus) -> bool {
        self.plan.switch.is_some()
            && (!status.agent.has_slots || self.course.goal.image.is_due_on(status))
    }

    fn apply(&self) -> Result<()> {
        let course = self.course;
        self.give(Some(course.release), None)?;
        let (error, is_at_fault) = match self.await_release(course.release) {
            Ok(Ok(status)) if self.lacks_image(&status) => (
                anyhow!(
                    "it took the config, but did not keep the image; if the image's agent is too \
                     old for that, run `kbuild lock --update agent`"
                ),
                true,
            ),
            Ok(Ok(status)) => match self.check_health(&status) {
                Err(error) if self.was_serving() => (
                    error.context("the change is not healthy, and is withdrawn"),
                    true,
                ),
                _ => {
                    course.is_taken.store(true, Relaxed);
                    return Ok(());
                }
            },
            Ok(Err(why)) => (anyhow!(why), true),
            Err(error) => (error, false),
        };
        let blame = is_at_fault.then(|| format!("{error:#}"));
        (self.give(self.former_release(), blame))
            .with_context(|| format!("{error:#}; and then"))?;
        if error.is::<Gone>() && self.had_node {
            // It would be in the way if the machine came back.
            let _ = self.api().set_cordon(self.name(), false);
        }
        Err(error)
    }

    /// Gives the status once the node holds `release`, or why the release failed there.
    fn await_release(&self, release: Digest) -> Result<Result<NodeStatus, String>> {
        // A node that has had trouble looks less often.
        let looks = if self.status.problem.is_some() { 10 } else { 3 };
        // Sooner than that, a machine that was just removed looks like one that does not listen.
        let least = NodeState::AFTERGLOW * u32::from(self.had_node);
        let noticing = (looks * self.interval()).max(least) + NOTICING;
        let start = Instant::now();
        let pause = (self.interval() / 10).min(Duration::from_secs(5));
        let (mut has_begun, mut asked_at) = (false, start);
        loop {
            // The store may be back before the time is up.
            let read = self.read_status();
            if let Ok(Some(status)) = &read {
                let failed = (status.failed.as_ref()).filter(|failed| {
                    (failed.release, failed.attempt) == (release, self.course.attempt)
                });
                match failed {
                    _ if status.is_applying => has_begun = true,
                    _ if status.release == Some(release) => return Ok(Ok(status.clone())),
                    Some(failed) => return Ok(Err(failed.why.clone())),
                    None => {}
                }
            }
            let mut applying = self.course.goal.time_to_settle();
            let is_held_up =
                matches!(&read, Ok(Some(it)) if !it.is_applying && it.problem.is_some());
            if self.plan.switch.is_some() && !is_held_up {
                applying += RETURN;
            }
            let patience = noticing + if has_begun { applying } else { Duration::ZERO };
            if start.elapsed() > patience || (matches!(read, Ok(None)) && !has_begun) {
                return Err(self.explain_silence(read?, has_begun, start.elapsed()));
            }
            if asked_at.elapsed() > self.interval() {
                ensure!(!self.is_deleted(), Gone);
                asked_at = Instant::now();
            }
            sleep(pause);
        }
    }

    fn explain_silence(
        &self,
        last: Option<NodeStatus>,
        has_begun: bool,
        after: Duration,
    ) -> anyhow::Error {
        let (course, seconds) = (self.course, after.as_secs());
        if let Some(problem) = last.as_ref().and_then(|status| status.problem.as_ref()) {
            return anyhow!("it does not follow its pool's pointer: {problem}");
        }
        if has_begun {
            return anyhow!("it began the change, but had not finished after {seconds} seconds");
        }
        let lease = || self.api().with_lease(self.name());
        let is_alive = self.had_node
            && lease().map_or(true, |node| node.has_fresh_lease(OffsetDateTime::now_utc()));
        if is_alive {
            return anyhow!(
                "its kubelet runs, but it has not seen the change in {seconds} seconds; see kbuild-pull.service there"
            );
        }
        let was_expected = last.is_some() && self.was_serving();
        if was_expected
            && !course.is_taken.load(Relaxed)
            && course.unanswered.fetch_add(1, Relaxed) >= MOST_UNANSWERED
        {
            return anyhow!(
                "like the nodes before it, it did not answer in {seconds} seconds; check that they can reach the store"
            );
        }
        Gone.into()
    }

    fn await_health(&self) -> Result<()> {
        let (member, pool) = (self.member, self.course.goal.pool);
        let impact = member.work.unwrap_or_default().impact;
        let is_steady = self.was_serving() && !member.is_pending && member.cordon != Cordon::Ours;
        if is_steady && impact != Impact::Disruptive {
            return Ok(());
        }
        let patience = match impact {
            // What its checks say reaches the store once in each interval.
            _ if !pool.runs_kubernetes() => 2 * self.interval(),
            Impact::None => ASKING,
            _ => STARTING,
        };
        let mut node = NodeWatch::new(!is_steady || self.plan.restarts_runtime());
        let attempt = || {
            let ready = self
                .fleet
                .has_readiness(pool)
                .then(|| node.check(self.api(), self.name()));
            self.check_health(&self.read_status()?.context("it has no status")?)?;
            ready.unwrap_or(Ok(()))
        };
        let seconds = patience.as_secs();
        (self.while_there(patience, attempt))
            .with_context(|| format!("not healthy after {seconds} seconds"))
    }

    fn revert(&self) -> Result<()> {
        let former = self.former_release().or(self.course.found.stable());
        let Some(former) = former.filter(|former| *former != self.course.release) else {
            bail!("it has no other release to go back to");
        };
        self.give(Some(former), Some("it did not become healthy".into()))?;
        let undone = self
            .await_release(former)
            .and_then(|held| held.map_err(anyhow::Error::msg));
        undone.context("cannot undo the change")?;
        let name = self.name();
        (self.fleet.progress).warn(&format!(
            "{name} did not become healthy, so it went back to its last release"
        ));
        Ok(())
    }
}
