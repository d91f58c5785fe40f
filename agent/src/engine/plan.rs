//! From what a node holds and should hold, to the steps between. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use kbuild_store::Blob;
use serde::{Deserialize, Serialize};

use super::item::{Item, Place};
use super::state::{Ledger, Owned};
use super::survey::{Site, Survey};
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
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    pub path: PathBuf,
    pub action: Action,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    /// Removes, ahead of the other steps, a file of ours that becomes a directory, or the reverse.
    Clear,
    MakeDirectory,
    Create(Item),
    Replace(Item),
    Remove,
}

pub fn plan(survey: &Survey) -> Result<Plan> {
    let mut planner = Planner {
        survey,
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
    planner.finish()
}

struct Planner<'a> {
    survey: &'a Survey,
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
            Place::Empty => self.make_parents(site)?,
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

    fn make_parents(&mut self, site: &Site) -> Result<()> {
        if let Some((obstacle, path)) =
            (site.parent.obstacle.as_ref()).zip(site.parent.missing.first())
        {
            let why = match obstacle {
                Place::Item(Item::Symlink { .. }) => "is another user's symlink; use the real path",
                _ => "is not a directory; move it, or use another path",
            };
            let (name, shown) = (&site.name, path.display());
            ensure!(self.is_leaving(path), "cannot write {name}: {shown} {why}");
            self.cleared.insert(path.clone());
        }
        self.made.extend(site.parent.missing.iter().cloned());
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
        let applied = site.owned.as_ref().map(|owned| &owned.applied);
        self.plan.changes.push(Change {
            path: site.name.to_string(),
            kind,
            details,
            is_drift: applied == site.wanted.as_ref(),
            old_text: None,
            unit: None,
        });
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
        let steps = clears.chain(makes).chain(files);
        plan.steps = steps.map(|(path, action)| Step { path, action }).collect();

        let owned = plan.ledger.owned.keys();
        let needed: BTreeSet<&Path> = owned.flat_map(|path| path.ancestors().skip(1)).collect();
        let ours = self.survey.directories.union(&self.made).cloned();
        let (kept, unneeded): (BTreeSet<_>, _) = ours.partition(|path| needed.contains(&**path));
        plan.ledger.directories = kept;
        plan.unneeded = unneeded.into_iter().rev().collect();
        Ok(plan)
    }
}
