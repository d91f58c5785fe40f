//! Finds the spec and reads it.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use serde_json::json;

use super::{Context, Exit, output};
use crate::cluster::Cluster;
use crate::remote::Places;
use crate::secrets::Access;
use crate::spec::{self, Diagnostic, FILE_NAME, Folder, Severity};
use crate::words::count;

pub struct Project {
    /// The spec's folder, as an absolute path. The lock is kept there.
    pub dir: PathBuf,
    /// As `-f` gave it, or else relative to the current folder.
    pub spec_path: PathBuf,
    pub cluster: Cluster,
    /// The secrets, pinned host keys and private keys: inside `kbuild try run`, the trial's.
    pub places: Places,
}

impl Project {
    /// Reads the spec that `-f` names, or the nearest one, and prints what is wrong with it.
    pub fn load(context: &Context) -> Result<Self> {
        Ok(Self::load_with_warnings(context)?.0)
    }

    /// For a command that works without a spec, too.
    pub fn load_if_any(context: &Context) -> Result<Option<Self>> {
        let has_spec = named_path(context).is_some() || nearest().is_ok();
        has_spec.then(|| Self::load(context)).transpose()
    }

    /// Also returns the warnings that it printed.
    pub fn load_with_warnings(context: &Context) -> Result<(Self, Vec<Diagnostic>)> {
        Self::load_as(context, surrounding_trial()?.as_deref(), false)
    }

    /// For a command that reads the spec again and again. It prints nothing, and fails with the first mistake.
    pub fn load_quietly(context: &Context) -> Result<Self> {
        Ok(Self::load_as(context, surrounding_trial()?.as_deref(), true)?.0)
    }

    /// As the trial kept in `trial`, an absolute path, sees it, and not the real cluster.
    pub fn load_in(context: &Context, trial: &Path) -> Result<Self> {
        Ok(Self::load_as(context, Some(trial), false)?.0)
    }

    fn load_as(
        context: &Context,
        trial: Option<&Path>,
        is_quiet: bool,
    ) -> Result<(Self, Vec<Diagnostic>)> {
        let spec_path = named_path(context).map_or_else(nearest, Ok)?;
        // A pipe that `-f` names has somebody to feed it.
        if named_path(context).is_none() && spec_path.metadata().is_ok_and(|it| !it.is_file()) {
            let message = format!(
                "{} is not a regular file; replace it with the spec",
                spec_path.display()
            );
            return Err(Exit::WrongCall(message).into());
        }
        let bytes = read(&spec_path)?;
        let mut folder = Folder::new(folder_of(&spec_path))?;
        trial.inspect(|it| folder.enter_trial(it));
        let checked = spec::parse(&spec_path.to_string_lossy(), &bytes, &folder);
        let mut errors = (checked.diagnostics.iter()).filter(|it| it.severity == Severity::Error);
        if !is_quiet {
            print(&checked.diagnostics);
        } else if let Some(it) = errors.next() {
            anyhow::bail!("{}:{}: {}; {}", it.file, it.line, it.cause, it.remedy);
        }
        let Some(mut cluster) = checked.value else {
            if context.globals.json {
                // A failure to print must not hide this one.
                let _ =
                    output::json(&json!({ "valid": false, "diagnostics": checked.diagnostics }));
            }
            output::note(&format!(
                "{} has {}",
                spec_path.display(),
                count(errors.count(), "error")
            ));
            return Err(Exit::InvalidSpec.into());
        };
        let dir = folder.dir().to_owned();
        // A damaged lock is reported by the commands that need it.
        if cluster.stock_pools().next().is_some()
            && let Ok(Some(lock)) = crate::lock::read(&dir)
        {
            lock.pin_pools(&mut cluster);
        }
        let mut project = Self {
            places: context.places(&dir),
            dir,
            spec_path,
            cluster,
        };
        if let Some(trial) = trial {
            project.enter_trial(trial)?;
        }
        Ok((project, checked.diagnostics))
    }

    fn enter_trial(&mut self, trial: &Path) -> Result<()> {
        self.places.enter_trial(trial, &mut self.cluster);
        (self.cluster.pull.as_mut()).map_or(Ok(()), |pull| crate::trial::divert(pull, trial))
    }

    /// The way to the secrets.
    pub fn access(&self) -> Access<'_> {
        self.places.access(&self.cluster)
    }
}

/// The folder of the trial whose `try run` this is inside.
fn surrounding_trial() -> Result<Option<PathBuf>> {
    let name = Places::TRIAL_VARIABLE;
    let Some(trial) = std::env::var_os(name).filter(|it| !it.is_empty()) else {
        return Ok(None);
    };
    if !Path::new(&trial).is_dir() {
        let trial = trial.display();
        let message = format!("{name} names {trial}, where there is no trial; unset it");
        return Err(Exit::WrongCall(message).into());
    }
    Ok(Some(std::path::absolute(trial)?))
}

/// The spec that `-f` names, itself or by its folder.
pub fn named_path(context: &Context) -> Option<PathBuf> {
    let path = context.globals.file.clone()?;
    Some(if path.is_dir() {
        path.join(FILE_NAME)
    } else {
        path
    })
}

pub fn folder_of(spec_path: &Path) -> &Path {
    let parent = spec_path.parent().filter(|dir| !dir.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

pub fn nearest() -> Result<PathBuf> {
    let here = std::env::current_dir().context("cannot tell which folder this is")?;
    // A broken link counts as a spec, so that another cluster's is never taken in its place.
    let holds_spec = |dir: &Path| dir.join(FILE_NAME).symlink_metadata().is_ok();
    let levels = here.ancestors().position(holds_spec).ok_or_else(|| {
        Exit::WrongCall(format!(
            "there is no {FILE_NAME} in {} or above it; write one with `kbuild init`, or name one with -f",
            here.display()
        ))
    })?;
    Ok(std::iter::repeat_n("..", levels)
        .chain([FILE_NAME])
        .collect())
}

fn read(path: &Path) -> Result<Vec<u8>, Exit> {
    let mut bytes = Vec::new();
    let enough_to_refuse = spec::SIZE_LIMIT as u64 + 1;
    match File::open(path).and_then(|file| file.take(enough_to_refuse).read_to_end(&mut bytes)) {
        Ok(_) => Ok(bytes),
        Err(error) => Err(Exit::WrongCall(format!(
            "cannot read the spec {}: {error}; check its path and permissions",
            path.display()
        ))),
    }
}

fn print(diagnostics: &[Diagnostic]) {
    const MOST: usize = 200;
    let in_colour = output::wants_colour(&io::stderr());
    for diagnostic in diagnostics.iter().take(MOST) {
        output::note(&format!("{}\n", diagnostic.render(in_colour)));
    }
    if diagnostics.len() > MOST {
        let more = diagnostics.len() - MOST;
        output::note(&format!(
            "and {more} more, which `kbuild validate --json` lists"
        ));
    }
}
