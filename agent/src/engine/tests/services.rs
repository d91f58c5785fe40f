//! Units, checks, users, and going back.

use super::machine::Machine;
use super::*;
use crate::Outcome;
use crate::config::tests::layer;
use crate::config::{Check, Kind, Layer, Probe, SecretRef, Splice, User};

/// Enabled units, each with the file that it reads.
fn services(units: &[(&str, &str)]) -> Layer {
    let mut all = Layer::default();
    for (name, text) in units {
        let unit = format!("{name}.service");
        let (path, mut entry) = file(&format!("/etc/{name}"), text, 0o644);
        entry.effects.restart.insert(unit.parse().unwrap());
        let unit_file = file(&format!("/etc/systemd/system/{unit}"), "[Service]", 0o644);
        all.entries.extend([(path, entry), unit_file]);
        all.units.insert(unit.parse().unwrap(), UnitState::Enabled);
    }
    all
}

fn checked(text: &str) -> Layer {
    let mut layer = services(&[("app", text)]);
    let (probe, timeout_seconds) = (Probe::Command(vec!["well".into()]), 20);
    layer.checks.insert(
        "app".into(),
        Check {
            probe,
            timeout_seconds,
        },
    );
    layer
}

fn pushed() -> ApplyOptions {
    ApplyOptions {
        confirm_within: Some(Duration::from_secs(60)),
        ..ApplyOptions::default()
    }
}

#[track_caller]
fn why_back(report: Report) -> String {
    match report.outcome {
        Outcome::WentBack { why } => why,
        other => panic!("{other:?}"),
    }
}

#[test]
fn only_what_changed_is_restarted_and_in_order() {
    let (host, machine) = Machine::host();
    host.put(&services(&[("app", "1"), ("db", "1")]));
    assert_eq!(
        machine.told(),
        ["daemon-reload", "restart db", "restart app"]
    );
    let link = host.path("etc/systemd/system/multi-user.target.wants/db.service");
    assert_eq!(
        fs::read_link(&link).unwrap(),
        Path::new("/etc/systemd/system/db.service")
    );

    let second = services(&[("app", "2"), ("db", "1")]);
    assert_eq!(host.put(&second).units[0].paths, ["/etc/app"]);
    assert_eq!(machine.told(), ["restart app"]);

    machine.get().questions = 0;
    let (idle, writes) = faults::failing(0..0, || host.put(&second));
    assert!(idle.is_idle() && writes == 0 && machine.get().questions == 1);

    host.write("etc/db", "edited");
    machine.get().started.remove("app");
    let stopped = &host.node.status().unwrap().unit_drift[0];
    assert_eq!(stopped.to_string(), "start app.service: drift on the host");
    assert_eq!(host.put(&second).generation, Some(2));
    assert_eq!(machine.told(), ["restart db", "restart app"]);

    host.put(&services(&[("app", "2")]));
    assert_eq!(machine.told(), ["stop db", "daemon-reload"]);
    assert!(!link.is_symlink());
}

#[test]
fn a_unit_that_ran_before_kbuild_runs_after_it() {
    let (host, machine) = Machine::host();
    host.write(
        "usr/lib/systemd/system/ssh.service",
        "[Install]\nWantedBy=a.target\nAlias=sshd.service",
    );
    (machine.get().started).insert("ssh".into(), Default::default());
    let named = |state| Layer {
        units: [("ssh.service".parse().unwrap(), state)].into(),
        ..Layer::default()
    };
    let links = host.put(&named(UnitState::Enabled)).changes;
    assert_eq!(
        links[0].path,
        "/etc/systemd/system/a.target.wants/ssh.service"
    );
    assert_eq!(links[1].path, "/etc/systemd/system/sshd.service");
    host.put(&Layer::default());
    assert_eq!(machine.told(), ["daemon-reload"; 2]);

    host.put(&named(UnitState::Masked));
    assert!(machine.running().is_empty());
    host.put(&Layer::default());
    assert_eq!(machine.running(), ["ssh="]);
}

#[test]
fn a_failure_goes_back_says_why_and_is_not_retried_unasked() {
    for (text, why) in [
        ("bad", "app.service failed (exit-code 1)\nread bad"),
        ("loop", "app.service crashed\nread loop"),
        ("sick", "check app does not pass in 20 s: it is sick"),
    ] {
        let (host, machine) = Machine::host();
        host.put(&checked("1"));
        assert_eq!(why_back(host.put(&checked(text))), why);
        assert_eq!(machine.running(), ["app=1"]);
        let status = host.node.status().unwrap();
        assert_eq!(status.last_error.unwrap().why, why);
        assert!(status.drift.is_empty() && !status.was_interrupted);
        assert_eq!(status.health.len(), 2);

        let again = host.put_with(&checked(text), &ApplyOptions::default());
        assert!(again.unwrap_err().to_string().contains("--retry"));
        let retry = ApplyOptions {
            retry: true,
            ..pushed()
        };
        why_back(host.put_with(&checked(text), &retry).unwrap());
        assert_eq!(host.put(&checked("2")).generation, Some(4));
    }
}

#[test]
fn what_was_unwell_before_or_is_newly_checked_is_only_reported() {
    let (host, machine) = Machine::host();
    let report = host.put(&checked("sick"));
    assert_eq!(
        (report.outcome, &*report.unhealthy[0].name),
        (Outcome::Done, "check app")
    );
    machine.get().started.get_mut("app").unwrap().0 = "bad".into();
    let report = host.put(&services(&[("app", "bad too")]));
    assert_eq!((report.generation, report.unhealthy.len()), (Some(2), 1));
}

#[test]
fn a_journal_is_quoted_without_secrets() {
    let (host, _) = Machine::host();
    let mut layer = services(&[("app", "bad ")]);
    let secret = SecretRef {
        name: "user/key".into(),
        version: "1".into(),
    };
    if let Kind::File { secrets, .. } = &mut layer.entries.get_mut("/etc/app").unwrap().kind {
        secrets.push(Splice {
            at: 4,
            secret: secret.clone(),
        });
    }
    let secrets = [(secret, b"hunter2\nmore".to_vec())].into();
    let report = host.put_with(
        &layer,
        &ApplyOptions {
            secrets,
            ..pushed()
        },
    );
    assert!(why_back(report.unwrap()).ends_with("read bad ***\n***"));
    assert_eq!(
        fs::read_dir(host.path("var/lib/kbuild/objects"))
            .unwrap()
            .count(),
        0
    );
}

#[test]
fn a_push_lasts_only_if_it_is_confirmed() {
    let (host, machine) = Machine::host();
    let push = |text| host.put_with(&checked(text), &pushed()).unwrap();
    assert_eq!(push("1").outcome, Outcome::Pending { seconds: 60 });
    assert_eq!(host.node.status().unwrap().pending, Some(1));
    host.node.confirm(1).unwrap();
    host.node.confirm(1).unwrap();
    host.node.watch().unwrap();
    assert_eq!(machine.running(), ["app=1"]);

    // Neither a repeat nor a successor counts as a confirmation.
    push("2");
    assert_eq!(push("2").outcome, Outcome::Pending { seconds: 60 });
    push("3");
    host.node.watch().unwrap();
    assert_eq!(machine.running(), ["app=1"]);
    let late = host.node.confirm(3).unwrap_err().to_string();
    assert!(late.contains("not confirmed in time"), "{late}");

    push("4");
    machine.get().boots += 1;
    host.node.watch().unwrap();
    assert_eq!(machine.running(), ["app=1"]);
}

#[test]
fn boot_undoes_a_push_and_starts_units_without_waiting() {
    let (host, machine) = Machine::host();
    host.put(&checked("1"));
    host.put_with(&checked("2"), &pushed()).unwrap();
    fs::remove_dir_all(host.path("etc")).unwrap();
    *machine.get() = Default::default();
    assert_eq!(host.node.boot().unwrap().unwrap().generation, Some(1));
    assert_eq!(machine.told(), ["daemon-reload", "restart app"]);
    assert_eq!(machine.running(), ["app=1"]);
    assert!(!machine.get().has_waited);
}

#[test]
fn a_crash_at_any_step_ends_with_files_and_units_in_one_generation() {
    let old = services(&[("app", "1"), ("gone", "1")]);
    for (text, can_win) in [("2", true), ("bad", false)] {
        let mut new = services(&[("app", text), ("db", "2")]);
        new.users.insert("alice".parse().unwrap(), User::default());
        for step in 0.. {
            let (host, machine) = Machine::host();
            host.put(&old);
            let apply = || host.put_with(&new, &ApplyOptions::default());
            let (_, steps) = faults::failing(step..usize::MAX, apply);
            // Recovery crashes too, at a point that varies.
            let recover = || Run::begin(&host.node)?.recover();
            let _ = faults::failing(step * 7 % 40..usize::MAX, recover);
            host.node.watch().unwrap();

            let status = host.node.status().unwrap();
            let is_new = status.current.unwrap().number == 2;
            let expected = if is_new {
                ["app=2", "db=2"]
            } else {
                ["app=1", "gone=1"]
            };
            assert_eq!(machine.running(), expected, "at {step}");
            let users = fs::read_to_string(host.path("etc/passwd")).unwrap_or_default();
            assert_eq!(users.contains("alice"), is_new, "at {step}");
            assert!(
                status.drift.is_empty() && !status.was_interrupted,
                "at {step}"
            );
            if steps <= step {
                assert_eq!(is_new, can_win);
                break;
            }
        }
    }
}

#[test]
fn a_sysctl_that_leaves_is_set_back() {
    let (host, machine) = Machine::host();
    let set = |value: &str| machine.get().sysctls.insert("vm/x".into(), value.into());
    set("60");
    for value in ["1", "2"] {
        host.put(&layer([file(
            "/etc/sysctl.d/a.conf",
            &format!("vm.x = {value}"),
            0o644,
        )]));
        set(value);
    }
    host.put(&Layer::default());
    assert_eq!(machine.told(), ["vm/x=60"]);
}

#[test]
fn users_come_and_go_and_keep_their_numbers() {
    let (host, machine) = Machine::host();
    let with = |name: &str, user| Layer {
        users: [(name.parse().unwrap(), user)].into(),
        ..Layer::default()
    };
    assert!(!host.put(&with("alice", User::default())).was_interrupted);
    assert_eq!(machine.told(), ["add group alice", "add user alice"]);
    fs::remove_dir_all(host.path("etc")).unwrap();
    machine.get().boots += 1;
    host.node.boot().unwrap();
    assert!(host.read("etc/passwd").starts_with("alice:x:2000:"));
    assert_eq!(host.put(&Layer::default()).users, ["remove user alice"]);

    let theirs = ["bob:x:7:7::/bob:/bin/sh\n", "sudo:x:27:\n"];
    host.write("etc/passwd", theirs[0]);
    host.write("etc/group", theirs[1]);
    let bob = User {
        groups: ["sudo".parse().unwrap()].into(),
        shell: "/bin/zsh".parse().ok(),
        ..User::default()
    };
    assert_eq!(host.put(&with("bob", bob)).users.len(), 2);
    assert_eq!(host.read("etc/group"), "sudo:x:27:bob\n");
    host.put(&Layer::default());
    assert_eq!([host.read("etc/passwd"), host.read("etc/group")], theirs);
    let renumbered = with(
        "bob",
        User {
            uid: Some(8),
            ..User::default()
        },
    );
    assert!(host.put_with(&renumbered, &pushed()).is_err());
}

#[test]
fn without_systemd_files_are_done_and_the_rest_is_skipped() {
    let host = Host::new();
    let mut layer = checked("1");
    layer
        .users
        .insert("alice".parse().unwrap(), User::default());
    layer.entries.extend([owned("/home/alice/x", "", "alice")]);
    let skipped = [
        "check app",
        "restart app.service",
        "start app.service",
        "user alice",
    ];
    assert_eq!(host.put(&layer).skipped, skipped);
    assert!(host.put(&layer).is_idle());
}
