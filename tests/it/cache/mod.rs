//! The shared cache, with real images on every kind of store.

mod bundle;
mod faults;
mod upkeep;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use crate::servers::{Access, Kind, Server};
use crate::support::{KBUILD, Project, Ran, file_url, run, shell};

const PLAIN: &str = r#"cluster.name = "shop"
[images.node]
packages = []
files."/etc/issue" = { text = "first" }
"#;

/// A spec that has been locked and built with a signing key.
struct Origin {
    dir: PathBuf,
    spec: String,
    public_key: String,
    id: Value,
}

static PLAIN_IMAGE: LazyLock<Origin> = LazyLock::new(|| Origin::build("cache-plain", PLAIN));

impl Origin {
    fn build(name: &str, spec: &str) -> Self {
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        let _ = fs::remove_dir_all(&dir);
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join("kbuild.toml"), spec).unwrap();
        let project = Project::empty();
        let kbuild = |args: &[&str], key: &str| {
            let mut command = project.command(KBUILD);
            command.current_dir(&dir).args(args);
            run(command.envs([("KBUILD_STORE", "store"), ("KBUILD_SIGNING_KEY_FILE", key)])).ok()
        };
        let public_key = kbuild(&["cache", "keygen", "key"], "").text();
        let built = kbuild(&["images", "--json", "--ids-only"], "key").json();
        Self {
            spec: spec.to_owned(),
            public_key: public_key.trim().to_owned(),
            id: built["images"][0]["id"].clone(),
            dir,
        }
    }

    /// A checkout with an empty store, no key, no vendored agent, and no mirror.
    fn reader(&self, store: &Access) -> Machine {
        let (spec, url, key) = (&self.spec, &store.url, &self.public_key);
        let cache = format!("[cache]\nurl = {url:?}\ntrusted_keys = [{key:?}]\n");
        let project = Project::new(&format!("{spec}\n{cache}"));
        fs::copy(self.dir.join("kbuild.lock"), project.path("kbuild.lock")).unwrap();
        let mut environment = store.environment.clone();
        let nowhere = file_url(&project.outside("no-mirror"));
        environment.insert("KBUILD_DEBIAN_MIRROR".into(), nowhere);
        Machine {
            project,
            environment,
        }
    }

    /// One with the key, the mirror and the built store, as hard links.
    fn builder(&self, store: &Access) -> Machine {
        let mut machine = self.reader(store);
        let (project, key) = (&machine.project, self.dir.join("key"));
        let (from, to) = (self.dir.join("store"), project.outside("store"));
        let (from, to) = (from.display(), to.display());
        let copy = format!("cp -al {from} {to} || (rm -rf {to}; cp -a {from} {to})");
        shell(project, &copy).ok();
        machine.environment = store.environment.clone();
        machine.set("KBUILD_SIGNING_KEY_FILE", key.to_str().unwrap());
        machine
    }
}

struct Machine {
    project: Project,
    environment: BTreeMap<String, String>,
}

impl Machine {
    fn set(&mut self, variable: &str, value: &str) {
        self.environment.insert(variable.into(), value.into());
    }

    fn command(&self, args: &str) -> Command {
        let mut command = self.project.command(KBUILD);
        command.args(args.split(' ')).envs(&self.environment);
        command
    }

    fn kbuild(&self, args: &str) -> Ran {
        run(&mut self.command(args))
    }

    /// Asserts that `images` gives this ID, and whether it had to build.
    #[track_caller]
    fn gets(&self, flags: &str, id: &Value, is_cached: bool) -> Ran {
        let ran = self.kbuild(format!("images --json -v {flags}").trim()).ok();
        let image = &ran.json()["images"][0];
        let (found, said) = ((&image["id"], &image["cached"]), &ran.stderr);
        assert_eq!(found, (id, &is_cached.into()), "{said}");
        assert_eq!(said.contains("running image"), !is_cached, "{said}");
        ran
    }

    fn id(&self) -> Value {
        self.kbuild("images --json --ids-only").ok().json()["images"][0]["id"].clone()
    }
}

fn disk_of(ran: &Ran) -> String {
    ran.json()["images"][0]["path"].as_str().unwrap().to_owned()
}

fn a_warm_cache_serves_an_empty_store(origin: &Origin, kind: Kind) {
    let server = Server::start(kind);
    let proxy = (kind != Kind::Folder).then(|| server.proxy());
    let store: &Access = proxy.as_deref().unwrap_or(&server);
    let traffic = |doing: &str| {
        let traffic = proxy.as_ref().map(|p| p.take_traffic()).unwrap_or_default();
        let (count, up, down) = (traffic.requests.len(), traffic.uploaded, traffic.downloaded);
        println!("{kind:?} {doing}: {count} requests, {up} bytes up, {down} down");
        assert!(count < 200, "{:#?}", traffic.requests);
        traffic
    };
    let builder = origin.builder(store);
    builder.kbuild("cache push").ok();
    traffic("push");

    let reader = origin.reader(store);
    reader.gets("--ids-only", &origin.id, true);
    assert!(traffic("IDs").downloaded < 1 << 20);
    let objects = fs::read_dir(reader.project.outside("store/objects")).unwrap();
    assert_eq!(objects.count(), 1);

    let fetched = reader.gets("", &origin.id, true);
    assert!(!fetched.stderr.contains("running"), "{}", fetched.stderr);
    assert_eq!(traffic("disk").uploaded, 0);
    reader.kbuild("cache verify").ok();
    reader.gets("", &origin.id, true);
    assert_eq!(traffic("again").requests, [""; 0]);
}

macro_rules! on_each_store {
    ($($name:ident: $kind:ident),*) => {$(
        #[test]
        #[ignore = "needs tests/run"]
        fn $name() {
            a_warm_cache_serves_an_empty_store(&PLAIN_IMAGE, Kind::$kind);
        }
    )*};
}
on_each_store!(a_folder_serves: Folder, s3_serves: S3);

fn one_more_package_is_a_small_push(origin: &Origin) {
    let server = Server::start(Kind::S3);
    let proxy = server.proxy();
    let builder = origin.builder(&proxy);
    builder.kbuild("cache push").ok();
    let again = builder.kbuild("cache push --json").ok().json();
    assert_eq!(again["sent_bytes"], 0);

    builder
        .project
        .edit("packages = [", "packages = ['hello', ");
    let built = builder.kbuild("images --json -v").ok().says(&[
        "has no result",
        "differs from the last one pushed in: package hello",
    ]);
    proxy.take_traffic();
    builder.kbuild("cache push").ok();
    let sent = proxy.take_traffic().uploaded;

    let count = format!("dd if={} bs=4M | tr -d '\\0' | wc -c", disk_of(&built));
    let non_zero = shell(&builder.project, &count).ok().text();
    let non_zero: u64 = non_zero.trim().parse().unwrap();
    println!("sent {sent} of {non_zero} non-zero bytes");
    assert!(sent * 20 < non_zero);

    let reader = origin.reader(&server);
    for name in ["kbuild.toml", "kbuild.lock"] {
        reader.project.write(name, builder.project.read(name));
    }
    let fetched = reader.gets("", &built.json()["images"][0]["id"], true);
    let disks = [disk_of(&built), disk_of(&fetched)];
    run(reader
        .project
        .command("qemu-img")
        .arg("compare")
        .args(disks))
    .ok();
}

#[test]
fn a_key_is_private_never_overwritten_and_never_echoed() {
    let project = Project::new("cluster.name = 'a'");
    let public = project.kbuild(&["cache", "keygen", "key"]).ok().text();
    assert!(public.starts_with("kbuild-ed25519:"));
    assert_eq!(shell(&project, "stat -c %a key").text(), "600\n");
    let key = project.read("key");
    project.kbuild(&["cache", "keygen", "key"]).exits(2);
    assert_eq!(project.read("key"), key);

    let with = |value: &str| {
        let mut command = project.command(KBUILD);
        run((command.args(["cache", "verify"])).env("KBUILD_SIGNING_KEY_FILE", value))
    };
    with("key").ok();
    with("kbuild.toml").exits(1).says(&["cache keygen"]);
    let refused = with(&key).exits(1).says(&["write that to a file"]);
    assert!(!refused.stderr.contains(key.lines().nth(1).unwrap()));
    project
        .kbuild(&["cache", "push"])
        .exits(2)
        .says(&["[cache]"]);
}

mod full {
    use super::*;

    on_each_store!(gcs_serves: Gcs, azure_serves: Azure, a_registry_serves: Oci);

    #[test]
    #[ignore = "needs tests/run"]
    fn the_kubernetes_image_travels_as_cheaply() {
        let spec = include_str!("../../../examples/demo/kbuild.toml");
        let origin = Origin::build("cache-kubernetes", spec);
        a_warm_cache_serves_an_empty_store(&origin, Kind::S3);
        a_warm_cache_serves_an_empty_store(&origin, Kind::Oci);
        one_more_package_is_a_small_push(&origin);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_small_package_is_a_small_push() {
        one_more_package_is_a_small_push(&PLAIN_IMAGE);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn only_what_a_run_built_itself_is_signed() {
        let server = Server::start(Kind::Folder);
        let mut builder = PLAIN_IMAGE.builder(&server);
        let key = builder
            .environment
            .remove("KBUILD_SIGNING_KEY_FILE")
            .unwrap();
        builder.project.edit("first", "second");
        let id = builder.id();
        (builder.kbuild("cache push").exits(2)).says(&["KBUILD_SIGNING_KEY_FILE", "--inputs-only"]);

        builder.set("KBUILD_SIGNING_KEY_FILE", &key);
        builder
            .kbuild("cache push -v")
            .ok()
            .says(&["running image"]);
        let reader = PLAIN_IMAGE.reader(&server);
        reader.project.edit("first", "second");
        reader.gets("--ids-only", &id, true);

        let key_of = |machine: &Machine| machine.kbuild("cache key --json").ok().json();
        let (changed, first) = (key_of(&reader), key_of(&PLAIN_IMAGE.reader(&server)));
        assert_eq!(changed["key"], key_of(&builder)["key"]);
        assert_ne!(changed["key"], first["key"]);
        assert_eq!(changed["restore_keys"], first["restore_keys"]);
    }
}
