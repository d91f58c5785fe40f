//! What user data tells a node that pulls.

use anyhow::Result;
use kbuild_cache::keys::PublicKey;
use serde::{Deserialize, Serialize};

use super::signed;
use crate::versioned;

pub const SETTINGS_PATH: &str = "/etc/kbuild/pull.json";
/// Holds [`super::PoolKey::to_text`].
pub const POOL_KEY_PATH: &str = "/etc/kbuild/pool.key";
/// `KEY=VALUE` lines, for a store that the machine has no role for.
pub const STORE_ENVIRONMENT_PATH: &str = "/etc/kbuild/store.env";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// A store's URL, or a folder's absolute path.
    pub url: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub region: Option<String>,
    /// Seconds between polls, on average.
    pub interval: u64,
    pub root_key: PublicKey,
}

impl Settings {
    /// One line.
    pub fn to_text(&self) -> Result<String> {
        let bytes = signed::with_version("the store's address", self, 1 << 16)?;
        Ok(String::from_utf8(bytes)? + "\n")
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        versioned::parse(SETTINGS_PATH, bytes, signed::VERSION)
    }
}
