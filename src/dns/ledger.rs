//! Which records kbuild made for a cluster, kept in the zone.
//!
//! ```text
//! 1.demo._kbuild.demo.example.com. TXT "kbuild-dns=1"
//! 1.demo._kbuild.demo.example.com. TXT "cp-1.demo.example.com" "192.0.2.10"
//! ```
//!
//! Pages are numbered from 1 with no gap, so plain queries find them all. A record and its line
//! change in one transaction.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

use super::wanted::{Addresses, Wanted};
use super::{Found, Kind, Server, Set, Value};
use crate::cluster::{DnsName, is_within};

const FORMAT: &str = "kbuild-dns=";
const VERSION: &str = "1";
/// Few enough for one message to change them all, and for servers' limits on a record set.
pub const NAMES_PER_PAGE: usize = 20;

#[derive(Clone, Default)]
pub struct Page {
    /// As the zone has it.
    pub held: Set,
    pub owned: BTreeMap<String, Addresses>,
}

pub fn page_name(wanted: &Wanted, index: usize) -> String {
    format!("{}.{}", index + 1, wanted.ledger)
}

pub fn read(server: &mut dyn Server, wanted: &Wanted) -> Result<Vec<Page>> {
    let mut pages = Vec::new();
    loop {
        let name = page_name(wanted, pages.len());
        let found = server.read(&name, Kind::Txt)?;
        match found.set.values.iter().find_map(version) {
            Some(VERSION) => {}
            Some(other) => bail!("{name} is in format {other:?}; upgrade kbuild"),
            None if found == Found::default() => return Ok(pages),
            None if server.is_from_wildcard(&name, Kind::Txt, &found)? => return Ok(pages),
            None => bail!("{name} holds records that kbuild did not make; remove them"),
        }
        let lines = found.set.values.iter().filter(|it| version(it).is_none());
        let owned: Option<_> = lines.map(|it| line(it, &wanted.zone)).collect();
        pages.push(Page {
            owned: owned.with_context(|| {
                format!("{name} holds a TXT record that kbuild did not make; remove it")
            })?,
            held: found.set,
        });
    }
}

fn version(value: &Value) -> Option<&str> {
    match value {
        Value::Text(words) => words.first()?.strip_prefix(FORMAT),
        Value::Ip(_) => None,
    }
}

fn line(value: &Value, zone: &str) -> Option<(String, Addresses)> {
    let Value::Text(words) = value else {
        return None;
    };
    let (name, addresses) = words.split_first()?;
    let name = (name.parse::<DnsName>().ok()).filter(|it| is_within(it, zone))?;
    let addresses: Option<_> = addresses.iter().map(|it| it.parse().ok()).collect();
    Some((name.to_string(), addresses?))
}

impl Page {
    /// As the zone is to have it.
    pub fn to_set(&self, ttl: u32) -> Set {
        let lines = self.owned.iter().map(|(name, addresses)| {
            let addresses = addresses.iter().map(ToString::to_string);
            Value::Text([name.clone()].into_iter().chain(addresses).collect())
        });
        let head = Value::Text(vec![format!("{FORMAT}{VERSION}")]);
        Set::new(ttl, lines.chain([head]))
    }
}
