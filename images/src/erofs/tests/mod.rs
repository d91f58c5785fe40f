//! Trees written as EROFS, and read back.

mod oracles;

use std::collections::BTreeSet;
use std::sync::Arc;

use kbuild_store::{Silent, Store};

use super::*;
use crate::content::tests::{boundary_sizes, mixed_bytes, pack};
use crate::content::{Content, ContentReader};
use crate::tree::{Kind, Node};

/// `cap_net_raw=ep`.
const CAPABILITY: [u8; 20] = *b"\x01\0\0\x02\0\x20\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

fn graph() -> (tempfile::TempDir, Graph) {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(&dir.path().join("store")).unwrap();
    (dir, Graph::new(store, Arc::new(Silent)))
}

fn random_tree(seed: u64) -> Tree {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut nodes = Vec::new();
    for size in boundary_sizes() {
        for copy in 0..3 {
            let file = Node::file(mixed_bytes(&mut rng, size), 0o644);
            nodes.push((format!("/sizes/{size}/{copy}"), file.clone()));
            nodes.push((format!("/sizes/{size}.{copy}"), file));
        }
    }
    for length in [1, 200, 4031, 4032, 4033, 4064, 4065, 4095] {
        let link = Node::symlink(&"long/".repeat(820)[..length]);
        nodes.push((format!("/links/{length}"), link));
    }
    // With "." and "..", these directories end just before, at and just after a block's end.
    for last in (1..=90).step_by(4).chain(56..=58) {
        for name in (0..20)
            .map(|n| format!("{n:0188}"))
            .chain(["z".repeat(last)])
        {
            nodes.push((format!("/full/{last}/{name}"), Node::file(vec![], 0o600)));
        }
    }
    for n in 0..600 {
        // Some names sort before "." and between it and "..".
        let start = ["!", "-", ".-", "a", "é"][n % 5];
        let name = format!("{start}{n}{}", "x".repeat(rng.u8(..250).into()));
        let size = rng.u32(..6000) as usize;
        let node = match rng.u8(..6) {
            0 => Node::directory(),
            1 => Node::symlink(format!("../{n}")),
            _ => Node::file(mixed_bytes(&mut rng, size), rng.u16(..0o10000)),
        };
        let parent = ["", "/wide", "/wide", "/a/b/c/d", "/a-b"][rng.u8(..5) as usize];
        nodes.push((format!("{parent}/{name}"), node));
    }
    let mut tree = Tree::default();
    for (path, mut node) in nodes {
        node.uid = [0, 0, 65535, 65536][rng.u8(..4) as usize];
        node.gid = [0, 0, 42, 4_000_000_000][rng.u8(..4) as usize];
        if rng.u8(..4) == 0 {
            let size = [0, 1, 7, 30, 4000, 9000][rng.u8(..6) as usize];
            node.xattrs.insert("trusted.t".into(), vec![9; size]);
            if node.content().is_some() {
                (node.xattrs).insert("security.capability".into(), CAPABILITY.into());
                node.xattrs.insert("user.note".into(), b"hello".into());
            }
        }
        tree.insert(&path, node).unwrap();
    }
    tree
}

/// The same tree with its files dealt out to `count` packs.
fn packed(graph: &Graph, tree: &Tree, count: usize) -> Tree {
    let reader = ContentReader::new(graph.store());
    let files = tree.iter().filter_map(|(p, n)| Some((p, n.content()?)));
    let files: Vec<_> = files.collect();
    let mut packed = tree.clone();
    for first in 0..count {
        let share = files.iter().skip(first).step_by(count);
        let bytes = share.clone().map(|(_, c)| reader.read(c).unwrap());
        for ((path, _), content) in share.zip(pack(graph.store(), &bytes.collect::<Vec<_>>())) {
            packed.get_mut(path).unwrap().kind = Kind::File(content);
        }
    }
    packed
}

fn bytes_of(graph: &Graph, pieces: &Pieces) -> Vec<u8> {
    let mut bytes = vec![0; pieces.size() as usize];
    let reader = pieces.open(graph.store()).unwrap();
    reader.read_at(0, &mut bytes).unwrap();
    bytes
}

#[test]
fn a_tree_reads_back_as_it_was_written() {
    let (_dir, graph) = graph();
    let (tree, contents) = (random_tree(5), ContentReader::new(graph.store()));
    let written = write(&graph, &tree).unwrap();
    let mut unseen = BTreeSet::from_iter(tree.iter().map(|(path, _)| path));
    let check = |entry: read::Entry| {
        let (path, node) = (&*entry.path, tree.get(&entry.path).unwrap());
        assert!(unseen.remove(path), "{path}");
        assert_eq!(
            (entry.mode, entry.owner, &entry.xattrs),
            (node.mode, (node.uid, node.gid), &node.xattrs)
        );
        match (entry.holds, &node.kind) {
            (read::Holds::Directory, Kind::Directory) => {}
            (read::Holds::Link(found), Kind::Symlink(target)) => assert_eq!(found, *target),
            (read::Holds::File(mut data), Kind::File(content)) => {
                let mut bytes = Vec::new();
                assert_eq!(std::io::copy(&mut data, &mut bytes)?, data.size);
                assert!(bytes == contents.read(content)?, "{path}");
            }
            _ => panic!("{path} is of another kind"),
        }
        Ok(())
    };
    read::walk(&written.data.open(graph.store()).unwrap(), check).unwrap();
    assert_eq!(unseen, BTreeSet::new());
}

#[test]
fn the_bytes_do_not_depend_on_where_contents_are_kept() {
    let (_dir, graph) = graph();
    let tree = random_tree(1);
    let cold = write(&graph, &tree).unwrap();
    assert_eq!(write(&graph, &tree).unwrap(), cold);
    let bytes = bytes_of(&graph, &cold.data);
    let recomputed = HashTree::new(verity::hash_blocks(&bytes).collect());
    assert_eq!(recomputed.root_hash, cold.root_hash);
    assert!(recomputed.bytes == bytes_of(&graph, &cold.verity));
    for packs in [1, 7] {
        let other = write(&graph, &packed(&graph, &tree, packs)).unwrap();
        assert_eq!(other.root_hash, cold.root_hash);
        assert!(bytes_of(&graph, &other.data) == bytes);
    }
}

/// If this fails, images have changed: raise `VERSION`, or `PACK_VERSION` if zstd is the cause.
#[test]
fn a_small_image_keeps_its_hash() {
    let text: String = (0..40_000u64).map(|n| format!("{}\n", n * n)).collect();
    let mut ping = Node::file(text, 0o755);
    (ping.xattrs).insert("security.capability".into(), CAPABILITY.into());
    let mut tree = Tree::default();
    tree.insert("/usr/bin/ping", ping).unwrap();
    tree.insert("/bin", Node::symlink("usr/bin")).unwrap();
    let issue = Node::file(String::from("hello\n"), 0o644);
    tree.insert("/etc/issue", issue).unwrap();
    assert_eq!(
        hex::encode(write(&graph().1, &tree).unwrap().root_hash),
        "0ec7ba635db43e703c0f4e3c51f526aa9d8e5aabf32cb9f885e54f4bbb15e84e"
    );
}

#[test]
fn equal_contents_are_stored_once_and_neighbours_are_one_piece() {
    let (_dir, graph) = graph();
    let contents = pack(graph.store(), &[1, 2, 3].map(|byte| vec![byte; 9000]));
    let mut tree = Tree::default();
    for (path, nth) in [("/a/x", 0), ("/a.b", 1), ("/b", 0), ("/c", 2)] {
        let file = Node::file(contents[nth].clone(), 0o644);
        tree.insert(path, file).unwrap();
    }
    let data = write(&graph, &tree).unwrap().data;
    let lengths: Vec<_> = data.pieces().iter().map(|piece| piece.length).collect();
    assert_eq!(lengths, [BLOCK as u64, 3 * BLOCK as u64]);
}

#[test]
fn a_new_file_leaves_most_inlined_data_in_the_same_objects() {
    let (_dir, graph) = graph();
    let mut tree = Tree::default();
    for n in 0..3000 {
        let file = Node::file(format!("{n:04}").repeat(400), 0o644);
        tree.insert(&format!("/d{}/f{n}", n / 50), file).unwrap();
    }
    let before = write(&graph, &tree).unwrap().data;
    for (path, size) in [("/d0/large", 50_000), ("/d0/small", 3000)] {
        tree.insert(path, Node::file(vec![1; size], 0o644)).unwrap();
    }
    let known: BTreeSet<Blob> = before.objects().into_iter().collect();
    let objects = write(&graph, &tree).unwrap().data.objects();
    let new = objects.iter().filter(|object| !known.contains(object));
    let changed: u64 = new.map(|object| object.size).sum();
    assert!(changed < before.size() / 20, "{changed} bytes changed");
}

#[test]
fn what_the_format_cannot_hold_is_refused_by_path() {
    let with_xattrs = |names: &[&str], size| {
        let mut node = Node::directory();
        (node.xattrs).extend(names.iter().map(|&name| (name.into(), vec![0; size])));
        node
    };
    let five = ["user.a", "user.b", "user.c", "user.d", "user.e"];
    for (node, cause) in [
        (with_xattrs(&["com.apple.x"], 1), "is not user.*"),
        (with_xattrs(&["user."], 1), "is not user.*"),
        (with_xattrs(&[&"user.".repeat(52)], 1), "over 255 bytes"),
        (with_xattrs(&["user.a"], 65536), "over 65535 bytes"),
        (with_xattrs(&five, 60_000), "256 KiB"),
        (Node::symlink(""), "1 to 4095"),
        (Node::symlink("x".repeat(4096)), "1 to 4095"),
    ] {
        let mut tree = Tree::default();
        tree.insert("/odd", node).unwrap();
        let error = format!("{:#}", write(&graph().1, &tree).unwrap_err());
        assert!(error.contains("/odd") && error.contains(cause), "{error}");
    }
}
