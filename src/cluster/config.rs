//! What a node is given, once the spec's layers are merged and its templates are filled in.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kbuild_agent::config::{self as packed, Probe};
use serde::Serialize;

use super::{
    Account, Component, Flags, Mode, NodePath, Origin, Owner, Span, Sysctl, UnitName, Word,
};
use crate::secrets;

/// Only a directory has other entries inside it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Config {
    /// Units' files and drop-ins are here too. Pools and hosts share an entry while it is the same.
    pub files: BTreeMap<NodePath, Arc<Entry>>,
    pub units: BTreeMap<UnitName, Setting<UnitChoice>>,
    /// Each value is one line of text.
    pub sysctls: BTreeMap<Sysctl, Setting<String>>,
    /// Kernel modules to load, each with a line of options that may be empty.
    pub modules: BTreeMap<Word, Setting<String>>,
    pub users: BTreeMap<Account, Setting<User>>,
    pub checks: BTreeMap<Word, Setting<Check>>,
    pub kubelet: Flags,
    pub kube_proxy: Flags,
    pub apiserver: Flags,
    pub controller_manager: Flags,
    pub scheduler: Flags,
    pub etcd: Flags,
}

impl Config {
    /// Where the sysctls are written. No declared file may take this path or the next two.
    pub const SYSCTL_PATH: &str = "/etc/sysctl.d/90-kbuild.conf";
    pub const MODULES_PATH: &str = "/etc/modules-load.d/90-kbuild.conf";
    pub const MODULE_OPTIONS_PATH: &str = "/etc/modprobe.d/90-kbuild.conf";

    /// Each secret that a file refers to, with that file.
    pub fn secrets(&self) -> impl Iterator<Item = (&secrets::Name, &Entry)> {
        self.files.values().flat_map(|entry| {
            let splices = entry
                .content
                .body()
                .into_iter()
                .flat_map(|body| &body.secrets);
            splices.map(move |(_, name)| (name, &**entry))
        })
    }

    pub fn flags_mut(&mut self, component: Component) -> &mut Flags {
        match component {
            Component::Kubelet => &mut self.kubelet,
            Component::KubeProxy => &mut self.kube_proxy,
            Component::Apiserver => &mut self.apiserver,
            Component::ControllerManager => &mut self.controller_manager,
            Component::Scheduler => &mut self.scheduler,
            Component::Etcd => &mut self.etcd,
        }
    }
}

/// A value, and where the spec gives it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Setting<T> {
    pub value: T,
    #[serde(skip)]
    pub origin: Origin,
}

/// What one layer of the spec says, kept to explain the merged config.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Said {
    /// Such as `cluster` or `pool workers`.
    pub layer: String,
    /// Sorted by setting.
    pub assignments: Vec<Assignment>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    /// Such as `kubelet.max-pods`.
    pub setting: String,
    /// In brief, and never a secret. Absent where the layer removes the setting.
    pub value: Option<String>,
    /// The start of the names of the settings that are removed with it.
    pub takes_along: Option<String>,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Entry {
    pub content: Content,
    pub mode: Mode,
    pub owner: Owner,
    pub restart: BTreeSet<UnitName>,
    pub reload: BTreeSet<UnitName>,
    /// Whether a change to it disrupts pods.
    pub drain: bool,
    /// The variables and parameters that its template reads, by name.
    pub reads: BTreeMap<String, Setting<String>>,
    #[serde(skip)]
    pub origin: Origin,
}

impl Entry {
    pub fn new(content: Content, origin: Origin) -> Self {
        Self {
            mode: content.usual_mode(),
            content,
            owner: Owner::default(),
            restart: BTreeSet::new(),
            reload: BTreeSet::new(),
            drain: false,
            reads: BTreeMap::new(),
            origin,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum Content {
    File(Body),
    Directory,
    Link(String),
}

impl Content {
    pub fn body(&self) -> Option<&Body> {
        match self {
            Self::File(body) => Some(body),
            Self::Directory | Self::Link(_) => None,
        }
    }

    /// A file that holds a secret is for its owner alone.
    pub fn usual_mode(&self) -> Mode {
        Mode::from_bits(match self {
            Self::File(body) if body.secrets.is_empty() => 0o644,
            Self::File(_) => 0o600,
            Self::Directory => 0o755,
            Self::Link(_) => 0o777,
        })
    }
}

/// A file's bytes, into which the node splices secret values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Body {
    pub bytes: Arc<[u8]>,
    /// Offsets into `bytes`, in order.
    pub secrets: Vec<(usize, secrets::Name)>,
}

impl Body {
    pub fn new(bytes: impl Into<Arc<[u8]>>) -> Self {
        Self {
            bytes: bytes.into(),
            secrets: Vec::new(),
        }
    }

    /// Nothing but the secret's value.
    pub fn secret(name: secrets::Name) -> Self {
        Self {
            bytes: Arc::default(),
            secrets: vec![(0, name)],
        }
    }
}

/// What a user asks of a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum UnitChoice {
    /// Enabled if its file has an `[Install]` section.
    AsInstalled,
    Enabled,
    NotEnabled,
    Masked,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct User {
    pub uid: Option<u32>,
    /// Groups besides its own.
    pub groups: BTreeSet<Account>,
    pub home: Option<NodePath>,
    pub shell: Option<NodePath>,
    /// For a service: a low number, and by default no home and no login.
    pub system: bool,
}

/// A test of a node's health, made on the node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Check {
    pub probe: Probe,
    /// How long it may take to pass after a change.
    pub timeout: Span,
}

impl Check {
    pub fn for_agent(&self) -> packed::Check {
        packed::Check {
            probe: self.probe.clone(),
            timeout_seconds: self.timeout.duration().as_secs(),
        }
    }
}
