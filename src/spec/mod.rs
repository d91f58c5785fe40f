//! From the text of `kbuild.toml` to a [`Cluster`], or to every mistake in it.
//!
//! [`reader`] walks TOML and knows no key. `settings`, `images`, `pools` and `config` each read their
//! tables, and `checks` holds the rules that span tables. Parsing is pure: the files that a spec names
//! come through [`Files`]. [`Starter`] goes the other way, and writes a first spec.

mod checks;
mod config;
mod files;
mod images;
mod kubernetes;
mod pools;
pub mod reader;
mod settings;
mod starter;
#[cfg(test)]
mod tests;
mod values;

pub use files::{Files, Folder};
pub use reader::{Checked, Diagnostic, SIZE_LIMIT, Severity};
pub use starter::{Starter, StarterHost};
pub use values::arch;

use crate::cluster::{Cluster, Network};
use reader::Table;
use settings::KubernetesKeys;

pub const FILE_NAME: &str = "kbuild.toml";

/// Reads a spec, which diagnostics will call `file`.
pub fn parse(file: &str, bytes: &[u8], files: &dyn Files) -> Checked<Cluster> {
    reader::read(file, bytes, |spec| cluster(spec, files))
}

fn cluster(spec: &mut Table, files: &dyn Files) -> Option<Cluster> {
    if spec.is_empty() {
        spec.place.refuse(
            "the spec is empty",
            "start with `[cluster]` and `name = \"demo\"`, or delete it and run `kbuild init`",
        );
        return None;
    }
    let (name, keys) = spec.table("cluster", |table| {
        (settings::name(table), KubernetesKeys::read(table))
    });
    let ranges = spec.table("network", settings::ranges);
    let options = spec.table("kubernetes", |table| kubernetes::options(table, files));
    let sources = spec.table("sources", settings::sources);
    let ssh = spec.table("ssh", settings::ssh);
    let cache = spec.table("cache", settings::cache);
    let secrets = spec.table("secrets", settings::secrets);
    let ignition = spec.table("ignition", settings::ignition);
    let repositories = images::repositories(spec, files);
    let images = images::images(spec, &repositories, keys.has_version, files);
    let pools = pools::pools(spec, &images, &ssh, files);

    checks::hosts(&pools, &ranges);
    checks::roles(&pools, &keys);
    checks::ranges(&pools, &keys, &ranges);
    let endpoint = checks::endpoint(&pools, &keys);

    Some(Cluster {
        name: name?,
        kubernetes: keys.finish(endpoint, &ranges, options),
        network: Network {
            nodes: ranges.nodes.map(|nodes| nodes.value),
        },
        sources,
        repositories: repositories.finish(),
        ssh,
        cache,
        secrets,
        ignition,
        images: images.finish(),
        pools: pools
            .into_iter()
            .filter_map(pools::PoolKeys::finish)
            .collect(),
    })
}
