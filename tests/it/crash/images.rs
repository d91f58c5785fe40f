//! `images`, and the store under it.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::fill::{self, Disk};
use super::kill::{self, Moments};
use super::*;

/// `prepare` changes a new checkout before the run that is killed.
fn kill_images(moments: Moments, prepare: impl Fn(&Project)) -> Vec<String> {
    let scene = || {
        let project = edition(0);
        prepare(&project);
        project
    };
    let clean = Clean::build(scene());
    let (id, wanted) = (&clean.images[0]["id"], snapshot(&clean.project.dir));
    let id = id.as_str().unwrap();
    kill::at(moments, |killer| {
        let project = scene();
        let before = snapshot(&project.dir);
        killer.run(command(&project, "images"));

        let found = snapshot(&project.dir);
        let is_locked = found.get("kbuild.lock") == wanted.get("kbuild.lock");
        match is_locked {
            true => assert!(wanted.iter().all(|(name, it)| found.get(name) == Some(it))),
            false => assert_eq!(found.get("kbuild.lock"), before.get("kbuild.lock")),
        }
        assert_store_is_whole(&project);

        let is_built = clean.is_like(kbuild(&project, "images --json"));
        kbuild(&project, &format!("diff {id} {id}")).ok();
        let mut found = snapshot(&project.dir);
        // The agent that was pinned before may stay until the lock next changes.
        found.retain(|name, _| wanted.contains_key(name) || !before.contains_key(name));
        assert_eq!(found, wanted);
        assert_no_litter(&project.outside(""));
        // A run that has nothing to write leaves a dead one's folder, which then is empty.
        assert!(names(&project.outside("store/tmp")).len() <= usize::from(is_built));
        match (is_locked, is_built) {
            (false, _) => "unlocked".into(),
            (true, false) => "locked".into(),
            (true, true) => "built".into(),
        }
    })
}

fn unlock(project: &Project) {
    fs::remove_file(project.path("kbuild.lock")).unwrap();
    fs::remove_dir_all(project.path("kbuild.vendor")).unwrap();
}

/// The lock and the vendored agent must change, which takes no index.
fn name_another_agent(project: &Project) {
    project.write("other", tiny::agent(1));
    project.edit("\"agent\"", "\"other\"");
}

#[test]
#[ignore = "needs tests/run"]
fn a_build_is_killed() {
    kill_images(Moments::Random(4), |_| {});
}

#[test]
#[ignore = "needs tests/run"]
fn a_build_is_killed_while_it_writes_beside_the_spec() {
    let states = kill_images(Moments::EverySync, name_another_agent);
    assert_eq!(states, ["built", "locked", "unlocked"]);
}

/// Eight runs at once, of the images that `names` picks, while another collects all that it may.
fn build_beside_gc(rounds: u8, names: impl Fn(usize) -> usize) {
    let project = edition(0);
    let (mut spec, mut lock) = (project.read("kbuild.toml"), project.read("kbuild.lock"));
    let own = |text: &str| text[text.find("[images.node").unwrap()..].to_owned();
    let (table, locked) = (own(&spec), own(&lock));
    for n in 0..8 {
        let name = format!("[images.n{n}");
        spec += &table.replace("[images.node", &name);
        spec += &format!("files.'/etc/issue'.text = '{n}'\n");
        lock += &locked.replace("[images.node", &name);
    }
    project.write("kbuild.toml", spec);
    project.write("kbuild.lock", lock);
    // Away from the spec, so that only the store's pins keep anything.
    let collect = || {
        let mut gc = command(&project, "cache gc --json --max-age 0s --max-size 1MiB");
        let swept = run(gc.current_dir(project.outside("home"))).ok().json();
        swept["removed"].as_u64().unwrap()
    };
    for round in 0..rounds {
        project.write("own", noise(round.into(), 200_000));
        let (clean, is_done) = (Clean::build(checkout_of(&project)), AtomicBool::new(false));
        let builds = std::thread::scope(|scope| {
            let collector = scope.spawn(|| {
                let mut removed = 0;
                while !is_done.load(SeqCst) {
                    removed += collect();
                }
                removed + collect()
            });
            let builds = Vec::from_iter((0..8).map(|n| {
                let mut build = command(&project, &format!("images --json --locked n{}", names(n)));
                scope.spawn(move || run(&mut build))
            }));
            let builds = Vec::from_iter(builds.into_iter().map(|build| build.join()));
            is_done.store(true, SeqCst);
            assert!(collector.join().unwrap() > 0);
            builds
        });
        for build in builds {
            clean.is_like(build.unwrap());
        }
        assert_store_is_whole(&project);
    }
}

#[test]
#[ignore = "needs tests/run"]
fn eight_images_are_built_at_once_beside_a_gc() {
    build_beside_gc(1, |n| n);
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn a_build_is_killed_a_hundred_times() {
        assert!(kill_images(Moments::Random(100), |_| {}).contains(&"locked".into()));
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_build_is_killed_at_each_of_its_last_writes() {
        assert_eq!(kill_images(Moments::Last(30), |_| {}), ["built", "locked"]);
    }

    /// Few, since each reads Debian's whole index.
    #[test]
    #[ignore = "needs tests/run"]
    fn a_first_lock_is_killed() {
        let states = kill_images(Moments::Random(12), unlock);
        assert!(states.ends_with(&["locked".into(), "unlocked".into()]));
        let states = kill_images(Moments::EverySync, unlock);
        assert_eq!(states, ["built", "locked", "unlocked"]);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn eight_builds_run_beside_a_gc_again_and_again() {
        build_beside_gc(4, |n| n);
        build_beside_gc(4, |_| 0);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn the_stores_disk_fills() {
        let clean = Clean::build(edition(0));
        fill::at_each_level(&["is full", "KBUILD_STORE"], |room| {
            let project = edition(0);
            let disk = Disk::under(&project.outside("store"));
            let ran = disk.run_with(room, command(&project, "images"));
            assert_store_is_whole(&project);
            clean.is_like(kbuild(&project, "images --json"));
            assert_eq!(snapshot(&project.dir), snapshot(&clean.project.dir));
            assert_eq!(names(&project.outside("store/tmp")), [""; 0]);
            ran
        });
    }
}
