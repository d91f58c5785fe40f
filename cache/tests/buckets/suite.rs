//! What `Bucket` promises, checked alike on every backend. One server serves all of a kind's checks.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use kbuild_cache::bucket::{Bucket, Options, Polled, Unavailable, check_conditional_writes};

use crate::servers::{BUCKET, Fault, Kind, Server};

const ANY: u64 = u64::MAX;

#[test]
fn folder() {
    check(Kind::Folder);
}

#[test]
#[ignore = "needs MinIO"]
fn s3() {
    check(Kind::S3);
}

#[test]
fn gcs() {
    check(Kind::Gcs);
}

#[test]
#[ignore = "needs Azurite"]
fn azure() {
    check(Kind::Azure);
}

#[test]
#[ignore = "needs docker-registry"]
fn oci() {
    check(Kind::Oci);
}

fn check(kind: Kind) {
    let mut server = Server::start(kind);
    let bucket = &*server.bucket();
    objects_come_and_go(bucket);
    ranges_are_exact(bucket);
    lists_hold_one_folder(bucket);
    many_come_in_order(bucket);
    bad_keys_are_refused(bucket);
    if kind == Kind::Oci {
        let error = check_conditional_writes(bucket, "probes").unwrap_err();
        assert!(
            error.to_string().contains("no conditional writes"),
            "{error}"
        );
    } else {
        conditions_hold(bucket);
        one_of_many_writers_wins(bucket);
    }
    if kind == Kind::Folder {
        return;
    }
    if kind != Kind::Oci {
        a_lost_reply_is_judged_by_what_is_there(&server);
        a_missing_bucket_is_not_a_missing_object(&server);
    }
    only_what_is_asked_for_travels(&server);
    passing_faults_are_outlasted(&server);
    lasting_faults_end_in_an_error(&server);

    server.stop();
    let error = server.bucket().get("a/b", ANY).unwrap_err();
    assert!(error.is::<Unavailable>(), "{error:#}");
    assert!(error.to_string().contains(&server.url), "{error:#}");
}

fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(size as u64).fill(&mut bytes);
    bytes
}

fn bytes(bucket: &dyn Bucket, key: &str) -> Option<Vec<u8>> {
    bucket.get(key, ANY).unwrap().map(|found| found.bytes)
}

fn keys(bucket: &dyn Bucket, folder: &str) -> Vec<String> {
    let listed = bucket.list(folder).unwrap();
    listed.into_iter().map(|found| found.key).collect()
}

fn is_recent(time: SystemTime) -> bool {
    let margin = Duration::from_secs(600);
    (SystemTime::now() - margin..SystemTime::now() + margin).contains(&time)
}

fn objects_come_and_go(bucket: &dyn Bucket) {
    assert_eq!(keys(bucket, "objects"), [""; 0]);
    let key = &format!("objects/{}/A_b-c.d", "long".repeat(40));
    assert_eq!(bytes(bucket, key), None);
    let mut last = None;
    for size in [0, 1, 9000, 3 << 20] {
        bucket.put(key, noise(size)).unwrap();
        let found = bucket.get(key, size as u64).unwrap().unwrap();
        assert!(found.bytes == noise(size) && is_recent(found.modified));
        let polled = bucket.poll(key, &found.version, ANY).unwrap();
        assert!(polled == Polled::Unchanged);
        if let Some(last) = last.replace(found.version.clone()) {
            assert!(bucket.poll(key, &last, ANY).unwrap() == Polled::Changed(found));
            let error = bucket.get(key, size as u64 - 1).unwrap_err();
            assert!(format!("{error:#}").contains("larger than"), "{error:#}");
        }
    }
    bucket.put("objects/twin", noise(3 << 20)).unwrap();
    bucket.delete(key).unwrap();
    bucket.delete(key).unwrap();
    assert_eq!(
        bucket.poll(key, &last.unwrap(), ANY).unwrap(),
        Polled::Absent
    );
    assert_eq!(keys(bucket, "objects"), ["objects/twin"]);
    assert!(bytes(bucket, "objects/twin") == Some(noise(3 << 20)));
}

fn ranges_are_exact(bucket: &dyn Bucket) {
    assert_eq!(bucket.get_range("ranges/a", 0..1).unwrap(), None);
    for size in [100, 100_000] {
        let all = noise(size);
        bucket.put("ranges/a", all.clone()).unwrap();
        for range in [0..1, 0..size, 7..7, 13..size / 2, size - 1..size] {
            let found = bucket.get_range("ranges/a", range.start as u64..range.end as u64);
            assert!(found.unwrap().unwrap() == all[range]);
        }
        for start in [size - 5, size + 5] {
            if let Ok(found) = bucket.get_range("ranges/a", start as u64..size as u64 + 10) {
                assert_eq!(found.unwrap(), all[start.min(size)..]);
            }
        }
    }
    bucket.delete("ranges/a").unwrap();
    assert_eq!(bucket.get_range("ranges/a", 0..1).unwrap(), None);
}

fn lists_hold_one_folder(bucket: &dyn Bucket) {
    let inside = ["list/a/B", "list/a/b.c", "list/a/b/c", "list/a/z/y/x"];
    for key in inside.iter().chain(&["list/a.b/c", "list/ab", "list/b"]) {
        bucket.put(key, key.as_bytes().into()).unwrap();
    }
    assert_eq!(keys(bucket, "list/a"), inside);
    for found in bucket.list("list").unwrap() {
        assert_eq!(found.size, found.key.len() as u64);
        assert!(is_recent(found.modified));
    }
}

fn many_come_in_order(bucket: &dyn Bucket) {
    let all: Vec<_> = (100..200).map(|number| format!("many/{number}")).collect();
    let is_there = |key: &&String| !key.ends_with(['3', '4', '5', '7']);
    for key in all.iter().filter(is_there) {
        bucket.put(key, key.as_bytes().into()).unwrap();
    }
    assert!(keys(bucket, "many").iter().eq(all.iter().filter(is_there)));
    bucket.put(&all[0], noise(101)).unwrap();
    let mut found = bucket.get_all(&all, 100).into_iter();
    assert!(found.next().unwrap().is_err());
    for key in &all[1..] {
        let found = found.next().unwrap().unwrap().map(|found| found.bytes);
        assert_eq!(found, is_there(&key).then(|| key.as_bytes().into()));
    }
}

fn bad_keys_are_refused(bucket: &dyn Bucket) {
    for key in ["", "../a", "a//b", "/a", "a/", "a?b", "a b", "a/.lock"] {
        assert!(bucket.put(key, vec![1]).is_err(), "{key}");
        assert!(bucket.get(key, ANY).is_err(), "{key}");
        assert!(
            bucket.list(key).is_err() && bucket.delete(key).is_err(),
            "{key}"
        );
    }
}

fn conditions_hold(bucket: &dyn Bucket) {
    check_conditional_writes(bucket, "probes").unwrap();
    assert_eq!(keys(bucket, "probes"), [""; 0]);

    let write = |text: &str, known| bucket.put_if("if/a", text.into(), known).unwrap();
    let first = write("1", None).unwrap();
    assert_eq!(bucket.get("if/a", ANY).unwrap().unwrap().version, first);
    assert_eq!(write("1", None), None);
    let second = write("2", Some(&first)).unwrap();
    assert_eq!(write("2", Some(&first)), None);
    assert_eq!(bytes(bucket, "if/a").unwrap(), b"2");
    bucket.delete("if/a").unwrap();
    assert_eq!(write("3", Some(&second)), None);
    assert_eq!(bytes(bucket, "if/a"), None);
}

fn one_of_many_writers_wins(bucket: &dyn Bucket) {
    let mut known = None;
    for round in 0..3 {
        let winners = Mutex::new(Vec::new());
        std::thread::scope(|scope| {
            for writer in 0..8 {
                let (winners, known) = (&winners, known.as_ref());
                scope.spawn(move || {
                    let won = bucket
                        .put_if("if/race", vec![round, writer], known)
                        .unwrap();
                    (winners.lock().unwrap()).extend(won.map(|version| (writer, version)));
                });
            }
        });
        let [(writer, version)] = winners.into_inner().unwrap().try_into().unwrap();
        assert_eq!(bytes(bucket, "if/race").unwrap(), [round, writer]);
        known = Some(version);
    }
}

fn a_lost_reply_is_judged_by_what_is_there(server: &Server) {
    let proxy = server.proxy();
    let (bucket, mut known) = (proxy.bucket(), None);
    for text in ["created", "replaced"] {
        let fault = Mutex::new(Some(Fault::LoseReply));
        proxy.rule(move |request| fault.lock().unwrap().take_if(|_| request.method == "PUT"));
        known = bucket
            .put_if("lost/a", text.into(), known.as_ref())
            .unwrap();
        assert_eq!(
            known,
            Some(bucket.get("lost/a", ANY).unwrap().unwrap().version)
        );
    }

    // The write never arrives, and meanwhile a rival writes the very same bytes.
    let rival = Mutex::new(Some(server.bucket()));
    proxy.rule(move |_| {
        let rival = rival.lock().unwrap().take()?;
        rival.put_if("lost/b", "same".into(), None).unwrap();
        Some(Fault::HangUp)
    });
    assert_eq!(bucket.put_if("lost/b", "same".into(), None).unwrap(), None);
}

fn a_missing_bucket_is_not_a_missing_object(server: &Server) {
    let mut access = (**server).clone();
    access.url = access.url.replace(BUCKET, "misspelt");
    let bucket = access.bucket();
    for error in [
        bucket.get("a", ANY).err(),
        bucket.put_if("a", vec![], None).err(),
    ] {
        let error = format!("{:#}", error.unwrap());
        assert!(
            error.contains("NoSuchBucket") || error.contains("ContainerNotFound"),
            "{error}"
        );
    }
}

fn only_what_is_asked_for_travels(server: &Server) {
    let proxy = server.proxy();
    let bucket = proxy.bucket();
    assert_eq!(proxy.take_traffic().requests, [""; 0]);
    bucket.put("part/a", noise(1 << 20)).unwrap();
    let version = bucket.get("part/a", ANY).unwrap().unwrap().version;
    let whole = proxy.take_traffic();
    assert!(whole.uploaded >= 1 << 20 && whole.downloaded >= 1 << 20);

    for start in [0, 5000, 900_000] {
        bucket.get_range("part/a", start..start + 100).unwrap();
    }
    assert_eq!(
        bucket.poll("part/a", &version, ANY).unwrap(),
        Polled::Unchanged
    );
    let parts = proxy.take_traffic();
    assert!(
        parts.downloaded < 3000 && parts.requests.len() <= 5,
        "{parts:?}"
    );
}

fn passing_faults_are_outlasted(server: &Server) {
    let proxy = server.proxy();
    let bucket = proxy.bucket();
    for fault in [
        Fault::Throttle,
        Fault::HangUp,
        Fault::LoseReply,
        Fault::CutReply,
    ] {
        proxy.fail_next(2, fault);
        bucket.put("passing/a", noise(20_000)).unwrap();
        proxy.fail_next(1, fault);
        assert!(bytes(&*bucket, "passing/a") == Some(noise(20_000)));
        proxy.fail_next(1, fault);
        assert_eq!(keys(&*bucket, "passing"), ["passing/a"]);
        proxy.fail_next(1, fault);
        bucket.delete("passing/a").unwrap();
        assert_eq!(bytes(&*bucket, "passing/a"), None);
    }
}

fn lasting_faults_end_in_an_error(server: &Server) {
    server.bucket().put("lasting/a", noise(20_000)).unwrap();
    let proxy = server.proxy();
    let bucket = proxy.open(&Options {
        patience: Duration::from_millis(150),
        ..proxy.options()
    });
    for fault in [
        Fault::Stall,
        Fault::Throttle,
        Fault::Trickle,
        Fault::CutReply,
    ] {
        proxy.fail(fault);
        let mut errors = vec![bucket.get("lasting/a", ANY).err()];
        if matches!(fault, Fault::Stall | Fault::Throttle) {
            errors.push(bucket.put("lasting/b", vec![1]).err());
            errors.push(bucket.list("lasting").err());
            errors.push(bucket.delete("lasting/a").err());
        }
        for error in errors.into_iter().map(Option::unwrap) {
            assert!(error.is::<Unavailable>(), "{fault:?}: {error:#}");
        }
    }
    proxy.fail(Fault::Stall);
    proxy.take_traffic();
    let found = bucket.get_all(&vec!["lasting/a".to_owned(); 5000], ANY);
    assert!(found.len() == 5000 && found.iter().all(Result::is_err));
    assert!(proxy.take_traffic().requests.len() < 500);
}
