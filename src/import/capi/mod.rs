//! Cluster API's objects, in v1beta2 or v1beta1.
//!
//! What kbuild renders from a key becomes that key again. Other files and commands are carried as
//! they are, and groups keep their names, so that `machines apply` takes the objects over.

mod addons;
mod bootstrap;
mod cluster;
mod components;
mod groups;
mod health;
mod infrastructure;
mod runtime;
mod tinkerbell;

use crate::cluster::{Platform, Role};
use crate::import::{Draft, Importer, Node, Stop};

pub const IMPORTER: Importer = Importer { clusters, import };

const GROUP: &str = "cluster.x-k8s.io";

fn cluster_of(document: &Node) -> Option<String> {
    match (document.group(), document.kind()) {
        (GROUP, "Cluster") => Some(document.name().to_owned()),
        (GROUP, "MachineDeployment") => document.at("spec.clusterName").peek().map(str::to_owned),
        _ => None,
    }
}

fn clusters(documents: &[Node]) -> Vec<String> {
    documents.iter().filter_map(cluster_of).collect()
}

fn import(documents: &[Node], name: &str, out: &Draft) -> Result<(), Stop> {
    let is_its = |it: &&Node| cluster_of(it).is_some_and(|of| of == name || of.is_empty());
    let (clusters, deployments): (Vec<_>, Vec<_>) =
        (documents.iter().filter(is_its)).partition(|it| it.kind() == "Cluster");
    if let Some(second) = clusters.get(1) {
        let remedy = "give the objects of one namespace";
        return Err(second.fail("another Cluster has this name", remedy));
    }
    let Some(first) = clusters.first().or(deployments.first()) else {
        return Ok(());
    };
    let is_near = |it: &&Node| {
        let namespaces = [it.namespace(), first.namespace()];
        namespaces[0] == namespaces[1] || namespaces.contains(&"")
    };
    let source = Source {
        documents: documents.iter().filter(is_near).cloned().collect(),
        name,
        out,
    };
    out.table("cluster").set("name", name, first);
    source.machines().set("controller", "capi", first);
    (source.machines()).text("namespace", &first.at("metadata.namespace"));

    let mut groups = Vec::new();
    if let Some(cluster) = clusters.first() {
        groups = cluster::read(&source, cluster)?;
    }
    for deployment in deployments.into_iter().filter(is_near) {
        groups.push(groups::deployment(&source, deployment)?);
    }
    runtime::read(&source, &groups);
    for group in &groups {
        health::read(&source, group);
        bootstrap::read(group);
    }
    Ok(())
}

/// One cluster's input, and the spec that it becomes.
struct Source<'a> {
    documents: Vec<Node>,
    name: &'a str,
    out: &'a Draft,
}

/// An object that owns machines, and its pool.
struct Group {
    object: Node,
    role: Role,
    platform: Platform,
    pool: Draft,
    /// The spec of its kubeadm or etcdadm config.
    config: Node,
}

impl Group {
    fn settings(&self) -> Draft {
        self.pool.table("machines")
    }
}

impl Source<'_> {
    fn machines(&self) -> Draft {
        self.out.table("machines")
    }

    fn find(&self, kind: &str, name: &str) -> Option<Node> {
        crate::import::find(&self.documents, kind, name).inspect(skip_bookkeeping)
    }

    fn referred(&self, reference: &Node) -> Result<Node, Stop> {
        let kind = reference.get("kind").required_text()?;
        let name = reference.get("name").required_text()?;
        reference.skip();
        let found = self.find(&kind, &name).inspect(|it| it.get("kind").skip());
        found.ok_or_else(|| {
            let cause = format!("the {kind} {name} is not among the input");
            reference.fail(cause, "give its file too")
        })
    }
}

/// Labels and annotations that kbuild or a controller writes by itself.
fn skip_bookkeeping(object: &Node) {
    let marks = [
        "cluster.x-k8s.io/",
        "clusters.x-k8s.io/",
        "kbuild/",
        "kubectl.kubernetes.io/",
    ];
    for map in ["metadata.labels", "metadata.annotations"] {
        for (key, value) in object.at(map).entries() {
            if marks.iter().any(|mark| key.contains(mark)) && !is_choice(&key) {
                value.skip();
            }
        }
    }
}

fn is_choice(annotation: &str) -> bool {
    ["/skip-", "/cluster-api-autoscaler-"]
        .iter()
        .any(|part| annotation.contains(part))
}

/// A time as the spec writes it, from v1beta2's seconds or else v1beta1's text.
fn time(seconds: &Node, text: &Node) -> Option<String> {
    let written = || {
        let seconds = crate::provider::capi::seconds(&text.text()?).map(u64::cast_signed);
        (seconds.map_err(|it| text.refuse(it.cause, it.remedy))).ok()
    };
    Some(match seconds.number().or_else(written)? {
        whole @ 1.. if whole % 60 == 0 => format!("{}m", whole / 60),
        other => format!("{other}s"),
    })
}

/// The YAML in a text, or null. It is for telling what a file is, and marks nothing.
fn yaml_in(text: &str) -> serde_json::Value {
    serde_saphyr::from_str(text).unwrap_or_default()
}
