//! `[dns]`.

use super::reader::{At, Table, from_text};
use crate::cloud::Dns;
use crate::cluster::{
    Cluster, DnsName, DnsSettings, ForeignName, Invalid, ServerAddress, Updates, is_within,
};
use crate::dns::wanted::Wanted;

from_text!(ServerAddress);

const LONGEST_TTL: u32 = 7 * 24 * 3600;

pub fn read(table: &mut Table) -> Dns {
    let zone: Option<DnsName> = table.optional("zone");
    let dns = Dns {
        zone_id: (table.optional::<ForeignName>("zone_id")).map(|it| it.to_string()),
        private: table.or_default("private"),
        settings: DnsSettings {
            domain: domain(table.optional("domain"), zone.as_ref()),
            ttl: table.optional("ttl").and_then(ttl),
            api_addresses: table.optional("api_addresses"),
            name_servers: table.or_default("name_servers"),
            updates: updates(table),
        },
        zone,
    };
    if !table.has("zone") && !dns.is_empty() {
        table.required::<&str>("zone", "\"example.com\"");
    }
    dns
}

fn domain(given: Option<At<DnsName>>, zone: Option<&DnsName>) -> Option<DnsName> {
    let At { value, place } = given?;
    if let Some(zone) = zone.filter(|zone| !is_within(&value, zone)) {
        place.refuse(
            format!("{value} is outside the zone {zone}"),
            "give the zone, or a name below it",
        );
    }
    Some(value)
}

fn ttl(At { value, place }: At<i128>) -> Option<u32> {
    let seconds = u32::try_from(value).ok().filter(|it| *it <= LONGEST_TTL);
    let remedy = format!("give 0 to {LONGEST_TTL} seconds");
    place.check(seconds.ok_or_else(|| Invalid::not(&value.to_string(), "a TTL", remedy)))
}

fn updates(table: &mut Table) -> Option<Updates> {
    let way: Option<At<&str>> = table.optional("updates");
    if way.as_ref().is_some_and(|it| it.value == "rfc2136") {
        let server = table.required("server", "\"192.0.2.53\"");
        let key = table.required("key", "\"tsig\"");
        return Some(Updates::Rfc2136 {
            server: server?,
            key: key?,
        });
    }
    let unused = ["server", "key"].map(|key| table.field(key));
    if let Some(At { value, place }) = way.as_ref().filter(|it| it.value != "route53") {
        let known = ["rfc2136", "route53"];
        return place.error(Invalid::unknown(value, "a way to update a zone", &known));
    }
    for field in unused.into_iter().flatten() {
        field.name_place.refuse(
            "this is only for updates by RFC 2136",
            "set `updates = \"rfc2136\"`, or remove it",
        );
    }
    way.map(|_| Updates::Route53)
}

pub fn check(spec: &Table, cluster: &Cluster) {
    if cluster.dns.settings == DnsSettings::default() {
        return;
    }
    let place = spec.nearest(&["dns".into()]);
    if cluster.cloud.is_some() {
        place.refuse(
            "the records of a `[cloud]` are Terraform's",
            "keep only `zone`, `zone_id` and `private` here",
        );
    } else if let Err(error) = Wanted::of(cluster) {
        let text = error.to_string();
        let (cause, remedy) = text.split_once("; ").unwrap_or((&text, "correct it"));
        place.refuse(cause, remedy);
    }
}
