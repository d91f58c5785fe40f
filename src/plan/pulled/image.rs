//! The image of a pool that takes one in place, and which of its nodes reboot into it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use kbuild_agent::pull::{NodeStatus, Release};
use kbuild_agent::slots::{ImageId, Slots};
use kbuild_store::Digest;

use super::{PoolGoal, PoolSurvey};
use crate::cluster::{Cluster, Name};
use crate::plan::causes::few;
use crate::plan::nodes::series;
use crate::plan::skew::{self, Member, Way};
use crate::plan::{HostPlan, NoImage, Plan, Survey, WantedImage, images};

/// A pool without `update = "in-place"` has the default, and its releases name no image.
#[derive(Clone, Debug, Default)]
pub struct ImageGoal {
    pub wanted: Option<WantedImage>,
    /// The spec's was not to be had or not asked for, so `wanted` is the stable release's.
    pub is_kept: bool,
    pub lack: Option<NoImage>,
}

impl ImageGoal {
    /// `offered` is absent if only configs are compared.
    pub fn new(offered: Option<Result<WantedImage, NoImage>>, found: &PoolSurvey) -> Self {
        match offered {
            Some(Ok(wanted)) => Self {
                wanted: Some(wanted),
                ..Self::default()
            },
            other => Self {
                wanted: found.image_of(found.stable()),
                is_kept: true,
                lack: other.and_then(Result::err),
            },
        }
    }

    pub(super) fn of(release: Option<Digest>, found: &PoolSurvey) -> Self {
        Self {
            wanted: found.image_of(release),
            ..Self::default()
        }
    }

    pub fn id(&self) -> Option<&ImageId> {
        self.wanted.as_ref().map(|wanted| &wanted.id)
    }

    pub(super) fn is_in(&self, release: &Release) -> bool {
        release.image.as_ref().map(|image| &image.manifest.id) == self.id()
    }

    /// Whether the node can take this image, and has yet to.
    pub fn is_due_on(&self, node: &NodeStatus) -> bool {
        let pair = self.id().and_then(|id| Some((id, slots_of(node)?)));
        pair.is_some_and(|(id, slots)| !slots.running.is(id) || slots.is_on_trial)
    }

    /// Why a node that reports its pool's config is not as it should be.
    pub(super) fn shortfall(&self, node: &NodeStatus) -> Option<String> {
        let id = self.id().filter(|_| self.is_due_on(node))?;
        let slots = slots_of(node)?;
        let failure = slots.failure.as_ref().filter(|it| it.image.is(id));
        Some(match failure {
            _ if slots.running.is(id) => format!("image {id} is not confirmed yet"),
            Some(failure) => format!("image {id} was not kept: {}", failure.why),
            None => format!("it runs image {}, and its pool has {id}", slots.running),
        })
    }
}

/// `None` for a node that cannot take an image. Until a release names one, it tells only its root.
fn slots_of(node: &NodeStatus) -> Option<Cow<'_, Slots>> {
    if let Some(slots) = &node.slots {
        return Some(Cow::Borrowed(slots));
    }
    let root_hash = node.agent.root_hash.clone();
    Some(Cow::Owned(Slots {
        running: ImageId {
            root_hash: root_hash.filter(|_| node.agent.has_slots)?,
            boot: None,
        },
        boot_id: String::new(),
        idle_size: u64::MAX,
        is_on_trial: false,
        previous: None,
        failure: None,
        kubernetes: None,
        origin: None,
    }))
}

impl PoolSurvey {
    pub fn image_of(&self, release: Option<Digest>) -> Option<WantedImage> {
        let image = self.releases.get(&release?)?.release.image.as_ref()?;
        Some(WantedImage {
            id: image.manifest.id.clone(),
            root_size: image.manifest.root_size,
            kubernetes: image.kubernetes.clone(),
        })
    }
}

impl PoolGoal<'_> {
    /// For those who build no image: the goal with that of the rollout under way, or else stable's.
    pub(super) fn with_released_image(&self, found: &PoolSurvey) -> Self {
        let candidate = found.pointer.as_ref().and_then(|it| it.candidate);
        let candidate = candidate.filter(|it| found.layers_of(Some(*it)) == Some(self.ids()));
        let release = candidate.or(found.stable());
        Self {
            image: ImageGoal::of(release.filter(|_| self.pool.pulls_images()), found),
            ..self.clone()
        }
    }

    fn image_name(&self) -> &Name {
        self.pool.image.as_ref().unwrap_or(self.name)
    }

    /// What it means for the pool, if the stable release has another image.
    pub(super) fn image_cause(&self, found: &PoolSurvey) -> Option<String> {
        let stable = found.image_of(found.stable()).map(|it| it.id);
        let id = self.image.id().filter(|id| stable.as_ref() != Some(id))?;
        Some(format!("give new nodes image/{} {id}", self.image_name()))
    }

    pub(super) fn add_reboot(&self, plan: &mut HostPlan, node: &NodeStatus, survey: &Survey) {
        let wanted = self.image.wanted.as_ref();
        let wanted = wanted.filter(|_| self.image.is_due_on(node));
        let (Some(wanted), Some(slots)) = (wanted, slots_of(node)) else {
            return;
        };
        if self.image.is_kept {
            return plan.refuse(format!(
                "it runs image {}, and would reboot into its pool's {}, but images are left out of \
                 this run; finish that update, or undo it with `kbuild rollback`",
                slots.running, wanted.id
            ));
        }
        images::judge(plan, self, survey, self.image_name(), wanted, &slots);
        plan.drains = plan.switch.is_some() && self.pool.has_nodes();
    }

    pub(super) fn image_warnings(&self, found: &PoolSurvey) -> Vec<String> {
        let (pool, name, mut all) = (self.name, self.image_name(), Vec::new());
        if let Some(NoImage::Unavailable(why)) = &self.image.lack {
            all.push(format!(
                "only configs are compared for pool {pool}, as image/{name} is left out: {why}"
            ));
        }
        let Some(id) = self.image.id() else {
            return all;
        };
        let stuck = found.nodes.iter().filter(|(_, node)| {
            !node.agent.has_slots && node.agent.root_hash.as_ref() != Some(&id.root_hash)
        });
        let stuck = Vec::from_iter(stuck.map(|(name, _)| name.as_str()));
        if !stuck.is_empty() {
            all.push(format!(
                "only configs are compared for {}, where the agent is too old to take image/{name} \
                 in place, or no kbuild image runs; run `kbuild lock --update agent`, and replace \
                 each such machine once with one from the new image",
                few(&stuck)
            ));
        }
        let is_first = found.stable().is_some() && found.image_of(found.stable()).is_none();
        if is_first && found.nodes.values().any(|it| self.image.is_due_on(it)) {
            all.push(format!(
                "pool {pool}'s stable release names no image, so `kbuild rollback` would bring \
                 back only its config"
            ));
        }
        all
    }
}

impl Plan {
    /// Refuses a pool whose new image has a kubelet that the control plane cannot serve. Call it
    /// after [`Self::add_images`] and [`Self::add_pools`].
    pub fn check_pools_skew(&mut self, cluster: &Cluster, goals: &[PoolGoal], survey: &Survey) {
        let version = |image: &WantedImage| series(image.kubernetes.as_ref()?);
        let moving = BTreeMap::from_iter(self.hosts.iter().filter_map(|host| {
            Some((
                host.name.as_str(),
                host.switch.as_ref()?.kubernetes.as_deref()?,
            ))
        }));
        for (goal, plan) in goals.iter().zip(&mut self.pools) {
            let image = goal.image.wanted.as_ref().filter(|_| goal.pool.has_nodes());
            let Some((image, found)) = image.zip(survey.pool(goal.name)) else {
                continue;
            };
            let mut members = images::members(cluster, survey, &moving);
            // The pool stands for its nodes, present and future, under a name that no host has.
            members.push(Member {
                name: "",
                is_control_plane: false,
                runs: found.image_of(found.stable()).as_ref().and_then(version),
                gets: version(image),
            });
            if let Some(why) = skew::refusals(&members, Way::Forward).remove("") {
                plan.refuse(why);
            }
        }
    }
}
