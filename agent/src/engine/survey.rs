//! Reads from the node all that planning needs to know. Writes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::{Blob, Digest};

use super::accounts::Owners;
use super::item::{Ids, Item, Location, Place, Rights};
use super::root::Root;
use super::secrets::{self, Secrets};
use super::state::{Ledger, Owned, OwnedDirectory, StateDirectory};
use crate::config::{Access, Effects, Entry, Kind, NodePath};

/// The bytes of the files that are wanted, secrets included.
pub type Contents = BTreeMap<Digest, Arc<[u8]>>;

/// Every path that the config or the ledger names, resolved.
#[derive(Default)]
pub struct Survey {
    pub sites: BTreeMap<PathBuf, Site>,
    pub directory_sites: BTreeMap<PathBuf, DirectorySite>,
    /// The directories that the agent made.
    pub directories: BTreeSet<PathBuf>,
    /// For each of those that stands where a file is wanted: all that is below it.
    pub below: BTreeMap<PathBuf, Vec<PathBuf>>,
    pub contents: Contents,
    pub own_ids: Ids,
}

pub struct Site {
    pub name: NodePath,
    pub parent: Location,
    pub found: Place,
    pub wanted: Option<Item>,
    pub owned: Option<Owned>,
    /// Those of what is wanted.
    pub effects: Effects,
    /// It is to have, has or had a secret in it.
    pub is_secret: bool,
}

#[derive(Default)]
pub struct DirectorySite {
    pub location: Location,
    pub found: Option<Rights>,
    /// With no original yet.
    pub wanted: Option<OwnedDirectory>,
    pub owned: Option<OwnedDirectory>,
}

pub fn survey(
    directory: &StateDirectory,
    ledger: &Ledger,
    owners: &Owners,
    secrets: &Secrets,
) -> Result<Survey> {
    let (root, entries) = (directory.root, &owners.layer.entries);
    let is_leaving = |owned: &Owned| {
        let kind = entries.get(&owned.name).map(|entry| &entry.kind);
        owned.original.is_none() && matches!(kind, None | Some(Kind::Directory(_)))
    };
    let leaving = ledger.owned.iter().filter(|(_, owned)| is_leaving(owned));
    let mut surveyor = Surveyor {
        root,
        state: &directory.path,
        owners,
        secrets,
        leaving: leaving.map(|(path, _)| path.clone()).collect(),
        parents: BTreeMap::new(),
        survey: Survey {
            directories: ledger.directories.clone(),
            own_ids: root.own_ids,
            ..Survey::default()
        },
    };
    for (path, owned) in &ledger.owned {
        let (_, site) = surveyor.site(path, &owned.name)?;
        (site.owned, site.is_secret) = (Some(owned.clone()), owned.is_secret);
    }
    for (path, owned) in &ledger.owned_directories {
        let site = DirectorySite {
            found: root.rights(path)?,
            owned: Some(owned.clone()),
            ..DirectorySite::default()
        };
        surveyor.survey.directory_sites.insert(path.clone(), site);
    }
    for (name, entry) in entries {
        let wanted = surveyor.want(name, entry);
        wanted.with_context(|| format!("cannot write {name}"))?;
    }
    Ok(surveyor.survey)
}

struct Surveyor<'a> {
    root: &'a Root,
    state: &'a Path,
    owners: &'a Owners<'a>,
    secrets: &'a Secrets,
    /// Our files and links that go. Nothing may be written through such a link.
    leaving: BTreeSet<PathBuf>,
    parents: BTreeMap<PathBuf, Location>,
    survey: Survey,
}

const OWN_STATE: &str = "the agent keeps its own state there";

impl Surveyor<'_> {
    fn want(&mut self, name: &NodePath, entry: &Entry) -> Result<()> {
        let (root, state, owners) = (self.root, self.state, self.owners);
        let (path, site) = match &entry.kind {
            Kind::Directory(access) => return self.want_directory(name, access, &entry.effects),
            Kind::Symlink { target } => {
                let (path, site) = self.free_site(name)?;
                let (target, ids) = (target.into(), owners.own);
                site.wanted = Some(Item::Symlink { target, ids });
                (path, site)
            }
            Kind::File {
                content,
                secrets,
                access,
            } => {
                // With a value lacking, it gets a hash that no file has.
                let mut blob = Blob::of(format!("{name} {secrets:?}").as_bytes());
                if let Some(bytes) = secrets::splice(content, secrets, self.secrets) {
                    blob = Blob::of(&bytes);
                    self.survey.contents.insert(blob.digest, bytes);
                }
                let (path, site) = self.free_site(name)?;
                let before = site.owned.as_ref().map(|owned| owned.applied.ids());
                site.wanted = Some(Item::file(blob, access.mode, owners.ids(access, before)?));
                site.is_secret |= !secrets.is_empty();
                (path, site)
            }
        };
        ensure!(
            !path.starts_with(state) && !state.starts_with(&path),
            OWN_STATE
        );
        (site.name, site.effects) = (name.clone(), entry.effects.clone());
        if site.found == Place::Directory && self.survey.directories.contains(&path) {
            let below = descendants(root, &path, &self.survey.directories)?;
            self.survey.below.insert(path, below);
        }
        Ok(())
    }

    fn free_site(&mut self, name: &NodePath) -> Result<(PathBuf, &mut Site)> {
        let (path, site) = self.site(Path::new(name.as_str()), name)?;
        if site.wanted.is_some() {
            let other = &site.name;
            bail!("{other} and {name} are one file on this host; declare only one of them");
        }
        Ok((path, site))
    }

    fn want_directory(
        &mut self,
        name: &NodePath,
        access: &Access,
        effects: &Effects,
    ) -> Result<()> {
        let location = (self.root).locate_around(Path::new(name.as_str()), &self.leaving)?;
        ensure!(!location.path.starts_with(self.state), OWN_STATE);
        let sites = &mut self.survey.directory_sites;
        let site = sites.entry(location.path.clone()).or_default();
        if let Some(OwnedDirectory { name: other, .. }) = &site.wanted {
            bail!("{other} and {name} are one directory on this host; declare only one of them");
        }
        let before = site.owned.as_ref().map(|owned| owned.applied.ids);
        let (mode, ids) = (access.mode, self.owners.ids(access, before)?);
        site.wanted = Some(OwnedDirectory {
            name: name.clone(),
            applied: Rights { mode, ids },
            original: None,
            effects: effects.clone(),
        });
        site.found = self.root.rights(&location.path)?;
        site.location = location;
        Ok(())
    }

    fn site(&mut self, path: &Path, name: &NodePath) -> Result<(PathBuf, &mut Site)> {
        use std::collections::btree_map::Entry::{Occupied, Vacant};

        let cannot = || format!("cannot look at {name}");
        let (parent, last) = path.parent().zip(path.file_name()).with_context(cannot)?;
        let parent = match self.parents.entry(parent.into()) {
            Occupied(known) => known.into_mut(),
            Vacant(new) => {
                new.insert((self.root.locate_around(parent, &self.leaving)).with_context(cannot)?)
            }
        };
        let path = parent.path.join(last);
        let site = match self.survey.sites.entry(path.clone()) {
            Occupied(known) => known.into_mut(),
            Vacant(new) => new.insert(Site {
                name: name.clone(),
                parent: parent.clone(),
                found: self.root.place(&path).with_context(cannot)?,
                wanted: None,
                owned: None,
                effects: Effects::default(),
                is_secret: false,
            }),
        };
        Ok((path, site))
    }
}

/// Goes down only into the directories that are `ours`.
fn descendants(root: &Root, path: &Path, ours: &BTreeSet<PathBuf>) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for child in root.list(path)? {
        if ours.contains(&child) && root.place(&child)? == Place::Directory {
            found.extend(descendants(root, &child, ours)?);
        } else {
            found.push(child);
        }
    }
    Ok(found)
}
