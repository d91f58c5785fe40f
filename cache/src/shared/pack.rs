//! Packs: chunks of objects, one after another, each compressed alone if that is worth it.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;
use kbuild_store::{Blob, Digest};
use serde::{Deserialize, Serialize};

use super::Shared;

pub const CHUNK: u64 = 8 << 20;
/// A pack ends with the chunk that takes it to this size.
pub const SIZE: u64 = 24 << 20;
/// How a note in the local store starts which says that a pack is damaged.
const DAMAGED: &str = "damaged-pack-";

/// One chunk. It is compressed unless `stored` equals `length`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Span {
    pub pack: Blob,
    pub offset: u32,
    pub stored: u32,
    pub length: u32,
}

impl Span {
    pub fn range(&self) -> Range<u64> {
        u64::from(self.offset)..u64::from(self.offset) + u64::from(self.stored)
    }

    pub fn unpack<'a>(&self, stored: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        if self.stored == self.length {
            return Some(stored.into());
        }
        let bytes = zstd::bulk::decompress(stored, self.length as usize);
        bytes.ok().map(Cow::from)
    }
}

/// An index is not signed, so this bounds what it can make a reader fetch or unpack.
pub fn can_hold(spans: &[Span], size: u64) -> bool {
    let is_sound = |span: &Span| {
        span.stored <= span.length
            && u64::from(span.length) <= CHUNK
            && span.range().end <= span.pack.size
    };
    spans.iter().all(is_sound) && spans.iter().map(|s| u64::from(s.length)).sum::<u64>() == size
}

pub fn compress(chunk: Vec<u8>) -> Result<Vec<u8>> {
    let packed = zstd::bulk::compress(&chunk, 1)?;
    let is_worth_it = packed.len() < chunk.len() - chunk.len() / 32;
    Ok(if is_worth_it { packed } else { chunk })
}

pub fn key(pack: Digest) -> String {
    format!("packs/{pack}")
}

/// Splits `chunks` into packs' worths.
pub fn divide<T>(chunks: &[T], size_of: impl Fn(&T) -> u64) -> Vec<&[T]> {
    let mut filled = 0;
    let packs = chunks.split_inclusive(|chunk| {
        filled += size_of(chunk);
        let is_full = filled >= SIZE;
        filled = if is_full { 0 } else { filled };
        is_full
    });
    packs.collect()
}

/// A pack of these chunks, each as it is stored and with its true length.
pub fn assemble(
    chunks: impl Iterator<Item = Result<(Vec<u8>, u32)>>,
) -> Result<(Vec<u8>, Blob, Vec<Span>)> {
    let (mut bytes, mut places) = (Vec::new(), Vec::new());
    for chunk in chunks {
        let (stored, length) = chunk?;
        places.push((bytes.len() as u32, stored.len() as u32, length));
        bytes.extend(stored);
    }
    let pack = Blob::of(&bytes);
    let spans = places.into_iter().map(|(offset, stored, length)| Span {
        pack,
        offset,
        stored,
        length,
    });
    Ok((bytes, pack, spans.collect()))
}

impl Shared<'_> {
    /// With their present sizes, so that one which is cut counts as absent.
    pub(super) fn listed_packs(&self) -> Result<BTreeSet<Blob>> {
        let listed = self.listed("packs")?.into_iter();
        let blobs = listed.map(|(digest, listed)| Blob {
            digest,
            size: listed.size,
        });
        Ok(blobs.collect())
    }

    /// A reader may have no right to write to the cache, so the next push from here does the repair.
    pub(super) fn note_damage(&self, pack: Digest) -> Result<()> {
        let store = self.graph.store();
        store.make_file(&format!("{DAMAGED}{pack}"), |_, _| Ok(()))?;
        Ok(())
    }

    pub(super) fn noted_damage(&self) -> Result<BTreeSet<Digest>> {
        let names = self.graph.store().file_names(DAMAGED)?.into_iter();
        let packs = names.filter_map(|name| name.strip_prefix(DAMAGED)?.parse().ok());
        Ok(packs.collect())
    }

    pub(super) fn write_pack(&self, pack: Blob, bytes: Vec<u8>) -> Result<()> {
        self.bucket.put(&key(pack.digest), bytes)?;
        let note = format!("{DAMAGED}{}", pack.digest);
        // Nearly always there is none.
        let _ = std::fs::remove_file(self.graph.store().file_path(&note));
        Ok(())
    }
}
