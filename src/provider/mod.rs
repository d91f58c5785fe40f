//! What each controller of machines takes on each platform, as tables of keys.
//!
//! One table serves three ways: the spec is checked against it, objects are rendered through it, and
//! `import` reads objects back through it. So a field cannot be rendered and yet be unchecked or lost.

pub mod capi;
mod keys;
pub mod machine_controller;
mod settings;

pub use keys::{Key, Kind, Need, key};
pub use settings::Settings;

use crate::cluster::{Cluster, Controller, Invalid, Platform};

/// All that one controller takes. No name stands in two of its tables that share a spec table.
pub struct Route {
    pub namespace: &'static str,
    /// `[machines]`.
    pub cluster: &'static [Key],
    /// `[pools.NAME.machines]`. `[machines]` gives defaults for them.
    pub pool: &'static [Key],
    pub providers: &'static [Provider],
    /// The rules that span keys. It sees only a spec with no other mistake.
    pub check: fn(&Cluster) -> Vec<Objection>,
}

pub struct Provider {
    pub platform: Platform,
    /// `[machines.PLATFORM]`.
    pub cluster: &'static [Key],
    /// `[pools.NAME.PLATFORM]`, but for `image`. `[machines.PLATFORM]` gives defaults for them.
    pub machine: &'static [Key],
}

impl Route {
    pub fn of(controller: Controller) -> &'static Self {
        match controller {
            Controller::Capi => &capi::ROUTE,
            Controller::MachineController => &machine_controller::ROUTE,
        }
    }

    pub fn provider(&self, platform: Platform) -> Option<&'static Provider> {
        self.providers.iter().find(|it| it.platform == platform)
    }
}

/// A mistake in a spec, shown at `key` or at the nearest table above it that is written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Objection {
    pub key: Vec<String>,
    pub invalid: Invalid,
    pub is_warning: bool,
}

impl Objection {
    pub fn error(key: &[&str], cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            key: key.iter().map(ToString::to_string).collect(),
            invalid: Invalid::new(cause, remedy),
            is_warning: false,
        }
    }

    pub fn warning(key: &[&str], cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            is_warning: true,
            ..Self::error(key, cause, remedy)
        }
    }
}
