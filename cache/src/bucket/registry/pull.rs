//! Reads container images from one repository of a registry.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kbuild_store::download::root_cause;
use kbuild_store::{Blob, Store};
use reqwest::Method;
use reqwest::blocking::Response;
use reqwest::header::ACCEPT;

use super::Registry;
use crate::bucket::credentials::body;
use crate::bucket::patience::{Failure, persist};
use crate::bucket::{Options, Remote};

pub struct Puller {
    registry: Registry,
    accepted: String,
}

impl Puller {
    /// Contacts nothing yet. `media_types` are the kinds of manifest that the caller reads.
    pub fn new(host: &str, path: &str, media_types: &[&str], options: &Options) -> Result<Self> {
        let url = format!("oci://{host}/{path}");
        let url = url::Url::parse(&url).context("the registry's name is not usable")?;
        Ok(Self {
            registry: Registry::new(Remote::parse(&url)?, options)?,
            accepted: media_types.join(", "),
        })
    }

    /// The manifest with this tag or digest, unverified.
    pub fn manifest(&self, name: &str, limit: u64) -> Result<Vec<u8>> {
        let patience = self.registry.patience;
        persist(patience, || {
            body(self.get("manifests", name)?, patience, limit)
        })
    }

    /// Streams a blob of `size` bytes into the store, unverified. `advance` counts each byte once.
    pub fn blob(
        &self,
        digest: &str,
        size: u64,
        store: &Store,
        advance: &dyn Fn(u64),
    ) -> Result<Blob> {
        let (mut counted, mut buffer) = (0, vec![0; 128 << 10]);
        let cut = |cause| Failure::Passing(cause, Duration::ZERO);
        persist(self.registry.patience, || {
            let mut reply = self.get("blobs", digest)?.take(size);
            let mut object = store.writer().map_err(anyhow::Error::from)?;
            while object.position() < size {
                match reply.read(&mut buffer).map_err(|it| cut(root_cause(&it)))? {
                    0 => return Err(cut(format!("{digest} ends before its {size} bytes do"))),
                    count => (object.append(&buffer[..count])).map_err(anyhow::Error::from)?,
                }
                advance(object.position().saturating_sub(counted));
                counted = counted.max(object.position());
            }
            Ok(object.finish().map_err(anyhow::Error::from)?)
        })
    }

    fn get(&self, kind: &str, name: &str) -> Result<Response, Failure> {
        let registry = &self.registry;
        let url = registry.url(&format!("{kind}/{name}"))?;
        let reply =
            (registry.login).send(Method::GET, &url, |it| it.header(ACCEPT, &self.accepted))?;
        let found = registry.found(reply)?;
        Ok(found.ok_or_else(|| anyhow!("the registry has no {name}"))?)
    }
}
