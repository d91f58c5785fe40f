//! A cache that is down, damaged or not to be trusted.

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc;

use super::{Machine, PLAIN_IMAGE};
use crate::servers::{Fault, Kind, Server};

/// It has all but the finished image, so that building that is quick.
fn without_image(machine: Machine) -> Machine {
    for entry in fs::read_dir(machine.project.outside("store/steps")).unwrap() {
        let path = entry.unwrap().path();
        if fs::read_to_string(&path)
            .unwrap()
            .contains(r#""kind":"image""#)
        {
            fs::remove_file(path).unwrap();
        }
    }
    machine
}

#[test]
#[ignore = "needs tests/run"]
fn an_untrusted_signature_is_not_taken_even_from_the_local_store() {
    let server = Server::start(Kind::Folder);
    let mut machine = PLAIN_IMAGE.builder(&server);
    machine.kbuild("cache push").ok();
    machine.environment.remove("KBUILD_SIGNING_KEY_FILE");
    machine.gets("--ids-only", &PLAIN_IMAGE.id, true);

    let other = machine.kbuild("cache keygen other").ok().text();
    machine.project.edit(&PLAIN_IMAGE.public_key, other.trim());
    let ran = machine.gets("--ids-only", &PLAIN_IMAGE.id, false);
    ran.says(&["warning", "trusted_keys", &PLAIN_IMAGE.public_key]);
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn a_cache_that_is_silent_or_slow_does_not_hang_a_build() {
        let server = Server::start(Kind::S3);
        PLAIN_IMAGE.builder(&server).kbuild("cache push").ok();
        for fault in [Fault::Stall, Fault::Trickle] {
            let proxy = server.proxy();
            proxy.fail(fault);
            let machine = without_image(PLAIN_IMAGE.builder(&proxy));
            (machine.gets("--ids-only", &PLAIN_IMAGE.id, false)).says(&["cannot use the cache"]);
        }
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_push_killed_at_each_kind_of_write_publishes_nothing_false() {
        let server = Server::start(Kind::S3);
        let proxy = server.proxy();
        let builder = PLAIN_IMAGE.builder(&proxy);
        for (folder, allowed) in [("packs", 2), ("index", 0), ("results", 0), ("pins", 0)] {
            let (seen, (reached, has_reached)) = (AtomicUsize::new(0), mpsc::channel());
            proxy.rule(move |request| {
                let is_it =
                    request.method == "PUT" && request.target.contains(&format!("/{folder}/"));
                let is_stopped = is_it && seen.fetch_add(1, SeqCst) >= allowed;
                is_stopped.then(|| reached.send(())).map(|_| Fault::Stall)
            });
            let mut command = builder.command("cache push");
            let mut push = command.stderr(Stdio::null()).spawn().unwrap();
            let waited = has_reached.recv_timeout(std::time::Duration::from_secs(300));
            push.kill().and_then(|()| push.wait()).unwrap();
            waited.unwrap();
            proxy.heal();

            // With no mirror, a reader can succeed only through the cache.
            let reader = PLAIN_IMAGE.reader(&server);
            match folder {
                "packs" | "index" => drop(reader.kbuild("images --ids-only").exits(1)),
                "results" => drop(reader.kbuild("fetch").ok()),
                _ => drop(reader.gets("", &PLAIN_IMAGE.id, true)),
            }
        }
        builder.kbuild("cache push").ok();
        builder.kbuild("cache verify --remote").ok();
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_cache_that_is_down_or_throttles_costs_one_warning() {
        let mut server = Server::start(Kind::Gcs);
        let proxy = server.proxy();
        proxy.fail(Fault::Throttle);
        server.stop();
        for store in [&*proxy, &*server] {
            let machine = without_image(PLAIN_IMAGE.builder(store));
            let ran = machine.gets("--ids-only", &PLAIN_IMAGE.id, false);
            assert_eq!(ran.stderr.matches("warning").count(), 1, "{}", ran.stderr);
            ran.says(&["cannot use the cache at gs://"]);
        }
        let machine = without_image(PLAIN_IMAGE.builder(&server));
        machine.kbuild("cache push").exits(1).says(&["cannot push"]);
        let offline = machine.gets("--ids-only --offline", &PLAIN_IMAGE.id, false);
        assert!(!offline.stderr.contains("warning"), "{}", offline.stderr);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_flipped_byte_and_a_cut_pack_cost_a_build_from_cached_inputs_and_a_push_mends_them() {
        let server = Server::start(Kind::Folder);
        let builder = PLAIN_IMAGE.builder(&server);
        let packs = || {
            let entries = fs::read_dir(format!("{}/packs", server.url)).unwrap();
            Vec::from_iter(entries.map(|entry| entry.unwrap().path()))
        };
        builder.kbuild("cache push --inputs-only").ok();
        let of_inputs = packs();
        builder.kbuild("cache push").ok();
        let mut of_image = packs().into_iter().filter(|pack| !of_inputs.contains(pack));
        let mut open = || {
            let mut options = fs::File::options();
            options
                .read(true)
                .write(true)
                .open(of_image.next().unwrap())
        };
        let (flipped, mut byte) = (open().unwrap(), [0]);
        flipped.read_exact_at(&mut byte, 99_999).unwrap();
        flipped.write_all_at(&[!byte[0]], 99_999).unwrap();
        open().unwrap().set_len(4096).unwrap();
        let verified = builder
            .kbuild("cache verify --remote --json")
            .exits(1)
            .json();
        assert_eq!(verified["damaged"].as_array().unwrap().len(), 3);

        let mut reader = PLAIN_IMAGE.reader(&server);
        let key = builder.environment["KBUILD_SIGNING_KEY_FILE"].clone();
        reader.set("KBUILD_SIGNING_KEY_FILE", &key);
        (reader.gets("", &PLAIN_IMAGE.id, false)).says(&["warning", "missing or damaged"]);
        reader.kbuild("cache push").ok();
        builder.kbuild("cache verify --remote").ok();
        let last = PLAIN_IMAGE.reader(&server);
        let pulled = last.kbuild("cache pull --json").ok().json();
        assert_eq!(pulled["images"][0]["present"], true);
        assert_eq!(pulled["inputs"]["present"], pulled["inputs"]["locked"]);
    }
}
