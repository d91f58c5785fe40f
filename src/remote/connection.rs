//! One `ssh` process, with a limit on how long the far side may be silent.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};

/// For a host that keeps the connection alive but never answers; ssh itself notices a dead one.
const PATIENCE: Duration = Duration::from_secs(300);
const PATIENCE_AT_END: Duration = Duration::from_secs(2);
const MAX_NOISE_BYTES: u64 = 1 << 20;
const MAX_COMPLAINT_BYTES: u64 = 4096;

pub struct Connection {
    /// A socket rather than pipes, because a socket's reads and writes can time out.
    pub stream: BufReader<UnixStream>,
    child: Child,
    stderr: File,
    /// Where in `stderr` the lines start that may explain a failure.
    relevant_from: u64,
}

impl Connection {
    pub fn open(mut ssh: Command, remote_command: &str) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(PATIENCE))?;
        ours.set_write_timeout(Some(PATIENCE))?;
        let stderr = tempfile::tempfile().context("cannot make a temporary file")?;
        let child = ssh
            .arg(remote_command)
            .stdin(OwnedFd::from(theirs.try_clone()?))
            .stdout(OwnedFd::from(theirs))
            .stderr(stderr.try_clone()?)
            .spawn()
            .context("cannot run ssh; install OpenSSH's client")?;
        Ok(Self {
            stream: BufReader::new(ours),
            child,
            stderr,
            relevant_from: 0,
        })
    }

    pub fn wait_longer(&self, extra: Duration) -> Result<()> {
        self.wait_at_most(PATIENCE + extra)
    }

    pub fn wait_at_most(&self, silence: Duration) -> Result<()> {
        let stream = self.stream.get_ref();
        stream.set_write_timeout(Some(silence))?;
        Ok(stream.set_read_timeout(Some(silence))?)
    }

    /// Skips banners and other noise, up to the first line that `pick` takes.
    pub fn await_line<T>(&mut self, pick: impl Fn(&str) -> Option<T>) -> Result<T> {
        let patience = self.stream.get_ref().read_timeout()?.unwrap_or(PATIENCE);
        let mut noise = (&mut self.stream).take(MAX_NOISE_BYTES);
        loop {
            let mut line = Vec::new();
            match noise.read_until(b'\n', &mut line) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    bail!("the host was silent for {} seconds", patience.as_secs())
                }
                Ok(0) if noise.limit() == 0 => bail!("the host's login prints over 1 MiB"),
                Ok(0) | Err(_) => return Err(Ended.into()),
                Ok(_) => {}
            }
            if let Some(picked) = pick(String::from_utf8_lossy(&line).trim_end()) {
                return Ok(picked);
            }
        }
    }

    /// What has been said on standard error so far explains no later failure.
    pub fn forget_complaints(&mut self) {
        self.relevant_from = self.stderr.metadata().map_or(0, |file| file.len());
    }

    /// Ends the connection, and adds to `error` what ssh and the host said last.
    pub fn explain(&mut self, error: Error) -> Error {
        self.close();
        let said = self.complaints().unwrap_or_default();
        let lines: Vec<_> = said
            .lines()
            .map(str::trim)
            .filter(|l| !l.is_empty())
            .collect();
        let said = lines.join("; ").replace(char::is_control, " ");
        if said.is_empty() {
            return error;
        }
        let causes = error.chain().filter(|cause| !cause.is::<Ended>());
        let causes: String = causes.map(|cause| format!("{cause}: ")).collect();
        anyhow!("{causes}{said}")
    }

    fn complaints(&mut self) -> Result<String> {
        let tail = self
            .stderr
            .metadata()?
            .len()
            .saturating_sub(MAX_COMPLAINT_BYTES);
        self.stderr
            .seek(SeekFrom::Start(tail.max(self.relevant_from)))?;
        let mut bytes = Vec::new();
        self.stderr.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Lets ssh end in good order, which closes its side of the socket; else stops it.
    fn close(&mut self) {
        let stream = self.stream.get_ref();
        let _ = stream.shutdown(Shutdown::Write);
        let _ = stream.set_read_timeout(Some(PATIENCE_AT_END));
        let _ = std::io::copy(&mut stream.take(MAX_NOISE_BYTES), &mut std::io::sink());
        self.stop();
    }

    pub fn is_open(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub fn stop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close();
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the connection ended early")]
struct Ended;
