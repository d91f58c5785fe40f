//! Emptying a node by eviction, which honours disruption budgets.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::api::{Api, persist};
use crate::words::some_of;

/// Returns when the pods are gone. A time-out names those that are left, and what holds each.
pub fn drain(api: Api, node: &str, patience: Duration) -> Result<()> {
    // A pod that tolerates the cordon may come back at once, and would be evicted for ever.
    let mut first: Option<BTreeSet<String>> = None;
    let round = || {
        let uid = |pod: &Value| pod["metadata"]["uid"].to_string();
        let query = format!("&fieldSelector=spec.nodeName%3D{node}");
        let mut pods = api.list("/api/v1/pods", &query)?;
        let first = first.get_or_insert_with(|| pods.iter().map(uid).collect());
        pods.retain(|pod| must_go(pod) && first.contains(&uid(pod)));
        let left = pods.iter().map(|pod| evict(api, pod));
        let left = left.collect::<Result<Vec<_>>>()?;
        ensure!(
            left.is_empty(),
            some_of(left.iter().map(String::as_str), 10)
        );
        Ok(())
    };
    persist(patience, round).with_context(|| {
        let seconds = patience.as_secs();
        format!("the drain did not finish in {seconds} seconds (the pool's drain_timeout)")
    })
}

fn must_go(pod: &Value) -> bool {
    let metadata = &pod["metadata"];
    let mut owners = metadata["ownerReferences"].as_array().into_iter().flatten();
    let is_daemon = owners.any(|owner| owner["kind"] == "DaemonSet" && owner["controller"] == true);
    let is_mirror = !metadata["annotations"]["kubernetes.io/config.mirror"].is_null();
    let has_ended = matches!(
        pod["status"]["phase"].as_str(),
        Some("Succeeded" | "Failed")
    );
    !(is_daemon || is_mirror || has_ended)
}

/// Asks once, and says what the pod is waiting for.
pub(super) fn evict(api: Api, pod: &Value) -> Result<String> {
    let metadata = &pod["metadata"];
    let (Some(namespace), Some(name)) = (metadata["namespace"].as_str(), metadata["name"].as_str())
    else {
        bail!("the API server's Pod has no name");
    };
    let stopping = format!("pod {namespace}/{name} is still stopping");
    if !metadata["deletionTimestamp"].is_null() {
        return Ok(stopping);
    }
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": { "name": name, "namespace": namespace },
        "deleteOptions": { "preconditions": { "uid": metadata["uid"] } },
    });
    let path = format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction");
    let reply = api.write("POST", &path, "json", &eviction)?;
    if reply.is_success() || reply.status == 404 {
        return Ok(stopping);
    }
    // Only the cause names the budget.
    let cause = reply.body["details"]["causes"][0]["message"].as_str();
    let why = cause.map_or_else(|| reply.refusal(), str::to_owned);
    Ok(format!("pod {namespace}/{name} cannot be evicted: {why}"))
}
