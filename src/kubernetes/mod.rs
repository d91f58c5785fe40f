//! What each role runs, as files and units.

use anyhow::Result;
use serde::Serialize;

use crate::cluster::{Cluster, Config, Host, Pool};
use crate::node::Bundle;
use crate::secrets::Secrets;

/// What `[kubernetes]` says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Options {
    /// Whether kbuild provides the pods' network. Without it, nothing may wait for Ready.
    pub pod_network: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { pod_network: true }
    }
}

/// What all hosts of `pool` get, if `config` is theirs.
pub fn shared(_: &Cluster, _: &Pool, _: &Config) -> Result<Bundle> {
    Ok(Bundle::default())
}

/// What only `host` gets.
pub fn identity(_: &Cluster, _: &Pool, _: &Host, _: &Secrets) -> Result<Bundle> {
    Ok(Bundle::default())
}
