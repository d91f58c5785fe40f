//! `kbuild ssh`

use std::os::unix::process::CommandExt;

use anyhow::{Context as _, Result};

use super::project::Project;
use super::{Context, Exit};
use crate::cluster::{Address, Cluster, Host, nearest, one_of};
use crate::remote::Remote;

/// Log in to a host, or run a command on it
#[derive(clap::Args)]
pub struct Args {
    /// A host, a pool (for its first host), or the start of one host's name
    host: String,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// As with ssh, the host's shell reads these words, joined by spaces
    #[arg(last = true)]
    command: Vec<String>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let pulling;
    let host = match find(&project.cluster, &args.host) {
        Ok(host) => host,
        Err(why) => {
            pulling = find_pulling(context, &project, &args.host).ok_or(Exit::WrongCall(why))?;
            &pulling
        }
    };
    let remote = Remote::new(&project.cluster, &project.places)?;
    let mut ssh = remote.shell(host, args.tty, &args.command)?;
    // ssh takes this process's place, with its terminal, signals and exit status, so nothing
    // would be tidied away later.
    drop(remote);
    Err(ssh.exec()).context("cannot run ssh; install OpenSSH's client")
}

/// A node that pulls, by its whole name or its pool's, at the address that its status gives.
fn find_pulling(context: &Context, project: &Project, typed: &str) -> Option<Host> {
    let (cluster, typed) = (&project.cluster, typed.to_lowercase());
    cluster.pulling_pools().find_map(|(pool, _)| {
        let mut nodes = super::hosts::nodes(context, project, pool).into_iter();
        let (name, status) =
            nodes.find(|(name, _)| [name, &pool.name].map(|it| it.as_str()).contains(&&*typed))?;
        Some(Host {
            name,
            address: Address::Ip(*status.addresses.first()?),
            port: cluster.ssh.port,
            config: None,
            layer: None,
        })
    })
}

fn find<'a>(cluster: &'a Cluster, typed: &str) -> Result<&'a Host, String> {
    let lower = typed.to_lowercase();
    let hosts = || cluster.hosts().map(|(_, host)| host);
    let named = |name: &str| hosts().find(|host| host.name.as_str() == name);
    let aliased = || named(lower.strip_suffix(&format!(".{}", cluster.name))?);
    if let Some(host) = named(&lower).or_else(aliased) {
        return Ok(host);
    }
    if let Some(pool) = cluster.pools.get(lower.as_str()) {
        let first = pool.hosts.values().next();
        return first.ok_or_else(|| format!("the pool {} lists no hosts", pool.name));
    }
    let starts_so = |host: &&Host| !lower.is_empty() && host.name.starts_with(&lower);
    match Vec::from_iter(hosts().filter(starts_so))[..] {
        [host] => Ok(host),
        [] => {
            let names = hosts().map(|host| &host.name).chain(cluster.pools.keys());
            let names = Vec::from_iter(names.map(|name| name.as_str()));
            let remedy = nearest(&lower, &names).map_or_else(
                || "`kbuild hosts` lists them".into(),
                |name| format!("did you mean `{name}`?"),
            );
            Err(format!("there is no host or pool {typed:?}; {remedy}"))
        }
        ref several => {
            let names = Vec::from_iter(several.iter().map(|host| host.name.as_str()));
            Err(format!(
                "{typed:?} fits several hosts; name {}",
                one_of(&names)
            ))
        }
    }
}
