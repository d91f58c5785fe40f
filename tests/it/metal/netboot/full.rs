//! Real firmware, in QEMU.

use std::process::Command;

use super::rack::{ALL_TO_STDERR, Net, hear};
use crate::background::Background;
use crate::images::EXAMPLE;
use crate::trial::{Trial, eventually};

/// The example, with a namespace node for its control plane and an empty machine for its worker.
fn trial(args: &[&str]) -> (Trial, String) {
    let project = EXAMPLE.warm_checkout();
    let host = r#"hosts.w-1 = { address = "192.0.2.21", mac = "52:54:00:00:00:21" }"#;
    project.edit(
        r#"hosts = { w-1 = "192.0.2.21", w-2 = "192.0.2.22" }"#,
        host,
    );
    project.edit("[ssh]", "[metal]\ngateway = \"192.0.2.254\"\n[ssh]");
    let trial = Trial::new(project);
    trial.up(&[&["--empty", "w-1"], args].concat()).ok();
    let interface = trial.status()["hosts"][1]["interface"]
        .as_str()
        .unwrap()
        .to_owned();
    (trial, interface)
}

fn serve(trial: &Trial, interface: &str, args: &[&str]) -> Background {
    let mut command = trial.command(&["sh"]);
    command
        .args(ALL_TO_STDERR)
        .args(["kbuild", "serve", "--interface", interface]);
    let serve = Background::start(command.args(args));
    hear(&serve, "Listening on");
    serve
}

#[test]
#[ignore = "needs tests/run"]
fn an_empty_machine_boots_from_the_network_and_becomes_a_ready_node() {
    let (trial, interface) = trial(&[]);
    let mut serve = serve(&trial, &interface, &["--dhcp", "--until-done"]);
    trial.kbuild(&["stop", "w-1"]).ok();
    trial.kbuild(&["start", "w-1"]).ok();
    for words in [
        "by TFTP at 192.0.2.21",
        "w-1: installed on",
        "w-1: has joined",
    ] {
        hear(&serve, words);
    }
    assert_eq!(serve.code(), Some(0));
    eprintln!("{}", serve.said());
    trial
        .run(&[
            "kubectl",
            "wait",
            "--for=condition=Ready",
            "node/w-1",
            "--timeout=5m",
        ])
        .ok();
    trial
        .ssh("w-1", "ip route | grep 'default via 192.0.2.254'")
        .ok();
    for name in ["kbuild.machines", "kbuild.known_hosts"] {
        assert!(trial.dir().join(name).exists() && !trial.project.path(name).exists());
    }
}

#[test]
#[ignore = "needs tests/run"]
fn firmware_starts_the_installer_by_http_and_beside_dnsmasq() {
    let (trial, interface) = trial(&["--no-apply"]);
    let boot = |way, args: &[&str], fetched| {
        trial.kbuild(&["stop", "w-1"]).ok();
        let serve = serve(&trial, &interface, args);
        let starts = || {
            trial
                .kbuild(&["logs", "w-1"])
                .text()
                .matches("BdsDxe: starting")
                .count()
        };
        let before = starts();
        trial.kbuild(&["start", "w-1", "--boot", way]).ok();
        hear(&serve, fetched);
        eventually("the firmware starts it", || starts() > before);
        eprintln!("{}", serve.said());
    };
    boot("http", &["--dhcp"], "by HTTP at 192.0.2.21");

    let other = Net::new();
    trial
        .run(&["sh", "-c", &other.cable("dnsmasq", &interface, 0x53)])
        .ok();
    other.take("192.0.2.53");
    let options = "--no-daemon --conf-file=/dev/null --port=0 --leasefile-ro --no-ping --dhcp-range=192.0.2.150,192.0.2.150";
    let _dnsmasq =
        other.within(|| Background::start(Command::new("dnsmasq").args(options.split(' '))));
    boot("http", &[], "by HTTP at 192.0.2.150");
    boot("pxe", &[], "by TFTP at 192.0.2.150");
}
