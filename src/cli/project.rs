//! Finds the spec and reads it.

use std::path::PathBuf;

use anyhow::{Result, bail};

use super::Context;
use crate::cluster::Cluster;

pub struct Project {
    /// The spec's folder, as an absolute path. The lock and the secrets are kept there.
    pub dir: PathBuf,
    pub spec_path: PathBuf,
    pub cluster: Cluster,
}

impl Project {
    /// Reads the spec that `-f` names, or the nearest one, and prints what is wrong with it.
    pub fn load(_: &Context) -> Result<Self> {
        bail!("reading a spec is not built yet")
    }
}
