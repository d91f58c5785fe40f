//! Runs a program, for a limited time.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};

const MAX_OUTPUT_BYTES: u64 = 16 << 20;
/// sudo and sshd may leave out the directories of administrators' tools.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Gives all that it printed, which is also in the error if it fails.
pub fn run<S: AsRef<str>>(words: &[S], limit: Duration) -> Result<String> {
    let (program, arguments) = words.split_first().context("no program is named")?;
    let program = program.as_ref();
    let (mut reader, writer) = io::pipe()?;
    let mut child = Command::new(program)
        .args(arguments.iter().map(S::as_ref))
        .envs([("PATH", PATH), ("LC_ALL", "C"), ("SYSTEMD_COLORS", "0")])
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .process_group(0)
        .spawn()
        .with_context(|| format!("cannot run {program}"))?;
    let (sender, printed) = mpsc::channel();
    thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = (&mut reader).take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes);
        let _ = io::copy(&mut reader, &mut io::sink());
        sender.send(bytes)
    });
    let started = Instant::now();
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if started.elapsed() > limit {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            child.wait()?;
            bail!("{program} did not end within {} s", limit.as_secs());
        }
        thread::sleep(Duration::from_millis(2));
    };
    // Something that it left running may hold the pipe open.
    let bytes = printed.recv_timeout(Duration::from_secs(2));
    let text = String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned();
    let said = format!("{program} ended with {status}: {}", text.trim());
    ensure!(status.success(), "{}", said.trim_end_matches([':', ' ']));
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_output_failure_or_a_timeout() {
        let shell = |script, seconds| run(&["sh", "-c", script], Duration::from_secs(seconds));
        assert_eq!(shell("echo a; echo b >&2", 60).unwrap(), "a\nb\n");
        let said = shell("echo why; exit 3", 60).unwrap_err().to_string();
        assert!(said.ends_with("3: why"), "{said}");
        let said = shell("sleep 600", 0).unwrap_err().to_string();
        assert!(said.contains("did not end"), "{said}");
    }
}
