//! containerd, and what the kernel must allow for pods.

use super::service::quote_for_unit;
use super::{Member, seats};
use crate::cluster::{Cluster, Kubernetes, Proxy};
use crate::image::{PAUSE_ARCHIVE, PAUSE_IMAGE};
use crate::node::{Bundle, UnitState};

const UNIT: &str = "containerd.service";

/// Debian's plugins. A network of the user's own installs itself in [`WRITABLE_PLUGINS`].
const PLUGINS: &str = "/usr/lib/cni";
const WRITABLE_PLUGINS: &str = "/opt/cni/bin";
pub const REGISTRIES: &str = "/etc/containerd/certs.d";

pub fn add(member: &Member, bundle: &mut Bundle) {
    let options = &member.kubernetes.options;
    let is_stock = member.pool.bootstrap.is_some();
    let plugins = if options.pod_network && !is_stock {
        PLUGINS
    } else {
        WRITABLE_PLUGINS
    };
    let config = format!(
        r#"version = 2

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
restrict_oom_score_adj = true
cni.bin_dir = "{plugins}"
registry.config_path = "{REGISTRIES}"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true

[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd/opt"
"#
    );
    (bundle
        .file("/etc/containerd/config.toml", config)
        .restart(UNIT)
        .drain())
    .input("pod_network", options.pod_network, "kubernetes.pod_network");

    let mut start = format!(
        "[Service]\n\
         ExecStartPost=/usr/bin/ctr -n k8s.io images import {PAUSE_ARCHIVE}\n\
         ExecStartPost=/usr/bin/ctr -n k8s.io images label {PAUSE_IMAGE} io.cri-containerd.pinned=pinned\n"
    );
    if is_stock {
        start = super::stock::start_containerd(bundle);
    } else if !options.pod_network {
        start += &format!(
            "ExecStartPre=/usr/bin/mkdir -p {plugins}\n\
             ExecStartPre=/usr/bin/cp -r --update=none {PLUGINS}/. {plugins}\n"
        );
    }
    bundle
        .file(
            format!("/etc/systemd/system/{UNIT}.d/10-kbuild.conf"),
            start,
        )
        .restart(UNIT);
    bundle.units.insert(UNIT.to_owned(), UnitState::Enabled);
    add_proxy(member, bundle, "containerd");

    // containerd reads these at each pull, so they restart nothing.
    for (registry, mirrors) in &options.registry_mirrors {
        let name = if registry == "*" {
            "_default"
        } else {
            registry
        };
        let key = format!("kubernetes.registry_mirrors.{registry:?}");
        let text: String = mirrors.iter().map(|url| mirror_table(url)).collect();
        let entry = bundle.file(format!("{REGISTRIES}/{name}/hosts.toml"), text);
        entry.origin(&key).input("mirrors", mirrors.join(","), &key);
    }
    add_kernel_settings(member, bundle);
}

/// One mirror's part of a `hosts.toml`.
pub fn mirror_table(url: &str) -> String {
    let url = toml::Value::from(url);
    format!("[host.{url}]\ncapabilities = [\"pull\", \"resolve\"]\n")
}

/// Each key of `[kubernetes.proxy]` that is in force, its variable, and that one's value.
pub fn proxy_variables(
    cluster: &Cluster,
    kubernetes: &Kubernetes,
    also_direct: impl Iterator<Item = String>,
) -> Vec<(&'static str, &'static str, String)> {
    let Proxy {
        http,
        https,
        no_proxy,
    } = &kubernetes.options.proxy;
    if http.is_none() && https.is_none() {
        return Vec::new();
    }
    let ranges = [kubernetes.pods, kubernetes.services]
        .into_iter()
        .chain(seats::node_ranges(cluster));
    let direct: Vec<String> = [
        "localhost",
        "127.0.0.1",
        "::1",
        ".svc",
        &format!(".{}", kubernetes.domain),
    ]
    .map(String::from)
    .into_iter()
    .chain(ranges.map(|range| range.to_string()))
    .chain((super::etcd::members(cluster).into_iter()).map(|(_, address)| address.to_string()))
    .chain(also_direct)
    .chain(no_proxy.iter().cloned())
    .collect();
    let direct = Some(direct.join(","));
    let variables = [
        ("http", "HTTP_PROXY", http),
        ("https", "HTTPS_PROXY", https),
        ("no_proxy", "NO_PROXY", &direct),
    ];
    let given = variables.map(|(key, name, value)| Some((key, name, value.clone()?)));
    given.into_iter().flatten().collect()
}

/// A drop-in that gives a service these variables.
pub fn environment(variables: &[(&str, &str, String)]) -> String {
    let lines: String = (variables.iter())
        .map(|(_, name, value)| format!("Environment=\"{name}={}\"\n", quote_for_unit(value)))
        .collect();
    format!("[Service]\n{lines}")
}

/// Sends what the service `unit` fetches through the spec's proxy, if it has one.
pub fn add_proxy(member: &Member, bundle: &mut Bundle, unit: &str) {
    let variables = proxy_variables(member.cluster, member.kubernetes, std::iter::empty());
    if variables.is_empty() {
        return;
    }
    let path = format!("/etc/systemd/system/{unit}.service.d/10-kbuild-proxy.conf");
    let entry = bundle.file(path, environment(&variables));
    entry
        .origin("kubernetes.proxy")
        .restart(format!("{unit}.service"));
    for (key, name, value) in variables {
        entry.input(name, value, &format!("kubernetes.proxy.{key}"));
    }
}

fn add_kernel_settings(member: &Member, bundle: &mut Bundle) {
    (bundle.file(
        "/etc/modules-load.d/80-kubernetes.conf",
        "br_netfilter\noverlay\n",
    ))
    .restart("systemd-modules-load.service");
    let sysctls = if member.kubernetes.pods.is_ipv4() {
        "net.ipv4.ip_forward = 1\nnet.bridge.bridge-nf-call-iptables = 1\n"
    } else {
        "net.ipv6.conf.all.forwarding = 1\nnet.bridge.bridge-nf-call-ip6tables = 1\n"
    };
    bundle
        .file("/etc/sysctl.d/80-kubernetes.conf", sysctls)
        .restart("systemd-sysctl.service");
}
