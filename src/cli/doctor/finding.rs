//! The outcome of one check, and the checks that several share.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use rustix::fs::{Access, access};
use serde::Serialize;

use crate::tool::{self, Uninstalled};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// The main job can be done all the same.
    Warning,
    Missing,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Missing => "missing",
        }
    }
}

#[derive(Serialize)]
pub struct Finding {
    pub name: String,
    pub status: Status,
    /// Reads on from "needed for".
    pub needed_for: &'static str,
    /// What was found, or else the cause and the remedy.
    pub detail: String,
    /// Debian's packages that would mend it.
    pub packages: Vec<&'static str>,
}

impl Finding {
    /// A failure is a warning, unless [`Self::needed`] follows.
    pub fn new(name: impl Into<String>, needed_for: &'static str, found: Result<String>) -> Self {
        let error = found.as_ref().err();
        let uninstalled = error.and_then(|it| it.downcast_ref::<Uninstalled>());
        Self {
            name: name.into(),
            status: error.map_or(Status::Ok, |_| Status::Warning),
            needed_for,
            packages: uninstalled.map_or_else(Vec::new, |it| it.packages.clone()),
            detail: found.unwrap_or_else(|error| format!("{error:#}")),
        }
    }

    pub fn needed(mut self, is_needed: bool) -> Self {
        if is_needed && self.status == Status::Warning {
            self.status = Status::Missing;
        }
        self
    }
}

/// Where the program `name` is.
pub fn program(name: &str, package: &'static str, path: &OsStr) -> Result<String> {
    let file = tool::find(name, path).ok_or_else(|| Uninstalled {
        message: format!("it is not on PATH; install the package {package}"),
        packages: vec![package],
    })?;
    Ok(file.display().to_string())
}

/// The absolute path `folder`, or the one in which it would be made. `or_else` is a second remedy.
pub fn writable<'a>(folder: &'a Path, or_else: &str) -> Result<&'a Path> {
    let nearest = folder.ancestors().find(|it| it.symlink_metadata().is_ok());
    let nearest = nearest.unwrap_or(folder);
    let shown = nearest.display();
    ensure!(nearest.is_dir(), "{shown} is no folder; move it, {or_else}");
    access(nearest, Access::WRITE_OK | Access::EXEC_OK).map_err(|it| {
        anyhow!("cannot write in {shown}: {it}; check its owner and mode, {or_else}")
    })?;
    Ok(nearest)
}
