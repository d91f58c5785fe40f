//! A pool's listed hosts: those in `hosts`, and then those of its `inventory`.

use std::fmt;

use super::config::Layer;
use super::metal::{self, MetalKeys, inventory};
use super::reader::{At, Field, Findings, Place, Table};
use super::recipes::Library;
use super::values;
use crate::cluster::{Address, Host, Invalid, Metal, Origin, Ssh};

/// In one spec: ten times what Kubernetes is made for.
pub const MOST_HOSTS: usize = 50_000;

pub struct HostKeys<'d> {
    /// Absent if its name or address was refused.
    pub host: Option<Host>,
    pub name: Spot<'d>,
    pub address: Spot<'d>,
    pub mac: Spot<'d>,
    pub bmc: Spot<'d>,
    pub metal: MetalKeys,
    pub layer: Option<Layer>,
}

impl HostKeys<'_> {
    pub fn is_spare(&self) -> bool {
        self.host.as_ref().is_some_and(|it| it.metal.spare)
    }
}

/// Where something is said of a host.
pub enum Spot<'d> {
    Key(Place<'d>),
    Cell(Origin),
}

impl Spot<'_> {
    pub fn refuse(&self, findings: &Findings, cause: String, remedy: impl Into<String>) {
        match self {
            Self::Key(place) => place.refuse(cause, remedy),
            Self::Cell(origin) => findings.refuse(origin, Invalid::new(cause, remedy)),
        }
    }
}

impl fmt::Display for Spot<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key(place) => place.fmt(f),
            Self::Cell(Origin { file, line, .. }) => write!(f, "line {line} of {file}"),
        }
    }
}

pub fn read<'d>(pool: &mut Table<'d>, ssh: &Ssh, library: &Library) -> Vec<HostKeys<'d>> {
    let (entries, inventory) = (pool.entries("hosts"), pool.field("inventory"));
    if library.hosts.get() > MOST_HOSTS {
        return Vec::new();
    }
    let mut hosts = Vec::from_iter(entries.iter().map(|it| host(it, ssh, library)));
    let listed = inventory.and_then(|it| inventory::read(&it, ssh.port, library));
    hosts.extend(listed.into_iter().flatten());
    library.hosts.set(library.hosts.get() + hosts.len());
    if library.hosts.get() > MOST_HOSTS {
        let cause = format!("with this pool the spec lists more than {MOST_HOSTS} hosts");
        pool.place.refuse(cause, "split the cluster");
        hosts.clear();
    }
    hosts
}

fn host<'d>(field: &Field<'d>, ssh: &Ssh, library: &Library) -> HostKeys<'d> {
    let name = field.read_name();
    let here = || Spot::Key(field.name_place.clone());
    let mut keys = HostKeys {
        host: None,
        name: here(),
        address: here(),
        mac: here(),
        bmc: here(),
        metal: MetalKeys::default(),
        layer: None,
    };
    let (mut port, mut metal) = (None, Metal::default());
    let in_table = |table: &mut Table<'d>| {
        let address = table.required("address", "\"192.0.2.10\"");
        port = table.field("port").and_then(values::port);
        if let Some(mac) = table.field("mac") {
            metal.macs = metal::macs(&mac).unwrap_or_default();
            keys.mac = Spot::Key(mac.place);
        }
        if let Some(bmc) = table.field("bmc") {
            metal.bmc = bmc.read();
            keys.bmc = Spot::Key(bmc.place);
        }
        metal.disk = table.optional("disk");
        metal.spare = table.or_default("spare");
        keys.metal = MetalKeys::read(table, library.files);
        let layer = Layer::read(format!("host {}", field.name), table, library);
        keys.layer = Some(layer).filter(|it| !it.is_empty());
        address
    };
    let address: Option<At<Address>> = match field.value.is_table() {
        true => field.table(in_table).flatten(),
        false => field.read(),
    };
    if let Some((name, At { value, place })) = name.zip(address) {
        keys.address = Spot::Key(place);
        keys.host = Some(Host {
            name,
            address: value,
            port: port.or(ssh.port),
            metal,
            config: None,
            layer: None,
        });
    }
    keys
}
