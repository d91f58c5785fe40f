//! One interface over every kind of object store.
//!
//! Keys are `/`-separated names of ASCII letters, digits, `.`, `-` and `_`, below the location's
//! prefix. Every call blocks, retries what may pass, and ends in bounded time. A reader sees a whole
//! object or none.

pub mod aws;
pub mod azure;
mod cloud;
pub mod credentials;
mod folder;
pub mod google;
mod location;
pub mod patience;
mod registry;
pub mod token;

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};

use location::Remote;
pub use location::{Location, endpoint};
pub use patience::Unavailable;
pub use registry::pull::Puller;
pub use registry::push::Pusher;

/// Changes when an object's bytes do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version(pub String);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    pub bytes: Vec<u8>,
    pub version: Version,
    /// By the store's clock.
    pub modified: SystemTime,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Polled {
    Absent,
    Unchanged,
    Changed(Object),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub key: String,
    pub size: u64,
    /// By the store's clock.
    pub modified: SystemTime,
}

pub trait Bucket: Send + Sync {
    /// An object of more than `limit` bytes is an error.
    fn get(&self, key: &str, limit: u64) -> Result<Option<Object>>;

    /// Like [`Self::get`], but transfers nothing while the object is `known`.
    fn poll(&self, key: &str, known: &Version, limit: u64) -> Result<Polled> {
        Ok(match self.get(key, limit)? {
            None => Polled::Absent,
            Some(object) if object.version == *known => Polled::Unchanged,
            Some(object) => Polled::Changed(object),
        })
    }

    /// Many small objects at once, in the order of `keys`.
    fn get_all(&self, keys: &[String], limit: u64) -> Vec<Result<Option<Object>>> {
        keys.iter().map(|key| self.get(key, limit)).collect()
    }

    /// An object that ends before `range` does gives fewer bytes, or an error. For objects that never
    /// change: a registry may go on for a minute with the bytes that it first found.
    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Vec<u8>>>;

    fn put(&self, key: &str, bytes: Vec<u8>) -> Result<()>;

    /// For an object that web clients fetch, and may keep for five minutes. It is no more public
    /// than any other.
    fn put_document(&self, key: &str, bytes: Vec<u8>, _media_type: &'static str) -> Result<()> {
        self.put(key, bytes)
    }

    /// What the object is served as, where the store keeps that.
    fn media_type(&self, _key: &str) -> Result<Option<String>> {
        Ok(None)
    }

    /// For a large object that never changes: folders and clouds do not hold it in memory.
    /// `sent` is told the size of each part.
    fn put_file(
        &self,
        key: &str,
        mut file: fs_err::File,
        sent: &(dyn Fn(u64) + Sync),
    ) -> Result<()> {
        let mut bytes = Vec::new();
        let size = file.read_to_end(&mut bytes)?;
        self.put(key, bytes).map(|()| sent(size as u64))
    }

    /// Writes only if the object is `expected`, where `None` is absent. Gives the new version, or
    /// `None` if another writer's bytes are there. After an error, either may be so.
    fn put_if(
        &self,
        key: &str,
        bytes: Vec<u8>,
        expected: Option<&Version>,
    ) -> Result<Option<Version>>;

    /// Everything below `folder`, at any depth, by key. Keys are whole, as `get` takes them.
    fn list(&self, folder: &str) -> Result<Vec<Listed>>;

    /// An absent object is no error.
    fn delete(&self, key: &str) -> Result<()>;
}

#[derive(Clone)]
pub struct Options {
    /// Where credentials and endpoints are looked for.
    pub environment: BTreeMap<String, String>,
    /// How long a server may stay silent.
    pub patience: Duration,
    /// The server's address, for a look-alike. It comes before the URL's and the environment's.
    pub endpoint: Option<String>,
    /// Likewise, for S3.
    pub region: Option<String>,
}

impl Options {
    pub fn from_environment() -> Self {
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Self {
            environment: variables.collect(),
            patience: Duration::from_secs(20),
            endpoint: None,
            region: None,
        }
    }

    /// The first of these variables that is set. CI systems set absent secrets to nothing.
    pub fn variable(&self, names: &[&str]) -> Option<&str> {
        let values = names.iter().filter_map(|name| self.environment.get(*name));
        values.map(String::as_str).find(|value| !value.is_empty())
    }

    pub fn is_on(&self, name: &str) -> bool {
        (self.variable(&[name])).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    /// The path that the variable gives, or else this one below the home directory.
    pub fn path(&self, variable: &str, in_home: &str) -> Option<PathBuf> {
        let usual = || Some(Path::new(self.variable(&["HOME"])?).join(in_home));
        self.variable(&[variable]).map(PathBuf::from).or_else(usual)
    }
}

/// Contacts nothing yet.
pub fn open(location: &Location, options: &Options) -> Result<Arc<dyn Bucket>> {
    let url = match location {
        Location::Folder(path) => return Ok(Arc::new(folder::Folder::new(path))),
        Location::Remote(url) => url,
    };
    let mut remote = Remote::parse(url)?;
    remote.endpoint = options.endpoint.clone().or(remote.endpoint);
    remote.region = options.region.clone().or(remote.region);
    let connect = match url.scheme() {
        "s3" => aws::connect,
        "gs" => google::connect,
        "az" => azure::connect,
        _ => return Ok(Arc::new(registry::Registry::new(remote, options)?)),
    };
    Ok(Arc::new(cloud::Cloud::new(remote, options, connect)))
}

fn check_key(key: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    // A folder keeps its lock and unfinished writes under such names.
    let is_hidden = |name: &str| name.starts_with('.') && name != ".well-known";
    let is_name = |name: &str| !name.is_empty() && !is_hidden(name) && name.bytes().all(is_allowed);
    ensure!(key.split('/').all(is_name), "{key:?} is not a key");
    Ok(())
}

/// Some S3 look-alikes ignore conditions rather than refuse them, so this tries them, in `folder`.
pub fn check_conditional_writes(bucket: &dyn Bucket, folder: &str) -> Result<()> {
    let key = format!("{folder}/probe-{:016x}", fastrand::u64(..));
    let honours_them = || {
        let Some(first) = bucket.put_if(&key, b"1".into(), None)? else {
            return anyhow::Ok(false);
        };
        Ok(bucket.put_if(&key, b"2".into(), None)?.is_none()
            && bucket.put_if(&key, b"3".into(), Some(&first))?.is_some()
            && bucket.put_if(&key, b"4".into(), Some(&first))?.is_none())
    };
    let result = honours_them();
    // A probe that stays behind does no harm.
    let _ = bucket.delete(&key);
    ensure!(
        result?,
        "the store has no conditional writes, so two runs could overwrite each other; \
         use S3, MinIO, GCS, Azure Blob or a folder"
    );
    Ok(())
}
