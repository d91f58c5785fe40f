//! `kbuild status`

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use time::OffsetDateTime;

use super::machines::{self, access};
use super::plan::{Reach, error_lines, grouped, report, secrets};
use super::project::Project;
use super::rollout::check_selection;
use super::{Context, Exit, output};
use crate::converge::Fleet;
use crate::machines::client::Choice;
use crate::machines::readiness::Standing;
use crate::plan::scaling::{self, GroupStatus};
use crate::plan::status::{Hashes, HostStatus, PoolStatus, View};
use crate::plan::{Goal, PoolGoal, Selection, Survey};
use crate::pull::Depth;
use crate::secrets::Secrets;
use crate::words::{count, printable};

/// Show what each host holds, and whether it is healthy
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    reach: Reach,
    #[command(flatten)]
    choice: Choice,
}

const HEADINGS: [&str; 10] = [
    "HOST", "POOL", "WANTED", "ACTUAL", "GEN", "BY", "DRIFT", "HEALTH", "NODE", "EXPIRES",
];

/// What the selected hosts and pools should hold.
pub struct Wanted<'a> {
    project: &'a Project,
    selection: &'a Selection,
    secrets: Secrets,
    goals: Vec<Goal<'a>>,
    pub pools: Vec<PoolGoal<'a>>,
}

#[derive(Serialize)]
pub struct Statuses {
    pub hosts: Vec<HostStatus>,
    pub pools: Vec<PoolStatus>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<GroupStatus>,
}

impl<'a> Wanted<'a> {
    pub fn new(project: &'a Project, selection: &'a Selection) -> Result<Self> {
        check_selection(selection, project)?;
        let secrets = secrets(project)?;
        Ok(Self {
            goals: Goal::all(
                &project.cluster,
                &secrets,
                selection,
                OffsetDateTime::now_utc(),
            )?,
            pools: PoolGoal::all(
                &project.cluster,
                &secrets,
                selection,
                OffsetDateTime::now_utc(),
            )?,
            project,
            selection,
            secrets,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.goals.is_empty() && self.pools.is_empty()
    }

    pub fn survey(&self, fleet: &Fleet) -> Result<Survey> {
        let mut survey = fleet.survey(&self.goals, &self.secrets)?;
        fleet.survey_pools(&self.pools, Depth::Names, &mut survey);
        let checked = self.selection.check_nodes(&self.project.cluster, &survey);
        checked.map_err(|invalid| Exit::WrongCall(invalid.to_string()))?;
        Ok(survey)
    }

    pub fn statuses(&self, survey: &Survey, earlier: Option<&Survey>) -> Statuses {
        let view = View {
            cluster: &self.project.cluster,
            now: OffsetDateTime::now_utc(),
            survey,
            earlier,
        };
        let mut hosts = Vec::from_iter(self.goals.iter().map(|goal| view.status(goal)));
        let (mut pools, mut groups) = (Vec::new(), Vec::new());
        for goal in &self.pools {
            let (mut pool, mut nodes) = view.pool(goal, self.selection);
            let wanted = (goal, self.selection);
            groups.extend(scaling::add_to_status(
                wanted, survey, &mut pool, &mut nodes,
            ));
            pools.push(pool);
            hosts.extend(nodes);
        }
        Statuses {
            hosts,
            pools,
            groups,
        }
    }
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let wanted = Wanted::new(&project, &args.selection)?;
    let survey = wanted.survey(&args.reach.fleet(context, &project)?)?;
    super::cache::pin_nodes(context, &project, &survey, false);
    super::groups::remark(context, &project, &survey);
    let all = wanted.statuses(&survey, None);
    let (machines, unseen) = match managed(context, &project, args) {
        Ok(machines) => (machines, None),
        Err(error) if error.is::<Exit>() => {
            output::warning(&format!("managed pools are left out: {error}"));
            (Vec::new(), None)
        }
        Err(error) => (
            Vec::new(),
            Some(printable(&format!("managed pools: {error:#}"))),
        ),
    };
    let is_all_managed = wanted.is_empty() && project.cluster.machines.is_some();
    let printed = match context.globals.json {
        true => output::json(&Report {
            all: &all,
            machines: &machines,
        }),
        false if is_all_managed => print_managed(&machines),
        false => print(&all).and_then(|()| print_managed(&machines)),
    };
    let hosts = all
        .hosts
        .iter()
        .map(|host| (&*host.name, host.error.as_deref()));
    let pools = all
        .pools
        .iter()
        .map(|pool| (&*pool.name, pool.error.as_deref()));
    let failure = report(&Vec::from_iter(
        error_lines(hosts, pools).into_iter().chain(unseen),
    ));
    failure.map_or(printed, |exit| Err(exit.into()))
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    all: &'a Statuses,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    machines: &'a [Standing],
}

fn managed(context: &Context, project: &Project, args: &Args) -> Result<Vec<Standing>> {
    let pools = access::selected(&project.cluster, &args.selection);
    if pools.is_empty() {
        return Ok(Vec::new());
    }
    let session = access::Session::announce(context, project, &args.choice)?;
    machines::wait::standings(
        &session,
        &Vec::from_iter(pools.into_iter().map(str::to_owned)),
    )
}

fn print_managed(machines: &[Standing]) -> Result<()> {
    machines.iter().try_for_each(|it| {
        let state = match it.waiting_for.is_empty() {
            true => format!(
                "{} up to date and ready",
                count(it.ready as usize, "machine")
            ),
            false => printable(&it.waiting_for.join("; ")),
        };
        output::line(&format!("Pool {} ({}): {state}.", it.pool, it.id))
    })
}

fn print(
    Statuses {
        hosts,
        pools,
        groups,
    }: &Statuses,
) -> Result<()> {
    let headings = std::iter::once(HEADINGS.map(String::from));
    output::table(&Vec::from_iter(headings.chain(hosts.iter().map(row))))?;
    let mut notes = Vec::new();
    for host in hosts.iter().filter(|host| host.error.is_none()) {
        let failure = host.last_error.iter().map(|failure| {
            let day = day(failure.at.try_into().unwrap_or(i64::MAX));
            format!("last error, on {day}: {}", failure.why)
        });
        let all = host.waiting_for.iter().cloned().chain(failure);
        notes.extend(all.map(|note| (host.name.as_str(), note)));
    }
    let mut lines = grouped(notes.iter().map(|(host, note)| (*host, note.as_str())));
    lines.extend(
        pools
            .iter()
            .filter(|pool| pool.error.is_none())
            .map(pool_line),
    );
    lines.extend(groups.iter().map(group_line));
    let converged = hosts.iter().filter(|host| host.converged).count();
    let summary = format!("Hosts: {converged} of {} converged.", hosts.len());
    output::line(
        &[vec![String::new()], lines, vec![summary]]
            .concat()
            .join("\n"),
    )
}

fn pool_line(pool: &PoolStatus) -> String {
    let release = |config, image: &Option<String>| match image {
        Some(image) => format!("{} with image {:.12}", hashes(config), printable(image)),
        None => hashes(config),
    };
    let stable = pool.stable.map(|it| release(it, &pool.stable_image));
    let stable = stable.unwrap_or_else(|| "nothing".into());
    let mut parts = vec![count(pool.nodes, "node"), format!("new ones take {stable}")];
    let candidate = pool.candidate.map(|it| release(it, &pool.candidate_image));
    parts.extend(candidate.map(|candidate| format!("candidate {candidate} on {}", pool.admitted)));
    parts.extend((pool.gone > 0).then(|| format!("{} gone", pool.gone)));
    parts.extend(pool.waiting_for.iter().map(|why| printable(why)));
    format!("Pool {}: {}.", pool.name, parts.join("; "))
}

fn group_line(
    GroupStatus {
        group, instances, ..
    }: &GroupStatus,
) -> String {
    let mut states = BTreeMap::from([("current", 0)]);
    for instance in instances {
        *states.entry(instance.state).or_default() += 1;
    }
    let states = Vec::from_iter(states.iter().map(|(state, n)| format!("{n} {state}")));
    let (name, desired) = (&group.name, group.desired);
    format!(
        "Scaling group {name}: wants {desired}; {}.",
        states.join(", ")
    )
}

fn row(host: &HostStatus) -> [String; 10] {
    let generation = host.generation.as_ref();
    let number = generation.map(|one| match one.confirmed {
        true => one.number.to_string(),
        false => format!("{} (pending)", one.number),
    });
    let tally = |count: usize, none: &str, some: &str| {
        generation.map(|_| match count {
            0 => none.to_owned(),
            _ => format!("{count} {some}"),
        })
    };
    let unwell = host.health.iter().filter(|one| one.problem.is_some());
    let cells = [
        Some(host.name.to_string()),
        Some(host.pool.to_string()),
        Some(hashes(host.wanted)),
        match host.reached {
            true => host.actual.map(hashes),
            false => host.error.as_ref().map(|_| "unreachable".into()),
        },
        number,
        generation.and_then(|one| one.applied_by.as_deref().map(printable)),
        tally(host.drift.len(), "none", "drifted"),
        tally(unwell.count(), "ok", "failing"),
        host.node.map(|node| node.name().into()),
        host.certificate.as_ref().map(|one| day(one.expires_at)),
    ];
    cells.map(|cell| cell.unwrap_or_else(|| "-".into()))
}

/// The pool's layer, and the host's if it has one.
fn hashes(hashes: Hashes) -> String {
    let layers = std::iter::once(hashes.config).chain(hashes.host_config);
    Vec::from_iter(layers.map(|layer| layer.short())).join("+")
}

fn day(seconds: i64) -> String {
    let time = OffsetDateTime::from_unix_timestamp(seconds);
    time.map_or_else(|_| "?".into(), |time| time.date().to_string())
}
