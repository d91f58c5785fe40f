//! A pool's image, for `plan` and `reapply`.

use anyhow::{Context as _, Result, ensure};
use kbuild_agent::slots::{ImageId, Part, boot_digest};
use kbuild_images::disk::{Layout, TooLarge, esp};
use kbuild_store::Store;

use super::{Signing, build};
use crate::cache::Want;
use crate::cli::Context;
use crate::cli::project::Project;
use crate::cluster::Name;
use crate::converge::Offer;
use crate::plan::{NoImage, WantedImage};

/// Without `signs` it needs no key, and is not fit to be sent.
pub fn offer(
    context: &Context,
    project: &Project,
    name: &Name,
    signs: bool,
) -> Result<Offer, NoImage> {
    make(context, project, name, signs).map_err(|error| {
        match error.chain().any(|cause| cause.is::<TooLarge>()) {
            true => NoImage::TooLarge(format!("{error:#}")),
            false => NoImage::Unavailable(format!("{error:#}")),
        }
    })
}

fn make(context: &Context, project: &Project, name: &Name, signs: bool) -> Result<Offer> {
    // A first lock takes the newest of everything, which nobody has asked for here.
    ensure!(
        crate::lock::read(&project.dir)?.is_some(),
        "there is no kbuild.lock; get it from version control, or run `kbuild lock`"
    );
    let (graph, names) = (context.graph()?, [name.as_str()]);
    let (mut built, mut obstacle) = (
        build(context, project, &graph, &names, Want::Objects)?,
        None,
    );
    let image = &project.cluster.images[name];
    if signs && image.secure_boot.is_some() {
        match Signing::new(context, project, &graph).build(&names, Want::Objects) {
            Ok(signed) => built = signed,
            Err(error) => obstacle = Some(format!("{error:#}")),
        }
    }
    let built = built.pop().context("it was not built")?;
    let (store, disk) = (graph.store(), built.disk);
    let mut files = esp::files(store, &disk.disk)?.into_iter();
    let uki = files.find(|(path, _)| path.starts_with("/EFI/Linux/"));
    let (_, uki) = uki.context("its ESP holds no kernel image")?;
    let mut bytes = vec![0; usize::try_from(uki.size())?];
    uki.open(store)?.read_at(0, &mut bytes)?;

    let layout = Layout::new(name, image.slot_size.bytes(), Some(disk.disk.size()))?;
    let mut verity_superblock = vec![0; Part::Root.block()];
    if signs {
        (disk.disk.open(store)?).read_at(layout.verity.offset, &mut verity_superblock)?;
    }
    Ok(Offer {
        wanted: WantedImage {
            id: ImageId {
                root_hash: disk.root_hash,
                boot: Some(boot_digest(&bytes)?),
            },
            root_size: disk.root.size(),
            kubernetes: built.lock.kubernetes_version(image).map(str::to_owned),
        },
        store: Store::open(store.root())?,
        root: disk.root,
        verity_superblock,
        uki,
        obstacle,
    })
}
