//! From what a node holds and should hold, to the steps between. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use kbuild_store::Blob;
use serde::{Deserialize, Serialize};

use super::item::{Item, Location, Place, Rights};
use super::state::{Ledger, Owned, OwnedDirectory};
use super::survey::{DirectorySite, Site, Survey};
use crate::config::{Effects, Mode, NodePath};
use crate::{Change, ChangeKind};

#[derive(Debug, Default)]
pub struct Plan {
    pub changes: Vec<Change>,
    /// The files being taken over, to be copied before any step.
    pub originals: Vec<(PathBuf, Blob)>,
    /// In the order in which they are taken.
    pub steps: Vec<Step>,
    /// Directories to remove afterwards if they are empty, innermost first.
    pub unneeded: Vec<PathBuf>,
    pub ledger: Ledger,
    /// For each path that really changes, what that sets off.
    pub effects: BTreeMap<NodePath, Effects>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    pub path: PathBuf,
    pub action: Action,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    /// Removes, ahead of the other steps, a file of ours that becomes a directory, or the reverse.
    Clear,
    MakeDirectory,
    SetRights {
        old: Option<Rights>,
        new: Rights,
    },
    Create(Item),
    Replace(Item),
    Remove,
}

pub fn plan(survey: &Survey, is_undoing: bool) -> Result<Plan> {
    let mut planner = Planner {
        survey,
        is_undoing,
        rights: Vec::new(),
        plan: Plan::default(),
        cleared: BTreeSet::new(),
        made: BTreeSet::new(),
        files: BTreeMap::new(),
    };
    for (path, site) in &survey.sites {
        match (&site.wanted, &site.owned) {
            (Some(wanted), _) => planner.hold(path, site, wanted)?,
            (None, Some(owned)) => planner.let_go(path, site, owned)?,
            (None, None) => {}
        }
    }
    for (path, site) in &survey.directory_sites {
        planner.directory(path, site)?;
    }
    planner.finish()
}

struct Planner<'a> {
    survey: &'a Survey,
    is_undoing: bool,
    rights: Vec<(PathBuf, Action)>,
    plan: Plan,
    cleared: BTreeSet<PathBuf>,
    made: BTreeSet<PathBuf>,
    files: BTreeMap<PathBuf, Action>,
}

impl Planner<'_> {
    fn hold(&mut self, path: &Path, site: &Site, wanted: &Item) -> Result<()> {
        let mut original = site.owned.as_ref().and_then(|owned| owned.original.clone());
        let details = self.put(path, site, wanted)?;
        let kind = match (&site.found, &site.owned) {
            (Place::Item(found), None) => {
                let copy = found.content().map(|content| (path.into(), content));
                self.plan.originals.extend(copy);
                original = Some(found.clone());
                Some(ChangeKind::TakeOver)
            }
            (Place::Item(_), Some(_)) => (!details.is_empty()).then_some(ChangeKind::Change),
            _ => Some(ChangeKind::Add),
        };
        if let Some(kind) = kind {
            self.report(site, kind, details);
        }
        let owned = Owned {
            name: site.name.clone(),
            applied: wanted.clone(),
            original,
            effects: site.effects.clone(),
            is_secret: site.is_secret,
        };
        self.plan.ledger.owned.insert(path.into(), owned);
        Ok(())
    }

    fn let_go(&mut self, path: &Path, site: &Site, owned: &Owned) -> Result<()> {
        match (&owned.original, &site.found) {
            (Some(original), _) => {
                let details = self.put(path, site, original)?;
                self.report(site, ChangeKind::Restore, details);
            }
            (None, Place::Item(_)) => {
                self.files.insert(path.into(), Action::Remove);
                self.report(site, ChangeKind::Remove, Vec::new());
            }
            // It is gone, and whatever took its place is not ours.
            (None, _) => {}
        }
        Ok(())
    }

    /// Plans for `item` to be at `path`, and says how what is there differs.
    fn put(&mut self, path: &Path, site: &Site, item: &Item) -> Result<Vec<String>> {
        let name = &site.name;
        match &site.found {
            Place::Item(found) => {
                let differences = found.differences(item);
                if !differences.is_empty() {
                    let action = Action::Replace(item.clone());
                    self.files.insert(path.into(), action);
                }
                return Ok(differences);
            }
            Place::Empty => self.make(name, &site.parent)?,
            Place::Directory => {
                let below = self.survey.below.get(path);
                ensure!(
                    below.is_some_and(|below| below.iter().all(|path| self.is_leaving(path))),
                    "cannot write {name}: a directory is in the way; move it, or use another path"
                );
                self.cleared.insert(path.into());
            }
            Place::Other => bail!("cannot write {name}: a device, pipe or socket is in the way"),
        }
        self.files.insert(path.into(), Action::Create(item.clone()));
        Ok(Vec::new())
    }

    /// Plans for the directory `at` to be there, for the sake of `name`.
    fn make(&mut self, name: &NodePath, at: &Location) -> Result<()> {
        if let Some((obstacle, path)) = (at.obstacle.as_ref()).zip(at.missing.first()) {
            let why = match obstacle {
                Place::Item(Item::Symlink { .. }) => "is another user's symlink; use the real path",
                _ => "is not a directory; move it, or use another path",
            };
            let shown = path.display();
            ensure!(self.is_leaving(path), "cannot write {name}: {shown} {why}");
            self.cleared.insert(path.clone());
        }
        self.made.extend(at.missing.iter().cloned());
        Ok(())
    }

    /// Whether `path` is a file of ours that goes, with nothing to be put back.
    fn is_leaving(&self, path: &Path) -> bool {
        self.survey.sites.get(path).is_some_and(|site| {
            let has_no_original = (site.owned.as_ref()).is_some_and(|o| o.original.is_none());
            has_no_original && site.wanted.is_none() && matches!(site.found, Place::Item(_))
        })
    }

    fn report(&mut self, site: &Site, kind: ChangeKind, details: Vec<String>) {
        let owned = site.owned.as_ref();
        let is_drift = owned.map(|owned| &owned.applied) == site.wanted.as_ref();
        let new = site.wanted.as_ref().map(|_| &site.effects);
        let old = owned.map(|owned| &owned.effects);
        let is_touched = !details.is_empty() || !matches!(site.found, Place::Item(_));
        if is_touched || kind == ChangeKind::Remove {
            self.set_off(&site.name, old, new);
        }
        self.note(&site.name, kind, details, is_drift);
    }

    fn note(&mut self, name: &NodePath, kind: ChangeKind, details: Vec<String>, is_drift: bool) {
        self.plan.changes.push(Change {
            path: name.to_string(),
            kind,
            details,
            is_drift,
            old_text: None,
            unit: None,
        });
    }

    /// Undoing a change sets off whatever making it did.
    fn set_off(&mut self, name: &NodePath, old: Option<&Effects>, new: Option<&Effects>) {
        let all = self.plan.effects.entry(name.clone()).or_default();
        for effects in old
            .filter(|_| new.is_none() || self.is_undoing)
            .into_iter()
            .chain(new)
        {
            all.restart.extend(effects.restart.iter().cloned());
            all.reload.extend(effects.reload.iter().cloned());
            all.drain |= effects.drain;
        }
    }

    fn directory(&mut self, path: &Path, site: &DirectorySite) -> Result<()> {
        let (wanted, owned, old) = (site.wanted.as_ref(), site.owned.as_ref(), site.found);
        let original = owned.map_or(old, |owned| owned.original);
        let Some(entry) = wanted.or(owned) else {
            return Ok(());
        };
        let new = match wanted {
            Some(wanted) => {
                self.make(&wanted.name, &site.location)?;
                let held = OwnedDirectory {
                    original,
                    ..wanted.clone()
                };
                self.plan.ledger.owned_directories.insert(path.into(), held);
                Some(wanted.applied)
            }
            None if old.is_none() => return Ok(()),
            // One that the agent made may stay as a parent.
            None if original.is_none() && self.is_parent(path) => Some(Rights {
                mode: Mode::from_bits(0o755),
                ids: self.survey.own_ids,
            }),
            None => original.filter(|_| !path.ancestors().any(|p| self.cleared.contains(p))),
        };
        let details = old.zip(new).map(|(old, new)| old.differences(new));
        let details = details.unwrap_or_default();
        let kind = match (wanted, owned, old, new) {
            (_, _, None, _) => ChangeKind::Add,
            (_, _, _, None) => ChangeKind::Remove,
            (None, ..) => ChangeKind::Restore,
            (_, None, ..) => ChangeKind::TakeOver,
            _ if details.is_empty() => return Ok(()),
            _ => ChangeKind::Change,
        };
        if old != new {
            let action = new.map(|new| (path.into(), Action::SetRights { old, new }));
            self.rights.extend(action);
            self.set_off(
                &entry.name,
                owned.map(|o| &o.effects),
                wanted.map(|w| &w.effects),
            );
        }
        let is_drift = owned.map(|owned| owned.applied) == wanted.map(|wanted| wanted.applied);
        self.note(&entry.name, kind, details, is_drift);
        Ok(())
    }

    fn is_parent(&self, path: &Path) -> bool {
        let directories = self.survey.directory_sites.iter();
        let directories = directories.filter_map(|(at, site)| site.wanted.as_ref().map(|_| at));
        let mut all = self.plan.ledger.owned.keys().chain(directories);
        all.any(|other| other != path && other.starts_with(path))
    }

    fn finish(self) -> Result<Plan> {
        let mut plan = self.plan;
        if let Some(path) = (self.made.iter()).find(|path| plan.ledger.owned.contains_key(*path)) {
            bail!("{} is wanted as a file and as a directory", path.display());
        }
        let is_cleared = |path: &Path| path.ancestors().any(|path| self.cleared.contains(path));
        let files = self.files.into_iter();
        let files =
            files.filter(|(path, action)| !(matches!(action, Action::Remove) && is_cleared(path)));
        let clears = (self.cleared.iter()).map(|path| (path.clone(), Action::Clear));
        let makes = (self.made.iter()).map(|path| (path.clone(), Action::MakeDirectory));
        let steps = clears.chain(makes).chain(self.rights).chain(files);
        plan.steps = steps.map(|(path, action)| Step { path, action }).collect();

        let owned = plan.ledger.owned.keys();
        let mut needed: BTreeSet<&Path> = owned.flat_map(|path| path.ancestors().skip(1)).collect();
        needed.extend(
            plan.ledger
                .owned_directories
                .keys()
                .flat_map(|path| path.ancestors()),
        );
        let ours = self.survey.directories.union(&self.made).cloned();
        let (kept, unneeded): (BTreeSet<_>, _) = ours.partition(|path| needed.contains(&**path));
        plan.ledger.directories = kept;
        plan.unneeded = unneeded.into_iter().rev().collect();
        Ok(plan)
    }
}
