//! Making a new etcd of the spec's members from a snapshot. Every host has its new data ready before
//! anything stops, and every member has stopped before any data is replaced.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Seek;

use anyhow::{Context, Result, bail};
use time::OffsetDateTime;

use crate::cluster::{Host, Name};
use crate::converge::api::{Api, persist};
use crate::converge::gateway::Door;
use crate::converge::steps::{ASKING, STARTING};
use crate::converge::survey::status_in;
use crate::converge::{Comparison, Fleet};
use crate::etcd::check_flags;
use crate::kubernetes::etcd_peer_url;
use crate::plan::{Action, Selection};
use crate::words::printable;

/// Each keeps a cache of etcd, or acts on one.
const CONTROL_PLANE: [&str; 4] = [
    "kbuild-control",
    "kube-controller-manager",
    "kube-scheduler",
    "kube-apiserver",
];

#[derive(Default, serde::Serialize)]
pub struct Restored {
    pub revision: u64,
    /// For each host, the folder with the data that it had, if it had any.
    pub kept: BTreeMap<Name, Option<String>>,
    /// False while some host awaits its first `reapply`.
    pub is_serving: bool,
}

impl<'a> Fleet<'a> {
    /// Changes nothing. In its plan, the hosts that will restart are pending.
    pub fn compare_for_restore(&self, force: bool) -> Result<Comparison<'a>> {
        let members = self.listed_etcd()?;
        check_flags(self.cluster, members)?;
        let hosts = members.iter().chain(&self.gateway.api_hosts);
        let mut comparison = self.compare(&Selection {
            hosts: hosts.map(|host| host.name.to_string()).collect(),
            ..Selection::default()
        })?;
        for (goal, plan) in comparison.goals.iter().zip(&mut comparison.plan.hosts) {
            let (name, why) = (&plan.name, plan.error.take().unwrap_or_default());
            if let Some(stale) = plan.stale.as_ref().filter(|_| !force) {
                bail!("{name}: {stale}, or pass --force");
            }
            plan.action = match comparison.survey.hosts.get(name).and_then(status_in) {
                Some(_) => Action::Restart,
                None if self.gateway.is_etcd(goal.host) => bail!(
                    "every member needs the snapshot, and {name} does not answer: {why}; bring it \
                     up, or take it out of the spec"
                ),
                None => {
                    (self.progress).warn(&format!(
                        "{name} does not answer, so restart it yourself if it still runs: {why}"
                    ));
                    Action::None
                }
            };
        }
        Ok(comparison)
    }

    /// `say` is told of each step.
    pub fn restore(
        &self,
        comparison: &Comparison,
        mut snapshot: &File,
        say: &dyn Fn(&str),
    ) -> Result<Restored> {
        let members = self.listed_etcd()?;
        let pair = |host: &&Host| format!("{}={}", host.name, etcd_peer_url(host));
        let list = Vec::from_iter(members.iter().map(pair)).join(",");
        // No etcd makes a revision each microsecond, so this is past all that a watcher can have
        // seen, however old the snapshot is and however often it is restored.
        let goal = (OffsetDateTime::now_utc().unix_timestamp_nanos() / 1000).to_string();
        // It gives a new cluster ID, so no member with the old data can mix with these.
        let token = format!("restored-{goal}");
        let (size, mut restored) = (snapshot.metadata()?.len().to_string(), Restored::default());
        for host in members {
            say(&format!("{}: unpacking the snapshot", host.name));
            let mut stage = || {
                let url = etcd_peer_url(host);
                let args = [&*size, host.name.as_str(), &*url, &*list, &*token, &*goal];
                let mut script = self.start_on(host, "stage", &args)?;
                script.answer()?;
                snapshot.rewind()?;
                script.send(&mut snapshot)?;
                anyhow::Ok(script.answer()?.parse::<u64>()?)
            };
            restored.revision = stage().with_context(|| {
                format!(
                    "etcd is as it was, since {} cannot unpack the snapshot",
                    host.name
                )
            })?;
        }
        let mut servers = self.gateway.api_hosts.clone();
        servers.retain(|host| {
            (comparison.plan.hosts.iter()).any(|plan| plan.name == host.name && plan.is_pending())
        });
        if let Err(error) = self.switch(&servers, &token, &mut restored, say) {
            // The next run names only the folders that it makes itself.
            for (host, kept) in &restored.kept {
                if let Some(kept) = kept {
                    say(&format!("{host} keeps its old data in {}", printable(kept)));
                }
            }
            let state = "the restore is not through, and the API may be down; run it again";
            return Err(error.context(state));
        }
        if restored.is_serving {
            say("Waiting for etcd and the API");
            (self.await_servers(&servers))
                .context("the snapshot is restored, but the cluster does not serve yet")?;
            self.register_again(say)?;
        }
        Ok(restored)
    }

    fn switch(
        &self,
        servers: &[&Host],
        token: &str,
        restored: &mut Restored,
        say: &dyn Fn(&str),
    ) -> Result<()> {
        let members = self.listed_etcd()?;
        say("Stopping the control plane and etcd");
        for host in servers {
            self.run_on(host, "stop", &CONTROL_PLANE)?;
        }
        for host in members {
            self.run_on(host, "stop", &["etcd"])?;
        }
        for host in members {
            let kept = Some(self.run_on(host, "swap", &[token])?).filter(|it| !it.is_empty());
            restored.kept.insert(host.name.clone(), kept);
        }
        restored.is_serving = true;
        for (hosts, units) in [(members, &["etcd"][..]), (servers, &CONTROL_PLANE[..])] {
            for host in hosts {
                restored.is_serving &= self.run_on(host, "start", units)? == "started";
                self.gateway.keep(host, Door::Closed);
            }
        }
        Ok(())
    }

    /// A kubelet makes its Node only when it starts.
    fn register_again(&self, say: &dyn Fn(&str)) -> Result<()> {
        let nodes = persist(ASKING, || Api(&self.gateway).nodes());
        let nodes = nodes.context("the snapshot is restored, but its Nodes cannot be listed")?;
        for (pool, host) in self.cluster.hosts() {
            let name = &host.name;
            if pool.has_nodes() && !nodes.contains_key(name.as_str()) {
                say(&format!(
                    "{name}: restarting the kubelet, as the snapshot lacks its Node"
                ));
                if let Err(error) = self.run_on(host, "restart", &["kubelet"]) {
                    (self.progress).warn(&format!("restart the kubelet yourself {error:#}"));
                }
            }
        }
        Ok(())
    }

    fn await_servers(&self, servers: &[&Host]) -> Result<()> {
        for host in self.listed_etcd()? {
            persist(STARTING, || self.gateway.check_etcd(host)).context(host.name.clone())?;
        }
        for host in servers {
            persist(STARTING, || self.gateway.check_api(host)).context(host.name.clone())?;
        }
        Ok(())
    }
}
