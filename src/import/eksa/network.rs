//! Address ranges, the API's endpoint, the proxy and the registry mirror.

use std::net::Ipv6Addr;

use super::Config;
use crate::cluster::Platform;
use crate::import::{Draft, Node, Stop};
use crate::kubernetes::REGISTRIES;

pub fn ranges(config: &Config) {
    let network = config.spec.get("clusterNetwork");
    for key in ["pods", "services"] {
        let blocks = network.get(key).get("cidrBlocks");
        for (index, block) in blocks.list().iter().enumerate() {
            match index {
                0 => config.out.table("network").text(key, block),
                _ => block.lose("a cluster has one range of each kind; keep the first"),
            }
        }
    }
    config
        .out
        .table("kubernetes")
        .set("pod_network", false, &network);
    let remedy = "upgrade the running one yourself, or list it in `kubernetes.manifests`";
    let (old, new) = (network.get("cni"), network.get("cniConfig"));
    old.skip();
    if new.exists() || old.exists() {
        new.or(old)
            .remark("kbuild leaves the pod network to you", remedy);
    }
    let cilium = new.get("cilium");
    cilium.get("skipUpgrade").skip();
    cilium.get("policyEnforcementMode").default_is("default");
    cilium.advise("set it in Cilium's own Helm values");
}

pub fn endpoint(config: &Config) {
    let control_plane = config.spec.get("controlPlaneConfiguration");
    let (host, cluster) = (
        control_plane.at("endpoint.host"),
        config.out.table("cluster"),
    );
    cluster.table("endpoint").trace(&host);
    if config.platform == Platform::Docker {
        host.lose("Docker's provider makes a load balancer of its own");
    } else if matches!(host.peek(), Some("0.0.0.0" | "::")) {
        let cause = "no machine can reach the API at the unspecified address";
        host.refuse(cause, "give the control plane's own address or name");
    } else {
        cluster.set(
            "endpoint",
            host.text()
                .map(|it| format!("https://{}", with_port(&it, "6443"))),
            &host,
        );
    }
    for name in control_plane.get("certSANs").list() {
        cluster.push("extra_names", name.text(), &name);
    }
    let skips = control_plane.get("skipLoadBalancerDeployment");
    if skips.flag() == Some(true) {
        config.machines().set("kube_vip", false, &skips);
    }
}

fn with_port(host: &str, port: &str) -> String {
    match host.trim_matches(['[', ']']).parse::<Ipv6Addr>() {
        Ok(address) => format!("[{address}]:{port}"),
        Err(_) if host.contains(':') => host.to_owned(),
        Err(_) => format!("{host}:{port}"),
    }
}

pub fn proxy(config: &Config) {
    let (given, proxy) = (
        config.spec.get("proxyConfiguration"),
        config.out.at("kubernetes.proxy"),
    );
    for (key, field) in [("http", "httpProxy"), ("https", "httpsProxy")] {
        let node = given.get(field);
        let url = node.text().map(|it| {
            if it.contains("://") {
                it
            } else {
                format!("http://{it}")
            }
        });
        proxy.offer(key, url, &node);
    }
    // EKS Anywhere adds the platform's own server.
    let site = config.datacenter.get("spec");
    let server = ["server", "endpoint", "tinkerbellIP"].map(|key| site.get(key));
    let server = server.into_iter().filter(|_| !given.is_empty());
    for name in given.get("noProxy").list().into_iter().chain(server) {
        proxy.push("no_proxy", name.text(), &name);
    }
}

pub fn mirror(config: &Config) -> Result<(), Stop> {
    let given = config.spec.get("registryMirrorConfiguration");
    if given.is_empty() {
        return Ok(());
    }
    let port = given.get("port").text().unwrap_or_else(|| "443".to_owned());
    let endpoint = given.get("endpoint").required_text()?;
    let endpoint = endpoint.trim_start_matches("https://");
    let (host, below) = endpoint.split_once('/').unwrap_or((endpoint, ""));
    let url = |namespace: &str| {
        let parts = below
            .split('/')
            .chain(namespace.split('/'))
            .filter(|it| !it.is_empty());
        let path = parts.collect::<Vec<_>>().join("/");
        let api = if path.is_empty() { "" } else { "/v2/" };
        format!("https://{}{api}{path}", with_port(host, &port))
    };
    let (mirrors, namespaces) = (
        config.out.at("kubernetes.registry_mirrors"),
        given.get("ociNamespaces").list(),
    );
    if namespaces.is_empty() {
        mirrors.push("public.ecr.aws", url(""), &given);
    }
    for item in &namespaces {
        let namespace = item.get("namespace").text().unwrap_or_default();
        let registry = item.get("registry").required_text()?;
        mirrors.offer(&registry, vec![url(&namespace)], item);
    }
    // Images are also pulled under the mirror's own name, which must be trusted alike.
    let is_insecure = given.get("insecureSkipVerify").flag() == Some(true);
    if is_insecure || !given.get("caCertContent").is_empty() {
        let own = with_port(host, &port);
        mirrors.offer(&own, vec![format!("https://{own}")], &given);
    }
    config
        .machines()
        .text("mirror_ca", &given.get("caCertContent"));
    switch(config, "mirror_insecure", &given.get("insecureSkipVerify"));
    if given.get("authenticate").flag() == Some(true) {
        let remedy =
            "put containerd's hosts.toml in a Secret, and name that in `machines.bootstrap_files`";
        given.get("authenticate").lose(remedy);
    }
    Ok(())
}

/// containerd in EKS Anywhere's images reads no mirrors until it is told where they are.
pub fn use_mirror(config: &Config, pool: &Draft) {
    let given = config.spec.get("registryMirrorConfiguration");
    if given.is_empty() || pool.has("image") {
        return;
    }
    let file = "/etc/containerd/config.toml";
    let lines = format!(
        r#"\n[plugins."io.containerd.grpc.v1.cri".registry]\nconfig_path = "{REGISTRIES}"\n"#
    );
    let command = format!(
        "grep -q {REGISTRIES} {file} || (printf '{lines}' >>{file} && systemctl restart containerd)"
    );
    pool.table("machines").push("pre_commands", command, &given);
}

fn switch(config: &Config, key: &str, node: &Node) {
    config
        .machines()
        .set(key, node.flag().filter(|is_on| *is_on), node);
}
