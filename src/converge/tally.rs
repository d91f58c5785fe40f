//! What became of the hosts and pools of a run.

use std::collections::{BTreeMap, BTreeSet};

use super::drive::Seat;
use crate::cluster::Name;
use crate::plan::rollout::{Outcome, Rollout};
use crate::plan::{HostPlan, Plan};
use crate::words::some_of;

/// What became of the seats so far, by pool and name.
#[derive(Default)]
pub struct Tally {
    pub unfinished: Vec<Unfinished>,
    pub seen: BTreeSet<(Name, Name)>,
    pub gone: BTreeMap<Name, BTreeSet<Name>>,
    /// A node that keeps each pool's release from being promoted, and why.
    pub held_back: BTreeMap<Name, String>,
    pub is_stopped: bool,
}

impl Tally {
    pub fn record(&mut self, rollout: &Rollout, seats: &[Seat]) {
        self.is_stopped |= rollout.is_stopped();
        for (seat, outcome) in seats.iter().zip(rollout.outcomes()) {
            let (pool, name) = (&seat.pool.name, seat.name);
            if seat.target.is_some() {
                self.seen.insert((pool.clone(), name.clone()));
            }
            if *outcome == Outcome::Gone {
                self.gone
                    .entry(pool.clone())
                    .or_default()
                    .insert(name.clone());
            }
            let Some(unfinished) = Unfinished::of(seat, outcome, seats) else {
                continue;
            };
            if !unfinished.is_waiting && !seat.member.is_laggard() {
                let why = || format!("{name} is not through: {}", unfinished.why);
                self.held_back.entry(pool.clone()).or_insert_with(why);
            }
            self.unfinished.push(unfinished);
        }
    }
}

/// A selected host that the plan was not carried out on.
pub struct Unfinished {
    pub host: Name,
    pub why: String,
    /// Nothing is wrong with it; the rollout did not get through to it.
    pub is_waiting: bool,
    /// `host` is the name of a pool that pulls.
    pub is_pool: bool,
}

impl Unfinished {
    pub(super) fn failed(host: &Name, why: String) -> Self {
        Self {
            host: host.clone(),
            why,
            is_waiting: false,
            is_pool: false,
        }
    }

    pub(super) fn waiting(host: &Name) -> Self {
        let why = "the rollout stopped before it was through with this host".into();
        Self {
            is_waiting: true,
            ..Self::failed(host, why)
        }
    }

    pub(super) fn for_pool(self) -> Self {
        Self {
            is_pool: true,
            ..self
        }
    }

    /// Nothing was begun, because of `pool`.
    pub(super) fn all_for(plan: &Plan, pool: &Name, why: String) -> Vec<Self> {
        let waiting = |one: &HostPlan| one.is_pending().then(|| Self::waiting(&one.name));
        let others = plan
            .pools
            .iter()
            .filter(|one| one.name != *pool)
            .filter_map(waiting);
        let pools = others.chain([Self::failed(pool, why)]).map(Self::for_pool);
        let hosts = plan.hosts.iter().chain(plan.scaling.replace.values());
        hosts.filter_map(waiting).chain(pools).collect()
    }

    fn of(seat: &Seat, outcome: &Outcome, seats: &[Seat]) -> Option<Self> {
        let why = match outcome {
            Outcome::Untouched | Outcome::Done | Outcome::Gone | Outcome::Unreachable => {
                return None;
            }
            Outcome::Failed(why) => why.clone(),
            Outcome::Waiting => return Some(Self::waiting(seat.name)),
            Outcome::NoRoom { out } => {
                let names = some_of(out.iter().map(|&id| seats[id].name.as_str()), 10);
                let pool = &seat.pool.name;
                format!(
                    "not changed, since pool {pool} has too many hosts unavailable ({names}); \
                     bring them back, or raise pools.{pool}.max_unavailable"
                )
            }
        };
        Some(Self::failed(seat.name, why))
    }
}
