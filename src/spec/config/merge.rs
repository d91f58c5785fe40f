//! Plays the layers for each pool and host, and checks what only their sum can show.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use kbuild_agent::config::MAX_TARBALL_BYTES;
use minijinja::Value;

use super::paths::{self, Claim};
use super::template::{Scope, Template, World};
use super::{Change, Item, Layer, Layers, PoolLayers, brief};
use crate::cluster::{
    Cluster, Config, Content, Entry, Host, Invalid, Name, NodePath, Origin, Pool, Setting,
};
use crate::kubernetes;
use crate::secrets::Secrets;
use crate::spec::reader::Findings;
use crate::spec::recipes::{Library, OwnRecipe};

/// The memory that all configs may take. Layers and templates multiply with pools and hosts.
const MOST_WEIGHT: usize = 512 << 20;
/// That of a file's entry which is not shared.
const ENTRY_WEIGHT: usize = 600;

type Values = BTreeMap<String, Setting<Value>>;

/// The sum of the layers so far.
#[derive(Clone, Default)]
struct Sum {
    config: Config,
    templates: BTreeMap<NodePath, Rc<Template>>,
    vars: Values,
    /// By recipe, for those that apply.
    parameters: BTreeMap<String, Values>,
}

struct Merger<'a> {
    cluster: &'a Cluster,
    pool: &'a Pool,
    world: &'a World,
    has_etcd_pool: bool,
    /// That of all configs so far.
    weight: &'a Cell<usize>,
    findings: &'a Findings,
}

impl Layers {
    pub fn merge_into(&self, cluster: &mut Cluster, library: &Library) {
        let world = World::of(cluster);
        let has_etcd_pool = cluster.has_etcd_pool();
        let (findings, weight) = (&library.findings, &Cell::new(0));
        for (name, own) in &self.pools {
            let pool = &cluster.pools[name];
            let written = [
                self.environment.as_ref(),
                Some(&self.cluster),
                self.roles.get(&pool.role),
                Some(&own.pool),
            ];
            let written = Vec::from_iter(written.into_iter().flatten());
            let recipes = recipes_of(cluster, pool, &written, library);
            let layers = recipes.iter().map(|recipe| &recipe.layer);
            let layers = Vec::from_iter(layers.chain(written));
            let merger = Merger {
                cluster,
                pool,
                world: &world,
                has_etcd_pool,
                weight,
                findings,
            };
            let Some((config, mut configs)) = merger.merge(&recipes, &layers, own) else {
                return;
            };
            let Some(pool) = cluster.pools.get_mut(name) else {
                continue;
            };
            pool.config = config;
            let telling = layers.iter().filter(|layer| !layer.is_empty());
            pool.layers = telling.map(|layer| layer.said.clone()).collect();
            for (name, host) in &mut pool.hosts {
                host.config = configs.remove(name).map(Box::new);
                host.layer = own.hosts.get(name).map(|layer| layer.said.clone());
            }
        }
        self.report_idle(cluster, library);
    }

    /// A line that does nothing is a mistake, or is left from an earlier spec. The environment's may
    /// serve another cluster.
    fn report_idle(&self, cluster: &Cluster, library: &Library) {
        let findings = &library.findings;
        let roles = BTreeSet::from_iter(cluster.pools.values().map(|pool| pool.role));
        let used_roles = roles.iter().filter_map(|role| self.roles.get(role));
        let pools = self.pools.values();
        let narrow = pools.flat_map(|own| [&own.pool].into_iter().chain(own.hosts.values()));
        let narrow = used_roles.chain(narrow).map(|layer| (layer, true));
        for (layer, is_narrow) in narrow.chain([(&self.cluster, false)]) {
            let name = &layer.said.layer;
            for Item { change, origin, .. } in layer.items.iter().filter(|one| !one.matters.get()) {
                if library.is_about_defaults(origin) {
                    continue;
                }
                let invalid = match change {
                    Change::Flag(component, ..) => Invalid::new(
                        format!("no host of {name} runs {component}"),
                        "move it to a pool or role that does, or remove it",
                    ),
                    Change::Parameter(recipe, ..) => Invalid::new(
                        format!("no host of {name} has the recipe {recipe}"),
                        "add it to `recipes`, or remove the parameter",
                    ),
                    _ => Invalid::new(
                        "no lower layer sets this, so there is nothing to remove",
                        "check its name, or take it out",
                    ),
                };
                if is_narrow && matches!(change, Change::Flag(..)) {
                    findings.refuse(origin, invalid);
                } else {
                    findings.warn(origin, invalid);
                }
            }
        }
    }
}

/// The user's recipes that apply to `pool`: its image's, then each layer's.
fn recipes_of(
    cluster: &Cluster,
    pool: &Pool,
    layers: &[&Layer],
    library: &Library,
) -> Vec<Rc<OwnRecipe>> {
    let image = pool
        .image
        .as_ref()
        .and_then(|name| cluster.images.get(name));
    let of_image = image.map_or(&[][..], |image| &image.recipes);
    let named = || layers.iter().flat_map(|layer| &layer.recipes);
    for (name, origin) in named().filter(|(name, _)| !of_image.contains(name)) {
        if library
            .get(name)
            .is_some_and(|recipe| recipe.changes_images)
        {
            let cause = format!(
                "pool {} gets the config of {name}, but not its `[image]`",
                pool.name
            );
            (library.findings).warn(
                origin,
                Invalid::new(cause, "name it in the image's `recipes`"),
            );
        }
    }
    let mut seen = BTreeSet::new();
    let names = of_image.iter().chain(named().map(|(name, _)| name));
    (names
        .filter(|name| seen.insert(*name))
        .filter_map(|name| library.get(name)))
    .collect()
}

impl Merger<'_> {
    /// The pool's config, and that of each host which has another. `None` past [`MOST_WEIGHT`].
    fn merge(
        &self,
        recipes: &[Rc<OwnRecipe>],
        layers: &[&Layer],
        own: &PoolLayers,
    ) -> Option<(Config, BTreeMap<Name, Config>)> {
        self.weigh(layers.iter().copied())?;
        let mut sum = Sum {
            parameters: (recipes.iter().map(|one| (one.name.clone(), Values::new()))).collect(),
            ..Sum::default()
        };
        layers.iter().for_each(|layer| self.apply(layer, &mut sum));
        let has_files = !sum.config.files.is_empty() || !own.hosts.is_empty();
        let taken = if has_files {
            self.taken(&sum.config)
        } else {
            BTreeMap::new()
        };
        self.check_paths(&sum.config, &taken);

        let mut items = own.hosts.values().flat_map(|layer| &layer.items);
        let hosts_set_values = items.any(|item| item.change.sets_a_value());
        if self.pool.hosts.is_empty() || !hosts_set_values {
            self.check_parameters(recipes, &sum, None);
        }
        let mut by_host = BTreeSet::new();
        for (path, template) in sum.templates.clone() {
            let may_wait =
                hosts_set_values && (template.names("vars") || template.names("parameters"));
            let may_wait = may_wait || (template.names("host") && !self.pool.hosts.is_empty());
            let filled = (!template.uses("host")).then(|| self.fill(&mut sum, &path, None));
            match filled {
                Some(Ok(())) => {}
                Some(Err(invalid)) if !may_wait || self.weight.get() > MOST_WEIGHT => {
                    self.fail(&sum, &path, invalid)
                }
                _ => _ = by_host.insert(path),
            }
        }

        let mut configs = BTreeMap::new();
        for (name, host) in &self.pool.hosts {
            let layer = own.hosts.get(name);
            if layer.is_none() && by_host.is_empty() && !hosts_set_values {
                continue;
            }
            self.weigh(layers.iter().copied().chain(layer))?;
            let mut own = sum.clone();
            if let Some(layer) = layer {
                self.apply(layer, &mut own);
                self.check_paths(&own.config, &taken);
            }
            if hosts_set_values {
                self.check_parameters(recipes, &own, Some(host));
            }
            let mut due = Vec::from_iter(own.templates.keys().cloned());
            due.retain(|path| layer.is_some() || by_host.contains(path));
            for path in due {
                if let Err(invalid) = self.fill(&mut own, &path, Some(host)) {
                    self.fail(&own, &path, invalid);
                }
            }
            if layer.is_some() || !by_host.is_empty() {
                configs.insert(name.clone(), own.config);
            }
        }
        sum.config.files.retain(|path, _| !by_host.contains(path));
        sum.config
            .units
            .retain(|name, _| !by_host.contains(&name.path()));
        (self.weight.get() <= MOST_WEIGHT).then_some((sum.config, configs))
    }

    /// Counts one more config of these layers. If it is one too many, the heaviest takes the blame.
    fn weigh<'l>(&self, layers: impl Iterator<Item = &'l Layer> + Clone) -> Option<()> {
        (self.weight.get() <= MOST_WEIGHT).then_some(())?;
        let Err(invalid) = self.spend(layers.clone().map(|it| it.weight).sum()) else {
            return Some(());
        };
        let heaviest = layers.max_by_key(|it| it.weight)?;
        self.findings
            .refuse(&heaviest.items.first()?.origin, invalid);
        None
    }

    fn spend(&self, weight: usize) -> Result<(), Invalid> {
        self.weight.set(self.weight.get() + weight);
        if self.weight.get() <= MOST_WEIGHT {
            return Ok(());
        }
        Err(Invalid::new(
            format!(
                "worked out for each pool and host, the config takes more than {} MiB",
                MOST_WEIGHT >> 20
            ),
            "keep `host` out of large templates, and move what all machines have into the image",
        ))
    }

    fn apply(&self, layer: &Layer, sum: &mut Sum) {
        for Item {
            change,
            origin,
            matters,
        } in &layer.items
        {
            let config = &mut sum.config;
            let changed = match change {
                Change::File(path, Some(draft)) => {
                    config.files.insert(path.clone(), draft.entry.clone());
                    sum.templates.remove(path);
                    (sum.templates).extend(draft.template.clone().map(|one| (path.clone(), one)));
                    true
                }
                Change::File(path, None) => {
                    sum.templates.remove(path);
                    config.files.remove(path).is_some()
                }
                Change::Unit(name, None) => {
                    let drop_ins = format!("{}.d", name.path());
                    remove_within(&mut sum.templates, &drop_ins);
                    let had_drop_ins = remove_within(&mut config.files, &drop_ins);
                    config.units.remove(name).is_some() || had_drop_ins
                }
                Change::Unit(name, value) => set(&mut config.units, name, value, origin),
                Change::Sysctl(name, value) => set(&mut config.sysctls, name, value, origin),
                Change::Module(name, value) => set(&mut config.modules, name, value, origin),
                Change::User(name, value) => set(&mut config.users, name, value, origin),
                Change::Check(name, value) => set(&mut config.checks, name, value, origin),
                Change::Flag(component, name, value) => {
                    let runs = component.runs_on(self.pool.role, self.has_etcd_pool);
                    if runs && !set(config.flags_mut(*component), name, value, origin) {
                        let cause = "no lower layer sets this, and kbuild's own flags stay";
                        (self.findings).warn(origin, Invalid::new(cause, "give it another value"));
                    }
                    runs
                }
                Change::Variable(name, value) => set(&mut sum.vars, name, value, origin),
                Change::Parameter(recipe, name, value) => (sum.parameters.get_mut(recipe))
                    .is_some_and(|values| set(values, name, &Some(value.clone()), origin)),
            };
            matters.set(matters.get() || changed);
        }
    }

    fn fill(&self, sum: &mut Sum, path: &NodePath, host: Option<&Host>) -> Result<(), Invalid> {
        let (Some(template), Some(entry)) =
            (sum.templates.get(path), sum.config.files.get_mut(path))
        else {
            return Ok(());
        };
        if template.has_failed.get() || self.weight.get() > MOST_WEIGHT {
            return Ok(());
        }
        let entry = Arc::make_mut(entry);
        let parameters = template
            .recipe
            .as_ref()
            .and_then(|name| sum.parameters.get(name));
        entry.reads.clear();
        let mut read = |table: &str, values: Option<&Values>| {
            let values = values.into_iter().flatten();
            let read = values.filter(|(name, _)| template.reads(table, name));
            let read = read.map(|(name, Setting { value, origin })| {
                let (shown, origin) = (brief(value), origin.clone());
                let setting = Setting {
                    value: shown,
                    origin,
                };
                entry.reads.insert(format!("{table}.{name}"), setting);
                (name.clone(), value.clone())
            });
            Value::from(BTreeMap::from_iter(read))
        };
        let scope = Scope {
            pool: self.pool,
            host,
            vars: read("vars", Some(&sum.vars)),
            parameters: read("parameters", parameters),
        };
        let (body, made) = template.render(self.world, scope)?;
        entry.content = Content::File(body);
        if !template.has_mode {
            entry.mode = entry.content.usual_mode();
        }
        self.spend(ENTRY_WEIGHT + made)
    }

    fn fail(&self, sum: &Sum, path: &NodePath, invalid: Invalid) {
        sum.templates[path].has_failed.set(true);
        self.findings
            .refuse(&sum.config.files[path].origin, invalid);
    }

    fn check_parameters(&self, recipes: &[Rc<OwnRecipe>], sum: &Sum, host: Option<&Host>) {
        for recipe in recipes {
            let given = &sum.parameters[&recipe.name];
            for (name, origin) in recipe
                .required()
                .filter(|(name, _)| !given.contains_key(*name))
            {
                let pool = &self.pool.name;
                let whom =
                    host.map_or(format!("pool {pool}"), |host| format!("host {}", host.name));
                let invalid = Invalid::new(
                    format!("it has no default, and {whom} gives it no value"),
                    format!(
                        "set `parameters.{}.{name}` under `[pools.{pool}]`",
                        recipe.name
                    ),
                );
                self.findings.refuse(origin, invalid);
                // Their failure would only say the same again.
                let templates = sum.templates.values();
                let own = templates.filter(|one| one.recipe.as_ref() == Some(&recipe.name));
                own.filter(|one| one.reads("parameters", name))
                    .for_each(|one| one.has_failed.set(true));
            }
        }
    }

    /// The paths that the pool's role needs, and whether each is a directory.
    fn taken(&self, config: &Config) -> BTreeMap<String, bool> {
        let (cluster, pool) = (self.cluster, self.pool);
        let none = Secrets::empty(Path::new(""));
        let any_host = pool.hosts.values().next();
        let identity = any_host.map(|host| kubernetes::identity(cluster, pool, host, &none));
        // A bundle fails here only while the spec has other mistakes, or for want of secrets.
        let bundles = [kubernetes::shared(cluster, pool, config)]
            .into_iter()
            .chain(identity);
        let entries = bundles.flatten().flat_map(|bundle| bundle.entries);
        (entries.map(|(path, entry)| (path, entry.content == Content::Directory))).collect()
    }

    fn check_size(&self, config: &Config) {
        let size = |entry: &Entry| entry.content.body().map_or(0, |it| it.bytes.len() as u64);
        let entries = config.files.values();
        if entries.clone().map(|it| size(it)).sum::<u64>() > MAX_TARBALL_BYTES
            && let Some(largest) = entries.max_by_key(|it| size(it))
        {
            let (pool, most) = (&self.pool.name, MAX_TARBALL_BYTES >> 20);
            let cause = format!("with this, the files of pool {pool} take more than {most} MiB");
            let invalid = Invalid::new(cause, "put large files in the image");
            self.findings.refuse(&largest.origin, invalid);
        }
    }

    fn check_paths(&self, config: &Config, taken: &BTreeMap<String, bool>) {
        let claims = config.files.iter().map(claim);
        paths::check_nesting(claims.clone(), self.findings);
        self.check_size(config);
        for claim in claims {
            let writable =
                (self.pool.image.as_ref()).map_or(Ok(()), |_| paths::check_writable(claim.path));
            if let Err(invalid) = writable.and_then(|()| paths::check_against(&claim, taken)) {
                self.findings.refuse(claim.origin, invalid);
            }
        }
    }
}

impl Change {
    fn sets_a_value(&self) -> bool {
        matches!(self, Self::Variable(..) | Self::Parameter(..))
    }
}

pub(super) fn claim<'a>((path, entry): (&'a NodePath, &'a Arc<Entry>)) -> Claim<'a> {
    Claim {
        path,
        origin: &entry.origin,
        is_directory: entry.content == Content::Directory,
    }
}

/// Says whether there was anything at or below `dir`.
fn remove_within<V>(entries: &mut BTreeMap<NodePath, V>, dir: &str) -> bool {
    let later = entries.range::<str, _>((Bound::Included(dir), Bound::Unbounded));
    let alike = later.map(|it| it.0).take_while(|it| it.starts_with(dir));
    let within = Vec::from_iter(alike.filter(|it| it.is_within(dir)).cloned());
    within.iter().for_each(|path| _ = entries.remove(path));
    !within.is_empty()
}

/// Sets or removes, and says whether that did anything.
fn set<K: Ord + Clone, V: Clone>(
    settings: &mut BTreeMap<K, Setting<V>>,
    name: &K,
    value: &Option<V>,
    origin: &Origin,
) -> bool {
    let Some(value) = value.clone() else {
        return settings.remove(name).is_some();
    };
    let origin = origin.clone();
    settings.insert(name.clone(), Setting { value, origin });
    true
}
