//! What the agent tells people and kbuild. Readers ignore keys that they do not know.

use std::collections::BTreeMap;
use std::fmt;
use std::time::SystemTime;

use kbuild_store::Digest;
use serde::{Deserialize, Serialize};

use crate::Generation;
use crate::config::UnitName;

/// What a run did, or would do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The pool's layer.
    pub config: Digest,
    pub host_config: Option<Digest>,
    /// The generation that is current afterwards. An empty config on a new node makes none.
    pub generation: Option<u64>,
    pub is_new_generation: bool,
    /// An earlier run was cut short or never confirmed, and this one settles it.
    pub was_interrupted: bool,
    pub changes: Vec<Change>,
    pub units: Vec<UnitChange>,
    /// Such as `add user alice`.
    pub users: Vec<String>,
    /// Some change disrupts pods.
    pub needs_drain: bool,
    /// What cannot be done here, for want of systemd or under `--root`.
    pub skipped: Vec<String>,
    /// Covers the layers, the generation in force, and the changes to files and users.
    pub fingerprint: Digest,
    /// In a plan: the inputs that came with the generation in force. Else null.
    pub recorded_inputs: serde_json::Value,
    /// These very layers failed here before, and are applied only with `retry`.
    pub failed_before: Option<Failure>,
    pub outcome: Outcome,
    /// After a run: what is unwell, but was no reason to go back.
    pub unhealthy: Vec<Health>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Outcome {
    #[default]
    Planned,
    Done,
    /// In force, but undone unless `generation` is confirmed within so many seconds.
    Pending {
        seconds: u64,
    },
    /// It failed, and the node is on its last good generation.
    WentBack {
        why: String,
    },
}

impl Report {
    /// A plan with nothing to do.
    pub fn idle(config: Digest, host_config: Option<Digest>) -> Self {
        Self {
            config,
            host_config,
            generation: None,
            is_new_generation: false,
            was_interrupted: false,
            changes: Vec::new(),
            units: Vec::new(),
            users: Vec::new(),
            needs_drain: false,
            skipped: Vec::new(),
            fingerprint: config,
            recorded_inputs: serde_json::Value::Null,
            failed_before: None,
            outcome: Outcome::Planned,
            unhealthy: Vec::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        let is_same = self.changes.is_empty() && self.units.is_empty() && self.users.is_empty();
        is_same && !self.is_new_generation && !self.was_interrupted
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub path: String,
    pub kind: ChangeKind,
    /// What differs, such as `content` or `mode 0644 → 0600`. Never a file's bytes.
    pub details: Vec<String>,
    /// The config asks for what it did before; it is the node that has moved.
    pub is_drift: bool,
    /// In a plan: the text that goes. Never of a file that has or had secrets, or that others
    /// may not read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub old_text: Option<String>,
    /// For a link that enables or masks a unit, and so is no entry of the config: that unit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<UnitName>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ChangeKind {
    Add,
    Change,
    Remove,
    /// The node's own file is kept aside, and the path becomes kbuild's.
    TakeOver,
    /// The node's own file is put back.
    Restore,
}

const DRIFT: &str = ": drift on the host";

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.kind {
            ChangeKind::Add => "add",
            ChangeKind::Change => "change",
            ChangeKind::Remove => "remove",
            ChangeKind::TakeOver => "take over",
            ChangeKind::Restore => "restore",
        };
        write!(f, "{verb} {}", self.path)?;
        if !self.details.is_empty() {
            write!(f, " ({})", self.details.join(", "))?;
        }
        f.write_str(if self.is_drift { DRIFT } else { "" })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnitChange {
    pub unit: UnitName,
    pub action: UnitAction,
    /// The changed paths that call for it.
    pub paths: Vec<String>,
    /// The unit should have been running, or stopped, already.
    pub is_drift: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum UnitAction {
    Stop,
    Reload,
    Restart,
    Start,
}

impl fmt::Display for UnitAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Stop => "stop",
            Self::Reload => "reload",
            Self::Restart => "restart",
            Self::Start => "start",
        })
    }
}

impl fmt::Display for UnitChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let drift = if self.is_drift { DRIFT } else { "" };
        write!(f, "{} {}{drift}", self.action, self.unit)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    /// A unit's name, or `check NAME`.
    pub name: String,
    /// `None` if it is well.
    pub problem: Option<String>,
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let problem = self.problem.as_deref().unwrap_or("is well");
        write!(f, "{} {problem}", self.name)
    }
}

/// Why the node last went back by itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub config: Digest,
    pub host_config: Option<Digest>,
    /// Seconds since 1970, by the node's clock.
    pub at: u64,
    pub why: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// The generation in force, even if it is pending.
    pub current: Option<Generation>,
    /// The number of the current generation, while it is not confirmed.
    pub pending: Option<u64>,
    /// The generations that are kept, oldest first.
    pub generations: Vec<Generation>,
    pub was_interrupted: bool,
    /// What applying the current generation again would put right.
    pub drift: Vec<Change>,
    pub unit_drift: Vec<UnitChange>,
    pub user_drift: Vec<String>,
    /// Kept until there is a new generation.
    pub last_error: Option<Failure>,
    /// Every enabled unit and every check, tried once just now.
    pub health: Vec<Health>,
    /// The running image's verity root hash.
    pub root_hash: Option<String>,
    /// The host runs a kbuild image, and this agent can update it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_slots: bool,
    /// When each certificate ends, in seconds since 1970.
    pub certificates: BTreeMap<String, i64>,
    /// Those in use that come from a CA's predecessor. Absent from an agent that never replaces such.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub superseded_certificates: Option<Vec<String>>,
}

/// Seconds since 1970, as reports and records give a time.
pub(crate) fn now() -> u64 {
    (SystemTime::UNIX_EPOCH.elapsed()).map_or(0, |time| time.as_secs())
}
