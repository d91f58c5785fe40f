//! `kbuild try`

mod add;
mod launch;
mod up;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use kbuild_store::{Silent, atomic};
use serde_json::json;
use time::{Duration, OffsetDateTime};

use super::project::{self, Project};
use super::{Context, Exit, context, output};
use crate::artifact::Catalogue;
use crate::cluster::{Invalid, Pool, Role};
use crate::remote::kubeconfig::{Grant, Kubeconfig};
use crate::remote::shell_word;
use crate::trial::{Boot, Machine, Trial};

/// Run the spec's cluster on this machine
///
/// Such a trial has its own keys, and a network with no uplink, so nothing in it reaches the real
/// cluster. `kbuild doctor` says what this machine lacks for one.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Up(up::Args),
    /// Run a command on the trial's network, with the trial's keys
    Run {
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
        words: Vec<OsString>,
    },
    /// List the trial's hosts
    Status,
    /// Cut a host's power
    Stop {
        /// The host, as `kbuild try status` lists it
        host: String,
    },
    /// Boot a stopped host, and wait for ssh
    Start {
        /// The host, as `kbuild try status` lists it
        host: String,
        #[command(flatten)]
        boot: Boot,
    },
    /// Start one more machine in a pool that pulls, as an autoscaler would
    Add(add::Args),
    /// End a machine of a pool that pulls, and delete its disk
    Remove {
        /// The host, as `kbuild try status` lists it
        host: String,
        /// Delete its seat's etcd volumes too, which the next machine would get
        #[arg(long)]
        volumes: bool,
    },
    /// Print a host's console or journal
    Logs {
        /// The host, as `kbuild try status` lists it
        host: String,
    },
    /// End the trial, and remove all of it
    Down,
    #[command(hide = true)]
    ServeNetwork,
    #[command(hide = true)]
    ServeNode {
        host: String,
    },
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let trial = || find(context);
    match &args.command {
        Command::Up(args) => up::run(context, &trial()?, args),
        Command::Run { words } => enter(context, &trial()?, words),
        Command::Status => status(context, &trial()?),
        Command::Stop { host } => stop(context, &trial()?, host),
        Command::Start { host, boot } => start(context, &trial()?, host, boot),
        Command::Add(args) => add::run(context, &trial()?, args),
        Command::Remove { host, volumes } => remove(context, &trial()?, host, *volumes),
        Command::Logs { host } => logs(context, &trial()?, host),
        Command::Down => down(context, &trial()?),
        Command::ServeNetwork => Trial::serve_network(),
        Command::ServeNode { host } => Trial::serve_node(host),
    }
}

/// By the spec's path alone, so that a trial can be ended when its spec is broken or gone.
fn find(context: &Context) -> Result<Trial> {
    let spec = project::named_path(context).map_or_else(project::nearest, Ok)?;
    let dir = project::folder_of(&spec);
    let dir = dir.canonicalize().or_else(|_| std::path::absolute(dir))?;
    let spec = dir.join(spec.file_name().unwrap_or_default());
    Ok(Trial::of(&home()?, &spec))
}

fn home() -> Result<PathBuf> {
    let (variable, name) = ("KBUILD_TRIALS", "kbuild/trials");
    let home = context::path_from(variable, "XDG_STATE_HOME", ".local/state", name)?;
    Ok(std::path::absolute(home)?)
}

/// `kbuild try`, as this user has to type it.
fn invocation(context: &Context) -> String {
    let with_file = |path: &Path| format!("kbuild -f {} try", shell_word(&path.to_string_lossy()));
    (context.globals.file.as_deref()).map_or("kbuild try".into(), with_file)
}

fn load(context: &Context, trial: &Trial) -> Result<Project> {
    Project::load_in(context, trial.dir())
}

fn enter(context: &Context, trial: &Trial, words: &[OsString]) -> Result<()> {
    let (program, arguments) = words.split_first().context("name a command")?;
    let mut command = trial.command(program)?;
    // The command may be the very one that mends the spec.
    if trial.is_kubeconfig_stale()
        && let Err(error) = load(context, trial).and_then(|one| kubeconfig(trial, &one))
    {
        output::warning(&format!(
            "the trial's kubeconfig was not renewed: {error:#}"
        ));
    }
    Err(command.args(arguments).exec()).context("cannot run nsenter; install util-linux")
}

/// Writes the trial's kubeconfig, first making the CA if there is none yet.
fn kubeconfig(trial: &Trial, project: &Project) -> Result<()> {
    let cluster = &project.cluster;
    let mut text = String::new();
    let has_machines = |pool: &Pool| !pool.hosts.is_empty() || pool.is_pulling_server();
    if (cluster.pools.values()).any(|pool| pool.role == Role::ControlPlane && has_machines(pool)) {
        let catalogue = Catalogue::of(cluster)?;
        let (grant, now) = (Grant::admin(Duration::days(30)), OffsetDateTime::now_utc());
        catalogue.render(
            &[catalogue.find("cert/ca")?],
            project.access(),
            now,
            &Silent,
        )?;
        text = Kubeconfig::issue(cluster, project.access(), &grant, now, &Silent)?.yaml()?;
    }
    Ok(atomic::write(&trial.kubeconfig(), text.as_bytes(), 0o600)?)
}

fn machine(trial: &Trial, host: &str) -> Result<Machine> {
    let machines = trial.machines()?;
    let names = Vec::from_iter(machines.keys().map(String::as_str));
    anyhow::ensure!(
        !names.is_empty(),
        "this spec has no trial; start one with `kbuild try up`"
    );
    let unknown = || Invalid::unknown(host, "among the trial's hosts", &names).to_string();
    let found = machines
        .get(host)
        .ok_or_else(|| Exit::WrongCall(unknown()))?;
    Ok(found.clone())
}

fn stop(context: &Context, trial: &Trial, host: &str) -> Result<()> {
    machine(trial, host)?;
    let _turn = trial.take_turn()?;
    trial.stop(host)?;
    finish(context, trial, &format!("{host} is off."))
}

fn start(context: &Context, trial: &Trial, host: &str, boot: &Boot) -> Result<()> {
    let machine = machine(trial, host)?;
    let is_usual = *boot == Boot::default();
    if !is_usual && machine.empty.is_none() {
        let message = format!(
            "{host} boots only from its disk; to install it, begin with `kbuild try up --empty {host}`"
        );
        return Err(Exit::WrongCall(message).into());
    }
    (boot.medium()).map_err(|error| Exit::WrongCall(error.to_string()))?;
    let turn = trial.take_turn()?;
    match is_usual {
        true => trial.start(host, &machine)?,
        false => trial.restart(host, &machine, boot)?,
    }
    drop(turn);
    if machine.pool.is_none() && machine.empty.is_none() {
        trial.wait_for_ssh(host, &machine)?;
    }
    finish(context, trial, &format!("{host} is running."))
}

fn remove(context: &Context, trial: &Trial, host: &str, with_volumes: bool) -> Result<()> {
    if machine(trial, host)?.pool.is_none() {
        let message = format!("{host} is a listed host; to cut its power, use `try stop`");
        return Err(Exit::WrongCall(message).into());
    }
    let _turn = trial.take_turn()?;
    trial.remove(host)?;
    if with_volumes {
        trial.remove_volumes(host)?;
    }
    finish(context, trial, &format!("{host} is gone."))
}

fn logs(context: &Context, trial: &Trial, host: &str) -> Result<()> {
    machine(trial, host)?;
    let log =
        fs_err::read(trial.log(host)).with_context(|| format!("{host} has not booted yet"))?;
    if context.globals.json {
        return output::json(&json!({ "host": host, "log": String::from_utf8_lossy(&log) }));
    }
    output::bytes(&log)
}

fn down(context: &Context, trial: &Trial) -> Result<()> {
    if !trial.exists() {
        return finish(context, trial, "This spec has no trial.");
    }
    trial.down()?;
    finish(context, trial, "The trial is gone.")
}

/// Says `message`, or with --json gives the status.
fn finish(context: &Context, trial: &Trial, message: &str) -> Result<()> {
    output::note(message);
    match context.globals.json {
        true => status(context, trial),
        false => Ok(()),
    }
}

fn status(context: &Context, trial: &Trial) -> Result<()> {
    let mut rows = vec![["HOST", "ADDRESS", "DRIVER", "STATE"].map(String::from)];
    let mut hosts = Vec::new();
    for (name, machine) in trial.machines()? {
        let is_running = trial.is_running(&name)?;
        let state = if is_running { "running" } else { "stopped" };
        let (address, driver) = (machine.address.to_string(), machine.driver.name());
        hosts.push(json!({
            "name": name, "address": address, "driver": driver, "state": state,
            "image": machine.image, "interface": machine.bridge,
        }));
        rows.push([name, address, driver.into(), state.into()]);
    }
    let is_up = trial.is_up()?;
    if context.globals.json {
        let dir = trial.exists().then(|| trial.dir().to_string_lossy());
        return output::json(&json!({ "up": is_up, "dir": dir, "hosts": hosts }));
    }
    if !is_up {
        let kbuild = invocation(context);
        output::note(&format!(
            "No trial is running; start it with `{kbuild} up`."
        ));
    }
    match hosts.is_empty() {
        true => Ok(()),
        false => output::table(&rows),
    }
}
