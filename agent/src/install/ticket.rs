//! What an installer is told, and what it tells.

use std::fmt;
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use kbuild_store::Digest;
use serde::{Deserialize, Serialize};

use super::Seed;
use crate::versioned;

pub const VERSION: u32 = 1;
/// kbuild looks for these words in an image's agent, which may be for another processor.
pub const SIGN: &str = "This agent installs from tickets of version 1.";
/// The unit in which an image travels and is checked.
pub const CHUNK: u64 = 1 << 20;

/// Below a server's URL: `GET image/ID`, `POST secrets` and `POST report`.
pub const IMAGE: &str = "image";
pub const SECRETS: &str = "secrets";
pub const REPORT: &str = "report";
/// No request's body is longer.
pub const MAX_REQUEST: usize = 64 << 10;

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ticket {
    pub version: u32,
    pub cluster: String,
    pub image: Contents,
    pub machines: Vec<Machine>,
    /// Without one, the image is on a medium.
    pub server: Option<Server>,
}

impl Ticket {
    pub fn parse(json: &[u8]) -> Result<Self> {
        versioned::parse("the ticket", json, VERSION)
    }
}

/// A disk image. Its stream is these chunks, end to end.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Contents {
    pub id: Digest,
    pub size: u64,
    /// The index and hash of each that is not all zero, in order.
    pub chunks: Vec<(u64, Digest)>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Machine {
    pub host: String,
    /// In lower case, with colons.
    pub macs: Vec<String>,
    /// A [`super::Choice`].
    pub disk: Option<String>,
    pub order: Option<Order>,
    /// Tells an order from every other, so that it is carried out once.
    pub order_id: Option<Digest>,
    /// Without one, the server hands it out.
    pub seed: Option<Seed>,
}

/// `kbuild.machines` stores these too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Order {
    /// On a disk that is empty, or holds this host's own earlier system.
    Install,
    /// Whatever the disk holds.
    Overwrite,
    /// Erase this host's own system.
    Wipe,
}

impl Order {
    pub fn name(self) -> &'static str {
        match self {
            Self::Install => "install",
            Self::Overwrite => "overwrite",
            Self::Wipe => "wipe",
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Server {
    /// With this boot's token, and no final slash.
    pub url: String,
    /// The interface that leads there, and the address to give it meanwhile.
    pub mac: String,
    pub address: IpNet,
    pub gateway: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Report {
    Progress {
        text: String,
    },
    Installed {
        disk: String,
    },
    /// The disk holds this host's finished system, which stays as it is.
    Kept {
        disk: String,
    },
    Wiped {
        disk: String,
    },
    /// Nothing was written.
    Refused {
        why: String,
        candidates: Vec<String>,
    },
    Failed {
        why: String,
    },
}

impl Report {
    pub fn parse(body: &[u8]) -> Result<Self> {
        serde_json::from_slice(body).context("this is not an installer's report")
    }
}

/// Fit for a terminal, whoever wrote the report.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self {
            Self::Progress { text } => text.clone(),
            Self::Installed { disk } => format!("installed on {disk}"),
            Self::Kept { disk } => format!("already installed on {disk}; nothing was changed"),
            Self::Wiped { disk } => format!("wiped {disk}"),
            Self::Refused { why, candidates } => {
                let lines = String::from_iter(candidates.iter().map(|it| format!("\n  {it}")));
                format!("nothing was written: {why}{lines}")
            }
            Self::Failed { why } => format!("the install failed: {why}"),
        };
        f.write_str(&text.replace(|c: char| c.is_control() && c != '\n', " "))
    }
}

impl std::error::Error for Report {}
