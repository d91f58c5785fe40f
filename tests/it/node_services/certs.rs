//! Nodes' requests for certificates, against a real API server.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use kbuild_agent::kubernetes::certificate_expiry;
use serde_json::{Value, json};

use super::server::{Host, Process, Server, shell};
use crate::support::{eventually, run};

const CSRS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const NAMES: [&str; 2] = ["kubelet-client", "kubelet-server"];

fn live(host: &Host) -> [String; 2] {
    NAMES.map(|name| host.read(&format!("var/lib/kubernetes/pki/{name}.crt")))
}

#[test]
#[ignore = "needs tests/run"]
fn a_worker_renews_through_the_api() {
    let mut server = Server::without_api();
    let (control, worker) = (server.control_plane(), server.worker("w-1", "192.0.2.1"));
    let _daemon = Process::start(&mut control.agent("control"));
    let renew = || run(&mut worker.agent("certs renew --force"));
    run(&mut worker.agent("certs sync")).ok();
    let seeds = live(&worker);
    run(&mut worker.agent("certs renew")).ok();
    renew()
        .exits(1)
        .says(&["kubelet-client: cannot reach", "refused"]);
    assert_eq!(live(&worker), seeds);

    server.start_api();
    let _manager = server.controller_manager("csrsigning,csrapproving");
    let before = certificate_expiry(&worker.root).unwrap();
    renew().ok();
    let (first, after) = (live(&worker), certificate_expiry(&worker.root).unwrap());
    let hours_ago = time::OffsetDateTime::now_utc().unix_timestamp() - 23 * 3600;
    for name in NAMES {
        assert!(after[name] > before[name] + 300 * 86400);
        let inspect = |dir: &str, verb: &str| {
            shell(&format!(
                "cd {}; openssl {verb} {dir}/kubernetes/pki/{name}.crt",
                worker.root.display()
            ))
            .ok()
            .text()
        };
        let claims = "x509 -noout -subject -pubkey -ext extendedKeyUsage -in";
        assert_eq!(inspect("var/lib", claims), inspect("etc", claims));
        inspect("var/lib", "verify -CAfile etc/kubernetes/pki/ca.crt");
        let pem = x509_parser::pem::parse_x509_pem(first[usize::from(name == NAMES[1])].as_bytes())
            .unwrap()
            .1;
        assert!(pem.parse_x509().unwrap().validity().not_before.timestamp() < hours_ago);
    }
    run(&mut worker.agent("certs sync")).ok();
    assert_eq!(live(&worker), first);

    // The daemon goes on with its own renewed credential. Without the CA's key it only approves,
    // and the controller manager signs.
    run(&mut control.agent("certs renew --force")).ok();
    fs::remove_file(control.root.join("etc/kubernetes/pki/ca.key")).unwrap();
    // That one's certificates end five minutes sooner.
    fs::remove_dir_all(worker.root.join("var/lib")).unwrap();
    renew().ok();
    assert!(
        live(&worker)
            .iter()
            .all(|new| !first.contains(new) && !seeds.contains(new))
    );
}

#[test]
#[ignore = "needs tests/run"]
fn a_request_for_another_nodes_name_or_address_is_denied() {
    let server = Server::start();
    let _daemon = Process::start(&mut server.control_plane().agent("control"));
    let (one, two) = (
        server.worker("w-1", "192.0.2.1"),
        server.worker("w-2", "192.0.2.2"),
    );
    let submit = |name: &str, node: &str, names: &str, attached: Option<&Host>| {
        let request = shell(&format!(
            "openssl req -new -key {}/etc/kubernetes/pki/kubelet-server.key -subj /O=system:nodes/CN=system:node:{node} \
             -addext extendedKeyUsage=serverAuth -addext subjectAltName={names}",
            one.root.display()
        ));
        let attached = attached.map(
            |host| json!({ "kbuild/renews": host.read("etc/kubernetes/pki/kubelet-server.crt") }),
        );
        let csr = json!({
            "metadata": { "name": name, "annotations": attached },
            "spec": {
                "request": BASE64_STANDARD.encode(request.ok().stdout),
                "signerName": "kubernetes.io/kubelet-serving",
                "usages": ["digital signature", "server auth"],
            },
        });
        one.write("csr.json", csr.to_string());
        let mut create = server.kubectl(&format!(
            "--as=system:node:w-1 --as-group=system:nodes create --raw {CSRS} -f"
        ));
        run(create.arg(one.root.join("csr.json"))).ok();
    };
    submit("bare", "w-1", "DNS:w-1,IP:192.0.2.1", None);
    submit("address", "w-1", "DNS:w-1,IP:192.0.2.2", Some(&one));
    submit("name", "w-1", "DNS:w-1,DNS:w-2,IP:192.0.2.1", Some(&one));
    submit("borrowed", "w-2", "DNS:w-2,IP:192.0.2.2", Some(&two));
    submit("own", "w-1", "DNS:w-1,IP:192.0.2.1", Some(&one));

    let status = |name: &str| server.get(&format!("{CSRS}/{name}")).unwrap()["status"].take();
    for (name, verdict) in [
        ("address", "Denied"),
        ("name", "Denied"),
        ("borrowed", "Denied"),
        ("own", "Approved"),
    ] {
        eventually(name, || status(name)["conditions"].is_array());
        assert_eq!(
            status(name)["conditions"][0]["type"],
            verdict,
            "{}",
            status(name)
        );
        assert_eq!(
            status(name)["certificate"].is_string(),
            verdict == "Approved"
        );
    }
    assert_eq!(status("bare")["conditions"], Value::Null);
}
