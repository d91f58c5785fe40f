//! A store in one repository of an OCI registry.
//!
//! Each object is an artifact under a tag made from its key. Its manifest's annotations give the
//! key and the time of writing. Its bytes are the one layer, or, when they are few, an annotation,
//! which saves two requests of three. The manifest goes last, so a reader sees all or nothing.

mod docker;
mod login;
pub mod pull;
pub mod push;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use kbuild_store::download::Sha256;
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::{ACCEPT, CONTENT_TYPE, DATE, LINK, LOCATION, RANGE};
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};
use time::OffsetDateTime;
use time::format_description::well_known::{Rfc2822, Rfc3339};
use url::Url;

use super::credentials::{self, LIMIT, accepted, body, date, field};
use super::patience::{Failure, for_all, persist, upload_time};
use super::{Bucket, Listed, Object, Options, Polled, Remote, Version, check_key, location};
use login::Login;

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const ARTIFACT: &str = "application/vnd.kbuild.object.v1";
const EMPTY: &str = "application/vnd.oci.empty.v1+json";
const KEY: &str = "kbuild.key";
const DATA: &str = "kbuild.data";
const CREATED: &str = "org.opencontainers.image.created";
const LARGEST_INLINE: usize = 8 << 10;
/// How long ranges of an object are read without looking its tag up again.
const MEMORY: Duration = Duration::from_secs(60);
const PAGE: usize = 1000;
const MOST_PAGES: usize = 10_000;

pub struct Registry {
    name: String,
    /// Ends in `/v2/REPOSITORY/`.
    base: Url,
    patience: Duration,
    login: Login,
    has_empty_blob: Mutex<bool>,
    recent: Mutex<BTreeMap<String, (Instant, Entry)>>,
    /// What the registry's clock last said, and when.
    clock: Mutex<Option<(SystemTime, Instant)>>,
}

/// What a manifest says.
#[derive(Clone)]
struct Entry {
    key: String,
    manifest: Sha256,
    modified: SystemTime,
    size: u64,
    digest: Sha256,
    inline: Option<Vec<u8>>,
}

impl Entry {
    fn parse(bytes: &[u8]) -> Result<Self> {
        let manifest = credentials::json(std::str::from_utf8(bytes)?)?;
        ensure!(
            manifest["artifactType"] == ARTIFACT,
            "another program or a newer kbuild wrote it"
        );
        let (notes, layer) = (&manifest["annotations"], &manifest["layers"][0]);
        let inline = notes[DATA].as_str().map(|text| BASE64.decode(text));
        let inline = inline.transpose()?;
        let (size, digest) = match &inline {
            Some(bytes) => (bytes.len() as u64, Sha256::of(bytes)),
            None => (
                layer["size"].as_u64().context("it has no `size`")?,
                (field(layer, "digest")?.trim_start_matches("sha256:")).parse()?,
            ),
        };
        Ok(Self {
            key: field(notes, KEY)?.into(),
            manifest: Sha256::of(bytes),
            modified: date(field(notes, CREATED)?)?,
            size,
            digest,
            inline,
        })
    }
}

/// How the tags of keys that start so begin. A tag has at most 128 characters, and no `/`.
fn tag_start(key: &str) -> String {
    let start: String = key.replace('/', ".").chars().take(88).collect();
    format!("kbuild-{start}")
}

fn tag(key: &str) -> String {
    format!("{}-{:.32}", tag_start(key), Sha256::of(key.as_bytes()))
}

fn descriptor(kind: &str, bytes: &[u8]) -> Value {
    let digest = format!("sha256:{}", Sha256::of(bytes));
    json!({ "mediaType": kind, "digest": digest, "size": bytes.len() })
}

fn header(reply: &Response, name: reqwest::header::HeaderName) -> Option<&str> {
    reply.headers().get(name)?.to_str().ok()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Registry {
    pub fn new(remote: Remote, options: &Options) -> Result<Self> {
        let endpoint = match &remote.endpoint {
            Some(endpoint) => location::endpoint(endpoint)?,
            None => docker::endpoint(&remote.host),
        };
        let base = Url::parse(&format!("{endpoint}/v2/{}/", remote.prefix))?;
        Ok(Self {
            login: Login::new(&remote, &base, options),
            name: remote.name,
            base,
            patience: options.patience,
            has_empty_blob: Mutex::default(),
            recent: Mutex::default(),
            clock: Mutex::default(),
        })
    }

    fn call<T>(
        &self,
        verb: &str,
        key: &str,
        attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T> {
        persist(self.patience, attempt)
            .with_context(|| format!("cannot {verb} {}/{key}", self.name))
    }

    fn url(&self, path: &str) -> Result<Url> {
        (self.base.join(path)).context("the registry gave a malformed address")
    }

    /// `None` for what is not there.
    fn found(&self, reply: Response) -> Result<Option<Response>, Failure> {
        match reply.status() {
            StatusCode::NOT_FOUND => Ok(None),
            _ => accepted(reply, self.patience).map(Some),
        }
    }

    fn manifest(&self, tag: &str) -> Result<Option<Vec<u8>>, Failure> {
        let url = self.url(&format!("manifests/{tag}"))?;
        let reply = (self.login).send(Method::GET, &url, |it| it.header(ACCEPT, MANIFEST))?;
        let reply = self.found(reply)?;
        (reply.map(|reply| body(reply, self.patience, LIMIT))).transpose()
    }

    fn entry(&self, key: &str) -> Result<Option<Entry>, Failure> {
        check_key(key)?;
        let entry = self.manifest(&tag(key))?.map(|bytes| Entry::parse(&bytes));
        Ok(entry.transpose().context("its manifest is unusable")?)
    }

    fn bytes(&self, entry: &Entry, range: Range<u64>) -> Result<Option<Vec<u8>>, Failure> {
        let end = range.end.min(entry.size);
        let start = range.start.min(end);
        if let Some(bytes) = &entry.inline {
            return Ok(Some(bytes[start as usize..end as usize].into()));
        }
        if start == end {
            return Ok(Some(Vec::new()));
        }
        let url = self.url(&format!("blobs/sha256:{}", entry.digest))?;
        let reply = (self.login).send(Method::GET, &url, |it| match end - start == entry.size {
            true => it,
            false => it.header(RANGE, format!("bytes={start}-{}", end - 1)),
        })?;
        let Some(reply) = self.found(reply)? else {
            return Ok(None);
        };
        // A registry is free to ignore the range.
        let is_part = reply.status() == StatusCode::PARTIAL_CONTENT;
        let skipped = if is_part { 0 } else { start };
        let length = skipped + end - start;
        let mut bytes = body(reply.take(length), self.patience, length)?;
        bytes.drain(..bytes.len().min(skipped as usize));
        Ok(Some(bytes))
    }

    fn put_blob(&self, bytes: &[u8]) -> Result<(), Failure> {
        let time = upload_time(self.patience, bytes.len());
        let digest = format!("sha256:{}", Sha256::of(bytes));
        self.upload(&digest, |it| it.timeout(time).body(bytes.to_vec()))
    }

    fn upload(
        &self,
        digest: &str,
        with_body: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<(), Failure> {
        let start = self.url("blobs/uploads/")?;
        let reply = (self.login).send(Method::POST, &start, |it| it.body(""))?;
        let reply = accepted(reply, self.patience)?;
        if let Some(now) =
            header(&reply, DATE).and_then(|it| OffsetDateTime::parse(it, &Rfc2822).ok())
        {
            *lock(&self.clock) = Some((now.into(), Instant::now()));
        }
        let place = header(&reply, LOCATION).and_then(|place| start.join(place).ok());
        let mut url = place.context("the registry named no place to upload to")?;
        (url.query_pairs_mut()).append_pair("digest", digest);
        let reply = self.login.send(Method::PUT, &url, |it| {
            with_body(it.header(CONTENT_TYPE, "application/octet-stream"))
        })?;
        accepted(reply, self.patience).map(drop)
    }

    /// Every manifest names this blob. Sending it also tells the registry's time.
    fn put_empty_blob(&self) -> Result<(), Failure> {
        if !*lock(&self.has_empty_blob) {
            self.put_blob(b"{}")?;
            *lock(&self.has_empty_blob) = true;
        }
        Ok(())
    }

    fn put_manifest(&self, key: &str, bytes: &[u8]) -> Result<(), Failure> {
        let now = lock(&self.clock).map_or_else(SystemTime::now, |(then, at)| then + at.elapsed());
        let created = OffsetDateTime::from(now).format(&Rfc3339);
        let mut notes = json!({ KEY: key, CREATED: created.context("the time is out of range")? });
        let layer = if bytes.len() <= LARGEST_INLINE {
            notes[DATA] = BASE64.encode(bytes).into();
            descriptor(EMPTY, b"{}")
        } else {
            descriptor("application/octet-stream", bytes)
        };
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "artifactType": ARTIFACT,
            "config": descriptor(EMPTY, b"{}"),
            "layers": [layer],
            "annotations": notes,
        });
        self.tag_manifest(&tag(key), &manifest.to_string())
    }

    fn tag_manifest(&self, tag: &str, manifest: &str) -> Result<(), Failure> {
        let url = self.url(&format!("manifests/{tag}"))?;
        let reply = self.login.send(Method::PUT, &url, |it| {
            it.header(CONTENT_TYPE, MANIFEST).body(manifest.to_owned())
        })?;
        accepted(reply, self.patience).map(drop)
    }

    fn delete_manifest(&self, digest: Sha256) -> Result<(), Failure> {
        let url = self.url(&format!("manifests/sha256:{digest}"))?;
        let reply = self.login.send(Method::DELETE, &url, |it| it)?;
        if reply.status() == StatusCode::METHOD_NOT_ALLOWED {
            let remedy = "allow deletion there, or use the registry's own retention rules";
            return Err(anyhow!("the registry does not delete; {remedy}").into());
        }
        self.found(reply).map(drop)
    }

    fn tags(&self, start: &str) -> Result<Vec<String>, Failure> {
        let first = self.url(&format!("tags/list?n={PAGE}"))?;
        let (mut tags, mut url) = (BTreeSet::new(), first.clone());
        for _ in 0..MOST_PAGES {
            let Some(reply) = self.found(self.login.send(Method::GET, &url, |it| it)?)? else {
                return Ok(tags.into_iter().collect());
            };
            let link = header(&reply, LINK).and_then(|it| it.split_once('<')?.1.split_once('>'));
            let next = link.map(|(next, _)| url.join(next)).transpose();
            let page = body(reply, self.patience, 64 * LIMIT)?;
            let page = credentials::json(&String::from_utf8_lossy(&page))?;
            let named = (page["tags"].as_array().into_iter().flatten()).filter_map(Value::as_str);
            // A registry need not link a full page to the next.
            let after = named.clone().skip(PAGE - 1).last().map(|last| {
                let mut url = first.clone();
                url.query_pairs_mut().append_pair("last", last);
                url
            });
            let ours = named.filter(|tag| tag.starts_with(start) && check_key(tag).is_ok());
            tags.extend(ours.map(String::from));
            let next = next.context("the registry gave a malformed address")?;
            match next.or(after) {
                Some(next) if next != url => url = next,
                _ => return Ok(tags.into_iter().collect()),
            }
        }
        Err(anyhow!("its tags fill more than {MOST_PAGES} pages").into())
    }
}

impl Bucket for Registry {
    fn get(&self, key: &str, limit: u64) -> Result<Option<Object>> {
        // No object has this version.
        Ok(match self.poll(key, &Version(String::new()), limit)? {
            Polled::Changed(object) => Some(object),
            Polled::Absent | Polled::Unchanged => None,
        })
    }

    fn poll(&self, key: &str, known: &Version, limit: u64) -> Result<Polled> {
        self.call("read", key, || {
            let Some(entry) = self.entry(key)? else {
                return Ok(Polled::Absent);
            };
            let version = Version(entry.digest.to_string());
            if version == *known {
                return Ok(Polled::Unchanged);
            }
            if entry.size > limit {
                return Err(Failure::too_large(limit));
            }
            let Some(bytes) = self.bytes(&entry, 0..entry.size)? else {
                return Ok(Polled::Absent);
            };
            if Sha256::of(&bytes) != entry.digest {
                return Err(anyhow!("its bytes do not match its manifest").into());
            }
            Ok(Polled::Changed(Object {
                bytes,
                version,
                modified: entry.modified,
            }))
        })
    }

    fn get_all(&self, keys: &[String], limit: u64) -> Vec<Result<Option<Object>>> {
        for_all(keys, |key| self.get(key, limit))
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        self.call("read", key, || {
            lock(&self.recent).retain(|_, (read, _)| read.elapsed() < MEMORY);
            let known = lock(&self.recent).get(key).cloned();
            if let Some((_, entry)) = known {
                return self.bytes(&entry, range.clone());
            }
            let Some(entry) = self.entry(key)? else {
                return Ok(None);
            };
            lock(&self.recent).insert(key.into(), (Instant::now(), entry.clone()));
            self.bytes(&entry, range.clone())
        })
    }

    fn put(&self, key: &str, bytes: Vec<u8>) -> Result<()> {
        check_key(key)?;
        self.call("write", key, || self.put_empty_blob())?;
        if bytes.len() > LARGEST_INLINE {
            self.call("write", key, || self.put_blob(&bytes))?;
        }
        let result = self.call("write", key, || self.put_manifest(key, &bytes));
        lock(&self.recent).remove(key);
        result
    }

    fn put_if(&self, _: &str, _: Vec<u8>, _: Option<&Version>) -> Result<Option<Version>> {
        bail!(
            "{} is a registry, which has no conditional writes; \
             use S3, MinIO, GCS, Azure Blob or a folder",
            self.name
        )
    }

    fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        check_key(folder)?;
        let start = format!("{folder}/");
        let tags = self.call("list", folder, || self.tags(&tag_start(&start)))?;
        let manifests = for_all(&tags, |tag| {
            self.call("list", folder, || self.manifest(tag))
        });
        let mut found = Vec::new();
        for (name, manifest) in tags.iter().zip(manifests) {
            if let Some(Ok(entry)) = manifest?.map(|bytes| Entry::parse(&bytes))
                && entry.key.starts_with(&start)
                && tag(&entry.key) == *name
            {
                found.push(Listed {
                    key: entry.key,
                    size: entry.size,
                    modified: entry.modified,
                });
            }
        }
        found.sort_by(|a, b| a.key.cmp(&b.key));
        Ok(found)
    }

    fn delete(&self, key: &str) -> Result<()> {
        lock(&self.recent).remove(key);
        self.call("delete", key, || {
            let Some(entry) = self.entry(key)? else {
                return Ok(());
            };
            // Few registries delete by tag. No two keys share a manifest, as it names its key.
            self.delete_manifest(entry.manifest)
        })
    }
}
