//! What a config puts at a path, and what a change there sets off.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, ensure};
use kbuild_store::Digest;
use serde::{Deserialize, Serialize};

use super::{Account, Mode, SecretRef, UnitName, is_default};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub kind: Kind,
    pub effects: Effects,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    File {
        /// The literal bytes, without the secrets.
        content: Arc<[u8]>,
        /// In order of offset.
        secrets: Vec<Splice>,
        access: Access,
    },
    Directory(Access),
    Symlink {
        target: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    pub mode: Mode,
    pub owner: Account,
    pub group: Account,
}

/// A secret's value goes in before the literal byte at offset `at`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Splice {
    pub at: u64,
    pub secret: SecretRef,
}

/// What follows when the path changes on a node, also by drift or by leaving the config.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Effects {
    #[serde(skip_serializing_if = "is_default")]
    pub restart: BTreeSet<UnitName>,
    #[serde(skip_serializing_if = "is_default")]
    pub reload: BTreeSet<UnitName>,
    /// The change disrupts pods.
    #[serde(skip_serializing_if = "is_default")]
    pub drain: bool,
    /// Going back never undoes the change.
    #[serde(skip_serializing_if = "is_default")]
    pub one_way: bool,
}

impl Access {
    pub fn root(mode: u32) -> Self {
        Self {
            mode: Mode::from_bits(mode),
            owner: Account::default(),
            group: Account::default(),
        }
    }
}

impl Entry {
    /// A file of root's, with no secrets and no effects.
    pub fn file(content: impl AsRef<[u8]>, mode: u32) -> Self {
        Self::from(Kind::File {
            content: content.as_ref().into(),
            secrets: Vec::new(),
            access: Access::root(mode),
        })
    }

    pub fn splices(&self) -> &[Splice] {
        match &self.kind {
            Kind::File { secrets, .. } => secrets,
            _ => &[],
        }
    }

    pub(crate) fn content(&self) -> Option<(&[u8], &Access)> {
        match &self.kind {
            Kind::File {
                content, access, ..
            } => Some((content, access)),
            _ => None,
        }
    }
}

impl From<Kind> for Entry {
    fn from(kind: Kind) -> Self {
        let effects = Effects::default();
        Self { kind, effects }
    }
}

/// An entry as a manifest writes it: one flat table.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case", deny_unknown_fields)]
pub(super) enum Written {
    File {
        digest: Digest,
        size: u64,
        mode: Mode,
        #[serde(default, skip_serializing_if = "is_default")]
        owner: Account,
        #[serde(default, skip_serializing_if = "is_default")]
        group: Account,
        #[serde(default, skip_serializing_if = "is_default")]
        secrets: Vec<Splice>,
        #[serde(default, skip_serializing_if = "is_default")]
        on_change: Effects,
    },
    Directory {
        mode: Mode,
        #[serde(default, skip_serializing_if = "is_default")]
        owner: Account,
        #[serde(default, skip_serializing_if = "is_default")]
        group: Account,
        #[serde(default, skip_serializing_if = "is_default")]
        on_change: Effects,
    },
    Symlink {
        target: String,
        #[serde(default, skip_serializing_if = "is_default")]
        on_change: Effects,
    },
}

impl From<&Entry> for Written {
    fn from(entry: &Entry) -> Self {
        let on_change = entry.effects.clone();
        match entry.kind.clone() {
            Kind::File {
                content,
                secrets,
                access: Access { mode, owner, group },
            } => Self::File {
                digest: Digest::of(&content),
                size: content.len() as u64,
                mode,
                owner,
                group,
                secrets,
                on_change,
            },
            Kind::Directory(Access { mode, owner, group }) => Self::Directory {
                mode,
                owner,
                group,
                on_change,
            },
            Kind::Symlink { target } => Self::Symlink { target, on_change },
        }
    }
}

impl Written {
    /// `member` gives a file's bytes and mode as the tarball has them.
    pub fn into_entry<'a>(self, member: impl FnOnce() -> Result<(&'a [u8], u32)>) -> Result<Entry> {
        let (kind, effects) = match self {
            Self::File {
                digest,
                size,
                mode,
                owner,
                group,
                secrets,
                on_change,
            } => {
                let (bytes, found_mode) = member()?;
                ensure!(
                    bytes.len() as u64 == size && Digest::of(bytes) == digest,
                    "it does not have the size and digest that the manifest gives"
                );
                ensure!(
                    found_mode == mode.bits(),
                    "it does not have the mode that the manifest gives"
                );
                let file = Kind::File {
                    content: bytes.into(),
                    secrets,
                    access: Access { mode, owner, group },
                };
                (file, on_change)
            }
            Self::Directory {
                mode,
                owner,
                group,
                on_change,
            } => (Kind::Directory(Access { mode, owner, group }), on_change),
            Self::Symlink { target, on_change } => (Kind::Symlink { target }, on_change),
        };
        Ok(Entry { kind, effects })
    }
}
