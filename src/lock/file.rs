//! `kbuild.lock` as text. Everything is sorted and each fact has a line, so that diffs are small.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail};
use kbuild_images::Arch;
use kbuild_images::install::AccountIds;
use serde::{Deserialize, Serialize};

use super::model::{Lock, LockedAgent, LockedImage};
use super::{LockedProduct, Product};
use crate::committed::{Committed, Versioned};

pub const NAME: &str = "kbuild.lock";
/// Version 2 adds components, URL files and container images, 3 adds kubeadm, 4 an agent's
/// SHA-256, 5 etcd, and 6 an image's own Kubernetes. A lock is written in the lowest version that
/// can hold it.
const VERSION: u32 = 6;
const FILE: Committed = Committed {
    name: NAME,
    versions: 1..=VERSION,
    header: "# Written by kbuild. Commit it, and change it with `kbuild lock --update`.",
    restore: "restore it from version control, or delete it to lock everything anew",
    refresh: "kbuild lock",
};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    version: u32,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    agents: BTreeMap<Arch, LockedAgent>,
    #[serde(default)]
    accounts: AccountIds,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    programs: BTreeMap<Product, LockedProduct>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    images: BTreeMap<String, LockedImage>,
}

impl Versioned for Stored {
    fn version(&self) -> u32 {
        self.version
    }
}

pub fn read(dir: &Path) -> Result<Option<Lock>> {
    FILE.bytes(dir)?.map(|bytes| parse(&bytes)).transpose()
}

pub fn write(dir: &Path, lock: &Lock) -> Result<()> {
    FILE.write(dir, &render(lock)?)
}

fn render(lock: &Lock) -> Result<String> {
    let is_plain = |image: &LockedImage| {
        image.request.components.is_empty() && image.files.is_empty() && image.containers.is_empty()
    };
    let stored = Stored {
        version: if lock.images.values().any(|image| image.kubernetes.is_some()) {
            VERSION
        } else if lock.programs.contains_key(&Product::Etcd) {
            5
        } else if lock.agents.values().any(|agent| agent.sha256.is_some()) {
            4
        } else if lock.programs.contains_key(&Product::Kubeadm) {
            3
        } else if lock.images.values().all(is_plain) {
            1
        } else {
            2
        },
        agents: lock.agents.clone(),
        accounts: lock.accounts.clone(),
        programs: lock.programs.clone(),
        images: lock.images.clone(),
    };
    FILE.render(&stored)
}

fn parse(bytes: &[u8]) -> Result<Lock> {
    let mut stored: Stored = FILE.parse(bytes)?;
    for (image, locked) in &mut stored.images {
        locked.packages.sort_by(|a, b| a.name.cmp(&b.name));
        let mut pairs = locked.packages.windows(2);
        if let Some([twice, _]) = pairs.find(|pair| pair[0].name == pair[1].name) {
            bail!(
                "{NAME} lists {} twice for image {image}; {}",
                twice.name,
                FILE.restore
            );
        }
    }
    Ok(Lock {
        accounts: stored.accounts,
        agents: stored.agents,
        programs: stored.programs,
        images: stored.images,
        changes: Vec::new(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Released locks look like this, so it must stay readable.
    const SAMPLE: &str = r#"# Written by kbuild. Commit it, and change it with `kbuild lock --update`.
version = 1

[agents.amd64]
blake3 = "1111111111111111111111111111111111111111111111111111111111111111"
size = 7

[accounts.users]
sshd = 990

[accounts.groups]
kvm = 991

[images.node.request]
base = "debian:trixie"
arch = "amd64"
packages = [
    "a",
    "b=1",
]

[[images.node.packages]]
name = "a"
version = "1"
arch = "all"
origin = "debian-security"
seen = "20250809T102433Z"
path = "pool/a.deb"
size = 5
sha256 = "2222222222222222222222222222222222222222222222222222222222222222"
depends = "b"
"#;

    /// Or an older kbuild would call it damaged, and advise deleting it.
    #[test]
    fn a_lock_with_components_has_version_2() {
        let text = SAMPLE.replace("packages = [", "components = [\"contrib\"]\npackages = [");
        let written = render(&parse(text.as_bytes()).unwrap()).unwrap();
        assert!(written.contains("\nversion = 2\n"), "{written}");
    }

    #[test]
    fn a_lock_is_written_back_the_same_however_it_was_saved() {
        let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
        for text in [SAMPLE, &windows] {
            assert_eq!(render(&parse(text.as_bytes()).unwrap()).unwrap(), SAMPLE);
        }
    }

    #[test]
    fn a_bad_lock_is_refused_with_its_line_and_cause() {
        let package = &SAMPLE[SAMPLE.find("[[").unwrap()..];
        for (old, new, expected) in [
            (
                "size = 7",
                "<<<<<<< HEAD",
                "kbuild.lock:6: a merge conflict",
            ),
            ("version = 1", "version = 99\nnew = 1", "upgrade kbuild"),
            ("version = 1", "version = 99", "upgrade kbuild"),
            ("\"2222", "\"", "kbuild.lock:30: a SHA-256"),
            ("depends", "depend", "kbuild.lock:31: unknown field"),
            (package, &package.repeat(2), "lists a twice"),
            (SAMPLE, "\n", "is empty"),
        ] {
            let error = parse(SAMPLE.replace(old, new).as_bytes()).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}
