//! Security groups, and their rules.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{owned, routes};
use crate::cloud::Cloud;
use crate::cloud::aws::rules::{self, ALL, Party, Traffic, of_kind};
use crate::cloud::aws::{DESCRIPTION, has_ipv6};
use crate::cloud::keys::is_prefix_list;
use crate::cluster::Cluster;
use crate::provider::Settings;
use crate::render::hcl::{Block, Expr};
use crate::render::terraform::{Address, Stack, hub, network_id, resource};

const KIND: &str = "aws_security_group";

impl Party {
    pub(super) fn id(&self) -> Expr {
        match self {
            Self::Made(name) => Address::of_resource(KIND, name).id(),
            Self::OfHub(name) => hub::security_group_id(name),
            Self::Gateway(zone) => routes::nat_range(zone),
            _ => self.name().into(),
        }
    }

    /// Its ID, and those of the `extra_security_groups` in `keys`.
    pub(super) fn with_extras(&self, keys: &Settings) -> Expr {
        let extras = keys.texts("extra_security_groups").into_iter();
        Expr::list([self.id()].into_iter().chain(extras.map(Expr::from)))
    }
}

pub(super) fn add(stack: &mut Stack, cluster: &Cluster, cloud: &Cloud) -> Result<()> {
    let machines = of_kind(cloud, |_| true);
    let balancer = (cloud.load_balancer.as_ref()).map(|it| Party::of_balancer(cloud, it));
    // One that exists has its own rules for the way out.
    for group in machines.iter().chain(&balancer) {
        let Party::Made(name) = group else { continue };
        stack.add(
            owned(cloud, KIND, name)
                .set("name", name)
                .set("description", DESCRIPTION)
                .set("vpc_id", network_id()),
        );
        let anywhere = ["0.0.0.0/0"].into_iter();
        for range in anywhere.chain(has_ipv6(cloud).then_some("::/0")) {
            let peer = Party::Outside(range.into());
            stack.add(rule("egress", group, &peer, ALL));
        }
    }
    let ids = machines.iter().map(|it| (it.name().to_owned(), it.id()));
    let ids = stack.local("security_group_ids", BTreeMap::from_iter(ids));
    stack.output("security_group_ids", ids);

    for (to, from, traffic) in &rules::ingress(cluster, cloud)? {
        stack.add(rule("ingress", to, from, *traffic));
    }
    Ok(())
}

fn rule(direction: &str, group: &Party, peer: &Party, Traffic(protocol, ports): Traffic) -> Block {
    let what = match (protocol, ports) {
        ("-1", _) => "all".to_owned(),
        (_, Some((first, last))) if first >= 0 => format!("{protocol}-{first}to{last}"),
        _ => protocol.to_owned(),
    };
    let attribute = match peer {
        Party::Outside(text) if is_prefix_list(text) => "prefix_list_id",
        Party::Outside(text) if text.contains(':') => "cidr_ipv6",
        Party::Outside(_) | Party::Gateway(_) => "cidr_ipv4",
        _ => "referenced_security_group_id",
    };
    let name = format!("{}_{what}_{}", group.name(), peer.name());
    resource(&format!("aws_vpc_security_group_{direction}_rule"), &name)
        .set("security_group_id", group.id())
        .set(attribute, peer.id())
        .set("ip_protocol", protocol)
        .maybe("from_port", ports.map(|it| it.0))
        .maybe("to_port", ports.map(|it| it.1))
}
