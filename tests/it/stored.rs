//! What earlier versions stored, from `tests/data/stored-*`, opens and works as it did then.

mod make;

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};

use kbuild::cache::{Supply, Want};
use kbuild::publish::record::Record;
use kbuild_cache::bucket::Location;
use kbuild_cache::shared::Trust;
use kbuild_images::image::Image;
use kbuild_store::{Digest, Graph, Silent, Store};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::node_services::server::Process;
use crate::reapply::sshd::{self, Sshd};
use crate::support::{AGENT, Project, Ran, run};

/// Artifacts that hold neither the image nor kbuild's version.
const BUILD: &str = "build --json config/ cloud-init/ ignition/";
const TOKEN: &str = "not-a-real-token";
const MOTD: &str = "srv/stored/motd";
const PUBLISHED_AS: &str = "https://images.example.com/node.qcow2";
/// A saved plan names the host's address, so tests take turns at it.
static HOST: Mutex<Ipv4Addr> = Mutex::new(Ipv4Addr::new(127, 77, 255, 1));

/// What the version that made a set said of it.
#[derive(Serialize, Deserialize)]
struct Expected {
    kbuild: String,
    artifacts: Value,
    certificates: Value,
    image: Digest,
    step: Digest,
    inputs: usize,
    cache_key: String,
    trusted_key: String,
}

struct Set {
    dir: PathBuf,
    expected: Expected,
}

fn data() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data")
}

fn sets() -> Vec<Set> {
    let dirs = (1..).map(|number| data().join(format!("stored-{number}")));
    let sets = Vec::from_iter(dirs.take_while(|dir| dir.exists()).map(Set::at));
    assert!(!sets.is_empty());
    sets
}

impl Set {
    fn at(dir: PathBuf) -> Self {
        let expected = fs::read(dir.join("expected.json")).unwrap();
        let expected = serde_json::from_slice(&expected).unwrap();
        Self { dir, expected }
    }

    /// Its project and key, with those of its tarballs beside them. There is no mirror.
    fn open(&self, tarballs: &[&str]) -> Project {
        let project = Project::empty();
        copy_files(&self.dir.join("project"), &project.dir);
        fs::copy(self.dir.join("key.txt"), project.outside("key.txt")).unwrap();
        fs::write(project.outside("id"), "").unwrap();
        for name in tarballs {
            self.unpack(name, &project.outside(name));
        }
        project
    }

    fn unpack(&self, name: &str, to: &Path) {
        let file = fs::File::open(self.dir.join(format!("{name}.tar.zst"))).unwrap();
        let mut archive = tar::Archive::new(zstd::Decoder::new(file).unwrap());
        // Ages count from now, so that nothing here grows old.
        archive.set_preserve_mtime(false);
        archive.unpack(to).unwrap();
    }

    /// Another version or recipe asks for another image, and so has no use for the stored one.
    fn asks_for_its_image(&self) -> bool {
        kbuild(&self.open(&[]), "cache key --locked").text() == self.expected.cache_key
    }

    /// The store has the image's record, and objects that make up the very disk.
    #[track_caller]
    fn assert_has_image(&self, project: &Project) {
        let graph = graph(project);
        let image = graph.peek::<Image>(self.expected.step).unwrap().unwrap();
        let disk = image.value.disk.open(graph.store()).unwrap();
        assert_eq!(disk.content_id().unwrap(), self.expected.image);
    }

    #[track_caller]
    fn assert_builds(&self, project: &Project, is_cached: bool) {
        if self.asks_for_its_image() {
            let built = kbuild(project, "images --json --locked").ok().json();
            assert_eq!(built["images"][0]["id"], json!(self.expected.image));
            assert_eq!(built["images"][0]["cached"], is_cached);
            assert_eq!(built["images"][0]["published"]["http"], PUBLISHED_AS);
        }
    }

    /// A plan is for the version that made it: another may refuse it, but must say what differs.
    #[track_caller]
    fn carry_out(&self, project: &Project, plan: &str, pool: &str) {
        project.write("motd", "third");
        let ran = kbuild(project, &format!("reapply {plan}"));
        if ran.code != Some(0) && self.expected.kbuild != env!("CARGO_PKG_VERSION") {
            ran.says(&["the plan is out of date"]);
            kbuild(project, &format!("reapply --pool {pool}")).ok();
        } else {
            ran.ok();
        }
    }
}

fn kbuild(project: &Project, line: &str) -> Ran {
    project.kbuild(&Vec::from_iter(line.split(' ')))
}

/// The agent of the node that pulls.
fn agent(project: &Project, line: &str) -> Command {
    let mut command = project.command(AGENT);
    command.args(line.split(' ')).args(["--root", "../node"]);
    command
}

fn graph(project: &Project) -> Graph {
    Graph::new(
        Store::open(&project.outside("store")).unwrap(),
        Arc::new(Silent),
    )
}

/// As git would: no empty folder, no link and no mode.
fn copy_files(from: &Path, to: &Path) {
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (kind, target) = (entry.file_type().unwrap(), to.join(entry.file_name()));
        if kind.is_dir() {
            copy_files(&entry.path(), &target);
        } else if kind.is_file() {
            fs::create_dir_all(to).unwrap();
            fs::write(target, fs::read(entry.path()).unwrap()).unwrap();
        }
    }
}

/// The value of `key` in each of a list's rows, by the row's name.
fn by_name(rows: &Value, key: &str) -> Value {
    let rows = rows.as_array().unwrap().iter();
    (rows.map(|row| (row["name"].as_str().unwrap(), row[key].clone()))).collect()
}

fn artifacts(project: &Project) -> Value {
    by_name(&kbuild(project, BUILD).ok().json()["artifacts"], "id")
}

fn certificates(project: &Project) -> Value {
    by_name(
        &kbuild(project, "certs list --json").json()["certificates"],
        "expires_at",
    )
}

fn spec_and_records(set: &Set) {
    let project = set.open(&[]);
    fs::remove_file(project.outside("key.txt")).unwrap();
    kbuild(&project, "validate").ok();
    assert_eq!(artifacts(&project), set.expected.artifacts);
    let lock = kbuild::lock::read(&project.dir).unwrap().unwrap();
    assert_eq!(lock.inputs().unwrap().len(), set.expected.inputs);

    let published = Record::read(&project.dir).unwrap();
    let entry = &published.entries()[0];
    assert_eq!((entry.hash, &*entry.id), (set.expected.image, PUBLISHED_AS));
    let idle = || kbuild(&project, "hosts --json").ok().json()["idle"].take();
    assert_eq!(
        by_name(&idle(), "state"),
        json!({"a": "detached", "c": "spare"})
    );
    assert_eq!(
        by_name(&idle(), "order"),
        json!({"a": null, "c": "overwrite"})
    );
    kbuild(&project, "machines install c --cancel --yes").ok();
    assert_eq!(by_name(&idle(), "order"), json!({"a": null, "c": null}));
}

fn kubernetes_secrets(set: &Set) {
    let project = Project::empty();
    copy_files(&set.dir.join("kubernetes"), &project.dir);
    let key = fs::read_to_string(set.dir.join("key.txt")).unwrap();
    assert_eq!(certificates(&project), set.expected.certificates);

    // Another recipient has every one of them opened.
    let own = key.split_whitespace().find(|word| word.starts_with("age1"));
    let other = age::x25519::Identity::generate().to_public();
    let (spec, own) = (project.read("kbuild.toml"), own.unwrap());
    project.write(
        "kbuild.toml",
        format!("secrets.recipients = ['{own}', '{other}']\n{spec}"),
    );
    kbuild(&project, "secret reencrypt").exits(1);
    fs::write(project.outside("key.txt"), &key).unwrap();
    kbuild(&project, "secret reencrypt").ok();
    assert_eq!(certificates(&project), set.expected.certificates);
}

fn store(set: &Set) {
    let project = set.open(&["store"]);
    kbuild(&project, "cache verify").ok();
    let image = set.expected.image;
    kbuild(&project, &format!("diff {image} {image}")).ok();
    // Away from the spec, its pins alone keep the image and its inputs.
    let mut gc = project.command(crate::support::KBUILD);
    gc.current_dir(project.outside("home"));
    run(gc.args(["cache", "gc", "--max-age", "0s"])).ok();
    set.assert_has_image(&project);
    set.assert_builds(&project, true);
}

fn cache(set: &Set) {
    let project = set.open(&["cache"]);
    kbuild(&project, "cache gc --remote --max-age 0s").ok();
    let verified = kbuild(&project, "cache verify --remote --json").ok().json();
    assert_eq!(verified["untrusted"], json!([]));
    set.assert_builds(&project, true);

    let project = set.open(&["cache"]);
    let (graph, trust) = (graph(&project), Arc::new(Trust::new(None)));
    trust.extend(set.expected.trusted_key.parse().into_iter());
    let location = Location::Folder(project.outside("cache"));
    let supply = Supply::new(&graph, &trust, Some(location), None);
    assert!(
        supply
            .step("image", set.expected.step, Want::Objects)
            .unwrap()
    );
    set.assert_has_image(&project);

    // Its inputs give the same disk again.
    let project = set.open(&["cache"]);
    fs::remove_dir_all(project.outside("cache/results")).unwrap();
    set.assert_builds(&project, false);
}

fn bundle(set: &Set) {
    let project = set.open(&[]);
    let lock = project.read("kbuild.lock");
    fs::remove_file(project.path("kbuild.lock")).unwrap();
    fs::copy(set.dir.join("bundle.tar"), project.path("bundle.tar")).unwrap();
    let imported = kbuild(&project, "cache import --json bundle.tar")
        .ok()
        .json();
    assert_eq!(
        imported,
        json!({"images": 1, "inputs": set.expected.inputs})
    );
    assert_eq!(project.read("kbuild.lock"), lock);
    set.assert_has_image(&project);
    set.assert_builds(&project, true);
}

fn node_alone(set: &Set) {
    let project = set.open(&["node"]);
    let motd = || project.read(&format!("../node/{MOTD}"));
    let status = run(&mut agent(&project, "status --json")).ok().json();
    assert_eq!(status["current"]["number"], 2);
    assert_eq!(
        status["current"]["config"],
        set.expected.artifacts["config/edge"]
    );
    assert_eq!(status["drift"], json!([]));

    project.write("motd", "third");
    project.write("next.tar", kbuild(&project, "show config/edge").ok().stdout);
    run(&mut agent(&project, "apply next.tar")).ok();
    assert_eq!(motd(), "third");
    for text in ["second", "first"] {
        run(&mut agent(&project, "rollback")).ok();
        assert_eq!(motd(), text);
    }
    // The file that kbuild took over was root's, and only root can give it back.
    if rustix::process::geteuid().is_root() {
        project.write(
            "empty.tar",
            kbuild(&project, "show config/rack").ok().stdout,
        );
        run(&mut agent(&project, "apply empty.tar")).ok();
        assert_eq!(motd(), "the node's own");
    }
}

fn pool(set: &Set) {
    // A new machine with the old user data takes the release, and opens its secret.
    let project = set.open(&["node"]);
    for folder in ["srv", "var"] {
        fs::remove_dir_all(project.outside("node").join(folder)).unwrap();
    }
    run(&mut agent(&project, "pull --once --name new")).ok();
    assert_eq!(project.read("../node/srv/stored/token"), TOKEN);

    let project = set.open(&["node"]);
    let motd = || project.read(&format!("../node/{MOTD}"));
    let plan = kbuild(&project, "plan --json --exit-code --pool edge")
        .ok()
        .json();
    assert_eq!(by_name(&plan["hosts"], "action"), json!({"n": "none"}));
    let _agent = Process::start(&mut agent(&project, "pull --name n"));
    set.carry_out(&project, "edge.plan", "edge");
    assert_eq!(motd(), "third");
    kbuild(&project, "rollback --pool edge").ok();
    assert_eq!(motd(), "second");
}

/// Its agent is this version's, and it accepts the project's ssh key.
fn start_host(project: &Project, address: Ipv4Addr) -> Sshd {
    // ssh-keygen would ask before it replaced one.
    let _ = fs::remove_file(project.outside("id"));
    let host = Sshd::start_at(address, &sshd::keygen(&project.outside("id")));
    fs::copy(AGENT, host.path("/usr/bin/kbuild-agent")).unwrap();
    host
}

fn listed_host(set: &Set) {
    let address = HOST.lock().unwrap_or_else(PoisonError::into_inner);
    let project = set.open(&["host"]);
    let (host, pins) = (
        start_host(&project, *address),
        project.read("kbuild.known_hosts"),
    );
    (kbuild(&project, "plan --pool web").exits(1)).says(&["h0.shop has changed"]);

    for folder in ["etc/ssh", "srv/stored", "var/lib/kbuild"] {
        let (from, to) = (project.outside("host"), host.path(&format!("/{folder}")));
        crate::tiny::copy(&from.join(folder), &to);
    }
    host.restart();
    kbuild(&project, "plan --exit-code --pool web").ok();
    set.carry_out(&project, "web.plan", "web");
    assert_eq!(host.read(&format!("/{MOTD}")), "third");
    kbuild(&project, "rollback --pool web").ok();
    assert_eq!(host.read(&format!("/{MOTD}")), "second");
    assert_eq!(project.read("kbuild.known_hosts"), pins);
}

#[test]
fn the_spec_gives_the_same_ids_and_the_records_hold() {
    sets().iter().for_each(spec_and_records);
}

#[test]
fn a_clusters_keys_open() {
    sets().iter().for_each(kubernetes_secrets);
}

#[test]
fn the_store_keeps_its_image() {
    sets().iter().for_each(store);
}

#[test]
fn the_cache_yields_its_image_and_its_inputs() {
    sets().iter().for_each(cache);
}

#[test]
fn the_bundle_is_imported() {
    sets().iter().for_each(bundle);
}

#[test]
fn a_node_knows_its_generation_takes_the_next_and_goes_back() {
    sets().iter().for_each(node_alone);
}

#[test]
fn a_pool_serves_a_new_node_and_follows_a_saved_plan() {
    sets().iter().for_each(pool);
}

#[test]
#[ignore = "needs tests/run"]
fn a_host_is_known_by_its_key_and_follows_a_saved_plan() {
    sets().iter().for_each(listed_host);
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn this_version_makes_a_set_that_passes() {
        let scratch = tempfile::tempdir().unwrap();
        make::set(scratch.path());
        let set = Set::at(scratch.path().into());
        assert!(set.asks_for_its_image());
        let checks: [fn(&Set); 8] = [
            spec_and_records,
            kubernetes_secrets,
            store,
            cache,
            bundle,
            node_alone,
            pool,
            listed_host,
        ];
        checks.iter().for_each(|check| check(&set));
        if std::env::var_os("KBUILD_ADD_STORED").is_some() {
            let mut dirs = (1..).map(|number| data().join(format!("stored-{number}")));
            copy_files(&set.dir, &dirs.find(|dir| !dir.exists()).unwrap());
        }
    }
}
