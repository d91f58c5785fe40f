//! Whether a host serves: as it was found, and again after a change.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kbuild_agent::Health;
use serde_json::Value;

use super::api::{Api, persist};
use super::{Fleet, exchange};
use crate::cluster::{Host, Pool};
use crate::plan::rollout::Condition;
use crate::plan::{Answer, Nodes, Survey};
use crate::puppet;

pub fn problems(health: &[Health]) -> impl Iterator<Item = &Health> {
    health.iter().filter(|one| one.problem.is_some())
}

/// Fails with the problems that are not among the `known`. Puppet's never are: a run that has
/// failed is made again, so its failure is news.
pub fn check(health: &[Health], known: &BTreeSet<&str>) -> Result<()> {
    let is_new = |name: &str| !known.contains(name) || puppet::service::is_named(name);
    let new = problems(health).filter(|one| is_new(&one.name));
    let new = Vec::from_iter(new.map(Health::to_string));
    ensure!(new.is_empty(), new.join("; "));
    Ok(())
}

pub struct Wait<'a> {
    pub pool: &'a Pool,
    pub host: &'a Host,
    /// The units and checks that were failing before, and need not pass now.
    pub known: BTreeSet<&'a str>,
    /// What the Node says may date from before a restart.
    pub doubts_node: bool,
    pub patience: Duration,
}

/// Asks again and again whether one Node is Ready.
pub struct NodeWatch {
    /// What the Node says may date from before a restart.
    is_doubted: bool,
    first_beat: Option<Value>,
}

impl NodeWatch {
    pub fn new(is_doubted: bool) -> Self {
        Self {
            is_doubted,
            first_beat: None,
        }
    }

    pub fn check(&mut self, api: Api, name: &str) -> Result<()> {
        let mut beats = true;
        if self.is_doubted {
            // A renewal since the restart shows that the new kubelet is the one that speaks.
            let beat = api.heartbeat(name).ok();
            self.first_beat = self.first_beat.take().or(beat.clone());
            beats = beat.is_some() && beat != self.first_beat;
        }
        let node = api.node(name)?;
        ensure!(
            node.is_ready,
            "its Node is not Ready: {}",
            node.ready_message
        );
        ensure!(beats, "its kubelet does not renew its lease");
        Ok(())
    }
}

impl Fleet<'_> {
    pub(super) fn has_readiness(&self, pool: &Pool) -> bool {
        let kubernetes = self.cluster.kubernetes.as_ref();
        pool.has_nodes() && kubernetes.is_some_and(|kubernetes| kubernetes.options.pod_network)
    }

    fn check_servers(&self, pool: &Pool, host: &Host) -> Result<()> {
        if self.gateway.is_etcd(host) {
            self.gateway.check_etcd(host)?;
        }
        if pool.runs_control_plane() {
            self.gateway.check_api(host)?;
        }
        Ok(())
    }

    /// A Kubernetes host is judged by what it does for the cluster. Were a user's check enough to
    /// make it count as down, one that failed everywhere would lift every limit.
    pub(super) fn condition(&self, pool: &Pool, host: &Host, survey: &Survey) -> Condition {
        let health = match survey.hosts.get(&host.name) {
            Some(Answer::Reached(reached)) if reached.status.current.is_none() => {
                return Condition::New;
            }
            Some(Answer::Reached(reached)) => &reached.status.health[..],
            Some(Answer::Failed(_) | Answer::Unreachable(_)) => return Condition::Unreachable,
            None => &[],
        };
        let is_down = if pool.runs_kubernetes() {
            let is_known = self.has_readiness(pool) && matches!(survey.nodes, Nodes::Listed(_));
            let is_ready = survey.node(&host.name).is_some_and(|node| node.is_ready);
            (is_known && !is_ready) || self.check_servers(pool, host).is_err()
        } else {
            problems(health).next().is_some()
        };
        if is_down {
            Condition::Down
        } else {
            Condition::Serving
        }
    }

    pub(super) fn await_health(&self, wait: &Wait) -> Result<()> {
        let Wait { pool, host, .. } = *wait;
        let api = Api(&self.gateway);
        let (mut session, mut node) = (None, NodeWatch::new(wait.doubts_node));
        let attempt = || {
            let ready = self
                .has_readiness(pool)
                .then(|| node.check(api, &host.name));
            let mut open = session
                .take()
                .map_or_else(|| self.gateway.remote.connect(host), Ok)?;
            let status = exchange::status(&mut open)?;
            session = Some(open);
            check(&status.health, &wait.known)?;
            self.check_servers(pool, host)?;
            ready.unwrap_or(Ok(()))
        };
        let seconds = wait.patience.as_secs();
        persist(wait.patience, attempt)
            .with_context(|| format!("not healthy after {seconds} seconds"))
    }
}
