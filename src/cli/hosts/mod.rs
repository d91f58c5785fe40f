//! `kbuild hosts`

mod join;

use std::collections::BTreeMap;

use anyhow::Result;
use kbuild_agent::pull::NodeStatus;
use serde::Serialize;

use super::project::Project;
use super::{Context, Exit, groups, output};
use crate::cluster::{Name, Pool, Role, one_of};
use crate::groups::is_group;
use crate::metal::verbs::Listed;
use crate::plan::scaling::InstanceStatus;
use crate::plan::{PoolSurvey, Selection};
use crate::pull::{Shelf, keys};
use crate::remote::route::{self, Hop};
use crate::words::printable;
use join::{Join, Standing};

/// List each pool's machines, their state and their Nodes
///
/// With --offline it contacts none of them.
#[derive(clap::Args)]
pub struct Args {
    /// Only this pool's; may be repeated
    #[arg(long = "pool", value_name = "POOL")]
    pools: Vec<String>,
}

#[derive(Serialize)]
struct Row<'a> {
    name: &'a Name,
    pool: &'a Name,
    role: Role,
    address: Option<String>,
    port: Option<u16>,
    image: Option<&'a Name>,
    /// Absent for a node that pulls, unless it is of the spec's cloud.
    alias: Option<String>,
    bastion: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    seat: Option<&'a Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    instance: Option<InstanceStatus>,
    #[serde(flatten)]
    standing: Standing,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let cluster = &project.cluster;
    let known = Vec::from_iter(cluster.pools.keys().map(|name| name.as_str()));
    if let Some(unknown) = args.pools.iter().find(|p| !known.contains(&p.as_str())) {
        let remedy = match known.is_empty() {
            true => "the spec has none".into(),
            false => format!("name {}", one_of(&known)),
        };
        return Err(Exit::WrongCall(format!("there is no pool {unknown:?}; {remedy}")).into());
    }
    let is_wanted = |pool: &str| args.pools.is_empty() || args.pools.iter().any(|p| p == pool);
    let selection = Selection {
        pools: args.pools.clone(),
        hosts: Vec::new(),
    };
    let join = Join::find(context, &project, &selection)?;
    let listed = Listed::all(cluster).filter(|it| is_wanted(&it.pool.name));
    let pulling = cluster
        .pulling_pools()
        .filter(|(pool, _)| is_wanted(&pool.name) && !is_group(cluster, pool));
    let (survey, logins) = groups::logins(context, &project, |pool| is_wanted(&pool.name));
    let pulling = Vec::from_iter(pulling.map(|(pool, _)| (pool, nodes(context, &project, pool))));
    let (mut rows, mut idle) = (Vec::new(), Vec::new());
    for machine in listed {
        let Listed { pool, host, .. } = machine;
        let own_bastion = route::own_bastion(cluster, host).map(|own| own.name.as_str());
        let row = Row {
            name: &host.name,
            pool: &pool.name,
            role: pool.role,
            address: Some(host.address.to_string()),
            port: host.port,
            image: pool.image.as_ref(),
            alias: Some(Hop::host(cluster, host).alias),
            bastion: cluster.ssh.bastion.as_deref().or(own_bastion),
            seat: None,
            instance: None,
            standing: join.of(machine),
        };
        match machine.idle {
            None => rows.push(row),
            Some(_) => idle.push(row),
        }
    }
    for (pool, nodes) in &pulling {
        rows.extend(nodes.iter().map(|(name, status)| Row {
            name,
            pool: &pool.name,
            role: pool.role,
            address: status.addresses.first().map(ToString::to_string),
            port: cluster.ssh.port,
            image: pool.image.as_ref(),
            alias: None,
            bastion: None,
            seat: None,
            instance: None,
            standing: join.of_node(pool, name),
        }));
    }
    let machines = survey.groups.values().flatten().flat_map(|it| &it.machines);
    let machines = BTreeMap::from_iter(machines.map(|it| (&it.name, it)));
    rows.extend(logins.iter().map(|login| {
        let (machine, route) = (machines.get(&login.name).copied(), &login.route);
        Row {
            name: &login.name,
            pool: &login.pool.name,
            role: login.pool.role,
            address: Some(route.last.address.clone()),
            port: route.last.port,
            image: login.pool.image.as_ref(),
            alias: Some(format!("{}.{}", login.name, cluster.name)),
            bastion: route.bastions.last().map(|it| it.address.as_str()),
            seat: machine.and_then(|it| it.seat.as_ref()),
            instance: machine.map(InstanceStatus::from),
            standing: join.of_node(login.pool, &login.name),
        }
    }));
    super::machines::remind(&project, &selection, "`kbuild plan -v` lists");

    if context.globals.json {
        return output::json(&Report { hosts: rows, idle });
    }
    rows.extend(idle);
    print(&rows, !machines.is_empty())
}

#[derive(Serialize)]
struct Report<'a> {
    hosts: Vec<Row<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    idle: Vec<Row<'a>>,
}

/// A column past the first six is there only if there is something to put in it.
fn print(rows: &[Row], has_instances: bool) -> Result<()> {
    const HEADINGS: [&str; 11] = [
        "HOST", "POOL", "ROLE", "ADDRESS", "IMAGE", "BASTION", "SEAT", "ZONE", "STATE", "NODE",
        "ORDER",
    ];
    let cells = Vec::from_iter(rows.iter().map(|row| {
        let (instance, standing) = (row.instance.as_ref(), &row.standing);
        [
            Some(row.name.as_str()),
            Some(row.pool.as_str()),
            Some(row.role.name()),
            row.address.as_deref(),
            row.image.map(Name::as_str),
            row.bastion,
            row.seat.map(Name::as_str),
            instance.map(|it| it.zone.as_str()),
            instance.map(|it| it.state).or(standing.state),
            standing.node.map(|it| it.name()),
            standing.order.map(|it| it.name()),
        ]
    }));
    let always = if has_instances { 9 } else { 6 };
    let is_shown = |at: &usize| *at < always || cells.iter().any(|row| row[*at].is_some());
    let shown = Vec::from_iter((0..HEADINGS.len()).filter(is_shown));
    let line = |row: &[Option<&str>; 11]| -> [String; 11] {
        let cell = |at: &usize| printable(row[*at].unwrap_or("-"));
        std::array::from_fn(|place| shown.get(place).map(cell).unwrap_or_default())
    };
    let headings = std::iter::once(line(&HEADINGS.map(Some)));
    output::table(&Vec::from_iter(headings.chain(cells.iter().map(line))))
}

/// Those with a recent status. The listed hosts are of use even when the store cannot be read.
pub(super) fn nodes(
    context: &Context,
    project: &Project,
    pool: &Pool,
) -> BTreeMap<Name, NodeStatus> {
    let mut found = PoolSurvey::default();
    let mut read = || {
        anyhow::ensure!(
            !context.globals.offline,
            "--offline keeps the store from being read"
        );
        let key = keys::status_key(&super::plan::secrets(project)?, &pool.name)?;
        let shelf = Shelf::open(&project.cluster, pool, &project.places.dir)?;
        key.map_or(Ok(()), |key| shelf.read_statuses(Some(key), &mut found))
    };
    if let Err(error) = read() {
        output::warning(&printable(&format!(
            "the nodes of pool {} are left out: {error:#}",
            pool.name
        )));
    }
    found.nodes
}
