//! Asks the shared cache before a build or a download. Whatever goes wrong with the cache costs a
//! warning: the caller then finds the store as it was, and does the work itself.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use kbuild_cache::bucket::{Bucket, Location};
use kbuild_cache::shared::{Catalog, Damaged, Pins, Shared, Trust};
use kbuild_images::image::Request;
use kbuild_store::{Blob, Digest, Graph, Notary, Record};
use rayon::prelude::*;

use super::pins;
use crate::lock::Input;

/// How much of an image a command needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Want {
    Id,
    Objects,
    File,
}

enum Link {
    None,
    Unopened(Location),
    Open(Arc<dyn Bucket>, Option<Catalog>),
}

pub struct Supply<'a> {
    graph: &'a Graph,
    trust: &'a Trust,
    /// For messages.
    name: String,
    remedy: &'static str,
    link: Mutex<Link>,
    /// The cluster whose last push explains a miss. That costs requests, so it is asked for.
    explained_by: Option<&'a str>,
}

impl<'a> Supply<'a> {
    pub fn new(
        graph: &'a Graph,
        trust: &'a Trust,
        location: Option<Location>,
        explained_by: Option<&'a str>,
    ) -> Self {
        Self {
            graph,
            trust,
            name: (location.as_ref()).map_or_else(String::new, |at| format!("the cache at {at}")),
            remedy: "`kbuild cache push` from here mends that",
            link: location.map_or(Link::None, Link::Unopened).into(),
            explained_by,
        }
    }

    pub fn of_bundle(graph: &'a Graph, trust: &'a Trust, bundle: Arc<dyn Bucket>) -> Self {
        Self {
            name: "the bundle".into(),
            remedy: "another copy may be whole",
            link: Link::Open(bundle, None).into(),
            ..Self::new(graph, trust, None, None)
        }
    }

    pub fn graph(&self) -> &'a Graph {
        self.graph
    }

    /// Brings what the cache has of the image that `request` describes.
    pub fn image(&self, request: &Request, key: Digest, want: Want) -> Result<()> {
        let label = format!("image/{}", request.name);
        if !self.step(&label, key, want)? {
            self.explain_miss(&label, request)?;
        }
        Ok(())
    }

    /// Whether the store now has the step's record. Its objects may have failed to come.
    pub fn step(&self, label: &str, key: Digest, want: Want) -> Result<bool> {
        let record = match self.local_record(key) {
            Some(record) => Some(record),
            None => self
                .ask(|shared, _| self.remote_record(shared, label, key))?
                .flatten(),
        };
        let Some(record) = record else {
            return Ok(false);
        };
        let store = self.graph.store();
        if want > Want::Id && !record.objects.iter().all(|blob| store.contains(*blob)) {
            let objects = Vec::from_iter(record.objects);
            self.objects(&format!("Fetching {label}"), &objects)?;
        }
        Ok(true)
    }

    /// Brings those of `inputs` that the store lacks and the cache has.
    pub fn inputs(&self, inputs: &[Input]) -> Result<()> {
        if matches!(*self.link(), Link::None) {
            return Ok(());
        }
        let mut lacking = Vec::new();
        for input in inputs {
            lacking.extend(input.lookup(self.graph)?.is_none().then_some(*input));
        }
        if lacking.is_empty() {
            return Ok(());
        }
        let claimed = self.ask_catalog(|_, catalog| {
            let mut claimed = Vec::new();
            for input in &lacking {
                let name = input.to_string();
                let objects = catalog.input(&name).filter(|o| o.size == input.size());
                claimed.extend(objects.map(|object| (*input, object)));
            }
            Ok(claimed)
        })?;
        let claimed = claimed.unwrap_or_default();
        let (found, all) = (claimed.len(), lacking.len());
        self.detail(&format!("{} has {found} of {all} inputs", self.name));
        let objects = Vec::from_iter(claimed.iter().map(|(_, object)| *object));
        self.objects("Fetching inputs", &objects)?;
        (claimed.par_iter()).try_for_each(|(input, blob)| input.adopt(self.graph, *blob).map(drop))
    }

    /// Stores are shared between specs, and keys get revoked, so a signature is checked each time.
    fn local_record(&self, key: Digest) -> Option<Record> {
        let record = self.graph.record(key)?;
        let signature = record.signature.as_ref();
        if signature.is_some_and(|text| !self.trust.accepts(&record.statement(key), text)) {
            self.graph.store().remove_record(key);
            return None;
        }
        Some(record)
    }

    fn remote_record(&self, shared: &Shared, label: &str, key: Digest) -> Result<Option<Record>> {
        let name = &self.name;
        let signed = match shared.result(key) {
            Ok(Some((signed, _))) => signed,
            Ok(None) => {
                self.detail(&format!("{label}: {name} has no result {}", key.short()));
                return Ok(None);
            }
            Err(error) if error.is::<Damaged>() => {
                self.warn(&format!(
                    "{label} is damaged in {name}; going on without it"
                ));
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        let Some(record) = signed.vouched(key, self.trust) else {
            let signers = signed.signers().into_iter().map(String::from);
            self.warn(&format!(
                "{label} in {name} has no valid signature by a key in cache.trusted_keys \
                 (it names {}); going on without it",
                Vec::from_iter(signers).join(", ")
            ));
            return Ok(None);
        };
        signed.install(self.graph.store(), key, &record)?;
        self.detail(&format!("{label}: found in {name}"));
        Ok(Some(record))
    }

    fn objects(&self, label: &str, objects: &[Blob]) -> Result<()> {
        if objects.is_empty() {
            return Ok(());
        }
        let absent = self.ask_catalog(|shared, catalog| shared.fetch(catalog, label, objects))?;
        if let Some(count @ 1..) = absent.map(|absent| absent.len()) {
            self.warn(&format!(
                "{} has {count} of {} objects missing or damaged; going on without them ({})",
                self.name,
                objects.len(),
                self.remedy
            ));
        }
        Ok(())
    }

    fn explain_miss(&self, label: &str, request: &Request) -> Result<()> {
        let Some(cluster) = self.explained_by else {
            return Ok(());
        };
        let last = self.ask(|shared, _| {
            let pins = Pins::read(shared.bucket(), cluster, pins::SPEC).unwrap_or_default();
            let key = pins.of(label).first().and_then(|key| key.parse().ok());
            Ok(key.and_then(|key| shared.result(key).ok()?))
        })?;
        let Some(Some((last, _))) = last else {
            return Ok(());
        };
        let (old, new) = (last.parts, super::parts(request)?);
        let names = BTreeSet::from_iter(old.keys().chain(new.keys()));
        let changed = names.into_iter().filter(|n| old.get(*n) != new.get(*n));
        let changed = Vec::from_iter(changed.map(String::as_str)).join("; ");
        if !changed.is_empty() {
            self.detail(&format!(
                "{label} differs from the last one pushed in: {changed}"
            ));
        }
        Ok(())
    }

    fn ask_catalog<T>(
        &self,
        question: impl FnOnce(&Shared, &mut Catalog) -> Result<T>,
    ) -> Result<Option<T>> {
        self.ask(|shared, catalog| match catalog {
            Some(catalog) => question(shared, catalog),
            None => question(shared, catalog.insert(shared.catalog()?)),
        })
    }

    /// A cache that fails is not asked again.
    fn ask<T>(
        &self,
        question: impl FnOnce(&Shared, &mut Option<Catalog>) -> Result<T>,
    ) -> Result<Option<T>> {
        let link = &mut *self.link();
        let attempt = || {
            if let Link::Unopened(location) = link {
                *link = Link::Open(super::open(location)?, None);
            }
            let Link::Open(bucket, catalog) = link else {
                return Ok(None);
            };
            question(&Shared::new(bucket.clone(), self.graph), catalog).map(Some)
        };
        match attempt() {
            Err(error) if !error.is::<kbuild_store::Error>() => {
                *link = Link::None;
                let name = &self.name;
                self.warn(&format!(
                    "cannot use {name}; going on without it: {error:#}"
                ));
                Ok(None)
            }
            answer => answer,
        }
    }

    fn link(&self) -> MutexGuard<'_, Link> {
        self.link.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn warn(&self, message: &str) {
        self.graph.progress().warn(message);
    }

    fn detail(&self, message: &str) {
        self.graph.progress().detail(message);
    }
}
