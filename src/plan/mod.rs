//! What each host needs and why. Pure.
//!
//! A [`Goal`] is what a host should hold, and a [`Survey`] is what the hosts and the API said.
//! [`Plan::new`] compares the two; [`against`] compares two versions of the spec in the same terms.
//! A [`PlanFile`] pins a plan for later, and [`status`] says how far each host is from its goal.
//! [`pulled`] adds the pools that pull, and their nodes, and [`scaling`] the instances to replace.

pub mod against;
mod causes;
mod describe;
mod diff;
mod file;
mod goal;
mod images;
mod issuer;
mod judge;
mod logins;
mod machines;
mod markdown;
mod members;
mod nodes;
mod pulled;
pub mod rollout;
pub mod scaling;
mod selection;
mod skew;
pub mod status;
mod strays;
mod survey;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use kbuild_agent::Change;
use kbuild_store::Digest;
use serde::{Deserialize, Serialize};

pub use file::PlanFile;
pub use goal::{Goal, Stack};
pub use images::{NoImage, Shift, Switch, WantedImage, WantedImages};
pub use issuer::rollback_caution;
pub use nodes::{NodePatch, NodeState, NodeTaint, node_patch};
pub use pulled::{ImageGoal, PoolGoal, PoolSurvey, Stored};
pub use scaling::Scaling;
pub use selection::Selection;
pub use strays::{Stray, StrayKind};
pub use survey::{Answer, Checkout, EtcdMember, Nodes, Reached, Survey};

use crate::cluster::{Name, Pool};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Plan {
    /// In the order of the goals, then the nodes that pull, and then the managed pools.
    pub hosts: Vec<HostPlan>,
    /// For each pool that pulls, what moving its pointer means. Its `name` is the pool's.
    pub pools: Vec<HostPlan>,
    /// What has left the spec. `reapply` removes none of it.
    pub removed: Vec<Stray>,
    /// Changes that are no host's, such as an image's inputs or a managed pool's size.
    pub others: Vec<Other>,
    /// What the plan could not see, or what will soon need attention.
    pub warnings: Vec<String>,
    #[serde(skip)]
    pub scaling: Scaling,
    #[serde(skip)]
    pub shift: Shift,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    None,
    /// Files, labels or taints change, and nothing restarts. A unit may reload.
    Write,
    Restart,
    /// It starts another image, in place.
    Reboot,
    /// Its controller or its scaling group starts another machine in its place.
    Replace,
    /// No agent could be asked, so what the host needs is not known.
    Unreachable,
}

#[derive(Clone, Debug, Serialize)]
pub struct HostPlan {
    pub name: Name,
    pub pool: Name,
    pub action: Action,
    pub causes: Vec<String>,
    /// Whether its Node is cordoned and drained first.
    pub drains: bool,
    /// The units that start or restart.
    pub restarts: Vec<String>,
    pub changes: Vec<Change>,
    /// Unified, one for each changed file whose text may be shown.
    pub diffs: Vec<Arc<str>>,
    /// Why the host was not reached, or why the action cannot be carried out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Why `reapply` refuses this checkout, short of `--force`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stale: Option<String>,
    /// How this very config failed here before, so that it is not applied again unasked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_before: Option<String>,
    /// Whether the agent has anything to do, as opposed to the API alone.
    #[serde(skip)]
    pub needs_apply: bool,
    #[serde(skip)]
    pub node_patch: Option<NodePatch>,
    /// The agent's name for the host's state and what would be done to it.
    #[serde(skip)]
    pub fingerprint: Option<Digest>,
    #[serde(skip)]
    pub switch: Option<Switch>,
    /// An `error` that keeps `reapply` from changing any host.
    #[serde(skip)]
    pub refusal: Option<String>,
}

/// A changed `image/NAME`, `pool/NAME` or `issuer/NAME`, or `machines` for the objects that are no pool's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Other {
    pub name: String,
    pub causes: Vec<String>,
}

impl Plan {
    pub fn hosts_and_pools(&self) -> impl Iterator<Item = &HostPlan> {
        self.hosts.iter().chain(&self.pools)
    }

    /// What `--exit-code` tells. Strays do not count, since no `reapply` would settle them.
    pub fn has_changes(&self) -> bool {
        let is_edit = |stray: &Stray| stray.kind == StrayKind::Host;
        self.hosts_and_pools().any(HostPlan::is_pending)
            || self.removed.iter().any(is_edit)
            || !self.others.is_empty()
    }
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Write => "write",
            Self::Restart => "restart",
            Self::Reboot => "reboot",
            Self::Replace => "replace",
            Self::Unreachable => "unreachable",
        }
    }
}

impl HostPlan {
    /// A host that needs nothing.
    pub fn idle(pool: &Pool, name: &Name) -> Self {
        Self {
            name: name.clone(),
            pool: pool.name.clone(),
            action: Action::None,
            causes: Vec::new(),
            drains: false,
            restarts: Vec::new(),
            changes: Vec::new(),
            diffs: Vec::new(),
            error: None,
            stale: None,
            failed_before: None,
            needs_apply: false,
            node_patch: None,
            fingerprint: None,
            switch: None,
            refusal: None,
        }
    }

    /// Whether the kubelet or what runs its pods starts anew.
    pub fn restarts_runtime(&self) -> bool {
        self.restarts("kubelet.service") || self.restarts("containerd.service")
    }

    pub fn restarts(&self, unit: &str) -> bool {
        self.action == Action::Reboot || self.restarts.iter().any(|it| it == unit)
    }

    /// Adds a reason to write, unless there is already more to do.
    fn add_cause(&mut self, cause: impl Into<String>) {
        self.action = self.action.max(Action::Write);
        self.causes.push(cause.into());
    }

    /// Whether there is something to do, with nothing known to prevent it.
    pub fn is_pending(&self) -> bool {
        self.action != Action::None && self.error.is_none()
    }
}
