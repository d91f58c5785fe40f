//! The way to the API server. `openssl s_server` stands in for it, with the cluster's certificates.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::process::{ChildStdout, Command, Stdio};

use kbuild::secrets::{Access, Editor};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::reapply::sshd::{self, PORT, Sshd};
use crate::support::{KBUILD, Project, Running, shell};

const SPEC: &str = r#"
[cluster]
name = "demo"
kubernetes = "1.34"
endpoint = "https://api.demo.test:8443"
[pools.control]
role = "control-plane"
hosts.cp-0 = "192.0.2.10"
"#;

fn start(command: &mut Command) -> (Running, BufReader<ChildStdout>) {
    let mut running = Running::start(command.stdout(Stdio::piped()));
    let output = BufReader::new(running.0.stdout.take().unwrap());
    (running, output)
}

/// Answers every request with a page that describes the client's certificate.
fn serve(project: &Project, host: &str, address: Ipv4Addr) -> (Running, impl Sized + use<>) {
    let (dir, key_file) = (project.path("kbuild.secrets"), project.outside("key.txt"));
    let access = Access {
        dir: &dir,
        cluster: "demo",
        recipients: &[],
        key_file: Some(&key_file),
    };
    let editor = Editor::open(access, &kbuild_store::Silent).unwrap();
    let public = |name| &editor.secrets().require(&name).unwrap().current().public;
    let name = || format!("cert/apiserver/{host}").parse().unwrap();
    let key = editor.reveal(&name()).unwrap();
    project.write(host, [public(name()).as_bytes(), key.expose()].concat());
    project.write("ca.crt", public("cert/ca".parse().unwrap()));
    let mut openssl = project.command("openssl");
    openssl.args("s_server -www -verify 1 -verify_return_error -CAfile ca.crt".split(' '));
    openssl.args(["-cert", host, "-accept", &format!("{address}:8443")]);
    let (server, mut output) = start(openssl.stderr(Stdio::null()));
    assert!((&mut output).lines().any(|line| line.unwrap() == "ACCEPT"));
    (server, output)
}

#[test]
#[ignore = "needs tests/run"]
fn the_certificate_is_short_lived_says_who_holds_it_and_is_kept_nowhere() {
    let project = Project::new(SPEC);
    project.kbuild(&["build", "cert/"]).ok();
    let kept = || shell(&project, "find . ../store -type f -exec md5sum {} +").text();
    let before = kept();
    let inspect = |args: &[&str], hours: u32| {
        let made = project.kbuild(&[&["kubeconfig"], args].concat()).ok();
        fs::write(project.outside("made"), made.stdout).unwrap();
        let script = format!(
            r#"cd ..; get() {{ kubectl --kubeconfig made config view --raw -o "jsonpath={{..$1}}"; }}
            get client-certificate-data | base64 -d >crt
            get certificate-authority-data | base64 -d >ca
            openssl verify -purpose sslclient -CAfile ca crt >&2
            openssl x509 -in crt -checkend $(({hours} * 3600 - 600)) >&2
            if openssl x509 -in crt -checkend $(({hours} * 3600 + 1)) >&2; then exit 1; fi
            openssl x509 -in crt -noout -subject -nameopt sep_comma_plus,utf8
            get server"#
        );
        shell(&project, &script).ok().text()
    };
    assert_eq!(
        inspect(&[], 8),
        "subject=O=kubeadm:cluster-admins,CN=kubernetes-admin\nhttps://api.demo.test:8443"
    );
    let args = [
        "--ttl=2d",
        "--user=*zoë: #1",
        "--group=",
        "--server=https://[::1]:1",
    ];
    assert_eq!(inspect(&args, 48), "subject=CN=*zoë: #1\nhttps://[::1]:1");
    assert_eq!(
        inspect(&["--group=devs", "--json", "--tunnel"], 8),
        "subject=O=devs,CN=kubernetes-admin\nhttps://127.0.0.1:17443"
    );
    assert_eq!(kept(), before);
}

#[test]
fn a_kubeconfig_makes_no_ca_and_replaces_only_its_own_kind() {
    let project = Project::new(SPEC);
    let write = || project.kbuild(&["kubeconfig", "--out", "kube/config"]);
    write().exits(1).says(&["holds no CA"]);
    assert!(!project.path("kbuild.secrets").exists());

    project.kbuild(&["build", "cert/"]).ok();
    assert_eq!(write().ok().says(&["until 2"]).text(), "");
    let first = project.read("kube/config");
    write().ok();
    assert_ne!(project.read("kube/config"), first);
    let mode = project.path("kube/config").metadata().unwrap().mode();
    assert_eq!(mode & 0o777, 0o600);

    let theirs = "clusters:\n- name: demo\n- name: other\n";
    project.write("kube/config", theirs);
    write().exits(2).says(&["name another file"]);
    assert_eq!(project.read("kube/config"), theirs);

    fs::remove_file(project.outside("key.txt")).unwrap();
    let refused = project.kbuild(&["kubeconfig"]).exits(1);
    refused.says(&["KBUILD_KEY_FILE"]);
}

#[test]
#[ignore = "needs tests/run"]
fn a_tunnel_finds_a_live_server_moves_when_that_is_lost_and_ends_on_ctrl_c() {
    let project = Project::new(SPEC);
    let key = sshd::keygen(&project.path("id"));
    let [gate, one, two] = [(); 3].map(|()| Sshd::start(&key));
    let hosts = format!(
        "\"{}\"\nhosts.cp-1 = \"{}\"\nhosts.cp-2 = \"{}\"\n[ssh]\nidentity = \"id\"\nport = {PORT}\n\
         [pools.edge]\nrole = \"bastion\"\nhosts.gate = \"{}\"",
        sshd::unused_address(),
        one.address,
        two.address,
        gate.address
    );
    project.edit("\"192.0.2.10\"", &hosts);
    project.kbuild(&["build", "cert/"]).ok();
    let refused = project.kbuild(&["tunnel", "--port=0"]).exits(1);
    refused.says(&[
        "cp-0: the bastion cannot connect",
        "cp-2: cannot reach its API server",
    ]);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = format!("--port={}", taken.local_addr().unwrap().port());
    let refused = project.kbuild(&["tunnel", &taken]).exits(1);
    refused.says(&["cannot listen on port"]);

    let second = serve(&project, "cp-2", two.address);
    let mut command = project.command(KBUILD);
    let (mut tunnel, output) = start(command.args(["tunnel", "--port=0", "--json"]));
    let mut lines = output.lines();
    let mut ready = || serde_json::from_str::<Value>(&lines.next().unwrap().unwrap()).unwrap();
    let first = ready();
    assert_eq!(first["host"], "cp-2");
    let port = first["port"].to_string();
    project
        .kbuild(&["kubeconfig", "--tunnel", &port, "--out=kube"])
        .ok();
    let is_served = || {
        let page = shell(&project, "kubectl --kubeconfig kube get --raw /").ok();
        page.text().contains("kubernetes-admin")
    };
    assert!(is_served());

    drop(second);
    let _first = serve(&project, "cp-1", one.address);
    two.drop_sessions();
    let moved = ready();
    assert_eq!(
        (&moved["host"], &moved["port"]),
        (&"cp-1".into(), &first["port"])
    );
    assert!(is_served());

    let _client = TcpStream::connect(format!("127.0.0.1:{port}")).unwrap();
    kill_process(Pid::from_child(&tunnel.0), Signal::INT).unwrap();
    assert_eq!(tunnel.0.wait().unwrap().code(), Some(0));
    assert!(TcpStream::connect(format!("127.0.0.1:{port}")).is_err());
}
