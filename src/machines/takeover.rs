//! Fields that another manager holds, and the spec lacks. A server-side apply would leave them.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::changes::{self, Change, content, lasting};
use super::fields::{self, Field};
use super::live::{Live, MANAGER};
use super::resource::text;
use crate::render::objects::Object;

/// How a control plane or etcd starts. Its flags need its files, so two tools' must not be mixed.
const WHOLES: [&str; 2] = ["kubeadmConfigSpec", "etcdadmConfigSpec"];

/// What `live` has in its spec and `object` lacks, the first time: what goes, and what stays.
pub fn surplus(object: &Object, live: &Live) -> (Vec<Field>, Vec<Field>) {
    if live.was_applied() {
        return Default::default();
    }
    let mut found = fields::between(&live.body, &lasting(object));
    let handed = Vec::from_iter(changes::handed_over(object).map(|it| it[1..].replace('/', ".")));
    found.retain(|it| {
        it.is_under("spec") && it.new.is_null() && !handed.iter().any(|path| it.is_under(path))
    });
    let is_part = |it: &Field| WHOLES.iter().any(|key| it.is_under(&format!("spec.{key}")));
    found.into_iter().partition(is_part)
}

/// The paths of the fields that a set of managed fields holds in `live`.
pub fn held(live: &Live, set: &Value) -> impl Iterator<Item = String> + use<> {
    let all = fields::pending(&Value::Null, &content(&live.body), set, false);
    all.into_iter().map(|field| field.path)
}

/// What two sets of managed fields have in common. Null, if that is nothing.
fn shared(ours: &Value, theirs: &Value) -> Value {
    let is_leaf = |set: &Value| *set == json!({});
    let entries = ours.as_object().into_iter().flatten();
    let entries = entries.filter(|(key, _)| *key != "." && !theirs[key].is_null());
    let common = Map::from_iter(entries.filter_map(|(key, ours)| {
        let is_whole = key.starts_with("k:") || (is_leaf(ours) && is_leaf(&theirs[key]));
        let below = match is_whole {
            true => json!({}),
            false => shared(ours, &theirs[key]),
        };
        (!below.is_null()).then(|| (key.clone(), below))
    }));
    match common.is_empty() {
        true => Value::Null,
        false => common.into(),
    }
}

/// By path, each field or item that must go and that an apply would leave, with its manager.
pub fn contested(object: &Object, live: &Live) -> BTreeMap<String, Option<String>> {
    let mut managers = BTreeMap::new();
    for (manager, set) in live.other_managers() {
        let set = match live.was_applied() {
            true => &shared(live.owned(), set),
            false => set,
        };
        if !set.is_null() {
            managers.extend(held(live, set).map(|path| (path, manager)));
        }
    }
    let surplus = surplus(object, live).0;
    let due = Change::of(object, Some(live)).fields.into_iter();
    BTreeMap::from_iter(due.filter_map(|field| {
        let manager = managers.get(&field.path);
        // Some lists know their items by their values, so that a changed one would be a second.
        let item = field.path.find("].").map(|end| &field.path[..=end]);
        let is_contested = (manager.is_some() && (field.new.is_null() || item.is_some()))
            || surplus.iter().any(|it| it.path == field.path);
        let path = item.unwrap_or(&field.path).to_owned();
        is_contested.then(|| (path, manager.map(|it| it.to_string())))
    }))
}

/// A merge patch that makes all of the change at once, since each step could replace the machines.
/// It does not say that the object was applied, so a run that stops here is followed by another.
pub fn overwrite(object: &Object, live: &Live) -> Value {
    let (mut patch, present) = (lasting(object), content(&live.body));
    let mut ours = live.owned().clone();
    for key in WHOLES.iter().filter(|_| !live.was_applied()) {
        if !patch["spec"][key].is_null() {
            ours["f:spec"][format!("f:{key}")] = json!({});
        }
    }
    erase(&mut patch, &present, &ours);
    for pointer in changes::handed_over(object) {
        changes::remove(&mut patch, pointer);
    }
    patch["metadata"]["resourceVersion"] = live.metadata()["resourceVersion"].clone();
    patch
}

/// Puts a null into `patch` for each field that it lacks and `owned` holds. A leaf holds all below.
fn erase(patch: &mut Value, present: &Value, owned: &Value) {
    for (key, value) in present.as_object().into_iter().flatten() {
        let owned = match *owned == json!({}) {
            true => owned,
            false => &owned[format!("f:{key}")],
        };
        if owned.is_null() || value.is_null() {
            continue;
        }
        if patch[key].is_object() {
            erase(&mut patch[key], value, owned);
        } else if patch[key].is_null() {
            let mut below = json!({});
            erase(&mut below, value, owned);
            let mut keys = value.as_object().into_iter().flat_map(Map::keys);
            let is_emptied = keys.all(|key| below.get(key) == Some(&Value::Null));
            patch[key] = if is_emptied { Value::Null } else { below };
        }
    }
}

/// A merge patch that drops the server's record of [`overwrite`], with which applies would conflict.
pub fn forgetting(live: &Live) -> Option<Value> {
    let is_record = |it: &&Value| text(&it["manager"]) == MANAGER && it["operation"] == "Update";
    let (records, mut rest): (Vec<_>, Vec<_>) = live.managers().iter().partition(is_record);
    // The server takes an empty list for no change.
    let none = json!({});
    if rest.is_empty() {
        rest.push(&none);
    }
    let version = &live.metadata()["resourceVersion"];
    (!records.is_empty())
        .then(|| json!({ "metadata": { "resourceVersion": version, "managedFields": rest } }))
}
