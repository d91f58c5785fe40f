//! `kbuild ssh`

use std::os::unix::process::CommandExt;

use anyhow::{Context as _, Result};

use super::project::Project;
use super::{Context, Exit, groups};
use crate::cluster::{Address, Cluster, Host, nearest, one_of};
use crate::groups::logins::Login;
use crate::remote::Remote;
use crate::remote::route::Route;

/// Log in to a host, or run a command on it
#[derive(clap::Args)]
pub struct Args {
    /// A host, an instance's ID, a seat, a pool (for its first host), or the start of one host's name
    host: String,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// What to run in place of a login. As with ssh, the host's shell reads it, joined by spaces
    #[arg(last = true)]
    command: Vec<String>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let route = match find(&project.cluster, &args.host) {
        Ok(host) => Route::to(&project.cluster, host),
        Err(why) => match find_pulling(context, &project, &args.host) {
            Some(host) => Route::to(&project.cluster, &host),
            None => find_in_cloud(context, &project, &args.host, why)?,
        },
    };
    let remote = Remote::new(&project.cluster, &project.places)?;
    let mut ssh = remote.shell(&route, args.tty, &args.command)?;
    // ssh takes this process's place, with its terminal, signals and exit status, so nothing
    // would be tidied away later.
    drop(remote);
    Err(ssh.exec()).context("cannot run ssh; install OpenSSH's client")
}

/// A node that pulls, by its whole name or its pool's, at the address that its status gives.
fn find_pulling(context: &Context, project: &Project, typed: &str) -> Option<Host> {
    let (cluster, typed) = (&project.cluster, typed.to_lowercase());
    let mut pools =
        (cluster.pulling_pools()).filter(|(pool, _)| !crate::groups::is_group(cluster, pool));
    pools.find_map(|(pool, _)| {
        let mut nodes = super::hosts::nodes(context, project, pool).into_iter();
        let (name, status) =
            nodes.find(|(name, _)| [name, &pool.name].map(|it| it.as_str()).contains(&&*typed))?;
        Some(Host {
            name,
            address: Address::Ip(*status.addresses.first()?),
            port: cluster.ssh.port,
            metal: Default::default(),
            config: None,
            layer: None,
        })
    })
}

/// `unknown` is what to say if nothing there has such a name either.
fn find_in_cloud<'a>(
    context: &Context,
    project: &'a Project,
    typed: &str,
    unknown: String,
) -> Result<Route<'a>> {
    let (cluster, lower) = (&project.cluster, typed.to_lowercase());
    let bare = lower
        .strip_suffix(&format!(".{}", cluster.name))
        .unwrap_or(&lower);
    let pool = (cluster.pools.get(bare)).filter(|it| crate::groups::is_group(cluster, it));
    let (_, all) = groups::logins(context, project, |it| {
        pool.is_none_or(|pool| pool.name == it.name)
    });
    let named = |is_it: &dyn Fn(&str) -> bool| {
        Vec::from_iter(
            all.iter()
                .filter(|it| it.names.iter().any(|name| is_it(name))),
        )
    };
    let mut found: Vec<&Login> = match pool {
        Some(_) => all
            .iter()
            .min_by_key(|it| !it.is_attached)
            .into_iter()
            .collect(),
        None => named(&|name| name == bare || name == lower),
    };
    if found.is_empty() && !bare.is_empty() {
        found = named(&|name| name.starts_with(bare));
    }
    match (&found[..], pool) {
        ([login], _) => {
            groups::remark_on_route(project, login);
            Ok(login.route.clone())
        }
        ([], Some(pool)) => anyhow::bail!("the pool {} has no running machine", pool.name),
        ([], None) => Err(Exit::WrongCall(unknown).into()),
        (several, _) => {
            let names = crate::words::some_of(several.iter().map(|it| it.name.as_str()), 8);
            Err(Exit::WrongCall(format!("{typed:?} fits several hosts: {names}")).into())
        }
    }
}

fn find<'a>(cluster: &'a Cluster, typed: &str) -> Result<&'a Host, String> {
    let lower = typed.to_lowercase();
    let hosts = || cluster.listed().map(|(_, host, _)| host);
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
