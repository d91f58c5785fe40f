//! What a node and kbuild take from each other, directly or through a store. Nothing is applied.

use std::ops::Range;

use anyhow::{Context, Result};
use kbuild_agent::Origin;
use kbuild_agent::config::{Config, SecretRef};
use kbuild_agent::install::{Report, Ticket};
use kbuild_agent::protocol::{self, Request, Response};
use kbuild_agent::pull::{
    Catalog, Image, Layout, NodeStatus, Pointer, PoolKey, Release, Stock, Unpacked, Voucher,
};
use kbuild_agent::slots::delta::Index;
use kbuild_agent::slots::{Call, ImageId, Manifest, Part};
use kbuild_cache::keys::SigningKey;
use kbuild_store::{Blob, Digest};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::forge::{self, outline};
use super::{Target, assert_stays_inside, joined, parts};

pub const CONFIG: Target = Target {
    name: "config",
    rounds: 500,
    seeds: || {
        let manifest = json!({
            "version": 1,
            "entries": {
                "/a": { "type": "directory", "mode": "0755", "owner": "7", "group": "adm" },
                "/a/b": {
                    "type": "file", "digest": Digest::of(b"hi"), "size": 2, "mode": "0644",
                    "secrets": [{ "at": 1, "secret": { "name": "user/token", "version": "1" } }],
                    "on_change": { "restart": ["a@b.service"], "drain": true },
                },
                "/c": { "type": "symlink", "target": "../a" },
            },
            "omit": { "entries": ["/d"], "users": ["bob"] },
        });
        let files = outline(&[&format!("0manifest.json\n{manifest}"), "0files/a/b\nhi"]);
        vec![forge::tar(&files), files]
    },
    run: |input| {
        let config = Config::parse(forge::tar(input))?;
        let layer = config.layer();
        for path in layer.entries.keys() {
            assert_stays_inside(path.as_str());
        }
        let again = Config::parse(layer.pack().unwrap()).unwrap();
        assert_eq!(again.layer(), layer);
        kbuild::node::Layer::unpack(config.tarball().into()).map(drop)
    },
};

/// The first message of `input`, which must still be understood once it is sent on.
fn message<T: Serialize + DeserializeOwned>(mut input: &[u8]) -> Result<T> {
    let first: T = protocol::receive(&mut input)?.context("there is none")?;
    let mut sent = Vec::new();
    protocol::send(&mut sent, &first).unwrap();
    let again: T = protocol::receive(&mut &sent[..]).unwrap().unwrap();
    let keys = |it: &T| {
        json!(it)
            .as_object()
            .unwrap()
            .keys()
            .cloned()
            .collect::<Vec<_>>()
    };
    assert_eq!(keys(&first), keys(&again));
    Ok(first)
}

pub const PROTOCOL: Target = Target {
    name: "protocol",
    rounds: 1000,
    seeds: || {
        let (id, status) = (Digest::of(b""), kbuild_agent::Status::default());
        let batch = json!({ "at": 0, "runs": [[0, 4], [null, 2]] });
        let fill = json!({ "call": "fill", "part": "root", "batch": batch });
        let messages = [
            json!({ "request": "apply", "config": id, "origin": {}, "confirm_within": 9 }),
            json!({ "request": "secrets", "secrets": [[{ "name": "a", "version": "1" }, 2]] }),
            json!({ "request": "slots", "call": fill, "size": 2 }),
            json!({ "request": "deadline", "within": { "secs": 1, "nanos": 2 } }),
            json!(Response::Status(status.into())),
            json!({ "kind": "refused", "why": "no", "candidates": ["sda"] }),
            json!({
                "version": 1, "cluster": "a", "image": { "id": id, "size": 1, "chunks": [[0, id]] },
                "machines": [{ "host": "a", "macs": [], "order": "wipe" }],
                "server": { "url": "", "mac": "", "address": "192.0.2.1/24" },
            }),
        ];
        messages.map(|it| format!("{it}\n").into_bytes()).into()
    },
    run: |input| {
        let request = message::<Request>(input).map(|request| {
            if let Request::Slots {
                call: Call::Fill { batch, .. },
                ..
            } = request
            {
                let bytes = batch.assemble(&|_, _| Ok(()), b"hi");
                assert!(bytes.unwrap_or_default().len() <= 16 << 20);
            }
        });
        let report = Report::parse(input).map(|it| assert!(!it.to_string().contains('\x1b')));
        (request.or(report))
            .or_else(|_| message::<Response>(input).map(drop))
            .or_else(|_| Ticket::parse(input).map(drop))
    },
};

fn signer() -> SigningKey {
    SigningKey::from_seed(&[1; 32]).unwrap()
}

/// A pointer, a status or a release, which is signed here.
pub const PULL: Target = Target {
    name: "pull",
    rounds: 500,
    seeds: || {
        let (key, id) = (signer(), Digest::of(b""));
        let mut pointer = Pointer::new(Voucher::issue(&key, "a", key.public(), 1), "b");
        pointer.admitted.insert(id, ["c".to_owned()].into());
        let status = NodeStatus {
            cluster: "a".into(),
            pool: "b".into(),
            name: "c".into(),
            addresses: vec![[192, 0, 2, 1].into()],
            ..NodeStatus::default()
        };
        let release = Release {
            config: id,
            host_config: None,
            secrets: Vec::new(),
            programs: Vec::new(),
            image: Some(image().0),
            inputs: Some(id),
            origin: Origin::default(),
        };
        let all = [pointer.sign(&key), status.sign(&key), release.to_bytes()];
        let body = |bytes: Vec<u8>| bytes.split(|it| *it == b'\n').next().unwrap().to_vec();
        all.map(|it| body(it.unwrap())).into()
    },
    run: |input| {
        let (key, layout) = (signer(), Layout::new("a", "b"));
        let signed = |to| [input, format!("\n{}\n", key.sign(to, input)).as_bytes()].concat();
        let pointer = |bytes: &[u8]| Pointer::verify(bytes, key.public(), &layout);
        let status = |bytes: &[u8]| NodeStatus::verify(bytes, key.public(), &layout, "c");
        let secret = SecretRef {
            name: "a".into(),
            version: "1".into(),
        };
        assert!(pointer(input).is_err() && status(input).is_err());
        assert!(PoolKey::generate()?.open(&secret, input).is_err());
        if let Ok(found) = pointer(&signed("pointer")) {
            assert_eq!(pointer(&found.sign(&key).unwrap()).unwrap(), found);
        } else if let Ok(found) = status(&signed("node status")) {
            assert_eq!(status(&found.sign(&key).unwrap()).unwrap(), found);
        } else {
            let found = Release::parse(input)?;
            assert_eq!(Release::parse(&found.to_bytes().unwrap()).unwrap(), found);
        }
        Ok(())
    },
};

/// Each block of 512 bytes is another.
fn read_part(at: u64, bytes: &mut [u8]) -> Result<()> {
    for (block, number) in bytes.chunks_mut(512).zip(at / 512..) {
        block.fill(number as u8);
    }
    Ok(())
}

/// With its one pack, and its catalog.
fn image() -> (Image, Vec<Vec<u8>>) {
    let unpacked = Unpacked {
        manifest: Manifest {
            id: ImageId {
                root_hash: "00".into(),
                boot: None,
            },
            root_size: 8192,
            uki: Blob::of(&[0; 1500]),
        },
        kubernetes: None,
        superblock: b"verity",
        read: &|_, at, bytes| read_part(at, bytes),
    };
    let mut objects = Vec::new();
    let image = unpacked.pack(Stock::default(), |bytes| {
        let blob = Blob::of(&bytes);
        objects.push(bytes);
        Ok(blob)
    });
    (image.unwrap(), objects)
}

/// What a release says of its image, and the catalog.
pub const CATALOG: Target = Target {
    name: "catalog",
    rounds: 300,
    seeds: || {
        let (image, objects) = image();
        vec![joined(&[json!(image).to_string().as_bytes(), &objects[1]])]
    },
    run: |input| {
        let [described, catalog] = parts(input);
        let described: Image = serde_json::from_slice(described)?;
        let catalog = Catalog::parse(&described, catalog)?;
        let pack = image().1.remove(0);
        let read = |_: &Blob, range: Range<u64>| {
            let bytes = pack.get(range.start as usize..range.end as usize);
            Ok(bytes.unwrap_or_default().to_vec())
        };
        let Manifest { root_size, uki, .. } = described.manifest;
        for (part, size) in [(Part::Uki, uki.size), (Part::Root, root_size)] {
            let (held, mut filled) = (Index::of(512, part.block(), &read_part)?, 0);
            catalog.fetch(part, &held, &read, |batch, sent| {
                assert_eq!(batch.at, filled);
                filled += batch.assemble(&read_part, sent).unwrap().len() as u64;
                Ok(())
            })?;
            assert_eq!(filled, size);
        }
        Ok(())
    },
};
