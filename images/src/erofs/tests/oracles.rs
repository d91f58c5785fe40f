//! Images as erofs-utils, veritysetup and the running kernel see them.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::*;

fn run(dir: &Path, program: &str, arguments: &[&str]) {
    let mut command = Command::new(program);
    let output = command.args(arguments).current_dir(dir).output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
}

/// Writes the files `root` and `verity` in `dir`, and has veritysetup check them.
fn export(dir: &Path, graph: &Graph, tree: &Tree) {
    let written = write(graph, tree).unwrap();
    for (name, pieces) in [("root", &written.data), ("verity", &written.verity)] {
        let path = dir.join(name);
        let reader = pieces.open(graph.store()).unwrap();
        (reader.write_to(&File::create(&path).unwrap(), &path)).unwrap();
    }
    let hash = hex::encode(written.root_hash);
    run(dir, "veritysetup", &["verify", "root", "verity", &hash]);
}

struct Mount(PathBuf);

impl Mount {
    fn new(dir: &Path) -> Self {
        fs::create_dir(dir.join("mnt")).unwrap();
        run(dir, "mount", &["-t", "erofs", "-oloop,ro", "root", "mnt"]);
        Self(dir.join("mnt"))
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg(&self.0).status();
    }
}

fn assert_holds(root: &Path, graph: &Graph, tree: &Tree) {
    let reader = ContentReader::new(graph.store());
    for (path, node) in tree.iter() {
        let real = root.join(&path[1..]);
        let meta = fs::symlink_metadata(&real).unwrap();
        assert_eq!(
            (meta.mode() & 0o7777, meta.uid(), meta.gid(), meta.mtime()),
            (node.mode.into(), node.uid, node.gid, 1),
            "{path}"
        );
        match &node.kind {
            Kind::File(content) => {
                let expected = reader.read(content).unwrap();
                assert!(fs::read(real).unwrap() == expected, "{path}");
            }
            Kind::Symlink(target) => {
                assert_eq!(fs::read_link(real).unwrap().as_os_str(), target.as_str());
            }
            Kind::Directory => {
                let listed = fs::read_dir(real).unwrap().count();
                assert_eq!(listed, tree.children(path).count(), "{path}");
            }
        }
    }
}

#[test]
#[ignore = "needs tests/run"]
fn fsck_extracts_the_tree() {
    for tree in [Tree::default(), random_tree(2), random_tree(3)] {
        let (dir, graph) = graph();
        export(dir.path(), &graph, &packed(&graph, &tree, 3));
        let arguments = ["--extract=out", "--preserve", "root"];
        run(dir.path(), "fsck.erofs", &arguments);
        assert_holds(&dir.path().join("out"), &graph, &tree);
    }
}

#[test]
#[ignore = "needs tests/run"]
fn the_kernel_reads_the_tree() {
    for tree in [Tree::default(), random_tree(4), random_tree(5)] {
        let (dir, graph) = graph();
        export(dir.path(), &graph, &packed(&graph, &tree, 3));
        let mount = Mount::new(dir.path());
        let mut buffer = vec![0; 1 << 16];
        for (path, node) in tree.iter() {
            let real = mount.0.join(&path[1..]);
            let listed = rustix::fs::llistxattr(&real, &mut buffer[..]).unwrap();
            let names: String = node.xattrs.keys().map(|name| format!("{name}\0")).collect();
            assert_eq!(&buffer[..listed], names.as_bytes(), "{path}");
            for (name, value) in &node.xattrs {
                let size = rustix::fs::lgetxattr(&real, name, &mut buffer[..]).unwrap();
                assert_eq!(&buffer[..size], value, "{path}");
            }
            match &node.kind {
                // Before anything is cached, so that reading starts inside a frame.
                Kind::File(Content::Bytes(bytes)) => {
                    let at = bytes.len() * 3 / 4;
                    let part = &mut buffer[..(bytes.len() - at).min(5000)];
                    (File::open(real).unwrap().read_exact_at(part, at as u64)).unwrap();
                    assert!(bytes[at..].starts_with(part), "{path}");
                }
                Kind::Directory => {
                    let inside = tree.children(path).filter(|(_, n)| n.is_directory());
                    let links = fs::metadata(real).unwrap().nlink();
                    assert_eq!(links, 2 + inside.count() as u64, "{path}");
                }
                _ => {}
            }
        }
        assert_holds(&mount.0, &graph, &tree);
    }
}

mod full {
    use std::io::{self, Read};

    use super::*;
    use crate::content::PackWriter;

    #[test]
    #[ignore = "needs tests/run"]
    fn the_kernel_reads_a_file_of_over_4_gib() {
        let (dir, graph) = graph();
        let zeros = (4 << 30) + 5000;
        let mut writer = PackWriter::new(graph.store()).unwrap();
        let mut source = io::repeat(0).take(zeros).chain(&b"end"[..]);
        let file = writer.add(zeros + 3, &mut source).unwrap();
        let content = Content::Packed(Arc::new(writer.finish().unwrap()), file);
        let mut tree = Tree::default();
        tree.insert("/huge", Node::file(content, 0o644)).unwrap();
        export(dir.path(), &graph, &tree);

        let mount = Mount::new(dir.path());
        let huge = File::open(mount.0.join("huge")).unwrap();
        assert_eq!(huge.metadata().unwrap().len(), zeros + 3);
        let mut end = [1; 5];
        huge.read_exact_at(&mut end, zeros - 2).unwrap();
        assert_eq!(&end, b"\0\0end");
    }
}
