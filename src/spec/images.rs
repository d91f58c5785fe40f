//! `[images.NAME]`, and the `[repositories.NAME]` that they draw on.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use kbuild_images::disk::Layout;

use super::providers::Providers;
use super::reader::{At, Table};
use super::recipes::Library;
use super::settings::{KubernetesKeys, without_repeats};
use super::{Files, config};
use crate::cluster::{
    Arch, Image, Invalid, KubernetesVersion, Name, Package, Repository, Size, Suite,
};
use crate::recipe::{Additions, KUBEADM, KUBERNETES};
use crate::secure_boot::Certificate;

/// Tables that others refer to by name. One that was refused keeps its name, so that its mistake
/// is not reported again at each reference.
pub struct Named<'d, T> {
    key: &'static str,
    names: Vec<&'d str>,
    tables: BTreeMap<&'d str, Option<(Name, T)>>,
}

impl<'d, T> Named<'d, T> {
    /// `read` is given the table's name, if that is valid.
    fn read(
        spec: &mut Table<'d>,
        key: &'static str,
        mut read: impl FnMut(&mut Table<'d>, Option<Name>) -> Option<T>,
    ) -> Self {
        let mut tables = BTreeMap::new();
        for field in spec.entries(key) {
            let name = field.read_name();
            let value = field.table(|table| read(table, name.clone())).flatten();
            tables.insert(field.name, name.zip(value));
        }
        Self {
            key,
            names: tables.keys().copied().collect(),
            tables,
        }
    }

    pub fn look_up(&self, name: &At<&str>) -> Option<&(Name, T)> {
        if !self.tables.contains_key(name.value) {
            let what = format!("among the spec's {}", self.key);
            name.place
                .refuse_for_want_of(self.key, Invalid::unknown(name.value, &what, &self.names));
        }
        self.tables.get(name.value)?.as_ref()
    }

    pub fn finish(self) -> BTreeMap<Name, T> {
        self.tables.into_values().flatten().collect()
    }
}

pub fn repositories<'d>(spec: &mut Table<'d>, files: &dyn Files) -> Named<'d, Repository> {
    Named::read(spec, "repositories", |table, _| {
        let url = table.required("url", "\"https://apt.example.com/debian\"");
        let suite = table.required("suite", "\"trixie\"");
        let components = components(table, suite.as_ref());
        let key = table.required("key", "\"keys/example.asc\"");
        let key = key.and_then(|path| config::source_bytes(path, files));
        Some(Repository {
            url: url?,
            suite: suite?,
            components,
            key: key?,
        })
    })
}

fn components(table: &mut Table, suite: Option<&Suite>) -> Vec<String> {
    let given: Vec<At<&str>> = table.or_default("components");
    if suite.is_some_and(Suite::is_flat) {
        if let Some(first) = given.first() {
            let remedy = "remove `components`, or the final `/` of `suite`";
            first
                .place
                .refuse("a flat repository has no components", remedy);
        }
        return Vec::new();
    }
    if given.is_empty() {
        return vec!["main".to_owned()];
    }
    let check = |At { value, place }: At<&str>| {
        let invalid = |_| {
            Invalid::not(
                value,
                "a component",
                "give one word per item, such as \"main\"",
            )
        };
        place.check(
            value
                .parse::<Suite>()
                .map(|_| value.to_owned())
                .map_err(invalid),
        )
    };
    without_repeats(given.into_iter().filter_map(check).collect())
}

pub fn images<'d>(
    spec: &mut Table<'d>,
    repositories: &Named<Repository>,
    cluster: &KubernetesKeys,
    library: &Library,
    providers: &mut Providers,
) -> Named<'d, Image> {
    Named::read(spec, "images", |table, name| {
        let base = table.or_default("base");
        let recipes = recipes(table, cluster.has_version, library);
        let kubernetes = own_version(table, recipes.as_deref(), cluster.version);
        let packages = packages(table.or_default("packages"));
        let repositories = chosen_repositories(table.optional("repositories"), repositories);
        let arch = table.or("arch", Arch::Amd64);
        let (files, url_files) = config::image_files(table, library);
        let additions = Additions::read(table, library.files);
        let kernel_args = table.or_default("kernel_args");
        providers.publish(table, name.as_ref());
        let secure_boot = secure_boot(table, library.files);
        let (slot_size, disk_size) = sizes(table)?;
        Some(Image {
            name: name?,
            base,
            own_recipes: library.for_images(recipes.as_ref()?),
            recipes: recipes?,
            packages,
            repositories,
            arch,
            files,
            url_files,
            additions,
            kernel_args,
            slot_size,
            disk_size,
            secure_boot,
            kubernetes,
        })
    })
}

fn own_version(
    table: &mut Table,
    recipes: Option<&[String]>,
    cluster: Option<KubernetesVersion>,
) -> Option<KubernetesVersion> {
    let At { value, place } = table.optional::<At<KubernetesVersion>>("kubernetes")?;
    if !recipes?.iter().any(|recipe| recipe == KUBERNETES) {
        let cause = "only an image with the `kubernetes` recipe can have a version of its own";
        place.refuse(cause, "remove it");
        return None;
    }
    let (cluster, most) = (cluster?, KubernetesVersion::MOST_LAG);
    let series = |it: KubernetesVersion| (it.major, it.minor);
    let cause = if series(value) > series(cluster) {
        format!("a kubelet {value} would be newer than the control plane's {cluster}")
    } else if value.major != cluster.major || cluster.minor - value.minor > most {
        format!(
            "a kubelet {value} would be more than {most} minor versions behind the control plane's {cluster}"
        )
    } else {
        return Some(value);
    };
    let (major, newest) = series(cluster);
    let oldest = newest.saturating_sub(most);
    place.refuse(
        cause,
        format!("give a version from {major}.{oldest} to {major}.{newest}"),
    );
    None
}

/// `None` if one was refused, since it may be the one that a pool needs.
fn recipes(table: &mut Table, has_kubernetes: bool, library: &Library) -> Option<Vec<String>> {
    let Some(field) = table.field("recipes") else {
        return Some(Vec::new());
    };
    let check = |name: At<&str>| {
        let names = library.with_needs(&name)?;
        let brings_kubernetes = |name: &String| {
            [KUBERNETES, KUBEADM].contains(&name.as_str()) && library.is_built_in(name)
        };
        if names.iter().any(brings_kubernetes) && !has_kubernetes {
            (name.place).refuse_for_want_of("cluster.kubernetes", needs_version("this recipe"));
        }
        Some(names)
    };
    let checked: Vec<_> = field.read::<Vec<_>>()?.into_iter().map(check).collect();
    let checked: Vec<_> = checked.into_iter().collect::<Option<_>>()?;
    let all = without_repeats(checked.concat());
    if [KUBERNETES, KUBEADM]
        .iter()
        .all(|name| all.iter().any(|it| it == name) && library.is_built_in(name))
    {
        let cause = format!("`{KUBERNETES}` and `{KUBEADM}` each bring a kubelet of their own");
        field.place.refuse(
            cause,
            format!("keep `{KUBEADM}` for Cluster API, and otherwise `{KUBERNETES}`"),
        );
    }
    Some(all)
}

pub fn needs_version(what: &str) -> Invalid {
    let remedy = "add a line such as `kubernetes = \"1.34\"` under `[cluster]`";
    Invalid::new(format!("{what} needs `cluster.kubernetes`"), remedy)
}

fn packages(given: Vec<At<Package>>) -> Vec<Package> {
    let mut by_name = BTreeMap::new();
    for At { value, place } in given {
        let first = by_name
            .entry(value.name.clone())
            .or_insert_with(|| value.clone());
        if *first != value {
            place.refuse(
                format!("{value} is also listed as {first}"),
                "keep one of the two",
            );
        }
    }
    by_name.into_values().collect()
}

fn chosen_repositories(given: Option<Vec<At<&str>>>, all: &Named<Repository>) -> BTreeSet<Name> {
    let chosen: Vec<_> = match given {
        Some(names) => names.iter().filter_map(|name| all.look_up(name)).collect(),
        None => all.tables.values().flatten().collect(),
    };
    chosen.into_iter().map(|(name, _)| name.clone()).collect()
}

fn secure_boot(table: &mut Table, files: &dyn Files) -> Option<Certificate> {
    let field = table.field("secure_boot")?;
    if !field.value.is_table() {
        return field.mismatch("a table", "write `secure_boot.certificate = \"db.crt\"`");
    }
    field.table(|table| {
        let path: At<PathBuf> = table.required("certificate", "\"db.crt\"")?;
        let file = files.read(&path.value);
        (path.place).check(file.and_then(|bytes| Certificate::parse(&bytes)))
    })?
}

/// The sizes of a slot and of the disk, if the disk's layout can be made of them.
fn sizes(table: &mut Table) -> Option<(Size, Option<Size>)> {
    let slot: Option<At<Size>> = table.or_parse("slot_size", &Size::DEFAULT_SLOT.to_string());
    let disk: Option<At<Size>> = table.optional("disk_size");
    let (slot, disk_size) = (slot?, disk.as_ref().map(|disk| disk.value));
    let name = table.place.key().trim_start_matches("images.");
    if let Err(error) = Layout::new(name, slot.value.bytes(), disk_size.map(Size::bytes)) {
        let message = error.to_string();
        let (cause, remedy) = message
            .split_once("; ")
            .unwrap_or((&message, "change the size"));
        disk.as_ref().unwrap_or(&slot).place.refuse(cause, remedy);
    }
    Some((slot.value, disk_size))
}
