//! What a new account has too little room for. AWS raises each on request, so none is an error.

use std::collections::BTreeMap;

use super::Found;
use crate::cloud::Cloud;
use crate::cloud::aws::rules::{self, Party};
use crate::cluster::Cluster;

/// Inbound, for each IP version.
const RULES_PER_GROUP: usize = 60;
const GROUPS_PER_INTERFACE: usize = 5;

pub(super) fn check(found: &mut Found, cluster: &Cluster, cloud: &Cloud) {
    for (name, count) in rule_counts(cluster, cloud) {
        found.warn_if(
            count > RULES_PER_GROUP,
            &["cloud"],
            &format!(
                "the security group {name} gets {count} rules, and AWS's usual quota is {RULES_PER_GROUP}"
            ),
            "list fewer ranges in `api_access`, `ssh_access`, `node_port_access` and `ingress`, \
             or have the quota raised",
        );
    }
    for group in cloud.groups.values() {
        let count = 1 + group.settings.texts("extra_security_groups").len();
        found.warn_if(
            count > GROUPS_PER_INTERFACE,
            &["pools", &group.pool, "aws", "extra_security_groups"],
            &format!(
                "its machines are in {count} security groups, and AWS's usual quota is {GROUPS_PER_INTERFACE}"
            ),
            "list fewer, or have the quota raised",
        );
    }
}

/// By security group, for the IP version that has more. A prefix list's size is not known here.
fn rule_counts(cluster: &Cluster, cloud: &Cloud) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::<_, (usize, usize)>::new();
    // What keeps the rules from being worked out is objected to elsewhere.
    for (to, from, _) in rules::ingress(cluster, cloud).unwrap_or_default() {
        let (ipv4, ipv6) = counts.entry(to.name().to_owned()).or_default();
        match from {
            Party::Outside(range) if range.contains(':') => *ipv6 += 1,
            Party::Outside(_) | Party::Gateway(_) => *ipv4 += 1,
            _ => (*ipv4, *ipv6) = (*ipv4 + 1, *ipv6 + 1),
        }
    }
    (counts.into_iter().map(|(name, it)| (name, it.0.max(it.1)))).collect()
}
