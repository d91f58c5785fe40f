//! Takes a plan's steps so that all of them happen or none, whenever the power fails.
//!
//! 1. The journal, which lists the steps, is written.
//! 2. Each new file is written beside its place, and each file to be replaced gets a second name.
//! 3. The new files are renamed into place, and the files that go are renamed aside.
//! 4. The state is replaced, with the journal's serial. This is the commit.
//! 5. The old files and the journal are removed.
//!
//! A journal that is found before 4 is undone; after 4, finished. Both may be cut short and
//! repeated, and both only rename and remove, so they work on a full disk.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::item::{Item, Place};
use super::plan::{Action, Step};
use super::root::Root;
use super::state::{State, StateDirectory, VERSION};
use super::survey::Contents;
use crate::config::RESERVED_PREFIX;

const NAME: &str = "journal.json";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Journal {
    version: u32,
    serial: u64,
    steps: Vec<Step>,
    unneeded: Vec<PathBuf>,
}

/// A step with the temporary names that it may use.
struct Move<'a> {
    path: &'a Path,
    action: &'a Action,
    new: PathBuf,
    old: PathBuf,
}

impl Journal {
    pub fn new(serial: u64, steps: Vec<Step>, unneeded: Vec<PathBuf>) -> Self {
        Self {
            version: VERSION,
            serial,
            steps,
            unneeded,
        }
    }

    pub fn load(directory: &StateDirectory) -> Result<Option<Self>> {
        directory.load(NAME)
    }

    pub fn is_committed(&self, state: &State) -> bool {
        state.serial == self.serial
    }

    /// Goes as far as the commit. Whether that works or not, [`Self::settle`] comes next.
    pub fn run(&self, directory: &StateDirectory, contents: &Contents, next: &State) -> Result<()> {
        let root = directory.root;
        directory.save(NAME, self)?;
        // A name that is used again must be seen to be free first.
        let (clears, others): (Vec<_>, Vec<_>) =
            (self.moves()).partition(|step| matches!(step.action, Action::Clear));
        for steps in [clears, others].iter().filter(|steps| !steps.is_empty()) {
            for step in steps {
                let staged = step.stage(directory, contents);
                staged.with_context(|| step.cannot("write"))?;
            }
            self.sync(root)?;
        }
        for step in self.moves() {
            step.switch(root).with_context(|| step.cannot("change"))?;
        }
        self.sync(root)?;
        directory.commit(next)
    }

    /// Leaves the node wholly at `state`, which is the one on disk.
    pub fn settle(&self, directory: &StateDirectory, state: &State) -> Result<()> {
        let root = directory.root;
        if self.is_committed(state) {
            // The commit must be durable before the way back is given up.
            root.sync(&directory.path)?;
            for step in self.moves() {
                let removed = root.remove(&step.old);
                removed.with_context(|| step.cannot("remove the old copy of"))?;
            }
            self.sync(root)?;
            for path in &self.unneeded {
                (root.remove_if_empty_directory(path))
                    .and_then(|()| root.sync(path.parent().unwrap_or(path)))
                    .with_context(|| format!("cannot remove {}", path.display()))?;
            }
        } else {
            for step in self.moves().rev() {
                step.undo(root).with_context(|| step.cannot("put back"))?;
            }
            self.sync(root)?;
        }
        directory.collect_garbage(state)?;
        root.remove(&directory.path.join(NAME))?;
        Ok(root.sync(&directory.path)?)
    }

    fn moves(&self) -> impl DoubleEndedIterator<Item = Move<'_>> {
        self.steps.iter().enumerate().map(|(index, step)| {
            let stem = format!("{RESERVED_PREFIX}{}-{index}", self.serial);
            Move {
                path: &step.path,
                action: &step.action,
                new: step.path.with_file_name(format!("{stem}.new")),
                old: step.path.with_file_name(format!("{stem}.old")),
            }
        })
    }

    fn sync(&self, root: &Root) -> Result<()> {
        let parents: BTreeSet<_> = self.steps.iter().filter_map(|s| s.path.parent()).collect();
        parents.into_iter().try_for_each(|path| {
            let synced = root.sync(path);
            synced.with_context(|| format!("cannot write {}", path.display()))
        })
    }
}

impl Move<'_> {
    fn stage(&self, directory: &StateDirectory, contents: &Contents) -> Result<()> {
        let root = directory.root;
        match self.action {
            Action::Clear => root.rename(self.path, &self.old)?,
            Action::MakeDirectory => root.make_directory(self.path, 0o755)?,
            Action::Create(item) | Action::Replace(item) => {
                root.create(&self.new, item, &mut source(item, directory, contents)?)?;
                if matches!(self.action, Action::Replace(_)) {
                    root.link(self.path, &self.old)?;
                }
            }
            Action::SetRights { new, .. } => root.set_rights(self.path, *new)?,
            Action::Remove => {}
        }
        Ok(())
    }

    fn switch(&self, root: &Root) -> io::Result<()> {
        match self.action {
            Action::Clear | Action::MakeDirectory | Action::SetRights { .. } => Ok(()),
            Action::Create(_) | Action::Replace(_) => root.rename(&self.new, self.path),
            Action::Remove => root.rename(self.path, &self.old),
        }
    }

    fn undo(&self, root: &Root) -> io::Result<()> {
        match self.action {
            Action::MakeDirectory => return root.remove_if_empty_directory(self.path),
            Action::SetRights { old, .. } => {
                return match (*old, root.rights(self.path)?) {
                    (Some(old), Some(found)) if old != found => root.set_rights(self.path, old),
                    _ => Ok(()),
                };
            }
            // Since a crash, someone else may have put a file of their own there.
            Action::Create(item) => {
                if matches!(root.place(self.path)?, Place::Item(found) if found.digest() == item.digest())
                {
                    root.remove(self.path)?;
                }
            }
            // While the new file waits beside its place, the old one has not left it.
            Action::Replace(_) if root.exists(&self.new)? => root.remove(&self.old)?,
            Action::Clear | Action::Replace(_) | Action::Remove => {
                if root.exists(&self.old)? {
                    root.rename(&self.old, self.path)?;
                    // Renaming one name of a file over another does nothing.
                    root.remove(&self.old)?;
                }
            }
        }
        root.remove(&self.new)
    }

    fn cannot(&self, verb: &str) -> String {
        format!("cannot {verb} {}", self.path.display())
    }
}

fn source<'a>(
    item: &Item,
    directory: &StateDirectory,
    contents: &'a Contents,
) -> Result<Box<dyn Read + 'a>> {
    let Some(digest) = item.digest() else {
        return Ok(Box::new(io::empty()));
    };
    if let Some(bytes) = contents.get(&digest) {
        return Ok(Box::new(&**bytes));
    }
    let path = directory.object(&digest);
    let copy = directory.root.open_file(&path);
    Ok(Box::new(copy.with_context(|| {
        format!("cannot read its copy, {}", path.display())
    })?))
}
