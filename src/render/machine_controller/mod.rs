//! A MachineDeployment for each pool, and user data for those on a kbuild image.
//!
//! Any change under `spec.template` replaces a group's machines. So what the agent can change in
//! place stays out of it, and so do kbuild's own labels, which would replace imported machines.

mod cloud;

use anyhow::Result;
use serde_json::{Value, json};

use super::objects::{Hidden, Inputs, Object, Part};
use crate::cluster::{Managed, Pool, Taint};
use crate::provider::machine_controller::{
    API_VERSION, GROUP_LABEL, MAX_SIZE, MIN_SIZE, NO_PROFILE, PROFILE, USER_DATA_NAMESPACE,
    USER_DATA_REVISION, group_name, kubelet_annotations, operating_system, usual_pace,
};

pub fn objects(inputs: &Inputs) -> Result<Vec<Object>> {
    let mut objects = Vec::new();
    for (pool, managed) in inputs.cluster.managed_pools() {
        let (name, body) = (group_name(pool, managed), group(inputs, pool, managed)?);
        objects.push(inputs.object(name, Some(pool), Part::group(managed), body));
        if pool.image.is_some() {
            objects.push(user_data(inputs, pool, name));
        }
    }
    Ok(objects)
}

fn group(inputs: &Inputs, pool: &Pool, managed: &Managed) -> Result<Value> {
    let settings = &managed.settings;
    let mut body = settings.fields();
    body["apiVersion"] = json!(API_VERSION);
    body["kind"] = json!("MachineDeployment");
    add(&mut body, "metadata.labels", settings.pairs("labels"));
    add(&mut body, ANNOTATIONS, settings.pairs("annotations"));
    add(
        &mut body,
        MACHINE_ANNOTATIONS,
        settings.pairs("machine_annotations"),
    );
    if settings.is_on("paused") {
        body["spec"]["paused"] = json!(true);
    }
    size(&mut body, managed);
    labels(&mut body, inputs, pool, managed);

    let machine = &mut body["spec"]["template"]["spec"];
    machine["versions"]["kubelet"] = json!(inputs.version(pool)?);
    let config = &mut machine["providerSpec"]["value"];
    config["cloudProvider"] = json!(managed.platform);
    config["cloudProviderSpec"] = cloud::spec(inputs, pool, managed)?;
    config["operatingSystem"] = json!(operating_system(pool, managed));
    match pool.image {
        Some(_) => add(&mut body, ANNOTATIONS, [(PROFILE, NO_PROFILE)]),
        None => stock(&mut body, inputs, pool, managed),
    }
    Ok(body)
}

const ANNOTATIONS: &str = "metadata.annotations";
const MACHINE_ANNOTATIONS: &str = "spec.template.metadata.annotations";
const MACHINE_LABELS: &str = "spec.template.metadata.labels";
const NODE_LABELS: &str = "spec.template.spec.metadata.labels";

/// With no pairs, no map is made.
fn add<'a>(body: &mut Value, path: &str, pairs: impl IntoIterator<Item = (&'a str, &'a str)>) {
    for (name, value) in pairs {
        path.split('.').fold(&mut *body, |at, part| &mut at[part])[name] = json!(value);
    }
}

fn size(body: &mut Value, managed: &Managed) {
    if managed.is_autoscaled() {
        let (min, max) = (managed.count.min.to_string(), managed.count.max.to_string());
        add(body, ANNOTATIONS, [(MIN_SIZE, &*min), (MAX_SIZE, &*max)]);
    }
    body["spec"]["replicas"] = json!(managed.start);
    let strategy = &mut body["spec"]["strategy"];
    strategy["type"] = json!("RollingUpdate");
    let (surge, unavailable) = usual_pace(managed.settings.has("static_network"));
    for (field, usual) in [("maxSurge", surge), ("maxUnavailable", unavailable)] {
        let pace = &mut strategy["rollingUpdate"][field];
        if pace.is_null() {
            *pace = json!(usual);
        }
    }
}

/// Without a `selector` they are laid out as KubeOne does it, so that its groups can be taken over.
fn labels(body: &mut Value, inputs: &Inputs, pool: &Pool, managed: &Managed) {
    let of_pool = pool.labels.iter().filter(|_| pool.image.is_none());
    let mut of_node: Vec<_> = of_pool
        .map(|(name, value)| (name.as_str(), value.as_str()))
        .collect();
    let mut selector = managed.settings.pairs("selector");
    if selector.is_empty() {
        selector.push((GROUP_LABEL, group_name(pool, managed)));
        of_node.extend(&selector);
        add(body, MACHINE_LABELS, of_node.clone());
        body["spec"]["template"]["metadata"]["namespace"] = json!(inputs.machines.namespace);
    }
    add(body, NODE_LABELS, of_node);
    add(
        body,
        MACHINE_LABELS,
        managed.settings.pairs("machine_labels"),
    );
    add(body, MACHINE_LABELS, selector.clone());
    add(body, "spec.selector.matchLabels", selector);
}

/// What operating-system-manager and the controller give a machine that has no agent.
fn stock(body: &mut Value, inputs: &Inputs, pool: &Pool, managed: &Managed) {
    let settings = &managed.settings;
    add(
        body,
        ANNOTATIONS,
        settings.text("os_profile").map(|name| (PROFILE, name)),
    );
    for (flag, annotation) in kubelet_annotations() {
        let value = pool.config.kubelet.get(flag).map(|it| it.value.to_string());
        // The first is read. The second makes a change replace the machines, and so reach them.
        for path in [ANNOTATIONS, MACHINE_ANNOTATIONS] {
            add(
                body,
                path,
                value.as_deref().map(|value| (&*annotation, value)),
            );
        }
    }
    let machine = &mut body["spec"]["template"]["spec"];
    if !pool.taints.is_empty() {
        machine["taints"] = pool.taints.iter().map(taint).collect();
    }
    let keys = match settings.has("authorized_keys") {
        true => settings.texts("authorized_keys"),
        false => Vec::from_iter(
            inputs
                .cluster
                .ssh
                .authorized_keys
                .iter()
                .map(|key| key.as_str()),
        ),
    };
    if !keys.is_empty() {
        machine["providerSpec"]["value"]["sshPublicKeys"] = json!(keys);
    }
}

fn taint(taint: &Taint) -> Value {
    let mut fields = json!({ "key": taint.key, "effect": taint.effect });
    if !taint.value.is_empty() {
        fields["value"] = json!(taint.value);
    }
    fields
}

fn user_data(inputs: &Inputs, pool: &Pool, group: &str) -> Object {
    let name = format!("{group}-{}-bootstrap-config", inputs.machines.namespace);
    // A new group's revision. `machines apply` puts the live one in its place.
    let metadata =
        json!({ "namespace": USER_DATA_NAMESPACE, "annotations": { USER_DATA_REVISION: "1" } });
    let body =
        json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": "Opaque" });
    let mut secret = inputs.object(&name, Some(pool), Part::UserData, body);
    let content = Hidden::CloudInit(pool.name.clone());
    secret.hidden.insert("cloud-config".to_owned(), content);
    secret
}
