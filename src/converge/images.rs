//! Learning which image each listed host runs, and which it should.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kbuild_agent::Status;
use kbuild_agent::slots::Slots;
use kbuild_store::{Pieces, Store};

use super::survey::status_in;
use super::{Fleet, exchange, reboot};
use crate::cluster::{Host, Name};
use crate::plan::{Goal, NoImage, Survey, WantedImage, WantedImages};
use crate::remote::Session;

/// An image, ready to be sent.
pub struct Offer {
    pub wanted: WantedImage,
    pub store: Store,
    pub root: Pieces,
    pub verity_superblock: Vec<u8>,
    pub uki: Pieces,
    /// Why it is good only for telling that a host has it already.
    pub obstacle: Option<String>,
}

/// Gives the image of that name, building it if need be.
pub type ImageSource<'a> = &'a (dyn Fn(&Name) -> Result<Offer, NoImage> + Sync);

impl<'a> Fleet<'a> {
    /// Without this, only configs are compared.
    pub fn with_images(self, images: Option<ImageSource<'a>>) -> Self {
        Self { images, ..self }
    }

    /// Asks the source only once.
    pub(super) fn offer(&self, name: &Name) -> Option<Result<Arc<Offer>, NoImage>> {
        let (source, mut offers) = (self.images?, self.offers.lock().ok()?);
        let offer = offers.entry(name.clone());
        Some(offer.or_insert_with(|| source(name).map(Arc::new)).clone())
    }

    /// Only those that some host could move to, so that no other is built.
    pub(super) fn wanted_images(&self, goals: &[Goal], survey: &mut Survey) -> WantedImages {
        let (mut images, mut differing) = (WantedImages::new(), BTreeSet::new());
        for goal in goals {
            let status = survey.hosts.get(goal.name).and_then(status_in);
            let running = status.and_then(|status| status.root_hash.as_ref());
            let may_move = running.is_some() && self.images.is_some();
            let Some(name) = goal.pool.image.as_ref().filter(|_| may_move) else {
                continue;
            };
            let slots = survey.slots.entry(goal.name.clone()).or_insert_with(|| {
                (self.look_past_old_agent(goal.host)).map_err(|error| format!("{error:#}"))
            });
            let Ok(slots) = slots else {
                continue;
            };
            let Some(offer) = self.offer(name) else {
                continue;
            };
            if (offer.as_ref()).is_ok_and(|offer| !slots.running.is(&offer.wanted.id)) {
                differing.insert(name);
            }
            let wanted = offer.and_then(|offer| match &offer.obstacle {
                Some(why) if differing.contains(name) => Err(NoImage::Unavailable(why.clone())),
                _ => Ok(offer.wanted.clone()),
            });
            images.insert(name.clone(), wanted);
        }
        images
    }

    fn look_past_old_agent(&self, host: &Host) -> Result<Slots> {
        // Such an image would drop that account from /etc when the host fell back to it.
        ensure!(
            self.cluster.ssh.user.as_str() == "root",
            "an image from before updates in place can be left only as root; set `[ssh] user`, or \
             install the new disk"
        );
        reboot::look(&mut self.connect_for_slots(host)?)
    }

    /// Passes over an agent that is too old for updates, as one in an image may be.
    pub(super) fn connect_for_slots(&self, host: &Host) -> Result<Session> {
        let mut session = self.gateway.remote.connect(host)?;
        if !exchange::status(&mut session)?.has_slots {
            session = self.gateway.remote.connect_with_our_agent(host)?;
            (exchange::status(&mut session)?.has_slots.then_some(())).context(
                "the host runs no kbuild image, or the agent is too old to update it; \
                 `kbuild lock --update agent` pins a newer one",
            )?;
        }
        Ok(session)
    }
}

/// `None` for a host that is not kbuild's to reboot.
pub(super) fn slots_of(
    session: &mut Session,
    goal: &Goal,
    status: &Status,
) -> Option<Result<Slots, String>> {
    (goal.pool.image.is_some() && status.has_slots)
        .then(|| reboot::look(session).map_err(|error| format!("{error:#}")))
}
