//! Taking one host to another image, so that it ends either confirmed there or on its old one.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kbuild_agent::Origin;
use kbuild_agent::protocol::{Request, Response};
use kbuild_agent::slots::delta::{Matcher, in_batches};
use kbuild_agent::slots::{Answer, Call, ImageId, Part, Slots};
use kbuild_store::Pieces;

use super::Fleet;
use super::exchange::MISFIT;
use super::gateway::Door;
use super::images::Offer;
use crate::cluster::Host;
use crate::remote::Session;

/// Long enough for an image to hang, for its time to run out, and for the old one to start.
pub const RETURN: Duration = Duration::from_secs(35 * 60);
const PAUSE: Duration = Duration::from_secs(1);
/// A slot is read whole, to index it and to verify it.
const READING: Duration = Duration::from_secs(900);
const CLAIM_ATTEMPTS: usize = 4;

fn ask(session: &mut Session, call: Call, payload: &[u8]) -> Result<Answer> {
    let size = payload.len() as u64;
    match session.ask(&Request::Slots { call, size }, payload)? {
        Response::Slots { answer } => Ok(answer),
        _ => bail!(MISFIT),
    }
}

pub fn look(session: &mut Session) -> Result<Slots> {
    match ask(session, Call::Look, &[])? {
        Answer::Slots(slots) => Ok(*slots),
        _ => bail!(MISFIT),
    }
}

/// Gives how many of its bytes the host lacked.
fn send(session: &mut Session, offer: &Offer, part: Part, file: &Pieces) -> Result<u64> {
    let Answer::Index(index) = ask(session, Call::Index { part }, &[])? else {
        bail!(MISFIT);
    };
    let (matcher, reader) = (
        Matcher::new(&index, part.block())?,
        file.open(&offer.store)?,
    );
    let (read, mut sent) = (|at, bytes: &mut [u8]| Ok(reader.read_at(at, bytes)?), 0);
    in_batches(file.size(), &read, |at, bytes| {
        let (batch, lacking) = matcher.batch(at, bytes);
        sent += lacking.len() as u64;
        ask(session, Call::Fill { part, batch }, &lacking).map(drop)
    })?;
    Ok(sent)
}

pub struct Reboot<'a> {
    pub fleet: &'a Fleet<'a>,
    pub host: &'a Host,
    pub to: &'a ImageId,
}

impl Reboot<'_> {
    /// Ends with the host on that image, which is then to be confirmed or abandoned. With no
    /// `offer`, it is the host's previous one.
    pub fn start(&self, offer: Option<&Offer>, origin: &Origin) -> Result<()> {
        let (mut session, mut slots) = self.connect()?;
        if slots.is_on_trial && !slots.running.is(self.to) {
            ask(&mut session, Call::Abandon { why: None }, &[])?;
            (session, slots) = self.await_return(session, &slots)?;
        }
        if slots.running.is(self.to) {
            return Ok(());
        }
        match offer {
            Some(offer) => (self.write(&mut session, offer, &slots, origin))
                .with_context(|| format!("cannot install image {}", self.to))?,
            None => drop(ask(&mut session, Call::TryPrevious, &[])?),
        }
        let (_, now) = self.await_return(session, &slots)?;
        ensure!(
            now.running.is(self.to),
            "image {} did not start, and the host is back on {}; its console says why",
            self.to,
            now.running
        );
        Ok(())
    }

    fn connect(&self) -> Result<(Session, Slots)> {
        let mut session = self.fleet.connect_for_slots(self.host)?;
        let slots = look(&mut session)?;
        Ok((session, slots))
    }

    fn write(
        &self,
        session: &mut Session,
        offer: &Offer,
        slots: &Slots,
        origin: &Origin,
    ) -> Result<()> {
        let image = offer.manifest()?;
        session.wait_longer(READING)?;
        ask(session, Call::Begin { image }, &[])?;
        let mut sent = send(session, offer, Part::Uki, &offer.uki)?;
        if slots.running.root_hash != self.to.root_hash {
            sent += send(session, offer, Part::Root, &offer.root)?;
        }
        let (name, whole) = (&self.host.name, offer.uki.size() + offer.root.size());
        let note = format!("{name} lacked {sent} of the image's {whole} bytes");
        self.fleet.progress.detail(&note);
        // An image holds no CA, so one that is rotated later does not make it stale.
        let origin = Origin {
            ca: None,
            ..origin.clone()
        };
        ask(session, Call::Try { origin }, &offer.verity_superblock).map(drop)
    }

    fn await_return(&self, old: Session, before: &Slots) -> Result<(Session, Slots)> {
        drop(old);
        let (gateway, began) = (&self.fleet.gateway, Instant::now());
        gateway.keep(self.host, Door::Barred("it is rebooting".into()));
        let returned = loop {
            std::thread::sleep(PAUSE);
            let seen = self.connect().and_then(|(session, slots)| {
                ensure!(slots.boot_id != before.boot_id, "it does not shut down");
                Ok((session, slots))
            });
            if seen.is_ok() || began.elapsed() > RETURN {
                break seen;
            }
        };
        gateway.keep(self.host, Door::Closed);
        let returned = returned.with_context(|| {
            format!(
                "it is not back {} minutes after its reboot; switching it off and on starts its \
                 last confirmed image",
                RETURN.as_secs() / 60
            )
        })?;
        // This host may be the one that keeps the claim, which takes a moment to find it again.
        if let Some(permit) = gateway.remote.permit() {
            (0..CLAIM_ATTEMPTS).any(|_| permit.check().is_ok());
        }
        Ok(returned)
    }

    pub fn confirm(&self) -> Result<()> {
        let image = self.to.clone();
        let (mut session, _) = self.connect()?;
        (ask(&mut session, Call::Confirm { image }, &[]).map(drop))
            .context("the image was not confirmed")
    }

    /// Returns when the host is on its old image, with the generation that it had there. False if
    /// it had no image on trial.
    pub fn abandon(&self, why: String) -> Result<bool> {
        let (mut session, slots) = self.connect()?;
        if slots.is_on_trial {
            ask(&mut session, Call::Abandon { why: Some(why) }, &[])?;
            self.await_return(session, &slots)?;
        }
        Ok(slots.is_on_trial)
    }
}
