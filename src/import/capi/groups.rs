//! Control planes, MachineDeployments and etcd clusters, each as a pool.

use serde_json::{Map, Value, json};

use super::{Group, Source, infrastructure, skip_bookkeeping, time};
use crate::cluster::{Label, Role};
use crate::import::{Node, Stop};
use crate::provider::Kind;
use crate::provider::capi::{CLUSTER, ETCDADM, POOL, is_synced_label, usual_name};
use crate::render::capi::CLUSTER_NAME_LABEL;
use crate::render::capi::group::{self, DELETION, DEPLOYMENT_LABEL, MAX_SIZE, MIN_SIZE};
use crate::render::objects::POOL_LABEL;

pub(super) fn control_plane(source: &Source, object: &Node) -> Result<Group, Stop> {
    let (spec, machine) = (object.get("spec"), object.at("spec.machineTemplate"));
    let inner = machine.get("spec").or(machine.clone());
    let (template, config) = (
        inner.get("infrastructureRef"),
        spec.get("kubeadmConfigSpec"),
    );
    let group = pool(source, object, Role::ControlPlane, &template, config)?;
    version(source, &group, &spec.get("version"))?;
    machine_settings(&group, &machine.get("metadata"), &inner, &Map::new());

    let strategy = spec.at("rollout.strategy").or(spec.get("rolloutStrategy"));
    strategy.get("type").default_is("RollingUpdate");
    (group.settings()).take("max_surge", &strategy.at("rollingUpdate.maxSurge"), POOL);
    let days = spec.at("rollout.before").or(spec.get("rolloutBefore"));
    let days = days.get("certificatesExpiryDays");
    (source.machines()).take("renew_certificates_days", &days, CLUSTER);
    Ok(group)
}

pub(super) fn deployment(source: &Source, object: &Node) -> Result<Group, Stop> {
    let (spec, inner) = (object.get("spec"), object.at("spec.template.spec"));
    let reference = inner.at("bootstrap.configRef");
    if reference.get("kind").peek() != Some("KubeadmConfigTemplate") {
        let cause = "these machines do not start from a KubeadmConfigTemplate";
        return Err(reference.fail(cause, "leave this MachineDeployment out of the input"));
    }
    let config = source.referred(&reference)?.at("spec.template.spec");
    let template = inner.get("infrastructureRef");
    let group = pool(source, object, Role::Worker, &template, config)?;
    version(source, &group, &inner.get("version"))?;
    let settings = group.settings();
    let selector = selector(source, &group);
    machine_settings(&group, &spec.at("template.metadata"), &inner, &selector);
    settings.text("failure_domain", &inner.get("failureDomain"));

    let strategy = spec.at("rollout.strategy").or(spec.get("strategy"));
    let update = strategy.get("rollingUpdate");
    settings.take("max_surge", &update.get("maxSurge"), POOL);
    settings.take("max_unavailable", &update.get("maxUnavailable"), POOL);
    if settings.has("max_surge") || settings.has("max_unavailable") {
        strategy.get("type").default_is("RollingUpdate");
    }
    settings.take("strategy", &strategy.get("type"), POOL);
    let order = spec.at("deletion.order").or(update.get("deletePolicy"));
    settings.take("delete_order", &order, POOL);
    let (ready, old) = (inner.get("minReadySeconds"), spec.get("minReadySeconds"));
    if ready.exists() || !old.default_is("0") {
        let ready = ready.or(old);
        settings.set("min_ready", time(&ready, &ready), &ready);
    }
    spec.get("paused").default_is("false");
    // v1beta2 has dropped the last two.
    for field in [
        "clusterName",
        "progressDeadlineSeconds",
        "revisionHistoryLimit",
    ] {
        spec.get(field).skip();
    }
    inner.get("clusterName").skip();
    Ok(group)
}

pub(super) fn etcd(source: &Source, object: &Node) -> Result<Group, Stop> {
    let config = object.at("spec.etcdadmConfigSpec");
    let template = object.at("spec.infrastructureTemplate");
    let group = pool(source, object, Role::Etcd, &template, config.clone())?;
    source.machines().table("etcdadm").lift(&config, ETCDADM);
    let is_built_in = config.get("etcdadmInstallCommands").is_empty();
    (config.get("etcdadmBuiltin")).default_is(&is_built_in.to_string());
    let ciphers = config.get("cipherSuites");
    (group.pool).component_flag("etcd", "cipher-suites", ciphers.text(), &ciphers);
    Ok(group)
}

fn pool(
    source: &Source,
    object: &Node,
    role: Role,
    template: &Node,
    config: Node,
) -> Result<Group, Stop> {
    skip_bookkeeping(object);
    let name = object.at("metadata.name").required_text()?;
    let short = name.strip_prefix(&format!("{}-", source.name));
    let label = object.at("metadata.labels").get(POOL_LABEL);
    let pool_name = label.peek().unwrap_or(match role {
        Role::Worker => short.unwrap_or(&name),
        _ => role.name(),
    });
    let pool = source.out.pool(pool_name, role.name(), object);
    if name != usual_name(source.name, pool.name(), role) {
        pool.table("machines").set("name", name.as_str(), object);
    }

    let (annotations, replicas) = (
        object.at("metadata.annotations"),
        object.at("spec.replicas"),
    );
    let [min, max] = [MIN_SIZE, MAX_SIZE].map(|bound| {
        let number = annotations.get(bound).number();
        annotations.get(bound).skip();
        number
    });
    let start = replicas.number().or(min).unwrap_or(1);
    pool.count(start, min, max, &replicas);
    for (key, annotation) in [
        ("dns", group::SKIP_DNS),
        ("kube_proxy", group::SKIP_KUBE_PROXY),
    ] {
        let node = annotations.get(annotation);
        if node.exists() {
            source.out.table("kubernetes").set(key, false, &node);
            node.skip();
        }
    }
    (pool.table("machines")).take("annotations", &annotations, POOL);

    let platform = infrastructure::machine(source, &source.referred(template)?, &pool)?;
    Ok(Group {
        object: object.clone(),
        role,
        platform,
        pool,
        config,
    })
}

/// The first group's is the cluster's.
fn version(source: &Source, group: &Group, node: &Node) -> Result<(), Stop> {
    let (cluster, text) = (source.out.table("cluster"), node.required_text()?);
    if !cluster.has("kubernetes") {
        source.out.kubernetes(node);
    }
    let own = json!(text.trim_start_matches('v'));
    if cluster.get("kubernetes").as_ref() != Some(&own) {
        group.settings().set("kubernetes", own, node);
    }
    Ok(())
}

/// Gives the labels that kbuild puts on the group's machines for it.
fn selector(source: &Source, group: &Group) -> Map<String, Value> {
    let node = group.object.at("spec.selector.matchLabels");
    let mut labels = Map::from_iter(node.pairs().into_iter().map(|(k, v)| (k, json!(v))));
    if labels.len() > 1 {
        labels.remove(CLUSTER_NAME_LABEL);
    }
    let usual = Map::from_iter([(DEPLOYMENT_LABEL.to_owned(), json!(group.object.name()))]);
    if labels.is_empty() || labels == usual {
        labels = usual;
    } else {
        group.settings().set("selector", labels.clone(), &node);
    }
    labels.insert(CLUSTER_NAME_LABEL.to_owned(), json!(source.name));
    labels
}

fn machine_settings(group: &Group, metadata: &Node, spec: &Node, selector: &Map<String, Value>) {
    let (settings, labels) = (group.settings(), metadata.get("labels"));
    let mut own = Map::new();
    for (key, node) in labels.map() {
        let value = node.value(&Kind::Lines).unwrap_or(json!(""));
        let is_synced =
            (key.parse::<Label>()).is_ok_and(|it| is_synced_label(&it) && !it.kubelet_may_set());
        if selector.contains_key(&key) {
        } else if is_synced {
            group.pool.label(&key, value, &node);
        } else {
            own.insert(key, value);
        }
    }
    settings.set("machine_labels", own, &labels);
    settings.take("machine_annotations", &metadata.get("annotations"), POOL);
    for (key, field) in DELETION {
        let seconds = spec.get("deletion").get(field);
        let old = spec.get(field.trim_end_matches("Seconds"));
        settings.set(key, time(&seconds, &old), &seconds.or(old));
    }
}
