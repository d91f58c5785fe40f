//! What a program built elsewhere needs of the Debian system that is to run it.

use anyhow::{Context, Result, bail, ensure};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Architecture, Endianness, Object};

use super::Version;
use crate::Arch;

/// Lists of symbol versions may overlap in the file, so its size does not bound them.
const MAX_VERSIONS: usize = 10_000;

#[derive(Debug)]
pub struct Program {
    pub arch: Arch,
    /// The dynamic loader's path; a static program has none.
    loader: Option<String>,
    /// The newest glibc whose symbols it uses.
    glibc: Option<String>,
}

impl Program {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let file = ElfFile64::<Endianness>::parse(bytes).ok();
        let file = file.context("it is not a 64-bit Linux program")?;
        let arch = match file.architecture() {
            Architecture::X86_64 => Arch::Amd64,
            Architecture::Aarch64 => Arch::Arm64,
            other => bail!("it is built for {other:?}"),
        };
        let endian = file.endian();
        let mut segments = file.elf_program_headers().iter();
        let loader = segments.find_map(|segment| segment.interpreter(endian, bytes).ok()?);

        let (mut versions, mut count) = (Vec::new(), 0);
        let sections = file.elf_section_table();
        if let Some((mut libraries, link)) = sections.gnu_verneed(endian, bytes)? {
            let strings = sections.strings(endian, bytes, link)?;
            while let Some((_, mut needed)) = libraries.next()? {
                while let Some(version) = needed.next()? {
                    count += 1;
                    ensure!(
                        count <= MAX_VERSIONS,
                        "it needs over {MAX_VERSIONS} symbol versions"
                    );
                    let name = str::from_utf8(version.name(endian, strings)?)?;
                    let number = name.strip_prefix("GLIBC_");
                    versions.extend(number.filter(|n| n.starts_with(char::is_numeric)));
                }
            }
        }
        let glibc = versions.into_iter().max_by_key(|number| Version(number));
        Ok(Self {
            arch,
            loader: loader.map(|path| String::from_utf8_lossy(path).into_owned()),
            glibc: glibc.map(str::to_owned),
        })
    }

    pub fn is_static(&self) -> bool {
        self.loader.is_none()
    }

    /// Fails with the reason why a system with that version of `libc6` cannot run it.
    pub fn check_runs_on(&self, arch: Arch, libc6: &str) -> Result<()> {
        let loaders = ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1"];
        match (&self.loader, &self.glibc) {
            _ if self.arch != arch => bail!("it is built for {}, not {arch}", self.arch),
            (Some(loader), _) if !loaders.contains(&loader.as_str()) => {
                bail!("it needs the loader {loader}, which the image lacks")
            }
            (_, Some(glibc)) if Version(glibc) > Version(libc6) => {
                bail!("it needs glibc {glibc}, and the image has {libc6}")
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn a_program_runs_only_on_its_architecture_and_a_new_enough_glibc() {
        let program = Program::parse(&std::fs::read("/usr/bin/dpkg").unwrap()).unwrap();
        let glibc = program.glibc.as_ref().unwrap();
        for arch in Arch::ALL {
            let runs = program.check_runs_on(arch, &format!("{glibc}-1")).is_ok();
            assert_eq!(runs, arch == program.arch);
        }
        let too_old = program.check_runs_on(program.arch, "2.9-1").unwrap_err();
        assert!(too_old.to_string().contains("needs glibc 2."), "{too_old}");
        assert!(Program::parse(b"#!/bin/sh\n").is_err());
    }
}
