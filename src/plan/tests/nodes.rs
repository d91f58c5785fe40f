//! Labels and taints, which are patched through the API.

use serde_json::json;

use super::*;

fn workers(world: &World) -> &Pool {
    world.cluster.pools.values().next_back().unwrap()
}

#[test]
fn a_label_or_taint_restarts_nothing() {
    let old = World::new(SPEC);
    let plan = old
        .edited("general", "fast")
        .edited("=batch", "=ml")
        .plan_over(&old);
    assert_eq!(actions(&plan), ["none", "write", "write"]);
    let said = [
        "label changes, with no restart: pools.workers.labels.tier general → fast",
        "taint changes, with no restart: pools.workers.taints dedicated=batch:NoSchedule → dedicated=ml:NoSchedule",
    ];
    assert_holds(&text(&plan), &said);
}

#[test]
fn a_patch_takes_away_only_what_kbuild_set() {
    let theirs = json!({"key": "node.kubernetes.io/unreachable", "effect": "NoExecute", "timeAdded": "2026-01-01T00:00:00Z"});
    let node = json!({
        "metadata": {
            "name": "w-1",
            "resourceVersion": "7",
            "labels": {"kubernetes.io/os": "linux", "old": "x", "tier": "general"},
            "annotations": {"kbuild/labels": "old,tier", "kbuild/taints": "gone:NoSchedule"},
        },
        "spec": {"taints": [{"key": "gone", "effect": "NoSchedule"}, theirs]},
    });
    let patch = node_patch(
        workers(&World::new(SPEC)),
        &NodeState::parse(&node).unwrap(),
    );
    let expected = json!({
        "metadata": {
            "resourceVersion": "7",
            "labels": {"old": null},
            "annotations": {"kbuild/labels": "tier", "kbuild/taints": "dedicated:NoSchedule"},
        },
        "spec": {"taints": [theirs, {"key": "dedicated", "value": "batch", "effect": "NoSchedule"}]},
    });
    assert_eq!(patch.unwrap().body, expected);
}

#[test]
fn labels_that_the_kubelet_registered_are_adopted_once() {
    let world = World::new(SPEC);
    let mut node = node_of(workers(&world));
    assert_eq!(node_patch(workers(&world), &node), None);
    node.annotations.clear();
    let body = node_patch(workers(&world), &node).unwrap().body;
    assert_eq!(body["metadata"]["annotations"]["kbuild/labels"], "tier");
    assert_eq!(body.get("spec"), None);
}

#[test]
fn nodes_are_joined_with_their_leases() {
    let node = |name: &str, ready: &str| {
        let conditions = json!([
            {"type": "DiskPressure", "status": "True"},
            {"type": "Ready", "status": ready, "message": "why"},
        ]);
        json!({"metadata": {"name": name}, "spec": {}, "status": {"conditions": conditions}})
    };
    let lease =
        json!({"metadata": {"name": "a"}, "spec": {"renewTime": "1970-01-01T00:00:09.500000Z"}});
    let nodes = NodeState::list(&[node("a", "True"), node("b", "Unknown")], &[lease]).unwrap();
    let now = OffsetDateTime::UNIX_EPOCH;
    let seen = nodes
        .values()
        .map(|one| (one.is_ready, one.has_fresh_lease(now)));
    assert_eq!(Vec::from_iter(seen), [(true, true), (false, false)]);
    assert!(NodeState::parse(&json!({"kind": "Status"})).is_err());
}
