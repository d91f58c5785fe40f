//! Taking listed machines out of the cluster, and letting them back in. Every step is safe to repeat.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use time::OffsetDateTime;

use super::api::{Api, persist};
use super::steps::ASKING;
use super::survey::status_in;
use super::{Comparison, Fleet, drain};
use crate::cluster::Host;
use crate::metal::verbs::Listed;
use crate::plan::{Action, NodeState, Nodes, Selection, Survey};
use crate::remote::route::Route;

const SCRIPT: &str = include_str!("retire.sh");
const SERVER_UNITS: [&str; 6] = [
    "kbuild-api-address",
    "kbuild-control",
    "kube-controller-manager",
    "kube-scheduler",
    "kube-apiserver",
    "etcd",
];
const NODE_UNITS: [&str; 4] = ["kubelet", "kube-proxy", "kbuild-network", "coredns"];
const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";
const POLICY: &str = "validatingadmissionpolicies";
const BINDING: &str = "validatingadmissionpolicybindings";

#[derive(Clone, Copy, PartialEq)]
pub enum Departure {
    /// It keeps its Node and its pods.
    Detach,
    /// One that `returns` will want its Node again.
    Delete { drains: bool, returns: bool },
}

impl<'a> Fleet<'a> {
    /// Asks `machines` and the servers, and changes nothing. Its plan has work, so as to be claimed.
    pub fn compare_around(&self, machines: &[Listed], force: bool) -> Result<Comparison<'a>> {
        let counting = machines.iter().filter(|it| it.idle.is_none());
        let hosts = counting.map(|it| it.host).chain(self.servers());
        let mut comparison = self.compare(&Selection {
            hosts: hosts.map(|host| host.name.to_string()).collect(),
            ..Selection::default()
        })?;
        for plan in &mut comparison.plan.hosts {
            if let Some(stale) = plan.stale.as_ref().filter(|_| !force) {
                bail!("{}: {stale}, or pass --force", plan.name);
            }
            plan.action = plan.action.max(Action::Write);
        }
        Ok(comparison)
    }

    fn servers(&self) -> impl Iterator<Item = &'a Host> {
        let (api, etcd) = (&self.gateway.api_hosts, &self.gateway.etcd_hosts);
        api.iter().chain(etcd).copied()
    }

    pub fn is_pinned(&self, host: &Host) -> bool {
        self.gateway.remote.is_pinned(host)
    }

    /// False only if Kubernetes has surely never started.
    fn may_run(&self, survey: &Survey) -> bool {
        let has_ca = survey.checkout.ca.is_some();
        let may_serve = |host: &Host| match survey.hosts.get(&host.name).and_then(status_in) {
            Some(status) => status.current.is_some(),
            None => has_ca || self.is_pinned(host),
        };
        self.servers().any(may_serve) || (has_ca && self.gateway.endpoint.is_some())
    }

    /// A machine that awaits its installation is not asked: a pin would make it pass for installed.
    pub fn answers(&self, survey: &Survey, host: &Host) -> bool {
        match survey.hosts.get(&host.name) {
            Some(answer) => status_in(answer).is_some(),
            None if host.metal.macs.is_empty() || self.is_pinned(host) => {
                self.gateway.remote.connect(host).is_ok()
            }
            None => false,
        }
    }

    fn has_other_server(&self, but: &[Listed]) -> bool {
        let stays = |host: &&&Host| but.iter().all(|it| it.host.name != host.name);
        let mut others = self.gateway.api_hosts.iter().filter(stays);
        others.any(|host| self.gateway.check_api(host).is_ok())
    }

    /// Fails unless the cluster, as it is now, can do without them.
    pub fn check_leaving(&self, survey: &Survey, leaving: &[Listed], how: Departure) -> Result<()> {
        if !self.may_run(survey) {
            return Ok(());
        }
        self.removals(leaving)?;
        let serves = |it: &Listed| it.idle.is_none() && it.pool.runs_control_plane();
        ensure!(
            !leaving.iter().any(serves) || self.has_other_server(leaving),
            "no other API server is ready; bring one back first"
        );
        let node = leaving.iter().find(|it| it.pool.has_nodes());
        if let Some(node) = node.filter(|_| how != Departure::Detach) {
            let asked = Api(&self.gateway).has_node(node.name());
            asked.context("no Node can be deleted while the API does not answer")?;
        }
        Ok(())
    }

    /// Fails if etcd or the API would stop with `machine`.
    pub fn check_stopping(&self, machine: Listed) -> Result<()> {
        let (host, name) = (machine.host, machine.name());
        if self.gateway.is_etcd(host) {
            let quorum = self.gateway.quorum(host);
            ensure!(
                !quorum.is_healthy || quorum.healthy_others > quorum.members / 2,
                "etcd would lose its quorum without {name}"
            );
        }
        let serves = machine.pool.runs_control_plane() && self.gateway.check_api(host).is_ok();
        ensure!(
            !serves || self.has_other_server(&[machine]),
            "{name} has the only API server that is ready"
        );
        Ok(())
    }

    /// Whether it is part of a running cluster. Fails if that cannot be told.
    pub fn is_in_service(&self, survey: &Survey, machine: Listed) -> Result<bool> {
        let name = &machine.host.name;
        if survey.is_set_up(name) || survey.node(name).is_some() {
            return Ok(true);
        }
        let is_blank = survey.hosts.get(name).and_then(status_in).is_some();
        if !is_blank && !machine.pool.runs_kubernetes() {
            let is_out = machine.idle == Some(crate::cluster::Idle::Deleted);
            anyhow::ensure!(is_out, "it does not answer");
            return Ok(false);
        }
        if is_blank || !self.may_run(survey) {
            return Ok(false);
        }
        // A founding member is listed before it has ever served.
        let (_, members) = self.members_among(&[machine])?;
        Ok(members.iter().any(|it| !it.client_urls.is_empty())
            || (machine.pool.has_nodes() && Api(&self.gateway).has_node(name)?))
    }

    /// Calls `commit` when the machines are empty, and before anything is taken from them. Gives
    /// those on which Kubernetes could not be stopped.
    pub fn take_out<'m>(
        &self,
        survey: &Survey,
        leaving: &[Listed<'m>],
        how: Departure,
        commit: impl FnOnce() -> Result<()>,
        say: &dyn Fn(&str),
    ) -> Result<Vec<Listed<'m>>> {
        if !self.may_run(survey) {
            return commit().map(|()| Vec::new());
        }
        let api = Api(&self.gateway);
        let is_concerned = |it: &&Listed| match how {
            Departure::Detach => it.is_server(),
            Departure::Delete { .. } => it.pool.runs_kubernetes(),
        };
        let concerned = Vec::from_iter(leaving.iter().filter(is_concerned).copied());
        let living = concerned.iter().filter(|it| self.answers(survey, it.host));
        let living = BTreeSet::from_iter(living.map(Listed::name));
        let mut nodes = Vec::new();
        if how != Departure::Detach {
            for machine in concerned.iter().filter(|it| it.pool.has_nodes()) {
                let has_node = persist(ASKING, || api.has_node(machine.name()))?;
                nodes.extend(has_node.then_some(*machine));
            }
        }
        let emptied = match how {
            Departure::Delete { drains: true, .. } => self.empty(&nodes, &living, say),
            _ => Ok(()),
        };
        let checked = emptied.and_then(|()| self.check_leaving(survey, leaving, how));
        if let Err(error) = (checked.and_then(|()| self.check_permit())).and_then(|()| commit()) {
            // The first failure is the one to tell, and `reapply` lifts a cordon that is left.
            (nodes.iter()).for_each(|it| _ = api.set_cordon(it.name(), false));
            return Err(error);
        }
        let finish = || {
            self.leave_etcd(leaving, say)?;
            let mut unstopped = Vec::new();
            for machine in concerned {
                let name = machine.name();
                let has_node = nodes.iter().any(|it| it.name() == name);
                let is_stopped = living.contains(name) && self.halt(machine, how, say);
                let may_return = !is_stopped && (has_node || machine.idle.is_none());
                unstopped.extend(may_return.then_some(machine));
                if let Departure::Delete { returns, .. } = how
                    && machine.pool.has_nodes()
                {
                    if returns {
                        persist(ASKING, || unbar(api, name))?;
                    } else if may_return {
                        persist(ASKING, || bar(api, name)).context("cannot bar its Node")?;
                    }
                    persist(ASKING, || api.delete_node(name)).context("cannot delete its Node")?;
                }
            }
            anyhow::Ok(unstopped)
        };
        finish().context("the work is not through; run this again to finish it")
    }

    /// All are cordoned first, so that no pod moves from one to the next.
    fn empty(&self, nodes: &[Listed], living: &BTreeSet<&str>, say: &dyn Fn(&str)) -> Result<()> {
        let (api, mut doubted) = (Api(&self.gateway), Vec::new());
        let mut working = Vec::new();
        for machine in nodes {
            let name = machine.name();
            persist(ASKING, || api.set_cordon(name, true)).context("cannot cordon it")?;
            let node = persist(ASKING, || api.with_lease(name))?;
            let is_fresh = node.has_fresh_lease(OffsetDateTime::now_utc());
            if node.is_ready && is_fresh && living.contains(name) {
                working.push(machine);
            } else if node.is_ready || is_fresh {
                say(&format!("{name}: waiting for a sign of its kubelet"));
                doubted.push((machine, persist(ASKING, || api.heartbeat(name))?));
            }
        }
        // With no kubelet, an evicted pod would never be gone. It goes with its Node.
        persist(NodeState::AFTERGLOW, || {
            let mut silent = Vec::new();
            for (machine, first) in &doubted {
                match api.heartbeat(machine.name()).is_ok_and(|it| it != *first) {
                    true => working.push(machine),
                    false => silent.push((*machine, first.clone())),
                }
            }
            doubted = silent;
            doubted.is_empty().then_some(()).context("it is silent")
        })
        .ok();
        for machine in working {
            let name = machine.name();
            say(&format!("{name}: draining"));
            drain::drain(api, name, machine.pool.drain_timeout.duration()).with_context(|| {
                format!("{name} was not emptied, and --no-drain would delete it all the same")
            })?;
        }
        Ok(())
    }

    fn halt(&self, machine: Listed, how: Departure, say: &dyn Fn(&str)) -> bool {
        let (name, mut args) = (machine.name(), vec!["halt"]);
        if how != Departure::Detach && machine.pool.has_nodes() {
            args.extend(NODE_UNITS);
        }
        if machine.is_server() {
            args.extend(SERVER_UNITS);
        }
        say(&format!("{name}: stopping its services"));
        let halted = self.run_script(machine.host, &args);
        (halted.inspect_err(|error| self.progress.warn(&format!("{name}: {error:#}")))).is_ok()
    }

    fn run_script(&self, host: &Host, args: &[&str]) -> Result<()> {
        let route = Route::to(self.cluster, host);
        let mut script = self.gateway.remote.start_script(&route, SCRIPT, args)?;
        script.answer().map(drop)
    }

    /// Undoes what keeps it out. Its services are left alone unless it `resumes`.
    pub fn let_in(&self, survey: &Survey, machine: Listed, resumes: bool) -> Result<()> {
        let name = machine.name();
        if machine.pool.has_nodes() && matches!(survey.nodes, Nodes::Listed(_)) {
            persist(ASKING, || unbar(Api(&self.gateway), name))?;
        } else if machine.pool.has_nodes() && self.may_run(survey) {
            self.progress.warn(&format!(
                "the API does not answer; if {name} was deleted while it was down, run this again \
                 when it does"
            ));
        }
        if resumes && machine.pool.runs_kubernetes() {
            let args = [&["resume"][..], &SERVER_UNITS, &NODE_UNITS].concat();
            self.run_script(machine.host, &args)?;
        }
        Ok(())
    }
}

fn policy_name(node: &str) -> String {
    format!("kbuild-deleted-{node}")
}

/// A kubelet's certificate cannot be revoked, so the API is told to refuse its Node.
fn bar(api: Api, node: &str) -> Result<()> {
    let name = policy_name(node);
    let rule = json!({
        "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["nodes"],
    });
    let validation = json!({
        "expression": format!("object.metadata.name != '{node}'"),
        "message": format!("this machine was deleted; run `kbuild machines restore {node}`"),
    });
    let policy =
        json!({ "matchConstraints": { "resourceRules": [rule] }, "validations": [validation] });
    let binding = json!({ "policyName": name, "validationActions": ["Deny"] });
    for (kind, spec) in [(POLICY, policy), (BINDING, binding)] {
        let object = json!({ "metadata": { "name": name }, "spec": spec });
        let reply = api.write("POST", &format!("{ADMISSION}/{kind}"), "json", &object)?;
        if reply.status != 409 {
            reply.accept()?;
        }
    }
    Ok(())
}

fn unbar(api: Api, node: &str) -> Result<()> {
    for kind in [BINDING, POLICY] {
        let path = format!("{ADMISSION}/{kind}/{}", policy_name(node));
        let reply = api.write("DELETE", &path, "json", &json!({}))?;
        if reply.status != 404 {
            reply.accept()?;
        }
    }
    Ok(())
}
