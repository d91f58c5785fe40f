//! kmod's binary index, version 2.1: a radix tree over ASCII keys. Numbers are big-endian.
//!
//! ```text
//! file     magic, version, reference to the root
//! node     prefix and NUL                                       if PREFIX
//!          first and last character, a reference or 0 for each  if CHILDREN
//!          count, then each value's priority, text and NUL      if VALUES
//! ```
//!
//! A reference is a node's offset, with flags that say which parts it has.

use anyhow::{Result, ensure};

const MAGIC: u32 = 0xb007_f457;
const VERSION: u32 = 0x0002_0001;
const PREFIX: u32 = 0x8000_0000;
const VALUES: u32 = 0x4000_0000;
const CHILDREN: u32 = 0x2000_0000;
const MAX_OFFSET: usize = 0x0fff_ffff;
/// Bounds the depth of the tree.
const MAX_KEY: usize = 1024;

#[derive(Default)]
pub struct Trie(Vec<Entry>);

struct Entry {
    key: Vec<u8>,
    priority: u32,
    value: String,
}

impl Trie {
    pub fn insert(&mut self, key: String, value: &str, priority: u32) {
        self.0.push(Entry {
            key: key.into(),
            priority,
            value: value.to_owned(),
        });
    }

    pub fn encode(mut self) -> Result<Vec<u8>> {
        for Entry { key, value, .. } in &self.0 {
            ensure!(
                key.is_ascii() && key.len() <= MAX_KEY,
                "a name, alias or symbol of the kernel module {value} is not ASCII, \
                 or is longer than {MAX_KEY} characters"
            );
        }
        // Of values with equal priority, depmod lists the latest first.
        self.0.reverse();
        (self.0).sort_by(|a, b| (&a.key, a.priority).cmp(&(&b.key, b.priority)));
        let mut file = [MAGIC, VERSION, 0].map(u32::to_be_bytes).concat();
        let root = write_node(&mut file, &self.0, 0, &[]);
        file[8..12].copy_from_slice(&root.to_be_bytes());
        ensure!(
            file.len() <= MAX_OFFSET,
            "an index of kernel modules exceeds 256 MiB"
        );
        Ok(file)
    }
}

/// Writes the node for sorted `entries`, whose keys agree in their first `depth` bytes. Those end
/// with `prefix`.
fn write_node(file: &mut Vec<u8>, entries: &[Entry], depth: usize, prefix: &[u8]) -> u32 {
    let mut reference = file.len() as u32;
    let (values, below) = entries.split_at(entries.partition_point(|e| e.key.len() == depth));
    if !prefix.is_empty() {
        reference |= PREFIX;
        file.extend(prefix);
        file.push(0);
    }
    let (mut slots, mut lowest) = (0, 0);
    if let (Some(first), Some(last)) = (below.first(), below.last()) {
        reference |= CHILDREN;
        lowest = first.key[depth];
        file.extend([lowest, last.key[depth]]);
        slots = file.len();
        file.resize(slots + 4 * usize::from(last.key[depth] - lowest + 1), 0);
    }
    if !values.is_empty() {
        reference |= VALUES;
        file.extend((values.len() as u32).to_be_bytes());
        for entry in values {
            file.extend(entry.priority.to_be_bytes());
            file.extend(entry.value.as_bytes());
            file.push(0);
        }
    }
    for child in below.chunk_by(|a, b| a.key[depth] == b.key[depth]) {
        let (first, last) = (&child[0].key, &child[child.len() - 1].key);
        let shared = first.iter().zip(last).take_while(|(a, b)| a == b).count();
        let node = write_node(file, child, shared, &first[depth + 1..shared]);
        let slot = slots + 4 * usize::from(first[depth] - lowest);
        file[slot..slot + 4].copy_from_slice(&node.to_be_bytes());
    }
    reference
}
