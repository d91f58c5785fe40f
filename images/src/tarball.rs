//! Walks a tar stream from outside, in bounded time and memory.
//!
//! The `tar` crate holds a long name, a PAX header or a sparse file's map in memory, whatever its
//! size. So the stream is metered: between one file's end and the next one's start, it gives no more
//! than [`MAX_HEADERS`].

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::ControlFlow;

use anyhow::{Result, anyhow, bail, ensure};
use tar::{EntryType, Header};

use crate::tree::MAX_PATH;

/// Of one entry. An inode holds 256 KiB of attributes.
const MAX_HEADERS: u64 = 1 << 20;
/// Of all paths, links' targets and attributes, which callers keep in memory.
const MAX_NAMES: usize = 128 << 20;
/// What an attribute takes in memory, besides its name and value.
const XATTR_COST: usize = 512;

/// What one kind of archive may hold.
#[derive(Clone, Copy)]
pub struct Limits {
    pub entries: usize,
    /// Of all files, unpacked. A whole number of MiB, or of GiB from one up.
    pub bytes: u64,
}

impl Limits {
    /// Debian's largest packages have about a tenth of these entries.
    pub const PACKAGE: Self = Self {
        entries: 1_000_000,
        bytes: 64 << 30,
    };

    pub fn check_bytes(self, total: u64) -> Result<()> {
        let (count, unit) = match self.bytes >> 30 {
            0 => (self.bytes >> 20, "MiB"),
            gib => (gib, "GiB"),
        };
        ensure!(
            total <= self.bytes,
            "unpacked, it is over the limit of {count} {unit}"
        );
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it is not a whole tar file")]
pub struct Malformed;

pub struct Entry<'a> {
    /// Its path, link and size may be superseded by those here.
    pub header: Header,
    pub path: Vec<u8>,
    pub link: Vec<u8>,
    pub size: u64,
    /// A malformed PAX record is an error only to who needs these.
    pub xattrs: Result<BTreeMap<String, Vec<u8>>>,
    pub data: &'a mut dyn Read,
}

/// Visits each entry. An entry's size is checked before its data is read.
pub fn walk(
    source: &mut dyn Read,
    limits: Limits,
    mut visit: impl FnMut(Entry) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let meter = Meter {
        left: Cell::new(MAX_HEADERS),
        failure: RefCell::new(None),
    };
    let mut archive = tar::Archive::new(Metered(source, &meter));
    let (mut bytes, mut names) = (0_u64, 0);
    for (count, entry) in archive.entries()?.enumerate() {
        // The crate's own message may quote binary data.
        let mut entry = entry.map_err(|_| match meter.failure.take() {
            Some(cause) => anyhow!(cause),
            None => Malformed.into(),
        })?;
        let most = limits.entries;
        ensure!(count < most, "it is over the limit of {most} files");
        let (path, size) = (entry.path_bytes().into_owned(), entry.size());
        let link = entry.link_name_bytes().unwrap_or_default().into_owned();
        let shown = String::from_utf8_lossy(&path[..path.len().min(100)]);
        // It may start with `.` and end with `/`.
        ensure!(
            path.len().max(link.len()) <= MAX_PATH + 2,
            "the path or link that starts {shown:?} is over the limit of {MAX_PATH} bytes"
        );
        let mut xattrs = BTreeMap::new();
        let (is_sparse, records) = read_records(&mut entry, &mut xattrs);
        if is_sparse {
            bail!("{shown:?} is stored as a sparse file; pack it without tar's --sparse");
        }
        let costs = (xattrs.iter()).map(|(name, value)| name.len() + value.len() + XATTR_COST);
        names += path.len() + link.len() + costs.sum::<usize>();
        ensure!(
            names <= MAX_NAMES,
            "its paths, links and attributes are over the limit of 128 MiB in all"
        );
        bytes = bytes.saturating_add(size);
        limits.check_bytes(bytes)?;
        meter.left.set(size + MAX_HEADERS);
        let flow = visit(Entry {
            header: entry.header().clone(),
            path,
            link,
            size,
            xattrs: records.map(|()| xattrs),
            data: &mut entry,
        })?;
        if flow.is_break() {
            break;
        }
    }
    Ok(())
}

/// Gathers an entry's attributes. Tells whether it is sparse, and whether its records are sound.
fn read_records(
    entry: &mut tar::Entry<impl Read>,
    xattrs: &mut BTreeMap<String, Vec<u8>>,
) -> (bool, Result<()>) {
    let kind = entry.header().entry_type();
    let mut is_sparse = kind == EntryType::GNUSparse;
    // Of these, the crate would take all the data for records.
    if matches!(kind, EntryType::XHeader | EntryType::XGlobalHeader) {
        return (false, Ok(()));
    }
    let mut read = || {
        for record in entry.pax_extensions()?.into_iter().flatten() {
            let record = record?;
            is_sparse |= record.key_bytes().starts_with(b"GNU.sparse.");
            if let Some(name) = record.key()?.strip_prefix("SCHILY.xattr.") {
                xattrs.insert(name.to_owned(), record.value_bytes().to_vec());
            }
        }
        anyhow::Ok(())
    };
    let records = read();
    (is_sparse, records)
}

struct Meter {
    left: Cell<u64>,
    /// Why the stream gave no more.
    failure: RefCell<Option<String>>,
}

struct Metered<'a>(&'a mut dyn Read, &'a Meter);

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(source, Meter { left, failure }) = self;
        let read = match left.get() {
            0 => Err(io::Error::other(
                "one entry's headers are over the limit of 1 MiB",
            )),
            most => Read::take(source, most).read(buffer),
        };
        match &read {
            Ok(count) => left.set(left.get() - *count as u64),
            Err(error) => _ = failure.replace(Some(error.to_string())),
        }
        read
    }
}
