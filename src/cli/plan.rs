//! `kbuild plan`

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use time::OffsetDateTime;

use super::project::Project;
use super::{Context, Exit, output};
use crate::cluster::{Invalid, Name};
use crate::converge::{Comparison, Fleet};
use crate::git;
use crate::lock;
use crate::machines::client::Choice;
use crate::plan::against::{self, Version};
use crate::plan::{Goal, HostPlan, Plan, PlanFile, Selection};
use crate::secrets::Secrets;
use crate::words::{printable, quoted_lines, some_of};

/// Show what would change on each host, and why
///
/// It compares the spec with what the hosts hold, and shows what `kbuild reapply` and `kbuild machines
/// apply` would do.
#[derive(clap::Args)]
pub struct Args {
    /// Compare with a commit, and contact no host
    #[arg(long, value_name = "GIT-REF", conflicts_with = "out")]
    against: Option<String>,
    /// Save the plan, so that `reapply FILE` does exactly this or refuses
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Exit with status 3 if there are changes
    #[arg(long)]
    exit_code: bool,
    /// How to print it
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// Leave images out: build none, and reboot no host
    #[arg(long, conflicts_with = "against")]
    config_only: bool,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    reach: Reach,
    #[command(flatten)]
    choice: Choice,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    /// For a comment on a pull request
    Markdown,
}

#[derive(clap::Args, Clone, Copy, Default)]
pub struct Reach {
    /// How many hosts to talk to at once [default: 32, or 8 through a bastion]
    #[arg(long, value_name = "N")]
    parallel: Option<NonZeroUsize>,
}

impl Reach {
    pub fn fleet<'a>(&self, context: &'a Context, project: &'a Project) -> Result<Fleet<'a>> {
        super::groups::check_offline(context, project)?;
        let parallel = self.parallel.map(NonZeroUsize::get);
        Fleet::new(
            &project.cluster,
            &project.places,
            parallel,
            context.progress(),
        )
    }
}

/// A name that no host or node has is a wrong call.
pub fn checked<T>(result: Result<T>) -> Result<T> {
    result.map_err(
        |error| match error.chain().count() == 1 && error.is::<Invalid>() {
            true => wrong_call(error).into(),
            false => error,
        },
    )
}

pub fn secrets(project: &Project) -> Result<Secrets> {
    Secrets::read(&project.places.secrets, &project.cluster.name)
}

fn wrong_call(error: impl ToString) -> Exit {
    Exit::WrongCall(error.to_string())
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    if context.globals.json && args.format == Format::Markdown {
        return Err(wrong_call("give either --json or --format markdown").into());
    }
    let project = Project::load(context)?;
    let (plan, saved) = match &args.against {
        Some(reference) => (against_commit(&project, reference, args)?, Ok(())),
        None => {
            args.selection
                .check_spec(&project.cluster)
                .map_err(wrong_call)?;
            let images = |name: &Name| super::images::offer(context, &project, name, false);
            let fleet = args.reach.fleet(context, &project)?;
            let fleet = fleet.with_images((!args.config_only).then_some(&images));
            let Comparison {
                goals,
                mut plan,
                survey,
                publication,
                ..
            } = checked(fleet.compare(&args.selection))?;
            super::cache::pin_nodes(context, &project, &survey, false);
            super::dns::Step::find(context, &project, &args.selection, false)?.show(&mut plan);
            let saved =
                (publication.check_read()).and_then(|()| save(&project, args, &goals, &plan));
            super::groups::remark(context, &project, &survey);
            plan.show_scaling();
            let (choice, selection) = (&args.choice, &args.selection);
            super::machines::plan::add(
                context,
                &project,
                choice,
                selection,
                &survey.nodes,
                &mut plan,
            )?;
            (plan, saved)
        }
    };
    let verdict = (args.exit_code && plan.has_changes()).then_some(Exit::Changes);
    let finished = match args.format {
        Format::Text => finish(context, &plan, "to change", verdict),
        Format::Markdown => {
            let (name, is_full) = (&project.cluster.name, context.globals.verbose > 0);
            let text = plan.markdown(name, &errors(&plan), is_full);
            conclude(&plan, output::line(&text), verdict)
        }
    };
    saved.and(finished)
}

fn against_commit(project: &Project, reference: &str, args: &Args) -> Result<Plan> {
    let old = git::project_at(&project.spec_path, reference);
    let old = old.map_err(|error| match error.is::<git::NoSuchCommit>() {
        true => wrong_call(error).into(),
        false => error,
    })?;
    let old = old.as_ref().map(|old| Version {
        cluster: &old.cluster,
        secrets: &old.secrets,
        lock: old.lock.as_ref(),
    });
    let (secrets, lock) = (secrets(project)?, lock::read(&project.dir)?);
    let new = Version {
        cluster: &project.cluster,
        secrets: &secrets,
        lock: lock.as_ref(),
    };
    let clusters = Vec::from_iter(old.iter().chain([&new]).map(|version| version.cluster));
    args.selection.check(&clusters).map_err(wrong_call)?;
    let mut plan = against::compare(old, new, &args.selection, OffsetDateTime::now_utc())?;
    if old.is_none() {
        (plan.warnings).push(format!(
            "{reference} has no such spec, so everything is new"
        ));
    }
    Ok(plan)
}

fn save(project: &Project, args: &Args, goals: &[Goal], plan: &Plan) -> Result<()> {
    let Some(path) = &args.out else {
        return Ok(());
    };
    let write = || {
        let file = PlanFile::new(&project.cluster, &args.selection, goals, plan)?;
        anyhow::Ok(kbuild_store::atomic::write(path, &file.to_bytes()?, 0o644)?)
    };
    write().with_context(|| format!("cannot save the plan as {}", path.display()))
}

/// Prints `plan`, and ends as a failure if any host has one, or else with `verdict`.
pub fn finish(context: &Context, plan: &Plan, changed: &str, verdict: Option<Exit>) -> Result<()> {
    let printed = match context.globals.json {
        true => output::json(plan),
        false => output::line(&describe(context, plan, changed)),
    };
    conclude(plan, printed, verdict)
}

fn conclude(plan: &Plan, printed: Result<()>, verdict: Option<Exit>) -> Result<()> {
    for warning in &plan.warnings {
        output::warning(&printable(warning));
    }
    let failure = report_plan(plan);
    // A failure to print must not hide this one.
    (failure.or(verdict)).map_or(printed, |exit| Err(exit.into()))
}

/// `changed` is what to say of the hosts that differ.
pub fn describe(context: &Context, plan: &Plan, changed: &str) -> String {
    plan.describe(changed, context.globals.verbose > 0)
}

/// Prints the errors of a plan's hosts and pools, and gives the exit that any calls for.
pub fn report_plan(plan: &Plan) -> Option<Exit> {
    report(&errors(plan))
}

fn errors(plan: &Plan) -> Vec<String> {
    fn error(one: &HostPlan) -> (&str, Option<&str>) {
        (&one.name, one.error.as_deref())
    }
    error_lines(plan.hosts.iter().map(error), plan.pools.iter().map(error))
}

/// From the names of hosts and of pools, each with its error if it has one.
pub fn error_lines<'a>(
    hosts: impl Iterator<Item = (&'a str, Option<&'a str>)>,
    pools: impl Iterator<Item = (&'a str, Option<&'a str>)>,
) -> Vec<String> {
    let mut lines = grouped(hosts.filter_map(|(name, why)| Some((name, why?))));
    lines.extend(
        pools.filter_map(|(name, why)| {
            Some(format!("{}: {}", pool_label(name), quoted_lines(why?)))
        }),
    );
    lines
}

/// A pool, in a list of hosts.
pub fn pool_label(name: &str) -> String {
    format!("pool {name}")
}

/// Prints each error, and gives the exit that any calls for.
pub fn report(lines: &[String]) -> Option<Exit> {
    lines.iter().for_each(|line| output::error(line));
    lines.first().map(|_| Exit::Failed)
}

/// From pairs of a host and a text, one line for each text.
pub fn grouped<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<String> {
    let mut hosts: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (host, text) in pairs {
        hosts.entry(text).or_default().push(host);
    }
    let mut groups = Vec::from_iter(hosts);
    groups.sort_by_key(|(_, hosts)| hosts.first().copied());
    let line = |(text, hosts): (&str, Vec<&str>)| {
        format!("{}: {}", some_of(hosts.into_iter(), 8), quoted_lines(text))
    };
    groups.into_iter().map(line).collect()
}
