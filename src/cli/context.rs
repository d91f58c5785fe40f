//! The options that every command takes, and what follows from them and the environment.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Context as _, Result};
use kbuild_store::{Graph, Progress, Store};

use super::progress::Reporter;
use crate::remote::Places;

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Globals {
    /// The spec [default: the nearest kbuild.toml]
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
}

impl Context {
    pub fn new(globals: Globals) -> Self {
        let reporter = Arc::new(Reporter::new(globals.verbose > 0));
        Self { globals, reporter }
    }

    pub fn progress(&self) -> &dyn Progress {
        &*self.reporter
    }

    /// For bars of a command's own, which warnings then do not tear.
    pub fn bars(&self) -> &indicatif::MultiProgress {
        self.reporter.bars()
    }

    pub fn graph(&self) -> Result<Graph> {
        let root = store_root()?;
        Ok(Graph::new(Store::open(&root)?, self.reporter.clone()))
    }

    /// Where this user keeps the real cluster whose spec is in `dir`.
    pub fn places(&self, dir: &Path) -> Places {
        let key_file = path_from(
            "KBUILD_KEY_FILE",
            "XDG_CONFIG_HOME",
            ".config",
            "kbuild/key.txt",
        );
        Places::new(dir, store_root().ok(), key_file.ok())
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

fn store_root() -> Result<PathBuf> {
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
