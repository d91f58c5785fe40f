//! `[pull]`, and the keys that make a pool pull.

use std::path::Path;

use super::pools::PoolKeys;
use super::reader::{At, Field, FromField, Place, Table};
use super::settings::{Ranges, flaw_of, without_repeats};
use crate::cluster::{
    CacheUrl, Cidr, Count, Invalid, NamePattern, Pull, Pulling, Region, Role, SecretName, Span,
    StoreEndpoint,
};

const MOST_NODES: u32 = 100_000;

pub struct PullKeys<'d> {
    place: Place<'d>,
    has_url: bool,
    url: Option<At<'d, CacheUrl>>,
    endpoint: Option<At<'d, StoreEndpoint>>,
    region: Option<Region>,
    interval: Span,
}

impl<'d> PullKeys<'d> {
    pub fn read(table: &mut Table<'d>) -> Self {
        Self {
            place: table.place.clone(),
            has_url: table.has("url"),
            url: table.optional("url"),
            endpoint: table.optional("endpoint"),
            region: table.optional("region"),
            interval: table.or("interval", Span::seconds(60)),
        }
    }

    /// Nothing, unless the table is there or a pool pulls.
    pub fn finish(self, cache: Option<&CacheUrl>, pools: &[PoolKeys<'d>]) -> Option<Pull> {
        let first_pool = pools.iter().find_map(|pool| pool.pulling.as_ref());
        let needed_at = if self.place.is_default() {
            &first_pool?.place
        } else {
            &self.place
        };
        let url = if self.has_url {
            let At { value, place } = self.url?;
            if let Some(cause) = unfit(&value, first_pool.is_some()) {
                let remedy = "give an s3://, gs:// or az:// URL, or a shared folder's whole path";
                place.refuse(cause, remedy);
            }
            value
        } else {
            let cause = match cache {
                Some(url) => unfit(url, first_pool.is_some())
                    .map(|cause| format!("`cache.url` cannot serve pull mode: {cause}")),
                None => Some("pull mode needs a store, and the spec names none".to_owned()),
            };
            if let Some(cause) = cause {
                let invalid = Invalid::new(cause, "add `url = \"s3://BUCKET\"` under `[pull]`");
                needed_at.refuse_for_want_of("pull.url", invalid);
            }
            cache?.clone()
        };
        if let Some(endpoint) = self.endpoint.as_ref().filter(|_| !url.contains("://")) {
            let cause = "a folder has no endpoint";
            (endpoint.place).refuse(cause, "remove it, or make `url` a bucket's");
        }
        Some(Pull {
            url,
            endpoint: self.endpoint.map(|endpoint| endpoint.value),
            region: self.region,
            interval: self.interval,
            trial_folder: None,
        })
    }
}

fn unfit(url: &CacheUrl, is_read_by_nodes: bool) -> Option<String> {
    if url.starts_with("oci://") {
        Some("a registry has no conditional writes".into())
    } else if is_read_by_nodes && !url.contains("://") && Path::new(url.as_str()).is_relative() {
        Some("nodes cannot find a relative path".into())
    } else {
        flaw_of(url)
    }
}

pub struct PullingKeys<'d> {
    /// Of the `count` key.
    place: Place<'d>,
    pub count: Option<Count>,
    names: Option<Vec<NamePattern>>,
    addresses: Option<Vec<At<'d, Cidr>>>,
    store_credentials: Option<SecretName>,
}

impl<'d> PullingKeys<'d> {
    /// Nothing, unless the pool has `count`. `role` is left out where any may pull.
    pub fn read(pool: &mut Table<'d>, role: Option<Role>) -> Option<Self> {
        let [count, names, addresses, credentials] =
            ["count", "names", "addresses", "store_credentials"].map(|key| pool.field(key));
        let Some(count) = count else {
            for field in [names, addresses, credentials].iter().flatten() {
                let invalid = Invalid::new(
                    format!("`{}` is for a pool that pulls", field.name),
                    "remove it, or put `count = { min = 1, max = 5 }` in place of `hosts`",
                );
                let key = format!("{}.count", pool.place.key());
                field.name_place.refuse_for_want_of(&key, invalid);
            }
            return None;
        };
        if let (true, Some(role @ (Role::ControlPlane | Role::Etcd))) =
            (is_alone(pool, &count), role)
        {
            let cause = format!("{role} hosts cannot join by themselves");
            let remedy =
                "list them in `hosts`, or add a platform's table, and `[cloud]` or `[machines]`";
            count.name_place.refuse(cause, remedy);
        }
        Some(Self {
            count: read_count(&count, |_| ()),
            place: count.name_place,
            names: names.and_then(filled),
            addresses: addresses.and_then(filled),
            store_credentials: credentials.and_then(|field| field.read()),
        })
    }

    /// For a pool whose machines a controller runs. kubeadm admits Nodes by rules of its own.
    pub fn of_managed(
        pool: &mut Table<'d>,
        count: Option<Count>,
        pulls: bool,
        is_kubeadm: bool,
    ) -> Option<Self> {
        let written = pool.field("count")?;
        is_alone(pool, &written);
        let mut read = |key, applies: bool| {
            let field = pool.field(key)?;
            if !applies {
                let cause = format!(
                    "`{key}` does nothing here, as these machines do not join or pull through kbuild"
                );
                field.name_place.refuse(cause, "remove it");
            }
            applies.then_some(field)
        };
        let keys = Self {
            place: written.name_place,
            count,
            names: read("names", pulls && !is_kubeadm).and_then(filled),
            addresses: read("addresses", pulls && !is_kubeadm).and_then(filled),
            store_credentials: read("store_credentials", pulls).and_then(|field| field.read()),
        };
        pulls.then_some(keys)
    }

    /// Nodes are admitted by their addresses, so a pool of workers has to say which.
    pub fn check(&self, role: Option<Role>, ranges: &Ranges) {
        if role == Some(Role::Worker) && self.addresses.is_none() && !ranges.has_nodes {
            let invalid = Invalid::new(
                "nothing says which addresses this pool's nodes may have",
                "add `addresses = [\"10.0.0.0/16\"]` to the pool, or `nodes` under `[network]`",
            );
            self.place.refuse_for_want_of("network.nodes", invalid);
        }
        for At { value, place } in self.addresses.iter().flatten() {
            if let Some(nodes) = &ranges.nodes {
                if !nodes.value.net().contains(&value.net()) {
                    let cause = format!("{value} is not inside the node range {}", nodes.value);
                    place.refuse(cause, format!("narrow it, or widen {}", nodes.place));
                }
                continue;
            }
            let mut others = ranges.pods.iter().chain(&ranges.services);
            let shared = others.find(|other| other.value.overlaps(*value));
            if let Some(other) = shared.filter(|_| role == Some(Role::Worker)) {
                let cause = format!(
                    "{value} overlaps {} of `{}`",
                    other.value,
                    other.place.key()
                );
                place.refuse(cause, "choose ranges that share no address");
            }
        }
    }

    pub fn finish(self, nodes: Option<Cidr>, is_in_place: bool) -> Option<Pulling> {
        let addresses = match self.addresses {
            Some(own) => own.into_iter().map(|range| range.value).collect(),
            None => Vec::from_iter(nodes),
        };
        Some(Pulling {
            count: self.count?,
            names: without_repeats(self.names.unwrap_or_else(|| vec![NamePattern::any()])),
            addresses: without_repeats(addresses),
            store_credentials: self.store_credentials,
            is_in_place,
        })
    }
}

fn filled<'d, T: FromField<'d>>(field: Field<'d>) -> Option<Vec<T>> {
    if field.value.as_array().is_some_and(|items| items.is_empty()) {
        let cause = "the list is empty, so no node would fit";
        field.place.refuse(cause, "add an item, or remove the key");
    }
    Some(field.read().unwrap_or_default())
}

/// Whether the pool has no `hosts` beside its `count`.
fn is_alone(pool: &Table, count: &Field) -> bool {
    let listing = ["hosts", "inventory"].into_iter().find(|it| pool.has(it));
    if let Some(key) = listing {
        let cause = format!("a pool has either `{key}` or `count`");
        (count.name_place).refuse(cause, "give the listed hosts a pool of their own");
    }
    listing.is_none()
}

/// A number, or a table whose other keys `more` reads.
pub fn read_count<'d>(field: &Field<'d>, more: impl FnOnce(&mut Table<'d>)) -> Option<Count> {
    if field.value.is_integer() {
        return node_count(field).map(|min| Count { min, max: min });
    }
    if !field.value.is_table() {
        return field.mismatch(
            "a number or a table",
            "write `3`, or `{ min = 1, max = 5 }`",
        );
    }
    let (min, max) = field.table(|table| {
        let mut number = |key, example| node_count(&table.required(key, example)?);
        let both = (number("min", "1"), number("max", "5"));
        more(table);
        both
    })?;
    let (min, max) = min.zip(max)?;
    if min > max {
        let cause = format!("`min` is {min}, more than `max`, which is {max}");
        return field.place.error(Invalid::new(cause, "raise `max`"));
    }
    Some(Count { min, max })
}

pub fn node_count(field: &Field) -> Option<u32> {
    let count = u32::try_from(field.read::<i128>()?).ok();
    count.filter(|count| *count <= MOST_NODES).or_else(|| {
        let form = format!("use 0 to {MOST_NODES}");
        (field.place).error(Invalid::not(field.as_written(), "a number of nodes", form))
    })
}
