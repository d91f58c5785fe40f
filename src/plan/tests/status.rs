//! When a host counts as converged.

use kbuild_agent::Health;
use time::Duration;

use super::*;
use crate::plan::status::{HostStatus, Readiness, View};

const NOW: OffsetDateTime = OffsetDateTime::UNIX_EPOCH;

fn worker(world: &World, survey: &Survey, earlier: Option<&Survey>) -> HostStatus {
    let view = View {
        cluster: &world.cluster,
        survey,
        earlier,
        now: NOW,
    };
    view.status(&world.goals()[1])
}

#[test]
fn every_shortfall_keeps_a_host_from_being_converged() {
    let world = World::new(SPEC);
    let good = world.survey(Some(&world));
    assert!(worker(&world, &good, None).converged);

    type Spoil = fn(&mut Survey);
    let cases: [(Spoil, &str); 11] = [
        (|s| s.hosts.clear(), "no answer"),
        (
            |s| reached(s, "w-1").0.current = None,
            "no config has been applied",
        ),
        (|s| reached(s, "w-1").0.pending = Some(1), "not confirmed"),
        (|s| reached(s, "w-1").0.was_interrupted = true, "cut short"),
        (
            |s| reached(s, "w-1").0.drift = vec![drift("/etc/motd", "")],
            "drift: /etc/motd",
        ),
        (
            |s| {
                let (name, problem) = ("kubelet.service".into(), Some("has failed".into()));
                reached(s, "w-1").0.health = vec![Health { name, problem }];
            },
            "kubelet.service has failed",
        ),
        (|s| node(s, "w-1").is_ready = false, "not Ready"),
        (
            |s| node(s, "w-1").heartbeat = Some(NOW - Duration::minutes(1)),
            "lease",
        ),
        (|s| node(s, "w-1").taints.clear(), "labels or taints"),
        (
            |s| s.nodes = Nodes::Listed(Default::default()),
            "has not registered",
        ),
        (
            |s| s.nodes = Nodes::Unknown("refused".into()),
            "no API server answers",
        ),
    ];
    for (spoil, said) in cases {
        let mut survey = good.clone();
        spoil(&mut survey);
        let status = worker(&world, &survey, None);
        assert!(!status.converged, "{said}");
        assert_holds(&status.waiting_for.concat(), &[said]);
    }

    let new = world.edited("hello", "welcome");
    let status = worker(&new, &new.survey(Some(&world)), None);
    assert_eq!(status.waiting_for, ["it holds another config"]);
    assert_ne!(status.actual, Some(status.wanted));
}

#[test]
fn a_lease_that_moves_is_fresh_whatever_the_clocks_say() {
    let world = World::new(SPEC);
    let at = |minutes| {
        let mut survey = world.survey(Some(&world));
        node(&mut survey, "w-1").heartbeat = Some(NOW + Duration::minutes(minutes));
        survey
    };
    assert_eq!(
        worker(&world, &at(60), Some(&at(60))).node,
        Some(Readiness::Silent)
    );
    assert!(worker(&world, &at(61), Some(&at(60))).converged);
}

#[test]
fn with_the_users_own_pod_network_nothing_waits_for_ready() {
    let mut world = World::new(SPEC);
    world
        .cluster
        .kubernetes
        .as_mut()
        .unwrap()
        .options
        .pod_network = false;
    let mut survey = world.survey(Some(&world));
    node(&mut survey, "w-1").is_ready = false;
    let ends = [("a".into(), 9), ("b".into(), 5)];
    reached(&mut survey, "w-1").0.certificates = ends.into();
    let status = worker(&world, &survey, None);
    assert!(status.converged);
    assert_eq!(status.node, Some(Readiness::NotReady));
    assert_eq!(status.certificate.unwrap().name, "b");
}

#[test]
fn a_node_that_a_rollout_left_cordoned_has_not_converged() {
    let world = World::new(SPEC);
    let mut survey = world.survey(Some(&world));
    let Nodes::Listed(nodes) = &mut survey.nodes else {
        panic!("no Nodes");
    };
    let annotations = &mut nodes.get_mut("w-1").unwrap().annotations;
    annotations.insert(NodeState::CORDONED.into(), "true".into());
    assert!(worker(&world, &survey, None).waiting_for[0].contains("cordoned"));
}

#[test]
fn a_worker_with_no_image_waits_for_no_node() {
    let world = World::new(&SPEC.replace("\"worker\"\nimage = \"node\"", "\"worker\""));
    let mut survey = world.survey(Some(&world));
    survey.nodes = Nodes::NoApi;
    assert!(worker(&world, &survey, None).converged);
}
