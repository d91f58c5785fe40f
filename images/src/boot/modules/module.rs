//! What one module's file says about it.

use std::io::{self, Read};

use anyhow::{Result, ensure};
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection, ObjectSymbol};
use serde::{Deserialize, Serialize};

use crate::compression::decoder;
use crate::content::MAX_WHOLE;
use crate::tree::split;

/// A larger module is measured before it is held in memory.
const USUAL_SIZE: u64 = 32 << 20;
/// Of `.modinfo`, and of all symbols' names, which may overlap in the file.
const MAX_NAMES: usize = 32 << 20;
/// What a name takes in memory, besides its bytes.
const NAME_COST: usize = 32;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Module {
    pub name: String,
    /// Relative to the kernel's module directory.
    pub path: String,
    pub aliases: Vec<String>,
    /// Lines such as `pre: crc32c post: other`.
    pub softdeps: Vec<String>,
    pub weakdeps: Vec<String>,
    pub exports: Vec<String>,
    /// The names of the modules whose symbols it uses.
    pub needs: Vec<String>,
}

pub fn is_module(path: &str) -> bool {
    uncompressed_path(path).ends_with(".ko")
}

pub fn uncompressed_path(path: &str) -> &str {
    match path.rsplit_once('.') {
        Some((plain, "xz" | "zst" | "gz")) => plain,
        _ => path,
    }
}

pub fn name_of(path: &str) -> String {
    let file = split(path).1;
    normalize(file.split_once('.').map_or(file, |(stem, _)| stem))
}

/// A name or alias as it is looked up: `-` is `_`, except in a range such as `[0-9]`.
pub fn normalize(name: &str) -> String {
    let mut in_range = false;
    let letters = name.chars().map(|letter| {
        in_range = letter == '[' || in_range && letter != ']';
        if letter == '-' && !in_range {
            '_'
        } else {
            letter
        }
    });
    letters.collect()
}

impl Module {
    /// The module, still without `needs`, and the symbols that it imports.
    pub fn read(path: &str, file: &[u8]) -> Result<(Self, Vec<String>)> {
        let bytes = decompress(path, file)?;
        let elf = ElfFile64::<Endianness>::parse(bytes.as_slice())?;
        let mut module = Self {
            name: name_of(path),
            path: path.to_owned(),
            ..Self::default()
        };
        for field in modinfo(&elf)?.split('\0') {
            match field.split_once('=') {
                Some(("alias", value)) => module.aliases.push(value.to_owned()),
                Some(("softdep", value)) => module.softdeps.push(value.to_owned()),
                Some(("weakdep", value)) => module.weakdeps.push(value.to_owned()),
                _ => {}
            }
        }
        let (mut imports, mut names) = (Vec::new(), 0);
        for symbol in elf.symbols() {
            let name = symbol.name_bytes()?;
            names += name.len() + NAME_COST;
            ensure!(
                names <= MAX_NAMES,
                "its symbols are over the limit of 32 MiB"
            );
            if symbol.is_undefined() {
                imports.push(String::from_utf8_lossy(name).into());
            } else if let Some(export) = name.strip_prefix(b"__ksymtab_") {
                module.exports.push(String::from_utf8_lossy(export).into());
            }
        }
        Ok((module, imports))
    }
}

/// The files that a module may ask for, relative to the firmware directory.
pub fn firmware_of(path: &str, file: &[u8]) -> Result<Vec<String>> {
    let bytes = decompress(path, file)?;
    let elf = ElfFile64::<Endianness>::parse(bytes.as_slice())?;
    let fields = modinfo(&elf)?;
    let names = (fields.split('\0')).filter_map(|field| field.strip_prefix("firmware="));
    Ok(names.map(String::from).collect())
}

fn modinfo(elf: &ElfFile64<Endianness>) -> Result<String> {
    let section = elf.section_by_name(".modinfo");
    let bytes = section.map(|it| it.data()).transpose()?.unwrap_or_default();
    ensure!(
        bytes.len() <= MAX_NAMES,
        "its .modinfo is over the limit of 32 MiB"
    );
    Ok(String::from_utf8_lossy(bytes).into_owned())
}

fn decompress(path: &str, file: &[u8]) -> Result<Vec<u8>> {
    let (mut source, mut bytes) = (decoder(path, file)?, Vec::new());
    if (source.by_ref().take(USUAL_SIZE).read_to_end(&mut bytes)? as u64) < USUAL_SIZE {
        return Ok(bytes);
    }
    let size = USUAL_SIZE + io::copy(&mut source.take(MAX_WHOLE), &mut io::sink())?;
    ensure!(size <= MAX_WHOLE, "it is over the limit of 512 MiB");
    bytes.resize(size as usize, 0);
    decoder(path, file)?.read_exact(&mut bytes)?;
    Ok(bytes)
}
