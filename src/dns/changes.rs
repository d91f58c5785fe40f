//! What a zone needs to hold the wanted records, and no others that kbuild made.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::Serialize;

use super::ledger::{self, NAMES_PER_PAGE, Page};
use super::wanted::{Addresses, Wanted};
use super::{Found, Kind, Server, Set, Swap, Value};
use crate::words::some_of;

#[derive(Default, Serialize)]
pub struct Changes {
    pub changes: Vec<Change>,
    /// Wanted names that hold records of somebody else's.
    pub conflicts: Vec<String>,
    #[serde(skip)]
    transactions: Vec<Vec<Swap>>,
}

#[derive(Serialize)]
pub struct Change {
    pub name: String,
    pub from: Addresses,
    pub to: Addresses,
}

impl Change {
    pub fn describe(&self) -> String {
        let list = |all: &Addresses| Vec::from_iter(all.iter().map(ToString::to_string)).join(" ");
        let (name, from, to) = (&self.name, list(&self.from), list(&self.to));
        match (from.is_empty(), to.is_empty()) {
            (true, true) => format!("forget {name}, whose records are gone"),
            (true, false) => format!("add {name} {to}"),
            (false, true) => format!("remove {name} {from}"),
            _ if from == to => format!("renew {name} {to}"),
            _ => format!("change {name} {from} → {to}"),
        }
    }
}

/// Between two versions of a spec.
pub fn between(old: Option<&Wanted>, new: &Wanted) -> Vec<Change> {
    let before = old.iter().flat_map(|old| old.names.keys());
    let names = BTreeSet::from_iter(before.chain(new.names.keys()));
    let changes = names.into_iter().map(|name| Change {
        name: name.clone(),
        from: (old.and_then(|old| old.names.get(name).cloned())).unwrap_or_default(),
        to: new.names.get(name).cloned().unwrap_or_default(),
    });
    let has_new_ttl = old.is_some_and(|old| old.ttl != new.ttl);
    (changes.filter(|it| it.from != it.to || has_new_ttl)).collect()
}

impl Changes {
    /// Only reads. Names for which `is_selected` is false stay as they are.
    pub fn find(
        server: &mut dyn Server,
        wanted: &Wanted,
        is_selected: &dyn Fn(&str) -> bool,
    ) -> Result<Self> {
        let mut pages = ledger::read(server, wanted)?;
        let mut page_of = BTreeMap::new();
        for (index, page) in pages.iter().enumerate() {
            page_of.extend(page.owned.keys().map(|name| (name.clone(), index)));
        }
        let names = BTreeSet::from_iter(page_of.keys().chain(wanted.names.keys()));
        let mut all = Self::default();
        let mut swaps_of: BTreeMap<usize, Vec<Swap>> = BTreeMap::new();
        for name in names.into_iter().filter(|name| is_selected(name)) {
            let index = page_of.get(name).copied();
            let owned = index.and_then(|index| pages[index].owned.get(name).cloned());
            let owned = owned.unwrap_or_default();
            let to = wanted.names.get(name).cloned().unwrap_or_default();
            let Some(swaps) = swaps_at(server, name, &owned, &to, wanted.ttl)? else {
                all.conflicts.push(name.clone());
                continue;
            };
            if !to.is_empty() && owned == to && swaps.iter().all(|it| it.old == it.new) {
                continue;
            }
            let index = index.unwrap_or_else(|| page_with_room(&mut pages));
            match to.is_empty() {
                true => pages[index].owned.remove(name),
                false => pages[index].owned.insert(name.clone(), to.clone()),
            };
            let held = swaps.iter().flat_map(|it| it.old.addresses());
            all.changes.push(Change {
                name: name.clone(),
                from: held.filter(|it| owned.contains(it)).collect(),
                to,
            });
            swaps_of.entry(index).or_default().extend(swaps);
        }
        all.transactions = transactions(wanted, pages, swaps_of);
        Ok(all)
    }

    pub fn lines(&self) -> Vec<String> {
        let conflicts = (self.conflicts.iter())
            .map(|name| format!("refused: {name} holds records that kbuild did not make"));
        (conflicts.chain(self.changes.iter().map(Change::describe))).collect()
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            self.conflicts.is_empty(),
            "kbuild did not make the records at {}, so it changed none; delete those, or choose \
             other names with `dns.domain`. To keep a record of your own for the API, set \
             `dns.api_addresses = []`",
            some_of(self.conflicts.iter().map(String::as_str), 8)
        );
        Ok(())
    }

    pub fn carry_out(&self, server: &mut dyn Server) -> Result<()> {
        self.check()?;
        for swaps in &self.transactions {
            server.swap(swaps)?;
        }
        server.settle()
    }
}

/// `None` if the name is wanted and is somebody else's. A swap that changes nothing is a guard.
fn swaps_at(
    server: &mut dyn Server,
    name: &str,
    owned: &Addresses,
    to: &Addresses,
    ttl: u32,
) -> Result<Option<Vec<Swap>>> {
    let mut swaps = Vec::new();
    for kind in [Kind::A, Kind::Aaaa] {
        let is_foreign =
            |it: &Found| it.is_alias || it.set.addresses().any(|it| !owned.contains(&it));
        let mut found = server.read(name, kind)?;
        if is_foreign(&found) && server.is_from_wildcard(name, kind, &found)? {
            found = Found::default();
        }
        let new = if to.is_empty() {
            let foreign = found.set.addresses().filter(|it| !owned.contains(it));
            Set::new(found.set.ttl, foreign.map(Value::Ip))
        } else if is_foreign(&found) {
            return Ok(None);
        } else {
            let own = to.iter().copied().filter(|it| Kind::of(*it) == kind);
            Set::new(ttl, own.map(Value::Ip))
        };
        if !to.is_empty() || new != found.set {
            swaps.push(Swap {
                name: name.to_owned(),
                kind,
                old: found.set,
                new,
            });
        }
    }
    Ok(Some(swaps))
}

fn page_with_room(pages: &mut Vec<Page>) -> usize {
    let found = pages.iter().position(|it| it.owned.len() < NAMES_PER_PAGE);
    found.unwrap_or_else(|| {
        pages.push(Page::default());
        pages.len() - 1
    })
}

/// One for each page that changes. Pages come from the first and go from the last, so that a run
/// that is cut short leaves no gap.
fn transactions(
    wanted: &Wanted,
    pages: Vec<Page>,
    mut swaps_of: BTreeMap<usize, Vec<Swap>>,
) -> Vec<Vec<Swap>> {
    let last = pages.iter().rposition(|it| !it.owned.is_empty());
    let (mut staying, mut going) = (Vec::new(), Vec::new());
    for (index, page) in pages.into_iter().enumerate() {
        let (list, new) = match Some(index) <= last {
            true if !swaps_of.contains_key(&index) => continue,
            true => (&mut staying, page.to_set(wanted.ttl)),
            false => (&mut going, Set::default()),
        };
        let mut swaps = swaps_of.remove(&index).unwrap_or_default();
        swaps.push(Swap {
            name: ledger::page_name(wanted, index),
            kind: Kind::Txt,
            old: page.held,
            new,
        });
        list.push(swaps);
    }
    staying.extend(going.into_iter().rev());
    staying
}
