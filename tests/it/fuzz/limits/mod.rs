//! What is past a limit is refused by name, in under 1 GiB of memory.

mod bombs;

use std::io::Write;
use std::process::Command;

use kbuild_images::Arch;
use kbuild_images::containers::Contents;
use kbuild_images::install::{self, Setup};
use kbuild_store::Digest;
use kbuild_store::download::Sha256;
use serde_json::json;

use super::targets::forge::{self, entry, gzip, header, zstd};
use super::targets::scratch;
use crate::servers::http::Listener;
use crate::support::{AGENT, KBUILD, Project, Ran, run};
use bombs::{GIB, filled};

fn capped(project: &Project, program: &str) -> Command {
    let mut command = project.command("sh");
    command.args(["-c", "ulimit -d 1048576 && exec \"$0\" \"$@\"", program]);
    // Each core brings buffers of its own.
    command.env("RAYON_NUM_THREADS", "2");
    command
}

fn kbuild(project: &Project, args: &[&str]) -> Ran {
    run(capped(project, KBUILD).args(args))
}

#[track_caller]
fn assert_refused<T>(what: &str, result: anyhow::Result<T>, says: &str) {
    let refusal = result.err().map(|error| format!("{error:#}"));
    assert!(
        refusal.as_ref().is_some_and(|it| it.contains(says)),
        "{what}: {refusal:?}"
    );
}

#[test]
fn packages_past_a_limit_are_refused() {
    for bomb in bombs::quick() {
        let (graph, _dir) = scratch();
        let installed = install::unpack(graph.store(), &bomb.deb[..], &[])
            .and_then(|package| install::install(&graph, &[package], &[], &Setup::default()));
        assert_refused(bomb.name, installed, bomb.says);
    }
}

#[test]
fn downloads_of_programs_and_container_images_past_a_limit_are_refused() {
    let (graph, _dir) = scratch();
    let conda = |tar: &[u8]| [&b"PK\x03\x04"[..], &[0; 22], b"\x04\0\0\0pkg-", tar].concat();
    for (file_name, bytes, says) in [
        ("a.tgz", filled(b'L', "a", GIB, gzip), "limit of 1 MiB"),
        ("a.tgz", filled(b'0', "a", 65 * GIB, gzip), "of 64 GiB"),
        ("a.conda", conda(bombs::WIDE_ZSTD), "limit of 128 MiB"),
        ("a.tar.bz2", LONG_NAME_BZ2.into(), "limit of 1 MiB"),
    ] {
        let programs = forge::programs(file_name);
        let downloads = [(&programs, graph.store().put(&bytes).unwrap())];
        let unpacked = install::unpack_programs(&graph, &downloads);
        assert_refused(file_name, unpacked, says);
    }

    let blob = json!({ "digest": format!("sha256:{}", Sha256::of(b"")), "size": u64::MAX });
    let manifest = json!({ "config": blob, "layers": [blob] }).to_string();
    let contents = Contents::read(manifest.as_bytes(), Arch::Amd64, |_, _| unreachable!());
    assert_refused("layers", contents, "limit of 64 GiB");
}

const LONG_NAME_BZ2: &[u8] = include_bytes!("long-name.tar.bz2");

#[test]
fn configs_past_a_limit_are_refused_by_both_programs() {
    let project = Project::new("cluster.name = 'demo'\n");
    let mut sparse = header(b'S', b"manifest.json", 0);
    sparse.as_gnu_mut().unwrap().set_is_extended(true);
    sparse.set_cksum();
    let large = |kind, size| header(kind, b"manifest.json", size);
    for (head, size, says) in [
        (large(b'0', 33 << 20), 34 << 20, "limit of 32 MiB"),
        (large(b'L', 9 << 20), 10 << 20, "not a plain tar file"),
        (sparse, 1 << 20, "not a plain tar file"),
        (large(b'0', 0), 100 * GIB, "at most 256 MiB"),
    ] {
        let mut file = std::fs::File::create(project.path("a.tar")).unwrap();
        file.write_all(head.as_bytes()).unwrap();
        file.set_len(size).unwrap();
        let mut agent = capped(&project, AGENT);
        let applied = run(agent.args(["--root", ".", "apply", "--dry-run", "a.tar"]));
        assert!(applied.exits(1).says(&[says]).stderr.len() < 500);
        let compared = kbuild(&project, &["diff", "a.tar", "a.tar"]);
        assert!(matches!(compared.code, Some(1 | 2)), "{}", compared.stderr);
    }
}

#[test]
fn a_bundle_whose_index_unpacks_to_gibibytes_is_refused() {
    let project = Project::empty();
    let (name, index) = (Digest::of(b""), zstd(&vec![b' '; 1 << 20]).repeat(2048));
    let entries = [
        entry(b'0', b"format", b"kbuild bundle 1\n"),
        entry(b'0', format!("lock/{name}").as_bytes(), b""),
        entry(b'0', format!("index/{name}").as_bytes(), &index),
        forge::tar(b"0end"),
    ];
    project.write("a.tar", entries.concat());
    let refused = kbuild(&project, &["cache", "import", "a.tar"]).exits(1);
    refused.says(&["cannot import a.tar", "damaged"]);
}

#[test]
fn a_mirror_whose_answer_has_no_end_is_refused() {
    let mirror = Listener::start(|_, stream| {
        let mut sent = stream.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n");
        while sent.is_ok() {
            sent = stream.write_all(&[b'a'; 1 << 16]);
        }
    });
    let project = Project::new("cluster.name = 'demo'\n[images.node]\n");
    let mut command = capped(&project, KBUILD);
    command.env("KBUILD_DEBIAN_MIRROR", mirror.url());
    let refused = run(command.arg("lock")).exits(1);
    refused.says(&["InRelease", "larger than the 16777216 bytes"]);
}

mod full {
    use std::fs;

    use super::*;
    use crate::images::EXAMPLE;
    use crate::repository::Repository;

    /// Debian's own indexer would open the packages.
    fn publish(repository: &Repository, index: &[u8]) {
        let path = repository.path("dists/trixie/main/binary-amd64/Packages.zst");
        fs::write(path, index).unwrap();
        let (sha256, size) = (Sha256::of(index), index.len());
        let release = format!("SHA256:\n {sha256} {size} main/binary-amd64/Packages.zst\n");
        let signed = repository.key.sign(&release, &[]);
        fs::write(repository.path(Repository::IN_RELEASE), signed).unwrap();
    }

    fn stanza(repository: &Repository, name: &str, deb: &[u8]) -> String {
        fs::write(repository.path(name), deb).unwrap();
        let (size, sha256) = (deb.len(), Sha256::of(deb));
        format!(
            "Package: {name}\nVersion: 1\nArchitecture: all\nFilename: {name}\n\
             Size: {size}\nSHA256: {sha256}\n\n"
        )
    }

    fn set_image(project: &Project, repository: &Repository, keys: &str) {
        let spec = format!("cluster.name = 'demo'\n[images.node]\nrepositories = ['own']\n{keys}");
        project.write("kbuild.toml", spec);
        repository.declare_in(project);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn kbuild_refuses_each_package_past_a_limit_and_builds_a_large_one() {
        let (project, repository) = (EXAMPLE.warm_checkout(), Repository::new());
        let lock = project.read("kbuild.lock");
        let mut kernels = lock.split("linux-image-").skip(1);
        let kernel = kernels.find(|it| it.starts_with(char::is_numeric)).unwrap();
        let kernel = kernel.split(['"', '_', ' ']).next().unwrap();
        let all = [bombs::quick(), bombs::slow(kernel)].into_iter().flatten();
        let all = Vec::from_iter(all.map(|bomb| (format!("own-{}", bomb.name), bomb)));
        let large = filled(b'0', "file", 3 * GIB / 2, zstd);
        let large = bombs::package("fits", "data.tar.zst", &large);
        let stanzas = (all.iter()).map(|(name, bomb)| stanza(&repository, name, &bomb.deb));
        let index = String::from_iter(stanzas) + &stanza(&repository, "fits", &large);
        publish(&repository, &zstd(index.as_bytes()));
        let build = |name: &str| {
            set_image(&project, &repository, &format!("packages = ['{name}']"));
            kbuild(&project, &["images", "--ids-only"])
        };
        for (name, bomb) in &all {
            build(name).exits(1).says(&[bomb.says]);
        }
        build("fits").ok();
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn kbuild_refuses_each_index_and_container_archive_past_a_limit_and_takes_a_large_one() {
        let (project, repository) = (EXAMPLE.warm_checkout(), Repository::new());
        set_image(&project, &repository, "");
        let endless =
            |text: &str| zstd(text.repeat((1 << 20) / text.len()).as_bytes()).repeat(2048);
        for (text, says) in [
            ("a".into(), "a line is over the limit of 4 MiB"),
            ("Size: 1\n".into(), "10000 lines for one"),
            ("Size: 1\n\n".into(), "limit of 1000000 packages"),
            (format!("Tag: {}\n", "a".repeat(99_999)), "than 512 MiB"),
        ] {
            publish(&repository, &endless(&text));
            kbuild(&project, &["lock"]).exits(1).says(&[says]);
        }

        publish(&repository, &zstd(b""));
        let keys = "containers = [{ name = 'a', archive = 'a.tar' }]";
        set_image(&project, &repository, keys);
        let many = zstd(&entry(b'5', b"a", b"").repeat(1000)).repeat(101);
        for (archive, says) in [
            (filled(b'x', "a", 2 * GIB, gzip), "limit of 1 MiB"),
            (bombs::endless_map(zstd), "limit of 1 MiB"),
            (filled(b'0', "a", 65 * GIB, zstd), "limit of 64 GiB"),
            (bombs::WIDE_ZSTD.into(), "limit of 128 MiB"),
            (many, "limit of 100000 files"),
        ] {
            project.write("a.tar", archive);
            kbuild(&project, &["lock"]).exits(1).says(&[says]);
        }
        let rest = forge::outline(&[
            "0config\n{\"os\": \"linux\", \"architecture\": \"amd64\"}",
            "0manifest.json\n[{\"Config\": \"config\", \"Layers\": [\"layer\"]}]",
        ]);
        let layer = filled(b'0', "layer", 3 * GIB / 2, zstd);
        project.write("a.tar", [layer, zstd(&forge::tar(&rest))].concat());
        kbuild(&project, &["lock"]).ok();
    }
}
