//! File contents, kept in the form that the root file system needs.
//!
//! A file is compressed once, alone, when it enters the store. Its blocks and their dm-verity
//! hashes then serve every image that holds it, and there is no uncompressed copy.

use std::io::Read;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::Result;
use kbuild_store::{Blob, Digest, ObjectWriter, Output, Store};
use serde::{Deserialize, Serialize};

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
    blocks: Blob,
}

impl Output for Pack {
    fn objects(&self) -> Vec<Blob> {
        vec![self.blocks]
    }
}

/// Where one file lies in its pack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Packed {
    pub size: u64,
    pub digest: Digest,
    offset: u64,
}

/// Raised whenever equal files would be packed differently. Part of every packing step's key.
pub const PACK_VERSION: u32 = 0;

pub struct PackWriter<'a> {
    blocks: ObjectWriter<'a>,
}

impl<'a> PackWriter<'a> {
    pub fn new(store: &'a Store) -> Result<Self> {
        let blocks = store.writer()?;
        Ok(Self { blocks })
    }

    /// Adds the next `size` bytes of `source` as one file, in bounded memory.
    pub fn add(&mut self, size: u64, source: &mut impl Read) -> Result<Packed> {
        let mut bytes = vec![0; size as usize];
        source.read_exact(&mut bytes)?;
        let offset = self.blocks.position();
        self.blocks.append(&bytes)?;
        let digest = Digest::of(&bytes);
        Ok(Packed {
            size,
            digest,
            offset,
        })
    }

    pub fn finish(self) -> Result<Pack> {
        let blocks = self.blocks.finish()?;
        Ok(Pack { blocks })
    }
}

/// Reads contents back, verified. One reader can serve many threads.
pub struct ContentReader<'a> {
    store: &'a Store,
}

impl<'a> ContentReader<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store }
    }

    pub fn read(&self, content: &Content) -> Result<Vec<u8>> {
        match content {
            Content::Bytes(bytes) => Ok(bytes.to_vec()),
            Content::Packed(pack, file) => {
                let mut bytes = vec![0; file.size as usize];
                let object = self.store.open_unverified(pack.blocks)?;
                object.read_exact_at(&mut bytes, file.offset)?;
                if Digest::of(&bytes) != file.digest {
                    self.store.open_object(pack.blocks)?;
                    anyhow::bail!("a pack does not hold what its index says");
                }
                Ok(bytes)
            }
        }
    }
}
