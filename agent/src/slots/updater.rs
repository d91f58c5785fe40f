//! The steps of an update, each of which may be cut short.
//!
//! The ESP alone says what boots. The record, in `/var/lib/kbuild-slots`, adds which generation
//! goes with which image, and is brought in line with the ESP before anything else is done.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::{Blob, atomic};
use serde::{Deserialize, Serialize};

use super::delta::{Batch, Index};
use super::disk::{Area, Disk};
use super::entry::{self, Entry, Tries, files_in};
use super::{Answer, Call, Failure, ImageId, Manifest, Part, Previous, Slots, boot_digest, verity};
use crate::{Node, Origin, versioned};

const VERSION: u32 = 1;
const RECORD: &str = "var/lib/kbuild-slots/state.json";
/// The initrd makes it when the boot was counted. While it is there, the node restarts in time.
const ON_TRIAL: &str = "run/kbuild-image-on-trial";
const FIRST_UKI: &str = "EFI/Linux";
const LATER_UKIS: &str = "EFI/kbuild";

#[derive(Default, Serialize, Deserialize)]
struct Record {
    version: u32,
    writing: Option<Manifest>,
    trial: Option<Trial>,
    /// With the generation that was in force when it was confirmed.
    last: Option<(Trial, Option<u64>)>,
    failure: Option<Failure>,
    /// That of the confirmed image.
    origin: Option<Origin>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Trial {
    /// That of its entry.
    serial: u64,
    to: ImageId,
    from: Previous,
    from_uki: String,
    /// The boot in which it was set up.
    boot_id: String,
    is_way_back: bool,
    origin: Option<Origin>,
    /// What to blame on the image, if the node comes back without it.
    fault: Option<String>,
}

pub fn answer(node: &Node, call: &Call, sent: &[u8]) -> Result<Answer> {
    let only_reads = matches!(call, Call::Look | Call::Index { .. });
    let mut updater = Updater::open(node, !only_reads)?;
    updater.settle(false)?;
    match call {
        Call::Look => return Ok(Answer::Slots(updater.look()?.into())),
        Call::Index { part } => {
            let old = updater.running(*part)?;
            let read = |at, bytes: &mut [u8]| old.read(at, bytes);
            return Index::of(old.size, part.block(), &read).map(Answer::Index);
        }
        Call::Begin { image } => updater.begin(image)?,
        Call::Fill { part, batch } => updater.fill(*part, batch, sent)?,
        Call::Try { origin } => updater.try_written(sent, origin)?,
        Call::TryPrevious => updater.try_previous()?,
        Call::Confirm { image } => updater.confirm(image)?,
        Call::Abandon { why } => updater.abandon(why.clone())?,
    }
    Ok(Answer::Done)
}

/// After a fall back to the old image, returns to the generation that went with it.
pub fn settle_at_boot(node: &Node) -> Result<()> {
    if load(node.path())?.trial.is_some() && !node.path().join(ON_TRIAL).exists() {
        Updater::open(node, false)?.settle(true)?;
    }
    Ok(())
}

fn load(root: &Path) -> Result<Record> {
    let path = root.join(RECORD);
    match path.exists() {
        true => versioned::parse(&path.display().to_string(), &fs_err::read(&path)?, VERSION),
        false => Ok(Record::default()),
    }
}

fn uki_name(image: &Manifest) -> String {
    format!("{LATER_UKIS}/{}.efi", image.uki.digest.short())
}

struct Updater<'a> {
    node: &'a Node,
    root_hash: String,
    record: Record,
    disk: Disk,
    /// After the disk, so that it is let go last.
    _lock: std::fs::File,
}

impl<'a> Updater<'a> {
    fn open(node: &'a Node, writes: bool) -> Result<Self> {
        let root_hash = (node.root_hash().filter(|_| node.has_slots()))
            .context("this host does not run a kbuild image")?;
        let lock = fs_err::File::create(node.path().join("run/kbuild-slots.lock"))?.into_file();
        lock.lock()?;
        Ok(Self {
            record: load(node.path())?,
            disk: Disk::open(node.path(), &root_hash, writes)?,
            root_hash,
            node,
            _lock: lock,
        })
    }

    fn save(&mut self) -> Result<()> {
        let path = self.node.path().join(RECORD);
        fs_err::create_dir_all(path.parent().unwrap_or(&path))?;
        self.record.version = VERSION;
        let saved = atomic::write(&path, &serde_json::to_vec(&self.record)?, 0o600);
        saved.with_context(|| format!("cannot write {}", path.display()))
    }

    fn marker(&self) -> PathBuf {
        self.node.path().join(ON_TRIAL)
    }

    fn trial_entry(&self) -> Result<Option<Entry>> {
        let serial = self.record.trial.as_ref().map(|trial| trial.serial);
        let mut all = Entry::all(&self.disk.esp)?.into_iter();
        Ok(all.find(|entry| Some(entry.serial) == serial))
    }

    /// Ends the record of a trial that is over.
    fn settle(&mut self, is_booting: bool) -> Result<()> {
        let Some(trial) = self.record.trial.clone() else {
            return Ok(());
        };
        match self.trial_entry()?.map(|entry| entry.tries) {
            Some(Tries::Good) => {
                if self.marker().exists() {
                    fs_err::remove_file(self.marker())?;
                }
                let generation = self.node.generation()?;
                self.record.origin.clone_from(&trial.origin);
                self.record.last = (!trial.is_way_back).then_some((trial, generation));
                self.record.failure = None;
            }
            _ if self.marker().exists() || trial.boot_id == self.node.boot_id() => return Ok(()),
            tries => {
                if let Some(generation) = trial.from.generation {
                    self.node.return_to(generation, is_booting)?;
                }
                let why = trial.fault.filter(|_| tries.is_some());
                let image = trial.to;
                self.record.failure = why.map(|why| Failure { image, why });
            }
        }
        self.record.trial = None;
        self.save()
    }

    /// The entry that started this boot. The disk's first image has none.
    fn running_entry(&self) -> Result<Option<Entry>> {
        let tries = match self.marker().exists() {
            true => Tries::Spent,
            false => Tries::Good,
        };
        let mut all = Entry::all(&self.disk.esp)?.into_iter();
        Ok(all.find(|entry| entry.tries == tries && entry.root_hash == self.root_hash))
    }

    fn running_uki(&self) -> Result<String> {
        let first = || format!("{FIRST_UKI}/kbuild-{:.12}.efi", self.root_hash);
        Ok(self.running_entry()?.map_or_else(first, |entry| entry.uki))
    }

    fn running_image(&self) -> Result<ImageId> {
        let boot = || boot_digest(&fs_err::read(self.disk.esp.join(self.running_uki()?))?);
        Ok(ImageId {
            root_hash: self.root_hash.clone(),
            boot: self.disk.has_kernel().then(boot).transpose()?,
        })
    }

    fn running(&self, part: Part) -> Result<Area> {
        if part == Part::Uki {
            let path = self.disk.esp.join(self.running_uki()?);
            let size = path.metadata().map_or(0, |file| file.len());
            return Ok(Area::file(path, size));
        }
        // EROFS's superblock counts its blocks.
        let (slot, mut blocks) = (&self.disk.running, [0; 4]);
        slot.read(1024 + 36, &mut blocks)?;
        let size = u64::from(u32::from_le_bytes(blocks)) * verity::BLOCK as u64;
        Ok(Area {
            path: slot.path.clone(),
            offset: slot.offset,
            size: size.min(slot.size),
        })
    }

    fn last_move(&self) -> Result<Option<&Trial>> {
        let now = self.node.generation()?;
        let last = self.record.last.as_ref();
        let last = last.filter(|(last, then)| *then == now && last.to.root_hash == self.root_hash);
        Ok(last.map(|(last, _)| last))
    }

    fn kubernetes(&self) -> Option<String> {
        let mut kubelet = Command::new(self.node.path().join("usr/bin/kubelet"));
        let said = String::from_utf8(kubelet.arg("--version").output().ok()?.stdout).ok()?;
        Some(said.trim().strip_prefix("Kubernetes v")?.to_owned())
    }

    fn look(&self) -> Result<Slots> {
        let is_on_trial = self.marker().exists();
        let trial = self.record.trial.as_ref().filter(|_| is_on_trial);
        let last = match trial {
            // A rollback that was cut short is finished by the next, and not undone.
            Some(trial) if trial.is_way_back => self.record.last.as_ref().map(|(last, _)| last),
            _ if is_on_trial => trial,
            _ => self.last_move()?,
        };
        Ok(Slots {
            running: self.running_image()?,
            boot_id: self.node.boot_id(),
            idle_size: self.disk.idle.as_ref().map_or(0, |idle| idle.size),
            is_on_trial,
            previous: last.map(|last| last.from.clone()),
            failure: self.record.failure.clone(),
            kubernetes: self.kubernetes(),
            origin: (trial.and_then(|it| it.origin.clone())).or(self.record.origin.clone()),
        })
    }

    fn check_is_settled(&self) -> Result<()> {
        ensure!(
            !self.marker().exists(),
            "the running image is on trial, and the other slot holds the good one"
        );
        Ok(())
    }

    fn begin(&mut self, image: &Manifest) -> Result<()> {
        self.check_is_settled()?;
        let (hash, slot) = (&image.id.root_hash, self.disk.idle()?.size);
        ensure!(
            hex::decode(hash).is_ok_and(|hash| hash.len() == 32),
            "{hash:?} is no root hash"
        );
        ensure!(
            image.root_size <= slot,
            "the root takes {} bytes, and the slot has {slot}",
            image.root_size
        );
        let (esp, uki) = (self.disk.esp.clone(), self.running_uki()?);
        ensure!(uki != uki_name(image), "it already runs this image");
        let running = self.running_entry()?.map(|entry| entry.serial);
        (self.record.last, self.record.trial) = (None, None);
        self.record.writing = None;
        self.save()?;
        // Nothing may lead to the idle slot while it is written.
        for entry in Entry::all(&esp)? {
            if Some(entry.serial) != running {
                fs_err::remove_file(entry.path(&esp))?;
            }
        }
        let is_ours = |path: &PathBuf| {
            (path.file_name()).is_some_and(|name| name.to_string_lossy().starts_with("kbuild-"))
        };
        let first = files_in(&esp.join(FIRST_UKI))?.into_iter().filter(is_ours);
        for path in first.chain(files_in(&esp.join(LATER_UKIS))?) {
            if path != esp.join(&uki) {
                fs_err::remove_file(path)?;
            }
        }
        fs_err::create_dir_all(esp.join(LATER_UKIS))?;
        entry::sync(&esp)?;
        self.disk.free_idle()?;
        self.record.writing = Some(image.clone());
        self.save()
    }

    fn writing(&self) -> Result<Manifest> {
        self.check_is_settled()?;
        (self.record.writing.clone()).context("no image is being written")
    }

    fn fill(&self, part: Part, batch: &Batch, sent: &[u8]) -> Result<()> {
        let (image, old) = (self.writing()?, self.running(part)?);
        let bytes = batch.assemble(&|at, bytes| old.read(at, bytes), sent)?;
        let uki = Area::file(self.disk.esp.join(uki_name(&image)), image.uki.size);
        match part {
            Part::Root => self.disk.idle()?.write(batch.at, &bytes),
            Part::Uki => uki.write(batch.at, &bytes),
        }
    }

    fn try_written(&mut self, superblock: &[u8], origin: &Origin) -> Result<()> {
        let image = self.writing()?;
        let (uki, hash) = (uki_name(&image), &image.id.root_hash);
        ensure!(
            Blob::of(&fs_err::read(self.disk.esp.join(&uki))?) == image.uki,
            "the kernel image that was written does not have its hash; the disk may be failing"
        );
        // With only another kernel, initrd or command line, both images share one slot.
        if *hash != self.root_hash {
            let idle = self.disk.idle()?;
            let read = |at, bytes: &mut [u8]| idle.read(at, bytes);
            let tree = verity::tree(superblock, image.root_size, &read, hash)?;
            self.disk.seal_idle(hash, &tree)?;
        }
        self.record.writing = None;
        self.try_image(image.id, uki, Some(origin.clone()), false)
    }

    fn try_previous(&mut self) -> Result<()> {
        self.check_is_settled()?;
        let last = self
            .last_move()?
            .context("it has no previous image")?
            .clone();
        self.try_image(last.from.image, last.from_uki, None, true)
    }

    fn try_image(
        &mut self,
        to: ImageId,
        uki: String,
        origin: Option<Origin>,
        is_way_back: bool,
    ) -> Result<()> {
        let newest = Entry::all(&self.disk.esp)?.first().map(|it| it.serial);
        let entry = Entry {
            serial: newest.unwrap_or(0) + 1,
            tries: Tries::One,
            root_hash: to.root_hash.clone(),
            uki,
        };
        self.record.trial = Some(Trial {
            serial: entry.serial,
            to,
            from: Previous {
                image: self.running_image()?,
                generation: self.node.generation()?,
                run: origin.as_ref().and_then(|origin| origin.run),
                kubernetes: self.kubernetes(),
            },
            from_uki: self.running_uki()?,
            boot_id: self.node.boot_id(),
            is_way_back,
            origin,
            fault: Some("it did not start, or the host restarted before it was confirmed".into()),
        });
        self.save()?;
        entry.write(&self.disk.esp)?;
        self.node.reboot().or_else(|error| {
            fs_err::remove_file(entry.path(&self.disk.esp))?;
            Err(error)
        })
    }

    fn confirm(&mut self, image: &ImageId) -> Result<()> {
        if !self.running_image()?.is(image) {
            bail!("it no longer runs image {image}, having gone back by itself");
        }
        if self.marker().exists() {
            let entry = self.running_entry()?.context("its boot entry is gone")?;
            entry.set_tries(&self.disk.esp, Tries::Good)?;
            fs_err::remove_file(self.marker())?;
        }
        self.settle(false)
    }

    fn abandon(&mut self, why: Option<String>) -> Result<()> {
        if !self.marker().exists() {
            return Ok(());
        }
        if let Some(trial) = &mut self.record.trial {
            trial.fault = why;
            self.save()?;
        }
        self.node.reboot()
    }
}
