//! From an image's index or manifest to the blobs that one architecture needs.

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::download::{Checksum, Sha256};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Arch;

pub(super) const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub(super) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
/// The kinds of index and manifest that are read.
pub const MEDIA_TYPES: [&str; 4] = [
    INDEX,
    MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];
/// For an index, a manifest or a config.
pub const MAX_JSON: u64 = 4 << 20;
/// Of all of an image's blobs.
pub(super) const MAX_BYTES: u64 = 64 << 30;
const DEEPEST_INDEX: usize = 4;

/// One blob of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Part {
    pub sha256: Sha256,
    pub size: u64,
}

/// Registries keep these two apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Manifest,
    Blob,
}

/// All of an image for one architecture.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Contents {
    /// The root's.
    pub media_type: String,
    /// The index or manifest whose hash is the image's digest.
    pub root: Part,
    /// Those below the root, down to the architecture's own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub manifests: Vec<Part>,
    /// The config, and then the layers.
    pub blobs: Vec<Part>,
}

impl Part {
    pub fn of(bytes: &[u8]) -> Self {
        Self {
            sha256: Sha256::of(bytes),
            size: bytes.len() as u64,
        }
    }

    pub fn checksum(self) -> Checksum {
        let Self { sha256, size } = self;
        Checksum { sha256, size }
    }

    pub(super) fn descriptor(self, media_type: &str) -> Value {
        let digest = format!("sha256:{}", self.sha256);
        json!({ "digest": digest, "mediaType": media_type, "size": self.size })
    }

    pub(super) fn named_by(descriptor: &Value) -> Result<Self> {
        let digest = descriptor["digest"].as_str();
        let hash = digest.and_then(|digest| digest.strip_prefix("sha256:")?.parse().ok());
        let (sha256, size) = (hash.zip(descriptor["size"].as_u64()))
            .context("its manifest names a blob with no SHA-256 or no size")?;
        Ok(Self { sha256, size })
    }
}

impl Contents {
    /// Reads down from `root`. `get` gives a small part's bytes, which it has verified.
    pub fn read(
        root: &[u8],
        arch: Arch,
        get: impl Fn(Part, Role) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let get = |part: Part, role| {
            ensure!(
                part.size <= MAX_JSON,
                "its manifest or config is over 4 MiB"
            );
            parse(&get(part, role)?)
        };
        let mut document = parse(root)?;
        let is_index = document["manifests"].is_array();
        let implied = if is_index { INDEX } else { MANIFEST };
        let media_type = document["mediaType"].as_str().unwrap_or(implied).to_owned();
        let mut manifests = Vec::new();
        while let Some(entries) = document["manifests"].as_array() {
            ensure!(manifests.len() < DEEPEST_INDEX, "its indexes nest too deep");
            let part = Part::named_by(for_arch(&Vec::from_iter(entries), arch)?)?;
            document = get(part, Role::Manifest)?;
            manifests.push(part);
        }
        let Some(layers) = document["layers"].as_array() else {
            bail!("it is not an OCI or Docker schema 2 image; push it again with a current tool");
        };
        let descriptors = [&document["config"]].into_iter().chain(layers);
        let blobs: Vec<_> = descriptors.map(Part::named_by).collect::<Result<_>>()?;
        let total = (blobs.iter().map(|blob| blob.size)).fold(0, u64::saturating_add);
        ensure!(
            total <= MAX_BYTES,
            "its layers are over the limit of 64 GiB"
        );
        let config = get(blobs[0], Role::Blob)?;
        ensure!(
            config["os"].is_string(),
            "it is an artifact of another kind, not a container image"
        );
        for_arch(&[&json!({ "platform": config })], arch)?;
        Ok(Self {
            media_type,
            root: Part::of(root),
            manifests,
            blobs,
        })
    }

    pub fn parts_by_role(&self) -> impl Iterator<Item = (Part, Role)> {
        let manifests = [&self.root].into_iter().chain(&self.manifests);
        (manifests.map(|part| (*part, Role::Manifest)))
            .chain(self.blobs.iter().map(|part| (*part, Role::Blob)))
    }

    pub fn parts(&self) -> impl Iterator<Item = Part> {
        self.parts_by_role().map(|(part, _)| part)
    }
}

pub(super) fn parse(bytes: &[u8]) -> Result<Value> {
    serde_json::from_slice(bytes).context("its index, manifest or config is not JSON")
}

/// The descriptor for every processor of `arch`, or else one that names no platform.
pub(super) fn for_arch<'a>(entries: &[&'a Value], arch: Arch) -> Result<&'a Value> {
    let platform = |entry: &Value| {
        let words = ["os", "architecture", "variant"].map(|key| entry["platform"][key].as_str());
        let words = words.into_iter().flatten().filter(|word| !word.is_empty());
        Vec::from_iter(words).join("/")
    };
    let oldest = match arch {
        Arch::Amd64 => "v1",
        Arch::Arm64 => "v8",
    };
    let wanted = format!("linux/{arch}");
    let fitting = [wanted.clone(), format!("{wanted}/{oldest}"), String::new()];
    let find = |name: &String| entries.iter().find(|entry| platform(entry) == *name);
    fitting.iter().find_map(find).copied().with_context(|| {
        let offered = Vec::from_iter(entries.iter().take(24).map(|entry| platform(entry)));
        format!("it is for {offered:?}, and not for {wanted}; name an image that is")
    })
}
