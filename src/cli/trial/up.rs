//! `kbuild try up` and `kbuild try add`

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use kbuild_store::{Silent, Unit};
use time::OffsetDateTime;

use crate::artifact::Catalogue;
use crate::cache::Want;
use crate::cli::context::Globals;
use crate::cli::project::Project;
use crate::cli::{Context, Exit, images, output};
use crate::cluster::{Arch, Cluster, Invalid, Name, Role};
use crate::kubernetes::seats;
use crate::secrets::{self, Editor, NewSecret, Secret, Secrets};
use crate::trial::{Disk, Driver, Layout, Machine, Machines, Member, Trial, Wanted, is_native};

/// Build the images, boot every host, and apply the config
#[derive(clap::Args, Default)]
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

#[derive(clap::Args)]
pub struct AddArgs {
    /// A pool that pulls
    pool: String,
    /// What it calls itself [default: its name in the trial, which fits the pool]
    #[arg(long, value_name = "NAME")]
    hostname: Option<Name>,
    /// Boot it with this in place of cloud-init/POOL, such as what Cluster API wrote
    #[arg(long, value_name = "FILE")]
    user_data: Option<PathBuf>,
}

/// Machines that are ready to be booted.
struct Launch<'a> {
    layout: Layout,
    members: Vec<(Member<'a>, Driver)>,
    /// By their images' names. The plain one has none.
    disks: BTreeMap<Option<String>, Disk>,
}

impl<'a> Launch<'a> {
    /// Of `all` that the trial should have, those from the index `first` on.
    fn prepare(
        context: &Context,
        project: &Project,
        trial: &Trial,
        (mut all, first): (Vec<Member<'a>>, usize),
        args: &Args,
    ) -> Result<Self> {
        let (cluster, former) = (&project.cluster, trial.machines()?);
        let addresses = former.iter().map(|(name, one)| (name.clone(), one.address));
        let layout = Layout::of(cluster, &all, addresses)?;
        let members = all.split_off(first);
        let drivers = drivers(cluster, &members, &former, args)?;
        let used = members.iter().filter_map(|one| one.pool.image.as_deref());
        let used = Vec::from_iter(BTreeSet::from_iter(used));
        let mut disks = build_disks(context, project, &used)?;
        if members.iter().any(|one| one.pool.image.is_none()) {
            let _turn = trial.take_turn()?;
            disks.extend(plain_disk(context, project, trial)?.map(|disk| (None, disk)));
        }
        Ok(Self {
            layout,
            members: members.into_iter().zip(drivers).collect(),
            disks,
        })
    }

    /// Listed hosts come first, so that `try run` can set a secret that the others' user data lacks.
    fn boot(&self, context: &Context, project: &Project, trial: &Trial) -> Result<()> {
        let cluster = &project.cluster;
        let catalogue = Catalogue::of(cluster)?;
        for is_listed in [true, false] {
            let mut wanted = Vec::new();
            let members = self.members.iter();
            for (member, driver) in members.filter(|(one, _)| one.host.is_some() == is_listed) {
                let host = member.host.map_or("".into(), |it| format!("/{}", it.name));
                let artifact = || catalogue.find(&format!("cloud-init/{}{host}", member.pool.name));
                let image = member.pool.image.as_ref().map(ToString::to_string);
                let now = OffsetDateTime::now_utc();
                let user_data = match trial.own_user_data(&member.name)? {
                    Some(own) => own,
                    None if member.is_empty => Vec::new(),
                    None => catalogue.reveal(artifact()?, project.access(), now, &Silent)?,
                };
                wanted.push(Wanted {
                    member,
                    driver: *driver,
                    disk: (self.disks.get(&image)).context("a pool's image was not built")?,
                    user_data,
                });
            }
            trial.converge(cluster, &self.layout, &wanted, context.progress())?;
        }
        Ok(())
    }
}

pub fn add(context: &Context, trial: &Trial, args: &AddArgs) -> Result<()> {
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
    let launch = Launch::prepare(context, &project, trial, (all, first), &Args::default())?;
    let _turn = trial.take_turn()?;
    ensure!(
        trial.machines()? == former,
        "another run has changed the trial; run this again"
    );
    trial.set_own_user_data(&name, user_data.as_deref())?;
    launch.boot(context, &project, trial)?;
    super::finish(context, trial, &format!("{name} is booting."))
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
    let launch = Launch::prepare(context, &project, trial, (all, 0), args)?;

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

fn no_stock_image(pool: &str) -> String {
    format!(
        "a trial has no stock image, so it starts no machine of pool {pool}; \
         to try its config, give it an `image` in place of `bootstrap`"
    )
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

/// One for each host, in order, that this machine can run. A host keeps the driver that it has.
fn drivers(
    cluster: &Cluster,
    members: &[Member],
    former: &Machines,
    args: &Args,
) -> Result<Vec<Driver>> {
    let names = Vec::from_iter(members.iter().map(|one| one.name.as_str()));
    if let Some(name) = args.vm.iter().find(|name| !names.contains(&name.as_str())) {
        let unknown = Invalid::unknown(name, "among the spec's hosts", &names);
        bail!(Exit::WrongCall(unknown.to_string()));
    }
    let has_namespaces = former.values().any(|one| one.driver == Driver::Namespace);
    let usual = (former.values().find(|one| one.empty.is_none())).map(|one| match has_namespaces {
        true => Driver::Namespace,
        false => one.driver,
    });
    let choose = |Member {
                      name,
                      pool,
                      is_empty,
                      ..
                  }: &Member| {
        let image = pool
            .image
            .as_ref()
            .and_then(|name| cluster.images.get(name));
        let arch = image.map_or_else(|| plain_arch(cluster), |image| image.arch);
        let is_vm = *is_empty || args.vm.contains(name);
        let asked = is_vm.then_some(Driver::Qemu).or(args.driver);
        let had = former.get(name).map(|one| one.driver);
        if let Some(had) = had.filter(|had| asked.is_some_and(|asked| asked != *had)) {
            bail!(Exit::WrongCall(format!(
                "{name} already runs on the {} driver; to change that, run `kbuild try down` first",
                had.name()
            )));
        }
        let driver = had.or(asked).or(usual);
        let driver = driver.unwrap_or_else(|| Driver::default_for(arch));
        driver.check(arch).map(|()| driver)
    };
    members.iter().map(choose).collect()
}

fn build_disks(
    context: &Context,
    project: &Project,
    names: &[&str],
) -> Result<BTreeMap<Option<String>, Disk>> {
    let built = images::build(context, project, &context.graph()?, names, Want::File)?;
    let disks = built.into_iter().filter_map(|built| {
        let mut images = project.cluster.images.values();
        let arch = images.find(|image| *image.name == built.name)?.arch;
        let (id, path) = (built.id, built.path?);
        Some((Some(built.name), Disk { id, path, arch }))
    });
    Ok(disks.collect())
}

/// That of this machine, unless the spec's agent is for another alone.
fn plain_arch(cluster: &Cluster) -> Arch {
    let agents = &cluster.sources.agent;
    let native = Arch::ALL.into_iter().find(|arch| is_native(*arch));
    (native.filter(|arch| agents.is_empty() || agents.contains_key(arch)))
        .or(agents.keys().next().copied())
        .unwrap_or(Arch::Amd64)
}

/// Stands in for the system that hosts without an image bring along. It has a lock of its own in
/// the trial's folder, so that the spec's is left alone.
fn plain_disk(context: &Context, project: &Project, trial: &Trial) -> Result<Option<Disk>> {
    let cluster = &project.cluster;
    let arch = plain_arch(cluster);
    let spec = format!("cluster.name = 'trial'\nimages.plain.arch = '{arch}'");
    let no_files = |_: &Path| unreachable!("this spec names no file");
    let parsed = crate::spec::parse("plain", spec.as_bytes(), &no_files).value;
    let mut plain = parsed.context("the plain image's spec is invalid")?;
    plain.sources = cluster.sources.clone();
    for path in plain.sources.agent.values_mut() {
        *path = project.dir.join(&path);
    }
    let plain = Project {
        dir: trial.dir().join("plain"),
        spec_path: project.spec_path.clone(),
        cluster: plain,
        places: project.places.clone(),
    };
    fs_err::create_dir_all(&plain.dir)?;
    let unlocked = Context::new(Globals {
        file: None,
        locked: false,
        ..context.globals
    });
    let built = build_disks(&unlocked, &plain, &["plain"])?;
    Ok(built.into_values().next())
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
