//! `kbuild machines`, for the hosts that the spec lists.

pub mod enter;
pub mod leave;
mod outcome;

use anyhow::{Result, bail};

use crate::cli::Exit;
use crate::cli::project::Project;
use crate::cluster::Invalid;
use crate::machines::client::Choice;
use crate::metal::record::Order;
use crate::metal::verbs::Listed;

#[derive(clap::Args)]
pub struct Options {
    /// Then erase a listed host's system
    #[arg(long, conflicts_with = "reinstall")]
    wipe: bool,
    /// Then install a listed host anew, after which it counts again
    #[arg(long)]
    reinstall: bool,
    #[command(flatten)]
    pub guard: Guard,
}

#[derive(clap::Args)]
pub struct Guard {
    /// Even from a checkout that lacks a listed host's commit or CA
    #[arg(long)]
    pub force: bool,
}

impl Options {
    fn order(&self) -> Option<Order> {
        (self.wipe.then_some(Order::Wipe)).or(self.reinstall.then_some(Order::Install))
    }

    pub fn is_given(&self) -> bool {
        self.order().is_some() || self.guard.force
    }
}

/// Whether the spec has no other kind of machine.
fn are_all_listed(project: &Project) -> bool {
    let cluster = &project.cluster;
    cluster.machines.is_none() && cluster.cloud.is_none() && cluster.listed().next().is_some()
}

pub fn is_meant(project: &Project, name: &str) -> bool {
    are_all_listed(project) || Listed::find(&project.cluster, name).is_some()
}

pub fn are_meant(project: &Project, pools: &[String]) -> bool {
    are_all_listed(project) || (pools.iter()).any(|name| pool_names(project).contains(&&**name))
}

fn pool_names(project: &Project) -> Vec<&str> {
    let mut names = Vec::from_iter(Listed::all(&project.cluster).map(|it| it.pool.name.as_str()));
    names.dedup();
    names
}

pub fn find<'a>(project: &'a Project, name: &str) -> Result<Listed<'a>, Exit> {
    Listed::find(&project.cluster, name).ok_or_else(|| {
        let names = Vec::from_iter(Listed::all(&project.cluster).map(|it| it.name()));
        Exit::WrongCall(Invalid::unknown(name, "a listed machine", &names).to_string())
    })
}

pub fn check_choice(choice: &Choice) -> Result<()> {
    if choice.kubeconfig.is_some() || choice.context.is_some() {
        let why = "listed hosts are reached over ssh; leave out --kubeconfig and --context";
        bail!(Exit::WrongCall(why.into()));
    }
    Ok(())
}
