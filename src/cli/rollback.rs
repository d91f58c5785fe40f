//! `kbuild rollback`

use anyhow::Result;

use super::plan::{Reach, checked};
use super::project::Project;
use super::{Context, rollout};
use crate::converge::Errand;
use crate::plan::Selection;

/// Take hosts back to their previous generation, a few at a time
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    reach: Reach,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    rollout::check_selection(&args.selection, &project)?;
    let fleet = args.reach.fleet(context, &project)?;
    let comparison = checked(fleet.compare_with_previous(&args.selection))?;
    rollout::confirm(context, &comparison, "to go back")?;
    fleet.check_store(&comparison)?;
    let unfinished = fleet.carry_out(
        Errand::RollBack,
        &comparison,
        &mut rollout::Meter::new(context),
    );
    rollout::report(context, comparison.plan, unfinished, "went back")
}
