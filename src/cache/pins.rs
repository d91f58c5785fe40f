//! Notes what a cluster points at, so that `cache gc` leaves it.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use kbuild_cache::bucket::{Bucket, Location};
use kbuild_cache::shared::Pins;
use kbuild_store::Digest;

use crate::cluster::Cluster;
use crate::lock::Lock;
use crate::plan::{Answer, Survey};

/// The spec's images and the lock's inputs; a trial's images; and the images that nodes run.
pub const SPEC: &str = "spec";
pub const TRIAL: &str = "trial";
pub const NODES: &str = "nodes";

const LOCK: &str = "lock";

/// Where the local store keeps its pins.
pub fn in_store(store: &Path) -> Result<Arc<dyn Bucket>> {
    super::open(&Location::Folder(store.to_owned()))
}

/// Changes the local store's pins one run at a time, or one of two would undo the other's.
pub fn change_in_store(store: &Path, change: impl FnOnce(&dyn Bucket) -> Result<()>) -> Result<()> {
    let folder = store.join("pins");
    fs_err::create_dir_all(&folder)?;
    let _turn = crate::committed::take_turn(&folder)?;
    change(&*in_store(store)?)
}

/// `images` are steps' keys, by the images' names.
pub fn note_images(
    bucket: &dyn Bucket,
    topic: &str,
    cluster: &Cluster,
    lock: &Lock,
    images: &[(&str, Digest)],
) -> Result<()> {
    let inputs = lock.inputs()?.into_keys().collect();
    Pins::update(bucket, &cluster.name, topic, |pins| {
        pins.set(LOCK, inputs);
        for (name, key) in images {
            pins.advance(&format!("image/{name}"), &key.to_string());
        }
        // A trial may have an image that the spec has not.
        pins.keep_holders(|holder| {
            let image = holder.strip_prefix("image/");
            topic == TRIAL || image.is_none_or(|name| cluster.images.contains_key(name))
        });
    })
}

/// A node that was not asked, or did not answer, keeps its pins until it is known to have left.
pub fn note_nodes(bucket: &dyn Bucket, cluster: &Cluster, survey: &Survey) -> Result<()> {
    let listed = BTreeSet::from_iter(cluster.listed().map(|(_, host, _)| host.name.as_str()));
    let may_exist = |holder: &str| match holder.split_once('/') {
        None => listed.contains(holder),
        Some((pool, node)) => match survey.pools.get(pool) {
            Some(Ok(seen)) => {
                seen.nodes.contains_key(node)
                    || seen.untrusted.contains_key(node)
                    || seen.silent.contains(node)
            }
            _ => cluster.pools.contains_key(pool),
        },
    };
    let hosts = (survey.hosts.iter()).filter_map(|(name, answer)| match answer {
        Answer::Reached(reached) => Some((name.to_string(), &reached.status)),
        Answer::Failed(_) | Answer::Unreachable(_) => None,
    });
    let pulling = survey.pools.iter().flat_map(|(pool, seen)| {
        let nodes = seen.iter().flat_map(|seen| &seen.nodes);
        nodes.map(move |(name, status)| (format!("{pool}/{name}"), &status.agent))
    });
    Pins::update(bucket, &cluster.name, NODES, |pins| {
        for (holder, status) in hosts.chain(pulling) {
            if let Some(root_hash) = &status.root_hash {
                pins.advance(&holder, root_hash);
            }
        }
        pins.keep_holders(may_exist);
    })
}

#[cfg(test)]
mod tests {
    use kbuild_agent::Status;

    use super::*;
    use crate::plan::Reached;

    #[test]
    fn a_node_pins_its_image_and_the_one_before_until_it_leaves_the_spec() {
        let dir = tempfile::tempdir().unwrap();
        let store = in_store(dir.path()).unwrap();
        let see = |hosts: &str, root_hash: Option<&str>| {
            let spec =
                format!("cluster.name = 'a'\npools.p = {{ role = 'plain', hosts = {hosts} }}");
            let parsed = crate::spec::parse("", spec.as_bytes(), &|_: &Path| unreachable!());
            let answer = root_hash.map_or(Answer::Unreachable(String::new()), |hash| {
                let status = Status {
                    root_hash: Some(hash.into()),
                    ..Status::default()
                };
                let report = Err(String::new());
                Answer::Reached(Box::new(Reached { status, report }))
            });
            let survey = Survey {
                hosts: [("one".parse().unwrap(), answer)].into(),
                ..Survey::default()
            };
            note_nodes(&*store, &parsed.value.unwrap(), &survey).unwrap();
            Vec::from_iter(Pins::names(&*store, &[]).unwrap()).join(" ")
        };
        let one = "{ one = '192.0.2.1' }";
        let seen = [Some("a"), Some("b"), Some("b"), None, Some("c")].map(|hash| see(one, hash));
        assert_eq!(seen, ["a", "a b", "a b", "a b", "b c"]);
        assert_eq!(see("{ two = '192.0.2.2' }", None), "");
    }
}
