//! How a machine that starts from a stock image comes by the agent.

use anyhow::{Context, Result};
use kbuild_store::download::Sha256;
use serde::Serialize;

use super::{Arch, StoreEndpoint};

/// Debian, Ubuntu and Flatcar can all write there.
pub const STOCK_BIN: &str = kbuild_agent::pull::LINKS_DIR;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Bootstrap {
    pub arch: Arch,
    /// In the order in which they are tried; never empty.
    pub mirrors: Vec<StoreEndpoint>,
    pub proxy: Option<StoreEndpoint>,
    pub no_proxy: Vec<String>,
    pub attempts: u8,
    /// From [`crate::lock::Lock::pin_pools`]. Absent while no lock fits the spec.
    #[serde(flatten)]
    pub pins: Option<Pins>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Pins {
    pub agent: Sha256,
    /// Those that its role runs. A plan tells of them as config.
    #[serde(skip)]
    pub programs: Vec<PinnedProgram>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PinnedProgram {
    pub name: &'static str,
    pub version: String,
    /// Its name on a node, which changes with the download that it is from.
    pub file: String,
}

impl Bootstrap {
    pub fn pins(&self) -> Result<&Pins> {
        (self.pins.as_ref()).context(
            "kbuild.lock does not pin what a pool with `bootstrap` needs; run `kbuild lock`",
        )
    }

    /// An agent's name on a mirror.
    pub fn file_name(agent: Sha256) -> String {
        format!("kbuild-agent-{agent}")
    }
}
