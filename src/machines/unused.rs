//! Which of a cluster's objects have left the spec, and which of those can go.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::changes::{Action, Change};
use super::inventory::Inventory;
use super::live::{Id, Live, Sort};
use super::readiness::Standing;
use super::resource::text;
use crate::render::objects::Object;

/// Who refers to what, by namespace, name and kind. Many references give no kind.
#[derive(Default)]
pub struct References(BTreeMap<[String; 3], Id>);

impl References {
    pub fn add(&mut self, body: &Value) {
        self.collect(&Id::of(body), &body["spec"]);
    }

    fn collect(&mut self, holder: &Id, value: &Value) {
        match value {
            Value::Array(items) => items.iter().for_each(|item| self.collect(holder, item)),
            Value::Object(entries) => {
                for key in ["name", "secretName", "dataSecretName"] {
                    if let Some(name) = value[key].as_str() {
                        let namespace = value["namespace"].as_str().unwrap_or(&holder.namespace);
                        let key = [namespace, name, text(&value["kind"])].map(str::to_owned);
                        self.0.entry(key).or_insert_with(|| holder.clone());
                    }
                }
                entries.values().for_each(|item| self.collect(holder, item));
            }
            _ => {}
        }
    }

    pub fn holder(&self, id: &Id) -> Option<&Id> {
        let by = |kind: &str| {
            let key = [id.namespace.as_str(), &id.name, kind].map(str::to_owned);
            self.0.get(&key)
        };
        match id.sort() {
            Sort::Template => by(&id.kind),
            Sort::Data => by(&id.kind).or(by("")),
            _ => None,
        }
    }
}

/// A deletion or a reason to keep for each, in an order fit for deleting. `changes` are those of
/// `objects` that are still to be made.
pub fn find(objects: &[Object], changes: &[Change], inventory: &Inventory) -> Vec<Change> {
    let wanted = BTreeSet::from_iter(objects.iter().map(|object| Id::of(&object.body)));
    let is_unused = |live: &Live| {
        let is_made_by_us = !live.sort().is_offspring() && inventory.is_ours(live);
        is_made_by_us && !wanted.contains(&live.id) && !live.is_deleting()
    };
    let change_of = |live: &Live| changes.iter().find(|it| it.id == live.id);
    let (mut unused, staying): (Vec<_>, Vec<_>) = inventory.all().partition(|it| is_unused(it));
    unused.sort_by_key(|live| live.sort());

    let mut references = References::default();
    for live in staying {
        if !change_of(live).is_some_and(|it| it.action.applies()) {
            references.add(&live.body);
        }
    }
    objects
        .iter()
        .for_each(|object| references.add(&object.body));
    // A control plane's Machines do not say which template they came from.
    let busy = inventory
        .ours()
        .filter(|group| group.sort().is_group())
        .filter(|group| {
            let is_moving = change_of(group).is_some_and(|it| it.replaces)
                || !wanted.contains(&group.id)
                || !Standing::of(group).waiting_for.is_empty();
            is_moving && inventory.machines(group).next().is_some()
        });
    let busy = Vec::from_iter(busy);

    let decide = |live: &Live| {
        let is_its = |group: &&&Live| {
            let is_beside = group.id.namespace == live.id.namespace && group.pool() == live.pool();
            is_beside && live.sort() >= Sort::Template
        };
        let holder = references.holder(&live.id);
        let reason = match (holder, busy.iter().find(is_its)) {
            _ if live.sort().is_vital() => Some("only `kbuild machines destroy` deletes it".into()),
            (Some(holder), _) => Some(format!("{holder} still refers to it")),
            (None, Some(group)) => Some(format!("the machines of {} may still need it", group.id)),
            (None, None) => None,
        };
        let mut change = Change::new(&live.id, live.pool(), Action::Delete);
        if reason.is_some() {
            references.add(&live.body);
            (change.action, change.note) = (Action::Keep, reason);
        } else if live.sort().is_group() {
            let count = inventory.machines(live).count();
            change.note = Some(format!("its machines go with it: {count}"));
        }
        change
    };
    unused.into_iter().map(decide).collect()
}
