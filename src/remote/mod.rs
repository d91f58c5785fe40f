//! Reaching a host's agent through the system's `ssh`.
//!
//! One connection does everything: [`bootstrap`] becomes root and starts a fitting agent, bringing
//! one if need be, and a [`Session`] then speaks the agent's protocol. Nothing is sent before the
//! host's key is pinned.

mod agent;
mod bootstrap;
mod connection;
mod known_hosts;
pub mod kubeconfig;
mod places;
mod ssh;

use std::io::Write;

use anyhow::{Result, anyhow, bail};
use kbuild_agent::protocol::{self, Request, Response};

use crate::cluster::{Cluster, Host};
use agent::Agents;
use connection::Connection;
use known_hosts::KnownHosts;
pub use places::Places;
use ssh::Ssh;

/// The way to a cluster's hosts.
pub struct Remote<'a> {
    cluster: &'a Cluster,
    ssh: Ssh<'a>,
    known_hosts: KnownHosts,
    agents: Agents<'a>,
}

impl<'a> Remote<'a> {
    pub fn new(cluster: &'a Cluster, places: &'a Places) -> Result<Self> {
        Ok(Self {
            cluster,
            ssh: Ssh::new(cluster, &places.dir)?,
            known_hosts: KnownHosts::open(&places.known_hosts)?,
            agents: Agents::new(cluster, places),
        })
    }

    /// How many hosts to talk to at once, unless the user says.
    pub fn parallelism(&self) -> usize {
        // By default, sshd drops logins at random once ten are under way.
        match self.cluster.ssh.bastion {
            Some(_) => 8,
            None => 32,
        }
    }

    /// Always a new login, never a shared connection, so it proves that the host lets us in now.
    pub fn connect(&self, host: &Host) -> Result<Session> {
        let command = self.ssh.command(host, &self.known_hosts)?;
        let mut connection = Connection::open(command, &bootstrap::command())?;
        let connected = bootstrap::await_login(&mut connection);
        let aliases = self.ssh.aliases(host);
        let pinned = self.known_hosts.pin(&aliases);
        if let Err(error) = connected {
            let error = connection.explain(error);
            let refusal = self.known_hosts.refusal(&aliases, &error.to_string());
            return Err(refusal.unwrap_or(error));
        }
        pinned?;
        match bootstrap::start_agent(&mut connection, &self.cluster.ssh.user, &self.agents) {
            Ok(()) => Ok(Session(connection)),
            Err(error) => Err(connection.explain(error)),
        }
    }
}

/// A running agent. Dropping this ends it.
pub struct Session(Connection);

impl Session {
    /// One exchange. `payload` is the raw bytes that the request announces.
    pub fn ask(&mut self, request: &Request, payload: &[u8]) -> Result<Response> {
        let stream = &mut self.0.stream;
        let mut exchange = || {
            protocol::send(stream.get_mut(), request)?;
            stream.get_mut().write_all(payload)?;
            protocol::receive(stream)?.ok_or_else(|| anyhow!("the agent did not answer"))
        };
        match exchange() {
            Ok(Response::Failed { error }) => bail!(error),
            Ok(response) => Ok(response),
            Err(error) => Err(self.0.explain(error.context("the connection was lost"))),
        }
    }
}

/// `text` as one word to a POSIX shell.
fn shell_word(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:@".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text.to_owned();
    }
    // Not with a backslash, which ssh misreads when it checks a ProxyCommand's quotes.
    format!("'{}'", text.replace('\'', r#"'"'"'"#))
}
