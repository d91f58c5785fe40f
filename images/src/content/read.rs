//! Reading files back from packs.

use std::cell::RefCell;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::{Blob, Digest, Output, Store};
use zstd::zstd_safe::DCtx;

use super::{CHUNK, Chunk, Content, MAX_INLINE, Pack, Packed};
use crate::verity::{BLOCK, Hash};

const MISMATCH: &str = "a pack does not hold what its index says";

thread_local! {
    static ZSTD: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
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
        let (pack, file) = match content {
            Content::Bytes(bytes) => return Ok(bytes.to_vec()),
            Content::Packed(pack, file) => (pack, file),
        };
        let unpacked = self.unpack(pack, file);
        if (unpacked.as_ref()).is_ok_and(|bytes| Digest::of(bytes) == file.digest) {
            return unpacked;
        }
        // Finding the damaged object is what gets it made again.
        for object in pack.objects() {
            self.store.open_object(object)?;
        }
        unpacked?;
        bail!(MISMATCH)
    }

    fn unpack(&self, pack: &Pack, file: &Packed) -> Result<Vec<u8>> {
        if file.size <= MAX_INLINE {
            return self.read_up_to(pack.small, file.offset, file.size);
        }
        let longest_index = file.size.div_ceil(CHUNK as u64)
            + file.size.div_ceil(BLOCK as u64) * size_of::<Hash>() as u64;
        let index = self.read_up_to(pack.index, file.index_offset, longest_index)?;
        let chunks = Chunk::parse_all(&index, file.size).context(MISMATCH)?;

        let object = self.store.open_unverified(pack.blocks)?;
        let mut bytes = vec![0; usize::try_from(file.size)?];
        let mut padded = Vec::new();
        let mut offset = file.offset;
        for (chunk, plain) in chunks.iter().zip(bytes.chunks_mut(CHUNK)) {
            let stored = chunk.hashes.len() * BLOCK;
            if chunk.is_compressed() {
                padded.resize(stored, 0);
                object.read_exact_at(&mut padded, offset)?;
                let padding = padded.iter().take_while(|&&byte| byte == 0).count();
                let made = ZSTD.with_borrow_mut(|zstd| zstd.decompress(plain, &padded[padding..]));
                ensure!(made == Ok(chunk.length), MISMATCH);
            } else {
                object.read_exact_at(plain, offset)?;
            }
            offset += stored as u64;
        }
        Ok(bytes)
    }

    fn read_up_to(&self, object: Blob, offset: u64, length: u64) -> Result<Vec<u8>> {
        let length = length.min(object.size.saturating_sub(offset));
        let mut bytes = vec![0; usize::try_from(length)?];
        let file = self.store.open_unverified(object)?;
        file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }
}
