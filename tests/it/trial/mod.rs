//! `kbuild try`, with namespace nodes. `boot` covers virtual machines.

mod fixture;

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::images::EXAMPLE;
use crate::support::{KBUILD, Project, run};
pub use fixture::{Trial, eventually};

const ONE_HOST: &str = "[pools.p]\nrole = 'plain'\nimage = 'node'\nhosts.one = '192.0.2.10'\n";

/// The example's image, with these keys of `[cluster]` and these tables.
pub fn with_example_image(cluster: &str, tables: &str) -> Trial {
    let project = EXAMPLE.warm_checkout();
    let example = project.read("kbuild.toml");
    let between = |from, to| &example[example.find(from).unwrap()..example.find(to).unwrap()];
    let (sources, image) = (
        between("[sources]", "[network]"),
        between("[images.", "[pools."),
    );
    let cluster = format!("[cluster]\nname = 'demo'\nkubernetes = '1.34'\n{cluster}\n");
    project.write("kbuild.toml", [&cluster, sources, image, tables].concat());
    Trial::new(project)
}

#[test]
#[ignore = "needs tests/run"]
fn plain_hosts_in_two_subnets_take_their_config_and_keep_it() {
    let trial = with_example_image(
        "",
        r#"
        [pools.p]
        role = "plain"
        image = "node"
        hosts = { one = "192.0.2.1", two = { address = "198.51.100.7", port = 2222 } }
        files."/etc/motd" = { text = "hello\n" }
        files."/etc/token" = { secret = "token" }
        "#,
    );
    // Reading any of these would fail.
    let real = [
        "kbuild.secrets/index.toml",
        "kbuild.known_hosts",
        "../key.txt",
    ];
    let damaged = "one.demo ssh-ed25519 damaged\n";
    for name in real {
        trial.project.write(name, damaged);
    }
    let up = trial.up(&[]).ok();
    up.says(&["stand-ins", "token", "Next: kbuild try run -- "]);
    let ssh = |host, script| trial.ssh(host, script).ok().text();
    trial.assert_booted("one");
    assert_eq!(ssh("two", "hostname; cat /etc/motd"), "two\nhello\n");
    ssh(
        "one",
        "test -s /etc/token && echo >/dev/tcp/198.51.100.7/2222",
    );
    let artifact = trial.project.kbuild(&["show", "cloud-init/p/one"]).ok();
    let user_data = ssh("one", "cat /var/lib/cloud/instance/user-data.txt");
    assert_eq!(user_data, artifact.text());
    let routes = "ip route show default; ip -6 route show default";
    assert_eq!(trial.run(&["sh", "-c", routes]).ok().text(), "");
    assert_is_confined(&trial, "one");

    let identity = "cat /etc/machine-id /etc/token /etc/motd /var/kept";
    ssh("one", "echo kept >/var/kept");
    let before = ssh("one", identity);
    trial.reboot("one");
    assert_eq!(ssh("one", identity), before);
    trial.kbuild(&["stop", "one"]).ok();
    assert_eq!(trial.status()["hosts"][0]["state"], "stopped");
    ssh("two", "! timeout 1 bash -c 'echo >/dev/tcp/192.0.2.1/22'");
    trial.kbuild(&["start", "one"]).ok();
    assert_eq!(ssh("one", identity), before);
    trial.ssh("one", "systemctl poweroff");
    eventually("one is off", || {
        trial.status()["hosts"][0]["state"] == "stopped"
    });

    ssh("two", "touch /run/same-boot; logger from-the-test");
    trial.project.edit("hello", "goodbye");
    trial.project.edit("192.0.2.1", "203.0.113.9");
    trial.up(&[]).ok();
    assert_eq!(ssh("one", identity), before.replace("hello", "goodbye"));
    ssh(
        "two",
        "test -e /run/same-boot && echo >/dev/tcp/203.0.113.9/22",
    );
    let log = trial.kbuild(&["logs", "two"]).ok().text();
    assert!(log.contains("from-the-test"));
    trial.kbuild(&["stop", "tow"]).exits(2).says(&["two"]);

    for name in real {
        assert_eq!(trial.project.read(name), damaged);
    }
    trial.project.write("kbuild.toml", "not a spec");
    trial.assert_down_leaves_nothing();
}

/// Each check changes nothing even where the guard is missing.
fn assert_is_confined(trial: &Trial, host: &str) {
    for check in [
        "! test -w /proc/sys/vm/max_map_count && test -w /proc/sys/net/ipv4/ip_forward",
        "! test -w /proc/sysrq-trigger && ! test -w /sys/kernel",
        "! setpriv --dump | grep -E 'sys_(module|time|boot|rawio)'",
        "mknod /dev/probe b 7 0 && (: </dev/probe) 2>&1 | grep 'not permitted'",
        "! find /sys/fs/cgroup -maxdepth 2 -name 'kbuild-*' ! -name '*.service' | grep .",
    ] {
        trial.ssh(host, check).ok();
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_named_endpoint_is_balanced_over_the_live_control_plane() {
    let trial = with_example_image(
        "endpoint = 'https://api.demo.example:6443'",
        r#"
        [network]
        pods = "fd00:1::/48"
        services = "fd00:2::/112"
        [ssh]
        user = "ops"
        [pools.control]
        role = "control-plane"
        image = "node"
        hosts = { cp-1 = "2001:db8:1::1", cp-2 = "2001:db8:2::1" }
        "#,
    );
    trial.up(&["--no-apply"]).ok();
    let server = "import socket; s = socket.create_server((\"::\", 6443), family=socket.AF_INET6)\n\
                  while True: s.accept()[0].send(socket.gethostname().encode())";
    for host in ["cp-1", "cp-2"] {
        let start = format!("sudo systemd-run python3 -c '{server}'");
        trial.ssh(host, &start).ok();
        trial.wait_for(host, "cat </dev/tcp/::1/6443");
    }
    let ask = "for _ in 1 2 3 4; do cat </dev/tcp/api.demo.example/6443; echo; done";
    let answers = |text: String| BTreeSet::from_iter(text.lines().map(str::to_owned));
    let from_here = || answers(trial.run(&["bash", "-c", ask]).ok().text());
    assert_eq!(from_here(), answers("cp-1\ncp-2".into()));
    assert_eq!(answers(trial.ssh("cp-2", ask).ok().text()), from_here());
    trial.kbuild(&["stop", "cp-1"]).ok();
    assert_eq!(from_here(), answers("cp-2".into()));

    let kubectl = "case $(command -v kubectl) in $KBUILD_TRIAL/*) kubectl config view; esac";
    let config = trial.run(&["sh", "-c", kubectl]).ok().text();
    assert!(config.contains("https://api.demo.example:6443"), "{config}");
    assert!(!trial.project.path("kbuild.secrets").exists());
}

#[test]
fn a_wrong_call_starts_nothing() {
    let project =
        Project::new("cluster.name = 'a'\n[pools.p]\nrole = 'plain'\nhosts.one = '192.0.2.1'");
    let wrong = project.kbuild(&["try", "up", "--vm", "onw"]);
    wrong.exits(2).says(&["onw", "one"]);
    let status = project.kbuild(&["try", "status", "--json"]).ok().json();
    assert_eq!(
        status,
        serde_json::json!({ "up": false, "dir": null, "hosts": [] })
    );
    project.kbuild(&["try", "down"]).ok().says(&["no trial"]);
    project.edit("192.0.2.1", "127.0.0.1");
    project
        .kbuild(&["try", "up"])
        .exits(1)
        .says(&["this machine"]);
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn a_failed_up_leaves_a_host_without_an_image_there_to_look_at() {
        let project = EXAMPLE.warm_checkout();
        let lock = project.read("kbuild.lock");
        let spec = r#"
        cluster.name = "demo"
        [pools.p]
        role = "plain"
        hosts.one = "one.example.com"
        units."broken.service".text = "[Service]\nExecStart=false\n[Install]\nWantedBy=multi-user.target\n"
    "#;
        project.write("kbuild.toml", spec);
        let trial = Trial::new(project);
        let failed = trial.up(&["--locked"]).exits(1);
        failed.says(&["broken.service", "kbuild try logs", "kbuild try down"]);
        trial.ssh("one", "getent hosts one.example.com").ok();
        assert_eq!(trial.project.read("kbuild.lock"), lock);
        trial.assert_down_leaves_nothing();
    }

    /// On a machine with version 1 this hierarchy has no controllers, which only a kubelet needs.
    #[test]
    #[ignore = "needs tests/run"]
    fn a_node_boots_confined_under_cgroup_version_2() {
        let trial = with_example_image("", ONE_HOST);
        let under_version_2 = |args: &str| {
            let script = format!(
            "[ -e /sys/fs/cgroup/cgroup.controllers ] || mount --bind /sys/fs/cgroup/unified /sys/fs/cgroup
             exec \"$0\" try {args}"
        );
            let mut unshare = trial.project.command("unshare");
            run(unshare.args(["--mount", "sh", "-ec", &script, KBUILD]))
        };
        under_version_2("up --driver namespace --no-apply").ok();
        let checked = std::panic::catch_unwind(|| {
            trial.assert_booted("one");
            trial
                .ssh("one", "test -e /sys/fs/cgroup/cgroup.controllers")
                .ok();
            assert_is_confined(&trial, "one");
        });
        under_version_2("down").ok();
        checked.unwrap();
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn trials_with_equal_addresses_stay_apart_and_run_passes_everything_through() {
        let [first, second] = [(); 2].map(|()| with_example_image("", ONE_HOST));
        first.run(&["true"]).exits(1).says(&["kbuild try up"]);
        for trial in [&first, &second] {
            trial.up(&["--no-apply"]).ok();
        }
        first.ssh("one", "touch /run/first").ok();
        second.ssh("one", "test ! -e /run/first").ok();

        first.run(&["sh", "-c", "exit 7"]).exits(7);
        let mut sleeper = first.command(&["sh", "-c", "echo; exec sleep 600"]);
        let mut sleeper = sleeper.stdout(Stdio::piped()).spawn().unwrap();
        sleeper.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        kill_process(Pid::from_child(&sleeper), Signal::TERM).unwrap();
        assert_eq!(sleeper.wait().unwrap().signal(), Some(15));
        let elsewhere = first.run(&["sh", "-c", "cd / && kbuild hosts"]).ok();
        assert!(elsewhere.text().contains("192.0.2.10"));

        // As after a reboot of the machine: the records are there, and their processes are not.
        for name in ["network.pid", "services.pid", "hosts/one/pid"] {
            let record = fs::read(first.dir().join(name)).unwrap();
            let record: serde_json::Value = serde_json::from_slice(&record).unwrap();
            let pid = Pid::from_raw(record["value"]["pid"].as_i64().unwrap() as i32);
            kill_process(pid.unwrap(), Signal::KILL).unwrap();
        }
        eventually("the trial is off", || first.status()["up"] == false);
        first.up(&["--no-apply"]).ok();
        first.ssh("one", "test ! -e /run/first").ok();
        drop(first);
        second.ssh("one", "true").ok();
        second.assert_down_leaves_nothing();
    }
}
