//! What runs beside the control plane: kube-vip, the IAM authenticator and the cloud controller.

use serde_json::{Value, json};

use super::{Group, Source, yaml_in};
use crate::cluster::{Endpoint, Platform};
use crate::import::Node;
use crate::provider::capi::AWS_IAM;
use crate::render::capi::{aws_iam, cloud_controller, kube_vip};

/// The variables of kube-vip in ARP mode, which is what kbuild renders.
#[rustfmt::skip]
const ARP_VARIABLES: [&str; 18] = [
    "address", "port", "vip_arp", "vip_cidr", "vip_interface", "vip_ddns", "vip_leaderelection",
    "vip_leasename", "vip_leaseduration", "vip_renewdeadline", "vip_retryperiod", "cp_enable",
    "cp_namespace", "svc_enable", "svc_election", "svc_leasename", "lb_enable", "prometheus_server",
];

pub(super) fn read(source: &Source, main: &Group) {
    if main.platform != Platform::Docker && kube_vip(source, main).is_none() {
        source.machines().set("kube_vip", false, &main.object);
    }
    if matches!(main.platform, Platform::Vsphere | Platform::Nutanix) {
        cloud_controller(source, main);
    }
    let manifests = format!("{}-manifests", source.name);
    if let Some(set) = source.find("ClusterResourceSet", &manifests) {
        set.lose("save its resources as files, and list them in `kubernetes.manifests`");
    }
}

fn endpoint(source: &Source) -> Option<Endpoint> {
    let endpoint = source.out.table("cluster").get("endpoint")?;
    endpoint.as_str()?.parse().ok()
}

fn variable<'v>(container: &'v Value, name: &str) -> Option<&'v str> {
    let mut all = container["env"].as_array()?.iter();
    all.find(|it| it["name"] == name)?["value"].as_str()
}

/// One that does more than kbuild's stays a file.
fn kube_vip(source: &Source, main: &Group) -> Option<()> {
    let file = main.file(kube_vip::MANIFEST)?;
    let pod = yaml_in(&file.text);
    let container = &pod["spec"]["containers"][0];
    let variable = |name| variable(container, name);
    let mut names = container["env"].as_array()?.iter().map(|it| &it["name"]);
    let is_plain = names.all(|name| ARP_VARIABLES.iter().any(|known| name == known))
        && variable("vip_arp") == Some("true")
        && variable("lb_enable") != Some("true")
        && variable("address") == Some(&endpoint(source)?.host.to_string());
    is_plain.then_some(())?;

    let table = source.machines().table("kube_vip");
    let image = container["image"].as_str();
    table.set(
        "image",
        image.filter(|it| *it != kube_vip::usual_image()),
        &file.node,
    );
    let interface = variable("vip_interface").filter(|it| !it.is_empty());
    table.set("interface", interface, &file.node);
    let has_services = variable("svc_enable") == Some("true");
    table.set("services", has_services.then_some(true), &file.node);
    file.node.skip();
    main.file(kube_vip::HOSTS)
        .inspect(|hosts| hosts.node.skip());
    for command in main.commands("pre").items() {
        let text = command.peek().unwrap_or_default();
        if text.contains("super-admin.conf") && text.contains(kube_vip::MANIFEST) {
            command.skip();
        }
    }
    Some(())
}

/// A ClusterResourceSet of kbuild's own, and its ConfigMap's entries.
struct Set {
    node: Node,
    entries: Vec<(String, Node)>,
}

impl Set {
    fn find(source: &Source, suffix: &str) -> Option<Self> {
        let name = format!("{}-{suffix}", source.name);
        let node = source.find("ClusterResourceSet", &name)?;
        let entries = source.find("ConfigMap", &name)?.get("data").entries();
        Some(Self { node, entries })
    }

    fn entry(&self, kind: &str) -> Option<&Node> {
        let ending = format!("-{kind}.yaml");
        let found = self.entries.iter().find(|(key, _)| key.ends_with(&ending));
        found.map(|(_, node)| node)
    }

    fn container(&self) -> Option<Value> {
        let set = yaml_in(self.entry("daemonset")?.peek()?);
        set.pointer("/spec/template/spec/containers/0").cloned()
    }

    fn skip(&self) {
        self.node.skip();
        self.entries.iter().for_each(|(_, node)| node.skip());
    }
}

/// Whether the cluster has kbuild's. Another's stays as its files, volumes and flag.
pub(super) fn aws_iam(source: &Source, main: &Group) -> bool {
    let set = Set::find(source, aws_iam::SET);
    let Some((container, set)) = set.and_then(|set| Some((set.container()?, set))) else {
        return false;
    };
    let argument = |name: &str| {
        let mut all = container["args"].as_array()?.iter();
        all.find_map(|it| it.as_str()?.strip_prefix(name))
    };
    let (table, from) = (source.machines().table("aws_iam"), &set.node);
    table.set("region", variable(&container, "AWS_REGION"), from);
    table.set("image", container["image"].as_str(), from);
    table.set("partition", argument("--partition="), from);
    let backends = argument("--backend-mode=").map(|it| Vec::from_iter(it.split(',')));
    table.set("backends", backends, from);
    let id = argument("--cluster-id=").map(|it| it.replace("$$", "$"));
    table.set("cluster_id", id.filter(|it| it != source.name), from);
    if let Some(auth) = set.entry("configmap").map(Node::parse_embedded) {
        for (key, field) in [("roles", "data.mapRoles"), ("users", "data.mapUsers")] {
            table.take(key, &auth.at(field).parse_embedded(), AWS_IAM);
        }
    }
    set.skip();
    for file in main.config.get("files").items() {
        if (file.get("path").peek()).is_some_and(|path| path.starts_with(aws_iam::ON_HOST)) {
            file.skip();
        }
    }
    let secret = source.find("Secret", &aws_iam::secret_name(source.name));
    secret.inspect(Node::skip);
    true
}

fn cloud_controller(source: &Source, main: &Group) {
    let site = source.machines().table(main.platform.name());
    let set = Set::find(source, cloud_controller::SET);
    let Some((container, set)) = set.and_then(|set| Some((set.container()?, set))) else {
        site.set("cloud_controller", false, &main.object);
        return main.object.remark(
            "the cloud controller is left to whatever installs it now",
            "to have kbuild install one, take `cloud_controller = false` out of the spec",
        );
    };
    let (table, from) = (site.table("cloud_controller"), &set.node);
    let version = main.object.at("spec.version");
    let minor = version
        .peek()
        .and_then(|it| it.split('.').nth(1)?.parse().ok());
    let usual = cloud_controller::usual_image(main.platform, minor.unwrap_or(0));
    table.set(
        "image",
        container["image"].as_str().filter(|it| *it != usual),
        from,
    );
    let usual = cloud_controller::usual_secret(source.name, main.platform);
    let secret = from.at("spec.resources.0.name").text();
    table.set("credentials_secret", secret.filter(|it| *it != usual), from);

    let map = yaml_in((set.entry("configmap").and_then(Node::peek)).unwrap_or_default());
    let config = yaml_in(map["data"]["config"].as_str().unwrap_or_default());
    table.set("insecure", config["global"]["insecureFlag"].clone(), from);
    let own = json!(endpoint(source).map(|it| it.host.to_string()));
    let ignored = config["ignoredNodeIPs"].as_array().into_iter().flatten();
    let ignored = Value::from_iter(ignored.filter(|it| **it != own).cloned());
    table.set("ignored_addresses", ignored, from);
    set.skip();
}
