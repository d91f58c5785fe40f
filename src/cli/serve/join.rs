//! Waits for installed machines to answer, and runs `reapply` for each in its turn.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use kbuild_agent::protocol::{Request, Response};
use rustix::process::{Pid, Signal, kill_process};

use crate::cli::Context;
use crate::cluster::{Host, Name, Pool};
use crate::metal::record::{Record, Stage};
use crate::netboot::policy::{self, Found, Joiner};
use crate::netboot::{Desk, Kind, Phase, Roll};
use crate::remote::Remote;

const PAUSE: Duration = Duration::from_secs(3);
const TICK: Duration = Duration::from_millis(100);
/// Servers take minutes to test their memory, so silence is news only after this long.
const USUAL_START: Duration = Duration::from_secs(600);
const LONGEST_START: Duration = Duration::from_secs(1800);
/// Another run may hold the cluster's claim, or the machine may not have settled.
const ATTEMPTS: u32 = 3;
const BETWEEN_ATTEMPTS: Duration = Duration::from_secs(20);
/// Quoted of a `reapply` that ended without naming an error.
const LAST_LINES: usize = 12;

/// What `serve` and its joining thread share.
#[derive(Default)]
pub struct Signals {
    pub must_end: AtomicBool,
    /// Whether the machines of earlier runs have been asked once.
    pub has_looked: AtomicBool,
    pub is_rolling_out: AtomicBool,
}

struct Joining<'a> {
    desk: &'a Desk,
    signals: &'a Signals,
    /// For `reapply`.
    options: Vec<OsString>,
    /// Installed before this run, and not yet known to have joined.
    earlier: BTreeSet<Name>,
    /// Whether a machine fails that could otherwise be waited for without end.
    gives_up: bool,
    start: Instant,
    /// When each was first found silent.
    since: BTreeMap<Name, Instant>,
}

pub fn start(
    context: &Context,
    desk: &Arc<Desk>,
    signals: &Arc<Signals>,
    gives_up: bool,
) -> Result<()> {
    let (globals, roll) = (&context.globals, desk.roll());
    let record = Record::read(&roll.places.record_dir)?;
    let may_wait = |host: &&Host| match record.of(&host.name).stage {
        Some(Stage::Entrusted) => true,
        Some(Stage::Installed) => record.idle(&host.name, host.metal.spare).is_none(),
        Some(Stage::Wiped) | None => false,
    };
    let earlier = roll
        .all()
        .map(|one| one.host)
        .filter(may_wait)
        .map(|it| it.name.clone())
        .collect();
    let mut options = Vec::from_iter(
        globals
            .file
            .iter()
            .flat_map(|it| [OsString::from("--file"), it.into()]),
    );
    options.extend(globals.offline.then(|| "--offline".into()));
    options.extend(globals.locked.then(|| "--locked".into()));
    let (desk, signals, start) = (desk.clone(), signals.clone(), Instant::now());
    thread::spawn(move || {
        Joining {
            desk: &desk,
            signals: &signals,
            options,
            earlier,
            gives_up,
            start,
            since: BTreeMap::new(),
        }
        .run()
    });
    Ok(())
}

impl Joining<'_> {
    fn run(mut self) {
        loop {
            if let Err(error) = self.round() {
                self.desk.tell(
                    Kind::Warning,
                    None,
                    format!("cannot join machines: {error:#}"),
                );
            }
            self.signals.has_looked.store(true, SeqCst);
            if !self.rest(PAUSE) {
                return;
            }
        }
    }

    /// Whether to go on.
    fn rest(&self, time: Duration) -> bool {
        let start = Instant::now();
        while start.elapsed() < time && !self.signals.must_end.load(SeqCst) {
            thread::sleep(TICK);
        }
        !self.signals.must_end.load(SeqCst)
    }

    /// The machines that wait to join, as they answer now.
    fn awaited(&mut self, roll: &Roll) -> Result<Vec<Joiner>> {
        let (desk, phases, dues) = (self.desk, self.desk.phases(), roll.dues()?);
        let is_early = self.start.elapsed() < USUAL_START;
        self.earlier
            .retain(|name| is_early && !phases.contains_key(name));
        self.since
            .retain(|name, _| phases.get(name) == Some(&Phase::Starting));
        let is_awaited = |name| match phases.get(name) {
            Some(Phase::Starting) => true,
            Some(Phase::Installing) => desk.is_entrusted(name),
            Some(Phase::Done | Phase::Failed) => false,
            None => self.earlier.contains(name),
        };
        let hosts = roll.all().map(|one| (one.pool, one.host));
        let hosts = Vec::from_iter(
            hosts.filter(|&(_, host)| dues(host).is_err() && is_awaited(&host.name)),
        );

        let mut all = Vec::new();
        for (&(pool, host), found) in hosts.iter().zip(ask(roll, &hosts)?) {
            let name = &host.name;
            let found = found.unwrap_or_else(|error| {
                let silence = self
                    .since
                    .entry(name.clone())
                    .or_insert_with(Instant::now)
                    .elapsed();
                let text = format!("gives no login; look at its console: {error:#}");
                if self.gives_up && silence > LONGEST_START {
                    desk.tell(Kind::Failed, Some(name), text);
                    desk.advance(name, Phase::Failed);
                } else if silence > USUAL_START {
                    desk.tell(Kind::Waiting, Some(name), text);
                }
                Found::Absent
            });
            if found != Found::Absent {
                desk.confirm(roll, host)?;
                self.earlier.remove(name);
                self.since.remove(name);
            }
            let idle = Record::read(&roll.places.record_dir)?.idle(name, host.metal.spare);
            let finish = |why: &str| {
                desk.tell(Kind::Up, Some(name), format!("is up, and {why}"));
                desk.advance(name, Phase::Done);
            };
            match (found, idle) {
                (Found::Absent, _) => {}
                (_, Some(why)) => finish(&format!("does not join, as it is {why}")),
                (Found::SetUp, _) if phases.contains_key(name) => finish("has its config already"),
                (Found::SetUp, _) => {}
                (Found::New, _) => desk.advance(name, Phase::Starting),
            }
            all.extend(
                idle.is_none()
                    .then(|| joiner(pool, host, Some(found), true)),
            );
        }
        Ok(all)
    }

    fn round(&mut self) -> Result<()> {
        let roll = self.desk.roll();
        let mut all = self.awaited(&roll)?;
        if all.iter().all(|it| it.found != Found::New) {
            return Ok(());
        }
        let dues = roll.dues()?;
        let is_other = |(pool, host): &(&Pool, &Host)| {
            policy::is_server(pool.role)
                && pool.runs_kubernetes()
                && all.iter().all(|it| it.name != host.name)
        };
        // A login would pin the key of whatever system a machine that is due still runs.
        let is_due = |(_, host): &(&Pool, &Host)| !host.metal.macs.is_empty() && dues(host).is_ok();
        let (due, others): (Vec<_>, Vec<_>) =
            roll.cluster.hosts().filter(is_other).partition(is_due);
        all.extend(
            due.iter()
                .map(|(pool, host)| joiner(pool, host, None, false)),
        );
        let answers = others.iter().zip(ask(&roll, &others)?);
        all.extend(answers.map(|((pool, host), found)| joiner(pool, host, found.ok(), false)));

        let next = policy::next_to_join(&all);
        if next.is_empty() {
            self.explain_wait(&all);
            return Ok(());
        }
        self.signals.is_rolling_out.store(true, SeqCst);
        self.join(&next);
        let is_left_out = |it: &Joiner| policy::is_server(it.role) && !next.contains(&&it.name);
        if all
            .iter()
            .any(|it| policy::is_server(it.role) && next.contains(&&it.name))
            && all.iter().any(is_left_out)
        {
            let text = "run `kbuild reapply`, so that the other hosts learn of it";
            self.desk
                .tell(Kind::Warning, next.first().map(|it| it.as_str()), text);
        }
        self.signals.is_rolling_out.store(false, SeqCst);
        Ok(())
    }

    fn explain_wait(&self, all: &[Joiner]) {
        let absent = all
            .iter()
            .filter(|it| policy::is_server(it.role) && it.found == Found::Absent);
        let why = match Vec::from_iter(absent.map(|it| it.name.as_str())).join(", ") {
            names if names.is_empty() => "the control plane, which `kbuild reapply` sets up".into(),
            names => names,
        };
        let phases = self.desk.phases();
        let mut servers = all.iter().filter(|it| policy::is_server(it.role));
        let failed =
            servers.find(|it| self.gives_up && phases.get(&it.name) == Some(&Phase::Failed));
        for one in all
            .iter()
            .filter(|it| it.is_awaited && it.found == Found::New)
        {
            let (kind, text) = match failed {
                Some(it) => (Kind::Failed, format!("cannot join without {}", it.name)),
                None => (Kind::Waiting, format!("is up, and waits for {why}")),
            };
            self.desk.tell(kind, Some(&one.name), text);
            if failed.is_some() {
                self.desk.advance(&one.name, Phase::Failed);
            }
        }
    }

    fn join(&self, hosts: &[&Name]) {
        let tell = |kind, text: &str| {
            hosts
                .iter()
                .for_each(|it| self.desk.tell(kind, Some(it), text))
        };
        tell(Kind::Joining, "is up, and gets its config");
        for attempt in 1..=ATTEMPTS {
            let phase = match self.reapply(hosts, attempt > 1) {
                Ok(()) => {
                    tell(Kind::Joined, "has joined");
                    Phase::Done
                }
                Err(_) if self.signals.must_end.load(SeqCst) => return,
                Err(error) if attempt < ATTEMPTS => {
                    let news = format!("try {attempt} of {ATTEMPTS} to join has failed");
                    tell(Kind::Warning, &format!("{news}:\n{error:#}"));
                    self.rest(BETWEEN_ATTEMPTS);
                    continue;
                }
                Err(error) => {
                    tell(
                        Kind::Failed,
                        &format!(
                            "has not joined; mend the cause, and run `kbuild reapply --retry`:\n{error:#}"
                        ),
                    );
                    Phase::Failed
                }
            };
            return hosts.iter().for_each(|it| self.desk.advance(it, phase));
        }
    }

    /// In a process of its own, which reads the spec afresh and can be interrupted as usual.
    fn reapply(&self, hosts: &[&Name], retries: bool) -> Result<()> {
        if self.signals.must_end.load(SeqCst) {
            bail!("interrupted");
        }
        let mut said = tempfile::tempfile().context("cannot make a temporary file")?;
        let mut child = Command::new(std::env::current_exe()?)
            .args(["reapply", "--yes"])
            // A slow first start can fail a config, and a new host has nothing to lose by another.
            .args(retries.then_some("--retry"))
            .args(&self.options)
            .args(hosts.iter().map(|it| format!("--host={it}")))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(said.try_clone()?)
            .spawn()
            .context("cannot run kbuild")?;
        while child.try_wait()?.is_none() {
            if !self.rest(TICK) {
                let _ = kill_process(Pid::from_child(&child), Signal::INT);
                break;
            }
        }
        if child.wait()?.success() {
            return Ok(());
        }
        let mut text = String::new();
        said.rewind()?;
        said.read_to_string(&mut text)?;
        let lines = Vec::from_iter(text.lines());
        let error = lines.iter().position(|line| line.starts_with("error: "));
        bail!(lines[error.unwrap_or(lines.len().saturating_sub(LAST_LINES))..].join("\n"))
    }
}

fn joiner(pool: &Pool, host: &Host, found: Option<Found>, is_awaited: bool) -> Joiner {
    Joiner {
        name: host.name.clone(),
        role: pool.role,
        found: found.unwrap_or(Found::Absent),
        is_awaited,
    }
}

/// One answer for each host, in order.
fn ask(roll: &Roll, hosts: &[(&Pool, &Host)]) -> Result<Vec<Result<Found>>> {
    if hosts.is_empty() {
        return Ok(Vec::new());
    }
    let remote = Remote::new(&roll.cluster, &roll.places)?;
    let ask_one = |host| match remote.connect(host)?.ask(&Request::Status, &[])? {
        Response::Status(status) => Ok(status.current.map_or(Found::New, |_| Found::SetUp)),
        _ => bail!("the agent gave no status"),
    };
    let mut answers = Vec::new();
    for some in hosts.chunks(remote.parallelism()) {
        thread::scope(|scope| {
            let asked = Vec::from_iter(
                some.iter()
                    .map(|&(_, host)| scope.spawn(move || ask_one(host))),
            );
            answers.extend(
                asked
                    .into_iter()
                    .map(|it| it.join().unwrap_or_else(|_| bail!("asking failed"))),
            );
        });
    }
    Ok(answers)
}
