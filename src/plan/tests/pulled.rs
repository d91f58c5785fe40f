//! Plans for pools that pull.

use std::collections::BTreeMap;

use kbuild_agent::kubernetes::POOL_LABEL;
use kbuild_agent::pull::{Image, NodeStatus, Pointer, Release};
use kbuild_agent::slots::{ImageId, Manifest};
use kbuild_store::Blob;
use time::OffsetDateTime;

use super::*;
use crate::node::Layer;

fn world() -> World {
    let listed = r#"hosts = { w-1 = "192.0.2.21", w-2 = "192.0.2.22" }"#;
    let pulling = "count = { min = 0, max = 9 }\naddresses = ['192.0.2.0/24']";
    let spec = SPEC.replace(listed, pulling);
    let more = "kubelet.max-pods = 110\nusers.app = { system = true }\n\
                files.'/etc/app' = { text = 'one', drain = true, owner = 'app:app', mode = '0604' }\n";
    World::new(&format!("pull.url = 's3://fleet'\n{spec}{more}")).issued()
}

fn goal(world: &World) -> Vec<PoolGoal<'_>> {
    PoolGoal::all(
        &world.cluster,
        &world.secrets,
        &Selection::default(),
        OffsetDateTime::now_utc(),
    )
    .unwrap()
}

/// `names` hold the pool's config as a store would give it back, and each has a Node.
fn survey(world: &World, names: &[&str]) -> Survey {
    let (goal, id, now) = (
        goal(world).remove(0),
        Digest::of(b""),
        OffsetDateTime::now_utc(),
    );
    let unpacked = |layer: &Layer| Layer::unpack(layer.tarball.clone()).unwrap();
    let stored = Stored {
        release: Release {
            config: goal.config(),
            host_config: goal.host_config(),
            secrets: Vec::new(),
            programs: Vec::new(),
            image: None,
            inputs: None,
            origin: Origin::default(),
        },
        inputs: goal.inputs(),
        layers: Some((
            unpacked(&goal.shared).into(),
            goal.own.as_ref().map(unpacked),
        )),
        is_broken: false,
    };
    let mut found = PoolSurvey {
        pointer: Some(Pointer {
            stable: Some(id),
            ..Pointer::new(goal.voucher.clone().unwrap(), "workers")
        }),
        releases: [(id, stored)].into(),
        ..PoolSurvey::default()
    };
    let mut nodes = BTreeMap::new();
    for &name in names {
        let status = NodeStatus {
            name: name.into(),
            release: Some(id),
            at: now.unix_timestamp().try_into().unwrap(),
            ..NodeStatus::default()
        };
        found.nodes.insert(name.parse().unwrap(), status);
        let node = NodeState {
            name: name.into(),
            labels: [(POOL_LABEL.into(), "workers".into())].into(),
            heartbeat: Some(now),
            ..NodeState::default()
        };
        nodes.insert(name.into(), node);
    }
    Survey {
        pools: [(goal.name.clone(), Ok(found))].into(),
        nodes: Nodes::Listed(nodes),
        ..Survey::default()
    }
}

fn plan(world: &World, mut survey: Survey) -> Plan {
    let now = OffsetDateTime::now_utc();
    survey.sift_pools(&world.cluster, now);
    let mut plan = Plan::new(&world.cluster, &[], &survey);
    (plan.add_pools(&goal(world), &survey, &Selection::default(), now)).unwrap();
    plan
}

#[test]
fn a_node_that_pulls_gets_the_causes_and_drain_of_a_listed_one() {
    let old = world();
    let same = plan(&old, survey(&old, &["a"]));
    assert!(!same.has_changes() && same.removed.is_empty());

    let restarted = plan(&old.edited("110", "200"), survey(&old, &["a"]));
    let cause = "kubelet restarts: pools.workers.kubelet.max-pods 110 → 200";
    assert_eq!(restarted.hosts[0].causes, [cause]);
    assert_eq!(restarted.hosts[0].action, Action::Restart);

    let drained = plan(&old.edited("'one'", "'two'"), survey(&old, &["a"]));
    assert!(drained.hosts[0].drains && drained.hosts[0].changes.len() == 1);
}

#[test]
fn the_api_tells_a_node_that_is_gone_from_one_that_is_mute_or_an_impostor() {
    let world = world();
    let mut survey = survey(
        &world,
        &["cp-1", "dead", "joining", "mute", "other", "removed"],
    );
    let (Some(Ok(found)), Nodes::Listed(nodes)) =
        (survey.pools.get_mut("workers"), &mut survey.nodes)
    else {
        unreachable!()
    };
    for name in ["dead", "mute"] {
        found
            .silent
            .insert(found.nodes.remove_entry(name).unwrap().0);
    }
    nodes.get_mut("dead").unwrap().heartbeat = None;
    (nodes.get_mut("other").unwrap().labels).insert(POOL_LABEL.into(), "gpu".into());
    nodes.retain(|name, _| name != "joining" && name != "removed");
    found.nodes.get_mut("removed").unwrap().at -= 600;

    let plan = plan(&world, survey);
    let hosts = Vec::from_iter(
        plan.hosts
            .iter()
            .map(|host| (host.name.as_str(), host.action)),
    );
    assert_eq!(hosts, [("mute", Action::Unreachable)]);
    let warnings = plan.warnings.join("\n");
    assert!(
        warnings.contains("cp-1, other: its name is") && warnings.contains("joining: it has no"),
        "{warnings}"
    );
}

#[test]
fn a_status_cannot_get_a_node_drained_that_joined_some_other_way() {
    let old = world();
    let mut found = survey(&old, &["foreign"]);
    if let Nodes::Listed(nodes) = &mut found.nodes {
        nodes.values_mut().for_each(|node| node.labels.clear());
    }
    assert!(plan(&old.edited("'one'", "'two'"), found).hosts.is_empty());
}

#[test]
fn a_pool_whose_nodes_are_all_silent_is_told_that_it_has_no_canary() {
    let old = world();
    let mut found = survey(&old, &[]);
    let pool = found.pools.values_mut().flatten().next().unwrap();
    pool.silent.insert("a".parse().unwrap());
    let warns = |world: &World| {
        plan(world, found.clone())
            .warnings
            .join("")
            .contains("canary")
    };
    assert!(warns(&old.edited("110", "200")) && !warns(&old));
}

fn image(root: &str, kubernetes: &str) -> WantedImage {
    WantedImage {
        id: ImageId {
            root_hash: root.into(),
            boot: Some(Digest::of(b"")),
        },
        root_size: 1,
        kubernetes: Some(kubernetes.into()),
    }
}

/// For a pool whose nodes run its stable image `old`, of which `aged` has an agent from before slots.
fn plan_image(offered: Option<Result<WantedImage, NoImage>>, root_of_a: &str) -> Plan {
    let (world, now) = (world(), OffsetDateTime::now_utc());
    let mut survey = survey(&world, &["a", "aged"]);
    let (Some(Ok(found)), Nodes::Listed(nodes)) =
        (survey.pools.get_mut("workers"), &mut survey.nodes)
    else {
        unreachable!()
    };
    let server = NodeState {
        name: "cp-1".into(),
        kubelet: "1.34".parse().ok(),
        ..NodeState::default()
    };
    nodes.insert("cp-1".into(), server);
    found.releases.values_mut().next().unwrap().release.image = Some(Image {
        manifest: Manifest {
            id: image("old", "").id,
            root_size: 1,
            uki: Blob::of(b""),
        },
        kubernetes: Some("1.33.1".into()),
        catalog: Blob::of(b""),
        packs: Vec::new(),
    });
    for (node, root) in found.nodes.values_mut().zip([root_of_a, "old"]) {
        (node.agent.root_hash, node.agent.has_slots) = (Some(root.into()), node.name == "a");
    }
    let mut goals = goal(&world);
    goals[0].image = ImageGoal::new(offered, found);
    let mut plan = Plan::default();
    (plan.add_pools(&goals, &survey, &Selection::default(), now)).unwrap();
    plan.check_pools_skew(&world.cluster, &goals, &survey);
    plan
}

#[test]
fn a_new_image_drains_and_reboots_the_nodes_whose_agent_can_take_it() {
    assert!(!plan_image(Some(Ok(image("old", "1.33.1"))), "old").has_changes());
    let plan = plan_image(Some(Ok(image("new", "1.34.2"))), "old");
    let hosts = Vec::from_iter(plan.hosts.iter().map(|it| (it.action, it.drains)));
    assert_eq!(hosts, [(Action::Reboot, true), (Action::Write, false)]);
    assert_eq!(plan.hosts[0].causes, ["image/node old → new"]);
    assert_eq!(plan.pools[0].causes, ["give new nodes image/node new"]);
    let warning = &plan.warnings[0];
    assert!(warning.contains("for aged,") && warning.contains("lock --update agent"));
}

#[test]
fn an_image_that_a_pool_cannot_have_is_refused_or_left_out() {
    let early = plan_image(Some(Ok(image("new", "1.35.0"))), "old");
    assert!(
        early.pools[0]
            .refusal
            .as_ref()
            .unwrap()
            .contains("newer than the control plane")
    );
    let large = plan_image(Some(Err(NoImage::TooLarge("too large".into()))), "old");
    assert_eq!(large.pools[0].refusal.as_deref(), Some("too large"));
    let absent = plan_image(Some(Err(NoImage::Unavailable("no network".into()))), "old");
    assert!(!absent.has_changes() && absent.warnings[0].contains("no network"));
    // A run for configs alone must reboot nothing.
    let midway = plan_image(None, "new");
    assert!(
        midway.hosts[0]
            .refusal
            .as_ref()
            .unwrap()
            .contains("finish that update")
    );
}
