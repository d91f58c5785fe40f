//! Finds what [`membership`] needs to know, and makes its changes, one at a time, before a rollout.

use std::collections::BTreeSet;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use serde::Deserialize;

use crate::cluster::{Host, Name};
use crate::converge::api::persist;
use crate::converge::drive::{Reach, Seat};
use crate::converge::steps::{ASKING, STARTING, Steps};
use crate::converge::survey::status_in;
use crate::converge::{Comparison, Fleet, Unfinished, Watcher};
use crate::etcd::check_flags;
use crate::etcd::membership::{self, Change, Listed, Member, Membership};
use crate::kubernetes::etcd_peer_url;
use crate::metal::verbs;
use crate::plan::rollout::{Command, Condition, Cordon, Event, Impact, Step, Work};
use crate::plan::{Answer, Survey};

/// The members, as one that has a quorum tells of them.
pub(super) struct View<'a> {
    via: &'a Host,
    pub members: Vec<Member>,
}

impl<'a> Fleet<'a> {
    /// Changes nothing, and logs in to no host while all are members and healthy.
    pub(in crate::converge) fn membership(&self, survey: &Survey) -> Membership {
        let hosts = &self.gateway.etcd_hosts;
        let status = |host: &Host| survey.hosts.get(&host.name).and_then(status_in);
        let is_usual = |host: &&Host| {
            status(host).is_none()
                || self.gateway.check_etcd(host).is_ok_and(|own| {
                    let is_listed = |name: &str| hosts.iter().any(|it| it.name.as_str() == name);
                    own.members.len() == hosts.len()
                        && (own.members.iter()).all(|it| is_listed(&it.name) && !it.is_learner)
                })
        };
        let mut found = Membership::default();
        let is_set_up = |(_, host)| status(host).is_some_and(|it| it.current.is_some());
        let is_begun = !survey.etcd_members.is_empty() || self.cluster.hosts().any(is_set_up);
        if !is_begun || hosts.iter().all(is_usual) || check_flags(self.cluster, hosts).is_err() {
            return found;
        }
        let (mut listed, mut former) = (Vec::new(), BTreeSet::new());
        for host in hosts {
            let answer = survey.hosts.get(&host.name);
            let has_plan = matches!(answer, Some(Answer::Reached(it)) if it.report.is_ok());
            let holdings = has_plan
                .then(|| self.holdings(host, &mut former).ok())
                .flatten();
            (found.with_data).extend((holdings == Some(true)).then(|| host.name.clone()));
            listed.push(Listed {
                name: host.name.clone(),
                peer_url: etcd_peer_url(host),
                has_data: holdings,
            });
        }
        if !(hosts.iter()).all(|host| survey.hosts.contains_key(&host.name)) {
            // A member that has left the spec is no part of a narrower selection.
            former.clear();
        }
        if survey.etcd_members.is_empty() {
            return found;
        }
        match self.view(None) {
            Ok(View { members, .. }) => {
                found.changes = membership::changes(&listed, &members, &former);
                found.refusal = (self.other_etcd(&found.changes))
                    .or_else(|| membership::refusal(&listed, &members, &found.changes))
                    .or_else(|| self.stranded_server(&members, &found.changes, &[]));
            }
            Err(error) => self.progress.warn(&format!("{error:#}")),
        }
        found
    }

    /// Whether `host` has data. Adds the peers that it was last given to `former`.
    fn holdings(&self, host: &Host, former: &mut BTreeSet<String>) -> Result<bool> {
        let mut script = self.start_on(host, "holdings", &[])?;
        let (data, list) = (script.answer()?, script.answer()?);
        let pairs = list.split(',').filter_map(|pair| pair.split_once('='));
        former.extend(pairs.map(|(_, url)| url.to_owned()));
        Ok(data == "data")
    }

    /// A host that is to join, and yet has a quorum of its own, holds data that somebody may want.
    fn other_etcd(&self, changes: &[Change]) -> Option<String> {
        let mut hosts = self.gateway.etcd_hosts.iter().filter(|host| {
            let joins = |it: &Change| it.host() == Some(&host.name);
            changes.iter().any(joins) && self.gateway.check_etcd(host).is_ok()
        });
        hosts.next().map(|host| {
            format!(
                "the hosts run two separate etcds, and {} is in the second; stop etcd on the hosts \
                 of the one that is to go",
                host.name
            )
        })
    }

    /// Members go before the API servers learn of new ones, and an earlier run may have left them out.
    pub(super) fn stranded_server(
        &self,
        members: &[Member],
        changes: &[Change],
        leaving: &[verbs::Listed],
    ) -> Option<String> {
        (changes.iter()).find(|it| matches!(it, Change::Remove { heir: None, .. }))?;
        let stays = |host: &&&Host| leaving.iter().all(|it| it.host.name != host.name);
        let host = self.gateway.api_hosts.iter().filter(stays).find(|host| {
            let known =
                (self.gateway.check_api(host)).and_then(|()| self.run_on(host, "known", &[]));
            known.is_ok_and(|urls| membership::strands(&urls, members, changes))
        })?;
        Some(format!(
            "the API server on {} knows no healthy member of etcd that would stay; put the members \
             that leave back in the spec, and `reapply` with the control plane selected",
            host.name
        ))
    }

    /// Never through the member `but`.
    pub(super) fn view(&self, but: Option<u64>) -> Result<View<'a>> {
        let mut last = anyhow!("none is healthy");
        for &via in &self.gateway.etcd_hosts {
            let asked = (self.gateway.check_etcd(via)).and_then(|_| self.members_at(via));
            match asked {
                Ok((own, members)) if Some(own) != but => return Ok(View { via, members }),
                Ok(_) => {}
                Err(error) => last = error.context(via.name.clone()),
            }
        }
        Err(last.context("no member of etcd tells of the others"))
    }

    /// Also gives the ID of the host's own.
    fn members_at(&self, host: &Host) -> Result<(u64, Vec<Member>)> {
        #[derive(Deserialize)]
        struct List {
            header: Header,
            members: Vec<Member>,
        }
        #[derive(Deserialize)]
        struct Header {
            member_id: u64,
        }
        #[derive(Deserialize)]
        struct Health {
            endpoint: String,
            health: bool,
        }
        let mut script = self.start_on(host, "members", &[])?;
        let mut list: List = serde_json::from_str(&script.answer()?)?;
        let health: Vec<Health> = serde_json::from_str(&script.answer()?)?;
        for member in &mut list.members {
            member.is_healthy =
                (health.iter()).any(|it| it.health && member.client_urls.contains(&it.endpoint));
        }
        Ok((list.header.member_id, list.members))
    }

    /// Leaves to the rollout what remains for each seat. After a failure, gives all that is not done.
    pub(in crate::converge) fn change_members(
        &self,
        comparison: &Comparison,
        seats: &mut [Seat],
        steps: &Steps,
        watcher: &mut dyn Watcher,
    ) -> Result<(), Vec<Unfinished>> {
        for change in &comparison.survey.membership.changes {
            let done = match change {
                Change::Remove { id, name, .. } => {
                    watcher.note(&format!("etcd: removing the member {name}"));
                    (self.remove(change, *id))
                        .with_context(|| format!("cannot remove {name} from etcd"))
                }
                Change::Join { host, peer_url } => {
                    let seat = seats.iter_mut().find(|seat| seat.name == host);
                    (seat.context("it is not selected"))
                        .and_then(|seat| self.join(change, peer_url, seat, steps, watcher))
                        .context("it has not joined etcd")
                }
            };
            done.map_err(|error| self.stopped(comparison, change.host(), &error))?;
        }
        Ok(())
    }

    fn stopped(&self, comparison: &Comparison, at: Option<&Name>, why: &Error) -> Vec<Unfinished> {
        let is_etcd = |name: &Name| self.gateway.etcd_hosts.iter().any(|it| it.name == *name);
        let plan = &comparison.plan;
        let hosts = plan.hosts.iter().filter(|it| it.is_pending()).map(|it| {
            match at.map_or_else(|| is_etcd(&it.name), |name| *name == it.name) {
                true => Unfinished::failed(&it.name, format!("{why:#}")),
                false => Unfinished::waiting(&it.name),
            }
        });
        let pools = plan.pools.iter().filter(|it| it.is_pending());
        let pools = pools.map(|it| Unfinished::waiting(&it.name).for_pool());
        hosts.chain(pools).collect()
    }

    /// A fresh view in which `change` is safe.
    fn view_for(&self, change: &Change, but: Option<u64>) -> Result<View<'a>> {
        let view = self.view(but)?;
        change.check(&view.members).map_err(Error::msg)?;
        Ok(view)
    }

    // etcd refuses a change until its members have been connected for five seconds, and an answer
    // may be lost. So each attempt looks again.
    pub(super) fn remove(&self, change: &Change, id: u64) -> Result<()> {
        persist(ASKING, || {
            let View { via, members } = self.view_for(change, Some(id))?;
            let Some(member) = members.iter().find(|it| it.id == id) else {
                return Ok(());
            };
            let heir = members.iter().find(|it| it.is_at(&etcd_peer_url(via)));
            let url = member.client_urls.first().filter(|_| member.is_healthy);
            if let Some((url, heir)) = url.zip(heir) {
                // Writes would wait for an election if the leader just went.
                self.run_on(via, "hand-over", &[url, &format!("{:x}", heir.id)])?;
            }
            (self.run_on(via, "member", &["remove", &format!("{id:x}")])).map(drop)
        })
    }

    fn join(
        &self,
        change: &Change,
        url: &str,
        seat: &mut Seat,
        steps: &Steps,
        watcher: &mut dyn Watcher,
    ) -> Result<()> {
        let Some(Reach::Pushed(target)) = &seat.target else {
            bail!("it cannot be changed");
        };
        let (host, work) = (target.goal.host, seat.member.work.unwrap_or_default());
        let run = |step| match steps.run(target, Command { member: 0, step }) {
            Event::Failed { why, .. } => Err(anyhow!(why)),
            _ => Ok(()),
        };
        if work.drains {
            if seat.member.cordon != Cordon::Theirs {
                run(Step::Cordon)?;
                seat.member.cordon = Cordon::Ours;
            }
            run(Step::Drain)?;
        }
        // A new image begins /etc anew, which would take away what makes it join.
        steps.start_image(target)?;
        watcher.note(&format!("etcd: {} joins as a learner", host.name));
        let members = persist(ASKING, || self.add_learner(change, host, url))?;
        if (members.iter()).any(|it| it.is_at(url) && it.name.is_empty()) {
            let list = membership::initial_cluster(&members, &host.name, url);
            let kept = self.run_on(host, "join", &[&list])?;
            if !kept.is_empty() {
                watcher.note(&format!("etcd: {} keeps its old data in {kept}", host.name));
            }
        }
        // Until the config is confirmed the host may undo it, which a voter must not do.
        if work.impact != Impact::None || seat.member.is_pending {
            run(Step::Apply)?;
        }
        persist(STARTING, || self.promote_learner(change, host, url))
            .context("it is still a learner, which has no vote and does no harm")?;
        watcher.note(&format!("etcd: {} is a voting member", host.name));
        run(Step::AwaitHealth)?;
        (seat.member.condition, seat.member.is_pending) = (Condition::Serving, false);
        seat.member.work = Some(Work {
            relabels: work.relabels,
            ..Work::default()
        });
        Ok(())
    }

    /// Gives the members, with the new one.
    fn add_learner(&self, change: &Change, host: &Host, url: &str) -> Result<Vec<Member>> {
        let View { via, mut members } = self.view_for(change, None)?;
        if !members.iter().any(|it| it.is_at(url)) {
            let at = format!("--peer-urls={url}");
            self.run_on(
                via,
                "member",
                &["add", host.name.as_str(), "--learner", &at],
            )?;
            members = self.members_at(via)?.1;
        }
        ensure!(
            members.iter().any(|it| it.is_at(url)),
            "etcd does not list it"
        );
        Ok(members)
    }

    /// The host does it itself, in the moment that it opens its port to clients.
    fn promote_learner(&self, change: &Change, host: &Host, url: &str) -> Result<()> {
        let View { members, .. } = self.view_for(change, None)?;
        let own = members.iter().find(|it| it.is_at(url));
        let own = own.context("somebody has removed it")?;
        ensure!(!own.name.is_empty(), "its etcd has not started");
        if own.is_learner {
            let mut voters = members.iter().filter(|it| !it.is_learner);
            let voter = voters.find_map(|it| it.client_urls.first());
            let voter = voter.context("no member serves")?;
            self.run_on(host, "promote", &[voter, &format!("{:x}", own.id)])?;
        }
        Ok(())
    }
}
