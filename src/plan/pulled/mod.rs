//! Pools that pull. Their nodes are not asked: what each holds is in its status, and what a change
//! would do there follows from the release that it holds.

mod image;
mod judge;
mod sift;
mod status;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;

use anyhow::Result;
use kbuild_agent::pull::{NodeStatus, Pointer, Release, Voucher};
use kbuild_cache::bucket::Version;
use kbuild_cache::keys::PublicKey;
use kbuild_store::Digest;
use serde_json::{Value, json};
use time::OffsetDateTime;

pub use image::ImageGoal;
pub use status::PoolStatus;

use super::goal::as_if_issued;
use super::{Nodes, Selection, Stack, Survey};
use crate::cluster::{Cluster, Name, Pool, Role};
use crate::node::{self, Layer};
use crate::pull::keys;
use crate::secrets::Secrets;

/// Among a release's inputs: the public half of the key that its secrets are sealed to.
const SEALED_TO: &str = "status_key";

/// What every node of a pool should hold. A key is absent until it is issued.
#[derive(Clone)]
pub struct PoolGoal<'a> {
    pub stack: Stack<'a>,
    pub image: ImageGoal,
    pub root: Option<PublicKey>,
    pub voucher: Option<Voucher>,
    pub status_key: Option<PublicKey>,
    /// In a rollback: the release that `stack` was read from.
    pub way_back: Option<Digest>,
    control_plane: Vec<&'a Pool>,
}

impl<'a> Deref for PoolGoal<'a> {
    type Target = Stack<'a>;

    fn deref(&self) -> &Stack<'a> {
        &self.stack
    }
}

/// What the store holds of one pool.
#[derive(Clone, Debug, Default)]
pub struct PoolSurvey {
    pub pointer: Option<Pointer>,
    /// Why the pointer that is there is not believed.
    pub foreign: Option<String>,
    /// Of the pointer's object, believed or not.
    pub version: Option<Version>,
    /// Those that the pointer or a node names, where they can be read.
    pub releases: BTreeMap<Digest, Stored>,
    pub nodes: BTreeMap<Name, NodeStatus>,
    /// Recent statuses that are not believed, and why.
    pub untrusted: BTreeMap<Name, String>,
    /// Nodes whose status is too old to be read.
    pub silent: BTreeSet<Name>,
}

#[derive(Clone, Debug)]
pub struct Stored {
    pub release: Release,
    pub inputs: Value,
    /// Absent if they were not read, or are missing or damaged.
    pub layers: Option<(Arc<Layer>, Option<Layer>)>,
    /// Some object of it was looked for, and is missing or damaged.
    pub is_broken: bool,
}

impl<'a> PoolGoal<'a> {
    /// One for each selected pool that pulls. Needs no key; see [`super::Goal::all`].
    pub fn all(
        cluster: &'a Cluster,
        secrets: &Secrets,
        selection: &Selection,
        now: OffsetDateTime,
    ) -> Result<Vec<Self>> {
        let pools = selection.pulling_pools(cluster);
        if pools.is_empty() {
            return Ok(Vec::new());
        }
        let (issued, due) = as_if_issued(cluster, secrets, now)?;
        let goal = |pool| {
            let shared = node::pool_layer(cluster, pool, &issued)?;
            let own = node::joining_layer(cluster, pool, &shared, &issued)?;
            Ok(Self {
                stack: Stack {
                    pool,
                    name: &pool.name,
                    shared: shared.into(),
                    own: (!own.is_empty()).then_some(own),
                    due: due.clone(),
                    logins: &[],
                },
                image: ImageGoal::default(),
                root: keys::root(secrets)?,
                voucher: keys::voucher(secrets)?,
                status_key: keys::status_key(secrets, &pool.name)?,
                way_back: None,
                control_plane: (cluster.pools.values())
                    .filter(|pool| pool.role == Role::ControlPlane)
                    .collect(),
            })
        };
        pools.into_iter().map(goal).collect()
    }

    pub fn awaits_issuing(&self) -> bool {
        self.stack.awaits_issuing() || self.voucher.is_none() || self.status_key.is_none()
    }

    /// Why the kubelet that it brings to a stock image must wait for the control plane, if it must.
    pub fn skew(&self, survey: &Survey) -> Option<String> {
        let bootstrap = self.pool.bootstrap.as_ref();
        let programs = bootstrap
            .filter(|_| self.way_back.is_none())?
            .programs
            .as_ref()?;
        let kubelet = programs.iter().find(|it| it.name == "kubelet")?;
        let wanted = super::nodes::series(&kubelet.version)?;
        let Nodes::Listed(nodes) = &survey.nodes else {
            return None;
        };
        // One on a stock image that is in this run gets the same version, and sooner.
        let mut pools = self.control_plane.clone();
        pools.retain(|pool| pool.bootstrap.is_none() || !survey.pools.contains_key(&pool.name));
        let servers = nodes.values().filter(|node| {
            pools.iter().any(|pool| {
                pool.hosts.contains_key(node.name.as_str())
                    || node.pulling_pool() == Some(pool.name.as_str())
            })
        });
        let running = servers.filter_map(|node| Some((node.kubelet?, &node.name)));
        let (oldest, name) = running.min().filter(|(oldest, _)| *oldest < wanted)?;
        Some(format!(
            "its kubelet {wanted} would be newer than the control plane, where {name} runs \
             {oldest}; give that its new image first, or pass --force"
        ))
    }

    /// What to store as a release's `inputs`.
    pub fn inputs(&self) -> Value {
        let mut inputs = self.stack.inputs();
        inputs[SEALED_TO] = json!(self.status_key);
        inputs
    }

    /// Whether `release` has these layers and this image.
    pub fn is(&self, release: Option<Digest>, found: &PoolSurvey) -> bool {
        let stored = release.and_then(|release| found.releases.get(&release));
        stored.is_some_and(|it| it.release.layers() == self.ids() && self.image.is_in(&it.release))
    }

    /// The release in the store that is this goal, if the pointer has one.
    pub fn release_in(&self, found: &PoolSurvey) -> Option<Digest> {
        self.find_release(found, |_| true)
    }

    /// Absent if a release is to be made. A node puts drift right when it is given another, so one
    /// that has drifted anywhere is made anew, and goes at the pool's pace.
    pub fn release_to_give(&self, found: &PoolSurvey) -> Option<Digest> {
        let drifted = found
            .nodes
            .values()
            .filter(|node| has_drift(node) || (self.image.is_due_on(node) && !node.is_applying));
        let drifted = BTreeSet::from_iter(drifted.filter_map(|node| node.release));
        self.find_release(found, |release| !drifted.contains(release))
    }

    fn find_release(
        &self,
        found: &PoolSurvey,
        will_do: impl Fn(&Digest) -> bool,
    ) -> Option<Digest> {
        let fits = |digest: &Digest| {
            found.releases.get(digest).is_some_and(|stored| {
                let sealed_to = stored.inputs.get(SEALED_TO);
                self.is(Some(*digest), found)
                    && sealed_to.is_none_or(|key| *key == json!(self.status_key))
            })
        };
        let pointer = found.pointer.as_ref()?;
        let named = pointer.stable.iter().chain(&pointer.candidate);
        (self.way_back).or(named
            .chain(pointer.admitted.keys())
            .copied()
            .find(|one| fits(one) && will_do(one)))
    }

    /// The goal of going back to `release`, unless its layers cannot be read.
    pub fn back_to(&self, release: Digest, found: &PoolSurvey) -> Option<Self> {
        let stored = found.releases.get(&release).filter(|one| !one.is_broken)?;
        Some(Self {
            stack: self.stack_of(stored)?,
            image: ImageGoal::of(Some(release), found),
            way_back: Some(release),
            ..self.clone()
        })
    }

    fn stack_of(&self, stored: &Stored) -> Option<Stack<'a>> {
        let (shared, own) = stored.layers.clone()?;
        Some(Stack {
            pool: self.stack.pool,
            name: self.stack.name,
            shared,
            own,
            due: Arc::default(),
            logins: &[],
        })
    }
}

fn has_drift(
    NodeStatus {
        agent, is_applying, ..
    }: &NodeStatus,
) -> bool {
    let is_exact =
        agent.drift.is_empty() && agent.unit_drift.is_empty() && agent.user_drift.is_empty();
    !is_exact && !is_applying
}

impl PoolSurvey {
    /// Whether there is a status of that name.
    pub fn knows(&self, name: &str) -> bool {
        self.nodes.contains_key(name)
            || self.untrusted.contains_key(name)
            || self.silent.contains(name)
    }

    /// Whether any machine holds a config, or may.
    pub fn is_begun(&self) -> bool {
        let is_unheard = !self.silent.is_empty() || !self.untrusted.is_empty();
        is_unheard || self.nodes.values().any(|node| self.held(node).is_some())
    }

    pub fn stable(&self) -> Option<Digest> {
        self.pointer.as_ref()?.stable
    }

    /// The releases that the pointer gives to any node.
    pub fn in_use(&self) -> impl Iterator<Item = &Release> {
        let named =
            (self.pointer.iter()).flat_map(|one| one.stable.iter().chain(one.admitted.keys()));
        named.filter_map(|digest| Some(&self.releases.get(digest)?.release))
    }

    /// The layers in force on a node. An empty config makes no generation.
    pub fn held(&self, node: &NodeStatus) -> Option<(Digest, Option<Digest>)> {
        match &node.agent.current {
            Some(current) => Some((current.config, current.host_config)),
            None => self.layers_of(node.release),
        }
    }

    /// A machine with no config or no Node is starting, refused or removed. It serves nothing, so it
    /// would make no canary, and it must hold no rollout up: it takes whatever is stable.
    pub fn is_outside(&self, pool: &Pool, node: &NodeStatus, survey: &Survey) -> bool {
        self.stable().is_some()
            && (self.held(node).is_none() || survey.lacks_node(pool, &node.name))
    }

    fn layers_of(&self, release: Option<Digest>) -> Option<(Digest, Option<Digest>)> {
        Some(self.releases.get(&release?)?.release.layers())
    }
}
