//! The kernel of a tree, and the indexes of its modules.

use anyhow::{Result, bail};
use kbuild_store::Graph;

use crate::content::Content;
use crate::tree::Tree;

#[derive(Clone, Debug)]
pub struct Kernel {
    pub version: String,
    pub image: Content,
}

/// Finds the tree's one kernel, and adds the files that `depmod` would.
pub fn index(_graph: &Graph, _tree: &mut Tree) -> Result<Kernel> {
    bail!("modules cannot be indexed yet")
}
