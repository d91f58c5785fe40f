//! `kbuild machines wait`

use anyhow::Result;
use serde_json::json;

use super::access::{self, Session};
use super::watch;
use crate::cli::output;
use crate::cluster::Span;
use crate::converge::api::status_of;
use crate::machines::inventory::Inventory;
use crate::machines::live::{Id, Live};
use crate::machines::readiness::Standing;
use crate::machines::survey::{Depth, Site};
use crate::machines::{controllers, revision};
use crate::plan::Selection;
use crate::render::objects::{Object, Part};
use crate::words::count;

#[derive(clap::Args)]
pub struct Args {
    /// Give up after this long, such as 90s or 1h
    #[arg(long, value_name = "TIME", default_value = "30m")]
    pub timeout: Span,
    /// Wait for this alone
    #[arg(long = "for", value_enum, value_name = "WHAT")]
    pub only: Option<Subject>,
    /// Only this pool; may be repeated
    #[arg(long = "pool", value_name = "POOL", value_delimiter = ',')]
    pub pools: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Subject {
    /// The CRDs, the controller and its webhook
    Controller,
    /// The pools' machines
    Machines,
}

pub fn run(session: &Session, args: &Args) -> Result<()> {
    let known = access::selected(&session.project.cluster, &Selection::default());
    access::check_pools(&args.pools, &known)?;
    let (site, objects) = (session.site(), session.outline()?);
    let (mut standings, mut minds_controller) = (Vec::new(), args.only != Some(Subject::Machines));
    let lines = watch::watch(args.timeout, || {
        let inventory = site.survey(&objects, Depth::Machines)?;
        let mut lines = Vec::from_iter(inventory.unserved.iter().map(ToString::to_string));
        match minds_controller.then(|| controllers::waiting_for(site)) {
            Some(Err(error)) if status_of(&error) == Some(403) && args.only.is_none() => {
                output::warning(&format!("the controller is not waited for: {error}"));
                minds_controller = false;
            }
            waits => lines.extend(waits.transpose()?.into_iter().flatten()),
        }
        if args.only != Some(Subject::Controller) {
            standings = standings_of(site, &objects, &inventory, &args.pools)?;
        }
        for it in &standings {
            let whys = it.waiting_for.iter();
            lines.extend(whys.map(|why| format!("pool {} ({}): {why}", it.pool, it.id)));
        }
        Ok(lines)
    })?;
    let printed = match (session.context.globals.json, lines.is_empty(), args.only) {
        (true, converged, _) => output::json(&json!({
            "server": session.server.name,
            "converged": converged,
            "waiting_for": lines,
            "machines": standings,
        })),
        (false, true, Some(Subject::Controller)) => output::line("The controller is ready."),
        (false, true, _) => {
            let ready = standings.iter().map(|it| it.ready as usize).sum();
            let (machines, pools) = (count(ready, "machine"), count(standings.len(), "pool"));
            output::line(&format!("{machines} ready, in {pools}."))
        }
        (false, false, _) => Ok(()),
    };
    watch::conclude(args.timeout, &lines).and(printed)
}

/// Of `pools`, or with none of all.
pub fn standings(session: &Session, pools: &[String]) -> Result<Vec<Standing>> {
    let (site, objects) = (session.site(), session.outline()?);
    let inventory = site.survey_what_exists(&objects, Depth::Machines)?;
    standings_of(site, &objects, &inventory, pools)
}

fn standings_of(
    site: Site,
    objects: &[Object],
    inventory: &Inventory,
    pools: &[String],
) -> Result<Vec<Standing>> {
    let mut all = Vec::new();
    for group in objects
        .iter()
        .filter(|it| matches!(it.part, Part::Group { .. }))
    {
        let mut standing = Standing::in_inventory(group, inventory);
        if !pools.is_empty() && !pools.contains(&standing.pool) {
            continue;
        }
        let user_data =
            (objects.iter()).find(|it| it.part == Part::UserData && it.pool == group.pool);
        if let Some((user_data, live)) = user_data.zip(inventory.get(&standing.id))
            && !standing.waiting_for.is_empty()
        {
            let (secrets, id) = (
                site.server.resource("v1", "Secret")?,
                Id::of(&user_data.body),
            );
            // It is a hint, for which a user needs no right to read Secrets.
            if let Ok(found) = site.server.find(&secrets, &id.namespace, &id.name) {
                let found = found.map(|body| Live::new(&secrets, body));
                (standing.waiting_for).extend(revision::mismatch(inventory, live, found.as_ref()));
            }
        }
        all.push(standing);
    }
    Ok(all)
}
