//! dm-verity hash trees: format 1, SHA-256, 4 KiB blocks.
//!
//! ```text
//! block 0    superblock
//! then       one level after another, the top first and the data blocks' hashes last
//! ```
//!
//! The salt is constant, so a block's hash can be cached with the block, and whoever has the data
//! can make the same tree again.

use sha2::{Digest, Sha256};

/// The block size of the hash tree and of the file system under it.
pub const BLOCK: usize = 4096;

/// Cached hashes depend on it: a change needs a new `PACK_VERSION`.
const SALT: &[u8] = b"kbuild";

pub type Hash = [u8; 32];

/// The hash of each block of `data`, which holds whole blocks.
pub fn hash_blocks(data: &[u8]) -> impl Iterator<Item = Hash> {
    debug_assert!(data.len().is_multiple_of(BLOCK));
    data.chunks(BLOCK).map(|block| {
        let salted = Sha256::new_with_prefix(SALT);
        salted.chain_update(block).finalize().into()
    })
}

pub struct HashTree {
    /// What the verity partition holds.
    pub bytes: Vec<u8>,
    pub root_hash: Hash,
}

impl HashTree {
    /// The tree over the blocks whose hashes are `leaves`. There must be at least one.
    pub fn new(leaves: Vec<Hash>) -> Self {
        let data_blocks = leaves.len() as u64;
        let mut levels = Vec::new();
        let mut hashes = leaves;
        while hashes.len() > 1 {
            let mut level = hashes.into_flattened();
            level.resize(level.len().next_multiple_of(BLOCK), 0);
            hashes = hash_blocks(&level).collect();
            levels.push(level);
        }
        let root_hash = hashes[0];
        levels.push(superblock(data_blocks, &root_hash));
        levels.reverse();
        let bytes = levels.concat();
        Self { bytes, root_hash }
    }
}

/// A UUID of version 8, the one for custom schemes, from the start of a hash.
pub(crate) fn uuid_from(hash: &Hash) -> [u8; 16] {
    let mut uuid: [u8; 16] = std::array::from_fn(|index| hash[index]);
    uuid[6] = uuid[6] & 0x0f | 0x80;
    uuid[8] = uuid[8] & 0x3f | 0x80;
    uuid
}

fn superblock(data_blocks: u64, root_hash: &Hash) -> Vec<u8> {
    let mut block = b"verity\0\0".to_vec();
    block.extend(1u32.to_le_bytes()); // superblock version
    block.extend(1u32.to_le_bytes()); // hash format
    block.extend(uuid_from(root_hash));
    block.extend(b"sha256");
    block.resize(64, 0);
    block.extend((BLOCK as u32).to_le_bytes()); // data blocks
    block.extend((BLOCK as u32).to_le_bytes()); // hash blocks
    block.extend(data_blocks.to_le_bytes());
    block.extend((SALT.len() as u16).to_le_bytes());
    block.resize(88, 0);
    block.extend(SALT);
    block.resize(BLOCK, 0);
    block
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn veritysetup_makes_the_same_bytes_at_every_depth() {
        for blocks in [1, 2, 128, 129, 128 * 128, 128 * 128 + 1] {
            let dir = tempfile::tempdir().unwrap();
            let mut data = vec![0; blocks * BLOCK];
            fastrand::Rng::with_seed(1).fill(&mut data);
            fs::write(dir.path().join("data"), &data).unwrap();
            let tree = HashTree::new(hash_blocks(&data).collect());

            let id = hex::encode(uuid_from(&tree.root_hash));
            let uuid = [&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-");
            let output = Command::new("veritysetup")
                .args(["format", "data", "hashes", "--root-hash-file=root"])
                .args(["--salt", &hex::encode(SALT), "--uuid", &uuid])
                .current_dir(&dir)
                .output()
                .unwrap();
            assert!(output.status.success(), "{output:?}");
            let read = |name| fs::read(dir.path().join(name)).unwrap();
            assert_eq!(read("root"), hex::encode(tree.root_hash).as_bytes());
            assert!(read("hashes") == tree.bytes, "{blocks} blocks");
        }
    }
}
