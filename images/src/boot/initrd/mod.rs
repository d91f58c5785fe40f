//! The initrd: a part of the root tree, as a compressed cpio archive.
//!
//! Choosing the files reads none of them, except in steps keyed by their contents. So a change
//! elsewhere in the root costs a few look-ups and gives the same initrd.

mod cpio;
mod libraries;
mod microcode;
mod selection;

use anyhow::{Result, ensure};
use kbuild_store::{Blob, Graph};

use super::modules::Kernel;
use crate::Arch;
use crate::tree::Tree;
use selection::Selection;

/// Scripts and programs count on these, so they come along wherever they are links.
const MERGED_USR: [&str; 4] = ["/bin", "/sbin", "/lib", "/lib64"];

#[derive(Clone, Debug, Default)]
pub struct InitrdRequest {
    /// Files, links and directories of the root. The last name may hold `*`.
    ///
    /// A directory brings all below it. A link brings the file it leads to; a directory it leads
    /// to stays empty, unless the path ends in `/`. An ELF file brings its interpreter and the
    /// libraries it is linked to, but not those it opens itself.
    pub paths: Vec<String>,

    /// Names, aliases, or directories such as `kernel/drivers/nvme/`. Absent ones are skipped.
    ///
    /// Modules stay compressed as in the root, because xz leaves them a fifth smaller than the
    /// archive's zstd would.
    pub modules: Vec<String>,
    /// Laid on top. Its ELF files also bring their libraries from the root.
    pub extra: Tree,
}

/// An uncompressed archive, to follow an initrd.
pub(super) fn of_one_file(name: &str, bytes: &[u8]) -> Result<Vec<u8>> {
    let mut archive = Vec::new();
    cpio::push_entry(&mut archive, name, [0o100_600, 0, 0], bytes)?;
    cpio::push_trailer(&mut archive)?;
    Ok(archive)
}

pub fn build(
    graph: &Graph,
    root: &Tree,
    kernel: &Kernel,
    arch: Arch,
    request: &InitrdRequest,
) -> Result<Blob> {
    let mut selection = Selection::new(root);
    for link in MERGED_USR {
        selection.add_entry(link)?;
    }
    for path in &request.paths {
        ensure!(
            selection.add(path)?,
            "the initrd needs {path}, which the image lacks; add the package that holds it"
        );
    }
    for path in &kernel.builtin_lists() {
        selection.add(path)?;
    }
    libraries::add(graph, &mut selection, &request.extra, arch)?;
    for path in kernel.index_subset(graph, &request.modules, &mut selection.tree)? {
        ensure!(
            selection.add_entry(&path)?,
            "the initrd needs {path}, which was removed from the image"
        );
    }
    let mut tree = selection.tree;
    for (path, node) in request.extra.iter() {
        tree.insert(path, node.clone())?;
    }
    microcode::prepend(graph, root, cpio::write(graph, &tree)?)
}
