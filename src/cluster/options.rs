//! What `[kubernetes]` says.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use crate::issuer::ServiceAccounts;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Options {
    /// Whether kbuild provides the pods' network. Without it, nothing may wait for Ready.
    pub pod_network: bool,
    pub kube_proxy: bool,
    pub dns: bool,
    /// In the order in which they are applied.
    pub manifests: Vec<Manifest>,
    /// The mirrors of each registry, in order of preference.
    pub registry_mirrors: BTreeMap<String, Vec<String>>,
    pub proxy: Proxy,
    pub oidc: Option<Oidc>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_accounts: Option<ServiceAccounts>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            pod_network: true,
            kube_proxy: true,
            dns: true,
            manifests: Vec::new(),
            registry_mirrors: BTreeMap::new(),
            proxy: Proxy::default(),
            oidc: None,
            service_accounts: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Manifest {
    /// As the spec gives it.
    pub path: String,
    pub bytes: Arc<[u8]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Proxy {
    pub http: Option<String>,
    pub https: Option<String>,
    /// Besides the cluster's own names and ranges.
    pub no_proxy: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Oidc {
    /// The API server's flags, each with the key under `kubernetes.oidc` that sets it.
    pub flags: Vec<(&'static str, &'static str, String)>,
    /// The issuer's CA, as PEM.
    pub ca: Option<Arc<[u8]>>,
}
