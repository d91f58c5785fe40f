//! `puppet.tar.gz`, whose bytes follow from its members' paths, contents and execute bits alone.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::Result;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use tar::{Archive, Builder, EntryType, Header};

use super::Members;

/// Of the folder. The tarball must fit in a config, beside the pool's other files.
pub const MOST_BYTES: usize = 128 << 20;
pub const MOST_FILES: usize = 50_000;
/// Tarmak's. Some programs take 0 for no time at all.
const MTIME: u64 = 1_437_436_800;

pub fn pack(members: &Members) -> Result<Vec<u8>> {
    let mut tar = Builder::new(GzEncoder::new(Vec::new(), Compression::best()));
    for (path, member) in members {
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::Regular);
        header.set_size(member.bytes.len() as u64);
        header.set_mode(if member.is_executable { 0o755 } else { 0o644 });
        header.set_mtime(MTIME);
        header.set_uid(0);
        header.set_gid(0);
        tar.append_data(&mut header, path, &*member.bytes)?;
    }
    Ok(tar.into_inner()?.finish()?)
}

/// Each member's bytes, of a tarball that [`pack`] made.
pub fn unpack(tarball: &[u8]) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut members = BTreeMap::new();
    for entry in Archive::new(GzDecoder::new(tarball)).entries()? {
        let (mut entry, mut bytes) = (entry?, Vec::new());
        entry.read_to_end(&mut bytes)?;
        members.insert(entry.path()?.display().to_string(), bytes);
    }
    Ok(members)
}
