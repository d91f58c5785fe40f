//! Compressing files into a pack.

use std::cell::RefCell;
use std::io::{self, Read};

use anyhow::{Result, anyhow};
use kbuild_store::{Digest, ObjectWriter, Store};
use rayon::prelude::*;
use zstd::zstd_safe::{self, CCtx};

use super::{CHUNK, MAX_INLINE, Pack, Packed, saves_a_block};
use crate::verity::{self, BLOCK, Hash};

const ZSTD_LEVEL: i32 = 3;

/// How many chunks are compressed at once, while as many again are read.
const BATCH: usize = 8;

/// How files start that are compressed already: xz, gzip, zstd, PNG and JPEG.
const COMPRESSED_FORMATS: [&[u8]; 5] = [
    b"\xfd7zXZ\0",
    b"\x1f\x8b\x08",
    b"\x28\xb5\x2f\xfd",
    b"\x89PNG\r\n",
    b"\xff\xd8\xff",
];

thread_local! {
    static ZSTD: RefCell<CCtx<'static>> = RefCell::new(CCtx::create());
}

/// After an error it is of no further use.
pub struct PackWriter<'a> {
    small: ObjectWriter<'a>,
    blocks: ObjectWriter<'a>,
    index: ObjectWriter<'a>,
    batches: [Batch; 2],
}

impl<'a> PackWriter<'a> {
    pub fn new(store: &'a Store) -> Result<Self> {
        Ok(Self {
            small: store.writer()?,
            blocks: store.writer()?,
            index: store.writer()?,
            batches: Default::default(),
        })
    }

    /// Adds the next `size` bytes of `source` as one file, in bounded memory.
    pub fn add(&mut self, size: u64, source: &mut impl Read) -> Result<Packed> {
        let mut source = Source {
            reader: source,
            size,
            left: size,
            hasher: blake3::Hasher::new(),
        };
        let (offset, index_offset);
        if size <= MAX_INLINE {
            (offset, index_offset) = (self.small.position(), 0);
            let slot = &mut self.batches[0].slots[0];
            slot.read(&mut source)?;
            self.small.append(slot.plain())?;
        } else {
            (offset, index_offset) = (self.blocks.position(), self.index.position());
            self.add_chunks(&mut source)?;
        }
        Ok(Packed {
            size,
            digest: Digest::from(source.hasher.finalize()),
            offset,
            index_offset,
        })
    }

    pub fn finish(self) -> Result<Pack> {
        Ok(Pack {
            small: self.small.finish()?,
            blocks: self.blocks.finish()?,
            index: self.index.finish()?,
        })
    }

    fn add_chunks(&mut self, source: &mut Source) -> Result<()> {
        let [current, next] = &mut self.batches;
        let (mut current, mut next) = (current, next);
        current.read(source)?;
        let start = current.slots[0].plain();
        let compress = !COMPRESSED_FORMATS.iter().any(|m| start.starts_with(m));
        let mut store = |batch: &mut Batch| -> Result<()> {
            let slots = &mut batch.slots[..batch.used];
            match slots {
                [only] => only.encode(compress)?,
                _ => (slots.par_iter_mut()).try_for_each(|slot| slot.encode(compress))?,
            }
            for slot in slots {
                self.blocks.append(slot.blocks())?;
                self.index.append(&[slot.hashes.len() as u8])?;
                self.index.append(slot.hashes.as_flattened())?;
            }
            Ok(())
        };
        while source.left > 0 {
            // Reading usually means decoding xz, the slowest part: an idle core takes the rest.
            let mut stored = Ok(());
            rayon::in_place_scope(|scope| {
                scope.spawn(|_| stored = store(current));
                next.read(source)
            })?;
            stored?;
            std::mem::swap(&mut current, &mut next);
        }
        store(current)
    }
}

/// The file being added.
struct Source<'a> {
    reader: &'a mut dyn Read,
    size: u64,
    left: u64,
    hasher: blake3::Hasher,
}

#[derive(Default)]
struct Batch {
    slots: [Slot; BATCH],
    used: usize,
}

impl Batch {
    fn read(&mut self, source: &mut Source) -> Result<()> {
        self.used = source.left.div_ceil(CHUNK as u64).min(BATCH as u64) as usize;
        (self.slots[..self.used].iter_mut()).try_for_each(|slot| slot.read(source))
    }
}

/// The buffers for one chunk, which serve chunk after chunk.
#[derive(Default)]
struct Slot {
    /// Never shrinks, so that it is cleared only once.
    input: Vec<u8>,
    length: usize,
    /// The padded frame. Empty if the chunk stays plain.
    frame: Vec<u8>,
    hashes: Vec<Hash>,
}

impl Slot {
    fn read(&mut self, source: &mut Source) -> Result<()> {
        self.length = source.left.min(CHUNK as u64) as usize;
        let padded = self.length.next_multiple_of(BLOCK);
        if self.input.len() < padded {
            self.input = vec![0; padded];
        }
        let (plain, padding) = self.input[..padded].split_at_mut(self.length);
        padding.fill(0);
        (source.reader.read_exact(plain)).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                anyhow!("the data ends before the file's {} bytes do", source.size)
            }
            _ => error.into(),
        })?;
        source.hasher.update(plain);
        source.left -= self.length as u64;
        Ok(())
    }

    fn plain(&self) -> &[u8] {
        &self.input[..self.length]
    }

    fn blocks(&self) -> &[u8] {
        if self.frame.is_empty() {
            &self.input[..self.length.next_multiple_of(BLOCK)]
        } else {
            &self.frame
        }
    }

    fn encode(&mut self, compress: bool) -> Result<()> {
        self.frame.clear();
        if compress && self.length > BLOCK {
            let (plain, frame) = (&self.input[..self.length], &mut self.frame);
            frame.reserve(zstd_safe::compress_bound(CHUNK));
            let length = ZSTD
                .with_borrow_mut(|zstd| zstd.compress(frame, plain, ZSTD_LEVEL))
                .map_err(|code| anyhow!("zstd: {}", zstd_safe::get_error_name(code)))?;
            if saves_a_block(length, plain.len()) {
                let padding = length.next_multiple_of(BLOCK) - length;
                frame.resize(padding + length, 0);
                frame.rotate_right(padding);
            } else {
                frame.clear();
            }
        }
        self.hashes = verity::hash_blocks(self.blocks()).collect();
        Ok(())
    }
}
