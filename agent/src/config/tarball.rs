//! A layer as tar bytes, both ways.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tar::{Archive, Builder, EntryType, Header};

use super::entry::Written;
use super::{Account, Check, Layer, NodePath, Omit, UnitName, UnitState, User, is_default};
use crate::versioned;

const VERSION: u32 = 1;
const MANIFEST: &str = "manifest.json";
const FILES: &str = "files";
/// Room for the most files that a config may hold. It takes many times that once it is parsed.
const MAX_MANIFEST: usize = 32 << 20;
/// Of one member. The tar crate would hold a long name or a sparse file's map of any size.
const MAX_HEADERS: usize = 64 << 10;
const BLOCK: usize = 512;
const DAMAGED: &str = "it is cut short, or not a plain tar file";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest {
    version: u32,
    entries: BTreeMap<NodePath, Written>,
    #[serde(default, skip_serializing_if = "is_default")]
    units: BTreeMap<UnitName, UnitState>,
    #[serde(default, skip_serializing_if = "is_default")]
    users: BTreeMap<Account, User>,
    #[serde(default, skip_serializing_if = "is_default")]
    checks: BTreeMap<String, Check>,
    #[serde(default, skip_serializing_if = "is_default")]
    omit: Omit,
}

pub fn write(layer: &Layer) -> Result<Vec<u8>> {
    // Growing would take twice the room. A member's headers and padding mostly take under 2 KiB.
    let contents = layer.entries.values().filter_map(|it| it.content());
    let room: usize = contents.map(|(bytes, _)| bytes.len() + 2048).sum();
    let mut tar = Builder::new(Vec::with_capacity(
        room.min(super::MAX_TARBALL_BYTES as usize) + 65_536,
    ));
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
    let entries = layer.entries.iter();
    let manifest = Manifest {
        version: VERSION,
        entries: entries.map(|(path, e)| (path.clone(), e.into())).collect(),
        units: layer.units.clone(),
        users: layer.users.clone(),
        checks: layer.checks.clone(),
        omit: layer.omit.clone(),
    };
    let json = serde_json::to_string_pretty(&manifest)? + "\n";
    check_manifest(json.as_bytes())?;
    append(MANIFEST, json.as_bytes(), 0o644, "root", "root")?;
    for (path, entry) in &layer.entries {
        if let Some((bytes, access)) = entry.content() {
            let (owner, group) = (access.owner.as_str(), access.group.as_str());
            let name = format!("{FILES}{path}");
            append(&name, bytes, access.mode.bits(), owner, group)?;
        }
    }
    Ok(tar.into_inner()?)
}

pub fn read(tarball: &[u8]) -> Result<Layer> {
    let mut rest = tarball;
    let mut members = std::iter::from_fn(|| Member::take(&mut rest).transpose());
    let manifest: Manifest = match members.next().transpose()? {
        Some(first) if first.name == MANIFEST => {
            check_manifest(first.bytes)?;
            versioned::parse(MANIFEST, first.bytes, VERSION)?
        }
        _ => bail!("it does not start with {MANIFEST}"),
    };
    let mut files = BTreeMap::new();
    for member in members {
        let Member { name, mode, bytes } = member?;
        let listed = (name.strip_prefix(FILES)).and_then(|path| manifest.entries.get(path));
        ensure!(
            matches!(listed, Some(Written::File { .. })) && !files.contains_key(&name),
            "{name:?} is there twice, or is not in the manifest"
        );
        files.insert(name, (bytes, mode));
    }
    let entries = manifest.entries.into_iter().map(|(path, written)| {
        let name = format!("{FILES}{path}");
        let member =
            || (files.remove(&name)).context("it is in the manifest, but not in the tarball");
        let entry = written.into_entry(member);
        Ok((path, entry.with_context(|| format!("{name} is refused"))?))
    });
    Ok(Layer {
        entries: entries.collect::<Result<_>>()?,
        units: manifest.units,
        users: manifest.users,
        checks: manifest.checks,
        omit: manifest.omit,
    })
}

fn check_manifest(json: &[u8]) -> Result<()> {
    ensure!(
        json.len() <= MAX_MANIFEST,
        "its {MANIFEST} is over the limit of 32 MiB; put the bulk in the image"
    );
    Ok(())
}

struct Member<'a> {
    name: String,
    mode: u32,
    bytes: &'a [u8],
}

impl<'a> Member<'a> {
    /// Takes the first of those in `rest`.
    fn take(rest: &mut &'a [u8]) -> Result<Option<Self>> {
        let tarball = *rest;
        let mut archive = Archive::new(&tarball[..tarball.len().min(MAX_HEADERS)]);
        // The tar crate's own message quotes the bytes that it stumbled on.
        let first = archive.entries()?.next().transpose().ok();
        let Some(entry) = first.context(DAMAGED)? else {
            return Ok(None);
        };
        let name = String::from_utf8(entry.path_bytes().into_owned()).context(DAMAGED)?;
        let is_file = entry.header().entry_type() == EntryType::Regular;
        ensure!(is_file, "{name:?} is not a regular file");
        let start = usize::try_from(entry.raw_file_position())?;
        let range = start..start.saturating_add(usize::try_from(entry.size())?);
        let bytes = tarball.get(range.clone()).context(DAMAGED)?;
        *rest = (tarball.get(range.end.next_multiple_of(BLOCK)..)).context(DAMAGED)?;
        let mode = entry.header().mode().ok().context(DAMAGED)?;
        Ok(Some(Self { name, mode, bytes }))
    }
}
