//! The bytes of artifacts that are small enough to make afresh each time.

use std::collections::BTreeSet;

use anyhow::Result;
use kbuild_store::{Blob, Graph, Progress, map_in_order};
use time::OffsetDateTime;

use super::user_data::UserData;
use super::{Artifact, Catalogue, Source, config};
use crate::pki::{self, Difference, Kind};
use crate::secrets::{Access, Name, Secrets};

/// Certificates issued together expire together, and there may be thousands.
const MOST_WARNINGS: usize = 5;

pub struct Rendered<'a> {
    pub name: &'a str,
    pub bytes: Vec<u8>,
}

pub struct Kept<'a> {
    pub name: &'a str,
    pub blob: Blob,
    /// Whether the store held these bytes before.
    pub cached: bool,
}

impl Catalogue<'_> {
    /// Each of `selected` but the images. The secrets are touched only for a certificate.
    pub fn render<'a>(
        &self,
        selected: &[&'a Artifact],
        access: Access,
        now: OffsetDateTime,
        progress: &dyn Progress,
    ) -> Result<Vec<Rendered<'a>>> {
        let asked = BTreeSet::from_iter(selected.iter().filter_map(|one| match &one.source {
            Source::Certificate(name) => Some(name),
            _ => None,
        }));
        let secrets = (!asked.is_empty())
            .then(|| self.issued(&asked, access, now, progress))
            .transpose()?;
        let cluster = self.cluster;
        let rendered = map_in_order(selected, |&Artifact { name, source }| {
            let bytes = match (source, &secrets) {
                (Source::Config(pool), _) => config::tarball(cluster, pool)?,
                (Source::CloudInit(pool, host), _) => {
                    UserData::new(cluster, pool, *host).cloud_init()?
                }
                (Source::Ignition(pool, host), _) => {
                    UserData::new(cluster, pool, *host).ignition(cluster.ignition.version)?
                }
                (Source::Certificate(name), Some(secrets)) => {
                    secrets.require(name)?.bundle().into_bytes()
                }
                (Source::Image(_) | Source::Certificate(_), _) => return Ok(None),
            };
            anyhow::Ok(Some(Rendered { name, bytes }))
        })?;
        Ok(rendered.into_iter().flatten().collect())
    }

    /// The secrets with `asked` issued. If anything has to be written, all that is due is issued
    /// with it, so that the key is needed once.
    fn issued(
        &self,
        asked: &BTreeSet<&Name>,
        access: Access,
        now: OffsetDateTime,
        progress: &dyn Progress,
    ) -> Result<Secrets> {
        let mut wanted = self.certificates.clone();
        wanted.retain(|one| asked.contains(&one.name));
        let mut secrets = Secrets::read(access.dir, access.cluster)?;
        let (due, expiring): (Vec<_>, _) = pki::compare(&wanted, &secrets, now)?
            .into_iter()
            .partition(|difference| difference.reason.calls_for_issuing());
        if !due.is_empty() || !secrets.is_sealed_to(access.recipients)? {
            secrets = pki::issue(&self.certificates, access, now, progress)?;
        }
        for Difference { wanted, reason } in expiring.iter().take(MOST_WARNINGS) {
            let remedy = match wanted.kind {
                Kind::Leaf { .. } => format!(
                    "to renew it, delete {} and build again",
                    secrets.path(&wanted.name).display()
                ),
                _ => "no certificate that it signs lasts longer".to_owned(),
            };
            progress.warn(&format!("{} {reason}; {remedy}", wanted.name));
        }
        if let more @ 1.. = expiring.len().saturating_sub(MOST_WARNINGS) {
            progress.warn(&format!("{more} more certificates need renewing"));
        }
        Ok(secrets)
    }
}

/// Puts artifacts in the store.
pub fn keep<'a>(graph: &Graph, rendered: &[Rendered<'a>]) -> Result<Vec<Kept<'a>>> {
    let store = graph.store();
    // All are looked up before any is put, because two may have the same bytes.
    let kept = Vec::from_iter(rendered.iter().map(|Rendered { name, bytes }| {
        let blob = Blob::of(bytes);
        let cached = store.read(blob).is_ok();
        Kept { name, blob, cached }
    }));
    for (one, _) in rendered.iter().zip(&kept).filter(|(_, kept)| !kept.cached) {
        store.put(&one.bytes)?;
    }
    Ok(kept)
}
