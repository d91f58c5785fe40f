//! The files that a lock pins, by names that say nothing of where they come from.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use kbuild_store::download::{Checksum, Downloader};
use kbuild_store::{Blob, Graph};

use super::{Lock, Product};

/// Written `sha256:HEX:SIZE` or `blake3:HEX:SIZE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    Download(Checksum),
    Agent(Blob),
}

impl Input {
    pub fn size(self) -> u64 {
        match self {
            Self::Download(checksum) => checksum.size,
            Self::Agent(blob) => blob.size,
        }
    }

    /// Its object, if the store has it.
    pub fn lookup(self, graph: &Graph) -> Result<Option<Blob>> {
        match self {
            Self::Download(checksum) => Downloader::new(graph, true).lookup(checksum),
            Self::Agent(blob) => Ok(graph.store().contains(blob).then_some(blob)),
        }
    }

    /// Takes an object of the store for this input, if that is what it is.
    pub fn adopt(self, graph: &Graph, object: Blob) -> Result<bool> {
        match self {
            Self::Download(checksum) => Downloader::new(graph, true).adopt(checksum, object),
            Self::Agent(blob) => Ok(blob == object && graph.store().contains(blob)),
        }
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Download(Checksum { sha256, size }) => write!(f, "sha256:{sha256}:{size}"),
            Self::Agent(Blob { digest, size }) => write!(f, "blake3:{digest}:{size}"),
        }
    }
}

impl FromStr for Input {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, size) = text.rsplit_once(':').context("it has no size")?;
        let size = size.parse()?;
        Ok(match name.split_once(':') {
            Some(("sha256", hash)) => Self::Download(Checksum {
                sha256: hash.parse()?,
                size,
            }),
            Some(("blake3", hash)) => Self::Agent(Blob {
                digest: hash.parse()?,
                size,
            }),
            _ => bail!("it names no hash"),
        })
    }
}

impl Lock {
    /// All that building `image` takes from outside.
    pub fn inputs_of(&self, image: &str, products: &[Product]) -> Result<Vec<Input>> {
        let packages = self.packages(image)?.iter().map(|p| p.checksum());
        let arch = self.images[image].request.arch;
        let seen = self.seen_by(image);
        let programs = seen.program_checksums(products, arch);
        let locked = self.image(image)?;
        let files = (locked.files.iter()).map(|(&sha256, &size)| Checksum { sha256, size });
        let parts = locked.containers.values().flat_map(|pin| pin.image.parts());
        let others = files.chain(parts.map(|part| part.checksum()));
        let downloads = packages.chain(programs).chain(others).map(Input::Download);
        Ok(downloads.chain([Input::Agent(self.agent(arch)?)]).collect())
    }

    /// Each once, by name.
    pub fn inputs(&self) -> Result<BTreeMap<String, Input>> {
        let mut all = BTreeMap::new();
        for image in self.images.keys() {
            let inputs = self.inputs_of(image, &Product::ALL)?.into_iter();
            all.extend(inputs.map(|input| (input.to_string(), input)));
        }
        for (&arch, agent) in self.agents.iter().filter(|(_, it)| it.sha256.is_some()) {
            let programs = self.program_checksums(&Product::ALL, arch);
            let inputs = (programs.map(Input::Download)).chain([Input::Agent(agent.blob())]);
            all.extend(inputs.map(|input| (input.to_string(), input)));
        }
        Ok(all)
    }
}
