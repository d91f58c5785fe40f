use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use super::*;
use crate::secrets::Secrets;

const SPEC: &str = include_str!("../../examples/demo/kbuild.toml");
const ETCD_POOL: &str = "[pools.etcd]\nrole = 'etcd'\nimage = 'node'\nhosts.e-1 = '192.0.2.5'\n";

fn cluster(more: &str) -> Cluster {
    let files = |path: &Path| Ok(Arc::from(path.as_os_str().as_encoded_bytes()));
    let checked = crate::spec::parse("spec", format!("{SPEC}{more}").as_bytes(), &files);
    checked
        .value
        .unwrap_or_else(|| panic!("{:?}", checked.diagnostics))
}

/// All that the first host of `pool` gets.
fn host(cluster: &Cluster, pool: &str) -> Bundle {
    let pool = &cluster.pools[pool];
    let secrets = Secrets::read(Path::new("/nonexistent"), "demo").unwrap();
    let host = pool.hosts.values().next().unwrap();
    let mut bundle = shared(cluster, pool, &pool.config).unwrap();
    bundle
        .entries
        .extend(identity(cluster, pool, host, &secrets).unwrap().entries);
    bundle
}

fn text(bundle: &Bundle, path: &str) -> String {
    String::from_utf8_lossy(&bundle.entries[path].content.body().unwrap().bytes).into_owned()
}

fn secrets_of(bundle: &Bundle) -> BTreeSet<String> {
    let bodies = bundle
        .entries
        .values()
        .filter_map(|entry| entry.content.body());
    bodies
        .flat_map(|body| &body.secrets)
        .map(|(_, name)| name.to_string())
        .collect()
}

/// What restarts on `pool` when `more` is added to the spec.
fn restarts(pool: &str, more: &str) -> Vec<String> {
    let (old, new) = (host(&cluster(""), pool), host(&cluster(more), pool));
    let is_changed = |path: &str, content| {
        old.entries
            .get(path)
            .is_none_or(|old| old.content != content)
    };
    let changed = new
        .entries
        .iter()
        .filter(|(path, entry)| is_changed(path, entry.content.clone()));
    let units: BTreeSet<_> = changed
        .flat_map(|(_, entry)| entry.restart.clone())
        .collect();
    units.into_iter().collect()
}

#[test]
fn no_two_roles_share_a_key_and_each_key_is_issued() {
    let cluster = cluster(ETCD_POOL);
    let [etcd, control, worker] =
        ["etcd", "control", "workers"].map(|pool| secrets_of(&host(&cluster, pool)));
    assert!(
        etcd.is_disjoint(&control) && etcd.is_disjoint(&worker) && control.is_disjoint(&worker)
    );
    assert_eq!(
        Vec::from_iter(&worker),
        ["cert/kubelet-client/w-1", "cert/kubelet-server/w-1"]
    );

    let wanted = crate::pki::wanted(&cluster).unwrap();
    for name in etcd.iter().chain(&control) {
        assert!(
            wanted.iter().any(|wanted| wanted.name.as_str() == name),
            "{name}"
        );
    }
}

#[test]
fn every_file_that_a_unit_names_is_delivered() {
    for more in ["", ETCD_POOL] {
        let cluster = cluster(more);
        for pool in cluster.pools.keys() {
            let bundle = host(&cluster, pool);
            let all: String = bundle
                .entries
                .keys()
                .map(|path| text(&bundle, path))
                .collect();
            let words = all.split(|c: char| c.is_whitespace() || "\"=".contains(c));
            for path in words.map(|word| word.replace(LIVE_DIR, SEED_DIR)) {
                assert!(
                    !path.starts_with("/etc/kubernetes/") || bundle.entries.contains_key(&path),
                    "{pool}: {path}"
                );
            }
        }
    }
}

#[test]
fn a_setting_restarts_only_what_reads_it() {
    assert_eq!(
        restarts("workers", "kubelet.max-pods = 200"),
        ["kubelet.service"]
    );
    let nothing: [&str; 0] = [];
    assert_eq!(restarts("control", "kubelet.max-pods = 200"), nothing);
    assert_eq!(restarts("workers", "kubelet.max-pods = 110"), nothing);
    assert_eq!(
        restarts(
            "workers",
            "[kubernetes]\nregistry_mirrors.'a.io' = ['https://b.io']"
        ),
        nothing
    );
    assert_eq!(
        restarts("workers", "[kubernetes.proxy]\nhttps = 'http://p:3128'"),
        ["containerd.service"]
    );

    let oidc = "[kubernetes.oidc]\nissuer = 'https://id.example.com'\nclient_id = 'k8s'";
    assert_eq!(restarts("control", oidc), ["kube-apiserver.service"]);
    assert_eq!(restarts("workers", oidc), nothing);
}

#[test]
fn only_flags_that_move_pods_drain() {
    let drains = |more| {
        host(&cluster(more), "workers")
            .entries
            .values()
            .filter(|entry| entry.drain)
            .count()
    };
    assert_eq!(drains("kubelet.max-pods = 200"), drains(""));
    assert_eq!(
        drains("kubelet.cpu-manager-policy = 'static'"),
        drains("") + 1
    );
}

#[test]
fn users_flags_stay_text() {
    let flags = "[roles.control-plane.apiserver]\nx = '$HOME %h \"a\" \\'\nservice-account-issuer = ['a', 'b']\ny = ['a', 'b']";
    let unit = text(
        &host(&cluster(flags), "control"),
        "/etc/systemd/system/kube-apiserver.service",
    );
    for line in [
        r#""--x=$$HOME %%h \"a\" \\""#,
        "\"--y=a,b\"",
        "-issuer=a\"",
        "-issuer=b\"",
    ] {
        assert!(unit.contains(line), "{line} in {unit}");
    }
}

#[test]
fn parts_that_are_turned_off_leave_no_unit_or_right_behind() {
    let cluster = cluster("[kubernetes]\npod_network = false\nkube_proxy = false\ndns = false");
    let bundle = host(&cluster, "control");
    for unit in [
        "kbuild-network.service",
        "kube-proxy.service",
        "coredns.service",
    ] {
        assert!(!bundle.units.contains_key(unit), "{unit}");
        assert!(
            bundle
                .entries
                .values()
                .all(|entry| !entry.restart.contains(unit)),
            "{unit}"
        );
    }
    assert!(text(&bundle, "/etc/kubernetes/kubelet.json").contains("10.96.0.10"));
    assert!(text(&bundle, "/etc/containerd/config.toml").contains("/opt/cni/bin"));
    assert!(text(&bundle, "/etc/kubernetes/addons/000-kbuild.json").contains("\"rules\": []"));
}

#[test]
fn only_naming_node_restriction_turns_it_off() {
    let plugins = |flag: &str| {
        let cluster = cluster(&format!("[roles.control-plane.apiserver]\n{flag}"));
        let unit = text(
            &host(&cluster, "control"),
            "/etc/systemd/system/kube-apiserver.service",
        );
        let rest = unit.split_once("--enable-admission-plugins=").unwrap().1;
        rest.split_once('"').unwrap().0.to_owned()
    };
    assert_eq!(
        plugins("enable-admission-plugins = ['A']"),
        "NodeRestriction,A"
    );
    assert_eq!(
        plugins("enable-admission-plugins = ['A', 'NodeRestriction']"),
        "A,NodeRestriction"
    );
    assert_eq!(
        plugins("disable-admission-plugins = ['NodeRestriction']"),
        ""
    );
}
