//! Reading files back from packs.

use std::cell::RefCell;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::{Blob, Digest, Output, Store};
use zstd::zstd_safe::DCtx;

use super::{CHUNK, Chunk, Content, MAX_INLINE, Pack, Packed};
use crate::verity::{BLOCK, Hash};

const MISMATCH: &str = "a pack does not hold what its index says";
/// Of a file that is held in memory, such as a kernel or one of its modules.
pub const MAX_WHOLE: u64 = 512 << 20;
/// Of all the text that one reader gives. It takes many times that once it is parsed.
const MAX_TEXT: u64 = 16 << 20;

thread_local! {
    static ZSTD: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

/// Reads contents back, verified. One reader can serve many threads.
pub struct ContentReader<'a> {
    store: &'a Store,
    text_bytes: AtomicU64,
}

impl<'a> ContentReader<'a> {
    pub fn new(store: &'a Store) -> Self {
        let text_bytes = AtomicU64::new(0);
        Self { store, text_bytes }
    }

    pub fn read(&self, content: &Content) -> Result<Vec<u8>> {
        let size = content.size();
        ensure!(
            size <= MAX_WHOLE,
            "it has {size} bytes, which is over the limit of 512 MiB for a file that kbuild looks into"
        );
        let mut bytes = Vec::with_capacity(size as usize);
        self.copy(content, &mut bytes)?;
        Ok(bytes)
    }

    /// For settings that packages ship, such as units. `path` names it in errors.
    pub fn text(&self, path: &str, content: &Content) -> Result<String> {
        let before = self.text_bytes.fetch_add(content.size(), Ordering::Relaxed);
        ensure!(
            before.saturating_add(content.size()) <= MAX_TEXT,
            "with {path}, the settings that kbuild reads are over the limit of 16 MiB"
        );
        Ok(String::from_utf8_lossy(&self.read(content)?).into_owned())
    }

    /// For a file of any size. What `sink` was given counts only if this succeeds.
    pub fn copy(&self, content: &Content, sink: &mut dyn Write) -> Result<()> {
        let (pack, file) = match content {
            Content::Bytes(bytes) => return Ok(sink.write_all(bytes)?),
            Content::Packed(pack, file) => (pack, file),
        };
        let mut hasher = blake3::Hasher::new();
        let unpacked = self.unpack(pack, file, |bytes| {
            hasher.update(bytes);
            Ok(sink.write_all(bytes)?)
        });
        if unpacked.is_ok() && Digest::from(hasher.finalize()) == file.digest {
            return Ok(());
        }
        // Finding the damaged object is what gets it made again.
        for object in pack.objects() {
            self.store.open_object(object)?;
        }
        unpacked?;
        bail!(MISMATCH)
    }

    fn unpack(
        &self,
        pack: &Pack,
        file: &Packed,
        mut give: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        if file.size <= MAX_INLINE {
            return give(&self.read_up_to(pack.small, file.offset, file.size)?);
        }
        let longest_index = file.size.div_ceil(CHUNK as u64)
            + file.size.div_ceil(BLOCK as u64) * size_of::<Hash>() as u64;
        let index = self.read_up_to(pack.index, file.index_offset, longest_index)?;
        let chunks = Chunk::parse_all(&index, file.size).context(MISMATCH)?;

        let object = self.store.open_unverified(pack.blocks)?;
        let mut bytes = vec![0; file.size.min(CHUNK as u64) as usize];
        let mut padded = Vec::new();
        let mut offset = file.offset;
        for chunk in chunks {
            let plain = &mut bytes[..chunk.length];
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
            give(plain)?;
            offset += stored as u64;
        }
        Ok(())
    }

    fn read_up_to(&self, object: Blob, offset: u64, length: u64) -> Result<Vec<u8>> {
        let length = length.min(object.size.saturating_sub(offset));
        let mut bytes = vec![0; usize::try_from(length)?];
        let file = self.store.open_unverified(object)?;
        file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }
}
