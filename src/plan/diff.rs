//! Unified diffs of files whose text may be shown.

use std::collections::HashMap;
use std::sync::Arc;

use kbuild_store::Digest;

use crate::cluster::holds_private_key;
use crate::diff::unified;

pub(super) const SIZE_LIMIT: usize = 256 << 10;

/// A path, and the hashes of its old and new text.
type Edit = (String, [Option<Digest>; 2]);

/// Remembers each diff, since most hosts of a pool share it.
#[derive(Default)]
pub(super) struct Differ {
    known: HashMap<Edit, Option<Arc<str>>>,
}

impl Differ {
    /// `None` stands for no file. Keys and certificates get no diff: their cause says more.
    pub fn diff(&mut self, path: &str, old: Option<&str>, new: Option<&str>) -> Option<Arc<str>> {
        let sides = [old, new];
        let key = sides.map(|text| text.map(|text| Digest::of(text.as_bytes())));
        let make = || {
            let is_unfit = |text: &&str| {
                text.len() > SIZE_LIMIT
                    || text.contains('\0')
                    || text.starts_with("-----BEGIN ")
                    || holds_private_key(text)
            };
            if old.unwrap_or("") == new.unwrap_or("") || sides.iter().flatten().any(is_unfit) {
                return None;
            }
            let [from, to] = sides.map(|text| text.map_or(("/dev/null", ""), |text| (path, text)));
            Some(unified(from, to).into())
        };
        let known = self.known.entry((path.to_owned(), key));
        known.or_insert_with(make).clone()
    }
}
