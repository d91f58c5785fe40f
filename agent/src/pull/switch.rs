//! Takes a node to its release's image, by the calls that kbuild makes of a listed host.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, bail, ensure};
use kbuild_store::{Blob, Digest};
use serde::{Deserialize, Serialize};

use super::source::Source;
use super::take::NotTaken;
use super::{Catalog, Image};
use crate::kubernetes::{Log, under};
use crate::slots::{Answer, Call, ImageId, Part, Slots, answer};
use crate::{Node, Origin, Status};

const STARTING: Duration = Duration::from_secs(300);
const PAUSE: Duration = Duration::from_secs(1);
const MISFIT: &str = "the updater's answer does not fit the call";

/// A move to another image. It is remembered from just before the reboot until the image is kept
/// or left.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Switch {
    pub release: Digest,
    pub attempt: u64,
    pub to: ImageId,
    /// The boot in which it was set up.
    pub boot_id: String,
    /// The units and checks that were failing before, and need not pass.
    pub known: BTreeSet<String>,
}

impl Switch {
    /// For a node that is back on its old image.
    pub fn failure(&self, slots: &Slots) -> String {
        let failure = slots.failure.as_ref().filter(|it| it.image.is(&self.to));
        let why = failure.map_or("it did not start", |it| &it.why);
        let (to, old) = (&self.to, &slots.running);
        format!("image {to} was not kept, and the node is back on {old}: {why}")
    }

    pub fn await_health(&self, node: &Node) -> Result<()> {
        persist(|| {
            let mut new = node.status()?.health;
            new.retain(|it| it.problem.is_some() && !self.known.contains(&it.name));
            let new = Vec::from_iter(new.iter().map(ToString::to_string));
            ensure!(new.is_empty(), new.join("; "));
            Ok(())
        })
        .with_context(|| format!("not healthy after {} seconds", STARTING.as_secs()))
    }

    pub fn confirm(&self, node: &Node) -> Result<()> {
        let image = self.to.clone();
        answer(node, &Call::Confirm { image }, &[]).map(drop)
    }
}

pub fn problems(node: &Status) -> BTreeSet<String> {
    let unwell = node.health.iter().filter(|it| it.problem.is_some());
    unwell.map(|it| it.name.clone()).collect()
}

fn persist(attempt: impl Fn() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < STARTING => std::thread::sleep(PAUSE),
            outcome => return outcome,
        }
    }
}

pub fn look(node: &Node) -> Result<Slots> {
    match answer(node, &Call::Look, &[])? {
        Answer::Slots(slots) => Ok(*slots),
        _ => bail!(MISFIT),
    }
}

/// Reboots into the old image. With `why`, the one on trial counts as failed.
pub fn abandon(node: &Node, why: Option<String>) -> Result<()> {
    answer(node, &Call::Abandon { why }, &[]).map(drop)
}

/// What is left to do once an image is in the idle slot.
pub struct Written(Call, Vec<u8>);

impl Written {
    /// Verifies the image, and reboots into it.
    pub fn start(self, node: &Node) -> Result<()> {
        // cloud-init never repeats a step of the first boot that was cut short.
        let has = |file: &str| under(node.path(), "/run/cloud-init").join(file).exists();
        let _ = persist(|| {
            ensure!(has("result.json") || !has("status.json"));
            Ok(())
        });
        answer(node, &self.0, &self.1).map(drop)
    }
}

pub fn write(
    node: &Node,
    source: &Source,
    image: &Image,
    slots: &Slots,
    log: Log,
) -> Result<Written, NotTaken> {
    let id = &image.manifest.id;
    if slots.previous.as_ref().is_some_and(|it| it.image.is(id)) {
        return Ok(Written(Call::TryPrevious, Vec::new()));
    }
    let catalog = source.object(&image.catalog.digest, image.catalog.size)?;
    let (fetched, requests) = (Cell::new(image.catalog.size), Cell::new(1));
    let is_stores_fault = Cell::new(false);
    let read = |pack: &Blob, range: Range<u64>| {
        fetched.set(fetched.get() + range.end - range.start);
        requests.set(requests.get() + 1);
        (source.range(&pack.digest, range)).inspect_err(|_| is_stores_fault.set(true))
    };
    let write = || {
        let catalog = Catalog::parse(image, &catalog)?;
        let image = image.manifest.clone();
        answer(node, &Call::Begin { image }, &[])?;
        let root = (slots.running.root_hash != id.root_hash).then_some(Part::Root);
        for part in root.into_iter().chain([Part::Uki]) {
            let Answer::Index(held) = answer(node, &Call::Index { part }, &[])? else {
                bail!(MISFIT);
            };
            catalog.fetch(part, &held, &read, |batch, lacking| {
                answer(node, &Call::Fill { part, batch }, lacking).map(drop)
            })?;
        }
        // The release says where it is from.
        let origin = Origin::default();
        Ok(Written(Call::Try { origin }, catalog.superblock))
    };
    let written = write().map_err(|error| match is_stores_fault.get() {
        true => NotTaken::ForNow(error),
        false => not_installed(id, &error),
    })?;
    let (fetched, requests) = (fetched.get(), requests.get());
    log(&format!(
        "image {id} is written, with {fetched} bytes fetched in {requests} requests"
    ));
    Ok(written)
}

pub fn not_installed(image: &ImageId, error: &Error) -> NotTaken {
    NotTaken::Failed(format!("cannot install image {image}: {error:#}"))
}
