//! `kbuild try up`

use std::collections::BTreeSet;
use std::io;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use kbuild_store::{Silent, Unit};

use super::launch::{Launch, Wish, no_stock_image};
use crate::cli::project::Project;
use crate::cli::{Context, Exit, output};
use crate::cluster::{Cluster, Invalid, Role};
use crate::kubernetes::seats;
use crate::secrets::{self, Editor, NewSecret, Secret, Secrets};
use crate::trial::{Driver, Machine, Machines, Member, Trial};

/// Build the images, boot every host, and apply the config
#[derive(clap::Args)]
pub struct Args {
    /// What runs the hosts [default: qemu where KVM works, else namespace]
    #[arg(long)]
    driver: Option<Driver>,
    /// Run this host in QEMU, whatever runs the others; may be repeated
    #[arg(long, value_name = "HOST")]
    vm: Vec<String>,
    /// Run this host in QEMU with an empty disk and its own MACs, to be installed; may be repeated
    #[arg(long, value_name = "HOST")]
    empty: Vec<String>,
    /// Stop when the hosts have booted
    #[arg(long)]
    no_apply: bool,
    /// Keep the spec's [pull], whose server you run with `try run`
    #[arg(long)]
    own_store: bool,
}

pub fn run(context: &Context, trial: &Trial, args: &Args) -> Result<()> {
    if args.own_store {
        let pull = Project::load(context)?.cluster.pull;
        if pull.is_none_or(|pull| pull.endpoint.is_none()) {
            let message = "--own-store needs `endpoint` under `[pull]`, to say where that is";
            bail!(Exit::WrongCall(message.to_owned()));
        }
        trial.use_own_store()?;
    }
    let project = super::load(context, trial)?;
    let cluster = &project.cluster;
    ensure!(
        !seats::has_unknown_addresses(cluster),
        "a trial gives a cloud's machines no IPv6 address; to try this spec, make `network.pods` \
         and `network.services` IPv4"
    );
    let former = trial.machines()?;
    check_empty(cluster, &former, &args.empty)?;
    let mut all = Member::with_empty(cluster, &former, &args.empty);
    Member::fill(cluster, &mut all)?;
    explain_managed_pools(cluster, !all.is_empty())?;
    for (pool, _) in cluster.stock_pools() {
        let can_do_without = !all.is_empty() && (args.no_apply || !pool.is_pulling_server());
        ensure!(can_do_without, no_stock_image(&pool.name));
        output::warning(&no_stock_image(&pool.name));
    }
    let wish = Wish {
        driver: args.driver,
        vm: &args.vm,
    };
    let launch = Launch::prepare(context, &project, trial, (all, 0), &wish)?;

    let turn = trial.take_turn()?;
    let kbuild = super::invocation(context);
    let bring_up = || {
        launch.boot(context, &project, trial)?;
        stand_in_for_secrets(context, &project)?;
        super::kubeconfig(trial, &project)?;
        drop(turn);
        wait_for_hosts(context, trial, cluster)?;
        for mut options in selections(cluster, &launch)
            .into_iter()
            .filter(|_| !args.no_apply)
        {
            kbuild_inside(context, trial, "reapply", &options)?;
            // Emulated machines that pull may still be booting.
            let mut members = launch.members.iter();
            let is_slow =
                members.any(|(one, driver)| one.host.is_none() && *driver == Driver::Qemu);
            options.extend(is_slow.then(|| "--timeout=25m".into()));
            kbuild_inside(context, trial, "wait", &options)?;
        }
        anyhow::Ok(())
    };
    bring_up().map_err(|error| {
        anyhow!(
            "{error:#}\nThe trial is left as it is. Look with `{kbuild} logs HOST` or \
             `{kbuild} run -- kbuild ssh HOST`, go on with `{kbuild} up`, or end it with `{kbuild} down`"
        )
    })?;

    super::status(context, trial)?;
    let machines = trial.machines()?;
    let emptied = machines.values().find(|one| one.empty.is_some());
    let serve = emptied.map(|one| format!("kbuild serve --interface {} --dhcp", one.bridge));
    let next = match cluster
        .pools
        .values()
        .any(|pool| pool.has_nodes() && pool.runs_kubernetes())
    {
        _ if args.no_apply => "kbuild plan",
        true => "kubectl get nodes",
        false => "kbuild status",
    };
    let next = serve.as_deref().unwrap_or(next);
    output::note(&format!("The trial is up. Next: {kbuild} run -- {next}"));
    Ok(())
}

fn check_empty(cluster: &Cluster, former: &Machines, names: &[String]) -> Result<(), Exit> {
    let listed = cluster
        .listed()
        .filter(|(pool, host, _)| pool.image.is_some() && !host.metal.macs.is_empty());
    let known = Vec::from_iter(listed.map(|(_, host, _)| host.name.as_str()));
    for name in names {
        if !known.contains(&name.as_str()) {
            let unknown = Invalid::unknown(name, "a host with a `mac` and an image", &known);
            return Err(Exit::WrongCall(unknown.to_string()));
        }
        if former.get(name).is_some_and(|it| it.empty.is_none()) {
            return Err(Exit::WrongCall(format!(
                "{name} already has a system; for an empty disk, run `kbuild try down` first"
            )));
        }
    }
    Ok(())
}

/// The options of each `reapply` that it takes to leave out the hosts that began with an empty disk,
/// and all others if they would have no control plane to join.
fn selections(cluster: &Cluster, launch: &Launch) -> Vec<Vec<String>> {
    let members = launch.members.iter().map(|(one, _)| one);
    let (empty, others): (Vec<_>, Vec<_>) = members.partition(|one| one.is_empty);
    if empty.is_empty() {
        return vec![Vec::new()];
    }
    let is_needed = |one: &&Member| {
        matches!(one.pool.role, Role::ControlPlane | Role::Etcd)
            && one.pool.hosts.contains_key(one.name.as_str())
    };
    if empty.iter().any(is_needed) {
        return Vec::new();
    }
    let hosts = others.iter().filter(|one| one.host.is_some());
    let hosts = Vec::from_iter(hosts.map(|one| format!("--host={}", one.name)));
    let pools = cluster
        .pulling_pools()
        .map(|(pool, _)| format!("--pool={}", pool.name));
    [hosts, pools.collect()]
        .into_iter()
        .filter(|it| !it.is_empty())
        .collect()
}

/// A trial runs no controller of machines.
fn explain_managed_pools(cluster: &Cluster, has_machines: bool) -> Result<()> {
    let names = |pulls: bool| {
        let pools = cluster.managed_pools().map(|(pool, _)| pool);
        let pools = pools.filter(|it| !it.runs_kubernetes() && it.pulling.is_some() == pulls);
        Vec::from_iter(pools.map(|pool| pool.name.as_str())).join(", ")
    };
    let (left_out, unjoined) = (names(false), names(true));
    if !left_out.is_empty() {
        let why = format!(
            "a trial runs no controller of machines, so it cannot start the pools {left_out}; \
             it can once they have a kbuild image, and the spec a `[pull]` table"
        );
        ensure!(has_machines, why);
        output::warning(&why);
    }
    if !unjoined.is_empty() {
        output::warning(&format!(
            "a trial runs no Cluster API, so the machines of the pools {unjoined} take their \
             config but run no kubeadm; `try add POOL --user-data FILE` starts one that does"
        ));
    }
    Ok(())
}

fn stand_in_for_secrets(context: &Context, project: &Project) -> Result<()> {
    let (cluster, access) = (&project.cluster, project.access());
    let configs = (cluster.pools.values().map(|pool| &pool.config))
        .chain((cluster.hosts()).filter_map(|(_, host)| host.config.as_deref()));
    let names = configs.flat_map(|config| config.secrets().map(|(name, _)| name));
    let known = Secrets::read(access.dir, access.cluster)?;
    let unset = BTreeSet::from_iter(names.filter(|name| known.get(name).is_none()));
    if unset.is_empty() {
        return Ok(());
    }
    // Silent, because a trial's new key is nothing to back up.
    let mut editor = Editor::open(access, &Silent)?;
    for name in &unset {
        editor.put(NewSecret {
            name: (*name).clone(),
            public: String::new(),
            value: Secret::new(BASE64_URL_SAFE_NO_PAD.encode(secrets::random::<24>()?)),
        })?;
    }
    editor.finish()?;
    output::note(&format!(
        "The trial has random stand-ins for the secrets {}. To choose a value: {} run -- kbuild secret set NAME",
        Vec::from_iter(unset.iter().filter_map(|name| name.for_user())).join(", "),
        super::invocation(context),
    ));
    Ok(())
}

/// Machines that pull may have no ssh; `kbuild wait` hears from them.
fn wait_for_hosts(context: &Context, trial: &Trial, cluster: &Cluster) -> Result<()> {
    let machines = trial.machines()?;
    let mut with_kubectl = Vec::new();
    for (pool, host) in cluster.hosts() {
        let machine = (machines.get(host.name.as_str())).context("the trial has been ended")?;
        if machine.empty.is_some() {
            continue;
        }
        let label = format!("Waiting for {} to boot", host.name);
        let _task = context.progress().task(&label, 0, Unit::Items);
        trial.wait_for_ssh(&host.name, machine)?;
        with_kubectl.extend(pool.has_nodes().then_some((host.name.as_str(), machine)));
    }
    let is_slow = |(_, machine): &(&str, &Machine)| machine.driver == Driver::Qemu;
    if let Some((name, machine)) = with_kubectl.into_iter().min_by_key(is_slow) {
        return trial.fetch_kubectl(name, machine);
    }
    let servers = machines.iter().filter(|(_, machine)| {
        let pool = machine.pool.as_deref().and_then(|it| cluster.pools.get(it));
        pool.is_some_and(|pool| pool.runs_control_plane())
    });
    let servers = servers.map(|(name, machine)| (name.as_str(), machine));
    // Its config, if it has one yet, may have turned ssh off.
    if let Some((name, machine)) = servers.min_by_key(is_slow)
        && let Err(error) = trial.fetch_kubectl(name, machine)
    {
        output::warning(&format!("the trial lacks its image's kubectl: {error:#}"));
    }
    Ok(())
}

/// Its results count as progress here, so they go to standard error.
fn kbuild_inside(context: &Context, trial: &Trial, name: &str, options: &[String]) -> Result<()> {
    let globals = &context.globals;
    let mut command = trial.command("kbuild")?;
    command
        .args([name, "--yes"])
        .args(options)
        .args(globals.offline.then_some("--offline"))
        .args(globals.locked.then_some("--locked"))
        .args((0..globals.verbose).map(|_| "--verbose"))
        .stdout(io::stderr());
    ensure!(
        command.status()?.success(),
        "`kbuild {name}` failed in the trial"
    );
    Ok(())
}
