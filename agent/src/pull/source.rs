//! A node's way to its pool in the store, from the files that user data wrote.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kbuild_cache::bucket::{self, Bucket, Location, Object, Options, Polled};
use kbuild_store::Digest;
use serde::Deserialize;

use super::settings::NO_USER_DATA;
use super::{
    Layout, NodeStatus, POOL_KEY_PATH, Pointer, PoolKey, SETTINGS_PATH, STORE_ENVIRONMENT_PATH,
    Settings,
};
use crate::engine::IDENTITY;
use crate::kubernetes::under;

pub struct Source {
    pub settings: Settings,
    pub layout: Layout,
    pub key: PoolKey,
    bucket: Arc<dyn Bucket>,
    /// The pointer as it was last read, which is not sent again while it stays so.
    known: Option<Object>,
}

impl Source {
    /// Contacts nothing yet.
    pub fn open(root: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Identity {
            cluster: String,
            pool: String,
        }
        let read = |path| fs_err::read_to_string(under(root, path)).context(NO_USER_DATA);
        let settings = Settings::read(root)?;
        let Identity { cluster, pool } = serde_json::from_str(&read(IDENTITY)?)
            .with_context(|| format!("{IDENTITY} is damaged"))?;
        let key = PoolKey::parse(&read(POOL_KEY_PATH)?)
            .with_context(|| format!("{POOL_KEY_PATH} is damaged"))?;

        let mut options = Options {
            endpoint: settings.endpoint.clone(),
            region: settings.region.clone(),
            ..Options::from_environment()
        };
        match fs_err::read_to_string(under(root, STORE_ENVIRONMENT_PATH)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            text => options.environment.extend(variables(&text?)?),
        }
        let location = Location::parse(&settings.url, Path::new("/"))
            .with_context(|| format!("the url in {SETTINGS_PATH} is not usable"))?;
        Ok(Self {
            bucket: bucket::open(&location, &options)?,
            layout: Layout { cluster, pool },
            settings,
            key,
            known: None,
        })
    }

    /// Not verified yet. Fails only if the store does.
    pub fn pointer(&mut self) -> Result<Option<Vec<u8>>> {
        let (key, limit) = (self.layout.pointer(), Pointer::MAX_BYTES);
        let polled = match &self.known {
            Some(known) => self.bucket.poll(&key, &known.version, limit),
            None => {
                (self.bucket.get(&key, limit)).map(|o| o.map_or(Polled::Absent, Polled::Changed))
            }
        };
        match polled.context("cannot read the pointer")? {
            Polled::Absent => self.known = None,
            Polled::Unchanged => {}
            Polled::Changed(object) => self.known = Some(object),
        }
        Ok(self.known.as_ref().map(|known| known.bytes.clone()))
    }

    pub fn verify(&self, pointer: &[u8]) -> Result<Pointer> {
        Pointer::verify(pointer, self.settings.root_key, &self.layout)
    }

    pub fn object(&self, digest: &Digest, limit: u64) -> Result<Vec<u8>> {
        let key = self.layout.object(digest);
        let object =
            (self.bucket.get(&key, limit)).with_context(|| format!("cannot read {key}"))?;
        let Object { bytes, .. } = object.with_context(|| format!("the store lacks {key}"))?;
        ensure!(
            Digest::of(&bytes) == *digest,
            "{key} is damaged in the store"
        );
        Ok(bytes)
    }

    /// Not verified.
    pub fn range(&self, digest: &Digest, range: Range<u64>) -> Result<Vec<u8>> {
        let key = self.layout.object(digest);
        let bytes = self.bucket.get_range(&key, range);
        (bytes.with_context(|| format!("cannot read {key}"))?)
            .with_context(|| format!("the store lacks {key}"))
    }

    /// Writes `bytes` unless there is such an object, and gives what is there then. It writes
    /// first, because S3 answers "access denied" to a node that reads an absent object.
    pub fn keep_first(&self, key: &str, bytes: Vec<u8>, limit: u64) -> Result<Vec<u8>> {
        self.bucket.put_if(key, bytes, None)?;
        let kept = self.bucket.get(key, limit)?;
        Ok(kept
            .with_context(|| format!("the store lacks {key}"))?
            .bytes)
    }

    pub fn report(&self, status: &NodeStatus) -> Result<()> {
        let bytes = status.sign(&self.key.status_key()?)?;
        (self.bucket.put(&self.layout.status(&status.name), bytes))
            .context("cannot write this node's status")
    }
}

/// An error quotes nothing, since the values are secret.
fn variables(text: &str) -> Result<BTreeMap<String, String>> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    (lines.zip(1..))
        .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
        .map(|(line, number)| {
            let (name, value) = (line.split_once('=')).with_context(|| {
                format!("line {number} of {STORE_ENVIRONMENT_PATH} is not KEY=VALUE")
            })?;
            Ok((name.trim().to_owned(), value.trim().to_owned()))
        })
        .collect()
}
