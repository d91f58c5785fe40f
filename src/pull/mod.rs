//! kbuild's side of pull mode. The stored formats and the nodes' side are in [`kbuild_agent::pull`].

pub mod key_way;
pub mod keys;
mod moves;
mod pen;
pub mod policy;
mod secret_store;
mod settings;
mod shelf;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use kbuild_cache::bucket::{self, Bucket, Location, Options};

pub use moves::{Move, named_releases, way_back};
pub use pen::Pen;
pub use secret_store::write_secret;
pub use settings::settings;
pub use shelf::{Depth, Shelf};

use crate::cluster::Pull;

/// With this user's credentials, at the endpoint that the nodes use. Contacts nothing yet.
pub fn open_bucket(pull: &Pull, spec_dir: &Path) -> Result<Arc<dyn Bucket>> {
    let options = Options {
        endpoint: pull.endpoint.as_ref().map(ToString::to_string),
        region: pull.region.as_ref().map(ToString::to_string),
        ..Options::from_environment()
    };
    let location = match &pull.trial_folder {
        Some(folder) => Ok(Location::Folder(folder.clone())),
        None => Location::parse(&pull.url, spec_dir),
    };
    (location.and_then(|location| bucket::open(&location, &options)))
        .context("cannot use the store of pull mode")
}
