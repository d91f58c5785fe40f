use super::*;

const RESTART: Work = Work {
    impact: Impact::Disruptive,
    drains: false,
    restarts_etcd: false,
    relabels: false,
};
const DRAIN: Work = Work {
    drains: true,
    ..RESTART
};
const WRITE: Work = Work {
    impact: Impact::Quiet,
    ..RESTART
};
const IDLE: Work = Work {
    impact: Impact::None,
    ..RESTART
};

fn member(group: usize, condition: Condition, work: Work) -> Member {
    Member {
        group,
        is_etcd: false,
        condition,
        cordon: Cordon::None,
        is_pending: false,
        work: Some(work),
    }
}

fn serving(group: usize, work: Work) -> Member {
    member(group, Condition::Serving, work)
}

fn etcd(group: usize, condition: Condition) -> Member {
    let work = Work {
        restarts_etcd: true,
        ..RESTART
    };
    Member {
        is_etcd: true,
        ..member(group, condition, work)
    }
}

/// Runs in lockstep, and gives each round's commands. A step whose text is in `failing` fails once.
fn play(groups: &[(Stage, usize)], members: &[Member], failing: &[&str]) -> (String, Vec<Outcome>) {
    let group = |&(stage, max_unavailable)| Group {
        stage,
        max_unavailable,
        pulls: false,
    };
    let mut rollout = Rollout::new(groups.iter().map(group).collect(), members.into(), 2);
    let (mut rounds, mut failing) = (Vec::new(), failing.to_vec());
    let mut commands = rollout.start();
    while !commands.is_empty() {
        let mut round = Vec::new();
        for Command { member, step } in std::mem::take(&mut commands) {
            let why = format!("{step:?}{member}");
            round.push(why.clone());
            let failure = failing.iter().position(|text| *text == why);
            commands.extend(rollout.handle(match failure.map(|at| failing.remove(at)) {
                Some(_) => Event::Failed { member, why },
                None => Event::Done { member },
            }));
        }
        rounds.push(round.join("+").replace("AwaitHealth", "Wait"));
        commands.extend(rollout.start());
    }
    (rounds.join(" "), rollout.outcomes().into())
}

#[test]
fn stages_go_in_order_and_each_pool_has_a_canary() {
    let groups = [
        (Stage::Others, 1),
        (Stage::Workers, 2),
        (Stage::ControlPlane, 1),
    ];
    let members = [0, 1, 1, 1, 2].map(|group| serving(group, RESTART));
    let (script, outcomes) = play(&groups, &members, &[]);
    assert_eq!(
        script,
        "Apply4 Wait4 Apply1 Wait1 Apply2+Apply3 Wait2+Wait3 Apply0 Wait0"
    );
    assert_eq!(outcomes, vec![Outcome::Done; 5]);
}

#[test]
fn workers_that_go_ahead_are_not_overtaken() {
    let groups = [(Stage::ControlPlane, 1), (Stage::WorkersAhead, 1)];
    let members = [0, 1].map(|group| serving(group, RESTART));
    assert_eq!(play(&groups, &members, &[]).0, "Apply1 Wait1 Apply0 Wait0");
    let full = [&members[..], &[member(1, Condition::Unreachable, IDLE)]].concat();
    assert_eq!(play(&groups, &full, &[]).0, "");
}

#[test]
fn a_new_etcd_starts_together_and_nothing_is_awaited_before_the_workers() {
    let groups = [
        (Stage::ControlPlane, 1),
        (Stage::ControlPlane, 1),
        (Stage::Workers, 1),
    ];
    let [a, b, c] = [0, 0, 1].map(|group| etcd(group, Condition::New));
    let worker = member(
        2,
        Condition::New,
        Work {
            relabels: true,
            ..RESTART
        },
    );
    let (script, _) = play(&groups, &[a, b, c, worker], &[]);
    assert_eq!(
        script,
        "Apply0+Apply1+Apply2 Apply3 Relabel3 Wait0+Wait1+Wait2 Wait3"
    );
}

#[test]
fn etcd_members_go_singly_and_are_counted_again_after_a_drain() {
    let mut members = [etcd(0, Condition::Serving); 3];
    members[0].work = Some(Work {
        restarts_etcd: true,
        ..DRAIN
    });
    members[2].work = Some(RESTART);
    let (script, _) = play(&[(Stage::ControlPlane, 3)], &members, &[]);
    let first = "CountQuorum0 Cordon0 Drain0 CountQuorum0 Apply0 Wait0 Uncordon0";
    assert_eq!(
        script,
        format!("{first} CountQuorum1 Apply1 Wait1 Apply2 Wait2")
    );
}

#[test]
fn the_quorum_rule_for_each_size() {
    for (members, healthy_others, is_healthy, allows) in [
        (1, 0, true, true),
        (2, 1, true, true),
        (2, 0, true, false),
        (3, 2, true, true),
        (3, 1, true, false),
        (3, 2, false, true),
        (3, 1, false, false),
        (3, 0, false, true),
        (4, 2, true, false),
        (5, 3, true, true),
    ] {
        let quorum = Quorum {
            members,
            healthy_others,
            is_healthy,
        };
        assert_eq!(quorum.allows_restart().is_ok(), allows, "{quorum:?}");
    }
}

#[test]
fn a_failure_stops_what_has_not_started_and_puts_its_host_back() {
    let play = |failing| play(&[(Stage::Workers, 2)], &[serving(0, DRAIN); 4], failing);
    assert_eq!(play(&["Drain0"]).0, "Cordon0 Drain0 Uncordon0");
    let changed = "Cordon0 Drain0 Apply0 Wait0";
    assert_eq!(play(&["Apply0"]).0, format!("{changed} Uncordon0"));
    assert_eq!(
        play(&["AwaitHealth0"]).0,
        format!("{changed} Revert0 Wait0 Uncordon0")
    );
    assert_eq!(
        play(&["AwaitHealth0"; 2]).0,
        format!("{changed} Revert0 Wait0")
    );
    let failed = Outcome::Failed("Drain1".into());
    assert_eq!(
        play(&["Drain1"]).1,
        [Outcome::Done, failed, Outcome::Done, Outcome::Waiting]
    );
}

#[test]
fn what_was_left_midway_goes_first_and_a_persons_cordon_stays() {
    let members = [
        Member {
            cordon: Cordon::Theirs,
            ..serving(0, DRAIN)
        },
        Member {
            cordon: Cordon::Ours,
            ..serving(0, IDLE)
        },
        Member {
            is_pending: true,
            ..serving(0, IDLE)
        },
    ];
    let (script, _) = play(&[(Stage::Workers, 1)], &members, &[]);
    assert_eq!(script, "Wait1 Uncordon1 Apply2 Wait2 Drain0 Apply0 Wait0");
}

#[test]
fn an_unreachable_host_uses_up_room_that_only_disruptive_changes_need() {
    let members = [
        member(0, Condition::Unreachable, IDLE),
        serving(0, RESTART),
        serving(0, WRITE),
        serving(1, RESTART),
    ];
    let play = |stage, limit| play(&[(stage, limit), (Stage::Workers, 1)], &members, &[]);
    let (script, outcomes) = play(Stage::Workers, 1);
    assert_eq!(script, "Apply2 Wait2 Apply3 Wait3");
    assert_eq!(
        outcomes[..2],
        [Outcome::Unreachable, Outcome::NoRoom { out: vec![0] }]
    );
    assert_eq!(play(Stage::Workers, 2).1[1], Outcome::Done);
    assert_eq!(play(Stage::ControlPlane, 1).1[3], Outcome::Waiting);
}

#[test]
fn hosts_that_are_down_are_mended_first_or_waited_for() {
    let down = |work| member(0, Condition::Down, work);
    let play = |members: &[Member], failing| play(&[(Stage::Workers, 1)], members, failing);
    let mended = play(&[serving(0, RESTART), down(RESTART), down(RESTART)], &[]);
    assert_eq!(mended.0, "Apply1 Apply2 Wait1+Wait2 Apply0 Wait0");
    let lagging = [serving(0, RESTART), down(IDLE)];
    assert_eq!(play(&lagging, &[]).0, "Wait1 Apply0 Wait0");
    assert_eq!(
        play(&lagging, &["AwaitHealth1"]).1[0],
        Outcome::NoRoom { out: vec![1] }
    );
}

#[test]
fn a_host_that_was_down_and_gets_no_change_stops_nothing() {
    let unregistered = member(
        0,
        Condition::Down,
        Work {
            relabels: true,
            ..IDLE
        },
    );
    let (_, outcomes) = play(
        &[(Stage::Workers, 1)],
        &[unregistered, serving(0, WRITE)],
        &["Relabel0"],
    );
    assert_eq!(
        outcomes,
        [Outcome::Failed("Relabel0".into()), Outcome::Done]
    );
}

#[test]
fn a_plain_hosts_first_restart_has_a_canary() {
    let members = [member(0, Condition::New, RESTART); 3];
    let (script, _) = play(&[(Stage::Others, 1)], &members, &[]);
    assert_eq!(script, "Apply0 Wait0 Apply1 Wait1 Apply2 Wait2");
}

#[test]
fn a_canary_that_is_gone_proves_nothing_and_frees_its_room() {
    let group = Group {
        stage: Stage::Workers,
        max_unavailable: 3,
        pulls: true,
    };
    let mut rollout = Rollout::new(vec![group], vec![serving(0, RESTART); 6], 1);
    let started =
        |rollout: &mut Rollout| Vec::from_iter(rollout.start().iter().map(|one| one.member));
    assert_eq!(started(&mut rollout), [0]);
    assert_eq!(rollout.handle(Event::Gone { member: 0 }), None);
    assert_eq!(started(&mut rollout), [1]);
    while rollout.handle(Event::Done { member: 1 }).is_some() {}
    assert_eq!(started(&mut rollout), [2, 3, 4]);
    assert_eq!(rollout.outcomes()[..2], [Outcome::Gone, Outcome::Done]);
}
