//! What each of the rollout machine's steps means for an instance that is to go.

use anyhow::{Context, Result, anyhow, ensure};

use super::strength::Lookout;
use crate::cluster::{Name, Platform, Pool};
use crate::converge::api::{Api, persist};
use crate::converge::steps::ASKING;
use crate::converge::{Fleet, drain, seats};
use crate::groups::{self, BY_HAND, BY_ROLLOUT, DETACHER_TAG, Machine, Strength, Tie};
use crate::plan::rollout::{Command, Event, Quorum, Step};

pub struct Retiree<'a> {
    lookout: &'a Lookout<'a>,
    group: &'a Strength,
    /// Absent for a place that is only waited for.
    machine: Option<&'a Machine>,
}

impl<'a> Retiree<'a> {
    pub(super) fn new(
        lookout: &'a Lookout<'a>,
        group: &'a Strength,
        machine: Option<&'a Machine>,
    ) -> Self {
        Self {
            lookout,
            group,
            machine,
        }
    }

    pub fn run(&self, Command { member, step }: Command) -> Event {
        match self.take(step) {
            Ok(None) => Event::Done { member },
            Ok(Some(quorum)) => Event::Counted { member, quorum },
            Err(error) => Event::Failed {
                member,
                why: format!("{error:#}"),
            },
        }
    }

    fn take(&self, step: Step) -> Result<Option<Quorum>> {
        let (lookout, fleet, pool) = (self.lookout, self.lookout.fleet, self.lookout.pool);
        let Some(machine) = self.machine else {
            let waited = lookout.await_strength(self.group, true);
            waited.context("nothing more is replaced while it is short of strength")?;
            return Ok(None);
        };
        match step {
            Step::CountQuorum => {
                let patience = ASKING / 4 + 2 * lookout.interval();
                return persist(patience, || fleet.spare_quorum(machine));
            }
            Step::Detach => {
                if pool.has_nodes() {
                    let asked = Api(&fleet.gateway).has_node(&machine.name);
                    asked.context("it could not be drained, so it is left in its group")?;
                }
                lookout.retire(&machine.instance.id);
                fleet.detach(machine, BY_ROLLOUT)
            }
            Step::AwaitSuccessor => (lookout.await_strength(self.group, machine.outage.is_some()))
                .context("its successor does not serve"),
            Step::Cordon => fleet.cordon(machine, true),
            Step::Uncordon => fleet.cordon(machine, false),
            Step::Drain => fleet.drain(pool, machine),
            Step::Terminate => {
                lookout.retire(&machine.instance.id);
                fleet.terminate(machine)
            }
            Step::Apply | Step::Relabel | Step::AwaitHealth | Step::Revert => {
                Err(anyhow!("it is replaced, and cannot be changed in place"))
            }
        }?;
        Ok(None)
    }
}

impl Fleet<'_> {
    pub(in crate::converge) fn check_permit(&self) -> Result<()> {
        let permit = self.gateway.remote.permit();
        permit.map_or(Ok(()), |permit| permit.check().map(drop))
    }

    /// Fails unless etcd can do without the machine. `None` if it has no seat.
    pub fn spare_quorum(&self, machine: &Machine) -> Result<Option<Quorum>> {
        let Some(seat) = &machine.seat else {
            return Ok(None);
        };
        let quorum = self.quorum_of(&self.seated()?, seat);
        ensure!(
            quorum.is_healthy || quorum.healthy_others > 0 || machine.outage.is_some(),
            "no member says that etcd is healthy, and yet this one seems to serve; `kbuild status` \
             may say why"
        );
        quorum.allows_restart().map_err(anyhow::Error::msg)?;
        Ok(Some(quorum))
    }

    /// The instances of all seats.
    pub(super) fn seated(&self) -> Result<Vec<Machine>> {
        let has_seats = |pool: &&Pool| {
            (self.cluster.group(&pool.name)).is_some_and(|group| !group.seats.is_empty())
        };
        let mut machines = Vec::new();
        for pool in groups::pools(self.cluster, Platform::Aws).filter(has_seats) {
            machines.extend(self.roster(pool)?.machines);
        }
        Ok(machines)
    }

    /// By the word of those `machines` that run. A status outlasts its instance, and AWS knows better.
    pub(super) fn quorum_of(&self, machines: &[Machine], seat: &Name) -> Quorum {
        let seats = self.cluster.cloud.iter().flat_map(|it| it.seats());
        let members = seats.map(|(_, seat)| seat.name.to_string()).collect();
        let running = machines.iter().filter(|it| it.instance.state == "running");
        let views = running.filter_map(|it| it.status.as_ref()?.etcd.clone());
        seats::agreed(members, &Vec::from_iter(views)).quorum(seat)
    }

    fn detach(&self, machine: &Machine, by: &str) -> Result<()> {
        let (aws, id) = (&self.scaler()?.aws, &machine.instance.id);
        // AWS refuses for as long as the instance is still entering its group.
        persist(ASKING / 4, || {
            self.check_permit()?;
            aws.detach(&machine.group, id, (DETACHER_TAG, by))
        })
        .context("cannot detach it")
    }

    /// A Node that is gone needs neither.
    fn cordon(&self, machine: &Machine, is_wanted: bool) -> Result<()> {
        let (api, name) = (Api(&self.gateway), &machine.name);
        let verb = if is_wanted { "cordon" } else { "uncordon" };
        persist(ASKING, || match api.has_node(name)? {
            true => api.set_cordon(name, is_wanted),
            false => Ok(()),
        })
        .with_context(|| format!("cannot {verb} it"))
    }

    fn drain(&self, pool: &Pool, machine: &Machine) -> Result<()> {
        let patience = pool.drain_timeout.duration();
        drain::drain(Api(&self.gateway), &machine.name, patience)
    }

    fn terminate(&self, machine: &Machine) -> Result<()> {
        self.check_permit()?;
        let ended = self.scaler()?.aws.terminate(&machine.instance.id);
        ended.context("cannot terminate it")?;
        if let Some(node) = &machine.node {
            // The API may have gone with it. What is left is swept afterwards.
            let _ = Api(&self.gateway).delete_node(&node.name);
        }
        Ok(())
    }

    /// For `machines detach`. No rollout ends such an instance.
    pub fn keep(&self, machine: &Machine) -> Result<()> {
        match machine.tie {
            Tie::Kept => Ok(()),
            _ => self.detach(machine, BY_HAND),
        }
    }

    /// For `machines delete`. If it fails before the end, the machine serves on.
    pub fn end(&self, pool: &Pool, machine: &Machine, drains: bool) -> Result<()> {
        let drains = drains && machine.needs_drain(pool);
        self.spare_quorum(machine)?;
        if drains {
            let emptied = (self.cordon(machine, true))
                .and_then(|()| self.drain(pool, machine))
                .context("it was not emptied, and --no-drain would end it all the same")
                .and_then(|()| self.spare_quorum(machine));
            if emptied.is_err() {
                // The first failure is the one to tell, and `reapply` lifts a cordon that is left.
                let _ = Api(&self.gateway).set_cordon(&machine.name, false);
            }
            emptied?;
        }
        self.terminate(machine)
    }
}
