//! What may be done to one machine.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::inventory::Inventory;
use super::live::{Live, Sort};
use crate::render::capi::CLUSTER_NAME_LABEL;
use crate::render::objects::{CLUSTER_LABEL, POOL_LABEL};

pub const DETACHED_LABEL: &str = "kbuild/detached";
/// A Machine cannot be without the first.
const KEPT_LABELS: [&str; 3] = [CLUSTER_NAME_LABEL, CLUSTER_LABEL, POOL_LABEL];

/// By its own name, or else by its Node's.
pub fn find<'a>(inventory: &'a Inventory, name: &str) -> Result<&'a Live> {
    let machines = inventory.all().filter(|live| live.sort() == Sort::Machine);
    let named = machines.filter(|live| live.id.name == name || live.node() == Some(name));
    let (ours, others): (Vec<_>, Vec<_>) = named.partition(|live| inventory.is_ours(live));
    let cluster = &inventory.cluster;
    match (
        ours.iter().find(|live| live.id.name == name),
        &ours[..],
        others.first(),
    ) {
        (Some(machine), ..) | (None, [machine], _) => Ok(machine),
        (None, [], Some(other)) => bail!("{} is not one of cluster {cluster}'s", other.id),
        (None, [], None) => bail!(
            "cluster {cluster} has no Machine or Node called {name:?}; `kbuild plan -v` lists its Machines"
        ),
        (None, [a, b, ..], _) => bail!("both {} and {} have that Node; name one", a.id, b.id),
    }
}

fn is_healthy(machine: &Live, group: &Live) -> bool {
    let condition = (machine.condition("EtcdMemberHealthy")).or(machine.condition("Ready"));
    let is_well = match group.sort() {
        // It has no Node to be ready.
        Sort::Etcd => group.body["status"]["ready"] == true,
        _ => condition.is_some_and(|it| it["status"] == "True"),
    };
    is_well && !machine.is_deleting()
}

/// Refuses where the others could not keep etcd's quorum, or the API, alone.
pub fn check_delete(inventory: &Inventory, machine: &Live) -> Result<()> {
    let group = inventory.root(machine);
    if !group.sort().is_vital() || machine.is_deleting() {
        return Ok(());
    }
    let others = Vec::from_iter(inventory.machines(group).filter(|it| it.id != machine.id));
    if let Some(going) = others.iter().find(|it| it.is_deleting()) {
        bail!(
            "{} is being deleted; wait until it has been replaced",
            going.id
        );
    }
    let etcd = &group.body["spec"]["kubeadmConfigSpec"]["clusterConfiguration"]["etcd"];
    let members = others.len() + 1;
    let (needed, what) = match etcd["external"].is_null() {
        true => (members / 2 + 1, "etcd's quorum"),
        false => (1, "the API"),
    };
    let healthy = others.iter().filter(|it| is_healthy(it, group)).count();
    ensure!(
        healthy >= needed,
        "deleting {} would lose {what}, which needs {needed} of {members}; healthy others: \
         {healthy}. Mend them, or raise the pool's count first",
        machine.id
    );
    Ok(())
}

/// A merge patch. Both controllers count the machines that a set's selector matches, adopt such a
/// one if it has no owner, and let an owner take its machines along. So it loses labels and owner.
pub fn detachment(inventory: &Inventory, machine: &Live) -> Result<Value> {
    let (id, group) = (&machine.id, inventory.root(machine));
    ensure!(!machine.is_deleting(), "{id} is being deleted");
    ensure!(
        !group.sort().is_vital(),
        "{id} cannot be detached: {} would stop managing its members, and etcd's quorum with \
         them; use `kbuild machines delete`",
        group.id
    );
    let set = inventory.maker(machine);
    let set = set.with_context(|| format!("{id} is in no MachineSet"))?;
    let selector = set.body["spec"]["selector"]["matchLabels"].as_object();
    let names = selector.into_iter().flat_map(|labels| labels.keys());
    let names = names.filter(|it| !KEPT_LABELS.contains(&it.as_str()));
    let mut labels = Value::from_iter(names.map(|name| (name.clone(), Value::Null)));
    ensure!(
        labels != json!({}),
        "{} selects by no label that {id} can lose",
        set.id
    );
    // Health checks select by these, and a Machine that has them is given no Cluster for an owner.
    for name in [
        "cluster.x-k8s.io/deployment-name",
        "cluster.x-k8s.io/set-name",
    ] {
        labels[name] = Value::Null;
    }
    labels[CLUSTER_LABEL] = json!(inventory.cluster);
    labels[POOL_LABEL] = json!(group.pool());
    labels[DETACHED_LABEL] = json!("true");
    let owners = machine.owners().iter().filter(|it| it["uid"] != set.uid());
    Ok(json!({ "metadata": {
        "resourceVersion": machine.metadata()["resourceVersion"],
        "labels": labels,
        "ownerReferences": Vec::from_iter(owners),
    } }))
}
