//! A file, told as blocks of another file that the receiver has, and the bytes that it lacks.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

/// How much of a file one batch covers, at most. A multiple of every block size.
pub const BATCH: u64 = 16 << 20;

/// Short, because a whole image is verified afterwards.
type Mark = [u8; 8];

fn mark(block: &[u8]) -> Mark {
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
        let marks = BASE64_STANDARD.decode(&index.0)?;
        let marks = marks.as_chunks().0.iter().copied();
        let places = marks.zip((0..).step_by(block)).collect();
        Ok(Self { block, places })
    }

    /// `bytes` lie at `at` in the new file. Also gives those of them that must be sent.
    pub fn batch(&self, at: u64, bytes: &[u8]) -> (Batch, Vec<u8>) {
        let (mut runs, mut lacking) = (Vec::<Run>::new(), Vec::new());
        for block in bytes.chunks(self.block) {
            let from = self.places.get(&mark(block)).copied();
            if from.is_none() {
                lacking.extend_from_slice(block);
            }
            match runs.last_mut() {
                Some(Run(start, length)) if start.map(|it| it + *length as u64) == from => {
                    *length += block.len();
                }
                _ => runs.push(Run(from, block.len())),
            }
        }
        (Batch { at, runs }, lacking)
    }
}
