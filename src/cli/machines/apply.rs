//! `kbuild machines apply`

use anyhow::{Context, Result};

use super::access::Session;
use super::report;
use crate::cli::{objects, output};
use crate::machines::changes::{self, Action, Change};
use crate::machines::inventory::Inventory;
use crate::machines::live::Id;
use crate::machines::survey::Depth;
use crate::machines::writer::Writer;
use crate::machines::{Obstacles, revision, unused};
use crate::render::objects::{Object, Part};
use crate::words::count;

#[derive(clap::Args)]
pub struct Args {
    /// Show what would change, as the server sees it, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Take over the fields that something else manages
    #[arg(long)]
    force: bool,
}

const UNCHANGED: &str = "nothing was changed";

pub fn run(session: &Session, args: &Args) -> Result<()> {
    let (context, site) = (session.context, session.site());
    let writer = Writer::new(site, args.force);
    let mut objects = objects::render(context, session.project)?;
    let inventory = site
        .survey(&objects, Depth::Everything)
        .context(UNCHANGED)?;
    Obstacles::check(changes::objections(&objects, &inventory)).context(UNCHANGED)?;
    let mut warnings = [inventory.warnings.clone(), writer.extend(&mut objects)?].concat();
    for object in &mut objects {
        object.body = objects::reveal(context, session.project, object)?;
    }

    let mut changes = changes::all(&mut objects, &inventory);
    changes.extend(unused::find(&objects, &changes, &inventory));
    if !(args.dry_run || context.globals.yes || output::can_ask()) {
        warnings.extend(spare(&mut changes));
    }
    let namespaces = writer.missing_namespaces(&changes)?;
    let refusals = writer.rehearse(&objects, &mut changes, &namespaces, &inventory)?;
    let made = namespaces.iter().map(|name| {
        let (kind, namespace, name) = ("Namespace".into(), String::new(), name.clone());
        let id = Id {
            kind,
            namespace,
            name,
        };
        Change::new(&id, None, Action::Create)
    });
    let made = Vec::from_iter(made);
    report::show(session, &[made.as_slice(), &changes].concat())?;
    Obstacles::check(refusals).context(UNCHANGED)?;

    let has_work = (changes.iter()).any(|it| it.action.applies() || it.action == Action::Delete);
    if has_work && !args.dry_run {
        if output::can_ask() && !context.globals.yes {
            output::ask("Apply these changes?")?;
        }
        if !namespaces.is_empty() {
            namespaces
                .iter()
                .try_for_each(|name| writer.create_namespace(name))?;
            let refusals = writer.rehearse(&objects, &mut changes, &[], &inventory)?;
            Obstacles::check(refusals).context("nothing but the namespace was made")?;
        }
        write(writer, &mut objects, &mut changes, &inventory)
            .and_then(|()| prune(writer, &objects, &mut changes))
            .context("stopped part of the way; run this again to go on")?;
    }
    report::conclude(session, &[made, changes].concat(), args.dry_run, &warnings)
}

/// Nothing is deleted where nobody can be asked.
fn spare(changes: &mut [Change]) -> Option<String> {
    let mut spared = 0;
    for change in changes.iter_mut().filter(|it| it.action == Action::Delete) {
        (change.action, change.note) = (Action::Keep, Some("--yes deletes it".into()));
        spared += 1;
    }
    (spared > 0).then(|| {
        format!(
            "{} left the spec; add --yes to delete",
            count(spared, "object")
        )
    })
}

fn write(
    writer: Writer,
    objects: &mut [Object],
    changes: &mut [Change],
    inventory: &Inventory,
) -> Result<()> {
    for (index, object) in objects.iter_mut().enumerate() {
        let live = inventory.get(&changes[index].id);
        let group = changes::group_of(changes, object).filter(|_| object.part == Part::UserData);
        // Only now is it known what the controller makes of the group's new template.
        if let Some(group) = group.filter(|it| it.action.applies()) {
            let now = writer.site.survey(&[], Depth::Machines)?;
            let group = now
                .get(&group.id)
                .with_context(|| format!("{} is gone", group.id))?;
            revision::stamp(object, revision::of(&now, group, false));
            changes[index] = Change::of(object, live);
        }
        if let (Action::Recreate, Some(live)) = (changes[index].action, live) {
            writer.delete(live)?;
        }
        if changes[index].action.applies() {
            writer.apply(object)?;
        }
    }
    Ok(())
}

/// Looks again before it deletes, since controllers have been at work meanwhile. Groups go first,
/// as what they refer to is free only once they are gone.
fn prune(writer: Writer, objects: &[Object], changes: &mut [Change]) -> Result<()> {
    for is_for_groups in [true, false] {
        let due = changes.iter_mut().filter(|it| it.action == Action::Delete);
        let due = Vec::from_iter(due.filter(|it| it.id.sort().is_group() == is_for_groups));
        if due.is_empty() {
            continue;
        }
        let now = writer.site.survey(objects, Depth::Everything)?;
        let unused = unused::find(objects, &[], &now);
        for change in due {
            match (
                unused.iter().find(|it| it.id == change.id),
                now.get(&change.id),
            ) {
                (Some(verdict), _) if verdict.action == Action::Keep => *change = verdict.clone(),
                (Some(_), Some(live)) => writer.delete(live)?,
                _ => {}
            }
        }
    }
    Ok(())
}
