//! The trial's hosts, whichever driver runs them: making them, and switching them on and off.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use kbuild_store::{Digest, Progress, atomic};
use serde::{Deserialize, Serialize};

use super::empty::{Boot, Hardware};
use super::process::{self, Process};
use super::seed::Seed;
use super::{
    Layout, Machines, Member, STATE, Trial, cgroup, layout, namespace, qemu, remove_tree, save,
};
use crate::cluster::{Arch, Cluster};
use crate::remote::KNOWN_HOSTS;

pub(super) const CONSOLE: &str = "console.log";
const OWN_USER_DATA: &str = "own-user-data";
const RECORD: &str = "pid";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Driver {
    /// Virtual machines that boot the whole disk
    Qemu,
    /// The image's root on this machine's kernel: quick, and needs root
    Namespace,
}

impl Driver {
    /// QEMU where it is quick, or where nothing else can run `arch`.
    pub fn default_for(arch: Arch) -> Self {
        if qemu::has_kvm(arch) || !is_native(arch) {
            Self::Qemu
        } else {
            Self::Namespace
        }
    }

    /// Fails, with the remedy, unless this machine can run such a host.
    pub fn check(self, arch: Arch) -> Result<()> {
        super::needs::check_programs()?;
        match self {
            Self::Qemu => qemu::check(arch),
            Self::Namespace => namespace::check(arch),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Qemu => "qemu",
            Self::Namespace => "namespace",
        }
    }
}

pub fn is_native(arch: Arch) -> bool {
    std::env::consts::ARCH
        == match arch {
            Arch::Amd64 => "x86_64",
            Arch::Arm64 => "aarch64",
        }
}

/// A built image.
#[derive(Clone)]
pub struct Disk {
    pub id: Digest,
    pub path: PathBuf,
    pub arch: Arch,
}

pub struct Wanted<'a> {
    pub member: &'a Member<'a>,
    pub driver: Driver,
    pub disk: &'a Disk,
    pub user_data: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub driver: Driver,
    pub address: IpAddr,
    pub port: u16,
    pub user: String,
    pub image: Digest,
    /// The pool of a machine that pulls.
    pub pool: Option<String>,
    /// Of a machine that began with an empty disk.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub empty: Option<Hardware>,
    pub(super) hostname: Option<String>,
    pub(super) arch: Arch,
    pub bridge: String,
    instance: String,
}

impl Trial {
    /// Brings the network and the `wanted` hosts into being, and switches on those that are off.
    /// A host whose image, address or user data changed is restarted, and keeps its /var.
    pub fn converge(
        &self,
        cluster: &Cluster,
        layout: &Layout,
        wanted: &[Wanted],
        progress: &dyn Progress,
    ) -> Result<()> {
        let public_key = self.public_key()?;
        let mut machines = self.machines()?;
        for name in Vec::from_iter(machines.keys().cloned()) {
            if !layout.hosts.contains_key(&name) {
                machines = self.remove(&name)?;
            }
        }
        self.start_network(layout)?;
        for one in wanted {
            let Member {
                name,
                pool,
                host,
                seat,
                hostname,
                is_empty,
            } = one.member;
            let (dir, old) = (self.host_dir(name), machines.get(name));
            let address = *layout.hosts.get(name).context("a host has no address")?;
            let mut machine = Machine {
                driver: one.driver,
                address,
                port: host.and_then(|host| host.port).unwrap_or(22),
                user: cluster.ssh.user.to_string(),
                image: one.disk.id,
                pool: host.is_none().then(|| pool.name.to_string()),
                empty: host.filter(|_| *is_empty).map(Hardware::of),
                hostname: hostname.clone(),
                arch: one.disk.arch,
                bridge: layout::bridge(layout.gateway(address)?),
                instance: String::new(),
            };
            if let Some(old) = old.filter(|old| old.driver == Driver::Qemu)
                && old.image != machine.image
            {
                if host.is_none() {
                    progress.warn(&format!(
                        "{name} keeps the disk that it has; for the new image, run `kbuild try down` first"
                    ));
                }
                (machine.image, machine.arch) = (old.image, old.arch);
            }
            for volume in seat.iter().flat_map(|seat| &seat.volumes) {
                let path = volume.etcd.mount_point().trim_start_matches('/');
                fs_err::create_dir_all(volumes_dir(&self.dir, name).join(path))?;
            }
            let seed = Seed::new(name, &machine, layout, &one.user_data, &public_key)?;
            if !is_empty {
                machine.instance = seed.instance;
            }
            if old != Some(&machine) {
                self.stop(name)?;
                if old.is_some_and(|old| old.image != machine.image) {
                    remove_tree(&dir.join(namespace::SLOTS))?;
                }
                fs_err::create_dir_all(dir.join("seed"))?;
                for (file, bytes) in &seed.files {
                    atomic::write(&dir.join("seed").join(file), bytes, 0o600)?;
                }
                match machine.driver {
                    Driver::Qemu => qemu::prepare(&dir, one.disk, *is_empty)?,
                    Driver::Namespace => namespace::prepare(&self.dir, one.disk)?,
                }
                machines.insert(name.to_owned(), machine.clone());
                self.keep(&machines)?;
            }
            self.start(name, &machine)?;
        }
        Ok(())
    }

    /// What the user gave a machine in place of its pool's user data.
    pub fn own_user_data(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let path = self.host_dir(name).join(OWN_USER_DATA);
        Ok(path.exists().then(|| fs_err::read(&path)).transpose()?)
    }

    pub fn set_own_user_data(&self, name: &str, bytes: Option<&[u8]>) -> Result<()> {
        let path = self.host_dir(name).join(OWN_USER_DATA);
        fs_err::create_dir_all(self.host_dir(name))?;
        match bytes {
            Some(bytes) => atomic::write(&path, bytes, 0o600)?,
            None if path.exists() => fs_err::remove_file(&path)?,
            None => {}
        }
        Ok(())
    }

    /// Ends a machine and deletes its disk. Gives those that are left.
    pub fn remove(&self, name: &str) -> Result<Machines> {
        let mut machines = self.machines()?;
        self.stop(name)?;
        remove_tree(&self.host_dir(name))?;
        self.forget_host_key(name)?;
        machines.remove(name);
        self.keep(&machines).map(|()| machines)
    }

    /// Deletes what a seat keeps from one machine to the next.
    pub fn remove_volumes(&self, seat: &str) -> Result<()> {
        remove_tree(&volumes_dir(&self.dir, seat))
    }

    /// The next machine may get the same name.
    fn forget_host_key(&self, name: &str) -> Result<()> {
        let path = self.dir.join(KNOWN_HOSTS);
        if !path.exists() {
            return Ok(());
        }
        let is_anothers = |line: &&str| {
            let alias = line.split(' ').next().and_then(|it| it.rsplit_once('.'));
            alias.is_none_or(|(host, _cluster)| host != name)
        };
        let text = fs_err::read_to_string(&path)?;
        let kept = String::from_iter(text.split_inclusive('\n').filter(is_anothers));
        Ok(atomic::write(&path, kept.as_bytes(), 0o644)?)
    }

    fn keep(&self, machines: &Machines) -> Result<()> {
        save(&self.dir.join(STATE), machines)
    }

    pub fn is_running(&self, name: &str) -> Result<bool> {
        Ok(Process::find(&self.host_dir(name).join(RECORD))?.is_some())
    }

    /// Switches a host on, unless it is.
    pub fn start(&self, name: &str, machine: &Machine) -> Result<()> {
        if self.is_running(name)? {
            return Ok(());
        }
        self.restart(name, machine, &Boot::default())
    }

    /// Cuts a host's power, and switches it on.
    pub fn restart(&self, name: &str, machine: &Machine, boot: &Boot) -> Result<()> {
        self.stop(name)?;
        let command = match machine.driver {
            Driver::Qemu => qemu::command(self, name, machine, boot)?,
            Driver::Namespace => {
                let mut command = self.on_network(std::env::current_exe()?)?;
                command.args(["try", "serve-node", name]);
                command
            }
        };
        let dir = self.host_dir(name);
        Process::start(&command, &dir, &dir.join(RECORD), &dir.join(CONSOLE)).map(drop)
    }

    /// Cuts a host's power. The cable goes first, so that its peers hear no goodbye.
    pub fn stop(&self, name: &str) -> Result<()> {
        self.unplug(name);
        let dir = self.host_dir(name);
        Process::end(&dir.join(RECORD))?;
        cgroup::remove(&dir)
    }

    /// The file that holds what a host has said on its console or in its journal.
    pub fn log(&self, name: &str) -> PathBuf {
        self.host_dir(name).join(CONSOLE)
    }
}

/// Holds a folder for each of a seat's volumes, at the path where a namespace node mounts it.
pub(super) fn volumes_dir(trial: &Path, seat: &str) -> PathBuf {
    trial.join("volumes").join(seat)
}

/// Copies a disk with its holes. `to` appears only when it is whole.
pub(super) fn copy_disk(from: &Path, to: &Path, room: u64) -> Result<()> {
    let staged = to.with_extension("new");
    let options = ["--reflink=auto", "--no-preserve=mode"];
    process::run(Command::new("cp").args(options).arg(from).arg(&staged))?;
    let file = fs_err::File::options().write(true).open(&staged)?;
    file.set_len(file.metadata()?.len() + room)?;
    Ok(fs_err::rename(staged, to)?)
}
