//! Running `ip`, `bridge` and `iptables`.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Split at spaces: `command` holds only constants, numbers and addresses.
pub fn run(command: &str, input: &str) -> Result<String> {
    // A stuck tool must not stop the daemon.
    let mut child = Command::new("timeout")
        .args(["--signal=KILL", "120"])
        .args(command.split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .with_context(|| format!("cannot run `{command}`"))?;
    let stdin = child.stdin.take();
    let output = std::thread::scope(|scope| {
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input.as_bytes())));
        child.wait_with_output()
    })?;
    let said = String::from_utf8_lossy(&output.stderr);
    let said: Vec<_> = said.lines().take(4).collect();
    ensure!(
        output.status.success(),
        "`{command}` failed ({}): {}",
        output.status,
        said.join("; ")
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn list(command: &str) -> Result<Vec<Value>> {
    let output = run(command, "")?;
    match output.trim() {
        "" => Ok(Vec::new()),
        json => {
            serde_json::from_str(json).with_context(|| format!("`{command}` printed no JSON list"))
        }
    }
}
