//! Real Puppet on a pool's hosts.
//!
//! [`archive`] packs the user's folder with what [`levels`] generates, and [`service`] is the unit and
//! the checks that apply it. The agent knows nothing of Puppet.

pub mod archive;
pub mod levels;
pub mod service;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::cluster::{Cluster, Pool, Span};

pub const LONGEST_RUN: Span = Span::minutes(55);

/// By path within the folder.
pub type Members = BTreeMap<String, Member>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Member {
    pub bytes: Arc<[u8]>,
    pub is_executable: bool,
}

/// `[pools.NAME.puppet]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Puppet {
    /// As written.
    pub source: PathBuf,
    /// Holds none of [`levels::reserved`].
    pub files: Members,
    pub classes: Vec<String>,
    pub variables: Map<String, Value>,
    /// Each value is one line.
    pub facts: BTreeMap<String, String>,
    pub timeout: Span,
    pub drain: bool,
    /// Packed on first use, since most commands never need it, and then once for all hosts.
    #[serde(skip)]
    pub packed: OnceLock<Arc<Packed>>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Packed {
    pub tarball: Arc<[u8]>,
    /// The start of the tarball's SHA-256, which a host can check with its own tools.
    pub id: String,
    /// A short hash of each member, by what a plan calls it.
    pub parts: BTreeMap<String, String>,
}

impl Puppet {
    /// `pool` is the one that it belongs to.
    pub fn pack(&self, cluster: &Cluster, pool: &Pool) -> Result<&Packed> {
        if let Some(packed) = self.packed.get() {
            return Ok(packed);
        }
        let generated = levels::generate(cluster, pool, self)?;
        let own = (self.files.iter())
            .map(|(path, member)| (self.source.join(path).display().to_string(), member));
        let others = (generated.iter()).map(|(path, member)| (format!("generated {path}"), member));
        let parts = own.chain(others).map(|(name, it)| (name, it.brief()));
        let parts = parts.collect();
        let mut members = self.files.clone();
        members.extend(generated);
        let tarball = archive::pack(&members)?;
        let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &tarball);
        let packed = Packed {
            id: hex::encode(&hash.as_ref()[..8]),
            tarball: tarball.into(),
            parts,
        };
        Ok(self.packed.get_or_init(|| Arc::new(packed)))
    }
}

impl Member {
    fn brief(&self) -> String {
        let mode = if self.is_executable { " +x" } else { "" };
        format!("{}{mode}", kbuild_store::Digest::of(&self.bytes).short())
    }
}
