//! `kbuild machines restore` and `install`

use anyhow::{Result, bail};

use super::outcome::Outcome;
use super::{Guard, find};
use crate::cli::machines::{check_can_insist, insist};
use crate::cli::plan::Reach;
use crate::cli::project::Project;
use crate::cli::{Context, Exit};
use crate::cluster::Idle;
use crate::metal::record::{Order, Record, Stage};
use crate::metal::verbs;

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// A listed machine that is detached, deleted or a spare
    machine: String,
    #[command(flatten)]
    guard: Guard,
}

#[derive(clap::Args)]
pub struct InstallArgs {
    /// A listed machine that has a `mac`
    machine: String,
    /// Take its disk whatever that holds
    #[arg(long)]
    overwrite: bool,
    /// Withdraw the order that it has, to install or to wipe
    #[arg(long, conflicts_with_all = ["overwrite", "force"])]
    cancel: bool,
    /// Even from a stale checkout, or while nothing can say whether it is in service
    #[arg(long)]
    force: bool,
}

pub fn restore(context: &Context, project: &Project, args: &RestoreArgs) -> Result<()> {
    let machine = find(project, &args.machine)?;
    let (name, pool) = (machine.name(), &machine.pool.name);
    check_can_insist(context)?;
    let fleet = Reach::default().fleet(context, project)?;
    let intent = fleet.intend()?;
    let comparison = fleet.compare_around(&[machine], args.guard.force)?;
    let question = format!("Really count {name} in pool {pool}, and give it its config?");
    insist(context, &question)?;
    let answers = fleet.while_holding(intent, comparison, |comparison| {
        let order = Record::update(&project.places.record_dir, |record| {
            verbs::restore(record, machine);
            Ok(record.of(name).order)
        })?;
        let answers = order.is_none() && fleet.answers(&comparison.survey, machine.host);
        (fleet.let_in(&comparison.survey, machine, answers)).map(|()| answers)
    })?;
    let mut outcome = Outcome::new(context, project, "restore", &[machine]);
    outcome.bring_in(machine, answers, fleet.is_pinned(machine.host))?;
    outcome.conclude()
}

pub fn install(context: &Context, project: &Project, args: &InstallArgs) -> Result<()> {
    let machine = find(project, &args.machine)?;
    let (name, dir) = (machine.name(), &project.places.record_dir);
    let mut outcome = Outcome::new(context, project, "install", &[machine]);
    if args.cancel {
        Record::update(dir, |record| {
            verbs::cancel_order(record.entry(name));
            Ok(())
        })?;
        return outcome.conclude();
    }
    machine.check_installable().map_err(Exit::WrongCall)?;
    check_can_insist(context)?;
    let fleet = Reach::default().fleet(context, project)?;
    let intent = fleet.intend()?;
    let comparison = fleet.compare_around(&[machine], args.force)?;
    let may_have_served = match Record::read(dir)?.of(name).stage {
        Some(stage) => stage != Stage::Wiped,
        None => fleet.is_pinned(machine.host),
    };
    let is_sure = match fleet.is_in_service(&comparison.survey, machine) {
        Ok(true) => bail!(
            "{name} is in service; `kbuild machines delete {name} --reinstall` takes it out first"
        ),
        Ok(false) => true,
        Err(_) if !may_have_served || machine.idle == Some(Idle::Spare) => true,
        Err(_) if args.force => false,
        Err(error) => bail!(
            "cannot tell whether {name} is in service: {error:#}; with --force the order is \
             recorded, and restarting the machine is left to you"
        ),
    };
    let (order, loss) = match args.overwrite {
        true => (Order::Overwrite, "whatever its disk holds"),
        false => (Order::Install, "any earlier system of its own"),
    };
    insist(context, &format!("Really install {name}, over {loss}?"))?;
    fleet.while_holding(intent, comparison, |_| {
        Record::update(dir, |record| {
            record.entry(name).give(order, machine.host);
            Ok(())
        })
    })?;
    outcome.start_installer(machine, is_sure)?;
    outcome.conclude()
}
