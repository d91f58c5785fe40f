//! Where a file is, in a type that cannot print a password.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use reqwest::Url;

/// An `http`, `https` or `file` URL. It prints without its user, password and query.
#[derive(Clone, PartialEq, Eq)]
pub struct Address(Url);

impl Address {
    /// The address of `path` below this one. No character but `/` has a meaning in `path`, and it
    /// cannot lead upwards.
    #[must_use]
    pub fn join(&self, path: &str) -> Self {
        let mut url = self.0.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            let names = path.split('/').filter(|n| !matches!(*n, "" | "." | ".."));
            segments.pop_if_empty().extend(names);
        }
        // S3, which serves many repositories, reads a bare plus sign as a space.
        url.set_path(&url.path().replace('+', "%2B"));
        Self(url)
    }

    /// This address with `suffix` added to its last name.
    #[must_use]
    pub fn with_suffix(&self, suffix: &str) -> Self {
        let mut url = self.0.clone();
        url.set_path(&format!("{}{suffix}", url.path().trim_end_matches('/')));
        Self(url)
    }

    pub(super) fn local_path(&self) -> Option<PathBuf> {
        (self.0.scheme() == "file").then(|| self.0.to_file_path().ok())?
    }

    pub(super) fn with_secrets(&self) -> Url {
        self.0.clone()
    }
}

impl FromStr for Address {
    type Err = anyhow::Error;

    /// An absolute path stands for its `file` URL. Errors do not repeat `text`.
    fn from_str(text: &str) -> Result<Self> {
        const FORMS: &str = "expected an http://, https:// or file:/// URL";
        let text = text.trim();
        let url = Url::from_file_path(text).or_else(|()| Url::parse(text));
        let address = Self(url.context(FORMS)?);
        let is_web = matches!(address.0.scheme(), "http" | "https");
        ensure!(is_web || address.local_path().is_some(), FORMS);
        Ok(address)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let url = &self.0;
        write!(f, "{}://{}", url.scheme(), url.host_str().unwrap_or(""))?;
        if let Some(port) = url.port() {
            write!(f, ":{port}")?;
        }
        f.write_str(url.path())
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
