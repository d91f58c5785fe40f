//! The machines that a trial should have: the listed hosts, and some for each pool that pulls.

use anyhow::{Context, Result};
use kbuild_agent::pull::is_node_name;

use super::Machines;
use crate::cloud::Seat;
use crate::cluster::{Cluster, Host, Pool};

const MOST_NUMBER: usize = 1000;

pub struct Member<'a> {
    pub name: String,
    pub pool: &'a Pool,
    /// Absent for a machine that pulls.
    pub host: Option<&'a Host>,
    /// It then has the seat's name.
    pub seat: Option<&'a Seat>,
    /// What it calls itself, where that is not `name`.
    pub hostname: Option<String>,
    /// Whether it starts with an empty disk.
    pub is_empty: bool,
}

impl<'a> Member<'a> {
    /// The listed hosts, and those of the `former` machines whose pools still pull.
    pub fn all(cluster: &'a Cluster, former: &Machines) -> Vec<Self> {
        Self::with_empty(cluster, former, &[])
    }

    /// The hosts named in `empty` get empty disks, and are among them even if they do not count.
    pub fn with_empty(cluster: &'a Cluster, former: &Machines, empty: &[String]) -> Vec<Self> {
        let listed = cluster.listed().filter_map(|(pool, host, idle)| {
            let name = host.name.to_string();
            let was_empty = former.get(&name).is_some_and(|it| it.empty.is_some());
            let is_empty = !host.metal.macs.is_empty() && (was_empty || empty.contains(&name));
            (is_empty || idle.is_none()).then_some(Self {
                name,
                pool,
                host: Some(host),
                seat: None,
                hostname: None,
                is_empty,
            })
        });
        let mut all = Vec::from_iter(listed);
        for (name, machine) in former {
            let pool = machine.pool.as_deref().and_then(|it| cluster.pools.get(it));
            if let Some(pool) = pool.filter(|pool| pool.pulling.is_some())
                && all.iter().all(|other| other.name != *name)
            {
                all.push(Self {
                    name: name.clone(),
                    pool,
                    host: None,
                    seat: seats(cluster, pool).iter().find(|it| *it.name == **name),
                    hostname: machine.hostname.clone(),
                    is_empty: false,
                });
            }
        }
        all
    }

    /// Gives each pool that pulls its least number of machines.
    pub fn fill(cluster: &'a Cluster, all: &mut Vec<Self>) -> Result<()> {
        for (pool, pulling) in cluster.pulling_pools() {
            let has_seats = !seats(cluster, pool).is_empty();
            let counts =
                |one: &&Self| one.pool.name == pool.name && one.seat.is_some() == has_seats;
            for _ in all.iter().filter(counts).count()..pulling.count.min as usize {
                all.push(Self::next(cluster, pool, all)?);
            }
        }
        Ok(())
    }

    /// One more for a pool that pulls, with a name that fits the pool and none of `others` has.
    pub fn next(cluster: &'a Cluster, pool: &'a Pool, others: &[Self]) -> Result<Self> {
        let is_free = |name: &str| others.iter().all(|other| other.name != name);
        let new = |name, seat| Self {
            name,
            pool,
            host: None,
            seat,
            hostname: None,
            is_empty: false,
        };
        if let seats @ [_, ..] = seats(cluster, pool) {
            let seat = seats.iter().find(|seat| is_free(&seat.name));
            let seat = seat.with_context(|| {
                let pool = &pool.name;
                format!("each seat of pool {pool} has its machine; end one with `try remove` first")
            })?;
            return Ok(new(seat.name.to_string(), Some(seat)));
        }
        let patterns = pool.pulling.iter().flat_map(|pulling| &pulling.names);
        let mut names = patterns.flat_map(|pattern| {
            (1..MOST_NUMBER).map(|number| fitting(pattern, &pool.name, number))
        });
        let name = names.find(|name| is_node_name(name) && is_free(name));
        let key = format!("pools.{}.names", pool.name);
        let name = name.with_context(|| format!("no free name fits {key}; add a `*` to one"))?;
        Ok(new(name, None))
    }
}

fn seats<'a>(cluster: &'a Cluster, pool: &Pool) -> &'a [Seat] {
    cluster.group(&pool.name).map_or(&[], |group| &group.seats)
}

/// `number` goes in the last `*`, or else in the `?`s.
fn fitting(pattern: &str, pool: &str, number: usize) -> String {
    if pattern == "*" {
        return format!("{pool}-{number}");
    }
    if let Some((front, back)) = pattern.rsplit_once('*') {
        return format!("{front}{number}{back}").replace(['*', '?'], "0");
    }
    let mut digits = number.to_string();
    let filled = pattern.chars().rev().map(|character| match character {
        '?' => digits.pop().unwrap_or('0'),
        _ => character,
    });
    Vec::from_iter(filled).into_iter().rev().collect()
}

#[test]
fn a_name_fits_its_pattern() {
    let names = ["*", "ip-*-*.x", "w??z"].map(|pattern| fitting(pattern, "web", 7));
    assert_eq!(names, ["web-7", "ip-0-7.x", "w07z"]);
}
