//! Reaching a cluster: its hosts and their agents through the system's `ssh`, and its API.
//!
//! For an agent, one connection does everything: [`bootstrap`] becomes root and starts a fitting agent, bringing
//! one if need be, and a [`Session`] then speaks the agent's protocol. Nothing is sent before the
//! host's key is pinned.

mod agent;
mod bootstrap;
mod connection;
mod known_hosts;
pub mod kubeconfig;
mod places;
pub mod route;
mod script;
mod ssh;
mod tunnel;

use std::io::Write;
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use kbuild_agent::protocol::{self, Request, Response};

use crate::cluster::{Cluster, Host};
use crate::groups::logins::Login;
use agent::Agents;
use bootstrap::Choice;
use connection::Connection;
use known_hosts::KnownHosts;
pub use known_hosts::{Pinned, repin};
pub use places::{KNOWN_HOSTS, Places};
use route::Route;
pub use script::Script;
use ssh::{Pins, Purpose, Ssh};
pub use tunnel::Tunnel;

/// How long a brief run lets a host be silent, and for how long it goes on logging in.
const BRIEF_SILENCE: Duration = Duration::from_secs(10);
const BRIEF_RUN: Duration = Duration::from_secs(25);

/// The right to change the cluster, which may end.
pub trait Permit: Send + Sync {
    /// For how long it is sure to last. Fails if it has ended.
    fn check(&self) -> Result<Duration>;
}

/// Shared with the sessions that are open before there is one.
type PermitSlot = Arc<OnceLock<Arc<dyn Permit>>>;

/// Fails unless the key that `[ssh] identity` names, if any, is there.
pub fn check_identity(cluster: &Cluster, places: &Places) -> Result<()> {
    Ssh::new(cluster, places).map(drop)
}

/// The way to a cluster's hosts.
pub struct Remote<'a> {
    cluster: &'a Cluster,
    places: &'a Places,
    ssh: Ssh<'a>,
    known_hosts: KnownHosts,
    agents: Agents<'a>,
    permit: PermitSlot,
    brief_since: OnceLock<Instant>,
}

impl<'a> Remote<'a> {
    pub fn new(cluster: &'a Cluster, places: &'a Places) -> Result<Self> {
        Ok(Self {
            cluster,
            places,
            ssh: Ssh::new(cluster, places)?,
            known_hosts: KnownHosts::open(&places.known_hosts)?,
            agents: Agents::new(cluster, places),
            permit: PermitSlot::default(),
            brief_since: OnceLock::new(),
        })
    }

    /// From now on, no key is pinned and no host is waited for long.
    pub fn be_brief(&self) {
        self.brief_since.get_or_init(Instant::now);
    }

    pub fn is_pinned(&self, host: &Host) -> bool {
        let alias = route::Hop::host(self.cluster, host).alias;
        self.known_hosts.has_all(&[alias]).unwrap_or(false)
    }

    /// From now on, no session asks for a change without it.
    pub fn require(&self, permit: Arc<dyn Permit>) {
        self.permit.get_or_init(|| permit);
    }

    pub fn permit(&self) -> Option<Arc<dyn Permit>> {
        self.permit.get().cloned()
    }

    /// How many hosts to talk to at once, unless the user says.
    pub fn parallelism(&self) -> usize {
        // By default, sshd drops logins at random once ten are under way.
        let is_direct = |(_, host)| route::bastions(self.cluster, host).is_empty();
        if self.cluster.hosts().all(is_direct) {
            32
        } else {
            8
        }
    }

    /// Always a new login, never a shared connection, so it proves that the host lets us in now.
    pub fn connect(&self, host: &Host) -> Result<Session> {
        self.start_session(host, Choice::Any)
    }

    /// Passes over an agent that is too old for claims, as one in an image may be.
    pub fn connect_for_claims(&self, host: &Host) -> Result<Session> {
        let mut session = self.connect(host)?;
        if !session.knows_claims {
            session = self.connect_with_our_agent(host)?;
        }
        ensure!(
            session.knows_claims,
            "the agent is too old to keep one; `kbuild lock --update agent` pins a newer one"
        );
        Ok(session)
    }

    /// Passes over the host's own agent.
    pub fn connect_with_our_agent(&self, host: &Host) -> Result<Session> {
        self.start_session(host, Choice::Ours)
    }

    fn start_session(&self, host: &Host, choice: Choice) -> Result<Session> {
        let route = Route::to(self.cluster, host);
        let mut connection =
            self.log_in(&route, Purpose::Agent, &[], &bootstrap::command(choice))?;
        match bootstrap::start_agent(&mut connection, &self.cluster.ssh.user, &self.agents) {
            Ok(knows_claims) => Ok(Session {
                connection,
                knows_claims,
                permit: self.permit.clone(),
            }),
            Err(error) => Err(connection.explain(error)),
        }
    }

    /// The `ssh` that gives a person a shell at the end of `route`, or runs `command` in one. If a key on the
    /// way is not pinned yet, this logs in to pin it.
    pub fn shell(&self, route: &Route, with_tty: bool, command: &[String]) -> Result<Command> {
        if !self.known_hosts.has_all(&route.aliases())? {
            let hello = format!("echo; echo {}", bootstrap::LOGGED_IN);
            self.log_in(route, Purpose::Probe, &[], &hello)?;
        }
        let extra = [
            with_tty.then_some("-tt"),
            (!command.is_empty()).then_some("-oRemoteCommand=none"),
        ];
        let extra = Vec::from_iter(extra.into_iter().flatten().map(String::from));
        let mut ssh = (self.ssh).command(route, Purpose::Person, Pins::Lasting, &extra)?;
        ssh.args(command);
        Ok(ssh)
    }

    /// An ssh config with a block for each listed host, and for each of `others`.
    pub fn ssh_config(&self, others: &[Login]) -> Result<String> {
        let name = &self.cluster.name;
        let heading = format!("# The hosts of {name}, from `kbuild ssh-config`.\n");
        let listed = self.cluster.listed().map(|(_, host, _)| {
            let route = Route::to(self.cluster, host);
            (self.ssh).config(std::slice::from_ref(&route.last.alias), &route)
        });
        let blocks = listed.chain(others.iter().map(|login| {
            let aliases = login.names.iter().map(|it| format!("{it}.{name}"));
            self.ssh.config(&Vec::from_iter(aliases), &login.route)
        }));
        let blocks = std::iter::once(Ok(heading)).chain(blocks);
        Ok(blocks.collect::<Result<Vec<_>>>()?.join("\n"))
    }

    /// Pins the keys that it meets. `remote_command` must print [`bootstrap::LOGGED_IN`] first.
    fn log_in(
        &self,
        route: &Route,
        purpose: Purpose,
        extra: &[String],
        remote_command: &str,
    ) -> Result<Connection> {
        if let Some(since) = self.brief_since.get() {
            ensure!(since.elapsed() < BRIEF_RUN, "there was no time to ask it");
            let is_pinned = self.known_hosts.has_all(&route.aliases())?;
            ensure!(is_pinned, "a key on the way to it is not pinned");
        }
        let pins = Pins::Scratch(&self.known_hosts);
        let command = self.ssh.command(route, purpose, pins, extra)?;
        let mut connection = Connection::open(command, remote_command)?;
        if self.brief_since.get().is_some() {
            connection.wait_at_most(BRIEF_SILENCE)?;
        }
        let connected = bootstrap::await_login(&mut connection);
        let aliases = route.aliases();
        let pinned = self.known_hosts.pin(&aliases);
        if let Err(error) = connected {
            let error = connection.explain(error);
            let said = error.to_string();
            if said.contains("stdio forwarding failed") {
                return Err(error.context("the bastion cannot connect to it, or may not forward"));
            }
            let refusal = self.known_hosts.refusal(&aliases, &said);
            return Err(refusal.unwrap_or(error));
        }
        pinned.map(|()| connection)
    }
}

/// A running agent. Dropping this ends it.
pub struct Session {
    connection: Connection,
    knows_claims: bool,
    permit: PermitSlot,
}

impl Session {
    /// For requests that keep the agent busy for up to `extra` more than usual.
    pub fn wait_longer(&self, extra: std::time::Duration) -> Result<()> {
        self.connection.wait_longer(extra)
    }

    /// This process may be paused between a check and the request that follows it, so the agent is
    /// told how long to accept one.
    fn set_deadline(&mut self, permit: &dyn Permit) -> Result<()> {
        loop {
            let within = permit.check()? / 2;
            if !self.knows_claims {
                return Ok(());
            }
            self.ask(&Request::Deadline { within }, &[])?;
            // The agent's count has begun by now, so it ends before the permit does.
            if permit.check()? >= within {
                return Ok(());
            }
        }
    }

    /// One exchange. `payload` is the raw bytes that the request announces.
    pub fn ask(&mut self, request: &Request, payload: &[u8]) -> Result<Response> {
        if let Some(permit) = self.permit.get().filter(|_| request.is_change()).cloned() {
            self.set_deadline(&*permit)?;
        }
        let stream = &mut self.connection.stream;
        let mut exchange = || {
            protocol::send(stream.get_mut(), request)?;
            stream.get_mut().write_all(payload)?;
            protocol::receive(stream)?.ok_or_else(|| anyhow!("the agent did not answer"))
        };
        match exchange() {
            Ok(Response::Failed { error }) => bail!(error),
            Ok(response) => Ok(response),
            Err(error) => Err(self
                .connection
                .explain(error.context("the connection was lost"))),
        }
    }
}

/// `text` as one word to a POSIX shell.
pub fn shell_word(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:@".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text.to_owned();
    }
    // Not with a backslash, which ssh misreads when it checks a ProxyCommand's quotes.
    format!("'{}'", text.replace('\'', r#"'"'"'"#))
}
