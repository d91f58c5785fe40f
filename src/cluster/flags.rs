//! The flags that users give to the components of Kubernetes.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::text::{Invalid, choice};
use super::{Role, Setting, Word};

choice! {
    /// Named as its table is in the spec.
    Component, "a component", {
        Kubelet = "kubelet",
        KubeProxy = "kube_proxy",
        Apiserver = "apiserver",
        ControllerManager = "controller_manager",
        Scheduler = "scheduler",
        Etcd = "etcd",
    }
}

impl Component {
    pub const ALL: [Self; 6] = [
        Self::Kubelet,
        Self::KubeProxy,
        Self::Apiserver,
        Self::ControllerManager,
        Self::Scheduler,
        Self::Etcd,
    ];

    /// The control plane runs etcd only while no pool is given to it.
    pub fn runs_on(self, role: Role, has_etcd_pool: bool) -> bool {
        match self {
            Self::Kubelet | Self::KubeProxy => role.is_node(),
            Self::Etcd if has_etcd_pool => role == Role::Etcd,
            _ => role == Role::ControlPlane,
        }
    }
}

/// By the flag's name, without its leading dashes.
pub type Flags = BTreeMap<Word, Setting<FlagValue>>;

/// Its text holds no control character, but may hold anything else.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum FlagValue {
    /// Text, a number, `true` or `false`.
    One(String),
    List(Vec<String>),
}

/// A list is joined with commas.
impl fmt::Display for FlagValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(text) => f.pad(text),
            Self::List(items) => f.pad(&items.join(",")),
        }
    }
}
