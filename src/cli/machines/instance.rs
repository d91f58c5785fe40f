//! `kbuild machines delete` and `detach`, for an instance of a `[cloud]`'s scaling groups.

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use serde_json::json;

use super::print;
use crate::cli::plan::Reach;
use crate::cli::project::Project;
use crate::cli::{Context, Exit, output};
use crate::cluster::{Platform, Pool};
use crate::converge::Fleet;
use crate::groups::{self, Machine, Tie, instance_id};
use crate::plan::{HostPlan, Selection, Survey};

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Detach,
    Delete { drains: bool },
}

impl Verb {
    fn name(self) -> &'static str {
        match self {
            Self::Detach => "detach",
            Self::Delete { .. } => "delete",
        }
    }
}

/// Whether `name` is for [`run`], and not for a controller.
pub fn is_meant(project: &Project, name: &str) -> bool {
    let cluster = &project.cluster;
    let is_seat = |pool| {
        let mut wanted = groups::wanted(cluster, pool).into_iter();
        wanted.any(|it| it.seat.as_deref() == Some(name))
    };
    let is_ours = instance_id(name).is_some() || cluster.pools.values().any(is_seat);
    cluster.cloud.is_some() && (cluster.machines.is_none() || is_ours)
}

pub fn run(context: &Context, project: &Project, verb: Verb, name: &str) -> Result<()> {
    let pools = groups::pools(&project.cluster, Platform::Aws);
    let selection = Selection {
        pools: pools.map(|it| it.name.to_string()).collect(),
        hosts: Vec::new(),
    };
    check_reach(project, &selection)?;
    let (fleet, name) = (
        Reach::default().fleet(context, project)?,
        name.to_lowercase(),
    );
    let intent = fleet.intend()?;
    let mut comparison = fleet.compare(&selection)?;
    let Some((pool, machine)) = find(project, &comparison.survey, &name)? else {
        check_gone(&fleet, &comparison.survey, &name)?;
        let said = format!("{name} is gone already.");
        return print(
            context,
            json!({ "action": verb.name(), "machine": name, "gone": true }),
            &said,
        );
    };
    check(&fleet, verb, &machine)?;
    let (id, verb_name) = (&machine.instance.id, verb.name());
    super::insist(
        context,
        &format!("Really {verb_name} {id}, of pool {}?", pool.name),
    )?;
    // As work of its own, so that the cluster is claimed and no rollout runs meanwhile.
    let plan = HostPlan::idle(pool, &machine.name);
    comparison
        .plan
        .scaling
        .replace
        .insert(machine.name.clone(), plan);
    let outcome = fleet.while_holding(intent, comparison, |_| match verb {
        Verb::Detach => (fleet.keep(&machine))
            .map(|()| "is detached, and runs on until `kbuild machines delete` ends it."),
        Verb::Delete { drains } => {
            (fleet.end(pool, &machine, drains)).map(|()| "is being terminated.")
        }
    })?;
    let node = machine.node.as_ref().map(|it| &it.name);
    let report = json!({
        "action": verb_name, "machine": id, "node": node, "pool": pool.name, "gone": false,
    });
    print(context, report, &format!("{id} {outcome}"))
}

fn check_reach(project: &Project, selection: &Selection) -> Result<(), Exit> {
    let why = if groups::pools(&project.cluster, Platform::Gce)
        .next()
        .is_some()
    {
        "on GCE, kbuild does not act on instances; use `gcloud compute instance-groups managed \
         recreate-instances` or `abandon-instances`, for one seat at a time"
    } else if selection.pools.is_empty() {
        "the spec has no scaling group on AWS"
    } else if !project.places.reaches_cloud {
        "this needs AWS, which neither --offline nor a trial reaches"
    } else {
        return Ok(());
    };
    Err(Exit::WrongCall(why.into()))
}

fn find<'a>(
    project: &'a Project,
    survey: &Survey,
    name: &str,
) -> Result<Option<(&'a Pool, Machine)>> {
    for pool in groups::pools(&project.cluster, Platform::Aws) {
        let unread = |why: &String| anyhow!("pool {}: {why}", pool.name);
        let roster = survey.groups.get(&pool.name).context("AWS was not asked")?;
        if let Some(machine) = roster.as_ref().map_err(unread)?.find(name) {
            // With no statuses, it would seem to be down.
            (survey.pools.get(&pool.name).map(Result::as_ref).transpose()).map_err(unread)?;
            return Ok(Some((pool, machine.clone())));
        }
    }
    Ok(None)
}

/// Fails unless `name` is that of an instance that has ended, or of a seat that is empty.
fn check_gone(fleet: &Fleet, survey: &Survey, name: &str) -> Result<()> {
    let mut groups = survey.groups.values().flatten().flat_map(|it| &it.groups);
    if groups.any(|it| it.seat.as_deref() == Some(name)) {
        return Ok(());
    }
    let refuse =
        |what: &str| Exit::WrongCall(format!("{what}; `kbuild hosts` lists those that are"));
    let Some(id) = instance_id(name) else {
        bail!(refuse(&format!(
            "{name:?} is no instance, node or seat of this cluster"
        )));
    };
    let found = fleet.scaler()?.aws.instances(&[id])?;
    ensure!(
        found.iter().all(|it| it.has_ended()),
        refuse(&format!(
            "{id} is not in service in a scaling group of this cluster"
        ))
    );
    Ok(())
}

fn check(fleet: &Fleet, verb: Verb, machine: &Machine) -> Result<()> {
    let id = &machine.instance.id;
    match (verb, &machine.seat) {
        (Verb::Detach, Some(seat)) => bail!(
            "{id} holds the address and volumes of seat {seat}, so no other could start beside it; \
             `kbuild machines delete` replaces it"
        ),
        (Verb::Detach, None) if machine.tie == Tie::Standby => {
            bail!("{id} is on standby; put it back in service, or delete it")
        }
        (Verb::Detach, None) => {}
        (Verb::Delete { .. }, _) => {
            let quorum = fleet.spare_quorum(machine);
            let quorum = quorum.with_context(|| format!("{id} is not deleted"))?;
            if quorum.is_some_and(|it| it.healthy_others <= it.members / 2) {
                output::warning(
                    "etcd, and so the API, will be down until its successor has started",
                );
            }
        }
    }
    Ok(())
}
