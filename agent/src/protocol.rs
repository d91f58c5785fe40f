//! How kbuild talks to an agent, over the agent's standard input and output.
//!
//! The agent speaks first, with [`GREETING`] on a line of its own. Then each request gets one
//! response, until the input ends. A message is one line of JSON. Bulk and secret values follow
//! their request as raw bytes, which the agent stores only when it applies them.
//!
//! [`VERSION`] rises whenever kbuild may send what an older agent would refuse, in a request or in
//! a config; kbuild then brings its own agent to hosts that have an older one. That fails where the
//! lock pins an older one too, so what kbuild can do without is announced before the greeting instead.

use std::collections::{BTreeMap, btree_map};
use std::io::{BufRead, Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kbuild_store::Digest;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::{self, Config, SecretRef};
use crate::{
    ApplyOptions, KeptClaim, Layers, Node, Origin, Report, Secrets, SecretsNeeded, Status, Swap,
    kubernetes, slots,
};

pub const VERSION: u32 = 1;
pub const GREETING: &str = "kbuild: agent";
/// Announces [`Request::Claim`] and [`Request::Deadline`].
pub const KNOWS_CLAIMS: &str = "kbuild: knows-claims";
const MAX_MESSAGE_BYTES: u64 = 64 << 20;

/// `config` is the pool's layer, and `host_config` the host's.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Request {
    /// Followed by `size` bytes of tarball.
    Config {
        size: u64,
    },
    /// Followed by the values, one after the other, each of the size given here.
    Secrets {
        secrets: Vec<(SecretRef, u64)>,
    },
    /// Needs no secret: a file with one that the node lacks counts as changed.
    Plan {
        config: Digest,
        host_config: Option<Digest>,
        origin: Origin,
    },
    Apply {
        config: Digest,
        host_config: Option<Digest>,
        origin: Origin,
        /// Recorded with the generation, and not looked into.
        #[serde(default)]
        inputs: serde_json::Value,
        /// Refuse unless the plan has this fingerprint.
        expect: Option<Digest>,
        /// Apply even what failed here before.
        #[serde(default)]
        retry: bool,
        /// Seconds, from the end of the run. With it, a new generation ends as
        /// [`crate::Outcome::Pending`]. Putting drift right needs no confirmation.
        confirm_within: Option<u64>,
    },
    /// Send it over a new connection, which proves that the node can still be reached. It fails,
    /// saying why, if the node has gone back; and may be repeated.
    Confirm {
        generation: u64,
    },
    /// To the generation before the current one.
    Rollback {
        origin: Origin,
        /// Only say what it would do.
        #[serde(default)]
        dry_run: bool,
        /// Refuse unless this generation is current, so that a repeat does not go further back.
        from: Option<u64>,
        /// With it, the generation that is left counts as failed.
        why: Option<String>,
    },
    Status,
    Kubernetes {
        call: kubernetes::Call,
    },
    /// Only where [`Status::has_slots`]. Followed by `size` bytes.
    Slots {
        call: slots::Call,
        size: u64,
    },
    /// Reads the cluster's claim, after replacing it if it is as `swap` expects.
    Claim {
        origin: Origin,
        swap: Option<Swap>,
    },
    /// This session's requests for a change are refused if they come later than this from now.
    Deadline {
        within: Duration,
    },
}

impl Request {
    /// Whether it may change the node or its cluster.
    pub fn is_change(&self) -> bool {
        match self {
            Self::Apply { .. } | Self::Confirm { .. } => true,
            Self::Rollback { dry_run, .. } => !dry_run,
            Self::Slots { call, .. } => call.is_change(),
            Self::Kubernetes { call } => {
                matches!(call, kubernetes::Call::Api { method, .. } if method != "GET")
            }
            Self::Config { .. }
            | Self::Secrets { .. }
            | Self::Plan { .. }
            | Self::Status
            | Self::Claim { .. }
            | Self::Deadline { .. } => false,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "response", rename_all = "kebab-case")]
pub enum Response {
    Received,
    /// Send these, then ask again.
    ConfigNeeded {
        configs: Vec<Digest>,
    },
    /// Send these, then ask again.
    SecretsNeeded {
        secrets: Vec<SecretRef>,
    },
    Report(Box<Report>),
    Confirmed,
    Status(Box<Status>),
    Kubernetes {
        answer: kubernetes::Answer,
    },
    Slots {
        answer: slots::Answer,
    },
    Claim {
        claim: Option<KeptClaim>,
    },
    Failed {
        error: String,
    },
}

pub fn send(output: &mut impl Write, message: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    output.write_all(&line)?;
    Ok(output.flush()?)
}

/// `None` when the other side has hung up.
pub fn receive<T: DeserializeOwned>(input: &mut impl BufRead) -> Result<Option<T>> {
    let mut line = Vec::new();
    if input.take(MAX_MESSAGE_BYTES).read_until(b'\n', &mut line)? == 0 {
        return Ok(None);
    }
    ensure!(line.ends_with(b"\n"), "a message is cut short or too long");
    // serde would quote what it stumbled on, which may be a secret that came unannounced.
    ensure!(line.starts_with(b"{"), "a message is not understood");
    serde_json::from_slice(&line).context("a message is not understood")
}

pub fn serve(node: &Node, input: &mut impl BufRead, output: &mut impl Write) -> Result<()> {
    writeln!(output, "\n{KNOWS_CLAIMS}\n{GREETING}")?;
    output.flush()?;
    let mut session = Session {
        node,
        configs: BTreeMap::new(),
        secrets: Secrets::new(),
        deadline: None,
    };
    // After a request that is not understood, raw bytes may follow: the session ends there.
    while let Some(request) = receive(input)? {
        let answer = session.answer(request, input);
        let response = answer.unwrap_or_else(|error| Response::Failed {
            error: format!("{error:#}"),
        });
        send(output, &response)?;
    }
    Ok(())
}

struct Session<'a> {
    node: &'a Node,
    configs: BTreeMap<Digest, Config>,
    secrets: Secrets,
    deadline: Option<Instant>,
}

impl Session<'_> {
    fn answer(&mut self, request: Request, input: &mut impl Read) -> Result<Response> {
        let node = self.node;
        let report = |report: Report| Response::Report(report.into());
        ensure!(
            !request.is_change() || self.deadline.is_none_or(|end| Instant::now() < end),
            "the request came too late: the run that sent it may no longer hold the cluster"
        );
        match request {
            Request::Config { size } => {
                config::check_size(size)?;
                let config =
                    Config::parse(payload(input, size)?).context("the config is refused")?;
                self.configs.insert(config.id(), config);
                Ok(Response::Received)
            }
            Request::Secrets { secrets } => {
                for (secret, size) in secrets {
                    self.secrets.insert(secret, payload(input, size)?);
                }
                Ok(Response::Received)
            }
            Request::Plan {
                config,
                host_config,
                origin,
            } => self.with(config, host_config, |layers| {
                node.plan(layers, &origin).map(report)
            }),
            Request::Apply {
                config,
                host_config,
                origin,
                inputs,
                expect,
                retry,
                confirm_within,
            } => {
                let options = ApplyOptions {
                    origin,
                    inputs,
                    secrets: self.secrets.clone(),
                    expect,
                    retry,
                    confirm_within: confirm_within.map(Duration::from_secs),
                };
                self.with(config, host_config, |layers| {
                    node.apply(layers, &options).map(report).or_else(|error| {
                        let SecretsNeeded(secrets) = error.downcast()?;
                        Ok(Response::SecretsNeeded { secrets })
                    })
                })
            }
            Request::Confirm { generation } => {
                node.confirm(generation).map(|()| Response::Confirmed)
            }
            Request::Rollback {
                origin,
                dry_run,
                from,
                why,
            } => node
                .rollback(&origin, from, why.as_deref(), dry_run)
                .map(report),
            Request::Status => Ok(Response::Status(node.status()?.into())),
            Request::Kubernetes { call } => {
                let answer = kubernetes::answer(node.path(), &call)?;
                Ok(Response::Kubernetes { answer })
            }
            Request::Slots { call, size } => {
                let answer = slots::answer(node, &call, &payload(input, size)?)?;
                Ok(Response::Slots { answer })
            }
            Request::Claim { origin, swap } => {
                let claim = node.claim(&origin, swap.as_ref())?;
                Ok(Response::Claim { claim })
            }
            Request::Deadline { within } => {
                self.deadline = Instant::now().checked_add(within);
                Ok(Response::Received)
            }
        }
    }

    /// Acts once the layers are here, from this session or from the node's own copies.
    fn with(
        &mut self,
        pool: Digest,
        host: Option<Digest>,
        act: impl FnOnce(&Layers) -> Result<Response>,
    ) -> Result<Response> {
        let mut configs = Vec::new();
        for id in std::iter::once(pool).chain(host) {
            if let btree_map::Entry::Vacant(slot) = self.configs.entry(id) {
                match self.node.stored_config(&id)? {
                    Some(config) => drop(slot.insert(config)),
                    None => configs.push(id),
                }
            }
        }
        let held = |id| self.configs.get(&id).cloned();
        match held(pool).filter(|_| configs.is_empty()) {
            Some(pool) => act(&Layers {
                pool,
                host: host.and_then(held),
            }),
            None => Ok(Response::ConfigNeeded { configs }),
        }
    }
}

fn payload(input: &mut impl Read, size: u64) -> Result<Vec<u8>> {
    ensure!(size <= config::MAX_TARBALL_BYTES, "a value is too large");
    let mut bytes = Vec::new();
    let received = input.take(size).read_to_end(&mut bytes)?;
    ensure!(received as u64 == size, "what was sent is cut short");
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::{config, file};

    fn kinds(node: &Node, mut input: &[u8]) -> Vec<String> {
        let mut output = Vec::new();
        serve(node, &mut input, &mut output).unwrap();
        let text = String::from_utf8(output).unwrap();
        let kind = |line| {
            let message: serde_json::Value = serde_json::from_str(line).unwrap();
            message["response"].as_str().unwrap().to_owned()
        };
        text.lines()
            .filter(|line| line.starts_with('{'))
            .map(kind)
            .collect()
    }

    #[test]
    fn a_session_carries_many_exchanges_and_a_config_travels_once() {
        let root = tempfile::tempdir().unwrap();
        let node = Node::open(root.path()).unwrap();
        let config = config([file("/etc/motd", "hello\n", 0o644)]);
        let (id, size) = (config.id(), config.tarball().len());
        let apply = format!("{{\"request\":\"apply\",\"config\":\"{id}\",\"origin\":{{}}}}\n");
        let upload = format!("{{\"request\":\"config\",\"size\":{size}}}\n");
        let (apply, upload) = (apply.as_bytes(), upload.as_bytes());

        let cut = [upload, &config.tarball()[..700]].concat();
        assert_eq!(kinds(&node, &cut), ["failed"]);
        let status = b"{\"request\":\"status\"}\n";
        let whole = [apply, upload, config.tarball(), apply, status].concat();
        let expected = ["config-needed", "received", "report", "status"];
        assert_eq!(kinds(&node, &whole), expected);
        assert_eq!(kinds(&node, apply), ["report"]);

        let mut unknown = &b"{\"request\":\"dance\"}\n"[..];
        assert!(serve(&node, &mut unknown, &mut Vec::new()).is_err());
    }
}
