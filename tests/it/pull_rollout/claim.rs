//! Two runs at once on a pool that pulls: the store keeps the claim.

use std::sync::Mutex;
use std::sync::mpsc::{Sender, channel};

use rustix::process::Signal;

use super::fixture::Pool;
use crate::background::Background;
use crate::servers::{Kind, Proxy, Server};

/// A `reapply` whose first write to a key with `part` in it is held up until the sender is dropped.
fn held_up(
    pool: &Pool,
    proxy: &Proxy,
    part: &'static str,
    seconds: &str,
) -> (Background, Sender<()>) {
    let ((reached, arrival), (gate, opening)) = (channel(), channel());
    let opening = Mutex::new(Some(opening));
    proxy.rule(move |request| {
        let is_it = request.method == "PUT" && request.path().contains(part);
        let opening = opening.lock().unwrap().take_if(|_| is_it)?;
        reached.send(()).unwrap();
        opening.recv().unwrap_err();
        None
    });
    let mut command = pool.command(&["reapply"]);
    command
        .envs(&proxy.environment)
        .env("KBUILD_CLAIM_SECONDS", seconds);
    let run = Background::start(&mut command);
    let arrived = arrival.recv_timeout(std::time::Duration::from_secs(120));
    assert!(arrived.is_ok(), "{}", run.said());
    (run, gate)
}

#[test]
#[ignore = "needs MinIO"]
fn one_run_at_a_time_moves_pointers() {
    let store = Server::start(Kind::S3);
    let (pool, proxy) = (Pool::running(&store, &[]), store.proxy());
    let claim = || pool.read("clusters/demo/claim");
    let before = claim();
    pool.kbuild(&["reapply"]).ok();
    assert!(!before.is_empty() && claim() == before);

    // Both find the cluster free, and the slower write loses.
    pool.project.edit("'one'", "'two'");
    let (slower, slower_gate) = held_up(&pool, &proxy, "/claim", "10");
    let (first, gate) = held_up(&pool, &proxy, "/pointer", "10");
    drop(slower_gate);
    slower.ends(1, &first.name());
    (pool.kbuild(&["reapply"]).exits(1)).says(&[&first.name(), "holds the cluster"]);
    drop(gate);
    first.ends(0, "");
    pool.kbuild(&["plan", "--exit-code"]).ok();

    // A holder that died on this machine is not waited for, however long its claim would last.
    pool.project.edit("'two'", "'three'");
    let (killed, _gate) = held_up(&pool, &proxy, "/objects/", "3600");
    drop(killed);
    pool.kbuild(&["reapply"]).ok();
}

#[test]
#[ignore = "needs MinIO"]
fn a_paused_run_moves_no_pointer_even_of_a_pool_that_its_successor_leaves_alone() {
    let store = Server::start(Kind::S3);
    let (pool, proxy) = (Pool::new(&store), store.proxy());
    let other = "[pools.other]\nrole = 'plain'\ncount = { min = 0, max = 1 }\n\
                 files.'/etc/motd' = { text = 'first' }\n[pools.web]";
    pool.project.edit("[pools.web]", other);
    pool.kbuild(&["reapply"]).ok();
    let stable = pool.pointer().stable;

    pool.project.edit("'one'", "'stale'");
    let (paused, gate) = held_up(&pool, &proxy, "/pointer", "3");
    paused.signal(Signal::STOP);
    pool.project.edit("'first'", "'second'");
    let next = pool.kbuild(&["reapply", "--pool", "other"]).ok();
    next.says(&[&paused.name(), "expires within"]);
    drop(gate);
    paused.signal(Signal::CONT);
    paused.ends(1, "another run has moved it");
    let pointer = pool.pointer();
    assert_eq!((pointer.stable, pointer.candidate), (stable, None));
}

#[test]
fn a_damaged_claim_expires() {
    let store = Server::start(Kind::Folder);
    let pool = Pool::running(&store, &[]);
    pool.bucket
        .put("clusters/demo/claim", b"\xff{".into())
        .unwrap();
    pool.project.edit("'one'", "'two'");
    let mut command = pool.command(&["reapply"]);
    Background::start(command.env("KBUILD_CLAIM_SECONDS", "2")).ends(0, "claim is damaged");
}
