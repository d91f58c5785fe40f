//! What a change of image needs of the generations.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::run::Run;
use super::system::Patience;
use super::{Node, state};

/// The initrd makes it when it has begun `/etc` anew.
const FRESH_ETC: &str = "/etc/.kbuild-fresh";

impl Node {
    /// Whether it runs a kbuild image, as opposed to a system of its own.
    pub(crate) fn has_slots(&self) -> bool {
        self.root_hash().is_some() && self.path.join("usr/lib/kbuild/mount-state").exists()
    }

    pub(crate) fn boot_id(&self) -> String {
        self.system.boot_id()
    }

    pub(crate) fn generation(&self) -> Result<Option<u64>> {
        let state = state::glance(&self.root)?;
        Ok(state.current().map(|record| record.generation.number))
    }

    /// Undoes the generations after this one.
    pub(crate) fn return_to(&self, generation: u64, is_booting: bool) -> Result<()> {
        let mut run = Run::begin(self)?;
        if is_booting {
            run.patience = Patience::Queue;
        }
        run.settle_files()?;
        while matches!(&run.state.generations[..], [.., _, last] if last.generation.number > generation)
        {
            run.go_back(None, Some(&BTreeSet::new()))?;
        }
        Ok(())
    }

    /// In a fresh `/etc`, what lies at a config's path is the new image's own file. It is taken
    /// over anew, or the old image's would be put back when the config lets go of it.
    pub(crate) fn adopt_fresh_etc(&self) -> Result<()> {
        if !self.root.exists(Path::new(FRESH_ETC))? {
            return Ok(());
        }
        let mut run = Run::begin(self)?;
        run.settle_files()?;
        let mut next = run.state.clone();
        let ledger = &mut next.ledger;
        (ledger.owned).retain(|_, it| !it.name.as_str().starts_with("/etc/"));
        (ledger.owned_directories).retain(|_, it| !it.name.as_str().starts_with("/etc/"));
        if next != run.state {
            run.save(next)?;
        }
        Ok(self.root.remove(Path::new(FRESH_ETC))?)
    }

    /// A moment from now, so that the request is answered first.
    pub(crate) fn reboot(&self) -> Result<()> {
        if !self.system.is_managed() {
            return Ok(());
        }
        let done = Command::new("systemd-run")
            .args(["--on-active=1", "--timer-property=AccuracySec=100ms"])
            .args(["systemctl", "reboot"])
            .stdin(Stdio::null())
            .output()
            .context("cannot run systemd-run")?;
        let said = String::from_utf8_lossy(&done.stderr);
        ensure!(done.status.success(), "cannot reboot: {}", said.trim());
        Ok(())
    }
}
