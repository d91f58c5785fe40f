use std::io::{self, IsTerminal};

use anyhow::{Result, bail};

use super::plan::{Reach, describe, finish};
use super::project::Project;
use super::{Context, output};
use crate::plan::HostPlan;

/// Bring every host to its pool's config, over ssh
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    reach: Reach,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let fleet = args.reach.fleet(context, &project)?;
    let can_ask = io::stdin().is_terminal() && io::stderr().is_terminal();
    let done = if can_ask && !context.globals.yes {
        let plan = fleet.plan()?;
        if plan.hosts.iter().any(HostPlan::is_pending) {
            output::note(&describe(&plan, "to change"));
            confirm()?;
        }
        fleet.carry_out(plan)?
    } else {
        fleet.apply()?
    };
    finish(context, &done, "changed", None)
}

fn confirm() -> Result<()> {
    output::note("Apply these changes? [y/N]");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => bail!("cancelled; nothing was changed"),
    }
}
