//! Which server is meant, and how kbuild logs in to it.

use std::io::{BufRead, BufReader, Write, copy};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::{fs, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::site::{MC_SPEC, Site};
use super::wait::until_it_says;
use crate::api_server::{ApiServer, GUEST_TOKEN};
use crate::node_services::server::Process;
use crate::reapply::sshd;
use crate::support::{KBUILD, Project, run};

/// Nothing listens on the first port.
fn config(name: &str, user: &str) -> String {
    format!(
        "current-context: {name}\ncontexts:\n- name: {name}\n  context: {{cluster: {name}, user: {name}}}\n\
         clusters:\n- name: {name}\n  cluster:\n    server: https://me:hunter2@127.0.0.1:1/{name}\n    \
         insecure-skip-tls-verify: true\nusers:\n- name: {name}\n  user: {user}\n"
    )
}

#[test]
fn the_server_is_chosen_as_kubectl_would_and_named() {
    let project = Project::new(&MC_SPEC.replace("NAMESPACE", "default"));
    let server = |listed: &str, flags: &[&str]| {
        let mut command = project.command(KBUILD);
        let ran = run(command
            .env("KUBECONFIG", listed)
            .args(["machines", "apply"])
            .args(flags));
        assert!(!ran.stderr.contains("hunter2"), "{}", ran.stderr);
        ran.exits(1)
    };
    let is = |name: &str| format!("Server: https://127.0.0.1:1/{name} (context {name}");
    project.write("../home/.kube/config", config("home", "{}"));
    project.write(
        "first",
        format!("\u{feff}---\n{}", config("first", "{token: 123}")).replace('\n', "\r\n"),
    );
    project.write("second", config("second", "null"));
    project.write("empty", "");
    server("", &[]).says(&[&is("home"), "cannot reach"]);
    server("missing:empty:first:second", &[]).says(&[&is("first")]);
    server("first:second", &["--context=second"]).says(&[&is("second")]);
    server("first", &["--kubeconfig=second"]).says(&[&is("second")]);
    server("first", &["--kubeconfig=missing"]).says(&["no kubeconfig at missing"]);
    project.edit("[machines]", "[machines]\ncontext = \"second\"");
    server("first:second", &[]).says(&[&is("second")]);
    server("first:second", &["--context=first"]).says(&[&is("first")]);
    server("first", &[]).says(&["\"second\"", "a context in first"]);

    for (user, words) in [
        ("{token: [hunter2}", "second:12: this is not YAML"),
        ("{client-certificate-data: hunter2!}", "not base64"),
        (
            "{client-certificate: first, client-key: hunter2}",
            "`client-key` names",
        ),
        ("{token: \"hunter2\\nmore\"}", "cannot reach"),
        (
            "{auth-provider: {config: {id-token: hunter2}}}",
            "`exec` plugin",
        ),
        (
            "{exec: {apiVersion: v1, command: echo, args: [hunter2]}}",
            "printed no ExecCredential",
        ),
        (
            "{exec: {apiVersion: v1, command: ./none, installHint: ask Ann}}",
            "ask Ann",
        ),
    ] {
        project.write("second", config("second", user));
        server("second", &[]).says(&[words]);
    }
    server(&config("second", "{token: hunter2}"), &[]).says(&["in place of its file's name"]);
}

#[test]
fn nothing_is_reached_offline_or_from_a_trial() {
    let project = Project::new(&MC_SPEC.replace("NAMESPACE", "default"));
    project.write("real", config("real", "{}"));
    for verb in [
        &["apply"][..],
        &["wait"],
        &["destroy"],
        &["delete", "a"],
        &["detach", "a"],
    ] {
        let machines = || {
            let mut command = project.command(KBUILD);
            command.env("KUBECONFIG", "real").arg("machines").args(verb);
            command
        };
        run(machines().arg("--offline"))
            .exits(2)
            .says(&["--offline forbids"]);
        run(machines().env("KBUILD_TRIAL", project.outside("home")))
            .exits(2)
            .says(&["a trial reaches no"]);
    }
}

pub fn kbuilds_own_control_plane_is_reached_over_ssh(api: &ApiServer) {
    let site = Site::new(api, "own", MC_SPEC);
    let (project, port) = (&site.project, sshd::PORT);
    let host = sshd::Sshd::start(&sshd::keygen(&project.path("id")));
    let files = api.server.control_plane().root.join("etc/kubernetes");
    run(project
        .command("cp")
        .arg("-r")
        .arg(files)
        .arg(host.path("/etc")))
    .ok();
    let own = format!(
        "endpoint = \"https://{0}:6443\"\n[ssh]\nidentity = \"id\"\nport = {port}\n\
         [images.node]\nrecipes = [\"kubernetes\"]\n[pools.control]\n\
         role = \"control-plane\"\nimage = \"node\"\nhosts.cp-1 = \"{0}\"\n[machines]",
        host.address
    );
    project.edit("[machines]", &own);
    project.write("../home/.kube/config", config("home", "{}"));
    let applied = project.kbuild(&["machines", "apply"]).ok();
    applied.says(&["Server: the control plane of demo, over ssh"]);
    assert_eq!(site.names("MachineDeployment"), ["batch", "web"]);
    let named = project.kbuild(&["machines", "apply", "--context=home"]);
    named
        .exits(1)
        .says(&["cannot reach https://127.0.0.1:1/home"]);
}

#[test]
#[ignore = "needs tests/run"]
fn a_server_may_show_the_very_certificate_that_is_trusted() {
    let project = Project::new(&MC_SPEC.replace("NAMESPACE", "default"));
    let script = "for name in own other; do openssl req -x509 -newkey ec -pkeyopt \
        ec_paramgen_curve:P-256 -nodes -keyout $name.key -out $name.crt -subj /CN=a \
        -addext subjectAltName=DNS:a; done";
    run(project.command("sh").args(["-ec", script])).ok();
    let address = format!("{}:8443", sshd::unused_address());
    let serve = "s_server -www -cert own.crt -key own.key -accept".split(' ');
    let server = Process::start(project.command("openssl").args(serve).arg(&address));
    until_it_says(&server, "ACCEPT");
    let is_reached = |ca: &str, name: &str| {
        let trust = format!("certificate-authority: {ca}.crt\n    tls-server-name: {name}");
        let config = config("a", "{}").replace("insecure-skip-tls-verify: true", &trust);
        project.write("config", config.replace("127.0.0.1:1", &address));
        let ran = project
            .kbuild(&["machines", "apply", "--kubeconfig=config"])
            .exits(1);
        assert!(
            ran.stderr.contains("CRD") != ran.stderr.contains("certificate"),
            "{}",
            ran.stderr
        );
        ran.stderr.contains("CRD")
    };
    assert!(is_reached("own", "a") && !is_reached("own", "b") && !is_reached("other", "a"));
}

/// Leads every CONNECT to the API server.
fn start_proxy() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let mut client = listener.accept().unwrap().0;
        let mut from = BufReader::new(client.try_clone().unwrap());
        (&mut from)
            .lines()
            .find(|line| line.as_ref().unwrap().is_empty());
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        let mut server = TcpStream::connect("127.0.0.1:6443").unwrap();
        let mut to = server.try_clone().unwrap();
        thread::spawn(move || copy(&mut from, &mut to));
        copy(&mut server, &mut client)
    });
    url
}

pub fn every_way_to_log_in_works(api: &ApiServer) {
    let site = Site::applied(api, "logins", MC_SPEC);
    site.admit_guest(&["get", "list"]);
    let plan = |cluster: Value, user: Value| {
        site.write_kubeconfig("kube/config", cluster, user);
        site.run("plan --exit-code --kubeconfig kube/config")
    };
    let (none, guest) = (|| json!({}), || json!({"token": GUEST_TOKEN}));
    let (certificate, key) = (
        api.server.read("super-admin.crt"),
        api.server.read("super-admin.key"),
    );
    let encoded = |text: &str| BASE64_STANDARD.encode(text);
    let mut admin =
        json!({"client-certificate-data": encoded(&certificate), "client-key-data": encoded(&key)});
    let ca = json!({"certificate-authority": "", "certificate-authority-data": encoded(&api.server.read("ca.crt"))});
    plan(ca, admin.clone()).ok();
    admin["as"] = json!("nobody");
    plan(none(), admin)
        .exits(1)
        .says(&["User \"nobody\" cannot list"]);

    let [ca, ca_key] = ["ca.crt", "ca.key"].map(|name| api.server.path(name));
    let script = "first=$(openssl req -help 2>&1 | grep -o -e -x509v1); \
                  openssl req -x509 $first -config /dev/null -newkey rsa:2048 -nodes -subj /CN=guest \
                  -CA \"$0\" -CAkey \"$1\" -keyout kube/old.key -out kube/old.crt && \
                  openssl x509 -in kube/old.crt -text | grep 'Version: 1'";
    run(site
        .project
        .command("sh")
        .args(["-c", script])
        .args([ca, ca_key]))
    .ok();
    plan(
        none(),
        json!({"client-certificate": "old.crt", "client-key": "old.key"}),
    )
    .ok();

    site.project.write("kube/token", format!("{GUEST_TOKEN}\n"));
    plan(none(), json!({"tokenFile": "token"})).ok();
    let wrong = plan(none(), json!({"token": "hunter2"}))
        .exits(1)
        .says(&["Unauthorized"]);
    assert!(!wrong.stderr.contains("hunter2"));

    let script =
        "#!/bin/sh\ncase $KUBERNETES_EXEC_INFO in *127.0.0.1:6443*) printf %s \"$ANSWER\";; esac\n";
    site.project.write("kube/plugin", script);
    fs::set_permissions(
        site.project.path("kube/plugin"),
        fs::Permissions::from_mode(0o755),
    )
    .unwrap();
    for status in [
        guest(),
        json!({"clientCertificateData": certificate, "clientKeyData": key}),
    ] {
        let answer = json!({"name": "ANSWER", "value": json!({"status": status}).to_string()});
        let version = "client.authentication.k8s.io/v1";
        let exec = json!({"apiVersion": version, "command": "./plugin", "env": [answer], "provideClusterInfo": true});
        plan(none(), json!({"exec": exec})).ok();
    }

    let stranger = json!({"certificate-authority": api.server.path("etcd-ca.crt")});
    plan(stranger, guest()).exits(1).says(&["certificate"]);
    plan(
        json!({"certificate-authority": "", "insecure-skip-tls-verify": true}),
        guest(),
    )
    .ok();
    plan(
        json!({"server": "https://127.0.0.1:1", "proxy-url": start_proxy()}),
        guest(),
    )
    .ok();
    plan(json!({"server": "https://127.0.0.2:6443"}), guest())
        .exits(1)
        .says(&["not valid for name"]);
    plan(
        json!({"server": "https://127.0.0.2:6443", "tls-server-name": "kubernetes"}),
        guest(),
    )
    .ok();
}
