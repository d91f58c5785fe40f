//! `kbuild reapply`

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::plan::{Reach, checked};
use super::project::Project;
use super::{Context, Exit, output, rollout};
use crate::cluster::{Arch, Name};
use crate::converge::{Errand, Unfinished};
use crate::metal::record::{Record, Stage};
use crate::plan::{Answer, Plan, PlanFile, Selection, Survey};

const PLAN_SIZE_LIMIT: u64 = 256 << 20;

/// Bring the hosts to what the spec says, a few at a time
///
/// Listed hosts are reached over ssh, and pools that pull through their object store. A change that
/// breaks a host undoes itself, and the rollout stops.
#[derive(clap::Args, Default)]
pub struct Args {
    /// Do exactly what `plan --out` saved there, or refuse
    #[arg(value_name = "PLANFILE", conflicts_with_all = ["pools", "hosts"])]
    plan_file: Option<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    /// Apply even from a checkout that lacks a host's commit or CA
    #[arg(long)]
    force: bool,
    /// Apply even a config or an image that has failed on a host before
    #[arg(long)]
    retry: bool,
    /// Leave images out: build none, and reboot no host
    #[arg(long)]
    config_only: bool,
    #[command(flatten)]
    reach: Reach,
    /// The user has been asked already.
    #[arg(skip)]
    is_agreed: bool,
    /// It serves another command, which a name server must not hold up.
    #[arg(skip)]
    is_step: bool,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let (plan, unfinished) = converge(context, &pinned(context)?, args)?;
    rollout::report(context, plan, unfinished, "changed")
}

/// For a command of which this is one step. It reports only if it fails.
pub fn as_step(
    context: &Context,
    project: &Project,
    reach: Reach,
    retry: bool,
    is_agreed: bool,
) -> Result<()> {
    let args = Args {
        retry,
        reach,
        is_agreed,
        config_only: true,
        is_step: true,
        ..Args::default()
    };
    let (plan, unfinished) = converge(context, project, &args)?;
    match unfinished.is_empty() {
        true => Ok(()),
        false => rollout::report(context, plan, unfinished, "changed"),
    }
}

/// Prints no report. For a host that has just come to count. The user has been asked.
pub fn one_host(context: &Context, name: &str) -> Result<()> {
    let mut args = Args {
        is_agreed: true,
        ..Args::default()
    };
    args.selection.hosts.push(name.into());
    let (plan, unfinished) = converge(context, &pinned(context)?, &args)?;
    let errors = plan.hosts.into_iter().filter_map(|it| it.error);
    match unfinished.into_iter().map(|it| it.why).chain(errors).next() {
        Some(why) => anyhow::bail!("{name}: {}", crate::words::quoted_lines(&why)),
        None => Ok(()),
    }
}

/// The project, with the programs pinned that its config names.
pub fn pinned(context: &Context) -> Result<Project> {
    let mut project = Project::load(context)?;
    let needs_programs = (project.cluster.stock_pools()).any(|(pool, _)| pool.runs_kubernetes());
    super::lock::pin_pools(context, &mut project, |_| needs_programs)?;
    if (project.cluster.stock_pools()).any(|(_, own)| own.mirrors.is_empty()) {
        super::lock::pin_agents(context, &mut project)?;
    }
    Ok(project)
}

fn converge(context: &Context, project: &Project, args: &Args) -> Result<(Plan, Vec<Unfinished>)> {
    let reviewed = args.plan_file.as_deref().map(read_plan).transpose()?;
    let selection = reviewed
        .as_ref()
        .map_or(&args.selection, |file| &file.selection);
    rollout::check_selection(&args.selection, project)?;
    super::machines::remind(
        project,
        selection,
        "`kbuild machines apply` starts and replaces",
    );
    let programs = |arch: Arch, name: &str| {
        let (graph, offline) = (context.graph()?, context.globals.offline);
        let lock = crate::lock::read(&project.dir)?.unwrap_or_default();
        let supply = context.supply(project, &graph)?;
        let ask_cache = |inputs: &[_]| supply.inputs(inputs);
        graph.repairing(|| lock.read_program(&graph, arch, name, offline, &ask_cache))
    };
    let images = |name: &Name| super::images::offer(context, project, name, true);
    let fleet = (args.reach.fleet(context, project)?).with_programs(&programs);
    let fleet = fleet.with_images((!args.config_only).then_some(&images));
    let intent = fleet.intend()?;
    let mut comparison = checked(fleet.compare(selection))?;
    super::cache::pin_nodes(context, project, &comparison.survey, true);
    super::groups::remark(context, project, &comparison.survey);
    let needs_dns = selection.is_everything() && !args.force && !args.is_step;
    let mut dns = super::dns::Step::find(context, project, selection, needs_dns)?;
    dns.show(&mut comparison.plan);
    if let Some(reviewed) = &reviewed {
        reviewed.check(&project.cluster, &comparison.goals, &comparison.plan)?;
    }
    check_orders(project, &comparison.survey)?;
    let refusals = comparison.refusals(args.force, args.retry);
    if !refusals.is_empty() {
        // Nothing was published, and a report has no way to say so.
        comparison.plan.others.clear();
        return Ok((comparison.plan, refusals));
    }
    comparison.publication.check(args.force)?;
    let is_exact = reviewed.is_some();
    if !is_exact && !args.is_agreed {
        rollout::confirm(context, &comparison, "to change")?;
    }
    fleet.check_store(&comparison)?;
    let errand = Errand::Apply {
        retry: args.retry,
        is_exact,
    };
    fleet.while_holding(intent, comparison, |comparison| {
        let mut comparison = fleet.issue(comparison, selection, args.force)?;
        dns.before_hosts()?;
        fleet.publish_documents(&mut comparison, args.force)?;
        for line in fleet.prepare_launches(&comparison)? {
            output::note(&line);
        }
        if let Some(line) = fleet.snapshot_before_upgrade(comparison.plan.shift)? {
            output::note(&line);
        }
        let unfinished = fleet.carry_out(errand, &comparison, &mut rollout::Meter::new(context));
        let is_done = unfinished.is_empty() && comparison.is_whole(args.force);
        dns.after_hosts(is_done && !args.config_only)?;
        dns.show(&mut comparison.plan);
        if is_done {
            fleet.record_spec();
        }
        Ok((comparison.plan, unfinished))
    })
}

/// A host that joined with an order pending would be erased, undrained, at its next network boot.
fn check_orders(project: &Project, survey: &Survey) -> Result<()> {
    let record = Record::read(&project.places.record_dir)?;
    for (name, answer) in &survey.hosts {
        let entry = record.of(name);
        let is_pending = entry.order.is_some() && entry.stage != Some(Stage::Entrusted);
        anyhow::ensure!(
            !(is_pending && matches!(answer, Answer::Reached(_)) && !survey.is_set_up(name)),
            "{name} is yet to be installed, so no host was changed; let `kbuild serve` do that, or \
             run `kbuild machines install {name} --cancel`"
        );
    }
    Ok(())
}

fn read_plan(path: &Path) -> Result<PlanFile, Exit> {
    let read = || {
        let mut bytes = Vec::new();
        std::fs::File::open(path)?
            .take(PLAN_SIZE_LIMIT)
            .read_to_end(&mut bytes)?;
        PlanFile::parse(&bytes)
    };
    read().map_err(|error| Exit::WrongCall(format!("cannot use {}: {error:#}", path.display())))
}
