//! The managed pools' part of `kbuild plan`.

use anyhow::Result;

use super::access::{self, Session};
use crate::cli::project::Project;
use crate::cli::{Context, Exit, objects};
use crate::machines::client::Choice;
use crate::machines::inventory::Inventory;
use crate::machines::survey::Depth;
use crate::machines::writer::Writer;
use crate::plan::{Nodes, Plan, Selection};

/// It reads no Secret and writes nothing, so it needs few rights and no key.
pub fn add(
    context: &Context,
    project: &Project,
    choice: &Choice,
    selection: &Selection,
    nodes: &Nodes,
    plan: &mut Plan,
) -> Result<()> {
    let cluster = &project.cluster;
    let is_wanted = selection.is_everything() || !access::selected(cluster, selection).is_empty();
    if cluster.machines.is_none() || !is_wanted {
        return Ok(());
    }
    let session = match Session::announce(context, project, choice) {
        Err(error) if error.is::<Exit>() => {
            plan.warnings
                .push(format!("managed pools are left out: {error}"));
            return Ok(());
        }
        session => session,
    };
    let mut objects = objects::preview(context, project)?;
    objects.retain(|object| object.kind() != "Secret");
    let read = |session: Session| {
        if session.is_own && selection.is_everything() && matches!(nodes, Nodes::NoApi) {
            return Ok(Inventory::new(&cluster.name));
        }
        let site = session.site();
        let inventory = site.survey_what_exists(&objects, Depth::Public)?;
        if inventory.unserved.is_empty() {
            Writer::new(site, false).extend(&mut objects)?;
        }
        anyhow::Ok(inventory)
    };
    match session.and_then(read) {
        Ok(inventory) => plan.add_machines(cluster, selection, &objects, &inventory),
        Err(error) => plan.add_unreached_machines(cluster, selection, &format!("{error:#}")),
    }
    Ok(())
}
