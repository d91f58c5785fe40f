//! Where inputs come from, and what an image or user data is made of.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use super::text::{Invalid, checked_text, choice, is_word, one_of};

choice! {
    #[derive(Default)]
    Base, "a base system", {
        #[default]
        DebianTrixie = "debian:trixie",
    }
}

choice! {
    KubernetesSource, "a source of Kubernetes", {
        Release = "release",
        CondaForge = "conda-forge",
    }
}

choice! {
    #[derive(Default)]
    IgnitionVersion, "an Ignition version", {
        V3_0 = "3.0",
        V3_1 = "3.1",
        V3_2 = "3.2",
        #[default]
        V3_3 = "3.3",
        V3_4 = "3.4",
        V3_5 = "3.5",
        V3_6 = "3.6",
    }
}

checked_text! {
    /// An `http://`, `https://` or `file:///` URL with no final slash.
    MirrorUrl, check_mirror
}

checked_text! {
    /// A folder's path, or the URL of a bucket or registry.
    CacheUrl, check_cache
}

fn check_url<'a>(text: &'a str, schemes: &[&str]) -> Result<&'a str, Invalid> {
    let url = text.trim_end_matches('/');
    let rest = schemes.iter().find_map(|scheme| url.strip_prefix(scheme));
    let remedy = match rest {
        None => format!("start it with {}, and go on with a place", one_of(schemes)),
        Some(rest) if url.starts_with("file:") != rest.starts_with('/') => {
            "write three slashes after `file:`, and two after any other scheme".to_owned()
        }
        Some(rest) if rest.contains(|c: char| c.is_whitespace() || c.is_control()) => {
            "take out the white space, or write a space as %20".to_owned()
        }
        Some(_) => return Ok(url),
    };
    // The text is left out, because a URL may hold a password.
    Err(Invalid::new("this is not a usable URL", remedy))
}

fn check_mirror(text: &str) -> Result<&str, Invalid> {
    check_url(text, &["https://", "http://", "file://"])
}

fn check_cache(text: &str) -> Result<&str, Invalid> {
    if text.is_empty() || text.contains(":/") || text.contains(char::is_control) {
        return check_url(text, &["s3://", "gs://", "az://", "oci://"]).map_err(|invalid| {
            Invalid::new(invalid.cause, invalid.remedy + "; or give a folder's path")
        });
    }
    Ok(text)
}

checked_text! {
    /// A suite under `dists/`, or the folder of a flat repository if it ends in `/`.
    Suite, check_suite
}

impl Suite {
    pub fn is_flat(&self) -> bool {
        self.ends_with('/')
    }
}

fn check_suite(text: &str) -> Result<&str, Invalid> {
    if is_word(text, "._-+~:/") && !text.split('/').any(|part| part == "..") {
        return Ok(text);
    }
    let form = "write a name such as \"trixie\", or \"./\" for a flat repository";
    Err(Invalid::not(text, "a suite", form))
}

/// A Debian package. Displays as `name` or `name=version`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Package {
    pub name: String,
    pub version: Option<String>,
}

impl FromStr for Package {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (name, version) = text
            .split_once('=')
            .map_or((text, None), |(name, version)| (name, Some(version)));
        let is_name = name.len() >= 2 && is_word(name, "+-.") && !name.starts_with(['+', '-', '.']);
        let is_version = |version: &str| {
            is_word(version, ".+-~:") && version.starts_with(|c: char| c.is_ascii_digit())
        };
        let remedy = if !is_name || !version.is_none_or(is_version) {
            "write one name, as in \"curl\", or pin a version, as in \"curl=8.14.1-2\"".to_owned()
        } else if name.contains(char::is_uppercase) {
            format!("did you mean {:?}?", name.to_lowercase())
        } else {
            return Ok(Self {
                name: name.to_owned(),
                version: version.map(str::to_owned),
            });
        };
        Err(Invalid::not(text, "a Debian package", remedy))
    }
}

impl fmt::Display for Package {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.version
            .iter()
            .try_for_each(|version| write!(f, "={version}"))
    }
}

checked_text! {
    /// One word of the kernel's command line.
    KernelArg, check_kernel_arg
}

fn check_kernel_arg(text: &str) -> Result<&str, Invalid> {
    let is_printable = text.chars().all(|c| c == ' ' || c.is_ascii_graphic());
    let remedy = if text.is_empty() || !is_printable || text.matches('"').count() % 2 == 1 {
        "use printable ASCII, with double quotes in pairs"
    } else if text
        .split('"')
        .step_by(2)
        .any(|unquoted| unquoted.contains(' '))
    {
        "give each argument as an item of its own"
    } else if matches!(text.split('=').next(), Some("root" | "roothash" | "--")) {
        "leave it out: kbuild tells the kernel where its root is"
    } else {
        return Ok(text);
    };
    Err(Invalid::not(text, "a usable kernel argument", remedy))
}

/// A whole number of mebibytes, and not zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Size(u64);

impl Size {
    pub const DEFAULT_SLOT: Self = Self(2 << 30);
    const UNITS: [(&str, u64); 3] = [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20)];

    pub fn bytes(self) -> u64 {
        self.0
    }
}

impl FromStr for Size {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = |(unit, factor): &(&str, u64)| {
            let count: u64 = text.strip_suffix(unit)?.trim_end().parse().ok()?;
            count
                .checked_mul(*factor)
                .filter(|bytes| (1..=64 << 40).contains(bytes))
        };
        let form = "write a whole number of MiB, GiB or TiB up to 64TiB, as in \"2GiB\"";
        let bytes = Self::UNITS.iter().find_map(parse);
        bytes
            .map(Self)
            .ok_or_else(|| Invalid::not(text, "a size", form))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fitting = Self::UNITS
            .into_iter()
            .find(|(_, factor)| self.0.is_multiple_of(*factor));
        let (unit, factor) = fitting.unwrap_or(("B", 1));
        write!(f, "{}{unit}", self.0 / factor)
    }
}
