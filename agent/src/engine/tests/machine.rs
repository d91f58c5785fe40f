//! A simulated systemd, with a clock of its own. `NAME.service` reads `/etc/NAME` as it starts:
//! with `bad` it fails at once, with `loop` it crashes a second later, and with `sick` it runs but
//! fails its check.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};

use super::super::system::{Activity, Unit, Units};
use super::super::users::UserStep;
use super::*;
use crate::UnitAction;
use crate::config::{Probe, UnitName};

#[derive(Clone)]
pub struct Machine {
    root: PathBuf,
    inner: Arc<Mutex<Inner>>,
}

#[derive(Default)]
pub struct Inner {
    /// What each unit read, and when.
    pub started: BTreeMap<String, (String, Duration)>,
    pub sysctls: BTreeMap<String, String>,
    pub told: Vec<String>,
    pub questions: usize,
    pub clock: Duration,
    pub boots: u32,
    pub has_waited: bool,
}

impl Machine {
    pub fn host() -> (Host, Self) {
        let mut host = Host::new();
        let (root, inner) = (host.path(""), Arc::default());
        let machine = Self { root, inner };
        host.node.system = Box::new(machine.clone());
        (host, machine)
    }

    pub fn get(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap()
    }

    /// What it has been told since this was last called.
    pub fn told(&self) -> Vec<String> {
        std::mem::take(&mut self.get().told)
    }

    pub fn running(&self) -> Vec<String> {
        let describe = |(name, (text, _)): (&String, &(String, _))| format!("{name}={text}");
        self.get().started.iter().map(describe).collect()
    }

    fn tell(&self, what: String) -> Result<()> {
        faults::check()?;
        self.get().told.push(what);
        Ok(())
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.root.join("etc").join(name)).unwrap_or_default()
    }
}

fn stem(unit: &UnitName) -> &str {
    unit.as_str().trim_end_matches(".service")
}

impl System for Machine {
    fn is_managed(&self) -> bool {
        true
    }

    fn units(&self, names: &BTreeSet<UnitName>) -> Result<Units> {
        let mut inner = self.get();
        inner.questions += 1;
        let unit = |name: &UnitName| {
            let started = inner.started.get(stem(name));
            let age = started.map_or(0, |(_, at)| (inner.clock - *at).as_secs());
            let text = started.map(|(text, _)| text.as_str());
            Unit {
                activity: match text {
                    None => Activity::Stopped,
                    Some(text) if text.starts_with("bad") => Activity::Failed("exit-code 1".into()),
                    Some(_) => Activity::Running,
                },
                restarts: (text == Some("loop") && age > 0).into(),
                after: BTreeSet::from_iter((stem(name) == "app").then(|| "db.service".into())),
                ..Unit::default()
            }
        };
        Ok(names.iter().map(|n| (n.clone(), unit(n))).collect())
    }

    fn reload_unit_files(&self) -> Result<()> {
        self.tell("daemon-reload".into())
    }

    fn command(&self, action: UnitAction, units: &[&UnitName], patience: Patience) -> Result<()> {
        for name in units.iter().map(|unit| stem(unit)) {
            self.tell(format!("{action} {name}"))?;
            let mut inner = self.get();
            inner.has_waited |= patience == Patience::Wait;
            let now = inner.clock;
            match action {
                UnitAction::Stop => inner.started.remove(name),
                _ => inner.started.insert(name.into(), (self.read(name), now)),
            };
        }
        Ok(())
    }

    fn last_lines(&self, unit: &UnitName) -> String {
        format!("read {}", self.read(stem(unit)))
    }

    fn change_users(&self, step: &UserStep) -> Result<()> {
        self.tell(step.to_string())?;
        let (mut users, mut groups) = (self.read("passwd"), self.read("group"));
        match step {
            UserStep::AddGroup { name, gid, .. } => {
                groups += &format!("{name}:x:{}:\n", gid.unwrap_or(2000));
            }
            UserStep::Add { name, user } => {
                let uid = user.uid.unwrap_or(2000 + self.get().boots);
                users += &format!("{name}:x:{uid}:2000::/home:/bin/sh\n");
            }
            UserStep::Remove { name } => {
                let lines = users.split_inclusive('\n');
                users = lines.filter(|l| !l.starts_with(name.as_str())).collect();
            }
            UserStep::Join { name, .. } => groups = groups.replace(":\n", &format!(":{name}\n")),
            UserStep::Leave { name, .. } => groups = groups.replace(&format!(":{name}"), ":"),
            UserStep::Set { name, login } => {
                users = format!("{name}:x:7:7::{}:{}\n", login.home, login.shell);
            }
        }
        fs::create_dir_all(self.root.join("etc"))?;
        fs::write(self.root.join("etc/passwd"), users)?;
        Ok(fs::write(self.root.join("etc/group"), groups)?)
    }

    fn sysctl(&self, key: &str) -> Option<String> {
        self.get().sysctls.get(key).cloned()
    }

    fn set_sysctl(&self, key: &str, value: &str) -> Result<()> {
        self.tell(format!("{key}={value}"))
    }

    fn probe(&self, _: &Probe, _: Duration) -> Result<()> {
        ensure!(!self.running().concat().contains("sick"), "it is sick");
        Ok(())
    }

    fn start_watchdog(&self) -> Result<()> {
        Ok(faults::check()?)
    }

    fn release_watchdog(&self) -> Result<()> {
        Ok(())
    }

    fn boot_id(&self) -> String {
        self.get().boots.to_string()
    }

    fn uptime(&self) -> Duration {
        self.get().clock
    }

    fn sleep(&self, time: Duration) {
        let mut inner = self.get();
        inner.clock += time;
        inner.has_waited = true;
    }
}
