//! How kbuild talks to an agent, over the agent's standard input and output.
//!
//! The agent speaks first, with [`GREETING`] on a line of its own. Then each request gets one
//! response, until the input ends. A message is one line of JSON. Bulk and secret values follow
//! their request as raw bytes, which the agent holds in memory for the session only.
//!
//! [`VERSION`] rises whenever kbuild may send what an older agent would refuse, in a request or in
//! a config; kbuild then brings its own agent to hosts that have an older one.

use std::collections::BTreeMap;
use std::io::{BufRead, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::Digest;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::{self, Config, SecretRef};
use crate::{Node, Origin, Report, Status, kubernetes};

pub const VERSION: u32 = 1;
pub const GREETING: &str = "kbuild: agent";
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
        /// Seconds, from the end of the run. With it, a run that changes anything on the node ends
        /// as [`crate::Outcome::Pending`].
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
    },
    Status,
    Kubernetes {
        call: kubernetes::Call,
    },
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
    serde_json::from_slice(&line).context("a message is not understood")
}

pub fn serve(node: &Node, input: &mut impl BufRead, output: &mut impl Write) -> Result<()> {
    writeln!(output, "\n{GREETING}")?;
    output.flush()?;
    let mut session = Session {
        node,
        configs: BTreeMap::new(),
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
}

impl Session<'_> {
    fn answer(&mut self, request: Request, input: &mut impl Read) -> Result<Response> {
        match request {
            Request::Config { size } => {
                config::check_size(size)?;
                let mut tarball = Vec::new();
                if input.take(size).read_to_end(&mut tarball)? as u64 != size {
                    bail!("the config is cut short");
                }
                let config = Config::parse(tarball).context("the config is refused")?;
                self.configs.insert(config.id(), config);
                Ok(Response::Received)
            }
            Request::Plan { config, origin, .. } => self.with(config, &origin, Node::plan),
            Request::Apply { config, origin, .. } => self.with(config, &origin, Node::apply),
            Request::Status => Ok(Response::Status(self.node.status()?.into())),
            _ => bail!("this agent cannot do that"),
        }
    }

    fn with(
        &mut self,
        id: Digest,
        origin: &Origin,
        act: fn(&Node, &Config, &Origin) -> Result<Report>,
    ) -> Result<Response> {
        if !self.configs.contains_key(&id) {
            let stored = self.node.stored_config(&id)?;
            self.configs.extend(stored.map(|config| (id, config)));
        }
        match self.configs.get(&id) {
            Some(config) => {
                act(self.node, config, origin).map(|report| Response::Report(report.into()))
            }
            None => Ok(Response::ConfigNeeded { configs: vec![id] }),
        }
    }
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
        text.lines().skip(2).map(kind).collect()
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
