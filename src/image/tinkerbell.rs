//! Tinkerbell's usual workflow writes its metadata service's address into the installed root.
//! This root cannot be written, so the address is built in.

use serde_json::json;

use crate::cluster::{Cluster, File, Mode, NodePath, Owner, Platform};

const RECIPE: &str = "tinkerbell";
const PATH: &str = "/etc/cloud/cloud.cfg.d/70-kbuild-tinkerbell.cfg";

/// Adds a file to each image that has the recipe.
pub fn add_metadata_urls(cluster: &mut Cluster) {
    let machines = cluster.machines.as_ref();
    let settings = machines.and_then(|it| it.platforms.get(&Platform::Tinkerbell));
    let urls = settings.map(|it| it.texts("metadata_urls"));
    let (Some(urls), Ok(path)) = (urls.filter(|it| !it.is_empty()), PATH.parse::<NodePath>())
    else {
        return;
    };
    let config = json!({ "datasource": { "Ec2": { "metadata_urls": urls } } });
    let file = File {
        content: format!("{config}\n").into_bytes().into(),
        mode: Mode::default(),
        owner: Owner::default(),
    };
    let images = cluster.images.values_mut();
    for image in images.filter(|it| it.has_recipe(RECIPE) && !it.url_files.contains_key(&path)) {
        image.files.entry(path.clone()).or_insert(file.clone());
    }
}
