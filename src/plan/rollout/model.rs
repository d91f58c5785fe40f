//! What a rollout is told, and what it says. Groups and members go by their place in its lists.

pub use kbuild_agent::kubernetes::Quorum;

use crate::cluster::Role;
use crate::plan::{Action, HostPlan, NodeState};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Only where machines are replaced. A bastion's config is changed with the others'.
    Bastions,
    /// Only where the control plane goes back to a version that their kubelets are too new for.
    WorkersAhead,
    Etcd,
    ControlPlane,
    Workers,
    Others,
}

impl From<Role> for Stage {
    fn from(role: Role) -> Self {
        match role {
            Role::Etcd => Self::Etcd,
            Role::ControlPlane => Self::ControlPlane,
            Role::Worker => Self::Workers,
            Role::Bastion | Role::Plain => Self::Others,
        }
    }
}

/// A pool.
#[derive(Clone, Copy, Debug)]
pub struct Group {
    pub stage: Stage,
    pub max_unavailable: usize,
    /// Its members fetch a change themselves, so they need no connection each.
    pub pulls: bool,
}

impl Group {
    pub fn put_workers_ahead(&mut self) {
        if self.stage == Stage::Workers {
            self.stage = Stage::WorkersAhead;
        }
    }

    pub(super) fn limit(&self) -> usize {
        self.max_unavailable.max(1)
    }
}

/// A host, as it was found.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    pub group: usize,
    pub is_etcd: bool,
    pub condition: Condition,
    pub cordon: Cordon,
    /// It holds a change that an earlier run did not see through.
    pub is_pending: bool,
    /// `None` for a host that is not to be touched, which still counts if it is unavailable.
    pub work: Option<Work>,
}

impl Member {
    pub(super) fn was_left_midway(&self) -> bool {
        self.is_pending || self.cordon == Cordon::Ours
    }

    /// The work, if there is any and the host can be reached.
    pub(super) fn due(&self) -> Option<Work> {
        let is_due = |work: &Work| *work != Work::default() || self.was_left_midway();
        (self.work).filter(|work| is_due(work) && self.condition != Condition::Unreachable)
    }

    pub fn is_laggard(&self) -> bool {
        self.condition == Condition::Down && self.work.is_some() && self.due().is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// It has never been set up, so it serves nothing.
    New,
    Serving,
    Down,
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cordon {
    None,
    /// Left by an earlier run.
    Ours,
    /// Somebody else's, and not ours to lift.
    Theirs,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    pub impact: Impact,
    pub drains: bool,
    pub restarts_etcd: bool,
    pub relabels: bool,
}

impl Work {
    /// Leaves out etcd and labels.
    pub fn of(plan: &HostPlan, condition: Condition, node: Option<&NodeState>) -> Self {
        Self {
            impact: match plan.needs_apply {
                false => Impact::None,
                true if matches!(plan.action, Action::Restart | Action::Reboot) || plan.drains => {
                    Impact::Disruptive
                }
                true => Impact::Quiet,
            },
            // Pods cannot end on a Node that is not Ready. One that cannot be seen may well have some.
            drains: plan.drains
                && condition != Condition::New
                && node.map_or(condition == Condition::Serving, |node| node.is_ready),
            ..Self::default()
        }
    }
}

/// What a change does to the host itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Impact {
    #[default]
    None,
    /// It goes on serving.
    Quiet,
    /// It is unavailable for a while.
    Disruptive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Answered by [`Event::Counted`].
    CountQuorum,
    Cordon,
    Drain,
    /// Makes the change and confirms it. On failure the host is left as it was.
    Apply,
    Relabel,
    AwaitHealth,
    /// Undoes a confirmed change, after which the host did not become healthy.
    Revert,
    Uncordon,
    /// Takes a machine out of its scaling group, which starts another. It goes on serving.
    Detach,
    /// Until its scaling group is at full strength without it.
    AwaitSuccessor,
    Terminate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Command {
    pub member: usize,
    pub step: Step,
}

/// Each command is answered by one event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Done {
        member: usize,
    },
    Failed {
        member: usize,
        why: String,
    },
    Counted {
        member: usize,
        quorum: Quorum,
    },
    /// The machine has left its pool. That is no failure, and proves nothing of the change.
    Gone {
        member: usize,
    },
    /// News of a member's health, which answers no command.
    Seen {
        member: usize,
        is_down: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// There was nothing to do.
    Untouched,
    Done,
    Gone,
    Unreachable,
    Failed(String),
    /// The rollout stopped before it was through with this member.
    Waiting,
    /// Its pool has too many members unavailable, namely these.
    NoRoom {
        out: Vec<usize>,
    },
}

impl Outcome {
    pub(super) fn at_first(member: &Member) -> Self {
        match member.work {
            None => Self::Untouched,
            Some(_) if member.condition == Condition::Unreachable => Self::Unreachable,
            Some(_) if member.due().is_some() || member.is_laggard() => Self::Waiting,
            Some(_) => Self::Untouched,
        }
    }

    pub fn is_success(&self) -> bool {
        matches!(self, Self::Untouched | Self::Done | Self::Gone)
    }
}
