//! The image's first region: all that holds an address.
//!
//! ```text
//! superblock
//! inodes     of directories, large files and very long links, the root's first
//! blocks     what does not fit after those directories' and links' inodes
//! ```
//!
//! No length depends on an address, so everything is first placed and then encoded.

use super::data::Data;
use super::groups::Groups;
use super::inode::{Inode, Layout, SLOT};
use super::{directory, superblock};
use crate::tree::Kind;
use crate::verity::BLOCK;

pub struct Catalog<'a> {
    inodes: &'a [Inode<'a>],
    data: &'a Data<'a>,
    /// For each inode, unless it is in a group.
    places: Vec<Option<Place>>,
    inode_blocks: usize,
    spilled_blocks: usize,
}

#[derive(Clone, Copy, Default)]
struct Place {
    offset: usize,
    /// Of a directory or link: how many last bytes follow the inode.
    tail: usize,
    /// Of a directory or link: the first of its blocks, counted from the end of the inodes.
    spill: usize,
}

impl<'a> Catalog<'a> {
    pub fn lay_out(inodes: &'a [Inode<'a>], data: &'a Data<'a>) -> Self {
        let (mut end, mut spilled_blocks) = (superblock::END, 0);
        let mut place_of = |index, inode: &Inode| {
            let mut place = Place {
                offset: end.next_multiple_of(SLOT),
                ..Place::default()
            };
            if let Some(extent) = data.files.get(&index) {
                end = place.offset + extent.length(inode);
                return place;
            }
            let size = body(inodes, index, |_| 0).len();
            let head = inode.length(size as u64);
            let with_tail = head + size % BLOCK;
            if with_tail <= BLOCK {
                place.tail = size % BLOCK;
                if place.offset % BLOCK + with_tail > BLOCK {
                    place.offset = place.offset.next_multiple_of(BLOCK);
                }
            }
            place.spill = spilled_blocks;
            spilled_blocks += (size - place.tail).div_ceil(BLOCK);
            end = place.offset + head + place.tail;
            place
        };
        let places = (inodes.iter().enumerate())
            .map(|(index, inode)| (inode.inline_size().is_none()).then(|| place_of(index, inode)))
            .collect();
        Self {
            inodes,
            data,
            places,
            inode_blocks: end.div_ceil(BLOCK),
            spilled_blocks,
        }
    }

    pub fn blocks(&self) -> usize {
        self.inode_blocks + self.spilled_blocks
    }

    /// The root is placed first, so its number fits.
    pub fn root_nid(&self) -> u16 {
        self.places[0].map_or(0, |root| (root.offset / SLOT) as u16)
    }

    /// The region's bytes, with room left for the superblock.
    pub fn encode(&self, groups: &Groups) -> Vec<u8> {
        let mut image = vec![0; self.blocks() * BLOCK];
        let groups_offset = image.len() as u64;
        let data_start = self.blocks() + groups.region.hashes.len();
        let nid_of = |index: usize| match self.places[index] {
            Some(place) => (place.offset / SLOT) as u64,
            None => (groups_offset + groups.offsets[index]) / SLOT as u64,
        };
        let mut put = |at: usize, bytes: &[u8]| image[at..][..bytes.len()].copy_from_slice(bytes);
        for (index, (inode, place)) in self.inodes.iter().zip(&self.places).enumerate() {
            let Some(place) = place else { continue };
            if let Some(extent) = self.data.files.get(&index) {
                put(place.offset, &extent.encode(inode, data_start));
                continue;
            }
            let body = body(self.inodes, index, nid_of);
            let (spilled, tail) = body.split_at(body.len() - place.tail);
            let start = match spilled {
                [] => 0,
                _ => (self.inode_blocks + place.spill) as u32,
            };
            let layout = match tail {
                [] => Layout::Plain { start },
                _ => Layout::Inline { start },
            };
            let head = inode.encode(body.len() as u64, layout);
            put(place.offset, &head);
            put(place.offset + head.len(), tail);
            put(start as usize * BLOCK, spilled);
        }
        image
    }
}

/// The data of a directory or link.
fn body(inodes: &[Inode], index: usize, nid_of: impl Fn(usize) -> u64) -> Vec<u8> {
    match &inodes[index].node.kind {
        Kind::Symlink(target) => target.as_bytes().to_vec(),
        _ => directory::encode(inodes, index, nid_of),
    }
}
