//! One pool's instances, each with its status and its Node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use kbuild_agent::pull::NodeStatus;
use kbuild_publish::aws::groups::DETACHED_TAG;
use serde::Serialize;
use time::OffsetDateTime;

use super::{BY_ROLLOUT, Census, DETACHER_TAG, FRONT_TAG, Group, Instance, outdated, wanted};
use crate::cluster::{Cluster, Name, Pool};
use crate::plan::{NodeState, Nodes, PoolSurvey};
use crate::words::some_of;

#[derive(Clone, Debug, Default)]
pub struct Roster {
    pub groups: Vec<Strength>,
    /// The groups that do not exist.
    pub missing: Vec<String>,
    /// By seat and name. Those that are ending are left out.
    pub machines: Vec<Machine>,
    /// What terminated instances have left behind.
    pub dead_nodes: Vec<String>,
    pub dead_statuses: BTreeSet<Name>,
}

/// A scaling group that exists.
#[derive(Clone, Debug, Serialize)]
pub struct Strength {
    pub name: String,
    pub seat: Option<Name>,
    pub desired: usize,
    /// What its launch template starts.
    pub image: Option<String>,
    #[serde(skip)]
    pub can_launch: bool,
    /// The load balancer through which its instances are reached.
    #[serde(skip)]
    pub front: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Tie {
    Attached,
    /// By a rollout, which is to end it.
    Detached,
    /// Detached by hand, or by kOps. This and the next are somebody's to deal with.
    Kept,
    Standby,
}

#[derive(Clone, Debug)]
pub struct Machine {
    /// Its status's or its Node's, and else the instance's ID.
    pub name: Name,
    pub instance: Instance,
    pub group: String,
    pub seat: Option<Name>,
    pub tie: Tie,
    /// Why it is to be replaced.
    pub causes: Vec<String>,
    pub status: Option<NodeStatus>,
    pub node: Option<NodeState>,
    /// Why it is known not to serve.
    pub outage: Option<String>,
    /// Why it cannot be counted on to take another's place.
    pub lack: Option<String>,
}

/// The instance that a host name or a provider ID names.
pub fn instance_id(text: &str) -> Option<&str> {
    let id = text.rsplit('/').next()?.split('.').next()?;
    let digits = id.strip_prefix("i-")?;
    let is_hex = digits
        .bytes()
        .all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
    (is_hex && [8, 17].contains(&digits.len())).then_some(id)
}

pub(super) fn instance_of(node: &NodeState) -> Option<&str> {
    instance_id(&node.provider_id).or(instance_id(&node.name))
}

pub(super) fn nodes_of<'a>(nodes: &'a Nodes, pool: &'a str) -> impl Iterator<Item = &'a NodeState> {
    let listed = match nodes {
        Nodes::Listed(nodes) => Some(nodes.values()),
        Nodes::NoApi | Nodes::Unknown(_) => None,
    };
    (listed.into_iter().flatten()).filter(move |node| node.pulling_pool() == Some(pool))
}

fn tie(group: &Group, instance: &Instance) -> Option<Tie> {
    let lifecycle = group.members.get(&instance.id).map(|it| &*it.lifecycle);
    let tag = |key| instance.tags.get(key).map(String::as_str);
    match lifecycle {
        _ if instance.has_ended() => None,
        Some(it) if it.starts_with("Terminat") || it.starts_with("Warmed") => None,
        Some(it) if it.ends_with("Standby") => Some(Tie::Standby),
        Some(it) if !it.starts_with("Detach") => Some(Tie::Attached),
        _ if tag(DETACHED_TAG) != Some(&group.name) => None,
        _ if tag(DETACHER_TAG) == Some(BY_ROLLOUT) => Some(Tie::Detached),
        _ => Some(Tie::Kept),
    }
}

/// A pool's statuses and Nodes, by what ties each to an instance.
struct Records<'a> {
    pool: &'a Pool,
    found: &'a PoolSurvey,
    is_listed: bool,
    has_readiness: bool,
    nodes: BTreeMap<&'a str, &'a NodeState>,
    by_id: BTreeMap<&'a str, &'a NodeStatus>,
    /// The newest of those whose name is no instance's ID.
    by_address: BTreeMap<IpAddr, &'a NodeStatus>,
    /// The instances whose status is too old or not believed.
    unheard: BTreeSet<&'a str>,
}

impl<'a> Records<'a> {
    fn new(cluster: &Cluster, pool: &'a Pool, found: &'a PoolSurvey, nodes: &'a Nodes) -> Self {
        let (mut by_id, mut by_address) = (BTreeMap::new(), BTreeMap::new());
        let mut statuses = Vec::from_iter(found.nodes.values());
        statuses.sort_by_key(|status| status.at);
        for status in statuses {
            match instance_id(&status.name) {
                Some(id) => _ = by_id.insert(id, status),
                None => by_address.extend(status.addresses.iter().map(|it| (*it, status))),
            }
        }
        let key = |node: &'a NodeState| (instance_of(node).unwrap_or(&node.name), node);
        let kubernetes = cluster.kubernetes.as_ref();
        let unheard = found.silent.iter().chain(found.untrusted.keys());
        Self {
            unheard: unheard.filter_map(|name| instance_id(name)).collect(),
            nodes: nodes_of(nodes, &pool.name).map(key).collect(),
            is_listed: matches!(nodes, Nodes::Listed(_)),
            has_readiness: kubernetes.is_some_and(|it| it.options.pod_network),
            pool,
            found,
            by_id,
            by_address,
        }
    }

    fn of(&self, instance: &Instance) -> (Option<&'a NodeStatus>, Option<&'a NodeState>) {
        let by_address = || {
            let status = self.by_address.get(&instance.private_address?);
            // An older one is that of an earlier holder of the address.
            status.filter(|status| status.at >= instance.launched)
        };
        let status = self.by_id.get(&*instance.id).or_else(by_address).copied();
        let by_name = || self.nodes.get(&*status?.name);
        let node = self.nodes.get(&*instance.id).or_else(by_name).copied();
        (status, node)
    }

    /// Where the API cannot be asked, a worker may well run pods. A server may be the reason.
    fn outage(&self, machine: &Machine) -> Option<String> {
        if machine.instance.state != "running" {
            return Some(format!("it is {}", machine.instance.state));
        }
        match &machine.node {
            Some(node) if node.is_ready || !self.has_readiness => None,
            Some(node) => Some(format!("its Node is not Ready: {}", node.ready_message)),
            None if self.pool.has_nodes() && self.is_listed => {
                Some("its Node has not registered".into())
            }
            None if self.pool.has_nodes() && !self.pool.runs_control_plane() => None,
            // Its silence may be the store's fault, or this checkout's.
            None if self.unheard.contains(&*machine.instance.id) => None,
            None => self.illness(machine.status.as_ref()),
        }
    }

    fn illness(&self, status: Option<&NodeStatus>) -> Option<String> {
        let Some(status) = status else {
            return Some("it writes no status".into());
        };
        if self.found.held(status).is_none() {
            let failed = status.failed.as_ref().map(|it| &it.why);
            let why = failed.or(status.problem.as_ref());
            return Some(why.map_or("it has no config yet".into(), |why| {
                format!("it has no config: {why}")
            }));
        }
        let mut health = status.agent.health.iter();
        (health.find(|it| it.problem.is_some())).map(ToString::to_string)
    }

    fn lack(&self, machine: &Machine) -> Option<String> {
        let is_behind = |status: &NodeStatus| {
            let given = (self.found.pointer.as_ref()).and_then(|it| it.release_for(&status.name));
            status.is_applying || status.release != given
        };
        let status = machine.status.as_ref();
        let is_unseen = self.pool.has_nodes() && !self.is_listed;
        (self.illness(status).or(machine.outage.clone()))
            .or_else(|| is_unseen.then(|| "no API server says whether its Node is Ready".into()))
            .or_else(|| is_behind(status?).then(|| "it does not hold its config".into()))
    }
}

impl Roster {
    pub fn new(
        (cluster, pool): (&Cluster, &Pool),
        census: &Census,
        (found, nodes): (&PoolSurvey, &Nodes),
        now: OffsetDateTime,
    ) -> Self {
        let (mut roster, records) = (Self::default(), Records::new(cluster, pool, found, nodes));
        for wanted in wanted(cluster, pool) {
            match census.groups.get(&wanted.name) {
                Some(group) => roster.add(census, group, wanted.seat, &records),
                None => roster.missing.push(wanted.name),
            }
        }
        (roster.machines).sort_by(|a, b| (&a.seat, &a.name).cmp(&(&b.seat, &b.name)));
        // With no group in sight, these may be another account's credentials.
        if !roster.groups.is_empty() {
            roster.find_dead(census, &records, now);
        }
        roster
    }

    fn add(&mut self, census: &Census, group: &Group, seat: Option<Name>, records: &Records) {
        for instance in census.instances.values() {
            let (Some(tie), Some(id)) = (tie(group, instance), Name::for_node(&instance.id)) else {
                continue;
            };
            let (status, node) = records.of(instance);
            let name = status.map(|it| &it.name).or(node.map(|it| &it.name));
            let mut causes = outdated::causes(census, group, instance, records.pool.pulls_images());
            match tie {
                Tie::Attached => {}
                Tie::Detached => causes.push("an earlier run detached it".into()),
                Tie::Kept | Tie::Standby => causes.clear(),
            }
            let mut machine = Machine {
                name: name.and_then(|it| Name::for_node(it)).unwrap_or(id),
                instance: instance.clone(),
                group: group.name.clone(),
                seat: seat.clone(),
                status: status.cloned(),
                node: node.cloned(),
                outage: None,
                lack: None,
                tie,
                causes,
            };
            machine.outage = records.outage(&machine);
            machine.lack = records.lack(&machine);
            self.machines.push(machine);
        }
        let template = (group.launch.as_ref()).and_then(|it| census.templates.get(it));
        self.groups.push(Strength {
            name: group.name.clone(),
            desired: group.desired,
            image: template.and_then(|it| Some(it.data["imageId"].as_str()?.into())),
            can_launch: template.is_some() && !group.is_halted,
            front: group.tags.get(FRONT_TAG).cloned(),
            seat,
        });
    }

    fn find_dead(&mut self, census: &Census, records: &Records, now: OffsetDateTime) {
        let has_ended = |id: &str| census.instances.get(id).map(Instance::has_ended);
        let is_dead = |node: &&&NodeState| {
            // One that EC2 does not know is long gone, or so new that its kubelet is at work.
            let is_quiet = !node.is_ready && !node.has_fresh_lease(now);
            instance_of(node).is_some_and(|id| has_ended(id).unwrap_or(is_quiet))
        };
        let dead = records.nodes.values().filter(is_dead);
        self.dead_nodes = dead.map(|node| node.name.clone()).collect();
        let living = BTreeSet::from_iter(self.machines.iter().map(|it| &it.name));
        let names = (records.found.nodes.keys()).chain(&records.found.silent);
        let dead = names.filter(|name| {
            let is_dead = instance_id(name).and_then(has_ended) == Some(true)
                || self.dead_nodes.iter().any(|it| it == name.as_str());
            is_dead && !living.contains(name)
        });
        self.dead_statuses = dead.cloned().collect();
    }

    pub fn outdated(&self) -> impl Iterator<Item = &Machine> {
        self.machines.iter().filter(|it| !it.causes.is_empty())
    }

    /// By ID, name or seat.
    pub fn find(&self, name: &str) -> Option<&Machine> {
        self.machines
            .iter()
            .find(|it| it.names().any(|it| it == name))
    }

    /// Why fewer than `least` of the group's instances serve, or than it wants now if that is less.
    /// The `retired` do not count, though AWS may be slow to say so. With `excuses_old`, those that
    /// are out of date count even when they are down.
    pub fn shortfall(
        &self,
        (group, least): (&str, usize),
        retired: &BTreeSet<String>,
        excuses_old: bool,
    ) -> Option<String> {
        let Some(strength) = self.groups.iter().find(|it| it.name == group) else {
            return Some(format!("the scaling group {group} is gone"));
        };
        let members = self.machines.iter().filter(|it| {
            it.group == group && it.tie == Tie::Attached && !retired.contains(&it.instance.id)
        });
        let troubles = Vec::from_iter(members.clone().filter_map(|it| {
            let why = match it.causes.is_empty() {
                true => it.lack.as_ref(),
                false => it.outage.as_ref().filter(|_| !excuses_old),
            };
            Some(format!("{}: {}", it.name, why?))
        }));
        let (serving, least) = (
            members.count() - troubles.len(),
            least.min(strength.desired),
        );
        let why = match troubles.is_empty() {
            true => "it has started no other".into(),
            false => some_of(troubles.iter().map(String::as_str), 3),
        };
        (serving < least).then(|| format!("{serving} of {least} serve in {group}; {why}"))
    }
}

impl Machine {
    /// What a user may call it. The first is its own name.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let id = Some(&*self.instance.id).filter(|id| *id != self.name.as_str());
        let seat = self.seat.as_deref().filter(|it| *it != self.name.as_str());
        [Some(self.name.as_str()), id, seat].into_iter().flatten()
    }

    /// Pods cannot end on a Node that is not Ready. One that cannot be seen may well have some.
    pub fn needs_drain(&self, pool: &Pool) -> bool {
        pool.has_nodes() && self.outage.is_none() && self.node.as_ref().is_none_or(|it| it.is_ready)
    }

    pub fn state(&self) -> &'static str {
        match self.tie {
            Tie::Attached if self.causes.is_empty() => "current",
            Tie::Attached => "out-of-date",
            Tie::Detached => "detached",
            Tie::Kept => "kept",
            Tie::Standby => "standby",
        }
    }
}
