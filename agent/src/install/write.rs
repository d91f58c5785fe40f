//! Changing a disk. It is marked first, and its ESP gets its boot sector last, so wherever this is
//! cut short the disk does not boot, and is known as this host's unfinished install.

use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use fs_err::File;
use fs_err::os::unix::fs::{FileExt, OpenOptionsExt};
use kbuild_store::Digest;
use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};

use super::drive::Drive;
use super::mark::{self, Mark};
use super::{CHUNK, Contents, Seed, run};
use crate::slots::gpt::{Partition, SECTOR, Table};

const VAR_KIND: &str = "4d21b016b53445c2a9fb5c16e091fd2d";
const GIB: u64 = 1 << 30;

/// An image as it arrives.
pub struct Stream<'a> {
    contents: &'a Contents,
    bytes: Box<dyn Read>,
    pub table: Table,
}

impl<'a> Stream<'a> {
    /// Takes the first chunk, which holds only the partition table.
    pub fn open(contents: &'a Contents, mut bytes: Box<dyn Read>) -> Result<Self> {
        let first = contents.chunks.first().context("the image is empty")?;
        let table = Table::unchecked(&next_chunk(&mut bytes, first)?)?;
        Ok(Self {
            contents,
            bytes,
            table,
        })
    }
}

fn next_chunk(bytes: &mut dyn Read, (index, digest): &(u64, Digest)) -> Result<Vec<u8>> {
    let mut chunk = vec![0; CHUNK as usize];
    (bytes.read_exact(&mut chunk))
        .with_context(|| format!("the image breaks off at MiB {index}"))?;
    ensure!(
        Digest::of(&chunk) == *digest,
        "MiB {index} of the image arrived damaged"
    );
    Ok(chunk)
}

pub struct Target<'a> {
    pub root: &'a Path,
    pub drive: &'a Drive,
    pub tell: &'a dyn Fn(String),
}

impl Target<'_> {
    pub fn install(
        &self,
        mut mark: Mark,
        stamp: Digest,
        mut stream: Stream,
        seed: impl FnOnce() -> Result<Seed>,
    ) -> Result<()> {
        let (path, size) = (&self.drive.path, self.drive.size);
        let esp = stream.table.partitions().next();
        let esp = esp.context("the image has no partition")?;
        let disk = self.open()?;
        let kinds = stream.table.partitions().map(|it| it.kind);
        mark.kinds.extend(kinds.chain([VAR_KIND.to_owned()]));
        mark.esps.insert(esp.uuid.clone());
        self.claim(&disk, &mut mark)?;
        mark.esps = [esp.uuid.clone()].into();

        zero(&disk, size.saturating_sub(mark::EDGE).max(CHUNK)..size)?;
        let boot_sector = self.copy(&disk, &mut stream, &esp)?;
        stream.table.create(&disk, size)?;
        drop(disk);

        (self.tell)("making /var".into());
        let mut repart = Command::new("systemd-repart");
        repart.args(["--dry-run=no", "--discard=no", "--pretty=no"]);
        repart.args(["--seed=random", "--definitions"]);
        run(repart.arg(self.root.join("usr/lib/repart.d")).arg(path))?;
        let var = (Table::read(path)?.partitions()).find(|it| it.kind == VAR_KIND);
        let var = var.context("systemd-repart made no /var")?;
        let mounted = Mounted::at(self.root.join("run/kbuild-install"), path, &var)?;
        seed()?.write(&mounted.0)?;
        rustix::fs::syncfs(File::open(&mounted.0)?).context("cannot write to /var")?;
        drop(mounted);

        let disk = File::options().write(true).open(path)?;
        disk.sync_all()?;
        disk.write_all_at(&boot_sector, esp.offset)?;
        disk.sync_all()?;
        mark.ticket = Some(stamp);
        mark.write(&disk)
    }

    pub fn wipe(&self, mut mark: Mark) -> Result<()> {
        let (disk, size) = (self.open()?, self.drive.size);
        self.claim(&disk, &mut mark)?;
        let start = mark::AT + mark::SIZE;
        let step = (size / 20).next_multiple_of(GIB);
        for at in (start..size).step_by(step as usize) {
            (self.tell)(format!("wiping: {} of {} GiB", at / GIB, size / GIB));
            zero(&disk, at..size.min(at + step))?;
        }
        zero(&disk, mark::AT..start)
    }

    /// The kernel refuses this for a disk that is in use.
    fn open(&self) -> Result<File> {
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_EXCL);
        Ok(options.open(&self.drive.path)?)
    }

    fn claim(&self, disk: &File, mark: &mut Mark) -> Result<()> {
        mark.ticket = None;
        mark.write(disk)?;
        zero(disk, 0..mark::AT)
    }

    /// All but the partition tables and the ESP's boot sector, which it returns.
    fn copy(&self, disk: &File, stream: &mut Stream, esp: &Partition) -> Result<Vec<u8>> {
        let Contents { size, chunks, .. } = stream.contents;
        let (mut boot_sector, mut written) = (None, Vec::new());
        for (done, entry) in chunks.iter().enumerate().skip(1) {
            if done % 128 == 1 {
                (self.tell)(format!("writing: {done} of {} MiB", chunks.len()));
            }
            let mut chunk = next_chunk(&mut stream.bytes, entry)?;
            let (at, mut digest) = (entry.0 * CHUNK, entry.1);
            if at == esp.offset {
                boot_sector = Some(chunk[..SECTOR].to_vec());
                chunk[..SECTOR].fill(0);
                digest = Digest::of(&chunk);
            }
            if at + CHUNK < *size {
                disk.write_all_at(&chunk, at)?;
                written.push((at, digest));
            }
        }
        // What the image leaves out is zero, which a used disk is not. This may take minutes, which
        // a server would not wait.
        let mut from = mark::AT + mark::SIZE;
        for at in written.iter().map(|it| it.0).chain([*size]) {
            if from < at {
                zero(disk, from..at)?;
            }
            from = at + CHUNK;
        }
        disk.sync_all()?;

        (self.tell)("reading it back".into());
        fadvise(disk, 0, None, Advice::DontNeed)?;
        let mut chunk = vec![0; CHUNK as usize];
        for (at, digest) in written {
            disk.read_exact_at(&mut chunk, at)?;
            ensure!(
                Digest::of(&chunk) == digest,
                "the disk does not hold what was written at byte {at}; replace it"
            );
        }
        boot_sector.context("the image has no ESP")
    }
}

/// By the disk itself where it can, and else by the kernel's writing.
fn zero(disk: &File, range: Range<u64>) -> Result<()> {
    let (at, length) = (range.start, range.end - range.start);
    let by = |way| fallocate(disk, way | FallocateFlags::KEEP_SIZE, at, length);
    (by(FallocateFlags::PUNCH_HOLE).or_else(|_| by(FallocateFlags::ZERO_RANGE)))
        .with_context(|| format!("cannot erase {length} bytes at {at}"))?;
    Ok(disk.sync_all()?)
}

struct Mounted(PathBuf);

impl Mounted {
    /// By its offset, since the kernel may still know the disk's earlier partitions.
    fn at(folder: PathBuf, disk: &Path, partition: &Partition) -> Result<Self> {
        fs_err::create_dir_all(&folder)?;
        let Partition { offset, size, .. } = partition;
        let options = format!("loop,offset={offset},sizelimit={size}");
        let mut mount = Command::new("mount");
        run(mount
            .args(["-t", "ext4", "-o", &options])
            .arg(disk)
            .arg(&folder))?;
        Ok(Self(folder))
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.0, rustix::mount::UnmountFlags::empty());
    }
}
