//! The two processes that kbuild starts to be the sandbox.

// Their standard output is a pipe to kbuild.
#![allow(clippy::disallowed_methods)]

use std::io::{self, BufWriter, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, bail, ensure};

use super::files::Files;
use super::protocol::{self, Order, Reply, Script};
use super::{confine, trace};
use crate::erofs::TIMESTAMP;

const FLAG: &str = "--sandbox";
pub const OUTER: &str = "outer";
const INNER: &str = "inner";

const ENVIRONMENT: [(&str, &str); 11] = [
    ("DEBCONF_NONINTERACTIVE_SEEN", "true"),
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("HOME", "/root"),
    ("LC_ALL", "C.UTF-8"),
    (
        "PATH",
        "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    ),
    ("PERL_HASH_SEED", "0"),
    ("PYTHONDONTWRITEBYTECODE", "1"),
    ("PYTHONHASHSEED", "0"),
    ("SYSTEMD_OFFLINE", "1"),
    ("TZ", "UTC"),
    ("USER", "root"),
];

pub const OWN_PROGRAM: &str = "/proc/self/exe";

pub fn command(program: &str, role: &str) -> Command {
    let mut command = Command::new(program);
    command.args([FLAG, role]).env_clear().current_dir("/");
    command
}

/// Does the sandbox's work, if this process was started for that. A program that builds images
/// calls this first: only a process of one thread can enter a user namespace.
pub fn serve_if_asked() -> Option<ExitCode> {
    let mut words = std::env::args_os().skip(1);
    let role = words.next().filter(|it| it == FLAG).and(words.next())?;
    let ended = match role.to_str()? {
        OUTER => outer(),
        INNER => inner().map(|()| ExitCode::SUCCESS),
        _ => return None,
    };
    Some(ended.unwrap_or_else(|error| {
        // If this fails too, nobody is listening.
        let _ = protocol::write(&mut io::stdout(), &Reply::Failed(format!("{error:#}")));
        ExitCode::FAILURE
    }))
}

fn outer() -> Result<ExitCode> {
    confine::become_root()?;
    let copy = confine::sealed_copy(OWN_PROGRAM).context("cannot copy kbuild for the sandbox")?;
    let status = command(&format!("/proc/self/fd/{}", copy.as_raw_fd()), INNER)
        .status()
        .context("cannot start the sandbox")?;
    Ok(ExitCode::from(u8::from(!status.success())))
}

fn inner() -> Result<()> {
    confine::enter()?;
    let (mut orders, mut files) = (io::stdin().lock(), Files::new()?);
    let scripts = loop {
        match protocol::read(&mut orders)? {
            Some(Order::Put(entry)) => files.put(&entry, &mut orders).with_context(|| {
                let remedy = "it holds the image's files in memory, and may use half of it";
                format!("cannot put {} in the sandbox ({remedy})", entry.path)
            })?,
            Some(Order::Run(scripts)) => break scripts,
            None => bail!("the sandbox got only part of the image"),
        }
    };
    files.remember()?;
    for script in &scripts {
        run(script, &mut files)?;
    }
    let mut replies = BufWriter::with_capacity(128 << 10, io::stdout().lock());
    files.report(&mut replies)?;
    protocol::write(&mut replies, &Reply::Done)?;
    Ok(replies.flush()?)
}

fn run(script: &Script, files: &mut Files) -> Result<()> {
    let Script { label, words } = script;
    let (program, arguments) = words.split_first().context("a script is empty")?;
    let mut command = Command::new(program);
    (command.args(arguments).envs(ENVIRONMENT))
        .env("SOURCE_DATE_EPOCH", TIMESTAMP.to_string())
        .stdin(Stdio::null())
        .stdout(io::stderr().as_fd().try_clone_to_owned()?);
    let status = trace::run(&mut command, &mut files.owners)
        .with_context(|| format!("cannot run {label} with the image's {program}"))?;
    ensure!(
        status.success(),
        "{label} failed ({status}) in the sandbox, which has no network and no user but root; \
         -v shows all output"
    );
    Ok(())
}
