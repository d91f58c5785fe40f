//! The boot loader's entries on the ESP, as the Boot Loader Specification has them.
//!
//! Each update adds one with a higher version and one try. They sort before the unified kernel
//! image that the disk came with, which has no entry; one with no try left sorts last.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;

const ENTRIES: &str = "loader/entries";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tries {
    One,
    Spent,
    /// It is confirmed, so they are not counted.
    Good,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub serial: u64,
    pub tries: Tries,
    pub root_hash: String,
    /// The unified kernel image's path on the ESP, with no leading slash.
    pub uki: String,
}

pub(crate) fn files_in(directory: &Path) -> Result<Vec<PathBuf>> {
    if !directory.exists() {
        return Ok(Vec::new());
    }
    (fs_err::read_dir(directory)?.map(|file| Ok(file?.path()))).collect()
}

pub(super) fn sync(esp: &Path) -> Result<()> {
    Ok(rustix::fs::syncfs(fs_err::File::open(esp)?)?)
}

impl Entry {
    /// The newest first. One whose writing was cut short is left out, as the loader leaves it out.
    pub fn all(esp: &Path) -> Result<Vec<Self>> {
        let files = files_in(&esp.join(ENTRIES))?;
        let mut all = Vec::from_iter(files.iter().filter_map(|path| Self::read(path)));
        all.sort_by_key(|entry| std::cmp::Reverse(entry.serial));
        Ok(all)
    }

    fn read(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?.strip_prefix("kbuild-")?;
        let name = name.strip_suffix(".conf")?;
        let (serial, tries) = match name.split_once('+') {
            None => (name, Tries::Good),
            Some((serial, "1")) => (serial, Tries::One),
            Some((serial, "0-1")) => (serial, Tries::Spent),
            Some(_) => return None,
        };
        let text = std::fs::read_to_string(path).ok()?;
        let value = |key| text.lines().find_map(|line| line.strip_prefix(key));
        Some(Self {
            serial: serial.parse().ok()?,
            tries,
            root_hash: value("title kbuild ")?.into(),
            uki: value("efi /")?.into(),
        })
    }

    pub(super) fn path(&self, esp: &Path) -> PathBuf {
        let counter = match self.tries {
            Tries::One => "+1",
            Tries::Spent => "+0-1",
            Tries::Good => "",
        };
        esp.join(format!("{ENTRIES}/kbuild-{}{counter}.conf", self.serial))
    }

    pub(super) fn write(&self, esp: &Path) -> Result<()> {
        let (hash, serial, uki) = (&self.root_hash, self.serial, &self.uki);
        let text = format!("title kbuild {hash}\nsort-key 0\nversion {serial}\nefi /{uki}\n");
        fs_err::create_dir_all(esp.join(ENTRIES))?;
        fs_err::File::create(self.path(esp))?.write_all(text.as_bytes())?;
        sync(esp)
    }

    pub fn set_tries(&self, esp: &Path, tries: Tries) -> Result<()> {
        let renamed = Self {
            tries,
            ..self.clone()
        };
        fs_err::rename(self.path(esp), renamed.path(esp))?;
        sync(esp)
    }
}
