//! Applying generations to a folder that stands in for a node.

mod entries;
pub mod faults;
mod machine;
mod services;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;

use super::*;
use crate::config::Layer;
use crate::config::tests::{config, file, owned};

/// All outside `/var`, by path.
type Snapshot = BTreeMap<PathBuf, String>;

struct Host {
    dir: tempfile::TempDir,
    node: Node,
}

fn plain(files: &[(&str, &str)]) -> Config {
    config(files.iter().map(|(path, text)| file(path, text, 0o644)))
}

fn alone(config: &Config) -> Layers {
    Layers {
        pool: config.clone(),
        host: None,
    }
}

fn packed(layer: &Layer) -> Layers {
    alone(&Config::parse(layer.pack().unwrap()).unwrap())
}

impl Host {
    fn new() -> Self {
        // In memory if possible, since these tests sync many thousands of times.
        let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir());
        let dir = dir.unwrap();
        let node = Node::open(dir.path()).unwrap();
        Self { dir, node }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
        self.chmod(name, 0o644);
    }

    fn chmod(&self, name: &str, mode: u32) {
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }

    fn link(&self, name: &str, target: impl AsRef<Path>) {
        symlink(target, self.path(name)).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn put_with(&self, layer: &Layer, options: &ApplyOptions) -> Result<Report> {
        self.node.apply(&packed(layer), options)
    }

    #[track_caller]
    fn put(&self, layer: &Layer) -> Report {
        self.put_with(layer, &ApplyOptions::default()).unwrap()
    }

    fn try_apply(&self, config: &Config) -> Result<Report> {
        self.apply_from(config, &Origin::default())
    }

    fn apply_from(&self, config: &Config, origin: &Origin) -> Result<Report> {
        let options = ApplyOptions {
            origin: origin.clone(),
            ..ApplyOptions::default()
        };
        self.node.apply(&alone(config), &options)
    }

    /// Also checks that a plan foretells the run, and that a second run writes nothing.
    #[track_caller]
    fn apply(&self, files: &[(&str, &str)]) -> Vec<String> {
        let config = plain(files);
        let planned = faults::failing(0..0, || self.node.plan(&alone(&config), &Origin::default()));
        let report = self.try_apply(&config).unwrap();
        let foretold = Report {
            outcome: crate::Outcome::Done,
            ..without_texts(planned.0.unwrap())
        };
        assert_eq!((&foretold, planned.1), (&report, 0));
        let (again, writes) = faults::failing(0..0, || self.try_apply(&config).unwrap());
        assert!(again.is_idle() && writes == 0, "{again:?}");
        report.changes.iter().map(ToString::to_string).collect()
    }

    #[track_caller]
    fn refuses(&self, config: &Config, why: &str) {
        let before = self.snapshot();
        let said = format!("{:#}", self.try_apply(config).unwrap_err());
        assert!(said.contains(why), "{said}");
        assert_eq!(self.snapshot(), before);
    }

    fn snapshot(&self) -> Snapshot {
        let mut all = Snapshot::new();
        let mut pending = vec![self.path("")];
        while let Some(dir) = pending.pop() {
            for path in fs::read_dir(dir).unwrap().map(|e| e.unwrap().path()) {
                let meta = path.symlink_metadata().unwrap();
                let content = match fs::read_link(&path) {
                    _ if path == self.path("var") => continue,
                    Ok(target) => target.display().to_string(),
                    Err(_) => fs::read_to_string(&path).unwrap_or_default(),
                };
                let name = path.strip_prefix(self.dir.path()).unwrap();
                all.insert(name.into(), format!("{:o} {content}", meta.mode()));
                pending.extend(meta.is_dir().then_some(path));
            }
        }
        all
    }
}

#[test]
fn drift_is_put_right_within_the_generation() {
    let host = Host::new();
    let files = [("/a", "one"), ("/b", "two"), ("/c", "three"), ("/d", "")];
    host.apply(&files);
    let untouched = host.path("d").metadata().unwrap().ino();
    host.write("a", "eno");
    host.chmod("b", 0o600);
    fs::remove_file(host.path("c")).unwrap();
    assert_eq!(host.node.status().unwrap().drift.len(), 3);
    let expected = [
        "change /a (content): drift on the host",
        "change /b (mode 0600 → 0644): drift on the host",
        "add /c: drift on the host",
    ];
    assert_eq!(host.apply(&files), expected);
    assert_eq!(host.path("d").metadata().unwrap().ino(), untouched);
    assert_eq!(host.node.status().unwrap().generations.len(), 1);
}

#[test]
fn letting_go_restores_what_was_taken_and_keeps_what_is_not_ours() {
    let host = Host::new();
    host.write("etc/conf", "theirs");
    host.write("etc/same", "same");
    host.chmod("etc/conf", 0o4710);
    host.link("etc/link", "conf");
    let flags = rustix::fs::XattrFlags::empty();
    let noted = rustix::fs::setxattr(host.path("etc/conf"), "user.note", b"x", flags);
    let before = host.snapshot();
    let changes = host.apply(&[
        ("/etc/conf", "ours"),
        ("/etc/link", "not followed"),
        ("/etc/same", "same"),
        ("/opt/a/b", ""),
        ("/srv/shared/ours", ""),
    ]);
    let taken = [
        "take over /etc/conf (content, mode 4710 → 0644)",
        "take over /etc/link (symlink → file)",
        "take over /etc/same",
    ];
    assert_eq!(changes[..3], taken);
    assert_eq!(host.read("etc/conf"), "ours");
    host.write("srv/shared/theirs", "kept");
    // More generations than are kept: the copies must outlive them.
    for round in 0..12 {
        let text = round.to_string();
        host.apply(&[("/etc/conf", &text), ("/opt/a/b", "")]);
    }
    let objects = fs::read_dir(host.path("var/lib/kbuild/objects")).unwrap();
    assert_eq!(objects.count(), 11);
    let last = [
        "restore /etc/conf (content, mode 0644 → 4710)",
        "remove /opt/a/b",
    ];
    assert_eq!(host.apply(&[]), last);
    assert_eq!(host.read("srv/shared/theirs"), "kept");
    fs::remove_dir_all(host.path("srv")).unwrap();
    assert_eq!(host.snapshot(), before);
    let note = rustix::fs::getxattr(host.path("etc/conf"), "user.note", &mut [0_u8; 1][..]);
    assert_eq!(note.is_ok(), noted.is_ok());
}

#[test]
fn symlinks_are_resolved_inside_the_root() {
    let (host, outside) = (Host::new(), tempfile::tempdir().unwrap());
    host.link("absolute", outside.path());
    host.link("var", outside.path());
    host.link("up", "../../../..");
    host.link("loop", "loop");
    host.apply(&[("/absolute/a", "a"), ("/up/b", "b")]);
    assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
    let inside = outside.path().strip_prefix("/").unwrap().display();
    assert_eq!(host.read(&format!("{inside}/a")) + &host.read("b"), "ab");
    assert_eq!(host.apply(&[("/absolute/a", "a"), ("/b", "b")]).len(), 0);
    host.refuses(&plain(&[("/up/c", ""), ("/c", "")]), "are one file");
    host.refuses(&plain(&[("/loop/c", "")]), "symbolic links");
    host.refuses(&plain(&[("/absolute/lib/kbuild/x", "")]), "own state");
}

#[test]
fn what_cannot_be_done_changes_nothing() {
    let host = Host::new();
    host.write("etc/dir/theirs", "");
    host.apply(&[("/a", "1"), ("/made/ours", "")]);
    host.write("made/theirs", "");
    for (path, why) in [
        ("/etc/dir", "a directory is in the way"),
        ("/made", "a directory is in the way"),
        ("/etc/dir/theirs/x", "/etc/dir/theirs is not a directory"),
    ] {
        host.refuses(&plain(&[("/a", "2"), (path, "")]), why);
    }
    let owned = owned("/z", "", "alice");
    host.refuses(
        &config([file("/a", "2", 0o644), owned]),
        "no user \"alice\"",
    );
}

#[test]
fn boot_fills_a_fresh_etc_even_before_its_users_exist() {
    let host = Host::new();
    assert_eq!(host.node.boot().unwrap(), None);
    assert!(!host.path("var").exists());
    let uid = host.node.root.own_ids.uid;
    host.write("etc/passwd", &format!("alice:x:{uid}:0::/:/bin/sh\n"));
    let owned = owned("/etc/app/conf", "ours", "alice");
    host.try_apply(&config([owned])).unwrap();
    fs::remove_dir_all(host.path("etc")).unwrap();
    assert_eq!(host.node.boot().unwrap().unwrap().generation, Some(1));
    assert_eq!(host.read("etc/app/conf"), "ours");
}

#[test]
fn another_cluster_is_refused() {
    let from = |cluster: &str| Origin {
        cluster: Some(cluster.into()),
        ..Origin::default()
    };
    let (host, config) = (Host::new(), plain(&[("/a", "1")]));
    host.apply_from(&config, &from("one")).unwrap();
    host.apply(&[("/a", "by hand")]);
    let said = host.apply_from(&config, &from("two")).unwrap_err();
    assert!(said.to_string().contains("cluster \"one\", not \"two\""));

    host.write("etc/kbuild/identity.json", r#"{"cluster":"three"}"#);
    assert!(host.node.plan(&alone(&config), &from("one")).is_err());
}

#[test]
fn state_is_private_versioned_and_mended() {
    let host = Host::new();
    let config = plain(&[("/a", "1")]);
    host.try_apply(&config).unwrap();
    let mode = host.path("var/lib/kbuild").metadata().unwrap().mode();
    assert_eq!(mode & 0o7777, 0o700);

    host.write(&format!("var/lib/kbuild/objects/{}", config.id()), "cut");
    assert!(host.node.boot().is_err());
    host.try_apply(&config).unwrap();
    host.node.boot().unwrap();

    host.write("var/lib/kbuild/state.json", r#"{"version":2}"#);
    host.refuses(&config, "upgrade the agent");
}

#[test]
fn concurrent_runs_take_turns() {
    let host = Host::new();
    std::thread::scope(|scope| {
        for text in ["1", "2", "3", "4", "5", "6"] {
            let (host, config) = (&host, plain(&[("/a", text), ("/b", text)]));
            scope.spawn(move || host.try_apply(&config).unwrap());
        }
    });
    let status = host.node.status().unwrap();
    assert_eq!((status.generations.len(), status.drift.len()), (6, 0));
}
