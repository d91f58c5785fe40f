//! `kbuild hosts`

use std::collections::BTreeMap;

use anyhow::Result;
use kbuild_agent::pull::NodeStatus;
use serde::Serialize;

use super::project::Project;
use super::{Context, Exit, output};
use crate::cluster::{Name, Pool, Role, one_of};
use crate::plan::{PoolSurvey, Selection, printable};
use crate::pull::{Shelf, keys};
use crate::remote::route::{self, Hop};

/// List the spec's hosts and the nodes that pull, contacting none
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
    /// Absent for a node that pulls.
    alias: Option<String>,
    bastion: Option<&'a str>,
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
    let hosts = cluster.hosts().filter(|(pool, _)| is_wanted(&pool.name));
    let pulling = cluster
        .pulling_pools()
        .filter(|(pool, _)| is_wanted(&pool.name));
    let pulling = Vec::from_iter(pulling.map(|(pool, _)| (pool, nodes(context, &project, pool))));
    let mut rows = Vec::from_iter(hosts.map(|(pool, host)| {
        let own_bastion = route::own_bastion(cluster, host).map(|own| own.name.as_str());
        Row {
            name: &host.name,
            pool: &pool.name,
            role: pool.role,
            address: Some(host.address.to_string()),
            port: host.port,
            image: pool.image.as_ref(),
            alias: Some(Hop::host(cluster, host).alias),
            bastion: cluster.ssh.bastion.as_deref().or(own_bastion),
        }
    }));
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
        }));
    }
    let selection = Selection {
        pools: args.pools.clone(),
        hosts: Vec::new(),
    };
    super::machines::remind(&project, &selection, "`kbuild plan -v` lists");

    if context.globals.json {
        return output::json(&serde_json::json!({ "hosts": rows }));
    }
    let header = ["HOST", "POOL", "ROLE", "ADDRESS", "IMAGE", "BASTION"].map(String::from);
    let lines = rows.iter().map(|row| {
        [
            row.name.to_string(),
            row.pool.to_string(),
            row.role.to_string(),
            row.address.clone().unwrap_or_else(|| "-".into()),
            row.image.map_or("-", |name| name.as_str()).to_owned(),
            row.bastion.unwrap_or("-").to_owned(),
        ]
    });
    output::table(&Vec::from_iter(std::iter::once(header).chain(lines)))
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
