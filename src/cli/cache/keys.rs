//! `kbuild cache keygen` and `kbuild cache key`.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Result, bail};
use kbuild_cache::keys::SigningKey;
use kbuild_store::{Digest, atomic};
use serde_json::json;

use crate::cli::context::SIGNING_KEY_VARIABLE;
use crate::cli::project::Project;
use crate::cli::{Context, Exit, lock, output};

/// Write a signing key, and print its public half for `trusted_keys`
#[derive(clap::Args)]
pub struct Keygen {
    /// The file to write, for KBUILD_SIGNING_KEY_FILE to name
    #[arg(value_name = "FILE")]
    path: PathBuf,
}

/// Print a key for a CI system's own cache, which changes when an image's inputs do
#[derive(clap::Args)]
pub struct Key {}

pub fn keygen(context: &Context, args: &Keygen) -> Result<()> {
    let (key, path) = (SigningKey::generate()?, args.path.display());
    match atomic::create(&args.path, key.to_pem()?.as_bytes(), 0o600) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => bail!(Exit::WrongCall(format!(
            "{path} exists, and a key is never overwritten; name another file"
        ))),
        written => written?,
    }
    if context.globals.json {
        return output::json(&json!({ "public_key": key.public(), "file": args.path }));
    }
    output::note(&format!(
        "Wrote {path}. Keep it out of version control, and name it in {SIGNING_KEY_VARIABLE} \
         where you push. Add this to `trusted_keys` in [cache]:"
    ));
    output::line(&key.public().to_string())
}

pub fn key(context: &Context) -> Result<()> {
    let project = Project::load(context)?;
    let graph = context.graph()?;
    let lock = lock::settle(context, &project, &context.supply(&project, &graph)?)?;
    let images = project.cluster.images.values();
    let steps = images.map(|image| crate::image::request(image, &lock)?.key());
    let steps = steps.collect::<Result<Vec<_>>>()?;
    let inputs = Vec::from_iter(lock.inputs()?.into_keys());
    let [inputs, steps] = [serde_json::to_vec(&inputs)?, serde_json::to_vec(&steps)?]
        .map(|json| Digest::of(&json).short());

    let cluster = format!("kbuild-{}-", project.cluster.name);
    let locked = format!("{cluster}{inputs}-");
    let key = format!("{locked}{steps}");
    if context.globals.json {
        let path = graph.store().root();
        return output::json(
            &json!({ "key": key, "restore_keys": [locked, cluster], "path": path }),
        );
    }
    output::line(&key)
}
