//! What files alone cannot do, as lines of shell.
//!
//! cloud-init joins them into one script that goes on after a failure, so each ends that script
//! itself: a machine with half its config must not join.

use std::collections::{BTreeMap, BTreeSet};

use super::{STAGING, is_rewritten};
use crate::cluster::{Content, User};
use crate::node::{Bundle, Entry, UnitState};

/// As long as the agent gives a unit to start.
const SECONDS_TO_START: &str = "300";
/// These are run once at boot, or not at all if they had nothing to do then.
const KERNEL_UNITS: [&str; 2] = ["systemd-modules-load.service", "systemd-sysctl.service"];

/// kubeadm may need the config, so it waits for that. The agent's unit may have started under an
/// earlier host name, or not at all: the Docker provider writes its files only after the boot.
pub fn to_pull() -> Vec<String> {
    vec![
        "until kbuild-agent pull --once; do sleep 5; done".to_owned(),
        must(&["systemctl", "restart", "kbuild-pull.service"]),
    ]
}

/// `staged` says where each file waits that is not in its place.
pub fn to_set_up(bundle: &Bundle, staged: &BTreeMap<&str, String>) -> Vec<String> {
    let mut all = accounts(&bundle.users);
    for (path, entry) in &bundle.entries {
        match (&entry.content, staged.get(path.as_str())) {
            (Content::File(_), None) => {}
            (Content::File(_), Some(waiting)) => all.push(install("-DT", entry, &[waiting, path])),
            (Content::Directory, _) => all.push(install("-d", entry, &[path])),
            (Content::Link(target), _) => {
                let parent = &path[..path.rfind('/').unwrap_or(0).max(1)];
                all.push(must(&["mkdir", "-p", parent]));
                all.push(must(&["ln", "-sfT", "--", target, path]));
            }
        }
    }
    all.extend((!staged.is_empty()).then(|| must(&["rm", "-r", STAGING])));
    all.extend(units(bundle));
    all
}

fn install(how: &str, entry: &Entry, paths: &[&str]) -> String {
    let (mode, owner) = (entry.mode.to_string(), &entry.owner);
    let options: [&str; 8] = [
        "install",
        how,
        "-m",
        &mode,
        "-o",
        &owner.user,
        "-g",
        &owner.group,
    ];
    must(&[&options, paths].concat())
}

/// As the agent makes them. Fixed numbers are claimed before free ones are handed out.
fn accounts(users: &BTreeMap<String, User>) -> Vec<String> {
    let mut users = Vec::from_iter(users);
    users.sort_by_key(|(_, user)| user.uid.is_none());
    let (mut made, mut changed) = (Vec::new(), Vec::new());
    for (name, user) in users {
        let (uid, name) = (user.uid.map(|uid| uid.to_string()), name.as_str());
        let (home, shell) = (user.home.as_deref(), user.shell.as_deref());
        let system = Vec::from_iter(user.system.then_some("--system"));
        let group = [
            vec!["groupadd", "--force"],
            option("--gid", uid.as_deref()),
            system.clone(),
            vec![name],
        ];
        made.push(must(&group.concat()));
        let usual_shell = if user.system {
            "/usr/sbin/nologin"
        } else {
            "/bin/bash"
        };
        let add = [
            vec![
                "useradd",
                "--gid",
                name,
                "--shell",
                shell.unwrap_or(usual_shell),
            ],
            option("--uid", uid.as_deref()),
            option("--home-dir", home.or(user.system.then_some("/nonexistent"))),
            // No password, but not locked, which would make sshd refuse keys too.
            option("--password", (!user.system).then_some("*")),
            Vec::from_iter((home.is_some() || !user.system).then_some("--create-home")),
            system,
            vec![name],
        ];
        let is_there = line(&["getent", "passwd", name]);
        made.push(format!("{is_there} || {}", must(&add.concat())));

        let mut options = [option("--home", home), option("--shell", shell)].concat();
        let groups = Vec::from_iter(user.groups.iter().map(|group| group.as_str()));
        let make = |group: &&str| must(&["groupadd", "--force", "--system", group]);
        changed.extend(groups.iter().map(make));
        let groups = groups.join(",");
        if !groups.is_empty() {
            options.extend(["--append", "--groups", &groups]);
        }
        if !options.is_empty() {
            changed.push(must(&[vec!["usermod"], options, vec![name]].concat()));
        }
    }
    [made, changed].concat()
}

fn option<'a>(name: &'a str, value: Option<&'a str>) -> Vec<&'a str> {
    value.map_or(Vec::new(), |value| vec![name, value])
}

fn units(bundle: &Bundle) -> Vec<String> {
    let named = |of: fn(&Entry) -> &BTreeSet<String>| {
        BTreeSet::from_iter(bundle.entries.values().flat_map(of).map(String::as_str))
    };
    let (mut restarted, reloaded) = (named(|it| &it.restart), named(|it| &it.reload));
    let in_state = |wanted| {
        let units = bundle.units.iter().filter(|(_, state)| **state == wanted);
        Vec::from_iter(units.map(|(name, _)| name.as_str()))
    };
    let (enabled, masked) = (in_state(UnitState::Enabled), in_state(UnitState::Masked));
    let is_unit_file = |path: &String| path.starts_with("/etc/systemd/");
    let mut all = Vec::new();
    if bundle.entries.keys().any(is_unit_file) {
        all.push(must(&["systemctl", "daemon-reload"]));
    }
    let each = |verb: &[&str], unit: &str| must(&[&["systemctl"], verb, &["--", unit]].concat());
    all.extend(masked.iter().map(|unit| each(&["mask", "--now"], unit)));
    for unit in KERNEL_UNITS {
        if restarted.remove(unit) && !masked.contains(&unit) {
            all.push(each(&["restart"], unit));
        }
    }
    all.extend(enabled.iter().map(|unit| each(&["enable"], unit)));
    // These are the system's own, and need be neither running nor there.
    for (verb, units) in [
        ("try-restart", restarted),
        ("try-reload-or-restart", reloaded),
    ] {
        let others = units.into_iter().filter(|unit| !enabled.contains(unit));
        all.extend(others.map(|unit| line(&["systemctl", verb, "--", unit]) + " || true"));
    }
    // In one call, so that systemd keeps their order. One that waits for cloud-init never starts.
    if !enabled.is_empty() {
        let start = ["timeout", SECONDS_TO_START, "systemctl", "restart", "--"];
        all.push(must(&[&start, &enabled[..]].concat()));
    }
    all
}

fn must(words: &[&str]) -> String {
    line(words) + " || exit"
}

fn line(words: &[&str]) -> String {
    Vec::from_iter(words.iter().map(|word| quoted(word))).join(" ")
}

/// Empty quotes part what Jinja or a provider would rewrite: the Docker provider does `kubeadm join`.
fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/._-@,".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) && !is_rewritten(word) {
        return word.to_owned();
    }
    let inner = word.replace('\'', r"'\''").replace('{', "{''");
    let inner = inner.replace("PROVIDER_", "PROVIDER''_");
    format!("'{}'", inner.replace("kubeadm ", "kubeadm'' "))
}
