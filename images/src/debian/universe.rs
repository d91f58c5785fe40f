//! All the packages on offer, and which of them meet a relation, best first.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use super::{Package, Relation, Version};
use crate::Arch;

/// How willingly a version is taken. Within one standing the highest version wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Locked,
    Normal,
    NotAutomatic,
}

#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub package: &'a Package<'a>,
    pub standing: Standing,
}

/// A position in the list of candidates.
pub(super) type Id = usize;

pub(super) struct Universe<'a> {
    candidates: &'a [Candidate<'a>],
    arch: Arch,
    /// Each name's versions, best first. Of equal versions only the first is kept.
    versions: HashMap<&'a str, Vec<Id>>,
    providers: HashMap<&'a str, Vec<Id>>,
}

impl<'a> Universe<'a> {
    pub fn new(candidates: &'a [Candidate<'a>], arch: Arch) -> Self {
        let mut versions: HashMap<_, Vec<_>> = HashMap::with_capacity(candidates.len());
        for (id, candidate) in candidates.iter().enumerate() {
            versions.entry(candidate.package.name).or_default().push(id);
        }
        let version = |id: Id| Version(candidates[id].package.version);
        let mut providers: HashMap<_, Vec<_>> = HashMap::new();
        for ids in versions.values_mut() {
            if ids.len() > 1 {
                ids.sort_by_key(|&id| (candidates[id].standing, Reverse(version(id))));
                let mut seen = BTreeSet::new();
                ids.retain(|&id| seen.insert(version(id)));
            }
            for &id in &*ids {
                for provided in provided_by(candidates[id].package) {
                    providers.entry(provided.name).or_default().push(id);
                }
            }
        }
        Self {
            candidates,
            arch,
            versions,
            providers,
        }
    }

    pub fn package(&self, id: Id) -> &'a Package<'a> {
        self.candidates[id].package
    }

    pub fn versions(&self, name: &str) -> &[Id] {
        self.versions.get(name).map_or(&[], Vec::as_slice)
    }

    /// The names of the packages that every system has.
    pub fn essential(&self) -> impl Iterator<Item = &'a str> {
        let best = self.versions.values().map(|ids| &self.candidates[ids[0]]);
        best.filter(|best| best.package.essential && best.standing != Standing::NotAutomatic)
            .map(|best| best.package.name)
    }

    /// Every package that has this name or provides it, in any version.
    pub fn answering_to(&self, name: &str) -> impl Iterator<Item = Id> {
        let providers = self.providers.get(name).into_iter().flatten();
        let real = self.versions(name).iter().copied();
        real.chain(providers.copied())
    }

    /// The packages that meet one of `alternatives`, in the order in which apt would take them,
    /// but for locked ones, which come first. Older versions follow.
    pub fn options(&self, alternatives: &[Relation]) -> Vec<Id> {
        let mut ranked = Vec::new();
        for (position, relation) in alternatives.iter().enumerate() {
            for id in self.answering_to(relation.name) {
                let Candidate { package, standing } = self.candidates[id];
                let takes_any = package.multi_arch == "allowed";
                if !self.matches(package, relation)
                    || relation.qualifier == Some("any") && !takes_any
                {
                    continue;
                }
                let age = self.versions(package.name).iter().position(|&v| v == id);
                let is_virtual = package.name != relation.name;
                let weight = (!package.essential, priority_rank(package.priority));
                let choice = (position, is_virtual, weight, package.name);
                ranked.push(((standing, age, choice), id));
            }
        }
        ranked.sort_unstable();
        let mut seen = BTreeSet::new();
        let ids = ranked.into_iter().map(|(_, id)| id);
        ids.filter(|&id| seen.insert(id)).collect()
    }

    /// Whether `relation` speaks of `package`, by its own name or by one that it provides.
    pub fn matches(&self, package: &Package, relation: &Relation) -> bool {
        let is_ours = |arch| ["any", "native", self.arch.name()].contains(&arch);
        let by_name =
            package.name == relation.name && relation.admits(Some(Version(package.version)));
        relation.qualifier.is_none_or(is_ours)
            && (by_name
                || provided_by(package)
                    .any(|p| p.name == relation.name && relation.admits(p.version())))
    }
}

/// A malformed entry provides nothing, so that one odd package does not spoil an index.
pub(super) fn provided_by<'a>(
    package: &Package<'a>,
) -> impl Iterator<Item = Relation<'a>> + use<'a> {
    let entries = package.provides.split_terminator(',');
    entries.filter_map(|text| Relation::parse(text).ok())
}

fn priority_rank(priority: &str) -> usize {
    let order = ["required", "important", "standard", "optional"];
    let rank = order.iter().position(|name| *name == priority);
    rank.unwrap_or(order.len())
}
