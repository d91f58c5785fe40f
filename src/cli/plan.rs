use std::num::NonZeroUsize;

use anyhow::Result;

use super::project::Project;
use super::{Context, Exit, output};
use crate::converge::Fleet;
use crate::plan::{Action, HostPlan, Plan};

/// Show what `reapply` would change on each host, and why
#[derive(clap::Args)]
pub struct Args {
    /// Exit with status 3 if there are changes
    #[arg(long)]
    exit_code: bool,
    #[command(flatten)]
    reach: Reach,
}

#[derive(clap::Args)]
pub struct Reach {
    /// How many hosts to talk to at once [default: 32, or 8 through a bastion]
    #[arg(long, value_name = "N")]
    parallel: Option<NonZeroUsize>,
}

impl Reach {
    pub fn fleet<'a>(&self, context: &'a Context, project: &'a Project) -> Result<Fleet<'a>> {
        let parallel = self.parallel.map(NonZeroUsize::get);
        Fleet::new(
            &project.cluster,
            &project.places,
            parallel,
            context.progress(),
        )
    }
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let plan = args.reach.fleet(context, &project)?.plan()?;
    let verdict =
        (args.exit_code && plan.hosts.iter().any(HostPlan::is_pending)).then_some(Exit::Changes);
    finish(context, &plan, "to change", verdict)
}

/// Prints `plan`, and ends as a failure if any host has one, or else with `verdict`.
pub fn finish(context: &Context, plan: &Plan, changed: &str, verdict: Option<Exit>) -> Result<()> {
    let printed = match context.globals.json {
        true => output::json(plan),
        false => output::line(&describe(plan, changed)),
    };
    let mut verdict = verdict;
    for host in &plan.hosts {
        if let Some(error) = &host.error {
            output::error(&format!("{}: {}", host.name, printable(error)));
            verdict = Some(Exit::Failed);
        }
    }
    // A reader that has gone must not turn a failure into success.
    verdict.map_or(printed, |exit| Err(exit.into()))
}

/// `changed` is what to say of the hosts that differ.
pub fn describe(plan: &Plan, changed: &str) -> String {
    let mut lines = Vec::new();
    let mut counts = [changed, "up to date", "failed", "not reached"].map(|label| (label, 0));
    for host in &plan.hosts {
        let (word, (_, count)) = match (host.action, &host.error) {
            (Action::Unreachable, _) => ("unreachable", &mut counts[3]),
            (_, Some(_)) => ("failed", &mut counts[2]),
            (Action::None, None) => ("none", &mut counts[1]),
            (Action::Write, None) => ("write", &mut counts[0]),
        };
        *count += 1;
        lines.push(format!("{} (pool {}): {word}", host.name, host.pool));
        if host.error.is_none() {
            lines.extend((host.causes.iter()).map(|cause| format!("  {}", printable(cause))));
        }
    }
    let counts = counts.iter().filter(|(_, count)| *count > 0);
    let counts: Vec<_> = counts.map(|(label, n)| format!("{n} {label}")).collect();
    lines.push(match counts.is_empty() {
        true => "The spec lists no hosts.".into(),
        false => format!("Hosts: {}.", counts.join(", ")),
    });
    lines.join("\n")
}

/// What a host says must not steer the terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
