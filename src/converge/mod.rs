//! Asks the hosts what they need, and carries a plan out through [`crate::plan::rollout`].
//!
//! [`survey`] asks; [`guard`] refuses what must not start; the [`claim`] keeps other runs out;
//! [`drive`] runs the machine, whose [`steps`] are made of [`push`], [`reboot`], [`drain`] and [`health`].
//! The API and etcd are reached through the agents on their own hosts, by the [`gateway`]. Where
//! those pull, the API is reached at its [`endpoint`], and the [`seats`] tell of etcd.
//!
//! Before the machine runs, [`etcd`] changes the members on listed hosts.
//!
//! [`pools`] reads the pools that pull. Each that changes runs a [`course`], and its nodes sit in the
//! same machine, in [`rounds`], with the steps of [`pulled`]. Last, [`replace`] renews the instances
//! of scaling groups. Apart from any rollout, [`retire`] takes listed machines out of the cluster.

pub mod api;
mod claim;
mod course;
mod documents;
mod drain;
mod drive;
mod endpoint;
mod etcd;
mod exchange;
mod gateway;
mod guard;
mod health;
mod images;
mod launch;
pub mod origin;
mod packs;
mod pods;
mod pools;
mod programs;
mod pulled;
mod push;
mod reboot;
mod replace;
mod retire;
mod rewrite;
mod rollback;
mod rotation;
mod rounds;
mod seats;
mod steps;
mod survey;
mod tally;
#[cfg(test)]
mod tests;
mod vault;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use kbuild_agent::Origin;
use kbuild_store::Progress;
use time::OffsetDateTime;

pub use drive::Watcher;
pub use etcd::Source as EtcdSource;
pub use images::Offer;
pub use retire::Departure;
pub use tally::Unfinished;

use crate::cluster::{Cluster, Name};
use crate::groups::Scaler;
use crate::issuer::Publication;
use crate::pki;
use crate::plan::{Goal, NoImage, Plan, PoolGoal, Selection, Stack, Survey};
use crate::pull::Depth;
use crate::remote::{Places, Remote};
use crate::secrets::Secrets;
use gateway::Gateway;

pub struct Fleet<'a> {
    cluster: &'a Cluster,
    places: &'a Places,
    gateway: Gateway<'a>,
    scaler: Option<Scaler<'a>>,
    parallelism: usize,
    progress: &'a dyn Progress,
    programs: Option<programs::ProgramSource<'a>>,
    images: Option<images::ImageSource<'a>>,
    offers: Mutex<BTreeMap<Name, Result<Arc<Offer>, NoImage>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Errand {
    Apply {
        /// Also what has failed on a host before.
        retry: bool,
        /// Even a new or unhealthy host must be just as the plan found it.
        is_exact: bool,
    },
    RollBack,
}

/// A plan with what it was made from. It has a host for each goal and a pool for each of `pools`, in
/// their order.
pub struct Comparison<'a> {
    pub goals: Vec<Goal<'a>>,
    pub pools: Vec<PoolGoal<'a>>,
    pub selection: Selection,
    pub survey: Survey,
    pub plan: Plan,
    pub publication: Publication,
}

impl api::Transport for Fleet<'_> {
    fn send(&self, call: &kbuild_agent::kubernetes::Call) -> Result<(u16, String)> {
        self.gateway.send(call)
    }
}

impl<'a> Fleet<'a> {
    pub fn new(
        cluster: &'a Cluster,
        places: &'a Places,
        parallelism: Option<usize>,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let remote = Remote::new(cluster, places)?;
        Ok(Self {
            cluster,
            places,
            parallelism: parallelism.unwrap_or(remote.parallelism()),
            gateway: Gateway::new(cluster, places, remote),
            scaler: Scaler::open(cluster, places)?,
            progress,
            programs: None,
            images: None,
            offers: Mutex::default(),
        })
    }

    /// What the selected hosts need. Takes no key and changes nothing.
    pub fn compare(&self, selection: &Selection) -> Result<Comparison<'a>> {
        let secrets = self.secrets()?;
        let now = OffsetDateTime::now_utc();
        let goals = Goal::all(self.cluster, &secrets, selection, now)?;
        let mut pools = PoolGoal::all(self.cluster, &secrets, selection, now)?;
        let mut survey = self.survey(&goals, &secrets)?;
        self.survey_pools(&pools, Depth::Contents, &mut survey);
        let unread = |error| {
            Some(format!(
                "cannot read etcd's members in the store: {error:#}"
            ))
        };
        survey.moved_etcd = self.moved_etcd().unwrap_or_else(unread);
        survey.membership = self.membership(&survey);
        selection.check_nodes(self.cluster, &survey)?;
        let images = self.wanted_images(&goals, &mut survey);
        self.aim_at_images(&mut pools, &survey);
        let mut plan = Plan::new(self.cluster, &goals, &survey);
        plan.add_images(self.cluster, &goals, &survey, &images);
        plan.add_pools(&pools, &survey, selection, OffsetDateTime::now_utc())?;
        plan.check_pools_skew(self.cluster, &pools, &survey);
        plan.add_scaling(&pools, &survey, selection);
        let publication = self.compare_documents(&secrets, selection)?;
        plan.add_publication(&publication);
        let (wanted, recipients) = (pki::wanted(self.cluster)?, &self.cluster.secrets.recipients);
        (plan.warnings).extend(pki::warnings(&wanted, &secrets, recipients, now)?);
        Ok(Comparison {
            goals,
            pools,
            selection: selection.clone(),
            survey,
            plan,
            publication,
        })
    }

    fn secrets(&self) -> Result<Secrets> {
        Secrets::read(&self.places.secrets, &self.cluster.name)
    }

    fn origin(&self, goal: &Stack, checkout: &Origin) -> Origin {
        Origin {
            cluster: Some(self.cluster.name.to_string()),
            pool: Some(goal.pool.name.to_string()),
            ..checkout.clone()
        }
    }
}
