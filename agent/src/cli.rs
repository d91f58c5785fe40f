//! The `kbuild-agent` command line, and all of the agent's printing.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{CommandFactory, Parser, Subcommand};
use serde::Serialize;

use crate::cloud::Wait;
use crate::config::{Config, MAX_TARBALL_BYTES};
use crate::help::{self, Examples};
use crate::pull::{Puller, prepare};
use crate::{
    ApplyOptions, Generation, Layers, Node, Origin, Outcome, Report, Status, cloud, install,
    kubernetes, protocol,
};

pub const EXAMPLES: Examples = Examples(include_str!("examples.txt"));

/// Apply kbuild's configs on this machine
///
/// It runs on each node, where kbuild and the node's own units call it. By hand, it is for seeing
/// what a node holds, and for mending one that kbuild cannot reach.
#[derive(Parser)]
#[command(name = "kbuild-agent", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Treat this directory as /, and touch nothing outside it
    #[arg(long, global = true, value_name = "DIR", default_value = "/")]
    root: PathBuf,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Apply a config, all of it or none
    Apply {
        /// The pool's config, as `kbuild show config/POOL` prints it; - is standard input
        tarball: PathBuf,
        /// The host's own layer, as `kbuild show config/POOL/HOST` prints it
        host_tarball: Option<PathBuf>,
        /// Say what would change, and change nothing
        #[arg(long)]
        dry_run: bool,
        /// Apply it even if it failed here before
        #[arg(long)]
        retry: bool,
    },
    /// Go back to the generation before the current one
    Rollback {
        /// Say what would change, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Show the generations, drift, health and the last error
    Status,
    /// Settle a run that was cut short, and put the current generation's files in place
    Boot,
    /// Follow this machine's pool in the object store
    Pull {
        /// Poll once, and fail unless this node then holds what the pool gives it
        #[arg(long)]
        once: bool,
        /// This node's name [default: its name in its cloud, or the host name]
        #[arg(long)]
        name: Option<String>,
    },
    /// Put an image on this machine's disk. kbuild's installers run this
    #[command(after_help = install::SIGN)]
    Install {
        /// The installer's own file, which names the image and the machines
        ticket: PathBuf,
        /// How long an interface, a disk or the server may take to appear
        #[arg(long, value_name = "SECONDS", default_value = "0")]
        wait: u32,
    },
    #[command(flatten)]
    Kubernetes(kubernetes::Command),
    /// Ask AWS or GCE for what this machine needs
    #[command(subcommand)]
    Cloud(cloud::Command),
    /// Undo the pending generation unless it is confirmed in time
    #[command(hide = true)]
    Watch,
    /// Answer kbuild on standard input and output
    #[command(hide = true)]
    Serve {
        #[arg(long)]
        protocol: u32,
        /// Only tell, by the exit status, whether this agent speaks that version
        #[arg(long)]
        check: bool,
    },
}

/// The command line, without its examples.
pub fn command() -> clap::Command {
    Cli::command()
}

pub fn main() -> ExitCode {
    let ended = match help::parse(|| EXAMPLES.add_to(command())) {
        Ok(cli) => run(&cli),
        Err(wrong) if wrong.use_stderr() => wrong.exit(),
        Err(help) => unless_closed(help.print()),
    };
    match ended {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log(&format!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn run(cli: &Cli) -> Result<()> {
    let node = Node::open(&cli.root)?;
    let origin = Origin {
        applied_by: Some(Origin::local_user()),
        ..Origin::default()
    };
    if !matches!(cli.command, Command::Kubernetes(_) | Command::Status) {
        ignore_hangups();
    }
    match &cli.command {
        Command::Apply {
            tarball,
            host_tarball,
            dry_run,
            retry,
        } => {
            let layers = Layers {
                pool: read_config(tarball)?,
                host: host_tarball.as_deref().map(read_config).transpose()?,
            };
            let options = ApplyOptions {
                origin,
                retry: *retry,
                ..ApplyOptions::default()
            };
            cli.finish(&match dry_run {
                true => node.plan(&layers, &options.origin)?,
                false => node.apply(&layers, &options)?,
            })
        }
        Command::Rollback { dry_run } => cli.finish(&node.rollback(&origin, None, None, *dry_run)?),
        Command::Watch => node.watch(),
        Command::Pull { once, name } => {
            let wait = if *once { Wait::ONCE } else { Wait::FOR_EVER };
            let name = prepare(&cli.root, name.as_deref(), wait, &log)?;
            let mut puller = Puller::new(&node, name.as_deref(), &log)?;
            if !once {
                puller.run();
                return Ok(());
            }
            let status = puller.poll()?;
            let line = match status.release {
                Some(release) => format!("At release {}.", release.short()),
                None => "This node holds no release.".into(),
            };
            cli.print(&status, vec![line])?;
            match (&status.problem, puller.failure(&status)) {
                (Some(problem), _) => bail!("{problem}"),
                (None, Some(failed)) => bail!(
                    "release {} failed here; change it, or run `kbuild reapply --retry`. Then, {}",
                    failed.release.short(),
                    failed.why
                ),
                (None, None) => Ok(()),
            }
        }
        Command::Install { ticket, wait } => {
            let ticket = install::Ticket::parse(&fs_err::read(ticket)?)?;
            let wait = Duration::from_secs((*wait).into());
            let report = install::install(&cli.root, &ticket, wait, &log);
            if cli.json {
                cli.print(&report, Vec::new())?;
            }
            match report {
                install::Report::Refused { .. } | install::Report::Failed { .. } => bail!(report),
                _ => log(&report.to_string()),
            }
            Ok(())
        }
        Command::Kubernetes(command) => command.run(&cli.root, &log),
        Command::Cloud(command) => command.run(&cli.root, &log),
        Command::Status => {
            let status = node.status()?;
            cli.print(&status, status_lines(&status))
        }
        Command::Boot => {
            // The config is put in place whatever else is amiss.
            let settled =
                (node.adopt_fresh_etc()).and_then(|()| crate::slots::settle_at_boot(&node));
            match node.boot()? {
                Some(report) => cli.print(&report, report_lines(&report))?,
                None => cli.print(&(), vec![NO_GENERATION.into()])?,
            }
            settled
        }
        Command::Serve { protocol, check } => {
            let known = protocol::VERSION;
            ensure!(*protocol == known, "this agent speaks protocol {known}");
            if *check {
                return Ok(());
            }
            protocol::serve(&node, &mut io::stdin().lock(), &mut stdout())
        }
    }
}

#[allow(clippy::disallowed_methods)]
fn stdout() -> io::StdoutLock<'static> {
    io::stdout().lock()
}

/// A reader that has gone, as `head` does, is no failure.
fn unless_closed(written: io::Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

fn log(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// A terminal or a connection that goes away must not stop a run half way.
#[allow(unsafe_code)]
fn ignore_hangups() {
    // SAFETY: ignoring a signal installs no handler, so no code of ours runs in one.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
}

impl Cli {
    fn finish(&self, report: &Report) -> Result<()> {
        self.print(report, report_lines(report))?;
        if let Outcome::WentBack { why } = &report.outcome {
            bail!("the config was undone: {why}");
        }
        ensure!(
            report.unhealthy.is_empty(),
            "the config is in place, but not all is well"
        );
        Ok(())
    }

    fn print(&self, value: &impl Serialize, lines: Vec<String>) -> Result<()> {
        let text = match self.json {
            true => serde_json::to_string_pretty(value)?,
            false => lines.join("\n"),
        };
        unless_closed(writeln!(stdout(), "{text}"))
    }
}

fn read_config(path: &Path) -> Result<Config> {
    let source: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(fs_err::File::open(path)?),
    };
    let mut tarball = Vec::new();
    let mut limited = source.take(MAX_TARBALL_BYTES + 1);
    limited.read_to_end(&mut tarball)?;
    Config::parse(tarball).with_context(|| format!("{} is not a usable config", path.display()))
}

const NO_GENERATION: &str = "No config has been applied yet.";

fn report_lines(report: &Report) -> Vec<String> {
    let mut lines = Vec::new();
    lines.extend((report.was_interrupted).then(|| "settle an earlier run".into()));
    lines.extend(report.users.iter().cloned());
    lines.extend(report.changes.iter().map(ToString::to_string));
    lines.extend(report.units.iter().map(ToString::to_string));
    let skipped = report.skipped.iter().filter(|_| !report.is_idle());
    lines.extend(skipped.map(|what| format!("skipped: {what}")));
    lines.extend(report.unhealthy.iter().map(ToString::to_string));
    let config = report.config.short();
    lines.push(match report.generation {
        _ if report.is_idle() => "Nothing to do.".into(),
        _ if report.outcome == Outcome::Planned => {
            "This was a dry run: nothing was changed.".into()
        }
        Some(number) if matches!(report.outcome, Outcome::WentBack { .. }) => {
            format!("Back at generation {number}.")
        }
        Some(number) => format!("At generation {number}, config {config}."),
        None => NO_GENERATION.into(),
    });
    lines
}

fn status_lines(status: &Status) -> Vec<String> {
    let describe = |generation: &Generation| {
        let (number, config) = (generation.number, generation.config.short());
        let mut line = format!("generation {number}: config {config}");
        let origin = &generation.origin;
        for (label, value) in [
            ("cluster", &origin.cluster),
            ("pool", &origin.pool),
            ("by", &origin.applied_by),
            ("commit", &origin.commit),
        ] {
            line.extend(value.iter().map(|value| format!(", {label} {value}")));
        }
        line.extend(origin.is_dirty.then_some(" with edits"));
        line.extend((status.current.as_ref() == Some(generation)).then_some(" (current)"));
        line.extend((status.pending == Some(number)).then_some(" (not confirmed)"));
        line
    };
    let mut lines: Vec<String> = status.generations.iter().map(describe).collect();
    lines.extend(status.current.is_none().then(|| NO_GENERATION.into()));
    let cut_short = "A run was cut short; `kbuild-agent boot` settles it.";
    lines.extend(status.was_interrupted.then(|| cut_short.into()));
    lines.extend(status.user_drift.iter().cloned());
    lines.extend(status.drift.iter().map(ToString::to_string));
    lines.extend(status.unit_drift.iter().map(ToString::to_string));
    lines.extend(status.health.iter().map(ToString::to_string));
    lines.extend(status.last_error.iter().map(|failure| {
        format!(
            "config {} was undone: {}",
            failure.config.short(),
            failure.why
        )
    }));
    lines
}
