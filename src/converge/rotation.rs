//! Whether the whole cluster holds what this checkout says, as each stage of a rotation needs.

use anyhow::{Result, ensure};

use super::survey::status_in;
use super::{Comparison, Fleet};
use crate::cluster::Pool;
use crate::pki::rotation::Rotation;
use crate::plan::{Nodes, PoolSurvey, Selection};
use crate::words::{printable, some_of};

const MOST_SHOWN: usize = 10;

impl Fleet<'_> {
    /// Fails with all that is behind, or of which that is not known.
    pub fn check_settled(&self, rotation: &Rotation) -> Result<()> {
        let comparison = self.compare(&Selection::default())?;
        let mut behind = unapplied(&comparison);
        for goal in &comparison.pools {
            if let Some(found) = comparison.survey.pool(goal.name) {
                behind.extend(pulling(goal.pool, found, rotation));
            }
        }
        if rotation.covers("cert/ca") {
            behind.extend(self.unaccounted(&comparison));
        }
        let mut lines = Vec::from_iter(behind.iter().take(MOST_SHOWN).map(|it| printable(it)));
        if behind.len() > MOST_SHOWN {
            lines.push(format!("and {} more", behind.len() - MOST_SHOWN));
        }
        ensure!(lines.is_empty(), "\n  {}", lines.join("\n  "));
        Ok(())
    }

    /// A Node that kbuild does not hear from would be shut out.
    fn unaccounted(&self, Comparison { survey, .. }: &Comparison) -> Option<String> {
        let nodes = match &survey.nodes {
            Nodes::NoApi => return None,
            Nodes::Unknown(why) => return Some(format!("no API server lists the Nodes: {why}")),
            Nodes::Listed(nodes) => nodes,
        };
        let is_heard = |name: &str| {
            survey.hosts.contains_key(name)
                || (survey.pools.values().flatten()).any(|found| found.nodes.contains_key(name))
        };
        let names = nodes.keys().map(String::as_str);
        let names = Vec::from_iter(names.filter(|name| !is_heard(name)));
        (!names.is_empty()).then(|| {
            format!(
                "Node {} is no listed host and writes no status; start its machine, or if that is \
                 gone, `kubectl delete node` it",
                some_of(names.iter().copied(), MOST_SHOWN)
            )
        })
    }
}

fn unapplied(comparison: &Comparison) -> Vec<String> {
    let mut behind = Vec::new();
    for one in comparison.plan.hosts_and_pools() {
        let status = comparison.survey.hosts.get(&one.name).and_then(status_in);
        let is_unconfirmed = status.is_some_and(|it| it.pending.is_some());
        let pending = (one.is_pending() || is_unconfirmed)
            .then(|| "it has changes to take; run `kbuild reapply`".to_owned());
        let why = one.error.clone().or(one.stale.clone()).or(pending);
        behind.extend(why.map(|why| format!("{}: {why}", one.name)));
    }
    if !comparison.publication.due.is_empty() {
        behind.push("the issuer's documents are not published; run `kbuild reapply`".into());
    }
    behind
}

/// These machines get their certificates themselves, so their config does not tell which they use.
fn pulling(pool: &Pool, found: &PoolSurvey, rotation: &Rotation) -> Vec<String> {
    let mut behind = Vec::new();
    let has_own_certificates = (pool.has_nodes() && rotation.covers("cert/ca"))
        || (pool.is_pulling_server() && rotation.covers("cert/etcd-ca"));
    for (name, status) in &found.nodes {
        if status.is_applying || status.agent.pending.is_some() {
            behind.push(format!("{name}: it is taking a config just now"));
        } else if has_own_certificates && status.agent.current.is_some() {
            match status.agent.superseded_certificates.as_deref() {
                Some([]) => {}
                Some(old) => behind.push(format!(
                    "{name}: the old CA signed its {}; restart kbuild-join.service there",
                    old.join(" and ")
                )),
                None => behind.push(format!(
                    "{name}: its agent is too old to get certificates from a new CA; run `kbuild \
                     lock --update agent`, and give pool {} the new image",
                    pool.name
                )),
            }
        }
    }
    // A seat need be no Node, so only counting shows that one is away.
    let seats = pool.pulling.as_ref().filter(|_| pool.is_pulling_server());
    let heard = found.nodes.values().filter(|it| found.held(it).is_some());
    let heard = heard.count() as u64;
    let short = seats.map(|it| u64::from(it.count.min));
    behind.extend(short.filter(|least| heard < *least).map(|least| {
        format!(
            "{}: only {heard} of its {least} machines report a config; see `kbuild status`",
            pool.name
        )
    }));
    behind
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use kbuild_agent::pull::NodeStatus;
    use kbuild_agent::{Generation, Origin};
    use kbuild_store::Digest;

    use super::*;
    use crate::pki::rotation::Stage;
    use crate::secrets::Version;

    /// What holds up a rotation of `name` where one machine of `pool` reports, as `change` has it.
    fn behind(pool: &str, name: &str, change: impl FnOnce(&mut NodeStatus)) -> String {
        let spec = include_str!("../../examples/aws/kbuild.toml").replace("manifests =", "#");
        let files = |_: &Path| Err(crate::cluster::Invalid::new("no such file", "name none"));
        let cluster = crate::spec::parse("kbuild.toml", spec.as_bytes(), &files).value;
        let mut status = NodeStatus::default();
        status.agent.superseded_certificates = Some(Vec::new());
        status.agent.current = Some(Generation {
            number: 1,
            config: Digest::of(b""),
            host_config: None,
            applied_at: 0,
            origin: Origin::default(),
        });
        change(&mut status);
        let found = PoolSurvey {
            nodes: [("m".parse().unwrap(), status)].into(),
            ..PoolSurvey::default()
        };
        let rotation = Rotation {
            stage: Stage::Promote,
            replaces: [(name.parse().unwrap(), Version::named("old"))].into(),
        };
        pulling(&cluster.unwrap().pools[pool], &found, &rotation).join("\n")
    }

    #[test]
    fn machines_that_pull_hold_a_stage_up_only_for_what_concerns_them() {
        let old = |it: &mut NodeStatus| it.agent.superseded_certificates = Some(vec!["a".into()]);
        let unaware = |it: &mut NodeStatus| it.agent.superseded_certificates = None;
        assert_eq!(behind("workers", "cert/ca", |_| {}), "");
        assert!(behind("workers", "cert/ca", old).contains("the old CA signed its a"));
        assert!(behind("workers", "cert/ca", unaware).contains("agent is too old"));
        assert_eq!(behind("workers", "cert/etcd-ca", unaware), "");
        assert!(behind("control", "cert/etcd-ca", old).contains("the old CA signed"));
        assert!(behind("workers", "cert/sa", |it| it.is_applying = true).contains("just now"));
        assert!(behind("control", "cert/sa", |_| {}).contains("only 1 of its 3 machines"));
    }
}
