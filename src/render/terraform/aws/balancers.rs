//! The balancers in front of the API servers and the bastions.

use super::{launch, owned, unless_empty};
use crate::cloud::aws::rules::{Party, ssh_port};
use crate::cloud::aws::{api_subnets, balancer_subnets, certificate_port};
use crate::cloud::{Cloud, GroupKind, LoadBalancer, names, tags};
use crate::cluster::Cluster;
use crate::render::hcl::{Block, Expr};
use crate::render::terraform::{Address, Stack, data, network_id, resource, subnet_id};

pub(super) struct Balancer {
    pub address: Address,
    /// The hosted zone of its name.
    pub zone_id: Expr,
    /// None, if it is a classic one.
    pub target_groups: Vec<Expr>,
    pub has_ipv6: bool,
}

pub(super) struct Balancers {
    pub api: Option<Balancer>,
    pub bastion: Option<Balancer>,
}

pub(super) fn add(stack: &mut Stack, cluster: &Cluster, cloud: &Cloud) -> Balancers {
    let api = (cloud.load_balancer.as_ref()).zip(cloud.internal_endpoint.as_ref());
    let api = api.map(|(balancer, endpoint)| match balancer.is_classic {
        true => classic(stack, cloud, balancer, endpoint.port),
        false => network(stack, cloud, balancer, endpoint.port),
    });
    let bastion = cloud.settings.table("bastion_load_balancer").map(|keys| {
        let is_public = keys.text("scheme") == Some("public");
        bastion(stack, cloud, is_public, ssh_port(cluster))
    });
    for (name, balancer) in [("api_address", &api), ("bastion_address", &bastion)] {
        if let Some(balancer) = balancer {
            stack.output(name, balancer.address.attribute("dns_name"));
        }
    }
    Balancers { api, bastion }
}

fn frame(cloud: &Cloud, kind: &str, prefix: &str, is_public: bool) -> Block {
    let name = format!("{prefix}.{}", cloud.name);
    resource(kind, &name)
        .set("name", names::balancer(cloud, prefix))
        .set("internal", !is_public)
        .set("tags", tags::owned(cloud, &name))
        .maybe("depends_on", unless_empty(launch::interfaces(cloud)))
}

fn access_log(balancer: &LoadBalancer, prefix_key: &str) -> Option<Block> {
    let keys = balancer.settings.table("access_log")?;
    let interval = keys.number("interval_minutes");
    let block = Block::new("access_logs")
        .set("enabled", true)
        .maybe("bucket", keys.text("bucket"))
        .maybe(prefix_key, keys.text("prefix"))
        .maybe("interval", interval.filter(|_| balancer.is_classic));
    Some(block)
}

fn health_check() -> Block {
    Block::new("health_check")
        .set("healthy_threshold", 2)
        .set("unhealthy_threshold", 2)
        .set("interval", 10)
}

fn classic(stack: &mut Stack, cloud: &Cloud, balancer: &LoadBalancer, port: u16) -> Balancer {
    let (keys, subnets) = (&balancer.settings, api_subnets(cloud, balancer));
    let subnets = subnets.iter().map(|(it, _)| subnet_id(&it.name));
    let listener = Block::new("listener")
        .set("lb_port", port)
        .set("lb_protocol", "tcp")
        .set("instance_port", port)
        .set("instance_protocol", "tcp");
    let groups = Party::of_balancer(cloud, balancer).with_extras(keys);
    let idle = keys.number("idle_timeout_seconds").unwrap_or(300);
    let block = frame(cloud, "aws_elb", "api", balancer.is_public)
        .set("subnets", Expr::list(subnets))
        .set("security_groups", groups)
        .set("cross_zone_load_balancing", keys.is_on("cross_zone"))
        .set("idle_timeout", idle)
        .set("connection_draining", true)
        .block(listener)
        .block((health_check().set("target", format!("SSL:{port}"))).set("timeout", 5))
        .blocks(access_log(balancer, "bucket_prefix"));
    Balancer {
        address: stack.add(block),
        // The region's, which is the same, and which moto knows too.
        zone_id: stack.add(data("aws_elb_hosted_zone_id", "classic")).id(),
        target_groups: Vec::new(),
        has_ipv6: false,
    }
}

fn network(stack: &mut Stack, cloud: &Cloud, balancer: &LoadBalancer, port: u16) -> Balancer {
    let (keys, subnets) = (&balancer.settings, api_subnets(cloud, balancer));
    let has_ipv6 = subnets.iter().all(|(it, _)| it.has_ipv6(cloud));
    let mappings = subnets.iter().map(|(subnet, entry)| {
        Block::new("subnet_mapping")
            .set("subnet_id", subnet_id(&subnet.name))
            .maybe("allocation_id", entry.text("elastic_ip"))
            .maybe("private_ipv4_address", entry.text("address"))
    });
    let groups = Party::of_balancer(cloud, balancer).with_extras(keys);
    let address = stack.add(
        frame(cloud, "aws_lb", "api", balancer.is_public)
            .set("load_balancer_type", "network")
            .set("security_groups", groups)
            .set("enable_cross_zone_load_balancing", keys.is_on("cross_zone"))
            .maybe("ip_address_type", has_ipv6.then_some("dualstack"))
            .blocks(mappings)
            .blocks(access_log(balancer, "prefix")),
    );
    let mut listen = |prefix, protocol, front| {
        let targets = target_group(cloud, prefix, protocol, port);
        // With the client's own address, a server that is sent to itself gets no answer.
        let targets = stack.add(targets.set("preserve_client_ip", false));
        let name = format!("api.{}-{prefix}", cloud.name);
        let mut listener = listener(&name, &address, protocol, front, &targets);
        if protocol == "TLS" {
            let policy = keys.text("tls_policy");
            listener = (listener.maybe("certificate_arn", keys.text("certificate"))).set(
                "ssl_policy",
                policy.unwrap_or("ELBSecurityPolicy-TLS13-1-2-2021-06"),
            );
        }
        stack.add(listener);
        targets.attribute("arn")
    };
    let mut target_groups = vec![listen("tcp", "TCP", port)];
    target_groups.extend(certificate_port(balancer, port).map(|it| listen("tls", "TLS", it)));
    Balancer {
        zone_id: address.attribute("zone_id"),
        address,
        target_groups,
        has_ipv6,
    }
}

fn bastion(stack: &mut Stack, cloud: &Cloud, is_public: bool, port: u16) -> Balancer {
    let subnets = balancer_subnets(cloud, is_public).into_iter();
    let bastions = (cloud.groups.values()).filter(|it| it.kind == GroupKind::Bastion);
    let group = bastions.map(|it| Party::of_group(cloud, it).id()).take(1);
    let address = stack.add(
        frame(cloud, "aws_lb", "bastion", is_public)
            .set("load_balancer_type", "network")
            .set("subnets", Expr::list(subnets.map(|it| subnet_id(&it.name))))
            .set("security_groups", Expr::list(group))
            .set("enable_cross_zone_load_balancing", true),
    );
    let targets = stack.add(target_group(cloud, "bastion", "TCP", port));
    let name = format!("bastion.{}", cloud.name);
    stack.add(listener(&name, &address, "TCP", port, &targets));
    Balancer {
        zone_id: address.attribute("zone_id"),
        address,
        target_groups: vec![targets.attribute("arn")],
        has_ipv6: false,
    }
}

fn target_group(cloud: &Cloud, prefix: &str, protocol: &str, port: u16) -> Block {
    // Another port takes another group, beside the old one until nothing names that. A group that
    // exists under another name is no reason to close the port.
    let lifecycle = Block::new("lifecycle")
        .set("create_before_destroy", true)
        .set("ignore_changes", [Expr::code("name")]);
    let usual = names::balancer(cloud, prefix);
    let name = match port {
        22 | 443 => usual.clone(),
        _ => names::balancer(cloud, &format!("{prefix}-{port}")),
    };
    owned(cloud, "aws_lb_target_group", &usual)
        .set("name", name)
        .set("vpc_id", network_id())
        .set("protocol", protocol)
        .set("port", port)
        .set("deregistration_delay", 30)
        .set("connection_termination", true)
        .block(health_check().set("protocol", "TCP"))
        .block(lifecycle)
}

fn listener(name: &str, balancer: &Address, protocol: &str, port: u16, to: &Address) -> Block {
    let forward = Block::new("default_action").set("type", "forward");
    resource("aws_lb_listener", name)
        .set("load_balancer_arn", balancer.attribute("arn"))
        .set("protocol", protocol)
        .set("port", port)
        .block(forward.set("target_group_arn", to.attribute("arn")))
}
