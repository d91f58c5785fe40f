//! A reviewed plan, saved so that `reapply` can do exactly that or refuse.
//!
//! It holds hashes, secrets' names and versions, and causes: no file's text and no secret. It is
//! only ever compared with a fresh plan, so nothing in it reaches a host.
//!
//! Certificates that are still to be issued are placeholders in both plans. So compare first, and
//! issue afterwards; once they are issued the file is spent.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::Digest;
use serde::{Deserialize, Serialize};

use super::causes::few;
use super::{Action, Goal, HostPlan, Other, Plan, Selection};
use crate::cluster::{Cluster, Config, Pool};
use crate::secrets::{Name, Version};

const VERSION: u32 = 1;
/// Starts the key, among the settings, of an instance that is to be replaced.
const INSTANCE: &str = "instance/";
const MOST_DIFFERENCES: usize = 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PlanFile {
    kbuild_plan: u32,
    cluster: String,
    /// Make the fresh plan with this.
    pub selection: Selection,
    /// A hash for each part of the spec that steers a rollout, but is in no config.
    settings: BTreeMap<String, Digest>,
    hosts: BTreeMap<String, Reviewed>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Reviewed {
    pool: String,
    address: String,
    port: Option<u16>,
    config: Digest,
    host_config: Option<Digest>,
    secrets: BTreeMap<Name, Version>,
    fingerprint: Option<Digest>,
    action: Action,
    drains: bool,
    causes: Vec<String>,
}

impl PlanFile {
    /// `plan` is that of `goals`. Fails unless it says what every host needs.
    pub fn new(
        cluster: &Cluster,
        selection: &Selection,
        goals: &[Goal],
        plan: &Plan,
    ) -> Result<Self> {
        let unknown = plan.hosts_and_pools().filter(|host| host.error.is_some());
        let unknown = unknown
            .map(|host| &host.name)
            .chain(plan.scaling.errors.keys());
        let unknown: Vec<_> = unknown.map(|name| name.as_str()).collect();
        ensure!(
            unknown.is_empty(),
            "there is no plan for {}; `kbuild plan` says why, and --pool or --host leave hosts out",
            few(&unknown)
        );
        let hosts = goals.iter().zip(&plan.hosts);
        let hosts = hosts.map(|(goal, plan)| (plan.name.to_string(), Reviewed::new(goal, plan)));
        Ok(Self {
            kbuild_plan: VERSION,
            cluster: cluster.name.to_string(),
            selection: selection.clone(),
            settings: settings(cluster, goals, plan)?,
            hosts: hosts.collect(),
        })
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok((serde_json::to_string_pretty(self)? + "\n").into_bytes())
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            kbuild_plan: u32,
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let remedy = "make one with `kbuild plan --out FILE`";
        let Head { kbuild_plan } = serde_json::from_slice(bytes)
            .with_context(|| format!("it is not a saved plan; {remedy}"))?;
        ensure!(
            kbuild_plan == VERSION,
            "it has version {kbuild_plan}, and this kbuild knows only {VERSION}; upgrade kbuild"
        );
        serde_json::from_slice(bytes).with_context(|| format!("it is damaged; {remedy}"))
    }

    /// Refuses, saying what differs, unless a fresh `plan` of `goals` is the reviewed one.
    pub fn check(&self, cluster: &Cluster, goals: &[Goal], plan: &Plan) -> Result<()> {
        let (theirs, ours) = (&self.cluster, cluster.name.as_str());
        ensure!(
            theirs == ours,
            "the plan is for cluster {theirs}, and this is {ours}"
        );
        let fresh = Self::new(cluster, &self.selection, goals, plan)?;
        let mut lines = Vec::new();
        let mut differences: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        for name in BTreeSet::from_iter(self.hosts.keys().chain(fresh.hosts.keys())) {
            let found = match (self.hosts.get(name), fresh.hosts.get(name)) {
                (Some(then), Some(now)) => then.differences(now),
                (Some(_), None) => vec!["has left the spec".into()],
                (None, _) => vec!["is new in the spec".into()],
            };
            for difference in found {
                differences.entry(difference).or_default().push(name);
            }
        }
        for key in BTreeSet::from_iter(self.settings.keys().chain(fresh.settings.keys())) {
            if fresh.settings.get(key) != self.settings.get(key) {
                lines.push(match key.strip_prefix(INSTANCE) {
                    Some(id) => format!("  {id}: whether or why it is replaced has changed"),
                    None => format!("  the spec has changed: {key}"),
                });
            }
        }
        let differences = differences.iter();
        lines.extend(differences.map(|(what, hosts)| format!("  {}: {what}", few(hosts))));
        if lines.is_empty() {
            return Ok(());
        }
        if lines.len() > MOST_DIFFERENCES {
            let more = lines.split_off(MOST_DIFFERENCES).len();
            lines.push(format!("  and {more} more"));
        }
        let lines: Vec<_> = lines
            .iter()
            .map(|line| crate::words::printable(line))
            .collect();
        bail!(
            "the plan is out of date, so nothing was changed; make and review another\n{}",
            lines.join("\n")
        )
    }
}

impl Reviewed {
    fn new(goal: &Goal, plan: &HostPlan) -> Self {
        let secrets = goal.secrets();
        Self {
            pool: goal.pool.name.to_string(),
            address: goal.host.address.to_string(),
            port: goal.host.port,
            config: goal.config(),
            host_config: goal.host_config(),
            secrets: (secrets.map(|(name, version)| (name.clone(), version.clone()))).collect(),
            fingerprint: plan.fingerprint,
            action: plan.action,
            drains: plan.drains,
            causes: plan.causes.clone(),
        }
    }

    /// Empty exactly when the two are equal.
    fn differences(&self, now: &Self) -> Vec<String> {
        if self == now {
            return Vec::new();
        }
        let secrets = self.secrets.iter();
        let renewed =
            secrets.filter(|(name, then)| now.secrets.get(name).is_some_and(|v| v != *then));
        let renewed: Vec<_> = renewed
            .map(|(name, _)| name.for_user().unwrap_or(name.as_str()))
            .collect();
        let mut found = vec![if !renewed.is_empty() {
            format!("a secret has changed: {}", few(&renewed))
        } else if (&self.pool, &self.address, self.port) != (&now.pool, &now.address, now.port) {
            "its pool or address has changed".into()
        } else if (self.config, self.host_config) != (now.config, now.host_config) {
            "its config has changed, through the spec, a source file or kbuild itself".into()
        } else if self.fingerprint != now.fingerprint {
            "it has changed since the plan was made".into()
        } else {
            "its Node, or what the spec asks of it, has changed".into()
        }];
        let then: BTreeSet<_> = self.causes.iter().collect();
        let new = now.causes.iter().filter(|cause| !then.contains(cause));
        found.extend(new.map(|cause| format!("not reviewed: {cause}")));
        found
    }
}

fn settings(cluster: &Cluster, goals: &[Goal], plan: &Plan) -> Result<BTreeMap<String, Digest>> {
    fn hash(value: &impl Serialize) -> Result<Digest> {
        Ok(Digest::of(&serde_json::to_vec(value)?))
    }
    let mut settings = BTreeMap::from([
        (
            "[cluster] or [kubernetes]".into(),
            hash(&cluster.kubernetes)?,
        ),
        ("[secrets]".into(), hash(&cluster.secrets)?),
    ]);
    let pools: BTreeMap<_, _> = goals
        .iter()
        .map(|goal| (&goal.pool.name, goal.pool))
        .collect();
    for (name, pool) in pools {
        settings.insert(format!("[pools.{name}]"), hash(&bare(pool))?);
    }
    // Their nodes come and go, so what is reviewed is the move from one release to another.
    for pulling in &plan.pools {
        let pool = cluster.pools.get(&pulling.pool).map(bare);
        let key = format!("[pools.{}], its config or its pointer", pulling.pool);
        settings.insert(key, hash(&(pool, &cluster.pull, pulling.fingerprint))?);
    }
    for host in &plan.hosts {
        if let Some(switch) = &host.switch {
            settings.insert(format!("the image of {}", host.pool), hash(&switch.to)?);
        }
    }
    for (id, instance) in &plan.scaling.replace {
        let key = format!("{INSTANCE}{id}");
        settings.insert(key, hash(&(&instance.causes, instance.drains))?);
    }
    for Other { name, causes } in &plan.others {
        settings.insert(format!("{name}, or its copy in the store"), hash(causes)?);
    }
    Ok(settings)
}

/// `pool` without its hosts and config.
pub(super) fn bare(pool: &Pool) -> Pool {
    Pool {
        hosts: BTreeMap::new(),
        idle: BTreeMap::new(),
        config: Config::default(),
        puppet: None,
        ..pool.clone()
    }
}
