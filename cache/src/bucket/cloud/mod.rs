//! What S3, GCS and Azure Blob have in common: `object_store`, made blocking and bounded in time.

mod parts;

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow};
use futures_util::StreamExt;
use kbuild_store::download::root_cause;
use object_store::client::{HttpError, HttpErrorKind};
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{
    Attribute, Attributes, ClientOptions, Error, GetOptions, GetResult, HeaderValue, ObjectStore,
    ObjectStoreExt, PutMode, PutOptions, PutPayload, RetryConfig, UpdateVersion,
};
use tokio::runtime::Runtime;

use super::azure::Deleter;
use super::credentials::{USER_AGENT, element, reason};
use super::patience::{Download, Failure, Unavailable, excerpt, for_all, persist, upload_time};
use super::{Bucket, Listed, Object, Options, Polled, Remote, Version, check_key};

/// Credentials are renewed this long before they end.
pub const MARGIN: Duration = Duration::from_secs(120);
const MOST_KEYS: usize = 5_000_000;

pub trait Store: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Store for T {}

/// A client with the credentials that were found.
pub struct Session {
    pub store: Box<dyn Store>,
    /// Where they came from, for when they are refused. `None` if there are none.
    pub source: Option<String>,
    pub expires: Option<SystemTime>,
    pub deleter: Option<Deleter>,
}

type Connect = fn(&Remote, &Options) -> Result<Session>;
type Connected = Result<Arc<Session>, Unavailable>;

pub struct Cloud {
    remote: Remote,
    options: Options,
    connect: Connect,
    /// The last attempt to connect, and when it ended.
    session: Mutex<Option<(Connected, Instant)>>,
}

impl Cloud {
    pub fn new(remote: Remote, options: &Options, connect: Connect) -> Self {
        Self {
            remote,
            options: options.clone(),
            connect,
            session: Mutex::default(),
        }
    }

    /// Looks for credentials again when they are missing, about to end or refused, but not for
    /// every request of a burst.
    fn session(&self, was_refused: bool) -> Result<Arc<Session>> {
        let mut last = self.session.lock().unwrap_or_else(PoisonError::into_inner);
        let is_spent = |session: &Arc<Session>| {
            was_refused || (session.expires).is_some_and(|end| SystemTime::now() + MARGIN > end)
        };
        let spent = last.take_if(|(session, made)| {
            made.elapsed() > self.options.patience && session.as_ref().map_or(true, is_spent)
        });
        let (session, _) = last.get_or_insert_with(|| {
            let session = (self.connect)(&self.remote, &self.options).map(|new| match spent {
                // A token service that is away for a moment looks like none. Without a token, a
                // private store may seem empty, and nothing would prompt another look.
                Some((Ok(old), _)) if new.source.is_none() && old.expires.is_some() => old,
                _ => Arc::new(new),
            });
            let session = session.map_err(|error| Unavailable(format!("{error:#}")));
            (session, Instant::now())
        });
        Ok(session.clone()?)
    }

    fn path(&self, key: &str) -> Result<Path> {
        check_key(key)?;
        Ok(Path::parse(format!("{}/{key}", self.remote.prefix))?)
    }

    fn call<T>(
        &self,
        verb: &str,
        key: &str,
        attempt: impl AsyncFn(&dyn Store, &Path) -> Result<T, Fault>,
    ) -> Result<T> {
        let path = self.path(key)?;
        let result = persist(self.options.patience, || {
            let mut session = self.session(false)?;
            let mut result = runtime()?.block_on(attempt(&*session.store, &path));
            if matches!(result, Err(Fault::Refused(_))) {
                let renewed = self.session(true)?;
                if !Arc::ptr_eq(&session, &renewed) {
                    session = renewed;
                    result = runtime()?.block_on(attempt(&*session.store, &path));
                }
            }
            result.map_err(|fault| match (fault, &session.source) {
                (Fault::Other(failure), _) => failure,
                (Fault::Refused(cause), Some(source)) => {
                    anyhow!("{cause} (with credentials from {source})").into()
                }
                (Fault::Refused(cause), None) => {
                    anyhow!("{cause} (no credentials were found: see docs/stores.md)").into()
                }
            })
        });
        result.with_context(|| format!("cannot {verb} {}/{key}", self.remote.name))
    }

    fn read(&self, key: &str, options: &GetOptions, limit: u64) -> Result<Polled> {
        let patience = self.options.patience;
        self.call("read", key, async |store, path| {
            let found = match within(patience, store.get_opts(path, options.clone())).await? {
                Err(error) if is_absent(&error) => return Ok(Polled::Absent),
                Err(Error::NotModified { .. }) => return Ok(Polled::Unchanged),
                found => found?,
            };
            if found.range.end.saturating_sub(found.range.start) > limit {
                return Err(Failure::too_large(limit).into());
            }
            let (version, modified) = (self.version_of(&found)?, found.meta.last_modified.into());
            let (mut download, mut chunks) = (Download::new(patience, limit), found.into_stream());
            while let Some(chunk) = (within(download.time_left(), chunks.next()).await)
                .map_err(|_| Failure::silence(patience))?
            {
                download.add(&chunk?)?;
            }
            Ok(Polled::Changed(Object {
                bytes: download.bytes,
                version,
                modified,
            }))
        })
    }

    /// GCS reads on condition of an ETag, but writes on condition of a generation.
    fn version(&self, tag: Option<&str>, generation: Option<&str>) -> Result<Version, Failure> {
        let tag = tag.context("the server gave no ETag")?;
        Ok(Version(match generation {
            Some(generation) if self.remote.name.starts_with("gs:") => {
                format!("{tag} {generation}")
            }
            _ => tag.into(),
        }))
    }

    fn version_of(&self, found: &GetResult) -> Result<Version, Failure> {
        self.version(found.meta.e_tag.as_deref(), found.meta.version.as_deref())
    }
}

fn parts(version: &Version) -> UpdateVersion {
    let mut parts = version.0.split(' ').map(String::from);
    UpdateVersion {
        e_tag: parts.next(),
        version: parts.next(),
    }
}

fn object(polled: Polled) -> Result<Option<Object>> {
    match polled {
        Polled::Absent => Ok(None),
        Polled::Changed(object) => Ok(Some(object)),
        Polled::Unchanged => Err(anyhow!("the server answered 304 to a plain read")),
    }
}

impl Bucket for Cloud {
    fn get(&self, key: &str, limit: u64) -> Result<Option<Object>> {
        object(self.read(key, &GetOptions::new(), limit)?)
    }

    fn poll(&self, key: &str, known: &Version, limit: u64) -> Result<Polled> {
        let options = GetOptions::new().with_if_none_match(parts(known).e_tag);
        self.read(key, &options, limit)
    }

    fn get_all(&self, keys: &[String], limit: u64) -> Vec<Result<Option<Object>>> {
        for_all(keys, |key| self.get(key, limit))
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        // HTTP has no empty range.
        let length = range.end.saturating_sub(range.start);
        let options = match length {
            0 => GetOptions::new().with_head(true),
            _ => GetOptions::new().with_range(Some(range)),
        };
        let limit = if length == 0 { u64::MAX } else { length };
        Ok(object(self.read(key, &options, limit)?)?.map(|found| found.bytes))
    }

    fn put(&self, key: &str, bytes: Vec<u8>) -> Result<()> {
        let allowed = upload_time(self.options.patience, bytes.len());
        let payload = PutPayload::from(bytes);
        self.call("write", key, async |store, path| {
            within(allowed, store.put(path, payload.clone())).await??;
            Ok(())
        })
    }

    fn put_document(&self, key: &str, bytes: Vec<u8>, media_type: &'static str) -> Result<()> {
        let allowed = upload_time(self.options.patience, bytes.len());
        let payload = PutPayload::from(bytes);
        let options = PutOptions::from(Attributes::from_iter([
            (Attribute::ContentType, media_type),
            (Attribute::CacheControl, "max-age=300"),
        ]));
        self.call("write", key, async |store, path| {
            let write = store.put_opts(path, payload.clone(), options.clone());
            within(allowed, write).await??;
            Ok(())
        })
    }

    fn media_type(&self, key: &str) -> Result<Option<String>> {
        self.call("read", key, async |store, path| {
            let head = store.get_opts(path, GetOptions::new().with_head(true));
            let found = match within(self.options.patience, head).await? {
                Err(error) if is_absent(&error) => return Ok(None),
                found => found?,
            };
            let media_type = found.attributes.get(&Attribute::ContentType);
            Ok(media_type.map(|it| it.as_ref().to_owned()))
        })
    }

    fn put_file(&self, key: &str, file: fs_err::File, sent: &(dyn Fn(u64) + Sync)) -> Result<()> {
        parts::put(self, key, &file, sent)
    }

    fn put_if(
        &self,
        key: &str,
        bytes: Vec<u8>,
        expected: Option<&Version>,
    ) -> Result<Option<Version>> {
        let patience = self.options.patience;
        let allowed = upload_time(patience, bytes.len());
        let payload = PutPayload::from(bytes);
        // If a reply is lost, the next attempt fails against the first. A mark tells that from a
        // rival's write, even one of equal bytes.
        let label = Attribute::Metadata("kbuildwrite".into());
        let mark = format!("{:032x}", fastrand::u128(..));
        let options = PutOptions {
            mode: expected.map_or(PutMode::Create, |known| PutMode::Update(parts(known))),
            attributes: Attributes::from_iter([(label.clone(), mark.clone())]),
            ..PutOptions::default()
        };
        self.call("write", key, async |store, path| {
            // Some releases of MinIO take an absent object to match any ETag.
            if expected.is_some() && self.remote.name.starts_with("s3:") {
                match within(patience, store.head(path)).await? {
                    Err(error) if is_absent(&error) => return Ok(None),
                    found => found?,
                };
            }
            let write = store.put_opts(path, payload.clone(), options.clone());
            let refusal = match within(allowed, write).await? {
                Ok(put) => {
                    let version = self.version(put.e_tag.as_deref(), put.version.as_deref())?;
                    return Ok(Some(version));
                }
                Err(error @ (Error::Precondition { .. } | Error::AlreadyExists { .. })) => error,
                Err(error) if expected.is_some() && is_absent(&error) => return Ok(None),
                Err(error) => return Err(error.into()),
            };
            let head = store.get_opts(path, GetOptions::new().with_head(true));
            let now = match within(patience, head).await? {
                Err(error) if is_absent(&error) => None,
                found => {
                    let found = found?;
                    let version = self.version_of(&found)?;
                    if (found.attributes.get(&label)).is_some_and(|it| it.as_ref() == mark) {
                        return Ok(Some(version));
                    }
                    Some(version)
                }
            };
            if now.as_ref() != expected {
                return Ok(None);
            }
            // S3 turns away a write that overlaps another, whether or not the other succeeds.
            Err(Failure::Passing(describe(&refusal).1, Duration::ZERO).into())
        })
    }

    fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        self.call("list", folder, async |store, path| {
            let (mut found, mut entries, mut seen) = (Vec::new(), store.list(Some(path)), 0);
            while let Some(entry) = within(self.options.patience, entries.next()).await? {
                let entry = entry?;
                seen += 1;
                if seen > MOST_KEYS {
                    let error = anyhow!("it holds more than {MOST_KEYS} objects");
                    return Err(Failure::Lasting(error).into());
                }
                let below = entry.location.as_ref().strip_prefix(path.as_ref());
                let key = format!("{folder}{}", below.unwrap_or(""));
                // Consoles leave markers for folders, and other programs what they like.
                if key != folder && check_key(&key).is_ok() {
                    found.push(Listed {
                        key,
                        size: entry.size,
                        modified: entry.last_modified.into(),
                    });
                }
            }
            found.sort_by(|a, b| a.key.cmp(&b.key));
            Ok(found)
        })
    }

    fn delete(&self, key: &str) -> Result<()> {
        if let Some(deleter) = &self.session(false)?.deleter {
            let path = self.path(key)?;
            return persist(self.options.patience, || {
                deleter.delete(&self.options, &path)
            })
            .with_context(|| format!("cannot delete {}/{key}", self.remote.name));
        }
        self.call("delete", key, async |store, path| {
            match within(self.options.patience, store.delete(path)).await? {
                Err(error) if !is_absent(&error) => Err(error.into()),
                _ => Ok(()),
            }
        })
    }
}

enum Fault {
    /// Other credentials might do.
    Refused(String),
    Other(Failure),
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        Self::Other(failure)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let (status, cause) = describe(&error);
        let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |error| {
            (*error).source()
        });
        let transport = chain.filter_map(|error| error.downcast_ref::<HttpError>());
        Self::Other(match (status, transport.map(HttpError::kind).last()) {
            (Some(401 | 403), _) => return Self::Refused(cause),
            (Some(400), _) if cause.contains("ExpiredToken") => return Self::Refused(cause),
            (Some(400), _) if cause.contains("RequestTimeout") => {
                Failure::Passing(cause, Duration::ZERO)
            }
            (Some(404), _) if lacks_bucket(&error) => Failure::Lasting(Unavailable(cause).into()),
            (Some(status), _) => Failure::of_status(status, cause, Duration::ZERO),
            (None, Some(HttpErrorKind::Connect)) => Failure::Down(cause),
            (None, Some(_)) => Failure::Passing(cause, Duration::ZERO),
            (None, None) => Failure::Lasting(anyhow!(cause)),
        })
    }
}

/// The status, if the server answered, and the cause. `object_store` gives a status only as text.
pub fn describe(error: &Error) -> (Option<u16>, String) {
    let cause = root_cause(error);
    let Some((_, answer)) = cause.split_once("status code: ") else {
        return (None, excerpt(&cause));
    };
    let (status, body) = answer.split_once(':').unwrap_or((answer, ""));
    let number = status.get(..3).and_then(|digits| digits.parse().ok());
    let cause = format!("the server answered {status}{}", reason(body.trim()));
    (number, cause)
}

fn lacks_bucket(error: &Error) -> bool {
    matches!(
        element(&root_cause(error), "Code"),
        Some("NoSuchBucket" | "ContainerNotFound")
    )
}

fn is_absent(error: &Error) -> bool {
    matches!(error, Error::NotFound { .. }) && !lacks_bucket(error)
}

async fn within<T>(allowed: Duration, work: impl Future<Output = T>) -> Result<T, Failure> {
    (tokio::time::timeout(allowed, work).await).map_err(|_| Failure::silence(allowed))
}

/// Runs one request, for those who look for credentials.
pub fn wait<T>(options: &Options, work: impl Future<Output = Result<T, Error>>) -> Result<T> {
    match runtime()?.block_on(within(options.patience, work)) {
        Ok(result) => result.map_err(|error| anyhow!(describe(&error).1)),
        Err(_) => Err(anyhow!("no answer in {:?}", options.patience)),
    }
}

fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();
    let made = RUNTIME.get_or_init(|| {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(2).enable_all().build()
    });
    (made.as_ref()).map_err(|error| anyhow!("cannot start threads: {error}"))
}

/// Time-outs and retries are this module's, so the client has none.
pub fn client_options(endpoint: Option<&str>) -> ClientOptions {
    ClientOptions::new()
        .with_user_agent(HeaderValue::from_static(USER_AGENT))
        .with_timeout_disabled()
        .with_allow_http(endpoint.is_some_and(|endpoint| endpoint.starts_with("http:")))
}

pub fn no_retries() -> RetryConfig {
    RetryConfig {
        max_retries: 0,
        ..RetryConfig::default()
    }
}
