//! The kinds that an API server serves, where it serves them, and reading its JSON.

use kbuild_agent::kubernetes::escape;
use serde_json::Value;

/// A kind, at a version that the server serves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resource {
    pub api_version: String,
    pub kind: String,
    pub plural: String,
}

/// The server does not serve a kind at the version that was asked for.
#[derive(Debug, thiserror::Error)]
pub enum Unserved {
    #[error("the CRD for {kind} in {group} is missing; install the controller that brings it")]
    Missing { group: String, kind: String },
    #[error(
        "{kind} is served as {served}, but not as {wanted}; install a release of its controller \
         that serves that version"
    )]
    Version {
        kind: String,
        wanted: String,
        served: String,
    },
}

/// Empty for Kubernetes's core.
pub fn group_of(api_version: &str) -> &str {
    api_version.rsplit_once('/').map_or("", |(group, _)| group)
}

/// None, where `value` is no list.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Empty, where `value` is no text.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn root(api_version: &str) -> String {
    match group_of(api_version) {
        "" => format!("/api/{api_version}"),
        _ => format!("/apis/{api_version}"),
    }
}

impl Resource {
    pub fn new(api_version: &str, kind: &str, plural: &str) -> Self {
        Self {
            api_version: api_version.into(),
            kind: kind.into(),
            plural: plural.into(),
        }
    }

    /// With no namespace, that of all namespaces.
    pub fn collection(&self, namespace: Option<&str>) -> String {
        let within = namespace.map(|name| format!("/namespaces/{}", escape(name)));
        let (root, within) = (root(&self.api_version), within.unwrap_or_default());
        format!("{root}{within}/{}", self.plural)
    }

    pub fn path(&self, namespace: Option<&str>, name: &str) -> String {
        format!("{}/{}", self.collection(namespace), escape(name))
    }
}
