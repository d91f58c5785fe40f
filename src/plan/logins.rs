//! Keys in `[ssh] authorized_keys` reach a host once, in its user data. Removing one looks as if it
//! shut its holder out, and does not.

use super::causes::few;
use super::goal::Record;
use super::{Answer, Goal, Survey};
use crate::cluster::Cluster;

pub(super) fn warning(cluster: &Cluster, goals: &[Goal], survey: &Survey) -> Option<String> {
    let wanted = goals.first()?.login_ids();
    let file = format!("/{}/.ssh/authorized_keys", cluster.ssh.user);
    let keeps_a_key = |goal: &&Goal| {
        let Some(Answer::Reached(reached)) = survey.hosts.get(&goal.host.name) else {
            return false;
        };
        let record =
            (reached.report.as_ref().ok()).and_then(|it| Record::parse(&it.recorded_inputs));
        let is_managed = |path: &str| path.ends_with(&file);
        record.is_some_and(|record| !record.logins.is_subset(&wanted))
            && !goal.entries().into_keys().any(is_managed)
    };
    let hosts = Vec::from_iter(
        goals
            .iter()
            .filter(keeps_a_key)
            .map(|goal| goal.name.as_str()),
    );
    (!hosts.is_empty()).then(|| {
        format!(
            "a key has left `[ssh] authorized_keys`, but may still log in to {}, since that list is \
             for new machines only; docs/access.md says how to remove it there",
            few(&hosts)
        )
    })
}
