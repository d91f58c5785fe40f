//! `cache push`, `cache gc` and `cache export`.

use std::os::unix::fs::symlink;
use std::time::{Duration, SystemTime};

use super::fill::{self, Disk, Room};
use super::kill::{self, Moments};
use super::*;

const GC: &str = "cache gc --max-age 0s";
const FORGET: &str = "--forget gone";

/// Editions of the image, each built in its own store with one signing key. The first is of the
/// cluster `gone`, and the others of `shop`.
struct Editions(Vec<Clean>);

impl Editions {
    fn build(count: u8) -> Self {
        let keeper = Project::empty();
        let public = kbuild(&keeper, "cache keygen key").ok().text();
        let cache = format!(
            "[cache]\nurl = '../cache'\ntrusted_keys = [{:?}]",
            public.trim()
        );
        let build = |number| {
            let project = edition(number);
            project.edit("[images.node]", &format!("{cache}\n[images.node]"));
            if number == 0 {
                project.edit("shop", "gone");
            }
            fs::copy(keeper.path("key"), project.outside(SIGNING_KEY)).unwrap();
            project.write("agent", tiny::agent(number));
            kbuild(&project, "lock --update agent").ok();
            Clean::build(project)
        };
        Self((0..count).map(build).collect())
    }

    fn last(&self) -> &Clean {
        self.0.last().unwrap()
    }

    /// A machine with the key and the last edition, on which the first `count` were given to `line`.
    fn after(&self, count: usize, line: &str) -> Project {
        let project = Project::empty();
        let key = self.last().project.outside(SIGNING_KEY);
        fs::copy(key, project.outside(SIGNING_KEY)).unwrap();
        for clean in &self.0[..count] {
            tiny::copy(&clean.project.dir, &project.dir);
            kbuild(&project, line).ok();
        }
        tiny::copy(&self.last().project.dir, &project.dir);
        kbuild(&project, "images").ok();
        project
    }
}

/// A checkout of `clean` with no mirror and no key, which shares `folder` with `project`.
fn reader(clean: &Clean, project: &Project, folder: &str) -> Project {
    let reader = checkout_of(&clean.project);
    fs::remove_file(reader.path("packages")).unwrap();
    symlink(project.outside(folder), reader.outside(folder)).unwrap();
    reader
}

#[track_caller]
fn assert_serves(project: &Project, clean: &Clean) {
    assert!(clean.is_like(kbuild(&reader(clean, project, "cache"), "images --json")));
}

/// What two minutes do to a dead run's lock.
fn let_locks_expire(project: &Project) {
    for name in names(&project.outside("cache/locks")) {
        let lock = fs::File::open(project.outside("cache/locks").join(name)).unwrap();
        let then = SystemTime::now() - Duration::from_secs(125);
        lock.set_modified(then).unwrap();
    }
}

/// Checks a cache to which the push of the second of two editions may have failed, and pushes again.
fn finish_push(editions: &Editions, project: &Project) -> bool {
    kbuild(project, "cache verify --remote").ok();
    assert_serves(project, &editions.0[0]);
    let is_there = names(&project.outside("cache/results"))
        .iter()
        .filter(|name| !name.starts_with('.'))
        .count()
        == 2;
    if is_there {
        assert_serves(project, editions.last());
    }
    kbuild(project, "cache push").ok();
    assert_serves(project, editions.last());
    assert_no_litter(&project.outside(""));
    is_there
}

fn kill_push(moments: Moments) -> Vec<String> {
    let editions = Editions::build(2);
    let start = editions.after(1, "cache push");
    kill::at(moments, |killer| {
        let project = twin_of(&start);
        killer.run(command(&project, "cache push"));
        let is_there = finish_push(&editions, &project);
        if is_there { "pushed" } else { "absent" }.into()
    })
}

/// Kills a collection of the `store` or the `cache`, which is to leave the last two of four editions.
fn kill_gc(moments: Moments, editions: &Editions, folder: &str) {
    let is_remote = folder == "cache";
    let (start, gc) = match is_remote {
        true => (editions.after(4, "cache push"), format!("{GC} --remote")),
        false => (editions.after(4, "images"), GC.to_owned()),
    };
    let contents = |project: &Project| {
        let mut names = names(&project.outside(folder));
        names.retain(|name| !name.starts_with("locks/") && !name.starts_with("pins/"));
        names
    };
    let (line, clean) = (format!("{gc} {FORGET}"), twin_of(&start));
    kbuild(&clean, &line).ok();
    let (before, after) = (contents(&start), contents(&clean));
    let states = kill::at(moments, |killer| {
        let project = twin_of(&start);
        killer.run(command(&project, &line));
        let found = contents(&project);
        let assert_kept = || {
            match is_remote {
                true => drop(kbuild(&project, "cache verify --remote").ok()),
                false => assert_store_is_whole(&project),
            }
            for clean in &editions.0[2..] {
                assert!(clean.is_like(kbuild(&reader(clean, &project, folder), "images --json")));
            }
        };
        assert_kept();

        let_locks_expire(&project);
        if project.outside(folder).join("pins/gone/spec").exists() {
            kbuild(&project, &line).ok();
            assert_kept();
        }
        assert_eq!(contents(&project), after);
        match (found == before, found == after) {
            (true, _) => "before".into(),
            (_, true) => "after".into(),
            _ => "between".into(),
        }
    });
    assert!(states.contains(&"between".into()));
}

#[test]
#[ignore = "needs tests/run"]
fn a_push_is_killed() {
    kill_push(Moments::Random(3));
}

#[test]
#[ignore = "needs tests/run"]
fn a_gc_is_killed() {
    kill_gc(Moments::Random(2), &Editions::build(4), "cache");
}

#[test]
#[ignore = "needs tests/run"]
fn a_gc_makes_room_on_a_disk_that_has_none() {
    let editions = Editions::build(2);
    let project = editions.after(2, "cache push");
    // A cache's lock and its new index take a block each.
    for (folder, room, line) in [
        ("store", Room::Files(0), GC.to_owned()),
        ("cache", Room::Blocks(3), format!("{GC} --remote")),
    ] {
        let project = twin_of(&project);
        if folder == "cache" {
            // This one's pack is of no use to the others.
            let other = reader(editions.last(), &project, "cache");
            fs::copy(project.outside(SIGNING_KEY), other.outside(SIGNING_KEY)).unwrap();
            other.edit("shop", "gone");
            other.write("own", noise(77, 300_000));
            kbuild(&other, "cache push").ok();
        }
        let disk = Disk::under(&project.outside(folder));
        let forget = if folder == "cache" { FORGET } else { "--json" };
        let free = || {
            rustix::fs::statvfs(project.outside(folder))
                .unwrap()
                .f_bfree
        };
        let before = free();
        (disk.run_with(room, command(&project, &format!("{line} {forget}")))).ok();
        assert!(free() > before);
        assert_serves(&project, editions.last());
    }
}

/// A project that has exported `../out/bundle.tar`, and then changed.
fn exporter() -> Project {
    let project = edition(0);
    fs::create_dir(project.outside("out")).unwrap();
    kbuild(&project, EXPORT).ok();
    kbuild(&project, &format!("cache keygen ../{SIGNING_KEY}")).ok();
    kbuild(&project, "images").ok();
    project
}

const EXPORT: &str = "cache export ../out/bundle.tar";

/// Checks that the bundle is the old one or the new, and exports again. Gives which it was.
fn finish_export(project: &Project) -> String {
    let images = || {
        let _ = fs::remove_dir_all(project.outside("other"));
        let mut import = command(project, "cache import --json ../out/bundle.tar");
        let imported = run(import.env("KBUILD_STORE", "../other")).ok().json();
        imported["images"].as_u64().unwrap()
    };
    let found = images();
    kbuild(project, EXPORT).ok();
    assert_eq!(images(), 1);
    assert_no_litter(&project.outside(""));
    ["old", "new"][found as usize].into()
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn a_push_is_killed_a_hundred_times() {
        assert_eq!(kill_push(Moments::Random(100)), ["absent", "pushed"]);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_gc_is_killed_a_hundred_times() {
        let editions = Editions::build(4);
        kill_gc(Moments::Random(55), &editions, "store");
        kill_gc(Moments::Random(45), &editions, "cache");
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn an_export_is_killed() {
        let start = exporter();
        let states = kill::at(Moments::EverySync, |killer| {
            let project = twin_of(&start);
            killer.run(command(&project, EXPORT));
            finish_export(&project)
        });
        assert_eq!(states, ["new", "old"]);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn the_caches_disk_fills() {
        let editions = Editions::build(2);
        let start = editions.after(1, "cache push");
        fill::at_each_level(&["cannot push to the cache"], |room| {
            let project = twin_of(&start);
            let disk = Disk::under(&project.outside("cache"));
            let ran = disk.run_with(room, command(&project, "cache push"));
            assert_no_litter(&project.outside("cache"));
            assert_eq!(names(&project.outside("cache/locks")), [""; 0]);
            finish_push(&editions, &project);
            ran
        });
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_bundles_disk_fills() {
        let start = exporter();
        fill::at_each_level(&["cannot export to ../out/bundle.tar"], |room| {
            let project = twin_of(&start);
            let disk = Disk::under(&project.outside("out"));
            let ran = disk.run_with(room, command(&project, EXPORT));
            assert_no_litter(&project.outside("out"));
            assert_eq!(finish_export(&project) == "new", ran.code == Some(0));
            ran
        });
    }
}
