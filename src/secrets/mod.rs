//! A cluster's keys and tokens, age-encrypted in a folder that is fit to commit.
//!
//! ```text
//! index.toml       the cluster, the recipients, and which secrets cannot be made again
//! KIND/NAME.toml   one secret: for each generation a version, a public half and a sealed value
//! ```
//!
//! [`Secrets`] is what anybody can read; changing or opening a value takes an [`Editor`].
//!
//! A value and its public half share a file, each file is replaced atomically, and each says whom
//! it is sealed to. So a run can stop between any two writes, and the next one finishes its work.
//! Runs take turns by a lock on the folder.

mod editor;
mod format;
mod key_file;
mod keys;
mod preview;
mod records;
mod secret;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::{atomic, map_in_order};

pub use editor::{Access, Editor, NewSecret};
pub use format::{Entry, Generation};
pub use key_file::KeyFile;
pub use secret::{Name, Secret, Version, random};

use crate::cluster::Recipient;
use crate::document;
use format::{Index, RESTORE};
use keys::Recipients;

/// The folder's name beside a spec.
pub const FOLDER: &str = "kbuild.secrets";
/// For a folder of which [`Secrets::is_sealed_to`] is false.
pub const REENCRYPT: &str =
    "not all secrets are encrypted to secrets.recipients yet; run `kbuild secret reencrypt`";
const INDEX: &str = "index.toml";

/// The folder as it was at one moment.
pub struct Secrets {
    dir: PathBuf,
    /// Absent for a new cluster.
    index: Option<Index>,
    entries: BTreeMap<Name, Entry>,
}

impl Secrets {
    /// Needs no key and writes nothing. A folder that is absent or empty is a new cluster's.
    pub fn read(dir: &Path, cluster: &str) -> Result<Self> {
        // With the dot, a pipe in its place is refused and not waited on.
        match File::open(dir.join(".")).and_then(|lock| lock.lock_shared().map(|()| lock)) {
            Ok(_lock) => Self::load(dir, cluster, &Listing::of(dir)?),
            Err(error) if error.kind() == io::ErrorKind::NotFound && !dir.is_symlink() => {
                Ok(Self::empty(dir))
            }
            Err(error) => Err(error).with_context(|| format!("cannot read {}", dir.display())),
        }
    }

    /// A new cluster's.
    pub fn empty(dir: &Path) -> Self {
        Self {
            dir: dir.to_owned(),
            index: None,
            entries: BTreeMap::new(),
        }
    }

    fn load(dir: &Path, cluster: &str, listing: &Listing) -> Result<Self> {
        let mut secrets = Self::empty(dir);
        let index_path = dir.join(INDEX);
        let Some(index) = read_file(&index_path, format::parse::<Index>)? else {
            ensure!(!listing.has_folders, missing(&index_path));
            return Ok(secrets);
        };
        ensure!(
            index.cluster == cluster,
            "{} holds the secrets of cluster {:?}, not {cluster:?}; give each cluster's spec a \
             folder of its own, or if this one was renamed, change `cluster` in {}",
            dir.display(),
            index.cluster,
            index_path.display()
        );
        let entries = map_in_order(&listing.names, |name| {
            let path = secrets.path(name);
            let entry = read_file(&path, Entry::parse)?.with_context(|| missing(&path))?;
            anyhow::Ok((name.clone(), entry))
        })?;
        secrets.entries.extend(entries);
        for name in &index.irreplaceable {
            secrets.require(name)?;
        }
        secrets.index = Some(index);
        Ok(secrets)
    }

    /// Whose they are, unless the folder is new.
    pub fn cluster(&self) -> Option<&str> {
        Some(&self.index.as_ref()?.cluster)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn get(&self, name: &Name) -> Option<&Entry> {
        self.entries.get(name)
    }

    /// The values that users have set, by the names that they gave.
    pub fn of_users(&self) -> impl Iterator<Item = (&str, &Version)> {
        let entries = self.entries.iter();
        entries.filter_map(|(name, entry)| Some((name.for_user()?, &entry.current().version)))
    }

    /// A secret whose absence means that the folder has been damaged.
    pub fn require(&self, name: &Name) -> Result<&Entry> {
        self.get(name).with_context(|| missing(&self.path(name)))
    }

    pub fn path(&self, name: &Name) -> PathBuf {
        self.dir.join(format!("{name}.toml"))
    }

    /// Whether everything is sealed to exactly the `listed` recipients, or with none listed, to
    /// the remembered ones.
    pub fn is_sealed_to(&self, listed: &[Recipient]) -> Result<bool> {
        let (Some(index), Some(recipients)) = (&self.index, self.recipients(listed)?) else {
            return Ok(true);
        };
        let fingerprint = recipients.fingerprint();
        let mut entries = self.entries.values();
        Ok(index.recipients == *recipients.texts()
            && entries.all(|entry| entry.sealed_to == fingerprint))
    }

    fn recipients(&self, listed: &[Recipient]) -> Result<Option<Recipients>> {
        match (listed, &self.index) {
            ([], None) => Ok(None),
            ([], Some(index)) => Recipients::parse(&index.recipients)
                .map(Some)
                .with_context(|| format!("cannot use {}", self.dir.join(INDEX).display())),
            _ => Recipients::parse(listed)
                .map(Some)
                .context("cannot use secrets.recipients"),
        }
    }
}

fn missing(path: &Path) -> String {
    format!(
        "{} is missing, and kbuild will not make another in its place; {RESTORE}",
        path.display()
    )
}

/// What is in the folder. Files that are not named like secrets are left alone.
#[derive(Default)]
struct Listing {
    names: Vec<Name>,
    has_folders: bool,
    /// Writes that a killed run did not finish.
    leftovers: Vec<PathBuf>,
}

impl Listing {
    fn of(dir: &Path) -> Result<Self> {
        let mut listing = Self::default();
        let mut pending = vec![(dir.to_owned(), String::new())];
        while let Some((dir, prefix)) = pending.pop() {
            for child in fs_err::read_dir(dir)? {
                let child = child?;
                let file_name = child.file_name().to_string_lossy().into_owned();
                let kind = child.file_type()?;
                if file_name.starts_with(atomic::UNFINISHED) {
                    listing.leftovers.push(child.path());
                } else if file_name.starts_with('.') {
                    continue;
                } else if kind.is_dir() {
                    listing.has_folders = true;
                    pending.push((child.path(), format!("{prefix}{file_name}/")));
                } else if kind.is_symlink() && child.path().is_dir() {
                    let path = child.path();
                    bail!("{} is a link; move the folder itself here", path.display());
                } else if let Some(stem) = file_name.strip_suffix(".toml") {
                    listing
                        .names
                        .extend(format!("{prefix}{stem}").parse::<Name>());
                }
            }
        }
        Ok(listing)
    }
}

fn read_file<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    const MOST_BYTES: u64 = 16 << 20;
    let parsed = match document::read_regular(path, MOST_BYTES).and_then(document::text) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(error) => Err(error.into()),
        Ok(text) => parse(&text).map(Some),
    };
    parsed.with_context(|| format!("cannot use {}", path.display()))
}
