//! What each of the rollout machine's steps means for a listed host.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kbuild_agent::protocol::Request;
use kbuild_agent::{Origin, Report, Status};

use super::api::{Api, persist};
use super::health::{self, Wait};
use super::push::{CONFIRM_WITHIN, Push};
use super::reboot::Reboot;
use super::vault::Vault;
use super::{Errand, Fleet, drain, exchange};
use crate::plan::rollout::{Command, Condition, Cordon, Event, Impact, Member, Quorum, Step};
use crate::plan::{Goal, HostPlan, Switch};

pub const STARTING: Duration = Duration::from_secs(300);
pub const ASKING: Duration = Duration::from_secs(60);
/// For a host that depends on no other, whose agent has already waited for its checks.
const ALONE: Duration = Duration::from_secs(5);
pub const IN_PLACE: &str = "it is changed in place, and cannot be replaced";

/// A selected host.
pub struct Target<'a> {
    pub goal: &'a Goal<'a>,
    pub plan: &'a HostPlan,
    pub status: &'a Status,
    pub member: Member,
    pub applied: OnceLock<Report>,
    /// It runs its new image, which is confirmed once it is healthy.
    pub is_on_trial: AtomicBool,
}

impl Target<'_> {
    fn was_serving(&self) -> bool {
        self.member.condition == Condition::Serving
    }

    fn known_problems(&self) -> BTreeSet<&str> {
        let before = health::problems(&self.status.health).filter(|_| self.was_serving());
        before.map(|one| one.name.as_str()).collect()
    }
}

pub struct Steps<'a> {
    pub fleet: &'a Fleet<'a>,
    pub errand: Errand,
    pub checkout: Origin,
    pub vault: Vault<'a>,
}

impl Steps<'_> {
    pub fn run(&self, target: &Target, Command { member, step }: Command) -> Event {
        let (api, pool, host) = (Api(&self.fleet.gateway), target.goal.pool, target.goal.host);
        let result = match step {
            Step::CountQuorum => match self.count(target) {
                Ok(quorum) => return Event::Counted { member, quorum },
                Err(error) => Err(error),
            },
            Step::Cordon => {
                persist(ASKING, || api.set_cordon(&host.name, true)).context("cannot cordon it")
            }
            Step::Uncordon => {
                persist(ASKING, || api.set_cordon(&host.name, false)).context("cannot uncordon it")
            }
            Step::Drain => drain::drain(api, &host.name, pool.drain_timeout.duration()),
            Step::Relabel => {
                let patience = if target.was_serving() {
                    ASKING
                } else {
                    STARTING
                };
                persist(patience, || api.relabel(pool, &host.name))
                    .context("cannot set its labels and taints")
            }
            Step::Apply => match &target.plan.switch {
                Some(switch) => self.switch(target, switch),
                None => self.apply(target),
            },
            Step::AwaitHealth => match self.await_health(target) {
                Ok(()) => self.confirm(target),
                // One that was serving is sent back in the next step.
                Err(error) if target.is_on_trial.load(SeqCst) && !target.was_serving() => {
                    Err(error.context("it will restart on its old image by itself"))
                }
                failed => failed,
            },
            Step::Revert => self.revert(target, "the host did not become healthy".into()),
            Step::Detach | Step::AwaitSuccessor | Step::Terminate => Err(anyhow::anyhow!(IN_PLACE)),
        };
        match result {
            Ok(()) => Event::Done { member },
            Err(error) => Event::Failed {
                member,
                why: format!("{error:#}"),
            },
        }
    }

    /// An election after the last member's restart is given time to end.
    fn count(&self, target: &Target) -> Result<Quorum> {
        persist(ASKING / 4, || {
            let quorum = self.fleet.gateway.quorum(target.goal.host);
            // More likely than that all have just failed is that they cannot be asked.
            let is_silent = target.was_serving() && quorum.members == 0;
            ensure!(
                !is_silent,
                "no etcd member says that it is healthy any more"
            );
            quorum.allows_restart().map_err(anyhow::Error::msg)?;
            Ok(quorum)
        })
    }

    fn push<'a>(&'a self, target: &'a Target) -> Push<'a> {
        let origin = self.fleet.origin(target.goal, &self.checkout);
        Push {
            gateway: &self.fleet.gateway,
            goal: target.goal,
            origin,
        }
    }

    fn reboot<'a>(&'a self, target: &'a Target) -> Option<Reboot<'a>> {
        Some(Reboot {
            fleet: self.fleet,
            host: target.goal.host,
            to: &target.plan.switch.as_ref()?.to,
        })
    }

    /// Does nothing if the host runs the image that it is to have.
    pub fn start_image(&self, target: &Target) -> Result<()> {
        if let Some(reboot) = self.reboot(target) {
            let image = target.goal.pool.image.as_ref();
            let offer = image.and_then(|name| self.fleet.offer(name)?.ok());
            reboot.start(offer.as_deref(), &self.checkout)?;
            target.is_on_trial.store(true, SeqCst);
        }
        Ok(())
    }

    /// The image first, since the config may need what it brings.
    fn switch(&self, target: &Target, switch: &Switch) -> Result<()> {
        self.start_image(target)?;
        let configured = match self.errand {
            Errand::Apply { .. } => self.apply(target),
            Errand::RollBack => self.return_to(target, switch.generation),
        };
        match configured {
            // Its health may wait for hosts that are not set up yet, and it has nothing to lose.
            Ok(()) if target.member.condition == Condition::New => self.confirm(target),
            Ok(()) => Ok(()),
            Err(error) => Err(match self.revert(target, format!("{error:#}")) {
                Ok(()) => error.context("it is back on its old image"),
                Err(_) => error.context("it returns to its old image by itself"),
            }),
        }
    }

    fn return_to(&self, target: &Target, generation: Option<u64>) -> Result<()> {
        let mut session = self.fleet.gateway.remote.connect(target.goal.host)?;
        while let [.., _, last] = &exchange::status(&mut session)?.generations[..]
            && generation.is_some_and(|wanted| last.number > wanted)
        {
            self.push(target).roll_back(last.number, None)?;
        }
        Ok(())
    }

    fn confirm(&self, target: &Target) -> Result<()> {
        let reboot = self.reboot(target);
        if let Some(reboot) = reboot.filter(|_| target.is_on_trial.load(SeqCst)) {
            reboot.confirm()?;
            target.is_on_trial.store(false, SeqCst);
        }
        Ok(())
    }

    fn apply(&self, target: &Target) -> Result<()> {
        let (push, goal) = (self.push(target), target.goal);
        let Errand::Apply { retry, is_exact } = self.errand else {
            let current = target
                .status
                .current
                .as_ref()
                .context("it has no generation")?;
            return push.roll_back(current.number, None).map(drop);
        };
        let request = Request::Apply {
            config: goal.config(),
            host_config: goal.host_config(),
            origin: push.origin.clone(),
            inputs: goal.inputs(),
            // The drain and the quorum check were chosen for this plan, and for no other.
            expect: (target.plan.fingerprint)
                .filter(|_| (is_exact || target.was_serving()) && target.plan.switch.is_none()),
            retry,
            confirm_within: Some(CONFIRM_WITHIN),
        };
        let report = push.apply(&request, &self.vault)?;
        for skipped in &report.skipped {
            (self.fleet.progress).detail(&format!("{}: skipped {skipped}", goal.host.name));
        }
        let report = target.applied.get_or_init(|| report);
        match health::check(&report.unhealthy, &target.known_problems()) {
            // Left in place, it would pass for the usual state, and the next run would spread it.
            // After a reboot, all may still be starting.
            Err(error) if target.was_serving() && target.plan.switch.is_none() => {
                let is_undone = self.revert(target, format!("{error:#}")).is_ok();
                let state = if is_undone {
                    "is undone"
                } else {
                    "is in place"
                };
                Err(error.context(format!("the change is not healthy, and {state}")))
            }
            _ => Ok(()),
        }
    }

    fn await_health(&self, target: &Target) -> Result<()> {
        let Target {
            goal, member, plan, ..
        } = target;
        let impact = member.work.unwrap_or_default().impact;
        let is_steady = target.was_serving() && !member.is_pending && member.cordon != Cordon::Ours;
        if is_steady && impact != Impact::Disruptive {
            return Ok(());
        }
        self.fleet.await_health(&Wait {
            pool: goal.pool,
            host: goal.host,
            known: target.known_problems(),
            doubts_node: !is_steady || plan.restarts_runtime(),
            patience: match impact {
                _ if plan.switch.is_some() => STARTING,
                _ if !goal.pool.runs_kubernetes() => ALONE,
                Impact::None => ASKING,
                _ => STARTING,
            },
        })
    }

    fn revert(&self, target: &Target, why: String) -> Result<()> {
        if let Some(reboot) = self.reboot(target) {
            target.is_on_trial.store(false, SeqCst);
            if (reboot.abandon(why)).context("cannot go back to its old image")? {
                let name = &target.goal.host.name;
                (self.fleet.progress).warn(&format!("{name} went back to its old image"));
            }
            return Ok(());
        }
        // Drift that was put right made no generation, so there is none to undo.
        let applied = target
            .applied
            .get()
            .filter(|report| report.is_new_generation);
        let Some(generation) = applied.and_then(|report| report.generation) else {
            bail!("it has no new generation to undo");
        };
        self.push(target)
            .roll_back(generation, Some(why))
            .context("cannot undo the change")?;
        let name = &target.goal.host.name;
        let note =
            format!("{name} did not become healthy, so it went back to its last good generation");
        self.fleet.progress.warn(&note);
        Ok(())
    }
}
