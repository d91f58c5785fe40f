//! `[pools.NAME]`.

use std::collections::{BTreeMap, BTreeSet};

use super::cloud::CloudKeys;
use super::config::{Layer, PoolLayers};
use super::hosts::{self, HostKeys};
use super::images::Named;
use super::machines::MachinesKeys;
use super::metal::MetalKeys;
use super::providers::{Providers, Runner, platform_of};
use super::pull::PullingKeys;
use super::reader::{At, Field, Table};
use super::recipes::Library;
use super::{bootstrap, replacing, user_data};
use crate::cluster::{
    Bootstrap, Cidr, Config, Controller, IgnitionVersion, Image, Invalid, Label, LabelValue,
    Managed, MaxUnavailable, Name, OwnUserData, Placement, Pool, Replacing, Role, Span, Ssh, Taint,
};
use crate::puppet::Puppet;
use crate::recipe::{KUBEADM, KUBERNETES};

/// As much of a pool as was valid, so that the checks across pools can still run.
pub struct PoolKeys<'d> {
    pub role: Option<At<'d, Role>>,
    pub hosts: Vec<HostKeys<'d>>,
    pub pulling: Option<PullingKeys<'d>>,
    pub managed: Option<Managed>,
    /// Whether it is managed, and something other than kbuild sets up Kubernetes on it.
    pub is_foreign: bool,
    /// Whether its machines are in a group of the spec's cloud.
    pub is_group: bool,
    name: Option<Name>,
    image: Option<Name>,
    placement: Option<Placement>,
    user_data: OwnUserData,
    bootstrap: Option<Bootstrap>,
    labels: BTreeMap<Label, LabelValue>,
    taints: BTreeSet<Taint>,
    max_unavailable: MaxUnavailable,
    replacing: Option<Replacing>,
    is_in_place: bool,
    drain_timeout: Span,
    puppet: Option<Puppet>,
    layer: Layer,
}

impl PoolKeys<'_> {
    pub fn is(&self, test: impl FnOnce(Role) -> bool) -> bool {
        self.role.as_ref().is_some_and(|role| test(role.value))
    }

    /// How many machines that kbuild sets up it may come to have.
    pub fn most_machines(&self) -> usize {
        let pulling = self.pulling.as_ref().filter(|_| !self.is_foreign);
        let count = pulling.and_then(|pulling| pulling.count);
        count.map_or(self.in_service(), |count| count.max as usize)
    }

    /// How many of its listed hosts are no spares.
    pub fn in_service(&self) -> usize {
        self.hosts.iter().filter(|it| !it.is_spare()).count()
    }

    /// The pool, with its config still to be merged from the layers.
    pub fn finish(self, nodes: Option<Cidr>) -> Option<(Pool, PoolLayers)> {
        let mut layers = PoolLayers {
            pool: self.layer,
            hosts: BTreeMap::new(),
        };
        let mut hosts = BTreeMap::new();
        for keys in self.hosts {
            if let Some(host) = keys.host {
                (layers.hosts).extend(keys.layer.map(|layer| (host.name.clone(), layer)));
                hosts.insert(host.name.clone(), host);
            }
        }
        let pool = Pool {
            name: self.name?,
            role: self.role?.value,
            image: self.image,
            hosts,
            idle: BTreeMap::new(),
            pulling: (self.pulling)
                .and_then(|keys| keys.finish(nodes.filter(|_| !self.is_group), self.is_in_place)),
            managed: self.managed,
            placement: self.placement,
            user_data: self.user_data,
            bootstrap: self.bootstrap,
            labels: self.labels,
            taints: self.taints,
            max_unavailable: self.max_unavailable,
            replacing: self.replacing,
            drain_timeout: self.drain_timeout,
            puppet: self.puppet,
            config: Config::default(),
            layers: Vec::new(),
        };
        Some((pool, layers))
    }
}

/// The rest of the spec, as pools refer to it.
pub struct Around<'a, 'd> {
    pub images: &'a Named<'d, Image>,
    pub ssh: &'a Ssh,
    pub metal: &'a MetalKeys,
    pub nodes: Option<Cidr>,
    pub library: &'a Library<'a>,
    pub providers: &'a mut Providers<'d>,
    pub machines: &'a mut MachinesKeys,
    pub cloud: &'a mut CloudKeys,
    pub has_pull_table: bool,
    pub ignition: IgnitionVersion,
}

/// In the order of the text.
pub fn pools<'d>(spec: &mut Table<'d>, around: &mut Around) -> Vec<PoolKeys<'d>> {
    let read = |field: &Field<'d>| field.table(|table| pool(field, table, around));
    spec.entries("pools").iter().filter_map(read).collect()
}

fn pool<'d>(field: &Field<'d>, table: &mut Table<'d>, around: &mut Around) -> PoolKeys<'d> {
    let Around { ssh, library, .. } = *around;
    let role: Option<At<Role>> = table.required("role", "\"worker\"");
    let known_role = role.as_ref().map(|role| role.value);
    let platform = platform_of(table);
    let name = field.read_name();
    let is_group = (platform.as_ref()).is_some_and(|(it, _)| around.cloud.runs(table, *it));
    let is_managed = !is_group && platform.is_some() && around.machines.manages(table, known_role);
    let controller = around.machines.controller().filter(|_| is_managed);
    let recipe = match controller {
        Some(Controller::Capi) => Some(KUBEADM),
        None if is_managed => None,
        _ => Some(KUBERNETES),
    };
    let needed = known_role.filter(|role| role.is_kubernetes()).zip(recipe);
    let image = (table.optional("image")).and_then(|name| image(&name, around.images, needed));
    let has_image = table.has("image");
    let (placement, machine) = platform
        .and_then(|(platform, field)| {
            field.table(|table| {
                let runner = match (is_group, is_managed) {
                    (true, _) => Runner::Cloud(around.cloud.region()),
                    (_, true) => Runner::Controller(around.machines),
                    _ => Runner::User,
                };
                let placement = (around.providers).place(platform, table, has_image, image, runner);
                if is_group {
                    around.cloud.group(name.as_ref(), table);
                    return (placement, None);
                }
                if !is_managed {
                    around.machines.refuse_leftovers(platform, table);
                    return (placement, None);
                }
                let machine = around.machines.machine(platform, table);
                (placement, machine.map(|it| (platform, it)))
            })
        })
        .unwrap_or_default();
    let managed = is_managed
        .then(|| around.machines.pool(table, machine))
        .flatten();
    let mut hosts = hosts::read(table, ssh, library);
    let metal = MetalKeys::read(table, library.files).over(around.metal);
    (hosts.iter_mut()).for_each(|it| metal.complete(it, around.nodes, &library.findings));
    let pulling = match is_managed {
        true => {
            let is_kubeadm = controller != Some(Controller::MachineController);
            let pulls = has_image && (around.has_pull_table || !is_kubeadm);
            let count = managed.as_ref().map(|it| it.count);
            PullingKeys::of_managed(table, count, pulls, is_kubeadm)
        }
        false => PullingKeys::read(table, known_role.filter(|_| !is_group)),
    };
    if let Some(At { value, place }) = &role
        && controller == Some(Controller::MachineController)
        && *value != Role::Worker
    {
        let cause = format!("machine-controller runs only workers, and no {value} machine");
        place.refuse(cause, "list these in `hosts`");
    }
    let has_agent = !is_managed || pulling.is_some();
    let puppet = (table.field("puppet"))
        .and_then(|it| super::puppet::read(&it, field.name, has_agent, library.files));
    let pool = PoolKeys {
        name,
        role,
        image: image.map(|image| image.name.clone()),
        placement,
        bootstrap: bootstrap::read(table, is_managed, is_group),
        user_data: table.table("user_data", |own| {
            user_data::read(own, library.files, around.ignition)
        }),
        hosts,
        is_foreign: is_managed && !(has_image && recipe == Some(KUBERNETES)),
        is_group,
        pulling,
        managed,
        labels: table.map("labels", Field::read),
        taints: taints(table.or_default("taints")),
        max_unavailable: table.or_default("max_unavailable"),
        is_in_place: replacing::is_in_place(table, known_role, is_group, is_managed),
        replacing: replacing::read(table, known_role, is_group),
        drain_timeout: table.or("drain_timeout", Span::minutes(10)),
        puppet,
        layer: Layer::with_recipes(format!("pool {}", field.name), table, library),
    };
    let marks_nodes = !pool.labels.is_empty() || !pool.taints.is_empty();
    if let Some(role) = known_role.filter(|role| marks_nodes && !role.is_node()) {
        let cause = format!("labels and taints do nothing here: {role} hosts run no kubelet");
        table.place.warn(cause, "remove them, or change the role");
    }
    pool
}

/// `needed` is the pool's role, and the recipe that it calls for.
fn image<'a>(
    name: &At<&str>,
    images: &'a Named<Image>,
    needed: Option<(Role, &str)>,
) -> Option<&'a Image> {
    let (found, image) = images.look_up(name)?;
    if let Some((role, recipe)) = needed.filter(|(_, recipe)| !image.has_recipe(recipe)) {
        let what = if recipe == KUBEADM {
            "kubeadm"
        } else {
            "Kubernetes"
        };
        let invalid = Invalid::new(
            format!("the role {role} needs {what}, which the image {found} lacks"),
            format!("add `recipes = [\"{recipe}\"]` under `[images.{found}]`"),
        );
        name.place
            .refuse_for_want_of(&format!("images.{found}.recipes"), invalid);
    }
    let is_server = |role: &Role| matches!(role, Role::ControlPlane | Role::Etcd);
    let server = needed.map(|(role, _)| role).filter(is_server);
    if let Some(role) = server.filter(|_| image.kubernetes.is_some()) {
        name.place.refuse(
            format!("the role {role} runs `cluster.kubernetes`, but the image {found} has a version of its own"),
            "give the pools that lag an image of their own",
        );
    }
    Some(image)
}

fn taints(given: Vec<At<Taint>>) -> BTreeSet<Taint> {
    let mut distinct = BTreeMap::new();
    for At { value, place } in given {
        let first = distinct
            .entry((value.key.clone(), value.effect))
            .or_insert_with(|| value.clone());
        if *first != value {
            let cause = format!("\"{value}\" has the same key and effect as \"{first}\"");
            place.refuse(cause, "keep one of the two");
        }
    }
    distinct.into_values().collect()
}
