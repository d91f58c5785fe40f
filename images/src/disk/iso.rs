//! A medium that UEFI boots both as a disc and as a disk. El Torito and a GPT lead to one ESP.
//!
//! ```text
//! 0        protective MBR and partition table
//! 32 KiB   ISO 9660: three volume descriptors, two path tables, the root, and the boot catalog
//! 1 MiB    the ESP, which is also the disc's only file: the payload, and then the EFI program
//! 1 MiB    ends with the backup table
//! ```

use anyhow::{Result, ensure};
use kbuild_store::{Pieces, Store};

use super::fat::{self, Entry};
use super::gpt::{self, Guid, Partition};
use super::{ESP_TYPE, Extent, MIB, stored};
use crate::Arch;

const BLOCK: u64 = 2048;
const FIRST_DESCRIPTOR: u64 = 16;
const PATH_TABLES: u32 = 19;
const ROOT: u32 = 21;
const CATALOG: u32 = 22;
const PATH_TABLE_SIZE: u32 = 10;
const EFI_PLATFORM: u8 = 0xef;

pub struct Medium<'a> {
    pub arch: Arch,
    /// The volume's ID and its volume set's, in capitals.
    pub label: &'a str,
    pub set: &'a str,
    pub program: &'a Pieces,
    /// It lies in one run. The volume descriptor's field for applications starts with its offset,
    /// so that it can be read with no file system.
    pub payload: &'a Pieces,
}

pub fn assemble(store: &Store, medium: &Medium) -> Result<Pieces> {
    let size = fat::size_for(medium.payload.size() + medium.program.size());
    ensure!(
        size <= u64::from(u32::MAX),
        "the installer would take {} MiB, and an ISO file holds 4095; make the image smaller",
        size / MIB
    );
    let esp = Extent { offset: MIB, size };
    let total = esp.end() + MIB;
    let name = format!("BOOT{}.EFI", medium.arch.efi_name().to_uppercase());
    let boot = vec![Entry::File(name, medium.program.clone())];
    let root = [
        Entry::File("image.bin".into(), medium.payload.clone()),
        Entry::Directory("EFI".into(), vec![Entry::Directory("BOOT".into(), boot)]),
    ];
    let seed = medium.program.open(store)?.content_id()?;
    let partition = Partition {
        name: "installer".into(),
        kind: ESP_TYPE,
        guid: Guid::derive("kbuild medium ESP", seed.as_bytes()),
        extent: esp,
        flags: 0,
    };
    let volume = fat::sized_volume(store, &root, esp, partition.guid.0 as u32)?;
    let guid = Guid::derive("kbuild medium", seed.as_bytes());
    let (primary, backup) = gpt::tables(guid, total, &[partition]);

    let mut file = stored(store, &primary)?;
    file.pad_to(FIRST_DESCRIPTOR * BLOCK);
    for block in [
        primary_descriptor(medium, total, esp.offset + fat::first_file_at(size)),
        boot_record(),
        descriptor(255),
        path_table(ROOT.to_le_bytes(), 1u16.to_le_bytes()),
        path_table(ROOT.to_be_bytes(), 1u16.to_be_bytes()),
        [directory(0), directory(1), record(b"ESP.IMG;1", esp, 0)].concat(),
        catalog(esp),
    ] {
        file.push_object(store.put(&block)?);
        file.align(BLOCK);
    }
    file.pad_to(esp.offset);
    file.append(&volume);
    file.pad_to(total - backup.len() as u64);
    file.push_object(store.put(&backup)?);
    Ok(file)
}

/// ISO 9660 gives most numbers in both byte orders.
fn both(number: u64, width: usize) -> Vec<u8> {
    let (little, big) = (number.to_le_bytes(), number.to_be_bytes());
    [&little[..width], &big[8 - width..]].concat()
}

fn descriptor(kind: u8) -> Vec<u8> {
    [&[kind][..], b"CD001\x01"].concat()
}

fn primary_descriptor(medium: &Medium, total: u64, payload_at: u64) -> Vec<u8> {
    let mut block = descriptor(1);
    block.push(0);
    block.extend(format!("{:32}{:32.32}", "", medium.label).bytes());
    block.resize(80, 0);
    block.extend(both(total / BLOCK, 4));
    block.resize(120, 0);
    // The first of one volume.
    block.extend([both(1, 2), both(1, 2), both(BLOCK, 2)].concat());
    block.extend(both(PATH_TABLE_SIZE.into(), 4));
    let (little, big) = (PATH_TABLES.to_le_bytes(), (PATH_TABLES + 1).to_be_bytes());
    block.extend([little, [0; 4], big, [0; 4]].concat());
    block.extend(directory(0));
    block.extend(format!("{:128.128}", medium.set).bytes());
    block.resize(813, b' ');
    // No dates, and version 1 of the structure.
    block.extend(b"0000000000000000\0".repeat(4));
    block.extend([1, 0]);
    block.extend(payload_at.to_le_bytes());
    block
}

fn boot_record() -> Vec<u8> {
    let mut block = descriptor(0);
    block.extend(b"EL TORITO SPECIFICATION");
    block.resize(71, 0);
    block.extend(CATALOG.to_le_bytes());
    block
}

fn path_table(root: [u8; 4], parent: [u8; 2]) -> Vec<u8> {
    [&[1, 0][..], &root, &parent, &[0, 0]].concat()
}

/// The root, under the name of `.` or `..`.
fn directory(name: u8) -> Vec<u8> {
    let extent = Extent {
        offset: u64::from(ROOT) * BLOCK,
        size: BLOCK,
    };
    record(&[name], extent, 2)
}

/// `name` has an odd length, and so needs no padding. The date is 1 January 1980.
fn record(name: &[u8], extent: Extent, flags: u8) -> Vec<u8> {
    let mut record = vec![33 + name.len() as u8, 0];
    record.extend([both(extent.offset / BLOCK, 4), both(extent.size, 4)].concat());
    record.extend([80, 1, 1, 0, 0, 0, 0, flags, 0, 0]);
    record.extend(both(1, 2));
    record.push(name.len() as u8);
    record.extend(name);
    record
}

fn catalog(esp: Extent) -> Vec<u8> {
    let mut block = vec![1, EFI_PLATFORM];
    block.resize(28, 0);
    // The first entry's 16-bit words add up to zero.
    let sum = u16::from_le_bytes([1, EFI_PLATFORM]).wrapping_add(0xaa55);
    block.extend(sum.wrapping_neg().to_le_bytes());
    block.extend([0x55, 0xaa]);
    // Bootable, with no emulation. The ESP is too long to count, and UEFI reads 0 as "all the rest".
    block.extend([0x88, 0, 0, 0, 0, 0, 0, 0]);
    block.extend(((esp.offset / BLOCK) as u32).to_le_bytes());
    block
}
