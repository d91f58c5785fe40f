//! `kbuild serve`

mod join;
mod log;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use kbuild_store::Store;

use super::context::Interrupt;
use super::project::Project;
use super::{Context, Exit, plan};
use crate::cluster::{Cluster, Invalid, Name};
use crate::metal::seed;
use crate::netboot::policy::Unanswered;
use crate::netboot::{Desk, Kind, Link, Phase, Roll, Sockets};
use crate::plan::Selection;
use crate::words::{count, some_of};
use join::Signals;
use log::Log;

const TICK: Duration = Duration::from_millis(100);
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);
/// For the answer to a machine's last report to leave.
const LAST_WORDS: Duration = Duration::from_secs(2);
const MOST_NAMES: usize = 10;

/// Install listed machines over the network, and let them join
///
/// It answers DHCP, TFTP and HTTP on one interface, which takes root or CAP_NET_BIND_SERVICE.
#[derive(clap::Args)]
pub struct Args {
    /// The interface that the machines are on. No other is listened to
    #[arg(long, value_name = "NAME")]
    interface: String,
    /// Be that network's only DHCP server, and lease each machine its own address
    #[arg(long)]
    dhcp: bool,
    /// The port for HTTP boot and for the installer
    #[arg(long, value_name = "PORT", default_value_t = 8080, value_parser = clap::value_parser!(u16).range(1..))]
    http_port: u16,
    /// Install only, and leave the joining to `reapply`
    #[arg(long)]
    no_join: bool,
    /// End once every machine is done, or has failed
    #[arg(long)]
    until_done: bool,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    check_selection(&project.cluster, &args.selection)?;
    let link = plan::checked(Link::find(&args.interface))?;
    // Before the images, which may take minutes.
    let sockets = Sockets::open(&link, args.http_port, args.dhcp)?;
    let mode = match args.dhcp {
        true => "as the only DHCP server",
        false => "beside another DHCP server (if there is none, pass --dhcp)",
    };
    let listening = format!(
        "Listening on {}, at {}, {mode}",
        link.name,
        link.first().addr()
    );
    let mut source = Source {
        context,
        args,
        lock: None,
    };
    let roll = source.roll(project, None)?;
    let store = Store::open(context.graph()?.store().root())?;
    let log = Log::new(context.globals.json);
    let desk = Arc::new(Desk::new(
        link,
        store,
        args.http_port,
        args.dhcp,
        roll,
        move |event| log.tell(&event),
    ));

    let interrupt = Interrupt::catch();
    let (load, signals) = (sockets.serve(&desk), Arc::new(Signals::default()));
    remark(&desk)?;
    desk.tell(Kind::Listening, None, listening);
    if !args.no_join {
        join::start(context, &desk, &signals, args.until_done)?;
    }
    let (mut next_look, mut told) = (Instant::now(), None);
    while !interrupt.has_come() {
        thread::sleep(TICK);
        if Instant::now() < next_look {
            continue;
        }
        let start = Instant::now();
        if let Err(error) = source.refresh(&desk) {
            desk.set_stale(true);
            desk.tell(
                Kind::Warning,
                None,
                format!("the spec stays as it was last read: {error:#}"),
            );
        }
        let has_looked = args.no_join || signals.has_looked.load(SeqCst);
        // A damaged record has just been named.
        if let Ok(Tally { due, busy, .. }) = Tally::of(&desk, args) {
            if args.until_done && has_looked && due.is_empty() && busy.is_empty() {
                break;
            }
            if told.as_ref().is_none_or(|told| !due.is_subset(told)) {
                desk.tell(
                    Kind::Waiting,
                    None,
                    match due.len() {
                        0 => {
                            "No machine is due; `kbuild machines install HOST` makes one so".into()
                        }
                        _ => format!("Waiting for {} to boot from the network", names(&due)),
                    },
                );
            }
            told = Some(due);
        }
        // A large inventory is read less often.
        next_look =
            Instant::now() + (start.elapsed() * 10).clamp(BETWEEN_LOOKS, BETWEEN_LOOKS * 20);
    }

    signals.must_end.store(true, SeqCst);
    let start = Instant::now();
    while signals.is_rolling_out.load(SeqCst) || !load.is_idle() && start.elapsed() < LAST_WORDS {
        thread::sleep(TICK);
    }
    let tally = Tally::of(&desk, args)?;
    let was_idle = desk.phases().is_empty();
    std::mem::forget(desk.close());
    if !was_idle && !desk.roll().places.is_trial() {
        let text = "commit kbuild.machines and kbuild.known_hosts, so that every checkout knows";
        desk.tell(Kind::Warning, None, text);
    }
    desk.tell(Kind::Ended, None, tally.describe());
    let is_whole = tally.failed.is_empty() && tally.due.is_empty() && tally.busy.is_empty();
    match args.until_done && !is_whole {
        true => Err(Exit::Failed.into()),
        false => Ok(()),
    }
}

fn check_selection(cluster: &Cluster, selection: &Selection) -> Result<(), Exit> {
    let all = Roll::installable(cluster, &Selection::default());
    let hosts = BTreeSet::from_iter(all.iter().map(|(_, host, _)| host.name.as_str()));
    let pools = BTreeSet::from_iter(all.iter().map(|(pool, ..)| pool.name.as_str()));
    for (named, known, what) in [
        (&selection.hosts, hosts, "a host with a `mac` and an image"),
        (
            &selection.pools,
            pools,
            "a pool with an image, and hosts with a `mac`",
        ),
    ] {
        if let Some(name) = named.iter().find(|it| !known.contains(it.as_str())) {
            return Err(Exit::WrongCall(
                Invalid::unknown(name, what, &Vec::from_iter(known)).to_string(),
            ));
        }
    }
    match Roll::installable(cluster, selection).is_empty() {
        true => Err(Exit::WrongCall(
            "there is no machine to serve; give a selected host a `mac`, and its pool an `image`"
                .into(),
        )),
        false => Ok(()),
    }
}

/// Makes the roll from the spec.
struct Source<'a> {
    context: &'a Context,
    args: &'a Args,
    /// What the roll's installers were built from.
    lock: Option<crate::lock::Lock>,
}

impl Source<'_> {
    /// Takes from `old` the installers that would come out the same.
    fn roll(&mut self, project: Project, old: Option<&Roll>) -> Result<Roll> {
        let (cluster, selection) = (&project.cluster, &self.args.selection);
        let old = old.filter(|old| old.cluster.images == cluster.images);
        let mut installers = old.map_or_else(BTreeMap::new, |old| old.installers.clone());
        for (pool, host, image) in Roll::installable(cluster, selection) {
            seed::of(cluster, pool, host, None)
                .with_context(|| format!("{} cannot be installed", host.name))?;
            if !installers.contains_key(image) {
                let installer = super::installer::prepare(
                    self.context,
                    &project,
                    &self.context.graph()?,
                    image,
                )?;
                installers.insert(image.clone(), Arc::new(installer));
            }
        }
        self.lock = crate::lock::read(&project.dir)?;
        Ok(Roll::new(
            project.cluster,
            project.places,
            selection,
            installers,
        ))
    }

    fn refresh(&mut self, desk: &Desk) -> Result<()> {
        let (project, old) = (Project::load_quietly(self.context)?, desk.roll());
        let has_same_lock = crate::lock::read(&project.dir)? == self.lock;
        let is_same = has_same_lock && project.cluster == old.cluster;
        desk.set_stale(!is_same);
        if is_same {
            return Ok(());
        }
        desk.set_roll(self.roll(project, has_same_lock.then_some(&*old))?);
        desk.tell(
            Kind::Reloaded,
            None,
            "The spec, the lock or the record has changed, and is read again",
        );
        remark(desk)
    }
}

/// Warns of what will go wrong later.
fn remark(desk: &Desk) -> Result<()> {
    let roll = desk.roll();
    let dues = roll.dues()?;
    let mut unrouted = BTreeSet::new();
    for one in roll.all() {
        let (name, due) = (&one.host.name, dues(one.host));
        if due == Err(Unanswered::Entrusted) && !desk.phases().contains_key(name) {
            desk.tell(
                Kind::Warning,
                Some(name),
                Unanswered::Entrusted.explain(name),
            );
        }
        if let (Ok(_), Err(error)) = (due, desk.lease(one)) {
            desk.tell(Kind::Warning, Some(name), format!("{error:#}"));
        }
        if due.is_ok() && one.pool.has_nodes() && one.host.metal.gateway.is_none() {
            unrouted.insert(name.clone());
        }
    }
    if !unrouted.is_empty() {
        let text = format!(
            "{} will have no default route, which Kubernetes needs; set `gateway` in `[metal]` first",
            names(&unrouted)
        );
        desk.tell(Kind::Warning, None, text);
    }
    Ok(())
}

#[derive(Default)]
struct Tally {
    /// Not heard from.
    due: BTreeSet<Name>,
    busy: BTreeSet<Name>,
    done: BTreeSet<Name>,
    failed: BTreeSet<Name>,
}

impl Tally {
    fn of(desk: &Desk, args: &Args) -> Result<Self> {
        let roll = desk.roll();
        let (dues, phases, mut tally) = (roll.dues()?, desk.phases(), Self::default());
        for one in roll.all() {
            let due = dues(one.host);
            let set = match phases.get(&one.host.name) {
                Some(Phase::Failed) => &mut tally.failed,
                Some(Phase::Installing) if matches!(due, Ok(_) | Err(Unanswered::Entrusted)) => {
                    &mut tally.busy
                }
                _ if due.is_ok() => &mut tally.due,
                Some(Phase::Starting) if !args.no_join => &mut tally.busy,
                Some(Phase::Starting | Phase::Done) => &mut tally.done,
                Some(Phase::Installing) | None => continue,
            };
            set.insert(one.host.name.clone());
        }
        Ok(tally)
    }

    fn describe(&self) -> String {
        let mut text = format!("{} done", count(self.done.len(), "machine"));
        for (label, set) in [
            ("failed", &self.failed),
            ("under way", &self.busy),
            ("still due", &self.due),
        ] {
            text.extend((!set.is_empty()).then(|| format!("; {label}: {}", names(set))));
        }
        text
    }
}

fn names(set: &BTreeSet<Name>) -> String {
    some_of(set.iter().map(Name::as_str), MOST_NAMES)
}
