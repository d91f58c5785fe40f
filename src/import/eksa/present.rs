//! What a config leaves to EKS Anywhere's bundle, and so only its Cluster API objects can tell.

use super::{Config, NAMESPACE};
use crate::import::{Node, Stop};
use crate::provider::capi::CLUSTER;

fn object(config: &Config, kind: &str, name: &str) -> Option<Node> {
    let is_it = |it: &&Node| (it.kind(), it.name(), it.namespace()) == (kind, name, NAMESPACE);
    let found = config.documents.iter().find(is_it)?;
    Some(found.clone())
}

/// The object that owns a pool's machines, if it is among the input.
pub fn group(config: &Config, role: &str, name: &str) -> Option<Node> {
    let cluster = config.cluster.name();
    match role {
        "control-plane" => object(config, "KubeadmControlPlane", cluster),
        "etcd" => object(config, "EtcdadmCluster", &format!("{cluster}-etcd")),
        _ => object(config, "MachineDeployment", &format!("{cluster}-{name}")),
    }
}

pub fn version(config: &Config) -> Result<(), Stop> {
    // They are made from the config, so what they say beyond it is no loss.
    for made in config
        .documents
        .iter()
        .filter(|it| it.namespace() == NAMESPACE)
    {
        if made.group().ends_with("cluster.x-k8s.io") {
            made.skip();
        }
    }
    let written = config.spec.get("kubernetesVersion");
    let minor = written.required_text()?;
    let control_plane = group(config, "control-plane", "");
    let exact = control_plane.as_ref().map(|it| it.at("spec.version"));
    let Some(exact) = exact.filter(|it| is_release_of(it, &minor)) else {
        config.out.kubernetes(&written);
        if minor.split('.').count() < 3 {
            let remedy =
                "write the one that the images have in `cluster.kubernetes`, or use `--live`";
            written.remark("the config gives no patch version", remedy);
        }
        return Ok(());
    };
    config.out.kubernetes(&exact);
    let kubeadm = control_plane.map(|it| it.at("spec.kubeadmConfigSpec.clusterConfiguration"));
    let image = |node: Node| serde_json::json!({ "repository": node.get("imageRepository").text(), "tag": node.get("imageTag").text() });
    if let Some(kubeadm) = kubeadm {
        let path = |name| {
            CLUSTER
                .iter()
                .find(|key| key.name == name)
                .map_or("", |key| key.path)
        };
        config
            .machines()
            .text("image_repository", &kubeadm.at(path("image_repository")));
        for name in ["dns_image", "etcd_image"] {
            config
                .machines()
                .set(name, image(kubeadm.at(path(name))), &kubeadm);
        }
    }
    Ok(())
}

fn is_release_of(version: &Node, minor: &str) -> bool {
    let version = version.peek().unwrap_or_default().trim_start_matches('v');
    version.starts_with(&format!("{}.", minor.trim_start_matches('v')))
}

/// A group's whole version, with no `v`, if it is a release of `minor`.
pub fn group_version(group: &Node, minor: &str) -> Option<String> {
    let version = group
        .at("spec.version")
        .or(group.at("spec.template.spec.version"));
    let text = version.peek().filter(|_| is_release_of(&version, minor))?;
    Some(text.trim_start_matches('v').to_owned())
}

/// The field of a group's machine template that names its image.
pub fn image(config: &Config, group: &Node) -> Option<Node> {
    let references = [
        "spec.machineTemplate.spec.infrastructureRef",
        "spec.machineTemplate.infrastructureRef",
        "spec.template.spec.infrastructureRef",
        "spec.infrastructureTemplate",
    ];
    let reference = references
        .map(|path| group.at(path))
        .into_iter()
        .find(Node::exists)?;
    let template = object(config, reference.kind(), reference.get("name").peek()?)?;
    let machine = template.at("spec.template.spec");
    Some(machine.get("customImage").or(machine.get("template"))).filter(Node::is_scalar)
}
