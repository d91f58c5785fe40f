//! `kbuild machines`

pub mod access;
mod apply;
mod destroy;
mod instance;
mod listed;
pub mod plan;
mod power;
mod report;
mod single;
pub mod wait;
mod watch;

use anyhow::Result;

use super::project::Project;
use super::{Context, Exit, output};
use crate::machines::client::Choice;
use crate::plan::Selection;
use crate::words::some_of;
use access::Session;
use listed::leave::{self, Deletion};

/// Create, delete, reinstall and power machines
///
/// Listed machines are those that the spec or its inventory names. Others are run by a controller
/// (Cluster API or machine-controller), or by a scaling group in a cloud.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Give the controller the spec's objects, and remove those that have left it
    Apply(With<apply::Args>),
    /// Wait for the controller, and then until every pool's machines are up to date and ready
    Wait(With<wait::Args>),
    /// Delete this cluster's machines and objects, and wait until they are gone
    Destroy(With<destroy::Args>),
    /// End one machine, whose pool starts another; or take a listed one out of Kubernetes and etcd
    Delete(With<single::DeleteArgs>),
    /// Take one machine out of its pool, which starts another or a spare; it runs on, for inspection
    Detach(With<single::DetachArgs>),
    /// Put a listed machine that is detached, deleted or a spare into service
    Restore(listed::enter::RestoreArgs),
    /// Order a listed machine to be installed at its next network boot
    Install(listed::enter::InstallArgs),
    /// Show or change a listed machine's power, through Redfish
    Power(power::Args),
    /// Choose what a listed machine boots from next, through Redfish
    Boot(power::BootArgs),
}

impl Verb {
    fn has_options_for_listed(&self) -> bool {
        match self {
            Self::Delete(it) => it.own.listed.is_given(),
            Self::Destroy(it) => it.own.listed.is_given(),
            Self::Detach(it) => it.own.guard.force,
            _ => false,
        }
    }
}

/// A verb's own arguments, and the ways to whatever runs the machines.
#[derive(clap::Args)]
struct With<T: clap::Args> {
    #[command(flatten)]
    own: T,
    #[command(flatten)]
    choice: Choice,
}

/// For a command that leaves the selected pools' machines to another.
pub fn remind(project: &Project, selection: &Selection, remedy: &str) {
    let pools = access::selected(&project.cluster, selection);
    if !pools.is_empty() {
        let pools = some_of(pools.into_iter(), 8);
        output::note(&format!(
            "A controller runs {pools}; {remedy} those machines."
        ));
    }
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let open = |choice| Session::announce(context, &project, choice);
    let is_instance = |it: &single::Args| instance::is_meant(&project, &it.machine);
    let act = |verb, it: &single::Args| instance::run(context, &project, verb, &it.machine);
    let is_listed = |it: &single::Args| listed::is_meant(&project, &it.machine);
    match &args.verb {
        Verb::Restore(it) => listed::enter::restore(context, &project, it),
        Verb::Install(it) => listed::enter::install(context, &project, it),
        Verb::Power(it) => power::run(context, &project, it),
        Verb::Boot(it) => power::boot(context, &project, it),
        Verb::Detach(With { own, choice }) if is_listed(&own.which) => {
            listed::check_choice(choice)?;
            leave::detach(context, &project, &own.which.machine, own.guard.force)
        }
        Verb::Delete(With { own, choice }) if is_listed(&own.which) => {
            listed::check_choice(choice)?;
            let how = Deletion {
                options: &own.listed,
                drains: !own.no_drain,
                is_dry: false,
            };
            leave::delete(context, &project, &own.which.machine, &how)
        }
        Verb::Destroy(With { own, choice }) if listed::are_meant(&project, &own.pools) => {
            listed::check_choice(choice)?;
            let how = Deletion {
                options: &own.listed,
                drains: !own.no_drain,
                is_dry: own.dry_run,
            };
            leave::destroy(context, &project, &own.pools, &how)
        }
        verb if verb.has_options_for_listed() => {
            let why = "--wipe, --reinstall and --force are only for listed hosts";
            Err(Exit::WrongCall(why.into()).into())
        }
        Verb::Delete(With { own, .. }) if is_instance(&own.which) => {
            let drains = !own.no_drain;
            act(instance::Verb::Delete { drains }, &own.which)
        }
        Verb::Detach(it) if is_instance(&it.own.which) => {
            act(instance::Verb::Detach, &it.own.which)
        }
        _ if project.cluster.cloud.is_some() && project.cluster.machines.is_none() => {
            let why = "Terraform makes and destroys this cluster's scaling groups, from `kbuild \
                       render terraform`; `kbuild reapply` replaces their instances, and `kbuild \
                       wait` waits for them";
            Err(Exit::WrongCall(why.into()).into())
        }
        Verb::Apply(it) => apply::run(&open(&it.choice)?, &it.own),
        Verb::Wait(it) => wait::run(&open(&it.choice)?, &it.own),
        Verb::Destroy(it) => destroy::run(&open(&it.choice)?, &it.own),
        Verb::Delete(it) => single::delete(&open(&it.choice)?, &it.own),
        Verb::Detach(it) => single::detach(&open(&it.choice)?, &it.own.which),
    }
}

/// Unlike `reapply`'s question, this is not waived where there is no terminal.
fn insist(context: &Context, question: &str) -> Result<()> {
    check_can_insist(context)?;
    match context.globals.yes {
        true => Ok(()),
        false => output::ask(question),
    }
}

fn check_can_insist(context: &Context) -> Result<(), Exit> {
    let why = "there is no terminal on which to ask, so nothing was changed; add --yes";
    match context.globals.yes || output::can_ask() {
        true => Ok(()),
        false => Err(Exit::WrongCall(why.into())),
    }
}

fn print(context: &Context, report: serde_json::Value, said: &str) -> Result<()> {
    match context.globals.json {
        true => output::json(&report),
        false => output::line(said),
    }
}
