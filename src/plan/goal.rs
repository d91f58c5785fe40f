//! What a host should hold.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kbuild_agent::config::{Account, NodePath, UnitName};
use kbuild_store::{Digest, map_in_order};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use super::Selection;
use crate::cluster::{self, Cluster, Host, Pool, SshKey, User};
use crate::node::{self, Entry, Inputs, Layer, UnitState};
use crate::pki::{self, Reason};
use crate::secrets::{Name, Secrets, Version};

const RECORD_VERSION: u32 = 1;
/// How long the agent lets a unit take to start.
const UNIT_START: Duration = Duration::from_secs(300);

pub struct Goal<'a> {
    pub host: &'a Host,
    pub stack: Stack<'a>,
}

impl<'a> Deref for Goal<'a> {
    type Target = Stack<'a>;

    fn deref(&self) -> &Stack<'a> {
        &self.stack
    }
}

/// The layers of one host, or of every node of a pool that pulls.
#[derive(Clone)]
pub struct Stack<'a> {
    pub pool: &'a Pool,
    /// The host's name, or else the pool's.
    pub name: &'a cluster::Name,
    /// The pool's layer.
    pub shared: Arc<Layer>,
    /// The host's layer, unless it is empty.
    pub own: Option<Layer>,
    /// The cluster's certificates and keys that are due or about to expire, whoever holds them.
    pub(super) due: Arc<BTreeMap<Name, Reason>>,
    /// The ssh keys in a listed host's user data, which no config can take back.
    pub(super) logins: &'a [SshKey],
}

/// Why each file of a generation is as it is. A node keeps it for the next plan.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Record {
    version: u32,
    pub files: BTreeMap<String, RecordedFile>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub logins: BTreeSet<Digest>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct RecordedFile {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub origin: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub inputs: Inputs,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<Name, Version>,
}

impl Record {
    /// One that is not understood only makes causes less exact.
    pub fn parse(value: &serde_json::Value) -> Option<Self> {
        let record = Self::deserialize(value).ok();
        record.filter(|record| record.version == RECORD_VERSION)
    }
}

/// `secrets` with a placeholder for each that is to be issued, and all that are due.
pub(super) fn as_if_issued(
    cluster: &Cluster,
    secrets: &Secrets,
    now: OffsetDateTime,
) -> Result<(Secrets, Arc<BTreeMap<Name, Reason>>)> {
    let wanted = pki::wanted(cluster)?;
    let due = pki::due(&wanted, secrets, now)?.into_iter();
    let due = due.map(|one| (one.wanted.name.clone(), one.reason));
    let due = Arc::new(BTreeMap::from_iter(due));
    let unissued = due.iter().filter(|(_, reason)| reason.calls_for_issuing());
    let secrets = secrets.with_placeholders(unissued.map(|(name, _)| name));
    Ok((secrets, due))
}

impl<'a> Goal<'a> {
    /// One for each selected host, by pool and then by name. Needs no key.
    ///
    /// What [`pki::renew`] would make is a placeholder in these, which is good for a plan and must
    /// never be applied: see [`Stack::awaits_issuing`].
    pub fn all(
        cluster: &'a Cluster,
        secrets: &Secrets,
        selection: &Selection,
        now: OffsetDateTime,
    ) -> Result<Vec<Self>> {
        let (secrets, due) = as_if_issued(cluster, secrets, now)?;
        let mut goals = Vec::new();
        for hosts in selection
            .hosts(cluster)
            .chunk_by(|a, b| a.0.name == b.0.name)
        {
            let shared = Arc::new(node::pool_layer(cluster, hosts[0].0, &secrets)?);
            goals.extend(map_in_order(hosts, |&(pool, host)| {
                let own = node::host_layer(cluster, pool, host, &shared, &secrets)?;
                let stack = Stack {
                    pool,
                    name: &host.name,
                    shared: shared.clone(),
                    own: (!own.is_empty()).then_some(own),
                    due: due.clone(),
                    logins: &cluster.ssh.authorized_keys,
                };
                anyhow::Ok(Self { host, stack })
            })?);
        }
        Ok(goals)
    }
}

impl Stack<'_> {
    /// The IDs of both layers.
    pub fn ids(&self) -> (Digest, Option<Digest>) {
        (self.config(), self.host_config())
    }

    pub fn config(&self) -> Digest {
        self.shared.id
    }

    pub fn host_config(&self) -> Option<Digest> {
        self.own.as_ref().map(|layer| layer.id)
    }

    /// The pool's, then the host's.
    pub fn layers(&self) -> impl DoubleEndedIterator<Item = &Layer> {
        std::iter::once(&*self.shared).chain(&self.own)
    }

    /// How long an agent may wait for units and checks: once to apply it, and again to go back.
    pub fn time_to_settle(&self) -> Duration {
        let checks = self.layers().flat_map(|layer| layer.bundle.checks.values());
        let longest = checks.map(|check| check.timeout.duration()).max();
        2 * (UNIT_START + longest.unwrap_or_default())
    }

    /// The secrets that it refers to, at their versions.
    pub fn secrets(&self) -> impl Iterator<Item = (&Name, &Version)> {
        self.layers().flat_map(|layer| &layer.secrets)
    }

    /// Whether it holds a placeholder. Issue, and make the goals again, before applying it.
    pub fn awaits_issuing(&self) -> bool {
        let mut reasons = self.secrets().filter_map(|(name, _)| self.due.get(name));
        reasons.any(Reason::calls_for_issuing)
    }

    /// Why it cannot be applied even after issuing.
    pub fn obstacle(&self) -> Option<String> {
        let name = self.layers().flat_map(|layer| &layer.unset).next()?;
        Some(match name.for_user() {
            Some(name) => format!("secret {name} is not set; run `kbuild secret set {name}`"),
            None => format!("{name} is not issued"),
        })
    }

    /// What to send as an apply's `inputs`.
    pub fn inputs(&self) -> serde_json::Value {
        let files = self.entries().into_iter().map(|(path, entry)| {
            let version = |name: &Name| Some((name.clone(), self.version(name)?.clone()));
            let file = RecordedFile {
                origin: entry.origin.clone(),
                inputs: entry.inputs.clone(),
                secrets: secrets_of(entry).filter_map(version).collect(),
            };
            (path.to_owned(), file)
        });
        serde_json::json!(Record {
            version: RECORD_VERSION,
            files: files.collect(),
            logins: self.login_ids(),
        })
    }

    /// They leave out the keys' comments.
    pub(super) fn login_ids(&self) -> BTreeSet<Digest> {
        let bodies = self
            .logins
            .iter()
            .filter_map(|key| key.split_whitespace().nth(1));
        bodies.map(|body| Digest::of(body.as_bytes())).collect()
    }

    pub(super) fn entry(&self, path: &str) -> Option<&Entry> {
        let mut omitted = self.own.iter().flat_map(|layer| &layer.omit.entries);
        let entry = (self.layers().rev()).find_map(|layer| layer.bundle.entries.get(path));
        entry.filter(|_| !omitted.any(|omitted| omitted.as_str() == path))
    }

    pub(super) fn entries(&self) -> BTreeMap<&str, &Entry> {
        self.merged(
            |layer| (&layer.bundle.entries, &layer.omit.entries),
            NodePath::as_str,
        )
    }

    pub(super) fn units(&self) -> BTreeMap<&str, &UnitState> {
        self.merged(
            |layer| (&layer.bundle.units, &layer.omit.units),
            UnitName::as_str,
        )
    }

    pub(super) fn users(&self) -> BTreeMap<&str, &User> {
        self.merged(
            |layer| (&layer.bundle.users, &layer.omit.users),
            Account::as_str,
        )
    }

    /// One table of both layers. `table` gives what a layer has, and what it takes out.
    fn merged<V, K: 'static>(
        &self,
        table: impl Fn(&Layer) -> (&BTreeMap<String, V>, &BTreeSet<K>),
        name_of: fn(&K) -> &str,
    ) -> BTreeMap<&str, &V> {
        let mut merged = BTreeMap::new();
        for (own, omitted) in self.layers().map(table) {
            for name in omitted {
                merged.remove(name_of(name));
            }
            merged.extend(own.iter().map(|(name, value)| (name.as_str(), value)));
        }
        merged
    }

    pub(super) fn version(&self, name: &Name) -> Option<&Version> {
        self.layers().find_map(|layer| layer.secrets.get(name))
    }
}

pub(super) fn secrets_of(entry: &Entry) -> impl Iterator<Item = &Name> {
    let body = entry.content.body().into_iter();
    body.flat_map(|body| &body.secrets).map(|(_, name)| name)
}
