//! What differs between two locks.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use super::{Lock, LockedProduct};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Change {
    /// `image/NAME`, `agent`, or a product such as `kubernetes`.
    pub input: String,
    /// A package, a container image, `file` and the start of its hash, or else an architecture.
    pub name: String,
    pub from: Option<String>,
    pub to: Option<String>,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { input, name, .. } = self;
        match (&self.from, &self.to) {
            (Some(from), Some(to)) => write!(f, "{input}: changed {name} {from} -> {to}"),
            (None, Some(to)) => write!(f, "{input}: added {name} {to}"),
            (from, None) => write!(
                f,
                "{input}: removed {name} {}",
                from.as_deref().unwrap_or("")
            ),
        }
    }
}

pub fn between(old: &Lock, new: &Lock) -> Vec<Change> {
    let (old, new) = (pins(old), pins(new));
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let changed = keys.into_iter().filter(|key| old.get(key) != new.get(key));
    changed
        .map(|key| Change {
            input: key.0.clone(),
            name: key.1.clone(),
            from: old.get(key).map(|(version, _)| version.clone()),
            to: new.get(key).map(|(version, _)| version.clone()),
        })
        .collect()
}

/// Each input's version and hash.
fn pins(lock: &Lock) -> BTreeMap<(String, String), (String, String)> {
    let mut pins = BTreeMap::new();
    for (arch, agent) in &lock.agents {
        let pin = (agent.blake3.short(), agent.blake3.to_string());
        pins.insert(("agent".to_owned(), arch.to_string()), pin);
        if let Some(hash) = agent.sha256 {
            let pin = (format!("sha256:{hash:.12}"), hash.to_string());
            pins.insert(("agent".to_owned(), format!("{arch} for mirrors")), pin);
        }
    }
    let program = |locked: &LockedProduct, arch| {
        let files = locked.files.get(&arch).into_iter().flatten();
        let hashes: String = files.map(|file| file.sha256.to_string()).collect();
        (format!("{} ({})", locked.version, locked.source), hashes)
    };
    for (product, locked) in &lock.programs {
        for &arch in locked.files.keys() {
            let key = (product.name().to_owned(), arch.to_string());
            pins.insert(key, program(locked, arch));
        }
    }
    for (image, locked) in &lock.images {
        if let Some(own) = &locked.kubernetes {
            let key = (format!("image/{image}"), "kubernetes".to_owned());
            pins.insert(key, program(own, locked.request.arch));
        }
        for package in &locked.packages {
            let pin = (package.version.clone(), package.sha256.to_string());
            pins.insert((format!("image/{image}"), package.name.clone()), pin);
        }
        for (name, container) in &locked.containers {
            let hash = container.image.root.sha256;
            let pin = (format!("sha256:{hash:.12}"), hash.to_string());
            pins.insert((format!("image/{image}"), name.to_string()), pin);
        }
        for (hash, size) in &locked.files {
            let pin = (format!("({size} bytes)"), hash.to_string());
            pins.insert((format!("image/{image}"), format!("file {hash:.12}")), pin);
        }
    }
    pins
}
