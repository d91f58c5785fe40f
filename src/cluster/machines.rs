//! Pools whose machines a controller in Kubernetes starts and ends.

use std::collections::BTreeMap;

use serde::Serialize;

use super::text::{Invalid, choice};
use super::{Count, Name, Platform};
use crate::provider::Settings;

choice! {
    Controller, "a controller", {
        Capi = "capi",
        MachineController = "machine-controller",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Machines {
    pub controller: Controller,
    pub namespace: Name,
    /// The kubeconfig's context for the cluster in which the controller runs.
    pub context: Option<String>,
    /// The controller's own keys of `[machines]`.
    pub settings: Settings,
    /// `[machines.PLATFORM]`, for each platform that has a managed pool.
    pub platforms: BTreeMap<Platform, Settings>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Managed {
    pub controller: Controller,
    pub platform: Platform,
    /// Its MachineDeployment's, control plane's or etcd cluster's, where not the usual one.
    pub object_name: Option<String>,
    /// Where it is not the cluster's. It has a patch number, perhaps a suffix, and no `v`.
    pub kubernetes: Option<String>,
    pub count: Count,
    /// How many machines it begins with; within `count`.
    pub start: u32,
    /// The controller's own keys of `[pools.NAME.machines]`.
    pub settings: Settings,
    /// `[pools.NAME.PLATFORM]`.
    pub machine: Settings,
}

impl Managed {
    /// Whether its size is an autoscaler's to choose.
    pub fn is_autoscaled(&self) -> bool {
        self.count.min < self.count.max
    }
}
