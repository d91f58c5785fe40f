//! Which listed hosts reboot into another image.

use std::collections::BTreeMap;

use kbuild_agent::slots::{ImageId, Slots};

use super::causes::few;
use super::skew::{self, Member};
use super::{Action, Goal, HostPlan, Plan, Survey};
use crate::cluster::{Cluster, KubernetesVersion, Name};

/// A pool's image, as the spec and the lock have it now.
#[derive(Clone, Debug)]
pub struct WantedImage {
    pub id: ImageId,
    pub root_size: u64,
    pub kubernetes: Option<String>,
}

/// Why hosts cannot have an image.
#[derive(Clone, Debug)]
pub enum NoImage {
    /// It cannot be had here and now, which must not keep configs from hosts.
    Unavailable(String),
    TooLarge(String),
}

/// By the images' names.
pub type WantedImages = BTreeMap<Name, Result<WantedImage, NoImage>>;

#[derive(Clone, Debug)]
pub struct Switch {
    pub to: ImageId,
    /// For a rollback, the generation that goes with that image.
    pub generation: Option<u64>,
    pub upgrades_control_plane: bool,
}

impl HostPlan {
    /// Makes a reboot of it, after a drain where pods may run.
    pub fn reboot(&mut self, goal: &Goal, survey: &Survey, switch: Switch, cause: String) {
        self.action = Action::Reboot;
        self.causes.insert(0, cause);
        self.drains = goal.pool.has_nodes() && survey.may_run_pods(goal.name);
        self.needs_apply = true;
        self.switch = Some(switch);
    }

    fn refuse(&mut self, why: String) {
        self.action = Action::Reboot;
        self.causes.insert(0, why.clone());
        (self.error, self.switch) = (Some(why.clone()), None);
        self.refusal = Some(why);
    }
}

impl Plan {
    /// Whether a control-plane host that is set up gets another version of Kubernetes.
    pub fn upgrades_control_plane(&self) -> bool {
        let mut switches = self.hosts.iter().filter_map(|host| host.switch.as_ref());
        switches.any(|switch| switch.upgrades_control_plane)
    }

    pub fn add_images(
        &mut self,
        cluster: &Cluster,
        goals: &[Goal],
        survey: &Survey,
        images: &WantedImages,
    ) {
        let mut left_out = BTreeMap::<String, Vec<&str>>::new();
        let mut versions = BTreeMap::new();
        for (goal, plan) in goals.iter().zip(&mut self.hosts) {
            let name = goal.pool.image.as_ref().filter(|_| plan.error.is_none());
            let (Some(name), Some(slots)) = (name, survey.slots.get(goal.name)) else {
                continue;
            };
            match (images.get(name), slots) {
                (None, _) => {}
                (Some(Err(NoImage::TooLarge(why))), _) => plan.refuse(why.clone()),
                (Some(Err(NoImage::Unavailable(why))), _) | (_, Err(why)) => {
                    let why = format!("image/{name} is left out: {why}");
                    left_out.entry(why).or_default().push(goal.name.as_str());
                }
                (Some(Ok(wanted)), Ok(slots)) => {
                    judge(plan, goal, survey, name, wanted, slots);
                    let version = wanted.kubernetes.as_deref().and_then(super::nodes::series);
                    if let Some(version) = version.filter(|_| plan.switch.is_some()) {
                        versions.insert(goal.name.as_str(), version);
                    }
                }
            }
        }
        let left_out = left_out
            .iter()
            .map(|(why, hosts)| format!("only configs are compared for {}, as {why}", few(hosts)));
        self.warnings.extend(left_out);
        let mut refusals = skew::refusals(&members(cluster, survey, &versions));
        for plan in &mut self.hosts {
            if let Some(why) = refusals.remove(plan.name.as_str()) {
                plan.refuse(why);
            }
        }
    }
}

fn judge(
    plan: &mut HostPlan,
    goal: &Goal,
    survey: &Survey,
    name: &Name,
    wanted: &WantedImage,
    slots: &Slots,
) {
    let (old, new) = (&slots.running, &wanted.id);
    let mut cause = match old.root_hash == new.root_hash {
        _ if old.is(new) && !slots.is_on_trial => return,
        _ if old.is(new) => format!("image/{name} {new} is running, but is not confirmed yet"),
        true => format!("image/{name} has another initrd or other kernel arguments"),
        false => format!("image/{name} {old} → {new}"),
    };
    if wanted.root_size > slots.idle_size {
        return plan.refuse(format!(
            "the root of image/{name} takes {} MiB, but this host's idle slot has {} MiB; make the \
             image smaller, or install its disk on the host anew",
            wanted.root_size.div_ceil(1 << 20),
            slots.idle_size >> 20
        ));
    }
    let versions = slots.kubernetes.as_ref().zip(wanted.kubernetes.as_ref());
    let versions = versions.filter(|(old, new)| old != new);
    cause.extend(versions.map(|(old, new)| format!(", with Kubernetes {old} → {new}")));
    let failure = slots.failure.as_ref().filter(|it| it.image.is(new));
    let failure = failure.map(|it| format!("image/{name} {new} was not kept: {}", it.why));
    plan.failed_before = failure.or(plan.failed_before.take());
    let switch = Switch {
        to: new.clone(),
        generation: None,
        upgrades_control_plane: versions.is_some()
            && goal.pool.runs_control_plane()
            && survey.is_set_up(goal.name),
    };
    plan.reboot(goal, survey, switch, cause);
}

/// All that are known to run Kubernetes, selected or not.
fn members<'a>(
    cluster: &'a Cluster,
    survey: &'a Survey,
    moving: &BTreeMap<&str, KubernetesVersion>,
) -> Vec<Member<'a>> {
    let listed = cluster
        .hosts()
        .filter(|(pool, _)| pool.has_nodes() && pool.runs_kubernetes());
    let listed = listed.map(|(pool, host)| {
        let slots = survey.slots.get(&host.name).and_then(|it| it.as_ref().ok());
        let own = slots.filter(|_| survey.is_set_up(&host.name));
        let own = own.and_then(|slots| super::nodes::series(slots.kubernetes.as_ref()?));
        Member {
            name: host.name.as_str(),
            is_control_plane: pool.runs_control_plane(),
            runs: own.or_else(|| survey.node(&host.name)?.kubelet),
            gets: moving.get(host.name.as_str()).copied(),
        }
    });
    let mut members = Vec::from_iter(listed);
    if let super::Nodes::Listed(nodes) = &survey.nodes {
        let known = std::collections::BTreeSet::from_iter(members.iter().map(|it| it.name));
        let others = nodes.values().filter(|node| !known.contains(&*node.name));
        members.extend(others.map(|node| {
            let pool = node.pulling_pool().and_then(|pool| cluster.pools.get(pool));
            Member {
                name: &node.name,
                is_control_plane: pool.is_some_and(|pool| pool.runs_control_plane()),
                runs: node.kubelet,
                gets: None,
            }
        }));
    }
    members
}
