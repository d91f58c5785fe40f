//! The machines that may be answered, as the spec lists them at one moment.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use anyhow::Result;

use super::policy::{self, Unanswered};
use crate::cluster::{Cluster, Host, Mac, Name, Pool};
use crate::metal::installer::Installer;
use crate::metal::record::{Order, Record};
use crate::plan::Selection;
use crate::remote::route::Hop;
use crate::remote::{Pinned, Places};

pub struct Roll {
    pub cluster: Cluster,
    pub places: Places,
    /// By their images' names.
    pub installers: BTreeMap<Name, Arc<Installer>>,
    /// Each MAC's pool and host.
    owners: BTreeMap<Mac, (Name, Name)>,
}

#[derive(Clone, Copy)]
pub struct Listed<'a> {
    pub pool: &'a Pool,
    pub host: &'a Host,
    pub installer: &'a Arc<Installer>,
}

impl Listed<'_> {
    pub fn ipv4(&self) -> Option<Ipv4Addr> {
        match self.host.address.ip()? {
            IpAddr::V4(ip) => Some(ip),
            IpAddr::V6(_) => None,
        }
    }
}

impl Roll {
    /// The selected machines that have a MAC and an image, with its name.
    pub fn installable<'a>(
        cluster: &'a Cluster,
        selection: &Selection,
    ) -> Vec<(&'a Pool, &'a Host, &'a Name)> {
        let all = cluster
            .listed()
            .filter_map(|(pool, host, _)| Some((pool, host, pool.image.as_ref()?)));
        all.filter(|(pool, host, _)| {
            !host.metal.macs.is_empty() && selection.holds(&pool.name, &host.name)
        })
        .collect()
    }

    pub fn new(
        cluster: Cluster,
        places: Places,
        selection: &Selection,
        installers: BTreeMap<Name, Arc<Installer>>,
    ) -> Self {
        let mut owners = BTreeMap::new();
        for (pool, host, _) in Self::installable(&cluster, selection) {
            owners.extend(
                host.metal
                    .macs
                    .iter()
                    .map(|mac| (*mac, (pool.name.clone(), host.name.clone()))),
            );
        }
        Self {
            cluster,
            places,
            installers,
            owners,
        }
    }

    pub fn find(&self, mac: Mac) -> Option<Listed<'_>> {
        let (pool, name) = self.owners.get(&mac)?;
        let pool = self.cluster.pools.get(pool)?;
        Some(Listed {
            pool,
            host: pool
                .hosts
                .get(name)
                .or_else(|| Some(&pool.idle.get(name)?.1))?,
            installer: self.installers.get(pool.image.as_ref()?)?,
        })
    }

    pub fn all(&self) -> impl Iterator<Item = Listed<'_>> {
        let is_first = |mac, one: &Listed| one.host.metal.macs.first() == Some(mac);
        (self.owners.keys()).filter_map(move |mac| self.find(*mac).filter(|one| is_first(mac, one)))
    }

    /// The name under which the host's key is pinned.
    pub(super) fn alias(&self, host: &Host) -> String {
        Hop::host(&self.cluster, host).alias
    }

    /// Tells what each machine is due for, by the record and the pins as they are now.
    pub fn dues(&self) -> Result<impl Fn(&Host) -> Result<Option<Order>, Unanswered>> {
        let record = Record::read(&self.places.record_dir)?;
        let pinned = Pinned::read(&self.places.known_hosts)?;
        Ok(move |host: &Host| self.due(&record, &pinned, host))
    }

    pub(super) fn due(
        &self,
        record: &Record,
        pinned: &Pinned,
        host: &Host,
    ) -> Result<Option<Order>, Unanswered> {
        let idle = record.idle(&host.name, host.metal.spare);
        let entry = record.of(&host.name);
        if entry.has_order_for_other_than(host) {
            return Err(Unanswered::OtherHardware);
        }
        policy::due(&entry, idle, pinned.has(&self.alias(host)))
    }
}
