//! Where a node's slots and ESP are: on its disk or, for a namespace node, in a folder.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use fs_err::os::unix::fs::FileExt;

use super::entry::files_in;
use super::gpt::{Partition, Table};

/// Holds `esp/`, the disk that the node came with as `disk.raw`, and each other root as `HASH.root`.
pub const STAND_IN: &str = "run/kbuild-slots";
const MOUNT_POINT: &str = "run/kbuild-esp";
const ESP_KIND: &str = "c12a7328f81f11d2ba4b00a0c93ec93b";

/// A range of a file or device.
pub struct Area {
    pub path: PathBuf,
    pub offset: u64,
    pub size: u64,
}

impl Area {
    pub fn file(path: PathBuf, size: u64) -> Self {
        let offset = 0;
        Self { path, offset, size }
    }

    fn of(disk: &Path, partition: &Partition) -> Self {
        Self {
            path: disk.into(),
            offset: partition.offset,
            size: partition.size,
        }
    }

    fn position(&self, at: u64, length: usize) -> Result<u64> {
        ensure!(
            at.saturating_add(length as u64) <= self.size,
            "{length} bytes at {at} lie outside the slot"
        );
        Ok(self.offset + at)
    }

    pub(super) fn read(&self, at: u64, bytes: &mut [u8]) -> Result<()> {
        let at = self.position(at, bytes.len())?;
        Ok(fs_err::File::open(&self.path)?.read_exact_at(bytes, at)?)
    }

    /// Leaves nothing in memory, so that the next read is of the disk itself.
    pub(super) fn write(&self, at: u64, bytes: &[u8]) -> Result<()> {
        let mut options = fs_err::File::options();
        let file = options.write(true).create(true).open(&self.path)?;
        file.write_all_at(bytes, self.position(at, bytes.len())?)?;
        file.sync_all()?;
        let advice = rustix::fs::Advice::DontNeed;
        Ok(rustix::fs::fadvise(&file, 0, None, advice)?)
    }
}

/// The root of a disk as it was built, and its hash: the UUIDs of its second and third partitions.
pub fn root_of(disk: &Path) -> Result<(Area, String)> {
    let table = Table::read(disk)?;
    let mut partitions = table.partitions().skip(1);
    let (root, verity) = (partitions.next().zip(partitions.next())).context("it has no root")?;
    Ok((Area::of(disk, &root), root.uuid + &verity.uuid))
}

pub struct Disk {
    pub esp: PathBuf,
    pub running: Area,
    pub idle: Option<Area>,
    kind: Kind,
}

enum Kind {
    /// With the idle slot's root and verity partitions.
    Device(Option<(Partition, Partition)>),
    StandIn(PathBuf),
}

impl Disk {
    pub fn open(root: &Path, root_hash: &str, writes: bool) -> Result<Self> {
        let folder = root.join(STAND_IN);
        if folder.exists() {
            return Self::in_folder(folder, root_hash);
        }
        ensure!(root == Path::new("/"), "under --root there is no disk");
        let block = block_of_root()?;
        let device = |block: &Path| Path::new("/dev").join(block.file_name().unwrap_or_default());
        let path = device(&block);
        let all = Vec::from_iter(Table::read(&path)?.partitions());
        // The one with this UUID, and the other of its kind.
        let pair = |uuid: &str| {
            let running = all.iter().find(|it| it.uuid == uuid);
            let running = running.context("the running root is not in the partition table")?;
            let mut others = all.iter().filter(|it| it.index != running.index);
            anyhow::Ok((running, others.find(|it| it.kind == running.kind).cloned()))
        };
        let (front, back) = root_hash.split_at_checked(32).unwrap_or_default();
        let ((running, idle), (_, verity)) = (pair(front)?, pair(back)?);
        let number = all.iter().find(|it| it.kind == ESP_KIND);
        let number = format!("{}\n", number.context("the disk has no ESP")?.index + 1);
        let is_esp = |child: &PathBuf| {
            std::fs::read_to_string(child.join("partition")).is_ok_and(|text| text == number)
        };
        let esp = files_in(&block)?.into_iter().find(is_esp);
        let esp = device(&esp.context("the kernel knows of no ESP")?);
        Ok(Self {
            esp: mount(&esp, root.join(MOUNT_POINT), writes)?,
            running: Area::of(&path, running),
            idle: idle.as_ref().map(|idle| Area::of(&path, idle)),
            kind: Kind::Device(idle.zip(verity)),
        })
    }

    fn in_folder(folder: PathBuf, root_hash: &str) -> Result<Self> {
        let (first, first_hash) = root_of(&folder.join("disk.raw"))?;
        let file = |name: &str| Area::file(folder.join(format!("{name}.root")), first.size);
        let (own, idle) = (file(root_hash), file("idle"));
        Ok(Self {
            esp: folder.join("esp"),
            running: if first_hash == root_hash { first } else { own },
            idle: Some(idle),
            kind: Kind::StandIn(folder),
        })
    }

    pub fn has_kernel(&self) -> bool {
        matches!(self.kind, Kind::Device(_))
    }

    pub fn idle(&self) -> Result<&Area> {
        self.idle.as_ref().context("the disk has no second slot")
    }

    pub fn free_idle(&self) -> Result<()> {
        if let Kind::StandIn(folder) = &self.kind {
            for path in files_in(folder)? {
                if path.extension().is_some_and(|it| it == "root") && path != self.running.path {
                    fs_err::remove_file(path)?;
                }
            }
        }
        Ok(())
    }

    /// Gives the idle slot its hash tree, and the name by which the initrd finds it.
    pub fn seal_idle(&self, root_hash: &str, tree: &[u8]) -> Result<()> {
        let path = &self.idle()?.path;
        let (root, verity) = match &self.kind {
            Kind::StandIn(folder) => {
                let name = folder.join(format!("{root_hash}.root"));
                return Ok(fs_err::rename(path, name)?);
            }
            Kind::Device(idle) => idle.as_ref().context("the second slot is not whole")?,
        };
        Area::of(path, verity).write(0, tree)?;
        let (front, back) = root_hash.split_at_checked(32).unwrap_or_default();
        let mut table = Table::read(path)?;
        table.rename(root.index, front, &format!("root-{root_hash:.12}"))?;
        table.rename(verity.index, back, &format!("verity-{root_hash:.12}"))?;
        table.write(path)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        if self.has_kernel() {
            unmount(&self.esp);
        }
    }
}

/// The folder in /sys of the disk under the verity device that the initrd opened.
fn block_of_root() -> Result<PathBuf> {
    let is_root = |block: &PathBuf| {
        std::fs::read_to_string(block.join("dm/name")).is_ok_and(|name| name == "root\n")
    };
    let mapped = files_in(Path::new("/sys/block"))?.into_iter().find(is_root);
    let under = files_in(
        &mapped
            .context("the root is no dm-verity device")?
            .join("slaves"),
    )?;
    let partition = under.first().context("the root has no partition")?;
    Ok(fs_err::canonicalize(partition.join(".."))?)
}

fn unmount(at: &Path) {
    let _ = rustix::mount::unmount(at, rustix::mount::UnmountFlags::empty());
}

fn mount(device: &Path, at: PathBuf, writes: bool) -> Result<PathBuf> {
    // An agent that was killed has left it mounted.
    unmount(&at);
    fs_err::create_dir_all(&at)?;
    let try_with = |options: &str| {
        let mut mount = Command::new("mount");
        mount.args(["-t", "vfat", "-o", options]).arg(device);
        let done = mount.arg(&at).output().context("cannot run mount")?;
        let said = String::from_utf8_lossy(&done.stderr);
        ensure!(
            done.status.success(),
            "cannot mount the ESP: {}",
            said.trim()
        );
        Ok(())
    };
    // Where it is mounted for writing elsewhere too, it can be had in no other way.
    if writes || try_with("ro,umask=077").is_err() {
        try_with("rw,umask=077")?;
    }
    Ok(at)
}
