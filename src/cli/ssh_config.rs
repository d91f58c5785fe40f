//! `kbuild ssh-config`

use anyhow::Result;

use super::project::Project;
use super::{Context, groups, output};
use crate::remote::Remote;

/// Print an ssh config that names each host HOST.CLUSTER
///
/// It is for `ssh -F`, or for `Include` in your own config.
#[derive(clap::Args)]
pub struct Args {}

pub fn run(context: &Context, _: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let (_, others) = groups::logins(context, &project, |_| true);
    let config = Remote::new(&project.cluster, &project.places)?.ssh_config(&others)?;
    match context.globals.json {
        true => output::json(&serde_json::json!({ "config": config })),
        false => output::bytes(config.as_bytes()),
    }
}
