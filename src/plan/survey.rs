//! What the hosts, the API and git said, as plain data.

use std::collections::{BTreeMap, BTreeSet};

use kbuild_agent::slots::Slots;
use kbuild_agent::{Origin, Report, Status};
use time::OffsetDateTime;

use super::{NodeState, PoolSurvey};
use crate::cluster::{Name, Pool};
use crate::etcd::membership::Membership;
use crate::groups::Roster;

#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// A selected host that is not here counts as unreachable.
    pub hosts: BTreeMap<Name, Answer>,
    /// For each of those that runs a kbuild image, and whose pool has one.
    pub slots: BTreeMap<Name, Result<Slots, String>>,
    /// For each selected pool that pulls: what the store holds, or why it cannot be read.
    pub pools: BTreeMap<Name, Result<PoolSurvey, String>>,
    /// For each of those that is in AWS's scaling groups, if AWS was asked.
    pub groups: BTreeMap<Name, Result<Roster, String>>,
    pub nodes: Nodes,
    /// Empty if no member could be asked.
    pub etcd_members: Vec<EtcdMember>,
    /// What is to change among them, on listed hosts.
    pub membership: Membership,
    /// Why a change to etcd's list of members is refused, where etcd has run on seats.
    pub moved_etcd: Option<String>,
    pub checkout: Checkout,
}

/// What came of asking a host.
#[derive(Clone, Debug)]
pub enum Answer {
    Reached(Box<Reached>),
    /// The agent answered that it cannot, or was lost on the way.
    Failed(String),
    Unreachable(String),
}

#[derive(Clone, Debug)]
pub struct Reached {
    pub status: Status,
    /// What applying the host's goal would do, or why the agent refuses it.
    pub report: Result<Report, String>,
}

#[derive(Clone, Debug, Default)]
pub enum Nodes {
    /// There is no control plane, or none has been set up yet.
    #[default]
    NoApi,
    /// Why no API server answered.
    Unknown(String),
    /// Every Node of the cluster, selected or not.
    Listed(BTreeMap<String, NodeState>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdMember {
    /// Empty until it has started.
    pub name: String,
}

/// What tells whether this checkout is behind the hosts.
#[derive(Clone, Debug, Default)]
pub struct Checkout {
    /// Of the commits that the hosts' generations name, those that are not in its history.
    pub missing_commits: BTreeSet<String>,
    /// The fingerprint of its CA, if it has one.
    pub ca: Option<String>,
    /// Those that it had before each stage of a rotation.
    pub earlier_cas: BTreeSet<String>,
}

impl Survey {
    pub fn is_set_up(&self, host: &Name) -> bool {
        matches!(self.hosts.get(host), Some(Answer::Reached(it)) if it.status.current.is_some())
    }

    /// With no API to ask, a host that has a generation may well do so.
    pub fn may_run_pods(&self, host: &Name) -> bool {
        let is_unlisted = !matches!(self.nodes, Nodes::Listed(_));
        self.node(host).is_some() || (is_unlisted && self.is_set_up(host))
    }

    pub fn roster(&self, pool: &str) -> Option<&Roster> {
        self.groups.get(pool)?.as_ref().ok()
    }

    pub fn pool(&self, name: &str) -> Option<&PoolSurvey> {
        self.pools.get(name)?.as_ref().ok()
    }

    /// Whether the API says that a machine of `pool`, which should be a Node, is none.
    pub fn lacks_node(&self, pool: &Pool, name: &str) -> bool {
        pool.has_nodes() && matches!(self.nodes, Nodes::Listed(_)) && self.node(name).is_none()
    }

    /// Whether the kubelet of that name is known to be at work.
    pub fn has_live_node(&self, name: &str, now: OffsetDateTime) -> bool {
        self.node(name)
            .is_some_and(|node| node.has_fresh_lease(now))
    }

    pub fn node(&self, name: &str) -> Option<&NodeState> {
        match &self.nodes {
            Nodes::Listed(nodes) => nodes.get(name),
            Nodes::NoApi | Nodes::Unknown(_) => None,
        }
    }
}

impl Checkout {
    /// Why applying from here could undo the generation that came from `origin`.
    pub fn staleness(&self, origin: &Origin) -> Option<String> {
        let by = origin.applied_by.as_deref().unwrap_or("somebody");
        let is_known = |ca: &String| self.ca.as_ref() == Some(ca) || self.earlier_cas.contains(ca);
        if !origin.ca.as_ref().is_none_or(is_known) {
            let other = "another CA or an earlier stage of a rotation";
            let holds = self.ca.as_ref().map_or("no CA", |_| other);
            return Some(format!(
                "this checkout holds {holds}, and the host trusts the one that {by} applied; \
                 get that kbuild.secrets from version control"
            ));
        }
        let commit = origin.commit.as_ref()?;
        self.missing_commits.contains(commit).then(|| {
            let commit: String = commit.chars().take(12).collect();
            format!("this checkout lacks commit {commit}, which {by} applied; pull or merge it")
        })
    }
}
