//! What each host needs and why, from what its agent reports. Pure.

use std::collections::BTreeMap;

use anyhow::Result;
use kbuild_agent::{Change, Report};
use kbuild_store::Digest;
use serde::Serialize;

use crate::cluster::{Cluster, Host, Name, Pool};

/// What every host of a pool should hold.
pub struct Goal<'a> {
    pub pool: &'a Pool,
    pub config: Digest,
    pub tarball: Vec<u8>,
    /// The spec key behind each path.
    keys: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    None,
    Write,
    /// No agent could be asked, so what the host needs is not known.
    Unreachable,
}

#[derive(Clone, Debug, Serialize)]
pub struct HostPlan {
    pub name: Name,
    pub pool: Name,
    pub action: Action,
    pub causes: Vec<String>,
    pub changes: Vec<Change>,
    /// Why the host was not reached, or why the action cannot be carried out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Plan {
    pub hosts: Vec<HostPlan>,
}

/// What came of asking a host.
pub enum Answer {
    Report(Report),
    /// The agent answered that it cannot, or was lost on the way.
    Failed(String),
    Unreachable(String),
}

impl<'a> Goal<'a> {
    /// One for each pool that lists hosts.
    pub fn all(cluster: &'a Cluster) -> Result<Vec<Self>> {
        let pools = cluster.pools.values().filter(|pool| !pool.hosts.is_empty());
        pools.map(|pool| Self::new(cluster, pool)).collect()
    }

    fn new(cluster: &Cluster, pool: &'a Pool) -> Result<Self> {
        let secrets = crate::secrets::Secrets::empty(std::path::Path::new(""));
        let crate::node::Layer {
            tarball, bundle, ..
        } = crate::node::pool_layer(cluster, pool, &secrets)?;
        let keys = bundle
            .entries
            .into_iter()
            .map(|(path, entry)| (path, entry.origin));
        Ok(Self {
            pool,
            config: Digest::of(&tarball),
            tarball,
            keys: keys.collect(),
        })
    }

    pub fn judge(&self, host: &Host, answer: Answer) -> HostPlan {
        let (action, causes, changes, error) = match answer {
            Answer::Report(report) if report.is_idle() => (Action::None, vec![], vec![], None),
            Answer::Report(report) => (Action::Write, self.causes(&report), report.changes, None),
            Answer::Failed(why) => (Action::Write, vec![why.clone()], vec![], Some(why)),
            Answer::Unreachable(why) => (Action::Unreachable, vec![why.clone()], vec![], Some(why)),
        };
        HostPlan {
            name: host.name.clone(),
            pool: self.pool.name.clone(),
            action,
            causes,
            changes,
            error,
        }
    }

    fn causes(&self, report: &Report) -> Vec<String> {
        let cause = |change: &Change| match self.keys.get(&change.path) {
            _ if change.is_drift => change.to_string(),
            Some(key) => format!("{change}: {key}"),
            None => format!("{change}: no longer in pools.{}", self.pool.name),
        };
        let mut causes: Vec<String> = report.changes.iter().map(cause).collect();
        if report.is_new_generation && causes.is_empty() {
            let config = self.config.short();
            causes.push(format!("record config {config}, which changes no file"));
        }
        if report.was_interrupted {
            causes.insert(0, "settle an earlier run that was cut short".into());
        }
        causes
    }
}

impl HostPlan {
    /// Whether there is something to do, with nothing known to prevent it.
    pub fn is_pending(&self) -> bool {
        self.action != Action::None && self.error.is_none()
    }
}
