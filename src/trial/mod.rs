//! The spec's cluster on this machine, on a network that exists only in a namespace.
//!
//! ```text
//! trial.json          the machines
//! network.json        the network as last set up
//! network.pid         holds the network namespace, which has no name and no uplink
//! services.pid        the name server, the API's balancer and the store
//! pull-store/         what that store holds
//! hosts/NAME/         pid, seed/, console.log, and the host's /var or disk
//! volumes/SEAT/       etcd's data, which outlasts a seat's machine
//! images/ID/          the disk that namespace nodes mount, and their compiled Python
//! bin/                first on PATH inside the trial
//! id, key.txt, …      the trial's own keys, secrets and pins
//! ```
//!
//! A process or cgroup is recorded before it does anything, and every mount, loop device and link
//! belongs to a namespace that ends with those processes. So [`Trial::down`] finds all there is.

mod balancer;
pub mod cgroup;
pub mod dns;
mod empty;
mod inside;
mod layout;
mod machines;
mod members;
mod namespace;
pub mod needs;
mod network;
mod process;
mod qemu;
mod seed;
mod store;

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kbuild_store::{Digest, atomic};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use empty::Boot;
pub use layout::Layout;
pub use machines::{Disk, Driver, Machine, Wanted, is_native};
pub use members::Member;
pub use store::divert;

const FORMAT: u32 = 1;
const STATE: &str = "trial.json";

pub struct Trial {
    dir: PathBuf,
    spec: PathBuf,
}

pub type Machines = BTreeMap<String, Machine>;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    value: T,
}

impl Trial {
    /// The trial of the spec at the absolute path `spec`, among those kept in `home`.
    pub fn of(home: &Path, spec: &Path) -> Self {
        let name = Digest::of(spec.as_os_str().as_encoded_bytes()).short();
        Self {
            dir: home.join(name),
            spec: spec.to_owned(),
        }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn exists(&self) -> bool {
        self.dir.exists()
    }

    /// Makes the trial's folder, and keeps other runs from changing it until the file is dropped.
    pub fn take_turn(&self) -> Result<File> {
        let path = self.dir.join("lock");
        let attempt = || loop {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&self.dir)?;
            let file = File::create(&path)?;
            file.lock()?;
            // `down` may have removed it meanwhile.
            if file.metadata()?.nlink() > 0 {
                return std::io::Result::Ok(file);
            }
        };
        attempt().with_context(|| format!("cannot lock {}", path.display()))
    }

    pub fn machines(&self) -> Result<Machines> {
        Ok(load(&self.dir.join(STATE))?.unwrap_or_default())
    }

    /// From now on the nodes pull from the spec's store, which the user runs on the trial's network.
    pub fn use_own_store(&self) -> Result<()> {
        let _turn = self.take_turn()?;
        Ok(fs_err::write(self.dir.join(store::OWN_STORE), "")?)
    }

    /// Ends and removes everything, in whatever state it is.
    pub fn down(&self) -> Result<()> {
        let _turn = self.take_turn()?;
        self.stop_all()?;
        remove_tree(&self.dir)
    }

    fn stop_all(&self) -> Result<()> {
        let hosts = self.dir.join("hosts");
        if hosts.exists() {
            for entry in fs_err::read_dir(hosts)? {
                self.stop(&entry?.file_name().to_string_lossy())?;
            }
        }
        self.stop_network()
    }

    fn host_dir(&self, name: &str) -> PathBuf {
        self.dir.join("hosts").join(name)
    }
}

fn save(path: &Path, value: &impl Serialize) -> Result<()> {
    let format = FORMAT;
    let bytes = serde_json::to_vec_pretty(&Stored { format, value })?;
    Ok(atomic::write(path, &bytes, 0o600)?)
}

fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = match fs_err::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes?,
    };
    let damaged = || format!("{} is damaged", path.display());
    let stored: Stored<serde_json::Value> = serde_json::from_slice(&bytes).with_context(damaged)?;
    ensure!(
        stored.format <= FORMAT,
        "a newer kbuild made {}; use that one to run `kbuild try down`",
        path.display()
    );
    serde_json::from_value(stored.value).with_context(damaged)
}

fn remove_tree(dir: &Path) -> Result<()> {
    match fs_err::remove_dir_all(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => Ok(removed?),
    }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
