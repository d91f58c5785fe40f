//! Asking the hosts, over one connection each, and then the API and etcd. Nothing is changed.

use anyhow::{Context, Result};
use kbuild_agent::protocol::Request;
use kbuild_agent::{Origin, Report, Status};
use kbuild_store::{Unit, map_in_order};
use time::OffsetDateTime;

use super::api::Api;
use super::gateway::Door;
use super::{Fleet, exchange, origin};
use crate::cluster::{Host, Pool};
use crate::pki::rotation::Journal;
use crate::plan::{
    Answer, Checkout, EtcdMember, Goal, Nodes, PoolSurvey, Reached, Selection, Survey,
};
use crate::remote::Session;
use crate::secrets::Secrets;

impl Fleet<'_> {
    /// What each goal's host holds, and what applying the goal would do there.
    pub fn survey(&self, goals: &[Goal], secrets: &Secrets) -> Result<Survey> {
        self.ask_all(goals, secrets, |session, goal, _| {
            let request = Request::Plan {
                config: goal.config(),
                host_config: goal.host_config(),
                origin: self.origin(goal, &Origin::default()),
            };
            exchange::report(session, &request, &Vec::from_iter(goal.layers()), None)
        })
    }

    /// Like [`Self::survey`], but it soon gives up, and asks only hosts whose keys are pinned.
    pub fn glance(&self, secrets: &Secrets, selection: &Selection) -> Result<Survey> {
        let (gateway, remote) = (&self.gateway, &self.gateway.remote);
        remote.be_brief();
        let mut goals = Goal::all(self.cluster, secrets, selection, OffsetDateTime::now_utc())?;
        goals.retain(|goal| remote.is_pinned(goal.host));
        let mut survey = self.survey(&goals, secrets)?;
        let has_nodes = |pool: &Pool| pool.has_nodes() && selection.holds_pool(&pool.name);
        let is_asked = goals.iter().any(|goal| goal.pool.runs_kubernetes());
        if !is_asked
            && self.cluster.pools.values().any(has_nodes)
            && gateway.api_hosts.iter().any(|host| remote.is_pinned(host))
        {
            self.list_nodes(&mut survey);
        }
        Ok(survey)
    }

    /// Like [`Self::survey`], but the reports say what going back a generation would do.
    pub(super) fn survey_rollback(&self, goals: &[Goal], secrets: &Secrets) -> Result<Survey> {
        self.ask_all(goals, secrets, |session, goal, status| {
            let current = status
                .current
                .as_ref()
                .context("it has never been set up")?;
            let origin = self.origin(goal, &Origin::default());
            exchange::roll_back(session, origin, current.number, None, true)
        })
    }

    fn ask_all(
        &self,
        goals: &[Goal],
        secrets: &Secrets,
        ask: impl Fn(&mut Session, &Goal, &Status) -> Result<Report> + Sync,
    ) -> Result<Survey> {
        let task = (self.progress).task("Comparing hosts", goals.len() as u64, Unit::Items);
        let visit = |goal: &Goal| {
            let mut slots = None;
            let answer = self.visit(goal.host, |session, status| {
                slots = super::images::slots_of(session, goal, status);
                ask(session, goal, status)
            });
            task.advance(1);
            anyhow::Ok((goal.host.name.clone(), answer, slots))
        };
        // These threads wait on the network, so their number has nothing to do with the cores'.
        let threads = self.parallelism.min(goals.len()).max(1);
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()?;
        let answers = pool.install(|| map_in_order(goals, visit))?;
        let mut survey = Survey::default();
        for (name, answer, slots) in answers {
            survey.slots.extend(slots.map(|it| (name.clone(), it)));
            survey.hosts.insert(name, answer);
        }

        let statuses = survey.hosts.values().filter_map(status_in);
        let configs = statuses.filter_map(|status| Some(&status.current.as_ref()?.origin));
        let images = (survey.slots.values().flatten()).filter_map(|slots| slots.origin.as_ref());
        let commits = (configs.chain(images)).filter_map(|origin| origin.commit.as_deref());
        let journal = Journal::of(secrets)?;
        survey.checkout = Checkout {
            missing_commits: origin::missing_commits(&self.places.dir, commits.collect()),
            ca: journal.fingerprint(secrets),
            earlier_cas: journal.earlier,
        };
        if goals.iter().any(|goal| goal.pool.runs_kubernetes()) {
            self.ask_servers(&mut survey);
        }
        Ok(survey)
    }

    fn visit(
        &self,
        host: &Host,
        ask: impl FnOnce(&mut Session, &Status) -> Result<Report>,
    ) -> Answer {
        let text = |error: anyhow::Error| format!("{error:#}");
        let mut session = match self.gateway.remote.connect(host).map_err(text) {
            Ok(session) => session,
            Err(why) => {
                self.gateway.keep(host, Door::Barred(why.clone()));
                return Answer::Unreachable(why);
            }
        };
        let status = match exchange::status(&mut session) {
            Ok(status) => status,
            Err(error) => return Answer::Failed(text(error)),
        };
        let report = ask(&mut session, &status).map_err(text);
        let door = match status.current {
            Some(_) => Door::Open(session),
            None => Door::Barred("it is not set up yet".into()),
        };
        self.gateway.keep(host, door);
        Answer::Reached(Box::new(Reached { status, report }))
    }

    pub(super) fn list_nodes(&self, survey: &mut Survey) {
        survey.nodes = match Api(&self.gateway).nodes() {
            Ok(nodes) => Nodes::Listed(nodes),
            Err(error) => Nodes::Unknown(format!("{error:#}")),
        };
    }

    pub(super) fn ask_servers(&self, survey: &mut Survey) {
        let is_new = |host: &&Host| {
            let status = survey.hosts.get(&host.name).and_then(status_in);
            status.is_some_and(|status| status.current.is_none())
        };
        // While no machine has a config, the endpoint may not even exist.
        let is_begun = survey
            .hosts
            .values()
            .filter_map(status_in)
            .any(|it| it.current.is_some())
            || survey.pools.values().flatten().any(PoolSurvey::is_begun);
        let has_endpoint = self.gateway.endpoint.is_some() && is_begun;
        if has_endpoint || !self.gateway.api_hosts.iter().all(is_new) {
            self.list_nodes(survey);
        }
        let mut members = self.gateway.etcd_hosts.iter();
        let status = members.find_map(|host| self.gateway.check_etcd(host).ok());
        let members = status.into_iter().flat_map(|status| status.members);
        survey.etcd_members = members
            .map(|member| EtcdMember { name: member.name })
            .collect();
    }
}

pub(super) fn status_in(answer: &Answer) -> Option<&Status> {
    match answer {
        Answer::Reached(reached) => Some(&reached.status),
        Answer::Failed(_) | Answer::Unreachable(_) => None,
    }
}
