//! The Cluster, and all that it refers to.

use super::{Group, Source, addons, components, groups, infrastructure, skip_bookkeeping};
use crate::cluster::Platform;
use crate::import::{Node, Stop};

/// Gives its control plane, and then any etcd cluster.
pub(super) fn read(source: &Source, cluster: &Node) -> Result<Vec<Group>, Stop> {
    let spec = cluster.get("spec");
    skip_bookkeeping(cluster);
    if !spec.get("topology").is_empty() {
        return Err(spec.get("topology").fail(
            "a ClusterClass makes this cluster's objects, and would undo kbuild's changes",
            "import those objects, and a copy of the Cluster that has no `topology`",
        ));
    }
    spec.get("paused").default_is("false");
    network(source, &spec.get("clusterNetwork"));

    let reference = spec.get("controlPlaneRef");
    if reference.get("kind").required_text()? != "KubeadmControlPlane" {
        let remedy = "import its MachineDeployments alone";
        return Err(reference.fail("kbuild renders only kubeadm's control plane", remedy));
    }
    let main = groups::control_plane(source, &source.referred(&reference)?)?;
    let site = source.referred(&spec.get("infrastructureRef"))?;
    if site.name() != source.name {
        (source.machines()).set("infrastructure_name", site.name(), &site);
    }
    infrastructure::cluster(source, &site)?;
    let places = [&spec, &site.get("spec")].map(|it| it.get("controlPlaneEndpoint"));
    let port = endpoint(source, main.platform, &places);
    spec.at("clusterNetwork.apiServerPort").default_is(&port);

    // Upstream's Cluster has no reference, and neither has kbuild's without `--extensions`.
    let reference = spec.get("managedExternalEtcdRef");
    let is_its = |it: &&Node| {
        let label = it.at("metadata.labels").get("kbuild/cluster");
        it.kind() == "EtcdadmCluster" && label.peek() == Some(source.name)
    };
    let etcd = match reference.exists() {
        true => Some(source.referred(&reference)?),
        false => source.documents.iter().find(is_its).cloned(),
    };
    components::read(source, &main, etcd.is_some(), &port);
    addons::read(source, &main);
    let etcd = etcd.map(|it| groups::etcd(source, &it)).transpose()?;
    Ok([main].into_iter().chain(etcd).collect())
}

fn network(source: &Source, given: &Node) {
    for key in ["pods", "services"] {
        let blocks = given.get(key).get("cidrBlocks");
        blocks.advise("kbuild takes one range; keep the cluster's objects if it needs more");
        if let Some(first) = blocks.list().first() {
            source.out.table("network").text(key, first);
        }
    }
    (source.out.table("cluster")).text("domain", &given.get("serviceDomain"));
    // Whatever network the cluster has is none of kbuild's.
    (source.out.table("kubernetes")).set("pod_network", false, given);
}

/// Gives its port.
fn endpoint(source: &Source, platform: Platform, places: &[Node; 2]) -> String {
    let given = places.iter().find(|it| !it.get("host").is_empty());
    let given = given.unwrap_or(&places[0]);
    let port = given.get("port").number().filter(|port| *port != 0);
    let port = port.unwrap_or(6443).to_string();
    source.out.at("cluster.endpoint").trace(given);
    // Docker's is a load balancer that its provider makes.
    if let Some(host) = given
        .get("host")
        .text()
        .filter(|_| platform != Platform::Docker)
    {
        let url = match host.contains(':') {
            true => format!("https://[{host}]:{port}"),
            false => format!("https://{host}:{port}"),
        };
        source.out.table("cluster").set("endpoint", url, given);
    }
    places.iter().for_each(Node::skip);
    port
}
