//! `kbuild machines detach`, `delete` and `destroy`

use anyhow::{Context as _, Result, bail};
use serde_json::json;

use super::outcome::Outcome;
use super::{Options, find, pool_names};
use crate::cli::machines::{check_can_insist, insist, print};
use crate::cli::plan::Reach;
use crate::cli::project::Project;
use crate::cli::{Context, Exit, output};
use crate::cluster::{Idle, Invalid};
use crate::converge::{Comparison, Departure, Fleet};
use crate::metal::record::{Order, Record};
use crate::metal::verbs::{self, Listed};
use crate::words::some_of;

const UNCHANGED: &str = "nothing was changed";

pub struct Deletion<'a> {
    pub options: &'a Options,
    pub drains: bool,
    pub is_dry: bool,
}

fn check_spec(project: &Project, leaving: &[Listed]) -> Result<()> {
    match verbs::refusal(&project.cluster, leaving) {
        Some(why) => bail!("{UNCHANGED}: {why}"),
        None => Ok(()),
    }
}

fn compare<'a>(
    fleet: &Fleet<'a>,
    leaving: &[Listed],
    how: Departure,
    force: bool,
) -> Result<Comparison<'a>> {
    let comparison = fleet.compare_around(leaving, force).context(UNCHANGED)?;
    (fleet.check_leaving(&comparison.survey, leaving, how)).context(UNCHANGED)?;
    Ok(comparison)
}

pub fn detach(context: &Context, project: &Project, name: &str, force: bool) -> Result<()> {
    let machine = find(project, name)?;
    let (name, pool, dir) = (
        machine.name(),
        &machine.pool.name,
        &project.places.record_dir,
    );
    if let Some(idle @ (Idle::Spare | Idle::Deleted)) = machine.idle {
        bail!(Exit::WrongCall(format!(
            "{name} is {idle}, so it does not count as it is"
        )));
    }
    check_spec(project, &[machine])?;
    check_can_insist(context)?;
    let (fleet, how) = (Reach::default().fleet(context, project)?, Departure::Detach);
    let intent = fleet.intend()?;
    let comparison = compare(&fleet, &[machine], how, force)?;
    let mut spare = verbs::detach(&mut Record::read(dir)?, machine);
    let heir = spare.map_or("no spare", |it| it.name());
    let question = format!("Really detach {name}, of pool {pool}, with {heir} to take its place?");
    insist(context, &question)?;
    let (unstopped, answers) = fleet.while_holding(intent, comparison, |comparison| {
        let commit = || {
            spare = Record::update(dir, |record| Ok(verbs::detach(record, machine)))?;
            Ok(())
        };
        let unstopped =
            fleet.take_out(&comparison.survey, &[machine], how, commit, &output::note)?;
        let answers = spare.is_some_and(|it| fleet.answers(&comparison.survey, it.host));
        Ok((unstopped, answers))
    })?;
    let mut outcome = Outcome::new(context, project, "detach", &[machine]);
    if !unstopped.is_empty() {
        let purpose = "again, if it comes back: its services could not be stopped";
        outcome.then(format!("kbuild machines detach {name}"), purpose);
    }
    match spare {
        Some(spare) => outcome.bring_in(spare, answers, fleet.is_pinned(spare.host))?,
        None if machine.idle.is_none() => {
            output::warning(&format!(
                "pool {pool} has no spare, so it is one machine short"
            ));
        }
        None => outcome.then("kbuild reapply", "if its spare has no config yet"),
    }
    outcome.conclude()
}

pub fn delete(context: &Context, project: &Project, name: &str, how: &Deletion) -> Result<()> {
    remove(context, project, "delete", &[find(project, name)?], how)
}

pub fn destroy(
    context: &Context,
    project: &Project,
    pools: &[String],
    how: &Deletion,
) -> Result<()> {
    let known = pool_names(project);
    if pools.is_empty() {
        let why = "listed hosts are destroyed pool by pool; name one with --pool";
        bail!(Exit::WrongCall(why.into()));
    }
    if let Some(name) = pools.iter().find(|it| !known.contains(&it.as_str())) {
        let unknown = Invalid::unknown(name, "a pool of listed hosts", &known);
        bail!(Exit::WrongCall(unknown.to_string()));
    }
    let is_doomed = |it: &Listed| pools.iter().any(|name| name == it.pool.name.as_str());
    let doomed = Vec::from_iter(Listed::all(&project.cluster).filter(is_doomed));
    remove(context, project, "destroy", &doomed, how)
}

fn remove(
    context: &Context,
    project: &Project,
    action: &'static str,
    leaving: &[Listed],
    deletion: &Deletion,
) -> Result<()> {
    let (order, dir) = (deletion.options.order(), &project.places.record_dir);
    if order.is_some() {
        (leaving.iter().try_for_each(Listed::check_installable)).map_err(Exit::WrongCall)?;
    }
    check_spec(project, leaving)?;
    if !deletion.is_dry {
        check_can_insist(context)?;
    }
    let how = Departure::Delete {
        drains: deletion.drains,
        returns: order == Some(Order::Install),
    };
    let fleet = Reach::default().fleet(context, project)?;
    let intent = fleet.intend()?;
    let comparison = compare(&fleet, leaving, how, deletion.options.guard.force)?;
    let names = some_of(leaving.iter().map(Listed::name), 50);
    let verb = match order {
        None => "delete",
        Some(Order::Wipe) => "delete and wipe",
        Some(_) => "delete and reinstall",
    };
    if deletion.is_dry {
        let row = |it: &Listed| json!({ "name": it.name(), "pool": it.pool.name });
        let rows = Vec::from_iter(leaving.iter().map(row));
        let report = json!({ "action": action, "dry_run": true, "machines": rows });
        return print(context, report, &format!("This would {verb} {names}."));
    }
    insist(context, &format!("Really {verb} {names}?"))?;
    let change_all = |change: &dyn Fn(&mut Record, Listed)| {
        Record::update(dir, |record| {
            leaving.iter().for_each(|it| change(record, *it));
            Ok(())
        })
    };
    let unstopped = fleet.while_holding(intent, comparison, |comparison| {
        let commit = || change_all(&|record, it| verbs::delete(record, it, order));
        let unstopped = fleet.take_out(&comparison.survey, leaving, how, commit, &output::note)?;
        if let Some(order) = order {
            change_all(&|record, it| verbs::order_deleted(record, it, order))?;
        }
        Ok(unstopped)
    })?;
    let mut outcome = Outcome::new(context, project, action, leaving);
    if order.is_some() {
        (leaving.iter()).try_for_each(|it| outcome.start_installer(*it, true))?;
    } else {
        for name in unstopped.iter().map(Listed::name) {
            let purpose = "again, if it comes back: its services could not be stopped";
            outcome.then(format!("kbuild machines delete {name}"), purpose);
        }
    }
    outcome.conclude()
}
