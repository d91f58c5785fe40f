//! Small files and links, each with its data right after its inode.
//!
//! They hold no address, so a run of them has the same bytes wherever it lies. Runs end where a
//! path's hash says so, and each is an object: a new file changes the one that it falls in.

use std::cmp::Reverse;

use anyhow::Result;
use kbuild_store::{Blob, Digest, Graph, Output, Step};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::inode::{Inode, Layout, SLOT};
use super::{Region, VERSION};
use crate::content::{ContentReader, PACK_VERSION};
use crate::tree::Kind;
use crate::verity::{self, BLOCK, Hash};

const GROUP: Step = Step {
    kind: "erofs-group",
    version: VERSION,
};

/// Smaller groups make a change cheaper, but each wastes half a block and is one more object.
const MEAN_SIZE: usize = 64 << 10;
const MAX_SIZE: usize = 8 * MEAN_SIZE;

pub struct Groups {
    pub region: Region,
    /// Where in the region each inode lies. Zero for those that are elsewhere.
    pub offsets: Vec<u64>,
}

/// A group's blocks, and the verity hash of each.
#[derive(Serialize, Deserialize)]
struct Stored(Blob, Vec<Hash>);

impl Output for Stored {
    fn objects(&self) -> Vec<Blob> {
        vec![self.0]
    }
}

struct Member {
    inode: usize,
    /// The lengths of the inode and of its data.
    head: usize,
    size: usize,
    offset: usize,
}

impl Member {
    fn length(&self) -> usize {
        (self.head + self.size).next_multiple_of(SLOT)
    }
}

impl Groups {
    pub fn write(graph: &Graph, inodes: &[Inode]) -> Result<Self> {
        let mut groups = divide(inodes);
        let stored = (groups.par_iter_mut())
            .map(|members| store_group(graph, inodes, members))
            .collect::<Result<Vec<_>>>()?;
        let mut region = Region::default();
        let mut offsets = vec![0; inodes.len()];
        for (members, Stored(object, hashes)) in groups.iter().zip(stored) {
            for member in members {
                offsets[member.inode] = region.pieces.size() + member.offset as u64;
            }
            region.pieces.push_object(object);
            region.hashes.extend(hashes);
        }
        Ok(Self { region, offsets })
    }
}

fn divide(inodes: &[Inode]) -> Vec<Vec<Member>> {
    let (mut groups, mut group, mut total) = (Vec::new(), Vec::new(), 0);
    for (index, inode) in inodes.iter().enumerate() {
        let Some(size) = inode.inline_size() else {
            continue;
        };
        let member = Member {
            inode: index,
            head: inode.length(size as u64),
            size,
            offset: 0,
        };
        let [a, b, c, ..] = *blake3::hash(inode.path.as_bytes()).as_bytes();
        let is_last = u32::from_le_bytes([a, b, c, 0]) as usize % MEAN_SIZE < member.length();
        total += member.length();
        group.push(member);
        if is_last || total >= MAX_SIZE {
            groups.push(std::mem::take(&mut group));
            total = 0;
        }
    }
    groups.extend((!group.is_empty()).then_some(group));
    groups
}

/// Gives each member, largest first, the first block with room. Returns the number of blocks.
fn arrange(members: &mut [Member]) -> usize {
    members.sort_by_key(|member| Reverse(member.length()));
    let mut used: Vec<usize> = Vec::new();
    for member in members {
        let length = member.length();
        if let Some(block) = used.iter().position(|used| used + length <= BLOCK) {
            member.offset = block * BLOCK + used[block];
            used[block] += length;
            continue;
        }
        member.offset = used.len() * BLOCK;
        if length > BLOCK {
            // Only the data must keep to one block, so the inode ends where a block starts.
            let before = member.head - member.head % SLOT;
            member.offset += before.next_multiple_of(BLOCK) - before;
        }
        let end = member.offset + length;
        let last_block = (end - 1) / BLOCK;
        used.resize(last_block, BLOCK);
        used.push(end - last_block * BLOCK);
    }
    used.len()
}

fn store_group(graph: &Graph, inodes: &[Inode], members: &mut [Member]) -> Result<Stored> {
    let blocks = arrange(members);
    let heads = members.iter().map(|member| {
        let layout = match member.size {
            0 => Layout::Plain { start: 0 },
            _ => Layout::Inline { start: 0 },
        };
        inodes[member.inode].encode(member.size as u64, layout)
    });
    let heads: Vec<_> = heads.collect();
    let kinds = members.iter().map(|member| &inodes[member.inode].node.kind);

    // A head holds its own length and its data's, and the arrangement follows from those.
    let mut described = Vec::new();
    for (head, kind) in heads.iter().zip(kinds.clone()) {
        described.extend(head);
        match kind {
            Kind::File(content) => described.extend(content.digest().as_bytes()),
            Kind::Symlink(target) => described.extend(target.as_bytes()),
            Kind::Directory => unreachable!("a directory holds addresses"),
        }
    }
    let work = || {
        let reader = ContentReader::new(graph.store());
        let mut bytes = vec![0; blocks * BLOCK];
        for ((member, head), kind) in members.iter().zip(&heads).zip(kinds) {
            let (start, data) =
                bytes[member.offset..][..member.head + member.size].split_at_mut(member.head);
            start.copy_from_slice(head);
            match kind {
                Kind::File(content) => data.copy_from_slice(&reader.read(content)?),
                Kind::Symlink(target) => data.copy_from_slice(target.as_bytes()),
                Kind::Directory => {}
            }
        }
        let hashes = verity::hash_blocks(&bytes).collect();
        Ok(Stored(graph.store().put(&bytes)?, hashes))
    };
    Ok(graph
        .run(GROUP, &(PACK_VERSION, Digest::of(&described)), work)?
        .value)
}
