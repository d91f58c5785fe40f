//! Setting aside the statuses that the spec or the API contradicts.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::IpAddr;

use kbuild_agent::pull::HEARTBEAT;
use time::OffsetDateTime;

use crate::cluster::{Cluster, Name};
use crate::kubernetes::seats;
use crate::plan::{NodeState, PoolSurvey, Survey};

impl PoolSurvey {
    /// A seat's address has one machine at a time, so all but the last to speak from it are gone.
    pub fn drop_predecessors<'a>(&mut self, seats: impl Iterator<Item = &'a IpAddr>) {
        for seat in seats {
            let mut there = Vec::from_iter(self.nodes.iter());
            there.retain(|(_, node)| node.addresses.contains(seat));
            there.sort_by_key(|(_, node)| Reverse(node.at));
            for name in Vec::from_iter(there.into_iter().skip(1).map(|(name, _)| name.clone())) {
                self.nodes.remove(&name);
                self.silent.insert(name);
            }
        }
    }
}

impl Survey {
    pub fn sift_pools(&mut self, cluster: &Cluster, now: OffsetDateTime) {
        let listed = BTreeSet::from_iter(cluster.listed().map(|(_, host, _)| &host.name));
        let interval = cluster.pull.as_ref().map(|pull| pull.interval.duration());
        let last_beat = now - HEARTBEAT - 2 * interval.unwrap_or_default();
        let last_beat = last_beat.unix_timestamp().try_into().unwrap_or(0);
        let mut pools = std::mem::take(&mut self.pools);
        for (pool, _) in cluster.pulling_pools() {
            let Some(Ok(found)) = pools.get_mut(&pool.name) else {
                continue;
            };
            found.drop_predecessors(seats::of(cluster, pool).values());
            // Believed, a status under another machine's name could have that machine drained.
            let is_borrowed = |name: &Name| {
                let is_foreign = |node: &NodeState| match node.pulling_pool() {
                    Some(home) => home != pool.name.as_str(),
                    None => pool.has_nodes(),
                };
                listed.contains(name) || self.node(name).is_some_and(is_foreign)
            };
            found.silent.retain(|name| !is_borrowed(name));
            for (name, _) in found.nodes.extract_if(.., |name, _| is_borrowed(name)) {
                let why = "its name is that of another pool's machine";
                found.untrusted.insert(name, why.into());
            }
            // With its Node deleted, one missing heartbeat says enough.
            let removed = (found.nodes).extract_if(.., |name, status| {
                status.at < last_beat && self.lacks_node(pool, name)
            });
            found.silent.extend(removed.map(|(name, _)| name));
        }
        self.pools = pools;
    }
}
