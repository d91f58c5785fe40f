//! Objects for a controller of machines, and what `kbuild machines` must know of each.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kbuild_store::Digest;
use serde_json::{Value, json};

use crate::cluster::{Body, Cluster, Controller, Machines, Managed, Name, Pool};
use crate::secrets;

/// On every object. It says which objects are this cluster's to change and to delete.
pub const CLUSTER_LABEL: &str = "kbuild/cluster";
pub const POOL_LABEL: &str = "kbuild/pool";

/// How many hex digits of its hash end a template's name.
pub const HASH_LENGTH: usize = 10;

/// What is not in the spec itself. The maps go by the names of managed pools.
pub struct Inputs<'a> {
    pub cluster: &'a Cluster,
    pub machines: &'a Machines,
    /// As the platform names it. `None` leaves the choice to the controller.
    pub images: BTreeMap<&'a str, Option<String>>,
    /// For a pool on one of the spec's images, the name that it was published under.
    pub image_names: BTreeMap<&'a str, String>,
    /// With a patch number and no `v`.
    pub versions: BTreeMap<&'a str, String>,
}

impl<'a> Inputs<'a> {
    /// With each pool's stock image and the spec's versions. Callers add what was built and locked.
    pub fn of_spec(cluster: &'a Cluster) -> Option<Self> {
        let (machines, usual) = (cluster.machines.as_ref()?, cluster.kubernetes.as_ref());
        let usual = usual.map(|it| it.version).map(|version| {
            let patch = version.patch.unwrap_or(0);
            format!("{}.{}.{patch}", version.major, version.minor)
        });
        let (mut images, mut versions) = (BTreeMap::new(), BTreeMap::new());
        for (pool, managed) in cluster.managed_pools() {
            let stock = pool.placement.as_ref().and_then(|it| it.stock.as_ref());
            images.insert(pool.name.as_str(), stock.map(ToString::to_string));
            let version = managed.kubernetes.clone().or(usual.clone())?;
            versions.insert(pool.name.as_str(), version);
        }
        Some(Self {
            cluster,
            machines,
            images,
            image_names: BTreeMap::new(),
            versions,
        })
    }

    pub fn image(&self, pool: &Pool) -> Option<&str> {
        self.images.get(pool.name.as_str())?.as_deref()
    }

    /// For a field that takes no ID.
    pub fn image_name(&self, pool: &Pool) -> Option<&str> {
        let name = self.image_names.get(pool.name.as_str());
        name.map(String::as_str).or_else(|| self.image(pool))
    }

    pub fn version(&self, pool: &Pool) -> Result<&str> {
        let version = self.versions.get(pool.name.as_str());
        Ok(version.with_context(|| format!("pool {} has no version", pool.name))?)
    }

    /// Whether the pool's version ends in `.0` only because nothing gives its patch number.
    pub fn guesses_version(&self, pool: &Pool) -> bool {
        let usual = self.cluster.kubernetes.as_ref();
        pool.image.is_none()
            && pool
                .managed
                .as_ref()
                .is_some_and(|it| it.kubernetes.is_none())
            && usual.is_some_and(|it| it.version.patch.is_none())
    }

    /// In the order in which they can be applied: each after those that it refers to.
    pub fn objects(&self) -> Result<Vec<Object>> {
        match self.machines.controller {
            Controller::Capi => super::capi::objects(self),
            Controller::MachineController => super::machine_controller::objects(self),
        }
    }

    /// `body` has all but its name, namespace and kbuild's labels.
    pub fn object(&self, name: &str, pool: Option<&Pool>, part: Part, mut body: Value) -> Object {
        let metadata = &mut body["metadata"];
        metadata["name"] = json!(name);
        if metadata["namespace"].is_null() {
            metadata["namespace"] = json!(self.machines.namespace);
        }
        metadata["labels"][CLUSTER_LABEL] = json!(self.cluster.name);
        if let Some(pool) = pool {
            metadata["labels"][POOL_LABEL] = json!(pool.name);
        }
        Object {
            body,
            pool: pool.map(|pool| pool.name.clone()),
            part,
            hidden: BTreeMap::new(),
            extensions: Vec::new(),
            guesses_version: pool.is_some_and(|pool| self.guesses_version(pool)),
        }
    }

    /// Named by `stem` and the hash of all else in it, within the 63 characters of a label's value.
    pub fn template(&self, stem: &str, pool: &Pool, body: Value) -> Object {
        let mut object = self.object(stem, Some(pool), Part::Template, body);
        let mut content = object.body.clone();
        content.sort_all_objects();
        let hash = Digest::of(content.to_string().as_bytes()).to_string();
        let stem = &stem[..stem.floor_char_boundary(62 - HASH_LENGTH)];
        let stem = stem.trim_end_matches(['-', '.']);
        object.body["metadata"]["name"] = json!(format!("{stem}-{}", &hash[..HASH_LENGTH]));
        object
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    /// No null is in it, and no secret.
    pub body: Value,
    pub pool: Option<Name>,
    pub part: Part,
    /// For a Secret, what goes under each key of its `data`.
    pub hidden: BTreeMap<String, Hidden>,
    pub extensions: Vec<Extension>,
    /// See [`Inputs::guesses_version`].
    pub guesses_version: bool,
}

impl Object {
    pub fn name(&self) -> &str {
        self.body["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn kind(&self) -> &str {
        self.body["kind"].as_str().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// It owns a pool's machines: a MachineDeployment, a control plane or an etcd cluster.
    Group {
        is_autoscaled: bool,
    },
    /// It is named by its hash, and so never changes.
    Template,
    /// machine-controller's user data, which counts only while it names its group's revision.
    UserData,
    Other,
}

impl Part {
    pub fn group(managed: &Managed) -> Self {
        let is_autoscaled = managed.is_autoscaled();
        Self::Group { is_autoscaled }
    }
}

/// A value that takes the age key to read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hidden {
    /// A pool's whole user data.
    CloudInit(Name),
    /// The file at this path in the user data of a pool that pulls.
    PullFile(Name, &'static str),
    /// A file of the config, with the user's secrets in it.
    File(Body),
    /// That value in lines of base64, which no template or YAML reader changes.
    Base64(Box<Hidden>),
    /// These two are PEM.
    Certificate(secrets::Name),
    PrivateKey(secrets::Name),
}

/// A field that only some builds of a controller know. It is sent where the server's schema has it.
#[derive(Clone, Debug, PartialEq)]
pub struct Extension {
    /// Its key under `spec`.
    pub field: &'static str,
    pub value: Value,
    /// What follows where it is left out.
    pub warning: &'static str,
}
