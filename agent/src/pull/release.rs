//! All that a pool's nodes need for one generation, by hash.

use anyhow::Result;
use kbuild_store::{Blob, Digest};
use serde::{Deserialize, Serialize};

use super::{Image, signed};
use crate::config::SecretRef;
use crate::{Origin, versioned};

/// Named by the hash of its bytes. Readers ignore keys that they do not know.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    /// The pool's layer.
    pub config: Digest,
    /// The layer that joins a node to the cluster. It stands where a listed host's own does.
    pub host_config: Option<Digest>,
    pub secrets: Vec<SealedSecret>,
    /// What the layers link to, for machines whose image lacks it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub programs: Vec<Program>,
    /// For a pool that takes images in place. An agent that is too old applies the layers alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<Image>,
    /// JSON from which a later plan tells causes. Nodes do not fetch it.
    pub inputs: Option<Digest>,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SealedSecret {
    pub secret: SecretRef,
    /// What [`super::PoolKey::seal`] gave.
    pub object: Digest,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// Its name in [`super::PROGRAMS_DIR`].
    pub file: String,
    pub object: Blob,
}

impl Release {
    pub const MAX_BYTES: u64 = 16 << 20;

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        signed::with_version("the release", self, Self::MAX_BYTES)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        versioned::parse("the release", bytes, signed::VERSION)
    }

    pub fn layers(&self) -> (Digest, Option<Digest>) {
        (self.config, self.host_config)
    }

    /// Every object that must be in the store while a pointer names this release.
    pub fn objects(&self) -> impl Iterator<Item = Digest> {
        (self.small_objects()).chain(self.large_objects().map(|it| it.digest))
    }

    /// The programs and the image.
    pub fn large_objects(&self) -> impl Iterator<Item = Blob> {
        let programs = self.programs.iter().map(|it| it.object);
        programs.chain(self.image.iter().flat_map(Image::objects))
    }

    /// All the others.
    pub fn small_objects(&self) -> impl Iterator<Item = Digest> {
        let named = [Some(self.config), self.host_config, self.inputs];
        (named.into_iter().flatten()).chain(self.secrets.iter().map(|sealed| sealed.object))
    }
}
