//! The API's floating address.

use crate::support::Project;

const SPEC: &str = r#"
sources.kubernetes = ["conda-forge"]
network.nodes = "192.0.2.0/24"
images.node = { base = "debian:trixie", recipes = ["kubernetes"] }

[cluster]
name = "demo"
kubernetes = "1.34"
floating_address = "192.0.2.100"

[pools.control]
role = "control-plane"
image = "node"
hosts = { cp-1 = "192.0.2.11", cp-2 = "192.0.2.12", cp-3 = "192.0.2.13" }
"#;

#[test]
fn an_address_that_the_control_plane_cannot_hold_is_refused() {
    Project::new(SPEC).kbuild(&["validate"]).ok();
    for (old, new, cause) in [
        ("192.0.2.100", "192.0.2.12", "is the address of cp-2"),
        ("192.0.2.100", "198.51.100.1", "is outside 192.0.2.0/24"),
        ("192.0.2.100", "192.0.2.255", "first or last address"),
        ("192.0.2.100", "2001:db8::1", "another IP version"),
        ("192.0.2.100", "api.example.com", "an IP address"),
        ("image = \"node\"", "", "cannot hold a floating address"),
        (
            "image =",
            "apiserver.secure-port = 7443\nimage =",
            "another port",
        ),
    ] {
        let project = Project::new(SPEC);
        project.edit(old, new);
        (project.kbuild(&["validate"]).exits(2)).says(&[cause, "kbuild.toml:9"]);
    }
}

#[test]
fn only_a_spec_that_asks_gets_the_unit_and_the_package() {
    let endpoint = "endpoint = \"https://192.0.2.100:6443\"";
    let without = SPEC.replace("floating_address = \"192.0.2.100\"", endpoint);
    for (spec, asks) in [(SPEC, true), (&*without, false)] {
        let config = Project::new(spec).kbuild(&["show", "config/control"]).ok();
        assert_eq!(config.text().contains("api-address"), asks);
        let no_files = |_: &std::path::Path| unreachable!();
        let cluster = kbuild::spec::parse("spec", spec.as_bytes(), &no_files);
        let packages = &cluster.value.unwrap().images["node"].packages;
        assert_eq!(packages.iter().any(|it| it.name == "keepalived"), asks);
    }
}

mod full {
    use super::*;
    use crate::images::EXAMPLE;
    use crate::trial::{Trial, eventually};

    /// Waits until one of `hosts` alone has the address, and the API answers there.
    fn holder(trial: &Trial, hosts: &[&'static str]) -> &'static str {
        let holds = |host: &&str| {
            let found = trial.ssh(host, "ip -oneline address show to 192.0.2.100");
            !found.ok().stdout.is_empty()
        };
        let server = "--server=https://192.0.2.100:6443";
        let ask = ["kubectl", server, "--request-timeout=5s", "get", "nodes"];
        let mut holders = Vec::new();
        eventually("one host holds the address, and serves", || {
            holders = hosts.iter().copied().filter(holds).collect();
            holders.len() == 1 && trial.run(&ask).code == Some(0)
        });
        eprintln!("{} holds the address", holders[0]);
        holders[0]
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn the_api_stays_at_its_address_when_the_holder_or_its_server_stops() {
        let project = EXAMPLE.warm_checkout();
        // The certificate must hold both the name and the address.
        let named = "[cluster]\nendpoint = \"https://api.example.com:6443\"";
        project.write("kbuild.toml", SPEC.replace("[cluster]", named));
        let trial = Trial::new(project);
        trial.up(&[]).ok();
        let all = ["cp-1", "cp-2", "cp-3"];
        let first = holder(&trial, &all);
        let nodes = trial
            .run(&["kubectl", "get", "nodes", "-o", "wide"])
            .ok()
            .text();
        assert!(nodes.contains("192.0.2.11") && !nodes.contains("192.0.2.100"));

        trial.ssh(first, "systemctl stop kube-apiserver").ok();
        let second = holder(&trial, &all);
        assert_ne!(second, first);
        let back = "systemctl start kube-apiserver && systemctl is-active kbuild-api-address";
        trial.wait_for(first, back);

        // A server that hangs is seen only by the check.
        trial
            .ssh(second, "systemctl kill -s STOP kube-apiserver")
            .ok();
        let third = holder(&trial, &all);
        assert_ne!(third, second);
        trial
            .ssh(second, "systemctl kill -s CONT kube-apiserver")
            .ok();

        let third = holder(&trial, &all);
        trial.kbuild(&["stop", third]).ok();
        let living = Vec::from_iter(all.into_iter().filter(|it| *it != third));
        holder(&trial, &living);
        trial.kbuild(&["start", third]).ok();
        trial.run(&["kbuild", "wait"]).ok();

        // A rollout that restarts every API server and every holder, and drops a host that runs on.
        trial.project.edit(", cp-3 = \"192.0.2.13\"", "");
        trial.run(&["kbuild", "reapply", "--yes"]).ok();
        holder(&trial, &all[..2]);
        trial
            .project
            .write("kbuild.toml", SPEC.replace("[cluster]", named));
        assert_ne!(holder(&trial, &all), "cp-3");
    }
}
