//! Changes to etcd's members, as causes of the hosts that they concern. So whatever shows, saves or
//! compares a plan has them too.

use kbuild_agent::Report;

use super::goal::Record;
use super::{HostPlan, Stack};
use crate::cluster::Cluster;
use crate::etcd::membership::Membership;
use crate::kubernetes::etcd_members;

/// The removal of a member that has left the spec concerns all that stay.
pub(super) fn add_causes(cluster: &Cluster, membership: &Membership, hosts: &mut [HostPlan]) {
    for change in &membership.changes {
        let names = match change.host() {
            Some(name) => vec![name.to_string()],
            None => Vec::from_iter(etcd_members(cluster).into_iter().map(|(name, _)| name)),
        };
        for host in hosts.iter_mut().filter(|host| host.error.is_none()) {
            if names.iter().any(|name| name == host.name.as_str()) {
                host.add_cause(change.cause());
            }
        }
    }
}

pub(super) fn warning(membership: &Membership) -> Option<String> {
    let why = membership.refusal.as_ref()?;
    Some(format!("etcd's members cannot be changed now: {why}"))
}

/// Why applying `goal` would start a member without the data that it has.
pub(super) fn leaves_data(goal: &Stack, report: &Report) -> Option<String> {
    const UNIT: &str = "/etc/systemd/system/etcd.service";
    let new = &goal.entry(UNIT)?.inputs;
    let record = Record::parse(&report.recorded_inputs)?;
    let old = &record.files.get(UNIT)?.inputs;
    ["data-dir", "wal-dir"].into_iter().find_map(|flag| {
        let [from, to] = [old, new].map(|all| all.get(flag).map_or("unset", |it| &it.value));
        (from != to).then(|| {
            format!(
                "etcd's {flag} would change from {from} to {to}, and the member would start empty, \
                 since kbuild moves no data; undo that edit (unless you have moved the data yourself)"
            )
        })
    })
}
