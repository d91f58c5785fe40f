//! Reads back what [`super::write`] wrote, and no other EROFS. An image from a cache comes without
//! its packages, so this is the only way to its files.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, BufRead, Cursor, Read};

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::PiecesReader;

use super::data::{BLOCK_COUNT, HEAD, INDEX_ENTRY, INDEX_HEADER};
use super::directory::ENTRY;
use super::inode::{SLOT, XATTR_HEADER, XATTR_PREFIXES};
use super::superblock::ROOT_NID;
use crate::content::CHUNK;
use crate::tree::{MAX_PATH, join};
use crate::verity::BLOCK;

const MALFORMED: &str = "the root file system is not as kbuild writes it";

pub struct Entry<'a> {
    pub path: String,
    pub holds: Holds<'a>,
    pub mode: u16,
    pub owner: (u32, u32),
    pub xattrs: BTreeMap<String, Vec<u8>>,
}

pub enum Holds<'a> {
    Directory,
    File(Data<'a>),
    Link(String),
}

/// Visits every entry, depth first from the root and in the order of names.
pub fn walk(image: &PiecesReader, mut visit: impl FnMut(Entry) -> Result<()>) -> Result<()> {
    let root = number(&bytes_at(image, ROOT_NID as u64, 2)?);
    let mut waiting = vec![("/".to_owned(), root)];
    // No two names share an inode, so no directory lies in itself.
    let mut seen = HashSet::from([root]);
    while let Some((path, nid)) = waiting.pop() {
        ensure!(path.len() <= MAX_PATH, MALFORMED);
        let at = nid.checked_mul(SLOT as u64).context(MALFORMED)?;
        let inode = bytes_at(image, at, 64)?;
        let field = |offset: usize, length: usize| number(&inode[offset..][..length]);
        let (length, size, owner) = match field(0, 2) & 1 {
            0 => (32, field(8, 4), (field(24, 2), field(26, 2))),
            _ => (64, field(8, 8), (field(24, 4), field(28, 4))),
        };
        let xattrs = match field(2, 2) as usize {
            0 => Vec::new(),
            count => bytes_at(image, at + length, XATTR_HEADER + 4 * (count - 1))?,
        };
        let (start, after) = (
            field(16, 4) * BLOCK as u64,
            at + length + xattrs.len() as u64,
        );
        let place = match field(0, 2) >> 1 {
            0 => Place::Plain(start),
            1 => Place::Indexed(after.next_multiple_of(INDEX_ENTRY as u64) + INDEX_HEADER as u64),
            2 => Place::Split(start, after),
            _ => bail!(MALFORMED),
        };
        // Each block's worth of a file takes at least an entry of its index.
        let most = match field(4, 2) & 0o170_000 {
            0o100_000 => image.size().saturating_mul((BLOCK / INDEX_ENTRY) as u64),
            0o120_000 => MAX_PATH as u64,
            _ => image.size(),
        };
        ensure!(size <= most, MALFORMED);
        let data = Data {
            image,
            size,
            place,
            loaded: 0,
            chunk: Cursor::default(),
        };
        let holds = match field(4, 2) & 0o170_000 {
            0o100_000 => Holds::File(data),
            0o120_000 => Holds::Link(io::read_to_string(data)?),
            0o040_000 => {
                for (name, nid) in children(data)?.into_iter().rev() {
                    ensure!(seen.insert(nid), MALFORMED);
                    waiting.push((join(&path, &name), nid));
                }
                Holds::Directory
            }
            _ => bail!(MALFORMED),
        };
        visit(Entry {
            path,
            holds,
            mode: field(4, 2) as u16 & 0o7777,
            owner: (owner.0 as u32, owner.1 as u32),
            xattrs: parse_xattrs(&xattrs).context(MALFORMED)?,
        })?;
    }
    Ok(())
}

/// In bytes from the image's start.
#[derive(Clone, Copy)]
enum Place {
    Plain(u64),
    /// The whole blocks, and the rest.
    Split(u64, u64),
    /// The first entry of the index.
    Indexed(u64),
}

/// A file's bytes, of which one chunk is in memory at a time.
pub struct Data<'a> {
    image: &'a PiecesReader<'a>,
    pub size: u64,
    place: Place,
    loaded: u64,
    chunk: Cursor<Vec<u8>>,
}

impl Data<'_> {
    fn next_chunk(&self) -> Result<Vec<u8>> {
        let (image, at) = (self.image, self.loaded);
        let length = (self.size - at).min(CHUNK as u64) as usize;
        match self.place {
            Place::Plain(start) => bytes_at(image, start + at, length),
            Place::Split(_, rest) if length < BLOCK => bytes_at(image, rest, length),
            Place::Split(start, _) => bytes_at(image, start + at, length - length % BLOCK),
            Place::Indexed(index) => {
                let first = index + at / BLOCK as u64 * INDEX_ENTRY as u64;
                let entries = bytes_at(image, first, 2 * INDEX_ENTRY)?;
                let start = number(&entries[4..8]) * BLOCK as u64;
                if number(&entries[..2]) != u64::from(HEAD) {
                    return bytes_at(image, start, length);
                }
                let blocks = match length / BLOCK {
                    ..2 => 1,
                    _ => number(&entries[12..14]) % u64::from(BLOCK_COUNT),
                };
                let padded = bytes_at(image, start, blocks as usize * BLOCK)?;
                let padding = padded.iter().take_while(|&&byte| byte == 0).count();
                let bytes = zstd::bulk::decompress(&padded[padding..], length)?;
                ensure!(bytes.len() == length, MALFORMED);
                Ok(bytes)
            }
        }
    }
}

impl Read for Data<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.fill_buf()?.is_empty() && self.loaded < self.size {
            let chunk = self.next_chunk().map_err(io::Error::other)?;
            self.loaded += chunk.len() as u64;
            self.chunk = Cursor::new(chunk);
        }
        self.chunk.read(buffer)
    }
}

/// Each one's name and inode number.
fn children(mut directory: Data) -> Result<Vec<(String, u64)>> {
    let (mut bytes, mut children) = (Vec::new(), Vec::<(String, u64)>::new());
    directory.read_to_end(&mut bytes)?;
    for block in bytes.chunks(BLOCK) {
        let name_at = |entry: &[u8]| number(&entry[8..10]) as usize;
        let entries = (block.get(..ENTRY)).and_then(|first| block.get(..name_at(first)));
        let entries = entries.context(MALFORMED)?.as_chunks::<ENTRY>().0;
        for (nth, entry) in entries.iter().enumerate() {
            let end = entries.get(nth + 1).map_or(block.len(), |it| name_at(it));
            let name = str::from_utf8(block.get(name_at(entry)..end).context(MALFORMED)?)?;
            match name.trim_end_matches('\0') {
                "." | ".." => {}
                name => {
                    let earlier = children.last().map_or("", |(name, _)| name.as_str());
                    ensure!(earlier < name && !name.contains(['/', '\0']), MALFORMED);
                    children.push((name.to_owned(), number(&entry[..8])));
                }
            }
        }
    }
    Ok(children)
}

fn parse_xattrs(bytes: &[u8]) -> Option<BTreeMap<String, Vec<u8>>> {
    let (mut at, mut xattrs) = (XATTR_HEADER, BTreeMap::new());
    while at < bytes.len() {
        let (head, rest) = bytes[at..].split_first_chunk::<4>()?;
        let (name, rest) = rest.split_at_checked(head[0].into())?;
        let value = rest.get(..number(&head[2..]) as usize)?;
        let (_, prefix) = XATTR_PREFIXES.iter().find(|(it, _)| *it == head[1])?;
        let whole_name = format!("{prefix}{}", str::from_utf8(name).ok()?);
        xattrs.insert(whole_name, value.to_vec());
        at += (head.len() + name.len() + value.len()).next_multiple_of(4);
    }
    Some(xattrs)
}

fn bytes_at(image: &PiecesReader, at: u64, length: usize) -> Result<Vec<u8>> {
    ensure!(at < image.size(), MALFORMED);
    let mut bytes = vec![0; length];
    image.read_at(at, &mut bytes)?;
    Ok(bytes)
}

fn number(little_endian: &[u8]) -> u64 {
    (little_endian.iter().rev()).fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}
