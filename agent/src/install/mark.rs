//! What a disk holds. An install leaves a mark between the partition table and the first partition.
//!
//! Other systems' installers pass over that gap, so a mark counts only while all before it is as
//! kbuild left it.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Result, ensure};
use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use kbuild_store::Digest;
use serde::{Deserialize, Serialize};

use super::Machine;
use super::drive::Drive;
use crate::slots::gpt::{self, SECTOR, Table};
use crate::versioned;

pub const AT: u64 = 512 << 10;
pub const SIZE: u64 = 4096;
const MAGIC: &[u8] = b"kbuild install\n";
const VERSION: u32 = 1;
/// Every format's signatures lie this near to one end.
pub const EDGE: u64 = 32 << 20;
const SAMPLES: u64 = 256;
const SAMPLE: u64 = 64 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mark {
    version: u32,
    cluster: String,
    host: String,
    /// Another site may use the same names.
    macs: Vec<String>,
    /// The UUIDs that the first partition may have: this install's, and the one that it replaces.
    pub esps: BTreeSet<String>,
    /// The types that partitions may have.
    pub kinds: BTreeSet<String>,
    /// What it was installed from, once that is finished.
    pub ticket: Option<Digest>,
}

pub enum Holds {
    Nothing,
    Unfinished(Mark),
    System(Mark),
    Other,
}

impl Mark {
    pub fn new(cluster: &str, machine: &Machine) -> Self {
        Self {
            version: VERSION,
            cluster: cluster.into(),
            host: machine.host.clone(),
            macs: machine.macs.clone(),
            esps: BTreeSet::new(),
            kinds: BTreeSet::new(),
            ticket: None,
        }
    }

    /// For an install over the one that left `old`, whose table stays this host's until it is gone.
    pub fn after(mut self, old: Option<&Self>) -> Self {
        if let Some(old) = old {
            (self.esps, self.kinds) = (old.esps.clone(), old.kinds.clone());
        }
        self
    }

    pub fn write(&self, disk: &File) -> Result<()> {
        let mut bytes = [MAGIC, &serde_json::to_vec(self)?].concat();
        ensure!(bytes.len() as u64 <= SIZE, "the disk's mark is too long");
        bytes.resize(SIZE as usize, 0);
        disk.write_all_at(&bytes, AT)?;
        Ok(disk.sync_all()?)
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let json = bytes.strip_prefix(MAGIC)?.split(|it| *it == 0).next()?;
        versioned::parse("the mark", json, VERSION).ok()
    }
}

impl Holds {
    pub fn of(drive: &Drive) -> Result<Self> {
        let disk = File::open(&drive.path)?;
        let read = |at: u64, length: u64| {
            let mut bytes = vec![0; length.min(drive.size.saturating_sub(at)) as usize];
            disk.read_exact_at(&mut bytes, at).map(|()| bytes)
        };
        if let Some(mark) = Mark::parse(&read(AT, SIZE)?) {
            let head = read(0, AT)?;
            let (mbr, table) = (&head[..SECTOR], Table::unchecked(&head)?);
            let all = Vec::from_iter(table.partitions());
            let header = &head[SECTOR..2 * SECTOR];
            let is_as_left = (is_zero(mbr) || gpt::is_protective(mbr))
                && (is_zero(header) || header.starts_with(gpt::SIGNATURE))
                && is_zero(&head[gpt::HEAD..])
                && all.iter().all(|it| mark.kinds.contains(&it.kind))
                && (all.first()).is_none_or(|it| mark.esps.contains(&it.uuid));
            return Ok(match all.first() {
                _ if !is_as_left => Self::Other,
                None if mark.ticket.is_some() => Self::Other,
                None => Self::Unfinished(mark),
                Some(_) if mark.ticket.is_some() => Self::System(mark),
                // Once it can boot it may have been used, whatever the mark says.
                Some(esp) if !is_zero(&read(esp.offset, SECTOR as u64)?) => Self::System(mark),
                Some(_) => Self::Unfinished(mark),
            });
        }
        let edges = [0, drive.size.saturating_sub(EDGE)].map(|at| (at, EDGE));
        let samples = (0..SAMPLES).map(|n| (drive.size / SAMPLES / SAMPLE * SAMPLE * n, SAMPLE));
        for (at, length) in edges.into_iter().chain(samples) {
            if !is_zero(&read(at, length)?) {
                return Ok(Self::Other);
            }
        }
        Ok(Self::Nothing)
    }

    /// Its mark, if it is that machine's.
    pub fn own(&self, cluster: &str, machine: &Machine) -> Option<&Mark> {
        let (Self::Unfinished(mark) | Self::System(mark)) = self else {
            return None;
        };
        let shares_mac = mark.macs.iter().any(|mac| machine.macs.contains(mac));
        (mark.cluster == cluster && mark.host == machine.host && shares_mac).then_some(mark)
    }
}

impl fmt::Display for Holds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, mark) = match self {
            Self::Nothing => return f.write_str("is empty"),
            Self::Other => return f.write_str("holds data"),
            Self::Unfinished(mark) => ("an unfinished install", mark),
            Self::System(mark) => ("the system", mark),
        };
        let (host, cluster, macs) = (&mark.host, &mark.cluster, mark.macs.join(" "));
        write!(
            f,
            "holds {what} of {host} in cluster {cluster} (MAC {macs})"
        )
    }
}

fn is_zero(bytes: &[u8]) -> bool {
    const ZEROS: &[u8] = &[0; 4096];
    (bytes.chunks(ZEROS.len())).all(|block| *block == ZEROS[..block.len()])
}
