//! Managed pools in a plan: whose machines `kbuild machines apply` would replace, and why.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Action, HostPlan, Other, Plan, Selection};
use crate::cluster::{Cluster, Name, Pool};
use crate::machines::changes::{self, Action as Verb, Change, content, lasting, shapes_machines};
use crate::machines::fields::{self, Field};
use crate::machines::inventory::Inventory;
use crate::machines::live::{Id, Live, Sort};
use crate::machines::unused;
use crate::render::objects::Object;

/// The fields in which an older template, by its name, differs from an object.
type Since<'a> = &'a dyn Fn(&str, &Object) -> Option<Vec<Field>>;

impl Plan {
    /// Against what the server holds.
    pub fn add_machines(
        &mut self,
        cluster: &Cluster,
        selection: &Selection,
        objects: &[Object],
        inventory: &Inventory,
    ) {
        let change = |it: &Object| Change::of(it, inventory.get(&Id::of(&it.body)));
        let mut changes = Vec::from_iter(objects.iter().map(change));
        changes.extend(unused::find(objects, &changes, inventory));
        self.warnings
            .extend(changes::objections(objects, inventory));
        let since = |name: &str, new: &Object| {
            let (name, id) = (name.to_owned(), Id::of(&new.body));
            let old = inventory.get(&Id { name, ..id })?;
            let mut change = Change::new(&old.id, None, Verb::Update);
            change.set_fields(
                fields::pending(&new.body, &old.body, old.owned(), false),
                old,
            );
            Some(change.fields)
        };
        let machines = |id: &Id| {
            let group = inventory
                .get(id)
                .filter(|it| changes::objection(&inventory.cluster, it).is_none());
            Vec::from_iter(
                group
                    .into_iter()
                    .flat_map(|group| inventory.machines(group)),
            )
        };
        self.add_changes(cluster, selection, objects, &changes, &since, machines);
    }

    /// Against another version's objects, as if the server held exactly those.
    pub(super) fn add_machine_edits(
        &mut self,
        cluster: &Cluster,
        selection: &Selection,
        old: &[Object],
        new: &[Object],
    ) {
        let between = |old: &Object, new: &Object| {
            let mut before = content(&lasting(old));
            changes::handed_over(new).for_each(|pointer| changes::remove(&mut before, pointer));
            let mut found = fields::between(&before, &content(&lasting(new)));
            (found.iter_mut()).for_each(|field| field.conceal(new.kind(), false));
            found
        };
        let mut before = BTreeMap::from_iter(old.iter().map(|it| (Id::of(&it.body), it)));
        let mut changes = Vec::new();
        for object in new {
            let mut change = Change::of(object, None);
            if let Some(old) = before.remove(&change.id) {
                change.fields = between(old, object);
                let is_same = change.fields.is_empty() && old.hidden == object.hidden;
                change.action = if is_same { Verb::None } else { Verb::Update };
            }
            changes.push(change);
        }
        before.retain(|id, _| id.sort() != Sort::Template && !id.sort().is_vital());
        let gone = before.iter();
        changes.extend(gone.map(|(id, it)| Change::new(id, it.pool.as_deref(), Verb::Delete)));
        let since = |name: &str, new: &Object| {
            let old = old
                .iter()
                .find(|it| it.name() == name && it.kind() == new.kind());
            Some(between(old?, new))
        };
        self.add_changes(cluster, selection, new, &changes, &since, |_| Vec::new());
    }

    pub fn add_unreached_machines(&mut self, cluster: &Cluster, selection: &Selection, why: &str) {
        let pools = cluster.managed_pools().map(|(pool, _)| pool);
        for pool in pools.filter(|pool| selection.holds_pool(&pool.name)) {
            self.hosts.push(HostPlan {
                action: Action::Unreachable,
                error: Some(why.to_owned()),
                ..HostPlan::idle(pool, &pool.name)
            });
        }
    }

    fn add_changes<'a>(
        &mut self,
        cluster: &Cluster,
        selection: &Selection,
        objects: &[Object],
        changes: &[Change],
        since: Since,
        machines: impl Fn(&Id) -> Vec<&'a Live>,
    ) {
        let is_new = |pool: &Option<String>| {
            let mut groups = changes.iter().filter(|it| it.id.sort().is_group());
            groups.any(|it| it.pool == *pool && it.action == Verb::Create)
        };
        for (index, change) in changes.iter().enumerate() {
            let Change { id, pool, .. } = change;
            if !pool
                .as_ref()
                .map_or(selection.is_everything(), |it| selection.holds_pool(it))
            {
                continue;
            }
            let body = objects.get(index).map_or(&Value::Null, |it| &it.body);
            let (shaping, rest): (Vec<_>, Vec<_>) = change
                .fields
                .iter()
                .partition(|it| shapes_machines(body, it));
            let own = pool
                .as_ref()
                .and_then(|name| cluster.pools.get(name.as_str()));
            if let Some(pool) = own.filter(|_| id.sort().is_group() && !body.is_null()) {
                let causes = match change.action {
                    Verb::Create => vec![format!("{id} is new")],
                    _ => Vec::from_iter(shaping.iter().flat_map(|it| causes(it, objects, since))),
                };
                self.add_rows(pool, &machines(id), &causes);
            }
            let note = String::from_iter(change.note.iter().map(|note| format!(": {note}")));
            let lines = match change.action {
                Verb::None | Verb::Keep => continue,
                // The rows say it.
                Verb::Create if is_new(pool) || id.sort() == Sort::Template => continue,
                _ if change.fields.is_empty() => {
                    vec![format!("{} {id}{note}", change.action.name())]
                }
                _ => Vec::from_iter(rest.iter().map(|field| format!("{id}: {field}"))),
            };
            let name = pool
                .as_ref()
                .map_or("machines".into(), |pool| format!("pool/{pool}"));
            self.add_other(name, lines);
        }
    }

    fn add_other(&mut self, name: String, causes: Vec<String>) {
        match self.others.iter_mut().find(|other| other.name == name) {
            Some(other) => other.causes.extend(causes),
            None if causes.is_empty() => {}
            None => self.others.push(Other { name, causes }),
        }
    }

    /// A machine that pulls has a row already, under its Node's name.
    fn add_rows(&mut self, pool: &Pool, machines: &[&Live], causes: &[String]) {
        let pulling = self
            .hosts
            .iter()
            .enumerate()
            .filter(|(_, it)| it.pool == pool.name);
        let pulling = BTreeMap::from_iter(pulling.map(|(at, it)| (it.name.to_string(), at)));
        let names = machines.iter().filter(|it| !it.is_deleting());
        let mut names = Vec::from_iter(names.map(|it| (it.id.name.as_str(), it.node())));
        if names.is_empty() {
            names.push((pool.name.as_str(), None));
        }
        for (name, node) in names {
            let known = node.and_then(|node| pulling.get(node)).copied();
            let at = known.unwrap_or_else(|| {
                let name = Name::for_node(name).unwrap_or_else(|| pool.name.clone());
                self.hosts.push(HostPlan::idle(pool, &name));
                self.hosts.len() - 1
            });
            if !causes.is_empty() {
                self.hosts[at].action = Action::Replace;
                self.hosts[at].causes.splice(..0, causes.iter().cloned());
            }
        }
    }
}

/// Where `field` names another template, what is new in that.
fn causes(field: &Field, objects: &[Object], since: Since) -> Vec<String> {
    let new = objects
        .iter()
        .find(|it| field.new == it.name() && Sort::of(it.kind()) == Sort::Template);
    let inner = new.zip(field.old.as_str()).and_then(|(new, old)| {
        let found = since(old, new)?
            .into_iter()
            .filter(|it| it.is_under("spec"));
        let lines =
            found.map(|it| format!("{}: {it}", new.kind()).replacen("spec.template.spec.", "", 1));
        Some(Vec::from_iter(lines)).filter(|lines| !lines.is_empty())
    });
    inner.unwrap_or_else(|| vec![field.to_string()])
}
