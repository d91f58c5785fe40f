//! An object as the server holds it.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use super::changes::APPLIED;
use super::resource::{Resource, items, text};
use crate::render::objects::POOL_LABEL;

/// kbuild's name among an object's field managers.
pub const MANAGER: &str = "kbuild";

/// Under one controller, no two API groups have a kind of one name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Id {
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

impl Id {
    pub fn of(body: &Value) -> Self {
        Self {
            kind: text(&body["kind"]).into(),
            namespace: text(&body["metadata"]["namespace"]).into(),
            name: text(&body["metadata"]["name"]).into(),
        }
    }

    pub fn sort(&self) -> Sort {
        Sort::of(&self.kind)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{} {}{slash}{}", self.kind, self.namespace, self.name)
    }
}

/// What a kind is for, in the order in which a cluster is taken down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sort {
    Cluster,
    /// A health check, say, to which nothing refers.
    Addition,
    Workers,
    ControlPlane,
    Etcd,
    Set,
    Machine,
    /// A provider's side of the Cluster.
    Infrastructure,
    Template,
    /// A Secret or ConfigMap.
    Data,
}

impl Sort {
    pub fn of(kind: &str) -> Self {
        match kind {
            "Cluster" => Self::Cluster,
            "MachineDeployment" => Self::Workers,
            "KubeadmControlPlane" => Self::ControlPlane,
            "EtcdadmCluster" => Self::Etcd,
            "MachineSet" => Self::Set,
            "Machine" => Self::Machine,
            "Secret" | "ConfigMap" => Self::Data,
            _ if kind.ends_with("Cluster") => Self::Infrastructure,
            _ if kind.ends_with("Template") => Self::Template,
            _ => Self::Addition,
        }
    }

    /// Whether it owns a pool's machines.
    pub fn is_group(self) -> bool {
        matches!(self, Self::Workers | Self::ControlPlane | Self::Etcd)
    }

    /// Whether a controller makes it, for a group.
    pub fn is_offspring(self) -> bool {
        matches!(self, Self::Set | Self::Machine)
    }

    /// Whether the cluster is lost with it.
    pub fn is_vital(self) -> bool {
        use Sort::{Cluster, ControlPlane, Etcd, Infrastructure};
        matches!(self, Cluster | ControlPlane | Etcd | Infrastructure)
    }
}

#[derive(Clone, Debug)]
pub struct Live {
    pub id: Id,
    pub resource: Resource,
    pub body: Value,
}

impl Live {
    pub fn new(resource: &Resource, body: Value) -> Self {
        Self {
            id: Id::of(&body),
            resource: resource.clone(),
            body,
        }
    }

    pub fn sort(&self) -> Sort {
        self.id.sort()
    }

    pub fn path(&self) -> String {
        self.resource.path(Some(&self.id.namespace), &self.id.name)
    }

    pub fn metadata(&self) -> &Value {
        &self.body["metadata"]
    }

    pub fn uid(&self) -> &str {
        text(&self.metadata()["uid"])
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.metadata()["labels"][name].as_str()
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.metadata()["annotations"][name].as_str()
    }

    pub fn pool(&self) -> Option<&str> {
        self.label(POOL_LABEL)
    }

    pub fn is_deleting(&self) -> bool {
        !self.metadata()["deletionTimestamp"].is_null()
    }

    pub fn owners(&self) -> &[Value] {
        items(&self.metadata()["ownerReferences"])
    }

    /// The UID of the group or set that made it, which may be gone.
    pub fn maker(&self) -> Option<&str> {
        let mut owners = self.owners().iter().filter(|_| self.sort().is_offspring());
        let maker = owners.find(|it| it["kind"] != "Cluster" || it["controller"] == true);
        maker?["uid"].as_str()
    }

    /// Of a Machine.
    pub fn node(&self) -> Option<&str> {
        self.body["status"]["nodeRef"]["name"].as_str()
    }

    pub fn condition(&self, kind: &str) -> Option<&Value> {
        let mut all = items(&self.body["status"]["conditions"]).iter();
        all.find(|it| it["type"] == kind)
    }

    pub fn was_applied(&self) -> bool {
        self.annotation(APPLIED).is_some()
    }

    pub fn managers(&self) -> &[Value] {
        items(&self.metadata()["managedFields"])
    }

    /// The name and the fields of each.
    pub fn other_managers(&self) -> impl Iterator<Item = (&str, &Value)> {
        let others = self.managers().iter().filter(|it| it["manager"] != MANAGER);
        others.map(|it| (text(&it["manager"]), &it["fieldsV1"]))
    }

    /// The fields that kbuild has applied and nobody has changed since, as the server lists them.
    pub fn owned(&self) -> &Value {
        let mut all = self.managers().iter();
        let ours = all.find(|it| it["manager"] == MANAGER && it["operation"] == "Apply");
        ours.map_or(&Value::Null, |it| &it["fieldsV1"])
    }
}
