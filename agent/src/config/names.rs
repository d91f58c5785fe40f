//! Paths, modes and owners as a manifest writes them. Each has one spelling.

use std::borrow::Borrow;
use std::fmt;

use anyhow::{Error, Result, ensure};
use serde::{Deserialize, Serialize};

/// The names of the agent's own temporary files start so.
pub const RESERVED_PREFIX: &str = ".kbuild-";

/// An absolute path with no `.`, `..`, empty name or control character.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct NodePath(String);

impl NodePath {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(super) fn parents(&self) -> impl Iterator<Item = &str> {
        let slashes = self.0.match_indices('/').skip(1);
        slashes.filter_map(|(at, _)| self.0.get(..at))
    }
}

impl TryFrom<String> for NodePath {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        ensure!(text.len() < 4096, "a path is at most 4095 bytes long");
        ensure!(text.starts_with('/'), "path {text:?} must start with /");
        for name in text.split('/').skip(1) {
            ensure!(
                !matches!(name, "" | "." | "..") && !name.contains(char::is_control),
                "path {text:?} must have no `.`, `..`, empty name or control character"
            );
            ensure!(name.len() < 256, "path {text:?} has a name over 255 bytes");
            ensure!(
                !name.starts_with(RESERVED_PREFIX),
                "path {text:?}: names that start with {RESERVED_PREFIX} are the agent's own"
            );
        }
        Ok(Self(text))
    }
}

impl Borrow<str> for NodePath {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for NodePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Permission bits with setuid, setgid and sticky, written as four octal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mode(u16);

impl Mode {
    /// Drops the bits that give a file's type.
    pub const fn from_bits(bits: u32) -> Self {
        Self((bits & 0o7777) as u16)
    }

    pub fn bits(self) -> u32 {
        self.0.into()
    }
}

impl TryFrom<String> for Mode {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let is_octal = text.len() == 4 && text.bytes().all(|b| matches!(b, b'0'..=b'7'));
        ensure!(is_octal, "mode {text:?} must be four octal digits");
        Ok(Self(u16::from_str_radix(&text, 8)?))
    }
}

impl From<Mode> for String {
    fn from(mode: Mode) -> Self {
        mode.to_string()
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04o}", self.0)
    }
}

/// A user or a group, by name or by number. The default is `root`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Account(String);

impl Account {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_root(&self) -> bool {
        self.0 == "root"
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl Default for Account {
    fn default() -> Self {
        Self("root".into())
    }
}

impl TryFrom<String> for Account {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let is_allowed = |b: u8| b.is_ascii_alphanumeric() || b"_-.$@".contains(&b);
        ensure!(
            (1..=32).contains(&text.len()) && text.bytes().all(is_allowed),
            "{text:?} is not the name of a user or group"
        );
        Ok(Self(text))
    }
}

/// A systemd unit's whole name, such as `kubelet.service`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct UnitName(String);

impl UnitName {
    pub(crate) fn is_template(&self) -> bool {
        self.0.contains("@.")
    }

    /// `getty@.service`, for `getty@tty1.service`.
    pub(crate) fn template(&self) -> Option<Self> {
        let ((stem, _), (_, kind)) = self.0.split_once('@').zip(self.0.rsplit_once('.'))?;
        (!self.is_template()).then(|| Self(format!("{stem}@.{kind}")))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for UnitName {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        const KINDS: &str =
            "service socket timer target path mount automount swap slice scope device";
        let is_allowed = |b: u8| b.is_ascii_alphanumeric() || b":-_.\\@".contains(&b);
        let is_typed = (text.rsplit_once('.'))
            .is_some_and(|(stem, kind)| !stem.is_empty() && KINDS.split(' ').any(|k| k == kind));
        ensure!(
            is_typed && text.len() < 256 && text.bytes().all(is_allowed),
            "{text:?} is not the name of a unit, such as \"app.service\""
        );
        Ok(Self(text))
    }
}

impl fmt::Display for UnitName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// One value of a secret. A version's value never changes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecretRef {
    pub name: String,
    pub version: String,
}

impl fmt::Display for SecretRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.version)
    }
}

macro_rules! parsed_like_a_string {
    ($($name:ty),*) => {$(
        impl std::str::FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                text.to_owned().try_into()
            }
        }
    )*};
}

parsed_like_a_string!(NodePath, Account, UnitName);
