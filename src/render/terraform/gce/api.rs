//! The way to the API servers: load balancers, and names in DNS.

use super::groups::Servers;
use super::{name, short_name};
use crate::cloud::names::dashed;
use crate::cloud::{Cloud, LoadBalancer};
use crate::cluster::{Cluster, Endpoint, is_within};
use crate::render::hcl::{Block, Expr};
use crate::render::terraform::{
    Address, Stack, data, network_id, postcondition, resource, subnet_id,
};

const TTL_SECONDS: u32 = 60;

pub(super) fn add(stack: &mut Stack, cluster: &Cluster, cloud: &Cloud, servers: &Servers) {
    let outer = (cluster.kubernetes.as_ref()).and_then(|it| it.endpoint.as_ref());
    let Some((inner, outer)) = cloud.internal_endpoint.as_ref().zip(outer) else {
        return;
    };
    let seats = cloud.seats().filter(|(group, _)| group.kind.serves_api());
    let mut private = Vec::from_iter(seats.map(|(_, seat)| Expr::from(seat.address)));
    let mut public = servers.public_addresses.clone();
    if let Some(LoadBalancer {
        is_public,
        is_for_nodes,
        ..
    }) = cloud.load_balancer
    {
        let mut balancer = |subnet| vec![balancer(stack, cloud, servers, inner.port, subnet)];
        let mut groups = cloud.groups.values().filter(|it| it.kind.serves_api());
        let subnet = groups.next().and_then(|it| it.subnets.first());
        public = balancer(subnet.filter(|_| !is_public));
        if is_for_nodes {
            private = if is_public {
                balancer(subnet)
            } else {
                public.clone()
            };
        }
    }
    if public.is_empty() {
        public.clone_from(&private);
    }
    let (zone, zone_name) = zone(stack, cluster, cloud);
    let mut record = |title, endpoint: &Endpoint, addresses: &Vec<Expr>| {
        let host = endpoint.host.to_string();
        if is_within(&host, zone_name) {
            stack.add(
                resource("google_dns_record_set", title)
                    .set("managed_zone", zone.attribute("name"))
                    .set("name", format!("{host}."))
                    .set("type", "A")
                    .set("ttl", TTL_SECONDS)
                    .set("rrdatas", addresses.clone()),
            );
        }
    };
    record("api-internal", inner, &private);
    if outer.host != inner.host {
        record("api", outer, &public);
    }
    stack.output("api_addresses", public);
}

/// Passes connections through, so that clients' certificates reach the API. With `subnet` it is internal.
fn balancer(
    stack: &mut Stack,
    cloud: &Cloud,
    servers: &Servers,
    port: u16,
    subnet: Option<&String>,
) -> Expr {
    let name = name(
        cloud,
        &subnet.map_or("api".into(), |it| format!("api-{it}")),
    );
    let start = |kind| (resource(kind, &name).set("name", &name)).set("region", &cloud.region);
    let (scheme, inside) = match subnet {
        Some(subnet) => ("INTERNAL", Some(subnet_id(subnet))),
        None => ("EXTERNAL", None),
    };
    let probe = Block::new("ssl_health_check").set("port", port);
    let check = stack.add(start("google_compute_region_health_check").block(probe));
    let backend =
        |group| (Block::new("backend").set("group", group)).set("balancing_mode", "CONNECTION");
    let service = stack.add(
        start("google_compute_region_backend_service")
            .set("load_balancing_scheme", scheme)
            .set("protocol", "TCP")
            .set("health_checks", [check.id()])
            .blocks(servers.instance_groups.iter().map(backend)),
    );
    let address = stack.add(
        (start("google_compute_address").set("address_type", scheme))
            .maybe("subnetwork", inside.as_ref()),
    );
    let title = subnet.map_or("api".into(), |it| format!("api-{it}"));
    let labels = [("k8s-io-cluster-name", short_name(cloud)), ("name", title)];
    stack.add(
        start("google_compute_forwarding_rule")
            .set("load_balancing_scheme", scheme)
            .set("backend_service", service.id())
            .set("ip_address", address.attribute("address"))
            .set("ip_protocol", "TCP")
            .set("ports", [port.to_string()])
            .maybe("network", inside.as_ref().map(|_| network_id()))
            .maybe("subnetwork", inside)
            .set("labels", Expr::map(labels)),
    );
    address.attribute("address")
}

fn zone<'a>(stack: &mut Stack, cluster: &'a Cluster, cloud: &'a Cloud) -> (Address, &'a str) {
    const ZONE: &str = "google_dns_managed_zone";
    let Some(name) = &cluster.dns.zone else {
        let network = Block::new("networks").set("network_url", network_id());
        let own = resource(ZONE, "api")
            .set("name", short_name(cloud))
            .set("dns_name", format!("{}.", cloud.name))
            .set("visibility", "private")
            .block(Block::new("private_visibility_config").block(network));
        return (stack.add(own), &cloud.name);
    };
    let id = (cluster.dns.zone_id.clone()).unwrap_or_else(|| dashed(name));
    let is_it = Expr::code(format!(
        "self.dns_name == {}",
        Expr::from(format!("{name}."))
    ));
    let message = format!("The zone {id} is not {name}; correct `dns.zone_id`.");
    let check = Block::new("lifecycle").block(postcondition(is_it, &message));
    (
        stack.add(data(ZONE, "api").set("name", id).block(check)),
        name,
    )
}
