//! Makes a root's dm-verity tree again, so that it need not be sent: format 1, with SHA-256.

use anyhow::{Context as _, Result, ensure};
use aws_lc_rs::digest::{Context, SHA256};

use super::delta::{ReadAt, in_batches};

pub const BLOCK: usize = 4096;

/// What the verity partition holds. Fails unless the data has `root_hash`.
pub fn tree(superblock: &[u8], size: u64, read: ReadAt, root_hash: &str) -> Result<Vec<u8>> {
    let blocks = (size / BLOCK as u64).to_le_bytes();
    ensure!(
        superblock.len() == BLOCK
            && superblock.starts_with(b"verity\0\0")
            && superblock[72..80] == blocks,
        "the dm-verity superblock is not this root's"
    );
    let salt = usize::from(u16::from_le_bytes([superblock[80], superblock[81]]));
    let salt = superblock
        .get(88..88 + salt)
        .context("the salt is too long")?;
    let hash = |data: &[u8], hashes: &mut Vec<u8>| {
        for block in data.chunks(BLOCK) {
            let mut context = Context::new(&SHA256);
            context.update(salt);
            context.update(block);
            hashes.extend_from_slice(context.finish().as_ref());
        }
    };
    let (mut hashes, mut levels) = (Vec::new(), Vec::new());
    in_batches(size, read, |_, data| {
        hash(data, &mut hashes);
        Ok(())
    })?;
    while hashes.len() > SHA256.output_len() {
        let mut level = std::mem::take(&mut hashes);
        level.resize(level.len().next_multiple_of(BLOCK), 0);
        hash(&level, &mut hashes);
        levels.push(level);
    }
    ensure!(
        hex::encode(hashes) == root_hash,
        "the root that was written does not have its hash; the disk may be failing"
    );
    levels.push(superblock.to_vec());
    levels.reverse();
    Ok(levels.concat())
}
