//! Recipes: named, reusable parts of an image, written in TOML. The built-in ones are embedded.

pub(crate) mod additions;
pub mod choice;
pub(crate) mod read;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, ensure};
use kbuild_images::Arch;
use kbuild_images::image::Initrd;
use kbuild_images::install::Edits;
use serde::Serialize;

use crate::cluster::{Image, Invalid, KernelArg, Package};
pub use additions::{Additions, ContainerImage, ImageArchive};

/// Part of every image.
const BASE: &str = "base";
/// Puts all that kbuild's own clusters run in an image.
pub const KUBERNETES: &str = "kubernetes";
/// Makes an image for Cluster API.
pub const KUBEADM: &str = "kubeadm";
pub const PLATFORMS: [&str; 10] = [
    "aws",
    "azure",
    "cloudstack",
    "gce",
    "hetzner",
    "metal",
    "nutanix",
    "openstack",
    "tinkerbell",
    "vsphere",
];

macro_rules! embed {
    ($($path:literal),+ $(,)?) => {
        &[$(($path, include_bytes!(concat!("../../recipes/", $path)))),+]
    };
}

const EMBEDDED: &[(&str, &[u8])] = embed![
    "aws.toml",
    "azure.toml",
    "base.toml",
    "base/mount-state",
    "base/init",
    "cloudstack.toml",
    "debian-scripts.toml",
    "gce.toml",
    "hetzner.toml",
    "kubeadm.toml",
    "kubernetes.toml",
    "metal.toml",
    "nutanix.toml",
    "openstack.toml",
    "platform/common.toml",
    "platform/ds-identify.cfg",
    "platform/use-dhcp-mtu",
    "tinkerbell.toml",
    "vsphere.toml",
];

#[derive(Clone, Debug, Default, Serialize)]
pub struct Recipe {
    /// Recipes that are applied before this one.
    pub needs: Vec<String>,
    pub wants: Wants,
    pub wants_by_arch: BTreeMap<Arch, Wants>,
    /// Parts of Debian's archive beside `main`.
    pub components: Vec<String>,
    /// Where cloud-init looks for the machine's user data.
    pub data_sources: Vec<String>,
    /// Patterns of paths that are left out of packages.
    pub drop: Vec<String>,
    pub edits: Edits,
    pub additions: Additions,
    pub initrd: Initrd,
    /// In place of maintainer scripts, by patterns of package names.
    pub stand_ins: BTreeMap<String, Edits>,
}

/// The part of a recipe that can differ by architecture.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Wants {
    pub packages: Vec<Package>,
    /// Packages that give way to any other that matches one of their patterns.
    pub packages_unless: BTreeMap<String, Vec<String>>,
    pub kernel_args: Vec<KernelArg>,
}

/// The image builder's types are compared as it hashes them.
impl PartialEq for Recipe {
    fn eq(&self, other: &Self) -> bool {
        serde_json::to_vec(self).ok() == serde_json::to_vec(other).ok()
    }
}

impl Eq for Recipe {}

impl Recipe {
    pub fn wants_for(&self, arch: Arch) -> impl Iterator<Item = &Wants> {
        [&self.wants]
            .into_iter()
            .chain(self.wants_by_arch.get(&arch))
    }
}

/// The built-in recipes that a spec may name.
pub fn names() -> Vec<&'static str> {
    [&[KUBERNETES, KUBEADM][..], &PLATFORMS].concat()
}

/// Whether a user's own recipe of this name takes the built-in one's place.
pub fn gives_way(name: &str) -> bool {
    name == KUBEADM || PLATFORMS.contains(&name)
}

pub fn is_built_in(name: &str) -> bool {
    BUILT_IN.contains_key(name)
}

/// The base recipe and the image's, each once and after those that it needs.
pub fn of(image: &Image) -> Result<Vec<&Recipe>> {
    let named = named(image)?.into_iter();
    Ok(named.map(|(_, recipe)| recipe).collect())
}

/// As [`of`], with each one's name.
pub fn named(image: &Image) -> Result<Vec<(&str, &Recipe)>> {
    in_order(&image.recipes, &image.own_recipes)
}

fn in_order<'a>(
    chosen: &'a [String],
    own: &'a BTreeMap<String, Arc<Recipe>>,
) -> Result<Vec<(&'a str, &'a Recipe)>> {
    fn visit<'a>(
        name: &'a str,
        depth: usize,
        order: &mut Vec<(&'a str, &'a Recipe)>,
    ) -> Result<()> {
        let recipe = BUILT_IN
            .get(name)
            .with_context(|| format!("there is no recipe {name}"))?;
        ensure!(depth <= BUILT_IN.len(), "the recipe {name} needs itself");
        if !order.iter().any(|(known, _)| *known == name) {
            (recipe.needs.iter()).try_for_each(|needed| visit(needed, depth + 1, order))?;
            order.push((name, recipe));
        }
        Ok(())
    }
    let mut order = Vec::new();
    for name in [BASE].into_iter().chain(chosen.iter().map(String::as_str)) {
        match own.get(name) {
            Some(recipe) => order.push((name, &**recipe)),
            None => visit(name, 0, &mut order)?,
        }
    }
    Ok(order)
}

static BUILT_IN: LazyLock<BTreeMap<&str, Recipe>> = LazyLock::new(|| {
    let recipes = EMBEDDED.iter().filter_map(|(path, bytes)| {
        let name = path.strip_suffix(".toml")?;
        let checked = read::parse(path, bytes, &embedded_file);
        let broken = || panic!("a built-in recipe is invalid: {:?}", checked.diagnostics);
        Some((name, checked.value.unwrap_or_else(broken)))
    });
    recipes.collect()
});

fn embedded_file(path: &Path) -> Result<Arc<[u8]>, Invalid> {
    let found = EMBEDDED.iter().find(|(name, _)| Path::new(name) == path);
    let missing = || Invalid::new("it is not embedded", "add it to the list");
    found
        .map(|(_, bytes)| Arc::from(*bytes))
        .ok_or_else(missing)
}

#[test]
fn built_in_recipes_are_valid_and_come_after_their_needs() {
    let all: Vec<String> = names().into_iter().map(String::from).collect();
    let own = BTreeMap::new();
    let order = in_order(&all, &own).unwrap();
    assert_eq!(order.len(), BUILT_IN.len());
    let first = Vec::from_iter(order.iter().take(5).map(|(name, _)| *name));
    assert_eq!(
        first,
        [
            "debian-scripts",
            BASE,
            "kubernetes",
            KUBEADM,
            "platform/common"
        ]
    );
}
