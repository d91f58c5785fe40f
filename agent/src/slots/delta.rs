//! A file, told as blocks of another file that the receiver has, and the bytes that it lacks.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

/// How much of a file one batch covers, at most. A multiple of every block size.
pub const BATCH: u64 = 16 << 20;

/// Short, because a whole image is verified afterwards.
pub type Mark = [u8; 8];

pub fn mark(block: &[u8]) -> Mark {
    let hash = blake3::hash(block);
    std::array::from_fn(|index| hash.as_bytes()[index])
}

/// Fills a buffer from a position in a file.
pub type ReadAt<'a> = &'a dyn Fn(u64, &mut [u8]) -> Result<()>;

/// Gives `each` the position and bytes of every batch of a file.
pub fn in_batches(
    size: u64,
    read: ReadAt,
    mut each: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<()> {
    let mut buffer = vec![0; BATCH.min(size) as usize];
    for at in (0..size).step_by(BATCH as usize) {
        let part = &mut buffer[..BATCH.min(size - at) as usize];
        read(at, part)?;
        each(at, part)?;
    }
    Ok(())
}

/// The mark of each block of a file, in base64.
#[derive(Debug, Serialize, Deserialize)]
pub struct Index(String);

impl Index {
    pub fn of(size: u64, block: usize, read: ReadAt) -> Result<Self> {
        let mut marks = Vec::new();
        in_batches(size, read, |_, bytes| {
            marks.extend(bytes.chunks(block).map(mark));
            Ok(())
        })?;
        Ok(Self(BASE64_STANDARD.encode(marks.as_flattened())))
    }

    pub fn marks(&self) -> Result<Vec<Mark>> {
        Ok(BASE64_STANDARD.decode(&self.0)?.as_chunks().0.to_vec())
    }
}

/// Bytes from this position of the old file, or else the next of those that were sent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Run(Option<u64>, usize);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batch {
    pub at: u64,
    runs: Vec<Run>,
}

impl Batch {
    /// The new file's bytes from `self.at`.
    pub fn assemble(&self, old: ReadAt, mut sent: &[u8]) -> Result<Vec<u8>> {
        let size = (self.runs.iter()).fold(0, |sum: usize, run| sum.saturating_add(run.1));
        ensure!(size as u64 <= BATCH, "a batch is too large");
        let (mut bytes, mut done) = (vec![0; size], 0);
        for &Run(from, length) in &self.runs {
            let part = &mut bytes[done..done + length];
            match from {
                Some(from) => old(from, part)?,
                None => part.copy_from_slice(
                    (sent.split_off(..length)).context("what was sent is cut short")?,
                ),
            }
            done += length;
        }
        Ok(bytes)
    }
}

/// The sender's side.
pub struct Matcher {
    block: usize,
    places: HashMap<Mark, u64>,
}

impl Matcher {
    pub fn new(index: &Index, block: usize) -> Result<Self> {
        let marks = index.marks()?.into_iter();
        let places = marks.zip((0..).step_by(block)).collect();
        Ok(Self { block, places })
    }

    /// `bytes` lie at `at` in the new file. Also gives those of them that must be sent.
    pub fn batch(&self, at: u64, bytes: &[u8]) -> (Batch, Vec<u8>) {
        let blocks = Vec::from_iter(bytes.chunks(self.block));
        let (batch, lacking) = self.batch_of(at, blocks.iter().map(|it| (mark(it), it.len())));
        let lacking = Vec::from_iter(lacking.into_iter().map(|index| blocks[index]));
        (batch, lacking.concat())
    }

    /// The same from each block's mark and length. Gives the numbers of those that are lacking.
    pub fn batch_of(
        &self,
        at: u64,
        blocks: impl Iterator<Item = (Mark, usize)>,
    ) -> (Batch, Vec<usize>) {
        let (mut runs, mut lacking) = (Vec::<Run>::new(), Vec::new());
        for (index, (mark, size)) in blocks.enumerate() {
            let from = self.places.get(&mark).copied();
            if from.is_none() {
                lacking.push(index);
            }
            match runs.last_mut() {
                Some(Run(start, length)) if start.map(|it| it + *length as u64) == from => {
                    *length += size;
                }
                _ => runs.push(Run(from, size)),
            }
        }
        (Batch { at, runs }, lacking)
    }
}
