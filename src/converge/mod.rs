//! Asks the hosts what they need, and brings them to it. A host that fails does not stop the others.

mod origin;

use std::path::Path;

use anyhow::{Result, bail};
use kbuild_agent::Origin;
use kbuild_agent::protocol::{Request, Response};
use kbuild_store::{Progress, Unit, map_in_order};

use crate::cluster::Cluster;
use crate::plan::{Answer, Goal, Reached, Survey};
use crate::remote::{Places, Remote, Session};
use crate::secrets::Secrets;

pub struct Fleet<'a> {
    cluster: &'a Cluster,
    dir: &'a Path,
    remote: Remote<'a>,
    parallelism: usize,
    progress: &'a dyn Progress,
}

#[derive(Clone, Copy)]
enum Errand {
    Plan,
    Apply,
}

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
            parallelism: parallelism.unwrap_or(remote.parallelism()),
            remote,
            progress,
        })
    }

    pub fn survey(&self, goals: &[Goal], _: &Secrets) -> Result<Survey> {
        self.visit(Errand::Plan, goals)
    }

    /// Applies to every host, with one connection each, and says what was done.
    pub fn apply(&self, goals: &[Goal]) -> Result<Survey> {
        self.visit(Errand::Apply, goals)
    }

    fn visit(&self, errand: Errand, goals: &[Goal]) -> Result<Survey> {
        let (label, checkout) = match errand {
            Errand::Plan => ("Comparing hosts", Origin::default()),
            Errand::Apply => ("Applying to hosts", origin::of_checkout(self.dir)),
        };
        let task = self.progress.task(label, goals.len() as u64, Unit::Items);
        let visit = |goal: &Goal| {
            let origin = Origin {
                cluster: Some(self.cluster.name.to_string()),
                pool: Some(goal.pool.name.to_string()),
                ..checkout.clone()
            };
            let answer = match self.remote.connect(goal.host) {
                Ok(mut session) => ask(&mut session, errand, goal, origin)
                    .unwrap_or_else(|error| Answer::Failed(format!("{error:#}"))),
                Err(error) => Answer::Unreachable(format!("{error:#}")),
            };
            task.advance(1);
            anyhow::Ok((goal.host.name.clone(), answer))
        };
        // These threads wait on the network, so their number has nothing to do with the cores'.
        let threads = self.parallelism.min(goals.len()).max(1);
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()?;
        let hosts = pool.install(|| map_in_order(goals, visit))?;
        Ok(Survey {
            hosts: hosts.into_iter().collect(),
            ..Survey::default()
        })
    }
}

/// The tarballs travel only to a host that does not have them.
fn ask(session: &mut Session, errand: Errand, goal: &Goal, origin: Origin) -> Result<Answer> {
    let (config, host_config) = (goal.config(), goal.host_config());
    let request = match errand {
        Errand::Plan => Request::Plan {
            config,
            host_config,
            origin,
        },
        Errand::Apply => Request::Apply {
            config,
            host_config,
            origin,
            inputs: goal.inputs(),
            expect: None,
            retry: false,
            confirm_within: None,
        },
    };
    let mut response = session.ask(&request, &[])?;
    if matches!(response, Response::ConfigNeeded { .. }) {
        for layer in goal.layers() {
            let size = layer.tarball.len() as u64;
            session.ask(&Request::Config { size }, &layer.tarball)?;
        }
        response = session.ask(&request, &[])?;
    }
    match (response, session.ask(&Request::Status, &[])?) {
        (Response::Report(report), Response::Status(status)) => {
            let (status, report) = (*status, Ok(*report));
            Ok(Answer::Reached(Box::new(Reached { status, report })))
        }
        _ => bail!("the agent's answer does not fit the request"),
    }
}
