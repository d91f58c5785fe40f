//! Moves a node to another image, in place.
//!
//! The idle slot of the [`disk`] is filled from the running one and a [`delta`], and checked with
//! [`verity`]. A boot [`entry`] then gives the image one try, so that any restart before it is
//! confirmed leads back to the old one. [`updater`] takes these steps, and remembers them.

pub mod delta;
mod disk;
pub mod entry;
pub mod gpt;
mod updater;
mod verity;

use std::fmt;

use anyhow::{Context, Result};
use kbuild_store::{Blob, Digest};
use serde::{Deserialize, Serialize};

use crate::Origin;

pub use disk::{Area, root_of};
pub use updater::{answer, settle_at_boot};

/// Tells one image from another, whether or not it is signed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageId {
    pub root_hash: String,
    /// From [`boot_digest`]. A node without a kernel of its own has none.
    pub boot: Option<Digest>,
}

impl ImageId {
    pub fn is(&self, other: &Self) -> bool {
        let boots = self.boot.zip(other.boot);
        self.root_hash == other.root_hash && boots.is_none_or(|(ours, theirs)| ours == theirs)
    }
}

impl fmt::Display for ImageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.12}", self.root_hash)
    }
}

/// The hash of a unified kernel image's sections, which signing leaves as they are.
pub fn boot_digest(uki: &[u8]) -> Result<Digest> {
    let sections = || {
        let number = |at: usize| Some(u32::from_le_bytes(*uki.get(at..)?.first_chunk()?) as usize);
        let pe = number(60)?;
        let (count, table) = (
            number(pe + 6)? & 0xffff,
            pe + 24 + (number(pe + 20)? & 0xffff),
        );
        let last = table + count.checked_sub(1)? * 40;
        uki.get(number(pe + 84)?..number(last + 20)? + number(last + 16)?)
    };
    (sections().map(Digest::of)).context("the unified kernel image is damaged")
}

/// What an image must be, once it is written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub id: ImageId,
    pub root_size: u64,
    pub uki: Blob,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    Root,
    Uki,
}

impl Part {
    /// All that two images share of it lies at multiples of this.
    pub fn block(self) -> usize {
        match self {
            Self::Root => verity::BLOCK,
            Self::Uki => 512,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "call", rename_all = "kebab-case")]
pub enum Call {
    Look,
    /// The [`delta::Index`] of the running image's part.
    Index {
        part: Part,
    },
    /// Gives the previous image up, to make room for this one.
    Begin {
        image: Manifest,
    },
    /// Comes with the bytes that the node lacks.
    Fill {
        part: Part,
        batch: delta::Batch,
    },
    /// Comes with the dm-verity superblock. Verifies what was written, and reboots into it.
    Try {
        origin: Origin,
    },
    /// Reboots into the previous image.
    TryPrevious,
    /// Keeps the image that is on trial, which must be this one.
    Confirm {
        image: ImageId,
    },
    /// Reboots, if an image is on trial. With `why`, it counts as failed.
    Abandon {
        why: Option<String>,
    },
}

impl Call {
    /// What is filled in counts for nothing until it is verified.
    pub fn is_change(&self) -> bool {
        !matches!(self, Self::Look | Self::Index { .. } | Self::Fill { .. })
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    Slots(Box<Slots>),
    Index(delta::Index),
    Done,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slots {
    pub running: ImageId,
    pub boot_id: String,
    /// In bytes. Zero if the disk has no second slot.
    pub idle_size: u64,
    /// The running image is not confirmed, and a restart would leave it.
    pub is_on_trial: bool,
    /// There for as long as the move to the running image is the node's last change.
    pub previous: Option<Previous>,
    /// The last image that was tried and not kept.
    pub failure: Option<Failure>,
    /// The version of the running image's kubelet.
    pub kubernetes: Option<String>,
    /// Where the running image came from, if an update brought it. That need make no generation.
    pub origin: Option<Origin>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Previous {
    pub image: ImageId,
    /// The one that was in force with it.
    pub generation: Option<u64>,
    /// The run of kbuild that left it.
    pub run: Option<u64>,
    /// The version of its kubelet.
    pub kubernetes: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub image: ImageId,
    pub why: String,
}
