//! The records in the format of RFC 1035. Every name is whole, so no `$ORIGIN` matters.

use anyhow::{Result, ensure};

use super::Kind;
use super::wanted::Wanted;
use crate::cluster::{DnsName, is_within};

/// A secondary's refresh, retry and expiry, in seconds.
const TIMERS: &str = "3600 600 1209600";

pub fn records(wanted: &Wanted) -> String {
    let mut text = String::new();
    for (name, addresses) in &wanted.names {
        for &address in addresses {
            let (ttl, kind) = (wanted.ttl, Kind::of(address).name());
            text += &format!("{name}.\t{ttl}\tIN\t{kind}\t{address}\n");
        }
    }
    text
}

pub fn whole(wanted: &Wanted, name_servers: &[DnsName], serial: u32) -> Result<String> {
    let Wanted { zone, ttl, .. } = wanted;
    let mut servers = Vec::from_iter(name_servers.iter().map(|it| it.as_str()));
    if servers.is_empty() {
        servers.push("localhost");
    }
    let mut text = format!(
        "{zone}.\t{ttl}\tIN\tSOA\t{}. hostmaster.{zone}. {serial} {TIMERS} {ttl}\n",
        servers[0]
    );
    for server in servers {
        ensure!(
            !is_within(server, zone) || wanted.names.contains_key(server),
            "the name server {server} is inside the zone, and is no listed host, so it would have \
             no address; name another in `dns.name_servers`, or write the zone's head yourself \
             and $INCLUDE what --records-only prints"
        );
        text += &format!("{zone}.\t{ttl}\tIN\tNS\t{server}.\n");
    }
    Ok(text + &records(wanted))
}
