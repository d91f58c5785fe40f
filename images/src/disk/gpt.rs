//! GUID partition tables, for 512-byte sectors.
//!
//! The disk starts with a protective MBR, a header and 128 entries. It ends with the entries again
//! and then the backup header.

use super::Extent;

const SECTOR: u64 = 512;
const HEADER_SIZE: u32 = 92;
const ENTRY_COUNT: u32 = 128;
const ENTRY_SIZE: u32 = 128;
const ENTRY_SECTORS: u64 = (ENTRY_COUNT * ENTRY_SIZE) as u64 / SECTOR;
const FIRST_USABLE: u64 = 2048;

/// A GUID, as the number that its text spells.
#[derive(Clone, Copy)]
pub struct Guid(pub u128);

impl Guid {
    pub fn halves(hash: &[u8; 32]) -> (Self, Self) {
        let halves = hash.as_chunks().0;
        let guid = |bytes| Self(u128::from_be_bytes(bytes));
        (guid(halves[0]), guid(halves[1]))
    }

    /// A version 4 GUID that depends only on `purpose` and `seed`.
    pub fn derive(purpose: &str, seed: &[u8]) -> Self {
        let mut bytes = blake3::derive_key(purpose, seed);
        bytes[6] = bytes[6] & 0x0f | 0x40;
        bytes[8] = bytes[8] & 0x3f | 0x80;
        Self::halves(&bytes).0
    }

    /// On disk, the first three fields are little-endian.
    fn encode(self) -> [u8; 16] {
        let mut bytes = self.0.to_be_bytes();
        for field in [0..4, 4..6, 6..8] {
            bytes[field].reverse();
        }
        bytes
    }
}

pub struct Partition {
    /// At most 36 characters.
    pub name: String,
    pub kind: Guid,
    pub guid: Guid,
    pub extent: Extent,
    pub flags: u64,
}

/// The first and the last bytes of the disk.
pub fn tables(disk: Guid, disk_size: u64, partitions: &[Partition]) -> (Vec<u8>, Vec<u8>) {
    let mut entries: Vec<u8> = partitions.iter().flat_map(entry).collect();
    entries.resize((ENTRY_SECTORS * SECTOR) as usize, 0);
    let last = disk_size / SECTOR - 1;
    let backup_entries = last - ENTRY_SECTORS;
    let header = |own: u64, other: u64, entries_at: u64| {
        let mut header = b"EFI PART\0\0\x01\0".to_vec();
        header.extend(HEADER_SIZE.to_le_bytes());
        header.extend([0; 8]);
        for sector in [own, other, FIRST_USABLE, backup_entries - 1] {
            header.extend(sector.to_le_bytes());
        }
        header.extend(disk.encode());
        header.extend(entries_at.to_le_bytes());
        for field in [ENTRY_COUNT, ENTRY_SIZE, crc32fast::hash(&entries)] {
            header.extend(field.to_le_bytes());
        }
        let checksum = crc32fast::hash(&header);
        header[16..20].copy_from_slice(&checksum.to_le_bytes());
        header.resize(SECTOR as usize, 0);
        header
    };
    (
        [protective_mbr(last), header(1, last, 2), entries.clone()].concat(),
        [entries.clone(), header(last, 1, backup_entries)].concat(),
    )
}

fn entry(partition: &Partition) -> Vec<u8> {
    let mut entry = [partition.kind.encode(), partition.guid.encode()].concat();
    let extent = partition.extent;
    for field in [
        extent.offset / SECTOR,
        extent.end() / SECTOR - 1,
        partition.flags,
    ] {
        entry.extend(field.to_le_bytes());
    }
    entry.extend(partition.name.encode_utf16().flat_map(u16::to_le_bytes));
    entry.resize(ENTRY_SIZE as usize, 0);
    entry
}

/// One partition of type 0xEE, from sector 1 to `last`.
fn protective_mbr(last: u64) -> Vec<u8> {
    let mut mbr = vec![0; 446];
    mbr.extend([0, 0, 2, 0, 0xee, 0xff, 0xff, 0xff, 1, 0, 0, 0]);
    mbr.extend(u32::try_from(last).unwrap_or(u32::MAX).to_le_bytes());
    mbr.resize(510, 0);
    mbr.extend([0x55, 0xaa]);
    mbr
}
