//! `kbuild wait`

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;

use super::machines::{self, access};
use super::plan::{Reach, grouped, pool_label};
use super::project::Project;
use super::status::{Statuses, Wanted};
use super::{Context, Exit, output};
use crate::cluster::Span;
use crate::machines::client::Choice;
use crate::plan::{Selection, Survey};
use crate::words::count;

const PAUSE: Duration = Duration::from_secs(2);
const MOST_LINES: usize = 10;

/// Wait until every host is up to date, healthy and Ready
#[derive(clap::Args)]
pub struct Args {
    /// Give up after this long, such as 90s or 1h
    #[arg(long, value_name = "TIME", default_value = "10m")]
    timeout: Span,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    reach: Reach,
    #[command(flatten)]
    choice: Choice,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let wanted = Wanted::new(&project, &args.selection)?;
    let managed = access::selected(&project.cluster, &args.selection);
    if wanted.is_empty() && !managed.is_empty() {
        let session = access::Session::announce(context, &project, &args.choice)?;
        let args = machines::wait::Args {
            timeout: args.timeout,
            only: Some(machines::wait::Subject::Machines),
            pools: managed.into_iter().map(str::to_owned).collect(),
        };
        return machines::wait::run(&session, &args);
    }
    machines::remind(
        &project,
        &args.selection,
        "`kbuild machines wait` waits for",
    );
    // A new fleet each time, since one remembers which hosts it could not reach.
    let survey = || wanted.survey(&args.reach.fleet(context, &project)?);
    // Each round costs a request for each node that pulls, and none has news more often.
    let pull = project
        .cluster
        .pull
        .as_ref()
        .filter(|_| !wanted.pools.is_empty());
    let pause = pull.map_or(PAUSE, |pull| PAUSE.max(pull.interval.duration() / 4));
    let timeout = args.timeout.duration();
    let all = watch(&wanted, timeout, pause, survey)?;

    let (Statuses { hosts, pools, .. }, lines) = (&all, waiting_for(&all));
    let is_done = lines.is_empty();
    let printed = match context.globals.json {
        true => output::json(&json!({ "converged": is_done, "hosts": hosts, "pools": pools })),
        false if is_done => output::line(&format!("{} converged.", count(hosts.len(), "host"))),
        false => Ok(()),
    };
    if is_done {
        return printed;
    }
    let left = match hosts.iter().filter(|host| !host.converged).count() {
        0 => count(
            pools
                .iter()
                .filter(|pool| !pool.waiting_for.is_empty())
                .count(),
            "pool",
        ),
        left => count(left, "host"),
    };
    let lines = lines.join("\n  ");
    let seconds = timeout.as_secs();
    output::error(&format!(
        "after {seconds}s, still waiting for {left}:\n  {lines}"
    ));
    Err(Exit::Failed.into())
}

/// Every round asks every host, since an answer from an earlier round may no longer hold.
fn watch(
    wanted: &Wanted,
    timeout: Duration,
    pause: Duration,
    survey: impl Fn() -> Result<Survey>,
) -> Result<Statuses> {
    let start = Instant::now();
    let (mut earlier, mut told): (Option<Survey>, _) = (None, Vec::new());
    loop {
        let survey = survey()?;
        let all = wanted.statuses(&survey, earlier.as_ref());
        let left = timeout.saturating_sub(start.elapsed());
        let mut lines = waiting_for(&all);
        if lines.is_empty() || left.is_zero() {
            return Ok(all);
        }
        if lines.len() > MOST_LINES {
            let more = lines.split_off(MOST_LINES).len();
            lines.push(format!("and {more} more"));
        }
        if lines != told {
            output::note(&format!("Waiting for:\n  {}", lines.join("\n  ")));
        }
        (earlier, told) = (Some(survey), lines);
        thread::sleep(pause.min(left));
    }
}

fn waiting_for(Statuses { hosts, pools, .. }: &Statuses) -> Vec<String> {
    let labels = Vec::from_iter(pools.iter().map(|pool| pool_label(&pool.name)));
    let pools = labels
        .iter()
        .zip(pools)
        .map(|(label, pool)| (label.as_str(), &pool.waiting_for));
    let all = hosts
        .iter()
        .map(|host| (host.name.as_str(), &host.waiting_for))
        .chain(pools);
    grouped(all.flat_map(|(name, whys)| whys.iter().map(move |why| (name, why.as_str()))))
}
