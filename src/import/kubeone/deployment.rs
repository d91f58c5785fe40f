//! MachineDeployments, as people write them and as a server returns them.
//!
//! The pool must render the same `spec.template`, or applying it would replace every machine.

use std::collections::BTreeMap;

use super::group::{Group, REPLACES, set_version};
use super::is_on;
use crate::cluster::{KubernetesVersion, Platform, one_of};
use crate::import::{Draft, Node, Severity, Stop};
use crate::provider::machine_controller::{
    API_VERSION, GROUP_LABEL, NO_PROFILE, PROFILE, ROUTE, cluster_tag, usual_pace,
};
use crate::render::objects::{CLUSTER_LABEL, POOL_LABEL};

const CONFIG: &str = "spec.template.spec.providerSpec.value";
const VERSION: &str = "spec.template.spec.versions.kubelet";

pub fn is_one(document: &Node) -> bool {
    document.kind() == "MachineDeployment" && document.api_version() == API_VERSION
}

fn label(document: &Node, name: &str) -> String {
    let label = document.at("metadata.labels").get(name);
    label.peek().unwrap_or_default().to_owned()
}

/// The cluster that kbuild applied it for, or "".
pub fn owner(document: &Node) -> String {
    label(document, CLUSTER_LABEL)
}

pub fn tagged_cluster(document: &Node) -> Option<String> {
    let tags = document.at(CONFIG).at("cloudProviderSpec.tags").entries();
    (tags.iter()).find_map(|(tag, _)| Some(tag.strip_prefix(&cluster_tag(""))?.to_owned()))
}

/// Those with no owner are a manifest's cluster's, or else any that has none of its own.
pub fn of_cluster(documents: &[Node], cluster: &str, has_manifest: bool) -> Vec<Node> {
    let all = documents.iter().filter(|it| is_one(it));
    let has_own = !cluster.is_empty() && all.clone().any(|it| owner(it) == cluster);
    let mut found = Vec::new();
    for document in all {
        match &*owner(document) {
            "" if has_own && !has_manifest => document.remark(
                format!("this is not labelled as {cluster}'s, and is left out"),
                "to import those with no label, give `--cluster` another name",
            ),
            owner if owner.is_empty() || owner == cluster => found.push(document.clone()),
            _ => {}
        }
    }
    let is_derived = |it: &&Node| match it.kind() {
        "Machine" | "MachineSet" => {
            it.api_version() == API_VERSION && it.at("metadata.ownerReferences").exists()
        }
        kind => kind == "Secret" && has_own && owner(it) == cluster,
    };
    documents.iter().filter(is_derived).for_each(Node::skip);
    found
}

pub fn import_all(
    documents: &[Node],
    has_manifest: bool,
    spec: &Draft,
) -> Result<Vec<Draft>, Stop> {
    let known = Vec::from_iter(ROUTE.providers.iter().map(|it| it.platform.name()));
    let mut usable = Vec::new();
    for document in documents {
        let provider = document.at(CONFIG).get("cloudProvider").required_text()?;
        match provider
            .parse::<Platform>()
            .ok()
            .filter(|it| known.contains(&it.name()))
        {
            Some(platform) => usable.push((document, platform)),
            None => document
                .lose("kbuild has no provider for its platform, so keep applying it with kubectl"),
        }
    }
    let Some((first, _)) = usable.first() else {
        let Some(only) = documents.first().filter(|_| !has_manifest) else {
            return Ok(Vec::new());
        };
        let field = only.at(CONFIG).get("cloudProvider");
        let cause = format!(
            "kbuild has no provider for {}",
            field.peek().unwrap_or_default()
        );
        return Err(field.fail(cause, format!("it has {}", one_of(&known))));
    };

    // A spec has one namespace, and KubeOne's pools are in the usual one.
    let namespace = if has_manifest {
        ROUTE.namespace
    } else {
        namespace_of(first)
    }
    .to_owned();
    let field = first.at("metadata.namespace");
    field.text();
    spec.table("machines").set("namespace", &*namespace, &field);
    usable.retain(|(document, _)| {
        if namespace_of(document) != namespace {
            document.lose(format!(
                "the spec's pools are in {namespace}; import this one into a spec of its own"
            ));
        }
        namespace_of(document) == namespace
    });

    if !has_manifest {
        let versions = usable.iter().map(|(document, _)| document.at(VERSION));
        let release = |node: &Node| {
            node.peek()?
                .split(['-', '+'])
                .next()?
                .parse::<KubernetesVersion>()
                .ok()
        };
        versions
            .max_by_key(release)
            .and_then(|newest| spec.kubernetes(&newest));
    }
    (usable.iter())
        .map(|(document, platform)| import(document, *platform, spec))
        .collect()
}

fn namespace_of(document: &Node) -> &str {
    Some(document.namespace())
        .filter(|it| !it.is_empty())
        .unwrap_or(ROUTE.namespace)
}

fn import(document: &Node, platform: Platform, spec: &Draft) -> Result<Draft, Stop> {
    let name = document.at("metadata.name").required_text()?;
    let version = document.at(VERSION).required_text()?;
    let selector = document.at("spec.selector.matchLabels").pairs();
    skip_what_others_wrote(document);

    let template = document.at("spec.template");
    let group = Group {
        pool_name: Some(label(document, POOL_LABEL))
            .filter(|it| !it.is_empty())
            .unwrap_or(name.clone()),
        name,
        platform,
        whole: document.clone(),
        replicas: document.at("spec.replicas"),
        config: document.at(CONFIG),
        filler: None,
        annotations: document.at("metadata.annotations"),
        machine_annotations: template.at("metadata.annotations"),
        node_annotations: template.at("spec.metadata.annotations"),
        taints: template.at("spec.taints"),
    };
    if group.annotations.get(PROFILE).peek() == Some(NO_PROFILE) {
        let remedy = "before you apply, copy its `[images]`, `[pull]` and the pool's `image` from the spec that made it";
        document.note(
            Severity::Loss,
            "this pool runs a kbuild image, which objects do not describe",
            remedy,
        );
    }
    let pool = group.pool(spec);
    let settings = pool.table("machines");
    let of_group = ROUTE
        .pool
        .iter()
        .filter(|key| !key.path.starts_with("spec.template."));
    settings.lift(document, &Vec::from_iter(of_group.copied()));
    settings.take("labels", &document.at("metadata.labels"), ROUTE.pool);
    if is_on(&document.at("spec.paused")) {
        settings.set("paused", true, &document.at("spec.paused"));
    }
    document
        .at("spec.strategy.type")
        .default_is("RollingUpdate");
    group.set_pace(&pool, usual_pace(false));
    labels(&group, selector.into_iter().collect(), &pool);
    if platform == Platform::Aws {
        super::cloud::settle_cluster_tag(&pool.table("aws"), &group.config);
    }

    let field = document.at(VERSION);
    if set_version(&pool, Some(version.clone()), &field).is_some_and(|it| it != version) {
        field.remark(
            "kbuild writes a version with three numbers and no `v`",
            REPLACES,
        );
    }
    Ok(pool)
}

fn skip_what_others_wrote(document: &Node) {
    let marks = [
        "kbuild/",
        "kubectl.kubernetes.io/",
        "machinedeployment.clusters.k8s.io/",
    ];
    for path in ["metadata.labels", "metadata.annotations"] {
        for (name, node) in document.at(path).entries() {
            if marks.iter().any(|start| name.starts_with(start)) {
                node.skip();
            }
        }
    }
    for path in [
        "status",
        "metadata.managedFields",
        "spec.template.metadata.namespace",
    ] {
        document.at(path).skip();
    }
    if document.at("metadata.uid").exists() {
        document
            .at("spec.progressDeadlineSeconds")
            .default_is("600");
        document.at("spec.revisionHistoryLimit").default_is("1");
    }
}

type Labels = BTreeMap<String, String>;

/// The reverse of how they are rendered: with no `selector` if they are laid out as KubeOne does it.
fn labels(group: &Group, mut selector: Labels, pool: &Draft) {
    let (document, settings) = (&group.whole, pool.table("machines"));
    let (machine_field, node_field) = (
        document.at("spec.template.metadata.labels"),
        document.at("spec.template.spec.metadata.labels"),
    );
    let [mut of_machine, mut of_node] =
        [&machine_field, &node_field].map(|it| Labels::from_iter(it.pairs()));
    let expressions = document.at("spec.selector.matchExpressions");
    expressions.lose("kbuild selects by labels alone; remove them from the live object");
    if selector.is_empty() {
        selector.clone_from(&of_machine);
    }

    let is_usual = selector == Labels::from([(GROUP_LABEL.to_owned(), group.name.clone())])
        && of_node.get(GROUP_LABEL) == Some(&group.name)
        && of_node.keys().all(|name| of_machine.contains_key(name))
        && document.at("spec.template.metadata.namespace").exists();
    let implied = if is_usual { &of_node } else { &selector };
    of_machine.retain(|name, value| implied.get(name) != Some(&*value));
    let set = |key, labels: Labels, from: &Node| {
        settings.set(key, serde_json::Value::from_iter(labels), from)
    };
    if is_usual {
        of_node.remove(GROUP_LABEL);
    } else {
        set("selector", selector, &document.at("spec.selector"));
    }
    set("machine_labels", of_machine, &machine_field);
    for (name, value) in of_node {
        pool.label(&name, value, &node_field.get(&name));
    }
}
