//! File contents, kept in the form that the root file system needs.
//!
//! A file is compressed once, alone, when it enters the store. Its blocks and their dm-verity
//! hashes then serve every image that holds it, and there is no uncompressed copy.
//!
//! A pack is three objects:
//!
//! ```text
//! small     files of up to MAX_INLINE bytes, raw, end to end
//! blocks    the other files, in chunks of 128 KiB. A chunk is one zstd frame with zeros before
//!           it, or, if that would save no block, its own bytes with zeros after them
//! index     for each chunk: its number of blocks (one byte), then each block's verity hash
//! ```
//!
//! A file's blocks and index entries depend on its bytes alone.

mod read;
#[cfg(test)]
pub(crate) mod tests;
mod write;

use std::sync::Arc;

use kbuild_store::{Blob, Digest, Output};
use serde::{Deserialize, Serialize};

pub use read::ContentReader;
pub(crate) use read::MAX_WHOLE;
pub use write::PackWriter;

use crate::verity::{BLOCK, Hash};

/// Raised whenever equal files would be packed differently. Part of every packing step's key.
pub const PACK_VERSION: u32 = 1;

/// How much of a file goes into one zstd frame.
pub(crate) const CHUNK: usize = 128 << 10;

/// The largest file that fits in a block after an inode, whatever its owner and attributes.
pub(crate) const MAX_INLINE: u64 = BLOCK as u64 - 32;

#[derive(Clone, Debug)]
pub enum Content {
    /// Made while building the tree. Packed, if need be, when the file system is written.
    Bytes(Arc<[u8]>),
    Packed(Arc<Pack>, Packed),
}

impl Content {
    pub fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Packed(_, file) => file.size,
        }
    }

    pub fn digest(&self) -> Digest {
        match self {
            Self::Bytes(bytes) => Digest::of(bytes),
            Self::Packed(_, file) => file.digest,
        }
    }
}

impl From<Vec<u8>> for Content {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Bytes(bytes.into())
    }
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

/// The objects that hold a batch of files, such as one package's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pack {
    small: Blob,
    pub(crate) blocks: Blob,
    pub(crate) index: Blob,
}

impl Output for Pack {
    fn objects(&self) -> Vec<Blob> {
        vec![self.small, self.blocks, self.index]
    }
}

/// Where one file lies in its pack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "PackedRow", into = "PackedRow")]
pub struct Packed {
    pub size: u64,
    pub digest: Digest,
    /// In `small` or in `blocks`, as the size decides.
    pub(crate) offset: u64,
    pub(crate) index_offset: u64,
}

/// There is one for every file of every package, so it is stored without field names.
type PackedRow = (u64, Digest, u64, u64);

impl From<PackedRow> for Packed {
    fn from((size, digest, offset, index_offset): PackedRow) -> Self {
        Self {
            size,
            digest,
            offset,
            index_offset,
        }
    }
}

impl From<Packed> for PackedRow {
    fn from(file: Packed) -> Self {
        (file.size, file.digest, file.offset, file.index_offset)
    }
}

/// One entry of a pack's index.
pub(crate) struct Chunk<'a> {
    /// The number of the file's bytes that it holds.
    pub length: usize,
    /// One for each block that it takes.
    pub hashes: &'a [Hash],
}

impl<'a> Chunk<'a> {
    /// The chunks of a file of `size` bytes whose entries start `index`, if they are sound.
    pub fn parse_all(mut index: &'a [u8], size: u64) -> Option<Vec<Self>> {
        let mut chunks = Vec::new();
        for start in (0..size).step_by(CHUNK) {
            let length = (size - start).min(CHUNK as u64) as usize;
            let (&blocks, rest) = index.split_first()?;
            let blocks = usize::from(blocks);
            if !(1..=length.div_ceil(BLOCK)).contains(&blocks) {
                return None;
            }
            let (hashes, rest) = rest.split_at_checked(blocks * size_of::<Hash>())?;
            let hashes = hashes.as_chunks().0;
            chunks.push(Self { length, hashes });
            index = rest;
        }
        Some(chunks)
    }

    pub fn is_compressed(&self) -> bool {
        saves_a_block(self.hashes.len() * BLOCK, self.length)
    }
}

fn saves_a_block(compressed: usize, plain: usize) -> bool {
    compressed.div_ceil(BLOCK) < plain.div_ceil(BLOCK)
}
