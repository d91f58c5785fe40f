//! `kbuild machines`

pub mod access;
mod apply;
mod destroy;
pub mod plan;
mod report;
mod single;
pub mod wait;
mod watch;

use anyhow::Result;

use super::project::Project;
use super::{Context, output};
use crate::machines::client::Choice;
use crate::plan::{Selection, some_of};
use access::Session;

/// Act on the machines that a controller runs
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
    /// End one machine; its pool starts another
    Delete(With<single::DeleteArgs>),
    /// Take one machine out of its pool, which starts another; it runs on, for inspection
    Detach(With<single::Args>),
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
    match &args.verb {
        Verb::Apply(it) => apply::run(&open(&it.choice)?, &it.own),
        Verb::Wait(it) => wait::run(&open(&it.choice)?, &it.own),
        Verb::Destroy(it) => destroy::run(&open(&it.choice)?, &it.own),
        Verb::Delete(it) => single::delete(&open(&it.choice)?, &it.own),
        Verb::Detach(it) => single::detach(&open(&it.choice)?, &it.own),
    }
}
