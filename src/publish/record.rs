//! `kbuild.published`: the ID that each image has been given on each platform.

use std::path::Path;

use anyhow::Result;
use kbuild_store::Digest;
use serde::{Deserialize, Serialize};

use crate::cluster::{Image, Site, Target};
use crate::committed::{Committed, Versioned};

pub const NAME: &str = "kbuild.published";
const VERSION: u32 = 1;
const FILE: Committed = Committed {
    name: NAME,
    versions: 1..=VERSION,
    header: "# Written by kbuild. Commit it, and change it with `kbuild images --publish`.",
    restore: "restore it from version control, or delete it and run `kbuild images --publish`",
    refresh: "kbuild images --publish",
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    version: u32,
    /// By target and name, and then oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    images: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    /// As text, so that a platform which a later kbuild knows is kept.
    pub target: String,
    /// The [`Site::scope`] under which `id` holds.
    pub scope: String,
    pub name: String,
    pub id: String,
    /// The image's ID before any signing.
    pub hash: Digest,
    pub size: u64,
    /// The key of the step that builds it.
    pub inputs: Digest,
    /// What its nodes report.
    pub root_hash: String,
    /// The digest of its Secure Boot certificate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certificate: Option<Digest>,
    /// The signed disk's ID, by which the platform knows it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signed: Option<Digest>,
    /// The user made it, so kbuild neither checks nor deletes it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub manual: bool,
}

/// Which disk is meant, in a way that needs no signing key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edition {
    pub hash: Digest,
    pub certificate: Option<Digest>,
}

impl Edition {
    /// `hash` is the image's ID before any signing.
    pub fn of(image: &Image, hash: Digest) -> Self {
        Self {
            hash,
            certificate: (image.secure_boot.as_ref()).map(|it| Digest::of(it.der())),
        }
    }
}

impl Entry {
    pub fn edition(&self) -> Edition {
        Edition {
            hash: self.hash,
            certificate: self.certificate,
        }
    }

    pub fn is_at(&self, target: &Target, site: &Site) -> bool {
        self.target == target.to_string() && self.scope == site.scope()
    }

    fn series(&self) -> (&str, &str, &str) {
        (&self.target, &self.scope, &self.name)
    }
}

impl Default for Record {
    fn default() -> Self {
        Self {
            version: VERSION,
            images: Vec::new(),
        }
    }
}

impl Versioned for Record {
    fn version(&self) -> u32 {
        self.version
    }
}

impl Record {
    /// An empty one, if the file is not there.
    pub fn read(dir: &Path) -> Result<Self> {
        FILE.read(dir)
    }

    /// Gives the new record. See [`Committed::update`].
    pub fn update(dir: &Path, change: impl FnOnce(&mut Self)) -> Result<Self> {
        FILE.update(dir, |record: &mut Self| {
            change(record);
            Ok(record.clone())
        })
    }

    pub fn entries(&self) -> &[Entry] {
        &self.images
    }

    /// Images that differ only in name are one image.
    pub fn find(&self, target: &Target, site: &Site, edition: Edition) -> Option<&Entry> {
        (self.images.iter().rev()).find(|it| it.edition() == edition && it.is_at(target, site))
    }

    /// Makes it the latest of its name and target.
    pub fn add(&mut self, entry: Entry) {
        let is_same = |it: &Entry| {
            (&it.target, &it.scope, it.edition()) == (&entry.target, &entry.scope, entry.edition())
        };
        self.images
            .retain(|it| !is_same(it) || it.name != entry.name);
        for twin in self.images.iter_mut().filter(|it| is_same(it)) {
            (twin.id, twin.manual) = (entry.id.clone(), entry.manual);
        }
        self.images.push(entry);
        self.images.sort_by(|a, b| a.series().cmp(&b.series()));
    }

    pub fn forget(&mut self, is_gone: impl Fn(&Entry) -> bool) {
        self.images.retain(|entry| !is_gone(entry));
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Released records look like this, so it must stay readable.
    const SAMPLE: &str = r#"# Written by kbuild. Commit it, and change it with `kbuild images --publish`.
version = 1

[[images]]
target = "aws/eu-west-1"
scope = "demo"
name = "node"
id = "ami-1"
hash = "1111111111111111111111111111111111111111111111111111111111111111"
size = 7
inputs = "2222222222222222222222222222222222222222222222222222222222222222"
root_hash = "33"
certificate = "4444444444444444444444444444444444444444444444444444444444444444"
signed = "5555555555555555555555555555555555555555555555555555555555555555"

[[images]]
target = "hetzner"
scope = "demo"
name = "node"
id = "42"
hash = "1111111111111111111111111111111111111111111111111111111111111111"
size = 7
inputs = "2222222222222222222222222222222222222222222222222222222222222222"
root_hash = "33"
manual = true
"#;

    /// The image `name` in its version `number`.
    pub fn entry(name: &str, number: u8) -> Entry {
        Entry {
            target: "aws/eu-west-1".into(),
            scope: "demo".into(),
            name: name.into(),
            id: format!("ami-{number}"),
            hash: Digest::of(&[number]),
            size: 1,
            inputs: Digest::of(&[number, 0]),
            root_hash: format!("root-{number}"),
            certificate: None,
            signed: None,
            manual: false,
        }
    }

    #[test]
    fn a_record_is_written_back_the_same_however_it_was_saved() {
        let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
        for text in [SAMPLE, &windows] {
            let record: Record = FILE.parse(text.as_bytes()).unwrap();
            assert_eq!(FILE.render(&record).unwrap(), SAMPLE);
        }
    }

    #[test]
    fn a_bad_record_is_refused_with_its_line_and_cause() {
        for (old, new, expected) in [
            ("size = 7", "=======", "published:10: a merge conflict"),
            ("version = 1", "version = 2\nnew = 1", "upgrade kbuild"),
            ("manual", "manuel", "published:25: unknown field"),
        ] {
            let text = SAMPLE.replace(old, new);
            let error = FILE.parse::<Record>(text.as_bytes()).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }

    #[test]
    fn an_image_that_comes_back_is_the_latest_again() {
        let mut record = Record::default();
        for (name, number) in [("b", 1), ("b", 2), ("a", 3), ("b", 1), ("b", 1)] {
            record.add(entry(name, number));
        }
        let expected = [entry("a", 3), entry("b", 2), entry("b", 1)];
        assert_eq!(record.entries(), expected);
    }

    #[test]
    fn an_image_that_is_uploaded_anew_has_the_new_id_under_every_name() {
        let mut record = Record::default();
        record.add(entry("b", 1));
        record.add(Entry {
            id: "ami-new".into(),
            ..entry("a", 1)
        });
        let ids = Vec::from_iter(record.entries().iter().map(|it| &it.id));
        assert_eq!(ids, ["ami-new", "ami-new"]);
    }

    #[test]
    fn runs_that_write_at_once_lose_nothing() {
        let dir = tempfile::tempdir().unwrap();
        std::thread::scope(|scope| {
            for number in 0..8 {
                let dir = dir.path();
                scope.spawn(move || Record::update(dir, |it| it.add(entry("a", number))).unwrap());
            }
        });
        assert_eq!(Record::read(dir.path()).unwrap().entries().len(), 8);
    }
}
