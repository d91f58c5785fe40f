//! What a machine asks of AWS or GCE: who it is, its pool's key, and its etcd volumes.
//!
//! Only [`KeySource`] is part of pulling. The rest are commands, which units in the config run.

pub mod aws;
pub mod gce;
mod instance;
mod key_source;
mod volumes;

use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use kbuild_cache::bucket::Options;
use serde::{Deserialize, Serialize};

use crate::kubernetes::{Log, Retry, close_to_pods};
pub use instance::{INSTANCE_ENV, Instance, node_name};
pub use key_source::{KeySource, SecretStore};
pub use volumes::{SeatVolumes, VOLUMES_FILE, Volume, VolumeSettings};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Platform {
    Aws,
    Gce,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Note this machine's name, provider ID and zone, for joining and for the kubelet
    Identify {
        /// The cloud to ask. Without one, the machine keeps its host name
        platform: Option<Platform>,
        /// An external cloud controller is to initialise its Node
        #[arg(long)]
        controller: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// Attach and mount the etcd volumes of this machine's seat, and format those that are blank
    Volumes {
        #[command(flatten)]
        wait: Wait,
    },
    /// Let the file systems of mounted etcd volumes fill them
    Grow,
    /// Keep pods from these addresses, and from no other
    Block {
        /// Such as that of the cloud's metadata service; with none, nothing is blocked
        #[arg(value_name = "ADDRESS")]
        addresses: Vec<IpAddr>,
    },
}

#[derive(clap::Args, Clone, Copy)]
pub struct Wait {
    /// How long to wait for the cloud
    // Less than the agent gives a unit to start.
    #[arg(long = "wait", value_name = "SECONDS", default_value_t = 150)]
    seconds: u64,
}

impl Command {
    /// `root` stands for `/`.
    pub fn run(&self, root: &Path, log: Log) -> Result<()> {
        let options = Options::from_environment();
        match *self {
            Self::Identify {
                platform,
                controller,
                wait,
            } => {
                let ask =
                    || platform.map_or_else(Instance::unknown, |it| Instance::ask(it, &options));
                let mut instance = wait.until("asking who this machine is", log, ask)?;
                instance.awaits_controller = controller;
                instance.note(root)
            }
            Self::Volumes { wait } => volumes::mount_all(root, &options, wait, log),
            Self::Grow => volumes::grow_all(root, log),
            Self::Block { ref addresses } => close_to_pods(addresses),
        }
    }
}

impl Wait {
    pub(crate) const ONCE: Self = Self { seconds: 0 };
    pub(crate) const FOR_EVER: Self = Self { seconds: u64::MAX };

    /// Logs each new cause of failure, and gives the last.
    pub(crate) fn until<T>(
        self,
        what: &str,
        log: Log,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let (started, mut retry) = (Instant::now(), Retry::new(what, log));
        loop {
            match attempt() {
                Err(error) if started.elapsed() < Duration::from_secs(self.seconds) => {
                    std::thread::sleep(retry.failed(&error));
                }
                outcome => return outcome,
            }
        }
    }
}
