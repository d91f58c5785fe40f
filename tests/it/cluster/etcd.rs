//! Snapshots of etcd, and changes to its members.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{Cluster, changes, eventually, example_with, ready_nodes, up};
use crate::support::Project;
use crate::trial::Trial;

const ETCDCTL: &str = "etcdctl --endpoints https://127.0.0.1:2379 \
    --cacert /etc/kubernetes/pki/etcd-ca.crt \
    --cert /var/lib/kubernetes/pki/etcd-healthcheck-client.crt \
    --key /etc/kubernetes/pki/etcd-healthcheck-client.key";

/// No call here has both a whole snapshot and `--yes`, so none reaches for a host.
#[test]
fn a_damaged_snapshot_or_a_wrong_call_is_refused_before_any_host_is_asked() {
    let project = Project::new(include_str!("../../../src/spec/tests/demo.toml"));
    let mut whole = vec![0; 8192];
    whole[16..20].copy_from_slice(&[0xED, 0xDA, 0x0C, 0xED]);
    whole.extend(Sha256::digest(&whole));
    let mut flipped = whole.clone();
    flipped[5000] = 1;
    for (bytes, status, said) in [
        (&whole[..], 2, "pass --yes"),
        (&flipped, 1, "does not match its checksum"),
        (&whole[..8192], 1, "cut short"),
        (b"\x1f\x8b", 1, "unpack it first"),
        (b"", 1, "no snapshot of etcd"),
    ] {
        project.write("s.db", bytes);
        let ran = project.kbuild(&["etcd", "restore", "s.db"]);
        ran.exits(status).says(&["s.db", said]);
    }
    (project.kbuild(&["etcd", "restore", "none.db"]).exits(1)).says(&["none.db"]);
    (project.kbuild(&["etcd", "snapshot", "."]).exits(2)).says(&["no plain file"]);
    let from_worker = project.kbuild(&["etcd", "snapshot", "--from", "w-1"]);
    from_worker.exits(2).says(&["a host that runs etcd"]);
}

/// The example's control plane, and `pools`.
fn small(pools: &str) -> Trial {
    up(example_with(pools), &[])
}

/// Each one's name, with a `?` for a learner, and its ID.
fn members(trial: &Trial, host: &str) -> (String, Vec<u64>) {
    let list = format!("{ETCDCTL} member list -w json");
    let list = trial.ssh(host, &list).ok().json();
    let all = list["members"].as_array().unwrap().iter().map(|it| {
        let mark = if it["isLearner"] == true { "?" } else { "" };
        let name = it["name"].as_str().unwrap_or_default();
        (format!("{name}{mark}"), it["ID"].as_u64().unwrap())
    });
    let mut all = Vec::from_iter(all);
    all.sort();
    let (names, ids): (Vec<_>, _) = all.into_iter().unzip();
    (names.join(" "), ids)
}

/// Makes ConfigMaps throughout `work`, and gives those that the API acknowledged.
fn under_load(trial: &Trial, work: impl FnOnce()) -> Vec<String> {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::SeqCst);
        }
    }
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let names = (0..).map(|count| format!("load-{count}"));
            let names = names.take_while(|_| !is_over.load(Ordering::SeqCst));
            Vec::from_iter(names.filter(|name| {
                std::thread::sleep(std::time::Duration::from_millis(300));
                trial.kubectl(&format!("create configmap {name}")).code == Some(0)
            }))
        });
        let stop = Stop(&is_over);
        work();
        drop(stop);
        writer.join().unwrap()
    })
}

fn revision(trial: &Trial) -> u64 {
    let list = trial.kubectl("get --raw /api/v1/namespaces").ok().json();
    let version = list["metadata"]["resourceVersion"].as_str().unwrap();
    version.parse().unwrap()
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run --full"]
    fn a_snapshot_restored_onto_fresh_nodes_brings_the_objects_back() {
        let trial = small("");
        let project = &trial.project;
        let secret = "create secret generic kept --from-literal=word=hello";
        eventually("a Secret", || trial.kubectl(secret));
        let taken = trial.cli("etcd snapshot s.db --json").ok().json();
        let file = fs::metadata(project.path("s.db")).unwrap();
        assert_eq!(file.permissions().mode() & 0o777, 0o600);
        assert_eq!(taken["size"], file.len());
        trial.ssh("cp-1", "! ls -d /var/lib/kbuild-etcd.*").ok();
        // What runs before an upgrade, here with room for one.
        project.write("host.sh", kbuild::etcd::SCRIPT);
        let keep = "kbuild ssh cp-1 -- sh -s keep-snapshot - /var/kept 1 before-upgrade <host.sh";
        let older = "mkdir /var/kept && touch /var/kept/before-upgrade-2000.db";
        trial.ssh("cp-1", older).ok();
        let said = trial.run(&["sh", "-c", keep]).ok().text();
        let check =
            "etcdutl snapshot status /var/kept/* >&2 && stat -c 'kbuild: %n %a' /var/kept/*";
        let found = trial.ssh("cp-1", check).ok().text();
        assert_eq!(found, format!("{} 600\n", said.trim()));
        trial.kubectl("create configmap later").ok();
        let assert_restored = |before: u64| {
            let word = trial.kubectl("get secret kept -o jsonpath={.data.word}");
            assert_eq!(word.ok().text(), "aGVsbG8=");
            (trial.kubectl("get configmap later").exits(1)).says(&["NotFound"]);
            assert!(revision(&trial) > before);
        };

        // Outside the trial the secrets are others. Without --yes, no host is asked.
        let outside = || project.kbuild(&["etcd", "restore", "s.db"]).exits(1);
        outside().says(&["kbuild.secrets has no key"]);
        project.kbuild(&["build", "cert/"]).ok();
        outside().says(&["kbuild.secrets does not decrypt"]);

        // Two fresh machines, of which one takes the address and so ends the old one.
        let before = revision(&trial);
        project.edit(
            "cp-1 = \"192.0.2.10\"",
            "cp-2 = \"192.0.2.10\", cp-3 = \"192.0.2.11\"",
        );
        trial.up(&["--no-apply"]).ok();
        let restored = trial.cli("etcd restore s.db --yes --json").ok().json();
        assert_eq!(restored["kept"]["cp-2"], Value::Null);
        assert_eq!(restored["is_serving"], false);
        trial.up(&[]).ok();
        assert_restored(before);
        assert_eq!(members(&trial, "cp-2").0, "cp-2 cp-3");

        // The same snapshot once more, over a cluster that runs.
        trial.kubectl("create configmap later").ok();
        let before = revision(&trial);
        let restored = trial.cli("etcd restore s.db --yes --json").ok().json();
        assert_eq!(restored["is_serving"], true);
        assert_restored(before);
        let kept = restored["kept"]["cp-3"].as_str().unwrap();
        let holds_it = format!("grep -q configmaps/default/later {kept}/member/snap/db");
        trial.ssh("cp-3", &holds_it).ok();
        trial.cli("wait").ok();

        // From two members to one, and a control plane joins that one.
        project.edit(", cp-3 = \"192.0.2.11\"", "");
        trial.cli("reapply --yes").ok();
        assert_eq!(members(&trial, "cp-2").0, "cp-2");
        trial.kbuild(&["stop", "cp-3"]).ok();
        let old = "cp-2 = \"192.0.2.10\"";
        project.edit(old, &format!("{old}, cp-4 = \"192.0.2.12\""));
        trial.up(&[]).ok();
        assert_eq!(members(&trial, "cp-4").0, "cp-2 cp-4");
        assert!(ready_nodes(&trial).contains(&"cp-4".into()));
        trial.cli("plan --exit-code").ok();
    }

    #[test]
    #[ignore = "needs tests/run --full"]
    fn with_sudo_a_host_joins_on_a_new_image_and_a_broken_restore_is_finished() {
        let trial = crate::trial::with_example_image(
            "endpoint = 'https://192.0.2.10:6443'",
            "[ssh]\nuser = 'ops'\n[pools]\n\
             etcd = { role = 'etcd', image = 'node', hosts = { e-1 = '192.0.2.5' } }\n\
             control = { role = 'control-plane', image = 'node', hosts.cp-1 = '192.0.2.10' }\n",
        );
        let project = &trial.project;
        trial.up(&[]).ok();
        trial.kubectl("create configmap kept").ok();
        trial.cli("etcd snapshot s.db").ok();
        trial.kubectl("create configmap later").ok();

        let first = "e-1 = '192.0.2.5'";
        project.edit(first, &format!("{first}, e-2 = '192.0.2.6'"));
        trial.up(&["--no-apply"]).ok();
        project.edit("[images.node]", "[images.node]\nfiles.'/etc/new'.text = ''");
        let joined = trial.cli("reapply --yes --host e-2").ok();
        joined.says(&["e-2 is a voting member"]);
        trial.ssh("e-2", "test -e /etc/new").ok();

        // The API server has not heard of e-2.
        trial.cli("reapply --yes --config-only --host e-1").ok();
        let spec = project.read("kbuild.toml");
        project.edit(&format!("{first}, "), "");
        let refused = trial.cli("reapply --yes --config-only").exits(1);
        refused.says(&["on cp-1 knows no healthy member"]);
        project.write("kbuild.toml", spec);

        // A mount point cannot be moved, so this ends with new data on one member and old on the other.
        let data = "/var/lib/etcd/member";
        (trial.ssh("e-2", &format!("sudo mount --bind {data} {data}"))).ok();
        let broken = trial.cli("etcd restore s.db --yes").exits(1);
        broken.says(&["e-1 keeps its old data", "run it again"]);
        let plan = trial.cli("plan --config-only").text();
        assert!(plan.contains("e-2") && !plan.contains("etcd: "), "{plan}");
        trial.ssh("e-2", &format!("sudo umount {data}")).ok();
        trial.cli("etcd restore s.db --yes").ok();
        trial.kubectl("get configmap kept").ok();
        (trial.kubectl("get configmap later").exits(1)).says(&["NotFound"]);
    }

    #[test]
    #[ignore = "needs tests/run --full"]
    fn a_member_is_replaced_under_load_with_no_write_lost() {
        let trial = small(
            "[pools.etcd]\nrole = 'etcd'\nimage = 'node'\n\
             hosts = { e-1 = '192.0.2.5', e-2 = '192.0.2.6', e-3 = '192.0.2.7' }\n",
        );
        let project = &trial.project;
        let start_of = |host| changes::starts(&trial, host)["etcd.service"].clone();
        let starts = ["e-2", "e-3"].map(start_of);

        project.edit("e-1 = '192.0.2.5'", "e-4 = '192.0.2.8'");
        // While the new host is off, the old one stays.
        (trial.cli("reapply --yes").exits(1)).says(&["e-4 cannot be asked", "e-1 is not removed"]);
        trial.up(&["--no-apply"]).ok();
        let plan = trial.cli("plan --exit-code").exits(3).text();
        assert!(plan.contains("join as a learner"), "{plan}");
        assert!(plan.contains("remove the member e-1"), "{plan}");
        // What a run leaves that is interrupted after its first change.
        let add = format!("{ETCDCTL} member add e-4 --learner --peer-urls=https://192.0.2.8:2380");
        trial.ssh("e-2", &add).ok();
        let written = under_load(&trial, || {
            eprint!("{}", trial.cli("reapply --yes").ok().stderr)
        });
        assert_eq!(members(&trial, "e-4").0, "e-2 e-3 e-4");
        assert_eq!(["e-2", "e-3"].map(start_of), starts);
        trial.kbuild(&["stop", "e-1"]).ok();
        let all = trial.kubectl("get configmaps -o name").ok().text();
        let keys =
            format!("{ETCDCTL} get --consistency=s --keys-only --prefix /registry/configmaps");
        let on_the_new = trial.ssh("e-4", &keys).ok().text();
        assert!(written.len() >= 10, "{written:?}");
        for name in &written {
            let line = format!("/{name}\n");
            assert!(all.contains(&line) && on_the_new.contains(&line), "{name}");
        }
        eprintln!("{} writes were acknowledged", written.len());
        trial.cli("plan --exit-code").ok();

        // With one member off, removing another would end the quorum, and no flag allows that.
        trial.kbuild(&["stop", "e-3"]).ok();
        let spec = project.read("kbuild.toml");
        project.edit("e-4 = '192.0.2.8', ", "");
        (trial.cli("reapply --yes --force").exits(1)).says(&["lose its quorum", "e-3"]);
        project.write("kbuild.toml", spec);

        // The dead one is replaced by a fresh machine at its address.
        project.edit("e-3 =", "e-5 =");
        trial.up(&[]).ok();
        let (names, ids) = members(&trial, "e-5");
        assert_eq!(names, "e-2 e-4 e-5");

        // A member that has lost its data comes back under a new ID.
        let lose = "systemctl stop etcd && rm -r /var/lib/etcd/member";
        trial.ssh("e-4", lose).ok();
        trial.cli("reapply --yes").ok();
        let (names, now) = members(&trial, "e-4");
        assert_eq!(names, "e-2 e-4 e-5");
        assert!(now[1] != ids[1] && (now[0], now[2]) == (ids[0], ids[2]));
        assert_eq!(start_of("e-2"), starts[0]);

        // A run that is killed as its host joins is finished by the next.
        trial.ssh("e-4", lose).ok();
        let until_learner = "kbuild reapply --yes & run=$!; \
            until kbuild ssh e-4 -- test -e /var/lib/etcd/member/wal; do kill -0 $run || exit; done; \
            kill $run; wait $run";
        trial.run(&["sh", "-c", until_learner]);
        eprintln!("it left {}", members(&trial, "e-2").0);
        eventually("the next run", || trial.cli("reapply --yes"));
        assert_eq!(members(&trial, "e-4").0, "e-2 e-4 e-5");
        trial.cli("plan --exit-code").ok();
    }
}
