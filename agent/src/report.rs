//! What the agent tells people and kbuild. Readers ignore keys that they do not know.

use std::fmt;

use kbuild_store::Digest;
use serde::{Deserialize, Serialize};

use crate::Generation;

/// What a run did, or would do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub config: Digest,
    /// The generation that is current afterwards. An empty config on a new node makes none.
    pub generation: Option<u64>,
    pub is_new_generation: bool,
    /// An earlier run was cut short, and is settled first.
    pub was_interrupted: bool,
    pub changes: Vec<Change>,
}

impl Report {
    pub fn is_idle(&self) -> bool {
        self.changes.is_empty() && !self.is_new_generation && !self.was_interrupted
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
        if self.is_drift {
            f.write_str(": drift on the host")?;
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub current: Option<Generation>,
    /// The generations that are kept, oldest first.
    pub generations: Vec<Generation>,
    pub was_interrupted: bool,
    /// What applying the current generation again would put right.
    pub drift: Vec<Change>,
}
