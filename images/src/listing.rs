//! What an image holds, kept beside it so that two images can be compared without opening either.
//!
//! A listing is an object of zstd-compressed JSON. The store's file `ID.listing` names that object.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Context, Result, ensure};
use kbuild_store::{Blob, Digest, Error, Store};
use serde::{Deserialize, Serialize};

use crate::tree::{Kind, Tree};

const VERSION: u32 = 1;
const SUFFIX: &str = ".listing";
const ZSTD_LEVEL: i32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    /// Each package's version, by name.
    pub packages: BTreeMap<String, String>,
    /// What else the disk depends on, such as `kernel_args`.
    pub settings: BTreeMap<String, String>,
    pub files: BTreeMap<String, File>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct File {
    pub holds: Holds,
    pub mode: u16,
    pub owner: (u32, u32),
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub xattrs: BTreeMap<String, Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Holds {
    Directory,
    Content(Digest),
    Link(String),
}

/// What `ID.listing` holds.
#[derive(Serialize, Deserialize)]
struct Pointer {
    version: u32,
    listing: Blob,
}

impl Listing {
    pub(crate) fn files_of(tree: &Tree) -> BTreeMap<String, File> {
        let files = tree.iter().map(|(path, node)| {
            let holds = match &node.kind {
                Kind::Directory => Holds::Directory,
                Kind::File(content) => Holds::Content(content.digest()),
                Kind::Symlink(target) => Holds::Link(target.clone()),
            };
            let file = File {
                holds,
                mode: node.mode,
                owner: (node.uid, node.gid),
                xattrs: node.xattrs.clone(),
            };
            (path.to_owned(), file)
        });
        files.collect()
    }

    pub(crate) fn put(&self, store: &Store) -> Result<Blob> {
        Ok(store.put(&zstd::bulk::compress(
            &serde_json::to_vec(self)?,
            ZSTD_LEVEL,
        )?)?)
    }

    /// The listing of the image `id`, which was built with this store.
    pub fn read(store: &Store, id: Digest) -> Result<Self> {
        let lost = || format!("the store has lost the listing of image {id}; build it again");
        let pointer =
            std::fs::read(store.file_path(&format!("{id}{SUFFIX}"))).with_context(lost)?;
        let Pointer { version, listing } = serde_json::from_slice(&pointer).with_context(lost)?;
        ensure!(
            version == VERSION,
            "a newer kbuild built image {id}; upgrade kbuild"
        );
        let json = zstd::decode_all(&store.read(listing).with_context(lost)?[..])?;
        Ok(serde_json::from_slice(&json)?)
    }
}

/// Makes `listing` findable by its image's ID.
pub(crate) fn register(store: &Store, id: Digest, listing: Blob) -> Result<()> {
    let name = format!("{id}{SUFFIX}");
    let pointer = serde_json::to_vec(&Pointer {
        version: VERSION,
        listing,
    })?;
    if !std::fs::read(store.file_path(&name)).is_ok_and(|found| found == pointer) {
        store.make_file(&name, |mut file, path| {
            file.write_all(&pointer).map_err(Error::at(path))
        })?;
    }
    Ok(())
}

/// The IDs of the store's images that start with `prefix`.
pub fn image_ids(store: &Store, prefix: &str) -> Result<Vec<Digest>> {
    let names = store.file_names(prefix)?;
    let ids = names
        .iter()
        .filter_map(|name| name.strip_suffix(SUFFIX)?.parse().ok());
    Ok(ids.collect())
}
