//! What `destroy` deletes, and in which order.

use super::inventory::Inventory;
use super::live::{Live, Sort};
use super::resource::{items, text};
use super::unused::References;

/// The cluster's objects, or with `pools` only theirs, in the order in which they go. What
/// something else refers to is not among them.
pub fn doomed<'a>(inventory: &'a Inventory, pools: &[String]) -> Vec<&'a Live> {
    let is_chosen = |live: &&Live| {
        let root = inventory.root(live);
        let is_named = pools.iter().any(|pool| root.pool() == Some(pool));
        inventory.is_ours(live) && (pools.is_empty() || is_named || inventory.is_orphan(live))
    };
    let (mut doomed, staying): (Vec<_>, Vec<_>) = inventory.all().partition(is_chosen);
    let mut references = References::default();
    staying.iter().for_each(|live| references.add(&live.body));
    doomed.sort_by_key(|live| (stage(inventory, live), live.sort()));
    doomed.retain(|live| {
        let is_held = references.holder(&live.id).is_some();
        if is_held {
            references.add(&live.body);
        }
        !is_held
    });
    doomed
}

/// A stage starts when the one before is gone, since controllers need the later ones to finish.
/// The Cluster goes first: then Cluster API drains nothing, and takes down the rest by itself.
fn stage(inventory: &Inventory, live: &Live) -> Sort {
    match inventory.root(live).sort() {
        Sort::Cluster | Sort::Addition | Sort::Set | Sort::Machine => Sort::Workers,
        sort => sort,
    }
}

/// Those of `doomed` that are in the present stage.
pub fn due<'a, 'b>(inventory: &Inventory, doomed: &'b [&'a Live]) -> &'b [&'a Live] {
    let mut stages = doomed.chunk_by(|a, b| stage(inventory, a) == stage(inventory, b));
    stages.next().unwrap_or_default()
}

/// Whether it is for kbuild to delete. A set or machine is left to whatever made it.
pub fn needs_deleting(inventory: &Inventory, live: &Live) -> bool {
    !live.is_deleting() && inventory.maker(live).is_none()
}

/// What keeps it from being gone.
pub fn lingering(live: &Live) -> String {
    let finalizers = Vec::from_iter(items(&live.metadata()["finalizers"]).iter().map(text));
    match live.is_deleting() && !finalizers.is_empty() {
        true => format!("{}: held by {}", live.id, finalizers.join(" and ")),
        false => format!("{}: not deleted yet", live.id),
    }
}

pub fn objections(inventory: &Inventory, doomed: &[&Live], pools: &[String]) -> Vec<String> {
    let mut lines = Vec::new();
    for live in doomed.iter().filter(|live| live.sort().is_vital()) {
        if !pools.is_empty() {
            let id = &live.id;
            lines.push(format!(
                "the cluster cannot do without {id}; leave out --pool to destroy it all"
            ));
        }
        let is_stranger = |other: &&Live| {
            let is_part = other.body["spec"]["clusterName"] == live.id.name.as_str();
            is_part && !inventory.is_ours(other)
        };
        let strangers = inventory.all().filter(|_| live.sort() == Sort::Cluster);
        lines.extend(strangers.filter(is_stranger).map(|other| {
            format!(
                "{} is not this spec's, and Cluster API would delete it with {}; delete it \
                 first, or name pools with --pool",
                inventory.root(other).id,
                live.id
            )
        }));
    }
    lines
}
