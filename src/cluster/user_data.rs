//! What a pool adds to the user data that kbuild writes.

use kbuild_store::Digest;
use serde::Serialize;

use super::text::{Invalid, choice};

choice! {
    Format, "a format of user data", {
        CloudInit = "cloud-init",
        Ignition = "ignition",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct OwnUserData {
    pub cloud_init: Vec<UserPart>,
    pub ignition: Vec<UserPart>,
    /// In bytes, in place of the platform's.
    pub limit: Option<usize>,
}

impl OwnUserData {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn parts(&self, format: Format) -> &[UserPart] {
        match format {
            Format::CloudInit => &self.cloud_init,
            Format::Ignition => &self.ignition,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UserPart {
    /// As the spec gives it.
    pub path: String,
    pub media_type: &'static str,
    /// With no byte order mark, and Unix line ends.
    pub text: String,
}

/// By its hash, so that a plan tells of a change and prints no file.
impl Serialize for UserPart {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let hash = Digest::of(self.text.as_bytes()).short();
        serializer.collect_str(&format_args!("{} ({hash})", self.path))
    }
}
