//! What UEFI's variables keep: the boot entry of the installed disk, and orders carried out.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kbuild_store::Digest;

use crate::slots::gpt::{self, SECTOR, Table};

const VARIABLES: &str = "sys/firmware/efi/efivars";
const GLOBAL: &str = "8be4df61-93ca-11d2-aa0d-00e098032b8c";
const OWN: &str = "5d1c7a0e-3b94-4f62-9c58-e07a41b6d2f3";
/// Non-volatile, and there both at boot and at run time.
const ATTRIBUTES: [u8; 4] = [7, 0, 0, 0];
const ACTIVE: [u8; 4] = [1, 0, 0, 0];
const TITLE: &str = "kbuild";
const LOADER: &str = match cfg!(target_arch = "aarch64") {
    true => r"\EFI\systemd\systemd-bootaa64.efi",
    false => r"\EFI\systemd\systemd-bootx64.efi",
};

pub struct Firmware(PathBuf);

impl Firmware {
    pub fn of(root: &Path) -> Self {
        Self(root.join(VARIABLES))
    }

    /// Puts `disk` first in the order, and names it for the next boot, since some firmware keeps
    /// an order of its own.
    pub fn prefer(&self, disk: &Path) -> Result<()> {
        ensure!(self.0.is_dir(), "there are no UEFI variables");
        let free = || (0..=u16::MAX).find(|it| !self.path(&entry(*it)).exists());
        let number = self.own().or_else(free).context("no boot entry is free")?;
        self.set(&entry(number), &load_option(disk)?)?;
        self.set("BootNext", &number.to_le_bytes())?;
        let order = [&number.to_le_bytes()[..], &self.order_without(number)].concat();
        self.set("BootOrder", &order)
    }

    pub fn forget(&self) -> Result<()> {
        let Some(number) = self.own() else {
            return Ok(());
        };
        self.set("BootOrder", &self.order_without(number))?;
        Ok(fs_err::remove_file(self.path(&entry(number)))?)
    }

    /// This outlasts whatever becomes of the disk.
    pub fn spend(&self, order: Digest) -> Result<()> {
        Ok(fs_err::write(
            self.spent(order),
            [&ATTRIBUTES[..], &[1]].concat(),
        )?)
    }

    pub fn is_spent(&self, order: Digest) -> bool {
        self.spent(order).exists()
    }

    fn spent(&self, order: Digest) -> PathBuf {
        self.0.join(format!("KbuildOrder{}-{OWN}", order.short()))
    }

    fn own(&self) -> Option<u16> {
        let files = std::fs::read_dir(&self.0).ok()?.flatten();
        let mut numbers = files.filter_map(|file| {
            let name = file.file_name().into_string().ok()?;
            u16::from_str_radix(name.strip_prefix("Boot")?.get(..4)?, 16).ok()
        });
        let is_own = |option: &[u8]| {
            option
                .get(6..)
                .is_some_and(|it| it.starts_with(&wide(TITLE)))
        };
        numbers.find(|number| is_own(&self.get(&entry(*number))))
    }

    fn order_without(&self, number: u16) -> Vec<u8> {
        let order = self.get("BootOrder");
        let others = order.chunks(2).filter(|it| **it != number.to_le_bytes());
        others.flatten().copied().collect()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.join(format!("{name}-{GLOBAL}"))
    }

    fn get(&self, name: &str) -> Vec<u8> {
        let bytes = std::fs::read(self.path(name)).unwrap_or_default();
        bytes.get(ATTRIBUTES.len()..).unwrap_or_default().to_vec()
    }

    /// Flash wears, so only what differs is written.
    fn set(&self, name: &str, value: &[u8]) -> Result<()> {
        if self.get(name) != value {
            fs_err::write(self.path(name), [&ATTRIBUTES, value].concat())?;
        }
        Ok(())
    }
}

fn entry(number: u16) -> String {
    format!("Boot{number:04X}")
}

fn wide(text: &str) -> Vec<u8> {
    let units = text.encode_utf16().chain([0]);
    units.flat_map(u16::to_le_bytes).collect()
}

/// Its device path is the ESP, by its GPT entry, and then the loader's file.
fn load_option(disk: &Path) -> Result<Vec<u8>> {
    let esp = Table::read(disk)?.partitions().next();
    let esp = esp.context("the disk has no ESP")?;
    let node = |kind: [u8; 2], body: &[u8]| {
        let length = (body.len() as u16 + 4).to_le_bytes();
        [&kind[..], &length, body].concat()
    };
    let partition = [
        &(esp.index as u32 + 1).to_le_bytes()[..],
        &(esp.offset / SECTOR as u64).to_le_bytes(),
        &(esp.size / SECTOR as u64).to_le_bytes(),
        &gpt::swapped(&hex::decode(&esp.uuid)?),
        &[2, 2],
    ];
    let path = [
        node([4, 1], &partition.concat()),
        node([4, 4], &wide(LOADER)),
        node([0x7f, 0xff], &[]),
    ]
    .concat();
    let length = (path.len() as u16).to_le_bytes();
    Ok([&ACTIVE[..], &length, &wide(TITLE), &path].concat())
}
