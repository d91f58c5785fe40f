//! What `reapply` and `rollback` share: the question before, the progress, and the report after.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use super::plan::{describe, pool_label, report_plan};
use super::project::Project;
use super::{Context, Exit, output};
use crate::cluster::Name;
use crate::converge::{Comparison, Unfinished, Watcher};
use crate::plan::rollout::{Outcome, Step};
use crate::plan::{HostPlan, Plan, Selection};
use crate::words::{printable, some_of};

pub fn check_selection(selection: &Selection, project: &Project) -> Result<(), Exit> {
    let checked = selection.check_spec(&project.cluster);
    checked.map_err(|invalid| Exit::WrongCall(invalid.to_string()))
}

/// Asks only on a terminal.
pub fn confirm(context: &Context, comparison: &Comparison, changing: &str) -> Result<()> {
    let mut others = comparison.plan.others.iter();
    let has_work = comparison.has_work() || others.any(|it| it.name == crate::dns::PLAN_NAME);
    if !output::can_ask() || context.globals.yes || !has_work {
        return Ok(());
    }
    let mut plan = comparison.plan.clone();
    plan.show_scaling();
    output::note(&describe(context, &plan, changing));
    output::ask("Apply these changes?")
}

/// Ends as a failure unless every host is as planned.
pub fn report(
    context: &Context,
    mut plan: Plan,
    unfinished: Vec<Unfinished>,
    changed: &str,
) -> Result<()> {
    plan.show_scaling();
    let unfinished = BTreeMap::from_iter(
        unfinished
            .iter()
            .map(|one| ((one.is_pool, one.host.clone()), one)),
    );
    let find = |is_pool, name: &Name| unfinished.get(&(is_pool, name.clone()));
    let hosts = plan.hosts.iter_mut().map(|host| (false, host));
    for (is_pool, host) in hosts.chain(plan.pools.iter_mut().map(|pool| (true, pool))) {
        match find(is_pool, &host.name) {
            Some(one) => host.error = Some(one.why.clone()),
            None => (host.stale, host.failed_before) = (None, None),
        }
    }
    let printed = context.globals.json.then(|| output::json(&plan));
    if context.globals.verbose == 0 {
        (plan.hosts.iter_mut().chain(&mut plan.pools)).for_each(HostPlan::abridge);
    }
    let is_waiting = |is_pool, name: &Name| find(is_pool, name).is_some_and(|one| one.is_waiting);
    let hosts = plan
        .hosts
        .extract_if(.., |host| is_waiting(false, &host.name));
    let pools = plan
        .pools
        .extract_if(.., |pool| is_waiting(true, &pool.name));
    let waiting = hosts.map(|host| host.name.to_string());
    let waiting = Vec::from_iter(waiting.chain(pools.map(|pool| pool_label(&pool.name))));
    let printed = printed.unwrap_or_else(|| output::line(&describe(context, &plan, changed)));
    plan.warnings
        .iter()
        .for_each(|warning| output::warning(&printable(warning)));
    let failure = report_plan(&plan);
    if !waiting.is_empty() {
        let names = some_of(waiting.iter().map(String::as_str), 10);
        output::note(&format!(
            "Still to do: {names}. Mend the cause, and run this again to go on."
        ));
    }
    // A failure to print must not hide this one.
    let failure = failure.or(waiting.first().map(|_| Exit::Failed));
    failure.map_or(printed, |exit| Err(exit.into()))
}

/// A bar for each pool on a terminal, and a line for each step elsewhere.
pub struct Meter<'a> {
    bars: &'a MultiProgress,
    pools: BTreeMap<Name, PoolMeter>,
}

struct PoolMeter {
    bar: ProgressBar,
    doing: BTreeMap<Name, &'static str>,
}

impl<'a> Meter<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self {
            bars: context.bars(),
            pools: BTreeMap::new(),
        }
    }

    /// `doing` is absent once the host has no step under way.
    fn show(&mut self, pool: &Name, host: &Name, doing: Option<&'static str>, word: Option<&str>) {
        let Some(PoolMeter { bar, doing: all }) = self.pools.get_mut(pool) else {
            return;
        };
        all.remove(host);
        all.extend(doing.map(|doing| (host.clone(), doing)));
        let all = Vec::from_iter(all.iter().map(|(host, doing)| format!("{host}: {doing}")));
        bar.set_message(some_of(all.iter().map(String::as_str), 2));
        if let Some(word) = word.filter(|_| self.bars.is_hidden()) {
            let (done, total) = (bar.position(), bar.length().unwrap_or(0));
            output::note(&format!("{pool} [{done}/{total}] {host}: {word}"));
        }
    }
}

impl Watcher for Meter<'_> {
    fn note(&mut self, line: &str) {
        self.bars.suspend(|| output::note(&printable(line)));
    }

    fn pool(&mut self, pool: &Name, hosts: usize) {
        let style =
            ProgressStyle::with_template("{spinner} {prefix:16} [{bar:24}] {pos}/{len} {wide_msg}");
        let bar = ProgressBar::new(hosts as u64)
            .with_style(style.expect("the template is valid").progress_chars("=> "))
            .with_prefix(pool.to_string())
            .with_finish(ProgressFinish::AndClear);
        let bar = self.bars.add(bar);
        bar.enable_steady_tick(Duration::from_millis(100));
        self.pools.insert(
            pool.clone(),
            PoolMeter {
                bar,
                doing: BTreeMap::new(),
            },
        );
    }

    fn step(&mut self, pool: &Name, host: &Name, step: Step) {
        let doing = Some(match step {
            Step::CountQuorum => "checking etcd's quorum",
            Step::Cordon => "cordoning",
            Step::Drain => "draining",
            Step::Apply => "applying",
            Step::Relabel => "setting labels and taints",
            Step::AwaitHealth => "checking health",
            Step::Revert => "going back",
            Step::Uncordon => "uncordoning",
            Step::Detach => "detaching",
            Step::AwaitSuccessor => "waiting for its successor",
            Step::Terminate => "terminating",
        });
        self.show(pool, host, doing, doing);
    }

    fn outcome(&mut self, pool: &Name, host: &Name, outcome: &Outcome) {
        let word = match outcome {
            Outcome::Done => Some("done"),
            Outcome::Gone => Some("gone"),
            Outcome::Failed(_) => Some("failed"),
            _ => None,
        };
        if let Some(meter) = self
            .pools
            .get(pool)
            .filter(|_| matches!(outcome, Outcome::Done | Outcome::Gone))
        {
            meter.bar.inc(1);
        }
        self.show(pool, host, None, word);
    }
}
