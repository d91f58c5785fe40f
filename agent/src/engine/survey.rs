//! Reads from the node all that planning needs to know. Writes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::Blob;

use super::accounts::Accounts;
use super::item::{Ids, Item, Location, Place};
use super::root::Root;
use super::state::{Ledger, Owned, StateDirectory};
use crate::config::{Config, NodePath};

/// Every path that the config or the ledger names, resolved.
#[derive(Default)]
pub struct Survey {
    pub sites: BTreeMap<PathBuf, Site>,
    /// The directories that the agent made.
    pub directories: BTreeSet<PathBuf>,
    /// For each of those that stands where a file is wanted: all that is below it.
    pub below: BTreeMap<PathBuf, Vec<PathBuf>>,
}

pub struct Site {
    pub name: NodePath,
    pub parent: Location,
    pub found: Place,
    pub wanted: Option<Item>,
    pub owned: Option<Owned>,
}

/// What to do about an owner that the node does not know.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UnknownOwners {
    Refuse,
    /// Use the numbers that the file last had: early in a boot, users may not be made yet.
    AsBefore,
}

pub fn survey(
    directory: &StateDirectory,
    ledger: &Ledger,
    config: &Config,
    unknown_owners: UnknownOwners,
) -> Result<Survey> {
    let root = directory.root;
    let mut surveyor = Surveyor {
        root,
        parents: BTreeMap::new(),
        survey: Survey::default(),
    };
    for (path, owned) in &ledger.owned {
        surveyor.site(path, &owned.name)?.1.owned = Some(owned.clone());
    }
    let [mut users, mut groups] = Accounts::users_and_groups(root, config);
    for (name, entry) in &config.layer().entries {
        let Some((bytes, file)) = entry.content().filter(|_| entry.splices().is_empty()) else {
            bail!("this agent cannot write {name}")
        };
        let (path, site) = surveyor.site(Path::new(name.as_str()), name)?;
        ensure!(
            !path.starts_with(&directory.path) && !directory.path.starts_with(&path),
            "cannot write {name}: the agent keeps its own state there"
        );
        if site.wanted.is_some() {
            let other = &site.name;
            bail!("{other} and {name} are one file on this host; declare only one of them");
        }
        let ids = users.id(&file.owner).and_then(|uid| {
            let gid = groups.id(&file.group)?;
            Ok(Ids { uid, gid })
        });
        let ids = match (ids, &site.owned) {
            (Err(_), Some(owned)) if unknown_owners == UnknownOwners::AsBefore => {
                owned.applied.ids()
            }
            (ids, _) => ids.with_context(|| format!("cannot write {name}"))?,
        };
        let content = Blob::of(bytes);
        site.name = name.clone();
        site.wanted = Some(Item::file(content, file.mode, ids));
        if site.found == Place::Directory && ledger.directories.contains(&path) {
            let below = descendants(root, &path, &ledger.directories)?;
            surveyor.survey.below.insert(path, below);
        }
    }
    surveyor.survey.directories = ledger.directories.clone();
    Ok(surveyor.survey)
}

struct Surveyor<'a> {
    root: &'a Root,
    parents: BTreeMap<PathBuf, Location>,
    survey: Survey,
}

impl Surveyor<'_> {
    fn site(&mut self, path: &Path, name: &NodePath) -> Result<(PathBuf, &mut Site)> {
        use std::collections::btree_map::Entry::{Occupied, Vacant};

        let cannot = || format!("cannot look at {name}");
        let (parent, last) = path.parent().zip(path.file_name()).with_context(cannot)?;
        let parent = match self.parents.entry(parent.into()) {
            Occupied(known) => known.into_mut(),
            Vacant(new) => new.insert(self.root.locate(parent).with_context(cannot)?),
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
