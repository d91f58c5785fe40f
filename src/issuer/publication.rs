//! How the documents in a store differ from the spec's.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use serde_json::Value;

use super::{Document, ServiceAccounts, key_name};
use crate::cluster::Cluster;
use crate::secrets::Secrets;

pub const MEDIA_TYPE: &str = "application/json";

/// A document as a store has it.
pub struct Held {
    pub bytes: Vec<u8>,
    /// Absent where the store keeps none.
    pub media_type: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Publication {
    /// What is to be written, in that order, and why.
    pub due: Vec<(Document, Vec<String>)>,
    pub awaits_key: bool,
    /// Why the store could not be read. Then all is due.
    pub unread: Option<String>,
    /// Why writing would shut out the tokens of another cluster, or of this one.
    pub foreign: Option<String>,
}

impl Publication {
    /// `read` is asked only if the spec names a store.
    pub fn new(
        cluster: &Cluster,
        secrets: &Secrets,
        read: impl Fn(Document) -> Result<Option<Held>>,
    ) -> Result<Self> {
        let mut all = Self::default();
        let Some(store) = ServiceAccounts::of(cluster).and_then(ServiceAccounts::store_name) else {
            return Ok(all);
        };
        for document in Document::ALL {
            let wanted = document.bytes(cluster, secrets)?;
            all.awaits_key |= wanted.is_none();
            let mut held = None;
            if all.unread.is_none() {
                match read(document) {
                    Ok(found) => held = found,
                    Err(error) => all.unread = Some(format!("{error:#}")),
                }
            }
            let (old, new) = (held.as_ref().map(|it| &*it.bytes), wanted.as_deref());
            let mut reasons = match document {
                Document::Keys => key_changes(old, new),
                Document::Configuration => Vec::from_iter(issuer_change(old, new)),
            };
            if reasons.is_empty() && old != new {
                reasons.push("its text differs".into());
            }
            let media_type = held.as_ref().and_then(|it| it.media_type.as_deref());
            if let Some(other) = media_type.filter(|it| !it.starts_with(MEDIA_TYPE)) {
                reasons.push(format!("content type {other} → {MEDIA_TYPE}"));
            }
            if all.unread.is_some() {
                reasons = vec!["the store was not read".into()];
            }
            let theirs = key_ids(old);
            if !theirs.is_empty() && theirs.is_disjoint(&key_ids(new)) {
                all.foreign = Some(format!(
                    "{store} lists only keys that this checkout lacks, whose tokens would no longer \
                     verify; get kbuild.secrets from version control, give each cluster a \
                     `discovery_store` of its own"
                ));
            }
            if !reasons.is_empty() {
                let cause = |why: String| format!("publish to {store}: {why}");
                (all.due).push((document, reasons.into_iter().map(cause).collect()));
            }
        }
        Ok(all)
    }

    pub fn check_read(&self) -> Result<()> {
        match &self.unread {
            Some(why) => bail!("cannot compare the issuer's documents: {why}"),
            None => Ok(()),
        }
    }

    /// Refuses what `reapply` must not start without `--force`.
    pub fn check(&self, force: bool) -> Result<()> {
        let unread = self.check_read().err();
        let unread = unread.map(|error| format!("{error}; mend the store"));
        match self.foreign.clone().or(unread) {
            Some(why) if !force => bail!("no host was changed: {why}, or pass --force"),
            _ => Ok(()),
        }
    }
}

fn parsed(bytes: Option<&[u8]>) -> Value {
    serde_json::from_slice(bytes.unwrap_or_default()).unwrap_or_default()
}

fn key_ids(bytes: Option<&[u8]>) -> BTreeSet<String> {
    let set = parsed(bytes);
    let keys = set["keys"].as_array().into_iter().flatten();
    keys.filter_map(|key| Some(key["kid"].as_str()?.to_owned()))
        .collect()
}

fn key_changes(old: Option<&[u8]>, new: Option<&[u8]>) -> Vec<String> {
    let (before, after) = (key_ids(old), key_ids(new));
    let unissued = new.is_none().then(key_name);
    let unissued = unissued.map(|name| format!("add {name}, which is not issued yet"));
    let added = after.difference(&before).map(|id| format!("add key {id}"));
    let removed = (before.difference(&after)).map(|id| format!("remove key {id}"));
    unissued.into_iter().chain(added).chain(removed).collect()
}

fn issuer_change(old: Option<&[u8]>, new: Option<&[u8]>) -> Option<String> {
    let [old, new] = [old, new].map(|bytes| Some(parsed(bytes)["issuer"].as_str()?.to_owned()));
    let from = old.as_deref().unwrap_or("(none)");
    (old != new).then(|| format!("issuer {from} → {}", new.as_deref().unwrap_or("(none)")))
}
