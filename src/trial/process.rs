//! Programs that a trial runs: short ones, and those that outlive kbuild and are found again by a
//! record of boot, process ID and start time, so that no other process is ever taken for them.

use std::ffi::OsStr;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde::{Deserialize, Serialize};

use super::{load, save};
use crate::tool::{self, Uninstalled, system_path};

/// How long the kernel may take to make or clear away processes and namespaces.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    boot: String,
    pub pid: i32,
    started: u64,
}

impl Process {
    fn of(pid: i32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        fields.next().filter(|state| !["Z", "X"].contains(state))?;
        Some(Self {
            boot: fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?,
            pid,
            started: fields.nth(18)?.parse().ok()?,
        })
    }

    /// The process that `record` names, if it still runs.
    pub fn find(record: &Path) -> Result<Option<Self>> {
        Ok(load(record)?.filter(Self::is_running))
    }

    pub fn is_running(&self) -> bool {
        Self::of(self.pid).as_ref() == Some(self)
    }

    /// Starts `command` in `dir`, in a session of its own. It waits until it has been recorded, and
    /// ends if kbuild does so first.
    pub fn start(command: &Command, dir: &Path, record: &Path, log: &Path) -> Result<Self> {
        let log = fs_err::File::options()
            .create(true)
            .append(true)
            .open(log)?;
        let log = log.into_file();
        let mut child = Command::new("setsid")
            .args(["sh", "-c", r#"read -r _ && exec "$@" </dev/null"#, "sh"])
            .args(words(command))
            .current_dir(dir)
            .env("PATH", system_path())
            .stdin(Stdio::piped())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()
            .context("cannot run setsid; install util-linux")?;
        let process = Self::of(child.id().try_into()?).context("setsid ended at once")?;
        save(record, &process)?;
        let mut gate = child.stdin.take().context("setsid has no input")?;
        gate.write_all(b"\n")?;
        thread::spawn(move || child.wait());
        Ok(process)
    }

    /// Kills the process that `record` names and its group, and waits for it to go.
    pub fn end(record: &Path) -> Result<()> {
        let Some(process) = Self::find(record)? else {
            return Ok(());
        };
        let pid = Pid::from_raw(process.pid).context("a process ID is never 0")?;
        let killed = kill_process_group(pid, Signal::KILL).or(kill_process(pid, Signal::KILL));
        if killed == Err(rustix::io::Errno::PERM) {
            bail!("another user started this trial; run the command as that user");
        }
        let what = format!("process {} to end", process.pid);
        wait_for(&what, || Ok(!process.is_running()))
    }
}

pub fn wait_for(what: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_done()? {
        ensure!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

pub fn words(command: &Command) -> impl Iterator<Item = &OsStr> {
    std::iter::once(command.get_program()).chain(command.get_args())
}

/// Runs `command` to its end; a failure carries what it said.
pub fn run(command: &mut Command) -> Result<()> {
    let name = command.get_program().display().to_string();
    let command = command.env("PATH", system_path()).stdin(Stdio::null());
    let output = command
        .output()
        .with_context(|| format!("cannot run {name}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{name} failed: {}", said.trim());
    Ok(())
}

/// Fails unless each program is installed, naming the packages that have the others.
pub fn require(programs: &[(&str, &'static str)]) -> Result<()> {
    let (path, mut named, mut packages) = (system_path(), Vec::new(), Vec::new());
    for &(name, package) in programs {
        if tool::find(name, &path).is_none() {
            named.push(format!("{name} (package {package})"));
            packages.push(package);
        }
    }
    packages.sort_unstable();
    packages.dedup();
    let named = named.join(", ");
    let message = format!("a trial needs programs that are not on PATH; install {named}");
    ensure!(packages.is_empty(), Uninstalled { message, packages });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_process_id_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let record = dir.path().join("pid");
        let own = || Process::of(std::process::id().try_into().unwrap()).unwrap();
        save(&record, &own()).unwrap();
        assert_eq!(Process::find(&record).unwrap(), Some(own()));

        let (started, boot) = (own().started + 1, "earlier".to_owned());
        for other in [Process { started, ..own() }, Process { boot, ..own() }] {
            save(&record, &other).unwrap();
            assert_eq!(Process::find(&record).unwrap(), None);
            Process::end(&record).unwrap();
        }
    }

    #[test]
    fn a_missing_program_is_named_with_its_package() {
        let error = require(&[("no-such-program", "its-package")]).unwrap_err();
        assert!(error.to_string().ends_with("(package its-package)"));
    }
}
