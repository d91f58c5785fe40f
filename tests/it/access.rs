//! `hosts`, `ssh`, `ssh-config`, `tunnel` and `kubeconfig`, against real ssh servers and clients.

mod api;

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::reapply::sshd::{self, ADMIN, PORT, Sshd};
use crate::support::{AGENT, KBUILD, Project, Ran, run};

/// A project in a folder whose name is awkward for a shell and for ssh, with the bastion `gate`
/// and the host `web-1`.
fn lab() -> (Project, Sshd, Sshd) {
    let mut project = Project::empty();
    project.dir = project.outside("it's 100%d \"odd\" #1");
    fs::create_dir(&project.dir).unwrap();
    let key = sshd::keygen(&project.path("id"));
    let (gate, web) = (Sshd::start(&key), Sshd::start(&key));
    web.sh("echo web >/etc/whoami");
    let spec = format!(
        "[cluster]\nname = \"demo\"\n[ssh]\nidentity = \"id\"\nport = {PORT}\nuser = \"{ADMIN}\"\n\
         [pools.edge]\nrole = \"bastion\"\nhosts.gate = \"{}\"\n\
         [pools.apps]\nrole = \"plain\"\nhosts.web-1 = \"{}\"\n",
        gate.address, web.address
    );
    project.write("kbuild.toml", spec);
    (project, gate, web)
}

fn pinned(text: &str) -> Vec<&str> {
    Vec::from_iter(text.lines().filter_map(|line| line.split(' ').next()))
}

const LISTED: &str = r#"
[cluster]
name = "demo"
[pools.edge]
role = "bastion"
hosts = { gate = "192.0.2.1" }
[pools.apps]
role = "plain"
hosts = { web-1 = "192.0.2.2", web-2 = "2001:db8::2" }
[pools.spare]
role = "plain"
"#;

#[test]
fn hosts_are_listed_with_the_way_to_them() {
    let project = Project::new(LISTED);
    let table = "HOST   POOL  ROLE     ADDRESS      IMAGE  BASTION\n\
                 web-1  apps  plain    192.0.2.2    -      gate\n\
                 web-2  apps  plain    2001:db8::2  -      gate\n\
                 gate   edge  bastion  192.0.2.1    -      -\n";
    assert_eq!(project.kbuild(&["hosts"]).ok().text(), table);

    project.edit("[pools.edge]", "[ssh]\nbastion = \"me@jump\"\n[pools.edge]");
    let gate = json!({
        "name": "gate", "pool": "edge", "role": "bastion", "address": "192.0.2.1", "port": null,
        "image": null, "alias": "gate.demo", "bastion": "me@jump",
    });
    let listed = project.kbuild(&["hosts", "--pool", "edge", "--json"]).ok();
    assert_eq!(listed.json(), json!({ "hosts": [gate] }));
    let refused = project.kbuild(&["hosts", "--pool", "edg"]).exits(2);
    refused.says(&["no pool \"edg\"", "`edge`"]);
}

#[test]
fn a_name_that_fits_no_one_host_is_a_wrong_call() {
    let project = Project::new(LISTED);
    for (name, cause) in [
        ("web", "`web-1` or `web-2`"),
        ("gaet", "did you mean `gate`"),
        ("spare", "lists no hosts"),
        ("", "no host or pool"),
    ] {
        project.kbuild(&["ssh", name]).exits(2).says(&[cause]);
    }
}

#[test]
#[ignore = "needs tests/run"]
fn ssh_goes_through_the_bastion_pool_and_passes_on_input_output_and_status() {
    let (project, gate, web) = lab();
    let ran = project.kbuild(&["ssh", "web-1", "--", "cat /etc/whoami;", "exit", "42"]);
    assert_eq!(ran.exits(42).text(), "web\n");
    let pins = project.read("kbuild.known_hosts");
    assert_eq!(pinned(&pins), ["gate.demo", "web-1.demo"]);

    for name in ["apps", "w", "WEB-1.demo"] {
        let logins = gate.logins();
        let input = fs::File::open(project.path("id.pub")).unwrap();
        let mut command = project.command(KBUILD);
        let ran = run(command.args(["ssh", name, "--", "cat"]).stdin(input));
        assert_eq!(ran.ok().text(), project.read("id.pub"));
        assert_eq!(gate.logins(), logins + 1);
    }
    let logins = gate.logins();
    project.kbuild(&["ssh", "gate", "--", "test -t 1"]).exits(1);
    project
        .kbuild(&["ssh", "-t", "gate", "--", "test -t 1"])
        .ok();
    assert_eq!(gate.logins(), logins + 2);

    web.change_host_key();
    let logins = web.logins();
    let refused = project.kbuild(&["ssh", "web-1", "--", "true"]).exits(255);
    refused.says(&["web-1.demo has changed"]);
    assert_eq!(
        (web.logins(), project.read("kbuild.known_hosts")),
        (logins, pins)
    );
}

#[test]
#[ignore = "needs tests/run"]
fn the_config_serves_ssh_directly_and_by_include() {
    let (project, gate, web) = lab();
    let (config, including) = (project.outside("config"), project.outside("including"));
    fs::write(&config, project.kbuild(&["ssh-config"]).ok().stdout).unwrap();
    let own = format!("Include {}\nUser mine\n", config.display());
    fs::write(&including, own).unwrap();
    let ssh = |file, args: &[&str]| {
        let mut command = project.command("ssh");
        run(command.current_dir("/").arg("-F").arg(file).args(args))
    };
    for file in [&config, &including] {
        let logins = gate.logins();
        let ran = ssh(file, &["web-1.demo", "cat /etc/whoami; id -un"]);
        assert_eq!(ran.ok().text(), format!("web\n{ADMIN}\n"));
        assert_eq!(gate.logins(), logins + 1);
    }
    let pins = project.read("kbuild.known_hosts");
    assert_eq!(pinned(&pins), ["gate.demo", "web-1.demo"]);
    let other = ssh(&including, &["-G", "other"]).ok().text();
    assert!(other.contains("user mine\n") && !other.contains("demo"));

    web.change_host_key();
    let refused = ssh(&config, &["web-1.demo", "true"]).exits(255);
    refused.says(&["web-1.demo has changed"]);
}

#[test]
#[ignore = "needs tests/run"]
fn a_trial_uses_its_own_keys_and_no_bastion_of_the_real_cluster() {
    let (project, _gate, _web) = lab();
    let trial = project.outside("trial");
    let in_trial = |args: &[&str]| -> Ran {
        let mut command = project.command(KBUILD);
        run(command.env("KBUILD_TRIAL", &trial).args(args))
    };
    in_trial(&["hosts"]).exits(2).says(&["KBUILD_TRIAL"]);
    fs::create_dir(&trial).unwrap();
    fs::rename(project.path("id"), trial.join("id")).unwrap();
    let real = sshd::keygen(&project.outside("colleague"));
    let (nowhere, real) = (sshd::unused_address(), real.trim());
    let tables = format!("[secrets]\nrecipients = [{real:?}]\n[ssh]\nbastion = \"{nowhere}\"");
    project.edit("[ssh]", &tables);
    in_trial(&["ssh", "web-1", "--", "true"]).ok();
    let pins = fs::read_to_string(trial.join("kbuild.known_hosts")).unwrap();
    assert_eq!(pinned(&pins), ["gate.demo", "web-1.demo"]);

    project.edit("name = \"demo\"", "name = \"demo\"\nkubernetes = \"1.34\"");
    project.edit("\"plain\"", "\"control-plane\"");
    project.edit(
        "[secrets]",
        "endpoint = \"https://api.demo.test:6443\"\n[secrets]",
    );
    in_trial(&["build", "cert/"]).ok();
    in_trial(&["kubeconfig"]).ok();
    assert!(trial.join("key.txt").exists() && trial.join("kbuild.secrets").exists());
    let real = ["kbuild.known_hosts", "kbuild.secrets", "../key.txt"];
    assert!(!real.iter().any(|name| project.path(name).exists()));
}

#[test]
#[ignore = "needs tests/run"]
fn a_host_is_brought_the_agent_that_the_lock_pins() {
    let (project, _gate, web) = lab();
    let agent = [fs::read(AGENT).unwrap(), b"a colleague's build".into()].concat();
    let blob = kbuild_store::Blob::of(&agent);
    let arch = std::env::consts::ARCH.replace("x86_64", "amd64");
    let arch = arch.replace("aarch64", "arm64");
    let (digest, size) = (blob.digest, blob.size);
    let lock = format!("version = 1\n[agents.{arch}]\nblake3 = \"{digest}\"\nsize = {size}\n");
    project.write("kbuild.lock", lock);
    let refused = project.kbuild(&["plan"]).exits(1);
    refused.says(&["kbuild lock --update agent"]);

    let vendored = format!("kbuild.vendor/kbuild-agent-{arch}-{}.zst", digest.short());
    project.write(&vendored, zstd::bulk::compress(&agent, 1).unwrap());
    project.kbuild(&["plan"]).ok();
    let end = web.sh("tail -c 19 /var/cache/kbuild/agent-*");
    assert_eq!(end.text(), "a colleague's build");
}

#[test]
#[ignore = "needs tests/run"]
fn every_connection_is_a_new_login_whatever_the_users_config_shares() {
    let (project, gate, _web) = lab();
    // ssh finds its config through the password file, not $HOME, so a wrapper hands it over.
    let config = project.outside("config");
    let socket = project.outside("shared-%C");
    let shares = format!(
        "ControlMaster auto\nControlPersist 5\nControlPath {}\n",
        socket.display()
    );
    fs::write(&config, shares).unwrap();
    let real = run(Command::new("sh").args(["-c", "command -v ssh"]))
        .ok()
        .text();
    let script = format!(
        "#!/bin/sh\nexec {} -F {} \"$@\"\n",
        real.trim(),
        config.display()
    );
    project.write("script", script);
    run(project
        .command("install")
        .args(["-D", "script", "../bin/ssh"]))
    .ok();
    let (bin, path) = (project.outside("bin"), std::env::var("PATH").unwrap());
    for round in 1..=2 {
        let mut command = project.command(KBUILD);
        command.env("PATH", format!("{}:{path}", bin.display()));
        run(command.arg("plan")).ok();
        assert_eq!(gate.logins(), 2 * round);
    }
}
