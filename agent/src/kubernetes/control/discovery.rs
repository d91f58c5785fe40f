//! Finding an object's URL from its kind. What it learns holds for one pass only.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::manifests::Identity;
use crate::kubernetes::api::{Api, escape};

pub struct Discovery<'a> {
    api: &'a Api,
    served: BTreeMap<String, Resources>,
}

#[derive(Default, Deserialize)]
struct Resources {
    resources: Vec<Resource>,
}

#[derive(Deserialize)]
struct Resource {
    name: String,
    kind: String,
    namespaced: bool,
}

pub struct Location {
    /// With a namespace exactly if its kind has one.
    pub identity: Identity,
    pub path: String,
}

impl<'a> Discovery<'a> {
    pub fn new(api: &'a Api) -> Self {
        Self {
            api,
            served: BTreeMap::new(),
        }
    }

    /// `None` if the server has no such kind in that version.
    pub fn locate(&mut self, identity: &Identity, version: &str) -> Result<Option<Location>> {
        let mut path = match identity.group.as_str() {
            "" => format!("/api/{}", escape(version)),
            group => format!("/apis/{}/{}", escape(group), escape(version)),
        };
        if !self.served.contains_key(&path) {
            self.served
                .insert(path.clone(), self.api.find(&path)?.unwrap_or_default());
        }
        let mut resources = self.served[&path].resources.iter();
        let Some(resource) =
            resources.find(|one| one.kind == identity.kind && !one.name.contains('/'))
        else {
            return Ok(None);
        };
        let namespace = resource.namespaced.then(|| {
            identity
                .namespace
                .clone()
                .unwrap_or_else(|| "default".into())
        });
        path.extend(
            namespace
                .iter()
                .map(|name| format!("/namespaces/{}", escape(name))),
        );
        path += &format!("/{}/{}", resource.name, escape(&identity.name));
        let identity = Identity {
            namespace,
            ..identity.clone()
        };
        Ok(Some(Location { identity, path }))
    }

    /// The version that an object was applied in may have been retired since.
    pub fn locate_in_any_version(&mut self, identity: &Identity) -> Result<Option<Location>> {
        if identity.group.is_empty() {
            return self.locate(identity, "v1");
        }
        let group: Value = self
            .api
            .find(&format!("/apis/{}", escape(&identity.group)))?
            .unwrap_or_default();
        let versions = group["versions"].as_array().into_iter().flatten();
        let versions = versions.filter_map(|one| one["version"].as_str());
        let mut found = versions.filter_map(|version| self.locate(identity, version).transpose());
        found.next().transpose()
    }
}
