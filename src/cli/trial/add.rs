//! `kbuild try add`

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use super::launch::{Launch, Wish, no_stock_image};
use crate::cli::{Context, Exit};
use crate::cluster::{Invalid, Name};
use crate::trial::{Member, Trial};

#[derive(clap::Args)]
pub struct Args {
    /// A pool that pulls
    pool: String,
    /// What it calls itself [default: its name in the trial, which fits the pool]
    #[arg(long, value_name = "NAME")]
    hostname: Option<Name>,
    /// Boot it with this in place of cloud-init/POOL, such as what Cluster API wrote
    #[arg(long, value_name = "FILE")]
    user_data: Option<PathBuf>,
}

pub fn run(context: &Context, trial: &Trial, args: &Args) -> Result<()> {
    let project = super::load(context, trial)?;
    let cluster = &project.cluster;
    let Some(pool) = (cluster.pools.get(args.pool.as_str())).filter(|it| it.pulling.is_some())
    else {
        let pools = Vec::from_iter(cluster.pulling_pools().map(|(pool, _)| pool.name.as_str()));
        let unknown = Invalid::unknown(&args.pool, "a pool that pulls", &pools);
        bail!(Exit::WrongCall(unknown.to_string()));
    };
    if pool.bootstrap.is_some() {
        bail!(Exit::WrongCall(no_stock_image(&pool.name)));
    }
    ensure!(
        trial.is_up()?,
        "the trial is not running; start it with `kbuild try up`"
    );
    let user_data = args.user_data.as_ref().map(fs_err::read).transpose()?;
    let former = trial.machines()?;
    let mut all = Member::all(cluster, &former);
    let mut new = Member::next(cluster, pool, &all)?;
    new.hostname = args.hostname.as_ref().map(ToString::to_string);
    let (name, first) = (new.name.clone(), all.len());
    all.push(new);
    let launch = Launch::prepare(context, &project, trial, (all, first), &Wish::default())?;
    let _turn = trial.take_turn()?;
    ensure!(
        trial.machines()? == former,
        "another run has changed the trial; run this again"
    );
    trial.set_own_user_data(&name, user_data.as_deref())?;
    launch.boot(context, &project, trial)?;
    super::finish(context, trial, &format!("{name} is booting."))
}
