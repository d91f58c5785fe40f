//! How kbuild reaches the API and etcd: through the agent, with the host's own credentials.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::NodeSettings;
use super::api::{Api, Reply};

/// A question for a server on this host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// A request to this control-plane host's own API server, as its administrator.
    Api {
        method: String,
        /// With any query, such as `/api/v1/nodes?limit=500`.
        path: String,
        content_type: Option<String>,
        body: String,
    },
    /// The health of this host's etcd member, and the members that it knows.
    Etcd,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// Whatever the server said, refusals included.
    Api {
        status: u16,
        body: String,
    },
    Etcd(EtcdStatus),
    /// The server did not answer, and why.
    Unreachable(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EtcdStatus {
    /// Why this member is unhealthy. A healthy one has a quorum and no alarm.
    pub problem: Option<String>,
    pub members: Vec<EtcdMember>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EtcdMember {
    /// Empty for a member that has never started.
    pub name: String,
    pub peer_urls: Vec<String>,
    pub is_learner: bool,
}

/// Fails only if the call is malformed, or is for a server that this host does not run.
pub fn answer(root: &Path, call: &Call) -> Result<Answer> {
    let settings = NodeSettings::read(root)?;
    let answered = match call {
        Call::Api {
            method,
            path,
            content_type,
            body,
        } => {
            let api = Api::as_admin(root, settings.control_plane()?);
            let method: Method = method
                .parse()
                .with_context(|| format!("{method:?} is no HTTP method"))?;
            // Anything else would continue the server's name.
            ensure!(
                path.starts_with('/'),
                "the API path {path:?} must start with /"
            );
            let reply = api.send(method, path, content_type.as_deref(), body.clone());
            reply.map(|Reply { status, body }| Answer::Api { status, body })
        }
        Call::Etcd => {
            let url = settings.etcd.context("this host runs no etcd")?;
            etcd_status(&Api::new(root, &url, "etcd-ca", "etcd-healthcheck-client"))
                .map(Answer::Etcd)
        }
    };
    Ok(answered.unwrap_or_else(|error| Answer::Unreachable(format!("{error:#}"))))
}

fn etcd_status(etcd: &Api) -> Result<EtcdStatus> {
    #[derive(Deserialize)]
    struct Health {
        health: String,
        #[serde(default)]
        reason: String,
    }
    #[derive(Deserialize)]
    struct Members {
        members: Vec<Member>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Member {
        name: String,
        #[serde(rename = "peerURLs")]
        peer_urls: Vec<String>,
        #[serde(rename = "isLearner")]
        is_learner: bool,
    }

    // An unhealthy member answers 503, with the same body.
    let reply = etcd.fetch("/health")?;
    let problem = match serde_json::from_str::<Health>(&reply.body) {
        Ok(health) if health.health == "true" => None,
        Ok(health) if !health.reason.is_empty() => Some(health.reason),
        _ => Some(format!("its health check answered {}", reply.status)),
    };
    let listed: Members = etcd
        .write(Method::POST, "/v3/cluster/member/list", &json!({}))?
        .json()?;
    let members = listed.members.into_iter().map(|member| EtcdMember {
        name: member.name,
        peer_urls: member.peer_urls,
        is_learner: member.is_learner,
    });
    Ok(EtcdStatus {
        problem,
        members: members.collect(),
    })
}
