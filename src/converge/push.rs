//! Changing one host, so that it ends either confirmed or on its last good generation.

use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use kbuild_agent::protocol::Request;
use kbuild_agent::{Origin, Outcome, Report};

use super::api::persist;
use super::exchange;
use super::gateway::{Door, Gateway};
use super::vault::Vault;
use crate::plan::Goal;
use crate::remote::Session;

/// Seconds: enough for two logins that time out, through a bastion.
pub const CONFIRM_WITHIN: u64 = 120;
/// An ssh server that has just restarted may not be listening yet.
const LOGIN_PATIENCE: Duration = Duration::from_secs(1);

pub struct Push<'a> {
    pub gateway: &'a Gateway<'a>,
    pub goal: &'a Goal<'a>,
    pub origin: Origin,
}

impl Push<'_> {
    fn connect(&self) -> Result<Session> {
        let session = persist(LOGIN_PATIENCE, || {
            self.gateway.remote.connect(self.goal.host)
        })?;
        session.wait_longer(self.goal.time_to_settle())?;
        Ok(session)
    }

    pub fn apply(&self, request: &Request, vault: &Vault) -> Result<Report> {
        let (mut first, layers) = (self.connect()?, Vec::from_iter(self.goal.layers()));
        let report = match exchange::report(&mut first, request, &layers, Some(vault)) {
            Ok(report) => report,
            // An agent that still answers has refused, and so changed nothing.
            Err(error) if exchange::status(&mut first).is_ok() => return Err(error),
            Err(error) => return Err(self.undo_pending(None, error)),
        };
        let session = match (&report.outcome, report.generation) {
            (Outcome::WentBack { why }, _) => {
                bail!("it went back to its last good generation: {why}")
            }
            (Outcome::Done, _) => first,
            (Outcome::Pending { .. }, Some(generation)) => match self.confirm(generation) {
                Ok(second) => second,
                Err(error) => return Err(self.undo_pending(Some(first), error)),
            },
            _ => bail!(exchange::MISFIT),
        };
        self.gateway.keep(self.goal.host, Door::Open(session));
        Ok(report)
    }

    fn confirm(&self, generation: u64) -> Result<Session> {
        let mut session = self
            .connect()
            .context("after the change, a new ssh connection failed")?;
        exchange::confirm(&mut session, generation).context("the change was not confirmed")?;
        Ok(session)
    }

    /// Does at once what the host would do in time, and adds to `cause` where that left it.
    fn undo_pending(&self, open: Option<Session>, cause: Error) -> Error {
        let undo = |mut session: Session| {
            let Some(pending) = exchange::status(&mut session)?.pending else {
                return anyhow::Ok("it holds no unconfirmed change");
            };
            go_back(
                &mut session,
                self.origin.clone(),
                pending,
                Some(format!("{cause:#}")),
            )?;
            Ok("it went back to its last good generation")
        };
        let undone = open.context("no session").and_then(undo);
        match undone.or_else(|_| undo(self.connect()?)) {
            Ok(state) => anyhow!("{cause:#}; {state}"),
            Err(_) => anyhow!(
                "{cause:#}; it undoes an unconfirmed change by itself after {CONFIRM_WITHIN} seconds"
            ),
        }
    }

    pub fn roll_back(&self, from: u64, why: Option<String>) -> Result<Report> {
        go_back(&mut self.connect()?, self.origin.clone(), from, why)
    }
}

fn go_back(
    session: &mut Session,
    origin: Origin,
    from: u64,
    why: Option<String>,
) -> Result<Report> {
    let report = exchange::roll_back(session, origin, from, why, false)?;
    if let Outcome::WentBack { why } = &report.outcome {
        bail!("the earlier generation failed, so it stays as it was: {why}");
    }
    Ok(report)
}
