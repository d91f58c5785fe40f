//! Reading JSON documents that outlive the program that wrote them.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// Looks at `version` before anything else, so that a newer document is called newer, not broken.
pub fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8], known: u32) -> Result<T> {
    #[derive(Deserialize)]
    struct Head {
        version: u32,
    }
    let Head { version } =
        serde_json::from_slice(bytes).with_context(|| format!("{what} is damaged"))?;
    ensure!(
        version == known,
        "{what} has version {version}, and this agent knows only {known}; upgrade the agent"
    );
    serde_json::from_slice(bytes).with_context(|| {
        format!("{what} is damaged, or holds something that only a newer agent understands")
    })
}
