//! A `Packages` index. Debian's has 70,000 stanzas of which an image uses a few hundred, so fields
//! are borrowed as text and parsed only for the packages that come into question.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, ensure};
use kbuild_store::download::Checksum;

use super::relation::is_word;
use super::{Stanza, stanzas};
use crate::Arch;
use crate::tarball::Limits;

/// Debian's longest is under 100 KiB.
const MAX_LINE: u64 = 4 << 20;
const MAX_PACKAGES: usize = 1_000_000;
/// Of one package, in the fields that are read.
const MAX_LINES: usize = 10_000;

/// A field that is absent is empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Package<'a> {
    pub name: &'a str,
    pub version: &'a str,
    pub arch: &'a str,
    pub essential: bool,
    pub priority: &'a str,
    pub multi_arch: &'a str,
    pub provides: &'a str,
    pub pre_depends: &'a str,
    pub depends: &'a str,
    pub conflicts: &'a str,
    pub breaks: &'a str,
    pub filename: &'a str,
    pub size: &'a str,
    pub sha256: &'a str,
}

impl<'a> Package<'a> {
    fn of(stanza: &Stanza<'a>) -> Self {
        let mut package = Self::default();
        let mut essential = "";
        for &(name, value) in &stanza.fields {
            if let Some(field) = package.field(&mut essential, name.as_bytes()) {
                *field = value;
            }
        }
        package.essential = essential.eq_ignore_ascii_case("yes");
        package
    }

    /// Where the field `name` goes, if it is one that is read.
    fn field<'s>(&'s mut self, essential: &'s mut &'a str, name: &[u8]) -> Option<&'s mut &'a str> {
        let mut folded = [0; 12];
        let folded = folded.get_mut(..name.len())?;
        folded.copy_from_slice(name);
        folded.make_ascii_lowercase();
        Some(match &*folded {
            b"package" => &mut self.name,
            b"version" => &mut self.version,
            b"architecture" => &mut self.arch,
            b"essential" => essential,
            b"priority" => &mut self.priority,
            b"multi-arch" => &mut self.multi_arch,
            b"provides" => &mut self.provides,
            b"pre-depends" => &mut self.pre_depends,
            b"depends" => &mut self.depends,
            b"conflicts" => &mut self.conflicts,
            b"breaks" => &mut self.breaks,
            b"filename" => &mut self.filename,
            b"size" => &mut self.size,
            b"sha256" => &mut self.sha256,
            _ => return None,
        })
    }

    /// What its file must be. Fails unless the stanza says where that is, inside the repository.
    pub fn checksum(&self) -> Result<Checksum> {
        let check = || {
            ensure!(
                is_word(self.name) && is_word(self.version),
                "its name or version has characters that Debian does not allow"
            );
            let path = self.filename;
            ensure!(
                !path.is_empty() && !path.split('/').any(|name| name == ".."),
                "its Filename {path:?} is not inside the repository"
            );
            let sha256 = self.sha256.parse().context("it has no valid SHA256")?;
            let size = self.size.parse().context("it has no valid Size")?;
            ensure!(
                size <= Limits::PACKAGE.bytes,
                "its Size is over the limit of 64 GiB"
            );
            Ok(Checksum { sha256, size })
        };
        check().with_context(|| format!("the index entry of {:?} is unusable", self.name))
    }
}

/// The packages that `arch` can install; a flat repository lists others too.
pub fn parse_index(text: &str, arch: Arch) -> impl Iterator<Item = Package<'_>> {
    stanzas(text)
        .map(|stanza| Package::of(&stanza))
        .filter(move |package| package.arch == arch.name() || package.arch == "all")
}

/// Passes on the lines that [`parse_index`] reads, which are two fifths of Debian's index.
pub fn trim_index(
    mut source: impl BufRead,
    mut emit: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let (mut line, mut is_read) = (Vec::new(), false);
    let (mut packages, mut lines) = (0, 0);
    while source
        .by_ref()
        .take(MAX_LINE)
        .read_until(b'\n', &mut line)?
        > 0
    {
        ensure!(
            (line.len() as u64) < MAX_LINE,
            "a line is over the limit of 4 MiB"
        );
        let is_blank = line.trim_ascii().is_empty();
        if !is_blank && !matches!(line[0], b' ' | b'\t' | b'#') {
            let name = line.split(|&byte| byte == b':').next().unwrap_or_default();
            is_read = Package::default().field(&mut "", name).is_some();
        }
        lines = if is_blank {
            0
        } else {
            lines + usize::from(is_read)
        };
        packages += usize::from(is_read && lines == 1);
        ensure!(
            packages <= MAX_PACKAGES && lines <= MAX_LINES,
            "it is over the limit of {MAX_PACKAGES} packages, or of {MAX_LINES} lines for one"
        );
        if is_read || is_blank {
            emit(&line)?;
        }
        line.clear();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trimmed_index_reads_as_the_whole_does() {
        let whole = "Package: a\r\nDescription: x\r\n Depends: y\r\nDEPENDS: b,\r\n c\r\n\
                     Architecture: all\r\nTag: z\r\n \r\nPackage: b\nEssential: yes\nArchitecture: amd64";
        let mut trimmed = Vec::new();
        let keep = |line: &[u8]| {
            trimmed.extend_from_slice(line);
            Ok(())
        };
        trim_index(whole.as_bytes(), keep).unwrap();
        let trimmed = String::from_utf8(trimmed).unwrap();
        assert!(
            !trimmed.contains(": x") && !trimmed.contains("Depends: y") && !trimmed.contains(": z")
        );
        let read = |text| format!("{:?}", Vec::from_iter(parse_index(text, Arch::Amd64)));
        assert_eq!(read(&trimmed), read(whole));
        assert_eq!(parse_index(&trimmed, Arch::Amd64).count(), 2);
    }

    #[test]
    fn an_entry_needs_a_strong_hash_and_a_path_inside_the_repository() {
        let good = format!(
            "package: a\nVersion: 1\nArchitecture: all\nFilename: ./a.deb\nSize: 5\nSHA256: {}\n",
            "ab".repeat(32)
        );
        let checksum = |text: &str| parse_index(text, Arch::Amd64).next().map(|p| p.checksum());
        assert_eq!(checksum(&good).unwrap().unwrap().size, 5);
        assert!(checksum(&good.replace("all", "arm64")).is_none());
        for (old, new) in [("./", "x/../../"), ("SHA256", "MD5sum"), (": 5", ": -5")] {
            assert!(checksum(&good.replace(old, new)).unwrap().is_err(), "{new}");
        }
    }
}
