//! How far a pool that pulls, and each of its nodes, is from its goal.

use kbuild_agent::pull::NodeStatus;
use kbuild_store::Digest;
use serde::Serialize;

use super::judge::{SILENT, failure};
use super::{PoolGoal, PoolSurvey};
use crate::cluster::Name;
use crate::plan::Selection;
use crate::plan::status::{Hashes, HostStatus, View};

#[derive(Clone, Debug, Serialize)]
pub struct PoolStatus {
    pub name: Name,
    /// Why its pointer, or the number of its nodes, is not as the spec says.
    pub waiting_for: Vec<String>,
    /// What new nodes take.
    pub stable: Option<Hashes>,
    pub candidate: Option<Hashes>,
    /// The root hashes of their images, for a pool that takes them in place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stable_image: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub candidate_image: Option<String>,
    /// How many nodes are given something other than `stable`.
    pub admitted: usize,
    pub nodes: usize,
    /// Statuses that are too old to count.
    pub gone: usize,
    /// Why the store could not be read, or its pointer is not believed.
    pub error: Option<String>,
}

impl View<'_> {
    pub fn pool(&self, goal: &PoolGoal, selection: &Selection) -> (PoolStatus, Vec<HostStatus>) {
        let nothing = PoolSurvey::default();
        let found = self.survey.pool(goal.name).unwrap_or(&nothing);
        let goal = &goal.with_released_image(found);
        let (pointer, wanted) = (found.pointer.as_ref(), goal.release_in(found));
        let (mute, gone): (Vec<_>, Vec<_>) =
            (found.silent.iter()).partition(|name| self.survey.has_live_node(name, self.now));

        let heard = found.nodes.iter().map(|(name, node)| {
            let mut status = HostStatus::unknown(goal, name);
            status.take_in(&node.agent);
            status.waiting_for = shortfalls(goal, found, wanted, node, &status);
            status
        });
        let untrusted = found
            .untrusted
            .iter()
            .map(|(name, why)| (name, why.as_str()));
        let unheard = untrusted.chain(mute.into_iter().map(|name| (name, SILENT)));
        let unheard = unheard.map(|(name, why)| HostStatus {
            error: Some(why.into()),
            ..HostStatus::unknown(goal, name)
        });
        let hosts = (heard.chain(unheard)).filter(|host| selection.holds(goal.name, &host.name));
        let hosts = hosts.map(|host| self.conclude(goal.pool, host)).collect();

        let hashes = |release: Option<Digest>| {
            let (config, host_config) = found.layers_of(release)?;
            Some(Hashes {
                config,
                host_config,
            })
        };
        let unread = self
            .survey
            .pools
            .get(goal.name)
            .and_then(|found| found.as_ref().err());
        let error = unread.or(found.foreign.as_ref()).cloned();
        let mut waiting_for = Vec::from_iter(error.clone());
        if error.is_none() && selection.holds_pool(goal.name) {
            waiting_for = pool_shortfalls(goal, found, wanted);
        }
        let admitted = pointer.iter().flat_map(|one| one.admitted.values());
        let image = |release| Some(found.image_of(release)?.id.root_hash);
        let pool = PoolStatus {
            name: goal.name.clone(),
            waiting_for,
            stable: hashes(found.stable()),
            candidate: hashes(pointer.and_then(|one| one.candidate)),
            stable_image: image(found.stable()),
            candidate_image: image(pointer.and_then(|one| one.candidate)),
            admitted: admitted.map(|nodes| nodes.len()).sum(),
            nodes: found.nodes.len(),
            gone: gone.len(),
            error,
        };
        (pool, hosts)
    }
}

fn pool_shortfalls(goal: &PoolGoal, found: &PoolSurvey, wanted: Option<Digest>) -> Vec<String> {
    let mut all = Vec::new();
    if wanted.is_none() || wanted != found.stable() {
        let failed = found.pointer.as_ref().and_then(|one| one.failed.as_ref());
        all.push(
            match failed.filter(|(release, _)| Some(*release) == wanted) {
                Some((_, why)) => format!("its rollout stopped: {why}"),
                None if wanted.is_some() => "its rollout is not finished".into(),
                None => "its pointer does not have the spec's config; run kbuild reapply".into(),
            },
        );
    }
    let least = goal.pool.pulling.as_ref().map_or(0, |one| one.count.min);
    let count = found.nodes.len();
    if count < least as usize {
        all.push(format!("it has {count} of at least {least} nodes"));
    }
    all
}

fn shortfalls(
    goal: &PoolGoal,
    found: &PoolSurvey,
    wanted: Option<Digest>,
    node: &NodeStatus,
    status: &HostStatus,
) -> Vec<String> {
    let mut all = Vec::new();
    let held = found.held(node);
    if held != Some(goal.ids()) {
        all.push(match (failure(goal, wanted, node), held) {
            (Some(why), _) => format!("its config failed: {why}"),
            (None, None) => "no config has been applied".into(),
            (None, Some(_)) => "it holds another config".into(),
        });
    }
    all.extend(goal.image.shortfall(node));
    if node.is_applying || node.agent.pending.is_some() {
        all.push("a change is under way".into());
    }
    all.extend(node.problem.clone());
    let unhealthy = node.etcd.iter().flat_map(|view| &view.unhealthy);
    all.extend(unhealthy.map(|seat| format!("etcd is not healthy on seat {seat}")));
    all.extend(status.drift_in_words());
    let unwell = status.health.iter().filter(|one| one.problem.is_some());
    all.extend(unwell.map(ToString::to_string));
    all
}
