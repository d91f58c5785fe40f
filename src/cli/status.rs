use anyhow::Result;
use serde_json::json;
use time::OffsetDateTime;

use super::plan::{Reach, goals, grouped, report};
use super::project::Project;
use super::{Context, output};
use crate::plan::status::{Hashes, HostStatus, View};
use crate::plan::{Selection, printable};

/// Show what each host holds, and how it is
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    reach: Reach,
}

const HEADINGS: [&str; 10] = [
    "HOST", "POOL", "WANTED", "ACTUAL", "GEN", "BY", "DRIFT", "HEALTH", "NODE", "EXPIRES",
];

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let (goals, secrets) = goals(&project, &args.selection)?;
    let survey = args
        .reach
        .fleet(context, &project)?
        .survey(&goals, &secrets)?;
    let view = View {
        cluster: &project.cluster,
        survey: &survey,
        earlier: None,
        now: OffsetDateTime::now_utc(),
    };
    let hosts: Vec<_> = goals.iter().map(|goal| view.status(goal)).collect();
    let printed = match context.globals.json {
        true => output::json(&json!({ "hosts": hosts })),
        false => print(&hosts),
    };
    let errors = hosts.iter();
    let failure = report(errors.filter_map(|host| Some((&*host.name, host.error.as_deref()?))));
    failure.map_or(printed, |exit| Err(exit.into()))
}

fn print(hosts: &[HostStatus]) -> Result<()> {
    let headings = std::iter::once(HEADINGS.map(String::from));
    output::table(&Vec::from_iter(headings.chain(hosts.iter().map(row))))?;
    let mut notes = Vec::new();
    for host in hosts.iter().filter(|host| host.reached) {
        let failure = host.last_error.iter().map(|failure| {
            let day = day(failure.at.try_into().unwrap_or(i64::MAX));
            format!("last error, on {day}: {}", failure.why)
        });
        let all = host.waiting_for.iter().cloned().chain(failure);
        notes.extend(all.map(|note| (host.name.as_str(), note)));
    }
    let lines = grouped(notes.iter().map(|(host, note)| (*host, note.as_str())));
    let converged = hosts.iter().filter(|host| host.converged).count();
    let summary = format!("Hosts: {converged} of {} converged.", hosts.len());
    output::line(
        &[vec![String::new()], lines, vec![summary]]
            .concat()
            .join("\n"),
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
            false => Some("unreachable".into()),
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
