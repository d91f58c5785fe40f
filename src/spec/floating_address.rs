//! `cluster.floating_address`: whether the control plane can hold it, and what it needs for that.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::reader::Table;
use crate::cluster::{Cidr, Cluster, Invalid, Kubernetes, Package, Pool, Role};
use crate::kubernetes::api_port;

const PACKAGE: &str = "keepalived";

fn control_pools(cluster: &Cluster) -> impl Iterator<Item = &Pool> {
    (cluster.pools.values()).filter(|pool| pool.role == Role::ControlPlane)
}

/// Adds the program that holds the address to the control plane's images.
pub fn add_package(cluster: &mut Cluster) {
    if (cluster.kubernetes.as_ref()).is_none_or(|it| it.floating_address.is_none()) {
        return;
    }
    let names = BTreeSet::from_iter(control_pools(cluster).filter_map(|it| it.image.clone()));
    for image in (cluster.images.values_mut()).filter(|it| names.contains(&it.name)) {
        if image.packages.iter().all(|it| it.name != PACKAGE) {
            image.packages.push(Package {
                name: PACKAGE.into(),
                version: None,
            });
            image.packages.sort_by(|a, b| a.name.cmp(&b.name));
        }
    }
}

pub fn check(spec: &Table, cluster: &Cluster, address: IpAddr) {
    let place = spec.nearest(&["cluster".into(), "floating_address".into()]);
    let Some(kubernetes) = place.check(check_pools(cluster)) else {
        return;
    };
    place.check(check_address(cluster, kubernetes, address));
    let Some(endpoint) = &kubernetes.endpoint else {
        return;
    };
    if !kubernetes.endpoint_floats() {
        return place.warn(
            format!("nodes reach the API at {endpoint}, and not at this address"),
            "once the control plane holds it, remove `endpoint`",
        );
    }
    for pool in control_pools(cluster) {
        let mut configs =
            (pool.hosts.values()).map(|it| it.config.as_deref().unwrap_or(&pool.config));
        if configs.any(|config| api_port(cluster, config) != endpoint.port) {
            place.refuse(
                format!(
                    "pool {} serves the API on another port than {endpoint}",
                    pool.name
                ),
                "remove its `secure-port`, and give the port in `endpoint`",
            );
        }
    }
}

fn check_pools(cluster: &Cluster) -> Result<&Kubernetes, Invalid> {
    let is_unlisted = |it: &&Pool| it.count().is_some() || it.image.is_none();
    if let Some(pool) = control_pools(cluster).find(is_unlisted) {
        return Err(Invalid::new(
            format!("pool {} cannot hold a floating address", pool.name),
            "give it listed hosts and an `image`, or remove this and use a load balancer",
        ));
    }
    let has_control = control_pools(cluster).next().is_some();
    (cluster.kubernetes.as_ref().filter(|_| has_control)).ok_or_else(|| {
        Invalid::new(
            "there is no control plane to hold this address",
            "add a pool with `role = \"control-plane\"`, or remove this",
        )
    })
}

fn check_address(cluster: &Cluster, kubernetes: &Kubernetes, ip: IpAddr) -> Result<(), Invalid> {
    let refuse = |flaw: String| {
        let remedy = "choose a free address in the subnet that all control-plane hosts share";
        Err(Invalid::new(format!("{ip} {flaw}"), remedy))
    };
    if ip.is_loopback() {
        return refuse("is a loopback address".into());
    }
    let mut subnets: BTreeSet<Cidr> = cluster.network.nodes.into_iter().collect();
    for (pool, host, _) in cluster.listed() {
        let (name, own) = (&host.name, host.address.ip());
        if own == Some(ip) {
            return refuse(format!("is the address of {name}"));
        }
        if host.metal.gateway == Some(ip) {
            return refuse(format!("is the gateway of {name}"));
        }
        if pool.role == Role::ControlPlane {
            if own.is_some_and(|own| own.is_ipv4() != ip.is_ipv4()) {
                return refuse(format!(
                    "is of another IP version than the address of {name}"
                ));
            }
            subnets.extend(host.metal.subnet);
        }
    }
    for subnet in subnets {
        let net = subnet.net();
        if !subnet.contains(ip) {
            return refuse(format!("is outside {subnet}"));
        }
        if ip == net.network() || ip.is_ipv4() && ip == net.broadcast() {
            return refuse(format!("is the first or last address of {subnet}"));
        }
    }
    for (key, range) in [("pods", kubernetes.pods), ("services", kubernetes.services)] {
        if range.contains(ip) {
            return refuse(format!("is inside `network.{key}`"));
        }
    }
    Ok(())
}
