//! What each role runs, as files and units. Components are systemd units from the image's binaries.
//!
//! [`shared`] is the same for a whole pool: units take the host's name and address from
//! [`HOST_ENV`], which [`identity`] gives with the host's certificates. A machine that no spec lists
//! makes its own, from [`joining_identity`].

mod cloud;
mod control_plane;
mod etcd;
mod floating_address;
mod identity;
mod joining;
mod node;
mod runtime;
pub mod seats;
mod service;
mod stock;
#[cfg(test)]
mod tests;

use anyhow::Result;
use kbuild_agent::kubernetes::{Etcd, HOST_ENV, LIVE_DIR, SEED_DIR};
use serde_json::json;

pub use control_plane::OIDC_CA;
pub use etcd::{
    DATA as ETCD_DATA, EVENTS_MEMBERS_ENV, MEMBERS_ENV, members as etcd_members,
    peer_url as etcd_peer_url,
};
pub use identity::{identity, joining_identity};
pub use runtime::{REGISTRIES, environment, mirror_table, proxy_variables};
pub use service::quote_for_unit;
pub use stock::{PACKAGES as STOCK_PACKAGES, programs as stock_programs};

use crate::cluster::{
    Address, Check, Cluster, Component, Config, Kubernetes, Pool, Probe, Role, Span,
};
use crate::node::Bundle;

const AGENT: &str = "/usr/bin/kbuild-agent";
const DEFAULT_API_PORT: u16 = 6443;

/// A pool that runs Kubernetes, in its cluster.
#[derive(Clone, Copy)]
struct Member<'a> {
    cluster: &'a Cluster,
    kubernetes: &'a Kubernetes,
    pool: &'a Pool,
    config: &'a Config,
}

impl<'a> Member<'a> {
    fn of(cluster: &'a Cluster, pool: &'a Pool, config: &'a Config) -> Option<Self> {
        let kubernetes = cluster
            .kubernetes
            .as_ref()
            .filter(|_| pool.runs_kubernetes())?;
        Some(Self {
            cluster,
            kubernetes,
            pool,
            config,
        })
    }

    fn runs(&self, component: Component) -> bool {
        match component {
            Component::Etcd | Component::ControllerManager | Component::Scheduler
                if seats::is_api_only(self.cluster, self.pool) =>
            {
                false
            }
            _ => component.runs_on(self.pool.role, self.cluster.has_etcd_pool()),
        }
    }

    fn is_control_plane(&self) -> bool {
        self.pool.role == Role::ControlPlane
    }

    /// The control plane calls its own API server, so that it starts before any load balancer.
    fn api_url(&self) -> String {
        match seats::internal_endpoint(self.cluster).or(self.kubernetes.endpoint.as_ref()) {
            Some(endpoint) if !self.is_control_plane() => endpoint.to_string(),
            _ => format!("https://127.0.0.1:{}", api_port(self.cluster, self.config)),
        }
    }

    /// Adds the kubeconfig of the client certificate `name`, which `units` read.
    fn kubeconfig(&self, bundle: &mut Bundle, name: &str, units: &[&str]) {
        let text = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "local",
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": name}}],
            "clusters": [{"name": "local", "cluster": {
                "server": self.api_url(), "certificate-authority": trusted("ca"),
            }}],
            "users": [{"name": name, "user": {
                "client-certificate": certificate(name), "client-key": key(name),
            }}],
        });
        let entry = bundle.file(kubeconfig(name), format!("{text:#}\n"));
        entry.input("server", self.api_url(), "cluster.endpoint");
        entry
            .restart
            .extend(units.iter().map(|unit| format!("{unit}.service")));
    }
}

/// The port of the API server on a control-plane host with `config`.
pub fn api_port(cluster: &Cluster, config: &Config) -> u16 {
    let chosen = config.apiserver.get("secure-port");
    let endpoint = || cluster.kubernetes.as_ref()?.endpoint.as_ref();
    (chosen.and_then(|port| port.value.to_string().parse().ok()))
        .or_else(|| Some(endpoint()?.port))
        .unwrap_or(DEFAULT_API_PORT)
}

/// Whether `name` is that of the check of a machine's etcd or API server, as its status has it.
pub fn is_servers_check(name: &str) -> bool {
    (name.strip_prefix("check "))
        .is_some_and(|name| [Etcd::MAIN, Etcd::EVENTS, "kube-apiserver"].contains(&name))
}

/// What all hosts of `pool` get, if `config` is theirs.
pub fn shared(cluster: &Cluster, pool: &Pool, config: &Config) -> Result<Bundle> {
    let mut bundle = Bundle::default();
    let Some(member) = Member::of(cluster, pool, config) else {
        return Ok(bundle);
    };
    add_renewal(&mut bundle);
    if member.runs(Component::Etcd) {
        etcd::add(&member, &mut bundle);
    }
    if member.is_control_plane() {
        control_plane::add(&member, &mut bundle);
        floating_address::add(&member, &mut bundle);
        joining::add_rules(&member, &mut bundle)?;
    }
    if member.runs(Component::Kubelet) {
        runtime::add(&member, &mut bundle);
        node::add(&member, &mut bundle);
    }
    stock::add_programs(&member, &mut bundle);
    stock::relocate(&member, &mut bundle);
    cloud::add(&member, &mut bundle)?;
    Ok(bundle)
}

fn add_renewal(bundle: &mut Bundle) {
    let service = format!(
        "[Unit]\nDescription=Renew Kubernetes certificates\n\n\
         [Service]\nType=oneshot\nExecStart={AGENT} certs renew\n"
    );
    bundle.file("/etc/systemd/system/kbuild-certs.service", service);
    bundle.unit(
        "kbuild-certs.timer",
        "[Unit]\nDescription=Renew Kubernetes certificates\n\n\
         [Timer]\nOnCalendar=hourly\nRandomizedDelaySec=1h\n\n\
         [Install]\nWantedBy=timers.target\n",
    );
}

fn add_check(bundle: &mut Bundle, name: &str, probe: Probe) {
    // A passing check ends the wait at once; this is for slow machines and cold starts.
    let timeout = Span::minutes(2);
    bundle
        .checks
        .insert(name.to_owned(), Check { probe, timeout });
}

/// The copy that the node keeps renewed.
fn certificate(name: &str) -> String {
    format!("{LIVE_DIR}/{name}.crt")
}

/// A certificate as it was delivered, which for a CA is the only copy.
fn trusted(name: &str) -> String {
    format!("{SEED_DIR}/{name}.crt")
}

fn key(name: &str) -> String {
    format!("{SEED_DIR}/{name}.key")
}

fn kubeconfig(name: &str) -> String {
    format!("/etc/kubernetes/{name}.conf")
}

/// An address as it stands before `:PORT`.
fn url_host(address: &Address) -> String {
    match address.ip() {
        Some(ip) if ip.is_ipv6() => format!("[{ip}]"),
        _ => address.to_string(),
    }
}
