//! A spec's objects where the images' IDs are not known, and nothing may be built to learn them.

use anyhow::Result;
use kbuild_store::Digest;

use crate::cluster::{Cluster, Image};
use crate::lock::Lock;
use crate::render::objects::{Inputs, Object};

/// What stands for the ID of the image `name`.
pub fn id(name: &str, hash: Digest) -> String {
    format!("{name}-{}", hash.short())
}

/// It changes with the image's inputs: those that `lock` pins, or else those that the spec gives.
fn key(image: &Image, lock: Option<&Lock>) -> Result<Digest> {
    let request = lock.and_then(|lock| crate::image::request(image, lock).ok());
    // The packages count too, since the lock may not have caught up with them.
    let inputs = match request {
        Some(request) => {
            serde_json::to_vec(&(request.key()?, &image.packages, &image.secure_boot))?
        }
        None => serde_json::to_vec(image)?,
    };
    Ok(Digest::of(&inputs))
}

/// None, for a spec with no controller.
pub fn objects(cluster: &Cluster, lock: Option<&Lock>) -> Result<Vec<Object>> {
    let Some(mut inputs) = Inputs::of_spec(cluster) else {
        return Ok(Vec::new());
    };
    let asked = cluster.kubernetes.as_ref().map(|it| it.version);
    let series = asked.filter(|it| it.patch.is_none());
    let series = series.map(|it| format!("{}.{}.", it.major, it.minor));
    for (pool, managed) in cluster.managed_pools() {
        let Some(image) = pool
            .image
            .as_ref()
            .and_then(|name| cluster.images.get(name))
        else {
            continue;
        };
        (inputs.images).insert(&pool.name, Some(id(&image.name, key(image, lock)?)));
        let locked = lock.and_then(|lock| lock.kubernetes_version(image));
        let locked = locked.filter(|it| series.as_ref().is_some_and(|start| it.starts_with(start)));
        if let (Some(version), None) = (locked, &managed.kubernetes) {
            inputs.versions.insert(&pool.name, version.to_owned());
        }
    }
    inputs.objects()
}
