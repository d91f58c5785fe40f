//! What a change of the service account issuer means for tokens, and for the published documents.

use anyhow::Result;
use kbuild_agent::Report;

use super::against::Version;
use super::describe::CAUTION;
use super::goal::Record;
use super::{Answer, Goal, Other, Plan, Selection, Stack, Survey};
use crate::cluster::{Cluster, Role};
use crate::issuer::{Document, FLAG, Held, Publication, ServiceAccounts, TABLE, key_name};

const UNIT: &str = "/etc/systemd/system/kube-apiserver.service";

/// An API server's issuers now and afterwards, if the spec's table has a say in either.
fn issuers(goal: &Stack, report: &Report) -> Option<[Vec<String>; 2]> {
    let new = goal.entry(UNIT)?.inputs.get(FLAG)?;
    let record = Record::parse(&report.recorded_inputs)?;
    let both = [record.files.get(UNIT)?.inputs.get(FLAG)?, new];
    (both.iter().any(|input| input.key == TABLE))
        .then(|| both.map(|input| input.value.split(',').map(String::from).collect()))
}

/// Why applying `goal` would void the tokens that pods hold.
pub(super) fn voids_tokens(goal: &Stack, report: &Report) -> Option<String> {
    let [old, new] = issuers(goal, report)?;
    let signer = old.first().filter(|signer| !new.contains(*signer))?;
    Some(format!(
        "pods hold tokens of the issuer {signer}, which the API server would no longer accept; \
         add it to `accepted_issuers` under `[{TABLE}]`"
    ))
}

/// For a rollback that changes an API server with an issuer of its own. The agent tells only of the
/// unit that goes, so whether the earlier one accepts that issuer is not known.
pub fn rollback_caution(report: &Report) -> Option<String> {
    let change = report.changes.iter().find(|change| change.path == UNIT)?;
    let unit = change.old_text.as_deref()?;
    let (_, rest) = unit.split_once(&format!("\"--{FLAG}="))?;
    let (signer, _) = rest.split_once('"')?;
    let is_own = unit.contains(&Document::Keys.url(signer)) && rest.contains(FLAG);
    is_own.then(|| {
        format!(
            "{CAUTION}if that config does not accept the issuer {signer}, pods that hold its \
             tokens are shut out until those are renewed"
        )
    })
}

/// A warning, if one API server would sign tokens that the others do not take yet.
pub(super) fn overtakes(cluster: &Cluster, goals: &[Goal], survey: &Survey) -> Option<String> {
    let mut servers = (cluster.hosts()).filter(|(pool, _)| pool.role == Role::ControlPlane);
    servers.nth(1)?;
    let signer = goals.iter().find_map(|goal| {
        let Answer::Reached(reached) = survey.hosts.get(&goal.host.name)? else {
            return None;
        };
        let [old, new] = issuers(goal, reached.report.as_ref().ok()?)?;
        new.into_iter().next().filter(|new| !old.contains(new))
    })?;
    Some(format!(
        "until all API servers have restarted, some refuse the new tokens of {signer}; to avoid \
         that, first apply a spec that has it only in `accepted_issuers`"
    ))
}

impl Selection {
    /// The documents go with the control plane.
    pub fn holds_issuer(&self, cluster: &Cluster) -> bool {
        let mut pools = (cluster.pools.values()).filter(|pool| pool.role == Role::ControlPlane);
        pools.any(|pool| {
            self.holds_pool(&pool.name)
                || (pool.hosts.keys()).any(|host| self.holds(&pool.name, host))
        })
    }
}

impl Plan {
    pub fn add_publication(&mut self, publication: &Publication) {
        for (document, causes) in &publication.due {
            let foreign = (publication.foreign.iter()).filter(|_| *document == Document::Keys);
            let refusal = foreign.map(|why| format!("refused without --force: {why}"));
            self.others.push(Other {
                name: document.name().into(),
                causes: refusal.chain(causes.iter().cloned()).collect(),
            });
        }
    }
}

/// As if the store held exactly the documents of `old`.
pub(super) fn against(old: Option<Version>, new: Version) -> Result<Publication> {
    let store = |it: &Version| ServiceAccounts::of(it.cluster)?.discovery_store.clone();
    let old = old.filter(|old| store(old) == store(&new));
    let mut publication = Publication::new(new.cluster, new.secrets, |document| {
        let bytes = old.map(|old| document.bytes(old.cluster, old.secrets));
        Ok(bytes.transpose()?.flatten().map(|bytes| Held {
            bytes,
            media_type: None,
        }))
    })?;
    // A key that neither version has issued is no change.
    if publication.awaits_key && old.is_some_and(|old| old.secrets.get(&key_name()).is_none()) {
        (publication.due).retain(|(document, _)| *document != Document::Keys);
    }
    Ok(publication)
}
