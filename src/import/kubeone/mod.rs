//! KubeOne's manifests with their Terraform output, and machine-controller's MachineDeployments.
//!
//! A template mark is an error in a field that is read with [`Node::text`]. Every other field is
//! read after [`Node::drop_marks`], so a mark there is named and left out.

mod cloud;
mod deployment;
mod features;
mod group;
mod hosts;
mod manifest;
mod terraform;
mod workers;

use std::collections::HashSet;

use super::{Draft, Importer, Node, Stop};
use crate::cluster::{Controller, Name};
use crate::provider::Kind;
use terraform::Terraform;

pub const IMPORTER: Importer = Importer { clusters, import };

const NO_NAME: &str = "imported";

fn manifests(documents: &[Node]) -> Vec<(String, &Node, Terraform)> {
    let manifests = Vec::from_iter(documents.iter().filter(|it| it.kind() == "KubeOneCluster"));
    let outputs = Vec::from_iter(documents.iter().filter_map(Terraform::of));
    let pair = |manifest: &'_ Node| {
        let name = manifest.get("name");
        let is_its = |it: &&Terraform| manifests.len() == 1 || it.name().same_as(&name);
        let output = outputs.iter().find(is_its).cloned();
        let output = output.unwrap_or_else(|| Terraform::none(manifest));
        let name = if output.name().is_empty() {
            name
        } else {
            output.name()
        };
        (name.peek().unwrap_or_default().to_owned(), output)
    };
    let pairs = manifests.iter().map(|manifest| (pair(manifest), *manifest));
    pairs
        .map(|((name, output), manifest)| (name, manifest, output))
        .collect()
}

fn clusters(documents: &[Node]) -> Vec<String> {
    let mut names = Vec::from_iter(manifests(documents).into_iter().map(|it| it.0));
    let has_manifest = !names.is_empty();
    let owners = documents
        .iter()
        .filter(|it| deployment::is_one(it))
        .map(deployment::owner);
    names.extend(owners.filter(|name| !has_manifest || !name.is_empty()));
    if names.is_empty() && documents.iter().any(|it| Terraform::of(it).is_some()) {
        names.push(String::new());
    }
    names
}

fn import(documents: &[Node], cluster: &str, spec: &Draft) -> Result<(), Stop> {
    let manifests = manifests(documents);
    let named = |name: &str| manifests.iter().find(|it| it.0 == name);
    let manifest = named(cluster).or_else(|| named(""));
    let deployments = deployment::of_cluster(documents, cluster, manifest.is_some());

    let from = match (manifest, deployments.first()) {
        (Some((_, manifest, output)), _) => manifest::name(manifest, output)?,
        (None, Some(first)) => first.at("metadata.name"),
        (None, None) => {
            let output = documents.iter().find(|it| Terraform::of(it).is_some());
            let cause = "Terraform's output does not say which Kubernetes the cluster runs";
            return Err(output
                .unwrap_or(&documents[0])
                .fail(cause, "give KubeOne's manifest as well"));
        }
    };
    let given = Some(cluster.to_owned()).filter(|it| !it.is_empty());
    let name = given.or_else(|| deployments.iter().find_map(deployment::tagged_cluster));
    let name = set_name(name, &from, spec);

    let mut pools = Vec::new();
    if let Some((_, manifest, output)) = manifest {
        // A MachineDeployment is what runs, and KubeOne only ever made its first version.
        let running: HashSet<_> = deployments.iter().map(Node::name).collect();
        pools = manifest::import(manifest, output, &name, &running, spec)?;
    }
    pools.extend(deployment::import_all(
        &deployments,
        manifest.is_some(),
        spec,
    )?);
    if !pools.is_empty() {
        set_controller(&from, spec);
    }
    group::share_keys(&pools, &from);
    Ok(())
}

/// Gives the name as it was, which the cloud knows the cluster by.
fn set_name(name: Option<String>, from: &Node, spec: &Draft) -> String {
    let valid = name
        .as_ref()
        .and_then(|it| Name::like(it, Name::CLUSTER_LIMIT));
    let valid = valid.as_deref().unwrap_or(NO_NAME);
    match &name {
        None => from.remark(
            format!("nothing names the cluster, so it is `{NO_NAME}` in the spec"),
            "give `--cluster NAME`, or Terraform's output",
        ),
        Some(name) if name != valid => {
            from.remark(
                format!("the cluster is named {valid} in the spec"),
                "rename it if you like",
            );
        }
        Some(_) => {}
    }
    spec.table("cluster").set("name", valid, from);
    name.clone().unwrap_or_else(|| valid.to_owned())
}

fn set_controller(from: &Node, spec: &Draft) {
    (spec.table("machines")).set("controller", Controller::MachineController.name(), from);
}

/// The text of a field that the spec can do without. `None` also where it is settled.
fn optional(node: &Node) -> Option<String> {
    Some(node.value(&Kind::Text)?.as_str()?.to_owned())
}

fn is_on(node: &Node) -> bool {
    node.value(&Kind::Flag) == Some(true.into())
}
