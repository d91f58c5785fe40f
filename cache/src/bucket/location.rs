//! Where a store is.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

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
                Remote::parse(&url)?;
                Ok(Self::Remote(url))
            }
            Some((scheme, _)) => bail!("{scheme}:// is no kind of store that kbuild knows"),
        }
    }

    /// Where web clients find its objects, with no `/` at the end. It follows from the URL alone, so
    /// it is the same for everybody; the error says what the URL lacks.
    pub fn https_address(&self) -> Result<String> {
        let Self::Remote(url) = self else {
            bail!("a folder has no address");
        };
        let remote = Remote::parse(url)?;
        let bucket = &remote.host;
        let root = match (url.scheme(), &remote.endpoint) {
            ("oci", _) => bail!("a registry serves no plain files"),
            (_, Some(server)) => format!("{}/{bucket}", endpoint(server)?),
            ("gs", None) => format!("https://storage.googleapis.com/{bucket}"),
            ("az", None) => {
                let account = remote.account.as_ref().context("it has no ?account=NAME")?;
                format!("https://{account}.blob.core.windows.net/{bucket}")
            }
            (_, None) => {
                let region = remote.region.as_ref().context("it has no ?region=NAME")?;
                let server = super::aws::host("s3", region, false);
                // The wildcard certificate does not cover a name with dots.
                match bucket.contains('.') {
                    true => format!("https://{server}/{bucket}"),
                    false => format!("https://{bucket}.{server}"),
                }
            }
        };
        ensure!(root.starts_with("https://"), "its endpoint is not HTTPS");
        let is_name = |it: &String| {
            !it.is_empty() && it.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        };
        ensure!(
            remote.region.iter().chain(&remote.account).all(is_name),
            "a region or account has only letters, digits and hyphens"
        );
        let address = format!("{root}/{}", remote.prefix);
        Ok(address.trim_end_matches('/').into())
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

/// The parts of a remote store's URL.
pub(super) struct Remote {
    /// The URL without its settings, for messages.
    pub name: String,
    /// The bucket, the container, or the registry with its port.
    pub host: String,
    /// With no `/` at either end. May be empty.
    pub prefix: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub account: Option<String>,
}

impl Remote {
    pub fn parse(url: &url::Url) -> Result<Self> {
        let host = url.host_str().context("it names no bucket")?;
        ensure!(
            url.username().is_empty() && url.password().is_none(),
            "it holds credentials, which belong in the environment"
        );
        let host = match url.port() {
            None => host.to_owned(),
            Some(port) if url.scheme() == "oci" => format!("{host}:{port}"),
            Some(_) => bail!("a bucket has no port; name a server with ?endpoint=URL"),
        };
        let prefix = url.path().trim_matches('/');
        ensure!(
            prefix.is_empty() || super::check_key(prefix).is_ok(),
            "its path may hold only letters, digits, `.`, `-` and `_` between slashes"
        );
        if url.scheme() == "oci" {
            ensure!(
                !prefix.is_empty() && prefix == prefix.to_lowercase(),
                "it needs a repository in lower case, as in oci://{host}/team/cache"
            );
        }
        let mut remote = Self {
            name: format!("{}://{host}/{prefix}", url.scheme()),
            host,
            prefix: prefix.into(),
            endpoint: None,
            region: None,
            account: None,
        };
        remote
            .name
            .truncate(remote.name.trim_end_matches('/').len());
        for (name, value) in url.query_pairs() {
            let setting = match (url.scheme(), &*name) {
                (_, "endpoint") => &mut remote.endpoint,
                ("s3", "region") => &mut remote.region,
                ("az", "account") => &mut remote.account,
                _ => bail!(
                    "{name:?} is no setting of this store; there are `endpoint`, \
                     `region` for s3:// and `account` for az://"
                ),
            };
            *setting = Some(value.into());
        }
        remote.endpoint.as_deref().map(endpoint).transpose()?;
        Ok(remote)
    }
}

/// Checks a server's address, and gives it with no `/` at its end.
pub fn endpoint(text: &str) -> Result<String> {
    let url = url::Url::parse(text).ok().filter(|url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().is_none()
            && url.query().is_none()
    });
    let url = url.context("an endpoint is https://HOST[:PORT] or http://, with no credentials")?;
    Ok(url.as_str().trim_end_matches('/').into())
}

/// Whether the store is the cloud's own. A machine's role in a cloud means nothing to a look-alike.
pub(super) fn is_within(endpoint: Option<&str>, domains: &[&str]) -> bool {
    let Some(endpoint) = endpoint else {
        return true;
    };
    let url = url::Url::parse(endpoint).ok();
    let host = url.as_ref().and_then(url::Url::host_str).unwrap_or("");
    domains.iter().any(|domain| host.ends_with(domain))
}
