//! Listed machines as they come out of the box: an empty disk, their own MACs, and no seed.

use std::path::PathBuf;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use super::{Machine, Trial, seed};
use crate::cluster::Host;

/// Its place in the boot order, with room before it for every interface.
const DISK_RANK: usize = 100;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    pub(super) macs: Vec<String>,
    pub(super) vlan: Option<u16>,
}

impl Hardware {
    pub(super) fn of(host: &Host) -> Self {
        Self {
            macs: host.metal.macs.iter().map(ToString::to_string).collect(),
            vlan: host.metal.vlan,
        }
    }
}

/// How such a machine starts, until its power is next cut. Its disk comes first, then a medium, and
/// then the network.
#[derive(clap::Args, Default, PartialEq)]
#[group(multiple = false)]
pub struct Boot {
    /// For a host of `try up --empty`: try the network before the disk, in this way
    #[arg(long = "boot", value_name = "WAY")]
    pub(super) network: Option<Way>,
    /// For such a host: put this in its CD drive
    #[arg(long, value_name = "FILE")]
    pub(super) iso: Option<PathBuf>,
    /// For such a host: plug this in as a USB stick
    #[arg(long, value_name = "FILE")]
    pub(super) usb: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Way {
    Pxe,
    Http,
}

/// QEMU's arguments for the disk and the medium, and for what the firmware and systemd are told.
pub(super) fn arguments(trial: &Trial, machine: &Machine, boot: &Boot) -> Result<Vec<String>> {
    // So that the installer is the same as for a real machine, the trial's key goes round it.
    let sshd = BASE64_STANDARD.encode(seed::sshd_config(machine, &trial.public_key()?));
    let line = BASE64_STANDARD.encode(format!("f+~ {} 0644 - - - {sshd}\n", seed::SSHD_CONFIG));
    let mut words = format!(
        "-smbios type=11,value=io.systemd.credential.binary:tmpfiles.extra={line} \
         -device virtio-blk-pci,drive=disk,serial=kbuild-trial,bootindex={DISK_RANK} \
         -fw_cfg name=opt/org.tianocore/IPv6PXESupport,string=n"
    );
    if boot.network == Some(Way::Http) {
        words += " -fw_cfg name=opt/org.tianocore/IPv4PXESupport,string=n";
    }
    let mut words = Vec::from_iter(words.split(' ').map(String::from));
    let (bus, drive) = match boot.usb {
        Some(_) => ("qemu-xhci", "usb-storage"),
        None => ("virtio-scsi-pci", "scsi-cd"),
    };
    if let Some(path) = boot.medium()? {
        let path = path.to_str().context("the medium's path is not UTF-8")?;
        let path = path.replace(',', ",,");
        let medium = format!("if=none,id=medium,format=raw,readonly=on,file={path}");
        words.extend(["-drive".into(), medium]);
        let drive = format!("{drive},drive=medium,bootindex={}", DISK_RANK + 1);
        for device in [bus.to_owned(), drive] {
            words.extend(["-device".into(), device]);
        }
    }
    Ok(words)
}

impl Boot {
    /// As an absolute path. Fails if it is not there.
    pub fn medium(&self) -> Result<Option<PathBuf>> {
        let path = self.iso.as_ref().or(self.usb.as_ref());
        Ok(path.map(fs_err::canonicalize).transpose()?)
    }

    /// The place of the first interface in the boot order.
    pub(super) fn network_rank(&self) -> usize {
        self.network.map_or(DISK_RANK + 2, |_| 0)
    }
}
