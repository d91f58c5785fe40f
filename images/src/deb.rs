//! Reads a `.deb`: an ar archive of `debian-binary`, `control.tar` and `data.tar`, in that order.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};
use std::ops::ControlFlow;

use anyhow::{Context, Result, ensure};

use crate::compression::decoder;
use crate::tarball::{self, Entry, Limits};

/// Scripts and lists together. The largest in Debian are a few MiB.
const CONTROL: Limits = Limits {
    entries: 1000,
    bytes: 64 << 20,
};
/// Zeros that fill a tar file's last record.
const MAX_PADDING: u64 = 1 << 20;

pub struct Deb<R> {
    /// The files of `control.tar` by name, such as `control` and `postinst`.
    pub control: BTreeMap<String, Vec<u8>>,
    rest: BufReader<R>,
}

impl<R: Read> Deb<R> {
    pub fn open(source: R) -> Result<Self> {
        let mut rest = BufReader::with_capacity(128 << 10, source);
        let mut magic = [0; 8];
        ensure!(
            rest.read_exact(&mut magic).is_ok() && magic == *b"!<arch>\n",
            "it is not a Debian package"
        );
        let mut control = BTreeMap::new();
        walk_member(&mut rest, "control.tar", CONTROL, |entry| {
            if entry.header.entry_type().is_file() {
                let path = String::from_utf8_lossy(&entry.path);
                let mut bytes = Vec::new();
                entry.data.read_to_end(&mut bytes)?;
                control.insert(path.trim_start_matches("./").to_owned(), bytes);
            }
            Ok(())
        })?;
        Ok(Self { control, rest })
    }

    /// Visits the files that the package installs.
    pub(crate) fn walk_data(
        mut self,
        limits: Limits,
        visit: impl FnMut(Entry) -> Result<()>,
    ) -> Result<()> {
        walk_member(&mut self.rest, "data.tar", limits, visit)
    }
}

/// Reads the next member whose name starts with `stem`, to its end.
fn walk_member(
    source: &mut BufReader<impl Read>,
    stem: &str,
    limits: Limits,
    mut visit: impl FnMut(Entry) -> Result<()>,
) -> Result<()> {
    let (name, size) = seek_member(source, stem)?;
    let mut member = source.by_ref().take(size);
    let mut read = || {
        let mut tar = decoder(&name, &mut member)?;
        tarball::walk(&mut tar, limits, |entry| {
            visit(entry).map(ControlFlow::Continue)
        })?;
        // A decoder checks its stream's sum only at the end.
        anyhow::Ok(skip(&mut tar, MAX_PADDING)?)
    };
    read().with_context(|| format!("in its {stem}"))?;
    let unread = member.limit();
    ensure!(skip(source, unread)? == unread, "its {stem} is cut short");
    skip(source, size % 2)?;
    Ok(())
}

/// Moves to the start of the next member whose name starts with `stem`; gives its name and size.
fn seek_member(source: &mut impl Read, stem: &str) -> Result<(String, u64)> {
    loop {
        let mut header = [0; 60];
        source
            .read_exact(&mut header)
            .with_context(|| format!("it has no {stem}"))?;
        let name = String::from_utf8_lossy(&header[..16]);
        let name = name.trim_end().trim_end_matches('/');
        let size: u64 = String::from_utf8_lossy(&header[48..58])
            .trim()
            .parse()
            .context("its archive header is damaged")?;
        if name.starts_with(stem) {
            return Ok((name.to_owned(), size));
        }
        skip(source, size + size % 2)?;
    }
}

fn skip(source: &mut impl Read, count: u64) -> io::Result<u64> {
    io::copy(&mut source.take(count), &mut io::sink())
}
