//! Programs that packages ship: kernel modules and other ELF files, and EFI programs.

use anyhow::Result;
use kbuild_agent::slots::boot_digest;
use kbuild_images::Arch;
use kbuild_images::boot::initrd::{self, InitrdRequest};
use kbuild_images::boot::{modules, uki};
use kbuild_images::debian::Program;
use kbuild_images::secure_boot::{Signer, pe::Signed};
use kbuild_images::tree::{Node, Tree};

use super::forge::fields;
use super::{Target, scratch};

const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";

/// Both a module that exports and imports a symbol, and a program that needs a library.
fn elf(export: &str, import: &str) -> Vec<u8> {
    let strings = format!(
        "\0.modinfo\0libc.so.6\0GLIBC_2.38\0$ORIGIN/../lib:/x\0__ksymtab_{export}\0{import}\0{LOADER}\0"
    );
    let at = |text: &str| strings.find(text).unwrap();
    let symbol = |name, section| fields(&[(name, 4), (16, 2), (section, 2), (0, 8), (0, 8)]);
    let symbols = [
        vec![0; 24],
        symbol(at("__ksymtab"), 1),
        symbol(at(import), 0),
    ];
    let dynamic = [1, at("libc"), 29, at("$ORIGIN"), 0, 0].map(|word| (word, 8));
    let needed = [(1, 2), (1, 2), (at("libc"), 4), (16, 4), (0, 4)];
    let version = [(0, 6), (2, 2), (at("GLIBC"), 4), (0, 4)];
    let info = "alias=pci:v[0-9]*\0alias=devname:a\0alias=char-major-1-2\0softdep=pre: pci:v1 b\0";
    // Each with its name, type, and size of an entry. The strings come first, and serve all.
    let sections = [
        (0, 3, 0, strings.clone().into_bytes()),
        (1, 1, 0, info.into()),
        (0, 2, 24, symbols.concat()),
        (0, 6, 16, fields(&dynamic)),
        (0, 0x6fff_fffe, 0, fields(&[&needed[..], &version].concat())),
    ];
    let (start, mut body, mut table) = (64 + 56, Vec::new(), vec![0; 64]);
    for (name, kind, entry, bytes) in sections {
        let (offset, size) = (start + body.len(), bytes.len());
        table.extend(fields(&[(name, 4), (kind, 4), (0, 8), (0, 8), (offset, 8)]));
        table.extend(fields(&[(size, 8), (1, 4), (1, 4), (8, 8), (entry, 8)]));
        body.extend(bytes);
        body.resize(body.len().next_multiple_of(8), 0);
    }
    let (loader, table_at) = (start + at(LOADER), start + body.len());
    let segment = [3, loader, 0, 0, LOADER.len() + 1, 0, 0].map(|word| (word, 8));
    [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec(),
        fields(&[(3, 2), (62, 2), (1, 4), (0, 8), (64, 8), (table_at, 8)]),
        fields(&[(0, 4), (64, 2), (56, 2), (1, 2), (64, 2), (6, 2), (1, 2)]),
        fields(&segment),
        body,
        table,
    ]
    .concat()
}

pub const ELF: Target = Target {
    name: "elf",
    rounds: 100,
    seeds: || vec![elf("own", "other")],
    run: |input| {
        let runs = Program::parse(input).and_then(|it| it.check_runs_on(Arch::Amd64, "2.41"));
        let (graph, _dir) = scratch();
        let mut tree = Tree::default();
        for (path, bytes) in [
            ("/boot/vmlinuz-1", Vec::new()),
            ("/usr/lib/modules/1/a.ko", input.to_vec()),
            ("/usr/lib/modules/1/b.ko", elf("other", "kernel")),
            ("/usr/lib/libc.so.6", Vec::new()),
            (LOADER, Vec::new()),
        ] {
            tree.insert(path, Node::file(bytes, 0o755))?;
        }
        tree.insert("/usr/bin/tool", Node::file(input.to_vec(), 0o755))?;
        let kernel = modules::index(&graph, &mut tree)?;
        let request = InitrdRequest {
            paths: vec!["/usr/bin/t*".into()],
            modules: vec!["a".into()],
            ..InitrdRequest::default()
        };
        initrd::build(&graph, &tree, &kernel, Arch::Amd64, &request)?;
        runs
    },
};

struct Blank;

impl Signer for Blank {
    fn certificate(&self) -> &[u8] {
        b""
    }
    fn issuer_and_serial(&self) -> (&[u8], &[u8]) {
        (b"", b"\x01")
    }
    fn sign(&self, _: &[u8]) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }
}

pub const PE: Target = Target {
    name: "pe",
    rounds: 150,
    seeds: || {
        let mut stub = vec![0; 1536];
        let (optional, table) = (64 + 24, 64 + 24 + 240);
        for (at, bytes) in [
            (0, b"MZ".to_vec()),
            (60, b"\x40\0\0\0PE\0\0\x64\x86\x01\0".to_vec()),
            (optional - 4, fields(&[(240, 2), (2, 2), (0x20b, 2)])),
            (optional + 32, fields(&[(4096, 4), (512, 4)])),
            (optional + 56, fields(&[(8192, 4), (1024, 4)])),
            (optional + 108, vec![16]),
            (table, b".text".to_vec()),
            (table + 8, fields(&[(9, 4), (4096, 4), (512, 4), (1024, 4)])),
        ] {
            stub[at..][..bytes.len()].copy_from_slice(&bytes);
        }
        vec![stub]
    },
    run: |input| {
        let _ = (boot_digest(input), Signed::of(input.to_vec(), &Blank));
        let (graph, _dir) = scratch();
        let (store, linux) = (graph.store(), graph.store().put(b"linux")?);
        let parts = uki::UkiParts {
            os_release: b"ID=a",
            cmdline: "quiet",
            uname: "1",
            initrd: linux,
            linux,
        };
        let image = uki::assemble(store, input, parts)?;
        assert!(image.size() < 1 << 20, "{}", image.size());
        let mut bytes = vec![0; image.size() as usize];
        image.open(store)?.read_at(0, &mut bytes)?;
        // Signing must leave what a node knows its kernel by.
        let (before, signed) = (boot_digest(&bytes)?, Signed::of(bytes.clone(), &Blank)?);
        bytes.splice(..signed.headers.len(), signed.headers);
        bytes.extend(signed.table);
        assert_eq!(boot_digest(&bytes).unwrap(), before);
        Ok(())
    },
};
