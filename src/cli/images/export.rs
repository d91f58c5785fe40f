//! `kbuild images --format`

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use kbuild_formats::Format;
use kbuild_images::Arch;
use kbuild_store::{Built, Graph};

use super::BuiltImage;
use super::build::disk_file;
use crate::cache::Want;
use crate::cluster::Cluster;
use crate::export::export;

pub(super) fn parser() -> impl TypedValueParser<Value = Format> {
    PossibleValuesParser::new(Format::ALL.map(Format::name)).try_map(|name| {
        let mut all = Format::ALL.into_iter();
        all.find(|it| it.name().eq_ignore_ascii_case(&name))
            .ok_or("no such format")
    })
}

/// The image's file in `format`, made on first use. The image's objects must be in the store.
pub(super) fn file(
    graph: &Graph,
    image: &BuiltImage,
    arch: Arch,
    format: Format,
) -> Result<PathBuf> {
    match format {
        Format::Raw => disk_file(graph, &image.name, &image.disk),
        _ => Ok(converted(graph, image, arch, format)?.value),
    }
}

fn converted(
    graph: &Graph,
    image: &BuiltImage,
    arch: Arch,
    format: Format,
) -> Result<Built<PathBuf>> {
    let (store, name) = (graph.store(), &image.name);
    let built = export(graph, name, &image.disk, arch, format)
        .with_context(|| format!("cannot write image/{name} as {}", format.name()))?;
    if !built.value.lacks.is_empty() {
        graph.progress().warn(&format!(
            "image/{name} lacks {}, which Cluster API's Docker provider runs in a node; the recipe \
             \"kubeadm\" brings all but crictl, which `kbuild lock --update crictl` adds to it",
            Vec::from_iter(built.value.lacks).join(", "),
        ));
    }
    Ok(Built {
        value: store.file_path(&built.value.name),
        digest: built.digest,
        cached: built.cached,
    })
}

/// The images that `build` gives, each telling of its file in `format`, which is not raw. IDs
/// stay the raw disks'.
pub(super) fn all(
    graph: &Graph,
    cluster: &Cluster,
    format: Format,
    build: impl Fn(Want) -> Result<Vec<BuiltImage>>,
) -> Result<Vec<BuiltImage>> {
    // Damage may show only now, and building again is what mends it.
    graph.repairing(|| {
        let mut images = build(Want::Objects)?;
        for image in &mut images {
            let arch = cluster.images[image.name.as_str()].arch;
            let file = converted(graph, image, arch, format)?;
            image.size = fs_err::metadata(&file.value)?.len();
            image.cached &= file.cached;
            image.path = Some(file.value);
        }
        Ok(images)
    })
}
