//! Kills, full disks and runs at once: nothing is lost or wrong, and the next run succeeds.

mod agent;
mod cache;
mod fill;
mod images;
mod kill;
mod project;
mod reapply;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use kbuild_store::{Digest, Store, atomic};
use serde_json::Value;

use crate::support::{KBUILD, Project, Ran, run};
use crate::tiny;

const SIGNING_KEY: &str = "signing.key";

/// It signs, if the project has a key beside it.
fn command(project: &Project, line: &str) -> Command {
    let mut command = project.command(KBUILD);
    // A killed run leaves its temporary folders.
    command.env("TMPDIR", project.outside("home"));
    command.args(line.split(' '));
    if project.outside(SIGNING_KEY).exists() {
        command.env("KBUILD_SIGNING_KEY_FILE", project.outside(SIGNING_KEY));
    }
    command
}

fn kbuild(project: &Project, line: &str) -> Ran {
    run(&mut command(project, line))
}

/// Each path below a folder, with its mode and the hash of its bytes or target.
type Snapshot = BTreeMap<String, (u32, Option<Digest>)>;

fn snapshot(top: &Path) -> Snapshot {
    let describe = |name: String| {
        let path = top.join(&name);
        let content = match fs::read_link(&path) {
            Ok(target) => Some(target.into_os_string().into_vec()),
            Err(_) => fs::read(&path).ok(),
        };
        let mode = path.symlink_metadata().unwrap().mode();
        (name, (mode, content.map(|bytes| Digest::of(&bytes))))
    };
    names(top).into_iter().map(describe).collect()
}

/// The paths below a folder, in order.
fn names(top: &Path) -> Vec<String> {
    let mut found = Vec::new();
    for entry in fs::read_dir(top).into_iter().flatten().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.file_type().unwrap().is_dir() {
            let inner = names(&entry.path()).into_iter();
            found.extend(inner.map(|inner| format!("{name}/{inner}")));
        }
        found.push(name);
    }
    found.sort();
    found
}

fn litter(top: &Path) -> Vec<String> {
    let mut litter = names(top);
    litter.retain(|name| name.contains(atomic::UNFINISHED));
    litter
}

#[track_caller]
fn assert_no_litter(top: &Path) {
    assert_eq!(litter(top), [""; 0]);
}

/// Every object and disk has its hash, and every record its objects.
#[track_caller]
fn assert_store_is_whole(project: &Project) {
    kbuild(project, "cache verify").ok();
    let store = Store::open(&project.outside("store")).unwrap();
    let records = store.records().unwrap();
    assert_eq!(records.len(), names(&project.outside("store/steps")).len());
    for (key, record) in records {
        assert!(record.blobs().all(|blob| store.contains(blob)), "{key}");
    }
}

fn noise(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// The tiny image, with a file that all editions share and one of its own.
fn edition(number: u8) -> Project {
    let project = tiny::checkout();
    let files = "files.'/opt/shared'.source = 'shared'\nfiles.'/opt/own'.source = 'own'\n";
    project.write("kbuild.toml", [tiny::SPEC, files].concat());
    project.write("shared", noise(999, 60_000));
    project.write("own", noise(number.into(), 200_000));
    project
}

/// Another checkout of the same files, with an empty store.
fn checkout_of(project: &Project) -> Project {
    let other = Project::empty();
    tiny::copy(&project.dir, &other.dir);
    other
}

/// A copy with its store, cache and key.
fn twin_of(project: &Project) -> Project {
    let twin = Project::empty();
    tiny::copy(&project.outside(""), &twin.outside(""));
    twin
}

/// What a build gives when nothing goes wrong.
struct Clean {
    project: Project,
    images: Value,
}

impl Clean {
    fn build(project: Project) -> Self {
        let images = kbuild(&project, "images --json").ok().json()["images"].take();
        Self { project, images }
    }

    /// Asserts that a run of `images --json` gave these IDs and disks, with no warning. Gives
    /// whether its first image was built already.
    #[track_caller]
    fn is_like(&self, ran: Ran) -> bool {
        let ran = ran.ok();
        assert!(!ran.stderr.contains("warning"), "{}", ran.stderr);
        let found = ran.json()["images"].take();
        for image in found.as_array().unwrap() {
            let mut all = self.images.as_array().unwrap().iter();
            let clean = all.find(|clean| clean["name"] == image["name"]).unwrap();
            assert_eq!(image["id"], clean["id"]);
            let disks = [image, clean].map(|image| image["path"].as_str().unwrap());
            let mut compare = Command::new("qemu-img");
            run(compare
                .args(["compare", "-U", "-fraw", "-Fraw"])
                .args(disks))
            .ok();
        }
        found[0]["cached"].as_bool().unwrap()
    }
}
