//! A config as tar bytes, both ways.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::Digest;
use tar::{Archive, Builder, EntryType, Header};

use super::{Entry, Manifest, NodePath, VERSION};
use crate::versioned;

const MANIFEST: &str = "manifest.json";
const FILES: &str = "files";
const DAMAGED: &str = "it is cut short, or not a plain tar file";

/// Where in the tarball each file's bytes are.
pub type Contents = BTreeMap<Digest, Range<usize>>;

pub fn write(manifest: &Manifest, contents: &BTreeMap<NodePath, Arc<[u8]>>) -> Result<Vec<u8>> {
    let mut tar = Builder::new(Vec::new());
    let mut append = |name: &str, bytes: &[u8], mode, owner: &str, group: &str| {
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::Regular);
        header.set_size(bytes.len() as u64);
        header.set_mode(mode);
        header.set_mtime(0);
        header.set_uid(owner.parse().unwrap_or(0));
        header.set_gid(group.parse().unwrap_or(0));
        header.set_username(owner)?;
        header.set_groupname(group)?;
        tar.append_data(&mut header, name, bytes)
    };
    let json = serde_json::to_string_pretty(manifest)? + "\n";
    append(MANIFEST, json.as_bytes(), 0o644, "root", "root")?;
    for ((path, Entry::File(file)), bytes) in manifest.entries.iter().zip(contents.values()) {
        let (owner, group) = (file.owner.as_str(), file.group.as_str());
        let name = format!("{FILES}{path}");
        append(&name, bytes, file.mode.bits(), owner, group)?;
    }
    Ok(tar.into_inner()?)
}

pub fn read(tarball: &[u8]) -> Result<(Manifest, Contents)> {
    let mut archive = Archive::new(tarball);
    let mut members = archive.entries().context(DAMAGED)?.map(|member| {
        // The tar crate's own message quotes the bytes that it stumbled on.
        Member::of(member.ok().context(DAMAGED)?, tarball)
    });
    let manifest: Manifest = match members.next().transpose()? {
        Some(first) if first.name == MANIFEST => versioned::parse(MANIFEST, first.bytes, VERSION)?,
        _ => bail!("it does not start with {MANIFEST}"),
    };
    manifest.check()?;

    let mut awaited: BTreeSet<&str> = manifest.entries.keys().map(NodePath::as_str).collect();
    let mut contents = Contents::new();
    for member in members {
        let member = member?;
        let (name, bytes) = (&member.name, member.bytes);
        let path = name
            .strip_prefix(FILES)
            .filter(|path| awaited.remove(*path));
        let Some(Entry::File(file)) = path.and_then(|path| manifest.entries.get(path)) else {
            bail!("{name:?} is there twice, or is not in the manifest");
        };
        ensure!(
            bytes.len() as u64 == file.size && Digest::of(bytes) == file.digest,
            "{name} does not have the size and digest that the manifest gives"
        );
        ensure!(
            member.mode == file.mode.bits(),
            "{name} does not have the mode that the manifest gives"
        );
        contents.insert(file.digest, member.range);
    }
    if let Some(path) = awaited.first() {
        bail!("{FILES}{path} is in the manifest, but not in the tarball");
    }
    Ok((manifest, contents))
}

struct Member<'a> {
    name: String,
    mode: u32,
    range: Range<usize>,
    bytes: &'a [u8],
}

impl<'a> Member<'a> {
    fn of(entry: tar::Entry<&[u8]>, tarball: &'a [u8]) -> Result<Self> {
        let name = String::from_utf8(entry.path_bytes().into_owned()).context(DAMAGED)?;
        let is_file = entry.header().entry_type() == EntryType::Regular;
        ensure!(is_file, "{name:?} is not a regular file");
        let start = usize::try_from(entry.raw_file_position())?;
        let range = start..start.saturating_add(usize::try_from(entry.size())?);
        Ok(Self {
            name,
            mode: entry.header().mode().context(DAMAGED)?,
            bytes: tarball.get(range.clone()).context(DAMAGED)?,
            range,
        })
    }
}
