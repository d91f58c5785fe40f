//! `kbuild hosts`

use anyhow::Result;
use serde::Serialize;

use super::project::Project;
use super::{Context, Exit, output};
use crate::cluster::{Address, Name, Role, one_of};
use crate::remote::route::{self, Hop};

/// List the spec's hosts, contacting none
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
    address: &'a Address,
    port: Option<u16>,
    image: Option<&'a Name>,
    alias: String,
    bastion: Option<&'a str>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let cluster = &Project::load(context)?.cluster;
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
    let rows = Vec::from_iter(hosts.map(|(pool, host)| {
        let own_bastion = route::own_bastion(cluster, host).map(|own| own.name.as_str());
        Row {
            name: &host.name,
            pool: &pool.name,
            role: pool.role,
            address: &host.address,
            port: host.port,
            image: pool.image.as_ref(),
            alias: Hop::host(cluster, host).alias,
            bastion: cluster.ssh.bastion.as_deref().or(own_bastion),
        }
    }));

    if context.globals.json {
        return output::json(&serde_json::json!({ "hosts": rows }));
    }
    let header = ["HOST", "POOL", "ROLE", "ADDRESS", "IMAGE", "BASTION"].map(String::from);
    let lines = rows.iter().map(|row| {
        [
            row.name.to_string(),
            row.pool.to_string(),
            row.role.to_string(),
            row.address.to_string(),
            row.image.map_or("-", |name| name.as_str()).to_owned(),
            row.bastion.unwrap_or("-").to_owned(),
        ]
    });
    output::table(&Vec::from_iter(std::iter::once(header).chain(lines)))
}
