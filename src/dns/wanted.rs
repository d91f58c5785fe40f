//! The records that a spec calls for.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};

use crate::cluster::{Address, Cluster, Idle, Role, is_within};
use crate::kubernetes::etcd_members;

const DEFAULT_TTL: u32 = 300;
const LONGEST_NAME: usize = 253;

pub type Addresses = BTreeSet<IpAddr>;

#[derive(Clone, Debug)]
pub struct Wanted {
    pub zone: String,
    /// The name below which the ledger's pages lie.
    pub ledger: String,
    pub ttl: u32,
    /// No set is empty.
    pub names: BTreeMap<String, Addresses>,
    /// The host that each name is for. The API's is for none.
    pub hosts: BTreeMap<String, String>,
}

impl Wanted {
    pub fn of(cluster: &Cluster) -> Result<Self> {
        ensure!(
            cluster.cloud.is_none(),
            "the records of a `[cloud]` are Terraform's; see `kbuild render terraform`"
        );
        let zone = (cluster.dns.zone.as_ref())
            .context("the spec names no zone; add `zone = \"example.com\"` under `[dns]`")?;
        let settings = &cluster.dns.settings;
        let usual = || format!("{}.{zone}", cluster.name);
        let domain = (settings.domain.as_ref()).map_or_else(usual, ToString::to_string);
        let mut wanted = Self {
            zone: zone.to_string(),
            ledger: format!("{}._kbuild.{domain}", cluster.name),
            ttl: settings.ttl.unwrap_or(DEFAULT_TTL),
            names: BTreeMap::new(),
            hosts: BTreeMap::new(),
        };
        check_length(&format!("99999.{}", wanted.ledger))?;

        let listed = cluster.listed().filter(|it| it.2 != Some(Idle::Deleted));
        for (_, host, _) in listed {
            let name = format!("{}.{domain}", host.name);
            wanted.add_host(name, &host.name, &host.address)?;
        }
        for (member, address) in etcd_members(cluster) {
            wanted.add_host(format!("{member}.etcd.{domain}"), &member, &address)?;
        }
        let (name, addresses) = api(cluster, zone, &domain);
        if !addresses.is_empty() {
            check_length(&name)?;
            ensure!(
                wanted.names.get(&name).is_none_or(|it| *it == addresses),
                "{name} would name both the API and a host; rename the host, or give \
                 `cluster.endpoint` another name in the zone"
            );
            wanted.hosts.remove(&name);
            wanted.names.insert(name, addresses);
        }
        Ok(wanted)
    }

    /// A host that is listed by a DNS name has its record already.
    fn add_host(&mut self, name: String, host: &str, address: &Address) -> Result<()> {
        if let Some(ip) = address.ip() {
            check_length(&name)?;
            self.hosts.insert(name.clone(), host.to_owned());
            self.names.insert(name, [ip].into());
        }
        Ok(())
    }
}

fn check_length(name: &str) -> Result<()> {
    ensure!(
        name.len() <= LONGEST_NAME,
        "{name} is too long for DNS; set a shorter `dns.domain`"
    );
    Ok(())
}

fn api(cluster: &Cluster, zone: &str, domain: &str) -> (String, Addresses) {
    let kubernetes = cluster.kubernetes.as_ref();
    let endpoint = kubernetes.and_then(|it| it.endpoint.as_ref());
    let usual = format!("api.{domain}");
    let (name, fallback) = match endpoint.map(|it| &it.host) {
        Some(Address::Dns(name)) if is_within(name, zone) => {
            let servers = (cluster.hosts()).filter(|(pool, _)| pool.role == Role::ControlPlane);
            let servers = servers.filter_map(|(_, host)| host.address.ip());
            (name.to_string(), servers.collect())
        }
        Some(Address::Ip(ip)) => (usual, Addresses::from([*ip])),
        _ => (usual, Addresses::new()),
    };
    let floating = kubernetes.and_then(|it| it.floating_address);
    let addresses = match (&cluster.dns.settings.api_addresses, floating) {
        (Some(given), _) => given.iter().copied().collect(),
        (None, Some(floating)) => [floating].into(),
        (None, None) => fallback,
    };
    (name, addresses)
}
