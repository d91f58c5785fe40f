//! How far each host is from its goal. Only what a host or the API has just said counts.

use kbuild_agent::{Failure, Health, Status};
use kbuild_store::Digest;
use serde::Serialize;
use time::OffsetDateTime;

use super::causes::few;
use super::{Answer, Goal, Nodes, Reached, Stack, Survey, node_patch};
use crate::cluster::{Cluster, Name, Pool};
use crate::puppet::service::NEEDS_SYSTEMD;

pub use super::pulled::PoolStatus;

#[derive(Clone, Debug, Serialize)]
pub struct HostStatus {
    pub name: Name,
    pub pool: Name,
    pub reached: bool,
    pub converged: bool,
    /// Why it is not converged.
    pub waiting_for: Vec<String>,
    pub wanted: Hashes,
    pub actual: Option<Hashes>,
    /// The verity root hash of the image that it runs.
    pub root_hash: Option<String>,
    pub generation: Option<Applied>,
    pub drift: Vec<String>,
    pub health: Vec<Health>,
    /// Absent where the role has no kubelet.
    pub node: Option<Readiness>,
    /// Why it last went back by itself.
    pub last_error: Option<Failure>,
    /// The one that ends first.
    pub certificate: Option<Expiry>,
    /// Why it was not reached.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Hashes {
    pub config: Digest,
    pub host_config: Option<Digest>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Applied {
    pub number: u64,
    pub confirmed: bool,
    /// Seconds since 1970.
    pub applied_at: u64,
    pub applied_by: Option<String>,
    pub commit: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Expiry {
    pub name: String,
    /// Seconds since 1970.
    pub expires_at: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Readiness {
    Ready,
    NotReady,
    /// Its lease is old, whatever its condition says.
    Silent,
    Absent,
    /// No API server answered.
    Unknown,
}

impl Readiness {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::NotReady => "not-ready",
            Self::Silent => "silent",
            Self::Absent => "absent",
            Self::Unknown => "unknown",
        }
    }
}

/// What a survey is read with.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub cluster: &'a Cluster,
    pub survey: &'a Survey,
    /// The survey just before it. A lease that moved since is fresh, however far clocks differ.
    pub earlier: Option<&'a Survey>,
    pub now: OffsetDateTime,
}

impl View<'_> {
    pub fn status(&self, goal: &Goal) -> HostStatus {
        let mut status = HostStatus::unknown(goal, goal.name);
        match self.survey.hosts.get(&goal.host.name) {
            Some(Answer::Reached(reached)) => {
                status.take_in(&reached.status);
                status.waiting_for = status.shortfalls(goal, reached);
            }
            Some(Answer::Failed(why) | Answer::Unreachable(why)) => {
                status.error = Some(why.clone())
            }
            None => status.error = Some("it gave no answer".into()),
        }
        self.conclude(goal.pool, status)
    }

    /// Adds what the API says to what the host did.
    pub(super) fn conclude(&self, pool: &Pool, mut status: HostStatus) -> HostStatus {
        let silence = status.error.iter().map(|why| format!("no answer: {why}"));
        status.waiting_for.extend(silence);
        // Only without systemd is there no word of Puppet's unit and checks.
        if pool.puppet.is_some() && status.actual == Some(status.wanted) && status.health.is_empty()
        {
            status.waiting_for.push(NEEDS_SYSTEMD.into());
        }
        if pool.has_nodes() {
            let (readiness, shortfall) = self.node(pool, &status.name);
            status.node = Some(readiness);
            status.waiting_for.extend(shortfall);
        }
        status.converged = status.waiting_for.is_empty();
        status
    }

    fn node(&self, pool: &Pool, name: &Name) -> (Readiness, Option<String>) {
        let short = |readiness, why: &str| (readiness, Some(why.to_owned()));
        let node = match (&self.survey.nodes, self.survey.node(name)) {
            (_, Some(node)) => node,
            (Nodes::Listed(_), _) => {
                return short(Readiness::Absent, "its Node has not registered");
            }
            (Nodes::NoApi, _) => return short(Readiness::Unknown, "there is no API server yet"),
            (Nodes::Unknown(why), _) => {
                return short(Readiness::Unknown, &format!("no API server answers: {why}"));
            }
        };
        let before = self
            .earlier
            .and_then(|earlier| earlier.node(name)?.heartbeat);
        let has_moved = before.is_some() && node.heartbeat > before;
        if !has_moved && !node.has_fresh_lease(self.now) {
            let why = "its kubelet has not renewed its lease, or its clock is off";
            return short(Readiness::Silent, why);
        }
        let kubernetes = self.cluster.kubernetes.as_ref();
        if !node.is_ready && kubernetes.is_some_and(|one| one.options.pod_network) {
            let why = format!("its Node is not Ready: {}", node.ready_message);
            return short(Readiness::NotReady, why.trim_end_matches([':', ' ']));
        }
        if node.is_ready && node.is_cordoned_by_kbuild() {
            return short(
                Readiness::Ready,
                "a rollout left it cordoned; run kbuild reapply",
            );
        }
        let is_marked = match pool.pulling {
            Some(_) => node.has_marks_of(pool),
            None => node_patch(pool, node).is_none(),
        };
        (
            if node.is_ready {
                Readiness::Ready
            } else {
                Readiness::NotReady
            },
            (!is_marked).then(|| "its labels or taints are not the spec's".into()),
        )
    }
}

impl HostStatus {
    pub(super) fn unknown(goal: &Stack, name: &Name) -> Self {
        Self {
            name: name.clone(),
            pool: goal.pool.name.clone(),
            reached: false,
            converged: false,
            waiting_for: Vec::new(),
            wanted: Hashes {
                config: goal.config(),
                host_config: goal.host_config(),
            },
            actual: None,
            root_hash: None,
            generation: None,
            drift: Vec::new(),
            health: Vec::new(),
            node: None,
            last_error: None,
            certificate: None,
            error: None,
        }
    }

    pub(super) fn take_in(&mut self, status: &Status) {
        self.reached = true;
        if let Some(current) = &status.current {
            self.actual = Some(Hashes {
                config: current.config,
                host_config: current.host_config,
            });
            self.generation = Some(Applied {
                number: current.number,
                confirmed: status.pending.is_none(),
                applied_at: current.applied_at,
                applied_by: current.origin.applied_by.clone(),
                commit: current.origin.commit.clone(),
            });
        }
        self.drift = status.drift.iter().map(|one| one.path.clone()).collect();
        (self.drift).extend(status.unit_drift.iter().map(|one| one.unit.to_string()));
        self.drift.extend(status.user_drift.iter().cloned());
        self.health = status.health.clone();
        self.root_hash = status.root_hash.clone();
        self.last_error = status.last_error.clone();
        let first = status.certificates.iter().min_by_key(|(_, end)| **end);
        self.certificate = first.map(|(name, end)| Expiry {
            name: name.clone(),
            expires_at: *end,
        });
    }

    pub(super) fn drift_in_words(&self) -> Option<String> {
        let drift: Vec<_> = self.drift.iter().map(String::as_str).collect();
        drift.first().map(|_| format!("drift: {}", few(&drift)))
    }

    fn shortfalls(&self, goal: &Goal, Reached { status, report }: &Reached) -> Vec<String> {
        let mut found = Vec::new();
        // An empty config makes no generation.
        let is_empty = goal.layers().all(|layer| layer.is_empty());
        let failure = report
            .as_ref()
            .ok()
            .and_then(|one| one.failed_before.as_ref());
        match (self.actual, failure) {
            (Some(actual), _) if actual == self.wanted => {}
            (None, _) if is_empty => {}
            (_, Some(failure)) => found.push(format!("its config failed: {}", failure.why)),
            (None, None) => found.push("no config has been applied".into()),
            (Some(_), None) => found.push("it holds another config".into()),
        }
        if status.pending.is_some() {
            found.push("its generation is not confirmed".into());
        } else if status.was_interrupted {
            found.push("a run is under way, or was cut short".into());
        }
        found.extend(self.drift_in_words());
        match report {
            Err(why) => found.push(format!("it refuses its config: {why}")),
            Ok(report) if found.is_empty() && !report.is_idle() => {
                found.push("it has changes to apply".into());
            }
            Ok(_) => {}
        }
        let unwell = self.health.iter().filter(|one| one.problem.is_some());
        found.extend(unwell.map(ToString::to_string));
        found
    }
}
