//! The names of the API and the bastion. Seats have fixed addresses, so no controller keeps them.

use super::balancers::{Balancer, Balancers};
use super::{launch, owned};
use crate::cloud::aws::{api_seats, nodes_balancer};
use crate::cloud::{Cloud, Dns};
use crate::cluster::{Cluster, is_within};
use crate::render::hcl::{Block, Expr};
use crate::render::terraform::{Stack, data, network_id, postcondition, resource};

const ZONE: &str = "aws_route53_zone";

enum Target<'a> {
    Balancer(&'a Balancer),
    Addresses(Vec<Expr>),
}

fn existing_zone(label: &str, dns: &Dns, name: &str) -> Block {
    let Some(id) = &dns.zone_id else {
        return (data(ZONE, label).set("name", name)).set("private_zone", dns.private);
    };
    let check = postcondition(
        Expr::code(format!(
            "trimsuffix(self.name, \".\") == {}",
            Expr::from(name)
        )),
        &format!("{id} is not the zone {name}. Correct dns.zone or dns.zone_id."),
    );
    (data(ZONE, label).set("zone_id", id)).block(Block::new("lifecycle").block(check))
}

/// Lets a new network see a private zone that exists.
pub(super) fn associate(stack: &mut Stack, cluster: &Cluster, cloud: &Cloud, network: &Expr) {
    let dns = &cluster.dns;
    if let Some(name) = (dns.zone.as_ref()).filter(|_| dns.private && cloud.network.id.is_none()) {
        let zone = stack.add(existing_zone("private", dns, name));
        stack.add(
            resource("aws_route53_zone_association", &cloud.name)
                .set("zone_id", zone.attribute("zone_id"))
                .set("vpc_id", network),
        );
    }
}

pub(super) fn add(stack: &mut Stack, cluster: &Cluster, cloud: &Cloud, balancers: &Balancers) {
    let dns = &cluster.dns;
    let mut names = api_names(stack, cluster, cloud, balancers.api.as_ref());
    let bastion = cloud.settings.table("bastion_load_balancer");
    let bastion = bastion.and_then(|it| it.text("dns_name").map(str::to_lowercase));
    names.extend(bastion.zip(balancers.bastion.as_ref().map(Target::Balancer)));
    names.retain(|(name, _)| is_within(name, dns.zone.as_ref().unwrap_or(&cloud.name)));
    if names.is_empty() {
        return;
    }
    let zone = stack.add(match &dns.zone {
        Some(name) => existing_zone("records", dns, name),
        None => (owned(cloud, ZONE, &cloud.name).set("name", &cloud.name))
            .block(Block::new("vpc").set("vpc_id", network_id())),
    });
    for (name, target) in names {
        let record = |kind: &str| {
            resource("aws_route53_record", &format!("{name}_{kind}"))
                .set("zone_id", zone.attribute("zone_id"))
                .set("name", &name)
                .set("type", kind)
        };
        match target {
            Target::Addresses(all) => {
                stack.add(record("A").set("ttl", 60).set("records", all));
            }
            Target::Balancer(balancer) => {
                let alias = Block::new("alias")
                    .set("name", balancer.address.attribute("dns_name"))
                    .set("zone_id", &balancer.zone_id)
                    .set("evaluate_target_health", false);
                for kind in ["A"].into_iter().chain(balancer.has_ipv6.then_some("AAAA")) {
                    stack.add(record(kind).block(alias.clone()));
                }
            }
        }
    }
}

fn api_names<'a>(
    stack: &mut Stack,
    cluster: &Cluster,
    cloud: &Cloud,
    balancer: Option<&'a Balancer>,
) -> Vec<(String, Target<'a>)> {
    let outer = (cluster.kubernetes.as_ref()).and_then(|it| it.endpoint.as_ref());
    let Some((inner, outer)) = cloud.internal_endpoint.as_ref().zip(outer) else {
        return Vec::new();
    };
    let private = || Vec::from_iter(api_seats(cloud).map(|(_, seat)| Expr::from(seat.address)));
    let inside = balancer.filter(|_| nodes_balancer(cloud).is_some());
    let inside = inside.map_or_else(|| Target::Addresses(private()), Target::Balancer);
    let outside = balancer.map(Target::Balancer).unwrap_or_else(|| {
        let public = api_seats(cloud).filter(|(group, _)| group.public_ip);
        let public = Vec::from_iter(public.map(|(_, seat)| launch::public_ip(cloud, seat)));
        let has_none = public.is_empty();
        let reachable = if has_none { private() } else { public };
        stack.output("api_addresses", reachable.clone());
        let is_seen_outside = cluster.dns.zone.is_some() && !cluster.dns.private;
        Target::Addresses(if is_seen_outside {
            reachable
        } else {
            private()
        })
    });
    let mut all = vec![(inner.host.to_string(), inside)];
    all.extend((outer.host != inner.host).then(|| (outer.host.to_string(), outside)));
    all
}
