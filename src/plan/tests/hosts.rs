//! What a plan says of listed hosts.

use kbuild_agent::Failure;

use super::*;

#[test]
fn an_unchanged_meaning_needs_nothing() {
    let old = World::new(SPEC);
    let new = old.edited(
        "\"hello\\n\" }",
        "\"hello\\n\", mode = \"0644\" } # the default",
    );
    let plan = new.plan_over(&old);
    assert_eq!(actions(&plan), ["none"; 3]);
    assert!(!plan.has_changes() && plan.warnings.is_empty());
}

#[test]
fn hosts_with_the_same_changes_are_shown_once() {
    let old = World::new(PLAIN).with("sysctls = { \"vm.swappiness\" = 10 }");
    let new = old.edited("= 10", "= 1").edited("hello", "welcome");
    let expected = r#"a, b (pool web): restart
  systemd-sysctl restarts: pools.web.sysctls."vm.swappiness" 10 → 1
  change /etc/motd (content): pools.web.files."/etc/motd"
    --- /etc/motd
    +++ /etc/motd
    @@ -1 +1 @@
    -hello
    +welcome
    --- /etc/sysctl.d/90-kbuild.conf
    +++ /etc/sysctl.d/90-kbuild.conf
    @@ -1 +1 @@
    -vm.swappiness = 10
    +vm.swappiness = 1
Hosts: 2 to change."#;
    assert_eq!(text(&new.plan_over(&old)), expected);
}

#[test]
fn a_plan_stays_short_when_every_host_differs() {
    let lines = |count: u32| {
        let host = |n| format!("h{n} = \"{}\"", std::net::Ipv4Addr::from(0x0a00_0001 + n));
        let hosts = Vec::from_iter((0..count).map(host)).join(", ");
        let old = World::new(PLAIN).edited("a = \"192.0.2.1\", b = \"192.0.2.2\"", &hosts);
        let new = old.edited("hello", "welcome");
        let mut survey = new.survey(Some(&old));
        for n in 0..count {
            let changes = &mut reached(&mut survey, &format!("h{n}")).1.changes;
            changes.push(drift(&format!("/etc/own-{n}"), ""));
        }
        let plan = new.plan(&survey);
        assert_holds(&text(&plan), &["+welcome", "see them with --host or -v"]);
        assert_holds(&plan.describe("", true), &["/etc/own-99 "]);
        text(&plan).lines().count()
    };
    assert_eq!(lines(100), lines(1000));
}

#[test]
fn drift_is_named_and_what_a_host_says_cannot_steer_the_terminal() {
    let world = World::new(PLAIN);
    let mut survey = world.survey(Some(&world));
    reached(&mut survey, "b").1.changes = vec![drift("/etc/motd", "\x1b[2Jmine\n")];
    let plan = world.plan(&survey);
    assert_eq!(actions(&plan), ["none", "write"]);
    assert_eq!(
        plan.hosts[1].causes,
        ["change /etc/motd (content): drift on the host"]
    );
    assert_holds(&text(&plan), &["- [2Jmine", "+hello"]);
}

#[test]
fn a_silent_host_is_unreachable_and_a_foreign_report_is_an_error() {
    let world = World::new(PLAIN);
    let mut survey = world.survey(Some(&world));
    survey.hosts.pop_first();
    reached(&mut survey, "b").1.config = Digest::of(b"other");
    let plan = world.plan(&survey);
    assert_eq!(actions(&plan), ["unreachable", "write"]);
    assert!(plan.hosts.iter().all(|host| host.error.is_some()));
}

#[test]
fn a_stale_checkout_and_an_earlier_failure_are_said() {
    let old = World::new(PLAIN);
    let new = old.edited("hello", "welcome");
    let mut survey = new.survey(Some(&old));
    survey.checkout.missing_commits.insert("abc123".into());
    let origin = &mut reached(&mut survey, "a").0.current.as_mut().unwrap().origin;
    (origin.commit, origin.applied_by) = (Some("abc123".into()), Some("ann@desk".into()));
    let report = reached(&mut survey, "b").1;
    report.failed_before = Some(Failure {
        config: report.config,
        host_config: None,
        at: 0,
        why: "sshd failed".into(),
    });
    let said = [
        "only on a:\n    refused without --force: this checkout lacks commit abc123, which ann@desk",
        "only on b:\n    not applied again without --retry, since this config failed here: sshd failed",
    ];
    assert_holds(&text(&new.plan(&survey)), &said);
}

#[test]
fn another_ca_or_none_makes_a_checkout_stale() {
    let origin = |ca: Option<&str>| Origin {
        ca: ca.map(Into::into),
        commit: Some("known".into()),
        ..Origin::default()
    };
    let checkout = |ca: Option<&str>| Checkout {
        ca: ca.map(Into::into),
        ..Checkout::default()
    };
    assert_eq!(checkout(Some("a")).staleness(&origin(Some("a"))), None);
    assert_eq!(checkout(Some("a")).staleness(&origin(None)), None);
    for (ours, word) in [(Some("b"), "another CA"), (None, "no CA")] {
        assert_holds(
            &checkout(ours).staleness(&origin(Some("a"))).unwrap(),
            &[word],
        );
    }
}

#[test]
fn a_secret_is_named_and_never_shown() {
    let unset = World::new(PLAIN).with("files.\"/etc/db\" = { secret = \"db\" }");
    let plan = unset.plan(&unset.survey(None));
    assert_holds(&text(&plan), &["secret db: not set yet"]);
    assert_holds(&plan.warnings.concat(), &["kbuild secret set db"]);

    let old = unset.with_secret("db", "hunter2");
    let plan = old.with_secret("db", "hunter3").plan_over(&old);
    assert_eq!(
        plan.hosts[0].causes,
        ["change /etc/db (content): secret db has a new value"]
    );
    assert!(!serde_json::to_string(&plan).unwrap().contains("hunter"));
}

#[test]
fn text_that_may_be_secret_gets_no_diff() {
    let base = World::new(PLAIN).with_secret("db", "hunter2");
    let hidden = base.with("files.\"/etc/db\" = { text = \"hunter2\", mode = \"0600\" }");
    let open = base.with("files.\"/etc/db\" = { text = \"password hunter2\" }");
    let spliced =
        base.with(r#"files."/etc/db" = { template = true, text = "password {{ secret('db') }}" }"#);
    for plan in [
        hidden.plan_over(&base),
        base.plan_over(&hidden),
        spliced.plan_over(&open),
    ] {
        assert_eq!(actions(&plan), ["write"; 2]);
        assert!(!serde_json::to_string(&plan).unwrap().contains("hunter"));
    }
    assert_holds(&text(&spliced.plan_over(&base)), &["+password (secret db)"]);
}

#[test]
fn only_a_node_that_may_run_pods_is_drained() {
    let old = World::new(SPEC);
    let new = old.with("files.\"/etc/big\" = { text = \"x\", drain = true }");
    let drains = |plan: Plan| Vec::from_iter(plan.hosts.iter().map(|host| host.drains));
    assert_holds(
        &text(&new.plan_over(&old)),
        &["w-1, w-2 (pool workers): write, with a drain"],
    );
    assert_eq!(drains(new.plan_over(&old)), [false, true, true]);
    assert_eq!(drains(new.plan(&new.survey(None))), [false; 3]);
}

#[test]
fn nodes_and_etcd_members_that_left_the_spec_are_named() {
    let old = World::new(SPEC);
    let new = old.edited(", w-2 = \"192.0.2.22\"", "");
    let mut survey = new.survey(Some(&old));
    let member = |name: &str| EtcdMember { name: name.into() };
    survey.etcd_members = vec![member("cp-1"), member("cp-2"), member("")];
    let plan = new.plan(&survey);
    assert_eq!(plan.removed.len(), 2);
    assert!(!plan.has_changes());
    let said = [
        "Node w-2 has left the spec",
        "kubectl delete node w-2",
        "etcd member cp-2 has left the spec",
        "kbuild ssh cp-1 -- etcdctl",
    ];
    assert_holds(&text(&plan), &said);
}

#[test]
fn a_plan_says_when_it_could_not_see_the_nodes() {
    let world = World::new(SPEC);
    let mut survey = world.survey(Some(&world));
    survey.nodes = Nodes::Unknown("refused".into());
    assert_holds(
        &world.plan(&survey).warnings.concat(),
        &["not compared", "refused"],
    );
    survey.nodes = Nodes::Listed(Default::default());
    assert_holds(
        &world.plan(&survey).warnings.concat(),
        &["registered for cp-1, w-1, w-2"],
    );
}

#[test]
fn a_selection_narrows_and_refuses_what_selects_nothing() {
    let cluster = World::new(SPEC).cluster;
    let select = |pools: &[&str], hosts: &[&str]| {
        let selection = Selection {
            pools: pools.iter().map(ToString::to_string).collect(),
            hosts: hosts.iter().map(ToString::to_string).collect(),
        };
        let hosts = selection.hosts(&cluster).into_iter();
        let names = Vec::from_iter(hosts.map(|(_, host)| host.name.as_str())).join(" ");
        (selection.check(&[&cluster])).map_or_else(|error| error.to_string(), |()| names)
    };
    assert_eq!(select(&[], &[]), "cp-1 w-1 w-2");
    assert_eq!(select(&["workers"], &[]), "w-1 w-2");
    assert_eq!(select(&["workers"], &["w-2"]), "w-2");
    assert_holds(&select(&["worker"], &[]), &["did you mean \"workers\"?"]);
    assert_holds(&select(&[], &["cp1"]), &["did you mean \"cp-1\"?"]);
    assert_holds(
        &select(&["workers"], &["cp-1"]),
        &["cp-1 is not in pool workers"],
    );
}

#[test]
fn a_host_is_given_time_for_its_slowest_check_and_for_going_back() {
    let time = |world: World| world.goals()[0].time_to_settle().as_secs();
    let plain = World::new(PLAIN);
    let checks = "checks.a = { command = ['true'], timeout = '1h' }\nchecks.b.command = ['true']";
    assert_eq!(time(plain.with(checks)), time(plain) + 2 * 3600);
}

#[test]
fn a_key_that_leaves_the_spec_is_said_to_stay_on_the_hosts() {
    let key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB";
    let none = World::new(PLAIN);
    let with = |comment| none.with(&format!("[ssh]\nauthorized_keys = ['{key} {comment}']"));
    let warned = |new: &World, old: &World| new.plan_over(old).warnings.concat();
    assert_holds(
        &warned(&none, &with("laptop")),
        &["may still log in to a, b"],
    );
    assert_eq!(warned(&with("laptop"), &none), "");
    assert_eq!(warned(&with("desk"), &with("laptop")), "");
    let anothers = none.with("files.'/home/ann/.ssh/authorized_keys'.text = ''");
    assert_holds(&warned(&anothers, &with("laptop")), &["may still log in"]);
    let managed = none.with("files.'/root/.ssh/authorized_keys'.text = ''");
    assert_eq!(warned(&managed, &with("laptop")), "");
}

#[test]
fn a_quoted_log_keeps_its_lines_and_a_long_list_is_counted_afterwards() {
    let old = World::new(PLAIN);
    let files = String::from_iter((0..30).map(|n| format!("files.'/etc/f{n}'.text = ''\n")));
    let mut plan = old.with(&files).plan_over(&old);
    plan.hosts[0].failed_before = Some("x.service failed\nbad \x1b[2Jflag\n".into());
    let text = plan.describe("to change", false);
    assert_holds(
        &text,
        &["/etc/f29", "x.service failed\n", "| bad  [2Jflag\n"],
    );
    plan.hosts[0].causes.push("caution: mind the tokens".into());
    plan.hosts.iter_mut().for_each(HostPlan::abridge);
    let text = plan.describe("changed", false);
    assert_holds(&text, &["30 changes", "caution: mind the tokens"]);
    assert!(!text.contains("/etc/f"), "{text}");
}
