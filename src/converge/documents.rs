//! What `reapply` writes for others to read: the issuer's documents, and the completed spec.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kbuild_cache::bucket::{self, Bucket, Location, Options};

use super::{Comparison, Fleet};
use crate::issuer::{Held, MEDIA_TYPE, Publication, ServiceAccounts};
use crate::plan::Selection;
use crate::pull::open_bucket;
use crate::render::completed;
use crate::secrets::Secrets;

const LARGEST_DOCUMENT: u64 = 1 << 20;
const LARGEST_SPEC: u64 = 256 << 20;

impl Fleet<'_> {
    /// Contacts nothing yet.
    fn discovery_store(&self) -> Result<Option<Arc<dyn Bucket>>> {
        let own = ServiceAccounts::of(self.cluster);
        let Some((own, url)) = own.and_then(|own| Some((own, own.discovery_store.as_ref()?)))
        else {
            return Ok(None);
        };
        let location = match &own.trial_folder {
            Some(folder) => Location::Folder(folder.clone()),
            None => Location::parse(url, &self.places.dir)?,
        };
        let store = bucket::open(&location, &Options::from_environment())?;
        Ok(Some(self.guarded(store)))
    }

    pub(super) fn compare_documents(
        &self,
        secrets: &Secrets,
        selection: &Selection,
    ) -> Result<Publication> {
        let store = self.discovery_store()?;
        let Some(store) = store.filter(|_| selection.holds_issuer(self.cluster)) else {
            return Ok(Publication::default());
        };
        Publication::new(self.cluster, secrets, |document| {
            let Some(found) = store.get(document.path(), LARGEST_DOCUMENT)? else {
                return Ok(None);
            };
            Ok(Some(Held {
                bytes: found.bytes,
                media_type: store.media_type(document.path())?,
            }))
        })
    }

    /// Call it once the key is issued, and before any host changes.
    pub fn publish_documents(&self, comparison: &mut Comparison, force: bool) -> Result<()> {
        // After issuing, the store was read again.
        comparison.publication.check(force)?;
        let Publication { due, unread, .. } = &comparison.publication;
        let Some(store) = self.discovery_store()?.filter(|_| !due.is_empty()) else {
            return Ok(());
        };
        let secrets = self.secrets()?;
        let written = due.iter().try_for_each(|(document, _)| {
            let bytes = document.bytes(self.cluster, &secrets)?;
            let bytes = bytes.context("the service account key is not issued")?;
            store.put_document(document.path(), bytes, MEDIA_TYPE)
        });
        match written {
            // Only `--force` gets here. The store may run on the hosts that this run is to mend.
            Err(error) if unread.is_some() => {
                let is_due = |name: &str| due.iter().any(|(it, _)| it.name() == name);
                comparison.plan.others.retain(|other| !is_due(&other.name));
                let warning = format!("the issuer's documents are not published: {error:#}");
                comparison.plan.warnings.push(warning);
                Ok(())
            }
            written => {
                written.context("cannot publish the issuer's documents, so no host was changed")
            }
        }
    }

    /// Notes in the cluster's store what a run has brought the whole cluster to. Nothing depends on
    /// that, so a failure is only a warning.
    pub fn record_spec(&self) {
        if let Err(error) = self.write_spec() {
            (self.progress).warn(&format!("the completed spec is not recorded: {error:#}"));
        }
    }

    fn write_spec(&self) -> Result<()> {
        let Some(pull) = &self.cluster.pull else {
            return Ok(());
        };
        let store = self.guarded(open_bucket(pull, &self.places.dir)?);
        let version = concat!(env!("CARGO_PKG_VERSION"), "\n");
        for (name, bytes) in [
            ("completed-spec.json", completed::bytes(self.cluster)?),
            ("kbuild-version.txt", version.as_bytes().to_vec()),
        ] {
            let key = format!("clusters/{}/{name}", self.cluster.name);
            let held = store.get(&key, LARGEST_SPEC)?.map(|found| found.bytes);
            ensure!(
                !held.as_deref().is_some_and(completed::is_newer),
                "{key} is in a newer format; upgrade kbuild"
            );
            if held.as_ref() != Some(&bytes) {
                store.put(&key, bytes)?;
            }
        }
        Ok(())
    }
}
