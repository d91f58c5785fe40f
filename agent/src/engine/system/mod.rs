//! All that a run needs from the running machine besides files: the one boundary that tests replace.

mod local;
mod process;
mod systemd;
mod watchdog;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;

use super::users::UserStep;
use crate::UnitAction;
use crate::config::{Probe, UnitName};
pub use local::Local;

pub trait System: Sync {
    /// Whether units, users, sysctls and checks can be seen to. If not, none of them is asked for.
    fn is_managed(&self) -> bool;

    fn units(&self, names: &BTreeSet<UnitName>) -> Result<Units>;
    fn reload_unit_files(&self) -> Result<()>;
    /// Starts and restarts are only queued, in the order given, and clear the count of restarts.
    fn command(&self, action: UnitAction, units: &[&UnitName], patience: Patience) -> Result<()>;
    fn last_lines(&self, unit: &UnitName) -> String;

    fn change_users(&self, step: &UserStep) -> Result<()>;

    /// `key` is the path below `/proc/sys`.
    fn sysctl(&self, key: &str) -> Option<String>;
    fn set_sysctl(&self, key: &str, value: &str) -> Result<()>;

    fn probe(&self, probe: &Probe, limit: Duration) -> Result<()>;

    /// Has [`crate::Node::watch`] run in a process that outlives this one, and after a reboot.
    fn start_watchdog(&self) -> Result<()>;
    /// There is nothing left to watch after a reboot.
    fn release_watchdog(&self) -> Result<()>;

    fn boot_id(&self) -> String;
    /// Unlike the time of day, it never jumps.
    fn uptime(&self) -> Duration;
    fn sleep(&self, time: Duration);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    Wait,
    /// Early in a boot, units wait for the agent.
    Queue,
}

pub type Units = BTreeMap<UnitName, Unit>;

#[derive(Clone, Debug, Default)]
pub struct Unit {
    pub activity: Activity,
    /// It does a job and ends.
    pub is_oneshot: bool,
    /// How often systemd has restarted it of its own accord.
    pub restarts: u32,
    /// It runs, but only since it last crashed, a moment ago.
    pub is_flapping: bool,
    /// It comes before all ordinary units.
    pub is_early: bool,
    pub after: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Activity {
    /// It is not running, and cannot be started: why.
    Unusable(&'static str),
    #[default]
    Stopped,
    /// On its way up or down.
    Changing,
    Running,
    /// It has done its job, or its conditions say that it has none.
    Finished,
    /// Also while it waits to be restarted.
    Failed(String),
}

impl Unit {
    pub fn is_up(&self) -> bool {
        matches!(self.activity, Activity::Running | Activity::Changing)
    }

    pub fn problem(&self) -> Option<String> {
        match &self.activity {
            Activity::Running if self.is_flapping => Some("keeps crashing".into()),
            Activity::Running | Activity::Finished => None,
            Activity::Unusable(why) => Some((*why).into()),
            Activity::Stopped => Some("is stopped".into()),
            Activity::Changing => Some("is still starting or stopping".into()),
            Activity::Failed(how) => Some(format!("failed ({how})")),
        }
    }
}
