//! What applying one object would do, and the request that does it.

use std::collections::BTreeSet;

use kbuild_store::Digest;
use serde::Serialize;
use serde_json::{Value, json};

use super::fields::{self, Field};
use super::inventory::Inventory;
use super::live::{Id, Live, Sort};
use super::resource::text;
use super::{revision, takeover};
use crate::provider::machine_controller::API_VERSION;
use crate::render::capi::{CLUSTER_NAME_LABEL, ETCD_PLACEHOLDER};
use crate::render::objects::{CLUSTER_LABEL, Object, Part};

/// Two hashes of what was last applied: of all of it, and of the fields that shape its machines.
pub const APPLIED: &str = "kbuild/applied";
const ETCD_ENDPOINTS: &str = "/spec/kubeadmConfigSpec/clusterConfiguration/etcd/external/endpoints";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    None,
    Create,
    Update,
    /// It cannot be changed, so it is deleted and made anew.
    Recreate,
    Delete,
    /// It has left the spec, and stays for a reason.
    Keep,
}

#[derive(Clone, Debug, Serialize)]
pub struct Change {
    #[serde(flatten)]
    pub id: Id,
    pub pool: Option<String>,
    pub action: Action,
    /// Whether the controller will replace the pool's machines.
    pub replaces: bool,
    pub fields: Vec<Field>,
    pub note: Option<String>,
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Create => "create",
            Self::Update => "update",
            Self::Recreate => "recreate",
            Self::Delete => "delete",
            Self::Keep => "keep",
        }
    }

    pub fn applies(self) -> bool {
        matches!(self, Self::Create | Self::Update | Self::Recreate)
    }
}

/// The fields of a group whose change makes its controller replace machines.
fn shaping(body: &Value) -> &'static [&'static str] {
    match Sort::of(text(&body["kind"])) {
        Sort::Workers if body["apiVersion"] == API_VERSION => &["spec.template"],
        Sort::Workers => &[
            "spec.template.spec.bootstrap",
            "spec.template.spec.failureDomain",
            "spec.template.spec.infrastructureRef",
            "spec.template.spec.version",
        ],
        Sort::ControlPlane => &[
            "spec.kubeadmConfigSpec",
            "spec.machineTemplate.spec.infrastructureRef",
            "spec.version",
        ],
        Sort::Etcd => &["spec.etcdadmConfigSpec", "spec.infrastructureTemplate"],
        _ => &[],
    }
}

pub fn shapes_machines(body: &Value, field: &Field) -> bool {
    shaping(body).iter().any(|path| field.is_under(path))
}

/// Pointers to the fields that kbuild sets at first, and a controller from then on.
pub fn handed_over(object: &Object) -> impl Iterator<Item = &'static str> {
    let is_autoscaled = matches!(object.part, Part::Group { is_autoscaled } if is_autoscaled);
    let endpoints = object.body.pointer(ETCD_ENDPOINTS);
    let is_placeholder = endpoints == Some(&json!([ETCD_PLACEHOLDER]));
    let all = [
        ("/spec/replicas", is_autoscaled),
        (ETCD_ENDPOINTS, is_placeholder),
    ];
    (all.into_iter()).filter_map(|(pointer, is_so)| is_so.then_some(pointer))
}

pub fn remove(body: &mut Value, pointer: &str) {
    let (parent, key) = pointer.rsplit_once('/').unwrap_or_default();
    if let Some(entries) = body.pointer_mut(parent).and_then(Value::as_object_mut) {
        entries.remove(key);
    }
}

/// The object without what a controller takes over.
pub fn lasting(object: &Object) -> Value {
    let mut body = object.body.clone();
    handed_over(object).for_each(|pointer| remove(&mut body, pointer));
    body
}

fn hashes(object: &Object) -> [String; 2] {
    let mut body = lasting(object);
    if object.kind() == "Secret" {
        remove(&mut body, "/data");
    }
    body.sort_all_objects();
    let at = |path: &&str| path.split('.').fold(&body, |at, key| &at[key]).clone();
    let shape = shaping(&body).iter().map(at).collect();
    [&body, &shape].map(|value| Digest::of(value.to_string().as_bytes()).short())
}

/// What to apply so that `live` becomes `object`.
pub fn request(object: &Object, live: Option<&Live>) -> Value {
    let mut body = object.body.clone();
    body["metadata"]["annotations"][APPLIED] = hashes(object).join(" ").into();
    let Some(live) = live else {
        return body;
    };
    body["metadata"]["uid"] = live.uid().into();
    for pointer in handed_over(object) {
        let is_owned = live.owned().pointer(&pointer.replace('/', "/f:")).is_some();
        match (live.body.pointer(pointer), body.pointer_mut(pointer)) {
            // The server deletes a field that its only owner leaves out. So it is sent as it
            // stands, on condition that it still does.
            (Some(value), Some(field)) if is_owned => {
                *field = value.clone();
                body["metadata"]["resourceVersion"] = live.metadata()["resourceVersion"].clone();
            }
            (Some(_), _) => remove(&mut body, pointer),
            (None, _) => {}
        }
    }
    body
}

/// What people set in an object, without what the server and kbuild note in it.
pub fn content(body: &Value) -> Value {
    let mut content = body.clone();
    let (labels, annotations) = (
        &body["metadata"]["labels"],
        &body["metadata"]["annotations"],
    );
    content["metadata"] = json!({ "labels": labels, "annotations": annotations });
    remove(&mut content, "/status");
    if let Some(all) = content["metadata"]["annotations"].as_object_mut() {
        all.remove(APPLIED);
    }
    content
}

impl Change {
    pub fn new(id: &Id, pool: Option<&str>, action: Action) -> Self {
        Self {
            id: id.clone(),
            pool: pool.map(str::to_owned),
            action,
            replaces: false,
            fields: Vec::new(),
            note: None,
        }
    }

    pub fn of(object: &Object, live: Option<&Live>) -> Self {
        let mut change = Self::new(
            &Id::of(&object.body),
            object.pool.as_deref(),
            Action::Create,
        );
        let Some(live) = live else {
            return change;
        };
        let (wanted, actual) = (content(&request(object, Some(live))), content(&live.body));
        let (now, then) = (hashes(object), live.annotation(APPLIED).unwrap_or_default());
        let is_same = [0, 1].map(|n| then.split(' ').nth(n) == Some(&now[n]));
        // No hash covers a Secret's values.
        let [all, shape] = is_same.map(|is_same| {
            let was_applied = is_same && object.kind() != "Secret";
            fields::pending(&wanted, &actual, live.owned(), was_applied).into_iter()
        });
        let is_shaping = |field: &Field| shapes_machines(&live.body, field);
        let found = all
            .filter(|it| !is_shaping(it))
            .chain(shape.filter(is_shaping));
        let (mut found, (going, mut staying)) =
            (Vec::from_iter(found), takeover::surplus(object, live));
        let is_new = |field: &Field| found.iter().all(|it| it.path != field.path);
        staying.retain(is_new);
        let going = Vec::from_iter(going.into_iter().filter(is_new));
        found.extend(going);
        change.set_fields(found, live);
        change.action = match change.fields.is_empty() && is_same[0] {
            true => Action::None,
            false if object.part == Part::UserData && live.body["immutable"] == true => {
                Action::Recreate
            }
            false => Action::Update,
        };
        if live.label(CLUSTER_LABEL).is_none() {
            change.note = Some("it becomes this cluster's".into());
        } else if then.is_empty() {
            change.note = Some("kbuild has not applied it before".into());
        }
        if let Some(note) = change.note.as_mut().filter(|_| !staying.is_empty()) {
            let names = Vec::from_iter(staying.iter().map(Field::name)).join(", ");
            *note += &format!(", and keeps what the spec lacks: {names}");
        }
        change
    }

    pub fn set_fields(&mut self, mut fields: Vec<Field>, live: &Live) {
        // A list's items may go by other names in the two paths.
        let stem = |path: &str| path.split('[').next().unwrap_or_default().to_owned();
        let theirs = live.other_managers();
        let theirs = theirs.flat_map(|(_, set)| takeover::held(live, set));
        let theirs = BTreeSet::from_iter(theirs.map(|path| stem(&path)));
        for field in &mut fields {
            let is_foreign = !live.was_applied() || theirs.contains(&stem(&field.path));
            field.conceal(&self.id.kind, is_foreign);
        }
        self.replaces = fields.iter().any(|it| shapes_machines(&live.body, it));
        self.fields = fields;
    }
}

/// One change for each object. User data is first given the revision that its group will have.
pub fn all(objects: &mut [Object], inventory: &Inventory) -> Vec<Change> {
    let mut changes: Vec<Change> = Vec::new();
    for object in objects {
        if object.part == Part::UserData
            && let Some(change) = group_of(&changes, object)
            && let Some(group) = inventory.get(&change.id)
        {
            revision::stamp(object, revision::of(inventory, group, change.replaces));
        }
        changes.push(Change::of(object, inventory.get(&Id::of(&object.body))));
    }
    changes
}

pub fn group_of<'a>(changes: &'a [Change], object: &Object) -> Option<&'a Change> {
    let mut groups = changes.iter().filter(|it| it.id.sort().is_group());
    groups.find(|it| it.pool.as_deref() == object.pool.as_deref())
}

/// Why `live` must not be applied to, even by force.
pub fn objection(cluster: &str, live: &Live) -> Option<String> {
    let mut owners = [CLUSTER_LABEL, CLUSTER_NAME_LABEL].into_iter();
    let id = &live.id;
    match owners.find_map(|label| live.label(label).filter(|owner| *owner != cluster)) {
        Some(owner) => Some(format!(
            "{id} belongs to the cluster {owner}; give the pool another `machines.name`, or use \
             another namespace"
        )),
        None => {
            (live.is_deleting()).then(|| format!("{id} is being deleted; wait until it is gone"))
        }
    }
}

/// A controller forgets a set that its group does not select, and lets its machines run for ever.
fn stranding(object: &Object, group: &Live, inventory: &Inventory) -> Option<String> {
    let [new, old] = [&object.body, &group.body].map(|it| &it["spec"]["selector"]["matchLabels"]);
    let mut added = new.as_object()?.iter().filter(|(key, it)| old[key] != **it);
    added.find_map(|(key, value)| {
        let set = (inventory.sets(group)).find(|set| set.label(key) != value.as_str())?;
        Some(format!(
            "{} would no longer select {}, whose machines would run on unmanaged; keep its \
             selector, {old}, in `machines.selector`, or give the pool another `machines.name`",
            group.id, set.id
        ))
    })
}

/// A guessed patch number must not move machines to an older release than they run.
fn downgrade(object: &Object, group: &Live) -> Option<String> {
    const FIELDS: [&str; 3] = [
        "/spec/version",
        "/spec/template/spec/version",
        "/spec/template/spec/versions/kubelet",
    ];
    let [new, old] = [&object.body, &group.body].map(|body| {
        let version = FIELDS
            .iter()
            .find_map(|field| body.pointer(field)?.as_str());
        version.map(|it| it.trim_start_matches('v'))
    });
    let (new, old) = new.zip(old).filter(|_| object.guesses_version)?;
    (old != new && old.starts_with(new.strip_suffix('0')?)).then(|| {
        format!(
            "{} runs Kubernetes {old}, and would go to {new} only because the spec gives no patch \
             number; write the whole version in `cluster.kubernetes` or `machines.kubernetes`",
            group.id
        )
    })
}

/// All that the inventory alone shows to be in the way.
pub fn objections(objects: &[Object], inventory: &Inventory) -> Vec<String> {
    let mut lines = Vec::from_iter(inventory.unserved.iter().map(ToString::to_string));
    let ids = Vec::from_iter(objects.iter().map(|object| Id::of(&object.body)));
    let is_wanted = |live: &Live| ids.contains(&live.id);
    for (id, object) in ids.iter().zip(objects) {
        match inventory.get(id) {
            Some(live) => lines.extend(
                objection(&inventory.cluster, live)
                    .or_else(|| stranding(object, live, inventory))
                    .or_else(|| downgrade(object, live)),
            ),
            None if id.sort().is_vital() => {
                let mut others = inventory.ours().filter(|it| it.sort() == id.sort());
                lines.extend(others.find(|it| !is_wanted(it)).map(|old| {
                    format!(
                        "{id} would be a second one beside {}; keep that name in the spec",
                        old.id
                    )
                }));
            }
            None => {}
        }
    }
    lines
}
