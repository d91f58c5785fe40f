//! `kbuild.machines`: what has become of listed machines since the spec listed them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
pub use kbuild_agent::install::Order;
use kbuild_store::Digest;
use serde::{Deserialize, Serialize};

use crate::cluster::{Host, Idle};
use crate::committed::{Committed, Versioned};
use crate::secrets;

pub const NAME: &str = "kbuild.machines";
const VERSION: u32 = 1;
const FILE: Committed = Committed {
    name: NAME,
    versions: 1..=VERSION,
    header: "# Written by kbuild. Commit it, and change it with `kbuild machines`.",
    restore: "restore it from version control",
    refresh: "kbuild hosts",
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    version: u32,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    machines: BTreeMap<String, Entry>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    /// Overrules the spec's `spare`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub duty: Option<Duty>,
    /// For its next network boot. It is removed once it has been carried out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub order: Option<Order>,
    /// The MACs and disk that the order was given for, since a name may pass to other hardware.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ordered_for: Option<String>,
    /// The machine remembers it, so that a stale checkout's order is not carried out again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub order_id: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<Stage>,
    /// The ID of the image that it was installed with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<Digest>,
}

impl Entry {
    /// A new order also lets the machine have its secrets once more.
    pub fn give(&mut self, order: Order, host: &Host) {
        (self.order, self.stage) = (Some(order), None);
        (self.ordered_for, self.order_id) = (Some(hardware(host)), None);
    }

    pub fn has_order_for_other_than(&self, host: &Host) -> bool {
        self.order.is_some() && (self.ordered_for.as_ref()).is_some_and(|it| *it != hardware(host))
    }
}

fn hardware(host: &Host) -> String {
    let mut words = Vec::from_iter(host.metal.macs.iter().map(ToString::to_string));
    words.sort();
    words.extend(host.metal.disk.as_ref().map(ToString::to_string));
    words.join(" ")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Duty {
    Serving,
    Detached,
    Deleted,
    /// Deleted for as long as it has an order, and then serving.
    Returning,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// It has been handed its secrets, and has not reported since.
    Entrusted,
    Installed,
    Wiped,
}

impl Default for Record {
    fn default() -> Self {
        Self {
            version: VERSION,
            machines: BTreeMap::new(),
        }
    }
}

impl Versioned for Record {
    fn version(&self) -> u32 {
        self.version
    }
}

impl Record {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        FILE.parse(bytes)
    }

    /// An empty one, if the file is not there.
    pub fn read(dir: &Path) -> Result<Self> {
        FILE.read(dir)
    }

    /// See [`Committed::update`].
    pub fn update<T>(dir: &Path, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        FILE.update(dir, |record: &mut Self| {
            let outcome = change(record)?;
            record.tidy()?;
            Ok(outcome)
        })
    }

    /// Gives each new order its ID, and drops what says nothing.
    fn tidy(&mut self) -> Result<()> {
        for entry in self.machines.values_mut() {
            match (entry.order, entry.order_id) {
                (None, _) => (entry.ordered_for, entry.order_id) = (None, None),
                (_, None) => entry.order_id = Some(Digest::of(&secrets::random::<16>()?)),
                _ => {}
            }
        }
        self.machines.retain(|_, entry| *entry != Entry::default());
        Ok(())
    }

    pub fn of(&self, host: &str) -> Entry {
        self.machines.get(host).cloned().unwrap_or_default()
    }

    pub fn entry(&mut self, host: &str) -> &mut Entry {
        self.machines.entry(host.to_owned()).or_default()
    }

    /// Why the host does not count, if it does not.
    pub fn idle(&self, host: &str, is_spare: bool) -> Option<Idle> {
        match self.of(host).duty {
            None => is_spare.then_some(Idle::Spare),
            Some(Duty::Serving) => None,
            Some(Duty::Detached) => Some(Idle::Detached),
            Some(Duty::Deleted) => Some(Idle::Deleted),
            Some(Duty::Returning) => self.of(host).order.map(|_| Idle::Deleted),
        }
    }
}
