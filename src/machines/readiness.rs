//! How far a group's machines are from what it asks for.

use serde::Serialize;

use super::inventory::Inventory;
use super::live::{Id, Live, Sort};
use super::resource::text;
use crate::render::objects::Object;

const MOST_MACHINES: usize = 3;

#[derive(Clone, Debug, Serialize)]
pub struct Standing {
    pub pool: String,
    #[serde(flatten)]
    pub id: Id,
    pub wanted: u64,
    pub up_to_date: u64,
    pub ready: u64,
    pub waiting_for: Vec<String>,
}

impl Standing {
    pub fn of(group: &Live) -> Self {
        let (spec, status) = (&group.body["spec"], &group.body["status"]);
        let count = |key: &str| status[key].as_u64().unwrap_or(0);
        let (wanted, total) = (spec["replicas"].as_u64().unwrap_or(1), count("replicas"));
        let (up_to_date, ready) = match group.sort() {
            // Its controller counts only ready members, and is ready only when none is old.
            Sort::Etcd if status["ready"] == true => (total, total),
            Sort::Etcd => (0, total),
            _ => (
                count("upToDateReplicas").max(count("updatedReplicas")),
                count("readyReplicas"),
            ),
        };
        let mut waiting_for = Vec::new();
        if group.is_deleting() {
            waiting_for.push("it is being deleted".into());
        } else if status["observedGeneration"].as_u64() < group.metadata()["generation"].as_u64() {
            waiting_for.push("the controller has not seen its latest change".into());
        } else {
            for (count, what) in [(up_to_date, "up to date"), (ready, "ready")] {
                if count < wanted {
                    waiting_for.push(format!("{count} of {wanted} machines are {what}"));
                }
            }
            if total > wanted {
                waiting_for.push(format!("it has {total} machines, and should have {wanted}"));
            }
        }
        let is_paused = spec["paused"] == true
            || group
                .condition("Paused")
                .is_some_and(|it| it["status"] == "True");
        if is_paused && !waiting_for.is_empty() {
            waiting_for.push("it is paused".into());
        }
        Self {
            pool: group.pool().unwrap_or_default().into(),
            id: group.id.clone(),
            wanted,
            up_to_date,
            ready,
            waiting_for,
        }
    }

    /// For the group `object`, with what its machines say is wrong.
    pub fn in_inventory(object: &Object, inventory: &Inventory) -> Self {
        let (id, pool) = (Id::of(&object.body), object.pool.as_deref());
        let Some(group) = inventory.get(&id).filter(|live| inventory.is_ours(live)) else {
            return Self {
                pool: pool.unwrap_or_default().into(),
                id,
                wanted: object.body["spec"]["replicas"].as_u64().unwrap_or(0),
                up_to_date: 0,
                ready: 0,
                waiting_for: vec!["it has not been applied; run `kbuild machines apply`".into()],
            };
        };
        let mut standing = Self::of(group);
        let troubles = inventory.machines(group).filter_map(|machine| {
            let trouble = trouble(machine)?;
            Some(format!("Machine {}: {trouble}", machine.id.name))
        });
        if !standing.waiting_for.is_empty() {
            standing.waiting_for.extend(troubles.take(MOST_MACHINES));
        }
        standing
    }
}

fn trouble(machine: &Live) -> Option<String> {
    let unready = machine
        .condition("Ready")
        .filter(|it| it["status"] != "True");
    let said = [
        text(&machine.body["status"]["errorMessage"]),
        unready.map_or("", |it| text(&it["message"])),
        machine.node().map_or("it has no Node yet", |_| ""),
    ];
    let first = said.into_iter().find(|it| !it.is_empty())?;
    Some(Vec::from_iter(first.split_whitespace()).join(" "))
}
