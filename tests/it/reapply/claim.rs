//! Two runs at once, with no store: the hosts keep the claim.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::process::Signal;

use super::kbuild;
use super::rollout::{motds, running};
use crate::background::Background;
use crate::support::{AGENT, KBUILD, Project, eventually, run};

/// A `reapply` whose first request of one kind is held up on its way to the host.
struct HeldUp {
    run: Background,
    gate: PathBuf,
}

impl HeldUp {
    fn start(project: &Project, request: &str, seconds: &str, args: &[&str]) -> Self {
        let gate = tempfile::tempdir_in(project.outside("")).unwrap().keep();
        let ssh = format!(
            r#"#!/usr/bin/python3 -IS
import os, select, subprocess, sys, threading, time
gate, os.environ["PATH"] = os.environ["PATH"].split(":", 1)
ssh = subprocess.Popen(["ssh", *sys.argv[1:]], stdin=subprocess.PIPE, bufsize=0)
def relay():
    with ssh.stdin:
        while select.select([0], [], []) and (data := os.read(0, 65536)):
            if b'"request":"{request}"' in data:
                open(gate + "/reached", "w").close()
                while os.path.exists(gate + "/ssh") and not os.path.exists(gate + "/open"):
                    time.sleep(0.02)
            ssh.stdin.write(data)
threading.Thread(target=relay, daemon=True).start()
os._exit(ssh.wait())
"#
        );
        fs::write(gate.join("ssh"), ssh).unwrap();
        fs::set_permissions(gate.join("ssh"), fs::Permissions::from_mode(0o755)).unwrap();
        let path = format!("{}:{}", gate.display(), std::env::var("PATH").unwrap());
        let mut command = project.command(KBUILD);
        command
            .env("PATH", path)
            .env("KBUILD_CLAIM_SECONDS", seconds);
        let run = Background::start(command.arg("reapply").args(args));
        eventually("the request", || gate.join("reached").exists());
        Self { run, gate }
    }

    fn go_on(self) -> Background {
        fs::write(self.gate.join("open"), "").unwrap();
        self.run
    }
}

#[test]
#[ignore = "needs tests/run"]
fn the_second_run_says_who_holds_the_cluster_whichever_hosts_it_selects() {
    let (project, hosts) = running::<2>("");
    project.edit("hello", "new");
    let first = HeldUp::start(&project, "deadline", "20", &["--host", "h1"]);
    let holds = [&first.run.name(), "holds the cluster"];
    kbuild(&project, &["reapply", "--host", "h0"])
        .exits(1)
        .says(&holds);
    assert_eq!(motds(&hosts), ["hello"; 2]);

    // This one has compared by now, and comes to claim only after the first has ended.
    let late = HeldUp::start(&project, "claim", "20", &["--host", "h0"]);
    let held = first.run.name();
    first.go_on().ends(0, "h1: done");
    let mut late = late.go_on();
    assert!(late.code() == Some(1) && late.said().contains(&held));
    late.ends(1, "held the cluster while this run was looking");
    assert_eq!(motds(&hosts), ["hello", "new"]);

    let next = kbuild(&project, &["reapply"]).ok();
    assert!(!next.stderr.contains("claim"), "{}", next.stderr);
}

#[test]
#[ignore = "needs tests/run"]
fn a_paused_run_is_overtaken_and_its_request_under_way_is_refused() {
    let (project, hosts) = running::<2>("");
    project.edit("hello", "stale");
    let paused = HeldUp::start(&project, "apply", "4", &["--host", "h0"]);
    paused.run.signal(Signal::STOP);

    // The host that it was about to change stays just as it had found it.
    project.edit("stale", "new");
    kbuild(&project, &["reapply", "--host", "h1"]).ok();
    let paused = paused.go_on();
    paused.signal(Signal::CONT);
    paused.ends(1, "came too late");
    assert_eq!(motds(&hosts), ["hello", "new"]);
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn a_paused_run_goes_on_only_if_nobody_took_over() {
        let (project, hosts) = running::<2>("");
        project.edit("hello", "new");
        let paused = HeldUp::start(&project, "deadline", "4", &["--host", "h0"]);
        paused.run.signal(Signal::STOP);
        std::thread::sleep(std::time::Duration::from_secs(5));
        paused.run.signal(Signal::CONT);
        paused.go_on().ends(0, "h0: done");

        project.edit("new", "stale");
        let paused = HeldUp::start(&project, "deadline", "4", &["--host", "h0"]);
        paused.run.signal(Signal::STOP);
        kbuild(&project, &["reapply", "--host", "h1"]).ok();
        paused.run.signal(Signal::CONT);
        paused.go_on().ends(1, "took the cluster over");
        assert_eq!(motds(&hosts), ["new", "stale"]);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn the_claim_outlasts_its_keepers_restart() {
        let (project, hosts) = running::<2>("");
        project.edit("hello", "new");
        let first = HeldUp::start(&project, "deadline", "20", &["--host", "h1"]);
        hosts[0].drop_sessions();
        hosts[0].sh("rm -r /run/kbuild");
        eventually("a renewal", || {
            hosts[0].path("/run/kbuild/claim.json").exists()
        });
        let second = kbuild(&project, &["reapply", "--host", "h0"]).exits(1);
        second.says(&[&first.run.name()]);
        first.go_on().ends(0, "h1: done");
    }
}

#[test]
#[ignore = "needs tests/run"]
fn an_agent_from_before_claims_takes_changes_and_a_newer_one_keeps_the_claim() {
    let (project, hosts) = running::<1>("");
    // Like those agents, this one announces nothing.
    fs::copy(AGENT, hosts[0].path("/usr/bin/agent")).unwrap();
    hosts[0].sh(r#"rm -r /run/kbuild; cd /usr/bin
        printf '#!/bin/sh\n/usr/bin/agent "$@" | sed -u /knows-claims/d\n' >kbuild-agent
        chmod +x kbuild-agent"#);
    project.edit("hello", "claimed");
    kbuild(&project, &["reapply"]).ok();

    // The one that kbuild brings is no newer.
    hosts[0].sh("rm -r /run/kbuild; cp -f /usr/bin/kbuild-agent /var/cache/kbuild/agent-*");
    project.edit("claimed", "new");
    let done = kbuild(&project, &["reapply"]).ok();
    done.says(&["nothing keeps a second run out", "too old"]);
    assert!(motds(&hosts) == ["new"] && !hosts[0].path("/run/kbuild").exists());

    let mut command = project.command(KBUILD);
    let refused = run(command.env("KBUILD_CLAIM_SECONDS", "1m").arg("reapply")).exits(1);
    refused.says(&["KBUILD_CLAIM_SECONDS must be a number"]);
}
