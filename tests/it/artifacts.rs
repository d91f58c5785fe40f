//! `kbuild build` and `kbuild show`, for all but images.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{KBUILD, Project, run};

pub const SPEC: &str = r#"
[cluster]
name = "demo"
kubernetes = "1.34"
endpoint = "https://192.0.2.10:6443"

[sources]
kubernetes = ["conda-forge", "release"]

[network]
nodes = "192.0.2.0/24"
pods = "10.244.0.0/16"
services = "10.96.0.0/12"

[ssh]
user = "root"
authorized_keys = []

[cache]

[images.node]
base = "debian:trixie"
recipes = ["kubernetes"]
packages = ["nfs-common"]
arch = "amd64"
files."/etc/issue" = { text = "Built by kbuild\n" }

[pools.control]
role = "control-plane"
image = "node"
hosts = { cp-1 = "192.0.2.10" }

[pools.workers]
role = "worker"
image = "node"
hosts = { w-1 = "192.0.2.21", w-2 = "192.0.2.22" }
labels = { tier = "general" }
taints = ["dedicated=batch:NoSchedule"]
sysctls = { "vm.max_map_count" = 262144 }
files."/etc/motd" = { text = "hello\n", mode = "0644" }
"#;

const BUILD: [&str; 6] = [
    "build",
    "--json",
    "cert",
    "cloud-init",
    "config",
    "ignition",
];
const NOTHING: [&str; 0] = [];

pub fn files_under(root: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        if let Ok(children) = fs::read_dir(&path) {
            pending.extend(children.map(|child| child.unwrap().path()));
        } else {
            let name = path.strip_prefix(root).unwrap().display().to_string();
            files.insert(name, fs::read(&path).unwrap());
        }
    }
    files
}

/// The keys that were added, removed or given another value.
pub fn changed<T: PartialEq>(old: &BTreeMap<String, T>, new: &BTreeMap<String, T>) -> Vec<String> {
    let keys = BTreeSet::from_iter(old.keys().chain(new.keys())).into_iter();
    let keys = keys.filter(|key| old.get(*key) != new.get(*key));
    keys.cloned().collect()
}

/// One field of each artifact that `args` build.
fn column(project: &Project, args: &[&str], field: &str) -> BTreeMap<String, Value> {
    let result = project.kbuild(args).ok().json();
    let rows = result["artifacts"].as_array().unwrap().iter();
    rows.map(|row| (row["name"].as_str().unwrap().into(), row[field].clone()))
        .collect()
}

/// The artifacts whose IDs differ after an edit of the spec.
fn effect(project: &Project, old: &str, new: &str) -> Vec<String> {
    let before = column(project, &BUILD, "id");
    project.edit(old, new);
    changed(&before, &column(project, &BUILD, "id"))
}

fn show(project: &Project, name: &str) -> String {
    project.kbuild(&["show", name]).ok().text()
}

#[test]
fn a_second_build_is_cached_needs_no_key_and_leaks_none() {
    let project = Project::new(SPEC);
    let cached = column(&project, &BUILD, "cached");
    assert_eq!(cached.len(), 27);
    assert!(cached.values().all(|cached| cached == false));
    let secrets = files_under(&project.dir);
    fs::remove_file(project.outside("key.txt")).unwrap();
    assert!(
        column(&project, &BUILD, "cached")
            .values()
            .all(|cached| cached == true)
    );
    assert_eq!(files_under(&project.dir), secrets);
    assert!(!project.outside("key.txt").exists());

    let ids = column(&project, &BUILD, "id");
    let ca = show(&project, "cert/ca");
    assert_eq!(
        ids["cert/ca"],
        json!(kbuild_store::Digest::of(ca.as_bytes()))
    );
    let object = project
        .outside("store/objects")
        .join(ids["cert/ca"].as_str().unwrap());
    fs::remove_file(&object).unwrap();
    fs::write(&object, ca.to_lowercase()).unwrap();
    let mut cached = column(&project, &BUILD, "cached");
    cached.retain(|_, cached| cached == false);
    assert_eq!(Vec::from_iter(cached.keys()), ["cert/ca"]);

    for (name, bytes) in files_under(&project.outside("")) {
        assert!(
            !String::from_utf8_lossy(&bytes).contains("PRIVATE KEY"),
            "{name}"
        );
    }
}

#[test]
fn a_pools_file_changes_its_config_and_nothing_else() {
    let project = Project::new(SPEC);
    assert_eq!(effect(&project, "hello", "hullo"), ["config/workers"]);
    for (old, new) in [
        ("[network]", "# A comment.\n\n[network]"),
        (", mode = \"0644\"", ""),
        ("user = \"root\"\nauthorized_keys = []", ""),
        (
            "[cache]",
            "[ignition]\nversion = \"3.3\"\n[secrets]\nrecipients = []",
        ),
        (
            "role = \"worker\"\nimage = \"node\"",
            "image = \"node\"\nrole = \"worker\"",
        ),
        (
            r#"w-1 = "192.0.2.21", w-2 = "192.0.2.22""#,
            r#"w-2 = "192.0.2.22", w-1 = "192.0.2.21""#,
        ),
    ] {
        assert_eq!(effect(&project, old, new), NOTHING, "{old}");
    }
}

#[test]
fn an_edited_source_is_noticed_and_the_umask_is_not() {
    let project = Project::new(&SPEC.replace("text = \"hello\\n\"", "source = \"motd\""));
    let id_under = |umask: &str, text: &str| {
        let script = "umask $1; rm -f motd; echo $2 >motd; touch -d @9 motd
            exec \"$0\" build --json config/workers";
        let ran = run(project
            .command("sh")
            .args(["-c", script, KBUILD, umask, text]));
        ran.ok().json()["artifacts"][0]["id"].clone()
    };
    assert_eq!(id_under("022", "one"), id_under("027", "one"));
    assert_ne!(id_under("022", "one"), id_under("022", "two"));
}

#[test]
fn a_certificate_is_reissued_only_when_its_names_change() {
    let names = "[cluster]\nextra_names = [\"api.example.com\"]";
    let project = Project::new(&SPEC.replace("[cluster]", names));
    let (one, two) = (r#""api.example.com""#, r#""api.example.com", "192.0.2.40""#);
    let reordered = r#""192.0.2.40", "API.example.com""#;
    assert_eq!(effect(&project, one, two), ["cert/apiserver/cp-1"]);
    assert_eq!(effect(&project, two, reordered), NOTHING);
    assert_eq!(
        effect(&project, "192.0.2.22", "192.0.2.23"),
        ["cert/kubelet-server/w-2"]
    );

    project.edit(reordered, one);
    let ran = project.kbuild(&["build", "-v", "cert/"]).ok();
    ran.says(&["cert/apiserver/cp-1: names changed: 192.0.2.40 removed"]);
}

#[test]
fn config_and_a_spec_without_kubernetes_make_no_secrets() {
    let plain = "[cluster]\nname = \"p\"\n[pools.a]\nrole = \"plain\"\nhosts = { h = \"h.test\" }";
    for (spec, args) in [(SPEC, &["build", "config/"][..]), (plain, &["build"])] {
        let project = Project::new(spec);
        assert!(project.kbuild(args).ok().text().contains("config/"));
        assert_eq!(fs::read_dir(&project.dir).unwrap().count(), 1);
        assert!(!project.outside("key.txt").exists());
    }
}

#[test]
fn names_and_prefixes_select() {
    let project = Project::new(SPEC);
    let names = |prefix| column(&project, &["build", "--json", prefix], "id").into_keys();
    assert!(names("cloud-init/workers").eq(["cloud-init/workers"]));
    assert!(names("ignition/workers/").eq(["ignition/workers/w-1", "ignition/workers/w-2"]));
    assert_eq!(
        show(&project, "cert/apiserver"),
        show(&project, "cert/apiserver/cp-1")
    );
    for (command, name, hint) in [
        ("build", "confg/", "did you mean \"config\""),
        ("build", "config/wrokers", "did you mean \"config/workers\""),
        ("build", "confg/workers", "did you mean \"config/workers\""),
        ("build", "config/é", "`config/control` or `config/workers`"),
        ("build", "x/y/z/w", "`cert/`, `cloud-init/`"),
        ("show", "cert/kubelet-client", "`cert/kubelet-client/w-2`"),
        ("show", "cert/admn", "did you mean \"cert/admin\""),
    ] {
        project.kbuild(&[command, name]).exits(2).says(&[hint]);
    }
}

#[test]
fn etcds_certificates_follow_its_pool() {
    let project = Project::new(SPEC);
    let pool = "[pools.etcd]\nrole = \"etcd\"\nimage = \"node\"\nhosts = { e-1 = \"192.0.2.5\" }";
    let mut differing = effect(&project, "[cache]", pool);
    differing.retain(|name| name.starts_with("cert/"));
    assert_eq!(differing.remove(0), "cert/apiserver-etcd-client");
    let expected = [
        "client-ca",
        "peer/cp-1",
        "peer/e-1",
        "server/cp-1",
        "server/e-1",
    ];
    assert_eq!(differing, expected.map(|name| format!("cert/etcd-{name}")));
}

#[test]
#[ignore = "needs tests/run"]
fn a_terminal_gets_text_but_no_tarball() {
    let project = Project::new(SPEC);
    let on_terminal = |name: &str| {
        let line = format!("'{KBUILD}' show {name}");
        run(project.command("script").args(["-qec", &line, "/dev/null"]))
    };
    assert!(
        on_terminal("config/workers")
            .exits(2)
            .text()
            .contains("> FILE")
    );
    assert!(
        on_terminal("cloud-init/workers")
            .ok()
            .text()
            .contains("#cloud-config")
    );
}

#[test]
#[ignore = "needs tests/run"]
fn openssl_accepts_each_certificate_for_its_use_and_no_other() {
    let names = "[cluster]\nextra_names = [\"api.example.com\", \"2001:db8::40\"]";
    let project = Project::new(&SPEC.replace("[cluster]", names));
    let openssl = |args: &str| run(project.command("openssl").args(args.split(' ')));
    let cas = ["ca", "etcd-ca", "front-proxy-ca"];
    for ca in cas {
        project.write(ca, show(&project, &format!("cert/{ca}")));
    }
    let api = "cp-1 192.0.2.10 10.96.0.1 kubernetes kubernetes.default kubernetes.default.svc \
               kubernetes.default.svc.cluster.local api.example.com 2001:db8::40 127.0.0.1";
    let etcd = "cp-1 192.0.2.10 localhost 127.0.0.1";
    #[rustfmt::skip]
    let expected = [
        ("admin", "ca", "CN=kubernetes-admin,O=kubeadm:cluster-admins", "client", ""),
        ("super-admin", "ca", "CN=kubernetes-super-admin,O=system:masters", "client", ""),
        ("controller-manager", "ca", "CN=system:kube-controller-manager", "client", ""),
        ("scheduler", "ca", "CN=system:kube-scheduler", "client", ""),
        ("apiserver", "ca", "CN=kube-apiserver", "server", api),
        ("apiserver-kubelet-client", "ca", "CN=kube-apiserver-kubelet-client,O=kubeadm:cluster-admins", "client", ""),
        ("kubelet-client/w-1", "ca", "CN=system:node:w-1,O=system:nodes", "client", ""),
        ("kubelet-server/w-1", "ca", "CN=system:node:w-1,O=system:nodes", "server", "w-1 192.0.2.21"),
        ("front-proxy-client", "front-proxy-ca", "CN=front-proxy-client", "client", ""),
        ("etcd-server", "etcd-ca", "CN=cp-1", "server client", etcd),
        ("etcd-peer", "etcd-ca", "CN=cp-1", "server client", etcd),
        ("etcd-healthcheck-client", "etcd-ca", "CN=kube-etcd-healthcheck-client", "client", ""),
        ("apiserver-etcd-client", "etcd-ca", "CN=kube-apiserver-etcd-client", "client", ""),
    ];
    let now = time::OffsetDateTime::now_utc().unix_timestamp();
    let mut serials = BTreeSet::new();
    for (name, signer, subject, uses, hosts) in expected {
        project.write("leaf", show(&project, &format!("cert/{name}")));
        let verifies = |ca: &str, option: &str| {
            openssl(&format!("verify -x509_strict -CAfile {ca} {option} leaf")).code == Some(0)
        };
        for ca in cas {
            assert_eq!(verifies(ca, "-auth_level 2"), ca == signer, "{name} {ca}");
        }
        for purpose in ["server", "client"] {
            let fits = verifies(signer, &format!("-purpose ssl{purpose}"));
            assert_eq!(fits, uses.contains(purpose), "{name} {purpose}");
        }
        for host in hosts.split_whitespace().chain(["w-2", "192.0.2.22"]) {
            let kind = host
                .parse::<std::net::IpAddr>()
                .map_or("hostname", |_| "ip");
            let fits = verifies(signer, &format!("-verify_{kind} {host}"));
            assert_eq!(fits, hosts.contains(host), "{name} {host}");
        }
        for (hours, fits) in [(-14, true), (364 * 24, true), (366 * 24, false)] {
            assert_eq!(
                verifies(signer, &format!("-attime {}", now + hours * 3600)),
                fits
            );
        }
        let text = openssl("x509 -in leaf -noout -text -nameopt RFC2253")
            .ok()
            .text();
        assert!(text.contains(&format!("Subject: {subject}\n")), "{text}");
        assert!(
            text.contains("P-256") && text.contains("CA:FALSE"),
            "{text}"
        );
        assert!(serials.insert(openssl("x509 -in leaf -noout -serial").ok().text()));
    }
    project.write("sa", show(&project, "cert/sa"));
    assert!(
        openssl("rsa -pubin -in sa -noout -text")
            .ok()
            .text()
            .contains("2048 bit")
    );
}

#[test]
#[ignore = "needs tests/run"]
fn user_data_is_valid_and_reads_back_the_same() {
    let maker = Project::empty();
    run(maker
        .command("ssh-keygen")
        .args(["-qtrsa", "-N", "", "-C", "", "-fkey"]))
    .ok();
    let rsa = format!("{} a: b #c \"Grüße\" \\n 🔑", maker.read("key.pub").trim());
    let fields: [&[u8]; 4] = [
        b"sk-ecdsa-sha2-nistp256@openssh.com",
        b"nistp256",
        &[4; 65],
        b"ssh:",
    ];
    let blob = fields.map(|field| [&(field.len() as u32).to_be_bytes(), field].concat());
    let blob = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, blob.concat());
    let token = format!("sk-ecdsa-sha2-nistp256@openssh.com {blob}");

    for (user, host, version, keys) in [
        ("root", "010", "3.3", vec![]),
        ("root", "1e3", "3.0", vec![&token]),
        ("off", "2024-01-02", "3.2", vec![&token, &rsa]),
    ] {
        let listed = json!([&keys[..], &keys[..]].concat());
        let project = Project::new(&format!(
            "[cluster]\nname = 'null'\n[ssh]\nuser = '{user}'\nauthorized_keys = {listed}\n\
             [ignition]\nversion = '{version}'\n\
             [pools.no]\nrole = 'plain'\nhosts = {{ {host} = '192.0.2.1' }}"
        ));
        let keys = json!((!keys.is_empty()).then_some(keys));
        let tool = |name: &str, args: &[&str]| run(project.command(name).args(args)).ok();

        project.write("yaml", show(&project, &format!("cloud-init/no/{host}")));
        tool("cloud-init", &["schema", "--config-file", "yaml"]);
        let script = "import json, yaml; print(json.dumps(yaml.safe_load(open('yaml'))))";
        let read = tool("/usr/bin/python3", &["-c", script]).json();
        assert_eq!(read["hostname"], host);
        assert_eq!(read["disable_root"], user != "root");
        assert_eq!(read["users"][0]["name"], user);
        assert_eq!(read["users"][0]["sudo"].is_string(), user != "root");
        assert_eq!(read["users"][0]["ssh_authorized_keys"], keys);
        let identity = read["write_files"][0]["content"].as_str().unwrap();
        assert_eq!(
            serde_json::from_str::<Value>(identity).unwrap(),
            json!({ "format": 1, "cluster": "null", "pool": "no", "host": host })
        );

        let ignition = project
            .kbuild(&["show", &format!("ignition/no/{host}")])
            .ok();
        project.write("ignition", &ignition.stdout);
        let verdict = tool("ignition-validate", &["ignition"]);
        assert_eq!(verdict.text() + &verdict.stderr, "");
        let read = ignition.json();
        assert_eq!(read["ignition"]["version"], format!("{version}.0"));
        assert_eq!(read["passwd"]["users"][0]["sshAuthorizedKeys"], keys);
        let sudoers = &read["storage"]["files"][2]["path"];
        assert_eq!(sudoers == "/etc/sudoers.d/kbuild", user != "root");
    }
}
