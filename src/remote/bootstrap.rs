//! From a login to a running agent: our side of `bootstrap.sh`.
//!
//! The remote command is the same for every host and spec, so no user's text reaches a shell.

use std::cell::Cell;
use std::io::Write;

use anyhow::{Context, Result};
use kbuild_agent::protocol::{GREETING, KNOWS_CLAIMS, VERSION};

use super::agent::Agents;
use super::connection::Connection;

pub const LOGGED_IN: &str = "kbuild: logged-in";
const NEEDS_AGENT: &str = "kbuild: needs-agent ";
const SEND_AGENT: &str = "kbuild: send-agent";

pub enum Choice {
    /// The host's own agent, if it fits.
    Any,
    Ours,
}

pub fn command(choice: Choice) -> String {
    let choice = match choice {
        Choice::Any => "any",
        Choice::Ours => "ours",
    };
    let lines = include_str!("bootstrap.sh").lines().map(str::trim);
    let code: Vec<_> = lines.filter(|line| !line.starts_with('#')).collect();
    let run = format!(r#"sh -c "$0" kbuild {VERSION} {choice}"#);
    format!(
        r#"sh -c 'echo; echo {LOGGED_IN}; [ "$(id -u)" = 0 ] && exec {run}; exec sudo -n -- {run}' '{}'"#,
        code.join(" ")
    )
}

pub fn await_login(connection: &mut Connection) -> Result<()> {
    connection.await_line(|line| (line == LOGGED_IN).then_some(()))
}

/// Tells whether the agent knows claims.
pub fn start_agent(connection: &mut Connection, user: &str, agents: &Agents) -> Result<bool> {
    let knows_claims = Cell::new(false);
    let is_greeting = |line: &str| {
        knows_claims.set(knows_claims.get() || line == KNOWS_CLAIMS);
        line == GREETING
    };
    let machine = connection.await_line(|line| match line {
        _ if is_greeting(line) => Some(None),
        _ => Some(Some(line.strip_prefix(NEEDS_AGENT)?.to_owned())),
    });
    let machine = machine.with_context(|| match user {
        "root" => "cannot start the agent".to_owned(),
        _ => format!(
            "cannot become root, which needs sudo with no password (the sudoers rule \
             `{user} ALL=(ALL) NOPASSWD:ALL`), or [ssh] user = \"root\""
        ),
    })?;
    connection.forget_complaints();
    let Some(machine) = machine else {
        return Ok(knows_claims.get());
    };
    let agent = agents.for_machine(&machine)?;
    let mut bring = || -> Result<()> {
        let offer = format!("{} {}\n", agent.sha256, agent.bytes.len());
        connection.stream.get_mut().write_all(offer.as_bytes())?;
        let is_wanted =
            |line: &str| (is_greeting(line) || line == SEND_AGENT).then(|| line == SEND_AGENT);
        if connection.await_line(is_wanted)? {
            connection.stream.get_mut().write_all(&agent.bytes)?;
            connection.await_line(|line| is_greeting(line).then_some(()))?;
        }
        Ok(())
    };
    bring().with_context(|| format!("cannot bring the agent {}", agent.origin))?;
    Ok(knows_claims.get())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_command_means_the_same_to_any_login_shell() {
        let command = super::command(super::Choice::Any);
        assert!(!command.contains(['\\', '!', '\n']));
        assert_eq!(command.matches('\'').count(), 4);
    }
}
