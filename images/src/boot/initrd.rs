//! The initrd, drawn from the root tree.

use anyhow::{Result, bail};
use kbuild_store::{Blob, Graph};

use super::modules::Kernel;
use crate::Arch;
use crate::tree::Tree;

#[derive(Clone, Debug, Default)]
pub struct InitrdRequest {
    pub paths: Vec<String>,
    pub optional_paths: Vec<String>,
    pub modules: Vec<String>,
    pub extra: Tree,
}

pub fn build(_: &Graph, _root: &Tree, _: &Kernel, _: Arch, _: &InitrdRequest) -> Result<Blob> {
    bail!("initrds cannot be built yet")
}
