//! What a group's machine needs before it can pull: its pool's key, and on a stock image the agent.

use anyhow::{Context, Result};
use kbuild_agent::cloud::SecretStore;
use kbuild_agent::pull::PoolKey;
use kbuild_cache::bucket::Options;
use kbuild_store::download::Sha256;

use super::{Comparison, Fleet};
use crate::cluster::{Bootstrap, Pool};
use crate::plan::PoolGoal;
use crate::pull::key_way::KeyWay;
use crate::pull::{self};
use crate::secrets::Editor;
use crate::{artifact, lock};

impl Fleet<'_> {
    /// Writes only what is missing or differs, and says what that was.
    pub fn prepare_launches(&self, comparison: &Comparison) -> Result<Vec<String>> {
        let (mut written, mut skipped) = (Vec::new(), Vec::new());
        let pools = comparison.pools.iter().zip(&comparison.plan.pools);
        for (goal, _) in pools.filter(|(_, plan)| plan.error.is_none()) {
            let of_pool = || format!("pool {}", goal.name);
            match KeyWay::of(self.cluster, goal.pool) {
                KeyWay::Stored(store) if self.places.reaches_cloud => {
                    written.extend(self.store_key(goal, &store).with_context(of_pool)?);
                }
                KeyWay::Stored(_) => skipped.push(goal.name.as_str()),
                KeyWay::UserData | KeyWay::Brought => {}
            }
            written.extend(self.upload_agent(goal.pool).with_context(of_pool)?);
        }
        if !skipped.is_empty() {
            self.progress.warn(&format!(
                "with --offline no key goes to the cloud's secret store; new machines of {} wait \
                 until theirs is there",
                skipped.join(", ")
            ));
        }
        Ok(written)
    }

    fn store_key(&self, goal: &PoolGoal, store: &SecretStore) -> Result<Option<String>> {
        let options = Options::from_environment();
        let held = store.read(&options)?.unwrap_or_default();
        // A key alone is known by its public half, which takes no age key.
        let public = PoolKey::parse(&held).and_then(|key| key.status_key());
        let has_credentials =
            (goal.pool.pulling.as_ref()).is_some_and(|it| it.store_credentials.is_some());
        if !has_credentials && public.is_ok_and(|key| Some(key.public()) == goal.status_key) {
            return Ok(None);
        }
        let editor = Editor::open(self.places.access(self.cluster), self.progress)?;
        let value = artifact::stored_secret(goal.pool, &editor)?;
        drop(editor);
        if held.trim() == value.trim() {
            return Ok(None);
        }
        if let Some(permit) = self.gateway.remote.permit() {
            permit.check()?;
        }
        pull::write_secret(store, &value, &options)?;
        Ok(Some(format!("{}: its key is in {store}", goal.name)))
    }

    fn upload_agent(&self, pool: &Pool) -> Result<Option<String>> {
        let Some(own) = pool.bootstrap.as_ref().filter(|it| it.mirrors.is_empty()) else {
            return Ok(None);
        };
        let (shelf, pinned) = (self.shelf(pool)?, own.agent()?);
        let key = format!(
            "{}/{}",
            shelf.layout.objects(),
            Bootstrap::file_name(pinned)
        );
        let (_, bytes) = lock::agent_for_host(None, &self.places.dir, self.cluster, own.arch)?;
        anyhow::ensure!(
            Sha256::of(&bytes) == pinned,
            "the agent's two hashes in kbuild.lock disagree; run `kbuild lock --update agent`"
        );
        let listed = shelf.bucket.list(&shelf.layout.objects())?;
        if (listed.iter()).any(|it| it.key == key && it.size == bytes.len() as u64) {
            return Ok(None);
        }
        shelf.bucket.put(&key, bytes)?;
        Ok(Some(format!("{}: the agent is in its store", pool.name)))
    }
}
