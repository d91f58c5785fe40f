//! Cluster API's objects, in v1beta2.

pub mod aws_iam;
pub mod bootstrap;
pub mod cloud_controller;
mod cluster;
pub mod components;
pub mod config;
mod control_plane;
pub mod etcd;
pub mod group;
pub mod health;
pub mod infrastructure;
pub mod kube_vip;
mod resource_set;
pub mod runtime;
pub mod user_data;
mod workers;

use anyhow::{Context, Result};
use serde_json::{Value, json};

pub use etcd::ETCD_PLACEHOLDER;

use super::objects::{Inputs, Object, Part};
use crate::cluster::{Kubernetes, Managed, Pool, Role};
use crate::provider::Settings;
use crate::provider::capi::group_name;

pub const CORE: &str = "cluster.x-k8s.io/v1beta2";
pub const CLUSTER_NAME_LABEL: &str = "cluster.x-k8s.io/cluster-name";

pub fn objects(inputs: &Inputs) -> Result<Vec<Object>> {
    let pools = inputs.cluster.managed_pools();
    let scopes = pools.map(|(pool, managed)| Scope::new(inputs, pool, managed));
    let scopes = scopes.collect::<Result<Vec<_>>>()?;
    let with_role = |role| scopes.iter().filter(move |it| it.pool.role == role);
    // With none, the pools join a Cluster that is somebody else's.
    let main = with_role(Role::ControlPlane).next();

    let mut all = Vec::new();
    if let Some(main) = main {
        let infrastructure = infrastructure::cluster(main)?;
        all.push(infrastructure.clone());
        let mut etcd = None;
        for scope in with_role(Role::Etcd) {
            all.extend(etcd::objects(scope)?);
            etcd = all.last().cloned();
        }
        all.extend(aws_iam::secret(main)?);
        all.extend(control_plane::objects(main)?);
        all.push(cluster::object(main, &infrastructure, etcd.as_ref()));
    }
    for scope in with_role(Role::Worker) {
        all.extend(workers::objects(scope)?);
    }
    all.extend(scopes.iter().filter_map(health::check));
    if let Some(main) = main {
        all.extend(cloud_controller::objects(main));
        all.extend(aws_iam::authenticator(main));
        all.extend(resource_set::of_manifests(main)?);
    }
    Ok(all)
}

/// A pool in its cluster. What belongs to the whole cluster is made in the control plane's.
struct Scope<'a> {
    inputs: &'a Inputs<'a>,
    kubernetes: &'a Kubernetes,
    /// `[machines]`.
    shared: &'a Settings,
    /// `[machines.PLATFORM]`.
    site: &'a Settings,
    pool: &'a Pool,
    managed: &'a Managed,
}

impl<'a> Scope<'a> {
    fn new(inputs: &'a Inputs, pool: &'a Pool, managed: &'a Managed) -> Result<Self> {
        let site = inputs.machines.platforms.get(&managed.platform);
        Ok(Self {
            inputs,
            kubernetes: (inputs.cluster.kubernetes.as_ref()).context("no Kubernetes version")?,
            shared: &inputs.machines.settings,
            site: site.with_context(|| format!("no [machines.{}]", managed.platform))?,
            pool,
            managed,
        })
    }

    fn cluster_name(&self) -> &str {
        self.inputs.cluster.name.as_str()
    }

    fn group_name(&self) -> String {
        group_name(self.inputs.cluster, self.pool, self.managed)
    }

    /// Of Kubernetes, on this pool.
    fn minor(&self) -> u16 {
        let version = self.inputs.version(self.pool).ok();
        let minor = version.and_then(|text| text.split('.').nth(1)?.parse().ok());
        minor.unwrap_or(self.kubernetes.version.minor)
    }

    fn endpoint(&self) -> Value {
        let endpoint = self.kubernetes.endpoint.as_ref();
        json!(endpoint.map(|at| json!({"host": at.host, "port": at.port})))
    }

    /// An object that is the whole cluster's.
    fn object(&self, name: &str, body: Value) -> Object {
        (self.inputs).object(name, None, Part::Other, self.labelled(body))
    }

    /// An object that is this pool's.
    fn own_object(&self, name: &str, part: Part, body: Value) -> Object {
        (self.inputs).object(name, Some(self.pool), part, self.labelled(body))
    }

    fn template(&self, api_version: &str, kind: &str, spec: Value) -> Object {
        let mut body = self.labelled(json!({"apiVersion": api_version, "kind": kind}));
        body["spec"]["template"]["spec"] = spec;
        let stem = format!("{}-{}", self.cluster_name(), self.pool.name);
        self.inputs.template(&stem, self.pool, body)
    }

    fn labelled(&self, mut body: Value) -> Value {
        body["metadata"]["labels"][CLUSTER_NAME_LABEL] = json!(self.cluster_name());
        body
    }
}

/// Without its nulls, empty lists and empty tables, which v1beta2 refuses.
fn tidy(mut value: Value) -> Value {
    fn keep(value: &mut Value) -> bool {
        match value {
            Value::Array(items) => items.retain_mut(keep),
            Value::Object(entries) => entries.retain(|_, item| keep(item)),
            _ => return !value.is_null(),
        }
        *value != json!([]) && *value != json!({})
    }
    keep(&mut value);
    value
}

/// As v1beta2 refers to an object: the version is left to the provider's contract.
fn reference(to: &Object) -> Value {
    let version = to.body["apiVersion"].as_str().unwrap_or_default();
    json!({"apiGroup": version.split('/').next(), "kind": to.kind(), "name": to.name()})
}
