//! Names in DNS for a cluster of listed hosts. A `[cloud]`'s are Terraform's.
//!
//! [`wanted`] gives the records, and [`zone_file`] prints them. [`changes`] compares them with what
//! a [`Server`] holds, by the [`ledger`] that kbuild keeps in the zone.

pub mod changes;
mod ledger;
mod rfc2136;
mod route53;
pub mod wanted;
pub mod zone_file;

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;

pub use rfc2136::{Key, NameServer, wire};
pub use route53::Route53;

/// Of the changes among a plan's others.
pub const PLAN_NAME: &str = "dns";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    A,
    Aaaa,
    Txt,
}

impl Kind {
    pub fn of(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(_) => Self::A,
            IpAddr::V6(_) => Self::Aaaa,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::A => "A",
            Self::Aaaa => "AAAA",
            Self::Txt => "TXT",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Ip(IpAddr),
    Text(Vec<String>),
}

/// The records of one kind at one name. With no values there are none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Set {
    pub ttl: u32,
    pub values: BTreeSet<Value>,
}

impl Set {
    fn new(ttl: u32, values: impl IntoIterator<Item = Value>) -> Self {
        let values = BTreeSet::from_iter(values);
        let ttl = if values.is_empty() { 0 } else { ttl };
        Self { ttl, values }
    }

    fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.values.iter().filter_map(|value| match value {
            Value::Ip(ip) => Some(*ip),
            Value::Text(_) => None,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Found {
    pub set: Set,
    /// The name leads elsewhere, as a CNAME does.
    pub is_alias: bool,
}

/// Puts `new` in the place of `old`, which must be exactly what is there.
#[derive(Clone, Debug)]
pub struct Swap {
    pub name: String,
    pub kind: Kind,
    pub old: Set,
    pub new: Set,
}

/// What holds the zone. Names are in lower case, with no final dot.
pub trait Server {
    fn read(&mut self, name: &str, kind: Kind) -> Result<Found>;

    /// Whether what was read is only what any name there would give.
    fn is_from_wildcard(&mut self, _name: &str, _kind: Kind, _found: &Found) -> Result<bool> {
        Ok(false)
    }

    /// All or nothing.
    fn swap(&mut self, swaps: &[Swap]) -> Result<()>;

    /// Returns when the swaps so far are served.
    fn settle(&mut self) -> Result<()> {
        Ok(())
    }
}
