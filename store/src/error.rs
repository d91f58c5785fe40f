//! What can go wrong with a store.

use std::io;
use std::path::{Path, PathBuf};

use crate::Digest;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The object has been removed, so the step that made it runs again when next asked for.
    #[error("object {0} in the store is missing or damaged")]
    Damaged(Digest),

    #[error("the disk that holds {} is full; free some space or move the store with KBUILD_STORE, then run the command again", .0.display())]
    Full(PathBuf),

    #[error("cannot use {}", path.display())]
    Io { path: PathBuf, source: io::Error },

    #[error("the store at {} has format {found:?}, which this kbuild does not know; upgrade kbuild, or name another store with KBUILD_STORE", path.display())]
    UnknownFormat { path: PathBuf, found: String },
}

impl Error {
    /// For a failure in reading or writing `path`.
    pub fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| match source.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::Full(path.into()),
            _ => Self::Io {
                path: path.into(),
                source,
            },
        }
    }
}
