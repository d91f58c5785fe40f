//! Reads a GUID partition table with 512-byte sectors, and renames its partitions.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use fs_err::os::unix::fs::FileExt;

const SECTOR: usize = 512;
const ENTRY: usize = 128;
const ENTRIES: usize = 128 * ENTRY;
const HEADER: usize = 92;

#[derive(Clone, Debug)]
pub struct Partition {
    pub index: usize,
    /// These two are 32 hex digits.
    pub kind: String,
    pub uuid: String,
    pub offset: u64,
    pub size: u64,
}

/// The primary header, and then the entries.
pub struct Table(Vec<u8>);

fn number(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|index| bytes[at + index]))
}

fn position(bytes: &[u8], at: usize) -> u64 {
    number(bytes, at).saturating_mul(SECTOR as u64)
}

/// On disk, a GUID's first three fields have their low bytes first.
fn swapped(guid: &[u8]) -> Vec<u8> {
    let mut guid = guid.to_vec();
    for field in [0..4, 4..6, 6..8] {
        guid[field].reverse();
    }
    guid
}

fn seal(header: &mut [u8], entries: &[u8]) {
    header[88..92].copy_from_slice(&crc32fast::hash(entries).to_le_bytes());
    header[16..20].fill(0);
    let sum = crc32fast::hash(&header[..HEADER]);
    header[16..20].copy_from_slice(&sum.to_le_bytes());
}

impl Table {
    pub fn read(disk: &Path) -> Result<Self> {
        let mut bytes = vec![0; SECTOR + ENTRIES];
        fs_err::File::open(disk)?.read_exact_at(&mut bytes, SECTOR as u64)?;
        let mut sealed = bytes[..SECTOR].to_vec();
        seal(&mut sealed, &bytes[SECTOR..]);
        ensure!(
            bytes.starts_with(b"EFI PART") && bytes.starts_with(&sealed) && number(&bytes, 72) == 2,
            "the partition table of {} is damaged, or is not laid out as kbuild's",
            disk.display()
        );
        Ok(Self(bytes))
    }

    pub fn partitions(&self) -> impl Iterator<Item = Partition> {
        let entries = self.0[SECTOR..].chunks(ENTRY).enumerate();
        let used = entries.filter(|(_, entry)| entry[..16] != [0; 16]);
        used.map(|(index, entry)| Partition {
            index,
            kind: hex::encode(swapped(&entry[..16])),
            uuid: hex::encode(swapped(&entry[16..32])),
            offset: position(entry, 32),
            size: (position(entry, 40).saturating_add(SECTOR as u64))
                .saturating_sub(position(entry, 32)),
        })
    }

    pub fn rename(&mut self, index: usize, uuid: &str, name: &str) -> Result<()> {
        let uuid = hex::decode(uuid).ok().filter(|uuid| uuid.len() == 16);
        let entry = &mut self.0[SECTOR + index * ENTRY..][..ENTRY];
        entry[16..32].copy_from_slice(&swapped(&uuid.context("that is no UUID")?));
        let mut name = Vec::from_iter(name.encode_utf16().flat_map(u16::to_le_bytes));
        name.resize(ENTRY - 56, 0);
        entry[56..].copy_from_slice(&name);
        Ok(())
    }

    /// The backup first, so that one of the two is whole at every moment. Firmware mends the other.
    pub fn write(mut self, path: &Path) -> Result<()> {
        let disk = fs_err::File::options().read(true).write(true).open(path)?;
        let (header, entries) = self.0.split_at_mut(SECTOR);
        let (mut backup, at) = (vec![0; SECTOR], position(header, 32));
        disk.read_exact_at(&mut backup, at)?;
        ensure!(
            backup.starts_with(b"EFI PART") && position(&backup, 72) == at - ENTRIES as u64,
            "the backup partition table of {} is damaged",
            path.display()
        );
        seal(&mut backup, entries);
        seal(header, entries);
        disk.write_all_at(&[entries, &backup[..]].concat(), at - ENTRIES as u64)?;
        disk.sync_all()?;
        disk.write_all_at(&self.0, SECTOR as u64)?;
        Ok(disk.sync_all()?)
    }
}
