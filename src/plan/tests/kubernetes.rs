//! What a change to a component or a certificate restarts.

use super::*;

#[test]
fn a_components_flag_restarts_it_in_that_pool_alone() {
    let old = World::new(SPEC);
    let plan = old.with("kubelet.max-pods = 200").plan_over(&old);
    assert_eq!(actions(&plan), ["none", "restart", "restart"]);
    let worker = &plan.hosts[1];
    assert_eq!(
        worker.causes,
        ["kubelet restarts: pools.workers.kubelet.max-pods 110 → 200"]
    );
    assert_eq!(
        (&worker.restarts[..], worker.drains),
        (&["kubelet.service".into()][..], false)
    );

    let flag = "role = \"control-plane\"\napiserver.max-requests-inflight = 800";
    let plan = old.edited("role = \"control-plane\"", flag).against(&old);
    assert_eq!(actions(&plan), ["restart", "none", "none"]);
    assert_holds(
        &text(&plan),
        &["pools.control.apiserver.max-requests-inflight (unset) → 800"],
    );
}

#[test]
fn certificates_show_with_their_reason_and_are_not_issued() {
    let new = World::new(SPEC);
    let survey = new.survey(None);
    let first = new.plan(&survey);
    let said = [
        "cert/ca: not issued yet",
        "this host's cert/kubelet-client: not issued yet",
    ];
    assert_holds(&text(&first), &said);
    assert!(text(&first).contains("+hello") && !text(&first).contains("ExecStart"));
    assert!(new.goals().iter().all(|goal| goal.awaits_issuing()) && first.warnings.is_empty());
    assert_eq!(new.dir.path().read_dir().unwrap().count(), 0);

    // A first plan can be saved and checked, as long as nothing is issued in between.
    let file = PlanFile::new(&new.cluster, &Selection::default(), &new.goals(), &first).unwrap();
    let check = |world: &World| {
        file.check(
            &world.cluster,
            &world.goals(),
            &world.plan(&world.survey(None)),
        )
    };
    check(&new.with("")).unwrap();
    let old = new.issued();
    assert!(check(&old).is_err() && !old.goals().iter().any(|goal| goal.awaits_issuing()));

    let named = old.edited("[images", "extra_names = [\"192.0.2.40\"]\n[images");
    let plan = named.plan_over(&old);
    assert_eq!(actions(&plan), ["restart", "none", "none"]);
    let cause = "kube-apiserver restarts: this host's cert/apiserver";
    assert_eq!(
        plan.hosts[0].causes,
        [format!("{cause}: names changed: 192.0.2.40 added")]
    );
    assert!(plan.hosts[0].diffs.is_empty());
    let plan = named.issued().plan_over(&old);
    assert_eq!(plan.hosts[0].causes, [format!("{cause} was issued anew")]);
}

#[test]
fn a_new_issuer_minds_the_tokens_of_running_servers() {
    let two = "cp-1 = \"192.0.2.10\", cp-2 = \"192.0.2.11\"";
    let base = World::new(SPEC).edited("cp-1 = \"192.0.2.10\"", two);
    let with = |keys: &str| base.with(&format!("[kubernetes.service_accounts]\n{keys}"));
    let (staged, own) = (
        with("accepted_issuers = ['https://new']"),
        with("issuer = 'https://new'"),
    );
    let warns = |plan: Plan| plan.warnings.concat().contains("refuse the new tokens");
    assert!(warns(own.plan_over(&base)));
    assert!(!warns(staged.plan_over(&base)) && !warns(own.plan_over(&staged)));

    let by_flag = base.with("[roles.control-plane.apiserver]\nservice-account-issuer = 'old'");
    let refusal = |plan: Plan| plan.hosts[0].stale.clone();
    assert_holds(&refusal(own.plan_over(&by_flag)).unwrap(), &["issuer old,"]);
    let kept = with("issuer = 'https://new'\naccepted_issuers = ['old']");
    assert_eq!(refusal(kept.plan_over(&by_flag)), None);
    assert_eq!(refusal(by_flag.plan_over(&base)), None);
}

#[test]
fn moving_etcds_data_is_refused_but_a_new_member_may_keep_it_anywhere() {
    let base = World::new(SPEC);
    let with = |flag: &str| base.with(&format!("[roles.control-plane.etcd]\n{flag}"));
    let refusal = |plan: Plan| plan.hosts[0].stale.clone();
    for flag in ["data-dir", "wal-dir"] {
        let moved = with(&format!("{flag} = '/var/fast'"));
        assert_holds(
            &refusal(moved.plan_over(&base)).unwrap(),
            &[flag, "to /var/fast"],
        );
        assert_holds(
            &refusal(base.plan_over(&moved)).unwrap(),
            &["from /var/fast"],
        );
        assert_eq!(
            refusal(moved.with("snapshot-count = 5").plan_over(&moved)),
            None
        );
    }
    let spelt_out = with(&format!(
        "data-dir = '{}'\nsnapshot-count = 5",
        crate::kubernetes::ETCD_DATA
    ));
    assert_eq!(refusal(spelt_out.plan_over(&base)), None);
}
