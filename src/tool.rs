//! Finding the outside programs that kbuild runs.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use rustix::fs::{Access, access};

/// This machine lacks something, and these Debian packages have it.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Uninstalled {
    pub message: String,
    pub packages: Vec<&'static str>,
}

/// The file that running `name` would start, if `path` were PATH.
pub fn find(name: &str, path: &OsStr) -> Option<PathBuf> {
    let mut files = env::split_paths(path).map(|dir| dir.join(name));
    files.find(|file| file.is_file() && access(file, Access::EXEC_OK).is_ok())
}

pub fn user_path() -> OsString {
    env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into())
}

/// PATH, and the folders that only root's usually has.
pub fn system_path() -> OsString {
    let mut path = user_path();
    path.push(":/usr/sbin:/sbin");
    path
}
