//! Brings files from outside into the store.
//!
//! A download is a step keyed by the file's SHA-256 and size, never by its address: whichever
//! mirror served it, it is found again with no network. Nothing enters the store unchecked.

mod address;
#[cfg(test)]
mod tests;
mod transport;

use std::cmp::Reverse;
use std::fmt;
use std::io::Write;
use std::str::FromStr;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use sha2::Digest as _;

use crate::{Blob, Digest, Error, Graph, Silent, Step, Task, Unit};
pub use address::Address;
pub use transport::root_cause;
use transport::{Failure, Transport};

const DOWNLOAD: Step = Step {
    kind: "download",
    version: 1,
};
const CONNECTIONS: usize = 8;

/// A SHA-256 hash, written as 64 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Sha256([u8; 32]);

impl Sha256 {
    pub fn of(bytes: &[u8]) -> Self {
        Self(sha2::Sha256::digest(bytes).into())
    }
}

impl FromStr for Sha256 {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes)
            .ok()
            .context("a SHA-256 hash is 64 hex digits")?;
        Ok(Self(bytes))
    }
}

impl TryFrom<String> for Sha256 {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Sha256> for String {
    fn from(hash: Sha256) -> Self {
        hash.to_string()
    }
}

impl fmt::Display for Sha256 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

/// What a file must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Checksum {
    pub sha256: Sha256,
    pub size: u64,
}

impl Checksum {
    /// The key of the step that downloads the file.
    pub fn key(&self) -> Result<Digest> {
        DOWNLOAD.key(self)
    }
}

pub struct Wanted {
    /// What to call it in messages.
    pub name: String,
    pub checksum: Checksum,
    /// Tried in order.
    pub addresses: Vec<Address>,
}

/// No address gave the file.
#[derive(Debug, thiserror::Error)]
#[error("cannot download {name}:{}", .causes.iter().map(|cause| format!("\n  {cause}")).collect::<String>())]
pub struct Unavailable {
    name: String,
    causes: Vec<String>,
}

pub struct Downloader<'a> {
    graph: &'a Graph,
    is_offline: bool,
    transport: Transport,
}

impl<'a> Downloader<'a> {
    /// Costs nothing until something is downloaded.
    pub fn new(graph: &'a Graph, is_offline: bool) -> Self {
        Self {
            graph,
            is_offline,
            transport: Transport::default(),
        }
    }

    /// The file, if the store has it.
    pub fn lookup(&self, checksum: Checksum) -> Result<Option<Blob>> {
        if let Some(built) = self.graph.lookup(DOWNLOAD, &checksum)? {
            return Ok(Some(built.value));
        }
        // A record that this run may not go by still says where to look.
        let hint = self.graph.store().record(checksum.key()?);
        match hint.and_then(|record| record.objects.first().copied()) {
            Some(blob) => Ok(self.adopt(checksum, blob)?.then_some(blob)),
            None => Ok(None),
        }
    }

    /// Takes an object of the store for the file, if that is what it is.
    pub fn adopt(&self, checksum: Checksum, blob: Blob) -> Result<bool> {
        let mut file = match self.graph.store().open_object(blob) {
            Err(Error::Damaged(_)) => return Ok(false),
            opened => opened?,
        };
        let mut hasher = sha2::Sha256::new();
        let size = std::io::copy(&mut file, &mut hasher)?;
        let sha256 = Sha256(hasher.finalize().into());
        let is_it = checksum == Checksum { sha256, size };
        if is_it {
            self.graph.run(DOWNLOAD, &checksum, || Ok(blob))?;
        }
        Ok(is_it)
    }

    pub fn fetch(&self, file: &Wanted) -> Result<Blob> {
        if let Some(blob) = self.lookup(file.checksum)? {
            return Ok(blob);
        }
        self.require_network(&file.name)?;
        self.fetch_known(file, &*self.task(&file.name, file.checksum.size))
    }

    /// One object for each of `files`, in their order. `kind` names one of them, as "package" does.
    pub fn fetch_all(&self, kind: &str, files: &[Wanted]) -> Result<Vec<Blob>> {
        let mut done = Vec::new();
        let mut missing = Vec::new();
        for (position, file) in files.iter().enumerate() {
            match self.lookup(file.checksum)? {
                Some(blob) => done.push((position, blob)),
                None => missing.push((position, file)),
            }
        }
        missing.sort_by_key(|(_, file)| Reverse(file.checksum.size));
        if let Some((_, largest)) = missing.first() {
            self.require_network(&largest.name)?;
            let sizes = missing.iter().map(|(_, file)| file.checksum.size);
            let plural = if missing.len() == 1 { "" } else { "s" };
            let task = self.task(
                &format!("{} {kind}{plural}", missing.len()),
                sizes.fold(0, u64::saturating_add),
            );
            done.extend(self.fetch_at_once(&missing, &*task)?);
        }
        done.sort_unstable();
        Ok(done.into_iter().map(|(_, blob)| blob).collect())
    }

    /// Downloads a file of at most `limit` bytes whose hash is not known yet, so that it can be
    /// pinned. Its checksum finds it from then on.
    pub fn discover(&self, name: &str, from: &[Address], limit: u64) -> Result<(Checksum, Blob)> {
        self.require_network(name)?;
        let task = self.task(name, 0);
        let (checksum, blob) = self.first_of(name, from, |address| {
            self.receive(address, limit, None, &mut |bytes| task.advance(bytes))
        })?;
        self.graph.run(DOWNLOAD, &checksum, || Ok(blob))?;
        Ok((checksum, blob))
    }

    /// The present bytes of a small file that changes, such as a signed index. Offline, these are
    /// the bytes last passed to [`Self::remember`].
    pub fn read_latest(&self, name: &str, address: &Address, limit: u64) -> Result<Vec<u8>> {
        if self.is_offline {
            let kept = self.graph.store().file_path(&latest_name(address));
            if let Ok(bytes) = std::fs::read(kept) {
                return Ok(bytes);
            }
        }
        self.require_network(name)?;
        self.first_of(name, std::slice::from_ref(address), |address| {
            let mut bytes = Vec::new();
            self.transport.read(address, limit, &mut |chunk| {
                bytes.extend_from_slice(chunk);
                Ok(())
            })?;
            Ok(bytes)
        })
    }

    /// Keeps what [`Self::read_latest`] gave, once the caller has found it sound.
    pub fn remember(&self, address: &Address, bytes: &[u8]) -> Result<()> {
        let store = self.graph.store();
        store.make_file(&latest_name(address), |mut file, path| {
            file.write_all(bytes).map_err(Error::at(path))
        })?;
        Ok(())
    }

    fn require_network(&self, name: &str) -> Result<()> {
        if self.is_offline {
            bail!(
                "{name} is not in the store, and --offline forbids downloading it; \
                 run `kbuild fetch` without --offline first"
            );
        }
        Ok(())
    }

    fn task(&self, name: &str, size: u64) -> Box<dyn Task> {
        match size {
            // Too small to be worth a line.
            1..=0xffff => Box::new(Silent),
            _ => (self.graph.progress()).task(&format!("Downloading {name}"), size, Unit::Bytes),
        }
    }

    /// Uses threads of its own: they mostly wait, so their number is not that of the cores.
    fn fetch_at_once(
        &self,
        queue: &[(usize, &Wanted)],
        task: &dyn Task,
    ) -> Result<Vec<(usize, Blob)>> {
        let next = AtomicUsize::new(0);
        let work = || {
            let mut done = Vec::new();
            while let Some((position, file)) = queue.get(next.fetch_add(1, Ordering::Relaxed)) {
                let blob = (self.fetch_known(file, task))
                    .inspect_err(|_| next.store(queue.len(), Ordering::Relaxed))?;
                done.push((*position, blob));
            }
            anyhow::Ok(done)
        };
        std::thread::scope(|scope| {
            let count = CONNECTIONS.min(queue.len());
            let workers: Vec<_> = (0..count).map(|_| scope.spawn(work)).collect();
            let mut done = Vec::new();
            for worker in workers {
                let joined = worker.join();
                done.extend(joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
            Ok(done)
        })
    }

    fn fetch_known(&self, file: &Wanted, task: &dyn Task) -> Result<Blob> {
        let Wanted { name, checksum, .. } = file;
        // Bytes that arrive again in a second attempt count once.
        let mut counted = 0;
        let attempt = |address: &Address| {
            let mut received = 0;
            self.receive(address, checksum.size, Some(*checksum), &mut |bytes| {
                received += bytes;
                task.advance(received.saturating_sub(counted));
                counted = counted.max(received);
            })
        };
        let work = || Ok(self.first_of(name, &file.addresses, attempt)?.1);
        Ok(self.graph.run(DOWNLOAD, checksum, work)?.value)
    }

    fn first_of<T>(
        &self,
        name: &str,
        addresses: &[Address],
        mut attempt: impl FnMut(&Address) -> Result<T, Failure>,
    ) -> Result<T> {
        let progress = self.graph.progress();
        let mut causes = Vec::new();
        for address in addresses {
            progress.detail(&format!("getting {address}"));
            let tell = |cause: &str| progress.detail(&format!("{address}: {cause}; trying again"));
            match self.transport.persist(|| attempt(address), tell) {
                Ok(value) => return Ok(value),
                Err(Failure::Store(error)) => return Err(error.into()),
                Err(failure) => causes.push(format!("{address}: {failure}")),
            }
        }
        let name = name.to_owned();
        Err(Unavailable { name, causes }.into())
    }

    fn receive(
        &self,
        address: &Address,
        limit: u64,
        expected: Option<Checksum>,
        advance: &mut dyn FnMut(u64),
    ) -> Result<(Checksum, Blob), Failure> {
        let mut object = self.graph.store().writer()?;
        let mut hasher = sha2::Sha256::new();
        self.transport.read(address, limit, &mut |chunk| {
            hasher.update(chunk);
            advance(chunk.len() as u64);
            object.append(chunk)
        })?;
        let found = Checksum {
            sha256: Sha256(hasher.finalize().into()),
            size: object.position(),
        };
        match expected {
            Some(Checksum { size, .. }) if found.size < size => {
                let cause = format!(
                    "it is damaged: it ends after {} of {size} bytes",
                    found.size
                );
                Err(Failure::cut(address, cause))
            }
            Some(Checksum { sha256, .. }) if found.sha256 != sha256 => {
                Err(Failure::Lasting(format!(
                    "it is damaged: its SHA-256 is {}, not {sha256}",
                    found.sha256
                )))
            }
            _ => Ok((found, object.finish()?)),
        }
    }
}

fn latest_name(address: &Address) -> String {
    format!("latest-{}", Digest::of(address.to_string().as_bytes()))
}
