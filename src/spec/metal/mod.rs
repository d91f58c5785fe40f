//! `[metal]`, which a pool and a host may have too, and which machines count.

mod csv;
pub mod inventory;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;

use super::Files;
use super::hosts::HostKeys;
use super::reader::{At, Field, Findings, FromField, Table, from_text};
use crate::cluster::{
    Address, BmcUrl, BondMode, Cidr, DiskChoice, DnsName, Invalid, Mac, Name, Pool, SecretName,
};
use crate::metal::record::Record;

from_text!(BmcUrl, BondMode, DiskChoice, Mac);

impl FromField<'_> for IpAddr {
    fn from_field(field: &Field) -> Option<Self> {
        let address: Address = field.read()?;
        let invalid = || Invalid::not(&address.to_string(), "an IP address", "give one");
        field.place.check(address.ip().ok_or_else(invalid))
    }
}

#[derive(Clone, Default)]
pub struct MetalKeys {
    disk: Option<DiskChoice>,
    subnet: Option<Cidr>,
    gateway: Option<IpAddr>,
    name_servers: Option<Vec<IpAddr>>,
    search: Option<Vec<DnsName>>,
    /// 0 takes an inherited one away.
    vlan: Option<u16>,
    mtu: Option<u16>,
    bond: Option<BondMode>,
    bmc_credentials: Option<SecretName>,
    bmc_certificates: Option<Arc<[u8]>>,
}

impl MetalKeys {
    /// Reads the table `metal` of `parent`.
    pub fn read(parent: &mut Table, files: &dyn Files) -> Self {
        parent.table("metal", |table| Self {
            disk: table.optional("disk"),
            subnet: table.optional("subnet"),
            gateway: table.optional("gateway"),
            name_servers: table.optional("name_servers"),
            search: table.optional("search"),
            vlan: number(table.optional("vlan"), "a VLAN", 0..=4094),
            mtu: number(table.optional("mtu"), "an MTU", 1280..=65535),
            bond: table.optional("bond"),
            bmc_credentials: table.optional("bmc_credentials"),
            bmc_certificates: (table.optional("bmc_certificates"))
                .and_then(|path| certificates(&path, files)),
        })
    }

    pub fn over(self, below: &Self) -> Self {
        let below = below.clone();
        Self {
            disk: self.disk.or(below.disk),
            subnet: self.subnet.or(below.subnet),
            gateway: self.gateway.or(below.gateway),
            name_servers: self.name_servers.or(below.name_servers),
            search: self.search.or(below.search),
            vlan: self.vlan.or(below.vlan),
            mtu: self.mtu.or(below.mtu),
            bond: self.bond.or(below.bond),
            bmc_credentials: self.bmc_credentials.or(below.bmc_credentials),
            bmc_certificates: self.bmc_certificates.or(below.bmc_certificates),
        }
    }

    /// Gives a host those of its pool's settings that it has a use for.
    pub fn complete(&self, host: &mut HostKeys, nodes: Option<Cidr>, findings: &Findings) {
        let keys = std::mem::take(&mut host.metal).over(self);
        let Some(whole) = &mut host.host else { return };
        let (ip, metal) = (whole.address.ip(), &mut whole.metal);
        if metal.bmc.is_some() {
            metal.bmc_credentials = keys.bmc_credentials;
            metal.bmc_certificates = keys.bmc_certificates;
        }
        if metal.macs.is_empty() {
            return;
        }
        let holds_it = |range: &Cidr| ip.is_some_and(|ip| range.contains(ip));
        metal.disk = metal.disk.take().or(keys.disk);
        metal.subnet = keys.subnet.or(nodes.filter(holds_it));
        metal.gateway = keys.gateway;
        metal.name_servers = keys.name_servers.unwrap_or_default();
        metal.search = keys.search.unwrap_or_default();
        metal.vlan = keys.vlan.filter(|id| *id != 0);
        metal.mtu = keys.mtu;
        metal.bond = (metal.macs.len() > 1).then(|| keys.bond.unwrap_or(BondMode::ActiveBackup));
        if let Some(flaw) = ip.and_then(|ip| misfit(ip, metal.subnet, metal.gateway)) {
            let remedy = "correct the address, or `subnet` or `gateway` in its `metal` table";
            host.address.refuse(findings, flaw, remedy);
        }
    }
}

fn misfit(ip: IpAddr, subnet: Option<Cidr>, gateway: Option<IpAddr>) -> Option<String> {
    if gateway == Some(ip) {
        return Some(format!("{ip} is the gateway's address"));
    }
    let subnet = subnet?;
    let net = subnet.net();
    if !subnet.contains(ip) {
        return Some(format!("{ip} is outside its subnet {subnet}"));
    }
    if ip.is_ipv4() && net.prefix_len() < 31 && [net.network(), net.broadcast()].contains(&ip) {
        return Some(format!("{ip} is the first or last address of {subnet}"));
    }
    let is_on_link = |it: &IpAddr| matches!(it, IpAddr::V6(it) if it.is_unicast_link_local());
    let far = gateway.filter(|it| !(subnet.contains(*it) || ip.is_ipv6() && is_on_link(it)))?;
    Some(format!(
        "the gateway {far} is outside {subnet}, the subnet of {ip}"
    ))
}

fn number(given: Option<At<i128>>, what: &str, range: RangeInclusive<u16>) -> Option<u16> {
    let At { value, place } = given?;
    let number = u16::try_from(value).ok().filter(|it| range.contains(it));
    let remedy = format!("use {} to {}", range.start(), range.end());
    place.check(number.ok_or_else(|| Invalid::not(&value.to_string(), what, remedy)))
}

fn certificates(path: &At<PathBuf>, files: &dyn Files) -> Option<Arc<[u8]>> {
    let bytes = path.place.check(files.read(&path.value))?;
    if !String::from_utf8_lossy(&bytes).contains("-----BEGIN CERTIFICATE-----") {
        let cause = format!("{:?} holds no certificate", path.value);
        return path.place.error(Invalid::new(cause, "save it as PEM"));
    }
    Some(bytes)
}

/// A host's `mac`: one, or a list.
pub fn macs(field: &Field) -> Option<Vec<Mac>> {
    match field.value.is_array() {
        true => field.read(),
        false => field.place.check(Mac::list(field.read()?)),
    }
}

/// Moves the machines that do not count out of their pools' hosts.
pub fn set_aside(pools: &mut BTreeMap<Name, Pool>, record: &Record) {
    for pool in pools.values_mut() {
        for (name, host) in std::mem::take(&mut pool.hosts) {
            match record.idle(&name, host.metal.spare) {
                Some(why) => _ = pool.idle.insert(name, (why, host)),
                None => _ = pool.hosts.insert(name, host),
            }
        }
    }
}
