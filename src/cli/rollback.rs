//! `kbuild rollback`

use anyhow::Result;

use super::plan::{Reach, checked};
use super::project::Project;
use super::{Context, rollout};
use crate::converge::Errand;
use crate::plan::Selection;

/// Take hosts back to what they held before, a few at a time
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Take the control plane down a minor version, which Kubernetes does not support
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    reach: Reach,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    rollout::check_selection(&args.selection, &project)?;
    let fleet = args.reach.fleet(context, &project)?;
    let intent = fleet.intend()?;
    let comparison = checked(fleet.compare_with_previous(&args.selection, args.force))?;
    let refusals = comparison.refusals_to_go_back();
    if !refusals.is_empty() {
        return rollout::report(context, comparison.plan, refusals, "went back");
    }
    rollout::confirm(context, &comparison, "to go back")?;
    fleet.check_store(&comparison)?;
    let (plan, unfinished) = fleet.while_holding(intent, comparison, |comparison| {
        let meter = &mut rollout::Meter::new(context);
        let unfinished = fleet.carry_out(Errand::RollBack, &comparison, meter);
        Ok((comparison.plan, unfinished))
    })?;
    rollout::report(context, plan, unfinished, "went back")
}
