//! A machine's disks and interfaces, as sysfs shows them.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::slots::entry::files_in;

#[derive(Clone, Debug)]
pub struct Drive {
    pub name: String,
    pub path: PathBuf,
    pub size: u64,
    pub sector: u64,
    pub is_writable: bool,
    /// Neither removable nor on USB.
    pub is_fixed: bool,
    /// These four are empty where it has none.
    pub model: String,
    pub serial: String,
    pub wwn: String,
    pub namespace: String,
}

impl Drive {
    /// Those with hardware behind them, and a medium in them.
    pub fn all(root: &Path) -> Result<Vec<Self>> {
        let mut blocks = files_in(&root.join("sys/block"))?;
        blocks.sort();
        Ok(blocks.iter().filter_map(|it| Self::at(root, it)).collect())
    }

    fn at(root: &Path, block: &Path) -> Option<Self> {
        let name = block.file_name()?.to_str()?.to_owned();
        let bytes = |file: &str| fs::read(block.join(file)).ok();
        let text = |file: &str| clean(&bytes(file)?);
        let is_set = |file: &str| text(file).is_some_and(|it| it != "0");
        let size = text("size")?.parse::<u64>().ok()?.checked_mul(512)?;
        let is_optical = name.starts_with("sr");
        // A drive that has not been opened yet may not know its disc's size.
        if !block.join("device").exists() || is_set("hidden") || (size == 0 && !is_optical) {
            return None;
        }
        // SCSI has room for only 16 letters of an ATA disk's model. In its own page, pairs are swapped.
        let ata_model = || {
            let page = bytes("device/vpd_pg89")?;
            let pairs = page.get(114..154)?.chunks(2);
            clean(&Vec::from_iter(pairs.flat_map(|it| [it[1], it[0]])))
        };
        let scsi_serial = || clean(bytes("device/vpd_pg80")?.get(4..)?);
        let real = fs::canonicalize(block).ok()?;
        let is_on_usb = (real.strip_prefix(root).unwrap_or(&real).iter())
            .any(|part| part.to_string_lossy().starts_with("usb"));
        Some(Self {
            path: root.join("dev").join(&name),
            name,
            size,
            sector: text("queue/logical_block_size")?.parse().ok()?,
            is_writable: !is_set("ro") && !is_optical,
            is_fixed: !is_set("removable") && !is_on_usb,
            model: (ata_model().or_else(|| text("device/model"))).unwrap_or_default(),
            serial: (text("serial").or_else(|| text("device/serial")))
                .or_else(scsi_serial)
                .unwrap_or_default(),
            wwn: (text("wwid").or_else(|| text("device/wwid"))).unwrap_or_default(),
            namespace: text("nsid").unwrap_or_default(),
        })
    }

    pub fn device(&self) -> String {
        format!("/dev/{}", self.name)
    }
}

/// With each way to name it.
impl fmt::Display for Drive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {:.1} GB", self.device(), self.size as f64 / 1e9)?;
        for (key, value) in [
            ("model", &self.model),
            ("serial", &self.serial),
            ("wwn", &self.wwn),
        ] {
            if !value.is_empty() {
                write!(f, ", {key}={value}")?;
            }
        }
        f.write_str(if self.is_fixed { "" } else { ", removable" })
    }
}

/// Each one's name and MAC address.
pub fn interfaces(root: &Path) -> Result<Vec<(String, String)>> {
    let read = |link: &PathBuf| {
        let name = link.file_name()?.to_str()?.to_owned();
        (name != "lo").then_some((name, clean(&fs::read(link.join("address")).ok()?)?))
    };
    let mut links = files_in(&root.join("sys/class/net"))?;
    links.sort();
    Ok(links.iter().filter_map(read).collect())
}

fn clean(bytes: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(bytes);
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\0');
    (!text.is_empty()).then(|| text.to_owned())
}
