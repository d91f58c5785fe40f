//! Asks the hosts what they need, and brings them to it. A host that fails does not stop the others.

mod origin;

use std::path::Path;

use anyhow::{Result, bail};
use kbuild_agent::protocol::{Request, Response};
use kbuild_agent::{Origin, Report};
use kbuild_store::{Progress, Unit, map_in_order};

use crate::cluster::{Cluster, Host};
use crate::plan::{Answer, Goal, HostPlan, Plan};
use crate::remote::{Places, Remote, Session};

pub struct Fleet<'a> {
    cluster: &'a Cluster,
    dir: &'a Path,
    goals: Vec<Goal<'a>>,
    remote: Remote<'a>,
    parallelism: usize,
    progress: &'a dyn Progress,
}

#[derive(Clone, Copy)]
enum Errand {
    Plan,
    Apply,
}

type Target<'a> = (&'a Goal<'a>, &'a Host);

impl<'a> Fleet<'a> {
    pub fn new(
        cluster: &'a Cluster,
        places: &'a Places,
        parallelism: Option<usize>,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let remote = Remote::new(cluster, places)?;
        Ok(Self {
            cluster,
            dir: &places.dir,
            goals: Goal::all(cluster)?,
            parallelism: parallelism.unwrap_or(remote.parallelism()),
            remote,
            progress,
        })
    }

    pub fn plan(&self) -> Result<Plan> {
        let hosts = self.visit(Errand::Plan, &self.targets())?;
        Ok(Plan { hosts })
    }

    /// Applies to every host, with one connection each, and says what was done.
    pub fn apply(&self) -> Result<Plan> {
        let hosts = self.visit(Errand::Apply, &self.targets())?;
        Ok(Plan { hosts })
    }

    /// Applies only to the hosts for which `plan`, one of this fleet's, showed changes.
    pub fn carry_out(&self, mut plan: Plan) -> Result<Plan> {
        let pairs = self.targets().into_iter().zip(&mut plan.hosts);
        let pending = pairs.filter(|(_, host)| host.is_pending());
        let (targets, slots): (Vec<_>, Vec<_>) = pending.unzip();
        for (slot, done) in slots.into_iter().zip(self.visit(Errand::Apply, &targets)?) {
            *slot = done;
        }
        Ok(plan)
    }

    fn targets(&self) -> Vec<Target<'_>> {
        (self.goals.iter())
            .flat_map(|goal| goal.pool.hosts.values().map(move |host| (goal, host)))
            .collect()
    }

    fn visit(&self, errand: Errand, targets: &[Target]) -> Result<Vec<HostPlan>> {
        if targets.is_empty() {
            return Ok(Vec::new());
        }
        let (label, checkout) = match errand {
            Errand::Plan => ("Comparing hosts", Origin::default()),
            Errand::Apply => ("Applying to hosts", origin::of_checkout(self.dir)),
        };
        let task = self.progress.task(label, targets.len() as u64, Unit::Items);
        let visit = |&(goal, host): &Target| {
            let origin = Origin {
                cluster: Some(self.cluster.name.to_string()),
                pool: Some(goal.pool.name.to_string()),
                ..checkout.clone()
            };
            let answer = match self.remote.connect(host) {
                Ok(mut session) => ask(&mut session, errand, goal, origin)
                    .map_or_else(|error| Answer::Failed(format!("{error:#}")), Answer::Report),
                Err(error) => Answer::Unreachable(format!("{error:#}")),
            };
            task.advance(1);
            Ok(goal.judge(host, answer))
        };
        // These threads wait on the network, so their number has nothing to do with the cores'.
        let threads = self.parallelism.min(targets.len());
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()?;
        pool.install(|| map_in_order(targets, visit))
    }
}

/// The tarball travels only to a host that does not have it.
fn ask(session: &mut Session, errand: Errand, goal: &Goal, origin: Origin) -> Result<Report> {
    let config = goal.config;
    let request = match errand {
        Errand::Plan => Request::Plan {
            config,
            host_config: None,
            origin,
        },
        Errand::Apply => Request::Apply {
            config,
            host_config: None,
            origin,
            inputs: Default::default(),
            expect: None,
            retry: false,
            confirm_within: None,
        },
    };
    let mut response = session.ask(&request, &[])?;
    if matches!(response, Response::ConfigNeeded { .. }) {
        let size = goal.tarball.len() as u64;
        session.ask(&Request::Config { size }, &goal.tarball)?;
        response = session.ask(&request, &[])?;
    }
    match response {
        Response::Report(report) if report.config == config => Ok(*report),
        _ => bail!("the agent's answer does not fit the request"),
    }
}
