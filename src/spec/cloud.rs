//! `[cloud]`, and the platform's table of a pool that is one of the cloud's groups.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::keyed;
use super::reader::{At, Field, Table};
use crate::cloud::Etcd;
use crate::cloud::derive::{self, Written, WrittenEtcd};
use crate::cloud::keys::{self, Keys};
use crate::cluster::{Cluster, Invalid, Name, Platform, one_of};
use crate::provider::{Objection, Settings};

pub const DEFAULT_NODES: &str = "10.0.0.0/16";
const MOST_SUBNETS: usize = 200;

/// As much of `[cloud]` as was valid.
pub struct CloudKeys {
    is_written: bool,
    /// Absent where the table is, or where `platform` was refused.
    known: Option<(&'static Keys, Written)>,
    group_defaults: Map<String, Value>,
}

impl CloudKeys {
    pub fn read(table: &mut Table) -> Self {
        let mut cloud = Self {
            is_written: !table.place.is_default(),
            known: None,
            group_defaults: Map::new(),
        };
        let Some(keys) = cloud.is_written.then(|| platform(table)).flatten() else {
            // What the other keys mean depends on it.
            table.skip_rest();
            return cloud;
        };
        let own = table.table(keys.platform.name(), |table| {
            cloud.group_defaults = keyed::given(table, keys.group);
            keyed::whole(table, keys.own)
        });
        let subnets = table.entries("subnets");
        if let Some(field) = subnets.get(MOST_SUBNETS) {
            let cause = format!("a network has at most {MOST_SUBNETS} subnets");
            field.name_place.refuse(cause, "use fewer");
        }
        let subnet = |field: &Field| {
            let settings = field.table(|table| keyed::whole(table, keys.subnet));
            field
                .read_name::<Name>()
                .map(|it| it.to_string())
                .zip(settings)
        };
        let written = Written {
            platform: keys.platform,
            cloud: keyed::whole(table, keys.cloud),
            own,
            subnets: subnets.iter().filter_map(subnet).collect(),
            load_balancer: (table.field("load_balancer"))
                .and_then(|it| it.table(|table| keyed::whole(table, keys.load_balancer))),
            etcds: table.table("etcd", |table| {
                let of = |it: Etcd| Some((it, table.field(it.name())?.table(|it| etcd(it, keys))?));
                [Etcd::Main, Etcd::Events]
                    .into_iter()
                    .filter_map(of)
                    .collect()
            }),
            groups: BTreeMap::new(),
        };
        cloud.known = Some((keys, written));
        cloud
    }

    /// Whether a pool that has this platform's table is a group.
    pub fn runs(&self, pool: &Table, platform: Platform) -> bool {
        let is_its = |(keys, _): &(&Keys, _)| keys.platform == platform;
        self.is_written && pool.has("count") && self.known.as_ref().is_none_or(is_its)
    }

    pub fn region(&self) -> Option<&str> {
        self.known.as_ref()?.1.cloud.text("region")
    }

    /// Reads the cloud's keys of a group's platform table.
    pub fn group(&mut self, pool: Option<&Name>, table: &mut Table) {
        let Some((keys, written)) = &mut self.known else {
            return table.skip_rest();
        };
        let shared = format!("cloud.{}", keys.platform);
        let settings = keyed::over(table, keys.group, &self.group_defaults, &shared);
        written.groups.extend(pool.map(|it| (it.clone(), settings)));
    }

    /// Takes a cluster whose config is not merged yet.
    pub fn add_to(self, cluster: &mut Cluster, spec: &Table) {
        if let Some((_, written)) = self.known.filter(|_| spec.place.is_all_valid()) {
            show(
                spec,
                derive::add(cluster, &written).err().unwrap_or_default(),
            );
        }
    }
}

fn platform(table: &mut Table) -> Option<&'static Keys> {
    let At { value, place } = table.required::<At<&str>>("platform", "\"aws\"")?;
    let is_it = |keys: &&Keys| keys.platform.name().eq_ignore_ascii_case(value);
    keys::ALL.into_iter().find(is_it).or_else(|| {
        let known = one_of(&keys::ALL.map(|keys| keys.platform.name()));
        place.error(Invalid::not(
            value,
            "a cloud that kbuild renders",
            format!("use {known}"),
        ))
    })
}

fn etcd(table: &mut Table, keys: &'static Keys) -> WrittenEtcd {
    let disk = keyed::given(table, keys.volume);
    let machine = |field: &Field| {
        let own = field.table(|table| {
            let member = table.optional::<Name>("member").map(|it| it.to_string());
            (member, keyed::over(table, keys.volume, &disk, ""))
        });
        Some((field.name.to_owned(), own?))
    };
    WrittenEtcd {
        machines: table
            .entries("machines")
            .iter()
            .filter_map(machine)
            .collect(),
        disk: Settings::new(keys.volume, disk),
    }
}

/// The cloud's own rules, which take a spec that is valid in every other way.
pub fn check(spec: &Table, cluster: &Cluster) {
    if let Some(cloud) = &cluster.cloud {
        show(spec, derive::check(cluster, cloud));
    }
}

pub fn show(spec: &Table, objections: Vec<Objection>) {
    for objection in objections {
        let (place, Invalid { cause, remedy }) = (spec.nearest(&objection.key), objection.invalid);
        match objection.is_warning {
            true => place.warn(cause, remedy),
            false => place.refuse(cause, remedy),
        }
    }
}
