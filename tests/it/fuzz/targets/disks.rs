//! Disks and their parts, as they come from a cache or lie on a machine, and etcd's snapshots.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read, Write};

use anyhow::ensure;
use kbuild::etcd::snapshot;
use kbuild_agent::slots::{gpt::Table, root_of};
use kbuild_images::disk::{esp, slice};
use kbuild_images::erofs::{self, read::Holds};
use kbuild_images::tree::{Node, Tree};
use kbuild_store::{Blob, Pieces};
use sha2::{Digest, Sha256};

use super::forge::fields;
use super::{Target, assert_stays_inside, scratch};

pub const EROFS: Target = Target {
    name: "erofs",
    rounds: 200,
    seeds: || {
        let (mut tree, mut small) = (Tree::default(), Node::file(vec![1; 9], 0o644));
        small.xattrs.insert("user.a".into(), vec![1]);
        for (path, node) in [
            ("/a/b/small", small),
            ("/a/link", Node::symlink("b")),
            ("/large", Node::file(vec![1; 20_000], 0o644)),
        ] {
            tree.insert(path, node).unwrap();
        }
        let (graph, _dir) = scratch();
        let root = erofs::write(&graph, &tree).unwrap().data;
        let mut bytes = vec![0; root.size() as usize];
        let reader = root.open(graph.store()).unwrap();
        reader.read_at(0, &mut bytes).unwrap();
        vec![bytes]
    },
    run: |input| {
        let ((graph, _dir), mut root) = (scratch(), Pieces::default());
        root.push_object(graph.store().put(input)?);
        let mut seen = BTreeSet::new();
        erofs::read::walk(&root.open(graph.store())?, |entry| {
            assert_stays_inside(&entry.path);
            assert!(seen.insert(entry.path) && seen.len() <= input.len());
            if let Holds::File(data) = entry.holds {
                assert!(data.size <= 512 * input.len() as u64);
                io::copy(&mut data.take(1 << 18), &mut io::sink())?;
            }
            Ok(())
        })
    },
};

/// Each 128 bytes are the start of a cluster.
pub const ESP: Target = Target {
    name: "esp",
    rounds: 100,
    seeds: || {
        let entry = |name: u8, kind: u8, cluster: u8| {
            let mut records = [0; 64];
            (records[1], records[11]) = (name, 0x0f);
            (records[32 + 11], records[32 + 26], records[32 + 28]) = (kind, cluster, 9);
            records
        };
        let folders = (3..9).flat_map(|next| [entry(b'd', 0x10, next), entry(b'f', 0x20, 20)]);
        vec![folders.flatten().collect()]
    },
    run: |input| {
        const FIRST_CLUSTER: u64 = (2 << 20) + (16 << 10);
        let ((graph, _dir), mut disk) = (scratch(), Pieces::default());
        let object = graph.store().put(input)?;
        disk.pad_to(FIRST_CLUSTER);
        for at in (0..object.size).step_by(128) {
            disk.push_range(object, at, (object.size - at).min(128));
            disk.align(4096);
        }
        disk.pad_to(1 << 30);
        let files = esp::files(graph.store(), &disk)?;
        assert!(files.len() <= input.len().div_ceil(64));
        ensure!(!files.is_empty());
        Ok(())
    },
};

/// The primary header, the backup's, and then the entries.
pub const GPT: Target = Target {
    name: "gpt",
    rounds: 30,
    seeds: || {
        let header = |own, other, entries| {
            let words = [92 << 32, 0, own, other, 34, 40, 0, 0, entries].map(|word| (word, 8));
            [b"EFI PART", &fields(&words)[..], &[0; 12]].concat()
        };
        let entry = [&[7; 32][..], &fields(&[(34, 8), (40, 8)]), &[0; 80]].concat();
        vec![[header(1, 80, 2), header(80, 1, 48), entry.repeat(3)].concat()]
    },
    run: |input| {
        let mut bytes = input.to_vec();
        bytes.resize(2 * 92 + 128 * 128, 0);
        let (primary, rest) = bytes.split_at_mut(92);
        let sum = |bytes: &[u8]| {
            let mut sum = flate2::Crc::new();
            sum.update(bytes);
            sum.sum().to_le_bytes()
        };
        primary[88..].copy_from_slice(&sum(&rest[92..]));
        primary[16..20].fill(0);
        let own = sum(primary);
        primary[16..20].copy_from_slice(&own);
        let mut disk = vec![0; 81 * 512];
        for (sector, part) in [(1, &*primary), (2, &rest[92..]), (80, &rest[..92])] {
            disk[sector * 512..][..part.len()].copy_from_slice(part);
        }
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, disk)?;
        let (root, _) = root_of(file.path())?;
        assert!(root.offset.checked_add(root.size).is_some());
        let (mut table, uuid) = (Table::read(file.path())?, "0123456789abcdef".repeat(2));
        let first = |table: &Table| table.partitions().next().unwrap();
        table.rename(first(&table).index, &uuid, "name")?;
        table.write(file.path())?;
        assert_eq!(first(&Table::read(file.path()).unwrap()).uuid, uuid);
        Ok(())
    },
};

const OBJECT: &[u8] = b"0123456789";

pub const PIECES: Target = Target {
    name: "pieces",
    rounds: 200,
    seeds: || {
        let mut file = Pieces::default();
        file.push_range(Blob::of(OBJECT), 2, 5);
        file.align(16);
        file.push_object(Blob::of(OBJECT));
        vec![serde_json::to_vec(&file).unwrap()]
    },
    run: |input| {
        let file: Pieces = serde_json::from_slice(input)?;
        let mut again = Pieces::default();
        again.append(&slice(&file, 0..4));
        again.append(&slice(&file, 4..u64::MAX));
        let (graph, _dir) = scratch();
        graph.store().put(OBJECT)?;
        let start = |file: &Pieces| {
            let (reader, mut bytes) = (file.open(graph.store())?, [0; 64]);
            reader.read_at(0, &mut bytes).unwrap();
            anyhow::Ok((file.size(), bytes))
        };
        assert_eq!(start(&file)?, start(&again).unwrap());
        Ok(())
    },
};

pub const ETCD: Target = Target {
    name: "etcd",
    rounds: 200,
    seeds: || {
        let magic = 0xED0C_DAED_u32.to_le_bytes();
        let secret = b"k8s:enc:secretbox:v1:key:";
        vec![[&[0; 16][..], &magic, &[1; 420], secret, &[1; 47]].concat()]
    },
    run: |input| {
        let mut database = input.to_vec();
        database.resize(input.len().next_multiple_of(512), 0);
        let mut file = tempfile::tempfile()?;
        file.write_all(&database)?;
        assert!(snapshot::check(&file, None).is_err());
        io::Seek::seek(&mut file, io::SeekFrom::End(0))?;
        file.write_all(&Sha256::digest(&database))?;
        snapshot::check(&file, Some(&[1; 32])).map(drop)
    },
};
