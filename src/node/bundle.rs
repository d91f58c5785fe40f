//! Resolved entries, units, users and checks, and small constructors for them.

use std::collections::{BTreeMap, BTreeSet};

use kbuild_agent::config::UnitState;
use serde::{Deserialize, Serialize};

use crate::cluster::{Body, Check, Content, Mode, Owner, User};

/// Its paths and names are checked when it is packed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bundle {
    pub entries: BTreeMap<String, Entry>,
    pub units: BTreeMap<String, UnitState>,
    pub users: BTreeMap<String, User>,
    pub checks: BTreeMap<String, Check>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub content: Content,
    pub mode: Mode,
    pub owner: Owner,
    pub restart: BTreeSet<String>,
    pub reload: BTreeSet<String>,
    /// Whether a change to it disrupts pods.
    pub drain: bool,
    /// Going back never undoes it.
    pub one_way: bool,
    /// The spec key that calls for it. Empty for what the pool's role brings.
    pub origin: String,
    pub inputs: Inputs,
}

/// Why one file is as it is, by the name of each setting.
pub type Inputs = BTreeMap<String, Input>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Input {
    /// Never a secret.
    pub value: String,
    /// The spec key that sets it, or that would.
    pub key: String,
}

impl Bundle {
    /// Adds an entry, in place of any at that path.
    pub fn add(&mut self, path: impl Into<String>, content: Content) -> &mut Entry {
        let entry = Entry {
            mode: content.usual_mode(),
            content,
            owner: Owner::default(),
            restart: BTreeSet::new(),
            reload: BTreeSet::new(),
            drain: false,
            one_way: false,
            origin: String::new(),
            inputs: Inputs::new(),
        };
        self.entries
            .entry(path.into())
            .insert_entry(entry)
            .into_mut()
    }

    pub fn file(&mut self, path: impl Into<String>, bytes: impl AsRef<[u8]>) -> &mut Entry {
        self.add(path, Content::File(Body::new(bytes.as_ref())))
    }

    /// An enabled unit, which restarts when `text` changes.
    pub fn unit(&mut self, name: &str, text: impl AsRef<[u8]>) -> &mut Entry {
        self.units.insert(name.to_owned(), UnitState::Enabled);
        self.file(format!("/etc/systemd/system/{name}"), text)
            .restart(name)
    }
}

impl Entry {
    /// Whether a node could not tell the two apart, whatever called for each.
    pub(super) fn does_the_same_as(&self, other: &Self) -> bool {
        (&self.content, self.mode, &self.owner) == (&other.content, other.mode, &other.owner)
            && (&self.restart, &self.reload) == (&other.restart, &other.reload)
            && (self.drain, self.one_way) == (other.drain, other.one_way)
    }

    pub fn mode(&mut self, bits: u32) -> &mut Self {
        self.mode = Mode::from_bits(bits);
        self
    }

    pub fn restart(&mut self, unit: impl Into<String>) -> &mut Self {
        self.restart.insert(unit.into());
        self
    }

    pub fn drain(&mut self) -> &mut Self {
        self.drain = true;
        self
    }

    pub fn origin(&mut self, key: impl Into<String>) -> &mut Self {
        self.origin = key.into();
        self
    }

    pub fn input(&mut self, name: &str, value: impl ToString, key: &str) -> &mut Self {
        let (value, key) = (value.to_string(), key.to_owned());
        self.inputs.insert(name.to_owned(), Input { value, key });
        self
    }
}
