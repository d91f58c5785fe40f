//! EKS Anywhere's configs, as specs for Cluster API that keep the names of its objects.

mod cloudstack;
mod identity;
mod network;
pub mod nutanix;
mod pools;
mod present;
mod system;
mod tinkerbell;
mod vsphere;

use super::{Draft, Importer, Node, Stop};
use crate::cluster::{Invalid, Platform};

pub const IMPORTER: Importer = Importer { clusters, import };

pub const GROUP: &str = "anywhere.eks.amazonaws.com";
/// Where EKS Anywhere puts Cluster API's objects.
pub const NAMESPACE: &str = "eksa-system";

const DATACENTERS: [(&str, Platform); 5] = [
    ("CloudStackDatacenterConfig", Platform::Cloudstack),
    ("DockerDatacenterConfig", Platform::Docker),
    ("NutanixDatacenterConfig", Platform::Nutanix),
    ("TinkerbellDatacenterConfig", Platform::Tinkerbell),
    ("VSphereDatacenterConfig", Platform::Vsphere),
];

struct Config<'a> {
    documents: &'a [Node],
    cluster: Node,
    /// The Cluster's.
    spec: Node,
    datacenter: Node,
    platform: Platform,
    out: &'a Draft,
}

fn all_clusters(documents: &[Node]) -> impl Iterator<Item = &Node> {
    (documents.iter()).filter(|it| it.group() == GROUP && it.kind() == "Cluster")
}

fn clusters(documents: &[Node]) -> Vec<String> {
    all_clusters(documents)
        .map(|it| it.name().to_owned())
        .collect()
}

fn import(documents: &[Node], name: &str, out: &Draft) -> Result<(), Stop> {
    let named: Vec<_> = all_clusters(documents)
        .filter(|it| [name, ""].contains(&it.name()))
        .collect();
    let cluster = match named[..] {
        [] => return Ok(()),
        [cluster] => cluster.clone(),
        [_, second, ..] => {
            let remedy = "give only one namespace's objects";
            return Err(second.fail("another Cluster has the same name", remedy));
        }
    };
    let name = cluster.at("metadata.name");
    out.table("cluster")
        .set("name", name.required_text()?, &name);
    let spec = cluster.get("spec");
    let reference = spec.get("datacenterRef");
    let kind = reference.get("kind").required_text()?;
    let Some((kind, platform)) = DATACENTERS.into_iter().find(|it| it.0 == kind) else {
        let known = DATACENTERS.map(|it| it.0);
        let Invalid { cause, remedy } =
            Invalid::unknown(&kind, "a provider that kbuild has", &known);
        return Err(reference.get("kind").fail(cause, remedy));
    };
    let datacenter = match platform {
        // It has no settings, so nothing is amiss without it.
        Platform::Docker => look_up(documents, &cluster, &reference, kind).unwrap_or(reference),
        _ => referred(documents, &cluster, &reference, kind)?,
    };
    let config = Config {
        documents,
        cluster,
        spec,
        datacenter,
        platform,
        out,
    };
    config.whole()
}

/// The object of this kind that `reference` names, from the cluster's namespace if that has one.
fn look_up(documents: &[Node], cluster: &Node, reference: &Node, kind: &str) -> Option<Node> {
    reference.get("kind").default_is(kind);
    let name = reference.get("name").text()?;
    let all = documents
        .iter()
        .filter(|it| it.kind() == kind && it.name() == name);
    let found = all.min_by_key(|it| it.namespace() != cluster.namespace())?;
    found.get("kind").skip();
    skip_own_annotations(found);
    Some(found.clone())
}

fn referred(
    documents: &[Node],
    cluster: &Node,
    reference: &Node,
    kind: &str,
) -> Result<Node, Stop> {
    let name = reference.get("name").required_text()?;
    look_up(documents, cluster, reference, kind).ok_or_else(|| {
        let cause = format!("there is no {kind} named {name:?}");
        reference.fail(cause, "add it, or give its file as well")
    })
}

fn skip_own_annotations(document: &Node) {
    for (key, annotation) in document.at("metadata.annotations").entries() {
        if key.starts_with(GROUP) {
            annotation.skip();
        }
    }
}

impl Config<'_> {
    fn referred(&self, reference: &Node, kind: &str) -> Result<Node, Stop> {
        referred(self.documents, &self.cluster, reference, kind)
    }

    fn machines(&self) -> Draft {
        self.out.table("machines")
    }

    /// `[machines.PLATFORM]`.
    fn site(&self) -> Draft {
        self.machines().table(self.platform.name())
    }

    fn whole(&self) -> Result<(), Stop> {
        skip_own_annotations(&self.cluster);
        self.out.table("cluster").trace(&self.spec);
        self.machines().trace(&self.spec);
        self.machines().set("controller", "capi", &self.cluster);
        self.machines().set("namespace", NAMESPACE, &self.cluster);
        self.site().trace(&self.datacenter.get("spec"));
        present::version(self)?;
        network::ranges(self);
        network::endpoint(self);
        network::proxy(self);
        network::mirror(self)?;
        match self.platform {
            Platform::Cloudstack => cloudstack::site(self),
            Platform::Nutanix => nutanix::site(self),
            Platform::Tinkerbell => tinkerbell::site(self),
            Platform::Vsphere => vsphere::site(self),
            _ => {}
        }
        let control_plane = pools::all(self)?;
        identity::providers(self, &control_plane)?;
        system::control_plane(self, &control_plane);
        self.the_rest();
        Ok(())
    }

    /// What only EKS Anywhere's own controllers act on.
    fn the_rest(&self) {
        let spec = &self.spec;
        spec.get("licenseToken")
            .credential("kbuild needs no licence");
        spec.get("eksaVersion").skip();
        spec.get("bundlesRef").skip();
        let manager = spec.at("managementCluster.name");
        if !manager.default_is(self.cluster.name()) && manager.text().is_some() {
            let remedy = "set `machines.context` to that cluster's context in your kubeconfig";
            manager.remark("another cluster manages this one", remedy);
        }
        let git_ops = "leave Flux running, and run `kbuild machines apply` from your CI";
        spec.get("gitOpsRef").lose(git_ops);
        let packages = "kbuild installs no curated packages; manage them with Helm";
        match spec.at("packages.disable").flag() {
            Some(true) => spec.get("packages").skip(),
            _ => spec.get("packages").advise(packages),
        }
        let is_alone = all_clusters(self.documents).count() == 1;
        for document in self.documents.iter().filter(|it| !it.is_touched()) {
            match document.kind() {
                "FluxConfig" | "GitOpsConfig" => document.advise(git_ops),
                "Package" => document.advise(packages),
                kind if is_alone && document.group() == GROUP && kind.ends_with("Config") => {
                    document.remark(
                        "the cluster does not refer to this",
                        "remove it, or refer to it",
                    );
                    document.skip();
                }
                _ => {}
            }
        }
        self.cluster.remark(
            "EKS Anywhere also sets what no config shows: EKS Distro's images, an audit policy and hardening flags",
            "import its Cluster API objects to see them, and pause its controller before `kbuild machines apply`",
        );
    }
}
