//! Reads an [`Inventory`]. It only ever gets and lists.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::Obstacles;
use super::inventory::Inventory;
use super::live::{Id, Live, Sort};
use super::resource::{Unserved, text};
use super::server::Server;
use crate::cluster::{Controller, Machines};
use crate::converge::api::status_of;
use crate::provider::machine_controller::{API_VERSION, USER_DATA_NAMESPACE};
use crate::render::capi::CORE;
use crate::render::objects::{CLUSTER_LABEL, Object};

const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io";
/// Both controllers have these.
const WORKERS: [&str; 3] = ["MachineDeployment", "MachineSet", "Machine"];
/// What an earlier spec may have left behind, besides the providers' own kinds.
const CAPI: [(&str, &str); 8] = [
    (CORE, "Cluster"),
    (CORE, "MachineHealthCheck"),
    (
        "controlplane.cluster.x-k8s.io/v1beta2",
        "KubeadmControlPlane",
    ),
    (
        "bootstrap.cluster.x-k8s.io/v1beta2",
        "KubeadmConfigTemplate",
    ),
    ("addons.cluster.x-k8s.io/v1beta2", "ClusterResourceSet"),
    ("etcdcluster.cluster.x-k8s.io/v1beta1", "EtcdadmCluster"),
    ("v1", "ConfigMap"),
    ("v1", "Secret"),
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// Clusters, groups, sets and machines, of every owner.
    Machines,
    /// Also the cluster's other objects, but no Secret.
    Public,
    Everything,
}

impl Depth {
    fn needed_for(kind: &str) -> Self {
        match Sort::of(kind) {
            sort if sort.is_group() || sort.is_offspring() || sort == Sort::Cluster => {
                Self::Machines
            }
            _ if kind == "Secret" => Self::Everything,
            _ => Self::Public,
        }
    }
}

/// A cluster's place on a server.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub server: &'a Server<'a>,
    pub cluster: &'a str,
    pub machines: &'a Machines,
}

/// What follows where a kind cannot be listed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Lack {
    Nothing,
    Warning,
    Failure,
}

/// By kind and namespace, with the API version.
type Looks = BTreeMap<(String, String), (String, Lack)>;

impl Site<'_> {
    fn looks(&self, objects: &[Object], depth: Depth) -> Result<Looks> {
        let (mut looks, home) = (Looks::new(), self.machines.namespace.as_str());
        let mut add = |version: &str, kind: &str, namespace: &str, lack| {
            looks.insert((kind.into(), namespace.into()), (version.into(), lack));
        };
        let version = match self.machines.controller {
            Controller::MachineController => {
                add("v1", "Secret", USER_DATA_NAMESPACE, Lack::Warning);
                API_VERSION
            }
            Controller::Capi => {
                for (version, kind) in CAPI {
                    add(version, kind, home, Lack::Warning);
                }
                let providers =
                    (depth > Depth::Machines).then(|| self.server.group(INFRASTRUCTURE));
                for it in providers.transpose()?.iter().flatten().rev() {
                    if it.kind.ends_with("MachineTemplate") || it.kind.ends_with("Cluster") {
                        add(&it.api_version, &it.kind, home, Lack::Nothing);
                    }
                }
                CORE
            }
        };
        for kind in WORKERS {
            add(version, kind, home, Lack::Failure);
        }
        for Object { body, .. } in objects {
            let id = Id::of(body);
            add(
                text(&body["apiVersion"]),
                &id.kind,
                &id.namespace,
                Lack::Failure,
            );
        }
        Ok(looks)
    }

    /// Fails with [`Obstacles`] that name every denied request.
    pub fn survey(&self, objects: &[Object], depth: Depth) -> Result<Inventory> {
        let (mut inventory, mut denied) = (Inventory::new(self.cluster), Vec::new());
        let ids = BTreeSet::from_iter(objects.iter().map(|object| Id::of(&object.body)));
        for ((kind, namespace), (version, lack)) in self.looks(objects, depth)? {
            let is_here = |id: &&Id| id.kind == kind && id.namespace == namespace;
            let mut look = || {
                if lack != Lack::Failure && Depth::needed_for(&kind) > depth {
                    return Ok(());
                }
                let resource = self.server.resource(&version, &kind)?;
                let selector = match Depth::needed_for(&kind) {
                    needed if needed > depth => return Ok(()),
                    Depth::Machines => String::new(),
                    _ => format!("{CLUSTER_LABEL}={}", self.cluster),
                };
                for body in self.server.list(&resource, Some(&namespace), &selector)? {
                    inventory.add(Live::new(&resource, body));
                }
                // It may be there without our label.
                for id in ids.iter().filter(is_here).filter(|_| !selector.is_empty()) {
                    if inventory.get(id).is_none()
                        && let Some(body) = self.server.find(&resource, &namespace, &id.name)?
                    {
                        inventory.add(Live::new(&resource, body));
                    }
                }
                anyhow::Ok(())
            };
            match (look().map_err(anyhow::Error::downcast::<Unserved>), lack) {
                (Err(Ok(unserved)), Lack::Failure) => inventory.unserved.push(unserved),
                (Err(Err(error)), _) if status_of(&error) != Some(403) => return Err(error),
                (Err(Err(error)), Lack::Failure) => denied.push(error.to_string()),
                (Err(Err(_)), Lack::Warning) => inventory.warnings.push(format!(
                    "this user may not list any {kind} in {namespace}, so none is removed"
                )),
                _ => {}
            }
        }
        if !denied.is_empty() {
            denied.extend(inventory.unserved.iter().map(ToString::to_string));
        }
        Obstacles::check(denied).map(|()| inventory)
    }

    /// Like [`Self::survey`], but fails where objects may be there and cannot be seen.
    pub fn survey_what_exists(&self, objects: &[Object], depth: Depth) -> Result<Inventory> {
        let inventory = self.survey(objects, depth)?;
        let hidden = inventory.unserved.iter();
        let hidden = hidden.filter(|it| matches!(it, Unserved::Version { .. }));
        Obstacles::check(hidden.map(ToString::to_string).collect())?;
        Ok(inventory)
    }
}
