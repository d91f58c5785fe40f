//! What a server holds around a cluster's machines, and which of it is the cluster's.

use std::collections::{BTreeMap, BTreeSet};

use super::live::{Id, Live, Sort};
use super::resource::Unserved;
use crate::render::objects::CLUSTER_LABEL;

#[derive(Debug, Default)]
pub struct Inventory {
    pub cluster: String,
    /// Kinds that are needed, and could not be looked at.
    pub unserved: Vec<Unserved>,
    pub warnings: Vec<String>,
    /// UIDs that an earlier look found to be ours. What they made stays ours when they are gone.
    pub ancestors: BTreeSet<String>,
    all: BTreeMap<Id, Live>,
    by_uid: BTreeMap<String, Id>,
}

impl Inventory {
    pub fn new(cluster: &str) -> Self {
        Self {
            cluster: cluster.into(),
            ..Self::default()
        }
    }

    pub fn add(&mut self, live: Live) {
        self.by_uid.insert(live.uid().into(), live.id.clone());
        self.all.insert(live.id.clone(), live);
    }

    pub fn get(&self, id: &Id) -> Option<&Live> {
        self.all.get(id)
    }

    /// Other owners' too.
    pub fn all(&self) -> impl Iterator<Item = &Live> {
        self.all.values()
    }

    pub fn ours(&self) -> impl Iterator<Item = &Live> {
        self.all().filter(|live| self.is_ours(live))
    }

    pub fn maker(&self, live: &Live) -> Option<&Live> {
        self.get(self.by_uid.get(live.maker()?)?)
    }

    /// The group above a set or machine, or as near to that as is left. Anything else is its own.
    pub fn root<'a>(&'a self, live: &'a Live) -> &'a Live {
        let up = |live| self.maker(live).unwrap_or(live);
        up(up(live))
    }

    pub fn is_ours(&self, live: &Live) -> bool {
        let root = self.root(live);
        // Controllers copy labels to the Secrets that they make.
        let is_controlled = live.owners().iter().any(|it| it["controller"] == true);
        let is_copy = live.sort() == Sort::Data && is_controlled;
        !is_copy && (root.label(CLUSTER_LABEL) == Some(&self.cluster) || self.is_orphan(live))
    }

    /// Whether one of the ancestors, which is gone, made it.
    pub fn is_orphan(&self, live: &Live) -> bool {
        let maker = self.root(live).maker();
        maker.is_some_and(|uid| self.ancestors.contains(uid))
    }

    pub fn machines<'a>(&'a self, group: &'a Live) -> impl Iterator<Item = &'a Live> {
        let machines = self.all().filter(|live| live.sort() == Sort::Machine);
        machines.filter(|live| self.root(live).id == group.id)
    }

    pub fn sets<'a>(&'a self, group: &'a Live) -> impl Iterator<Item = &'a Live> {
        let sets = self.all().filter(|live| live.sort() == Sort::Set);
        sets.filter(|live| live.maker() == Some(group.uid()))
    }
}
