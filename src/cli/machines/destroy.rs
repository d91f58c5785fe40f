//! `kbuild machines destroy`

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde_json::json;

use super::access::{self, Session};
use super::{report, watch};
use crate::cli::output;
use crate::cluster::Span;
use crate::machines::changes::{Action, Change};
use crate::machines::inventory::Inventory;
use crate::machines::live::{Live, Sort};
use crate::machines::resource::Resource;
use crate::machines::survey::{Depth, Site};
use crate::machines::writer::{Writer, refused};
use crate::machines::{Obstacles, teardown};
use crate::plan::Selection;
use crate::words::count;

#[derive(clap::Args)]
pub struct Args {
    /// Only this pool; may be repeated
    #[arg(long = "pool", value_name = "POOL", value_delimiter = ',')]
    pub(super) pools: Vec<String>,
    /// Show what would be deleted, and change nothing
    #[arg(long)]
    pub(super) dry_run: bool,
    /// End the machines without evicting their pods, whatever disruption budgets say
    #[arg(long)]
    pub(super) no_drain: bool,
    /// Stop waiting after this long, such as 90s or 1h
    #[arg(long, value_name = "TIME", default_value = "30m")]
    timeout: Span,
    #[command(flatten)]
    pub(super) listed: super::listed::Options,
}

const UNCHANGED: &str = "nothing was deleted";

pub fn run(session: &Session, args: &Args) -> Result<()> {
    let (site, objects) = (session.site(), session.outline()?);
    let writer = Writer::new(site, false);
    let survey = || site.survey_what_exists(&objects, Depth::Everything);
    let inventory = survey().context(UNCHANGED)?;
    let in_spec = access::selected(&session.project.cluster, &Selection::default());
    let known = BTreeSet::from_iter(inventory.ours().filter_map(Live::pool).chain(in_spec));
    access::check_pools(&args.pools, &Vec::from_iter(known))?;

    let doomed = teardown::doomed(&inventory, &args.pools);
    let machines = doomed
        .iter()
        .copied()
        .filter(|live| live.sort() == Sort::Machine);
    let machines = Vec::from_iter(machines);
    let undrained = if args.no_drain { &machines[..] } else { &[] };
    let mut lines = teardown::objections(&inventory, &doomed, &args.pools);
    lines.extend(own_ground(site, &inventory, &machines));
    for live in doomed
        .iter()
        .filter(|it| teardown::needs_deleting(&inventory, it))
    {
        lines.extend(refused(writer.dry().delete(live))?);
    }
    if let Some(machine) = undrained.iter().find(|it| it.node().is_some()) {
        lines.extend(refused(writer.dry().skip_drain(machine))?);
    }
    Obstacles::check(lines).context(UNCHANGED)?;

    let change = |live: &&Live| Change::new(&live.id, inventory.root(live).pool(), Action::Delete);
    let changes = Vec::from_iter(doomed.iter().map(change));
    report::show(session, &changes)?;
    if !args.dry_run && !doomed.is_empty() {
        let (cluster, machines) = (site.cluster, count(machines.len(), "machine"));
        session.insist(&format!(
            "Destroy these objects of cluster {cluster}, with {machines}?"
        ))?;
        undrained
            .iter()
            .try_for_each(|machine| writer.skip_drain(machine))?;
        let mut ancestors = BTreeSet::from_iter(doomed.iter().map(|live| live.uid().to_owned()));
        let lines = watch::watch(args.timeout, || {
            take_down(writer, &args.pools, &mut ancestors, survey)
        })?;
        if session.context.globals.json && !lines.is_empty() {
            // A failure to print must not hide this one.
            let _ = output::json(&json!({ "server": session.server.name, "waiting_for": lines }));
        }
        watch::conclude(args.timeout, &lines)?;
    }
    report::conclude(session, &changes, args.dry_run, &inventory.warnings)
}

/// Deletes all that can go now, and gives what is in the way of the rest.
fn take_down(
    writer: Writer,
    pools: &[String],
    ancestors: &mut BTreeSet<String>,
    survey: impl Fn() -> Result<Inventory>,
) -> Result<Vec<String>> {
    let mut deleted = BTreeSet::new();
    loop {
        let mut inventory = survey()?;
        inventory.ancestors.clone_from(ancestors);
        let doomed = teardown::doomed(&inventory, pools);
        ancestors.extend(doomed.iter().map(|live| live.uid().to_owned()));
        let due = teardown::due(&inventory, &doomed);
        let next = due
            .iter()
            .filter(|live| teardown::needs_deleting(&inventory, live));
        // What a controller keeps making anew is deleted once in a round.
        let next = Vec::from_iter(next.filter(|live| deleted.insert(live.id.clone())));
        if next.is_empty() {
            return Ok(due.iter().map(|live| teardown::lingering(live)).collect());
        }
        next.into_iter().try_for_each(|live| writer.delete(live))?;
    }
}

/// A cluster that manages itself would lose its controllers half way.
fn own_ground(site: Site, inventory: &Inventory, machines: &[&Live]) -> Option<String> {
    let nodes = Resource::new("v1", "Node", "nodes");
    let is_here = |machine: &&&Live| {
        let node = machine
            .node()
            .map(|name| site.server.api().find(&nodes.path(None, name)));
        let id = &machine.body["spec"]["providerID"];
        matches!(node, Some(Ok(Some(node))) if !id.is_null() && node["spec"]["providerID"] == *id)
    };
    let mut vital = machines
        .iter()
        .filter(|it| inventory.root(it).sort() == Sort::ControlPlane);
    vital.find(is_here).map(|machine| {
        format!(
            "this server runs on {}; move the objects to another cluster with `clusterctl move`, \
             and destroy them there",
            machine.id
        )
    })
}
