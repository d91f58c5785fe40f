//! From the model's images, their recipes and the lock to what the image builder is asked for.

mod additions;
pub mod tinkerbell;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kbuild_images::image::{Initrd, Request};
use kbuild_images::install::{self, AccountIds, Container, Edits, Entry, Setup, Source};
use kbuild_store::{Blob, Graph};

use crate::cluster::{Cluster, Image};
use crate::lock::{ImageNeeds, Lock, Needs, Product};
use crate::recipe::{self, Recipe, choice};
pub use additions::{additions, url_files};

pub const AGENT_PATH: &str = "/usr/bin/kbuild-agent";
/// The container image that holds a pod's namespaces open, and the archive that it is in.
pub const PAUSE_IMAGE: &str = "localhost/kbuild/pause:1";
pub const PAUSE_ARCHIVE: &str = "/usr/share/kbuild/pause.tar";

/// What the lock must hold for the cluster's images.
pub fn needs(cluster: &Cluster) -> Result<Needs> {
    let mut images = BTreeMap::new();
    for (name, image) in &cluster.images {
        let recipes = recipe::of(image)?;
        let needs = ImageNeeds {
            base: image.base.to_string(),
            arch: image.arch,
            packages: choice::packages(image, &recipes),
            components: choice::components(&recipes),
            repositories: image.repositories.iter().map(ToString::to_string).collect(),
            products: Product::of(image),
        };
        images.insert(name.to_string(), needs);
    }
    Ok(Needs { images })
}

/// Adds the accounts of the image `name` to `ids`. `names` are all its packages, and `debs` those
/// that may declare accounts.
pub fn pin_accounts(
    graph: &Graph,
    cluster: &Cluster,
    name: &str,
    names: &[&str],
    debs: &[(&str, Blob)],
    ids: &mut AccountIds,
) -> Result<()> {
    let image = cluster
        .images
        .get(name)
        .with_context(|| format!("there is no image {name}"))?;
    let setup = setup(&recipe::of(image)?, ids.clone());
    let packages = install::unpack_all(graph, debs, &setup.drop)?;
    *ids = install::pin_accounts(graph, names, &packages, &setup)?;
    Ok(())
}

pub fn request(image: &Image, lock: &Lock) -> Result<Request> {
    let recipes = recipe::of(image)?;
    let mut setup = setup(&recipes, lock.accounts.clone());
    setup.edits.splice(..0, choice::data_sources(&recipes));
    let programs = (lock.seen_by(&image.name)).programs(Product::of(image), image.arch);
    if image.has_kubernetes() || image.has_kubeadm() {
        setup.edits.push(pause_image());
    }
    setup.edits.push(own_files(image, lock.agent(image.arch)?));

    let added = additions(image)?;
    additions::check_run_scripts(&added, &image.name, lock)?;
    (setup.run_scripts, setup.commands) = (added.run_scripts, added.commands);

    let mut initrd = Initrd::default();
    for recipe in &recipes {
        initrd.extend(&recipe.initrd);
    }
    let wants = recipes
        .iter()
        .flat_map(|recipe| recipe.wants_for(image.arch));
    let kernel_args = wants
        .flat_map(|wants| &wants.kernel_args)
        .chain(&image.kernel_args);
    let packages = lock.packages(&image.name)?.iter();
    Ok(Request {
        name: image.name.to_string(),
        arch: image.arch,
        packages: packages
            .map(|p| (p.name.clone(), p.sha256.to_string()))
            .collect(),
        programs,
        setup,
        containers: additions::preloaded(image, lock)?,
        initrd,
        kernel_args: kernel_args.map(ToString::to_string).collect(),
        slot_size: image.slot_size.bytes(),
        disk_size: image.disk_size.map(|size| size.bytes()),
    })
}

impl Image {
    /// Whether it holds all that kbuild's own clusters run.
    pub fn has_kubernetes(&self) -> bool {
        self.has_recipe(recipe::KUBERNETES)
    }

    /// Whether kbuild puts kubeadm in it. A user's own recipe of that name sees to that itself.
    pub fn has_kubeadm(&self) -> bool {
        self.has_recipe(recipe::KUBEADM) && !self.own_recipes.contains_key(recipe::KUBEADM)
    }
}

fn pause_image() -> Edits {
    let container = Container {
        reference: PAUSE_IMAGE.to_owned(),
        program: "/usr/bin/catatonit".to_owned(),
        args: vec!["-P".to_owned()],
    };
    let entry = Entry::new(Source::Container(container), 0o644);
    Edits {
        entries: [(PAUSE_ARCHIVE.to_owned(), entry)].into(),
        ..Edits::default()
    }
}

fn setup(recipes: &[&Recipe], account_ids: AccountIds) -> Setup {
    Setup {
        drop: recipes
            .iter()
            .flat_map(|recipe| recipe.drop.clone())
            .collect(),
        stand_ins: recipes
            .iter()
            .flat_map(|recipe| recipe.stand_ins.clone())
            .collect(),
        edits: recipes.iter().map(|recipe| recipe.edits.clone()).collect(),
        account_ids,
        ..Setup::default()
    }
}

/// The agent, and the spec's own files, which come last and so replace any other.
fn own_files(image: &Image, agent: Blob) -> Edits {
    let at_hand = (image.files.iter())
        .map(|(path, it)| (path, Source::Bytes(it.content.clone()), it.mode, &it.owner));
    let fetched = (image.url_files.iter()).map(|(path, it)| {
        (
            path,
            Source::Download(it.download.clone()),
            it.mode,
            &it.owner,
        )
    });
    let files = at_hand.chain(fetched).map(|(path, source, mode, owner)| {
        let entry = Entry {
            owner: Some((owner.user.to_string(), owner.group.to_string())),
            ..Entry::new(source, mode.bits() as u16)
        };
        (path.to_string(), entry)
    });
    let agent = (
        AGENT_PATH.to_owned(),
        Entry::new(Source::Object(agent), 0o755),
    );
    Edits {
        entries: [agent].into_iter().chain(files).collect(),
        ..Edits::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packages_of(keys: &str) -> Vec<String> {
        let spec = format!("cluster.name = 'a'\n[images.node]\n{keys}");
        let no_files = |_: &std::path::Path| Err(crate::cluster::Invalid::new("none", ""));
        let cluster = crate::spec::parse("spec", spec.as_bytes(), &no_files)
            .value
            .unwrap();
        needs(&cluster).unwrap().images["node"].packages.clone()
    }

    #[test]
    fn a_specs_own_kernel_or_time_daemon_replaces_the_default() {
        let has = |packages: &[String], name: &str| packages.iter().any(|known| known == name);
        let plain = packages_of("");
        assert!(has(&plain, "linux-image-cloud-amd64") && has(&plain, "systemd-timesyncd"));
        assert!(has(
            &packages_of("arch = 'arm64'"),
            "linux-image-cloud-arm64"
        ));

        let own = packages_of("packages = ['linux-image-amd64', 'chrony', 'sudo=1.9']");
        assert!(has(&own, "linux-image-amd64") && has(&own, "sudo=1.9"));
        for replaced in ["linux-image-cloud-amd64", "systemd-timesyncd", "sudo"] {
            assert!(!has(&own, replaced), "{replaced}");
        }
    }

    #[test]
    fn any_platforms_together_get_one_kernel() {
        for (keys, kernel) in [
            ("recipes = ['aws', 'gce']", "linux-image-cloud-amd64"),
            ("recipes = ['metal', 'aws', 'vsphere']", "linux-image-amd64"),
            ("recipes = ['hetzner']", "linux-image-cloud-amd64"),
            ("recipes = ['hetzner']\narch = 'arm64'", "linux-image-arm64"),
            (
                "recipes = ['metal']\npackages = ['linux-image-rt-amd64']",
                "linux-image-rt-amd64",
            ),
        ] {
            let mut kernels = packages_of(keys);
            kernels.retain(|name| name.starts_with("linux-image-"));
            assert_eq!(kernels, [kernel], "{keys}");
        }
    }
}
