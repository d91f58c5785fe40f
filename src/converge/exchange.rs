//! Requests to one agent, which is sent layers and secret values only when it says it lacks them.

use anyhow::{Context, Result, bail};
use kbuild_agent::protocol::{Request, Response};
use kbuild_agent::{Origin, Report, Status};

use super::vault::Vault;
use crate::node::Layer;
use crate::remote::Session;
use crate::secrets::Secret;

pub const MISFIT: &str = "the agent's answer does not fit the request";

pub fn status(session: &mut Session) -> Result<Status> {
    match session.ask(&Request::Status, &[])? {
        Response::Status(status) => Ok(*status),
        _ => bail!(MISFIT),
    }
}

pub fn confirm(session: &mut Session, generation: u64) -> Result<()> {
    match session.ask(&Request::Confirm { generation }, &[])? {
        Response::Confirmed => Ok(()),
        _ => bail!(MISFIT),
    }
}

/// Refused unless generation `from` is in force.
pub fn roll_back(
    session: &mut Session,
    origin: Origin,
    from: u64,
    why: Option<String>,
    dry_run: bool,
) -> Result<Report> {
    let request = Request::Rollback {
        origin,
        dry_run,
        from: Some(from),
        why,
    };
    report(session, &request, &[], None)
}

pub fn report(
    session: &mut Session,
    request: &Request,
    layers: &[&Layer],
    vault: Option<&Vault>,
) -> Result<Report> {
    // One round for each layer, one for secrets, and the answer.
    for _ in 0..layers.len() + 2 {
        match (session.ask(request, &[])?, vault) {
            (Response::Report(report), _) => return Ok(*report),
            (Response::ConfigNeeded { configs }, _) => {
                for id in configs {
                    let layer = layers.iter().find(|layer| layer.id == id).context(MISFIT)?;
                    let size = layer.tarball.len() as u64;
                    session.ask(&Request::Config { size }, &layer.tarball)?;
                }
            }
            (Response::SecretsNeeded { secrets }, Some(vault)) => {
                let values = secrets
                    .iter()
                    .map(|asked| Ok(vault.value(asked, layers)?.expose()));
                let values = values.collect::<Result<Vec<_>>>()?;
                let sizes = values.iter().map(|value| value.len() as u64);
                let secrets = secrets.into_iter().zip(sizes).collect();
                session.ask(
                    &Request::Secrets { secrets },
                    Secret::new(values.concat()).expose(),
                )?;
            }
            _ => break,
        }
    }
    bail!(MISFIT)
}
