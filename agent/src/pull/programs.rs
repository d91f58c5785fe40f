//! The programs that a release names, for a machine whose image lacks them.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use kbuild_store::{Blob, Digest, atomic};

use super::Program;
use crate::kubernetes::under;

pub const PROGRAMS_DIR: &str = "/opt/kbuild/programs";
/// Where a generation has its links to them.
pub const LINKS_DIR: &str = "/opt/kbuild/bin";

/// Fetches those that are missing or damaged. Of the others it keeps what the generation in force
/// runs, so that the node can go back to that with no store.
pub(super) fn install(
    root: &Path,
    programs: &[Program],
    fetch: impl Fn(&Digest, u64) -> Result<Vec<u8>>,
) -> Result<()> {
    if programs.is_empty() {
        return Ok(());
    }
    let folder = under(root, PROGRAMS_DIR);
    fs_err::create_dir_all(&folder)?;
    let links = fs::read_dir(under(root, LINKS_DIR)).into_iter().flatten();
    let targets = links.filter_map(|link| fs::read_link(link.ok()?.path()).ok());
    let mut kept = BTreeSet::from_iter(targets.filter_map(|it| Some(it.file_name()?.to_owned())));
    kept.extend(programs.iter().map(|it| OsString::from(&it.file)));
    for entry in fs_err::read_dir(&folder)?.flatten() {
        if !kept.contains(&entry.file_name()) {
            fs_err::remove_file(entry.path())?;
        }
    }
    for Program { file, object } in programs {
        let is_name = Path::new(file).file_name() == Some(file.as_ref());
        ensure!(is_name, "the release calls a program {file:?}");
        let path = folder.join(file);
        if !fs::read(&path).is_ok_and(|bytes| Blob::of(&bytes) == *object) {
            atomic::write(&path, &fetch(&object.digest, object.size)?, 0o755)?;
        }
    }
    Ok(())
}
