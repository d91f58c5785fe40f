//! `kbuild machines delete` and `detach`

use anyhow::{Context, Result};
use serde_json::json;

use super::access::Session;
use crate::cli::output;
use crate::machines::inventory::Inventory;
use crate::machines::live::Live;
use crate::machines::single;
use crate::machines::survey::Depth;
use crate::machines::writer::Writer;

#[derive(clap::Args)]
pub struct Args {
    /// A listed host, the name of a Machine or of its Node, an instance's ID, or a seat
    pub(super) machine: String,
}

#[derive(clap::Args)]
pub struct DeleteArgs {
    #[command(flatten)]
    pub(super) which: Args,
    /// End it without evicting its pods, whatever disruption budgets say
    #[arg(long)]
    pub(super) no_drain: bool,
    #[command(flatten)]
    pub(super) listed: super::listed::Options,
}

#[derive(clap::Args)]
pub struct DetachArgs {
    #[command(flatten)]
    pub(super) which: Args,
    #[command(flatten)]
    pub(super) guard: super::listed::Guard,
}

/// Runs `act` on the machine as it is once the user has agreed, which may be much later.
fn with_consent(
    session: &Session,
    args: &Args,
    verb: &str,
    act: impl Fn(Writer, &Inventory, &Live) -> Result<&'static str>,
) -> Result<()> {
    let (site, objects) = (session.site(), session.outline()?);
    let writer = Writer::new(site, false);
    let inventory = site.survey_what_exists(&objects, Depth::Machines)?;
    let machine = single::find(&inventory, &args.machine)?;
    let (id, pool) = (&machine.id, inventory.root(machine).pool());
    act(writer.dry(), &inventory, machine)?;
    session.insist(&format!(
        "Really {verb} {id}, of pool {}?",
        pool.unwrap_or("?")
    ))?;
    let now = site.survey_what_exists(&objects, Depth::Machines)?;
    let same = now.get(id).filter(|it| it.uid() == machine.uid());
    let outcome = act(writer, &now, same.with_context(|| format!("{id} is gone"))?)?;
    match session.context.globals.json {
        true => output::json(&json!({
            "server": session.server.name,
            "action": verb,
            "machine": id.name,
            "node": machine.node(),
            "pool": pool,
        })),
        false => output::line(&format!("{id} {outcome}")),
    }
}

pub fn delete(session: &Session, args: &DeleteArgs) -> Result<()> {
    with_consent(
        session,
        &args.which,
        "delete",
        |writer, inventory, machine| {
            single::check_delete(inventory, machine)?;
            if args.no_drain {
                writer.skip_drain(machine)?;
            }
            writer.delete(machine)?;
            Ok("is being deleted.")
        },
    )
}

pub fn detach(session: &Session, args: &Args) -> Result<()> {
    with_consent(session, args, "detach", |writer, inventory, machine| {
        if machine.label(single::DETACHED_LABEL).is_none() {
            writer.merge(&machine.path(), &single::detachment(inventory, machine)?)?;
        }
        Ok("is detached, and runs on with its pods until `kbuild machines delete` ends it.")
    })
}
