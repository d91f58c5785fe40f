//! Control-plane hosts and static workers. They run a system of their own, so their pools get no image.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use super::terraform::Terraform;
use super::{is_on, optional};
use crate::cluster::Name;
use crate::import::{Draft, Node, Severity};
use crate::provider::Kind;

const IN_SSH_CONFIG: &str = "set it for this host in your ssh config";

pub struct Listed {
    pub pools: Vec<Draft>,
    /// The endpoint's host, where the manifest names none.
    pub first_address: Option<String>,
}

/// An item of a manifest's `hosts`, or a place in the lists of one of Terraform's groups.
struct Host {
    node: Node,
    place: Option<usize>,
}

impl Host {
    fn of_manifest(list: &Node) -> Vec<Self> {
        list.list()
            .into_iter()
            .map(|node| Self { node, place: None })
            .collect()
    }

    fn of_terraform(group: &Node) -> Vec<Self> {
        let lengths = ["public_address", "private_address"].map(|it| group.get(it).list().len());
        let count = if lengths[0] > 0 {
            lengths[0]
        } else {
            lengths[1]
        };
        let host = |place| Self {
            node: group.clone(),
            place: Some(place),
        };
        (0..count).map(host).collect()
    }

    /// A field that Terraform gives once for the group.
    fn shared(&self, in_manifest: &str, in_terraform: &str) -> Node {
        self.node.get(if self.place.is_some() {
            in_terraform
        } else {
            in_manifest
        })
    }

    fn own(&self, in_manifest: &str, in_terraform: &str) -> Node {
        let node = self.shared(in_manifest, in_terraform);
        self.place
            .map_or(node.clone(), |place| node.at(&place.to_string()))
    }

    fn addresses(&self) -> [Node; 2] {
        [
            self.own("publicAddress", "public_address"),
            self.own("privateAddress", "private_address"),
        ]
    }

    /// KubeOne taints a control-plane host unless it is told otherwise.
    fn has_usual_taint(&self, role: &str) -> bool {
        role == "control-plane"
            && !self.node.get("taints").exists()
            && !is_on(&self.node.get("untaint"))
    }
}

pub fn import(manifest: &Node, output: &Terraform, spec: &Draft) -> Listed {
    let written = manifest.at("controlPlane.hosts");
    let mut control = Host::of_terraform(&output.control_plane());
    if control.is_empty() {
        control = Host::of_manifest(&written);
    } else {
        written.lose("Terraform's output has the control plane's hosts, and KubeOne takes those");
    }
    let first_address = (control.first()).and_then(|it| it.addresses().iter().find_map(Node::text));

    let statics = Host::of_manifest(&manifest.at("staticWorkers.hosts"));
    let mut groups = vec![("static-workers".to_owned(), statics)];
    for (name, group) in output.output("kubeone_static_workers").entries() {
        let hosts = Host::of_terraform(&group);
        if hosts.is_empty() {
            group.skip();
        }
        groups.push((name, hosts));
    }

    let mut lister = Lister {
        spec,
        pools: Vec::new(),
        names: HashSet::new(),
        ssh: HashMap::new(),
    };
    lister.group("control-plane", "control-plane", &control);
    if control.is_empty() && groups.iter().any(|(_, hosts)| !hosts.is_empty()) {
        let (cause, remedy) = (
            "there are static workers, but no control-plane host",
            "list them, or give Terraform's output as well",
        );
        if manifest.at("apiEndpoint.host").is_empty() && output.output("kubeone_api").is_empty() {
            written.refuse(cause, remedy);
        }
        written.remark(cause, remedy);
        spec.pool("control-plane", "control-plane", &written);
    } else if control.is_empty() && manifest.at("controlPlane.nodeSets").is_empty() {
        let remedy = "if Terraform made the machines, give `terraform output -json` as well";
        written.remark("there is no control-plane host", remedy);
    }
    for (name, hosts) in &groups {
        lister.group(name, "worker", hosts);
    }
    Listed {
        pools: lister.pools,
        first_address,
    }
}

struct Lister<'a> {
    spec: &'a Draft,
    pools: Vec<Draft>,
    names: HashSet<String>,
    /// The first host's value for each key of `[ssh]`.
    ssh: HashMap<&'static str, Option<String>>,
}

impl Lister<'_> {
    /// Labels and taints are a pool's, so hosts that differ in them get pools of their own.
    fn group(&mut self, name: &str, role: &str, hosts: &[Host]) {
        let mut pools: HashMap<String, Draft> = HashMap::new();
        for (place, host) in hosts.iter().enumerate() {
            if host.place.is_none_or(|it| it == 0) {
                host.node.drop_marks();
            }
            let (labels, taints) = (host.node.get("labels"), host.node.get("taints"));
            let is_tainted = host.has_usual_taint(role);
            let marks = [&labels, &taints].map(|it| (!it.is_empty()).then(|| it.json()));
            let number = pools.len() + 1;
            let pool = pools
                .entry(format!("{is_tainted} {marks:?}"))
                .or_insert_with(|| {
                    let name = if number == 1 {
                        name.to_owned()
                    } else {
                        format!("{name}-{number}")
                    };
                    let pool = self.spec.pool(&name, role, &host.node);
                    pool.labels(&labels);
                    pool.taints(&taints);
                    if is_tainted {
                        pool.push(
                            "taints",
                            "node-role.kubernetes.io/control-plane:NoSchedule",
                            &host.node,
                        );
                    }
                    self.pools.push(pool.clone());
                    pool
                });
            let stem = if role == "worker" { "worker" } else { "cp" };
            let name = self.name(host, stem, place);
            self.host(host, &pool.table("hosts"), &name);
        }
    }

    fn name(&mut self, host: &Host, stem: &str, place: usize) -> String {
        let node = host.own("hostname", "hostnames");
        let given = optional(&node);
        let short = (given.as_deref()).and_then(|it| Name::like(it.split('.').next()?, 63));
        let numbered = (place + 1..).map(|n| format!("{stem}-{n}"));
        let mut candidates = short.map(|it| it.to_string()).into_iter().chain(numbered);
        let name = candidates
            .find(|it| !self.names.contains(it))
            .unwrap_or_default();
        if given.is_some_and(|it| it != name) {
            node.remark(
                format!("the host is named {name} in the spec"),
                "its Node keeps its own name",
            );
        }
        self.names.insert(name.clone());
        name
    }

    fn host(&mut self, host: &Host, hosts: &Draft, name: &str) {
        let has_bastion = self.ssh(host);
        let [public, private] = host.addresses();
        let is_ip = |node: &Node| node.text().is_some_and(|it| it.parse::<IpAddr>().is_ok());
        let (address, other) =
            match is_ip(&private) && (has_bastion || !is_ip(&public)) || public.is_empty() {
                true => (private, public),
                false => (public, private),
            };
        if !address.is_empty() && !is_ip(&address) {
            let cause = "the host is left out, as it has no IP address";
            let remedy = format!("add `{name} = \"ADDRESS\"` to its pool's `hosts`");
            address.note(Severity::Loss, cause, remedy);
            other.skip();
            return host.node.skip();
        }
        if other.same_as(&address) {
            other.skip();
        }
        other.lose("a host has one address, for ssh and for the other nodes; change it if this one serves both");
        let Ok(text) = address.required_text() else {
            return;
        };

        let (table, port) = (hosts.table(name), host.shared("sshPort", "ssh_port"));
        port.default_is("22");
        table.set("port", port.value(&Kind::POSITIVE), &port);
        kubelet(&host.node.get("kubelet"), &table);
        match hosts.has(name) {
            true => table.set("address", text, &address),
            false => hosts.set(name, text, &address),
        }

        // These only steer KubeOne's own installer.
        host.shared("isLeader", "leader_ip").skip();
        host.shared("operatingSystem", "operating_system").skip();
        host.node
            .get("annotations")
            .lose("they stay on the Node; change them with kubectl");
        (host.shared("ipv6Addresses", "ipv6_addresses")).lose("a host has one address");
    }

    /// Says whether the host is behind a bastion.
    fn ssh(&mut self, host: &Host) -> bool {
        let user = host.shared("sshUsername", "ssh_user");
        let login = optional(&user).unwrap_or("root".to_owned());
        let bastion = host.node.get("bastion");
        let (its_user, its_port) = (
            host.shared("bastionUser", "bastion_user"),
            host.shared("bastionPort", "bastion_port"),
        );
        let (its_user, its_port) = (optional(&its_user), optional(&its_port));
        let jump = optional(&bastion).map(|name| {
            let name = if name.contains(':') {
                format!("[{name}]")
            } else {
                name
            };
            let port = its_port
                .filter(|it| it != "22" && it != "0")
                .map(|it| format!(":{it}"));
            format!(
                "{}@{name}{}",
                its_user.unwrap_or(login.clone()),
                port.unwrap_or_default()
            )
        });
        let has_bastion = jump.is_some();
        let identity = host.shared("sshPrivateKeyFile", "ssh_private_key_file");
        self.share("user", Some(login), &user);
        self.share("bastion", jump, &bastion);
        self.share("identity", optional(&identity), &identity);

        host.shared("sshAgentSocket", "ssh_agent_socket")
            .default_is("env:SSH_AUTH_SOCK");
        for (in_manifest, in_terraform) in [
            ("sshAgentSocket", "ssh_agent_socket"),
            ("sshCertFile", "ssh_cert_file"),
            ("bastionPrivateKeyFile", "bastion_private_key_file"),
        ] {
            host.shared(in_manifest, in_terraform).lose(IN_SSH_CONFIG);
        }
        for (in_manifest, in_terraform) in [
            ("sshHostPublicKey", "ssh_hosts_keys"),
            ("bastionHostPublicKey", "bastion_host_key"),
        ] {
            host.shared(in_manifest, in_terraform)
                .lose("add it to kbuild.known_hosts");
        }
        has_bastion
    }

    /// `[ssh]` is the same for every host, so the first one's counts.
    fn share(&mut self, key: &'static str, value: Option<String>, from: &Node) {
        match self.ssh.get(key) {
            None => {
                self.spec.table("ssh").offer(key, value.clone(), from);
                self.ssh.insert(key, value);
            }
            Some(first) if *first == value => {}
            Some(_) => from.note(
                Severity::Loss,
                format!("the first host has another `ssh.{key}`, and the spec has room for one"),
                format!("take `ssh.{key}` out, and {IN_SSH_CONFIG}"),
            ),
        }
    }
}

/// A KubeletConfig, or Terraform's form of one, as flags of `layer`.
pub fn kubelet(config: &Node, layer: &Draft) {
    #[rustfmt::skip]
    let fields = [
        ("systemReserved", "system_reserved", "system-reserved"),
        ("kubeReserved", "kube_reserved", "kube-reserved"),
        ("evictionHard", "eviction_hard", "eviction-hard"),
        ("maxPods", "max_pods", "max-pods"),
        ("podPidsLimit", "pod_pids_limit", "pod-max-pids"),
        ("imageGCHighThresholdPercent", "image_gc_high_threshold_percent", "image-gc-high-threshold"),
        ("imageGCLowThresholdPercent", "image_gc_low_threshold_percent", "image-gc-low-threshold"),
        ("imageMinimumGCAge", "image_minimum_gc_age", "minimum-image-ttl-duration"),
    ];
    for (in_manifest, in_terraform, flag) in fields {
        let node = config.get(in_manifest).or(config.get(in_terraform));
        if node.is_map() {
            let sign = if flag == "eviction-hard" { '<' } else { '=' };
            let pairs = node
                .pairs()
                .into_iter()
                .map(|(name, value)| format!("{name}{sign}{value}"));
            layer.component_flag("kubelet", flag, Vec::from_iter(pairs), &node);
        } else if !node.default_is("0s") {
            layer.component_flag("kubelet", flag, optional(&node), &node);
        }
    }
    let age = config
        .get("imageMaximumGCAge")
        .or(config.get("image_maximum_gc_age"));
    age.default_is("0s");
    age.lose("the kubelet has no flag for it");
}
