//! Real firmware, in QEMU.

use std::process::Command;

use super::rack::{Net, hear, serve};
use crate::background::Background;
use crate::images::EXAMPLE;
use crate::trial::{Trial, eventually, with_example_image};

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

/// A cluster of one empty machine, which is off.
fn alone(role: &str) -> (Trial, String) {
    let pool = format!(
        "[network]\nnodes = '192.0.2.0/24'\n[metal]\ngateway = '192.0.2.254'\n\
         [pools.rack]\nrole = '{role}'\nimage = 'node'\n\
         hosts.one = {{ address = '192.0.2.21', mac = '52:54:00:00:00:21' }}"
    );
    let trial = with_example_image("", &pool);
    trial.up(&["--empty", "one"]).ok();
    trial.kbuild(&["stop", "one"]).ok();
    let status = trial.status();
    let interface = status["hosts"][0]["interface"].as_str().unwrap();
    (trial, interface.to_owned())
}

#[test]
#[ignore = "needs tests/run"]
fn an_order_to_wipe_reaches_the_disk() {
    let (trial, interface) = alone("plain");
    let has_table = || {
        let mut list = trial.project.command("sfdisk");
        let disk = trial.dir().join("hosts/one/disk.raw");
        crate::support::run(list.arg("-J").arg(disk)).code == Some(0)
    };
    let boot_until = |words| {
        let serve = serve(&trial, &interface, &["--dhcp", "--no-join"]);
        trial.kbuild(&["start", "one", "--boot", "pxe"]).ok();
        hear(&serve, words);
        trial.kbuild(&["stop", "one"]).ok();
    };
    boot_until("one: installed on");
    assert!(has_table());
    (trial.run(&["kbuild", "machines", "delete", "one", "--wipe", "--yes"])).ok();
    boot_until("one: wiped");
    assert!(!has_table());
    let record = std::fs::read_to_string(trial.dir().join("kbuild.machines")).unwrap();
    assert!(record.contains("wiped") && !record.contains("order"));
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

/// An emulated control plane needs two whole cores to pass its health checks in time.
mod solo {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn an_empty_machine_founds_a_cluster() {
        let (trial, interface) = alone("control-plane");
        let mut serve = serve(&trial, &interface, &["--dhcp", "--until-done"]);
        trial.kbuild(&["start", "one"]).ok();
        hear(&serve, "one: installed on");
        hear(&serve, "one: has joined");
        assert_eq!(serve.code(), Some(0));
        trial.run(&["kbuild", "wait", "--timeout", "10m"]).ok();
    }
}
