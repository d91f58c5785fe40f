//! Which agent to bring to a host that has none that fits.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use kbuild_images::debian::Program;

use crate::cluster::{Arch, Sources};

pub struct Agent {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    /// The hash that a host can check with its own tools, before it runs the file.
    pub sha256: String,
}

/// Reads each architecture's agent once, and only if some host needs it.
pub struct Agents<'a> {
    sources: &'a Sources,
    dir: &'a Path,
    amd64: OnceLock<Result<Agent>>,
    arm64: OnceLock<Result<Agent>>,
}

impl<'a> Agents<'a> {
    pub fn new(sources: &'a Sources, dir: &'a Path) -> Self {
        Self {
            sources,
            dir,
            amd64: OnceLock::new(),
            arm64: OnceLock::new(),
        }
    }

    /// `machine` is what `uname -sm` prints.
    pub fn for_machine(&self, machine: &str) -> Result<&Agent> {
        let (arch, slot) = match machine {
            "Linux x86_64" => (Arch::Amd64, &self.amd64),
            "Linux aarch64" => (Arch::Arm64, &self.arm64),
            _ => bail!("the host is {machine:?}, and the agent runs on Linux, amd64 or arm64"),
        };
        let chosen = slot.get_or_init(|| choose(self.sources, self.dir, arch));
        chosen.as_ref().map_err(|error| anyhow!("{error:#}"))
    }
}

fn choose(sources: &Sources, dir: &Path, arch: Arch) -> Result<Agent> {
    let read = || {
        let path = match sources.agent.get(&arch) {
            Some(path) => dir.join(path),
            None => std::env::current_exe()?
                .canonicalize()?
                .with_file_name("kbuild-agent"),
        };
        let bytes = fs_err::read(&path)?;
        let fits = Program::parse(&bytes).is_ok_and(|program| program.arch == arch);
        ensure!(fits, "{} is not a program for {arch}", path.display());
        let hash = digest(&SHA256, &bytes);
        let sha256 = hash.as_ref().iter().map(|b| format!("{b:02x}")).collect();
        Ok(Agent {
            path,
            bytes,
            sha256,
        })
    };
    read().with_context(|| {
        format!("the host needs an agent; name a kbuild-agent for Linux {arch} in [sources] agent")
    })
}
