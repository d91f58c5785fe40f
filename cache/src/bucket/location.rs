//! Where a store is.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Folder(PathBuf),
    /// `s3://`, `gs://`, `az://` or `oci://`.
    Remote(url::Url),
}

impl Location {
    /// A relative path starts at `base`.
    pub fn parse(text: &str, base: &Path) -> Result<Self> {
        match text.split_once("://") {
            None => Ok(Self::Folder(base.join(text))),
            Some(("s3" | "gs" | "az" | "oci", _)) => {
                let url = url::Url::parse(text)?;
                ensure!(url.has_host(), "it names no bucket");
                Ok(Self::Remote(url))
            }
            Some((scheme, _)) => bail!("{scheme}:// is no kind of store that kbuild knows"),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Remote(url) => url.fmt(f),
        }
    }
}
