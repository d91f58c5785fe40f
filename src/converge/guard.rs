//! What is settled before any host is changed: refusals, and then the issuing of certificates.

use anyhow::{Result, bail, ensure};
use kbuild_agent::{Change, ChangeKind};
use time::OffsetDateTime;

use super::survey::status_in;
use super::{Comparison, Fleet, Unfinished};
use crate::cluster::Name;
use crate::kubernetes::{EVENTS_MEMBERS_ENV, MEMBERS_ENV};
use crate::pki;
use crate::plan::{HostPlan, Nodes, Selection, Stack};

impl Comparison<'_> {
    /// Empty if the rollout may start. Otherwise it has every host with something to do.
    pub fn refusals(&self, force: bool, retry: bool) -> Vec<Unfinished> {
        let refusal = |goal: Option<&Stack>, host: &HostPlan| {
            let stale = host.stale.as_ref().filter(|_| !force);
            let failed = host.failed_before.as_ref().filter(|_| !retry);
            (stale.map(|why| format!("{why}, or pass --force")))
                .or_else(|| self.unsafe_membership(host))
                .or_else(|| host.refusal.clone())
                .or_else(|| goal.and_then(|_| self.second_etcd(host)).filter(|_| !force))
                .or_else(|| goal?.obstacle().filter(|_| host.error.is_none()))
                .or(failed.map(|why| {
                    format!("this config failed here before: {why}; change it, or pass --retry")
                }))
        };
        // The nodes that pull come last, and have their pool's goal.
        let goals = self.goals.iter().map(|goal| Some(&goal.stack));
        let pairs = goals.chain(std::iter::repeat(None)).zip(&self.plan.hosts);
        let hosts = pairs.filter_map(|(goal, host)| match refusal(goal, host) {
            Some(why) => Some(Unfinished::failed(&host.name, why)),
            None => host.is_pending().then(|| Unfinished::waiting(&host.name)),
        });
        let pairs = self.pools.iter().zip(&self.plan.pools);
        let pools = pairs.filter_map(|(goal, pool)| {
            let skew = (goal.skew(&self.survey)).filter(|_| pool.is_pending() && !force);
            match refusal(Some(goal), pool).or(skew) {
                Some(why) => Some(Unfinished::failed(&pool.name, why)),
                None => pool.is_pending().then(|| Unfinished::waiting(&pool.name)),
            }
        });
        let replaced = self.plan.scaling.replace.keys().map(Unfinished::waiting);
        let hosts = replaced.chain(hosts);
        let mut hosts = Vec::from_iter(hosts.chain(pools.map(Unfinished::for_pool)));
        if !self.has_work() || hosts.iter().all(|host| host.is_waiting) {
            hosts.clear();
        }
        hosts
    }

    /// New members would not join the etcd that runs, but could make an empty one beside it.
    fn second_etcd(&self, host: &HostPlan) -> Option<String> {
        let is_list = |change: &Change| {
            let is_kept = change.is_drift || change.kind == ChangeKind::Remove;
            !is_kept && [MEMBERS_ENV, EVENTS_MEMBERS_ENV].contains(&change.path.as_str())
        };
        if self.survey.moved_etcd.is_some() && host.changes.iter().any(is_list) {
            return self.survey.moved_etcd.clone();
        }
        let member_list = |host: &HostPlan| {
            let mut changes = host.changes.iter().filter(|change| !change.is_drift);
            changes
                .find(|change| change.path == MEMBERS_ENV)
                .map(|change| change.kind)
        };
        member_list(host).filter(|kind| *kind == ChangeKind::Add)?;
        let (members, found) = (&self.survey.etcd_members, &self.survey.membership);
        if !members.is_empty() {
            let is_member = members.iter().any(|it| it.name == host.name.as_str());
            let joins = found.changes.iter().any(|it| it.host() == Some(&host.name));
            return (!is_member && !joins).then(|| {
                "it would run etcd, but is no member of the etcd that this cluster already has, and \
                 kbuild cannot add it: etcdctl fails on the hosts, or the spec sets etcd's name, peers \
                 or wal-dir itself. Add it with etcdctl and pass --force".into()
            });
        }
        let mut lists = self.plan.hosts.iter().filter_map(member_list);
        let is_listed = self.survey.hosts.contains_key(&host.name);
        let has_etcd = lists.any(|kind| kind != ChangeKind::Add)
            || (is_listed && matches!(self.survey.nodes, Nodes::Listed(_)));
        // Data on a host that has never run etcd is a restored snapshot.
        (has_etcd && !found.with_data.contains(&host.name)).then(|| {
            "it would run etcd, but is no member of the etcd that this cluster already has, and no \
             listed member has the quorum to add it. Undo that edit, bring the members back, or run \
             `kbuild etcd restore`".into()
        })
    }

    /// Why etcd's members cannot change, for each host that the changes concern.
    fn unsafe_membership(&self, host: &HostPlan) -> Option<String> {
        let found = &self.survey.membership;
        let is_concerned = (found.changes.iter()).any(|it| host.causes.contains(&it.cause()));
        found.refusal.clone().filter(|_| is_concerned)
    }

    pub fn has_work(&self) -> bool {
        self.plan.hosts_and_pools().any(HostPlan::is_pending)
            || !self.publication.due.is_empty()
            || self.plan.scaling.has_work()
    }

    /// Whether a run that finishes leaves every host and pool as this checkout says.
    pub fn is_whole(&self, force: bool) -> bool {
        let may_converge = |one: &HostPlan| one.error.is_none() && (force || one.stale.is_none());
        self.selection.is_everything()
            && self.plan.scaling.errors.is_empty()
            && self.plan.hosts_and_pools().all(may_converge)
    }

    fn awaits_issuing(&self) -> bool {
        let mut pairs = self.goals.iter().zip(&self.plan.hosts);
        pairs.any(|(goal, host)| host.error.is_none() && goal.awaits_issuing())
            || self.pools_with_work().any(|goal| goal.awaits_issuing())
            || self.publication.awaits_key
    }
}

impl<'a> Fleet<'a> {
    /// Issues what the hosts lack, and compares again with that in place of the placeholders.
    pub fn issue(
        &self,
        before: Comparison<'a>,
        selection: &Selection,
        force: bool,
    ) -> Result<Comparison<'a>> {
        if !before.awaits_issuing() {
            return Ok(before);
        }
        if before.survey.checkout.ca.is_none() && !force {
            match selection.is_everything() {
                true => self.check_cluster_is_new(&before)?,
                false => self.check_cluster_is_new(&self.compare(&Selection::default())?)?,
            }
        }
        let (wanted, access) = (pki::wanted(self.cluster)?, self.places.access(self.cluster));
        let now = OffsetDateTime::now_utc();
        pki::renew(&wanted, &Default::default(), access, now, self.progress)?;
        let mut after = self.compare(selection)?;
        (after.plan.scaling.replace).retain(|name, _| before.plan.scaling.replaces(name));
        ensure!(
            !after.awaits_issuing(),
            "the secrets changed during this run; run it again"
        );
        let (then, now) = (&before.survey.membership, &after.survey.membership);
        ensure!(
            (&then.changes, &then.refusal) == (&now.changes, &now.refusal),
            "etcd's members changed during this run; run it again"
        );
        let listed = before
            .plan
            .hosts
            .iter()
            .zip(&after.plan.hosts)
            .take(before.goals.len());
        for (then, now) in listed.chain(before.plan.pools.iter().zip(&after.plan.pools)) {
            let has_grown = now.action > then.action || (now.drains && !then.drains);
            let has_grown = now.is_pending() && (has_grown || then.error.is_some());
            ensure!(
                !has_grown,
                "{} changed during this run; run it again",
                now.name
            );
        }
        Ok(after)
    }

    /// A lost `kbuild.secrets` looks just like a new cluster's, but for what the hosts say.
    fn check_cluster_is_new(&self, all: &Comparison) -> Result<()> {
        let status = |name: &Name| all.survey.hosts.get(name).and_then(status_in);
        let has_ca = |name: &&Name| {
            let current = status(name).and_then(|status| status.current.as_ref());
            current.is_some_and(|current| current.origin.ca.is_some())
        };
        let remedy = "get kbuild.secrets from version control, or pass --force to make a new CA";
        if let Some(name) = all.survey.hosts.keys().find(has_ca) {
            bail!("this checkout holds no CA, but {name} trusts one; {remedy}");
        }
        let servers = &self.gateway.api_hosts;
        ensure!(
            servers.is_empty() || servers.iter().any(|host| status(&host.name).is_some()),
            "this checkout holds no CA, and no control-plane host can be asked whether it has one; \
             `kbuild plan` says why. Bring one up, {remedy}"
        );
        Ok(())
    }
}
