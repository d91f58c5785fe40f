//! The step that takes programs out of a download that is not a Debian package.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};
use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::{Blob, Graph, Step, Store, Unit, map_in_order};
use serde::Serialize;

use super::package::{Member, MemberKind, Package};
use super::scripts::Scripts;
use crate::compression::decoder;
use crate::content::{Content, ContentReader, PACK_VERSION, PackWriter};
use crate::tarball::{self, Limits};

const UNPACK: Step = Step {
    kind: "unpack-programs",
    version: 1,
};

/// A download that holds programs for `/usr/bin`.
#[derive(Clone, Debug, Serialize)]
pub struct Programs {
    /// What it is part of, such as `kubernetes`.
    pub product: String,
    pub version: String,
    /// Its ending tells the format: `.conda`, `.tar.bz2`, `.tgz`, `.tar.gz`, or none for a bare program.
    pub file_name: String,
    pub sha256: String,
    /// Each is in the archive as `NAME`, as `bin/NAME`, or in a folder named like the archive.
    pub names: Vec<String>,
}

/// Unpacks on all cores. The results are no Debian packages, so they have no control file.
pub fn unpack_programs(graph: &Graph, downloads: &[(&Programs, Blob)]) -> Result<Vec<Package>> {
    let task = std::sync::OnceLock::new();
    map_in_order(downloads, |&(programs, blob)| {
        let package = graph.run(UNPACK, &(blob, programs, PACK_VERSION), || {
            task.get_or_init(|| graph.progress().task("Unpacking programs", 0, Unit::Items));
            unpack(graph.store(), programs, blob)
        });
        let package = package.with_context(|| format!("cannot unpack {}", programs.file_name))?;
        Ok(package.value)
    })
}

/// The bytes of one of a download's programs.
pub fn read_program(graph: &Graph, programs: &Programs, blob: Blob, name: &str) -> Result<Vec<u8>> {
    let path = format!("/usr/bin/{name}");
    for Package { pack, members, .. } in unpack_programs(graph, &[(programs, blob)])? {
        let found = members.into_iter().find(|member| member.path == path);
        if let Some(MemberKind::File(file)) = found.map(|member| member.kind) {
            return ContentReader::new(graph.store()).read(&Content::Packed(pack, file));
        }
    }
    bail!("{} has no program {name}", programs.file_name)
}

fn unpack(store: &Store, programs: &Programs, blob: Blob) -> Result<Package> {
    let mut file = BufReader::with_capacity(128 << 10, store.open_object(blob)?);
    let mut pack = PackWriter::new(store)?;
    let mut found = BTreeMap::new();
    let tar: Option<Box<dyn Read>> = match &programs.file_name {
        name if name.ends_with(".conda") => {
            seek_conda_files(&mut file)?;
            Some(decoder(".zst", &mut file)?)
        }
        name if name.ends_with(".tar.bz2") => {
            Some(Box::new(bzip2::bufread::MultiBzDecoder::new(&mut file)))
        }
        name if name.ends_with(".tgz") || name.ends_with(".tar.gz") => {
            Some(decoder(".gz", &mut file)?)
        }
        name => {
            found.insert(name.clone(), pack.add(blob.size, &mut file)?);
            None
        }
    };
    if let Some(mut tar) = tar {
        tarball::walk(&mut tar, Limits::PACKAGE, |mut entry| {
            let path = String::from_utf8_lossy(&entry.path);
            let name = path.trim_start_matches("./").trim_start_matches("bin/");
            let name = match name.split_once('/') {
                Some((folder, name)) if programs.file_name == format!("{folder}.tar.gz") => name,
                _ => name,
            };
            if entry.header.entry_type().is_file() && programs.names.iter().any(|n| n == name) {
                found.insert(name.to_owned(), pack.add(entry.size, &mut entry.data)?);
            }
            Ok(match found.len() == programs.names.len() {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            })
        })?;
    }
    let member = |name: &String| {
        let file = found.remove(name);
        Ok(Member {
            path: format!("/usr/bin/{name}"),
            kind: MemberKind::File(file.with_context(|| format!("it has no program {name}"))?),
            mode: 0o755,
            owner: (0, 0),
            owner_names: None,
            xattrs: BTreeMap::new(),
        })
    };
    Ok(Package {
        name: programs.file_name.clone(),
        control: String::new(),
        scripts: Scripts::read("", ""),
        members: programs.names.iter().map(member).collect::<Result<_>>()?,
        pack: Arc::new(pack.finish()?),
    })
}

/// Moves to the start of `pkg-*.tar.zst` in a `.conda` file, a zip archive with no compression.
fn seek_conda_files(zip: &mut impl Read) -> Result<()> {
    const SIZE_COMES_AFTER: u64 = 1 << 3;
    let number = |bytes: &[u8]| bytes.iter().rfold(0, |sum, &b| sum << 8 | u64::from(b));
    loop {
        let mut header = [0; 30];
        let is_member = zip.read_exact(&mut header).is_ok() && header.starts_with(b"PK\x03\x04");
        ensure!(is_member, "it is not a conda package");
        let mut name = vec![0; number(&header[26..28]) as usize];
        let mut extra = vec![0; number(&header[28..30]) as usize];
        zip.read_exact(&mut name)?;
        zip.read_exact(&mut extra)?;
        if name.starts_with(b"pkg-") {
            return Ok(());
        }
        let size = match (number(&header[18..22]), extra.get(..12)) {
            _ if number(&header[6..8]) & SIZE_COMES_AFTER != 0 => {
                bail!("its zip headers give no sizes")
            }
            // Zip64: the field's tag and length, then the size.
            (0xffff_ffff, Some([1, 0, _, _, size @ ..])) => number(size),
            (size, _) => size,
        };
        io::copy(&mut zip.take(size), &mut io::sink())?;
    }
}
