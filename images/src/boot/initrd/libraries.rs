//! Adds what the dynamic loader needs to start each ELF file, found where it would look.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::{Blob, Graph, Output, Step, map_in_order};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Architecture, Endianness, Object, elf};
use serde::{Deserialize, Serialize};

use super::selection::Selection;
use crate::Arch;
use crate::content::{Content, ContentReader};
use crate::tree::{MAX_PATH, Tree, join, split};

const SCAN: Step = Step {
    kind: "elf-needs",
    version: 1,
};

/// Of one file. Each library is looked for in each directory.
const MAX_NEEDS: usize = 1024;

#[derive(Default, Serialize, Deserialize)]
struct Needs {
    /// The interpreter and the libraries: paths, or names to search for.
    files: Vec<String>,
    /// The directories of `RUNPATH` or `RPATH`.
    search: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Scanned(Vec<Needs>);

impl Output for Scanned {
    fn objects(&self) -> Vec<Blob> {
        Vec::new()
    }
}

pub fn add(graph: &Graph, selection: &mut Selection, extra: &Tree, arch: Arch) -> Result<()> {
    let triplet = arch.triplet();
    let standard = [
        &join("/lib", triplet),
        &join("/usr/lib", triplet),
        "/lib",
        "/usr/lib",
    ];
    let mut seen = HashSet::new();
    let mut missing = Vec::new();
    loop {
        let new: Vec<(String, Content)> = (selection.tree.iter().chain(extra.iter()))
            .filter_map(|(path, node)| Some((path, node.content()?)))
            .filter(|(path, content)| seen.insert((path.to_string(), content.digest())))
            .map(|(path, content)| (path.to_owned(), content.clone()))
            .collect();
        if new.is_empty() {
            break;
        }
        for ((path, _), needs) in new.iter().zip(scan(graph, &new, arch)?) {
            let origin = split(path).0;
            let own = (needs.search.iter()).map(|directory| {
                directory
                    .replace("${ORIGIN}", "$ORIGIN")
                    .replace("$ORIGIN", origin)
            });
            let directories: Vec<String> = own.chain(standard.map(String::from)).collect();
            for name in needs.files {
                let places = match name.contains('/') {
                    true => vec![name.replace("$ORIGIN", origin)],
                    false => directories.iter().map(|place| join(place, &name)).collect(),
                };
                match places
                    .iter()
                    .find(|place| selection.root.content(place).is_ok())
                {
                    Some(place) => _ = selection.add_entry(place)?,
                    None => missing.push((path.clone(), name)),
                }
            }
        }
    }
    // A library may count on another that its program has loaded from a directory of its own.
    let names: HashSet<&str> = (selection.tree.iter().chain(extra.iter()))
        .map(|(path, _)| split(path).1)
        .collect();
    for (path, name) in missing {
        if !names.contains(name.as_str()) && extra.get(&name).is_none() {
            bail!(
                "{path} in the initrd needs {name}, which the image lacks; \
                 add the package that holds it"
            );
        }
    }
    Ok(())
}

fn scan(graph: &Graph, files: &[(String, Content)], arch: Arch) -> Result<Vec<Needs>> {
    let digests: Vec<_> = files.iter().map(|(_, content)| content.digest()).collect();
    let work = || {
        let reader = ContentReader::new(graph.store());
        let needs = map_in_order(files, |(path, content)| {
            let bytes = (reader.read(content))
                .with_context(|| format!("cannot put {path} in the initrd"))?;
            needs_of(&bytes, arch).with_context(|| format!("{path} is a damaged ELF file"))
        });
        needs.map(Scanned)
    };
    Ok(graph.run(SCAN, &(arch, digests), work)?.value.0)
}

/// Data, scripts and code for other processors need nothing.
fn needs_of(bytes: &[u8], arch: Arch) -> Result<Needs> {
    let mut needs = Needs::default();
    if !bytes.starts_with(b"\x7fELF\x02") {
        return Ok(needs);
    }
    let file = ElfFile64::<Endianness>::parse(bytes)?;
    let native = match arch {
        Arch::Amd64 => Architecture::X86_64,
        Arch::Arm64 => Architecture::Aarch64,
    };
    if file.architecture() != native {
        return Ok(needs);
    }
    let add = |list: &mut Vec<String>, name: &[u8]| {
        ensure!(
            list.len() < MAX_NEEDS && name.len() <= MAX_PATH,
            "it is over the limit of {MAX_NEEDS} libraries or directories, of {MAX_PATH} bytes each"
        );
        list.push(String::from_utf8_lossy(name).into_owned());
        Ok(())
    };
    for segment in file.elf_program_headers() {
        if let Some(loader) = segment.interpreter(file.endian(), bytes)? {
            add(&mut needs.files, loader)?;
        }
    }
    let table = file.elf_dynamic_table()?;
    for entry in table.iter() {
        match entry.tag {
            elf::DT_NEEDED => add(&mut needs.files, table.string(entry)?)?,
            elf::DT_RUNPATH | elf::DT_RPATH => {
                for directory in table.string(entry)?.split(|&byte| byte == b':') {
                    add(&mut needs.search, directory)?;
                }
            }
            _ => {}
        }
    }
    Ok(needs)
}
