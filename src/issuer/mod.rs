//! The issuer of service account tokens, and the documents by which others verify them. Pure.
//!
//! [`documents`] makes their bytes, [`publication`] says how a store's copies differ, and [`policy`]
//! is what lets everybody read them there.

mod documents;
pub mod policy;
mod publication;

use std::path::PathBuf;

use serde::Serialize;

pub use documents::{Document, key_name};
pub use publication::{Held, MEDIA_TYPE, Publication};

use crate::cluster::{CacheUrl, Cluster, Kubernetes};

pub const TABLE: &str = "kubernetes.service_accounts";
/// The API server's flag. Given several times, the first signs and all are accepted.
pub const FLAG: &str = "service-account-issuer";

/// What [`TABLE`] says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ServiceAccounts {
    /// Exactly as tokens have it. There whenever the store is.
    pub issuer: Option<String>,
    pub accepted_issuers: Vec<String>,
    /// A bucket or a folder; never a registry.
    pub discovery_store: Option<CacheUrl>,
    /// In a trial, the folder that takes the store's place.
    #[serde(skip)]
    pub trial_folder: Option<PathBuf>,
}

impl ServiceAccounts {
    pub fn of(cluster: &Cluster) -> Option<&Self> {
        (cluster.kubernetes.as_ref()?.options.service_accounts).as_ref()
    }

    /// For messages: without its settings.
    pub fn store_name(&self) -> Option<String> {
        let url = self.discovery_store.as_ref()?;
        Some(match (&self.trial_folder, url.split_once('?')) {
            (Some(folder), _) => folder.display().to_string(),
            (None, Some((name, _))) if url.contains("://") => name.to_owned(),
            (None, _) => url.to_string(),
        })
    }
}

/// The issuer that the documents are about, if the spec has one of its own.
pub fn public(cluster: &Cluster) -> Option<&str> {
    ServiceAccounts::of(cluster)?.issuer.as_deref()
}

/// Each issuer whose tokens the API server takes, once. The first is the one that it signs with.
///
/// The cluster's internal name is always there, since it is the issuer until the spec names another.
pub fn accepted(kubernetes: &Kubernetes) -> Vec<String> {
    let internal = format!("https://kubernetes.default.svc.{}", kubernetes.domain);
    let own = kubernetes.options.service_accounts.iter();
    let first = own.clone().filter_map(|own| own.issuer.as_ref());
    let others = own.flat_map(|own| &own.accepted_issuers);
    let mut all = Vec::new();
    for issuer in first.chain([&internal]).chain(others) {
        if !all.contains(issuer) {
            all.push(issuer.clone());
        }
    }
    all
}
