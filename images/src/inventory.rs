//! What an SBOM needs beyond the lock. It is kept in the image's record, so that an image from a
//! cache can be described without its disk or its packages.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::content::ContentReader;
use crate::debian::stanzas;
use crate::tree::Tree;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    /// Debian's version, such as `13`.
    pub release: String,
    /// By name.
    pub packages: BTreeMap<String, Facts>,
}

/// Each is empty if the package does not state it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Facts {
    /// The source package, against which Debian files vulnerabilities.
    pub source: String,
    pub source_version: String,
    pub maintainer: String,
    pub homepage: String,
}

impl Inventory {
    pub fn of(tree: &Tree, reader: &ContentReader) -> Result<Self> {
        // A recipe may have removed either.
        let text = |path: &str| match tree.content(path) {
            Ok(content) => reader.text(path, content),
            Err(_) => Ok(String::new()),
        };
        let (os_release, status) = (text("/usr/lib/os-release")?, text("/var/lib/dpkg/status")?);
        let release = (os_release.lines()).find_map(|line| line.strip_prefix("VERSION_ID="));
        let packages = stanzas(&status).map(|stanza| {
            let source = stanza.get("Source");
            let (source, version) = source.split_once('(').unwrap_or((source, ""));
            let facts = Facts {
                source: source.trim().to_owned(),
                source_version: version.trim_matches([' ', ')']).to_owned(),
                maintainer: stanza.get("Maintainer").to_owned(),
                homepage: stanza.get("Homepage").to_owned(),
            };
            (stanza.get("Package").to_owned(), facts)
        });
        Ok(Self {
            release: release.unwrap_or_default().trim_matches('"').to_owned(),
            packages: packages.collect(),
        })
    }
}
