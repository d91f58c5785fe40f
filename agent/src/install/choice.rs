//! Which disk a host's `disk` names.

use std::str::FromStr;

use super::drive::Drive;

const FORMS: &str =
    "write \"/dev/nvme0n1\", \"/dev/disk/by-id/NAME\", \"serial=…\", \"wwn=…\" or \"model=…\"";
const WHOLE: &str = "name the whole disk, and not one of its partitions";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Choice {
    /// The kernel's name.
    Device(String),
    ById(String),
    Serial(String),
    Wwn(String),
    Model(String),
}

impl FromStr for Choice {
    /// The remedy.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.len() > 255 || !text.chars().all(|c| matches!(c, ' '..='~')) {
            return Err(FORMS);
        }
        let text = folded(text);
        let before_number = |name: &str| {
            let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
            (stem != name).then(|| stem.to_owned())
        };
        if let Some(name) = text.strip_prefix("/dev/disk/by-id/") {
            return match before_number(name) {
                Some(stem) if stem.ends_with("-part") => Err(WHOLE),
                _ if name.contains('/') || !name.contains('-') => Err(FORMS),
                _ => Ok(Self::ById(name.into())),
            };
        }
        if let Some((key, value)) = text.split_once('=') {
            return match (key.trim_matches('_'), value.trim_matches('_')) {
                (_, "") => Err(FORMS),
                ("serial", value) => Ok(Self::Serial(value.into())),
                ("model", value) => Ok(Self::Model(value.into())),
                ("wwn", value) => Ok(Self::Wwn(bare_wwn(value))),
                _ => Err(FORMS),
            };
        }
        let name = text.strip_prefix("/dev/").unwrap_or(&text);
        let is_among = |kinds: &[&str]| kinds.iter().any(|kind| name.starts_with(kind));
        let (has_letters, has_numbers) = (
            is_among(&["sd", "vd", "xvd"]),
            is_among(&["nvme", "mmcblk"]),
        );
        let is_device = name != text || has_letters || has_numbers;
        if !is_device || name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric()) {
            return Err(FORMS);
        }
        match before_number(name) {
            Some(stem) if has_letters || (has_numbers && stem.ends_with('p')) => Err(WHOLE),
            _ => Ok(Self::Device(name.into())),
        }
    }
}

impl Choice {
    /// Whether no other disk can turn out to fit.
    pub(super) fn is_unique(&self) -> bool {
        matches!(self, Self::ById(_) | Self::Serial(_) | Self::Wwn(_))
    }

    pub(super) fn matches(&self, drive: &Drive) -> bool {
        let (serial, wwn) = (folded(&drive.serial), bare_wwn(&folded(&drive.wwn)));
        match self {
            Self::Device(name) => drive.name == *name,
            Self::Serial(wanted) => serial == *wanted,
            Self::Wwn(wanted) => !wwn.is_empty() && wwn == *wanted,
            Self::Model(wanted) => folded(&drive.model) == *wanted,
            // No udev runs here. Its names are a bus, and then the WWN, or end with the serial number.
            Self::ById(name) => {
                let (bus, rest) = name.split_once('-').unwrap_or_default();
                let (number, rest) = match bus {
                    "scsi" => (rest.get(1..).unwrap_or_default(), rest),
                    "usb" => (rest, rest.rsplit_once('-').map_or(rest, |(it, _lun)| it)),
                    _ => (rest, rest),
                };
                let ends = |tail: &str| rest == tail || rest.ends_with(&format!("_{tail}"));
                let in_namespace = format!("{serial}_{}", drive.namespace);
                (!wwn.is_empty() && bare_wwn(number) == wwn)
                    || (!serial.is_empty() && (ends(&serial) || ends(&in_namespace)))
            }
        }
    }
}

/// In lower case, and with `_` between words, as udev writes them.
fn folded(text: &str) -> String {
    let words = text.split([' ', '_']).filter(|word| !word.is_empty());
    Vec::from_iter(words).join("_").to_ascii_lowercase()
}

fn bare_wwn(text: &str) -> String {
    let mut kinds = ["0x", "naa.", "eui."].iter();
    let bare = kinds.find_map(|kind| text.strip_prefix(kind));
    bare.unwrap_or(text).replace(':', "")
}
