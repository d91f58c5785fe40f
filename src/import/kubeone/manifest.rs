//! A KubeOneCluster: its version, endpoint and network, and the order in which the rest is read.

use std::collections::HashSet;

use super::terraform::{Terraform, prefer};
use super::{features, hosts, is_on, optional, set_controller, workers};
use crate::cluster::Platform;
use crate::import::{Draft, Node, Stop};
use crate::provider::machine_controller::ROUTE;

const VERSIONS: [&str; 3] = [
    "kubeone.io/v1beta1",
    "kubeone.k8c.io/v1beta2",
    "kubeone.k8c.io/v1beta3",
];

/// The field that names the cluster.
pub fn name(manifest: &Node, output: &Terraform) -> Result<Node, Stop> {
    if !VERSIONS.contains(&manifest.api_version()) {
        let remedy = "bring it to v1beta1, v1beta2 or v1beta3 with `kubeone config migrate`";
        return Err(manifest
            .get("apiVersion")
            .fail("this version of KubeOne's manifest is not read", remedy));
    }
    let name = prefer(output.name(), manifest.get("name"));
    name.text();
    Ok(name)
}

/// Gives the pools that machine-controller runs. Those in `running` come from elsewhere.
pub fn import(
    manifest: &Node,
    output: &Terraform,
    cluster: &str,
    running: &HashSet<&str>,
    spec: &Draft,
) -> Result<Vec<Draft>, Stop> {
    output.skip_the_rest();
    features::leave(manifest);
    let version = manifest.at("versions.kubernetes");
    version.required_text()?;
    let release = spec.kubernetes(&version);

    let listed = hosts::import(manifest, output, spec);
    let platform = platform(manifest, output);
    let managed = workers::import(manifest, output, cluster, platform, running, spec)?;
    for pool in &managed {
        super::group::set_version(pool, release.clone(), &version);
    }
    let has_controller = manifest.at("machineController.deploy");
    if platform.is_some() && (!has_controller.exists() || is_on(&has_controller)) {
        set_controller(&manifest.get("cloudProvider"), spec);
    }
    has_controller.skip();

    manifest.drop_marks();
    endpoint(manifest, output, listed.first_address, spec);
    network(&manifest.get("clusterNetwork"), spec);
    features::carry(manifest, output, spec);
    for pool in &listed.pools {
        hosts::kubelet(&manifest.get("kubeletConfig"), pool);
        features::ciphers(&manifest.at("tlsCipherSuites.kubelet"), "kubelet", pool);
    }
    let logging = manifest.get("loggingConfig");
    match running.is_empty() {
        true => workers::logging(&logging, &spec.table("cluster")),
        false => {
            (listed.pools.iter().chain(&managed)).for_each(|it| workers::logging(&logging, it))
        }
    }
    Ok(managed)
}

fn platform(manifest: &Node, output: &Terraform) -> Option<Platform> {
    let (cloud, named) = (
        manifest.get("cloudProvider"),
        output.control_plane().get("cloud_provider"),
    );
    let name = named.text();
    let mut known = ROUTE.providers.iter().map(|it| it.platform);
    let written = known.clone().find(|it| cloud.get(it.name()).exists());
    let platform = written.or_else(|| known.find(|it| Some(it.name()) == name.as_deref()));
    for other in ["kubevirt", "vmwareCloudDirector"] {
        cloud
            .get(other)
            .lose_choice("kbuild starts no machines there, so list them under `hosts`");
    }
    let advice = "it is for the cloud's own controller, which stays as it is in the cluster";
    output.control_plane().get("network_id").lose(advice);
    for (_, field) in cloud.entries() {
        field.advise(advice);
        field.entries().iter().for_each(|it| it.1.advise(advice));
    }
    cloud.get("external").default_is("false");
    cloud.get("disableBundledCSIDrivers").skip();
    platform
}

fn endpoint(manifest: &Node, output: &Terraform, first_host: Option<String>, spec: &Draft) {
    let (api, given) = (manifest.get("apiEndpoint"), output.output("kubeone_api"));
    given.drop_marks();
    let (host, port) = (
        prefer(given.get("endpoint"), api.get("host")),
        api.get("port"),
    );
    let number = optional(&port).filter(|it| it != "0");
    let cluster = spec.table("cluster");
    match optional(&host).or(first_host) {
        Some(name) => {
            let name = if name.contains(':') {
                format!("[{name}]")
            } else {
                name
            };
            let url = format!("https://{name}:{}", number.as_deref().unwrap_or("6443"));
            cluster.set("endpoint", url, &host);
        }
        None if port.default_is("6443") || number.is_none() => {}
        None => port.lose("add `cluster.endpoint`, with the host and this port"),
    }
    let names = prefer(
        given.get("apiserver_alternative_names"),
        api.get("alternativeNames"),
    );
    cluster.offer(
        "extra_names",
        Vec::from_iter(names.list().iter().filter_map(optional)),
        &names,
    );
}

fn network(network: &Node, spec: &Draft) {
    let (family, ranges) = (network.get("ipFamily"), spec.table("network"));
    let is_ipv6 = family.default_is("IPv6") && family.exists();
    family.default_is("IPv4");
    for (key, field, usual) in [
        ("pods", "podSubnet", "fd01::/48"),
        ("services", "serviceSubnet", "fd02::/120"),
    ] {
        let (four, six) = (network.get(field), network.get(&format!("{field}IPv6")));
        if is_ipv6 {
            ranges.set(key, optional(&six).unwrap_or(usual.to_owned()), &six);
        } else {
            ranges.set(key, optional(&four), &four);
        }
        six.advise(ONE_FAMILY);
    }
    family.advise(ONE_FAMILY);
    let (cluster, domain) = (spec.table("cluster"), network.get("serviceDomainName"));
    cluster.set("domain", optional(&domain), &domain);
    let ports = network.get("nodePortRange");
    ports.default_is("30000-32767");
    cluster.component_flag(
        "apiserver",
        "service-node-port-range",
        optional(&ports),
        &ports,
    );
    for (field, usual) in [
        ("nodeCIDRMaskSizeIPv4", "24"),
        ("nodeCIDRMaskSizeIPv6", "64"),
    ] {
        network.get(field).default_is(usual);
        network
            .get(field)
            .advise("kbuild gives each node a /24, or a /64");
    }

    let (options, proxy) = (spec.table("kubernetes"), network.get("kubeProxy"));
    let replacement = network.at("cni.cilium.kubeProxyReplacement");
    if is_on(&proxy.get("skipInstallation"))
        || matches!(replacement.peek(), Some("strict" | "true"))
    {
        options.set("kube_proxy", false, &proxy);
    }
    proxy
        .get("ipvs")
        .lose_choice("kbuild's kube-proxy uses iptables; for IPVS, set flags under `kube_proxy`");
    for (name, plugin) in network.get("cni").entries() {
        if plugin.exists() {
            options.set("pod_network", false, &plugin);
        }
        if name != "external" {
            plugin.lose_choice(
                "it keeps running; to have kbuild apply it, add it to `kubernetes.manifests`",
            );
        }
    }
}

const ONE_FAMILY: &str =
    "a kbuild cluster has one address family, and takes the IPv4 ranges of two";
