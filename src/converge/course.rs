//! One pulling pool's way through a run: its release is uploaded and proposed, its nodes are given it
//! by the rollout machine, and then it is promoted.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use kbuild_agent::Origin;
use kbuild_agent::config::SecretRef;
use kbuild_agent::pull::{Image, NodeStatus, Release, SealedSecret};
use kbuild_cache::keys::{PublicKey, SigningKey};
use kbuild_store::Digest;
use time::OffsetDateTime;

use super::vault::Vault;
use super::{Comparison, Errand, Fleet};
use crate::cluster::Name;
use crate::plan::{Nodes, PoolGoal, PoolSurvey, Survey};
use crate::pull::{Move, Pen, Shelf, keys};
use crate::secrets::Editor;

pub struct Course<'a> {
    pub goal: &'a PoolGoal<'a>,
    /// As the run found it.
    pub found: &'a PoolSurvey,
    pub pen: Pen<'a>,
    pub release: Digest,
    pub attempt: u64,
    pub status_key: PublicKey,
    /// Some node holds the release's layers, and runs its image if it can.
    pub is_taken: AtomicBool,
    /// How many nodes have been given up on while none had taken it.
    pub unanswered: AtomicUsize,
}

impl Fleet<'_> {
    pub(super) fn deploy_key(&self) -> Result<SigningKey> {
        keys::deploy_key(&Editor::open(
            self.places.access(self.cluster),
            self.progress,
        )?)
    }

    /// Changes no node.
    pub(super) fn begin<'a>(
        &self,
        errand: Errand,
        goal: &'a PoolGoal,
        comparison: &'a Comparison,
        key: &'a SigningKey,
        checkout: &Origin,
    ) -> Result<Course<'a>> {
        let found = comparison
            .survey
            .pool(goal.name)
            .context("the store was not read")?;
        let keys = goal.voucher.clone().zip(goal.status_key);
        let (voucher, status_key) = keys.context("its keys are not issued")?;
        let shelf = self.shelf(goal.pool)?;
        let is_whole = |release: &Digest| {
            found
                .releases
                .get(release)
                .is_some_and(|one| !one.is_broken)
        };
        let mut plans = comparison.plan.hosts_and_pools();
        let has_failed = plans.any(|one| one.pool == *goal.name && one.failed_before.is_some());
        let retry = has_failed && !matches!(errand, Errand::Apply { retry: false, .. });
        // Only a node finds a pack damaged that has the right size.
        let doubts = matches!(errand, Errand::Apply { retry: true, .. });
        let image = self.upload_image(goal, &shelf, found, doubts)?;
        let has_image = |release: &Digest| {
            let stored = found.releases.get(release);
            goal.way_back.is_some() || stored.is_some_and(|one| one.release.image == image)
        };
        let release = match goal.release_to_give(found) {
            Some(release) if is_whole(&release) && has_image(&release) => release,
            // With the same origin, it is the same release.
            broken => {
                let stored = broken.and_then(|release| found.releases.get(&release));
                let origin = stored.map(|stored| stored.release.origin.clone());
                self.upload(
                    goal,
                    &shelf,
                    found,
                    image,
                    origin.unwrap_or_else(|| self.origin(goal, checkout)),
                )?
            }
        };
        let pen = Pen::new(shelf, key, voucher, found);
        pen.make([Move::Propose { release, retry }])?;
        let is_taken = found
            .nodes
            .values()
            .any(|node| found.held(node) == Some(goal.ids()) && !goal.image.is_due_on(node));
        Ok(Course {
            attempt: pen.written()?.pointer.attempt,
            is_taken: is_taken.into(),
            unanswered: 0.into(),
            goal,
            found,
            pen,
            release,
            status_key,
        })
    }

    /// Promotes at once for a control plane or etcd that has nothing to lose. Its machines need one
    /// another to start, and the other pools' need them, so none may wait for the rollout's end.
    pub(super) fn open_up(&self, course: &Course, comparison: &Comparison) -> Result<()> {
        let is_whole = comparison.selection.holds_pool(course.goal.name);
        match is_whole && course.goal.pool.is_pulling_server() && !course.found.is_begun() {
            true => self.promote(course, &comparison.survey, &BTreeSet::new()),
            false => Ok(()),
        }
    }

    /// The release goes last, so that it never names what is not there.
    fn upload(
        &self,
        goal: &PoolGoal,
        shelf: &Shelf,
        found: &PoolSurvey,
        image: Option<Image>,
        origin: Origin,
    ) -> Result<Digest> {
        let access = self.places.access(self.cluster);
        let key = keys::pool_key(&Editor::open(access, self.progress)?, goal.name)?;
        let (vault, layers) = (
            Vault::new(access, goal.layers(), self.progress),
            Vec::from_iter(goal.layers()),
        );
        let mut secrets = Vec::new();
        for (name, version) in BTreeSet::from_iter(
            goal.secrets()
                .map(|(name, version)| (name.as_str(), version.as_str())),
        ) {
            let secret = SecretRef {
                name: name.into(),
                version: version.into(),
            };
            let object =
                shelf.upload(key.seal(&secret, vault.value(&secret, &layers)?.expose())?)?;
            secrets.push(SealedSecret { secret, object });
        }
        for layer in layers {
            shelf.upload(layer.tarball.clone())?;
        }
        let release = Release {
            config: goal.config(),
            host_config: goal.host_config(),
            inputs: Some(shelf.upload(serde_json::to_vec(&goal.inputs())?)?),
            programs: self.upload_programs(goal.pool, shelf, found)?,
            image,
            secrets,
            origin,
        };
        shelf.upload(release.to_bytes()?)
    }

    /// Call it once every node that could be changed has been. `gone` are those that did not answer.
    pub(super) fn promote(
        &self,
        course: &Course,
        survey: &Survey,
        gone: &BTreeSet<Name>,
    ) -> Result<()> {
        let Course {
            goal,
            found,
            pen,
            release,
            ..
        } = course;
        let now = OffsetDateTime::now_utc();
        let is_alive = |name: &Name| survey.has_live_node(name, now);
        let serves = |node: &NodeStatus| {
            found.held(node).is_some() && !found.is_outside(goal.pool, node, survey)
        };
        let had_nodes = found.nodes.values().any(serves) || found.silent.iter().any(is_alive);
        ensure!(
            !had_nodes || course.is_taken.load(Ordering::Relaxed),
            "none of its nodes answered, so the config is untried, and new nodes keep taking the old one; \
             `kbuild status` shows them"
        );
        let before = found.stable().filter(|it| found.releases.contains_key(it));
        pen.make([Move::Promote {
            release: *release,
            remembers: goal.way_back.is_none() && before.is_some() && !goal.is(before, found),
        }])?;

        let written = pen.written()?;
        let pruned = (written.version.iter())
            .try_for_each(|version| pen.shelf.prune(&written.pointer, version));
        // An old status is all that ties a running kubelet to its pool.
        let is_known = !goal.pool.has_nodes() || !matches!(survey.nodes, Nodes::Unknown(_));
        let is_gone =
            |name: &Name, is_old| gone.contains(name) || (is_old && is_known && !is_alive(name));
        if let Err(error) = pruned.and(pen.shelf.forget(is_gone)) {
            (self.progress).warn(&format!(
                "pool {} is changed, but its part of the store was not cleared out: {error:#}",
                goal.name
            ));
        }
        Ok(())
    }
}
