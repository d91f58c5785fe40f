//! Objects of any kind on an API server, found through its discovery.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, anyhow};
use kbuild_agent::kubernetes::Call;
use serde_json::Value;

use super::client::Client;
use super::resource::{Resource, Unserved, group_of, items, root, text};
use crate::converge::api::{Api, Transport, escape};

pub struct Server<'a> {
    transport: Box<dyn Transport + 'a>,
    /// Which server this is, for people.
    pub name: String,
    /// By API version.
    known: Mutex<BTreeMap<String, Vec<Resource>>>,
}

/// Asks again while the server says that it is busy, as it does on the first request for a kind.
struct Patient<T>(T);

impl<T: Transport> Transport for Patient<T> {
    fn send(&self, call: &Call) -> Result<(u16, String)> {
        let mut answer = self.0.send(call)?;
        let mut pauses = (0..10).map(|n| Duration::from_millis(20 << n));
        while let (429, Some(pause)) = (answer.0, pauses.next()) {
            sleep(pause);
            answer = self.0.send(call)?;
        }
        Ok(answer)
    }
}

impl From<Client> for Server<'_> {
    fn from(client: Client) -> Self {
        let name = client.description();
        Self::new(client, name)
    }
}

impl<'a> Server<'a> {
    pub fn new(transport: impl Transport + 'a, name: String) -> Self {
        Self {
            transport: Box::new(Patient(transport)),
            name,
            known: Mutex::default(),
        }
    }

    pub fn api(&self) -> Api<'_> {
        Api(&*self.transport)
    }

    fn discover(&self, api_version: &str) -> Result<Vec<Resource>> {
        let listed = self.api().find(&root(api_version))?.unwrap_or_default();
        let all = items(&listed["resources"]).iter();
        let all = all.map(|it| Resource::new(api_version, text(&it["kind"]), text(&it["name"])));
        Ok(all.filter(|it| !it.plural.contains('/')).collect())
    }

    /// Every kind of a group at each of its versions, the preferred version first.
    pub fn group(&self, group: &str) -> Result<Vec<Resource>> {
        let listed = self.api().find(&format!("/apis/{group}"))?;
        let mut all = Vec::new();
        for version in items(&listed.unwrap_or_default()["versions"]) {
            all.extend(self.discover(text(&version["groupVersion"]))?);
        }
        Ok(all)
    }

    /// Fails with [`Unserved`] where the server says so. Only what was found is remembered.
    pub fn resource(&self, api_version: &str, kind: &str) -> Result<Resource> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let known = known.entry(api_version.to_owned()).or_default();
        if known.iter().all(|it| it.kind != kind) {
            *known = self.discover(api_version)?;
        }
        if let Some(found) = known.iter().find(|it| it.kind == kind) {
            return Ok(found.clone());
        }
        let group = group_of(api_version);
        let others = self.group(group)?.into_iter().filter(|it| it.kind == kind);
        let served = Vec::from_iter(others.map(|it| it.api_version)).join(" and ");
        let (group, kind, wanted) = (group.into(), kind.into(), api_version.into());
        Err(anyhow!(match served.is_empty() {
            true => Unserved::Missing { group, kind },
            false => Unserved::Version {
                kind,
                wanted,
                served
            },
        }))
    }

    pub fn find(&self, resource: &Resource, namespace: &str, name: &str) -> Result<Option<Value>> {
        self.api().find(&resource.path(Some(namespace), name))
    }

    /// `selector` is one of labels, and may be empty.
    pub fn list(
        &self,
        resource: &Resource,
        namespace: Option<&str>,
        selector: &str,
    ) -> Result<Vec<Value>> {
        let query = format!("&labelSelector={}", escape(selector));
        let mut all = self.api().list(&resource.collection(namespace), &query)?;
        // Lists of built-in kinds leave these out.
        for object in all.iter_mut().filter(|it| it.is_object()) {
            object["apiVersion"] = resource.api_version.as_str().into();
            object["kind"] = resource.kind.as_str().into();
        }
        Ok(all)
    }

    /// The keys that the server's schema allows under a kind's `spec`. Any user may ask.
    pub fn spec_keys(&self, resource: &Resource) -> Result<Vec<String>> {
        let path = format!("/openapi/v3{}", root(&resource.api_version));
        let document = self.api().find(&path)?.unwrap_or_default();
        let schemas = document["components"]["schemas"].as_object();
        let mut schemas = schemas.into_iter().flat_map(|all| all.values());
        let schema = schemas.find(|schema| {
            let kinds = items(&schema["x-kubernetes-group-version-kind"]);
            kinds.iter().any(|it| text(&it["kind"]) == resource.kind)
        });
        let Some(schema) = schema else {
            let kind = &resource.kind;
            anyhow::bail!("the server has not published its schema of {kind} yet; try again");
        };
        let keys = schema["properties"]["spec"]["properties"].as_object();
        Ok(Vec::from_iter(
            keys.into_iter().flat_map(|it| it.keys().cloned()),
        ))
    }
}
