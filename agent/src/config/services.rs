//! What a config asks for besides files: units, users and health checks.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Account, NodePath, is_default};

const MAX_CHECK_SECONDS: u64 = 3600;

/// A unit's file and drop-ins are ordinary entries, whose effects say what they restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum UnitState {
    /// Linked as its `[Install]` section says, and kept running.
    Enabled,
    /// Left for something else to start, such as a timer. Restarted only while it runs.
    Present,
    /// Stopped, and linked to `/dev/null`.
    Masked,
}

/// Each user has a group of the same name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct User {
    #[serde(skip_serializing_if = "is_default")]
    pub uid: Option<u32>,
    /// Further groups, which are made if they are missing.
    #[serde(skip_serializing_if = "is_default")]
    pub groups: BTreeSet<Account>,
    #[serde(skip_serializing_if = "is_default")]
    pub home: Option<NodePath>,
    #[serde(skip_serializing_if = "is_default")]
    pub shell: Option<NodePath>,
    /// For a service: a low number, and by default no home and no login.
    #[serde(skip_serializing_if = "is_default")]
    pub system: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Check {
    pub probe: Probe,
    /// How long it may take to pass after a change.
    pub timeout_seconds: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Probe {
    /// A URL on loopback that answers with 2xx. For `https`, any certificate will do.
    Http(String),
    /// A program and its arguments, which exits with 0.
    Command(Vec<String>),
}

impl Check {
    pub fn validate(&self) -> Result<()> {
        ensure!(
            (1..=MAX_CHECK_SECONDS).contains(&self.timeout_seconds),
            "its time limit must be from 1 to {MAX_CHECK_SECONDS} seconds"
        );
        match &self.probe {
            Probe::Http(url) => loopback_address(url).map(drop),
            Probe::Command(words) => {
                let is_usable = words.first().is_some_and(|program| !program.is_empty())
                    && !words.iter().any(|word| word.contains('\0'));
                ensure!(is_usable, "its command must name a program");
                Ok(())
            }
        }
    }
}

fn loopback_address(url: &str) -> Result<SocketAddr> {
    let address = || {
        let url = reqwest::Url::parse(url).ok()?;
        let ip = match url.host_str()? {
            "localhost" => Ipv4Addr::LOCALHOST.into(),
            host => host.trim_matches(['[', ']']).parse().ok()?,
        };
        let address = SocketAddr::new(ip, url.port_or_known_default()?);
        (matches!(url.scheme(), "http" | "https") && address.ip().is_loopback()).then_some(address)
    };
    address().with_context(|| {
        format!("{url:?} must be an http or https URL on localhost, 127.0.0.1 or [::1]")
    })
}
