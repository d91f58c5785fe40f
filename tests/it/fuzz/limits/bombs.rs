//! Small packages that stand for far too much.

use crate::fuzz::targets::forge::{self, entry, fields, header, zstd};

pub const GIB: u64 = 1 << 30;

pub struct Bomb {
    pub name: &'static str,
    pub deb: Vec<u8>,
    /// A part of the refusal.
    pub says: &'static str,
}

/// An entry of one letter, over and over, in frames that `pack` makes. `size` is of whole MiB.
pub fn filled(kind: u8, path: &str, size: u64, pack: fn(&[u8]) -> Vec<u8>) -> Vec<u8> {
    let head = pack(header(kind, path.as_bytes(), size).as_bytes());
    let mebibytes = (size >> 20).min(2048) as usize;
    [head, pack(&vec![b'a'; 1 << 20]).repeat(mebibytes)].concat()
}

/// A sparse file whose map goes on for 2 GiB.
pub fn endless_map(pack: fn(&[u8]) -> Vec<u8>) -> Vec<u8> {
    let (mut head, mut more) = (header(b'S', b"sparse", 0), [0; 512]);
    head.as_gnu_mut().unwrap().set_is_extended(true);
    head.set_cksum();
    more[..504].copy_from_slice(&b"00000000000\0".repeat(42));
    more[504] = 1;
    [pack(head.as_bytes()), pack(&more.repeat(2048)).repeat(2048)].concat()
}

/// A frame that asks for a window of 2 GiB.
pub const WIDE_ZSTD: &[u8] = b"\x28\xb5\x2f\xfd\x00\xa8\x09\x00\x00a";

fn control(name: &str) -> Vec<u8> {
    let text = format!("Package: {name}\nVersion: 1\nReplaces: libpam-runtime\n");
    zstd(&entry(b'0', b"./control", text.as_bytes()))
}

pub fn package(name: &str, member: &str, data: &[u8]) -> Vec<u8> {
    forge::deb(("control.tar.zst", &control(name)), (member, data))
}

fn in_member(name: &'static str, member: &str, data: &[u8], says: &'static str) -> Bomb {
    let deb = package(name, member, data);
    Bomb { name, deb, says }
}

fn in_data(name: &'static str, data: &[u8], says: &'static str) -> Bomb {
    in_member(name, "data.tar.zst", data, says)
}

fn in_control(name: &'static str, more: &[u8], says: &'static str) -> Bomb {
    let control = [&control(name), more].concat();
    let deb = forge::deb(("control.tar.zst", &control), ("data.tar", b""));
    Bomb { name, deb, says }
}

fn files(all: impl IntoIterator<Item = (u8, String, String)>) -> Vec<u8> {
    let entries = all.into_iter();
    let entries = entries.map(|(kind, path, body)| entry(kind, path.as_bytes(), body.as_bytes()));
    zstd(&Vec::from_iter(entries).concat())
}

/// Those that are found out within their first few MiB.
pub fn quick() -> Vec<Bomb> {
    const HEADERS: &str = "headers are over the limit of 1 MiB";
    let one = |kind, path: &str, body: &str| (kind, path.to_owned(), body.to_owned());
    let long = |kind, pack| filled(kind, "long", 2 * GIB, pack);
    let mut sparse = header(b'S', b"hole", 0);
    sparse.as_gnu_mut().unwrap().set_real_size(0);
    sparse.set_cksum();
    let dictionary = fields(&[(0x5d, 1), (2 << 30, 4), (usize::MAX, 8), (0, 8)]);
    let links = (0..41).map(|n| (b'2', format!("link{n}"), format!("link{}", n + 1)));
    let hard = files((0..8192).map(|n| (b'1', format!("link{n}"), "file".into())));
    let rules = format!(
        "Default: yes\nAuth-Type: Primary\nAuth:\n{}",
        " a\n".repeat(9999)
    );
    let mut changed = forge::gzip(&forge::tar(b"0file\ntext"));
    let sum = changed.len() - 8;
    changed[sum] ^= 1;
    let mut cut = package("cut", "data.tar", &forge::tar(b"5one\x015two"));
    cut.truncate(cut.len() - 1024);
    vec![
        in_data("long-name", &long(b'L', zstd), HEADERS),
        in_data("long-link", &long(b'K', zstd), HEADERS),
        in_member("pax", "data.tar.gz", &long(b'x', forge::gzip), HEADERS),
        in_data("sparse-map", &endless_map(zstd), HEADERS),
        in_data("sparse", &zstd(sparse.as_bytes()), "as a sparse file"),
        in_data(
            "sparse-pax",
            &files([
                one(b'x', "x", "22 GNU.sparse.major=1\n"),
                one(b'0', "a", ""),
            ]),
            "as a sparse file",
        ),
        in_data(
            "large",
            &filled(b'0', "file", 65 * GIB, zstd),
            "over the limit of 64 GiB",
        ),
        in_data(
            "hard-links",
            &[filled(b'0', "file", 8 << 20, zstd), hard].concat(),
            "over the limit of 64 GiB",
        ),
        in_data("window", WIDE_ZSTD, "window is over the limit of 128 MiB"),
        in_member(
            "dictionary",
            "data.tar.lzma",
            &dictionary,
            "dictionary is over the limit of 256 MiB",
        ),
        in_data(
            "path",
            &files([one(b'0', &"a/".repeat(2500), "")]),
            "over the limit of 4095 bytes",
        ),
        in_data(
            "chain",
            &files(links.chain([one(b'0', "link0/file", "")])),
            "loop of links",
        ),
        in_data(
            "settings",
            &filled(b'0', "usr/lib/sysusers.d/a.conf", 17 << 20, zstd),
            "a.conf, the settings that kbuild reads are over the limit of 16 MiB",
        ),
        in_data(
            "accounts",
            &files([one(
                b'0',
                "usr/lib/sysusers.d/a.conf",
                &"g a\n".repeat(10_001),
            )]),
            "over the limit of 10000 lines",
        ),
        in_control(
            "control",
            &filled(b'0', "md5sums", 2 * GIB, zstd),
            "over the limit of 64 MiB",
        ),
        in_control(
            "script",
            &filled(b'0', "postinst", 9 << 20, zstd),
            "postinst is over the limit of 8 MiB",
        ),
        in_member("changed", "data.tar.gz", &changed, "checksum"),
        Bomb {
            name: "cut",
            deb: cut,
            says: "data.tar is cut short",
        },
        in_data(
            "pam",
            &files([
                one(b'0', "usr/share/pam-configs/a", &rules),
                one(
                    b'0',
                    "usr/share/pam/common-auth",
                    &"$a_primary\n".repeat(99_999),
                ),
            ]),
            "common-auth is over the limit of 1 MiB",
        ),
    ]
}

/// Those that take some seconds to reach their limit.
pub fn slow(kernel: &str) -> Vec<Bomb> {
    let often = |path: &str, thousands| {
        zstd(&entry(b'5', path.as_bytes(), b"").repeat(1000)).repeat(thousands)
    };
    let deep = (0..1000).map(|n| (b'0', format!("{n}{}", "/a".repeat(2000)), String::new()));
    let module = zstd(&vec![0; 1 << 20]).repeat(2048);
    let module_path = format!("usr/lib/modules/{kernel}/a.ko.zst");
    vec![
        in_data("many", &often("a", 1001), "limit of 1000000 files"),
        in_data(
            "names",
            &often(&"a".repeat(4000), 500),
            "limit of 128 MiB in all",
        ),
        in_data("deep", &files(deep), "256 MiB for all their paths"),
        in_data(
            "module",
            &zstd(&entry(b'0', module_path.as_bytes(), &module)),
            "over the limit of 512 MiB",
        ),
    ]
}
