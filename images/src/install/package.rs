//! The step that turns one `.deb` into a listing and a pack of its files.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::{Blob, Graph, Output, Step, Store, Unit, map_in_order};
use serde::{Deserialize, Serialize};
use tar::EntryType;

use super::pattern;
use super::scripts::Scripts;
use crate::content::{PACK_VERSION, Pack, PackWriter, Packed};
use crate::deb::Deb;
use crate::tarball::Limits;

const UNPACK: Step = Step {
    kind: "unpack",
    version: 4,
};
/// Of the control file and of each script, which take many times that once they are parsed.
const MAX_TEXT: usize = 8 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Package {
    pub name: String,
    pub(super) control: String,
    pub(super) scripts: Scripts,
    pub(super) pack: Arc<Pack>,
    pub(super) members: Vec<Member>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Member {
    pub path: String,
    pub kind: MemberKind,
    pub mode: u16,
    pub owner: (u32, u32),
    /// Absent for plain root. As with dpkg, a name that the image knows wins over the number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner_names: Option<(String, String)>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub xattrs: BTreeMap<String, Vec<u8>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum MemberKind {
    Directory,
    File(Packed),
    Symlink(String),
}

impl Output for Package {
    fn objects(&self) -> Vec<Blob> {
        self.pack.objects()
    }
}

impl Package {
    pub fn version(&self) -> String {
        field(&self.control, "Version")
    }

    /// Whether its `Replaces` field names `other`.
    pub(super) fn replaces(&self, other: &str) -> bool {
        field(&self.control, "Replaces")
            .split(',')
            .filter_map(|relation| relation.trim().split([' ', '(', ':']).next())
            .any(|name| name == other)
    }
}

/// Unpacks on all cores, largest first. The result is sorted by package name.
pub fn unpack_all(graph: &Graph, debs: &[(&str, Blob)], drop: &[String]) -> Result<Vec<Package>> {
    let mut debs = debs.to_vec();
    debs.sort_by_key(|(_, deb)| Reverse(deb.size));
    let inputs = |deb| (deb, drop, PACK_VERSION);
    let mut packages = Vec::new();
    let mut missing = Vec::new();
    let found = map_in_order(&debs, |&(_, deb)| {
        graph.lookup::<Package>(UNPACK, &inputs(deb))
    })?;
    for (deb, found) in debs.into_iter().zip(found) {
        match found {
            Some(built) => packages.push(built.value),
            None => missing.push(deb),
        }
    }
    if !missing.is_empty() {
        let plural = if missing.len() == 1 { "" } else { "s" };
        let label = format!("Unpacking {} package{plural}", missing.len());
        let total = missing.iter().map(|(_, deb)| deb.size).sum();
        let task = graph.progress().task(&label, total, Unit::Bytes);
        packages.extend(map_in_order(&missing, |&(name, deb)| {
            let work = || unpack(graph.store(), graph.store().open_object(deb)?, drop);
            let package = graph.run(UNPACK, &inputs(deb), work);
            task.advance(deb.size);
            let package = package.with_context(|| format!("cannot unpack the package {name}"))?;
            anyhow::Ok(package.value)
        })?);
    }
    packages.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(packages)
}

pub fn unpack(store: &Store, deb: impl Read, drop: &[String]) -> Result<Package> {
    let deb = Deb::open(deb)?;
    let text = |name| String::from_utf8_lossy(deb.control.get(name).map_or(&[], |bytes| bytes));
    for name in ["control", "preinst", "postinst"] {
        let size = deb.control.get(name).map_or(0, Vec::len);
        ensure!(size <= MAX_TEXT, "its {name} is over the limit of 8 MiB");
    }
    let control = text("control").into_owned();
    let name = field(&control, "Package");
    ensure!(!name.is_empty(), "its control file names no package");
    let scripts = Scripts::read(&text("preinst"), &text("postinst"));

    let mut pack = PackWriter::new(store)?;
    let mut members: Vec<Member> = Vec::new();
    let mut files: HashMap<String, Packed> = HashMap::new();
    let mut bytes = 0_u64;
    deb.walk_data(Limits::PACKAGE, |mut entry| {
        let (path, header, link) = (tree_path(&entry.path)?, entry.header, entry.link);
        let kind = match header.entry_type() {
            _ if drop.iter().any(|dropped| pattern::matches(dropped, &path)) => return Ok(()),
            EntryType::Directory => MemberKind::Directory,
            EntryType::Symlink => MemberKind::Symlink(
                String::from_utf8(link).with_context(|| format!("the link {path} is not UTF-8"))?,
            ),
            EntryType::Regular | EntryType::Continuous => {
                let file = pack.add(entry.size, &mut entry.data);
                let file = file.with_context(|| format!("at {path}"))?;
                files.insert(path.clone(), file.clone());
                MemberKind::File(file)
            }
            EntryType::Link => {
                let target = tree_path(&link)?;
                let file = files.get(&target).with_context(|| {
                    format!("{path} is a hard link to {target}, which is dropped or absent")
                })?;
                MemberKind::File(file.clone())
            }
            other => bail!("{path} is of a kind that an image cannot hold ({other:?})"),
        };
        // In an image each hard link is a file of its own, with an index as long as its data.
        if let MemberKind::File(file) = &kind {
            bytes += file.size;
            Limits::PACKAGE.check_bytes(bytes)?;
        }
        let owner = (header.uid()?.try_into()?, header.gid()?.try_into()?);
        let [user, group] = [header.username_bytes(), header.groupname_bytes()]
            .map(|name| String::from_utf8_lossy(name.unwrap_or_default()).into_owned());
        let is_root = owner == (0, 0) && user == "root" && group == "root";
        members.push(Member {
            path,
            kind,
            mode: (header.mode()? & 0o7777) as u16,
            owner,
            owner_names: (!is_root).then_some((user, group)),
            xattrs: entry.xattrs?,
        });
        Ok(())
    })?;
    Ok(Package {
        name,
        control,
        scripts,
        pack: Arc::new(pack.finish()?),
        members,
    })
}

fn tree_path(bytes: &[u8]) -> Result<String> {
    let shown = String::from_utf8_lossy(bytes);
    let name = str::from_utf8(bytes).with_context(|| format!("the path {shown:?} is not UTF-8"))?;
    let parts: Vec<&str> = name
        .split('/')
        .filter(|part| !matches!(*part, "" | "."))
        .collect();
    ensure!(
        !parts.contains(&".."),
        "the path {name:?} leaves the tree; the package is broken or hostile, so remove it from the spec"
    );
    Ok(format!("/{}", parts.join("/")))
}

/// A control field with its continuation lines joined, or nothing.
pub(super) fn field(control: &str, name: &str) -> String {
    let mut lines = control.lines();
    let first = lines.find_map(|line| {
        let (key, value) = line.split_once(':')?;
        key.eq_ignore_ascii_case(name).then_some(value)
    });
    let more = lines.take_while(|line| line.starts_with([' ', '\t']));
    first
        .into_iter()
        .chain(more)
        .collect::<String>()
        .trim()
        .to_owned()
}
