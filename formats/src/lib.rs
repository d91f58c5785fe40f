//! Writes a sparse disk in the formats that platforms take. Knows nothing of what is on the disk.
//!
//! Internal to kbuild: the product is the command line and its files, and this API may change
//! in any release.

mod archive;
mod blocks;
mod deflate;
mod gce;
pub mod oci;
mod ova;
mod qcow2;
mod vhd;
mod vmdk;

use std::fs::File;
use std::ops::Range;

use anyhow::{Result, bail, ensure};

pub use vhd::Vhd;

/// Raise it with any change to this crate that gives other bytes for the same input.
pub const VERSION: u32 = 2;

const SECTOR: u64 = 512;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Raw,
    Qcow2,
    Vhd,
    Vmdk,
    Ova,
    Gce,
    Oci,
}

impl Format {
    pub const ALL: [Self; 7] = [
        Self::Raw,
        Self::Qcow2,
        Self::Vhd,
        Self::Vmdk,
        Self::Ova,
        Self::Gce,
        Self::Oci,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Qcow2 => "qcow2",
            Self::Vhd => "vhd",
            Self::Vmdk => "vmdk",
            Self::Ova => "ova",
            Self::Gce => "gce",
            Self::Oci => "oci",
        }
    }

    /// What its files' names end in, after a dot.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Gce => "tar.gz",
            Self::Oci => "oci.tar",
            other => other.name(),
        }
    }
}

/// A disk that is mostly zeros.
pub trait Disk: Sync {
    fn size(&self) -> u64;

    /// In order and apart. All that lies outside them is zero; what lies inside may be too.
    fn extents(&self) -> Vec<Range<u64>>;

    /// Past the end it reads zeros.
    fn read_at(&self, at: u64, buffer: &mut [u8]) -> Result<()>;

    /// The indexes of the blocks of `size` bytes that an extent touches, in order.
    fn blocks(&self, size: u64) -> Vec<u64> {
        let extents = self.extents().into_iter();
        let mut indexes =
            Vec::from_iter(extents.flat_map(|it| it.start / size..it.end.div_ceil(size)));
        indexes.dedup();
        indexes
    }
}

/// What a format says of an image, beside its bytes.
#[derive(Clone, Copy, Debug)]
pub struct About<'a> {
    /// The ID of the disk's bytes. It stands in for all that other tools draw at random.
    pub id: [u8; 32],
    /// `amd64` or `arm64`.
    pub arch: &'a str,
}

/// Writes `disk` to the empty `file`. The result depends on the disk's bytes and on `about`, and
/// neither on its extents nor on the number of cores.
///
/// A container image holds files and no disk, so [`oci::write`] makes that.
pub fn write(format: Format, disk: &dyn Disk, about: About, file: &File) -> Result<()> {
    let size = disk.size();
    ensure!(
        size > 0 && size.is_multiple_of(SECTOR),
        "a disk has whole sectors, and this one has {size} bytes"
    );
    match format {
        Format::Raw => blocks::write_sparse(disk, file),
        Format::Qcow2 => qcow2::write(disk, file),
        Format::Vhd => blocks::write_sparse(&Vhd::new(disk, about.id)?, file),
        Format::Vmdk => vmdk::write(disk, about.id, file),
        Format::Ova => ova::write(disk, about, file),
        Format::Gce => gce::write(disk, file),
        Format::Oci => bail!("a container image is made of files, not of a disk"),
    }
}
