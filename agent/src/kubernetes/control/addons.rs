//! Applies the addons directory when the daemon starts and when its files change. It does not
//! apply on a schedule: in a rollout, hosts with old and new files would undo each other.
//!
//! An object is pruned only if this host once applied it, kbuild created it, and every file now
//! reads and applies. The host's record is written before the objects, so a crash leaks none.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::discovery::{Discovery, Location};
use super::manifests::{self, Identity, MAX_FILE_BYTES, Manifest};
use crate::kubernetes::api::Api;
use crate::kubernetes::health::Health;
use crate::kubernetes::retry::Retry;
use crate::kubernetes::{ADDONS_DIR, Log, under};

pub const NOT_YET: &str = "the addons on disk have not been applied yet";
const RECORD_FILE: &str = "/var/lib/kubernetes/addons.json";
const RECORD_VERSION: u32 = 1;
/// On what kbuild created, as "true". A manifest that sets it to "false" keeps its object.
const PRUNE: &str = "kbuild/prune";
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// Config writes one file at a time, so an object that moves between two is briefly in neither.
const PRUNE_DELAY: Duration = Duration::from_secs(3);

/// Each file's inode and time of last change.
type Listing = BTreeMap<PathBuf, (u64, i64, i64)>;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    objects: BTreeSet<Identity>,
}

pub struct Addons<'a> {
    directory: PathBuf,
    record: PathBuf,
    api: &'a Api,
    log: Log<'a>,
    /// The files that the health report speaks of.
    reported: Mutex<Option<Listing>>,
}

impl<'a> Addons<'a> {
    pub fn new(root: &Path, api: &'a Api, log: Log<'a>) -> Self {
        Self {
            directory: under(root, ADDONS_DIR),
            record: under(root, RECORD_FILE),
            api,
            log,
            reported: Mutex::default(),
        }
    }

    pub fn unseen_change(&self) -> Option<String> {
        let reported = self.reported.lock().unwrap_or_else(PoisonError::into_inner);
        match self.list() {
            Ok(listing) => (reported.as_ref() != Some(&listing)).then(|| NOT_YET.into()),
            Err(error) => Some(format!("{error:#}")),
        }
    }

    pub fn run(&self, health: &Health) -> ! {
        loop {
            match self.list() {
                Ok(listing) => self.serve(&listing, health),
                Err(_) => std::thread::sleep(LOOK_EVERY),
            }
        }
    }

    /// Returns when the files change.
    fn serve(&self, listing: &Listing, health: &Health) {
        let mut retry = Retry::new("addons", self.log);
        let (manifests, unreadable) = read(listing);
        let mut applied = BTreeSet::new();
        loop {
            let outcome = self
                .apply_all(&manifests, unreadable.clone(), &mut applied)
                .and_then(|()| self.prune(listing, &applied));
            if self.changes_within(listing, Duration::ZERO) {
                return;
            }
            health.set(&outcome);
            *self.reported.lock().unwrap_or_else(PoisonError::into_inner) = Some(listing.clone());
            let pause = match &outcome {
                Ok(()) => {
                    (self.log)(&format!("addons: {} objects are applied", applied.len()));
                    Duration::MAX
                }
                Err(error) => retry.failed(error),
            };
            if self.changes_within(listing, pause) {
                return;
            }
        }
    }

    fn list(&self) -> Result<Listing> {
        let entries = match fs_err::read_dir(&self.directory) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Listing::new()),
            entries => entries?,
        };
        let mut listing = Listing::new();
        for entry in entries {
            let entry = entry?;
            if !entry.file_name().as_encoded_bytes().starts_with(b".") {
                let file = fs_err::metadata(entry.path())?;
                listing.insert(entry.path(), (file.ino(), file.ctime(), file.ctime_nsec()));
            }
        }
        Ok(listing)
    }

    fn changes_within(&self, listing: &Listing, time: Duration) -> bool {
        let started = Instant::now();
        while self.list().is_ok_and(|now| now == *listing) {
            match time.checked_sub(started.elapsed()) {
                Some(left) => std::thread::sleep(left.min(LOOK_EVERY)),
                None => return false,
            }
        }
        true
    }

    /// Applies what is not in `applied` yet, going on past failures.
    fn apply_all(
        &self,
        manifests: &[Manifest],
        mut problems: Vec<String>,
        applied: &mut BTreeSet<Identity>,
    ) -> Result<()> {
        // Says once, not per object, that the server is away. It also knows its CRDs from here on.
        let ready = self
            .api
            .fetch("/readyz/poststarthook/crd-informer-synced")?;
        ready.accepted().context("the API server is starting")?;
        let mut discovery = Discovery::new(self.api);
        let (mut places, mut pending) = (BTreeMap::new(), Vec::new());
        for manifest in manifests {
            let Manifest {
                place,
                identity,
                version,
                ..
            } = manifest;
            match discovery.locate(identity, version) {
                Ok(Some(location)) => match places.insert(location.identity.clone(), place) {
                    Some(other) => problems.push(format!("{place}: {identity} is also in {other}")),
                    None if applied.contains(&location.identity) => {}
                    None => pending.push((manifest, location)),
                },
                Ok(None) => problems.push(format!(
                    "{place}: the API has no kind {} in {}",
                    identity.kind, manifest.body["apiVersion"]
                )),
                Err(error) => problems.push(format!("{place}: {error:#}")),
            }
        }
        let mut recorded = self.recorded()?;
        if places.keys().any(|identity| !recorded.contains(identity)) {
            recorded.extend(places.into_keys());
            self.record(recorded)?;
        }
        for (manifest, location) in pending {
            match self.apply(manifest, &location) {
                Ok(()) => drop(applied.insert(location.identity)),
                Err(error) => problems.push(format!(
                    "{}: {}: {error:#}",
                    manifest.place, location.identity
                )),
            }
        }
        ensure!(problems.is_empty(), "{}", problems.join("\n"));
        Ok(())
    }

    fn apply(&self, manifest: &Manifest, location: &Location) -> Result<()> {
        let existing: Option<Value> = self.api.find(&location.path)?;
        let mut body = manifest.body.clone();
        if existing.as_ref().is_none_or(is_prunable) {
            let mark = &mut body["metadata"]["annotations"][PRUNE];
            if mark.is_null() {
                *mark = "true".into();
            }
        }
        let path = format!(
            "{}?fieldManager=kbuild&force=true&fieldValidation=Strict",
            location.path
        );
        let reply = self.api.send(
            Method::PATCH,
            &path,
            Some("application/apply-patch+yaml"),
            body.to_string(),
        )?;
        // These refusals may quote values.
        if location.identity.kind == "Secret" && [400, 422, 500].contains(&reply.status) {
            bail!(
                "the server answered {}; `kubectl apply --server-side --dry-run=server` on it says why",
                reply.status
            );
        }
        reply.accepted().map(drop)
    }

    fn prune(&self, listing: &Listing, applied: &BTreeSet<Identity>) -> Result<()> {
        let recorded = self.recorded()?;
        let leavers = leavers(&recorded, applied);
        if leavers.is_empty() {
            return Ok(());
        }
        ensure!(!self.changes_within(listing, PRUNE_DELAY), NOT_YET);
        let mut discovery = Discovery::new(self.api);
        for identity in leavers {
            self.delete(&mut discovery, identity)
                .with_context(|| format!("cannot prune {identity}"))?;
        }
        self.record(applied.clone())
    }

    fn delete(&self, discovery: &mut Discovery, identity: &Identity) -> Result<()> {
        let Some(Location { path, .. }) = discovery.locate_in_any_version(identity)? else {
            return Ok(());
        };
        let Some(object) = self.api.find(&path)?.filter(is_prunable) else {
            return Ok(());
        };
        let options = json!({ "propagationPolicy": "Background", "preconditions": { "uid": object["metadata"]["uid"] } });
        let reply = self.api.write(Method::DELETE, &path, &options)?;
        if reply.status != 404 {
            reply.accepted()?;
            (self.log)(&format!("addons: pruned {identity}"));
        }
        Ok(())
    }

    fn recorded(&self) -> Result<BTreeSet<Identity>> {
        let bytes = match fs_err::read(&self.record) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(BTreeSet::new()),
            bytes => bytes?,
        };
        let record: Record = crate::versioned::parse(RECORD_FILE, &bytes, RECORD_VERSION)?;
        Ok(record.objects)
    }

    fn record(&self, objects: BTreeSet<Identity>) -> Result<()> {
        let bytes = serde_json::to_vec(&Record {
            version: RECORD_VERSION,
            objects,
        })?;
        self.record
            .parent()
            .map(fs_err::create_dir_all)
            .transpose()?;
        Ok(kbuild_store::atomic::write(&self.record, &bytes, 0o644)?)
    }
}

/// The objects in the order to apply them, and what is wrong with the other files.
fn read(listing: &Listing) -> (Vec<Manifest>, Vec<String>) {
    let read_file = |path: &Path| {
        ensure!(path.is_file(), "{} is not a file", path.display());
        let mut bytes = Vec::new();
        fs_err::File::open(path)?
            .take(MAX_FILE_BYTES + 1)
            .read_to_end(&mut bytes)?;
        manifests::parse(
            &path.file_name().unwrap_or_default().to_string_lossy(),
            &bytes,
        )
    };
    let (mut manifests, mut problems) = (Vec::new(), Vec::new());
    for path in listing.keys() {
        match read_file(path) {
            Ok(more) => manifests.extend(more),
            Err(error) => problems.push(format!("{error:#}")),
        }
    }
    manifests.sort_by_key(|manifest| !holds_others(&manifest.identity));
    (manifests, problems)
}

fn is_prunable(object: &Value) -> bool {
    object["metadata"]["annotations"][PRUNE] == "true"
}

fn holds_data(identity: &Identity) -> bool {
    identity.group.is_empty() && identity.kind.starts_with("PersistentVolume")
}

fn holds_others(identity: &Identity) -> bool {
    matches!(
        (identity.group.as_str(), identity.kind.as_str()),
        ("", "Namespace") | ("apiextensions.k8s.io", "CustomResourceDefinition")
    )
}

/// What to delete. Never a Namespace or a CRD: with it would go all that users keep in it.
fn leavers<'a>(
    recorded: &'a BTreeSet<Identity>,
    wanted: &'a BTreeSet<Identity>,
) -> Vec<&'a Identity> {
    recorded
        .difference(wanted)
        .filter(|identity| !holds_others(identity) && !holds_data(identity))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_left_is_pruned_unless_it_holds_other_objects() {
        let object = |kind: &str, name: &str| Identity {
            group: String::new(),
            kind: kind.into(),
            namespace: None,
            name: name.into(),
        };
        let (kept, left) = (object("ConfigMap", "kept"), object("ConfigMap", "left"));
        let recorded = [kept.clone(), left.clone(), object("Namespace", "left")].into();
        let wanted = [kept, object("ConfigMap", "new")].into();
        assert_eq!(leavers(&recorded, &wanted), [&left]);
    }
}
