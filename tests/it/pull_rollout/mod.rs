//! `plan`, `reapply`, `rollback`, `status`, `wait` and `hosts` on a pool that pulls.

mod claim;
mod fixture;
mod images;
mod packs;
mod rotation;

use std::fs::{self, File};
use std::io::Write;
use std::time::{Duration, SystemTime};

use serde_json::json;

use crate::node_services::server::Process;
use crate::servers::http::Listener;
use crate::servers::{Access, Kind, Server};
use crate::support::{eventually, run};
use fixture::{Pool, widths};

const BAD: &str = "'two', owner = 'no-such-user:root'";

#[test]
fn a_change_goes_through_a_folder() {
    a_change_goes_to_a_canary_then_to_all_and_back(Kind::Folder);
}

#[test]
#[ignore = "needs MinIO"]
fn a_change_goes_through_minio() {
    a_change_goes_to_a_canary_then_to_all_and_back(Kind::S3);
}

fn a_change_goes_to_a_canary_then_to_all_and_back(kind: Kind) {
    let store = Server::start(kind);
    let mut pool = Pool::new(&store);
    pool.kbuild(&["plan", "--exit-code"]).exits(3);
    assert!(pool.names_in("clusters").is_empty());
    pool.kbuild(&["reapply"]).ok();
    (pool.kbuild(&["wait", "--timeout", "1s"]).exits(1)).says(&["0 of at least 1 nodes"]);
    let first = pool.names_in(&pool.layout.objects());
    pool.boot(&["a", "b", "c", "d.example"]);
    assert_eq!(pool.kbuild(&["wait"]).ok().text(), "4 hosts converged.\n");
    assert_eq!(
        pool.kbuild(&["hosts", "--json"]).ok().json()["hosts"][3]["name"],
        "d.example"
    );

    let before = pool.pointer();
    for args in [&["reapply"][..], &["plan", "--exit-code"], &["status"]] {
        run(pool.command(args).env("KBUILD_KEY_FILE", "/nonexistent")).ok();
    }
    assert_eq!(pool.pointer(), before);

    pool.project.write("../value", "hunter2");
    pool.kbuild(&["secret", "set", "token", "--from-file", "../value"])
        .ok();
    pool.project.edit(
        "'one' }",
        "'two' }\nfiles.'/etc/token' = { secret = 'token' }",
    );
    let plan = pool.kbuild(&["plan"]).ok().text();
    assert!(
        plan.contains("a, b, c, d.example (pool web): write") && plan.contains("+two"),
        "{plan}"
    );
    let applied = pool.kbuild(&["reapply", "--json"]).ok();
    assert_eq!(widths(&applied.stderr), [1, 1, 2, 2]);
    assert_eq!(applied.json()["hosts"][0]["action"], "write");
    assert_eq!(pool.motds(), ["two"; 4]);
    assert_eq!(pool.project.read("../a/etc/token"), "hunter2");
    for name in pool.names_in("clusters") {
        let bytes = pool.read(&format!("clusters/{name}"));
        assert!(
            !String::from_utf8_lossy(&bytes).contains("hunter2"),
            "{name}"
        );
    }
    let after = pool.pointer();
    assert!(after.admitted.is_empty() && after.earlier == [before.stable.unwrap()]);

    assert_eq!(
        widths(&pool.kbuild(&["rollback"]).ok().stderr),
        [1, 1, 2, 2]
    );
    assert_eq!(pool.motds(), ["one"; 4]);
    assert_eq!(pool.pointer().stable, before.stable);
    assert_eq!(pool.names_in(&pool.layout.objects()), first);
    (pool.kbuild(&["rollback"]).exits(1)).says(&["no earlier release"]);
}

#[test]
fn a_bad_config_stops_at_the_canary() {
    let store = Server::start(Kind::Folder);
    let mut pool = Pool::running(&store, &["a", "b", "c"]);
    let stable = pool.pointer().stable;
    pool.project.edit("'one'", BAD);
    let stopped = pool.kbuild(&["reapply"]).exits(1);
    let stopped = stopped.says(&["no-such-user", "new nodes keep taking its stable config"]);
    assert_eq!(widths(&stopped.stderr), [1]);
    pool.boot(&["new"]);
    assert_eq!(
        (pool.motds(), pool.pointer().stable),
        (vec!["one".into(); 4], stable)
    );

    let refused = pool.kbuild(&["reapply"]).exits(1).says(&["pass --retry"]);
    assert!(widths(&refused.stderr).is_empty());
    let retried = pool
        .kbuild(&["reapply", "--retry"])
        .exits(1)
        .says(&["no-such-user"]);
    assert_eq!(widths(&retried.stderr), [1]);
    assert!(
        pool.kbuild(&["status"])
            .ok()
            .text()
            .contains("its rollout stopped")
    );

    pool.project.edit(BAD, "'one'");
    assert!(widths(&pool.kbuild(&["reapply"]).ok().stderr).is_empty());
    assert_eq!(
        (pool.pointer().candidate, pool.pointer().stable),
        (None, stable)
    );
    pool.kbuild(&["wait"]).ok();
}

#[test]
fn a_killed_run_is_resumed_and_takes_along_a_node_that_came_meanwhile() {
    let store = Server::start(Kind::Folder);
    let mut pool = Pool::running(&store, &["a", "b"]);
    pool.project.edit("'one'", "'two'");
    pool.kbuild(&["reapply", "--host", "a"]).ok();
    assert_eq!(pool.motds(), ["two", "one"]);
    let candidate = pool.pointer().candidate;

    pool.stop("b");
    let killed = Process::start(&mut pool.command(&["reapply"]));
    eventually("b's turn", || pool.pointer().release_for("b") == candidate);
    drop(killed);
    assert_ne!(pool.pointer().stable, candidate);

    let resumed = Process::start(&mut pool.command(&["reapply"]));
    eventually("b's second turn", || {
        resumed.output().contains("b: applying")
    });
    pool.boot(&["late"]);
    assert_eq!(pool.motd("late"), "one");
    pool.start("b");
    eventually("the end", || resumed.output().contains("Hosts:"));
    let output = resumed.output();
    assert!(
        output.contains("late: done") && !output.contains("a: applying"),
        "{output}"
    );
    assert_eq!(
        (pool.motds(), pool.pointer().stable),
        (vec!["two".into(); 3], candidate)
    );
}

#[test]
fn nodes_that_are_gone_or_not_believed_hold_nothing_up() {
    let store = Server::start(Kind::Folder);
    let mut pool = Pool::running(&store, &["a", "just-gone", "long-gone"]);
    pool.stop("just-gone");
    pool.stop("long-gone");
    let old = File::open(format!("{}/{}", store.url, pool.layout.status("long-gone"))).unwrap();
    old.set_modified(SystemTime::now() - Duration::from_secs(3600))
        .unwrap();
    let edited = String::from_utf8(pool.read(&pool.layout.status("a"))).unwrap();
    let edited = edited.replace(r#""name":"a""#, r#""name":"edited""#);
    pool.bucket
        .put(&pool.layout.status("edited"), edited.into())
        .unwrap();

    let status = pool.kbuild(&["status", "--json"]).exits(1);
    let status = status
        .says(&["edited: the status is not signed with the pool's key"])
        .json();
    assert_eq!(
        (&status["pools"][0]["nodes"], &status["pools"][0]["gone"]),
        (&json!(2), &json!(1))
    );
    (pool.kbuild(&["status", "--host", "nobody"]).exits(2)).says(&["kbuild hosts"]);

    pool.project.edit("'one'", "'two'");
    (pool.kbuild(&["reapply"]).ok()).says(&["just-gone: gone", "left out of pool web: edited"]);
    assert_eq!(pool.motd("a"), "two");
    assert_eq!(pool.names_in(&pool.layout.statuses()), ["a", "edited"]);
}

#[test]
fn a_config_that_no_node_has_tried_is_not_promoted() {
    let store = Server::start(Kind::Folder);
    let mut pool = Pool::running(&store, &["a"]);
    let stable = pool.pointer().stable;
    pool.stop("a");
    pool.project.edit("'one'", "'two'");
    (pool.kbuild(&["reapply"]).exits(1)).says(&["none of its nodes answered"]);
    assert_eq!(pool.pointer().release_for("a"), stable);
}

#[test]
fn drift_and_a_damaged_store_are_put_right() {
    let store = Server::start(Kind::Folder);
    let mut pool = Pool::running(&store, &["a", "b"]);
    pool.project.write("../b/etc/motd", "by hand");
    eventually("word of the drift", || {
        pool.status("b")["agent"]["drift"][0].is_object()
    });
    let mended = pool.kbuild(&["reapply"]).ok();
    assert!(mended.text().contains("drift on the host") && widths(&mended.stderr) == [1]);
    assert!(pool.motd("b") == "one" && pool.pointer().earlier.is_empty());

    let config = pool.status("a")["agent"]["current"]["config"].clone();
    let key = format!("{}/{}", pool.layout.objects(), config.as_str().unwrap());
    pool.bucket.put(&key, b"cut".into()).unwrap();
    assert!(
        pool.kbuild(&["reapply"])
            .ok()
            .text()
            .contains("missing or damaged")
    );
    pool.boot(&["new"]);
    pool.kbuild(&["plan", "--exit-code"]).ok();
}

#[test]
fn a_stale_checkout_and_a_stale_plan_are_refused() {
    let store = Server::start(Kind::Folder);
    let pool = Pool::running(&store, &[]);
    pool.git("g init -q; g add .; g commit -qm one; g branch old");
    pool.project.edit("'one'", "'two'");
    let against = pool
        .kbuild(&["plan", "--against", "HEAD", "--exit-code"])
        .exits(3);
    assert!(against.text().contains("+two"));
    pool.kbuild(&["plan", "--out", "../plan"]).ok();
    pool.project.edit("'two'", "'three'");
    (pool.kbuild(&["reapply", "../plan"]).exits(1)).says(&["out of date", "pools.web"]);
    pool.project.edit("'three'", "'two'");
    pool.git("g commit -qam two");
    pool.kbuild(&["reapply", "../plan"]).ok();

    let newer = pool.pointer();
    pool.git("g checkout -q old");
    (pool.kbuild(&["reapply"]).exits(1)).says(&["pool web: this checkout lacks commit"]);
    fs::remove_dir_all(pool.project.path("kbuild.secrets")).unwrap();
    (pool.kbuild(&["reapply"]).exits(1)).says(&["no root key"]);
    assert!(pool.pointer() == newer && !pool.project.path("kbuild.secrets").exists());
    pool.git("g checkout -q .");
    pool.kbuild(&["reapply", "--force"]).ok();
    assert_ne!(pool.pointer().stable, newer.stable);
}

#[test]
fn a_store_that_ignores_conditions_is_refused() {
    let store = Server::start(Kind::Gcs);
    let address = store.address();
    let careless = Listener::start(move |mut request, client| {
        (request.headers).retain(|(name, _)| name != "x-goog-if-generation-match");
        let _ = request
            .forward(address)
            .and_then(|answer| client.write_all(&answer));
    });
    let pool = Pool::new(&Access::new(Kind::Gcs, careless.address));
    (pool.kbuild(&["reapply"]).exits(1)).says(&["no conditional writes"]);
    assert!(pool.names_in("clusters").is_empty());
}

#[test]
fn nodes_follow_a_new_deploy_key_and_a_checkout_with_the_old_one_is_refused() {
    let store = Server::start(Kind::Folder);
    let pool = Pool::running(&store, &["a"]);
    let (path, before) = ("kbuild.secrets/pull/deploy.toml", pool.pointer());
    let revoked = pool.project.read(path);
    fs::remove_file(pool.project.path(path)).unwrap();
    pool.kbuild(&["reapply"]).ok();
    assert!(pool.pointer().voucher.generation > before.voucher.generation);
    pool.project.edit("'one'", "'two'");
    pool.kbuild(&["reapply"]).ok();

    pool.project.write(path, revoked);
    pool.project.edit("'two'", "'three'");
    (pool.kbuild(&["reapply", "--force"]).exits(1)).says(&["deploy key is revoked"]);
    assert_eq!(pool.motds(), ["two"]);
}

#[test]
fn a_machine_that_cannot_take_any_config_holds_nothing_up() {
    let store = Server::start(Kind::Folder);
    let mut pool = Pool::running(&store, &["a"]);
    for file in fs::read_dir(pool.project.outside("a/etc/kbuild")).unwrap() {
        let path = file.unwrap().path();
        let name = path.file_name().unwrap().display();
        (pool.project).write(
            &format!("../broken/etc/kbuild/{name}"),
            fs::read(&path).unwrap(),
        );
    }
    pool.project.write("../broken/etc/motd/in-the-way", "");
    pool.start("broken");
    eventually("its failure", || {
        pool.status("broken")["failed"].is_object()
    });

    pool.project.edit("'one'", "'two'");
    let applied = (pool.kbuild(&["reapply"]).ok()).says(&["broken: it has no config"]);
    assert!(applied.text().contains("Hosts: 1 changed.") && pool.motd("a") == "two");
    (pool.kbuild(&["wait", "--timeout", "1s"]).exits(1)).says(&["broken"]);
}
