//! The control plane, external etcd and worker node groups.

use serde_json::json;

use super::{Config, cloudstack, network, nutanix, present, system, tinkerbell, vsphere};
use crate::cluster::Platform;
use crate::import::{Draft, Node, Severity, Stop};
use crate::provider::capi::{HEALTH_CHECK, POOL, seconds};
use crate::render::yaml;

const DOCKER_SOCKET: &str = "/var/run/docker.sock";

/// One pool's part of the config.
struct Group {
    given: Node,
    role: &'static str,
    /// What follows the cluster's name in the name of its objects.
    name: String,
}

/// Gives the control plane's pool.
pub fn all(config: &Config) -> Result<Draft, Stop> {
    let own = |role: &'static str, field| {
        let given = config.spec.get(field);
        // EKS Anywhere has no such field, and takes no notice of it.
        given.get("name").skip();
        Group {
            given,
            role,
            name: role.to_owned(),
        }
    };
    let mut machines = Vec::new();
    let mut add = |group: &Group, count: i64| {
        let (pool, machine) = pool(config, group, count)?;
        machines.push((pool.clone(), machine));
        Ok::<_, Stop>(pool)
    };
    let count = |group: &Group| {
        let count = group.given.get("count");
        count.required_text().map(|_| count.number().unwrap_or(1))
    };
    let group = own("control-plane", "controlPlaneConfiguration");
    let control_plane = add(&group, count(&group)?)?;
    let group = own("etcd", "externalEtcdConfiguration");
    if !group.given.is_empty() {
        add(&group, count(&group)?)?;
    }
    let workers = config.spec.get("workerNodeGroupConfigurations").list();
    for (index, given) in workers.iter().enumerate() {
        let name = given
            .get("name")
            .text()
            .unwrap_or_else(|| format!("md-{index}"));
        let least = given.at("autoscalingConfiguration.minCount").number();
        let is_autoscaled = !given.get("autoscalingConfiguration").is_empty();
        let count = (given.get("count").number().or(least)).unwrap_or(i64::from(!is_autoscaled));
        let domains = nutanix::domains_of(config, &name);
        let group = |name| Group {
            given: given.clone(),
            role: "worker",
            name,
        };
        if domains.is_empty() {
            add(&group(name.clone()), count)?;
        }
        // Each failure domain has a MachineDeployment, and the first takes the remainder.
        let parts = domains.len() as i64;
        for (index, (domain, node)) in domains.iter().enumerate() {
            let share = count / parts + if index == 0 { count % parts } else { 0 };
            let start = if is_autoscaled {
                least.unwrap_or(0)
            } else {
                share
            };
            let pool = add(&group(format!("{name}-{domain}")), start)?;
            nutanix::place(&pool, node);
        }
    }
    if workers.is_empty() && matches!(config.platform, Platform::Docker | Platform::Tinkerbell) {
        config
            .machines()
            .set("schedule_on_control_plane", true, &config.spec);
    }
    system::users(config, &machines);
    Ok(control_plane)
}

/// Also gives the spec of its machine config.
fn pool(config: &Config, group: &Group, count: i64) -> Result<(Draft, Node), Stop> {
    let Group { given, role, name } = group;
    let pool = config.out.pool(name, role, given);
    if pool.name() != name {
        pool.table("machines")
            .set("name", format!("{}-{name}", config.cluster.name()), given);
    }
    let bounds = given.get("autoscalingConfiguration");
    let bound = |key| (!bounds.is_empty()).then(|| bounds.get(key).number().unwrap_or(0));
    pool.count(
        count,
        bound("minCount"),
        bound("maxCount"),
        &bounds.or(given.get("count")),
    );
    if *role != "etcd" {
        node(config, group, &pool);
        rollout(group, &pool);
        health_check(config, group, &pool);
    }
    let machine = machine(config, group, &pool)?;
    if *role != "etcd" {
        network::use_mirror(config, &pool);
    }
    Ok((pool, machine))
}

fn node(config: &Config, Group { given, role, name }: &Group, pool: &Draft) {
    pool.labels(&given.get("labels"));
    let taints = given.get("taints");
    pool.taints(&taints);
    if *role == "control-plane" && taints.is_list() && taints.is_empty() {
        config
            .machines()
            .set("schedule_on_control_plane", true, &taints);
    }
    let resolver = config.spec.at("clusterNetwork.dns.resolvConf.path");
    pool.component_flag("kubelet", "resolv-conf", resolver.text(), &resolver);
    let kubelet = given.get("kubeletConfiguration");
    if !kubelet.is_empty() {
        pool.table("machines")
            .set("kubelet_config", yaml::document(&kubelet.json()), &kubelet);
    }
    let (own, usual) = (
        given.get("kubernetesVersion"),
        config.spec.get("kubernetesVersion"),
    );
    let minor = own.text().or(usual.text()).unwrap_or_default();
    let exact =
        present::group(config, role, name).and_then(|it| present::group_version(&it, &minor));
    let version = match exact {
        Some(exact) => Some(exact)
            .filter(|it| config.out.table("cluster").get("kubernetes") != Some(json!(it))),
        None if own.is_empty() || own.same_as(&usual) => None,
        None if minor.split('.').count() > 2 => Some(minor),
        None => {
            let remedy = "write the one that its image has in the pool's `machines.kubernetes`";
            own.remark("the config gives no patch version, so 0 is taken", remedy);
            Some(format!("{minor}.0"))
        }
    };
    pool.table("machines").set("kubernetes", version, &own);
}

fn rollout(group: &Group, pool: &Draft) {
    let (strategy, machines) = (
        group.given.get("upgradeRolloutStrategy"),
        pool.table("machines"),
    );
    if !strategy.get("type").default_is("RollingUpdate") {
        return strategy.lose("Cluster API upgrades by replacing machines, so keep a spare one");
    }
    let pace = strategy.get("rollingUpdate");
    if pace.is_empty() {
        return;
    }
    // Go reads a missing number as 0.
    let set = |key, field| {
        machines.set(key, 0, &pace);
        machines.take(key, &pace.get(field), POOL);
    };
    set("max_surge", "maxSurge");
    if group.role == "worker" {
        set("max_unavailable", "maxUnavailable");
    } else {
        pace.get("maxUnavailable").default_is("0");
    }
}

fn health_check(config: &Config, group: &Group, pool: &Draft) {
    let startup = if config.platform == Platform::Tinkerbell {
        "20m"
    } else {
        "10m"
    };
    let most = if group.role == "worker" {
        "40%"
    } else {
        "100%"
    };
    let keys = [
        ("startup_timeout", "nodeStartupTimeout", startup),
        ("unhealthy_timeout", "unhealthyMachineTimeout", "5m"),
        ("max_unhealthy", "maxUnhealthy", most),
    ];
    for (key, field, usual) in keys {
        let shared = config.spec.get("machineHealthCheck").get(field);
        shared.text();
        let node = group.given.get("machineHealthCheck").get(field).or(shared);
        let is_usual =
            |text: &str| text == usual || seconds(text).is_ok_and(|it| Ok(it) == seconds(usual));
        if node.text().is_some_and(|text| !is_usual(&text)) {
            pool.at("machines.health_check")
                .take(key, &node, HEALTH_CHECK);
        }
    }
}

fn machine(config: &Config, group: &Group, pool: &Draft) -> Result<Node, Stop> {
    let (reference, table) = (
        group.given.get("machineGroupRef"),
        pool.table(config.platform.name()),
    );
    let kind = config.datacenter.kind().replace("Datacenter", "Machine");
    let machine = match config.platform {
        Platform::Docker => reference.get("spec"),
        _ => config.referred(&reference, &kind)?.get("spec"),
    };
    table.keep(&machine);
    system::host(config, pool, &machine);
    match config.platform {
        Platform::Cloudstack => cloudstack::machine(&table, &machine),
        Platform::Nutanix => nutanix::machine(&table, &machine),
        Platform::Tinkerbell => tinkerbell::machine(config, &table, &machine),
        Platform::Vsphere => vsphere::machine(config, pool, &machine, &group.given),
        _ => {
            reference.skip();
            let mount = json!({ "host_path": DOCKER_SOCKET, "container_path": DOCKER_SOCKET });
            table.push("mounts", mount, &group.given);
        }
    }
    if !table.has("image") && !table.has("workflow") {
        let owner = present::group(config, group.role, &group.name);
        match owner.and_then(|owner| present::image(config, &owner)) {
            Some(image) => table.text("image", &image),
            None => replace_bundled_image(config, pool, &machine),
        }
    }
    Ok(machine)
}

/// Where the config names no image, EKS Anywhere takes one from its own release.
fn replace_bundled_image(config: &Config, pool: &Draft, machine: &Node) {
    let remedy = match config.platform {
        Platform::Vsphere => "to keep it, give its path as the pool's `vsphere.image`",
        Platform::Tinkerbell => {
            let (http, from) = (config.out.at("providers.http"), &config.datacenter);
            http.comment("Change this to the web server that machines will fetch the image from.");
            http.set("url", "https://images.example.com", from);
            http.set("format", "raw", from);
            "correct `providers.http.url`, or give the old image's URL as the pool's `tinkerbell.image`"
        }
        _ => return,
    };
    let cause =
        "no image is named, so the pool gets one of kbuild's in place of EKS Anywhere's own";
    machine.note(Severity::Loss, cause, remedy);
    config
        .out
        .at("images.node")
        .set("recipes", vec!["kubeadm", config.platform.name()], machine);
    pool.set("image", "node", machine);
}
