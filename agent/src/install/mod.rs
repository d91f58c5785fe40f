//! Puts an image on a machine's disk, as a [`Ticket`] says. It runs in an installer's initrd.

mod choice;
mod decide;
mod drive;
mod firmware;
mod mark;
mod seed;
mod source;
mod ticket;
mod write;

use std::io::Read;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kbuild_store::Digest;

use crate::slots::gpt::Table;
pub use choice::Choice;
use decide::{Action, Candidate};
use drive::Drive;
use firmware::Firmware;
use mark::{Holds, Mark};
pub use seed::{Opener, Seed, SeedFile};
pub use source::MEDIUM_LABEL;
use source::Remote;
pub use ticket::{
    CHUNK, Contents, IMAGE, MAX_REQUEST, Machine, Order, REPORT, Report, SECRETS, SIGN, Server,
    Ticket, VERSION,
};
use write::{Stream, Target};

/// A refusal names no more, so that its report stays within [`MAX_REQUEST`].
const MOST_CANDIDATES: usize = 120;

/// `wait` is how long an interface, a disk or the server may take to appear.
pub fn install(root: &Path, ticket: &Ticket, wait: Duration, log: &dyn Fn(&str)) -> Report {
    let reach = |server| Remote::reach(root, server, wait);
    let remote = match ticket.server.as_ref().map(reach).transpose() {
        Ok(remote) => remote,
        Err(error) => return failure(error),
    };
    let job = Job {
        root,
        ticket,
        wait,
        remote,
        log,
    };
    let report = job.carry_out().unwrap_or_else(failure);
    if let Some(Err(error)) = job.remote.map(|it| it.report(&report)) {
        log(&format!("the server has not heard of this: {error:#}"));
    }
    report
}

fn failure(error: anyhow::Error) -> Report {
    let why = format!("{error:#}");
    error.downcast().unwrap_or(Report::Failed { why })
}

struct Job<'a> {
    root: &'a Path,
    ticket: &'a Ticket,
    wait: Duration,
    remote: Option<Remote<'a>>,
    log: &'a dyn Fn(&str),
}

impl Job<'_> {
    fn carry_out(&self) -> Result<Report> {
        let (ticket, firmware) = (self.ticket, Firmware::of(self.root));
        let mut machine = self.machine()?.clone();
        let stamp = (ticket.image.id, &machine, &ticket.server);
        let stamp = Digest::of(&serde_json::to_vec(&stamp)?);
        let is_spent = machine.order_id.is_some_and(|id| firmware.is_spent(id));
        if is_spent {
            self.tell("this installer's order has been carried out before".into());
            // With no order at all, a disk that was wiped would be installed.
            machine.order.take_if(|it| *it != Order::Wipe);
            machine.order_id = None;
        }
        let machine = &machine;
        let choice = machine.disk.as_deref().map(str::parse::<Choice>);
        let choice = (choice.transpose()).map_err(|remedy| anyhow!("`disk` is wrong; {remedy}"))?;
        let is_unique = choice.as_ref().is_some_and(Choice::is_unique);
        if machine.order == Some(Order::Overwrite) && !is_unique {
            self.tell("waiting for slow disks, before one is overwritten".into());
            std::thread::sleep(self.wait / 2);
        }
        let all = self.candidates(choice.as_ref())?;
        let action = match decide::decide(ticket, machine, choice.as_ref(), stamp, &all) {
            Ok(Action::Wipe(drives)) if is_spent => Ok(Action::Keep(drives[0].0)),
            action => action,
        };

        let tell = |text| self.tell(text);
        let target = |drive| Target {
            root: self.root,
            drive,
            tell: &tell,
        };
        let warn = |error| tell(format!("cannot set the firmware's variables: {error:#}"));
        let spend =
            || (machine.order_id.map_or(Ok(()), |id| firmware.spend(id))).unwrap_or_else(warn);
        match action.map_err(|why| refusal(why, &all))? {
            Action::Install(drive, mark) => {
                let (host, disk) = (&machine.host, drive.device());
                let stream = Stream::open(&ticket.image, self.image()?)?;
                if let Some(twin) = twin(&stream.table, drive, &all) {
                    let why = format!(
                        "{} holds the same image, and could start in place of {disk}; \
                         erase or remove it",
                        twin.device()
                    );
                    bail!(refusal(why, &all));
                }
                let id = ticket.image.id.short();
                tell(format!("installing {host} with image {id} on {drive}"));
                let mark = Mark::new(&ticket.cluster, machine).after(mark);
                let seed = || match &self.remote {
                    Some(remote) => remote.secrets(),
                    None => machine.seed.clone().context("the ticket has no seed"),
                };
                target(drive).install(mark, stamp, stream, seed)?;
                spend();
                firmware.prefer(&drive.path).unwrap_or_else(warn);
                Ok(Report::Installed { disk })
            }
            Action::Keep(drive) => {
                let disk = drive.device();
                match firmware.prefer(&drive.path) {
                    // A restart would only lead back here.
                    Err(error) if self.remote.is_none() => bail!(
                        "{disk} is already installed, but the firmware cannot be told to start it: \
                         {error:#}; remove the installer"
                    ),
                    told => told.unwrap_or_else(warn),
                }
                Ok(Report::Kept { disk })
            }
            Action::Wipe(drives) => {
                for &(drive, mark) in &drives {
                    target(drive).wipe(mark.clone())?;
                }
                spend();
                firmware.forget().unwrap_or_else(warn);
                let disk = Vec::from_iter(drives.iter().map(|(it, _)| it.device())).join(", ");
                Ok(Report::Wiped { disk })
            }
            Action::Leave(drive) => Ok(Report::Wiped {
                disk: drive.device(),
            }),
        }
    }

    /// The ticket's entry for the machine that this runs on.
    fn machine(&self) -> Result<&Machine> {
        let mut links = Vec::new();
        let found = wait_for(self.wait, || {
            links = drive::interfaces(self.root)?;
            let is_here = |it: &&Machine| links.iter().any(|(_, mac)| it.macs.contains(mac));
            let here = Vec::from_iter(self.ticket.machines.iter().filter(is_here));
            Ok((!here.is_empty()).then_some(here))
        })?;
        let why = match found.as_deref() {
            Some(&[only]) => return Ok(only),
            Some(several) => format!(
                "this machine has the MAC addresses of {}; correct the inventory",
                Vec::from_iter(several.iter().map(|it| it.host.as_str())).join(" and ")
            ),
            None => "this installer is for no machine with one of these MAC addresses; \
                     list it, and make the installer again"
                .to_owned(),
        };
        let candidates = links.into_iter().map(|(_, mac)| mac).collect();
        bail!(Report::Refused { why, candidates })
    }

    fn candidates(&self, choice: Option<&Choice>) -> Result<Vec<Candidate>> {
        let mut drives = Vec::new();
        wait_for(self.wait, || {
            drives = Drive::all(self.root)?;
            drives.retain(|it| it.is_writable && source::medium_on(it).is_none());
            let has_come = drives.iter().any(|it| decide::is_meant(choice, it));
            Ok(has_come.then_some(()))
        })?;
        let look = |drive: Drive| Candidate {
            holds: Holds::of(&drive).map_err(|error| format!("{error:#}")),
            drive,
        };
        Ok(drives.into_iter().map(look).collect())
    }

    fn image(&self) -> Result<Box<dyn Read>> {
        let id = self.ticket.image.id;
        Ok(match &self.remote {
            Some(remote) => Box::new(remote.image(id)?),
            None => Box::new(source::from_medium(self.root, id, self.wait)?),
        })
    }

    fn tell(&self, text: String) {
        (self.log)(&text);
        if let Some(remote) = &self.remote {
            let _ = remote.report(&Report::Progress { text });
        }
    }
}

/// Another disk with the root in `table`. An image finds its root by UUID, on whichever disk.
fn twin<'a>(table: &Table, chosen: &Drive, all: &'a [Candidate]) -> Option<&'a Drive> {
    let root = table.partitions().nth(1)?.uuid;
    let has_root = |table: Table| table.partitions().any(|it| it.uuid == root);
    let mut drives = all.iter().map(|it| &it.drive);
    drives.find(|it| it.name != chosen.name && Table::read(&it.path).is_ok_and(has_root))
}

fn refusal(why: String, all: &[Candidate]) -> Report {
    let describe = |Candidate { drive, holds }: &Candidate| match holds {
        Ok(holds) => format!("{drive}: {holds}"),
        Err(_) => format!("{drive}: cannot be read"),
    };
    let candidates = all.iter().take(MOST_CANDIDATES).map(describe).collect();
    Report::Refused { why, candidates }
}

fn wait_for<T>(wait: Duration, mut look: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let end = Instant::now() + wait;
    loop {
        match look()? {
            None if Instant::now() < end => std::thread::sleep(Duration::from_secs(1)),
            found => return Ok(found),
        }
    }
}

fn run(command: &mut Command) -> Result<()> {
    let name = command.get_program().display().to_string();
    let done = (command.output()).with_context(|| format!("cannot run {name}"))?;
    let said = String::from_utf8_lossy(&done.stderr);
    ensure!(done.status.success(), "{name} failed: {}", said.trim());
    Ok(())
}
