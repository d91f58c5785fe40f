//! What one module's file says about it.

use std::io::Read;

use anyhow::{Result, ensure};
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection, ObjectSymbol};
use serde::{Deserialize, Serialize};

use crate::deb;
use crate::tree::split;

const MAX_SIZE: u64 = 512 << 20;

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
        if let Some(section) = elf.section_by_name(".modinfo") {
            for field in String::from_utf8_lossy(section.data()?).split('\0') {
                match field.split_once('=') {
                    Some(("alias", value)) => module.aliases.push(value.to_owned()),
                    Some(("softdep", value)) => module.softdeps.push(value.to_owned()),
                    Some(("weakdep", value)) => module.weakdeps.push(value.to_owned()),
                    _ => {}
                }
            }
        }
        let mut imports = Vec::new();
        for symbol in elf.symbols() {
            let name = symbol.name_bytes()?;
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
    let Some(section) = elf.section_by_name(".modinfo") else {
        return Ok(Vec::new());
    };
    let fields = String::from_utf8_lossy(section.data()?);
    let names = (fields.split('\0')).filter_map(|field| field.strip_prefix("firmware="));
    Ok(names.map(String::from).collect())
}

fn decompress(path: &str, file: &[u8]) -> Result<Vec<u8>> {
    let decoder = deb::decoder(path, file)?;
    let mut bytes = Vec::new();
    decoder.take(MAX_SIZE + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_SIZE,
        "it is larger than {} MiB",
        MAX_SIZE >> 20
    );
    Ok(bytes)
}
