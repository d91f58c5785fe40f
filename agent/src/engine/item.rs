//! What can be at a path on a node, as plain values.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use kbuild_store::{Blob, Digest};
use serde::{Deserialize, Serialize};

use crate::config::Mode;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
}

impl Ids {
    /// In a plan, for accounts that are yet to be made. To `chown` it means "leave it as it is".
    pub const UNMADE: Self = Self {
        uid: u32::MAX,
        gid: u32::MAX,
    };
}

impl fmt::Display for Ids {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = |id: u32| match id {
            u32::MAX => "new".into(),
            id => id.to_string(),
        };
        write!(f, "{}:{}", shown(self.uid), shown(self.gid))
    }
}

/// All that the agent sets on a directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rights {
    pub mode: Mode,
    pub ids: Ids,
}

impl Rights {
    pub fn differences(self, wanted: Self) -> Vec<String> {
        let as_file = |rights: Self| Item::file(Blob::of(&[]), rights.mode, rights.ids);
        as_file(self).differences(&as_file(wanted))
    }
}

/// Something that the agent can write, keep a copy of and put back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Item {
    File {
        content: Blob,
        mode: Mode,
        ids: Ids,
        /// Extended attributes, which hold ACLs, capabilities and labels. Restored, never compared.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        attributes: BTreeMap<String, Vec<u8>>,
    },
    Symlink {
        target: PathBuf,
        ids: Ids,
    },
}

impl Item {
    pub fn file(content: Blob, mode: Mode, ids: Ids) -> Self {
        Self::File {
            content,
            mode,
            ids,
            attributes: BTreeMap::new(),
        }
    }

    pub fn content(&self) -> Option<Blob> {
        match self {
            Self::File { content, .. } => Some(*content),
            Self::Symlink { .. } => None,
        }
    }

    pub fn digest(&self) -> Option<Digest> {
        self.content().map(|content| content.digest)
    }

    pub fn ids(&self) -> Ids {
        let (Self::File { ids, .. } | Self::Symlink { ids, .. }) = self;
        *ids
    }

    /// What must change to turn this into `wanted`, in words.
    pub fn differences(&self, wanted: &Self) -> Vec<String> {
        let mut found = Vec::new();
        match (self, wanted) {
            (Self::File { mode: old, .. }, Self::File { mode: new, .. }) => {
                found.extend((self.content() != wanted.content()).then(|| "content".into()));
                found.extend((old != new).then(|| format!("mode {old} → {new}")));
            }
            (Self::Symlink { target: old, .. }, Self::Symlink { target: new, .. }) => {
                found.extend((old != new).then(|| "target".into()));
            }
            (Self::Symlink { .. }, Self::File { .. }) => found.push("symlink → file".into()),
            (Self::File { .. }, Self::Symlink { .. }) => found.push("file → symlink".into()),
        }
        let (old, new) = (self.ids(), wanted.ids());
        found.extend((old != new).then(|| format!("owner {old} → {new}")));
        found
    }
}

/// What is at a path now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Empty,
    Item(Item),
    Directory,
    /// A device, a socket or the like.
    Other,
}

/// Where a directory's name leads.
#[derive(Clone, Debug, Default)]
pub struct Location {
    /// With no symlink in it.
    pub path: PathBuf,
    /// The directories that would have to be made, outermost first.
    pub missing: Vec<PathBuf>,
    /// What stands where the first of those should be.
    pub obstacle: Option<Place>,
}
