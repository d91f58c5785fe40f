//! The disk: a GPT with the ESP, the first root slot, and room for what first boot adds.
//!
//! ```text
//! 1 MiB     protective MBR and partition table
//! 512 MiB   ESP: systemd-boot, and room for three unified kernel images
//! slot      root file system, then its dm-verity hashes
//! free      the second slot and /var
//! 1 MiB     ends with the backup table
//! ```

pub mod compare;
pub mod esp;
mod fat;
mod gpt;
pub mod iso;
#[cfg(test)]
mod tests;

use std::ops::Range;

use anyhow::{Result, ensure};
use kbuild_store::{Pieces, Store};

use crate::Arch;
use gpt::{Guid, Partition};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const MAX_SLOT: u64 = 1024 * GIB;
const DEFAULT_VAR: u64 = GIB;
const MIN_VAR: u64 = 256 * MIB;

/// The running image, the next one, and one being written.
const UKI_COUNT: u64 = 3;
/// For directories, the loader's settings and its random seed.
const ESP_RESERVE: u64 = MIB;
const LOADER_CONF: &str = "timeout 0\neditor no\n";

const ESP: Extent = Extent {
    offset: MIB,
    size: fat::SIZE,
};
const ESP_TYPE: Guid = Guid(0xc12a7328_f81f_11d2_ba4b_00a0c93ec93b);
const READ_ONLY: u64 = 1 << 60;

#[derive(Clone, Copy, Debug)]
pub struct DiskRequest<'a> {
    /// The image's name in the spec, for messages.
    pub name: &'a str,
    pub arch: Arch,
    /// The systemd-boot program.
    pub boot_loader: &'a [u8],
    pub uki: &'a Pieces,
    pub root: &'a Pieces,
    pub verity: &'a Pieces,
    pub root_hash: [u8; 32],
    pub slot_size: u64,
    pub disk_size: Option<u64>,
}

/// An image does not fit its own slot.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TooLarge(String);

/// A range of the disk, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub offset: u64,
    pub size: u64,
}

impl Extent {
    pub fn end(self) -> u64 {
        self.offset + self.size
    }

    fn followed_by(self, size: u64) -> Self {
        let offset = self.end();
        Self { offset, size }
    }
}

/// Where each partition lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub esp: Extent,
    pub root: Extent,
    pub verity: Extent,
    pub disk_size: u64,
}

impl Layout {
    /// Checks the sizes that the spec gives for the image `name`.
    pub fn new(name: &str, slot_size: u64, disk_size: Option<u64>) -> Result<Self> {
        ensure!(
            (MIB..=MAX_SLOT).contains(&slot_size) && slot_size.is_multiple_of(MIB),
            "images.{name}.slot_size is {slot_size} bytes; \
             make it a whole number of MiB, from 1 MiB to 1 TiB"
        );
        let root = ESP.followed_by(slot_size);
        let verity = root.followed_by(verity_size(slot_size));
        let without_var = verity.end() + root.size + verity.size + MIB;
        let disk_size = disk_size.unwrap_or((without_var + DEFAULT_VAR).next_multiple_of(GIB));
        ensure!(
            disk_size >= without_var + MIN_VAR,
            "a disk of {} MiB cannot hold the ESP, two root slots of {} MiB and /var; \
             raise images.{name}.disk_size to at least {} MiB, or lower images.{name}.slot_size",
            disk_size / MIB,
            slot_size / MIB,
            (without_var + MIN_VAR) / MIB
        );
        ensure!(
            disk_size.is_multiple_of(MIB),
            "images.{name}.disk_size is {disk_size} bytes; make it a whole number of MiB"
        );
        Ok(Self {
            esp: ESP,
            root,
            verity,
            disk_size,
        })
    }
}

/// The size of the partition that holds the superblock and hash tree of a full slot.
pub fn verity_size(slot_size: u64) -> u64 {
    const BLOCK: u64 = 4096;
    const HASHES_PER_BLOCK: u64 = 128;
    let (mut level, mut blocks) = (slot_size.div_ceil(BLOCK), 1);
    while level > 1 {
        level = level.div_ceil(HASHES_PER_BLOCK);
        blocks += level;
    }
    (blocks * BLOCK).next_multiple_of(MIB)
}

pub fn assemble(store: &Store, request: &DiskRequest) -> Result<Pieces> {
    let layout = Layout::new(request.name, request.slot_size, request.disk_size)?;
    check_fit(request, &layout)?;

    let hash = &request.root_hash;
    let id = hex::encode(&hash[..6]);
    let (root_type, verity_type) = partition_types(request.arch);
    let (root_guid, verity_guid) = Guid::halves(hash);
    let esp_guid = Guid::derive("kbuild ESP", hash);
    let partitions = [
        Partition {
            name: "esp".into(),
            kind: ESP_TYPE,
            guid: esp_guid,
            extent: layout.esp,
            flags: 0,
        },
        Partition {
            name: format!("root-{id}"),
            kind: root_type,
            guid: root_guid,
            extent: layout.root,
            flags: READ_ONLY,
        },
        Partition {
            name: format!("verity-{id}"),
            kind: verity_type,
            guid: verity_guid,
            extent: layout.verity,
            flags: READ_ONLY,
        },
    ];
    let disk_guid = Guid::derive("kbuild disk", hash);
    let (primary, backup) = gpt::tables(disk_guid, layout.disk_size, &partitions);
    let esp = esp(store, request, &id, layout.esp, esp_guid.0 as u32)?;

    let mut disk = stored(store, &primary)?;
    for (partition, content) in partitions.iter().zip([&esp, request.root, request.verity]) {
        disk.pad_to(partition.extent.offset);
        disk.append(content);
    }
    disk.pad_to(layout.disk_size - backup.len() as u64);
    disk.push_object(store.put(&backup)?);
    Ok(disk)
}

fn check_fit(request: &DiskRequest, layout: &Layout) -> Result<()> {
    let name = request.name;
    let mib = |file: &Pieces| file.size().div_ceil(MIB);
    for (what, file, extent) in [
        ("root file system", request.root, layout.root),
        ("dm-verity tree", request.verity, layout.verity),
    ] {
        ensure!(
            file.size() <= extent.size,
            TooLarge(format!(
                "the {what} takes {} MiB, but its slot has {} MiB; raise images.{name}.slot_size",
                mib(file),
                extent.size / MIB
            ))
        );
    }
    let taken = 2 * request.boot_loader.len() as u64 + ESP_RESERVE;
    let limit = fat::CAPACITY.saturating_sub(taken) / UKI_COUNT / MIB;
    ensure!(
        mib(request.uki) <= limit,
        "the kernel and initrd take {} MiB, but the {} MiB ESP must hold {UKI_COUNT} such images, \
         of at most {limit} MiB each; give images.{name} a smaller kernel or initrd",
        mib(request.uki),
        fat::SIZE / MIB
    );
    Ok(())
}

/// The root and root verity types of the Discoverable Partitions Specification.
fn partition_types(arch: Arch) -> (Guid, Guid) {
    match arch {
        Arch::Amd64 => (
            Guid(0x4f68bce3_e8cd_4db1_96e7_fbcaf984b709),
            Guid(0x2c7357ed_ebd2_46d9_aec1_23d437ec2bf5),
        ),
        Arch::Arm64 => (
            Guid(0xb921b045_1df0_41c3_af44_4c6f280d3fae),
            Guid(0xdf3300ce_d69f_4c92_978c_9bfb0f38d820),
        ),
    }
}

fn esp(store: &Store, request: &DiskRequest, id: &str, at: Extent, serial: u32) -> Result<Pieces> {
    use fat::Entry::{Directory, File};

    let loader = stored(store, request.boot_loader)?;
    let settings = stored(store, LOADER_CONF.as_bytes())?;
    let arch = request.arch.efi_name();
    let holding = |name: &str, file: String, content: &Pieces| {
        Directory(name.into(), vec![File(file, content.clone())])
    };
    let efi = vec![
        holding("BOOT", format!("BOOT{}.EFI", arch.to_uppercase()), &loader),
        holding("systemd", format!("systemd-boot{arch}.efi"), &loader),
        holding("Linux", format!("kbuild-{id}.efi"), request.uki),
    ];
    let root = [
        holding("loader", "loader.conf".into(), &settings),
        Directory("EFI".into(), efi),
    ];
    fat::volume(store, &root, at.offset, serial)
}

/// The part of `file` that lies in `range`.
pub fn slice(file: &Pieces, range: Range<u64>) -> Pieces {
    let mut part = Pieces::default();
    for piece in file.pieces() {
        let (from, to) = (
            piece.at.max(range.start),
            (piece.at + piece.length).min(range.end),
        );
        if from < to {
            part.pad_to(from - range.start);
            part.push_range(piece.object, piece.offset + from - piece.at, to - from);
        }
    }
    part.pad_to(range.end.min(file.size()).saturating_sub(range.start));
    part
}

pub(crate) fn bytes_of(store: &Store, file: &Pieces) -> Result<Vec<u8>> {
    let mut bytes = vec![0; usize::try_from(file.size())?];
    file.open(store)?.read_at(0, &mut bytes)?;
    Ok(bytes)
}

pub(crate) fn stored(store: &Store, bytes: &[u8]) -> Result<Pieces> {
    let mut file = Pieces::default();
    file.push_object(store.put(bytes)?);
    Ok(file)
}
