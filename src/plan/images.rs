//! Which listed hosts reboot into another image.

use std::collections::BTreeMap;

use kbuild_agent::slots::{ImageId, Slots};

use super::causes::few;
use super::nodes::series;
use super::skew::{self, Member, Way};
use super::{Action, Goal, HostPlan, Nodes, Plan, Stack, Survey};
use crate::cluster::{Cluster, Name};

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
    /// The version of its kubelet.
    pub kubernetes: Option<String>,
}

/// What becomes of the control plane's version of Kubernetes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Shift {
    #[default]
    None,
    /// No host of it runs the new version yet.
    UpgradeBegins,
    UpgradeGoesOn,
    /// To an earlier minor version.
    Down,
}

impl HostPlan {
    /// Such a host restarts by itself before long, so it is seen to before any other is taken out.
    pub fn ends_trial(&self, survey: &Survey) -> bool {
        self.switch.is_some() && slots_of(survey, &self.name).is_some_and(|it| it.is_on_trial)
    }

    /// Makes a reboot of it, after a drain where pods may run.
    pub fn reboot(&mut self, goal: &Stack, survey: &Survey, switch: Switch, cause: String) {
        self.action = Action::Reboot;
        self.causes.insert(0, cause);
        self.drains = goal.pool.has_nodes() && survey.may_run_pods(goal.name);
        self.needs_apply = true;
        self.switch = Some(switch);
    }

    pub(super) fn refuse(&mut self, why: String) {
        self.action = Action::Reboot;
        self.causes.insert(0, why.clone());
        (self.error, self.switch) = (Some(why.clone()), None);
        self.refusal = Some(why);
    }
}

impl Plan {
    /// With no API they cannot be drained, and the control plane is what needs mending.
    pub fn takes_workers_first(&self, survey: &Survey) -> bool {
        self.shift == Shift::Down && matches!(survey.nodes, Nodes::Listed(_))
    }

    /// For a rollback's plan.
    pub fn check_way_back(&mut self, cluster: &Cluster, survey: &Survey, force: bool) {
        self.check_versions(cluster, survey, Way::Back { force });
    }

    fn check_versions(&mut self, cluster: &Cluster, survey: &Survey, way: Way) {
        let able = self.hosts.iter().filter(|plan| plan.error.is_none());
        let versions = BTreeMap::from_iter(able.filter_map(|plan| {
            let version = match &plan.switch {
                Some(switch) => &switch.kubernetes,
                None if survey.is_set_up(&plan.name) => return None,
                // It joins the cluster with the version that its disk came with.
                None => &slots_of(survey, &plan.name)?.kubernetes,
            };
            Some((plan.name.as_str(), version.as_deref()?))
        }));
        let members = members(cluster, survey, &versions);
        let mut refusals = skew::refusals(&members, way);
        if refusals.is_empty() {
            self.shift = shift(&members, survey, &versions);
        }
        for plan in &mut self.hosts {
            if let Some(why) = refusals.remove(plan.name.as_str()) {
                plan.refuse(why);
            }
        }
    }

    pub fn add_images(
        &mut self,
        cluster: &Cluster,
        goals: &[Goal],
        survey: &Survey,
        images: &WantedImages,
    ) {
        let mut left_out = BTreeMap::<String, Vec<&str>>::new();
        for (goal, plan) in goals.iter().zip(&mut self.hosts) {
            let name = goal.pool.image.as_ref().filter(|_| plan.error.is_none());
            let (Some(name), Some(slots)) = (name, survey.slots.get(goal.name)) else {
                continue;
            };
            match (images.get(name), slots) {
                (Some(Err(NoImage::TooLarge(why))), _) => plan.refuse(why.clone()),
                (Some(Err(NoImage::Unavailable(why))), _) | (_, Err(why)) => {
                    let why = format!("image/{name} is left out: {why}");
                    left_out.entry(why).or_default().push(goal.name.as_str());
                }
                (Some(Ok(wanted)), Ok(slots)) => judge(plan, goal, survey, name, wanted, slots),
                (None, Ok(_)) => {}
            }
            if plan.switch.is_none() && slots.as_ref().is_ok_and(|slots| slots.is_on_trial) {
                self.warnings.push(format!(
                    "the image of {} is not confirmed, so it will restart on its old image and \
                     config by itself",
                    goal.name
                ));
            }
        }
        let left_out = left_out
            .iter()
            .map(|(why, hosts)| format!("only configs are compared for {}, as {why}", few(hosts)));
        self.warnings.extend(left_out);
        self.check_versions(cluster, survey, Way::Forward);
    }
}

fn slots_of<'a>(survey: &'a Survey, host: &str) -> Option<&'a Slots> {
    survey.slots.get(host)?.as_ref().ok()
}

/// The version on a host that is set up.
fn version_on<'a>(survey: &'a Survey, host: &str) -> Option<&'a str> {
    let (name, slots) = survey.slots.get_key_value(host)?;
    let slots = slots.as_ref().ok().filter(|_| survey.is_set_up(name))?;
    slots.kubernetes.as_deref()
}

fn shift(members: &[Member], survey: &Survey, moving: &BTreeMap<&str, &str>) -> Shift {
    let servers = || members.iter().filter(|it| it.is_control_plane);
    if servers().any(Member::goes_down) {
        return Shift::Down;
    }
    let Some(new) = servers().find_map(|it| moving.get(it.name).copied()) else {
        return Shift::None;
    };
    let oldest = servers().filter_map(|it| it.runs).min();
    let is_minor = oldest.is_some() && oldest < series(new);
    let is_patched = |it: &Member| {
        moving.contains_key(it.name) && version_on(survey, it.name).is_some_and(|old| old != new)
    };
    // Of a host that is not selected, only the minor version is known.
    let has_it = |it: &Member| match is_minor {
        true => it.runs == series(new),
        false => version_on(survey, it.name) == Some(new),
    };
    match (is_minor || servers().any(is_patched), servers().any(has_it)) {
        (false, _) => Shift::None,
        (true, false) => Shift::UpgradeBegins,
        (true, true) => Shift::UpgradeGoesOn,
    }
}

pub(super) fn judge(
    plan: &mut HostPlan,
    goal: &Stack,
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
    let behind = (slots.origin.as_ref()).and_then(|origin| survey.checkout.staleness(origin));
    plan.stale = plan.stale.take().or(behind);
    let switch = Switch {
        to: new.clone(),
        generation: None,
        kubernetes: wanted.kubernetes.clone(),
    };
    plan.reboot(goal, survey, switch, cause);
}

/// All that are known to run Kubernetes, selected or not.
pub(super) fn members<'a>(
    cluster: &'a Cluster,
    survey: &'a Survey,
    moving: &BTreeMap<&str, &str>,
) -> Vec<Member<'a>> {
    let listed = cluster
        .hosts()
        .filter(|(pool, _)| pool.has_nodes() && pool.runs_kubernetes());
    let listed = listed.map(|(pool, host)| {
        let own = version_on(survey, &host.name).and_then(series);
        Member {
            name: host.name.as_str(),
            is_control_plane: pool.runs_control_plane(),
            runs: own.or_else(|| survey.node(&host.name)?.kubelet),
            gets: moving.get(host.name.as_str()).and_then(|it| series(it)),
        }
    });
    let mut members = Vec::from_iter(listed);
    if let Nodes::Listed(nodes) = &survey.nodes {
        let known = std::collections::BTreeSet::from_iter(members.iter().map(|it| it.name));
        let others = nodes.values().filter(|node| !known.contains(&*node.name));
        members.extend(others.map(|node| {
            let pool = node.pulling_pool().and_then(|pool| cluster.pools.get(pool));
            Member {
                name: &node.name,
                is_control_plane: pool.is_some_and(|pool| pool.runs_control_plane()),
                runs: node.kubelet,
                gets: moving.get(node.name.as_str()).and_then(|it| series(it)),
            }
        }));
    }
    members
}
