//! The requests that change a server, and their rehearsal, which changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::changes::{self, Action, Change};
use super::fields;
use super::inventory::Inventory;
use super::live::{Id, Live, MANAGER};
use super::resource::{Resource, group_of, items, text};
use super::server::Server;
use super::survey::Site;
use super::takeover;
use crate::cluster::Controller;
use crate::converge::api::{Reply, status_of};
use crate::render::objects::Object;

/// How often a write is tried that somebody else's keeps overtaking.
const ATTEMPTS: usize = 10;
const NAMESPACES: &str = "/api/v1/namespaces";

#[derive(Clone, Copy)]
pub struct Writer<'a> {
    pub site: Site<'a>,
    /// Take over the fields that others manage.
    pub force: bool,
    pub is_dry: bool,
}

/// By path, the fields that must be taken over, each with its manager if that is known.
type Conflicts = BTreeMap<String, Option<String>>;

fn conflicts(reply: &Reply) -> Conflicts {
    let causes = items(&reply.body["details"]["causes"]).iter();
    let causes = causes.filter(|it| it["reason"] == "FieldManagerConflict");
    Conflicts::from_iter(causes.map(|it| {
        let owner = text(&it["message"]).split('"').nth(1).map(str::to_owned);
        (text(&it["field"]).trim_start_matches('.').into(), owner)
    }))
}

fn needs_force(id: &Id, conflicts: &Conflicts) -> String {
    let all = conflicts.iter().map(|(path, owner)| match owner {
        Some(owner) => format!("{path} is managed by {owner:?}"),
        None => format!("{path} was set by another tool"),
    });
    let all = Vec::from_iter(all).join(", ");
    format!("{id}: {all}; add --force to take that over")
}

/// Why the server would not take `body`, without any of a Secret's values.
fn refusal(body: &Value, reply: &Reply) -> String {
    let (id, conflicts) = (Id::of(body), conflicts(reply));
    if !conflicts.is_empty() {
        return needs_force(&id, &conflicts);
    }
    let values = body["data"].as_object().filter(|_| id.kind == "Secret");
    let values = values.into_iter().flat_map(|data| data.values().map(text));
    let values = values.filter(|value| !value.is_empty());
    let words = values.fold(reply.refusal(), |words, it| words.replace(it, "(hidden)"));
    format!("{id}: {words}")
}

impl<'a> Writer<'a> {
    pub fn new(site: Site<'a>, force: bool) -> Self {
        Self {
            site,
            force,
            is_dry: false,
        }
    }

    pub fn dry(self) -> Self {
        Self {
            is_dry: true,
            ..self
        }
    }

    fn server(&self) -> &Server<'a> {
        self.site.server
    }

    fn resource(&self, object: &Object) -> Result<Resource> {
        (self.server()).resource(text(&object.body["apiVersion"]), object.kind())
    }

    fn send(&self, method: &str, path: &str, kind: &str, body: &Value) -> Result<Reply> {
        let mut path = format!("{path}?fieldManager={MANAGER}&fieldValidation=Strict");
        if self.is_dry {
            path += "&dryRun=All";
        }
        if self.force && kind.starts_with("apply") {
            path += "&force=true";
        }
        self.server().api().write(method, &path, kind, body)
    }

    fn send_apply(&self, resource: &Resource, body: &Value) -> Result<Reply> {
        let id = Id::of(body);
        let path = resource.path(Some(&id.namespace), &id.name);
        self.send("PATCH", &path, "apply-patch+yaml", body)
    }

    /// Gives what the server then holds, or its refusal. The object is read anew for each attempt.
    fn try_apply(&self, object: &Object) -> Result<Result<(Option<Live>, Value), String>> {
        let (resource, id) = (self.resource(object)?, Id::of(&object.body));
        // A webhook may put back what was removed, so that is tried once.
        let mut is_overwritten = false;
        for _ in 0..ATTEMPTS {
            let live = self.server().find(&resource, &id.namespace, &id.name)?;
            let live = live.map(|body| Live::new(&resource, body));
            if let Some(why) = live
                .as_ref()
                .and_then(|it| changes::objection(self.site.cluster, it))
            {
                return Ok(Err(why));
            }
            let body = changes::request(object, live.as_ref());
            let theirs = live.as_ref().filter(|_| !is_overwritten);
            let mut theirs =
                theirs.map_or_else(Conflicts::new, |it| takeover::contested(object, it));
            if !theirs.is_empty() && !self.force {
                let named = conflicts(&self.dry().send_apply(&resource, &body)?);
                // The server names a list that it counts as one field.
                theirs
                    .retain(|path, _| !named.contains_key(path.split('[').next().unwrap_or(path)));
                theirs.extend(named);
                return Ok(Err(needs_force(&id, &theirs)));
            }
            let first = live.as_ref().and_then(|live| match theirs.is_empty() {
                true => takeover::forgetting(live).filter(|_| !self.is_dry),
                false => Some(takeover::overwrite(object, live)),
            });
            let path = resource.path(Some(&id.namespace), &id.name);
            let reply = match &first {
                Some(patch) => self.send("PATCH", &path, "merge-patch+json", patch)?,
                None => self.send_apply(&resource, &body)?,
            };
            let condition = &first.as_ref().unwrap_or(&body)["metadata"]["resourceVersion"];
            let has_moved = || {
                let now = self.server().find(&resource, &id.namespace, &id.name)?;
                let now = now.unwrap_or_default();
                anyhow::Ok(now["metadata"]["resourceVersion"] != *condition)
            };
            match reply.status {
                200..300 if first.is_some() && !self.is_dry => is_overwritten |= !theirs.is_empty(),
                200..300 => return Ok(Ok((live, reply.body))),
                409 if !condition.is_null() && has_moved()? => {}
                _ => return Ok(Err(refusal(&body, &reply))),
            }
        }
        Ok(Err(format!("{id} keeps changing; try again")))
    }

    pub fn apply(&self, object: &Object) -> Result<()> {
        self.try_apply(object)?
            .map(drop)
            .map_err(anyhow::Error::msg)
    }

    /// Only that very object, and not another of its name. Its finalizers decide what goes with it.
    pub fn delete(&self, live: &Live) -> Result<()> {
        let mut options = json!({ "preconditions": { "uid": live.uid() } });
        let mut path = live.path();
        if self.is_dry {
            // The server heeds the body alone, and its audit log shows the path alone.
            options["dryRun"] = json!(["All"]);
            path += "?dryRun=All";
        }
        match self
            .server()
            .api()
            .write("DELETE", &path, "json", &options)?
        {
            reply if [404, 409].contains(&reply.status) => Ok(()),
            reply => {
                (reply.accept().map(drop)).with_context(|| format!("cannot delete {}", live.id))
            }
        }
    }

    pub fn merge(&self, path: &str, patch: &Value) -> Result<()> {
        let reply = self.send("PATCH", path, "merge-patch+json", patch)?;
        reply.accept().map(drop)
    }

    /// Makes the controller end `machine` without evicting its pods.
    pub fn skip_drain(&self, machine: &Live) -> Result<()> {
        let (path, name, uid) = match (self.site.machines.controller, machine.node()) {
            (Controller::Capi, _) => (
                machine.path(),
                "machine.cluster.x-k8s.io/exclude-node-draining",
                &machine.metadata()["uid"],
            ),
            (Controller::MachineController, Some(node)) => (
                Resource::new("v1", "Node", "nodes").path(None, node),
                "kubermatic.io/skip-eviction",
                &machine.body["status"]["nodeRef"]["uid"],
            ),
            (Controller::MachineController, None) => return Ok(()),
        };
        // A Node of that name may by now be another machine's.
        let found = self.server().api().find(&path)?;
        if !found.is_some_and(|it| uid.is_null() || it["metadata"]["uid"] == *uid) {
            return Ok(());
        }
        match self.merge(
            &path,
            &json!({ "metadata": { "annotations": { name: "true" } } }),
        ) {
            Err(error) if status_of(&error) == Some(404) => Ok(()),
            merged => {
                merged.with_context(|| format!("cannot turn off the drain of {}", machine.id))
            }
        }
    }

    /// Adds each extension that the server knows, and gives the warnings of the others.
    pub fn extend(&self, objects: &mut [Object]) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for object in objects.iter_mut().filter(|it| !it.extensions.is_empty()) {
            let known = self.server().spec_keys(&self.resource(object)?)?;
            for extension in std::mem::take(&mut object.extensions) {
                match known.iter().any(|key| key == extension.field) {
                    true => object.body["spec"][extension.field] = extension.value,
                    false => warnings.push(extension.warning.to_owned()),
                }
            }
        }
        Ok(warnings)
    }

    /// Of those that `changes` need. One that this user may not see is taken to be there.
    pub fn missing_namespaces(&self, changes: &[Change]) -> Result<Vec<String>> {
        let new = changes.iter().filter(|it| it.action == Action::Create);
        let mut missing = Vec::new();
        for name in BTreeSet::from_iter(new.map(|it| &it.id.namespace)) {
            match self.server().api().find(&format!("{NAMESPACES}/{name}")) {
                Ok(None) => missing.push(name.clone()),
                Err(error) if status_of(&error) != Some(403) => return Err(error),
                _ => {}
            }
        }
        Ok(missing)
    }

    /// It gets no label, since others may come to share it, and so is never deleted.
    pub fn create_namespace(&self, name: &str) -> Result<()> {
        let body = json!({ "metadata": { "name": name } });
        match self.send("POST", NAMESPACES, "json", &body)? {
            reply if reply.status == 409 => Ok(()),
            reply => (reply.accept().map(drop))
                .with_context(|| format!("the namespace {name} is missing, and cannot be made")),
        }
    }

    /// For where no dry run can show it.
    fn denials(&self, object: &Object) -> Result<Vec<String>> {
        let (resource, id) = (self.resource(object)?, Id::of(&object.body));
        let mut lines = Vec::new();
        for verb in ["create", "patch"] {
            let review = json!({ "spec": { "resourceAttributes": {
                "verb": verb,
                "group": group_of(&resource.api_version),
                "resource": resource.plural,
                "namespace": id.namespace,
                "name": id.name,
            } } });
            let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
            let answer = self.server().api().write("POST", path, "json", &review)?;
            if answer.accept()?["status"]["allowed"] != true {
                lines.push(format!("{id}: this user may not {verb} it"));
            }
        }
        Ok(lines)
    }

    /// The server checks nothing for a namespace that is missing, so its schema is asked in another.
    fn schema_refusal(&self, object: &Object) -> Result<Option<String>> {
        let mut body = object.body.clone();
        body["metadata"]["namespace"] = json!("default");
        let path = self.resource(object)?.collection(Some("default"));
        let reply = self.dry().send("POST", &path, "json", &body)?;
        let is_invalid = [400, 422].contains(&reply.status) && !reply.refusal().contains("webhook");
        Ok(is_invalid.then(|| refusal(&object.body, &reply)))
    }

    /// Asks the server about every write that `changes` call for, and gives all that it refuses.
    /// An update's fields become those that the server would really change.
    pub fn rehearse(
        &self,
        objects: &[Object],
        changes: &mut [Change],
        missing_namespaces: &[String],
        inventory: &Inventory,
    ) -> Result<Vec<String>> {
        let (dry, mut lines) = (self.dry(), Vec::new());
        for name in missing_namespaces {
            lines.extend(refused(dry.create_namespace(name))?);
        }
        for change in changes {
            let object = objects.iter().find(|it| Id::of(&it.body) == change.id);
            let live = inventory.get(&change.id);
            if let (Action::Delete | Action::Recreate, Some(live)) = (change.action, live) {
                lines.extend(refused(dry.delete(live))?);
            }
            let Some(object) = object.filter(|_| change.action.applies()) else {
                continue;
            };
            if change.action == Action::Recreate {
                lines.extend(self.denials(object)?);
            } else if missing_namespaces.contains(&change.id.namespace) {
                lines.extend(self.denials(object)?);
                lines.extend(self.schema_refusal(object)?);
            } else {
                match dry.try_apply(object)? {
                    Ok((Some(live), result)) => {
                        let [old, new] = [&live.body, &result].map(changes::content);
                        change.set_fields(fields::between(&old, &new), &live);
                    }
                    Ok((None, _)) => {}
                    Err(why) => lines.push(why),
                }
            }
        }
        Ok(lines)
    }
}

/// The server's refusal as a line. Any other failure stays one.
pub fn refused(result: Result<()>) -> Result<Option<String>> {
    match result {
        Ok(()) => Ok(None),
        Err(error) if status_of(&error).is_some() => Ok(Some(format!("{error:#}"))),
        Err(error) => bail!(error),
    }
}
