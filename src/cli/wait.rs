use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use time::OffsetDateTime;

use super::plan::{Reach, goals, grouped};
use super::project::{Project, count};
use super::{Context, Exit, output};
use crate::cluster::Span;
use crate::plan::status::{HostStatus, View};
use crate::plan::{Goal, Selection, Survey};

const PAUSE: Duration = Duration::from_secs(2);
const MOST_LINES: usize = 10;

/// Wait until every host holds its config and is healthy, and its Node is Ready
#[derive(clap::Args)]
pub struct Args {
    /// Give up after this long, such as 90s or 1h
    #[arg(long, value_name = "TIME", default_value = "10m")]
    timeout: Span,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    reach: Reach,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let (goals, secrets) = goals(&project, &args.selection)?;
    // A new fleet each time, since one remembers which hosts it could not reach.
    let survey = || {
        args.reach
            .fleet(context, &project)?
            .survey(&goals, &secrets)
    };
    let timeout = args.timeout.duration();
    let hosts = watch(&project, &goals, timeout, survey)?;

    let left = hosts.iter().filter(|host| !host.converged).count();
    let printed = match context.globals.json {
        true => output::json(&json!({ "converged": left == 0, "hosts": hosts })),
        false if left == 0 => output::line(&format!("{} converged.", count(hosts.len(), "host"))),
        false => Ok(()),
    };
    if left == 0 {
        return printed;
    }
    let (left, lines) = (count(left, "host"), waiting_for(&hosts).join("\n  "));
    let seconds = timeout.as_secs();
    output::error(&format!(
        "after {seconds}s, still waiting for {left}:\n  {lines}"
    ));
    Err(Exit::Failed.into())
}

/// Every round asks every host, since an answer from an earlier round may no longer hold.
fn watch(
    project: &Project,
    goals: &[Goal],
    timeout: Duration,
    survey: impl Fn() -> Result<Survey>,
) -> Result<Vec<HostStatus>> {
    let start = Instant::now();
    let (mut earlier, mut told): (Option<Survey>, _) = (None, Vec::new());
    loop {
        let survey = survey()?;
        let view = View {
            cluster: &project.cluster,
            survey: &survey,
            earlier: earlier.as_ref(),
            now: OffsetDateTime::now_utc(),
        };
        let hosts: Vec<_> = goals.iter().map(|goal| view.status(goal)).collect();
        let left = timeout.saturating_sub(start.elapsed());
        let mut lines = waiting_for(&hosts);
        if lines.is_empty() || left.is_zero() {
            return Ok(hosts);
        }
        if lines.len() > MOST_LINES {
            let more = lines.split_off(MOST_LINES).len();
            lines.push(format!("and {more} more"));
        }
        if lines != told {
            output::note(&format!("Waiting for:\n  {}", lines.join("\n  ")));
        }
        (earlier, told) = (Some(survey), lines);
        thread::sleep(PAUSE.min(left));
    }
}

fn waiting_for(hosts: &[HostStatus]) -> Vec<String> {
    grouped(
        hosts.iter().flat_map(|host| {
            (host.waiting_for.iter()).map(|why| (host.name.as_str(), why.as_str()))
        }),
    )
}
