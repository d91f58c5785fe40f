//! machine-controller starts a machine only while the user data names its MachineSet's revision.

use super::fields;
use super::inventory::Inventory;
use super::live::Live;
use crate::provider::machine_controller::{REVISION, USER_DATA_REVISION};
use crate::render::objects::Object;

/// The controller adds it to a set's copy of the template.
const HASH_LABEL: &str = "machine-template-hash";

/// The revision of the set that will start `group`'s machines. It is worked out as the controller
/// does, and so holds before the controller has acted. `will_change` is said of the template.
pub fn of(inventory: &Inventory, group: &Live, will_change: bool) -> u64 {
    let number = |live: &Live| live.annotation(REVISION)?.parse::<u64>().ok();
    let is_current = |set: &&Live| {
        let found = fields::between(
            &set.body["spec"]["template"],
            &group.body["spec"]["template"],
        );
        !will_change && found.iter().all(|it| it.path.ends_with(HASH_LABEL))
    };
    let (current, others): (Vec<_>, Vec<_>) = inventory.sets(group).partition(is_current);
    let highest = |sets: Vec<&Live>| sets.into_iter().filter_map(number).max();
    let next = highest(others).map(|old| old.saturating_add(1));
    let running = number(group).filter(|_| group.body["spec"]["paused"] == true);
    (running.or(highest(current).max(next)).or(number(group))).unwrap_or(1)
}

pub fn stamp(user_data: &mut Object, revision: u64) {
    user_data.body["metadata"]["annotations"][USER_DATA_REVISION] = revision.to_string().into();
}

/// What is wrong with the user data of `group`, if its machines cannot start.
pub fn mismatch(inventory: &Inventory, group: &Live, user_data: Option<&Live>) -> Option<String> {
    let due = of(inventory, group, false).to_string();
    let stamp = user_data.and_then(|it| it.annotation(USER_DATA_REVISION));
    (stamp != Some(&due))
        .then(|| format!("there is no user data for revision {due}; run `kbuild machines apply`"))
}
