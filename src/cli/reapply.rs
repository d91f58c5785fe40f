use std::io::{self, IsTerminal};

use anyhow::{Result, bail};

use super::plan::{Reach, describe, finish, goals};
use super::project::Project;
use super::{Context, output};
use crate::plan::{Plan, Selection};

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
    let (goals, secrets) = goals(&project, &Selection::default())?;
    if can_ask && !context.globals.yes {
        let plan = Plan::new(&project.cluster, &goals, &fleet.survey(&goals, &secrets)?);
        if plan.has_changes() {
            output::note(&describe(context, &plan, "to change"));
            confirm()?;
        }
    }
    let done = Plan::new(&project.cluster, &goals, &fleet.apply(&goals)?);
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
