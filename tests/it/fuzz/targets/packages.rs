//! Debian packages and all that an install reads in them, conda packages, and container archives.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result};
use kbuild_images::containers::{Archive, Contents, Part};
use kbuild_images::erofs::{self, read::Holds};
use kbuild_images::install::{self, Setup};
use kbuild_images::tree::{Kind, Node, Tree, split};
use kbuild_images::{Arch, debian::Keyring};
use kbuild_store::download::Sha256;
use kbuild_store::{Digest, Graph};
use serde_json::json;

use super::forge::{self, fields, outline};
use super::{Target, assert_stays_inside, joined, parts, scratch};

const CONTROL: &str = "0./control\nPackage: one\nVersion: 1\nReplaces: two (<< 2),\n three\n";

pub const DEB: Target = Target {
    name: "deb",
    rounds: 100,
    seeds: || {
        let control = forge::tar(CONTROL.as_bytes());
        let data = forge::tar(&outline(&[
            "xrecords\n25 SCHILY.xattr.user.a=b\n10 size=2\n",
            "0./usr/share/keyrings/debian-archive-keyring.pgp\nhi",
            &format!("2./{}\n../target", "long/".repeat(21) + "name"),
        ]));
        let plain = ("control.tar", &control[..]);
        let gzipped = ("control.tar.gz", &forge::gzip(&control)[..]);
        vec![
            forge::deb(plain, ("data.tar", &data)),
            forge::deb(gzipped, ("data.tar.zst", &forge::zstd(&data))),
            forge::deb(plain, ("data.tar.xz", include_bytes!("seeds/tool.tar.xz"))),
        ]
    },
    run: |input| {
        let deb = forge::resealed(input);
        assert!(Keyring::from_package(&deb[..], &[]).is_err());
        install_and_read_back(&[deb])
    },
};

/// Two packages, each as the outlines of its control and its data.
pub const INSTALL: Target = Target {
    name: "install",
    rounds: 150,
    seeds: || {
        let one = |script: &str, files: &[&str]| {
            let control = outline(&[CONTROL, &format!("0./postinst\n{script}")]);
            let other = outline(&["0./tool\ntwo", "5./usr/", "2./lib\nusr/lib"]);
            joined(&[&control, &outline(files), b"0control\nPackage: two", &other])
        };
        vec![
            one(
                "if [ \"$1\" = configure ]; then\n\
                 update-alternatives --install /bin/ed ed /tool 5 --slave /a b /c\n\
                 dpkg-divert --divert /tool.old /tool; ucf /c /etc/c\nfi\n\
                 LOCAL_APP_PROFILE=/local/c",
                &["0./tool\none", "1./c\n./tool", "2./bin\n../usr/./bin"],
            ),
            one(
                "# Automatically added by dh_installsystemd/13\n\
                 deb-systemd-helper enable 'a@.service' >/dev/null || true",
                &[
                    "0usr/lib/systemd/system/a@.service\n[Install]\nDefaultInstance=x\n\
                     WantedBy=b.target\nAlias=c.service\nAlso=d.socket",
                    "0usr/lib/systemd/system-preset/a\ndisable b*\nenable a*.s*e",
                ],
            ),
            one(
                "",
                &[
                    "0usr/share/base-passwd/passwd.master\nroot:*:0:0:root:/root:/bin/sh",
                    "0usr/share/base-passwd/group.master\nroot:*:0:",
                    "0usr/lib/sysusers.d/a.conf\ng a 7\nu b -:a \"B b\" /b\nm c a\nr - 1-2",
                ],
            ),
            one(
                "",
                &[
                    "0usr/share/pam/common-auth\n$auth_primary\ndeny\n$auth_additional",
                    "0usr/share/pam-configs/a\nDefault: yes\nPriority: 1\nAuth-Type: Primary\n\
                     Auth:\n\t[success=end] a.so",
                    "0usr/share/debianutils/shells\n/bin/sh",
                ],
            ),
            one(
                "",
                &[
                    "2usr/share/ca-certificates\nca-certificates.d",
                    "5usr/share/ca-certificates.d",
                    "0usr/share/ca-certificates/a (1).crt\nA",
                ],
            ),
            one("", &[&format!("0large\n{}", "text ".repeat(900))]),
        ]
    },
    run: |input| {
        let [one, one_data, two, two_data] = parts(input).map(forge::tar);
        let deb = |control, data| forge::deb(("control.tar", control), ("data.tar", data));
        install_and_read_back(&[deb(&one, &one_data), deb(&two, &two_data)])
    },
};

/// Whatever installs is a sound tree, and comes back from a root file system as it went in.
fn install_and_read_back(debs: &[Vec<u8>]) -> Result<()> {
    let (graph, _dir) = scratch();
    let unpack = |deb: &Vec<u8>| install::unpack(graph.store(), &deb[..], &[]);
    let packages = debs.iter().map(unpack).collect::<Result<Vec<_>>>()?;
    let tree = install::install(&graph, &packages, &[], &Setup::default())?.tree;
    let nodes = BTreeMap::from_iter(tree.iter());
    for path in nodes.keys() {
        assert_stays_inside(path);
        assert!(nodes[split(path).0].is_directory(), "{path}");
    }
    compare_with_root(&graph, &tree, nodes)
}

fn compare_with_root(graph: &Graph, tree: &Tree, mut nodes: BTreeMap<&str, &Node>) -> Result<()> {
    let root = erofs::write(graph, tree)?.data;
    let compare = |entry: erofs::read::Entry| {
        let node = nodes.remove(&*entry.path).unwrap();
        assert_eq!((entry.mode, &entry.xattrs), (node.mode, &node.xattrs));
        assert_eq!(entry.owner, (node.uid, node.gid));
        match (entry.holds, &node.kind) {
            (Holds::Directory, Kind::Directory) => {}
            (Holds::Link(found), Kind::Symlink(target)) => assert_eq!(found, *target),
            (Holds::File(mut data), Kind::File(content)) => {
                let mut bytes = Vec::new();
                data.read_to_end(&mut bytes)?;
                assert_eq!(Digest::of(&bytes), content.digest());
            }
            _ => panic!("{} is of another kind", entry.path),
        }
        Ok(())
    };
    erofs::read::walk(&root.open(graph.store())?, compare).unwrap();
    assert!(nodes.is_empty());
    Ok(())
}

/// The first byte tells the format.
pub const PROGRAMS: Target = Target {
    name: "programs",
    rounds: 100,
    seeds: || {
        let files = outline(&["0info/a\n{}", "0./bin/tool\nhi"]);
        let member = |name: &str, size, extra: &[u8], body: &[u8]| {
            let sizes = fields(&[(size, 4), (size, 4), (name.len(), 2), (extra.len(), 2)]);
            let head = [&b"PK\x03\x04"[..], &[0; 14], &sizes].concat();
            [&head, name.as_bytes(), extra, body].concat()
        };
        let zip64 = fields(&[(1, 2), (8, 2), (2, 8)]);
        let conda = [
            vec![b'c'],
            member("metadata.json", 2, b"", b"{}"),
            member("info-a.tar.zst", 0xffff_ffff, &zip64, b"{}"),
            member("pkg-a.tar.zst", 0, b"", &forge::zstd(&forge::tar(&files))),
        ];
        vec![
            conda.concat(),
            [&b"b"[..], include_bytes!("seeds/tool.tar.bz2")].concat(),
            [&b"g"[..], &files].concat(),
            [&b"g"[..], &forge::tar(b"0a/tool\nhi")].concat(),
        ]
    },
    run: |input| {
        let (file_name, bytes) = match input.split_first().context("it is empty")? {
            (b'c', bytes) => ("a.conda", bytes.to_vec()),
            (b'b', bytes) => ("a.tar.bz2", bytes.to_vec()),
            (_, tar) => ("a.tar.gz", forge::gzip(&forge::tar(tar))),
        };
        let programs = forge::programs(file_name);
        let (graph, _dir) = scratch();
        let blob = graph.store().put(&bytes)?;
        install::unpack_programs(&graph, &[(&programs, blob)])?;
        install::read_program(&graph, &programs, blob, "tool").unwrap();
        Ok(())
    },
};

/// An index, a manifest and a config, each of which names the next.
fn documents() -> [String; 3] {
    let name = |text: &str| {
        let digest = format!("sha256:{}", Sha256::of(text.as_bytes()));
        json!({ "digest": digest, "size": text.len() })
    };
    let config = json!({ "os": "linux", "architecture": "amd64" });
    let manifest = json!({ "config": name(&config.to_string()), "layers": [name("layer")] });
    let mut entry = name(&manifest.to_string());
    entry["platform"] = config.clone();
    entry["annotations"] = json!({ "io.containerd.image.name": "a.io:1/b/c:1" });
    [json!({ "manifests": [entry] }), manifest, config].map(|it| it.to_string())
}

pub const CONTAINER: Target = Target {
    name: "container",
    rounds: 100,
    seeds: || {
        let [index, manifest, config] = documents();
        let (config, manifest) = (format!("0c\n{config}"), format!("0m\n{manifest}"));
        let list = r#"[{"Config":"c","RepoTags":["app:1"],"Layers":["a/l","b/h"]}]"#;
        let list = format!("0manifest.json\n{list}");
        let docker = outline(&[&config, "0l\nlayer", "2a/l\n../l", "1b/h\nl", &list]);
        let index = format!("0./index.json\n{index}");
        let layout = outline(&[&index, &manifest, &config, "0l\nlayer"]);
        vec![forge::tar(&docker), docker, layout]
    },
    run: |input| {
        let (graph, _dir) = scratch();
        let mut archive = Archive::read(graph.store(), &forge::tar(input)[..])?;
        for part in archive.image(&"app:1".parse()?, Arch::Amd64)?.parts() {
            let bytes = graph.store().read(archive.object(part).unwrap()).unwrap();
            assert_eq!(Part::of(&bytes), part);
        }
        Ok(())
    },
};

/// As from a registry whose every answer had the hash that was asked for.
pub const MANIFEST: Target = Target {
    name: "manifest",
    rounds: 500,
    seeds: || vec![documents().join("\x02").into()],
    run: |input| {
        let [root, manifest, config] = parts(input);
        let contents = Contents::read(root, Arch::Amd64, |_, role| match role {
            kbuild_images::containers::Role::Manifest => Ok(manifest.to_vec()),
            kbuild_images::containers::Role::Blob => Ok(config.to_vec()),
        })?;
        assert!(contents.parts().map(|part| part.size).sum::<u64>() < 65 << 30);
        Ok(())
    },
};
