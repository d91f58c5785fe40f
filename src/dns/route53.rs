//! A zone in Route 53, which is read once and as a whole.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kbuild_cache::bucket::Options;
use kbuild_publish::Session;
use kbuild_publish::aws::route53::{HostedZone, RecordSet};

use super::{Found, Kind, Server, Set, Swap, Value};
use crate::cluster::{Cluster, is_within};

pub struct Route53 {
    zone: HostedZone,
    sets: BTreeMap<String, Vec<RecordSet>>,
    /// The names below which other zones answer.
    delegated: Vec<String>,
    pending: Vec<String>,
}

impl Route53 {
    pub fn open(cluster: &Cluster, zone: &str) -> Result<Self> {
        let session = Session {
            owner: cluster.name.to_string(),
            options: Options::from_environment(),
            poll: Duration::from_secs(1),
            deadline: Duration::from_secs(300),
            progress: Arc::new(kbuild_store::Silent),
        };
        let dns = &cluster.dns;
        let apex = zone;
        let zone = HostedZone::find(zone, dns.zone_id.as_deref(), dns.private, session)?;
        let mut sets: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let mut delegated = Vec::new();
        for set in zone.record_sets()? {
            delegated.extend((set.kind == "NS" && set.name != apex).then(|| set.name.clone()));
            sets.entry(set.name.clone()).or_default().push(set);
        }
        Ok(Self {
            zone,
            sets,
            delegated,
            pending: Vec::new(),
        })
    }
}

impl Server for Route53 {
    fn read(&mut self, name: &str, kind: Kind) -> Result<Found> {
        if let Some(child) = self.delegated.iter().find(|it| is_within(name, it)) {
            bail!("{child} is delegated to a zone of its own; set `dns.zone` to that");
        }
        let mut found = Found::default();
        for set in self.sets.get(name).into_iter().flatten() {
            if set.kind == "CNAME" || set.kind == kind.name() && set.is_routed {
                found.is_alias = true;
            } else if set.kind == kind.name() {
                let values: Result<Vec<_>> = set.values.iter().map(|it| value(kind, it)).collect();
                found.set = Set::new(set.ttl, values?);
            }
        }
        Ok(found)
    }

    fn swap(&mut self, swaps: &[Swap]) -> Result<()> {
        let changed = || swaps.iter().filter(|it| it.old != it.new);
        let deleted = Vec::from_iter(changed().filter_map(|it| record_set(it, &it.old)));
        let created = Vec::from_iter(changed().filter_map(|it| record_set(it, &it.new)));
        if !deleted.is_empty() || !created.is_empty() {
            self.pending.push(self.zone.change(&deleted, &created)?);
        }
        Ok(())
    }

    fn settle(&mut self) -> Result<()> {
        (self.pending.drain(..)).try_for_each(|id| self.zone.await_change(&id))
    }
}

fn value(kind: Kind, text: &str) -> Result<Value> {
    if kind == Kind::Txt {
        let words = text.split_whitespace().map(|it| it.trim_matches('"'));
        return Ok(Value::Text(words.map(String::from).collect()));
    }
    let address = text.parse().map(Value::Ip);
    address.with_context(|| format!("Route 53 gave {text:?} as an address"))
}

fn record_set(swap: &Swap, set: &Set) -> Option<RecordSet> {
    let text = |value: &Value| match value {
        Value::Ip(ip) => ip.to_string(),
        Value::Text(words) => format!("\"{}\"", words.join("\" \"")),
    };
    (!set.values.is_empty()).then(|| RecordSet {
        name: swap.name.clone(),
        kind: swap.kind.name().to_owned(),
        ttl: set.ttl,
        values: set.values.iter().map(text).collect(),
        is_routed: false,
    })
}
