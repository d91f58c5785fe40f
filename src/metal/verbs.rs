//! What `kbuild machines` makes of a listed machine's record, and what the spec alone forbids. Pure.

use super::record::{Duty, Entry, Order, Record, Stage};
use crate::cluster::{Cluster, Host, Idle, Pool, Role};

#[derive(Clone, Copy)]
pub struct Listed<'a> {
    pub pool: &'a Pool,
    pub host: &'a Host,
    pub idle: Option<Idle>,
}

impl<'a> Listed<'a> {
    pub fn all(cluster: &'a Cluster) -> impl Iterator<Item = Self> {
        (cluster.listed()).map(|(pool, host, idle)| Self { pool, host, idle })
    }

    pub fn find(cluster: &'a Cluster, name: &str) -> Option<Self> {
        Self::all(cluster).find(|it| it.name().eq_ignore_ascii_case(name))
    }

    pub fn name(&self) -> &'a str {
        self.host.name.as_str()
    }

    /// Whether its pool runs the API or etcd.
    pub fn is_server(&self) -> bool {
        self.pool.runs_kubernetes() && matches!(self.pool.role, Role::ControlPlane | Role::Etcd)
    }

    pub fn check_installable(&self) -> Result<(), String> {
        let (name, pool) = (self.name(), &self.pool.name);
        let lack = match (self.host.metal.macs.is_empty(), &self.pool.image) {
            (true, _) => "it has no `mac`".to_owned(),
            (_, None) => format!("pool {pool} has no `image`"),
            _ => return Ok(()),
        };
        Err(format!("kbuild cannot install or wipe {name}, as {lack}"))
    }
}

/// Why the cluster cannot do without these machines, however healthy it is.
pub fn refusal(cluster: &Cluster, leaving: &[Listed]) -> Option<String> {
    let is_leaving = |it: &Listed| leaving.iter().any(|other| other.name() == it.name());
    let servers = Listed::all(cluster).filter(|it| it.idle.is_none() && it.is_server());
    let (going, staying): (Vec<_>, Vec<_>) = servers.partition(is_leaving);
    for (role, last) in [
        (Role::ControlPlane, "API server"),
        (Role::Etcd, "member of etcd"),
    ] {
        let has_one = |all: &[Listed]| all.iter().any(|it| it.pool.role == role);
        if has_one(&going) && !has_one(&staying) {
            return Some(format!(
                "the cluster would lose its last {last}; first list another host and run `kbuild \
                 reapply`, or bring in a spare with `kbuild machines restore`"
            ));
        }
    }
    let endpoint = cluster.kubernetes.as_ref()?.endpoint.as_ref()?;
    let holder = going.iter().find(|it| it.host.address == endpoint.host)?;
    Some(format!(
        "every node reaches the API at the address of {}; first give `cluster.endpoint` another, \
         and run `kbuild reapply`",
        holder.name()
    ))
}

pub fn cancel_order(entry: &mut Entry) {
    if entry.order.take().is_some() && entry.duty == Some(Duty::Returning) {
        entry.duty = Some(Duty::Deleted);
    }
}

/// Gives the spare that takes its place. Only a machine that counts gets one, so a repeat takes none.
pub fn detach<'a>(record: &mut Record, machine: Listed<'a>) -> Option<Listed<'a>> {
    let idle = |host: &Host| record.idle(&host.name, host.metal.spare);
    if idle(machine.host).is_some() {
        return None;
    }
    let hosts = machine.pool.idle.values().map(|(_, host)| host);
    let spares = hosts.filter(|host| idle(host) == Some(Idle::Spare));
    let spare = spares.min_by_key(|host| record.of(&host.name).stage != Some(Stage::Installed));
    let spare = spare.map(|host| Listed {
        host,
        idle: Some(Idle::Spare),
        ..machine
    });
    record.entry(machine.name()).duty = Some(Duty::Detached);
    spare.inspect(|spare| restore(record, *spare))
}

/// Before anything is taken from it, so that no rollout gives that back. A spare that is only to be
/// installed again stays one.
pub fn delete(record: &mut Record, machine: Listed, order: Option<Order>) {
    if (machine.idle, order) != (Some(Idle::Spare), Some(Order::Install)) {
        record.entry(machine.name()).duty = Some(Duty::Deleted);
    }
}

/// Once it is out of the cluster.
pub fn order_deleted(record: &mut Record, machine: Listed, order: Order) {
    let entry = record.entry(machine.name());
    if order == Order::Install && entry.duty == Some(Duty::Deleted) {
        entry.duty = Some(Duty::Returning);
    }
    if (order, entry.stage) != (Order::Wipe, Some(Stage::Wiped)) {
        entry.give(order, machine.host);
    }
}

/// It counts at once, or else when it has been installed.
pub fn restore(record: &mut Record, machine: Listed) {
    let entry = record.entry(machine.name());
    entry.order.take_if(|it| *it == Order::Wipe);
    if entry.stage == Some(Stage::Wiped) {
        entry.give(Order::Install, machine.host);
    }
    entry.duty = match machine.idle.is_some() && entry.order.is_some() {
        true => Some(Duty::Returning),
        false => machine.host.metal.spare.then_some(Duty::Serving),
    };
}
