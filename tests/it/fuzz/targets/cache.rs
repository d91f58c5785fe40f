//! A shared cache's indexes, packs, results and pins, and bundles.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, ensure};
use kbuild_cache::bucket::{self, Bucket, Location, Options};
use kbuild_cache::bundle::Bundle;
use kbuild_cache::keys::SigningKey;
use kbuild_cache::shared::{Shared, Trust};
use kbuild_store::{Blob, Digest, Limits, Notary, Record};
use serde_json::json;

use super::forge::{self, outline};
use super::{Target, joined, parts, scratch};

const OBJECTS: [&[u8]; 2] = [&[1; 500], b"plain"];

fn pack() -> Vec<u8> {
    [&forge::zstd(OBJECTS[0]), OBJECTS[1]].concat()
}

fn key() -> Digest {
    Digest::of(b"step")
}

fn trust() -> Trust {
    Trust::new(Some(SigningKey::from_seed(&[1; 32]).unwrap()))
}

fn record() -> Record {
    Record {
        kind: "image".into(),
        value: Blob::of(b"{}"),
        objects: OBJECTS.map(Blob::of).into(),
        signature: None,
    }
}

/// An index, a result, pins and a pack.
pub const CACHE: Target = Target {
    name: "cache",
    rounds: 100,
    seeds: || {
        let (pack, [one, two]) = (pack(), OBJECTS.map(Blob::of));
        let span = |offset: usize, stored: usize, length: u64| {
            let pack = Blob::of(&pack);
            json!([[{ "pack": pack, "offset": offset, "stored": stored, "length": length }]])
        };
        let objects = json!({
            one.digest.to_string(): span(0, pack.len() - 5, one.size),
            two.digest.to_string(): span(pack.len() - 5, 5, two.size),
        });
        let signature = trust().sign(&record().statement(key()));
        let [index, result, pins] = [
            json!({ "objects": objects, "inputs": { "deb": [two] } }),
            json!({
                "record": record(), "signatures": [signature], "value": "{}",
                "names": ["node"], "inputs": ["deb"], "parts": {},
            }),
            json!({ "node": ["node"] }),
        ]
        .map(|body| {
            json!({ "format": 1, "body": body })
                .to_string()
                .into_bytes()
        });
        vec![joined(&[&index, &result, &pins, &pack])]
    },
    run: |input| {
        let ([index, result, pins, packed], (graph, dir)) = (parts(input), scratch());
        let root = dir.path().join("cache");
        for (key, bytes) in [
            (format!("index/{}", key()), forge::zstd(index)),
            (format!("results/{}", key()), forge::zstd(result)),
            ("pins/demo/images".into(), forge::zstd(pins)),
            (format!("packs/{}", Digest::of(&pack())), packed.into()),
        ] {
            fs::create_dir_all(root.join(&key).with_file_name(""))?;
            fs::write(root.join(key), bytes)?;
        }
        let bucket = bucket::open(&Location::Folder(root), &Options::from_environment())?;
        let shared = Shared::new(bucket, &graph);
        let mut catalog = shared.catalog()?;
        let wanted = Vec::from_iter(catalog.input("deb").chain(record().objects));
        let absent = shared.fetch(&mut catalog, "", &wanted)?;
        for blob in wanted {
            assert_eq!(graph.store().read(blob).is_err(), absent.contains(&blob));
        }
        let verified = shared.verify(&trust())?;
        let limits = Limits {
            max_age: None,
            max_size: Some(1),
        };
        shared.collect(limits, BTreeSet::new(), &[], true)?;
        let (signed, _) = shared.result(key())?.context("it is gone")?;
        let vouched = signed.vouched(key(), &trust()).context("it is forged")?;
        assert_eq!(vouched.statement(key()), record().statement(key()));
        ensure!(absent.is_empty() && verified.damaged.is_empty());
        Ok(())
    },
};

pub const BUNDLE: Target = Target {
    name: "bundle",
    rounds: 300,
    seeds: || {
        let files = outline(&["0format\nkbuild bundle 1\n", "0packs/a\nbytes", "0end"]);
        vec![forge::tar(&files), files]
    },
    run: |input| {
        let (file, tar) = (tempfile::NamedTempFile::new()?, forge::tar(input));
        fs::write(&file, &tar)?;
        let bundle = Bundle::open(file.path())?;
        for listed in bundle.list("packs")? {
            let found = bundle.get(&listed.key, tar.len() as u64).unwrap().unwrap();
            assert_eq!(found.bytes.len() as u64, listed.size);
            let rest = bundle.get_range(&listed.key, 1..u64::MAX).unwrap().unwrap();
            assert_eq!(rest, found.bytes.get(1..).unwrap_or_default());
        }
        Ok(())
    },
};
