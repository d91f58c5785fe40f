//! `kbuild-agent pull`, against a store that the test writes itself.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use kbuild_agent::Origin;
use kbuild_agent::config::{Access, Entry, Kind, Layer, SecretRef, Splice};
use kbuild_agent::pull::{
    Layout, NodeStatus, Pointer, PoolKey, Program, Release, SealedSecret, Settings, Voucher,
};
use kbuild_cache::bucket::Bucket;
use kbuild_cache::keys::SigningKey;
use kbuild_store::{Blob, Digest};

use crate::node_services::server::Process;
use crate::servers::{self, Fault, Server};
use crate::support::{AGENT, Project, Ran, eventually, run};

const NODE: &str = "web-1";

fn key(byte: u8) -> SigningKey {
    SigningKey::from_seed(&[byte; 32]).unwrap()
}

fn layer(files: &[(&str, &str)]) -> Layer {
    let entry = |(path, text): &(&str, &str)| (path.parse().unwrap(), Entry::file(text, 0o644));
    Layer {
        entries: files.iter().map(entry).collect(),
        ..Layer::default()
    }
}

/// A pool in a store, and one of its machines.
struct Pool {
    project: Project,
    bucket: Arc<dyn Bucket>,
    layout: Layout,
    key: PoolKey,
    pointer: Pointer,
}

impl Pool {
    fn new(store: &servers::Access) -> Self {
        let (project, pool_key) = (Project::empty(), PoolKey::generate().unwrap());
        let write =
            |file: &str, text: String| project.write(&format!("root/etc/kbuild/{file}"), text);
        let settings = Settings {
            pool_key: None,
            url: store.url.clone(),
            endpoint: Some(store.endpoint.clone()).filter(|it| !it.is_empty()),
            region: None,
            interval: 1,
            root_key: key(1).public(),
        };
        let variables = (store.environment.iter()).filter(|(name, _)| !name.contains("ENDPOINT"));
        let lines = variables.map(|(name, value)| format!("{name}={value}\r\n"));
        write(
            "store.env",
            "# for the store\n".to_owned() + &String::from_iter(lines),
        );
        write(
            "identity.json",
            r#"{"format":1,"cluster":"demo","pool":"web"}"#.into(),
        );
        write("pull.json", settings.to_text().unwrap());
        write("pool.key", pool_key.to_text());
        Self {
            project,
            bucket: store.bucket(),
            layout: Layout::new("demo", "web"),
            key: pool_key,
            pointer: Pointer::new(Voucher::issue(&key(1), "demo", key(2).public(), 1), "web"),
        }
    }

    fn put(&self, bytes: Vec<u8>) -> Digest {
        let digest = Digest::of(&bytes);
        self.bucket
            .put(&self.layout.object(&digest), bytes)
            .unwrap();
        digest
    }

    fn release(&self, files: &[(&str, &str)]) -> Digest {
        self.release_of(&layer(files))
    }

    /// With a second layer, of a file that holds a secret.
    fn release_of(&self, lower: &Layer) -> Digest {
        let secret = SecretRef {
            name: "token".into(),
            version: "1".into(),
        };
        let object = self.put(self.key.seal(&secret, b"hunter2").unwrap());
        let token = Kind::File {
            content: b"token="[..].into(),
            secrets: vec![Splice {
                at: 6,
                secret: secret.clone(),
            }],
            access: Access::root(0o600),
        };
        let mut upper = Layer::default();
        (upper.entries).insert("/etc/token".parse().unwrap(), token.into());
        let release = Release {
            config: self.put(lower.pack().unwrap()),
            host_config: Some(self.put(upper.pack().unwrap())),
            secrets: vec![SealedSecret { secret, object }],
            programs: Vec::new(),
            image: None,
            inputs: None,
            origin: Origin {
                cluster: Some("demo".into()),
                ..Origin::default()
            },
        };
        self.put(release.to_bytes().unwrap())
    }

    fn point(&mut self, change: impl FnOnce(&mut Pointer)) {
        change(&mut self.pointer);
        self.pointer.advance(0);
        self.put_pointer(self.pointer.sign(&key(2)).unwrap());
    }

    fn put_pointer(&self, bytes: Vec<u8>) {
        self.bucket.put(&self.layout.pointer(), bytes).unwrap();
    }

    fn make_stable(&mut self, files: &[(&str, &str)]) -> Digest {
        let release = self.release(files);
        self.point(|pointer| pointer.stable = Some(release));
        release
    }

    fn agent(&self, words: &[&str]) -> Command {
        let mut command = self.project.command(AGENT);
        command.args(words).args(["--root", "root"]);
        command
    }

    fn pull(&self) -> Ran {
        run(&mut self.agent(&["pull", "--once", "--name", NODE]))
    }

    fn status(&self) -> NodeStatus {
        let object = self
            .bucket
            .get(&self.layout.status(NODE), NodeStatus::MAX_BYTES);
        let key = self.key.status_key().unwrap().public();
        let verify = |bytes: &[u8]| NodeStatus::verify(bytes, key, &self.layout, NODE).unwrap();
        (object.unwrap()).map_or_else(NodeStatus::default, |object| verify(&object.bytes))
    }

    fn motd(&self) -> String {
        self.project.read("root/etc/motd")
    }
}

#[test]
fn a_node_takes_the_stable_release_until_it_is_admitted_to_another() {
    let store = Server::start(servers::Kind::Folder);
    let mut pool = Pool::new(&store);
    pool.pull().exits(1).says(&["`kbuild reapply` writes it"]);
    assert_eq!(pool.status().name, NODE);

    let stable = pool.make_stable(&[("/etc/motd", "one")]);
    let candidate = pool.release(&[("/etc/motd", "two")]);
    let admit = |name: &'static str| {
        move |pointer: &mut Pointer| pointer.admitted = [(candidate, [name.into()].into())].into()
    };
    pool.point(admit("web-2"));
    pool.pull().ok();
    assert_eq!(
        (pool.motd(), pool.status().release),
        ("one".into(), Some(stable))
    );
    assert_eq!(pool.project.read("root/etc/token"), "token=hunter2");

    pool.point(admit(NODE));
    pool.pull().ok();
    let status = pool.status();
    assert_eq!(
        (pool.motd(), status.release),
        ("two".into(), Some(candidate))
    );
    assert_eq!((status.agent.pending, status.is_applying), (None, false));

    // Drift is reported, and put right when that is asked for.
    pool.project.write("root/etc/motd", "edited");
    pool.pull().ok();
    assert_eq!(pool.status().agent.drift[0].path, "/etc/motd");
    pool.point(|pointer| pointer.attempt += 1);
    pool.pull().ok();
    assert_eq!(pool.motd(), "two");

    run(&mut pool.agent(&["rollback"])).ok();
    pool.pull().ok();
    assert_eq!(pool.motd(), "two");
}

#[test]
fn programs_are_verified_fetched_once_and_kept_for_one_way_back() {
    let store = Server::start(servers::Kind::Folder);
    let mut pool = Pool::new(&store);
    let give = |pool: &mut Pool, file: &str, motd: &str| {
        let mut lower = layer(&[("/etc/motd", motd)]);
        let target = format!("/opt/kbuild/programs/{file}");
        let link = Kind::Symlink { target }.into();
        (lower.entries).insert("/opt/kbuild/bin/tool".parse().unwrap(), link);
        let key = pool.layout.object(&pool.release_of(&lower));
        let stored = pool.bucket.get(&key, Release::MAX_BYTES).unwrap().unwrap();
        let mut release = Release::parse(&stored.bytes).unwrap();
        let (file, object) = (file.to_owned(), Blob::of(file.as_bytes()));
        release.programs.push(Program { file, object });
        let release = pool.put(release.to_bytes().unwrap());
        pool.point(|pointer| pointer.stable = Some(release));
    };
    let folder = pool.project.path("root/opt/kbuild/programs");
    let held = || Vec::from_iter(crate::artifacts::files_under(&folder).into_keys());
    let first = pool.layout.object(&Digest::of(b"a"));

    give(&mut pool, "a", "one");
    pool.bucket.put(&first, b"x".into()).unwrap();
    pool.pull().exits(1).says(&["damaged in the store"]);
    assert!(held().is_empty());
    pool.put(b"a".into());
    pool.pull().ok();
    pool.bucket.delete(&first).unwrap();
    give(&mut pool, "a", "two");
    pool.pull().ok();
    assert_eq!(pool.motd(), "two");

    for (file, kept) in [("b", ["a", "b"]), ("c", ["b", "c"])] {
        pool.put(file.into());
        give(&mut pool, file, "two");
        pool.pull().ok();
        assert_eq!(held(), kept);
    }
}

#[test]
fn a_pointer_that_is_unsigned_foreign_older_or_revoked_is_refused() {
    let store = Server::start(servers::Kind::Folder);
    let mut pool = Pool::new(&store);
    let good = pool.make_stable(&[("/etc/motd", "good")]);
    pool.point(|_| {});
    pool.pull().ok();

    let bad = pool.release(&[("/etc/motd", "bad")]);
    let signed = |root, cluster, name: &str, generation, serial, release| {
        let voucher = Voucher::issue(&key(root), cluster, key(3).public(), generation);
        let mut pointer = Pointer::new(voucher, name);
        (pointer.serial, pointer.stable) = (serial, Some(release));
        String::from_utf8(pointer.sign(&key(3)).unwrap()).unwrap()
    };
    let refuses = |pointer: String, why: &str| {
        pool.put_pointer(pointer.into());
        pool.pull().exits(1).says(&[why]);
        assert!(pool.status().problem.unwrap().contains(why));
        assert_eq!(
            (pool.motd(), pool.status().release),
            ("good".into(), Some(good))
        );
    };
    let sound = signed(1, "demo", "web", 1, 9, bad);
    refuses(sound.lines().next().unwrap().into(), "is not signed");
    refuses(
        sound.replace("\"serial\":9", "\"serial\":8"),
        "does not match its signature",
    );
    refuses(signed(9, "demo", "web", 1, 9, bad), "not vouched for");
    refuses(signed(1, "other", "web", 1, 9, bad), "of cluster \"other\"");
    refuses(signed(1, "demo", "db", 1, 9, bad), "for pool \"db\"");
    refuses(signed(1, "demo", "web", 1, 1, bad), "is older");
    refuses(signed(1, "demo", "web", 1, 2, bad), "is older");

    pool.put_pointer(signed(1, "demo", "web", 2, 1, good).into());
    pool.pull().ok();
    refuses(sound, "is revoked");
}

#[test]
fn a_damaged_or_missing_object_changes_nothing_and_is_fetched_again() {
    let store = Server::start(servers::Kind::Folder);
    let mut pool = Pool::new(&store);
    pool.make_stable(&[("/etc/motd", "one")]);
    let objects = pool.bucket.list(&pool.layout.objects()).unwrap();
    assert_eq!(objects.len(), 4);
    for object in objects {
        let sound = pool
            .bucket
            .get(&object.key, 1 << 20)
            .unwrap()
            .unwrap()
            .bytes;
        let mut flipped = sound.clone();
        flipped[sound.len() / 2] ^= 1;
        pool.bucket.put(&object.key, flipped).unwrap();
        pool.pull().exits(1).says(&[&object.key, "is damaged"]);
        pool.bucket.delete(&object.key).unwrap();
        pool.pull().exits(1).says(&["the store lacks"]);
        pool.bucket.put(&object.key, sound).unwrap();
    }
    assert!(!pool.project.path("root/etc/motd").exists());
    pool.pull().ok();
    assert_eq!(pool.motd(), "one");
}

#[test]
fn a_release_that_cuts_the_node_off_is_undone_and_tried_again_only_when_asked() {
    let store = Server::start(servers::Kind::Folder);
    let mut pool = Pool::new(&store);
    let good = pool.make_stable(&[("/etc/motd", "good")]);
    pool.pull().ok();

    let elsewhere = pool.project.outside("elsewhere");
    let settings = pool.project.read("root/etc/kbuild/pull.json");
    let moved = settings.replace(&store.url, elsewhere.to_str().unwrap());
    let bad = pool.make_stable(&[("/etc/motd", "moved"), ("/etc/kbuild/pull.json", &moved)]);
    pool.pull()
        .exits(1)
        .says(&["could no longer reach the store"]);
    let status = pool.status();
    assert_eq!((pool.motd(), status.release), ("good".into(), Some(good)));
    assert_eq!(status.failed.unwrap().release, bad);

    // From here on it would work.
    std::os::unix::fs::symlink(&store.url, elsewhere).unwrap();
    pool.point(|_| {});
    pool.pull().exits(1).says(&["--retry"]);
    assert_eq!(pool.motd(), "good");

    // The attempt may rise before the node is given that release again.
    pool.point(|pointer| (pointer.stable, pointer.attempt) = (Some(good), 1));
    pool.pull().ok();
    pool.point(|pointer| pointer.stable = Some(bad));
    pool.pull().ok();
    assert_eq!((pool.motd(), pool.status().failed), ("moved".into(), None));
}

#[test]
fn a_new_machine_keeps_trying_the_stable_release() {
    let store = Server::start(servers::Kind::Folder);
    let mut pool = Pool::new(&store);
    pool.project.write("root/etc/motd/in-the-way", "");
    let release = pool.make_stable(&[("/etc/motd", "one")]);
    let _daemon = Process::start(&mut pool.agent(&["pull", "--name", NODE]));
    eventually("the failure", || pool.status().failed.is_some());
    fs::remove_dir_all(pool.project.path("root/etc/motd")).unwrap();
    eventually("the release", || pool.status().release == Some(release));
    assert_eq!(pool.status().failed, None);
}

#[test]
fn files_that_are_not_usable_are_named_and_not_quoted() {
    let store = Server::start(servers::Kind::Folder);
    let pool = Pool::new(&store);
    let named = run(&mut pool.agent(&["pull", "--once", "--name", "../pointer"]));
    named.exits(1).says(&["cannot name a node"]);
    for file in ["store.env", "pool.key"] {
        pool.project
            .write(&format!("root/etc/kbuild/{file}"), "\nhunter2\n");
        assert!(
            !pool
                .pull()
                .exits(1)
                .says(&[file])
                .stderr
                .contains("hunter2")
        );
    }
    fs::remove_file(pool.project.path("root/etc/kbuild/pull.json")).unwrap();
    pool.pull()
        .exits(1)
        .says(&["user data of a pool that pulls"]);
}

mod full {
    use kbuild_agent::config::UnitState;

    use super::*;
    use crate::trial::with_example_image;

    /// The store is a folder on the node itself, and the test copies its own there.
    #[test]
    #[ignore = "needs tests/run"]
    fn under_systemd_a_node_undoes_a_bad_unit_and_goes_on_after_a_new_image() {
        let hosts = "[pools.web]\nrole = 'plain'\nimage = 'node'\nhosts.web-1 = '192.0.2.10'\n";
        let trial = with_example_image("", hosts);
        trial.up(&[]).ok();
        let ssh = |script: &str| trial.ssh(NODE, script).ok().text();
        let state = || ssh("systemctl show --value --property=ActiveState kbuild-pull");
        assert_eq!(state(), "inactive\n");

        let store = Server::start(servers::Kind::Folder);
        let mut pool = Pool::new(&store);
        let copy = |from: &str, to: &str| {
            let script =
                format!("tar -cC {from} . | kbuild ssh {NODE} -- 'mkdir -p {to} && tar -xC {to}'");
            trial.run(&["sh", "-c", &script]).ok();
        };
        let status = format!("/var/store/{}", pool.layout.status(NODE));
        let files = pool.project.path("root/etc/kbuild");
        let mut publish = |layer: &Layer| {
            let release = pool.release_of(layer);
            pool.point(|pointer| pointer.stable = Some(release));
            copy(&store.url, "/var/store");
            trial.wait_for(NODE, &format!("grep -q {release} {status}"));
            let text = ssh(&format!("head -1 {status}"));
            (release, serde_json::from_str::<NodeStatus>(&text).unwrap())
        };
        let with_unit = |command: &str| {
            let path = "/etc/systemd/system/app.service";
            let text =
                format!("[Service]\nExecStart={command}\n[Install]\nWantedBy=multi-user.target\n");
            let mut layer = layer(&[(path, &text)]);
            let unit = "app.service".parse().unwrap();
            layer.entries.get_mut(path).unwrap().effects.restart = [unit].into();
            (layer.units).insert("app.service".parse().unwrap(), UnitState::Enabled);
            layer
        };
        copy(files.to_str().unwrap(), "/etc/kbuild");
        ssh(&format!(
            "sed -i 's|{}|/var/store|' /etc/kbuild/pull.json",
            store.url
        ));
        ssh("systemctl start kbuild-pull");
        let (good, _) = publish(&with_unit("sleep infinity"));

        let (_, status) = publish(&with_unit("sh -c 'cat /etc/token; exit 3'"));
        let why = status.failed.unwrap().why;
        assert!(
            why.contains("app.service") && why.contains("token=***"),
            "{why}"
        );
        assert_eq!(status.release, Some(good));
        ssh("systemctl is-active app");

        // A config may restart the very unit that applies it.
        let path = "/etc/systemd/system/kbuild-pull.service.d/own.conf";
        let mut own = layer(&[(path, "[Service]\nEnvironment=OWN=1\n")]);
        let unit = "kbuild-pull.service".parse().unwrap();
        own.entries.get_mut(path).unwrap().effects.restart = [unit].into();
        let (release, status) = publish(&own);
        assert_eq!((status.release, status.failed), (Some(release), None));
        trial.wait_for(
            NODE,
            "test $(cat /proc/[0-9]*/comm | grep -cx kbuild-agent) = 1",
        );
        assert_eq!(state(), "active\n");

        // The next boot takes this image for a new one, and starts /etc afresh.
        ssh(
            "cd /var/lib/overlays && touch /etc/lost && mv etc-$(cat image) etc-old && echo old >image",
        );
        trial.reboot(NODE);
        publish(&layer(&[("/etc/motd", "later")]));
        assert_eq!(ssh("test ! -e /etc/lost && cat /etc/motd"), "later");

        // An agent that refuses the command stands for one from before it.
        ssh("systemctl stop kbuild-pull && mount --bind /usr/bin/false /usr/bin/kbuild-agent");
        ssh("systemctl start kbuild-pull");
        assert_eq!(state(), "inactive\n");
        trial.wait_for(
            NODE,
            "journalctl -u kbuild-pull | grep -q 'too old to pull'",
        );
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn the_daemon_outlasts_an_outage_of_minio_and_writes_only_news() {
        let store = Server::start(servers::Kind::S3);
        let proxy = store.proxy();
        let mut pool = Pool::new(&proxy);
        pool.bucket = store.bucket();
        let first = pool.make_stable(&[("/etc/motd", "one")]);
        let daemon = Process::start(&mut pool.agent(&["pull", "--name", NODE]));
        eventually("the first release", || pool.status().release == Some(first));

        // A pointer that moves for other nodes costs this one its polls, and no more.
        proxy.take_traffic();
        pool.point(|pointer| pointer.admitted = [(first, ["web-2".into()].into())].into());
        let mut requests = Vec::new();
        eventually("three polls", || {
            requests.extend(proxy.take_traffic().requests);
            requests.len() >= 3
        });
        let is_poll =
            |request: &String| request.starts_with("GET") && request.ends_with("/pointer");
        assert!(requests.iter().all(is_poll), "{requests:?}");

        proxy.fail(Fault::Throttle);
        let second = pool.make_stable(&[("/etc/motd", "two")]);
        eventually("the outage", || {
            daemon.output().contains("cannot read the pointer")
        });
        proxy.heal();
        eventually("the second release", || {
            pool.status().release == Some(second)
        });

        let sound = pool.project.read("root/etc/kbuild/store.env");
        let wrong = sound.replace(servers::SECRET, "wrong");
        pool.make_stable(&[("/etc/kbuild/store.env", &wrong)]);
        eventually("the failure", || pool.status().failed.is_some());
        assert_eq!(
            (pool.motd(), pool.status().release),
            ("two".into(), Some(second))
        );
        assert!(!daemon.output().contains(servers::SECRET));
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_seat_on_an_adopted_volume_keeps_an_empty_one_from_founding_a_cluster() {
    let store = Server::start(servers::Kind::Folder);
    let project = Pool::new(&store).project;
    let seats = serde_json::json!({"web": "192.0.2.5"});
    let settings = serde_json::json!({
        "version": 1, "pool": "web", "seats": seats, "addresses": [], "api_names": [],
        "etcds": [{"name": "etcd", "data_dir": "/data", "client_port": 1, "peer_port": 2, "members": seats}],
    });
    project.write("root/etc/kubernetes/server.json", settings.to_string());
    let prepare = || {
        let script = "ip link add v0 type veth peer v1 && ip address add 192.0.2.5/24 dev v0 && \
                      exec $0 etcd-prepare etcd --root root";
        run((project.command("unshare")).args(["--net", "sh", "-c", script, AGENT]))
    };
    project.write("root/data/member/wal/0.wal", "");
    prepare().ok();
    fs::remove_dir_all(project.path("root/data/member")).unwrap();
    prepare().exits(1).says(&["has run there before"]);

    project.write("root/data/member/wal/0.wal", "");
    fs::remove_file(project.path("root/etc/kbuild/pull.json")).unwrap();
    prepare().ok().says(&["cannot record"]);
}
