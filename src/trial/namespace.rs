//! Namespace nodes: systemd from the disk's own root partition, on this machine's kernel.
//!
//! A keeper process stands for the node's power: it boots the node, and again after each reboot.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kbuild_agent::slots::entry::{Entry, Tries};
use kbuild_agent::slots::{Area, root_of};
use kbuild_store::Digest;

use super::machines::{Disk, copy_disk, is_native, volumes_dir};
use super::{Machines, STATE, Trial, cgroup, is_root, layout, load, process};
use crate::cluster::Arch;

/// Each runs the next: outside the node, in its namespaces, and in its root.
const SCRIPTS: [(&str, &str); 3] = [
    ("plug.sh", include_str!("namespace/plug.sh")),
    ("mount.sh", include_str!("namespace/mount.sh")),
    ("boot.sh", include_str!("namespace/boot.sh")),
];
const DISK: &str = "disk.raw";
/// In a node's folder: what its agent takes for its second slot and its ESP.
pub(super) const SLOTS: &str = "slots";

pub(super) fn check(arch: Arch) -> Result<()> {
    ensure!(
        is_native(arch),
        "this machine cannot run an {arch} image as a namespace node; use --driver qemu"
    );
    ensure!(
        is_root(),
        "namespace nodes need root; run this with sudo, or use --driver qemu"
    );
    process::require(&[
        ("bash", "bash"),
        ("flock", "util-linux"),
        ("pivot_root", "util-linux"),
        ("setpriv", "util-linux"),
    ])
}

fn image_dir(trial: &Path, image: Digest) -> PathBuf {
    trial.join("images").join(image.short())
}

/// Gives the trial its own link to the disk, which the store may drop.
pub(super) fn prepare(trial: &Path, disk: &Disk) -> Result<()> {
    let dir = image_dir(trial, disk.id);
    fs_err::create_dir_all(dir.join("python"))?;
    let own = dir.join(DISK);
    if !own.exists() && fs_err::hard_link(&disk.path, &own).is_err() {
        copy_disk(&disk.path, &own, 0)?;
    }
    Ok(())
}

impl Trial {
    /// Runs the node `name` until it powers off. Runs in its folder, on the trial's network.
    pub fn serve_node(name: &str) -> Result<()> {
        let dir = std::env::current_dir()?;
        let trial = dir.ancestors().nth(2).context("this is no host's folder")?;
        let machines: Machines = load(&trial.join(STATE))?.unwrap_or_default();
        let machine = machines.get(name).context("this is no host's folder")?;
        let image = image_dir(trial, machine.image);
        for (file, text) in SCRIPTS {
            fs_err::write(file, text)?;
        }
        loop {
            let (root, hash, is_on_trial) = choose_root(&image, &dir.join(SLOTS))?;
            let status = Command::new("setpriv")
                .args(["--pdeathsig", "KILL", "unshare", "--net", "--mount"])
                .args(["bash", "plug.sh"])
                .args(cgroup::create(&dir)?)
                .env_clear()
                .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
                .env("HOST", machine.hostname.as_deref().unwrap_or(name))
                .env("BRIDGE", &machine.bridge)
                .env("PORT", layout::port(name))
                .env("MAC", layout::mac(name))
                .env("IMAGE", &image)
                .env("VOLUMES", volumes_dir(trial, name))
                .env("OFFSET", root.offset.to_string())
                .env("SIZE", root.size.to_string())
                .env("ROOT", &root.path)
                .env("ROOT_HASH", &hash)
                .env("ON_TRIAL", if is_on_trial { "yes" } else { "" })
                .status()?;
            cgroup::remove(&dir)?;
            ensure!(
                status.success() || is_on_trial,
                "{name} has stopped with {status}"
            );
            if dir.join("power/off").exists() {
                return Ok(());
            }
        }
    }
}

/// Does the boot loader's part: gives the root to start, its hash, and whether it is on trial.
fn choose_root(image: &Path, slots: &Path) -> Result<(Area, String, bool)> {
    let (first, first_hash) = root_of(&image.join(DISK))?;
    let esp = slots.join("esp");
    fs_err::create_dir_all(&esp)?;
    let mut entries = Entry::all(&esp)?.into_iter();
    let Some(entry) = entries.find(|entry| entry.tries != Tries::Spent) else {
        return Ok((first, first_hash, false));
    };
    let is_on_trial = entry.tries == Tries::One;
    if is_on_trial {
        entry.set_tries(&esp, Tries::Spent)?;
    }
    let root = match entry.root_hash == first_hash {
        true => first,
        false => Area::file(slots.join(format!("{}.root", entry.root_hash)), first.size),
    };
    Ok((root, entry.root_hash, is_on_trial))
}
