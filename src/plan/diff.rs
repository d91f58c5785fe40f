//! Unified diffs of files whose text may be shown.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kbuild_store::Digest;
use similar::TextDiff;

use crate::cluster::holds_private_key;

pub(super) const SIZE_LIMIT: usize = 256 << 10;
/// Past this, a diff is still right, but no longer the shortest.
const PATIENCE: Duration = Duration::from_secs(1);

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
            let [from, to] = sides.map(|text| text.map_or("/dev/null", |_| path));
            let diff = TextDiff::configure()
                .timeout(PATIENCE)
                .diff_lines(old.unwrap_or(""), new.unwrap_or(""));
            Some(diff.unified_diff().header(from, to).to_string().into())
        };
        let known = self.known.entry((path.to_owned(), key));
        known.or_insert_with(make).clone()
    }
}
