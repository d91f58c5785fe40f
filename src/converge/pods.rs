//! Restarting pods between the stages of a rotation. Most programs read the cluster's CA only as
//! they start, and a pod's token is renewed only once it is old.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::{Unit, map_in_order};
use serde_json::Value;

use super::api::{Api, persist};
use super::steps::{ASKING, STARTING};
use super::{Fleet, drain};
use crate::pki::rotation::cluster_ca;
use crate::words::some_of;

/// How many controllers' pods restart at a time. Each one's go in turn.
const OWNERS_AT_ONCE: usize = 4;

impl Fleet<'_> {
    /// Evicts each running pod that has a token, and that a controller will start again.
    pub fn restart_pods(&self, patience: Duration) -> Result<()> {
        let api = Api(&self.gateway);
        let bundle = self.secrets()?.require(&cluster_ca())?.bundle();
        persist(STARTING, || check_published(api, &bundle))?;
        let pods = persist(ASKING, || api.list("/api/v1/pods", ""))?;
        let (mut owned, mut left) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for pod in pods.iter().filter(|pod| holds_credentials(pod)) {
            match owner(pod) {
                Some(owner) => owned.entry(owner).or_default().push(pod),
                None => left.push(label(pod)),
            }
        }
        let total = owned.values().map(Vec::len).sum::<usize>();
        let task = (self.progress).task("Restarting pods", total as u64, Unit::Items);
        let in_turn = |pods: &Vec<&Value>| {
            pods.iter()
                .try_for_each(|pod| restart(api, pod, patience).map(|()| task.advance(1)))
        };
        let threads = rayon::ThreadPoolBuilder::new().num_threads(OWNERS_AT_ONCE);
        let owned = Vec::from_iter(owned.into_values());
        threads.build()?.install(|| map_in_order(&owned, in_turn))?;
        if !left.is_empty() {
            self.progress.warn(&format!(
                "not restarted, as nothing would start them again unharmed: {}; restart those that \
                 call the API",
                some_of(left.iter().map(String::as_str), 10)
            ));
        }
        Ok(())
    }
}

/// A new pod takes the CAs from its namespace's copy.
fn check_published(api: Api, bundle: &str) -> Result<()> {
    let query = "&fieldSelector=metadata.name%3Dkube-root-ca.crt";
    for copy in api.list("/api/v1/configmaps", query)? {
        let held = copy["data"]["ca.crt"].as_str().unwrap_or_default();
        ensure!(
            bundle.lines().all(|line| held.contains(line)),
            "the controller manager has not put the new CA in ConfigMap {}",
            label(&copy)
        );
    }
    Ok(())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn metadata<'a>(object: &'a Value, key: &str) -> &'a str {
    object["metadata"][key].as_str().unwrap_or_default()
}

fn label(object: &Value) -> String {
    let [namespace, name] = ["namespace", "name"].map(|key| metadata(object, key));
    format!("{namespace}/{name}")
}

fn holds_credentials(pod: &Value) -> bool {
    let volumes = items(&pod["spec"]["volumes"]);
    let mut sources = volumes.flat_map(|volume| items(&volume["projected"]["sources"]));
    let is_running = pod["status"]["phase"] == "Running"
        || (pod["status"]["phase"] == "Pending" && pod["spec"]["nodeName"].is_string());
    is_running
        && pod["metadata"]["deletionTimestamp"].is_null()
        && sources.any(|source| source["serviceAccountToken"].is_object())
}

/// The UID of the controller that would start it again. To a Job, a workflow or whatever else runs
/// pods to their end, an eviction is a failure.
fn owner(pod: &Value) -> Option<&str> {
    let runs_for_ever = pod["spec"]["restartPolicy"] == "Always";
    let mut owners = items(&pod["metadata"]["ownerReferences"]);
    let owner = owners.find(|owner| owner["controller"] == true)?;
    (owner["uid"].as_str()).filter(|_| runs_for_ever && owner["kind"] != "Node")
}

fn is_ready(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_null()
        && items(&pod["status"]["conditions"])
            .any(|it| it["type"] == "Ready" && it["status"] == "True")
}

/// Returns when the pod is gone, and its controller has as many Ready as before.
fn restart(api: Api, pod: &Value, patience: Duration) -> Result<()> {
    let path = format!("/api/v1/namespaces/{}/pods", metadata(pod, "namespace"));
    let siblings = || {
        let mut pods = api.list(&path, "")?;
        pods.retain(|other| owner(other) == owner(pod));
        anyhow::Ok(pods)
    };
    let ready = |pods: &[Value]| pods.iter().filter(|pod| is_ready(pod)).count();
    let before = ready(&persist(ASKING, siblings)?);
    let round = || {
        let pods = siblings()?;
        let is_same = |other: &&Value| metadata(other, "uid") == metadata(pod, "uid");
        if let Some(pod) = pods.iter().find(is_same) {
            bail!(drain::evict(api, pod)?);
        }
        ensure!(ready(&pods) >= before, "its successor is not Ready");
        Ok(())
    };
    persist(patience, round).with_context(|| {
        let (name, seconds) = (label(pod), patience.as_secs());
        format!("pod {name} did not restart in {seconds} seconds")
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_that_runs_to_its_end_is_left_whoever_owns_it() {
        for (kind, policy, is_restarted) in [
            ("ReplicaSet", "Always", true),
            ("StrimziPodSet", "Always", true),
            ("Job", "OnFailure", false),
            ("Workflow", "Never", false),
            ("Node", "Always", false),
        ] {
            let owners = json!([{"kind": kind, "uid": "1", "controller": true}]);
            let pod =
                json!({"metadata": {"ownerReferences": owners}, "spec": {"restartPolicy": policy}});
            assert_eq!(owner(&pod).is_some(), is_restarted, "{kind}");
        }
    }
}
