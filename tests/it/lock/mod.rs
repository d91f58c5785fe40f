//! `kbuild lock` and `kbuild fetch`, on real Debian and on a repository of the tests' own.

mod apt;
mod trust;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;

use crate::repository::{Key, Repository};
use crate::support::{AGENT, KBUILD, Project, Ran, file_url, run, test_dir};

const SPEC: &str = "[cluster]\nname = \"demo\"\n\n[images.node]\nbase = \"debian:trixie\"\n";

fn with_repository(repository: &Repository, packages: &str) -> Project {
    repository.publish();
    let project = Project::new(&format!(
        "{SPEC}repositories = [\"own\"]\npackages = [{packages}]\n"
    ));
    repository.declare_in(&project);
    project
}

fn lock_of(project: &Project) -> toml::Table {
    project.read("kbuild.lock").parse().unwrap()
}

/// `NAME=VERSION` of the locked packages whose origin starts so.
fn pins(project: &Project, origin: &str) -> Vec<String> {
    let lock = lock_of(project);
    let packages = lock["images"]["node"]["packages"]
        .as_array()
        .unwrap()
        .iter();
    let fields =
        packages.map(|p| ["name", "version", "origin"].map(|key| p[key].as_str().unwrap()));
    let wanted = fields.filter(|[.., from]| from.starts_with(origin));
    wanted
        .map(|[name, version, _]| format!("{name}={version}"))
        .collect()
}

fn own_pins(project: &Project) -> String {
    pins(project, "repositories.own").join(" ")
}

fn with_mirror(project: &Project, url: &str, args: &[&str]) -> Ran {
    run(project
        .command(KBUILD)
        .env("KBUILD_DEBIAN_MIRROR", url)
        .args(args))
}

#[test]
fn a_spec_with_no_image_needs_no_mirror() {
    let project = Project::new("[cluster]\nname = \"demo\"\n");
    let kbuild = |args| with_mirror(&project, "file:///absent", args);
    kbuild(&["fetch", "--locked", "--offline"]).ok();
    assert!(!project.path("kbuild.lock").exists());
    kbuild(&["lock"]).ok();
    assert_eq!(lock_of(&project)["version"].as_integer(), Some(1));
    kbuild(&["lock", "--update", "agnet"])
        .exits(2)
        .says(&["did you mean agent?"]);
    project.write("kbuild.toml", SPEC);
    kbuild(&["lock", "--locked"])
        .exits(1)
        .says(&["image node is not in it"]);
    kbuild(&["lock", "--offline"])
        .exits(1)
        .says(&["--offline forbids"]);
    kbuild(&["lock"])
        .exits(1)
        .says(&["InRelease", "KBUILD_DEBIAN_MIRROR"]);
}

#[test]
#[ignore = "needs tests/run"]
fn debian_is_locked_as_apt_would_install_it_and_the_lock_travels() {
    let project = Project::new(&format!(
        "{SPEC}packages = [\"nfs-common\", \"containerd\"]\n"
    ));
    let changed = std::thread::scope(|scope| {
        let runs = [(); 2].map(|()| scope.spawn(|| project.kbuild(&["lock"]).ok().text()));
        runs.map(|run| run.join().unwrap().contains("image/node: locked"))
    });
    assert_ne!(
        changed[0], changed[1],
        "one of two runs at once does the work"
    );

    let (text, lock) = (project.read("kbuild.lock"), lock_of(&project));
    let requested = lock["images"]["node"]["request"]["packages"]
        .as_array()
        .unwrap();
    let requested: Vec<_> = requested
        .iter()
        .map(|name| name.as_str().unwrap())
        .collect();
    assert_eq!(
        Some(BTreeSet::from_iter(pins(&project, ""))),
        apt::choice(&requested)
    );
    assert!(!text.contains("://") && !text.contains(test_dir().to_str().unwrap()));
    assert!(lock["accounts"]["users"].get("systemd-network").is_some());
    assert_eq!(
        project
            .kbuild(&["lock", "--update", "--offline", "--json"])
            .ok()
            .json(),
        json!({"changes": []})
    );

    // A colleague with an empty store, whose mirror has moved on.
    fs::remove_dir_all(project.outside("store")).unwrap();
    with_mirror(
        &project,
        "file:///absent",
        &["lock", "--locked", "--offline"],
    )
    .ok();
    with_mirror(&project, "file:///absent", &["fetch"])
        .exits(1)
        .says(&["lock --update"]);
    for package in lock["images"]["node"]["packages"].as_array().unwrap() {
        let [origin, seen] = ["origin", "seen"].map(|key| package[key].as_str().unwrap());
        let archive = project.outside("no-snapshot/archive").join(origin);
        fs::create_dir_all(&archive).unwrap();
        let _ = symlink(test_dir().join("mirror").join(origin), archive.join(seen));
    }
    with_mirror(&project, "file:///absent", &["fetch", "--locked"]).ok();
    let fetched = project
        .kbuild(&["fetch", "--offline", "--json"])
        .ok()
        .json();
    assert_eq!(fetched["packages"], pins(&project, "").len());
    assert_eq!(project.read("kbuild.lock"), text);
}

#[test]
#[ignore = "needs tests/run"]
fn versions_move_only_when_asked_or_needed() {
    let repository = Repository::new();
    repository.add("gadget", "1", &["Depends: libgadget (= 1)"]);
    repository.add("libgadget", "1", &[]);
    repository.add("gadget-max", "9", &["Provides: gadget"]);
    repository.add("widget", "1", &[]);
    let project = with_repository(&repository, "\"gadget\", \"widget\"");
    project.kbuild(&["lock"]).ok();
    assert_eq!(own_pins(&project), "gadget=1 libgadget=1 widget=1");

    for name in ["gadget", "libgadget", "widget"] {
        fs::remove_file(repository.deb(name, "1")).unwrap();
    }
    repository.add("gadget", "2", &["Depends: libgadget (= 2)"]);
    repository.add("libgadget", "2", &[]);
    repository.add("widget", "2~rc1", &[]);
    repository.add("widget", "2", &[]);
    repository.add_with("extra", "1", &["Depends: widget, systemd"], |root| {
        fs::create_dir_all(root.join("usr/lib/sysusers.d")).unwrap();
        fs::write(root.join("usr/lib/sysusers.d/extra.conf"), "u extra -\n").unwrap();
    });
    repository.add("picky", "1", &["Depends: widget (>= 2)"]);
    repository.add("rival", "1", &["Conflicts: libgadget"]);
    repository.publish();
    let users = lock_of(&project)["accounts"]["users"].clone();
    project.edit("\"widget\"", "\"widget\", \"extra\"");
    project
        .kbuild(&["lock", "--locked"])
        .exits(1)
        .says(&["--locked"]);
    assert_eq!(
        project.kbuild(&["lock"]).ok().text(),
        "image/node: added extra 1\n"
    );
    let accounts = lock_of(&project)["accounts"].clone();
    let mut later_users = accounts["users"].as_table().unwrap().clone();
    assert!(later_users.remove("extra").is_some());
    assert_eq!(Some(&later_users), users.as_table());

    project.edit(", \"extra\"", "");
    let removal = with_mirror(&project, "file:///absent", &["lock"]).ok();
    assert_eq!(removal.text(), "image/node: removed extra 1\n");

    let before = project.read("kbuild.lock");
    project.edit("\"widget\"", "\"widget\", \"rival\"");
    let chain = [
        "conflicts with libgadget",
        "the image needs gadget; gadget 1 depends on libgadget",
    ];
    project.kbuild(&["lock"]).exits(1).says(&chain);
    project.edit("rival", "pikcy");
    project
        .kbuild(&["lock"])
        .exits(1)
        .says(&["did you mean picky?"]);
    assert_eq!(project.read("kbuild.lock"), before);

    project.edit(", \"pikcy\"", "");
    project.kbuild(&["lock", "--update", "libgadget"]).ok();
    assert_eq!(own_pins(&project), "gadget=2 libgadget=2 widget=1");
    project.kbuild(&["lock", "--update", "--locked"]).exits(1);
    project.edit("\"widget\"", "\"widget\", \"picky\"");
    project.kbuild(&["lock"]).ok();
    assert_eq!(own_pins(&project), "gadget=2 libgadget=2 picky=1 widget=2");

    repository.add("widget", "3", &[]);
    repository.publish();
    project.edit("suite = \"trixie\"", "suite = \"./\"");
    let change = json!({"input": "image/node", "name": "widget", "from": "2", "to": "3"});
    let updated = project.kbuild(&["lock", "--update", "--json"]).ok().json();
    assert_eq!(updated, json!({ "changes": [change] }));
    assert_eq!(lock_of(&project)["accounts"], accounts);
}

#[test]
#[ignore = "needs tests/run"]
fn a_broken_chain_is_refused_and_leaves_lock_and_store_usable() {
    let repository = Repository::new();
    repository.add("gadget", "1", &[]);
    let project = with_repository(&repository, "\"gadget\"");
    project.kbuild(&["lock"]).ok();
    let before = project.read("kbuild.lock");
    repository.add("gadget", "2", &[]);
    repository.publish();

    let release = repository.release();
    let signed = fs::read_to_string(repository.path(Repository::IN_RELEASE)).unwrap();
    let brief = [Key::BORN, "--default-sig-expire=1d"];
    let flipped = |path| {
        let mut bytes = fs::read(path).unwrap();
        bytes[100] ^= 1;
        bytes
    };
    let (in_release, index) = (
        repository.path(Repository::IN_RELEASE),
        repository.path(Repository::INDEX),
    );
    let deb = repository.deb("gadget", "1");
    let update = &["lock", "--update"][..];
    for (path, bytes, args, expected) in [
        (
            &in_release,
            signed.replace("Date:", "date:").into_bytes(),
            update,
            "changed after it was signed",
        ),
        (
            &in_release,
            Key::new().sign(&release, &[]),
            update,
            "not signed by a trusted key",
        ),
        (
            &in_release,
            repository.key.sign(&release, &brief),
            update,
            "has expired",
        ),
        (&index, flipped(&index), update, "it is damaged"),
        (&deb, flipped(&deb), &["fetch"], "it is damaged"),
    ] {
        let sound = fs::read(path).unwrap();
        fs::write(path, bytes).unwrap();
        project.kbuild(args).exits(1).says(&[expected]);
        assert_eq!(project.read("kbuild.lock"), before);
        fs::write(path, sound).unwrap();
    }
    project.kbuild(&["fetch", "--locked"]).ok();

    // Debian's keys vouch for no repository but Debian's.
    let debian = file_url(&test_dir().join("mirror/debian"));
    project.edit(&repository.url(), &debian);
    project
        .kbuild(update)
        .exits(1)
        .says(&["not signed by a trusted key"]);
    project.edit(&debian, &repository.url());
    project.kbuild(update).ok();
    assert_eq!(own_pins(&project), "gadget=2");
}

#[test]
#[ignore = "needs tests/run"]
fn a_mirror_that_brings_its_own_archive_keys_is_refused() {
    let forged = Repository::new();
    forged.add_with("debian-archive-keyring", "9999", &[], |root| {
        let keyrings = root.join("usr/share/keyrings");
        fs::create_dir_all(&keyrings).unwrap();
        let real = fs::read("/usr/share/keyrings/debian-archive-keyring.gpg").unwrap();
        let keys = [real, forged.key.public()].concat();
        fs::write(keyrings.join("debian-archive-keyring.pgp"), keys).unwrap();
    });
    forged.publish();
    let project = Project::new(SPEC);
    let refusal = with_mirror(&project, &forged.url(), &["lock"]).exits(1);
    refusal.says(&["not signed by a trusted key", &forged.key.fingerprint]);
    assert!(!project.path("kbuild.lock").exists());
}

#[test]
#[ignore = "needs tests/run"]
fn the_agent_stays_pinned_and_reaches_colleagues_through_the_vendor_folder() {
    let project = Project::new(&format!("{SPEC}\n[sources]\nagent = \"agent\"\n"));
    let build = |mark: &str| [fs::read(AGENT).unwrap(), mark.into()].concat();
    let vendored = || {
        let entries = fs::read_dir(project.path("kbuild.vendor")).unwrap();
        let [only] = &entries
            .map(|entry| entry.unwrap().path())
            .collect::<Vec<_>>()[..]
        else {
            panic!("not exactly one vendored agent");
        };
        only.clone()
    };
    project.write("agent", "#!/bin/sh\n");
    project
        .kbuild(&["lock"])
        .exits(1)
        .says(&["not a 64-bit Linux program"]);
    project.write("agent", build("first"));
    project.kbuild(&["lock"]).ok();
    let first = vendored();
    assert!(run(project.command("zstdcat").arg(&first)).ok().stdout == build("first"));

    project.write("agent", build("second"));
    fs::remove_dir_all(project.outside("store")).unwrap();
    let sound = fs::read(&first).unwrap();
    fs::write(&first, &sound[..sound.len() / 2]).unwrap();
    project
        .kbuild(&["fetch"])
        .exits(1)
        .says(&["is damaged", "lock --update agent"]);
    fs::write(&first, sound).unwrap();
    project.kbuild(&["fetch", "--locked", "--offline"]).ok();

    let renewed = project
        .kbuild(&["lock", "--update", "agent", "--offline"])
        .ok();
    assert!(renewed.text().starts_with("agent: changed amd64"));
    assert_ne!(vendored(), first);
}
