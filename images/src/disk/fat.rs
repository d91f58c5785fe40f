//! A FAT32 volume, in which each file is contiguous and free space is a hole.
//!
//! ```text
//! 32 sectors      boot sector and FSInfo, with copies at sectors 6 and 7
//! 2 × size/1024   the allocation table, twice
//! 4 KiB clusters  from number 2: each directory, followed by what it holds
//! ```
//!
//! Every date is 1 January 1980. Names are kbuild's own, in ASCII.

pub mod read;

use anyhow::{Result, ensure};
use kbuild_store::{Pieces, Store};

use super::{Extent, MIB, stored};

/// That of a disk's ESP.
pub const SIZE: u64 = 512 << 20;
/// The bytes that files and directories can take.
pub const CAPACITY: u64 = SIZE - DATA_AT;

const SECTOR: u64 = 512;
const CLUSTER: u64 = 4096;
const RESERVED: u64 = 32 * SECTOR;
const DATA_AT: u64 = data_at(SIZE);
/// With fewer than 65,525 clusters, a volume is taken for FAT16.
const SMALLEST: u64 = 258 * MIB;
const BACKUP_SECTOR: u16 = 6;
const ROOT_CLUSTER: u32 = 2;
const MEDIA: u8 = 0xf8;
const END_OF_CHAIN: u32 = 0x0fff_ffff;
const LABEL: ShortName = *b"ESP        ";
const DATE: u16 = 1 << 5 | 1;

const VOLUME_LABEL: u8 = 0x08;
const LONG_NAME: u8 = 0x0f;
const DIRECTORY: u8 = 0x10;
const ARCHIVE: u8 = 0x20;

/// Eight characters and an extension of three, padded with spaces.
type ShortName = [u8; 11];

pub enum Entry {
    Directory(String, Vec<Entry>),
    File(String, Pieces),
}

const fn table_size(size: u64) -> u64 {
    size / CLUSTER * 4
}

const fn data_at(size: u64) -> u64 {
    RESERVED + 2 * table_size(size)
}

/// Of a volume for a few files that take `bytes` in all.
pub fn size_for(bytes: u64) -> u64 {
    (bytes + bytes / 256 + MIB)
        .next_multiple_of(MIB)
        .max(SMALLEST)
}

/// Where the root's first entry lies, in a volume of `size` bytes.
pub fn first_file_at(size: u64) -> u64 {
    data_at(size) + CLUSTER
}

/// The ESP that holds `root`, for a partition at byte `offset` of its disk.
pub fn volume(store: &Store, root: &[Entry], offset: u64, serial: u32) -> Result<Pieces> {
    sized_volume(store, root, Extent { offset, size: SIZE }, serial)
}

/// `at` is a whole number of MiB.
pub fn sized_volume(store: &Store, root: &[Entry], at: Extent, serial: u32) -> Result<Pieces> {
    let size = at.size;
    let count = (size - data_at(size)) / CLUSTER;
    let mut clusters = Clusters {
        store,
        count,
        table: vec![0x0fff_ff00 | u32::from(MEDIA), END_OF_CHAIN],
        contents: Vec::new(),
    };
    clusters.directory(root, None)?;

    let mut start = boot_sector(at, serial);
    start.extend(info_sector(count as u32, clusters.table.len() as u32));
    let start = store.put(&start)?;
    let table: Vec<u8> = clusters
        .table
        .iter()
        .flat_map(|n| n.to_le_bytes())
        .collect();
    let table = store.put(&table)?;

    let mut volume = Pieces::default();
    for (at, object) in [
        (0, start),
        (u64::from(BACKUP_SECTOR) * SECTOR, start),
        (RESERVED, table),
        (RESERVED + table_size(size), table),
    ] {
        volume.pad_to(at);
        volume.push_object(object);
    }
    let mut data = Pieces::default();
    for content in &clusters.contents {
        data.append(content);
        data.align(CLUSTER);
    }
    volume.pad_to(data_at(size));
    volume.append(&data);
    volume.pad_to(size);
    Ok(volume)
}

struct Clusters<'a> {
    store: &'a Store,
    count: u64,
    /// The allocation table, as far as it is used.
    table: Vec<u32>,
    /// Directories and files in the order of their clusters.
    contents: Vec<Pieces>,
}

impl Clusters<'_> {
    /// Chains clusters for `size` bytes, and returns the first, or 0 for none.
    fn allocate(&mut self, size: u64) -> Result<u32> {
        let (first, count) = (self.table.len() as u32, size.div_ceil(CLUSTER));
        ensure!(
            u64::from(first - ROOT_CLUSTER) + count <= self.count,
            "the ESP is full"
        );
        if count == 0 {
            return Ok(0);
        }
        self.table.extend(first + 1..first + count as u32);
        self.table.push(END_OF_CHAIN);
        Ok(first)
    }

    /// Lays out a directory of one cluster and all below it. Only the root has no `parent`.
    fn directory(&mut self, entries: &[Entry], parent: Option<u32>) -> Result<u32> {
        let own = self.allocate(CLUSTER)?;
        let place = self.contents.len();
        self.contents.push(Pieces::default());
        let mut records = match parent {
            None => record(LABEL, VOLUME_LABEL, 0, 0),
            Some(parent) => {
                let parent = if parent == ROOT_CLUSTER { 0 } else { parent };
                let dot = record(*b".          ", DIRECTORY, own, 0);
                [dot, record(*b"..         ", DIRECTORY, parent, 0)].concat()
            }
        };
        for (index, entry) in entries.iter().enumerate() {
            let (name, attributes, cluster, size) = match entry {
                Entry::Directory(name, inner) => {
                    (name, DIRECTORY, self.directory(inner, Some(own))?, 0)
                }
                Entry::File(name, content) => {
                    self.contents.push(content.clone());
                    let cluster = self.allocate(content.size())?;
                    (name, ARCHIVE, cluster, content.size() as u32)
                }
            };
            let short = short_name(name, index + 1);
            records.extend(long_name_records(name, short));
            records.extend(record(short, attributes, cluster, size));
        }
        ensure!(
            records.len() as u64 <= CLUSTER,
            "a directory of the ESP is full"
        );
        self.contents[place] = stored(self.store, &records)?;
        Ok(own)
    }
}

/// The name in capitals if that fits, and else its start with `~number`.
fn short_name(name: &str, number: usize) -> ShortName {
    let name = name.to_ascii_uppercase();
    let (stem, extension) = name.rsplit_once('.').unwrap_or((&name, ""));
    let mut stem = stem.to_owned();
    if stem.len() > 8 || extension.len() > 3 {
        let tail = format!("~{number}");
        stem.truncate(8 - tail.len());
        stem += &tail;
    }
    let text = format!("{stem:8}{extension:3}");
    std::array::from_fn(|index| text.as_bytes()[index])
}

/// The records that spell `name`, 13 characters each, last part first.
fn long_name_records(name: &str, short: ShortName) -> Vec<u8> {
    const LAST: u8 = 0x40;
    let checksum = (short.iter()).fold(0u8, |sum, &byte| sum.rotate_right(1).wrapping_add(byte));
    let mut units: Vec<u16> = name.encode_utf16().collect();
    let count = units.len().div_ceil(13);
    units.push(0);
    units.resize(count * 13, 0xffff);
    let mut records = Vec::new();
    for (index, part) in units.chunks(13).enumerate().rev() {
        let text: Vec<u8> = part.iter().flat_map(|unit| unit.to_le_bytes()).collect();
        records.push((index as u8 + 1) | if index + 1 == count { LAST } else { 0 });
        records.extend(&text[..10]);
        records.extend([LONG_NAME, 0, checksum]);
        records.extend(&text[10..22]);
        records.extend([0, 0]);
        records.extend(&text[22..]);
    }
    records
}

fn record(name: ShortName, attributes: u8, cluster: u32, size: u32) -> Vec<u8> {
    let mut record = name.to_vec();
    record.extend([attributes, 0, 0]);
    for field in [
        0,
        DATE,
        DATE,
        (cluster >> 16) as u16,
        0,
        DATE,
        cluster as u16,
    ] {
        record.extend(field.to_le_bytes());
    }
    record.extend(size.to_le_bytes());
    record
}

fn boot_sector(Extent { offset, size }: Extent, serial: u32) -> Vec<u8> {
    let sectors = |bytes: u64| (bytes / SECTOR) as u32;
    let mut sector = b"\xeb\x58\x90MSWIN4.1".to_vec();
    sector.extend((SECTOR as u16).to_le_bytes());
    sector.push(sectors(CLUSTER) as u8);
    sector.extend((sectors(RESERVED) as u16).to_le_bytes());
    // Two tables, no FAT16 fields, and a geometry of 32 sectors and 64 heads.
    sector.extend([2, 0, 0, 0, 0, MEDIA, 0, 0, 32, 0, 64, 0]);
    for field in [
        sectors(offset),
        sectors(size),
        sectors(table_size(size)),
        0,
        ROOT_CLUSTER,
    ] {
        sector.extend(field.to_le_bytes());
    }
    sector.extend([1, BACKUP_SECTOR].map(u16::to_le_bytes).concat());
    sector.resize(64, 0);
    // A fixed disk, with serial number, label and type.
    sector.extend([0x80, 0, 0x29]);
    sector.extend(serial.to_le_bytes());
    sector.extend(LABEL);
    sector.extend(b"FAT32   ");
    // Code that tells a BIOS to try the next device, and then waits.
    sector.extend([0xcd, 0x18, 0xeb, 0xfe]);
    sector.resize(510, 0);
    sector.extend([0x55, 0xaa]);
    sector
}

fn info_sector(clusters: u32, next_free: u32) -> Vec<u8> {
    let free = clusters + ROOT_CLUSTER - next_free;
    let mut sector = b"RRaA".to_vec();
    sector.resize(484, 0);
    sector.extend(b"rrAa");
    sector.extend([free, next_free].map(u32::to_le_bytes).concat());
    sector.resize(510, 0);
    sector.extend([0x55, 0xaa]);
    sector
}
