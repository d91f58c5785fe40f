//! Who can see, and be, what.

use std::collections::BTreeSet;

use super::{Cluster, append, eventually};
use crate::support::run;
use crate::trial::Trial;

pub fn no_node_passes_for_another(trial: &Trial) {
    trial
        .kubectl("create secret generic kept --from-literal=value=plain-to-see")
        .ok();
    let as_node = |line| {
        trial.ssh(
            "w-1",
            &format!("kubectl --kubeconfig /etc/kubernetes/kubelet-client.conf {line}"),
        )
    };
    as_node("label node w-1 own=yes").ok();
    for line in [
        "label node w-2 own=yes",
        "get secret kept",
        "get pods",
        "taint node w-1 dedicated-",
    ] {
        as_node(line).exits(1).says(&["Forbidden"]);
    }
    let stored = "etcdctl --cacert /etc/kubernetes/pki/etcd-ca.crt --key /etc/kubernetes/pki/etcd-healthcheck-client.key \
        --cert /var/lib/kubernetes/pki/etcd-healthcheck-client.crt get /registry/secrets/default/kept";
    let stored = trial.ssh("cp-1", stored).ok().text();
    assert!(
        stored.contains("k8s:enc:secretbox") && !stored.contains("plain-to-see"),
        "{stored}"
    );
}

pub fn nodes_renew_their_own_certificates(trial: &Trial) {
    for (host, port) in [("w-1", 10250), ("cp-1", 6443)] {
        let live = || {
            trial
                .ssh(host, "sha256sum /var/lib/kubernetes/pki/*.crt")
                .ok()
                .text()
        };
        let served = format!(
            "openssl s_client -connect 127.0.0.1:{port} </dev/null 2>/dev/null | openssl x509 -noout -serial"
        );
        let (before, serial) = (live(), trial.ssh(host, &served).ok().text());
        trial
            .ssh(
                host,
                "systemctl is-active kbuild-certs.timer && kbuild-agent certs renew --force && systemctl start kbuild-certs",
            )
            .ok();
        assert!(
            live().lines().all(|line| !before.contains(line)),
            "{before}"
        );
        let is_new = format!("{served} | grep -v {}", serial.trim());
        eventually("serving the new certificate", || trial.ssh(host, &is_new));
    }
    trial
        .ssh(
            "w-1",
            "kubectl --kubeconfig /etc/kubernetes/kubelet-client.conf get node w-1",
        )
        .ok();
    eventually("logs through the new certificates", || {
        trial.kubectl("logs deployment/guarded")
    });
    trial.cli("plan --exit-code").ok();
}

/// One distinctive line of each secret that `host` holds.
fn secrets_on(trial: &Trial, host: &str) -> BTreeSet<String> {
    let script = r#"for f in /etc/kubernetes/pki/*.key; do sed -n 3p $f; done
        grep -soP '"secret": "\K[^"]+' /etc/kubernetes/encryption.json; grep -s . /etc/token; true"#;
    trial
        .ssh(host, script)
        .ok()
        .text()
        .lines()
        .map(String::from)
        .collect()
}

pub fn no_key_is_in_clear_outside_its_own_role(trial: &Trial) {
    trial.project.write("../token", "a-token-for-workers-only");
    trial.cli("secret set token --from-file ../token").ok();
    append(&trial.project, "files.\"/etc/token\".secret = \"token\"");
    trial.project.edit(
        "[cluster]",
        "[cluster]\nextra_names = [\"api.example.com\"]",
    );
    let mut said = String::new();
    let commands = [
        "plan",
        "plan --json --out p.plan",
        "reapply --yes",
        "status",
        "status --json",
        "build",
        "show config/workers",
        "show config/control/cp-1",
    ];
    for command in commands {
        let ran = trial.cli(&format!("{command} -vvv")).ok();
        said += &(ran.text() + &ran.stderr);
    }
    trial.project.write("said", said);

    let [control, first, second] = ["cp-1", "w-1", "w-2"].map(|host| secrets_on(trial, host));
    assert!(
        control.len() > 12 && first.len() == 3,
        "{} and {}",
        control.len(),
        first.len()
    );
    let patterns = |secrets: BTreeSet<&String>| -> String {
        secrets.iter().map(|line| format!(" -e '{line}'")).collect()
    };
    let search = |host, secrets: BTreeSet<&String>| {
        let seen = trial
            .ssh(
                host,
                "journalctl --sync; journalctl; cat /proc/[0-9]*/cmdline",
            )
            .text();
        assert!(seen.contains("kubelet") && !secrets.iter().any(|secret| seen.contains(*secret)));
        trial
            .ssh(
                host,
                &format!("grep -rlsF {} /etc /var /run /root", patterns(secrets)),
            )
            .text()
    };
    assert_ne!(
        search("w-1", first.iter().collect()),
        "",
        "the search finds nothing at all"
    );
    assert_eq!(
        search(
            "w-1",
            control.iter().chain(second.difference(&first)).collect()
        ),
        ""
    );
    assert_eq!(search("cp-1", first.union(&second).collect()), "");

    // The store holds every image's files too, compressed, but no image was built since the keys.
    let all = patterns(control.iter().chain(&first).chain(&second).collect());
    let script = format!("grep -rlF {all} . ../store/objects ../store/steps");
    assert_eq!(
        run(trial.project.command("sh").args(["-c", &script]))
            .exits(1)
            .text(),
        ""
    );
}
