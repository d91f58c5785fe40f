//! One pool's part of the store: reading it, adding to it and clearing it out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use kbuild_agent::config::MAX_TARBALL_BYTES;
use kbuild_agent::pull::{HEARTBEAT, Layout, NodeStatus, Pointer, Release};
use kbuild_cache::bucket::{Bucket, Listed, Version};
use kbuild_cache::keys::PublicKey;
use kbuild_store::{Blob, Digest, map_in_order};

use super::moves::named_releases;
use crate::cluster::{Bootstrap, Cluster, Name, Pool};
use crate::node::Layer;
use crate::plan::{PoolSurvey, Stored};

/// Of the releases that only nodes name, so that no status can make kbuild read without end.
const MOST_OTHER_RELEASES: usize = 16;

#[derive(Clone)]
pub struct Shelf {
    pub bucket: Arc<dyn Bucket>,
    pub layout: Layout,
    /// How often nodes look at the pointer.
    pub interval: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Which layers each release has.
    Names,
    /// Also what is in them, and whether all its objects are sound.
    Contents,
}

impl Shelf {
    /// Contacts nothing yet.
    pub fn open(cluster: &Cluster, pool: &Pool, spec_dir: &Path) -> Result<Self> {
        let pull = cluster.pull.as_ref().context("the spec has no [pull]")?;
        Ok(Self {
            bucket: super::open_bucket(pull, spec_dir)?,
            layout: Layout::new(&cluster.name, &pool.name),
            interval: pull.interval.duration(),
        })
    }

    /// The pointer alone. Without `root`, none is believed.
    pub fn read_pointer(&self, root: Option<PublicKey>) -> Result<PoolSurvey> {
        let mut found = PoolSurvey::default();
        if let Some(object) = self
            .bucket
            .get(&self.layout.pointer(), Pointer::MAX_BYTES)?
        {
            let root = root.context("the store has a pointer, but this checkout has no root key");
            match root.and_then(|root| Pointer::verify(&object.bytes, root, &self.layout)) {
                Ok(pointer) => found.pointer = Some(pointer),
                Err(error) => found.foreign = Some(format!("{error:#}")),
            }
            found.version = Some(object.version);
        }
        Ok(found)
    }

    /// Statuses that are old are listed, but not fetched.
    pub fn read_statuses(&self, key: Option<PublicKey>, found: &mut PoolSurvey) -> Result<()> {
        let (mut names, mut keys) = (Vec::new(), Vec::new());
        for (name, listed) in self.list_statuses()? {
            if self.is_old(listed.modified) {
                found.silent.insert(name);
            } else if listed.size > NodeStatus::MAX_BYTES {
                found
                    .untrusted
                    .insert(name, "the status is too large".into());
            } else {
                names.push(name);
                keys.push(listed.key);
            }
        }
        let objects = self.bucket.get_all(&keys, NodeStatus::MAX_BYTES);
        let objects = objects.into_iter().collect::<Result<Vec<_>>>()?;
        let present = names.into_iter().zip(objects);
        let present = Vec::from_iter(present.filter_map(|(name, object)| Some((name, object?))));
        let verified = map_in_order(&present, |(name, object)| {
            let key = key.context("this checkout has no key for the pool");
            anyhow::Ok(
                key.and_then(|key| NodeStatus::verify(&object.bytes, key, &self.layout, name)),
            )
        })?;
        for ((name, _), status) in present.into_iter().zip(verified) {
            match status {
                Ok(status) => _ = found.nodes.insert(name, status),
                Err(error) => _ = found.untrusted.insert(name, format!("{error:#}")),
            }
        }
        Ok(())
    }

    /// One node's status, if it is there, recent and believed.
    pub fn status(&self, key: PublicKey, node: &str) -> Result<Option<NodeStatus>> {
        let object = self
            .bucket
            .get(&self.layout.status(node), NodeStatus::MAX_BYTES)?;
        let object = object.filter(|one| !self.is_old(one.modified));
        Ok(object.and_then(|one| NodeStatus::verify(&one.bytes, key, &self.layout, node).ok()))
    }

    fn list_statuses(&self) -> Result<Vec<(Name, Listed)>> {
        let folder = self.layout.statuses();
        let named = |listed: Listed| {
            let name = listed.key.strip_prefix(&folder)?.strip_prefix('/')?;
            Some((Name::for_node(name)?, listed))
        };
        Ok(self
            .bucket
            .list(&folder)?
            .into_iter()
            .filter_map(named)
            .collect())
    }

    /// Three heartbeats are missing. The time is the store's, which no node's clock can upset.
    fn is_old(&self, written: SystemTime) -> bool {
        let age = SystemTime::now().duration_since(written);
        age.is_ok_and(|age| age > 3 * (HEARTBEAT + self.interval))
    }

    /// Those that a plan or a rollback can start from or lead to.
    pub fn read_releases(&self, depth: Depth, found: &mut PoolSurvey) -> Result<()> {
        let Some(pointer) = &found.pointer else {
            return Ok(());
        };
        let held = BTreeSet::from_iter(found.nodes.values().filter_map(|node| node.release));
        let mut wanted = named_releases(pointer);
        wanted.retain(|one| !pointer.earlier.contains(one));
        wanted.extend(pointer.earlier.last());
        let held = held.into_iter().take(MOST_OTHER_RELEASES).collect();
        for digest in wanted.union(&held) {
            match self.object(digest)?.as_deref().map(Release::parse) {
                Some(Ok(release)) => {
                    found.releases.insert(*digest, self.stored(release, depth)?);
                }
                Some(Err(error)) if wanted.contains(digest) => return Err(error),
                // A node may name any object, and must not keep its pool from being changed.
                Some(Err(_)) | None => {}
            }
        }
        Ok(())
    }

    fn release(&self, digest: &Digest) -> Result<Option<Release>> {
        self.object(digest)?
            .as_deref()
            .map(Release::parse)
            .transpose()
    }

    fn stored(&self, release: Release, depth: Depth) -> Result<Stored> {
        let wanted =
            BTreeSet::from_iter(release.small_objects().filter(|_| depth == Depth::Contents));
        let mut objects = BTreeMap::new();
        for digest in &wanted {
            objects.extend(self.object(digest)?.map(|bytes| (*digest, bytes)));
        }
        let layer = |digest: &Digest| Layer::unpack(objects.get(digest)?.clone()).ok();
        let layers = || match &release.host_config {
            Some(own) => Some((layer(&release.config)?.into(), Some(layer(own)?))),
            None => Some((layer(&release.config)?.into(), None)),
        };
        let inputs = release
            .inputs
            .and_then(|digest| serde_json::from_slice(objects.get(&digest)?).ok());
        let large = Vec::from_iter(release.large_objects());
        let lacks_large = depth == Depth::Contents && !self.holds(&large)?;
        Ok(Stored {
            inputs: inputs.unwrap_or_default(),
            layers: layers(),
            is_broken: objects.len() < wanted.len() || lacks_large,
            release,
        })
    }

    /// By their names and sizes, for objects too large to be read at each plan.
    pub fn holds(&self, objects: &[Blob]) -> Result<bool> {
        let sound = self.sound(objects.iter().copied(), false)?;
        Ok(objects.iter().all(|it| sound.contains(&it.digest)))
    }

    /// Those of `objects` that are there. Only with `reads` are their bytes checked.
    pub fn sound(
        &self,
        objects: impl Iterator<Item = Blob>,
        reads: bool,
    ) -> Result<BTreeSet<Digest>> {
        let objects = BTreeMap::from_iter(objects.map(|it| (it.digest, it.size)));
        let mut sound = BTreeSet::new();
        if objects.is_empty() {
            return Ok(sound);
        }
        let listed = self.bucket.list(&self.layout.objects())?;
        let sizes = BTreeMap::from_iter(listed.into_iter().map(|it| (it.key, it.size)));
        for (digest, size) in objects {
            let is_there = sizes.get(&self.layout.object(&digest)) == Some(&size);
            if is_there && (!reads || self.object(&digest)?.is_some()) {
                sound.insert(digest);
            }
        }
        Ok(sound)
    }

    /// A damaged object counts as absent.
    pub fn object(&self, digest: &Digest) -> Result<Option<Vec<u8>>> {
        let object = self
            .bucket
            .get(&self.layout.object(digest), MAX_TARBALL_BYTES)?;
        Ok((object.map(|object| object.bytes)).filter(|bytes| Digest::of(bytes) == *digest))
    }

    /// Writes even over an object that is there, which mends a damaged one.
    pub fn upload(&self, bytes: Vec<u8>) -> Result<Digest> {
        let digest = Digest::of(&bytes);
        self.bucket.put(&self.layout.object(&digest), bytes)?;
        Ok(digest)
    }

    /// Deletes the objects that `pointer` does not lead to, for as long as it is the one in the store.
    pub fn prune(&self, pointer: &Pointer, version: &Version) -> Result<()> {
        let mut needed = named_releases(pointer);
        for digest in needed.clone() {
            needed.extend(self.release(&digest)?.iter().flat_map(Release::objects));
        }
        let needed = BTreeSet::from_iter(needed.iter().map(|digest| self.layout.object(digest)));
        let mut objects = self.bucket.list(&self.layout.objects())?;
        // A launch template may name any of the agents, and no pointer knows which.
        let agents = format!("{}/{}", self.layout.objects(), Bootstrap::FILE_PREFIX);
        objects.retain(|object| !object.key.starts_with(&agents));
        for object in objects
            .iter()
            .filter(|object| !needed.contains(&object.key))
        {
            // Another run moves the pointer before it uploads.
            let now = self
                .bucket
                .get(&self.layout.pointer(), Pointer::MAX_BYTES)?;
            ensure!(
                now.is_some_and(|now| now.version == *version),
                "another run has moved the pointer"
            );
            self.bucket.delete(&object.key)?;
        }
        Ok(())
    }

    /// Deletes the statuses that `is_gone` picks, given each one's name and whether it is old. A node
    /// that is alive after all writes another.
    pub fn forget(&self, is_gone: impl Fn(&Name, bool) -> bool) -> Result<()> {
        let mut statuses = self.list_statuses()?;
        statuses.retain(|(name, listed)| is_gone(name, self.is_old(listed.modified)));
        map_in_order(&statuses, |(_, listed)| self.bucket.delete(&listed.key)).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use kbuild_cache::bucket::{self, Location, Options};

    use super::*;
    use crate::pull::moves::tests::{empty, key};

    /// Reads a pool whose one node has written `status`, as `edit` leaves it.
    fn read(edit: impl FnOnce(&Shelf, &mut NodeStatus)) -> Result<PoolSurvey> {
        let folder = tempfile::tempdir()?;
        let location = Location::Folder(folder.path().into());
        let shelf = Shelf {
            bucket: bucket::open(&location, &Options::from_environment())?,
            layout: Layout::new("demo", "web"),
            interval: Duration::from_secs(2),
        };
        let mut status = NodeStatus {
            cluster: "demo".into(),
            pool: "web".into(),
            name: "a".into(),
            ..NodeStatus::default()
        };
        edit(&shelf, &mut status);
        (shelf.bucket).put(&shelf.layout.status("a"), status.sign(&key())?)?;
        let mut found = PoolSurvey {
            pointer: Some(empty()),
            ..PoolSurvey::default()
        };
        shelf.read_statuses(Some(key().public()), &mut found)?;
        shelf.read_releases(Depth::Contents, &mut found)?;
        Ok(found)
    }

    #[test]
    fn a_node_that_names_a_layer_as_its_release_leaves_the_pool_readable() {
        let found = read(|shelf, status| status.release = shelf.upload(b"a layer".into()).ok());
        let found = found.unwrap();
        assert_eq!((found.nodes.len(), found.releases.len()), (1, 0));
    }
}
