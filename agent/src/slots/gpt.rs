//! Reads a GUID partition table with 512-byte sectors, renames its partitions, and fits it to a disk.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use fs_err::os::unix::fs::FileExt;

pub const SECTOR: usize = 512;
const ENTRY: usize = 128;
const ENTRIES: usize = 128 * ENTRY;
const HEADER: usize = 92;
/// What the protective MBR and the primary table take.
pub const HEAD: usize = 2 * SECTOR + ENTRIES;
pub const SIGNATURE: &[u8] = b"EFI PART";
/// Where an MBR's first entry is, and the type that stands for a GPT.
const MBR_ENTRY: usize = 446;
const PROTECTIVE: u8 = 0xee;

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
pub fn swapped(guid: &[u8]) -> Vec<u8> {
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

pub fn is_protective(mbr: &[u8]) -> bool {
    mbr[MBR_ENTRY + 4] == PROTECTIVE && mbr[MBR_ENTRY + 16..SECTOR - 2] == [0; 48]
}

impl Table {
    /// From a disk's first bytes, whatever they are.
    pub fn unchecked(head: &[u8]) -> Result<Self> {
        let bytes = head.get(SECTOR..HEAD).context("the disk is too small")?;
        Ok(Self(bytes.to_vec()))
    }

    /// Writes it, with a backup and a protective MBR, to a disk of `size` bytes that has none.
    pub fn create(mut self, disk: &fs_err::File, size: u64) -> Result<()> {
        let last = size / SECTOR as u64 - 1;
        let backup_entries = last - (ENTRIES / SECTOR) as u64;
        let (header, entries) = self.0.split_at_mut(SECTOR);
        let mut placed = |own: u64, other: u64, entries_at: u64| {
            let last_usable = backup_entries - 1;
            for (at, sector) in [(24, own), (32, other), (48, last_usable), (72, entries_at)] {
                header[at..at + 8].copy_from_slice(&sector.to_le_bytes());
            }
            seal(header, entries);
            header.to_vec()
        };
        let (primary, backup) = (placed(1, last, 2), placed(last, 1, backup_entries));
        let mut mbr = vec![0; MBR_ENTRY];
        mbr.extend([0, 0, 2, 0, PROTECTIVE, 0xff, 0xff, 0xff, 1, 0, 0, 0]);
        mbr.extend(u32::try_from(last).unwrap_or(u32::MAX).to_le_bytes());
        mbr.resize(SECTOR - 2, 0);
        mbr.extend([0x55, 0xaa]);
        let at = backup_entries * SECTOR as u64;
        disk.write_all_at(&[&entries[..], &backup].concat(), at)?;
        disk.write_all_at(&[&mbr[..], &primary, &entries[..]].concat(), 0)?;
        Ok(disk.sync_all()?)
    }

    pub fn read(disk: &Path) -> Result<Self> {
        let mut bytes = vec![0; SECTOR + ENTRIES];
        fs_err::File::open(disk)?.read_exact_at(&mut bytes, SECTOR as u64)?;
        let mut sealed = bytes[..SECTOR].to_vec();
        seal(&mut sealed, &bytes[SECTOR..]);
        ensure!(
            bytes.starts_with(SIGNATURE) && bytes.starts_with(&sealed) && number(&bytes, 72) == 2,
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
            backup.starts_with(SIGNATURE)
                && at.checked_sub(ENTRIES as u64) == Some(position(&backup, 72)),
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
