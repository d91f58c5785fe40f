//! The few requests that kbuild makes of the Kubernetes API.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use kbuild_agent::kubernetes::Call;
pub use kbuild_agent::kubernetes::escape;
use serde_json::{Value, json};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::claim::Lost;
use crate::cluster::Pool;
use crate::plan::rollout::Cordon;
use crate::plan::{NodeState, node_patch};

const PAUSE: Duration = Duration::from_secs(1);

/// Gives the status and body of some API server's answer.
pub trait Transport: Sync {
    fn send(&self, call: &Call) -> Result<(u16, String)>;
}

pub struct Reply {
    pub status: u16,
    pub body: Value,
}

impl Reply {
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    pub fn refusal(&self) -> String {
        let message = self.body["message"].as_str().or(self.body.as_str());
        format!("{} (status {})", message.unwrap_or("refused"), self.status)
    }

    pub fn accept(self) -> Result<Value> {
        if !self.is_success() {
            let (status, words) = (self.status, self.refusal());
            bail!(Refused { status, words });
        }
        Ok(self.body)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the API server said: {words}")]
pub struct Refused {
    pub status: u16,
    words: String,
}

/// The status with which the server refused, if that is what `error` is.
pub fn status_of(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref().map(|it: &Refused| it.status)
}

/// Tries until `attempt` succeeds, and gives its last error once `patience` has run out.
pub fn persist<T>(patience: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(error) if start.elapsed() < patience && !error.is::<Lost>() => sleep(PAUSE),
            result => return result,
        }
    }
}

pub fn get(path: &str) -> Call {
    Call::Api {
        method: "GET".into(),
        path: path.into(),
        content_type: None,
        body: String::new(),
    }
}

pub fn cordon_of(node: &NodeState) -> Cordon {
    match (node.is_unschedulable, node.is_cordoned_by_kbuild()) {
        (_, true) => Cordon::Ours,
        (true, false) => Cordon::Theirs,
        (false, false) => Cordon::None,
    }
}

/// Each method makes one attempt, and is safe to repeat.
#[derive(Clone, Copy)]
pub struct Api<'a>(pub &'a dyn Transport);

impl Api<'_> {
    fn send(&self, call: &Call) -> Result<Reply> {
        let (status, text) = self.0.send(call)?;
        let body = serde_json::from_str(&text).unwrap_or(Value::String(text));
        Ok(Reply { status, body })
    }

    pub fn write(&self, method: &str, path: &str, kind: &str, body: &Value) -> Result<Reply> {
        self.send(&Call::Api {
            method: method.into(),
            path: path.into(),
            content_type: Some(format!("application/{kind}")),
            body: body.to_string(),
        })
    }

    pub fn find(&self, path: &str) -> Result<Option<Value>> {
        let reply = self.send(&get(path))?;
        (reply.status != 404).then(|| reply.accept()).transpose()
    }

    /// All pages. `query` is empty, or starts with `&`.
    pub fn list(&self, path: &str, query: &str) -> Result<Vec<Value>> {
        self.list_as(path, query, 500, |item| item)
    }

    /// Like [`Self::list`], in pages of `limit`, of whose items only a `part` is kept.
    pub fn list_as<T>(
        &self,
        path: &str,
        query: &str,
        limit: usize,
        part: impl Fn(Value) -> T,
    ) -> Result<Vec<T>> {
        let (mut items, mut token) = (Vec::new(), String::new());
        loop {
            let call = get(&format!("{path}?limit={limit}{query}&continue={token}"));
            let mut page = self.send(&call)?.accept()?;
            let found = page.get_mut("items").and_then(Value::as_array_mut);
            let found = found.context("the API server's list is not understood")?;
            items.extend(found.drain(..).map(&part));
            let next = page["metadata"]["continue"].as_str().unwrap_or_default();
            if next.is_empty() {
                return Ok(items);
            }
            token = escape(next);
        }
    }

    pub fn nodes(&self) -> Result<BTreeMap<String, NodeState>> {
        let nodes = self.list(NodeState::LIST_PATH, "")?;
        NodeState::list(&nodes, &self.list(NodeState::LEASES_PATH, "")?)
    }

    pub fn node(&self, name: &str) -> Result<NodeState> {
        let node = self.find(&format!("{}/{name}", NodeState::LIST_PATH))?;
        NodeState::parse(&node.context("its kubelet has not registered a Node")?)
    }

    pub fn has_node(&self, name: &str) -> Result<bool> {
        Ok(self
            .find(&format!("{}/{name}", NodeState::LIST_PATH))?
            .is_some())
    }

    /// One that is gone is no error.
    pub fn delete_node(&self, name: &str) -> Result<()> {
        let path = format!("{}/{name}", NodeState::LIST_PATH);
        let reply = self.write("DELETE", &path, "json", &json!({}))?;
        match reply.status {
            404 => Ok(()),
            _ => reply.accept().map(drop),
        }
    }

    /// Like [`Self::node`], with its heartbeat.
    pub fn with_lease(&self, name: &str) -> Result<NodeState> {
        let renewed = self.heartbeat(name)?;
        Ok(NodeState {
            heartbeat: renewed
                .as_str()
                .and_then(|at| OffsetDateTime::parse(at, &Rfc3339).ok()),
            ..self.node(name)?
        })
    }

    /// Something that changes whenever the node's kubelet renews its lease.
    pub fn heartbeat(&self, name: &str) -> Result<Value> {
        let lease = self.find(&format!("{}/{name}", NodeState::LEASES_PATH))?;
        Ok(lease.map_or(Value::Null, |lease| lease["spec"]["renewTime"].clone()))
    }

    fn patch(&self, name: &str, patch: &Value) -> Result<()> {
        let path = format!("{}/{name}", NodeState::LIST_PATH);
        self.write("PATCH", &path, "merge-patch+json", patch)?
            .accept()
            .map(drop)
    }

    pub fn relabel(&self, pool: &Pool, name: &str) -> Result<()> {
        let patch = node_patch(pool, &self.node(name)?);
        patch.map_or(Ok(()), |patch| self.patch(name, &patch.body))
    }

    /// Leaves alone a Node that somebody else has cordoned, however recently.
    pub fn set_cordon(&self, name: &str, is_wanted: bool) -> Result<()> {
        let node = self.node(name)?;
        let is_due = match is_wanted {
            true => !node.is_unschedulable,
            false => cordon_of(&node) == Cordon::Ours,
        };
        let patch = json!({
            "metadata": {
                "resourceVersion": node.resource_version,
                "annotations": { NodeState::CORDONED: is_wanted.then_some("true") },
            },
            "spec": { "unschedulable": is_wanted.then_some(true) },
        });
        if is_due {
            self.patch(name, &patch)
        } else {
            Ok(())
        }
    }
}
