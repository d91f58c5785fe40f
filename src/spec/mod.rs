//! From the text of `kbuild.toml` to a [`Cluster`], or to every mistake in it.
//!
//! [`reader`] walks TOML and knows no key. `settings`, `images`, `pools`, `providers`, `pull`,
//! `machines`, `config` and `recipes` each read their tables, and `checks` holds the rules that span tables.
//! Parsing is pure: the files that a spec names come through
//! [`Files`]. [`Starter`] goes the other way, and writes a first spec. [`schema`] describes each key
//! for editors and the manual, and a new one has to be added there too.

mod bootstrap;
mod checks;
mod cloud;
mod config;
mod dns;
mod environment;
mod files;
mod floating_address;
mod hosts;
mod images;
mod keyed;
mod kubernetes;
mod machines;
mod metal;
mod pools;
mod providers;
mod pull;
mod puppet;
pub mod reader;
mod recipes;
mod replacing;
pub mod schema;
mod service_accounts;
mod settings;
mod starter;
mod terraform;
#[cfg(test)]
mod tests;
mod user_data;
mod values;

pub use config::serve_if_asked;
pub use files::{Files, Folder, Listed, Visit, tidied, unreadable_record};
pub use reader::{Checked, Diagnostic, SIZE_LIMIT, Severity};
pub use settings::{DEFAULT_PODS, DEFAULT_SERVICES};
pub use starter::{Starter, StarterHost};
pub use values::arch;

use crate::cluster::{Cluster, Environment, Network};
use cloud::CloudKeys;
use config::{Layer, Layers};
use machines::MachinesKeys;
use pools::Around;
use providers::Providers;
use pull::PullKeys;
use reader::Table;
use recipes::Library;
use settings::KubernetesKeys;

pub const FILE_NAME: &str = "kbuild.toml";
pub const ENVIRONMENT_FILE_NAME: &str = "kbuild.environment.toml";

/// Reads a spec, which diagnostics will call `file`.
pub fn parse(file: &str, bytes: &[u8], files: &dyn Files) -> Checked<Cluster> {
    environment::parse(file, bytes, files)
}

fn cluster(
    spec: &mut Table,
    library: &Library,
    environment: Option<Environment>,
) -> Option<Cluster> {
    let files = library.files;
    if spec.is_empty() {
        spec.place.refuse(
            "the spec is empty",
            "start with `[cluster]` and `name = \"demo\"`, or delete it and run `kbuild init`",
        );
        return None;
    }
    let (name, keys, layer) = spec.table("cluster", |table| {
        table.field("environment");
        let (name, keys) = (settings::name(table), KubernetesKeys::read(table));
        (
            name,
            keys,
            Layer::with_recipes("cluster".to_owned(), table, library),
        )
    });
    let hub = environment.as_ref().and_then(|it| it.hub.as_ref());
    let of_hub = hub.and_then(|hub| Some(hub.cluster.network.nodes?.to_string()));
    let usual_nodes =
        (spec.has("cloud")).then(|| of_hub.as_deref().unwrap_or(cloud::DEFAULT_NODES));
    let ranges = spec.table("network", |table| settings::ranges(table, usual_nodes));
    let dns = spec.table("dns", dns::read);
    let mut cloud = spec.table("cloud", CloudKeys::read);
    let options = spec.table("kubernetes", |table| kubernetes::options(table, files));
    let sources = spec.table("sources", settings::sources);
    let ssh = spec.table("ssh", settings::ssh);
    let cache = spec.table("cache", settings::cache);
    let pull = spec.table("pull", PullKeys::read);
    let secrets = spec.table("secrets", settings::secrets);
    let ignition = spec.table("ignition", settings::ignition);
    let terraform = spec.table("terraform", terraform::read);
    let repositories = images::repositories(spec, files);
    let mut providers = spec.table("providers", Providers::read);
    let images = images::images(spec, &repositories, &keys, library, &mut providers);
    let shared = (environment.as_ref()).map(|_| environment::layer(spec, library));
    let mut layers = Layers::read(shared, layer, spec, library);
    let mut machines = spec.table("machines", MachinesKeys::read);
    let metal = metal::MetalKeys::read(spec, files);
    let nodes = ranges.nodes.as_ref().map(|nodes| nodes.value);
    let mut around = Around {
        metal: &metal,
        nodes,
        images: &images,
        ssh: &ssh,
        library,
        providers: &mut providers,
        machines: &mut machines,
        cloud: &mut cloud,
        has_pull_table: spec.has("pull"),
        ignition: ignition.version,
    };
    let pools = pools::pools(spec, &mut around);

    checks::hosts(&pools, &ranges, &library.findings);
    checks::roles(&pools, &keys);
    checks::ranges(&pools, &keys, &ranges, &library.findings);
    let endpoint = checks::endpoint(&pools, &keys);
    let pull = pull.finish(cache.url.as_ref(), &pools);

    let pools = pools.into_iter().filter_map(|pool| pool.finish(nodes));
    let pools = pools.map(|(pool, own)| {
        layers.pools.insert(pool.name.clone(), own);
        (pool.name.clone(), pool)
    });
    let (name, floating) = (name?, keys.floating_address);
    let mut cluster = Cluster {
        sites: providers.finish(&name),
        name,
        kubernetes: keys.finish(endpoint, &ranges, options),
        network: Network { nodes },
        sources,
        repositories: repositories.finish(),
        ssh,
        cache,
        pull,
        machines: machines.finish(),
        cloud: None,
        dns,
        secrets,
        ignition,
        environment,
        terraform,
        images: images.finish(),
        pools: pools.collect(),
    };
    let record = spec.place.check(files.record()).unwrap_or_default();
    metal::set_aside(&mut cluster.pools, &record);
    for (name, pool) in &cluster.pools {
        let own = layers.pools.get_mut(name);
        (own.into_iter()).for_each(|it| it.hosts.retain(|host, _| pool.hosts.contains_key(host)));
    }
    cloud.add_to(&mut cluster, spec);
    layers.merge_into(&mut cluster, library);
    crate::image::tinkerbell::add_metadata_urls(&mut cluster);
    floating_address::add_package(&mut cluster);
    if spec.place.is_all_valid() {
        floating.inspect(|it| floating_address::check(spec, &cluster, *it));
        dns::check(spec, &cluster);
        machines::check(spec, &cluster);
        cloud::check(spec, &cluster);
        service_accounts::check(spec, &cluster);
        user_data::check(spec, &cluster);
        terraform::check(spec, &cluster);
        environment::check(spec, &cluster);
    }
    Some(cluster)
}
