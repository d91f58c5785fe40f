use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use kbuild_store::{Blob, Digest, Graph, Limits, Notary, Record, Silent, Store};
use tempfile::{TempDir, tempdir};

use super::{Pins, Pushed, Shared, Signed, Trust, pack};
use crate::bucket::{self, Bucket, Listed, Location, Object, Options, Version};
use crate::keys::SigningKey;

const EVERYTHING: Limits = Limits {
    max_age: Some(Duration::ZERO),
    max_size: None,
};

fn trust(seed: u8) -> Trust {
    Trust::new(Some(SigningKey::from_seed(&[seed; 32]).unwrap()))
}

fn folder(path: &Path) -> Arc<dyn Bucket> {
    bucket::open(&Location::Folder(path.into()), &Options::from_environment()).unwrap()
}

fn files(root: &Path, folder: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(root.join(folder)).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// The same for the same seed. Odd ones compress.
fn content(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    let random = if seed % 2 == 1 { size.min(999) } else { size };
    fastrand::Rng::with_seed(seed).fill(&mut bytes[..random]);
    bytes
}

fn contents(seeds: Range<u64>) -> Vec<Vec<u8>> {
    seeds.map(|seed| content(seed, 20_000)).collect()
}

struct Machine {
    graph: Graph,
    _dir: TempDir,
}

impl Machine {
    fn new() -> Self {
        let dir = tempdir().unwrap();
        let graph = Graph::new(Store::open(dir.path()).unwrap(), Arc::new(Silent));
        Self { graph, _dir: dir }
    }

    fn at(&self, bucket: &Arc<dyn Bucket>) -> Shared<'_> {
        Shared::new(bucket.clone(), &self.graph)
    }

    fn push(&self, bucket: &Arc<dyn Bucket>, name: &str, contents: &[Vec<u8>]) -> Result<Pushed> {
        let (store, key) = (self.graph.store(), Digest::of(name.as_bytes()));
        let objects = Vec::from_iter(contents.iter().map(|bytes| store.put(bytes).unwrap()));
        let mut record = Record {
            kind: "test".into(),
            value: store.put(name.as_bytes())?,
            objects: objects.iter().copied().collect(),
            signature: None,
        };
        record.signature = Some(trust(1).sign(&record.statement(key)));
        let signed = Signed::new(store, record, vec![name.into()], vec![], Default::default())?;
        let shared = self.at(bucket);
        let mut push = shared.push()?;
        push.add_objects("", &objects)?;
        push.finish(vec![(key, signed)], || Ok(()))
    }

    /// Whether all of the result came. What did come is right.
    fn pull(&self, bucket: &Arc<dyn Bucket>, name: &str) -> Option<bool> {
        let (shared, key) = (self.at(bucket), Digest::of(name.as_bytes()));
        let record = shared.result(key).ok()??.0.vouched(key, &trust(1))?;
        let objects = Vec::from_iter(record.objects);
        let absent = (shared.fetch(&mut shared.catalog().unwrap(), "", &objects)).unwrap();
        for blob in objects {
            assert_eq!(
                self.graph.store().read(blob).is_ok(),
                !absent.contains(&blob)
            );
        }
        Some(absent.is_empty())
    }
}

fn pull(bucket: &Arc<dyn Bucket>, name: &str) -> Option<bool> {
    Machine::new().pull(bucket, name)
}

fn collect(bucket: &Arc<dyn Bucket>, limits: Limits, pinned: &[&str]) -> Result<u64> {
    let pinned = BTreeSet::from_iter(pinned.iter().map(|name| name.to_string()));
    let swept = (Machine::new().at(bucket)).collect(limits, pinned, &[], false)?;
    Ok(swept.kept_bytes)
}

/// Dies after so many writes, as a killed process would. Its lock goes as if it had expired.
struct Mortal(Arc<dyn Bucket>, AtomicUsize);

impl Mortal {
    fn lives(&self, key: &str) -> Result<()> {
        let spend = || self.1.fetch_update(SeqCst, SeqCst, |n| n.checked_sub(1));
        ensure!(key.starts_with("locks/") || spend().is_ok(), "killed");
        Ok(())
    }
}

impl Bucket for Mortal {
    fn get(&self, key: &str, limit: u64) -> Result<Option<Object>> {
        self.0.get(key, limit)
    }
    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        self.0.get_range(key, range)
    }
    fn put(&self, key: &str, bytes: Vec<u8>) -> Result<()> {
        self.lives(key).and_then(|()| self.0.put(key, bytes))
    }
    fn put_if(&self, _: &str, _: Vec<u8>, _: Option<&Version>) -> Result<Option<Version>> {
        unreachable!("a cache needs no conditional write")
    }
    fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        self.0.list(folder)
    }
    fn delete(&self, key: &str) -> Result<()> {
        self.lives(key).and_then(|()| self.0.delete(key))
    }
}

#[test]
fn objects_of_every_size_come_back_and_are_sent_once() {
    let dir = tempdir().unwrap();
    let (bucket, chunk) = (folder(dir.path()), pack::CHUNK as usize);
    let sizes = [(0, 0), (2, 1), (3, chunk), (5, 4 * chunk + 1), (6, 70_000)];
    let mut all = Vec::from(sizes.map(|(seed, size)| content(seed, size)));
    assert_eq!(Machine::new().push(&bucket, "a", &all).unwrap().objects, 5);
    assert_eq!(files(dir.path(), "packs").len(), 2);
    assert_eq!(pull(&bucket, "a"), Some(true));

    let again = Machine::new().push(&bucket, "a", &all).unwrap();
    assert_eq!(again, Pushed::default());
    all.push(content(8, 500));
    assert_eq!(Machine::new().push(&bucket, "b", &all).unwrap().objects, 1);
    assert_eq!(pull(&bucket, "b"), Some(true));
}

#[test]
fn a_result_counts_for_its_own_step_and_signer_alone() {
    let dir = tempdir().unwrap();
    let (bucket, machine) = (folder(dir.path()), Machine::new());
    machine.push(&bucket, "a", &contents(0..2)).unwrap();
    let [key, other] = [b"a", b"b"].map(|name| Digest::of(name));
    let (mut signed, _) = machine.at(&bucket).result(key).unwrap().unwrap();
    assert!(signed.vouched(key, &trust(1)).is_some());
    assert!(signed.vouched(key, &trust(2)).is_none());
    assert!(signed.vouched(other, &trust(1)).is_none());
    signed.record.objects.insert(Blob::of(b"more"));
    assert!(signed.vouched(key, &trust(1)).is_none());
}

#[test]
fn any_damage_is_noticed_and_mended_by_the_next_push() {
    let mut rng = fastrand::Rng::with_seed(4);
    for round in 0..18 {
        let dir = tempdir().unwrap();
        let (bucket, all) = (
            folder(dir.path()),
            [0, 2, 4].map(|seed| content(seed, 9000)),
        );
        Machine::new().push(&bucket, "a", &all).unwrap();
        let victim = &files(dir.path(), ["packs", "index", "results"][round % 3])[0];
        let mut bytes = fs::read(victim).unwrap();
        // A zstd frame's header has bits that mean nothing.
        let at = rng.usize(6..bytes.len());
        match round / 3 % 2 {
            0 => bytes[at] ^= 0xff,
            _ => bytes.truncate(at),
        }
        fs::write(victim, bytes).unwrap();

        let verified = Machine::new().at(&bucket).verify(&trust(1)).unwrap();
        let name = victim.strip_prefix(&dir).unwrap().to_str().unwrap();
        assert!(verified.damaged.iter().any(|one| one == name), "{name}");
        let reader = Machine::new();
        assert_ne!(reader.pull(&bucket, "a"), Some(true), "{name}");
        reader.push(&bucket, "a", &all).unwrap();
        assert_eq!(pull(&bucket, "a"), Some(true), "{name}");
        let verified = Machine::new().at(&bucket).verify(&trust(1)).unwrap();
        assert_eq!(verified.damaged, [""; 0]);
    }
}

#[test]
fn a_push_or_collection_killed_after_any_write_leaves_only_whole_results() {
    for writes in 0.. {
        let dir = tempdir().unwrap();
        let bucket = folder(dir.path());
        let mortal: Arc<dyn Bucket> = Arc::new(Mortal(bucket.clone(), writes.into()));
        Machine::new()
            .push(&bucket, "old", &contents(0..8))
            .unwrap();
        let pushed = Machine::new().push(&mortal, "new", &contents(6..10));
        assert_eq!(pull(&bucket, "new"), pushed.is_ok().then_some(true));
        Machine::new()
            .push(&bucket, "new", &contents(6..10))
            .unwrap();

        let collected = collect(&mortal, EVERYTHING, &["new"]);
        assert_ne!(pull(&bucket, "old"), Some(false));
        assert_eq!(pull(&bucket, "new"), Some(true));
        let kept = collect(&bucket, EVERYTHING, &["new"]).unwrap();
        assert_eq!(
            (pull(&bucket, "old"), pull(&bucket, "new")),
            (None, Some(true))
        );
        let packs = files(dir.path(), "packs");
        let size: u64 = packs.iter().map(|p| p.metadata().unwrap().len()).sum();
        assert!(size == kept && size < 45_000, "{size} {kept}");
        if collected.is_ok() {
            return assert!(writes > 6);
        }
    }
}

fn flip_first_byte(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    bytes[0] ^= 0xff;
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_collection_keeps_the_repair_that_another_machine_pushed() {
    // Which of two packs comes first goes by their digests.
    for seed in (0..80).step_by(10) {
        let dir = tempdir().unwrap();
        let (bucket, mender) = (folder(dir.path()), Machine::new());
        let all = [seed, seed + 2, seed + 4].map(|seed| content(seed, 9000));
        Machine::new().push(&bucket, "a", &all[..2]).unwrap();
        flip_first_byte(&files(dir.path(), "packs")[0]);
        assert_eq!(mender.pull(&bucket, "a"), Some(false));
        mender.push(&bucket, "b", &all).unwrap();

        collect(&bucket, EVERYTHING, &["a", "b"]).unwrap();
        assert_eq!(pull(&bucket, "a"), Some(true), "{seed}");
        assert_eq!(files(dir.path(), "packs").len(), 1);
    }
}

#[test]
fn a_collection_hides_no_damage_in_a_new_pack() {
    let dir = tempdir().unwrap();
    let (bucket, machine) = (folder(dir.path()), Machine::new());
    let mut all = [0, 2, 4].map(|seed| content(seed, 9000));
    all.sort_by_key(|bytes| Blob::of(bytes));
    machine.push(&bucket, "old", &all).unwrap();
    machine.push(&bucket, "new", &all[..1]).unwrap();
    flip_first_byte(&files(dir.path(), "packs")[0]);

    collect(&bucket, EVERYTHING, &["new"]).unwrap();
    assert_eq!(pull(&bucket, "new"), Some(false));
    let verified = Machine::new().at(&bucket).verify(&trust(1)).unwrap();
    assert_ne!(verified.damaged, [""; 0]);
}

#[test]
fn a_collection_removes_nothing_while_an_index_is_damaged() {
    let dir = tempdir().unwrap();
    let (bucket, machine) = (folder(dir.path()), Machine::new());
    machine.push(&bucket, "a", &contents(0..2)).unwrap();
    let index = &files(dir.path(), "index")[0];
    flip_first_byte(index);
    let refused = collect(&bucket, EVERYTHING, &["a"]).unwrap_err();
    assert!(refused.to_string().contains("cache push"), "{refused}");
    flip_first_byte(index);
    assert_eq!(pull(&bucket, "a"), Some(true));
}

#[test]
fn a_collection_goes_by_pins_age_and_size() {
    let dir = tempdir().unwrap();
    let bucket = folder(dir.path());
    let names = ["pinned", "older", "old", "new"];
    for (nth, name) in names.into_iter().enumerate() {
        (Machine::new().push(&bucket, name, &[content(nth as u64 * 2, 10_000)])).unwrap();
        let path = (dir.path()).join(format!("results/{}", Digest::of(name.as_bytes())));
        let then = SystemTime::now() - Duration::from_secs(1000 * (3 - nth as u64));
        fs::File::open(path).unwrap().set_modified(then).unwrap();
    }
    Pins::update(&*bucket, "c", "nodes", |pins| pins.advance("n", "pinned")).unwrap();
    fs::write(dir.path().join("packs/not-ours"), "").unwrap();
    let left = |seconds: Option<u64>, max_size| {
        let max_age = seconds.map(Duration::from_secs);
        collect(&bucket, Limits { max_age, max_size }, &[]).unwrap();
        names.map(|name| pull(&bucket, name) == Some(true))
    };
    assert_eq!(left(Some(1500), None), [true, false, true, true]);
    assert_eq!(left(None, Some(25_000)), [true, false, false, true]);
    assert_eq!(left(None, Some(1)), [true, false, false, false]);
    assert!(dir.path().join("packs/not-ours").exists());

    fs::write(dir.path().join("pins/c/nodes"), "damaged").unwrap();
    assert!(collect(&bucket, EVERYTHING, &[]).is_err());
    let (machine, forgotten) = (Machine::new(), ["c".to_owned()]);
    let swept = (machine.at(&bucket)).collect(EVERYTHING, BTreeSet::new(), &forgotten, false);
    assert_eq!(swept.unwrap().kept_bytes, 0);
}

#[test]
fn a_collection_waits_for_a_live_push_but_not_for_a_dead_one() {
    let dir = tempdir().unwrap();
    let (bucket, machine) = (folder(dir.path()), Machine::new());
    let shared = machine.at(&bucket);
    let mut push = shared.push().unwrap();
    let input = machine.graph.store().put(b"input").unwrap();
    push.add_inputs(vec![("name".into(), input)]).unwrap();
    let dead = fs::File::create(dir.path().join("locks/push-dead")).unwrap();
    dead.set_modified(SystemTime::UNIX_EPOCH).unwrap();

    std::thread::scope(|scope| {
        let collection = scope.spawn(|| collect(&bucket, EVERYTHING, &[]).unwrap());
        while dir.path().join("locks/push-dead").exists() {
            std::thread::yield_now();
        }
        std::thread::sleep(Duration::from_millis(200));
        let pin = || Pins::update(&*bucket, "c", "spec", |pins| pins.advance("lock", "name"));
        push.finish(vec![], pin).unwrap();
        assert_eq!(collection.join().unwrap(), input.size);
    });
    assert_eq!(shared.catalog().unwrap().input("name").next(), Some(input));
}

#[test]
fn a_reader_follows_objects_that_a_collection_has_moved() {
    let dir = tempdir().unwrap();
    let (bucket, reader) = (folder(dir.path()), Machine::new());
    Machine::new()
        .push(&bucket, "old", &contents(0..8))
        .unwrap();
    Machine::new()
        .push(&bucket, "new", &contents(0..1))
        .unwrap();
    let mut catalog = reader.at(&bucket).catalog().unwrap();
    collect(&bucket, EVERYTHING, &["new"]).unwrap();
    let wanted = [Blob::of(&contents(0..1)[0])];
    let absent = reader.at(&bucket).fetch(&mut catalog, "", &wanted).unwrap();
    assert_eq!(absent, []);
}

#[test]
fn indexes_are_merged_and_a_newer_format_is_named() {
    let dir = tempdir().unwrap();
    let (bucket, machine) = (folder(dir.path()), Machine::new());
    for seed in 0..20 {
        (machine.push(&bucket, &seed.to_string(), &contents(seed..seed + 1))).unwrap();
    }
    assert_eq!(files(dir.path(), "index").len(), 4);
    assert!((0..20).all(|seed| pull(&bucket, &seed.to_string()) == Some(true)));

    let newer = zstd::bulk::compress(br#"{"format":2,"body":[]}"#, 1).unwrap();
    (bucket.put(&format!("index/{}", Digest::of(&newer)), newer)).unwrap();
    let refused = collect(&bucket, EVERYTHING, &[]).unwrap_err();
    assert!(refused.to_string().contains("upgrade kbuild"), "{refused}");
}
