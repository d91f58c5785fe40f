//! A trial that a test owns.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::support::{KBUILD, Project, Ran, eventually_within, run};

/// Far above a boot under emulation on a busy machine; it only keeps a hang from lasting.
const PATIENCE: Duration = Duration::from_secs(600);

/// Ends the trial when dropped. After a failure it first prints the end of each host's log.
pub struct Trial {
    pub project: Project,
}

impl Trial {
    /// Starts nothing. `EXAMPLE.warm_checkout()` is a project whose image is built.
    pub fn new(project: Project) -> Self {
        Self { project }
    }

    /// `kbuild try ARGS`
    pub fn kbuild(&self, args: &[&str]) -> Ran {
        self.project.kbuild(&[&["try"], args].concat())
    }

    /// With namespace nodes, but for those that `args` name with `--vm`.
    pub fn up(&self, args: &[&str]) -> Ran {
        self.kbuild(&[&["up", "--driver", "namespace"], args].concat())
    }

    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = self.project.command(KBUILD);
        command.args(["try", "run", "--"]).args(words);
        command
    }

    pub fn run(&self, words: &[&str]) -> Ran {
        run(&mut self.command(words))
    }

    pub fn ssh(&self, host: &str, script: &str) -> Ran {
        self.run(&["kbuild", "ssh", host, "--", script])
    }

    /// Runs `script` on `host` until it succeeds.
    #[track_caller]
    pub fn wait_for(&self, host: &str, script: &str) {
        eventually(script, || self.ssh(host, script).code == Some(0));
    }

    pub fn reboot(&self, host: &str) {
        self.ssh(host, "touch /run/before-reboot").ok();
        self.ssh(host, "systemctl reboot");
        self.wait_for(host, "test ! -e /run/before-reboot");
    }

    #[track_caller]
    pub fn assert_booted(&self, host: &str) {
        let script =
            "timeout 600 systemctl is-system-running --wait; systemctl --failed --no-legend";
        assert_eq!(self.ssh(host, script).text(), "running\n");
        self.ssh(host, "cloud-init status --long").ok();
    }

    pub fn status(&self) -> serde_json::Value {
        self.kbuild(&["status", "--json"]).ok().json()
    }

    pub fn dir(&self) -> PathBuf {
        self.status()["dir"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn assert_down_leaves_nothing(&self) {
        let dir = self.dir();
        let cgroups = fs::read_dir(dir.join("hosts")).unwrap().flat_map(|host| {
            let record = fs::read(host.unwrap().path().join("cgroups.json")).unwrap_or_default();
            let record: serde_json::Value = serde_json::from_slice(&record).unwrap_or_default();
            record["value"].as_array().cloned().unwrap_or_default()
        });
        let cgroups = Vec::from_iter(cgroups);
        assert!(!cgroups.is_empty());
        self.kbuild(&["down"]).ok();

        assert!(!dir.exists());
        for cgroup in cgroups {
            assert!(!Path::new(cgroup.as_str().unwrap()).exists(), "{cgroup}");
        }
        let name = dir.to_str().unwrap();
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        assert!(!mounts.contains(name));
        eventually("no process is left in the trial's folder", || {
            let mut processes = fs::read_dir("/proc").unwrap().flatten();
            !processes.any(|one| {
                fs::read_link(one.path().join("cwd")).is_ok_and(|cwd| cwd.starts_with(&dir))
            })
        });
        // Other trials of the same disk share its loop device, and keep it until they end.
        eventually("no loop device is left", || {
            let devices = run(Command::new("losetup").args(["--list", "--output", "BACK-FILE"]));
            !devices.ok().text().contains(name)
        });
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let status = self.kbuild(&["status"]).text();
            for host in status
                .lines()
                .skip(1)
                .filter_map(|line| line.split(' ').next())
            {
                let log = self.kbuild(&["logs", host]).stdout;
                let end = String::from_utf8_lossy(&log[log.len().saturating_sub(6000)..]);
                eprintln!("the log of {host} ends with:\n{end}");
            }
        }
        self.kbuild(&["down"]);
    }
}

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    eventually_within(PATIENCE, what, holds);
}
