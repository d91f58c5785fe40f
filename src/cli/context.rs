//! The options that every command takes, and what follows from them and the environment.

use std::env;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use anyhow::{Context as _, Result, ensure};
use kbuild_cache::bucket::Location;
use kbuild_cache::keys::SigningKey;
use kbuild_cache::shared::Trust;
use kbuild_store::{Graph, Progress, Store};

use super::progress::Reporter;
use super::project::Project;
use crate::cache::{self, Supply};
use crate::remote::Places;

pub const SIGNING_KEY_VARIABLE: &str = "KBUILD_SIGNING_KEY_FILE";

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Globals {
    /// The spec, or its folder [default: the nearest kbuild.toml]
    #[arg(short, long, global = true, value_name = "FILE", env = "KBUILD_FILE")]
    pub file: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Download nothing
    #[arg(long, global = true)]
    pub offline: bool,
    /// Fail rather than change kbuild.lock
    #[arg(long, global = true)]
    pub locked: bool,
    /// Answer yes to every question
    #[arg(short, long, global = true)]
    pub yes: bool,
    /// Say what is being done, and why
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    pub verbose: u8,
}

pub struct Context {
    pub globals: Globals,
    reporter: Arc<Reporter>,
    trust: OnceLock<Arc<Trust>>,
}

impl Context {
    pub fn new(globals: Globals) -> Self {
        let reporter = Arc::new(Reporter::new(globals.verbose > 0));
        Self {
            globals,
            reporter,
            trust: OnceLock::new(),
        }
    }

    pub fn progress(&self) -> &dyn Progress {
        &*self.reporter
    }

    pub fn shared_progress(&self) -> Arc<dyn Progress> {
        self.reporter.clone()
    }

    /// For bars of a command's own, which warnings then do not tear.
    pub fn bars(&self) -> &indicatif::MultiProgress {
        self.reporter.bars()
    }

    pub fn graph(&self) -> Result<Graph> {
        self.graph_at(&store_root()?)
    }

    pub fn graph_at(&self, store: &Path) -> Result<Graph> {
        let graph = Graph::new(Store::open(store)?, self.reporter.clone());
        Ok(match self.trust()? {
            trust if trust.own().is_some() => graph.signed_by(trust.clone()),
            _ => graph,
        })
    }

    /// Until [`Self::trust_for`], of this run's own signing key alone.
    pub fn trust(&self) -> Result<&Arc<Trust>> {
        if let Some(trust) = self.trust.get() {
            return Ok(trust);
        }
        let what = "a key from `kbuild cache keygen`";
        let own = key_from(SIGNING_KEY_VARIABLE, what, |file| {
            SigningKey::from_pem(&String::from_utf8_lossy(file))
        })?;
        Ok(self.trust.get_or_init(|| Trust::new(own).into()))
    }

    pub fn trust_for(&self, project: &Project) -> Result<&Arc<Trust>> {
        let keys = project.cluster.cache.trusted_keys.iter();
        // `validate` warns of those that are no keys.
        self.trust()?.extend(keys.flat_map(|key| key.parse()));
        self.trust()
    }

    /// The spec's cache, if this run may reach it.
    pub fn cache_location(&self, project: &Project) -> Result<Option<Location>> {
        let location = cache::location(&project.cluster, &project.dir)?;
        Ok(location.filter(|at| !self.globals.offline || matches!(at, Location::Folder(_))))
    }

    pub fn supply<'a>(&'a self, project: &'a Project, graph: &'a Graph) -> Result<Supply<'a>> {
        let location = self.cache_location(project).unwrap_or_else(|error| {
            self.progress()
                .warn(&format!("{error:#}; going on without a cache"));
            None
        });
        let explained_by = (self.globals.verbose > 0).then_some(project.cluster.name.as_str());
        Ok(Supply::new(
            graph,
            self.trust_for(project)?,
            location,
            explained_by,
        ))
    }

    /// Where this user keeps the real cluster whose spec is in `dir`.
    pub fn places(&self, dir: &Path) -> Places {
        let key_file = path_from(
            "KBUILD_KEY_FILE",
            "XDG_CONFIG_HOME",
            ".config",
            "kbuild/key.txt",
        );
        Places {
            reaches_cloud: !self.globals.offline,
            ..Places::new(dir, store_root().ok(), key_file.ok())
        }
    }
}

static IS_CAUGHT: AtomicBool = AtomicBool::new(false);
static HAS_COME: AtomicBool = AtomicBool::new(false);

/// While this lives, a first Ctrl-C is for the command to notice, and does not end kbuild.
pub struct Interrupt(());

impl Interrupt {
    pub fn catch() -> Self {
        IS_CAUGHT.store(true, SeqCst);
        Self(())
    }

    pub fn has_come(&self) -> bool {
        HAS_COME.load(SeqCst)
    }

    /// For the signal's handler: whether a command takes this one.
    pub fn deliver() -> bool {
        IS_CAUGHT.load(SeqCst) && !HAS_COME.swap(true, SeqCst)
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        IS_CAUGHT.store(false, SeqCst);
    }
}

/// The private key in the file that `variable` names, if it is set. `what` says which key is meant.
pub fn key_from<T>(
    variable: &str,
    what: &str,
    parse: impl FnOnce(&[u8]) -> Result<T>,
) -> Result<Option<T>> {
    let Some(path) = env::var_os(variable).filter(|path| !path.is_empty()) else {
        return Ok(None);
    };
    // A key given in place of its file's name must not reach a log.
    let is_key = path.to_string_lossy().contains("PRIVATE KEY");
    ensure!(
        !is_key,
        "{variable} holds a key; write that to a file, and name the file"
    );
    let read = || {
        let mut bytes = Vec::new();
        File::open(&path)?.take(1 << 16).read_to_end(&mut bytes)?;
        parse(&bytes).map(Some)
    };
    read().with_context(|| format!("{variable} must name {what}, and names {}", path.display()))
}

pub fn store_root() -> Result<PathBuf> {
    path_from("KBUILD_STORE", "XDG_CACHE_HOME", ".cache", "kbuild")
}

pub fn path_from(variable: &str, xdg_variable: &str, in_home: &str, name: &str) -> Result<PathBuf> {
    let read = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    read(variable)
        .or_else(|| Some(read(xdg_variable)?.join(name)))
        .or_else(|| Some(env::home_dir()?.join(in_home).join(name)))
        .with_context(|| format!("this user has no home directory; set {variable}"))
}
